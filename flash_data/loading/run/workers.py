"""Chooses between threads and processes, and how many of each."""

from __future__ import annotations

import multiprocessing
from typing import Literal, NamedTuple

import torch

from flash_data.core.reader import IndexedReader, Reader, ShardedReader
from flash_data.core.task import Task, is_replaced
from flash_data.io.local import HAS_MEMORY_FILES
from flash_data.loading.run.work import Seeding
from flash_data.support import host
from flash_data.support.optional import is_ours

_FEW_WORKERS = 4
_THREADS_A_PROCESS = 3  # with more, they would often wait for each other's GIL
_THREADS_THAT_SHARE_MUCH = 8


class WorkerConfig(NamedTuple):
    """
    Attributes:
        threads: How many workers may share a process.
        adapts: Quick batches are made on the calling thread.
        are_apart: There are worker processes.
        reads_apart: The lanes have a process too.
        ahead: The steps to have under way.
    """

    kind: Literal["thread", "process"]
    workers: int
    threads: int
    seeding: Seeding
    adapts: bool
    may_work_ahead: bool
    are_apart: bool
    reads_apart: bool
    ahead: int


def chosen_workers(
    executor: Literal["auto", "thread", "process"],
    num_workers: int | None,
    default_count: int,
    reader: Reader,
    task: Task,
    user_code: bool,
    device: torch.device | None,
) -> WorkerConfig:
    traits = reader.traits()
    user_code |= traits.user_code
    count = default_count if num_workers is None else int(num_workers)
    if executor == "process" and traits.threads_only:
        raise ValueError('This source cannot run in worker processes. Use executor="auto" or "thread".')
    reads_apart = _reads_apart(reader)
    # The Tasks of the domains do enough for each sample to be worth the way to a process and back.
    is_heavy = is_ours(task.make_plan) and is_replaced(task, "make_plan")
    kind = executor
    if kind == "auto":
        is_light = reads_apart or isinstance(reader, IndexedReader)
        is_needed = count > _FEW_WORKERS or _is_accelerator(device)
        wins = user_code or (is_heavy and is_light and is_needed and _can_fork())
        kind = "process" if wins and not traits.threads_only and not traits.batched else "thread"
    are_apart = kind == "process" and count > 0
    threads = _THREADS_THAT_SHARE_MUCH if traits.keeps_much else _THREADS_A_PROCESS
    seeding: Seeding = "none"
    if user_code and (count == 0 or kind == "process"):
        seeding = "own" if count else "borrowed"
    return WorkerConfig(
        kind=kind,
        workers=count,
        threads=threads if is_heavy and not user_code else 1,
        seeding=seeding,
        adapts=num_workers is None and executor == "auto" and kind == "thread" and seeding == "none",
        may_work_ahead=count > 0 and (kind == "process" or not user_code) and not traits.threads_only,
        are_apart=are_apart,
        reads_apart=are_apart and reads_apart,
        ahead=2 * count if kind == "process" and user_code else count + 2,
    )


def _reads_apart(reader: Reader) -> bool:
    is_possible = host.FORKS and HAS_MEMORY_FILES and not reader.traits().rows
    return is_possible and isinstance(reader, ShardedReader) and reader.reads_anywhere()


def _can_fork() -> bool:
    """Spawned workers would ask for a guarded script, and for pickles."""
    return host.FORKS and not multiprocessing.current_process().daemon


def _is_accelerator(device: torch.device | None) -> bool:
    return torch.cuda.is_initialized() if device is None else device.type != "cpu"
