"""What the image tasks share: how their arguments become a recipe, and most of their Plan."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from flash_data.augment.adapter import Adapter, with_rng
from flash_data.augment.choice import at_epoch, steps_of
from flash_data.augment.color import DEFAULT_JITTER, Recolor
from flash_data.augment.evaluation import evaluation_of
from flash_data.augment.geometry import Flip, NearestSize, ToFit, height_and_width, is_count, size_after
from flash_data.augment.images import find_images, image_name, pictures_of, size_of
from flash_data.augment.joining import JoiningOp
from flash_data.augment.libraries import hides_scale, library_of, name_of
from flash_data.augment.pictures import Painted, Painter, PainterDemand
from flash_data.augment.recipe import Recipe, ToFloat, agreed, normalizing, state_after
from flash_data.augment.scale import Scale
from flash_data.augment.written import WAS_PIL
from flash_data.codecs.images import Turned, is_jpeg, turned
from flash_data.core.batch import Batch
from flash_data.core.fields import KEY, Fields, all_as_fields, as_fields, column, with_keys
from flash_data.core.plan import Call, Op, Plan, Samples, Setting, WithPlan, image_place
from flash_data.core.task import Task, in_stage, is_replaced, replaced_steps
from flash_data.errors import DataError
from flash_data.support.optional import is_built_in
from flash_data.vision.tasks.sizes import output_sizes

Jitter = bool | tuple[float, float, float, float]
_MOST_JITTER = (1.0, 1.0, 1.0, 0.5)
_NOT_SAVED = object()
_SWITCHED = {"crop": r"Random\w*Crop", "flip": "Flip", "color": "ColorJitter|Photometric"}  # steps by name
_JPEG = "__jpeg__"  # in a cache, the file beside its pixels


@dataclass(frozen=True)
class Finishing:
    """The last work on a stage's images: painting them in the worker, and `to_float` on the device."""

    painter: Painter
    to_float: ToFloat
    may_pad: bool = True  # to the batch's largest image

    def painted(self, batch: Batch) -> tuple[Painted, Batch]:
        """The images, in one tensor where they have one size, and the settled batch."""
        pictures = batch.columns["image"]
        if pictures.is_lazy or batch.pending is not None or pictures[0].is_cpu:
            batch = batch.changed(image=replace(pictures, painter=self.painter))
            batch = batch.placed(batch.placement()).settled()
        return self.to_float.checked(batch.columns["image"].painted), batch


class ImageTask(Task):
    """Subclasses say what goes with the images (`_targets`, `_rows`), and what their arguments stand for."""

    _wanted = ""  # as the Adapter takes it
    _default_size: int | None = None
    _has_auto_size = False
    # For Tasks that the first release has pickled.
    recipe: Any = None
    eval_recipe: Any = None

    def __init__(
        self,
        size: int | Sequence[int] | None,
        mean: Sequence[float] | None,
        std: Sequence[float] | None,
        max_side: int | None,
        recipe: Any,
        eval_recipe: Any,
    ) -> None:
        self.size = None if size is None else height_and_width(size)
        self.mean, self.std = _per_band("mean", mean), _per_band("std", std)
        if self.std is not None and min(self.std) <= 0:
            raise ValueError(f"std must be positive, not {std!r}.")
        if max_side is not None and not is_count(max_side):
            raise ValueError(f"max_side must be a positive integer or None, not {max_side!r}.")
        self.max_side, self.recipe, self.eval_recipe = max_side, recipe, eval_recipe

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._migrate(vars(self).pop("transforms", None))

    def _migrate(self, transforms: Any) -> None:
        """A Task in an earlier release's checkpoint may have these steps, which ran before its own."""
        if transforms is not None:
            if self.recipe is None and self.eval_recipe is None:
                self.eval_recipe = self._default_recipe(False)
            self.recipe = [transforms, self._default_recipe(True) if self.recipe is None else self.recipe]

    # What a subclass defines.

    def _default_recipe(self, training: bool) -> list[Any]:
        """What the Task's arguments stand for."""
        raise NotImplementedError

    def _targets(self, samples: Sequence[Fields], images: Batch, roles: Mapping[str, str]) -> Batch:
        """`images` with the columns that go with them."""
        raise NotImplementedError

    def _rows(self, batch: Batch) -> list[dict[str, Any]]:
        """A settled batch as samples, which `_targets` can read again."""
        raise NotImplementedError

    def _layout(self, finishing: Finishing, batch: Batch) -> Any:
        """What the model gets, with its images still in 8 bits."""
        raise NotImplementedError

    def _as_floats(self, to_float: ToFloat, batch: Any, seeds: np.ndarray) -> Any:
        """That batch on the device. One that a subclass's own `collate` has made may be anything."""
        raise NotImplementedError

    def _draw(self, to_float: ToFloat, batch: Any, classes: Sequence[str] | None) -> Image.Image | None:
        raise NotImplementedError

    def _known(self, roles: Mapping[str, str]) -> dict[str, Any]:
        """What the Adapter is told."""
        return {"roles": roles, "wanted": self._wanted, "as_rgb": True}

    # The one decision about size and scale.

    def _set_steps(self, given: dict[str, Any], **saved: Any) -> None:
        """Keeps the arguments that a recipe replaces, with None for those not given, and checks the recipes.

        LightningCLI saves every argument in a checkpoint, and those of earlier releases include `transforms`.
        Its parser accepts that name because it finds the `pop` below.
        """
        transforms = saved.pop("transforms", _NOT_SAVED)
        is_saved = transforms is not _NOT_SAVED and None not in (given["crop"], given["flip"], given["color"])
        if transforms is not _NOT_SAVED and not is_saved:
            raise TypeError("transforms= is gone. Give all of training's steps as recipe=, or use augment=.")
        if saved:
            raise TypeError(f"{type(self).__name__} takes no argument {next(iter(saved))!r}.")
        if self.recipe is not None and not is_saved:
            _check_not_replaced(given, self.recipe)
        self.crop, self.flip = given["crop"] is not False, given["flip"] is not False
        self.color = _jitter(self._wanted == "boxes" if given["color"] is None else given["color"])
        if is_saved:
            self._migrate(transforms)
        self._to_floats(Setting())

    def _flip_and_color(self) -> list[Op]:
        flip: list[Op] = [Flip()] if self.flip else []
        return flip if self.color is None else [*flip, Recolor(self.color)]

    @property
    def _has_recipe(self) -> bool:
        """Whether a recipe of the user's decides this stage's size."""
        return self.recipe is not None or (not self.training and self.eval_recipe is not None)

    def _to_floats(self, setting: Setting) -> tuple[ToFloat, ToFloat]:
        """Training's and evaluation's conversions, which lead to one scale."""
        earlier = [] if setting.augment is None else [at_epoch(setting.augment, setting.epoch)]
        has_boxes = self._wanted == "boxes"
        training = Recipe(self.recipe, setting.epoch, has_boxes=has_boxes, start=state_after(earlier))
        evaluation = Recipe(self.eval_recipe, setting.epoch, has_boxes=has_boxes)
        stated = Scale.of(self.mean or 0, self.std or 1) if self.mean or self.std else None
        if self._has_default_scale():
            steps = steps_of([self.recipe, self.eval_recipe, setting.augment])
            stated = None if "Normalize" in map(name_of, steps) else stated
        shared = agreed([training], [evaluation], stated)
        used = normalizing([shared])
        if stated and used and not stated.is_close(used[0]):
            raise ValueError(
                f"Your Normalize has {used[0]}, but the Task has {stated}. Leave out one of them: either "
                "holds for every stage."
            )
        return ToFloat(training, shared), ToFloat(evaluation, shared)

    def _has_default_scale(self) -> bool:
        """Whether `mean` and `std` are a layout's, and not the user's."""
        return False

    def _following_training(self, setting: Setting) -> Recipe:
        before = [] if setting.augment is None else [setting.augment]
        ops = evaluation_of(self.recipe, before=before, center_crop=getattr(self, "center_crop", None))
        size, default = size_after(ops), (self._default_size,) * 2
        if size is not None and self.size not in (size[::-1], default) and not self._has_auto_size:
            raise ValueError(
                f"The recipe trains at {size[::-1]}, but the Task has size={self.size}, so evaluation could "
                "have either. Leave out size= to follow the recipe, or pass eval_recipe= for another size."
            )
        return Recipe(ops, has_boxes=self._wanted == "boxes")

    # The Plan.

    def make_plan(self, setting: Setting) -> Plan:
        in_training, in_evaluation = self._to_floats(setting)
        to_float = in_training if self.training else in_evaluation
        if not self._has_recipe:
            recipe = Recipe(self._default_recipe(self.training), has_boxes=self._wanted == "boxes")
        elif self.training or self.eval_recipe is not None:
            recipe = to_float.recipe
        else:
            recipe = self._following_training(setting)
        joining = recipe.steps_with(lambda op: isinstance(op, JoiningOp))
        if joining and is_replaced(self, "augment" if self.training else "finish"):
            raise TypeError(
                f"{joining[0]} needs the whole batch, but {type(self).__name__} has its own augment, so its "
                "recipe runs on one sample at a time. Move that work to augment=, prepare or on_device."
            )
        plan, painter = self._reading_plan(setting, [recipe])
        as_floats = functools.partial(self._as_floats, to_float)
        has_listed_sizes = recipe.steps_with(lambda op: isinstance(op, NearestSize))
        return replace(
            plan,
            ops=recipe.ops,
            layout=functools.partial(self._layout, Finishing(painter, to_float, not has_listed_sizes)),
            device=[Call(as_floats, to_float.explain(), is_optional=not to_float.was_asked_for)],
            draw=functools.partial(self._draw, to_float),
        )

    def _reading_plan(self, setting: Setting, recipes: Sequence[Recipe]) -> tuple[Plan, Painter]:
        """The ways between samples and columns, and who paints the images in the end."""
        roles, side = setting.info.roles, self.max_side
        painter = Painter(stacks=True, pinned_for=setting.device if setting.pins_memory else None)
        demands = {name: one for name, one in setting.info.demands.items() if isinstance(one, PainterDemand)}
        for demand in demands.values():
            painter = demand.painter(self, recipes, setting.device)
        is_whole = side is not None or not all(op.defers for recipe in recipes for op in recipe.ops)
        gather = functools.partial(self._gather, roles)
        plan = Plan(
            gather=gather,
            regather=gather,
            cached=[] if side is None else Recipe(ToFit((side, side), shrinks_only=True)).ops,
            rows=self._keyed_rows,
            store=self._stored_rows,
            cache_key=(self._wanted, side, self.stage == "predict", dict(roles)),
            catch_up=self._catch_up,
            adapt=functools.partial(self._adapted, roles),
            with_keys=self._with_keys,
            size_of=functools.partial(_aspect_ratio, roles),
            output_sizes=WithPlan(functools.partial(output_sizes, roles, self.make_plan)),
            meets=tuple(demands),
            slow_steps=[name for recipe in recipes for name in recipe.written],
            decoding=image_place() if is_whole else painter.place,
        )
        return plan, painter

    def _gather(self, roles: Mapping[str, str], samples: Samples) -> Batch:
        fields = all_as_fields(samples)
        photos = find_images(fields, roles)
        pictures = pictures_of(photos)
        if any(jpegs := column(fields, _JPEG)):
            pictures.jpegs = jpegs
        columns = {"image": pictures, KEY: column(fields, KEY)}
        if any(issubclass(kind, Image.Image) for kind in set(map(type, photos))):
            columns[WAS_PIL] = [isinstance(photo, Image.Image) for photo in photos]
        elif any(were_pil := column(fields, WAS_PIL)):
            columns[WAS_PIL] = were_pil
        return self._targets(fields, Batch(columns, len(fields), roles={"image": "image"}), roles)

    def _keyed_rows(self, batch: Batch) -> list[dict[str, Any]]:
        pairs = zip(self._rows(batch), batch.columns[KEY], strict=True)
        return [row if key is None else {**row, KEY: key} for row, key in pairs]

    def _stored_rows(self, batch: Batch) -> list[dict[str, Any]]:
        """With what it takes to give the same pixels as without a cache."""
        rows = self._keyed_rows(batch.settled())
        if self.max_side is None:
            for row, stored in zip(rows, batch.columns["image"].stored, strict=False):
                data, orientation = stored if isinstance(stored, Turned) else (stored, 1)
                if isinstance(data, bytes | memoryview) and is_jpeg(data):
                    row[_JPEG] = turned(memoryview(data), orientation)
        for row, was_pil in zip(rows, batch.columns.get(WAS_PIL, ()), strict=False):
            if was_pil:
                row[WAS_PIL] = True
        return rows

    def _catch_up(self, sample: Any) -> Any:
        """A subclass's own `augment` may have left the size to `finish`."""
        if self._is_finished(as_fields(sample)):
            return sample
        return Task.finish(in_stage(self, "val"), sample)

    def _is_finished(self, fields: Fields) -> bool:
        image = fields.get("image")
        is_sized = self.size is None or (isinstance(image, torch.Tensor) and image.shape[1:] == self.size)
        return is_sized or self._has_recipe

    def _with_keys(self, samples: Samples, keys: Sequence[str | int | None]) -> Samples:
        if is_replaced(self, "prepare") and not isinstance(samples[0], Mapping):
            return samples  # it may expect a tuple
        return with_keys(samples, keys)

    def _adapted(
        self, roles: Mapping[str, str], function: Callable[..., Any], is_augment: bool
    ) -> Callable[..., Any]:
        hides = any(map(hides_scale, steps_of(function))) and not is_built_in(function)
        if library_of(function):
            known = self._known(roles)
            if replaced_steps(self) and not self._wanted:
                known["wanted"] = None  # a subclass may read any field
            adapted: Callable[..., Any] = Adapter(function, **known)
        else:
            adapted = self._watched(roles, with_rng(function) if is_augment else function)
        if is_augment and hides and self.eval_recipe is None and state_after([function]) is None:
            return functools.partial(_keeping_levels, roles, name_of(function), with_rng(adapted))
        return adapted

    def _watched(self, roles: Mapping[str, str], function: Callable[..., Any]) -> Callable[..., Any]:
        """A user's function of a sample, with whatever the Task must note of its effect."""
        return function


def _check_not_replaced(given: Mapping[str, Any], recipe: Any) -> None:
    """Refuses an argument that asks for a step, or that switches off one which the recipe has."""
    steps = " ".join(map(name_of, steps_of(recipe)))
    for name, value in given.items():
        if value or (value is False and name in _SWITCHED and re.search(_SWITCHED[name], steps)):
            raise ValueError(
                f"recipe= replaces the Task's own steps, so {name}={value!r} would have no effect. "
                "Leave that out, and say in the recipe what you want."
            )


def _keeping_levels(
    roles: Mapping[str, str], name: str, augment: Callable[..., Any], sample: Any, rng: np.random.Generator
) -> Any:
    """Evaluation does not run `augment=`, so it cannot follow a scale that nothing states."""
    had_floats = _has_floats(sample, roles)
    result = augment(sample, rng)
    if _has_floats(result, roles) and not had_floats:
        raise ValueError(
            f"augment={name} has made floats of a uint8 image, on a scale that evaluation cannot know. "
            "Have it return uint8 and leave the scale to mean= and std=, or pass eval_recipe=."
        )
    return result


def _has_floats(sample: Any, roles: Mapping[str, str]) -> bool:
    try:
        fields = as_fields(sample)
        image = fields[image_name(fields, roles)]
    except DataError:  # a subclass's own form
        return False
    return "float" in str(getattr(image, "dtype", ""))


def _aspect_ratio(roles: Mapping[str, str], sample: Any) -> float:
    fields = as_fields(sample)
    width, height = size_of(fields[image_name(fields, roles)]).tolist()
    return width / height


def _jitter(color: Any) -> tuple[float, ...] | None:
    if isinstance(color, bool):
        return DEFAULT_JITTER if color else None
    amounts = tuple(map(float, color)) if isinstance(color, list | tuple) else ()
    in_range = (0 <= amount <= most for amount, most in zip(amounts, _MOST_JITTER, strict=True))
    if len(amounts) != 4 or not all(in_range):
        raise ValueError(
            "color must be True, False or (brightness, contrast, saturation, hue), with hue from 0 to 0.5 "
            f"and the others from 0 to 1, not {color!r}."
        )
    return amounts


def _per_band(name: str, values: Any) -> tuple[float, ...] | None:
    if values is None:
        return None
    numbers = np.asarray(values, np.float64).reshape(-1)
    if not len(numbers) or not np.isfinite(numbers).all():
        raise ValueError(f"{name} must be one number, or one for each band, not {values!r}.")
    return tuple(numbers.tolist())
