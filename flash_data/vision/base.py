"""What the image tasks share: their options, the pixel work, and conversion to float."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from flash_data.codecs import images
from flash_data.core.task import Operations, Place, Task, image_place
from flash_data.support import buffers
from flash_data.support.counters import timed
from flash_data.support.randomness import each_seeded, generators, hashed, key_of
from flash_data.vision import floats, geometry, inputs
from flash_data.vision.transforms import Adapted, library_of

_TRANSFORMS = key_of("transforms")
_MOST_JITTER = (1.0, 1.0, 1.0, 0.5)


class PixelWork(Protocol):
    place: Place

    def __call__(
        self,
        pixels: Sequence[Any],
        plans: np.ndarray,
        colors: np.ndarray | None,
        canvas: tuple[int, int] | None,
        /,
    ) -> Any: ...


class ImageTask(Task):
    """Subclasses say how images are cut (`_placed_together`) and what goes with them (`_prepared_fields`)."""

    _has_boxes = False
    _fill = 0
    _renderer: PixelWork | None = None  # does the pixel work after `prepare`, in place of our own code

    def __init__(
        self,
        size: int | Sequence[int] | None,
        crop: bool,
        flip: bool,
        color: bool | Sequence[float],
        mean: Sequence[float] | None,
        std: Sequence[float] | None,
        max_side: int | None,
        transforms: Any,
    ) -> None:
        self.size = _height_and_width(size)
        self.crop, self.flip, self.color = crop, flip, _jitter(color)
        self.mean, self.std = _per_channel("mean", mean), _per_channel("std", std)
        if self.std is not None and min(self.std) <= 0:
            raise ValueError(f"std must be positive, not {std!r}.")
        if max_side is not None and not _is_count(max_side):
            raise ValueError(f"max_side must be a positive integer or None, not {max_side!r}.")
        self.max_side = max_side
        self.transforms = transforms
        if transforms is not None:
            Adapted(transforms, self._has_boxes)  # refuses a wrong one now, not in a worker

    def prepare(self, sample: Any) -> dict[str, Any]:
        """A dict with the decoded "image", a uint8 CHW tensor no larger than `max_side`, and its targets."""
        fields = inputs.as_fields(sample)
        pixels = inputs.as_pixels(inputs.find_image(fields))
        size = images.sizes([pixels])
        width, height = images.shrunk(size[0], self.max_side)
        image = self._render_here([pixels], images.whole(size, (width, height)), None, None)[0]
        return self._prepared(image, fields, size[0], np.array([width, height]))

    def _prepared(
        self, image: Any, fields: Mapping[str, Any], size: np.ndarray, shrunk: np.ndarray
    ) -> dict[str, Any]:
        prepared = {"image": image, **self._prepared_fields(fields, size, shrunk)}
        if inputs.KEY in fields:
            prepared[inputs.KEY] = fields[inputs.KEY]
        return prepared

    def _decodes_by_the_batch(self) -> bool:
        """Whether no replaced step asks for the whole image."""
        return {"prepare", "augment" if self.training else "finish"}.isdisjoint(self._replaced_steps())

    def _fused_samples(self, samples: Sequence[Any], seeds: np.ndarray, prepared: bool) -> list[Any] | None:
        if not self._decodes_by_the_batch():
            return None
        with timed("decode"):
            fields, pixels, prepared = self._gather(samples, seeds, prepared)
            sizes = images.sizes(pixels)
            if not prepared:
                fields = [self._prepared(None, f, size, size) for f, size in zip(fields, sizes, strict=True)]
            return self._placed_together(fields, pixels, sizes, seeds if self.training else None)

    def _placed(self, sample: Any, seeds: np.ndarray | None) -> dict[str, Any]:
        fields = inputs.as_fields(sample)
        pixels = [inputs.as_pixels(inputs.find_image(fields))]
        return self._placed_together([fields], pixels, images.sizes(pixels), seeds)[0]

    def _placed_together(
        self,
        fields: Sequence[Mapping[str, Any]],
        pixels: list[Any],
        sizes: np.ndarray,
        seeds: np.ndarray | None,
    ) -> list[dict[str, Any]]:
        """The samples, cut and brought to `size`. Without seeds, as in evaluation."""
        raise NotImplementedError

    def _operations(self) -> Operations:
        place = image_place() if self._renderer is None else self._renderer.place
        decodes_first = self.transforms is not None or self.max_side is not None
        wanted = {"crop": self.crop, "resize": self.size, "flip": self.flip, "color": self.color}
        augment = [(name, place) for name, setting in wanted.items() if setting]
        return {
            "prepare": [("decode", image_place() if decodes_first else place)],
            "augment": augment if self.transforms is None else [("transforms", "python"), *augment],
            "collate": [("collate", "native")],
        }

    def _prepared_fields(
        self, fields: Mapping[str, Any], size: np.ndarray, shrunk: np.ndarray
    ) -> dict[str, Any]:
        raise NotImplementedError

    def _gather(
        self, samples: Sequence[Any], seeds: np.ndarray, prepared: bool
    ) -> tuple[list[Mapping[str, Any]], list[Any], bool]:
        """For `_fused`: each sample's fields and pixels, decoded only if something needs that done first."""
        transforms = self.training and self.transforms is not None
        if not prepared and (transforms or self.max_side is not None):
            samples, prepared = [self.prepare(sample) for sample in samples], True
        if transforms:
            samples = self._transformed(each_seeded(samples), seeds)
        fields = [inputs.as_fields(sample) for sample in samples]
        return fields, [inputs.as_pixels(inputs.find_image(sample)) for sample in fields], prepared

    def _transformed(self, samples: Any, seeds: np.ndarray) -> list[Any]:
        if self.transforms is None:
            return list(samples)
        adapted, rngs = Adapted(self.transforms, self._has_boxes), generators(hashed(_TRANSFORMS, seeds))
        return [adapted(sample, next(rngs)) for sample in samples]

    def _flips_and_colors(self, plans: np.ndarray, seeds: np.ndarray) -> np.ndarray | None:
        """Sets the plans' flips, and gives the colour maps."""
        if self.flip:
            plans[:, images.FLIP] = geometry.flips(seeds)
        return None if self.color is None else geometry.colors(seeds, self.color)

    def _render(
        self,
        pixels: Sequence[Any],
        plans: np.ndarray,
        colors: np.ndarray | None,
        canvas: tuple[int, int] | None,
    ) -> Any:
        """All the pixel work: a tensor [B, 3, *canvas], or without a canvas a list of tensors."""
        return (self._renderer or self._render_here)(pixels, plans, colors, canvas)

    def _render_here(
        self,
        pixels: Sequence[Any],
        plans: np.ndarray,
        colors: np.ndarray | None,
        canvas: tuple[int, int] | None,
    ) -> Any:
        if any(type(image) is np.ndarray and image.dtype != np.uint8 for image in pixels):
            return floats.render(pixels, plans, colors, canvas, self._fill)
        if canvas is None:
            shapes = plans[:, [images.HEIGHT, images.WIDTH]].astype(np.int64).tolist()
            arrays = [np.empty((3, *shape), np.uint8) for shape in shapes]
            images.render(pixels, plans, arrays, colors=colors)
            return [torch.from_numpy(array) for array in arrays]
        shape = len(pixels), 3, *canvas
        if self._pin_memory:
            with torch.cuda.device(self._device):  # or this thread would open a context on GPU 0
                batch = torch.empty(shape, dtype=torch.uint8, pin_memory=True)
            images.render(pixels, plans, batch.numpy(), colors=colors, fill=self._fill)
            return batch
        out = buffers.for_batch(shape) if len(pixels) > 1 else np.empty(shape, np.uint8)
        images.render(pixels, plans, out, colors=colors, fill=self._fill)
        return torch.from_numpy(out)

    def _to_float(self, batch: torch.Tensor) -> torch.Tensor:
        if batch.dtype != torch.uint8:
            return batch
        if self.mean is None and self.std is None:
            return batch.float().div_(255)
        scale, shift = _normalizing(self.mean, self.std, batch.device)
        return batch.float().mul_(scale).add_(shift)

    def _to_levels(self, image: torch.Tensor) -> np.ndarray:
        """uint8 [H, W, 3], from an image as `on_device` gives it."""
        image = image.detach().cpu()
        if image.is_floating_point():
            scale, shift = _normalizing(self.mean, self.std, image.device)
            image = (image.float() - shift) / scale
            low, high = min(0.0, float(image.min())), max(255.0, float(image.max()))  # the user's own scaling
            image = ((image - low) * (255 / (high - low))).round().to(torch.uint8)
        return image.permute(1, 2, 0).contiguous().numpy()

    @property
    def _needs_targets(self) -> bool:
        return self.stage != "predict"

    def _keys(self, fields: Sequence[Mapping[str, Any]]) -> list[Any] | None:
        return None if self._needs_targets else [sample.get(inputs.KEY) for sample in fields]

    def _with_key(self, sample: Any, key: str | int) -> Any:
        if not isinstance(sample, Mapping) and type(self).prepare is not ImageTask.prepare:
            return sample  # a subclass's own `prepare` expects the sample as it was
        return {inputs.KEY: key, **inputs.as_fields(sample)}

    def _adapt_transform(self, transform: Callable[..., Any]) -> Callable[..., Any]:
        return Adapted(transform, self._has_boxes) if library_of(transform) else transform

    def _runs_user_code(self) -> bool:
        return super()._runs_user_code() or (self.training and self.transforms is not None)

    def _cache_key(self) -> Any:
        if type(self).prepare is not ImageTask.prepare or "prepare" in vars(self):
            return self
        return "flash_data.vision", self._has_boxes, self.max_side, self._needs_targets


def stacked(pictures: list[torch.Tensor]) -> torch.Tensor:
    """As `torch.stack`, but where a worker process can hand the result over without a copy."""
    if not all(
        type(p) is torch.Tensor and p.dtype == torch.uint8 and p.is_cpu and p.is_contiguous()
        for p in pictures
    ):
        return torch.stack(pictures)
    return torch.stack(pictures, out=torch.from_numpy(buffers.for_batch((len(pictures), *pictures[0].shape))))


@functools.lru_cache(maxsize=32)
def _normalizing(
    mean: tuple[float, ...] | None, std: tuple[float, ...] | None, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    centre, spread = (
        torch.tensor(values, dtype=torch.float32).view(3, 1, 1)
        for values in (mean or (0,) * 3, std or (1,) * 3)
    )
    return (1 / (255 * spread)).to(device), (-centre / spread).to(device)


def _is_count(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and int(value) > 0


def _height_and_width(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    pair = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(pair) != 2 or not all(map(_is_count, pair)):
        raise ValueError(f"size must be a positive integer, a (height, width) pair or None, not {size!r}.")
    return int(pair[0]), int(pair[1])


def _jitter(color: Any) -> tuple[float, ...] | None:
    if color is None or isinstance(color, bool):
        return geometry.DEFAULT_JITTER if color else None
    amounts = tuple(map(float, color)) if isinstance(color, list | tuple) else ()
    if len(amounts) != 4 or not all(
        0 <= amount <= most for amount, most in zip(amounts, _MOST_JITTER, strict=True)
    ):
        raise ValueError(
            "color must be True, False or (brightness, contrast, saturation, hue), with hue from 0 to 0.5 "
            f"and the others from 0 to 1, not {color!r}."
        )
    return amounts


def _per_channel(name: str, values: Any) -> tuple[float, ...] | None:
    if values is None:
        return None
    numbers = np.asarray(values, np.float64).reshape(-1)
    if len(numbers) not in (1, 3) or not np.isfinite(numbers).all():
        raise ValueError(f"{name} must be one number or three, not {values!r}.")
    return tuple(np.broadcast_to(numbers, 3).tolist())
