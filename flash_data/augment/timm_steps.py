"""Translators for the steps that timm's `create_transform` adds to torchvision's."""

from __future__ import annotations

import sys
from typing import Any

from flash_data.augment.choice import SelectiveOp
from flash_data.augment.geometry import AreaCrop, ToSize
from flash_data.augment.translate import (
    Untranslatable,
    fill_color,
    is_stock,
    resizing_kernel,
    translates,
    warping_kernel,
    width_height,
)
from flash_data.augment.warps import MovePolicy, PolicyMove, Warp
from flash_data.codecs.edits import Edit, Form

TRANSFORMS, POLICIES = "timm.data.transforms", "timm.data.auto_augment"
_FULL_LEVEL = 10
_ENHANCED = {
    "Color": Edit.SATURATION,
    "Contrast": Edit.CONTRAST,
    "Brightness": Edit.BRIGHTNESS,
    "Sharpness": Edit.SHARPNESS,
}
# With levels from 0 to 1. The shifts' slopes come from the step's own settings.
_MOVES = {
    "AutoContrast": PolicyMove(Edit.AUTOCONTRAST),
    "Equalize": PolicyMove(Edit.EQUALIZE),
    "Invert": PolicyMove(Edit.INVERT),
    "Rotate": PolicyMove(Warp.ROTATE, 0, 30, is_signed=True),
    "ShearX": PolicyMove(Warp.SHEAR_X, 0, 0.3, is_signed=True),
    "ShearY": PolicyMove(Warp.SHEAR_Y, 0, 0.3, is_signed=True),
    "TranslateX": PolicyMove(Warp.SHIFT_X, is_signed=True),
    "TranslateY": PolicyMove(Warp.SHIFT_Y, is_signed=True),
    "TranslateXRel": PolicyMove(Warp.SHIFT_X, is_signed=True, is_relative=True),
    "TranslateYRel": PolicyMove(Warp.SHIFT_Y, is_signed=True, is_relative=True),
    "Posterize": PolicyMove(Edit.POSTERIZE, 0, 4, is_whole=True),
    "PosterizeIncreasing": PolicyMove(Edit.POSTERIZE, 4, -4, is_whole=True),
    "PosterizeOriginal": PolicyMove(Edit.POSTERIZE, 4, 4, is_whole=True),
    "Solarize": PolicyMove(Edit.SOLARIZE, 0, 256, is_whole=True, most=256),
    "SolarizeIncreasing": PolicyMove(Edit.SOLARIZE, 256, -256, is_whole=True, least=0),
    "SolarizeAdd": PolicyMove(Edit.SOLARIZE_ADD, 0, 110, is_whole=True, most=128),
    "Desaturate": PolicyMove(Edit.SATURATION, 0.5, -0.5, least=0),
    "GaussianBlur": PolicyMove(Edit.BOX_BLUR, 0.1, 1.9, most=2),
    "GaussianBlurRand": PolicyMove(Edit.BOX_BLUR, 0, 2, is_limit=True, least=0.1, most=2),
    **{name: PolicyMove(edit, 0.1, 1.8) for name, edit in _ENHANCED.items()},
    **{
        f"{name}Increasing": PolicyMove(edit, 1, 0.9, is_signed=True, least=0.1)
        for name, edit in _ENHANCED.items()
    },
}


def _listed(choices: Any) -> list[Any]:
    return list(choices) if isinstance(choices, list | tuple) else [choices]


@translates(TRANSFORMS, "RandomResizedCropAndInterpolation")
def _resized_crop(step: Any, form: Form) -> list[SelectiveOp]:
    kernels = tuple(resizing_kernel(mode, True, form) for mode in _listed(step.interpolation))
    return [AreaCrop(tuple(step.scale), tuple(step.ratio)), ToSize(width_height(step.size), kernels=kernels)]


@translates(POLICIES, "AugmentOp")
def _one_move(step: Any, form: Form) -> list[SelectiveOp]:
    return [MovePolicy(Form.PIL, [[_move(step)]])]


@translates(POLICIES, "RandAugment")
def _rand_augment(step: Any, form: Form) -> list[SelectiveOp]:
    policy = MovePolicy(Form.PIL, [[_move(op)] for op in step.ops], step.num_layers, step.choice_weights)
    return [policy] if step.num_layers else []


@translates(POLICIES, "AutoAugment")
def _auto_augment(step: Any, form: Form) -> list[SelectiveOp]:
    return [MovePolicy(Form.PIL, [list(map(_move, ops)) for ops in step.policy])]


def _move(op: Any) -> PolicyMove:
    library = sys.modules[POLICIES]
    if not is_stock(op, POLICIES, "AugmentOp") or op.name not in _MOVES:
        raise Untranslatable(f"the operation {getattr(op, 'name', type(op).__name__)}")
    functions = [f for f in (op.aug_fn, getattr(op.level_fn, "func", op.level_fn)) if f is not None]
    kernels = [warping_kernel(mode, Form.PIL) for mode in _listed(op.kwargs["resample"])]
    is_changed = op.aug_fn is not library.NAME_TO_OP[op.name] or len(op.kwargs) > 2 or len(kernels) > 2
    if is_changed or any(vars(library).get(getattr(f, "__name__", "")) is not f for f in functions):
        raise Untranslatable(f"the operation {op.name} was changed")
    move = _MOVES[op.name]
    if move.is_relative:
        move = move._replace(slope=op.hparams.get("translate_pct", 0.45))
    elif op.name.startswith("Translate"):
        move = move._replace(slope=op.hparams["translate_const"])
    return move._replace(
        probability=op.prob,
        level=op.magnitude / _FULL_LEVEL,
        level_spread=max(0, op.magnitude_std) / _FULL_LEVEL,
        highest_level=(op.magnitude_max or _FULL_LEVEL) / _FULL_LEVEL,
        kernels=(kernels[0], kernels[-1]),
        fill=fill_color(op.kwargs["fillcolor"], Form.PIL),
    )
