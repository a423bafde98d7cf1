"""The ShardAssignment for a source and a loader's settings, and whether an epoch can change to another."""

from __future__ import annotations

from dataclasses import replace

from flash_data.core.reader import Spread, Traits
from flash_data.loading.options import SHUFFLE_WINDOW, WINDOW_BYTES
from flash_data.loading.plan.progress import ShardAssignment
from flash_data.loading.run.context import Context

_STREAM_WINDOW_BATCHES = 8
_STREAM_WINDOW_RECORDS = 256
_BATCHED_WINDOW_BATCHES = 4
FEWEST_LANES = 4
_USUAL_LANES = 64
_MOST_LANES_OF_ALL_RANKS = 8192  # every rank is told every lane's position
_LEAST_BYTES_A_LANE = 128 << 10


def layout_for(traits: Traits, context: Context, connected: bool) -> ShardAssignment:
    """The layout with one lane and whole shards; see `spread_out`."""
    epoch, geometry = context.epoch, context.geometry
    hands = 1 if traits.split == "replicated" else epoch.world_size
    only = epoch.rank if hands > 1 and not connected else None
    ranks = epoch.world_size if only is None else 1
    batch = geometry.batch_size * (ranks if hands == 1 else 1)
    if traits.batched:
        records = batch * _BATCHED_WINDOW_BATCHES
    elif traits.split != "shards":
        records = max(batch * _STREAM_WINDOW_BATCHES, _STREAM_WINDOW_RECORDS)
    else:
        records = context.shuffle_window
    return ShardAssignment(
        num_readers=hands,
        solo_rank=only,
        shard_per_rank=traits.split == "own",
        lanes=1,
        step=(geometry.batch_size, ranks, geometry.drop_last),
        batch_size=epoch.batch_size,
        records=records,
        bytes=context.window_bytes,
    )


def spread_out(layout: ShardAssignment, spread: Spread, shards: int) -> ShardAssignment:
    """With a lane for each sample of a batch, a batch has as many classes as one from a true shuffle."""
    affordable = min(layout.bytes // max(_LEAST_BYTES_A_LANE, spread.record_bytes), layout.records // 2)
    lanes = min(
        spread.lanes,
        max(_USUAL_LANES, layout.batch_size),
        max(FEWEST_LANES, layout.batch_size, affordable),
        max(FEWEST_LANES, _MOST_LANES_OF_ALL_RANKS // layout.num_readers),
        -(-shards // layout.num_readers),
    )
    # A window that was raised to mix sorted data must not end at a lane's first shard.
    first_shards = max(1, layout.records // SHUFFLE_WINDOW, layout.bytes // WINDOW_BYTES)
    return replace(layout, lanes=max(1, lanes), stratified=True, first_shards=first_shards)


def obstacles(saved: ShardAssignment, layout: ShardAssignment, traits: Traits) -> list[str]:
    """Why the rest of an epoch cannot be dealt from one layout to the other."""
    found = []
    if (saved.solo_rank, saved.shard_per_rank) != (layout.solo_rank, layout.shard_per_rank):
        found.append("the state was saved with another split between ranks, or by another unconnected rank")
    elif saved.num_readers != layout.num_readers and (saved.shard_per_rank or saved.solo_rank is not None):
        found.append(
            f"this source is split for {saved.num_readers} ranks, and there are now {layout.num_readers}"
        )
    if traits.batched and saved.batch_size != layout.batch_size:
        found.append(f"this source made batches of {saved.batch_size}, and now of {layout.batch_size}")
    return found
