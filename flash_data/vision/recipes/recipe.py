"""Recipe: a user's transform, split into native ops, steps that run as written, and work on the device."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from flash_data.codecs.edits import Form
from flash_data.core.op import Op, Place, Reseeded
from flash_data.core.pictures import image_place
from flash_data.ops.during import During, is_active
from flash_data.ops.objects import TargetOp
from flash_data.ops.selective import InTurn
from flash_data.support.randomness import forked
from flash_data.vision import libraries
from flash_data.vision.recipes.erasing import Erasing, erasing_of
from flash_data.vision.recipes.scales import UNIT, ImageState, after_written, converted
from flash_data.vision.recipes.table import (
    TORCHVISION,
    V1,
    V2,
    Untranslatable,
    check_version,
    is_stock,
    translate,
)
from flash_data.vision.recipes.written import AsWritten, OneAfterAnother, joins_others, name_of


class _Step(Reseeded):
    """A recipe's first op explains the whole, by the names that the user knows."""

    def __init__(self, op: Op, number: int, name: str = "") -> None:
        super().__init__(op, functools.partial(forked, branch=number))
        self.name = name
        self.names: list[tuple[str, Place]] = []

    def explain(self) -> list[tuple[str, Place]]:
        return self.names


class Recipe:
    """Made anew for each epoch, since `During` and the user's own changes may alter it.

    Args:
        given: A torchvision, timm or Albumentations transform, a callable, an Op, or a list of these.
        has_boxes: Steps that run as written get the targets too.
        start: What earlier steps have made of the images, if they are floats.

    Attributes:
        steps: Those of this epoch, as they were given but without their containers.
        ops: For the workers.
        start: What the images are before them.
        hosted: What they are after them.
        final: What the recipe makes of them in the end. The difference is for `on_device`.
        erasings: For `on_device`, by their place in the recipe.
        explained: Each step's name and place, in the recipe's order.
        written: The steps that run as written, with the reason where it is an option of theirs.

    Raises:
        TypeError: A step is not callable.
    """

    def __init__(self, given: Any, has_boxes: bool = False, start: ImageState | None = None) -> None:
        steps = list(_flattened(given, True))
        self.steps = [step for step, active in steps if active]
        self.ops: list[Op] = []
        self.erasings: dict[int, Erasing] = {}
        self.explained: list[tuple[str, Place]] = []
        self.written: list[str] = []
        self._has_boxes = has_boxes
        callables = [step for step, _ in steps if not isinstance(step, Op)]
        starts_as_pil = bool(callables) and libraries.wants_pil(OneAfterAnother(callables))
        self.start = start or ImageState(Form.PIL if starts_as_pil else Form.TENSOR)
        self.hosted = self.final = self.start
        self._put_off: list[tuple[Any, int]] = []  # with their places in `explained`
        self._open: AsWritten | None = None
        for number, (step, active) in enumerate(steps):
            if active:
                self._add(step, number)
        if self.ops:
            self.ops[0].names = [entry for entry in self.explained if entry[1] != "device"]  # type: ignore[attr-defined]

    def steps_with(self, has: Callable[[Op], bool]) -> list[str]:
        """The names of the native steps that are, or hold, such an op."""

        def holds(op: Op) -> bool:
            return has(op) or (isinstance(op, InTurn) and any(map(holds, op.parts)))

        return [step.name for step in self.ops if isinstance(step, _Step) and holds(step.op)]

    def _add(self, step: Any, number: int) -> None:
        try:
            check_version(step)
            if (state := converted(step, self.final)) is not None:
                self.final = state
                return self._leave_to_device(step)
            if not self._has_boxes and (erasing := erasing_of(step, self.final)) is not None:
                self.erasings[number] = erasing
                return self._leave_to_device(step)
            is_unit = self.hosted.scale is None and self.final.scale in (None, UNIT) and not self.erasings
            if isinstance(step, Op):
                if not is_unit:
                    self._run_as_written(None, number)
                return self._add_op(step, name_of(step), number)
            op = translate(step, self.final.form)
            if not is_unit and not isinstance(op, TargetOp):
                raise Untranslatable("it follows steps that have to run first")
            self._add_op(op, name_of(step), number)
            if is_stock(step, TORCHVISION, "Grayscale"):
                self.final = self.final._replace(channels=step.num_output_channels)
                self._put_off.append((step, len(self.explained) - 1))
        except Untranslatable as why:
            self.written.append(name_of(step) + (f" ({why})" if why.args else ""))
            self._run_as_written(step, number)

    def _leave_to_device(self, step: Any) -> None:
        self._put_off.append((step, len(self.explained)))
        self.explained.append((name_of(step), "device"))

    def _add_op(self, op: Op, name: str, number: int) -> None:
        self.ops.append(_Step(op, number, name))
        self.explained.append((name, image_place() if op.defers else op.place))
        self._open = None

    def _run_as_written(self, step: Any, number: int) -> None:
        """The steps that were put off have to run first, so that it is given what it expects."""
        steps = [earlier for earlier, _ in self._put_off] + [step] * (step is not None)
        for _, at in self._put_off:
            self.explained[at] = self.explained[at][0], "python"
        self.explained += [(name_of(step), "python")] * (step is not None)
        for part in steps:
            if self._open is None or not joins_others(part):
                self._open = AsWritten(self._has_boxes, self.hosted.form == Form.PIL)
                self.ops.append(_Step(self._open, number))
            self._open.add(part)
            self._open = self._open if joins_others(part) else None
            self.hosted = after_written(part, self.hosted)._replace(channels=self.final.channels)
        self.final, self._put_off, self.erasings = self.hosted, [], {}


def _flattened(given: Any, active: bool) -> Iterator[tuple[Any, bool]]:
    """Each step, and whether this epoch has it."""
    if type(given) is During:
        yield from _flattened(given.step, active and is_active(given))
    elif isinstance(given, list | tuple) or is_stock(given, "torch.nn", "Sequential", "ModuleList"):
        for step in given:
            yield from _flattened(step, active)
    elif is_stock(given, TORCHVISION, "Compose"):
        yield from _flattened(list(given.transforms), active)
    elif is_stock(given, "torchvision.transforms._presets", "ImageClassification"):
        yield from _flattened(_steps_of_preset(given), active)
    elif is_stock(given, V2, "MixUp", "CutMix") or is_stock(given, "timm.data.mixup", "Mixup"):
        raise TypeError(f"{name_of(given)} works on whole batches. Pass it as mix=, not in the recipe.")
    elif isinstance(given, type) or not (callable(given) or isinstance(given, Op)):
        raise TypeError(f"A recipe's steps must be transforms, functions or ops, not {given!r}.")
    else:
        yield given, active


def _steps_of_preset(preset: Any) -> list[Any]:
    """What `weights.transforms()` does to a PIL image."""
    v1 = sys.modules[V1]
    resize = v1.Resize(preset.resize_size, preset.interpolation, antialias=preset.antialias)
    return [resize, v1.CenterCrop(preset.crop_size), v1.ToTensor(), v1.Normalize(preset.mean, preset.std)]


def state_after(transforms: list[Any]) -> ImageState | None:
    """What these make of an image as they run in Python, if their types tell that it becomes floats."""
    steps = (step for part, _ in _flattened(transforms, True) for step in libraries.steps_of(part))
    state = functools.reduce(lambda before, step: after_written(step, before), steps, ImageState(Form.PIL))
    return state._replace(form=Form.FLOAT, channels=3) if state.scale else None
