"""A DataModule's sources and loaders, stage by stage."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from flash_data.core.task import Task
from flash_data.lightning import hooks
from flash_data.lightning.learned import fitted_task
from flash_data.lightning.run import Run, StageLoader, TrainerLoader, global_seed
from flash_data.loading.loader import Loader
from flash_data.loading.tasks import with_transform
from flash_data.sources.base import Source
from flash_data.sources.class_numbers import following
from flash_data.sources.convert import as_source

STAGES = ("train", "val", "test", "predict")


class Stages:
    """A view of a DataModule, made when it is needed.

    Args:
        options: The DataModule's arguments for its loaders, and `transform`.
        opened: By stage, the sources that have been opened.
        said: The warnings that have been given.
    """

    def __init__(
        self,
        datamodule: Any,
        options: dict[str, Any],
        opened: dict[str, dict[str | None, Source]],
        said: set[str],
    ) -> None:
        self._datamodule, self.options, self._opened, self._said = datamodule, options, opened, said

    def sources(self, stage: str, afresh: bool = False) -> dict[str | None, Source]:
        """A stage's sources by name, before `transform`. A lone one has the name None."""
        if stage not in STAGES:
            raise ValueError(f"stage must be one of {', '.join(map(repr, STAGES))}, not {stage!r}.")
        if afresh or not self._opened.get(stage):
            given = checked(getattr(self._datamodule, f"{stage}_source")(), stage)
            named = given if isinstance(given, Mapping) else {} if given is None else {None: given}
            sources = {name: as_source(source) for name, source in named.items()}
            if stage != "train" and any(source.classes is not None for source in sources.values()):
                classes = self._training_classes()
                sources = {
                    name: following(source, classes, predicting=stage == "predict")
                    for name, source in sources.items()
                }
            self._opened[stage] = sources
        return self._opened[stage]

    def task(self, stage: str, model: Any) -> Task | Callable[[list[Any]], Any] | None:
        task = self.options["task"]
        if task is None:
            return hooks.task_of(model, stage, self._said)
        if hooks.has_task(model) and "task" not in self._said:
            self._said.add("task")
            logging.getLogger("flash_data").warning(
                "Using the DataModule's task=, not the one that %s supplies.", type(model).__name__
            )
        return task

    def loaders(self, stage: str, model: Any, run: Run | None, **overrides: Any) -> dict[str | None, Loader]:
        sources, datamodule, training = self.sources(stage), self._datamodule, stage == "train"
        if not sources:
            raise ValueError(
                f"There is no {stage} data. Pass {stage}= to the DataModule, or define {stage}_source()."
            )
        find_task = partial(fitted_task, stage, self, model, run)
        settings = {**self.options, **overrides, "task": find_task()}
        if run is None:  # no transfer hook will run `on_device`
            settings.setdefault("device", "cpu")
        settings["shuffle"] = training and settings["shuffle"] and not (run and run.trainer.overfit_batches)
        settings["drop_last"] = training and settings["drop_last"]
        if settings["seed"] is None:
            settings["seed"] = run.ranks_and_seed[1] if run else global_seed()
        transform = settings.pop("transform")
        size = datamodule.batch_size if training else datamodule.eval_batch_size or datamodule.batch_size
        loaders: dict[str | None, Loader] = {}
        for index, (name, source) in enumerate(sources.items()):
            source = with_transform(source, transform, settings["task"])
            if settings["cache_key"] is not None:  # one key from the user must not stand for several sources
                settings["cache_key"] = f"{self.options['cache_key']}/{stage}/{name or ''}"
            own = settings
            find_own: Callable[[], Any] = find_task
            if self._passes_over(source, settings["task"]):
                own, find_own = {**settings, "task": None}, _no_task
            if run is None:
                loaders[name] = StageLoader(stage, source, size, **own)
            else:
                loaders[name] = TrainerLoader(run, index, find_own, stage, source, size, **own)
        return loaders

    def _passes_over(self, source: Source, task: Any) -> bool:
        """A model offers its Task to any data. Only a `task=` that cannot be used is the user's mistake."""
        if task is None or self.options["task"] is not None or source.make_reader().traits().uses_task:
            return False
        if "finished" not in self._said:
            self._said.add("finished")
            logging.getLogger("flash_data").warning(
                "The source makes finished batches, so the model's Task or collate_fn is not used for it."
            )
        return True

    def _training_classes(self) -> Sequence[str] | None:
        """Outside `fit` the training data may not be there, and `train_source` may rest on `setup("fit")`."""
        trainer = self._datamodule.trainer
        fitting = trainer is not None and trainer.state.status == "running" and trainer.state.fn == "fit"
        with contextlib.suppress(*(() if fitting else (Exception,))):
            return next((source.classes for source in self.sources("train").values()), None)
        return None


def _no_task() -> None:
    return None


def checked(given: Any, stage: str) -> Any:
    if isinstance(given, Mapping) and ("class_path" in given or "init_args" in given):
        raise ValueError(
            f"{stage}: {given.get('class_path')!r} could not be built as a source. "
            "Check the spelling of class_path and of its init_args."
        )
    if isinstance(given, Mapping) and stage == "train":
        raise TypeError("Training takes one source, not a dict. Join several with fd.Mix([...]).")
    return given
