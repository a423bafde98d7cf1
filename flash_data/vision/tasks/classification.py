"""The image classification task."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from flash_data.augment.choice import InTurn
from flash_data.augment.geometry import AreaCrop, Stretched, ToSize, centre_crop
from flash_data.augment.mixup import Mixer, Mixing
from flash_data.augment.pictures import stacked
from flash_data.augment.recipe import ToFloat, seeds_for
from flash_data.core.batch import Batch
from flash_data.core.fields import KEY, Fields, column, listed, names_of
from flash_data.core.plan import Call, Plan, Setting
from flash_data.core.task import is_replaced
from flash_data.errors import DataError, Misfits
from flash_data.preview import drawing
from flash_data.support.randomness import hashed, key_of
from flash_data.vision.tasks.base import Finishing, ImageTask, Jitter

_ADD_A_LABEL = "add one with a transform; only predicting needs no labels"
_MIX = key_of("mix")


class Classification(ImageTask):
    """Gives `(images, labels)`, or when predicting `(images, labels, keys)` with -1 for a missing label.

    Images are [B, C, H, W]: uint8 until `on_device`, then float32 from 0 to 1, or normalised by `mean` and
    `std`. A sample needs one image and a `label` or `cls`, or is an `(image, label)` pair.

    Args:
        size: A side or (height, width). None keeps the images' own size, which must then be the same.
        crop: By default, a random resized crop in training and a centre crop in evaluation. False stretches
            the whole.
        flip: By default, mirror half of the training images.
        color: Colour jitter in training: True, or its (brightness, contrast, saturation, hue) amounts.
        scale: The least and greatest share of the image's area that a random crop takes, or (0.08, 1).
        ratio: The least and greatest width over height of a random crop, or (3/4, 4/3).
        center_crop: The share of the shorter side that evaluation keeps.
        mean: Subtracted per channel in `on_device`, on the scale from 0 to 1.
        std: Divides each channel after that.
        max_side: `prepare` shrinks larger images to this longer side, so that a cache holds less.
        recipe: Your own training transform from torchvision, timm or Albumentations, any function of an
            image, or a list of these. It replaces the size, crop, flip and colour above.
        eval_recipe: The same for evaluation. Without it, evaluation has the size, the kind of fit and the
            `Normalize` of `recipe`. If they cannot be known, a loader that evaluates asks for this.
        mix: torchvision's `MixUp` or `CutMix`, a `RandomChoice` of them, or timm's `Mixup`. It runs in
            training's `on_device`, and makes the labels float32 [B, classes].
        repeats: A training batch holds this many augmentations of each sample, from one decode.

    Raises:
        ValueError: An option is out of range or replaced by `recipe`, or the recipes, `mean` and `std`
            normalise differently.
    """

    _default_size = 224
    mix: Any = None
    repeats = 1

    def __init__(
        self,
        size: int | tuple[int, int] | None = 224,
        *,
        crop: bool | None = None,
        flip: bool | None = None,
        color: Jitter | None = None,
        scale: tuple[float, float] | None = None,
        ratio: tuple[float, float] | None = None,
        center_crop: float = 0.875,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        max_side: int | None = None,
        recipe: Any = None,
        eval_recipe: Any = None,
        mix: Any = None,
        repeats: int = 1,
        **saved: Any,
    ) -> None:
        super().__init__(size, mean, std, max_side, recipe, eval_recipe)
        steps = {"crop": crop, "flip": flip, "color": color, "scale": scale, "ratio": ratio}
        scale, ratio = scale or (0.08, 1.0), ratio or (3 / 4, 4 / 3)
        if not isinstance(repeats, int) or repeats < 1:
            raise ValueError(f"repeats must be a positive integer, not {repeats!r}.")
        self.mix, self.repeats = mix, repeats
        if mix is not None:
            Mixer(mix)  # refuses a wrong one now
        if len(scale) != 2 or not 0 < scale[0] <= scale[1] <= 1:
            raise ValueError(f"scale must be (least, greatest), above 0 and up to 1, not {scale!r}.")
        if len(ratio) != 2 or not 0 < ratio[0] <= ratio[1] < np.inf:
            raise ValueError(f"ratio must be (least, greatest), both positive, not {ratio!r}.")
        if not 0 < center_crop <= 1:
            raise ValueError(f"center_crop must be above 0 and up to 1, not {center_crop!r}.")
        self.scale, self.ratio, self.center_crop = (scale[0], scale[1]), (ratio[0], ratio[1]), center_crop
        self._set_steps(steps, **saved)

    def make_plan(self, setting: Setting) -> Plan:
        plan = super().make_plan(setting)
        if not self.training or self.mix is None:
            return replace(plan, repeats=self.repeats if self.training else 1)
        mixer = Mixer(self.mix, setting.epoch)
        (as_floats,) = plan.device
        assert isinstance(as_floats, Call)
        mixed = functools.partial(_mixed, mixer, as_floats.function)
        return replace(
            plan,
            repeats=self.repeats,
            layout=functools.partial(_with_checked_labels, mixer, plan.layout),
            device=[Call(mixed, [*as_floats.explain(), mixer.explain()])],
            slow_steps=[*plan.slow_steps, *mixer.written],
        )

    def _default_recipe(self, training: bool) -> list[Any]:
        crop, size = AreaCrop(self.scale, self.ratio), self.size and self.size[::-1]
        if size is None:
            fit: list[Any] = [Stretched(crop)] if self.crop and training else []
        elif self.crop:
            fit = [InTurn([crop, ToSize(size)] if training else centre_crop(size, self.center_crop))]
        else:
            fit = [ToSize(size)]
        return [*fit, *self._flip_and_color()] if training else fit

    def _targets(self, samples: Sequence[Fields], images: Batch, roles: Mapping[str, str]) -> Batch:
        labels = column(samples, *names_of("label", roles))
        if isinstance(labels, np.ndarray) and labels.ndim == 1 and labels.dtype.kind in "iu":
            labels = labels.tolist()
        elif self.stage != "predict" and not is_replaced(self, "collate"):
            for row, label in enumerate(labels):
                if label is None:
                    cause = f"the sample has no 'label' or 'cls' among its fields ({listed(samples[row])})"
                    raise DataError(cause, fix=_ADD_A_LABEL)
        return images.changed(label=labels)

    def _rows(self, batch: Batch) -> list[dict[str, Any]]:
        rows = []
        for image, label in zip(batch.columns["image"].painted, batch.columns["label"], strict=True):
            with suppress(DataError):  # a subclass may keep it in a form of its own
                label = _as_label(label, self.stage != "predict")
            if type(label) is np.ndarray:
                label = torch.from_numpy(label)
            rows.append({"image": image, "label": label})
        return rows

    def _layout(self, finishing: Finishing, batch: Batch) -> tuple[Any, ...]:
        is_required = self.stage != "predict"
        labels = batch.columns["label"]
        if set(map(type, labels)) != {int}:
            labels = [_as_label(label, is_required) for label in labels]
        pair = stacked(finishing.painted(batch)[0]), _stacked_labels(labels)
        return pair if is_required else (*pair, list(batch.columns[KEY]))

    def _as_floats(
        self, to_float: ToFloat, batch: Any, seeds: np.ndarray, mixing: Mixing | None = None
    ) -> Any:
        return (to_float(batch[0], seeds, mixing), *batch[1:]) if _is_ours(batch) else batch

    def _draw(self, to_float: ToFloat, batch: Any, classes: Sequence[str] | None) -> Image | None:
        if is_replaced(self, "collate"):
            return None
        tiles = []
        for index, image in enumerate(batch[0][: drawing.MOST_TILES]):
            label = batch[1][index]
            numbers = (label >= label.max()).nonzero()[:, 0].tolist() if label.ndim else [label.item()]
            caption = ", ".join(drawing.class_name(number, classes) for number in numbers)
            if len(batch) > 2 and numbers == [-1]:
                caption = str(batch[2][index])
            tiles.append(drawing.draw_tile(to_float.levels(image), caption=caption))
        return drawing.draw_grid(tiles)


def _as_label(label: Any, required: bool) -> Any:
    """A class as an int, or an array for soft and multiple labels. -1 where there is none to require."""
    if type(label) is int:
        return label
    if label is None:
        if required:
            raise DataError("the sample has no 'label' or 'cls'", fix=_ADD_A_LABEL)
        return -1
    try:
        if isinstance(label, str | bytes):
            return int(label)
        array = label.numpy(force=True) if isinstance(label, torch.Tensor) else np.asarray(label)
        if array.dtype.kind in "biu":
            return int(array.item()) if array.size == 1 else array.astype(np.int64)
        if array.dtype.kind == "f":
            return array.astype(np.float32)
    except ValueError:
        pass
    raise DataError(
        f"the label {label!r:.80} is not a number", fix="map names to class numbers with a transform"
    )


def _stacked_labels(labels: Sequence[Any]) -> torch.Tensor:
    try:
        stacked = np.array(labels)
    except ValueError:
        cause, fix = "the labels of one batch differ in shape", "give them one shape with a transform"
        raise Misfits.among(list(map(np.shape, labels)), cause, fix) from None
    if stacked.dtype in (object, np.uint64):
        raise DataError("the label does not fit in 64 bits", fix="map it to a class number with a transform")
    return torch.from_numpy(stacked)


def _is_ours(batch: Any) -> bool:
    """A subclass's own `collate` may have made anything."""
    return isinstance(batch, tuple | list) and isinstance(batch[0], torch.Tensor)


def _with_checked_labels(mixer: Mixer, layout: Callable[[Batch], Any], batch: Batch) -> Any:
    images, labels = layout(batch)
    mixer.check(labels.numpy())
    return images, labels


def _mixed(mixer: Mixer, as_floats: Callable[..., Any], batch: Any, seeds: np.ndarray) -> Any:
    if not _is_ours(batch):
        return batch
    images, labels, *others = batch
    own_seeds = hashed(_MIX, seeds_for(len(images), seeds))
    images, labels = mixer(images, labels, own_seeds, lambda mixing: as_floats(batch, seeds, mixing)[0])
    return images, labels, *others
