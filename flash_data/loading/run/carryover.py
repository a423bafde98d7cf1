"""What outlives an epoch: processes, and the next epoch's first batches.

Each is kept only if nothing that it rests on has changed, so batches are those that a fresh start would give.
"""

from __future__ import annotations

import logging
from contextlib import suppress

from flash_data.core.reader import Reader, ShardedReader, leaves, readers_in, sides_in
from flash_data.io.urls import is_local
from flash_data.loading.run.changes import UsersState, surroundings
from flash_data.loading.run.passes import Pass, Resources
from flash_data.loading.run.processes import Processes
from flash_data.loading.run.work import BatchMaker
from flash_data.loading.run.workers import WorkerConfig
from flash_data.sources.derived.mapped import Filtered
from flash_data.support.files import Versions, are_unchanged, versions_of
from flash_data.support.optional import is_ours

log = logging.getLogger("flash_data")
QUICK_SECONDS = 0.01  # such a batch is made sooner than one that was made ahead is checked
MOST_SHARDS = 10_000  # looking at more would take longer than an epoch's start does


class Carryover:
    """
    Attributes:
        forked_with: What worker processes that are started now would see. None if that cannot be told.
    """

    def __init__(self, maker: BatchMaker, workers: WorkerConfig) -> None:
        self._maker, self._workers = maker, workers
        self.forked_with: tuple[object, bytes] | None = None
        self._around: object = None
        self._begun_with: object = None
        self._shards: Versions = {}
        self._can_be_told = True
        self._was_changed = False

    def keep_what_holds(
        self, resources: Resources, data: object, settings: object, has_new_cache: bool
    ) -> None:
        """Before a pass. Processes depend on `data`, and the steps also on `settings`."""
        begun, executor = resources.next_epoch, resources.executor
        if isinstance(executor, Processes) and self.forked_with is not None:
            executor.begin_check()  # they look at their copies meanwhile
        state = self._state() if begun or self._workers.are_apart else None
        around = data, surroundings()
        if resources.lanes is not None and not (resources.lanes.is_alive() and around == self._around):
            resources.end_lanes()
        now = state and (around, state.objects)
        is_same = now is not None and now == self.forked_with and not has_new_cache
        if isinstance(resources.executor, Processes) and not (is_same and resources.executor.are_as_forked()):
            log.debug("Workers start anew, after a change %s.", "in one of them" if is_same else "here")
            resources.end_workers()
        self._around, self.forked_with = around, now
        if begun is not None:
            is_same = self._begun_with == (around, settings, state) and not has_new_cache
            if not (is_same and begun.running.waiting and are_unchanged(self._shards)):
                resources.end_next_epoch()
        # What has changed after the last epoch will likely change after this one too.
        self._was_changed = resources.executor is not executor or resources.next_epoch is not begun

    def maker_for(
        self, epoch: int, running: Pass, data: object, settings: object, may_download: bool
    ) -> BatchMaker | None:
        """That of the next epoch, if this rank can begin it now and tell later whether it still holds."""
        if self._was_changed or not running.rests_on_known or not self._workers.may_work_ahead:
            return None
        if not isinstance(self._maker.reader, ShardedReader) and running.batch_seconds < QUICK_SECONDS:
            return None
        shards = _shard_states(self._maker.reader, may_download)
        state = None if shards is None else self._state()
        if shards is None or state is None or state.looks_outside:
            return None
        around = data, surroundings()
        if self._workers.are_apart and self.forked_with != (around, state.objects):
            return None
        self._begun_with, self._shards = (around, settings, state), shards
        with suppress(Exception):  # what is wrong with that epoch's Plan is raised in its turn
            return self._maker.for_epoch(epoch)
        return None

    def _state(self) -> UsersState | None:
        state = self._maker.users_state() if self._can_be_told else None
        self._can_be_told = state is not None  # looking again would only cost time
        return state


def _shard_states(reader: Reader, may_download: bool) -> Versions | None:
    """None if its shards must not be read ahead: by users' code, or where a change could not be seen."""
    if not isinstance(reader, ShardedReader):
        return {}
    if reader.traits().split != "shards" or any(isinstance(each, Filtered) for each in readers_in(reader)):
        return None
    paths = [url for side in sides_in(reader) for url in side.files_of_shards()]
    if paths and (reader.traits().user_code or not all(map(is_local, paths))):
        return None
    for leaf in leaves(reader):
        if not isinstance(leaf, ShardedReader) or not (leaf.reads_anywhere() or _is_built_in(leaf)):
            return None
        shards = leaf.shards()
        local = [shard.name for shard in shards if is_local(shard.name) and shard.size is not None]
        # A remote file that is cut into parts must stay as it was first found, in any case.
        if len(local) < len(shards) and not (may_download and leaf.spread().cut):
            return None
        paths += local
    if len(paths) > MOST_SHARDS:
        return None
    states = versions_of(paths)
    return None if None in states.values() else states


def _is_built_in(leaf: ShardedReader) -> bool:
    return not leaf.traits().user_code and is_ours(type(leaf.owner()))
