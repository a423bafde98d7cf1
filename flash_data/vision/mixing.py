"""Mixup and CutMix, as torchvision and timm define them, on a batch that is on its device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from flash_data.core.op import Place
from flash_data.loading.run.seeding import GlobalGenerators, restoring_generators
from flash_data.ops.during import During, is_active
from flash_data.support.optional import comes_from
from flash_data.vision.recipes.floats import empty_floats
from flash_data.vision.recipes.table import V2, Untranslatable, check_version, is_stock
from flash_data.vision.recipes.written import name_of

_TIMM = "timm.data.mixup"
Pair = tuple[torch.Tensor, torch.Tensor]
Box = tuple[slice, slice]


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
            return share, None
        if self.sides is not None:
            sides = rng.integers(*(np.outer(self.sides, shape).astype(int)))
            first = rng.integers(shape - sides + 1)
            last = first + sides
        else:
            sides, centre = (shape * np.sqrt(1 - share)).astype(int), rng.integers(shape)
            first = np.maximum(centre - sides // 2, 0)
            last = np.minimum(centre + (sides + (not self.even_sides)) // 2, shape)
        share = 1 - (last - first).prod() / shape.prod() if self.corrects else share
        return float(share), (slice(first[0], last[0]), slice(first[1], last[1]))


@dataclass(frozen=True)
class _Settings:
    """`mode` is timm's, whose partners are the batch reversed, or "roll", where each takes the one before."""

    blends: tuple[_Blend, ...]
    classes: int | None
    mode: str = "roll"
    smoothing: float = 0
    multi_label: bool = False


class Mixer:
    """A Task's `mix`, as it stands in this epoch.

    Attributes:
        classes: The length of the labels that it makes, if that is known.
        written: Its name, if it runs as written.
    """

    def __init__(self, given: Any) -> None:
        self._is_active = True
        while type(given) is During:
            given, self._is_active = given.step, self._is_active and is_active(given)
        if isinstance(given, type) or not callable(given):
            raise TypeError(
                "mix must be a MixUp, a CutMix, a RandomChoice of them, timm's Mixup or a function of "
                f"(images, labels), not {given!r}."
            )
        self._given, self._settings = given, None
        try:
            self._settings = _settings_of(given)
        except Untranslatable:
            self.written = [name_of(given)]
        else:
            self.written = []
        self.classes = self._settings.classes if self._settings else None

    def explain(self) -> tuple[str, Place]:
        return name_of(self._given), "python" if self.written else "device"

    def __call__(self, images: torch.Tensor, labels: torch.Tensor, seeds: np.ndarray) -> Pair:
        """It may change the images in place."""
        settings = self._settings
        if settings is None:
            return self._as_written(images, labels, int(seeds[0])) if self._is_active else (images, labels)
        labels = _dense(labels, settings)
        if not self._is_active:
            return images, labels
        rng, count, shape = np.random.default_rng(seeds[0]), len(images), np.array(images.shape[-2:])
        weights = np.array([blend.weight for blend in settings.blends])
        number = {"elem": count, "pair": (count + 1) // 2}.get(settings.mode, 1)
        chosen = rng.choice(len(weights), number, p=weights / weights.sum())
        draws = [settings.blends[which].draw(shape, rng) for which in chosen]
        draws += draws[: count // 2][::-1] * (settings.mode == "pair")

        rows = torch.arange(count, device=images.device)
        partners = rows.roll(1) if settings.mode == "roll" else rows.flip(0)
        if len(draws) > 1:
            for image, other, draw in zip(images, images[partners], draws, strict=True):
                _mix_in(image, other[:, *draw[1]] if draw[1] else other, *draw)
        elif draws[0][0] < 1:
            part = images[:, :, *draws[0][1]] if draws[0][1] else images
            out = empty_floats(part) if part.dtype == torch.float32 else None
            _mix_in(images, torch.index_select(part, 0, partners, out=out), *draws[0])
        shares = torch.tensor([[share] for share, _ in draws], dtype=labels.dtype)
        return images, labels[partners].lerp_(labels, shares.to(labels.device, non_blocking=True))

    def _as_written(self, images: torch.Tensor, labels: torch.Tensor, seed: int) -> Pair:
        count = len(images)
        if count % 2 and comes_from(self._given, _TIMM):  # which needs an even batch
            images, labels = (torch.cat([part, part[:1]]) for part in (images, labels))
            images, labels = self._as_written(images, labels, seed)
            return images[:count], labels[:count]
        with restoring_generators():
            GlobalGenerators().seed(seed)
            images, labels = self._given(images, labels)
        return images, labels


def _mix_in(own: torch.Tensor, other: torch.Tensor, share: float, box: Box | None) -> None:
    if box is None:
        own.lerp_(other, 1 - share)
    else:
        own[..., *box] = other


def _dense(labels: torch.Tensor, settings: _Settings) -> torch.Tensor:
    smoothing = settings.smoothing
    if labels.ndim == 1:
        if settings.classes is None or settings.multi_label:
            raise ValueError(
                "The labels are class numbers, so the mix needs num_classes=, and no multi_label."
            )
        labels = torch.nn.functional.one_hot(labels.long(), settings.classes)
    elif labels.shape[1:] != (settings.classes or labels.shape[1],):
        raise ValueError(
            f"The mix has {settings.classes} classes, but a label has shape {list(labels.shape[1:])}."
        )
    return labels.float() * (1 - smoothing) + smoothing / (2 if settings.multi_label else labels.shape[1])


def _settings_of(mix: Any) -> _Settings:
    check_version(mix)
    if is_stock(mix, V2, "MixUp", "CutMix"):
        if mix._labels_getter is not type(mix)()._labels_getter:
            raise Untranslatable
        return _Settings(
            (_Blend(1, mix.alpha, is_stock(mix, V2, "CutMix"), even_sides=True),), mix.num_classes
        )
    if is_stock(mix, V2, "RandomChoice") and all(is_stock(m, V2, "MixUp", "CutMix") for m in mix.transforms):
        parts = list(map(_settings_of, mix.transforms))
        if len({part.classes for part in parts}) > 1:
            raise Untranslatable
        blends = [replace(part.blends[0], weight=p) for part, p in zip(parts, mix.p, strict=True)]
        return _Settings(tuple(blends), parts[0].classes)
    if is_stock(mix, _TIMM, "Mixup", "FastCollateMixup") and max(mix.mixup_alpha, mix.cutmix_alpha) > 0:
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
