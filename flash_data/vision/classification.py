"""The image classification task."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from flash_data.core.batch import Batch
from flash_data.core.chain import Explained
from flash_data.core.op import Op
from flash_data.errors import DataError
from flash_data.ops.geometric import AreaCrop, CoveringCrop, Resize, Stretched
from flash_data.preview import drawing
from flash_data.support import moment
from flash_data.support.randomness import hashed, key_of
from flash_data.vision import inputs
from flash_data.vision.base import ImageChain, ImageTask, device_seeds, one_tensor
from flash_data.vision.mixing import Mixer
from flash_data.vision.transforms import Adapted, library_of

if TYPE_CHECKING:
    from PIL.Image import Image

_MIX = key_of("mix")


class Classification(ImageTask):
    """Gives `(images, labels)`, or when predicting `(images, labels, keys)` with -1 for a missing label.

    Images are [B, 3, H, W]: uint8 until `on_device`, then float32 from 0 to 1, or normalised by `mean` and
    `std`. A sample needs one image and a `label` or `cls`, or is an `(image, label)` pair.

    Args:
        size: A side or (height, width). None keeps the images' own size, which must then be the same.
        crop: A random resized crop in training and a centre crop in evaluation. False stretches the whole.
        flip: Mirror half of the training images.
        color: Colour jitter in training: True, or its (brightness, contrast, saturation, hue) amounts.
        scale: The least and greatest share of the image's area that a random crop takes.
        ratio: The least and greatest width over height of a random crop.
        center_crop: The share of the shorter side that evaluation keeps.
        mean: Subtracted per channel in `on_device`, on the scale from 0 to 1.
        std: Divides each channel after that.
        max_side: `prepare` shrinks larger images to this longer side, so that a cache holds less.
        transforms: A torchvision or Albumentations transform, run on training images before the crop.
        recipe: Your own training transform from torchvision, timm or Albumentations, any function of an
            image, or a list of these. It replaces the size, crop, flip and colour above.
        eval_recipe: The same for evaluation. Without it, evaluation has the size, the kind of fit and the
            `Normalize` of `recipe`. If they cannot be known, a loader that evaluates asks for this.
        mix: torchvision's `MixUp` or `CutMix`, a `RandomChoice` of them, or timm's `Mixup`. It runs in
            training's `on_device`, and makes the labels float32 [B, classes].
        repeats: A training batch holds this many augmentations of each sample, from one decode.

    Raises:
        ValueError: An option is out of range, or the recipes, `mean` and `std` normalise differently.
    """

    _default_size = 224
    mix: Any = None
    repeats = 1

    def __init__(
        self,
        size: int | tuple[int, int] | None = 224,
        *,
        crop: bool = True,
        flip: bool = True,
        color: bool | tuple[float, float, float, float] = False,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        center_crop: float = 0.875,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        max_side: int | None = None,
        transforms: Any = None,
        recipe: Any = None,
        eval_recipe: Any = None,
        mix: Any = None,
        repeats: int = 1,
    ) -> None:
        super().__init__(size, crop, flip, color, mean, std, max_side, transforms, recipe, eval_recipe)
        if not isinstance(repeats, int) or repeats < 1:
            raise ValueError(f"repeats must be a positive integer, not {repeats!r}.")
        self.mix, self.repeats = mix, repeats
        self._mixer()  # refuses a wrong one now
        if len(scale) != 2 or not 0 < scale[0] <= scale[1] <= 1:
            raise ValueError(f"scale must be (least, greatest), above 0 and up to 1, not {scale!r}.")
        if len(ratio) != 2 or not 0 < ratio[0] <= ratio[1] < np.inf:
            raise ValueError(f"ratio must be (least, greatest), both positive, not {ratio!r}.")
        if not 0 < center_crop <= 1:
            raise ValueError(f"center_crop must be above 0 and up to 1, not {center_crop!r}.")
        self.scale, self.ratio, self.center_crop = (scale[0], scale[1]), (ratio[0], ratio[1]), center_crop

    def finish(self, sample: Any) -> dict[str, Any]:
        """Brings the "image" to `size`, unless `augment` has."""
        fields = inputs.as_fields(sample)
        return (
            dict(fields)
            if self.training and self._is_sized(fields)
            else self.make_chain().placed(fields, None)
        )

    def collate(self, samples: list[Any]) -> tuple[Any, ...]:
        pictures = one_tensor([sample["image"] for sample in samples])
        labels, keys = (
            inputs.find_labels(samples, self.stage != "predict"),
            inputs.column(samples, inputs.KEY, nested=False),
        )
        return self.make_chain().arranged(pictures, labels, keys)

    @moment.of_last_batch
    def on_device(self, batch: Any) -> Any:
        if not isinstance(batch, tuple | list) or not isinstance(batch[0], torch.Tensor):
            return batch  # a subclass's own `collate` made it
        mixer = self._mixer() if self.training else None
        erases = self._endings(self.training)[0].recipe.erasings
        if mixer is None and not erases:
            return self._to_float(batch[0]), *batch[1:]
        seeds = device_seeds(len(batch[0]))
        images = self._to_float(batch[0], seeds)
        if mixer is None:
            return images, *batch[1:]
        return *mixer(
            images.clone() if images is batch[0] else images, batch[1], hashed(_MIX, seeds)
        ), *batch[2:]

    def _mixer(self) -> Mixer | None:
        return None if self.mix is None else moment.now().once(self, "mix", lambda: Mixer(self.mix))

    def make_chain(self) -> _ClassificationChain:
        return _ClassificationChain(self)


class _ClassificationChain(ImageChain[Classification]):
    def targets(
        self, samples: Sequence[Mapping[str, Any]], sizes: np.ndarray, prepared: bool
    ) -> dict[str, Any]:
        labels, mixer = inputs.find_labels(samples, self.needs_targets), self._training_mixer()
        for label in labels if mixer and mixer.classes else ():
            if type(label) is int and not 0 <= label < mixer.classes:  # type: ignore[union-attr,operator]
                cause = f"the label {label} is not one of the mix's {mixer.classes} classes"  # type: ignore[union-attr]
                raise DataError(cause, fix="set its num_classes, and count labels from 0")
        return {"label": labels}

    @property
    def repeats(self) -> int:
        return self.task.repeats if self.task.training else 1

    def _training_mixer(self) -> Mixer | None:
        return self.task._mixer() if self.task.training else None

    def written_steps(self) -> list[str]:
        mixer = self._training_mixer()
        return super().written_steps() + (mixer.written if mixer else [])

    def needs_device(self) -> bool:
        return super().needs_device() or self._training_mixer() is not None

    def adapted(self, transform: Callable[..., Any]) -> Callable[..., Any]:
        if library_of(transform) and not self.replaced_steps():
            return Adapted(transform, False, needs_maps=False)
        return super().adapted(transform)

    def explain(self) -> Explained:
        explained, mixer = super().explain(), self.task._mixer()
        explained["on_device"] += [mixer.explain()] if mixer else []
        return explained

    def placed(self, sample: Any, seeds: np.ndarray | None) -> dict[str, Any]:
        """The label is left alone: a subclass may keep it in a form of its own."""
        fields = inputs.as_fields(sample)
        return {
            **fields,
            "image": super().placed({"image": inputs.find_image(fields), "label": 0}, seeds)["image"],
        }

    def rows(self, batch: Batch, placed: bool) -> list[dict[str, Any]]:
        labels = [
            torch.from_numpy(label) if isinstance(label, np.ndarray) else label
            for label in batch.columns["label"]
        ]
        return [
            {"image": image, "label": label}
            for image, label in zip(batch.columns["image"].painted, labels, strict=True)
        ]

    def placing_ops(self, training: bool) -> list[Op]:
        task, crop = self.task, AreaCrop(self.task.scale, self.task.ratio)
        if task.size is None:
            ops: list[Op] = [Stretched(crop)] if task.crop and training else []
        else:
            size = task.size[::-1]
            ops = [crop if training else CoveringCrop(size, task.center_crop)] if task.crop else []
            ops.append(Resize(size))
        return ops + self.flip_and_color(training)

    def layout(self, batch: Batch) -> tuple[Any, ...]:
        pictures = one_tensor(self.painted(batch).columns["image"].painted)
        return self.arranged(pictures, batch.columns["label"], batch.columns[inputs.KEY])

    def arranged(self, pictures: torch.Tensor, labels: list[Any], keys: Sequence[Any]) -> tuple[Any, ...]:
        stacked_labels = inputs.stack_labels(labels)
        return (pictures, stacked_labels) if self.needs_targets else (pictures, stacked_labels, list(keys))

    def draw(self, batch: Any, classes: Sequence[str] | None) -> Image | None:
        if "collate" in self.replaced_steps():
            return None
        tiles = []
        for index, image in enumerate(batch[0][: drawing.MOST_TILES]):
            label = batch[1][index]
            numbers = (label >= label.max()).nonzero()[:, 0].tolist() if label.ndim else [label.item()]
            caption = ", ".join(drawing.class_name(number, classes) for number in numbers)
            if len(batch) > 2 and numbers == [-1]:
                caption = str(batch[2][index])
            tiles.append(drawing.draw_tile(self.levels(image), caption=caption))
        return drawing.draw_grid(tiles)
