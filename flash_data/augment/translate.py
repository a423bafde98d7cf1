"""The table of translators, by a step's exact type, and the options that steps have in common.

No library is imported for it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from flash_data.augment.choice import During, InTurn, SelectiveOp
from flash_data.augment.geometry import Color
from flash_data.codecs import images
from flash_data.codecs.edits import NO_FILL, Form, Kernel
from flash_data.support.optional import comes_from

V1, V2 = "torchvision.transforms", "torchvision.transforms.v2"
TORCHVISION = (V1, V2)
TIMM = tuple(
    f"timm.data.{name}" for name in ("transforms", "auto_augment", "random_erasing", "naflex_transforms")
)
TIMM_MIXUP = "timm.data.mixup"
# The first and last releases whose steps were compared with ours. Those of any other run as written.
KNOWN_VERSIONS = {"torchvision": ((0, 20), (0, 29)), "timm": ((1, 0), (1, 0))}
_PIL_MODES = {0: "nearest", 2: "bilinear", 3: "bicubic"}
_METHODS = {"forward", "transform", "make_params", "get_params", "_transform", "_get_params"}

Translator = Callable[[Any, Form], Sequence[SelectiveOp]]
_translators: dict[tuple[str, str], Translator] = {}


class Untranslatable(Exception):
    """A step has an option that we do not do exactly as its library does. The text names the option."""


def translates(modules: str | Sequence[str], *names: str) -> Callable[[Translator], Translator]:
    """Registers `translator(step, form) -> ops` for these classes. It may raise Untranslatable."""

    def register(translator: Translator) -> Translator:
        for module in [modules] if isinstance(modules, str) else modules:
            _translators.update({(module, name): translator for name in names})
        return translator

    return register


def is_stock(step: object, modules: str | Sequence[str], *names: str) -> bool:
    """Whether it is exactly one of these classes, with no method replaced and no hook."""
    name = type(step).__name__
    homes = (sys.modules.get(module) for module in ([modules] if isinstance(modules, str) else modules))
    if name not in names or not any(getattr(home, name, None) is type(step) for home in homes):
        return False
    state = vars(step)
    return (
        _METHODS.isdisjoint(state) and not state.get("_forward_hooks") and not state.get("_forward_pre_hooks")
    )


def check_version(step: object) -> None:
    """Raises Untranslatable for a step of a release that we do not know."""
    for library, modules in (("torchvision", TORCHVISION), ("timm", (*TIMM, TIMM_MIXUP))):
        if comes_from(step, *modules, exactly=True):
            first, last = KNOWN_VERSIONS[library]
            version = sys.modules[library].__version__
            if not first <= tuple(map(int, version.split(".")[:2])) <= last:
                raise Untranslatable(f"{library} {version} is not known")


def translate(step: Any, form: Form) -> SelectiveOp:
    """One op that does what the step does to an image of this form.

    Raises:
        Untranslatable: It has to run as written.
    """
    if isinstance(step, SelectiveOp):
        return step
    if isinstance(step, list | tuple):
        return InTurn([translate(part, form) for part in step])
    if type(step) is During:
        op = translate(step.step, form)
        return op if step.is_active else InTurn([])
    name = type(step).__name__
    for (module, known), translator in _translators.items():
        if known == name and is_stock(step, module, name):
            check_version(step)
            ops = translator(step, form)
            return ops[0] if len(ops) == 1 else InTurn(ops)
    raise Untranslatable


def _mode(interpolation: Any) -> str:
    mode = getattr(interpolation, "value", interpolation)
    return str(_PIL_MODES.get(mode, mode))


def resizing_kernel(interpolation: Any, antialias: Any, form: Form) -> Kernel:
    mode, is_pil = _mode(interpolation), form == Form.PIL
    if not is_pil and images.fast_path() is not None and not (antialias and mode.startswith("bi")):
        raise Untranslatable("Pillow has no such filter, and the C extension is missing")
    if mode in ("nearest", "nearest-exact") and is_pil:
        return Kernel.NEAREST_PIL
    if mode in ("nearest", "nearest-exact"):
        return Kernel.NEAREST_FLOOR if mode == "nearest" else Kernel.NEAREST_EXACT
    if mode == "bilinear":
        return Kernel.BILINEAR if is_pil or antialias else Kernel.BILINEAR_ALIASED
    if mode == "bicubic" and (is_pil or antialias):
        return Kernel.BICUBIC
    raise Untranslatable(f"interpolation {mode}" if antialias else f"interpolation {mode} without antialias")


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
    if form == Form.FLOAT:
        levels = levels + 0.5
    red, green, blue = np.broadcast_to(levels, 3).astype(int).tolist()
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
