"""The DataModule: introduces sources, the model's Task and the Loader to each other and to Lightning."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from lightning_fabric.utilities.data import sized_len
from torch.utils.data import Dataset

from flash_data.core.task import Task
from flash_data.lightning import internals, learned
from flash_data.lightning.bookmark import Bookmark
from flash_data.lightning.internals import AnyDataModule, UnlessAbsent, unsupported_version
from flash_data.lightning.run import LoopFixes, Run, StageLoader, TrainerLoader, global_seed, run_of
from flash_data.loading.batch_by import Buckets, Budget
from flash_data.loading.engine import LoaderOptions, check_options
from flash_data.loading.loader import Loader, engine_of
from flash_data.loading.plan.steps import to_state
from flash_data.loading.tasks import GivenTask, with_transform
from flash_data.sources.base import Source
from flash_data.sources.class_numbers import following
from flash_data.sources.convert import as_source
from flash_data.support.files import save_picture

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger("flash_data")
STAGES = ("train", "val", "test", "predict")

# Without Path, jsonargparse would open a shard as a config file. Path comes last because jsonargparse saves
# a config with the first member that accepts the value, and Path turns anything into a string.
TrainSource = str | Source | Dataset | list[str | Source] | Path | None
EvalSource = str | Source | Dataset | list[str | Source] | dict[str, str | Source] | Path | None


class DataModule(AnyDataModule):
    """Feeds a Trainer in the layout its model asks for. Pass sources, or override the `*_source` methods.

    Args:
        train: Anything that `as_source` takes.
        val: The same, or a dict of named sources.
        test: As `val`.
        predict: As `val`.
        batch_size: Samples per batch on each rank.
        eval_batch_size: For validation, test and prediction; by default `batch_size`.
        task: A Task or collate function, in place of the model's.
        transform: A deterministic function of a sample, mapped over every source.
        augment: A random function of `(sample)` or `(sample, rng)`, run in training before the Task's.
        cache: "memory" or a folder, to keep samples after the Task's `prepare`.
        shuffle: Whether to shuffle the training data.
        seed: By default that of `seed_everything` on rank 0, else 0.
        num_workers: By default this rank's share of the usable cores. 0 works on the training thread.
        executor: "auto" takes processes for your own code, and for built-in Tasks with an accelerator or
            many workers. Otherwise it takes threads.
        drop_last: Give full training batches only. Evaluation never drops a sample.
        on_error: "skip" leaves out samples and shards that raise DataError, up to `max_skipped`.
        cache_key: Names the data and transforms for the cache, where that cannot be worked out.
        cache_bytes: Each source's cache budget.
        shuffle_window: The most samples of a sharded source that a rank shuffles at once.
        window_bytes: The most source bytes in such a window. A rank holds about two windows.
        max_skipped: Samples that an epoch may lose: a count for each rank, or a share (at least 100).
        on_data_change: "new_epoch" starts a fresh epoch where a checkpoint does not fit the data or seed.
        timeout: Seconds after which a stalled read or worker ends the run.
        group_by: Samples with close keys share a batch, which then needs less padding. A function from a
            sample to a number, or "size" for the Task's own: an image's aspect ratio, a recording's duration.
        batch_by: A `Budget` fills batches up to a total size. `Buckets` keeps kinds of samples apart.
        exif: As for `as_source`: False keeps the stored pixels of photos that have an EXIF orientation.
    """

    def __init__(
        self,
        train: TrainSource = None,
        val: EvalSource = None,
        test: EvalSource = None,
        predict: EvalSource = None,
        *,
        batch_size: int = 32,
        eval_batch_size: int | None = None,
        task: Task | Callable | None = None,
        transform: Callable | None = None,
        augment: Callable | None = None,
        cache: str | Path | None = None,
        shuffle: bool = True,
        seed: int | None = None,
        num_workers: int | None = None,
        executor: Literal["auto", "thread", "process"] = "auto",
        drop_last: bool = False,
        on_error: Literal["raise", "skip"] = "raise",
        cache_key: str | None = None,
        cache_bytes: int | None = None,
        shuffle_window: int = LoaderOptions.shuffle_window,
        window_bytes: int = LoaderOptions.window_bytes,
        max_skipped: int | float = LoaderOptions.max_skipped,
        on_data_change: Literal["raise", "new_epoch"] = "raise",
        timeout: float = LoaderOptions.timeout,
        group_by: Literal["size"] | Callable | None = None,
        batch_by: Budget | Buckets | None = None,
        exif: bool | None = None,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        check_options(**arguments)
        super().__init__()
        self.batch_size, self.eval_batch_size = arguments.pop("batch_size"), arguments.pop("eval_batch_size")
        self._given = {stage: _checked(arguments.pop(stage), stage) for stage in STAGES}
        self._options = arguments
        self._sources: dict[str, dict[str | None, Source]] = {}
        self._loaded: Bookmark | None = None
        self._said: set[str] = set()

    def train_source(self) -> Any:
        """Override to give the training data: anything that `as_source` takes."""
        return self._given["train"]

    def val_source(self) -> Any:
        """Override to give the validation data, or a dict of named sets."""
        return self._given["val"]

    def test_source(self) -> Any:
        """Override to give the test data, or a dict of named sets."""
        return self._given["test"]

    def predict_source(self) -> Any:
        """Override to give the data to predict on, or a dict of named sets."""
        return self._given["predict"]

    def source(self, stage: str) -> Any:
        """The Source for "train", "val", "test" or "predict", with `transform`; a dict of them; or None."""
        transform = self._options["transform"]
        sources = Stages(self).sources(stage)
        if transform is not None:
            sources = {name: source.map(transform) for name, source in sources.items()}
        return _unnamed(sources) if sources else None

    def show_batch(
        self, stage: str = "train", *, model: Any = None, path: str | Path | None = None
    ) -> "Image":
        """A picture of the first batch as the model receives it. Notebooks show it inline.

        Args:
            model: Whose Task to use; by default the Trainer's model.
            path: Also save the picture there, as a PNG. It replaces only an earlier such picture.
        """
        from flash_data.preview.generic import draw_batch

        model = self.trainer.lightning_module if model is None and self.trainer else model
        loaders = Stages(self).loaders(stage, model, None, rank=0, world_size=1, device="cpu")
        with next(iter(loaders.values())) as loader:
            batch, classes = next(iter(loader)), loader.source.classes
            draw = engine_of(loader).plan.draw
            image = (draw and draw(batch, classes)) or draw_batch(batch, classes)
        if path is not None:
            save_picture(image, path)
        return image

    @property
    def batch_keys(self) -> list[str | int | None]:
        """Inside a step or batch hook: the keys, or else indices, of the samples in the current batch."""
        if self._run is None or self._run.in_hand is None:
            raise RuntimeError("batch_keys is only known while a Trainer runs a step on one of our batches.")
        loader, delivery = self._run.in_hand
        maker = engine_of(loader).maker
        return [maker.key_of(ref) for ref in delivery.job.refs] * maker.compiled.plan.repeats

    # Lightning's hooks.

    @property  # type: ignore[override]
    def trainer(self) -> Any:
        return vars(self).get("_trainer")

    @trainer.setter
    def trainer(self, trainer: Any) -> None:
        # Each call of a Trainer passes here, even where a subclass's `setup` does not call ours.
        outer = vars(self).get("_run")
        self._trainer, self._run = trainer, None
        if trainer is None:
            return
        self._run = run = Run(trainer, self, self._options["on_data_change"])
        if (earlier := run_of(trainer)) is not None and earlier.datamodule is self:
            run.bookmark = earlier.bookmark  # for a checkpoint saved after `fit` and then `test`
        if outer is not None and outer.trainer is not trainer and outer.trainer.state.status == "running":
            run.on_close = lambda: vars(self).update(_trainer=outer.trainer, _run=outer)  # from a callback
        self._forget_own_sources()
        trainer.callbacks = [run, *(other for other in trainer.callbacks if not isinstance(other, LoopFixes))]
        warnings.filterwarnings("ignore", "You have overridden `transfer_batch_to_device` in both")
        if problem := unsupported_version(trainer):
            log.warning("Resuming may fail. %s", problem)

    def train_dataloader(self) -> Any:
        return self._dataloaders("train")

    def _val_dataloader(self) -> Any:
        return [] if self._is_fitting and not Stages(self).sources("val") else self._dataloaders("val")

    def _may_validate(self) -> bool:
        return self._overrides("val") or self._given["val"] is not None or self.trainer.state.fn != "fit"

    val_dataloader = UnlessAbsent(_val_dataloader, _may_validate)  # type: ignore[assignment]
    on_before_batch_transfer = UnlessAbsent(None, bool)  # type: ignore[assignment]
    on_after_batch_transfer = UnlessAbsent(None, bool)  # type: ignore[assignment]

    def test_dataloader(self) -> Any:
        return self._dataloaders("test")

    def predict_dataloader(self) -> Any:
        return self._dataloaders("predict")

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Moves the batch, by the model's own hook if it has one, and runs the Task's `on_device`."""
        if self._run is None:
            return super().transfer_batch_to_device(batch, device, dataloader_idx)
        return self._run.transfer(batch, device, dataloader_idx)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last optimizer step, and the statistics of a Policy."""
        if self._run is not None:
            return self._run.saved_position() | self._run.saved_learning()
        return self._loaded.to_state() if self._loaded else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Outside a Trainer, makes the next `train_dataloader()` go on from there."""
        if not self._running:
            self._loaded = Bookmark.from_state(state_dict) if "version" in state_dict else None
        else:
            learned.restore(self.trainer.lightning_module, {"": state_dict})

    def __str__(self) -> str:
        return f"{type(self).__name__}(batch_size={self.batch_size})"  # Lightning's would read every source

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_run": None, "_sources": {}}

    # Building loaders.

    @property
    def _running(self) -> bool:
        return self._run is not None and self.trainer.state.status == "running"

    @property
    def _is_fitting(self) -> bool:
        return self._running and self.trainer.state.fn == "fit"

    def _overrides(self, stage: str) -> bool:
        name = f"{stage}_source"
        return getattr(getattr(self, name), "__func__", None) is not getattr(DataModule, name)

    def _forget_own_sources(self) -> None:
        """`setup` is about to run again, or the next fold to begin, and `*_source` may answer otherwise."""
        self._sources = {stage: found for stage, found in self._sources.items() if not self._overrides(stage)}

    def _dataloaders(self, stage: str) -> Any:
        model = self.trainer and self.trainer.lightning_module
        run = self._run if self._running and internals.asked_by_a_loop() else None
        if run is not None and self.trainer.reload_dataloaders_every_n_epochs:
            Stages(self).sources(stage, afresh=True)
        # A callback's own loader, often made on one rank alone, must not wait for the others.
        alone = {"rank": 0, "world_size": 1} if self._running and run is None else {}
        loaders = Stages(self).loaders(stage, model, run, **alone)
        if stage == "train" and run is None and self._loaded is not None:
            loaders[None].load_state_dict(to_state(self._loaded.position, self._loaded.identity))
            self._loaded = None
        given = {name: _configured(model, loader, stage) for name, loader in loaders.items()}
        if stage == "train" and run is not None and internals.asked_by_step_estimate():
            _check_has_length(run.trainer, given[None])
        return _unnamed(given)


def _check_has_length(trainer: Any, loader: Any) -> None:
    is_open_ended = trainer.max_steps == -1 and not isinstance(trainer.limit_train_batches, int)
    if is_open_ended and sized_len(loader) is None:
        raise ValueError(internals.NO_LENGTH)


def _configured(model: Any, loader: Loader, stage: str) -> Any:
    configure = getattr(model, "configure_dataloader", None)
    replacement = configure(loader, stage) if configure is not None else None
    return loader if replacement is None else replacement


def _checked(given: Any, stage: str) -> Any:
    if isinstance(given, Mapping) and ("class_path" in given or "init_args" in given):
        raise ValueError(
            f"{stage}: {given.get('class_path')!r} could not be built as a source. "
            "Check the spelling of class_path and of its init_args."
        )
    if isinstance(given, Mapping) and stage == "train":
        raise TypeError("Training takes one source, not a dict. Join several with fd.Mix([...]).")
    return given


def _unnamed(named: dict[str | None, Any]) -> Any:
    return named.get(None, named)


class Stages:
    """A DataModule's sources, Tasks and loaders. It is a view, which keeps these names from subclasses.

    Attributes:
        options: The DataModule's arguments for its loaders, and `transform`.
    """

    def __init__(self, datamodule: DataModule) -> None:
        self._datamodule, self.options = datamodule, datamodule._options

    def sources(self, stage: str, afresh: bool = False) -> dict[str | None, Source]:
        """A stage's sources by name, before `transform`. A lone one has the name None."""
        if stage not in STAGES:
            raise ValueError(f"stage must be one of {', '.join(map(repr, STAGES))}, not {stage!r}.")
        opened = self._datamodule._sources
        if opened.get(stage) and not afresh:
            return opened[stage]
        given = _checked(getattr(self._datamodule, f"{stage}_source")(), stage)
        if not isinstance(given, Mapping):
            given = {} if given is None else {None: given}
        sources = {name: as_source(source, exif=self.options.get("exif")) for name, source in given.items()}
        if stage != "train" and any(source.classes is not None for source in sources.values()):
            classes = self._training_classes()
            for name, source in sources.items():
                sources[name] = following(source, classes, predicting=stage == "predict")
        opened[stage] = sources
        return sources

    def task(self, stage: str, model: Any) -> GivenTask:
        """The DataModule's `task=`, or else the Task or collate function that the model asks for."""
        configure, collate = getattr(model, "configure_task", None), getattr(model, "collate_fn", None)
        name = type(model).__name__
        if self.options["task"] is not None:
            if configure is not None or collate is not None:
                self._say_once(f"Using the DataModule's task=, not the one that {name} supplies.")
            return self.options["task"]
        task = configure(stage) if configure is not None else None
        if task is not None and collate is not None and task != collate:
            self._say_once(f"Using {name}.configure_task, not its collate_fn.")
        return collate if task is None else task

    def loaders(self, stage: str, model: Any, run: Run | None, **overrides: Any) -> dict[str | None, Loader]:
        sources, datamodule = self.sources(stage), self._datamodule
        if not sources:
            raise ValueError(
                f"There is no {stage} data. Pass {stage}= to the DataModule, or define {stage}_source()."
            )

        def find_task() -> GivenTask:
            fit = run.trainer if run is not None and run.trainer.state.fn == "fit" else None
            training = partial(self._training, model)
            return learned.fitted_task(self.task(stage, model), stage, training, model, fit)

        settings = {**self.options, **overrides, "task": find_task(), "batch_size": datamodule.batch_size}
        transform, cache_key = settings.pop("transform"), settings.pop("cache_key")
        settings.pop("exif", None)  # the sources have it
        if stage != "train":
            size = datamodule.eval_batch_size or datamodule.batch_size
            settings.update(shuffle=False, drop_last=False, batch_size=size)
        if run is None:  # no transfer hook will run `on_device`
            settings.setdefault("device", "cpu")
        elif run.trainer.overfit_batches:
            settings["shuffle"] = False
        if settings["seed"] is None:
            settings["seed"] = run.ranks_and_seed[1] if run else global_seed()
        loaders: dict[str | None, Loader] = {}
        for index, (name, source) in enumerate(sources.items()):
            source = with_transform(source, transform, settings["task"])
            own = dict(settings)
            if cache_key is not None:  # one key from the user must not stand for several sources
                own["cache_key"] = f"{cache_key}/{stage}/{name or ''}"
            if passes_over := self._passes_over(source, own["task"]):
                own["task"] = None
            if run is None:
                loaders[name] = StageLoader(stage, source, **own)
            else:
                find_own = None if passes_over else find_task
                loaders[name] = TrainerLoader(run, index, find_own, stage, source, **own)
        return loaders

    def _passes_over(self, source: Source, task: GivenTask) -> bool:
        """A model offers its Task to any data. Only a `task=` that cannot be used is the user's mistake."""
        if task is None or self.options["task"] is not None or source.make_reader().traits().uses_task:
            return False
        self._say_once(
            "The source makes finished batches, so the model's Task or collate_fn is not used for it."
        )
        return True

    def _training_classes(self) -> Sequence[str] | None:
        with self._lenient_outside_fit():
            return next((source.classes for source in self.sources("train").values()), None)
        return None

    def _training(self, model: Any) -> tuple[Source, GivenTask, Any] | None:
        source = None
        with self._lenient_outside_fit():
            source = self.sources("train").get(None)
        return None if source is None else (source, self.task("train", model), self.options["transform"])

    def _lenient_outside_fit(self) -> contextlib.AbstractContextManager[None]:
        """There the training data may be missing, and `train_source` may rest on `setup("fit")`."""
        return contextlib.nullcontext() if self._datamodule._is_fitting else contextlib.suppress(Exception)

    def _say_once(self, warning: str) -> None:
        if warning not in self._datamodule._said:
            self._datamodule._said.add(warning)
            log.warning(warning)
