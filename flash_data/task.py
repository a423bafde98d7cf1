"""The Task: what a batch looks like."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from flash_data.columns import Columns
from flash_data.counters import timed
from flash_data.errors import DataError
from flash_data.image import EncodedImage

STEPS = ("prepare", "augment", "finish", "collate")
_LEAVES = frozenset({int, float, bool, str, bytes, np.ndarray, torch.Tensor})
_USE_A_TASK = (
    "Pass task=, or return one from the model's configure_task: a Task such as fd.vision.Classification(), "
    "or a collate function that resizes or pads."
)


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
        """Join samples into a batch. By default as torch's DataLoader does."""
        return _collate(samples)

    def on_device(self, batch: Any) -> Any:
        """Work on the batch once it is on the device, such as conversion to float."""
        return batch

    def _fused(self, samples: Sequence[Any], seeds: np.ndarray, prepared: bool) -> Any:
        """All of `STEPS` at once, less `prepare` if the samples are `prepared`.

        `seeds` has a uint64 per sample. It runs on several threads at once and must not change `samples`.
        After a DataError the loader calls it with one sample at a time, to find the bad ones.
        """
        with timed("collate"):
            return _collate_fields(samples)

    def _can_fuse(self) -> bool:
        """Whether `_fused` still stands for the steps: no subclass or instance has replaced one."""
        owner = next(base for base in type(self).__mro__ if "_fused" in vars(base))
        return all(
            getattr(type(self), step) is getattr(owner, step) and step not in vars(self) for step in STEPS
        )

    def _runs_user_code(self) -> bool:
        """Whether the steps call Python that is not ours, for which `executor="auto"` picks processes."""
        return not all(is_ours(getattr(self, step)) for step in STEPS)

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


def decode_images(value: Any) -> Any:
    """Replace each EncodedImage in nested dicts, lists and tuples. Containers without one are kept."""
    if type(value) in _LEAVES:
        return value
    if isinstance(value, EncodedImage):
        return value.decode()
    if not isinstance(value, Mapping | list | tuple):
        return value
    old = list(value.values()) if isinstance(value, Mapping) else value
    if _LEAVES.issuperset(map(type, old)):
        return value
    new = [decode_images(item) for item in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    if isinstance(value, Mapping):
        return dict(zip(value, new, strict=True))
    return value._make(new) if hasattr(value, "_make") else type(value)(new)


def _collate_fields(samples: Sequence[Any]) -> Any:
    """The default steps, a field at a time, which spares most of the work per sample."""
    if isinstance(samples, Columns):
        return {name: _collate_column(name, column) for name, column in samples.columns.items()}
    if set(map(type, samples)) == {dict} and len(set(map(len, samples))) == 1:
        try:
            fields = {name: [sample[name] for sample in samples] for name in samples[0]}
        except KeyError:
            pass  # reported below
        else:
            return {name: _collate_column(name, column) for name, column in fields.items()}
    return _collate([decode_images(sample) for sample in samples])


def _stack(values: list[Any]) -> Any:
    """torch's default collate, which then also takes PIL images."""
    return collate(values, collate_fn_map={**default_collate_fn_map, Image: _stack_pil})


def _stack_pil(pictures: list[Image], **_: Any) -> torch.Tensor:
    """As torchvision's PILToTensor: each keeps its channels, and a palette its indices."""
    return torch.stack([torch.from_numpy(np.atleast_3d(np.array(p))).permute(2, 0, 1) for p in pictures])


def _collate(samples: list[Any]) -> Any:
    try:
        return _stack(samples)
    except KeyError as error:
        field = error.args[0]
        odd = next((s for s in samples if isinstance(s, Mapping) and field not in s), None)
        if odd is None or field not in samples[0]:
            raise
        raise DataError(
            f"it has no field {field!r}, which others in its batch have",
            file=odd.get("__url__"),
            sample=odd.get("__key__"),
            fix="leave such samples out with .filter(), or give the model a Task or collate function.",
        ) from None
    except (RuntimeError, TypeError) as error:
        error.add_note(f"These samples cannot be stacked as they are. {_USE_A_TASK}")
        raise


def _collate_column(name: str, column: Any) -> Any:
    if isinstance(column, torch.Tensor):
        return column
    if isinstance(column, np.ndarray) and column.dtype.kind in "biufc":
        return torch.from_numpy(column)
    if isinstance(column, np.ndarray) and column.dtype == object:  # Python values, to be kept as they are
        return column.tolist()
    types = set(map(type, column))
    if types == {str} or types == {bytes}:
        return list(column)
    if types == {int}:
        with contextlib.suppress(OverflowError):  # several times as fast as torch.tensor
            return torch.from_numpy(np.fromiter(column, np.int64, len(column)))
    if not types <= _LEAVES:
        column = [decode_images(value) for value in column]
    try:
        return _stack(list(column))
    except (RuntimeError, TypeError, ValueError, KeyError) as error:
        kinds = sorted(
            {f"{type(value).__name__}{list(getattr(value, 'shape', ())) or ''}" for value in column}
        )
        error.add_note(
            f"Field {name!r} holds {', '.join(kinds[:4])} in this batch, which cannot be stacked. "
            f"{_USE_A_TASK}"
        )
        raise
