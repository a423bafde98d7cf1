"""One call of `Trainer.predict` with a PredictionWriter: how its ranks begin and end together."""

from __future__ import annotations

import logging
import math
import re
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

from flash_data.core.reader import IndexedReader, readers_in
from flash_data.lightning import internals
from flash_data.lightning.predictions import commits, origin
from flash_data.lightning.predictions.folder import NOTES, Folder
from flash_data.lightning.predictions.rows import table_of
from flash_data.lightning.run import Run, TrainerLoader
from flash_data.loading.loader import engine_of
from flash_data.loading.plan.steps import Position
from flash_data.sources.derived.mix import MixReader, mix_in
from flash_data.support.files import not_ours

log = logging.getLogger("flash_data")
_POLL_SECONDS = 0.02


class Job:
    def __init__(self, run: Run, path: Path) -> None:
        self._run, self._trainer, self._path = run, run.trainer, path
        self._loaders: list[TrainerLoader] = []
        self._folders: list[Folder] = []
        self._commits: dict[int, commits.Commits] = {}
        self._to_come: dict[int, float] = {}  # for each source that has not ended, its batches at most
        self._written: dict[int, Position] = {}
        self._store: Any = None

    def begin(self) -> None:
        """Sets each loader to the position that its folder has committed."""
        trainer, self._loaders = self._trainer, list(map(self._checked, self._run.held("predict")))
        if not trainer.fast_dev_run:  # which leaves no files, as with loggers and checkpoints
            self._resume()
        self._run.awaits_positions = False
        internals.restart_prediction(trainer)

    def _resume(self) -> None:
        trainer = self._trainer
        job = trainer.strategy.broadcast(uuid.uuid4().hex)
        self._folders = [Folder(path, job) for path in self._paths()]
        if trainer.world_size > 1:
            self._store = dist.PrefixStore(f"flash_data/{job}", dist.distributed_c10d._get_default_store())
        saved = self._opened(origin.weights_of(trainer))
        ranks = self._run.ranks()
        writes = 0 in ranks.members if ranks.members else trainer.is_global_zero  # one of those with a batch
        for index, (loader, folder) in enumerate(zip(self._loaders, self._folders, strict=True)):
            state, folder.schema = saved[index]
            start, most = loader.predict_from(state), trainer.num_predict_batches[index]
            self._written[index] = start
            if start.ended:
                if trainer.is_global_zero:
                    log.info("The predictions in %s are complete.", folder.path)
                continue
            limits, sees = zip(*self._gathered((loader.batch_limit(), folder.marker.exists())), strict=True)
            if not all(sees):
                raise RuntimeError(
                    f"Rank {sees.index(False)} does not see the folder {folder.path} that rank 0 has opened. "
                    "Give every rank the same folder, on a file system that all hosts share."
                )
            if writes:
                store = dist.PrefixStore(str(index), self._store) if ranks.members else None
                identity, last_step = engine_of(loader).identity, start.step + min(limits)
                self._commits[index] = commits.Commits(folder, identity, start, last_step, ranks, store)
                self._to_come[index] = most

    def add(self, outputs: Any, batch: Any, index: int) -> None:
        assert self._run.in_hand is not None
        loader, delivery = self._run.in_hand
        engine = engine_of(loader)
        places = [] if engine.traits.batched else list(map(engine.maker.locate, delivery.job.refs))
        table = table_of(outputs, batch, places, mix_in(engine.maker.reader) is not None)
        if index in self._commits:
            self._commits[index].add(delivery.position, table)
            self._to_come[index] -= 1
        self._written[index] = delivery.position
        self._advance(index)

    def end(self) -> None:
        """Returns on every rank once all rows are committed."""
        self._advance(len(self._loaders))
        for loader in self._loaders:
            loader.close()  # or a rank that skipped batches could wait in one of them for this one
        if self._store is not None:
            self._wait_for_the_others()
            self._trainer.strategy.barrier()  # the store may end with rank 0

    def close(self, error: BaseException | None) -> None:
        if error is not None and self._store is not None:
            with suppress(RuntimeError):  # the store has ended
                self._store.compare_set("failure", "", f"Rank {self._trainer.global_rank} failed: {error!r}")
        for folder in self._folders:
            folder.close()

    def _advance(self, current: int) -> None:
        """The sources come in turn, so those before the current one have ended."""
        for index in [index for index in self._to_come if index < current]:
            has_run_out = self._loaders[index].ends_with(self._written[index])
            if self._to_come.pop(index) > 0 and not has_run_out:
                raise RuntimeError("Prediction stopped before the data's end. Was StopIteration raised?")
            self._commits[index].end()
        made = sum(each.advance() for each in self._commits.values())
        if made and self._store is not None:
            self._store.add("commits", made)

    def _wait_for_the_others(self) -> None:
        """Ranks may be far apart, so rank 0 goes on committing, and each commit renews the timeout."""
        patience = 2 * engine_of(self._loaders[0]).options.timeout + commits.MOST_SECONDS
        seen, since = 0, time.monotonic()
        while not self._store.check(["done"]):
            if self._store.check(["failure"]):
                raise RuntimeError(self._store.get("failure").decode())
            self._advance(len(self._loaders))
            if self._trainer.is_global_zero and all(each.is_done for each in self._commits.values()):
                self._store.set("done", "")
            if (made := self._store.add("commits", 0)) > seen:
                seen, since = made, time.monotonic()
            if time.monotonic() - since > patience:
                raise TimeoutError(f"Another rank has ended, or has written nothing for {patience:g} s.")
            time.sleep(_POLL_SECONDS * math.sqrt(self._trainer.world_size))

    def _checked(self, loader: Any) -> TrainerLoader:
        if not isinstance(loader, TrainerLoader) or internals.step_takes_iterator(self._trainer):
            raise TypeError(
                "PredictionWriter must know which samples each step has. Leave the fd.DataModule's loader "
                "unwrapped, and have predict_step take a batch, not a dataloader_iter."
            )
        engine = engine_of(loader)
        reader = engine.maker.reader
        is_drawn = any(
            isinstance(each, MixReader) and each.weights is not None for each in readers_in(reader)
        )
        is_drawn |= isinstance(reader, IndexedReader) and reader.may_repeat()
        if is_drawn or engine.plan.repeats > 1 or engine.traits.rows:
            raise ValueError(
                "PredictionWriter writes one row for each sample. Predict without Sampled, a Mix's weights, "
                "a Task's repeats and Sequences."
            )
        return loader

    def _paths(self) -> list[Path]:
        """Several sources get a subfolder each."""
        held: Any = self._trainer.predict_dataloaders
        if isinstance(held, TrainerLoader):
            return [self._path]
        names = list(map(str, held if isinstance(held, dict) else range(len(held))))
        if not all(re.fullmatch(r"[^\W_][\w .=+-]*", name) for name in names):
            raise ValueError(f"The sources' names must do as names of folders, unlike one of {names}.")
        for entry in self._path.glob("*"):
            if entry.name not in names and not (entry / NOTES).is_dir():
                raise not_ours(entry)
        return [self._path / name for name in names]

    def _opened(self, weights: str) -> list[tuple[Any, Any]]:
        """Each folder's position and schema, as rank 0 finds them."""
        if not self._trainer.is_global_zero:
            found = self._gathered(None)[0]
            if isinstance(found, str):
                raise RuntimeError(f"Rank 0 failed: {found}")
            return found
        try:
            for loader, folder in zip(self._loaders, self._folders, strict=True):
                folder.open()
                folder.begin(origin.checked_origin(folder, loader, weights))
        except Exception as error:
            self._gathered(str(error))
            raise
        return self._gathered([(folder.record["loader"], folder.schema) for folder in self._folders])[0]

    def _gathered(self, value: Any) -> list[Any]:
        values = [value] * self._trainer.world_size
        if len(values) > 1:
            dist.all_gather_object(values, value)
        return values
