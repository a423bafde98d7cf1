"""Translators for torchvision's transforms, v1 and v2."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from flash_data.augment.box_ops import IoUCrop, IoURule, TargetOp, WithoutSmallBoxes
from flash_data.augment.choice import AnyOrder, OneOf, SelectiveOp, Sometimes
from flash_data.augment.color import Adjust, Distort, Jitter, PermuteChannels
from flash_data.augment.geometry import (
    BLACK,
    AreaCrop,
    Border,
    Color,
    Crop,
    Flip,
    JitterScale,
    ToAnySide,
    ToSide,
    ToSize,
    ZoomOut,
)
from flash_data.augment.translate import (
    TORCHVISION,
    V2,
    Untranslatable,
    fill_color,
    four_sides,
    is_stock,
    resizing_kernel,
    translate,
    translates,
    warping_fill,
    warping_kernel,
    width_height,
)
from flash_data.augment.warps import Affine, MovePolicy, PolicyMove, Warp
from flash_data.codecs.edits import MOST_BLUR_RADIUS, Edit, Form, Kernel

Ops = list[SelectiveOp]
_PLAIN_EDITS = {
    "RandomGrayscale": Edit.GREY,
    "RandomInvert": Edit.INVERT,
    "RandomAutocontrast": Edit.AUTOCONTRAST,
    "RandomEqualize": Edit.EQUALIZE,
}
_MOVES = {
    "Identity": PolicyMove(Edit.NOTHING),
    "ShearX": PolicyMove(Warp.SHEAR_X),
    "ShearY": PolicyMove(Warp.SHEAR_Y),
    "TranslateX": PolicyMove(Warp.SHIFT_X, is_whole=True),
    "TranslateY": PolicyMove(Warp.SHIFT_Y, is_whole=True),
    "Rotate": PolicyMove(Warp.ROTATE),
    "Brightness": PolicyMove(Edit.BRIGHTNESS, start=1),
    "Color": PolicyMove(Edit.SATURATION, start=1),
    "Contrast": PolicyMove(Edit.CONTRAST, start=1),
    "Sharpness": PolicyMove(Edit.SHARPNESS, start=1),
    "Posterize": PolicyMove(Edit.POSTERIZE),
    "Solarize": PolicyMove(Edit.SOLARIZE),
    "AutoContrast": PolicyMove(Edit.AUTOCONTRAST),
    "Equalize": PolicyMove(Edit.EQUALIZE),
    "Invert": PolicyMove(Edit.INVERT),
}
_AUTO_AUGMENT_BINS = 10


@translates(TORCHVISION, "Compose", "RandomApply", "RandomChoice", "RandomOrder")
def _container(step: Any, form: Form) -> Ops:
    name = type(step).__name__
    parts = [translate(part, form) for part in step.transforms]
    if name == "RandomChoice":
        return [OneOf(parts, step.p or [1] * len(parts))]
    if name == "RandomApply":
        return [Sometimes(parts, step.p)]
    return parts if name == "Compose" else [AnyOrder(parts)]


@translates("torch.nn", "Identity")
@translates(V2, "Identity", "RGB")
def _nothing(step: Any, form: Form) -> Ops:
    return []


@translates(TORCHVISION, "Resize")
def _resize(step: Any, form: Form) -> Ops:
    kernels = _kernels(step, form)
    sides = [None] if step.size is None else np.ravel(step.size).tolist()
    if step.max_size is not None and (len(sides) > 1 or step.max_size <= (sides[0] or 0)):
        raise Untranslatable("max_size does not fit size")
    if len(sides) == 1:
        return [ToSide(sides[0], step.max_size, kernels=kernels)]
    return [ToSize(width_height(sides), kernels=kernels)]


@translates(TORCHVISION, "RandomResizedCrop")
def _resized_crop(step: Any, form: Form) -> Ops:
    resize = ToSize(width_height(step.size), kernels=_kernels(step, form))
    return [AreaCrop(tuple(step.scale), tuple(step.ratio)), resize]


@translates(TORCHVISION, "CenterCrop")
def _centre_crop(step: Any, form: Form) -> Ops:
    return [Crop(width_height(step.size), is_random=False, pads_if_needed=True)]


@translates(TORCHVISION, "RandomCrop")
def _random_crop(step: Any, form: Form) -> Ops:
    left, top, right, bottom = four_sides(step.padding)
    if is_stock(step, V2, "RandomCrop"):  # which has put them in torch's order
        top, right = right, top
    fill = _padding_color(step, form) if step.padding or step.pad_if_needed else BLACK
    return [Crop(width_height(step.size), True, (left, top, right, bottom), step.pad_if_needed, fill=fill)]


@translates(TORCHVISION, "Pad")
def _pad(step: Any, form: Form) -> Ops:
    return [Border(four_sides(step.padding), fill=_padding_color(step, form))]


def _padding_color(step: Any, form: Form) -> Color:
    if step.padding_mode != "constant":
        raise Untranslatable(f"padding_mode {step.padding_mode}")
    return fill_color(step.fill, form)


@translates(TORCHVISION, "RandomHorizontalFlip", "RandomVerticalFlip")
def _flip(step: Any, form: Form) -> Ops:
    return [Flip(int(type(step).__name__ == "RandomVerticalFlip"), step.p)]


@translates(TORCHVISION, "RandomRotation")
def _rotation(step: Any, form: Form) -> Ops:
    if step.expand:
        raise Untranslatable("expand")
    kernel = warping_kernel(step.interpolation, form)
    clockwise = -step.degrees[1], -step.degrees[0]
    return [Affine(form, kernel, warping_fill(step.fill, form), clockwise, centre=step.center)]


@translates(TORCHVISION, "RandomAffine")
def _affine(step: Any, form: Form) -> Ops:
    kernel = warping_kernel(step.interpolation, form)
    shear = *(step.shear or ()), 0, 0, 0, 0
    ranges = step.translate or (0, 0), step.scale or (1, 1), shear[:2], shear[2:4]
    return [Affine(form, kernel, warping_fill(step.fill, form), step.degrees, *ranges, centre=step.center)]


@translates(TORCHVISION, "ColorJitter")
def _jitter(step: Any, form: Form) -> Ops:
    return [Jitter(form, (step.brightness, step.contrast, step.saturation, step.hue))]


@translates(V2, "RandomPhotometricDistort")
def _distort(step: Any, form: Form) -> Ops:
    ranges = step.brightness, step.contrast, step.saturation, step.hue
    return [Distort(form, ranges, step.p), PermuteChannels(form, step.p)]


@translates(V2, "RandomChannelPermutation")
def _permutation(step: Any, form: Form) -> Ops:
    return [PermuteChannels(form)]


@translates(TORCHVISION, *_PLAIN_EDITS)
def _plain_edit(step: Any, form: Form) -> Ops:
    return [Adjust(form, _PLAIN_EDITS[type(step).__name__], step.p)]


@translates(TORCHVISION, "Grayscale")
def _grey(step: Any, form: Form) -> Ops:
    """A single channel is kept as three until the conversion to float."""
    return [Adjust(form, Edit.GREY)]


@translates(TORCHVISION, "RandomSolarize")
def _solarize(step: Any, form: Form) -> Ops:
    level = step.threshold * (255 if form == Form.FLOAT else 1) - 1e-4
    return [Adjust(form, Edit.SOLARIZE, step.p, (level, level))]


@translates(TORCHVISION, "RandomPosterize")
def _posterize(step: Any, form: Form) -> Ops:
    return [Adjust(form, Edit.POSTERIZE, step.p, (step.bits, step.bits))]


@translates(TORCHVISION, "RandomAdjustSharpness")
def _sharpness(step: Any, form: Form) -> Ops:
    return [Adjust(form, Edit.SHARPNESS, step.p, (step.sharpness_factor, step.sharpness_factor))]


@translates(TORCHVISION, "GaussianBlur")
def _blur(step: Any, form: Form) -> Ops:
    if max(step.kernel_size) > 2 * MOST_BLUR_RADIUS + 1:
        raise Untranslatable(f"kernel_size {step.kernel_size}")
    return [Adjust(form, Edit.BLUR, 1, step.sigma, step.kernel_size)]


@translates(TORCHVISION, "TrivialAugmentWide")
def _trivial_augment(step: Any, form: Form) -> Ops:
    table = _moves_by_bin(step, step.num_magnitude_bins, form)
    return [MovePolicy(form, [[move] for moves in table.values() for move in moves])]


@translates(TORCHVISION, "RandAugment")
def _rand_augment(step: Any, form: Form) -> Ops:
    table = _moves_by_bin(step, step.num_magnitude_bins, form)
    sequences = [[moves[step.magnitude]] for moves in table.values()]
    return [MovePolicy(form, sequences, step.num_ops)] if step.num_ops else []


@translates(TORCHVISION, "AutoAugment")
def _auto_augment(step: Any, form: Form) -> Ops:
    table = _moves_by_bin(step, _AUTO_AUGMENT_BINS, form)
    policies = vars(step).get("_policies") or step.policies
    sequences = [
        [table[name][number or 0]._replace(probability=probability) for name, probability, number in policy]
        for policy in policies
    ]
    return [MovePolicy(form, sequences)]


def _moves_by_bin(step: Any, bins: int, form: Form) -> dict[str, list[PolicyMove]]:
    """From the step's own table of magnitudes. One that grows with the image is a share of its side."""
    is_v2 = is_stock(step, V2, type(step).__name__)
    kernel = warping_kernel(step.interpolation, form)
    space = _space(step, bins, is_v2)
    shared = {"kernels": (kernel, kernel), "fill": warping_fill(step.fill, form)}
    moves, doubled = {}, space(2)
    for name, (magnitudes, is_signed) in space(1).items():
        if name not in _MOVES:
            raise Untranslatable(f"the operation {name}")
        slopes = np.broadcast_to(0 if magnitudes is None else magnitudes.numpy(), bins)
        is_relative = magnitudes is not None and not magnitudes.equal(doubled[name][0])
        move = _MOVES[name]._replace(is_signed=is_signed, is_relative=is_relative, **shared)  # type: ignore[arg-type]
        unit = 255 if is_v2 and name == "Solarize" else 1
        moves[name] = [move._replace(slope=slope * unit) for slope in slopes.tolist()]
    return moves


def _space(step: Any, bins: int, is_v2: bool) -> Callable[[int], dict[str, tuple[Any, bool]]]:
    """Gives the magnitudes, and whether they are signed, for a square image of some side."""
    if is_v2:
        space = step._AUGMENTATION_SPACE
        return lambda side: {name: (find(bins, side, side), signed) for name, (find, signed) in space.items()}
    if type(step).__name__ == "TrivialAugmentWide":
        return lambda side: step._augmentation_space(bins)
    return lambda side: step._augmentation_space(bins, (side, side))


def _kernels(step: Any, form: Form) -> tuple[Kernel]:
    return (resizing_kernel(step.interpolation, step.antialias, form),)


@translates(V2, "RandomIoUCrop")
def _iou_crop(step: Any, form: Form) -> Ops:
    scale, aspect = (step.min_scale, step.max_scale), (step.min_aspect_ratio, step.max_aspect_ratio)
    return [IoUCrop(IoURule(scale, aspect, tuple(step.options), step.trials))]


@translates(V2, "RandomZoomOut")
def _zoom_out(step: Any, form: Form) -> Ops:
    return [Sometimes([ZoomOut(step.side_range, fill=fill_color(step.fill, form))], step.p)]


@translates(V2, "ScaleJitter")
def _scale_jitter(step: Any, form: Form) -> Ops:
    width, height = step.target_size  # in this order, whatever its docstring says
    return [JitterScale((width, height), step.scale_range, kernels=_kernels(step, form))]


@translates(V2, "RandomShortestSize")
def _shortest_size(step: Any, form: Form) -> Ops:
    return [ToAnySide(step.min_size, step.max_size, is_exact=False, kernels=_kernels(step, form))]


@translates(V2, "RandomResize")
def _random_resize(step: Any, form: Form) -> Ops:
    return [ToAnySide(range(step.min_size, step.max_size), None, is_exact=True, kernels=_kernels(step, form))]


@translates(V2, "SanitizeBoundingBoxes")
def _sanitize(step: Any, form: Form) -> Ops:
    return [WithoutSmallBoxes(step.min_size, step.min_area)]


@translates(V2, "ClampBoundingBoxes", "ConvertBoundingBoxFormat")
def _done_anyway(step: Any, form: Form) -> Ops:
    """Boxes are always clipped, and the layout decides their format."""
    return [TargetOp()]
