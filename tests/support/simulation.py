"""The loader's own sharded epoch on any number of ranks, each a thread of this process."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from queue import SimpleQueue

import numpy as np

from flash_data.core.reader import Chunk, Epoch, Shard, ShardedReader, Spread
from flash_data.loading.plan.steps import Batching, Position
from flash_data.loading.run.passes import Context
from flash_data.loading.run.sharded import ShardedEpoch

TIMEOUT = 600


class Wire:
    """What the ranks share in place of a network."""

    def __init__(self, ranks):
        self.values, self.gathered, self.records_sent = [None] * ranks, None, []
        self.barrier = threading.Barrier(ranks, self._publish, TIMEOUT)
        self.boxes = {}

    def _publish(self):
        self.gathered = list(self.values)

    def box(self, sender, receiver):
        return self.boxes.setdefault((sender, receiver), SimpleQueue())


class ThreadPeers:
    def __init__(self, wire, rank):
        self._wire, self._rank = wire, rank

    def gather(self, occasion, value):
        self._wire.values[self._rank] = occasion, value
        self._wire.barrier.wait()
        assert all(other == occasion for other, _ in self._wire.gathered)
        return [value for _, value in self._wire.gathered]

    def exchange(self, outgoing, senders):
        for rank, job in outgoing.items():
            self._wire.records_sent.append(len(job.seeds))
            self._wire.box(self._rank, rank).put(job)
        return [self._wire.box(rank, self._rank).get(timeout=TIMEOUT) for rank in senders]


class Numbers(ShardedReader):
    """Shard i holds `counts[i]` consecutive numbers."""

    def __init__(self, counts, sizes, lanes=4):
        self._starts, self._lanes = np.cumsum([0, *counts]).tolist(), lanes
        self._described = [Shard(str(number), size) for number, size in enumerate(sizes)]

    def spread(self):
        return Spread(self._lanes, threads=1)

    def shards(self):
        return self._described

    def chunks(self, index, cursor):
        start, end = self._starts[index : index + 2]
        for first in range(cursor or start, end, 100):
            records = list(range(first, min(first + 100, end)))
            yield Chunk(records, [1] * len(records), first)


@dataclass
class Outcome:
    """`steps[rank]` is that rank's batches of records, and `position` has been through JSON."""

    steps: list
    position: Position
    handed_over: int
    state_bytes: int

    @property
    def served(self):
        return [record for rank in self.steps for batch in rank for record in batch]

    @property
    def sizes(self):
        """For each step, each rank's batch size."""
        return [list(map(len, batches)) for batches in zip(*self.steps, strict=True)]


def simulate(
    source, ranks, batch_size, window=8192, *, drop_last=False, start=None, most=None, keep=list, seed=3
):
    """Run from `start` to the epoch's end, or for `most` steps. `keep` says what to keep of a batch."""
    wire, start = Wire(ranks), start or Position()

    def rank(number):
        context = Context(
            epoch=Epoch(seed, shuffle=True, rank=number, world_size=ranks, batch_size=batch_size),
            batching=Batching(batch_size, ranks, drop_last),
            peers=ThreadPeers(wire, number) if ranks > 1 else None,
            skips=None,
            shuffle_window=window,
            window_bytes=64 << 20,
            timeout=TIMEOUT,
            equal_steps=False,
        )
        batches, position, steps = [], start, None
        try:
            steps = ShardedEpoch(source, context, start).steps()
            for step in islice(steps, most):
                batches.append(keep(step.job.refs))
                position = step.position
        except BaseException:
            wire.barrier.abort()
            raise
        finally:
            if steps is not None:
                steps.close()
        return batches, position if number == 0 else None

    if start.ended:
        return Outcome([[]] * ranks, start, 0, 0)
    with ThreadPoolExecutor(ranks) as pool:
        futures = [pool.submit(rank, number) for number in range(ranks)]
    errors = [future.exception() for future in futures if future.exception()]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, threading.BrokenBarrierError))
    results = [future.result() for future in futures]
    state = json.dumps(vars(results[0][1]))
    return Outcome([r[0] for r in results], Position(**json.loads(state)), sum(wire.records_sent), len(state))
