"""The default way to join samples: as torch's DataLoader does, but a field at a time, and losing none."""

from __future__ import annotations

import contextlib
import copy
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch.utils.data._utils import collate as torch_collate

from flash_data.codecs.images import is_jpeg
from flash_data.core.batch import Batch
from flash_data.core.fields import as_fields
from flash_data.core.image import EncodedImage, has_targets, has_unclear_turn, unclear_turn
from flash_data.errors import Misfits

_LEAVES = frozenset({int, float, bool, str, bytes, np.ndarray, torch.Tensor})
_SCALARS = (type(None), bool, int, float, str, bytes, np.number, np.bool_)
_USE_A_TASK = (
    "Pass task=, or return one from the model's configure_task: a Task such as fd.vision.Classification(), "
    'or a collate function that resizes or pads. For images of differing bands, .map() their decode("rgb").'
)


def decode_images(value: Any, *, rgb: bool = False) -> Any:
    """Replace each EncodedImage in nested dicts, lists and tuples. Containers without one are kept.

    Without `rgb`, each keeps its own bands and numbers. But a JPEG is always RGB: it holds no exact numbers,
    and sets of photos have a few grey and CMYK ones among them.
    """
    if type(value) in _LEAVES:
        return value
    if isinstance(value, EncodedImage):
        return value.decode("rgb" if rgb or is_jpeg(value.data) else "raw")
    if _LEAVES.issuperset(map(type, _values(value))):
        return value
    return map_items(value, lambda item: decode_images(item, rgb=rgb))


def map_items(value: Any, function: Callable[[Any], Any]) -> Any:
    """A dict, list or tuple with `function` of each item. It is the same object if none has changed."""
    old = list(_values(value))
    new = list(map(function, old))
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    if isinstance(value, Mapping):
        return dict(zip(value, new, strict=True))
    return value._make(new) if hasattr(value, "_make") else type(value)(new)


def refuse_unclear_turns(samples: Sequence[Any]) -> None:
    """Once a photo is decoded, nothing shows that its targets may not have turned with it."""
    if isinstance(samples, Batch):
        first: Any = [column[0] for column in samples.columns.values() if type(column) is list and column]
    else:
        first = _values(samples[0]) if len(samples) else ()
    if EncodedImage not in map(type, first):
        return
    for sample in samples:
        if any(isinstance(value, EncodedImage) and has_unclear_turn(value) for value in _values(sample)):
            is_long = isinstance(sample, tuple | list) and len(sample) > 2
            if has_targets(as_fields(sample[:2] if is_long else sample)):
                raise unclear_turn()


def _values(sample: Any) -> Iterable[Any]:
    if isinstance(sample, Mapping):
        return sample.values()
    return sample if isinstance(sample, tuple | list) else ()


def collate(samples: Sequence[Any]) -> Any:
    """The batch, with its images decoded."""
    refuse_unclear_turns(samples)
    if isinstance(samples, Batch):
        return {name: _field(name, column) for name, column in samples.columns.items()}
    if len(samples) and all(type(sample) is dict or isinstance(sample, Mapping) for sample in samples):
        _check_fields(samples)
        return _like(samples[0], {name: _field(name, [s[name] for s in samples]) for name in samples[0]})
    return _field(None, [tuple(sample) if type(sample) is list else sample for sample in samples])


def _check_fields(samples: Sequence[Mapping[Any, Any]]) -> None:
    first = samples[0].keys()
    if all(sample.keys() == first for sample in samples):
        return
    kinds = [frozenset(sample) for sample in samples]
    usual = max(Counter(kinds).items(), key=lambda item: (item[1], len(item[0])))[0]
    odd = next(kind for kind in kinds if kind != usual)
    field = min(usual - odd or odd - usual, key=str)
    error = Misfits(
        f"it has no field {field!r}, which others in its batch have"
        if field in usual
        else f"it has a field {field!r}, which others in its batch lack",
        fix="fill the field in with .map(), leave such samples out with .filter(), or give the model "
        "a Task or collate function.",
    )
    error.places = [place for place, kind in enumerate(kinds) if kind == odd]
    error.size = len(samples)
    raise error


def _field(name: Any, column: Any) -> Any:
    try:
        return _joined(column)
    except (RuntimeError, TypeError, ValueError) as error:
        kinds = sorted({f"{type(v).__name__}{list(getattr(v, 'shape', ())) or ''}" for v in column})
        what = f"Field {name!r} holds {', '.join(kinds[:4])} in this batch, which cannot be stacked."
        if name is None:
            what = "These samples cannot be stacked as they are."
        error.add_note(f"{what} {_USE_A_TASK}")
        raise


def _joined(values: Any, nested: bool = False) -> Any:
    """`nested` values are inside a field's dict, as JSON's are, and stay a list if they cannot be stacked."""
    if isinstance(values, torch.Tensor):
        return values
    if isinstance(values, np.ndarray) and values.dtype.kind in "biufc":
        return torch.from_numpy(values)
    if isinstance(values, np.ndarray) and values.dtype == object:  # Python values, to be kept as they are
        return values.tolist()
    types = set(map(type, values))
    if types == {str} or types == {bytes}:
        return values if isinstance(values, tuple) else list(values)
    values = list(values)
    if types == {int}:
        with contextlib.suppress(OverflowError):  # several times as fast as torch.tensor
            return torch.from_numpy(np.fromiter(values, np.int64, len(values)))
        return values
    if types == {int, float}:  # JSON writes 1.0 as 1
        return torch.tensor(values, dtype=torch.float64)
    if len(types) == 1 and isinstance(values[0], np.number | np.bool_):
        return torch.from_numpy(np.array(values))
    if not types <= _LEAVES:
        values = [decode_images(value) if isinstance(value, EncodedImage) else value for value in values]
    present = [value for value in values if value is not None] if type(None) in types else values
    if present and all(issubclass(kind, list | tuple | None) for kind in types):
        # The layout follows from what a field holds, never from whether its lengths happen to agree.
        is_data = all(isinstance(value, list) and _is_data(value) for value in present)
        return values if is_data else _by_place(values, nested)
    if type(None) in types:
        return [_plain(value) for value in values]
    if all(issubclass(kind, Mapping) for kind in types):
        names = dict.fromkeys(name for value in values for name in value)
        return _like(values[0], {name: _joined([v.get(name) for v in values], True) for name in names})
    if np.ndarray in types and types <= {np.ndarray, list} and _are_ragged(values, nested):
        return [_plain(value) for value in values]
    if nested and len(types) > 1 and types <= {int, float, bool, str, list, dict}:
        return values
    return torch_collate.collate(
        values, collate_fn_map={**torch_collate.default_collate_fn_map, Image: _stack_pil}
    )


def _are_ragged(values: list[Any], nested: bool) -> bool:
    """Lists of numbers or of rows that differ in length. Images of several sizes are a mistake instead."""
    if any(type(value) is list for value in values):
        return True
    if len({value.shape for value in values}) == 1:
        return False
    rows = {value.shape[1:] for value in values if value.ndim != 1 or len(value)}
    return nested or (len(rows) == 1 and all(value.ndim in (1, 2) for value in values))


def _is_data(value: Any) -> bool:
    """Whether it holds nothing but numbers and text, as a list of token ids, captions or JSON does."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return isinstance(value, _SCALARS)
    return set(_SCALARS).issuperset(map(type, value)) or all(map(_is_data, value))


def _by_place(values: list[Any], nested: bool) -> Any:
    """As torch joins tuples, and lists of tensors: the first of every sample, then the second, and so on."""
    lengths = {None if value is None else len(value) for value in values}
    if len(lengths) > 1:
        found = ", ".join(sorted(map(str, lengths)))
        raise ValueError(
            f"The samples hold sequences of different lengths ({found}). Samples that are lists, tuples, "
            "and lists of arrays or images are joined place by place, so they must be equally long. For one "
            "entry for each sample, use .map() to make a dict's field of one array, or of numbers or text."
        )
    parts = [_joined(part, nested) for part in zip(*values, strict=True)]
    return values[0]._make(parts) if hasattr(values[0], "_make") else parts


def _plain(value: Any) -> Any:
    """One sample's value where a batch's cannot be stacked."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return torch.tensor(value)
    return value.item() if isinstance(value, np.generic) else decode_images(value)


def _like(sample: Mapping[Any, Any], fields: dict[Any, Any]) -> Any:
    if type(sample) is dict or not isinstance(sample, MutableMapping):
        return fields
    mapping = copy.copy(sample)
    mapping.update(fields)
    return mapping


def _stack_pil(pictures: list[Image], **_: Any) -> torch.Tensor:
    """As torchvision's PILToTensor: each keeps its channels, and a palette its indices."""
    return torch.stack([torch.from_numpy(np.atleast_3d(np.array(p))).permute(2, 0, 1) for p in pictures])
