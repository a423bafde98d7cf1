"""Mixup and CutMix, as torchvision and timm define them, on a batch that is on its device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from flash_data.augment.choice import During, at_epoch, steps_of
from flash_data.augment.libraries import name_of
from flash_data.augment.scale import array_of, beside, part_of
from flash_data.augment.translate import TIMM_MIXUP, V2, Untranslatable, check_version, is_stock
from flash_data.core.plan import Place
from flash_data.errors import DataError
from flash_data.support.optional import comes_from
from flash_data.support.seeding import restoring_generators, seed_globals

Pair = tuple[torch.Tensor, torch.Tensor]
Box = tuple[int, int, int, int]  # top, left, height and width


@dataclass(frozen=True)
class _Blend:
    """One way to mix two images. Without an `alpha` they stay as they are.

    Attributes:
        cuts: A box of the partner is pasted, rather than all of it blended in.
        sides: The least and greatest share of a side that the box has, in place of `alpha`'s draw.
        even_sides: As torchvision, which rounds half a side down.
        corrects: The labels are weighted by the area of the box once it is clipped.
    """

    weight: float
    alpha: float = 0
    cuts: bool = False
    sides: Sequence[float] | None = None
    even_sides: bool = False
    corrects: bool = True

    def draw(self, shape: np.ndarray, rng: np.random.Generator) -> tuple[float, Box | None]:
        """The sample's own share, and any box."""
        share = rng.beta(self.alpha, self.alpha) if self.alpha else 1.0
        if not self.cuts:
            return float(share), None
        if self.sides is not None:
            sides = rng.integers(*(np.outer(self.sides, shape).astype(int)))
            first = rng.integers(shape - sides + 1)
            last = first + sides
        else:
            sides, centre = (shape * np.sqrt(1 - share)).astype(int), rng.integers(shape)
            first = np.maximum(centre - sides // 2, 0)
            last = np.minimum(centre + (sides + (not self.even_sides)) // 2, shape)
        share = 1 - (last - first).prod() / shape.prod() if self.corrects else share
        return float(share), (*first.tolist(), *(last - first).tolist())


@dataclass(frozen=True)
class _Settings:
    """`mode` is timm's, whose partners are the batch reversed, or "roll", where each takes the one before."""

    blends: tuple[_Blend, ...]
    classes: int | None
    mode: str = "roll"
    smoothing: float = 0
    multi_label: bool = False


class Mixing(NamedTuple):
    """What has been drawn for a batch: each sample's partner, its own share, and any box to paste."""

    partners: np.ndarray
    draws: list[tuple[float, Box | None]]

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """As `codecs.images.to_floats` takes them."""
        boxes = np.empty((len(self.partners), 5), np.int64)
        boxes[:, 0], boxes[:, 1:] = self.partners, [box or (0, 0, 0, 0) for _, box in self.draws]
        shares = np.empty(len(self.partners), np.float32)
        shares[:] = [1 if box else share for share, box in self.draws]
        return boxes, shares

    def apply(self, images: torch.Tensor) -> None:
        """Changes them in place."""
        partners, draws = self
        pixels = array_of(images)
        if isinstance(pixels, np.ndarray) or len(draws) > 1:
            _mix_row_by_row(pixels, partners.tolist(), draws * (len(partners) // len(draws)))
        elif draws[0][0] < 1:
            share, box = draws[0]
            part = images if box is None else part_of(images, *box)
            part.lerp_(part[beside(partners, images)], 1 - share if box is None else 1)


Floats = Callable[[Mixing | None], torch.Tensor]


class Mixer:
    """A Task's `mix`, as it stands in one epoch.

    Attributes:
        classes: The length of the labels that it makes, if that is known.
        written: Its name, if it runs as written.
    """

    def __init__(self, given: Any, epoch: int | None = None) -> None:
        given = at_epoch(given, epoch)
        self._is_active = True
        while type(given) is During:
            self._is_active &= bool(given.is_active)
            given = given.step
        if isinstance(given, type) or not callable(given):
            raise TypeError(
                "mix must be a MixUp, a CutMix, a RandomChoice of them, timm's Mixup or a function of "
                f"(images, labels), not {given!r}."
            )
        self._given, self._settings = given, None
        with suppress(Untranslatable):
            self._settings = _settings_of(given)
        self.written = [name_of(given)] if self._settings is None else []
        stated = {getattr(step, "num_classes", None) for step in steps_of(given)}
        self.classes: int | None = stated.pop() if len(stated) == 1 else None

    def check(self, labels: np.ndarray) -> None:
        """Refuses a single number that is no class. It would become a row of zeros."""
        if self.classes is None or labels.ndim > 1:
            return
        for label in labels.tolist():
            if label not in range(self.classes):
                cause = f"the label {label} is not one of the mix's {self.classes} classes"
                raise DataError(cause, fix="set its num_classes, and give whole labels that count from 0")

    def explain(self) -> tuple[str, Place]:
        return name_of(self._given), "python" if self.written else "device"

    def __call__(self, images: torch.Tensor, labels: torch.Tensor, seeds: np.ndarray, floats: Floats) -> Pair:
        """`floats` converts the images, and mixes them as it is told, which on a CPU takes one pass."""
        settings = self._settings
        if settings is None and self._is_active:
            return self._as_written(floats(None), labels, int(seeds[0]))
        if settings is None and self.classes is None:  # nothing tells what it would make of the labels
            return floats(None), labels
        if settings is None:
            settings = _Settings((), self.classes, smoothing=getattr(self._given, "label_smoothing", 0))
        dense = _dense(array_of(labels), settings)
        if not self._is_active:
            return floats(None), torch.as_tensor(dense)
        rng = np.random.default_rng(seeds[0])
        count, shape = len(images), np.array(images.shape[-2:])
        weights = np.array([blend.weight for blend in settings.blends])
        number = {"elem": count, "pair": (count + 1) // 2}.get(settings.mode, 1)
        chosen = rng.choice(len(weights), number, p=weights / weights.sum())
        draws = [settings.blends[which].draw(shape, rng) for which in chosen]
        if settings.mode == "pair":
            draws += draws[: count // 2][::-1]

        partners = np.roll(np.arange(count), 1) if settings.mode == "roll" else np.arange(count)[::-1].copy()
        shares = beside(np.array([[share] for share, _ in draws], np.float32), dense)
        dense = dense * shares + dense[beside(partners, dense)] * (1 - shares)
        return floats(Mixing(partners, draws)), torch.as_tensor(dense)

    def _as_written(self, images: torch.Tensor, labels: torch.Tensor, seed: int) -> Pair:
        count = len(images)
        if count % 2 and comes_from(self._given, TIMM_MIXUP):  # which needs an even batch
            images, labels = (torch.cat([part, part[:1]]) for part in (images, labels))
            images, labels = self._as_written(images, labels, seed)
            return images[:count], labels[:count]
        with restoring_generators():
            seed_globals(seed)
            images, labels = self._given(images, labels)
        return images, labels


def _mix_row_by_row(pixels: Any, partners: list[int], draws: list[tuple[float, Box | None]]) -> None:
    """Each row is followed by its partner, so that only the first of each ring has to be copied."""
    waiting = dict.fromkeys(range(len(pixels)))
    while waiting:
        row = first = next(iter(waiting))
        original = pixels[first] * 1
        while row in waiting:
            del waiting[row]
            own = pixels[row]
            share, box = draws[row]
            other = original if partners[row] == first else pixels[partners[row]]
            if box is not None:
                part_of(own, *box)[...] = part_of(other, *box)
            elif share < 1:
                own -= other
                own *= share
                own += other
            row = partners[row]


def _dense(labels: Any, settings: _Settings) -> Any:
    """float32 [B, classes], smoothed."""
    classes, smoothing = settings.classes, settings.smoothing
    if labels.ndim == 1:
        if classes is None or settings.multi_label:
            raise ValueError(
                "The labels are class numbers, so the mix needs num_classes=, and no multi_label."
            )
        labels = labels[:, None] == beside(np.arange(classes), labels)
    elif labels.shape[1:] != (classes or labels.shape[1],):
        raise ValueError(f"The mix has {classes} classes, but a label has shape {list(labels.shape[1:])}.")
    floats = labels.astype(np.float32) if isinstance(labels, np.ndarray) else labels.float()
    return floats * (1 - smoothing) + smoothing / (2 if settings.multi_label else labels.shape[1])


def _settings_of(mix: Any) -> _Settings:
    check_version(mix)
    if is_stock(mix, V2, "MixUp", "CutMix"):
        if mix._labels_getter is not type(mix)()._labels_getter:
            raise Untranslatable
        blend = _Blend(1, mix.alpha, is_stock(mix, V2, "CutMix"), even_sides=True)
        return _Settings((blend,), mix.num_classes)
    if is_stock(mix, V2, "RandomChoice") and all(is_stock(m, V2, "MixUp", "CutMix") for m in mix.transforms):
        parts = list(map(_settings_of, mix.transforms))
        if len({part.classes for part in parts}) > 1:
            raise Untranslatable
        blends = [replace(part.blends[0], weight=p) for part, p in zip(parts, mix.p, strict=True)]
        return _Settings(tuple(blends), parts[0].classes)
    if is_stock(mix, TIMM_MIXUP, "Mixup", "FastCollateMixup") and max(mix.mixup_alpha, mix.cutmix_alpha) > 0:
        often = min(1, mix.mix_prob) * bool(mix.mixup_enabled)
        cut = mix.switch_prob if min(mix.mixup_alpha, mix.cutmix_alpha) > 0 else mix.cutmix_alpha > 0
        corrects = mix.correct_lam or mix.cutmix_minmax is not None
        blends = [
            _Blend(1 - often),
            _Blend(often * (1 - cut), mix.mixup_alpha),
            _Blend(often * cut, mix.cutmix_alpha, True, mix.cutmix_minmax, corrects=corrects),
        ]
        multi_label = getattr(mix, "multi_label", False)
        return _Settings(tuple(blends), mix.num_classes, mix.mode, mix.label_smoothing, multi_label)
    raise Untranslatable
