"""Makes one batch from a job: load, prepare, augment, finish, collate. This is what workers run."""

from __future__ import annotations

import contextlib
import copy
import pickle
import time
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np

from flash_data.core.chain import Chain
from flash_data.core.reader import Reader, Ref
from flash_data.core.task import Task
from flash_data.errors import DataError, Misfits, Throttled, printable
from flash_data.io.local import whole_mappings
from flash_data.loading.plan.steps import Job, KeyJob
from flash_data.loading.run.device import DeviceCopy
from flash_data.loading.run.shuffle_quality import labels_of
from flash_data.loading.run.transport import dumps
from flash_data.sources.base import ShardedSource
from flash_data.support.counters import collecting, count, timed
from flash_data.support.generators import reachable
from flash_data.support.moment import Moment, at
from flash_data.support.randomness import for_repeats, generators, hashed, key_of, seeding_with
from flash_data.support.seeding import GlobalGenerators, OwnedGenerators, restoring_generators

Augment = Callable[[Any, np.random.Generator], Any]
Seeder = Callable[[int], None]
_USER_AUGMENT, _STEPS, _BATCH = key_of("augment"), key_of("steps"), key_of("batch")
_SALT = 0x9E3779B97F4A7C15
_UINT64 = (1 << 64) - 1
_TRIES = 3


@dataclass
class BatchResult:
    """A job's result. `skipped` maps places in the job to their errors."""

    batch: Any
    skipped: dict[int, DataError]
    figures: dict[str, float]
    seconds: float
    labels: list[Hashable] | None = None
    device_copy: DeviceCopy | None = None


@dataclass
class BatchMaker:
    """
    Attributes:
        prepared: The source's samples have been through `task.prepare`, by way of a cache.
        collates: False leaves a list of samples, for a collate that must run in the main process.
        seeding: "own" in a worker process, "borrowed" on the caller's thread, "none" on other threads.
        group_by: Gives the keys of a KeyJob's samples.
        moment: That of the current pass.
    """

    reader: Reader
    chain: Chain[Any]
    augment: Augment | None
    prepared: bool
    collates: bool
    skip: bool
    seeding: Literal["own", "borrowed", "none"]
    group_by: Callable[[Iterable[Any]], Iterable[Any]] | None = None
    moment: Moment = field(default_factory=Moment)
    _generators: GlobalGenerators = field(default_factory=GlobalGenerators)
    _owned: tuple[OwnedGenerators, OwnedGenerators] | None = None

    def __post_init__(self) -> None:
        self._traits, self._task = self.reader.traits(), self.chain.task
        self._fuses = not self.chain.replaced_steps() and self.collates

    def begin_pass(self, epoch: int) -> None:
        self.moment = Moment(epoch)
        self._owned = None  # the user may have put in other objects

    def make(self, job: Job) -> BatchResult:
        start = time.perf_counter()
        if isinstance(job, KeyJob):
            return BatchResult(self._group_keys(job), {}, {}, time.perf_counter() - start)
        skipped: dict[int, DataError] = {}
        labels = None
        with collecting() as figures, at(self.moment):
            try:
                batch, labels = self._seeded(job)
            except DataError as error:
                batch, skipped = self._without_bad(job, _light(error))
        return BatchResult(batch, skipped, dict(figures), time.perf_counter() - start, labels)

    def collate_here(self, samples: list[Any], job: Job) -> Any:
        """Collate in the main process, for functions that are bound to the model."""
        seeder = GlobalGenerators()
        with restoring_generators(), timed("collate"), at(self.moment):
            seeder.seed(int(job.seeds[0]) ^ _BATCH)
            return self._task.collate(samples)

    def key_of(self, ref: Ref) -> str | int | None:
        return self.reader.locate(ref)[1]

    def _group_keys(self, job: Job) -> list[float]:
        """NaN for a damaged sample, which its batch will then report."""
        refs = job.refs
        if self._traits.user_code and self.seeding != "own" and isinstance(refs, list):
            refs = pickle.loads(dumps(refs))  # a map may change a record in place, and will get it again
        try:
            return self._seeded(KeyJob(refs, job.seeds))[0]
        except DataError:
            each = (job.part(place, place + 1) for place in range(len(job.seeds)))
            return [np.nan] if len(job.seeds) == 1 else [self._group_keys(one)[0] for one in each]

    def _without_bad(self, job: Job, error: DataError) -> tuple[Any, dict[int, DataError]]:
        """The batch of the good samples, if any, and the others' errors."""
        bad: dict[int, DataError] = {}
        good, tries = list(range(len(job.seeds))), _TRIES + 1
        for _ in range(_TRIES + len(good)):  # a fault of the storage may come and go
            if isinstance(error, Throttled):
                break
            if isinstance(error, Misfits) and error.size == len(good):  # else a Task collated something else
                bad |= {good[p]: self._located(copy.copy(error), job.refs[good[p]]) for p in error.places}
            elif tries := tries - 1:
                bad |= self._find_bad(job, good)
            if not self.skip or not tries:
                raise next(iter(bad.values()), error) if not self.skip else error
            good = [place for place in good if place not in bad]
            try:
                return self._seeded(job.pick(good))[0] if good else None, bad
            except DataError as again:
                error = _light(again)
        raise error  # the samples are sound one by one, and do not fit together

    def _find_bad(self, job: Job, places: list[int]) -> dict[int, DataError]:
        bad = {}
        for place in places:
            ref = job.refs[place]
            try:
                with collecting():
                    self._seeded(job.part(place, place + 1))
            except DataError as error:
                bad[place] = error if error is ref else self._located(_light(error), ref)
                if not self.skip or isinstance(error, Throttled):
                    raise error from error.__cause__
        return bad

    def _located(self, error: DataError, ref: Ref) -> DataError:
        file, key = self.reader.locate(ref)
        error.file = error.file or file
        error.sample = key if error.sample is None else error.sample
        return error

    def _seeded(self, job: Job) -> tuple[Any, list[Hashable] | None]:
        """The batch, and its labels where those tell how well it is mixed."""
        if self.seeding == "none":
            return self._traced(job, None, None)
        is_borrowed = self.seeding == "borrowed"
        if self._owned is None:
            readers = self._read_on_threads if is_borrowed else tuple
            self._owned = (
                OwnedGenerators((self.reader,), readers, restores=is_borrowed),
                OwnedGenerators((self._task, self.augment), readers, restores=is_borrowed),
            )
        of_source, of_steps = self._owned
        first, seed = int(job.seeds[0]), self._generators.seed

        def traced() -> Any:
            return self._traced(job, of_source.seeder(seed), of_steps.seeder(seed))

        work = partial(of_source.run, partial(of_steps.run, traced, first ^ _STEPS), first)
        with restoring_generators() if is_borrowed else contextlib.nullcontext():
            return self._generators.run(work)

    def _read_on_threads(self) -> tuple[object, ...]:
        return tuple(reachable((self.reader,), lambda value: isinstance(value, ShardedSource)).values())

    def _traced(self, job: Job, seed_source: Seeder | None, seed_steps: Seeder | None) -> Any:
        """Names the sample in an error from users' code."""
        each = _Each(job.seeds, self.chain.repeats, seed_source)
        try:
            with seeding_with(each), whole_mappings():
                samples = self._samples(job, each)
                each.seed = seed_steps
                if self.group_by is not None and isinstance(job, KeyJob):
                    return list(self.group_by(each(samples))), None
                labels = labels_of(samples) if self._task.training and not self._traits.batched else None
                return self._batch(samples, job, each), labels
        except DataError:
            raise
        except Exception as error:
            if each.current is not None:
                file, key = self.reader.locate(job.refs[each.current])
                error.add_note(printable(f"While loading sample {key!r}" + (f" of {file}." if file else ".")))
            raise

    def _samples(self, job: Job, each: _Each) -> Sequence[Any]:
        if isinstance(job.refs, list) and any(issubclass(k, DataError) for k in set(map(type, job.refs))):
            raise next(ref for ref in job.refs if isinstance(ref, DataError))
        each.seed_batch()
        with timed("read"):
            return self.reader.load(job.refs)

    def _batch(self, samples: Sequence[Any], job: Job, each: _Each) -> Any:
        task = self._task
        if self._traits.batched:
            return task.collate(samples[0]) if self._traits.collate and self.collates else samples[0]
        if isinstance(samples, Mapping) or len(samples) != len(job.seeds):
            raise TypeError(
                f"The source gave a {type(samples).__name__} of {len(samples)} for {len(job.seeds)} samples. "
                "get_batch and __getitems__ must return a list with one sample for each index."
            )
        if task.stage == "predict":
            samples = self.chain.with_keys(samples, list(map(self.key_of, job.refs)))
        each.salt = _STEPS  # the same whether or not a cache spared the load some calls
        if self._fuses and self.augment is None:
            each.seed_batch()
            return self.chain.run(samples, each.seeds, self.prepared)
        fused = (
            self.chain.run_to_samples(samples, each.seeds, self.prepared) if self.augment is None else None
        )
        if fused is None:
            samples = self._step_by_step(samples, each.seeds, each)
        else:
            with timed("augment"):
                samples = [task.finish(sample) for sample in each(fused)] if task.training else fused
        each.seed_batch()
        if self._fuses:
            return self.chain.run(samples, each.seeds, True)
        with timed("collate"):
            return task.collate(samples) if self.collates else samples

    def _step_by_step(self, samples: Sequence[Any], seeds: np.ndarray, each: _Each) -> list[Any]:
        """The steps for each sample, up to where the chain takes over, or else up to `collate`."""
        task, done, preparing, clock = self._task, [], 0.0, time.perf_counter
        augments = (
            task.training and not self._fuses and getattr(task.augment, "__func__", 0) is not Task.augment
        )
        task_rngs, user_rngs = generators(seeds), generators(hashed(_USER_AUGMENT, seeds))
        begun = clock()
        times, originals = len(seeds) // len(samples), list[Any]()
        for row, sample in enumerate(each(samples if times == 1 else list(samples) * times)):
            start = clock()
            if type(sample) is dict:  # steps often assign to it, and it may be the data set's own
                sample = sample.copy()
            if not self.prepared and row < len(samples):
                sample = task.prepare(sample)
            if times > 1:
                originals.append(sample)
                sample = copy.deepcopy(originals[row % len(samples)])
            preparing += clock() - start
            if self.augment is not None:
                sample = self.augment(sample, next(user_rngs))
            if augments:
                sample = task.augment(sample, next(task_rngs))
            done.append(sample if self._fuses else task.finish(sample))
        count("decode", preparing)
        count("augment", clock() - begun - preparing)
        return done


def _light(error: DataError) -> DataError:
    """The error without what its frames held, which would stay in memory while the job is tried again."""
    traceback.clear_frames(error.__traceback__)
    return error


class _Each:
    """Walks a batch's samples, seeding the global generators for each and noting which one is in hand."""

    def __init__(self, seeds: np.ndarray, repeats: int, seed: Seeder | None) -> None:
        self.seeds, self._count, self.seed = for_repeats(seeds, repeats), len(seeds), seed
        self.salt = 0
        self.current: int | None = None

    def seed_batch(self) -> None:
        if self.seed is not None:
            self.seed(int(self.seeds[0]) ^ _BATCH ^ self.salt)

    def __call__(self, samples: Iterable[Any], own_seeds: np.ndarray | None = None) -> Iterator[Any]:
        seeds, salt, outer = (self.seeds if own_seeds is None else own_seeds).tolist(), 0, self.current
        whole = isinstance(samples, Sequence) and len(samples) in (self._count, len(self.seeds))
        if own_seeds is None:
            self.salt = salt = (self.salt + _SALT) & _UINT64  # so that two maps do not draw the same numbers
        for place, sample in enumerate(samples):
            self.current = place % self._count if whole else outer
            if self.seed is not None:
                self.seed(seeds[place % len(seeds)] ^ salt)
            yield sample
        self.current = outer
