"""Edits by way of torchvision and PIL, for float images and where the C extension is missing."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFilter

from flash_data.codecs.edits import CODE, FILL, FORM, KERNEL, MATRIX, VALUE, Edit, Form, Kernel
from flash_data.support.optional import require

_WITH_A_VALUE = {
    Edit.BRIGHTNESS: "adjust_brightness",
    Edit.CONTRAST: "adjust_contrast",
    Edit.SATURATION: "adjust_saturation",
    Edit.HUE: "adjust_hue",
    Edit.SHARPNESS: "adjust_sharpness",
}
_WITHOUT = {Edit.INVERT: "invert", Edit.AUTOCONTRAST: "autocontrast", Edit.EQUALIZE: "equalize"}
_FILTERS = {Kernel.BILINEAR: Image.Resampling.BILINEAR, Kernel.BICUBIC: Image.Resampling.BICUBIC}


def edited(image: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
    """[3, H, W], uint8 or from 0 to 1, after these edits."""
    functional, dtype = require("torchvision.transforms.v2.functional", "examples"), image.dtype
    for row in rows[rows[:, CODE] != Edit.NOTHING]:
        only_pil = row[CODE] == Edit.BOX_BLUR or row[KERNEL] == Kernel.BICUBIC
        if only_pil or (row[FORM] == Form.PIL and dtype == torch.uint8):
            picture = _edited_once(functional, functional.to_pil_image(image), row, 255)
            image = functional.to_dtype(functional.pil_to_tensor(picture), dtype, scale=True)
        elif row[FORM] == Form.FLOAT and dtype == torch.uint8:
            image = _edited_once(functional, image / 255, row, 1).mul(255).round().to(dtype)
        else:
            image = _edited_once(functional, image, row, 255 if dtype == torch.uint8 else 1)
    return image


def _edited_once(functional: Any, image: Any, row: np.ndarray, white: int) -> Any:
    code, (value, *more) = Edit(int(row[CODE])), row[MATRIX].tolist()
    if code in _WITH_A_VALUE:
        return getattr(functional, _WITH_A_VALUE[code])(image, value)
    if code in _WITHOUT:
        return getattr(functional, _WITHOUT[code])(image)
    if code == Edit.GREY:
        return functional.rgb_to_grayscale(image, 3)
    if code == Edit.SOLARIZE:
        return functional.solarize(image, value * white / 255) if value <= 255 else image
    if code == Edit.POSTERIZE:
        return (
            functional.posterize(image, min(int(value), 8))
            if value >= 1
            else functional.adjust_brightness(image, 0)
        )
    if code == Edit.PERMUTE:
        return functional.permute_channels(image, row[VALUE : VALUE + 3].astype(int).tolist())
    if code == Edit.BLUR:
        return functional.gaussian_blur(image, [int(more[0]), int(more[1])], [value, value])
    if code == Edit.BOX_BLUR:
        return image.filter(ImageFilter.GaussianBlur(value))
    if code == Edit.WARP:
        return _warped(image, row, white)
    if isinstance(image, Image.Image):
        return image.point(lambda level: min(255, level + int(value)) if level < 128 else level)
    return torch.where(image < 128 / 255 * white, (image + value / 255 * white).clamp(max=white), image)


def _warped(image: Any, row: np.ndarray, white: int) -> Any:
    if isinstance(image, Image.Image):
        resample = _FILTERS.get(Kernel(int(row[KERNEL])), Image.Resampling.NEAREST)
        color = tuple(row[FILL].clip(0).astype(int).tolist())
        return image.transform(
            image.size, Image.Transform.AFFINE, row[MATRIX].tolist(), resample, fillcolor=color
        )
    height, width = image.shape[1:]
    centres = np.stack(np.broadcast_arrays(*np.ogrid[0.5:height, 0.5:width][::-1], 1), 2)
    grid = torch.from_numpy(centres @ row[MATRIX].reshape(2, 3).T * 2 / (width, height) - 1).float()
    planes = torch.cat([image.float(), torch.ones(1, height, width)])
    mode = "bilinear" if row[KERNEL] == Kernel.BILINEAR else "nearest"
    planes = torch.nn.functional.grid_sample(planes[None], grid[None], mode, align_corners=False)[0]
    fill = torch.from_numpy(row[FILL, None, None] / 255 * white).float()
    result = planes[:3] if fill.min() < 0 else (planes[:3] - fill) * planes[3] + fill
    return result if image.is_floating_point() else result.round().to(image.dtype)
