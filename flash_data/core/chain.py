"""Chain: what a loader runs for a Task."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from PIL.Image import Image

from flash_data.core.batch import Batch
from flash_data.core.collate import collate
from flash_data.core.op import Op, Place, run_ops
from flash_data.core.pictures import image_place
from flash_data.support.counters import timed

if TYPE_CHECKING:
    from flash_data.core.reader import Reader
    from flash_data.core.task import Task

STEPS = ("prepare", "augment", "finish", "collate")
AnyTask = TypeVar("AnyTask", bound="Task")
Explained = dict[str, list[tuple[str, Place]]]


class Chain(Generic[AnyTask]):
    """Does a Task's four steps for a whole batch at once, as long as no subclass has replaced them.

    Args:
        task: The loader's own copy.

    Attributes:
        device: Where the loader will send the batches.
        pins_memory: Batches may be allocated pinned.
        needs_seeding: It is wrong unless the global generators are seeded, which rules out threads.
        shares_samples: Only `run` sees the samples, so a cache need not copy them.
    """

    needs_seeding = False

    def __init__(self, task: AnyTask) -> None:
        self.task = task
        self.device: str | None = None
        self.pins_memory = self.shares_samples = False

    @property
    def repeats(self) -> int:
        """How many times each sample is in its batch. Row i then shows sample `i % len(samples)`."""
        return 1

    def begin(self, augment: Callable[..., Any] | None) -> None:
        """Called once by a loader of any stage, with the `augment=` that training has."""

    def run(self, samples: Sequence[Any], seeds: np.ndarray, prepared: bool) -> Any:
        """All the steps, on several threads at once. It must not change `samples`.

        Args:
            samples: A Batch, or a list of any samples.
            seeds: A uint64 for each row of the batch.
            prepared: They have been through `prepare` already.

        Returns:
            What `collate` would.

        Raises:
            DataError: A sample is unusable. The loader then tries each alone, to find out which.
        """
        with timed("collate"):
            return collate(samples)

    def run_to_samples(self, samples: Sequence[Any], seeds: np.ndarray, prepared: bool) -> list[Any] | None:
        """As `run`, but only up to a replaced `finish` or `collate`.

        Returns:
            The samples as `augment` gives them in training, and otherwise as `finish` does. None leaves the
            work to the Task's own steps.
        """
        return None

    def prepare_all(self, samples: Sequence[Any]) -> list[Any]:
        """The Task's `prepare` of each sample, for a cache."""
        return [self.task.prepare(sample.copy() if type(sample) is dict else sample) for sample in samples]

    def replaced_steps(self) -> list[str]:
        """The steps that a subclass of the Task, or the instance, has put its own code in place of."""
        kind = type(self.task)
        owner = next(base for base in kind.__mro__ if "make_chain" in vars(base))
        return [s for s in STEPS if getattr(kind, s) is not getattr(owner, s) or s in vars(self.task)]

    def runs_user_code(self) -> bool:
        """Whether it calls Python for each sample, for which `executor="auto"` picks processes."""
        return bool(self.replaced_steps())

    def needs_device(self) -> bool:
        """Whether `on_device` does work that the user asked for, which a loader must then not leave out."""
        return not str(getattr(self.task.on_device, "__module__", "")).startswith("flash_data.")

    def explain(self) -> Explained:
        """What `run` does in training, by the step that it stands for."""
        return {"prepare": [("decode", image_place())], "collate": [("collate", "native")]}

    def size_of(self, sample: Any) -> float:
        """What `group_by="size"` sorts by: the less it differs within a batch, the less padding there is.

        Args:
            sample: From the source, or with a cache from `prepare`.

        Raises:
            TypeError: This Task has no such measure.
        """
        raise TypeError(
            f'{type(self.task).__name__} does not know the size of a sample, so it takes no group_by="size". '
            'Pass a function, such as lambda sample: len(sample["tokens"]).'
        )

    def with_keys(self, samples: Sequence[Any], keys: Sequence[str | int | None]) -> Sequence[Any]:
        """Called when predicting, for Tasks whose batches carry their samples' keys."""
        return samples

    def adapt_reader(self, reader: Reader) -> Reader:
        """What the loader reads instead of the source's reader, with the same samples in the same order."""
        return reader

    def adapted(self, transform: Callable[..., Any]) -> Callable[..., Any]:
        """The user's `transform=` or `augment=`, wrapped if it expects another form of sample."""
        return transform

    def in_precision(self, batch: Any, convert: Callable[[Any], Any]) -> Any:
        """The batch after `on_device`, with the Trainer's half precision applied by `convert`."""
        return convert(batch)

    def cache_key(self) -> object:
        """Whatever decides the result of `prepare`: plain values, callables and objects."""
        return self.task

    def draw(self, batch: Any, classes: Sequence[str] | None) -> Image | None:
        """A picture of a batch as `on_device` returns it. None leaves it to the generic drawing."""
        return None


class OpChain(Chain[AnyTask]):
    """A Chain that gathers the samples into columns with roles, runs ops on them, and lays them out."""

    def gather(self, samples: Sequence[Any], prepared: bool) -> Batch:
        """The columns that the ops and the layout need, with their roles."""
        raise NotImplementedError

    def early_ops(self) -> list[Op]:
        """Those of `prepare`, which are deterministic."""
        return []

    def late_ops(self, training: bool) -> list[Op]:
        """Those of `augment` in training, and otherwise those of `finish`."""
        return []

    def repeated(self, batch: Batch, times: int) -> Batch:
        """All its samples so many times over, for a chain that has `repeats`."""
        raise NotImplementedError

    def layout(self, batch: Batch) -> Any:
        """What the model gets, before `on_device`. The batch may have geometry pending."""
        raise NotImplementedError

    def run(self, samples: Sequence[Any], seeds: np.ndarray, prepared: bool) -> Any:
        batch = self._through_ops(samples, seeds, prepared)
        with timed("collate"):
            return self.layout(batch)

    def runs_user_code(self) -> bool:
        ops = self.early_ops() + self.late_ops(self.task.training)
        return super().runs_user_code() or any(op.place == "python" for op in ops)

    def explain(self) -> Explained:
        early, late = (
            [s for op in ops for s in op.explain()] for ops in (self.early_ops(), self.late_ops(True))
        )
        return {"prepare": early, "augment": late, "collate": [("collate", "native")]}

    def _through_ops(self, samples: Sequence[Any], seeds: np.ndarray, prepared: bool) -> Batch:
        with timed("decode"):
            batch = self.gather(samples, prepared)
            if not prepared and (early := self.early_ops()):
                batch = run_ops(early, batch, seeds).settled()  # as a cache would hold it
        if len(seeds) > len(batch):
            batch = self.repeated(batch, len(seeds) // len(batch))
        with timed("augment"):
            return run_ops(self.late_ops(self.task.training), batch, seeds)
