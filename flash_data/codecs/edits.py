"""Edits: what is done to an image's pixels once it has its size, as rows of numbers for the C extension.

A row holds an Edit, a Form, up to six values, a Kernel, and the red, green and blue of a fill.
"""

from __future__ import annotations

from enum import IntEnum

import numpy as np

CODE, FORM, VALUE, KERNEL, COLUMNS = 0, 1, 2, 8, 12
MATRIX, FILL = slice(2, 8), slice(9, 12)
NO_FILL = (-1, -1, -1)  # black, but a tensor's edge fades into it only once
MOST_BLUR_RADIUS = 1024


class Form(IntEnum):
    """What an image would be in the user's library. Each has its own rounding, and its own hues."""

    PIL = 0
    TENSOR = 1
    FLOAT = 2  # from 0 to 1


class Kernel(IntEnum):
    """How pixels are sampled. The kinds of nearest neighbour are PIL's, and torch's two."""

    BILINEAR = 0
    BICUBIC = 1
    BILINEAR_ALIASED = 2
    NEAREST_PIL = 3
    NEAREST_EXACT = 4
    NEAREST_FLOOR = 5


class Edit(IntEnum):
    """The comments name the values. Levels count from 0 to 255."""

    NOTHING = 0
    BRIGHTNESS = 1  # factor
    CONTRAST = 2  # factor
    SATURATION = 3  # factor
    HUE = 4  # turns
    GREY = 5
    SOLARIZE = 6  # the least level to invert
    SOLARIZE_ADD = 7  # levels to add to those under 128
    POSTERIZE = 8  # bits to keep
    INVERT = 9
    AUTOCONTRAST = 10
    EQUALIZE = 11
    PERMUTE = 12  # the three channels to take
    SHARPNESS = 13  # factor
    BLUR = 14  # sigma, and the kernel's width and height
    BOX_BLUR = 15  # sigma, for PIL's approximation of a Gaussian
    WARP = 16  # the [2, 3] matrix from the result to the image


def rows_of(codes: np.ndarray, form: Form, values: np.ndarray | float = 0) -> np.ndarray:
    """float64 [B, n, COLUMNS], from [B, n] codes and first values."""
    rows = np.zeros((*codes.shape, COLUMNS))
    rows[..., CODE], rows[..., FORM], rows[..., VALUE] = codes, form, values
    return rows
