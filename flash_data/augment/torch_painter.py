"""Painting by way of torch and PIL: for other bands and dtypes than the C extension takes, and without it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFilter

from flash_data.codecs.edits import CODE, FILL, FORM, KERNEL, MATRIX, VALUE, Edit, Form, Kernel
from flash_data.core.placement import Placement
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
_TORCH_MODES = {Kernel.NEAREST_EXACT: "nearest-exact", Kernel.NEAREST_FLOOR: "nearest"}


def painted_planes(pixels: np.ndarray, placement: Placement) -> torch.Tensor:
    """[C, H, W] of the same dtype, from [H, W, C] and its own Placement. White is 255 in uint8, else 1."""
    plan = placement.plans()[0]
    x, y, width, height, flips = plan[4:].astype(int).tolist()
    bands = 3 if pixels.shape[2] == 1 else pixels.shape[2]
    white = 255 if pixels.dtype == np.uint8 else 1
    fill = np.broadcast_to(placement.fill, (1, 3))[0] * white / 255
    canvas = torch.empty((bands, *placement.canvases()[0, ::-1].tolist()))
    canvas[:] = torch.from_numpy(np.resize(fill, (bands, 1, 1)))
    if width and height:
        sampling = (placement.sampled() if placement.sampling is None else placement).sampling
        assert sampling is not None
        image = _resampled(pixels, plan[:4], sampling[0], (width, height)).expand(bands, -1, -1)
        if placement.colors is not None:
            image = _recolored(image, torch.from_numpy(placement.colors[0]), white)
        mirrored = [axis for axis, bit in ((2, 1), (1, 2)) if flips & bit]
        canvas[:, y : y + height, x : x + width] = image.flip(mirrored)
    if pixels.dtype.kind != "f":
        canvas = canvas.round().clamp(np.iinfo(pixels.dtype).min, np.iinfo(pixels.dtype).max)
    canvas = torch.from_numpy(canvas.numpy().astype(pixels.dtype, copy=False))
    return canvas if placement.edits is None else edited(canvas, placement.edits[0])


def _resampled(
    pixels: np.ndarray, box: np.ndarray, sampling: np.ndarray, size: tuple[int, int]
) -> torch.Tensor:
    """float32 [C, H, W] of this box, which may lie between pixels. `sampling` is a row of the Placement's."""
    kernel, left, top, right, bottom = sampling.clip(0).tolist()
    left, top = min(left, pixels.shape[1] - 1), min(top, pixels.shape[0] - 1)
    crop = pixels[top : max(bottom, top + 1), left : max(right, left + 1)]
    planes = crop.transpose(2, 0, 1).astype(np.float32, "C")
    if kernel in _TORCH_MODES:  # these are never cropped after their resize
        mode = _TORCH_MODES[kernel]
        return torch.nn.functional.interpolate(torch.from_numpy(planes)[None], size[::-1], mode=mode)[0]
    corners = (box.reshape(2, 2) - (left, top)).clip(0, planes.shape[:0:-1])
    extent = tuple(corners.ravel().tolist())
    resized = []
    for plane in map(Image.fromarray, planes):
        if kernel == Kernel.BILINEAR_ALIASED:
            resized.append(plane.transform(size, Image.Transform.EXTENT, extent, Image.Resampling.BILINEAR))
        else:
            resized.append(plane.resize(size, _FILTERS.get(kernel, Image.Resampling.NEAREST), extent))
    return torch.from_numpy(np.stack(list(map(np.asarray, resized))))


def _recolored(image: torch.Tensor, matrix: torch.Tensor, white: int) -> torch.Tensor:
    _check_rgb(image)
    changed = torch.einsum("ij,jhw->ihw", matrix[:, :3], image) + matrix[:, 3, None, None] * white / 255
    return changed.clamp(min(0, float(image.min())), max(white, float(image.max())))


def _check_rgb(image: torch.Tensor) -> None:
    if len(image) != 3:
        raise ValueError(
            f"Colour steps are for RGB, but an image has {len(image)} bands. Leave them out, as with "
            "color=False, or give the image three bands."
        )


def edited(image: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
    """[C, H, W], uint8 or from 0 to 1, after these edits."""
    functional = require("torchvision.transforms.v2.functional", "examples")
    dtype = image.dtype
    for row in rows[rows[:, CODE] != Edit.NOTHING]:
        only_pil = row[CODE] == Edit.BOX_BLUR or row[KERNEL] == Kernel.BICUBIC
        if only_pil or row[CODE] != Edit.WARP:
            _check_rgb(image)
        if only_pil or (row[FORM] == Form.PIL and dtype == torch.uint8 and len(image) == 3):
            picture = _edited_once(functional, functional.to_pil_image(image), row, 255)
            image = functional.to_dtype(functional.pil_to_tensor(picture), dtype, scale=True)
        elif row[FORM] == Form.FLOAT and dtype == torch.uint8:
            image = _edited_once(functional, image / 255, row, 1).mul(255).round().to(dtype)
        else:
            image = _edited_once(functional, image, row, 255 if dtype == torch.uint8 else 1)
    return image


def _edited_once(functional: Any, image: Any, row: np.ndarray, white: int) -> Any:
    code = Edit(int(row[CODE]))
    value, *more = row[MATRIX].tolist()
    if code in _WITH_A_VALUE:
        return getattr(functional, _WITH_A_VALUE[code])(image, value)
    if code in _WITHOUT:
        return getattr(functional, _WITHOUT[code])(image)
    if code == Edit.GREY:
        return functional.rgb_to_grayscale(image, 3)
    if code == Edit.SOLARIZE:
        return functional.solarize(image, value * white / 255) if value <= 255 else image
    if code == Edit.POSTERIZE and value < 1:
        return functional.adjust_brightness(image, 0)
    if code == Edit.POSTERIZE:
        return functional.posterize(image, min(int(value), 8))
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
    fill = torch.from_numpy(np.resize(row[FILL], (len(image), 1, 1)) / 255 * white).float()
    result = planes[:-1] if fill.min() < 0 else (planes[:-1] - fill) * planes[-1] + fill
    return result if image.is_floating_point() else result.round().to(image.dtype)
