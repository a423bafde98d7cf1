"""Introduces a source and what a user passes as `task=` to each other, and settles where the work runs."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch

from flash_data.cache import Preparation, cached
from flash_data.cache.key import Unkeyable, value_digest
from flash_data.core.learning import Learner, ReaderAdapter
from flash_data.core.plan import Setting
from flash_data.core.reader import CacheSettings, Reader, Traits
from flash_data.core.task import Task, in_stage, replaced_steps
from flash_data.loading.options import LoaderOptions
from flash_data.loading.run.work import BatchMaker, CompiledTask, Seeding
from flash_data.sources.base import Source

log = logging.getLogger("flash_data")
GivenTask = Task | Callable[[list[Any]], Any] | None


class WorkerConfig(NamedTuple):
    """`adapts` lets the threads' number follow what helps."""

    kind: Literal["thread", "process"]
    workers: int
    adapts: bool


class CollateTask(Task):
    """The default Task, with a bare function for its `collate`."""

    def __init__(self, function: Callable[[list[Any]], Any]) -> None:
        self._function = function
        self.needs_main_process = _holds_model(function)

    def collate(self, samples: list[Any]) -> Any:
        return self._function(samples)

    def __copy__(self) -> CollateTask:
        return CollateTask(self._function)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | ({"_function": None} if self.needs_main_process else {})


def own_task(task: GivenTask, stage: str) -> Task:
    if isinstance(task, type) and issubclass(task, Task):
        raise TypeError(f"Pass an instance of the Task: {task.__name__}(), not the class.")
    if task is None or isinstance(task, Task):
        return in_stage(Task() if task is None else task, stage)
    if callable(task):
        return in_stage(CollateTask(task), stage)
    raise TypeError(f"A task must be an fd.Task or a collate function, not {type(task).__name__}.")


def with_transform(source: Source, transform: Callable[[Any], Any] | None, task: GivenTask) -> Source:
    """The source after a DataModule's `transform=`, which is told what the Task reads."""
    if transform is None:
        return source
    adapt = own_task(task, "train").make_plan(Setting(info=source.make_info())).adapt
    return source.map(transform if adapt is None else adapt(transform, False))


def set_up(
    reader: Reader,
    given: GivenTask,
    stage: str,
    options: LoaderOptions,
    device: torch.device | None,
    default_workers: int,
    earlier: BatchMaker | None = None,
) -> tuple[BatchMaker, WorkerConfig]:
    """`earlier` is the maker of the Task before, whose cache stays if it holds the same."""
    traits, task = reader.traits(), own_task(given, stage)
    _check_source(traits, given, options)
    task.receive_info(reader.info)
    if isinstance(task, ReaderAdapter):
        reader = task.adapt_reader(reader)
    if isinstance(task, Learner):
        task.fit(reader)
    setting = Setting(
        info=reader.info, augment=options.augment, device=None if device is None else str(device)
    )
    compiled = CompiledTask(task, setting)
    plan = compiled.plan  # with the steps of every epoch
    if plan.slow_steps:
        names = ", ".join(dict.fromkeys(plan.slow_steps))
        log.warning("These steps run in Python, as written, which is slower: %s.", names)
    collates = not (traits.uses_task and isinstance(task, CollateTask) and task.needs_main_process)
    task_has_user_code = traits.uses_task and collates and plan.runs_user_code()
    task_has_user_code |= any(op.place == "python" for op in plan.ops)

    prepared = False
    if options.cache is not None:
        preparation = Preparation(
            run=compiled.for_cache,
            key=compiled.cache_key,
            name=f"{type(task).__name__}.prepare ({stage})",
            user_code=any(op.place == "python" for op in plan.cached),
            shares_samples=_shares_samples(compiled),
        )
        if earlier is not None and _prepares_alike(earlier.compiled, compiled):
            reader, prepared = earlier.reader, earlier.prepared
        else:
            folder = None if options.cache == "memory" else options.cache
            settings = CacheSettings(folder, options.cache_key, options.cache_bytes)
            reader, prepared = cached(reader, settings, preparation)
        traits = reader.traits()

    workers, seeding = _workers(traits, traits.user_code or task_has_user_code, options, default_workers)
    if plan.needs_seeding and seeding == "none":
        raise ValueError(
            "On threads, steps that run as written cannot draw the same for every frame of a window. "
            'Use executor="auto" or "process", or num_workers=0.'
        )
    is_in_process = workers.kind == "thread" or workers.workers == 0
    pins_memory = device is not None and device.type == "cuda" and is_in_process
    compiled.compile(replace(setting, epoch=0, pins_memory=pins_memory))
    maker = BatchMaker(
        reader=reader,
        compiled=compiled,
        prepared=prepared,
        collates=collates,
        skip=options.on_error == "skip",
        seeding=seeding,
        group_by=options.group_by and functools.partial(_group_keys, compiled, options.group_by),
    )
    if options.group_by == "size" and plan.size_of is None:
        raise TypeError(
            f'{type(task).__name__} does not know the size of a sample, so it takes no group_by="size". '
            'Pass a function, such as lambda sample: len(sample["tokens"]).'
        )
    return maker, workers


def _check_source(traits: Traits, given: GivenTask, options: LoaderOptions) -> None:
    if traits.batched and ((options.train and options.augment is not None) or options.cache is not None):
        raise ValueError("A batched source skips the Task, so it takes no augment= or cache=. Use .map().")
    if (traits.batched or traits.rows) and options.group_by is not None:
        raise ValueError("This source decides what shares a batch, so it takes no group_by=.")
    if not traits.uses_task and given is not None and type(given) is not Task:
        name = getattr(given, "__qualname__", type(given).__name__)
        raise ValueError(
            f"The source makes finished batches, so task={name} cannot be used. Leave task= out, or give a "
            "source of samples, such as a DataLoader's dataset. fd.dali.Pipeline takes collate=True."
        )


def _workers(
    traits: Traits, user_code: bool, options: LoaderOptions, default_workers: int
) -> tuple[WorkerConfig, Seeding]:
    count = default_workers if options.num_workers is None else int(options.num_workers)
    kind = options.executor
    if kind == "process" and traits.threads_only:
        raise ValueError('This source cannot run in worker processes. Use executor="auto" or "thread".')
    if kind == "auto":
        kind = "process" if user_code and not traits.threads_only and not traits.batched else "thread"
    seeding: Seeding = "none"
    if user_code and (count == 0 or kind == "process"):
        seeding = "own" if count else "borrowed"
    is_left_to_us = options.num_workers is None and options.executor == "auto"
    return WorkerConfig(kind, count, is_left_to_us and kind == "thread" and seeding == "none"), seeding


def _group_keys(compiled: CompiledTask, group_by: Any, samples: Iterable[Any]) -> Iterator[float]:
    function = compiled.plan.size_of if group_by == "size" else group_by
    for sample in samples:
        key = function(sample)
        try:
            yield float(key)
        except (TypeError, ValueError):
            raise TypeError(f"group_by must give one number for a sample, not {key!r:.80}.") from None


def _shares_samples(compiled: CompiledTask) -> bool:
    """Whether only the Task's own ops see the cache's samples."""
    has_augment = compiled.task.training and compiled.setting.augment is not None
    return not has_augment and not replaced_steps(compiled.task)


def _prepares_alike(old: CompiledTask, new: CompiledTask) -> bool:
    return _shares_samples(old) == _shares_samples(new) and has_same_value(old.cache_key(), new.cache_key())


def is_same_task(old: GivenTask, new: GivenTask) -> bool:
    if isinstance(old, Task) and isinstance(new, Task):
        before, after = Task.__getstate__(old), Task.__getstate__(new)
        alike = type(old) is type(new) and before.keys() == after.keys()
        return alike and all(has_same_value(value, after[name]) for name, value in before.items())
    return old == new or has_same_value(old, new)


def has_same_value(old: object, new: object) -> bool:
    try:
        return old is new or value_digest(old) == value_digest(new)
    except Unkeyable:
        return False


def _holds_model(function: Any) -> bool:
    """Whether it is a method, closure or partial of a model, whose copy in a worker would go stale."""
    if isinstance(function, functools.partial):
        held = [*function.args, *function.keywords.values()]
        return _holds_model(function.func) or any(map(_is_model, held))
    if inspect.isfunction(function):
        return any(map(_is_model, inspect.getclosurevars(function).nonlocals.values()))
    return _is_model(function)


def _is_model(value: Any) -> bool:
    return isinstance(getattr(value, "__self__", value), torch.nn.Module)
