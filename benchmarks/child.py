"""What runs inside a contender's process. It needs only the standard library, as it runs in any environment.

A job is a generator. Each value it yields goes to the harness, which stops the process until its next turn.
"""

from __future__ import annotations

import contextlib
import importlib
import itertools
import json
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.case import TWIN, Contender
from benchmarks.catalogue import find_case
from benchmarks.figures import consume, rounds

_SETTLE_SECONDS = 0.4
_SETTLE_ROUNDS = 4


def make_data(module: str, case: str, folder: str) -> Iterator[None]:
    yield find_case(module, case).make_data(Path(folder))


def prepare(module: str, case: str, contender: str, folder: str) -> Iterator[None]:
    yield _find_contender(module, case, contender).prepare(Path(folder))


def contend(module: str, case: str, contender: str, folder: str, seconds: float) -> Iterator[Any]:
    """Yields the seconds to the first batch, once warmed up, and then each run's number of samples."""
    entry = _find_contender(module, case, contender)
    cores = len(os.sched_getaffinity(0))
    with contextlib.suppress(ImportError):
        import torch  # noqa: F401  Everybody pays for it, so it stays off the clock.

    start = time.perf_counter()
    epoch = entry.build(Path(folder), cores)
    batches = iter(epoch())
    first = list(itertools.islice(batches, 1))
    first_batch = time.perf_counter() - start

    if entry.warm:
        sum(batches)
    else:
        epoch = _starting_with(itertools.chain(first, batches), epoch)
    counts = rounds(epoch, cores)
    # Use up what was prefetched during the start, and let the workers' memory grow to its working size.
    consume(itertools.islice(counts, _SETTLE_ROUNDS), seconds)
    if (left := start + first_batch + _SETTLE_SECONDS - time.perf_counter()) > 0:
        consume(counts, left)
    yield first_batch
    while True:
        yield consume(counts, seconds)


def _starting_with(begun: Iterable[int], epoch: Callable[[], Iterable[int]]) -> Callable[[], Iterable[int]]:
    waiting = [begun]
    return lambda: waiting.pop() if waiting else epoch()


def _find_contender(module: str, case: str, name: str) -> Contender:
    return next(
        entry for entry in find_case(module, case).contenders if entry.name == name.removesuffix(TWIN)
    )


def main() -> None:
    order = json.loads(sys.argv[1])
    os.sched_setaffinity(0, order["cpus"])
    channel = socket.socket(fileno=order["channel"])
    try:
        module, function = order["job"].split(":")
        for value in getattr(importlib.import_module(module), function)(**order["arguments"]):
            channel.sendall(json.dumps({"value": value}).encode() + b"\n")
            if not channel.recv(1):
                break
    except Exception as error:
        traceback.print_exc()
        channel.sendall(json.dumps({"error": f"{type(error).__name__}: {error}"}).encode() + b"\n")


if __name__ == "__main__":
    main()
