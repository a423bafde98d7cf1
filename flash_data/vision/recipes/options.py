"""Reads the options that torchvision's and timm's steps have in common."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from flash_data.codecs import images
from flash_data.codecs.edits import NO_FILL, Form, Kernel
from flash_data.ops.resampling import Color
from flash_data.vision.recipes.table import Untranslatable

_PIL_MODES = {0: "nearest", 2: "bilinear", 3: "bicubic"}


def _mode(interpolation: Any) -> str:
    mode = getattr(interpolation, "value", interpolation)
    return str(_PIL_MODES.get(mode, mode))


def resizing_kernel(interpolation: Any, antialias: Any, form: Form) -> Kernel:
    mode, is_pil = _mode(interpolation), form == Form.PIL
    if not is_pil and images.fast_path() is not None and not (antialias and mode.startswith("bi")):
        raise Untranslatable("Pillow has no such filter, and the C extension is missing")
    if mode in ("nearest", "nearest-exact"):
        return (
            Kernel.NEAREST_PIL
            if is_pil
            else Kernel.NEAREST_FLOOR
            if mode == "nearest"
            else Kernel.NEAREST_EXACT
        )
    if mode == "bilinear":
        return Kernel.BILINEAR if is_pil or antialias else Kernel.BILINEAR_ALIASED
    if mode == "bicubic" and (is_pil or antialias):
        return Kernel.BICUBIC
    raise Untranslatable(f"interpolation {mode}" + " without antialias" * (not antialias))


def warping_kernel(interpolation: Any, form: Form) -> Kernel:
    mode = _mode(interpolation)
    if mode in ("nearest", "bilinear") or (mode == "bicubic" and form == Form.PIL):
        return {"nearest": Kernel.NEAREST_PIL, "bilinear": Kernel.BILINEAR}.get(mode, Kernel.BICUBIC)
    raise Untranslatable(f"interpolation {mode}")


def for_images(option: Any, form: Form) -> Any:
    """Its value for an image, where v2 was given one for each type."""
    if not isinstance(option, Mapping):
        return option
    kinds = [Image.Image] if form == Form.PIL else [sys.modules["torchvision.tv_tensors"].Image, torch.Tensor]
    for kind in [*kinds, "others"]:
        if kind in option:
            return option[kind]
    return None


def fill_color(fill: Any, form: Form) -> Color:
    """As three levels."""
    fill = for_images(fill, form)
    levels = np.ravel(0 if fill is None else fill) * (255 if form == Form.FLOAT else 1)
    if len(levels) not in (1, 3) or levels.min() < 0 or levels.max() > 255:
        raise Untranslatable(f"fill={fill!r}")
    red, green, blue = np.broadcast_to(levels + 0.5 * (form == Form.FLOAT), 3).astype(int).tolist()
    return red, green, blue


def warping_fill(fill: Any, form: Form) -> Color:
    return NO_FILL if form != Form.PIL and for_images(fill, form) is None else fill_color(fill, form)


def four_sides(padding: Any) -> tuple[int, int, int, int]:
    """Left, top, right and bottom, from one, two or four numbers."""
    left, top, right, bottom = np.resize(0 if padding is None else padding, 4).astype(int).tolist()
    return left, top, right, bottom


def width_height(size: Any) -> tuple[int, int]:
    """From a side, or (height, width)."""
    height, width = np.resize(size, 2).astype(int).tolist()
    return width, height
