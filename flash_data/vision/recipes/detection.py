"""Translators for torchvision's detection transforms."""

from __future__ import annotations

from typing import Any

from flash_data.codecs.edits import Form, Kernel
from flash_data.ops.draws import IoURule
from flash_data.ops.objects import IoUCrop, JitterScale, TargetOp, ToAnySide, WithoutSmallBoxes, ZoomOut
from flash_data.ops.selective import SelectiveOp, Sometimes
from flash_data.vision.recipes.options import fill_color, resizing_kernel
from flash_data.vision.recipes.table import V2, translates


def _kernels(step: Any, form: Form) -> tuple[Kernel]:
    return (resizing_kernel(step.interpolation, step.antialias, form),)


@translates(V2, "RandomIoUCrop")
def _iou_crop(step: Any, form: Form) -> list[SelectiveOp]:
    scale, aspect = (step.min_scale, step.max_scale), (step.min_aspect_ratio, step.max_aspect_ratio)
    return [IoUCrop(IoURule(scale, aspect, tuple(step.options), step.trials))]


@translates(V2, "RandomZoomOut")
def _zoom_out(step: Any, form: Form) -> list[SelectiveOp]:
    return [Sometimes([ZoomOut(fill_color(step.fill, form), step.side_range)], step.p)]


@translates(V2, "ScaleJitter")
def _scale_jitter(step: Any, form: Form) -> list[SelectiveOp]:
    width, height = step.target_size  # in this order, whatever its docstring says
    return [JitterScale(_kernels(step, form), (width, height), step.scale_range)]


@translates(V2, "RandomShortestSize")
def _shortest_size(step: Any, form: Form) -> list[SelectiveOp]:
    return [ToAnySide(_kernels(step, form), step.min_size, step.max_size, is_exact=False)]


@translates(V2, "RandomResize")
def _random_resize(step: Any, form: Form) -> list[SelectiveOp]:
    return [ToAnySide(_kernels(step, form), range(step.min_size, step.max_size), None, is_exact=True)]


@translates(V2, "SanitizeBoundingBoxes")
def _sanitize(step: Any, form: Form) -> list[SelectiveOp]:
    return [WithoutSmallBoxes(step.min_size, step.min_area)]


@translates(V2, "ClampBoundingBoxes", "ConvertBoundingBoxFormat")
def _done_anyway(step: Any, form: Form) -> list[SelectiveOp]:
    """Boxes are always clipped, and the layout decides their format."""
    return [TargetOp()]
