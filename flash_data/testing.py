"""Checks that you can run on your own sources."""

from __future__ import annotations

import io
import itertools
import pickle
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from flash_data.core.reader import Epoch, IndexedReader, Reader, ShardedReader, readers_in
from flash_data.core.records import digest
from flash_data.core.task import Task
from flash_data.loading.loader import Loader, engine_of
from flash_data.loading.run.pickling import dumps
from flash_data.sources.convert import as_source
from flash_data.sources.derived.mix import MixReader

__all__ = ["check_source"]

_STEPS = 8


def check_source(source: Any, *, batch_size: int | None = None, max_samples: int = 10_000) -> None:
    """Run a small source through the Loader, and raise AssertionError at the first promise it breaks.

    It must give the same samples each time, each once an epoch, with any workers, and resume from every step.
    Samples are told apart by `__key__`, or else by content.

    Args:
        source: Anything that `as_source` takes.
        batch_size: By default one that gives about eight steps.
        max_samples: A larger source is refused: it is read about once for each step.
    """
    source = as_source(source)
    reader = source.make_reader()
    batched = reader.traits().batched
    stored = _digests(itertools.islice(source, max_samples + 1))
    if len(stored) > max_samples:
        raise ValueError(
            f"The source has over {max_samples} samples. Check a part of it, or raise max_samples."
        )
    _expect(bool(stored), "The source has no samples.")
    size = batch_size or max(2, -(-len(stored) // _STEPS))
    exact = not batched and not any(map(_draws_by_weight, readers_in(reader)))
    if exact:
        _expect_same(_digests(source), stored, "A second reading")

    def loader(batch_size: int = size, **options: Any) -> Loader:
        defaults: dict[str, Any] = {"task": _Digests(), "num_workers": 0, "shuffle_window": 3 * size}
        return Loader(source, batch_size, rank=0, world_size=1, **defaults | options)

    with loader() as plain:
        epochs = [_batches(plain), _batches(plain)]
        count = engine_of(plain).count()
        _expect(
            count is None or len(plain) == len(epochs[1]), f"The length {count} does not fit the samples."
        )
    if exact:
        for number, epoch in enumerate(epochs):
            _expect_same(_joined(epoch), stored, f"Epoch {number}")
    for executor in ["thread"] if reader.traits().threads_only else ["thread", "process"]:
        with loader(num_workers=2, executor=executor) as other:
            _expect(_batches(other) == epochs[0], f'The batches differ with executor="{executor}".')
    _check_records_travel(reader)

    with loader() as stopped:
        states = [_saved(stopped), *(_saved(stopped) for _ in stopped)]
    for step, state in enumerate(states):
        rest = epochs[0][step:] or epochs[1]
        with loader() as resumed:
            resumed.load_state_dict(state)
            _expect(_batches(resumed) == rest, f"Resuming after step {step} gives other batches.")
        if not batched:
            with loader(size + 1) as resized:
                resized.load_state_dict(state)
                found = _joined(_batches(resized))
            _expect_same(found, _joined(rest), f"Resuming after step {step} at another batch size")


class _Digests(Task):
    def prepare(self, sample: Any) -> Any:
        return sample

    def collate(self, samples: list[Any]) -> Any:
        return _digests(samples)


def _digests(samples: Iterable[Any]) -> list[str]:
    return [digest(sample) for sample in samples]


def _batches(loader: Loader) -> list[Any]:
    traits = engine_of(loader).traits
    return list(loader) if traits.uses_task else _digests(loader)


def _joined(batches: list[list[str]]) -> list[str]:
    return [sample for batch in batches for sample in batch]


def _draws_by_weight(reader: Reader) -> bool:
    if isinstance(reader, IndexedReader):
        return reader.may_repeat() or reader.epoch_size() != len(reader)
    return isinstance(reader, MixReader) and reader.weights is not None


def _saved(loader: Loader) -> dict[str, Any]:
    """The loader's state, after a trip through a checkpoint file."""
    file = io.BytesIO()
    torch.save(loader.state_dict(), file)
    file.seek(0)
    try:
        return torch.load(file, weights_only=True)
    except pickle.UnpicklingError as error:
        raise AssertionError("The saved position holds more than plain values.") from error


def _check_records_travel(reader: Reader) -> None:
    if not isinstance(reader, ShardedReader):
        return
    view = reader.for_epoch(Epoch())
    chunks = (chunk for index in range(len(view.shards())) for chunk in view.chunks(index, None))
    records = next(chunk.records for chunk in chunks if chunk.records)
    try:
        pickle.loads(dumps(records))
    except Exception as error:
        raise AssertionError(f"Records must pickle, to be handed to other ranks: {error}") from error


def _expect_same(found: list[str], wanted: list[str], what: str) -> None:
    lost = (Counter(wanted) - Counter(found)).total()
    extra = (Counter(found) - Counter(wanted)).total()
    _expect(
        not lost and not extra,
        f"{what} lacks {lost} of {len(wanted)} samples and has {extra} others. A source must give the same "
        "samples in the same order each time; random changes belong in augment=.",
    )


def _expect(holds: bool, complaint: str) -> None:
    if not holds:
        raise AssertionError(complaint)
