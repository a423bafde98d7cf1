"""Hands what a Task learned of the training data, such as statistics, to other stages and to checkpoints."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from flash_data.core.learning import LEARNED_KEY, Learned, Learner, learned_in
from flash_data.loading.tasks import GivenTask, is_same_task, own_task, with_transform

if TYPE_CHECKING:
    from flash_data.lightning.datamodule import Stages
    from flash_data.lightning.run import Run
    from flash_data.sources.base import Source


class _Memory(NamedTuple):
    """What was learned in a Trainer's run, and from what. A checkpoint's has no source and no task."""

    learned: Learned
    trainer: weakref.ref[Any]
    source: weakref.ref[Source] | None = None
    task: GivenTask = None


# By model, because it belongs with the weights, whichever Trainer or DataModule comes next.
_memories = weakref.WeakKeyDictionary[Any, _Memory]()


def fitted_task(stage: str, stages: Stages, model: Any, run: Run | None) -> Any:
    """A stage's Task, which goes by the training data if it learns from data at all."""
    task = stages.task(stage, model)
    fit = run if run is not None and run.trainer.state.fn == "fit" else None
    if not isinstance(task, Learner) or (stage == "train" and fit is None):
        return task
    return task.load_state(partial(_from_training, stages, model, fit))


def saved(run: Run) -> dict[str, dict[str, Learned]]:
    """For the DataModule's state."""
    loaders = {stage: run.loader(stage) for stage in ("train", "val", "test")}
    tasks = {stage: loader.task for stage, loader in loaders.items() if loader is not None}
    found = {stage: task.learned() for stage, task in tasks.items() if isinstance(task, Learner)}
    return {LEARNED_KEY: found} if found else {}


def restore(model: Any, checkpoint: Mapping[str, Any]) -> None:
    _memories.pop(model, None)
    if found := learned_in(checkpoint):
        _memories[model] = _Memory(next(iter(found.values())), weakref.ref(model.trainer))


def _from_training(stages: Stages, model: Any, fit: Run | None, is_needed: bool) -> Learned | None:
    memory = None if model is None else _memories.get(model)
    if fit is None and (memory is not None or not is_needed):
        return memory and memory.learned
    source = None
    # Outside `fit` the training data may not be there, and `train_source` may rest on `setup("fit")`.
    with contextlib.suppress(*(() if fit else (Exception,))):
        source = stages.sources("train").get(None)
    if source is None:
        return None
    given, transform = stages.task("train", model), stages.options["transform"]
    task = own_task(given, "train")
    if not isinstance(task, Learner):
        return None
    if fit is not None and memory is not None and memory.trainer() is fit.trainer:
        earlier = memory.learned
        if memory.source is not None and memory.source() is source and is_same_task(memory.task, given):
            return earlier
        # The run goes on, with other data or from a checkpoint, and keeps what it began with.
        task = task.load_state(lambda _: earlier)
    task.fit(with_transform(source, transform, given).make_reader())
    if fit is not None:
        _memories[model] = _Memory(
            task.learned(), weakref.ref(fit.trainer), weakref.ref(source), copy.copy(given)
        )
    return task.learned()
