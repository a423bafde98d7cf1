"""Introduces a source and a Task to each other, and settles where their work will run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from flash_data.cache import Preparation, cached
from flash_data.core.chain import Chain
from flash_data.core.learning import Learner
from flash_data.core.reader import CacheSettings, Reader
from flash_data.core.task import Task
from flash_data.loading.options import LoaderOptions
from flash_data.loading.run.work import Augment, BatchMaker
from flash_data.loading.tasks import CollateTask, has_same_value, own_task, with_rng
from flash_data.ops.during import During, is_active
from flash_data.sources.registry import MAP_ADAPTERS
from flash_data.support.optional import is_built_in


class Workforce(NamedTuple):
    """`adapts` lets the threads' number follow what helps."""

    kind: Literal["thread", "process"]
    workers: int
    adapts: bool


def set_up(
    reader: Reader,
    given: Task | Callable[[list[Any]], Any] | None,
    stage: str,
    options: LoaderOptions,
    device: torch.device | None,
    default_workers: int,
    earlier: BatchMaker | None = None,
) -> tuple[BatchMaker, Workforce]:
    traits, task = reader.traits(), own_task(given, stage)
    task.receive_info(reader.info)
    chain = task.make_chain()
    if isinstance(chain, Learner):
        chain.fit(reader)
    chain.device = None if device is None else str(device)
    chain.begin(options.augment)
    if traits.adapt_chain is not None:
        traits.adapt_chain(chain)
    augment = _adapted(options.augment, chain) if options.train and options.augment is not None else None
    if traits.batched and (augment is not None or options.cache is not None):
        raise ValueError("A batched source skips the Task, so it takes no augment= or cache=. Use .map().")
    if (traits.batched or traits.rows) and options.group_by is not None:
        raise ValueError("This source decides what shares a batch, so it takes no group_by=.")
    size_of = chain.size_of if isinstance(options.group_by, str) else options.group_by
    if not traits.uses_task and given is not None and type(given) is not Task:
        name = getattr(given, "__qualname__", type(given).__name__)
        raise ValueError(
            f"The source makes finished batches, so task={name} cannot be used. Leave task= out, or give a "
            "source of samples, such as a DataLoader's dataset. fd.dali.Pipeline takes collate=True."
        )
    reader = chain.adapt_reader(reader)
    chain.shares_samples, prepared = augment is None and not chain.replaced_steps(), False
    if options.cache is not None and earlier is not None and _prepares_alike(earlier.chain, chain):
        reader, prepared = earlier.reader, earlier.prepared
        traits = reader.traits()
    elif options.cache is not None:
        folder = None if options.cache == "memory" else options.cache
        settings = CacheSettings(folder, options.cache_key, options.cache_bytes)
        reader, prepared = cached(reader, settings, _preparation(chain))
        traits = reader.traits()

    user_code = traits.user_code or (traits.uses_task and chain.runs_user_code())
    user_code = user_code or (augment is not None and not is_built_in(augment))
    kind, workers = (
        options.executor,
        default_workers if options.num_workers is None else int(options.num_workers),
    )
    if kind == "process" and traits.threads_only:
        raise ValueError('This source cannot run in worker processes. Use executor="auto" or "thread".')
    if kind == "auto":
        kind = "process" if user_code and not traits.threads_only and not traits.batched else "thread"
    seeding: Literal["own", "borrowed", "none"] = "none"
    if user_code and (workers == 0 or kind == "process"):
        seeding = "own" if workers else "borrowed"
    elif chain.needs_seeding:
        raise ValueError(
            "On threads, steps that run as written cannot draw the same for every frame of a window. "
            'Use executor="auto" or "process", or num_workers=0.'
        )
    chain.pins_memory = device is not None and device.type == "cuda" and (kind == "thread" or workers == 0)
    maker = BatchMaker(
        reader=reader,
        chain=chain,
        augment=None if augment is None else with_rng(augment),
        prepared=prepared,
        collates=not (traits.uses_task and isinstance(task, CollateTask) and task.needs_main_process),
        skip=options.on_error == "skip",
        seeding=seeding,
        group_by=None if size_of is None else functools.partial(_keys_by, size_of),
    )
    adapts = (
        options.num_workers is None and options.executor == "auto" and kind == "thread" and seeding == "none"
    )
    return maker, Workforce(kind, workers, adapts)


def _keys_by(function: Callable[[Any], Any], samples: Iterable[Any]) -> Iterator[float]:
    for sample in samples:
        key = function(sample)
        try:
            yield float(key)
        except (TypeError, ValueError):
            raise TypeError(f"group_by must give one number for a sample, not {key!r:.80}.") from None


def _adapted(augment: Callable[..., Any], chain: Chain[Any]) -> Callable[..., Any]:
    """As the Task adapts it, or else as `Source.map` would."""
    if type(augment) is During:
        steps = augment.step if isinstance(augment.step, list | tuple) else [augment.step]
        return functools.partial(_scheduled, augment, [with_rng(_adapted(step, chain)) for step in steps])
    augment = chain.adapted(augment)
    for adapt in MAP_ADAPTERS:
        augment = adapt(augment)
    return augment


def _scheduled(during: During, steps: list[Augment], sample: Any, rng: np.random.Generator) -> Any:
    for step in steps if is_active(during) else ():
        sample = step(sample, rng)
    return sample


def _preparation(chain: Chain[Any]) -> Preparation:
    return Preparation(
        run=chain.prepare_all,
        key=functools.partial(_preparation_key, chain),
        name=f"{type(chain.task).__name__}.prepare ({chain.task.stage})",
        user_code=chain.runs_user_code(),
        shares_samples=chain.shares_samples,
    )


def _preparation_key(chain: Chain[Any]) -> object:
    key = chain.cache_key()
    return key.prepare if isinstance(key, Task) else key


def _prepares_alike(old: Chain[Any], new: Chain[Any]) -> bool:
    return old.shares_samples == new.shares_samples and has_same_value(
        _preparation_key(old), _preparation_key(new)
    )
