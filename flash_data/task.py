"""The Task: what a batch looks like."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL.Image import Image

from flash_data.collate import collate, decode_images
from flash_data.counters import timed

STEPS = ("prepare", "augment", "finish", "collate")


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
        """Deterministic work, which a cache may keep. By default images become uint8 CHW tensors."""
        return decode_images(sample)

    def augment(self, sample: Any, rng: np.random.Generator) -> Any:
        """Random work, in training only. `rng` depends on the seed, the epoch and the sample alone."""
        return sample

    def finish(self, sample: Any) -> Any:
        """Work on each sample after augmentation, at every stage."""
        return sample

    def collate(self, samples: list[Any]) -> Any:
        """Join samples into a batch. By default as torch's DataLoader does, and None is kept in a list."""
        return collate(samples)

    def on_device(self, batch: Any) -> Any:
        """Work on the batch once it is on the device, such as conversion to float."""
        return batch

    def _fused(self, samples: Sequence[Any], seeds: np.ndarray, prepared: bool) -> Any:
        """All of `STEPS` at once, less `prepare` if the samples are `prepared`.

        `seeds` has a uint64 per sample. It runs on several threads at once and must not change `samples`.
        After a DataError the loader calls it with one sample at a time, to find the bad ones.
        """
        with timed("collate"):
            return collate(samples)

    def _can_fuse(self) -> bool:
        """Whether `_fused` still stands for the steps: no subclass or instance has replaced one."""
        owner = next(base for base in type(self).__mro__ if "_fused" in vars(base))
        return all(
            getattr(type(self), step) is getattr(owner, step) and step not in vars(self) for step in STEPS
        )

    def _runs_user_code(self) -> bool:
        """Whether the steps call Python that is not ours, for which `executor="auto"` picks processes."""
        return not all(is_ours(getattr(self, step)) for step in STEPS)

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


def is_ours(code: Callable[..., Any] | object) -> bool:
    """Whether a function, method or object is defined in this package."""
    return str(getattr(code, "__module__", "")).startswith("flash_data.")
