"""The Task: what a batch looks like."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from PIL.Image import Image

from flash_data.codecs import images
from flash_data.core.collate import collate, decode_images
from flash_data.support.counters import timed

STEPS = ("prepare", "augment", "finish", "collate")
Place = Literal["native", "device", "python"]
Operations = dict[str, list[tuple[str, Place]]]


class Task:
    """Turns samples into the batch a model wants. Override the steps you need.

    They run in this order: `prepare`, the cache if there is one, `augment`, `finish`, `collate`, the copy
    to the device, `on_device`. Each loader works on its own copy and sets `training` and `stage` on it.
    """

    training: bool = False
    stage: str = "val"
    _device: str | None = None  # where the loader will send batches
    _pin_memory: bool = False  # batches may be allocated pinned
    _shares_samples: bool = False  # only `_fused` sees the samples, so a cache need not copy them

    def prepare(self, sample: Any) -> Any:
        """Deterministic work, which a cache may keep. By default images become uint8 CHW tensors.

        Args:
            sample: From the source, after `transform`. Do not change its arrays in place.

        Returns:
            The sample for `augment`, or in evaluation for `finish`.

        Raises:
            DataError: The sample is unusable, so that `on_error="skip"` may leave it out.
        """
        return decode_images(sample)

    def augment(self, sample: Any, rng: np.random.Generator) -> Any:
        """Random work, in training only. `rng` depends on the seed, the epoch and the sample alone.

        Args:
            sample: From `prepare` or the cache, after the loader's `augment=`.
            rng: Valid during this call only.

        Returns:
            The sample for `finish`.
        """
        return sample

    def finish(self, sample: Any) -> Any:
        """Work on each sample after augmentation, at every stage.

        Args:
            sample: From `augment`, or in evaluation from `prepare`.

        Returns:
            The sample for `collate`.
        """
        return sample

    def collate(self, samples: list[Any]) -> Any:
        """Join samples into a batch. By default as torch's DataLoader does, and None is kept in a list.

        Args:
            samples: One rank's samples of a step, from `finish`.

        Returns:
            The batch, whose tensors are copied to the device.
        """
        return collate(samples)

    def on_device(self, batch: Any) -> Any:
        """Work on the batch once it is on the device, such as conversion to float.

        Args:
            batch: From `collate`.

        Returns:
            What the model receives.
        """
        return batch

    def explain(self) -> list[tuple[str, Place]]:
        """What is done to a training batch, in order.

        Returns:
            A `(step, place)` for each step. The place is "native" for built-in work in the workers, "python"
            for your own code or where the C extension is missing, and "device" after the copy.
        """
        replaced, built_in = self._replaced_steps(), self._operations()
        chain: list[tuple[str, Place]] = []
        for step in STEPS:
            chain += [(step, "python")] if step in replaced else built_in.get(step, [])
        if getattr(self.on_device, "__func__", None) is not Task.on_device:
            chain.append(("on_device", "device"))
        return chain

    def _operations(self) -> Operations:
        """What the built-in `STEPS` do in training."""
        return {"prepare": [("decode", image_place())], "collate": [("collate", "native")]}

    def _fused(self, samples: Sequence[Any], seeds: np.ndarray, prepared: bool) -> Any:
        """All of `STEPS` at once, less `prepare` if the samples are `prepared`.

        `seeds` has a uint64 per sample. It runs on several threads at once and must not change `samples`.
        After a DataError the loader calls it with one sample at a time, to find the bad ones.
        """
        with timed("collate"):
            return collate(samples)

    def _replaced_steps(self) -> list[str]:
        """Those of `STEPS` that a subclass or the instance has put its own code in place of."""
        owner = next(base for base in type(self).__mro__ if "_fused" in vars(base))
        return [s for s in STEPS if getattr(type(self), s) is not getattr(owner, s) or s in vars(self)]

    def _can_fuse(self) -> bool:
        """Whether `_fused` still stands for the steps."""
        return not self._replaced_steps()

    def _fused_samples(self, samples: Sequence[Any], seeds: np.ndarray, prepared: bool) -> list[Any] | None:
        """As `_fused`, but only up to a replaced `finish` or `collate`. None leaves it to the steps.

        The samples are as `augment` gives them in training, and otherwise as `finish` does.
        """
        return None

    def _runs_user_code(self) -> bool:
        """Whether the steps call Python that is not ours, for which `executor="auto"` picks processes."""
        return bool(self._replaced_steps())

    def _in_precision(self, batch: Any, convert: Callable[[Any], Any]) -> Any:
        """The batch after `on_device`, with the Trainer's half precision applied by `convert`."""
        return convert(batch)

    def _with_key(self, sample: Any, key: str | int) -> Any:
        """Called on each sample when predicting, for tasks whose batches carry their samples' keys."""
        return sample

    def _adapt_transform(self, transform: Callable[..., Any]) -> Callable[..., Any]:
        """Sees the user's `transform=` and `augment=`, to wrap those that expect another form of sample."""
        return transform

    def _cache_key(self) -> Any:
        """Whatever decides the result of `prepare`: plain values, callables and objects."""
        return self

    def _draw(self, batch: Any, classes: Sequence[str] | None) -> Image | None:
        """A picture of a batch as `on_device` returns it; None leaves it to the generic drawing."""
        return None


def image_place() -> Place:
    return "native" if images.fast_path() is None else "python"
