"""Makes one batch from a job, by loading its samples and running the Plan. This is what workers run."""

from __future__ import annotations

import contextlib
import copy
import pickle
import time
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from flash_data.augment.adapter import adapted, with_rng
from flash_data.augment.choice import During, at_epoch
from flash_data.cache import Cached, Preparation
from flash_data.core.plan import NO_SEEDS, Plan, Setting, each_sample
from flash_data.core.reader import IndexedReader, Location, Reader, Ref, readers_in
from flash_data.core.records import approximate_size
from flash_data.core.task import (
    Task,
    bound,
    has_on_device,
    in_stage,
    replaced_steps,
    runs_user_code,
    with_own_steps,
)
from flash_data.errors import DataError, Misfits, Throttled, printable
from flash_data.io.local import only_jpeg_heads, whole_mappings
from flash_data.io.urls import is_local
from flash_data.loading.batch_by import Buckets, Budget, is_by_size, number_for
from flash_data.loading.plan.steps import EarlyJob, Job, KeyJob, MeasureJob
from flash_data.loading.run.changes import UsersState, state_of
from flash_data.loading.run.device import Shipment
from flash_data.loading.run.kept import Kept, are_dear_to_load, keep
from flash_data.loading.run.pickling import dumps
from flash_data.loading.run.shuffle_quality import labels_of
from flash_data.sources.base import ShardedSource
from flash_data.support.contacts import Contacts, note_file, noting_versions
from flash_data.support.counters import collecting, timed
from flash_data.support.files import Versions
from flash_data.support.optional import is_built_in, is_ours
from flash_data.support.randomness import for_repeats, key_of, seeding_with
from flash_data.support.seeding import (
    GlobalGenerators,
    OwnedGenerators,
    reachable,
    restoring_generators,
    seed_globals,
)

T = TypeVar("T")
Seeding = Literal["own", "borrowed", "none"]
Seeder = Callable[[int], None]
_USER_AUGMENT, _STEPS, _BATCH = key_of("augment"), key_of("steps"), key_of("batch")
_SALT = 0x9E3779B97F4A7C15
_UINT64 = (1 << 64) - 1
_TRIES = 3
_SIZED_ONE_IN = np.uint64(4)


class Measured(NamedTuple):
    """Each sample's size or bucket, about how many bytes some have, and perhaps the samples."""

    numbers: Sequence[float] | np.ndarray
    bytes: np.ndarray
    kept: list[Kept]


@dataclass
class BatchResult:
    """A job's result.

    Attributes:
        skipped: The errors, by place in the job.
        rests_on: For an EarlyJob, the files that were read. None for any job that has used unknown others.
    """

    batch: Any
    skipped: dict[int, DataError]
    figures: dict[str, float]
    seconds: float
    labels: list[Hashable] | None = None
    device_copy: Shipment | None = None
    rests_on: Versions | None = None
    measured: Measured | None = None


class CompiledTask:
    """A loader's copy of a Task, and its Plan for the current pass with the user's steps in it.

    A Plan does not pickle, so a process that is sent this makes its own.
    """

    def __init__(self, task: Task, setting: Setting) -> None:
        self.task, self.setting = task, setting

    def __getstate__(self) -> dict[str, Any]:
        return {"task": self.task, "setting": self.setting}

    def compile(self, **changes: Any) -> None:
        self.setting = replace(self.setting, **changes)
        self.plan = self._compiled()
        self.has_on_device = has_on_device(self.task)

    @cached_property
    def plan(self) -> Plan:
        return self._compiled()

    @cached_property
    def has_on_device(self) -> bool:
        return has_on_device(self.task)

    def preparation(self) -> Preparation:
        """The part of the Plan that a cache keeps."""
        has_augment = self.task.training and self.setting.augment is not None
        return Preparation(
            run=self._for_cache,
            key=self._cache_key,
            name=f"{type(self.task).__name__}.prepare ({self.task.stage})",
            user_code=any(op.place == "python" for op in self.plan.cached),
            shares_samples=not has_augment and not replaced_steps(self.task),
        )

    def _for_cache(self, samples: Sequence[Any]) -> list[Any]:
        return self.plan.for_cache(samples)

    def _cache_key(self) -> object:
        if self.plan.cache_key is None:
            return copy.copy(self.task)
        # A subclass may have added ops to a Plan whose key knows nothing of them.
        users_ops = [op for op in self.plan.cached if not type(op).__module__.startswith("flash_data.")]
        return self.plan.cache_key, users_ops

    def _compiled(self) -> Plan:
        plan, augment = bound(self.task, self.setting), self.setting.augment
        if augment is None or not self.task.training:
            return with_own_steps(self.task, plan)
        ops = []
        for number, step in enumerate(_active_steps(at_epoch(augment, self.setting.epoch))):
            function = plan.adapt(step, True) if plan.adapt else adapted(step, roles=self.setting.info.roles)
            ops.append(each_sample("augment=", with_rng(function), _USER_AUGMENT + number))
            ops[-1].place = "native" if is_built_in(step) else "python"
        return with_own_steps(self.task, plan, ops)


def _active_steps(augment: Any) -> list[Any]:
    if type(augment) is During:
        return _active_steps(augment.step) if augment.is_active else []
    is_list = isinstance(augment, list | tuple)
    return [step for part in augment for step in _active_steps(part)] if is_list else [augment]


@dataclass
class BatchMaker:
    """
    Attributes:
        prepared: The source's samples have been through `task.prepare`, by way of a cache.
        collates: False leaves a list of samples, for a collate that must run in the main process.
        seeding: "own" in a worker process, "borrowed" on the caller's thread, "none" on other threads.
        reads_apart: Lanes run in a process of their own, and seal their records.
    """

    reader: Reader
    compiled: CompiledTask
    prepared: bool
    collates: bool
    skip: bool
    seeding: Seeding
    group_by: Literal["size"] | Callable[[Any], float] | None
    batch_by: Budget | Buckets | None = None
    reads_apart: bool = False
    _generators: GlobalGenerators = field(default_factory=GlobalGenerators)
    _of_source: OwnedGenerators | None = None
    _of_steps: OwnedGenerators | None = None

    def __post_init__(self) -> None:
        self._traits, self._task = self.reader.traits(), self.compiled.task

    def begin_pass(self, epoch: int) -> None:
        self.compiled.compile(epoch=epoch)
        self._of_source = self._of_steps = None  # the user may have put in other objects

    @property
    def epoch(self) -> int | None:
        return self.compiled.setting.epoch

    def for_epoch(self, epoch: int | None) -> BatchMaker:
        """Another maker, with its own copy of the Task, since two epochs' batches may be made at once."""
        setting = replace(self.compiled.setting, epoch=epoch)
        compiled = CompiledTask(in_stage(self._task, self._task.stage), setting)
        compiled.compile()
        other = copy.copy(self)
        other.compiled, other._task, other._of_steps = compiled, compiled.task, None
        return other

    def users_state(self) -> UsersState | None:
        """That of all which takes part in making batches."""
        if not is_ours(self._task.make_plan):  # it may look at anything, and is promised a call in each pass
            return None
        return state_of(self.reader, self._task, self.compiled.setting.augment, self.group_by, self.batch_by)

    def make(self, job: Job) -> BatchResult:
        job = job.unsealed() if self.reads_apart else job
        contacts = Contacts.current
        before = contacts and contacts.count()
        versions: Versions | None = {}
        if isinstance(job, EarlyJob):
            with noting_versions() as versions:
                if isinstance(self.reader, IndexedReader):
                    for file in filter(None, {self.reader.locate(ref)[0] for ref in job.refs}):
                        note_file(file)
                made = self._make(job)
            versions = versions if all(map(is_local, versions)) else None
        else:
            made = self._make(job)
        made.rests_on = versions if before == (contacts and contacts.count()) else None
        return made

    def _make(self, job: Job) -> BatchResult:
        start = time.perf_counter()
        if isinstance(job, KeyJob):
            return BatchResult(self._group_keys(job), {}, {}, time.perf_counter() - start)
        skipped: dict[int, DataError] = {}
        labels = None
        with collecting() as figures:
            try:
                batch, labels = self._from_heads(job) or self._seeded(job)
            except DataError as error:
                batch, skipped = self._without_bad(job, _light(error))
        seconds = time.perf_counter() - start
        if isinstance(job, MeasureJob):
            return BatchResult(None, skipped, dict(figures), seconds, measured=batch)
        return BatchResult(batch, skipped, dict(figures), seconds, labels)

    def collate_here(self, samples: list[Any], job: Job) -> Any:
        """Collate in the main process, for functions that are bound to the model."""
        with restoring_generators(), timed("collate"):
            seed_globals(int(job.seeds[0]) ^ _BATCH)
            return self._task.collate(samples)

    def key_of(self, ref: Ref) -> str | int | None:
        return self.locate(ref)[1]

    def locate(self, ref: Ref) -> Location:
        return self._location(Job([ref], NO_SEEDS).unsealed().refs[0] if self.reads_apart else ref)

    def _location(self, ref: Ref) -> Location:
        return ref.location if type(ref) is Kept else self.reader.locate(ref)

    def _group_keys(self, job: Job) -> list[float]:
        """NaN for a damaged sample, which its batch will then report."""
        refs = job.refs
        if self._traits.user_code and self.seeding != "own" and isinstance(refs, list):
            refs = pickle.loads(dumps(refs))  # a map may change a record in place, and will get it again
        try:
            return self._seeded(KeyJob(refs, job.seeds))[0]
        except DataError:
            if len(job.seeds) == 1:
                return [np.nan]
            return [self._group_keys(job.part(place, place + 1))[0] for place in range(len(job.seeds))]

    def _group_key(self, sample: Any) -> float:
        function: Any = self.compiled.plan.size_of if self.group_by == "size" else self.group_by
        key = function(sample)
        try:
            return float(key)
        except (TypeError, ValueError):
            raise TypeError(f"group_by must give one number for a sample, not {key!r:.80}.") from None

    def _from_heads(self, job: Job) -> tuple[Measured, None] | None:
        """Sizes need only the images' headers, unless a cache or users' code would get to see the bytes."""
        if not isinstance(job, MeasureJob) or not is_by_size(self.batch_by) or self._traits.user_code:
            return None
        plan, layers = self.compiled.plan, readers_in(self.reader)
        if runs_user_code(self._task, plan) or any(isinstance(layer, Cached) for layer in layers):
            return None
        if isinstance(self.reader, IndexedReader):  # it has no extents, and its samples may be kept
            return None
        with contextlib.suppress(DataError), only_jpeg_heads():  # a header may be longer
            return self._seeded(job)[0]._replace(kept=[]), None
        return None

    def _measured(self, samples: Sequence[Any], job: Job, seeds: _SampleSeeds) -> Measured:
        assert self.batch_by is not None
        sizes = np.zeros(len(samples))
        for place in np.flatnonzero(job.seeds % _SIZED_ONE_IN == 0).tolist():
            sizes[place] = 1 + approximate_size(samples[place])
        is_dear = self._traits.user_code or (
            not self.prepared and are_dear_to_load(self.reader, samples, job.refs[0])
        )
        kept = list(keep(self.reader, samples, job.refs)) if is_dear else []
        if not is_by_size(self.batch_by):
            return Measured([number_for(self.batch_by, sample) for sample in seeds(samples)], sizes, kept)
        seeds.begin_steps()
        output_sizes: Any = self.compiled.plan.output_sizes
        return Measured(output_sizes(samples, job.seeds, self.prepared) @ [1 << 24, 1], sizes, kept)

    def _without_bad(self, job: Job, error: DataError) -> tuple[Any, dict[int, DataError]]:
        """The batch of the good samples, if any, and the others' errors."""
        bad: dict[int, DataError] = {}
        good = list(range(len(job.seeds)))
        searches = 0
        for _ in range(_TRIES + len(good)):  # a fault of the storage may come and go
            if isinstance(error, Throttled):
                break
            if isinstance(error, Misfits) and error.size == len(good):  # else a Task collated something else
                bad |= {good[p]: self._located(copy.copy(error), job.refs[good[p]]) for p in error.places}
            elif searches < _TRIES:
                searches += 1
                bad |= self._find_bad(job, good)
            else:
                break
            if not self.skip:
                raise next(iter(bad.values()), error)
            good = [place for place in good if place not in bad]
            if not good:
                return None, bad
            try:
                return self._seeded(job.pick(good))[0], bad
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
        file, key = self._location(ref)
        error.file = error.file or file
        error.sample = key if error.sample is None else error.sample
        return error

    def _seeded(self, job: Job) -> tuple[Any, list[Hashable] | None]:
        """The batch, and its labels where those tell how well it is mixed."""
        if self.seeding == "none":
            return self._traced(job, None, None)
        is_borrowed = self.seeding == "borrowed"
        readers = self._read_on_threads if is_borrowed else tuple
        if self._of_source is None:
            self._of_source = OwnedGenerators((self.reader,), readers, restores=is_borrowed)
        if self._of_steps is None:
            steps = self._task, self.compiled.setting.augment
            self._of_steps = OwnedGenerators(steps, readers, restores=is_borrowed)
        of_source, of_steps = self._of_source, self._of_steps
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
        seeds = _SampleSeeds(job.seeds, self.compiled.plan.repeats, seed_source)
        try:
            with seeding_with(seeds), whole_mappings():
                samples = self._samples(job, seeds)
                seeds.seed = seed_steps
                if isinstance(job, KeyJob):
                    return list(map(self._group_key, seeds(samples))), None
                if isinstance(job, MeasureJob):
                    return self._measured(samples, job, seeds), None
                labels = labels_of(samples) if self._task.training and not self._traits.batched else None
                return self._batch(samples, job, seeds), labels
        except DataError:
            raise
        except Exception as error:
            if seeds.current is not None:
                file, key = self._location(job.refs[seeds.current])
                error.add_note(printable(f"While loading sample {key!r}" + (f" of {file}." if file else ".")))
            raise

    def _samples(self, job: Job, seeds: _SampleSeeds) -> Sequence[Any]:
        # Copying the list brings its records into the processor's cache all at once, not one after another.
        if isinstance(job.refs, list) and any(issubclass(k, DataError) for k in set(map(type, job.refs[:]))):
            raise next(ref for ref in job.refs if isinstance(ref, DataError))
        seeds.seed_batch()
        with timed("read"):
            if self.batch_by is None or Kept not in set(map(type, job.refs)):
                return self._loaded(job)
            rest = job.pick([place for place, ref in enumerate(job.refs) if type(ref) is not Kept])
            with seeding_with(_SampleSeeds(rest.seeds, 1, seeds.seed)):
                loaded = iter(self._loaded(rest) if rest.refs else ())
            return [pickle.loads(ref.pickled) if type(ref) is Kept else next(loaded) for ref in job.refs]

    def _loaded(self, job: Job) -> Sequence[Any]:
        is_indexed = isinstance(self.reader, IndexedReader)
        samples = self.reader.load(np.asarray(job.refs, np.int64) if is_indexed else job.refs)
        if isinstance(samples, Mapping) or len(samples) != len(job.seeds):
            raise TypeError(
                f"The source gave a {type(samples).__name__} of {len(samples)} for {len(job.seeds)} samples. "
                "get_batch and __getitems__ must return a list with one sample for each index."
            )
        return samples

    def _batch(self, samples: Sequence[Any], job: Job, seeds: _SampleSeeds) -> Any:
        task, plan = self._task, self.compiled.plan
        if self._traits.batched:
            return task.collate(samples[0]) if self._traits.collate and self.collates else samples[0]
        if task.stage == "predict" and plan.with_keys is not None:
            samples = plan.with_keys(samples, list(map(self.key_of, job.refs)))
        seeds.begin_steps()
        batch = plan.through_ops(samples, seeds.values, prepared=self.prepared)
        seeds.seed_batch()
        with timed("collate"):
            return plan.layout(batch) if self.collates else batch


def _light(error: DataError) -> DataError:
    """The error without what its frames held, which would stay in memory while the job is tried again."""
    traceback.clear_frames(error.__traceback__)
    return error


class _SampleSeeds:
    """Walks a batch's samples, seeding the global generators for each and noting which one is in hand."""

    def __init__(self, seeds: np.ndarray, repeats: int, seed: Seeder | None) -> None:
        self.values = for_repeats(seeds, repeats)
        self.seed = seed
        self.salt = 0
        self.current: int | None = None
        self._places = np.arange(len(seeds))

    def seed_batch(self) -> None:
        if self.seed is not None:
            self.seed(int(self.values[0]) ^ _BATCH ^ self.salt)

    def begin_steps(self) -> None:
        self.salt = _STEPS  # the same whether or not a cache spared the load some calls
        self.seed_batch()

    def __call__(self, samples: Iterable[T], own_seeds: np.ndarray | None = None) -> Iterator[T]:
        outer, places = self.current, self._places.tolist()
        if own_seeds is None and outer is not None:  # a sample's own code reads another source, and draws on
            yield from samples
            return
        seeds = (self.values if own_seeds is None else own_seeds).tolist()
        salt = 0
        is_whole = isinstance(samples, Sequence) and len(samples) in (len(places), len(self.values))
        if own_seeds is None:
            self.salt = salt = (self.salt + _SALT) & _UINT64  # so that two maps do not draw the same numbers
        for number, sample in enumerate(samples):
            self.current = places[number % len(places)] if is_whole and outer is None else outer
            if self.seed is not None:
                self.seed(seeds[number % len(seeds)] ^ salt)
            yield sample
        self.current = outer

    @contextlib.contextmanager
    def only(self, rows: np.ndarray, count: int) -> Iterator[None]:
        whole = self.values, self._places, self.salt
        if self.current is None and count == len(self._places):
            self.values = self.values[rows]
            self._places = self._places[rows]
            self.salt = key_of(self.salt)
        try:
            yield
        finally:
            self.values, self._places, self.salt = whole
