"""The task that gives several views of each image."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from flash_data.augment.choice import at_epoch
from flash_data.augment.evaluation import refuse_changing_view
from flash_data.augment.pictures import Painted, Pictures, stacked
from flash_data.augment.recipe import Recipe, ToFloat, agreed, seeds_for, state_after
from flash_data.core.batch import Batch
from flash_data.core.collate import collate
from flash_data.core.fields import KEY, Fields, at_path, column
from flash_data.core.plan import Call, Explained, Op, Plan, Samples, Setting, WithPlan, run_ops
from flash_data.core.task import is_replaced
from flash_data.errors import DataError
from flash_data.preview import drawing
from flash_data.support.randomness import forked, hashed, key_of
from flash_data.vision.tasks.base import Finishing, ImageTask

_VIEWS = key_of("views")


class Views(ImageTask):
    """Gives `{"views": [a tensor for each recipe], **kept fields}`, as DINO, SimCLR and CLIP need.

    Each view is [B, 3, H, W]: uint8 until `on_device`, then float32 on its recipe's scale. All views of an
    image come from one decode, and each has its own draws. A sample needs one image, and no label.

    Args:
        recipes: One for each view, as `Classification` takes them. The same one may stand several times.
        eval_recipes: Those for evaluation. By default the training ones, with the same draws each time.
        keep: The names of other fields to put in the batch, such as a caption's. A dotted path, such as
            "json.similarity", names a part of a field.

    Raises:
        TypeError: `recipes` is not a list.
        ValueError: Evaluation normalises in a way that training does not.
    """

    def __init__(
        self, recipes: Sequence[Any], *, eval_recipes: Sequence[Any] | None = None, keep: Sequence[str] = ()
    ) -> None:
        for given in (recipes, recipes if eval_recipes is None else eval_recipes):
            if not isinstance(given, list | tuple) or not given:
                raise TypeError(f"Views takes a list with a recipe for each view, not {given!r}.")
        self.recipes, self.eval_recipes = recipes, eval_recipes
        self.keep = (keep,) if isinstance(keep, str) else tuple(keep)
        if {"image", "views"} & set(self.keep):
            raise ValueError('keep cannot name "image" or "views". Rename the field with a transform.')
        super().__init__(None, None, None, None, None, None)
        self._view_floats(Setting())  # refuses wrong ones now

    def make_plan(self, setting: Setting) -> Plan:
        to_floats = self._view_floats(setting)
        if not self.training and self.eval_recipes is None:
            for recipe in self.recipes:
                refuse_changing_view(recipe)
        plan, painter = self._reading_plan(setting, [to_float.recipe for to_float in to_floats])
        on_device = _by_view([to_float.explain() for to_float in to_floats])
        is_optional = not any(to_float.was_asked_for for to_float in to_floats)
        assert isinstance(plan.output_sizes, WithPlan)
        return replace(
            plan,
            output_sizes=WithPlan(functools.partial(_first_view_sizes, plan.output_sizes.function)),
            ops=[_MakeViews([Finishing(painter, to_float) for to_float in to_floats])],
            regather=functools.partial(self._regather, plan.gather),
            layout=self._stacked_views,
            device=[Call(functools.partial(_as_floats, to_floats), on_device, is_optional=is_optional)],
            cache_key=(plan.cache_key, "views", self.keep),
            draw=None if is_replaced(self, "collate") else functools.partial(_draw, to_floats),
        )

    def _view_floats(self, setting: Setting) -> list[ToFloat]:
        """For each of this stage's views, its recipe and the conversion after it."""
        start = state_after([] if setting.augment is None else at_epoch(setting.augment, setting.epoch))
        training = [Recipe(recipe, setting.epoch, start=start) for recipe in self.recipes]
        evaluation = [Recipe(recipe, setting.epoch) for recipe in self.eval_recipes or self.recipes]
        shared = agreed(training, evaluation, None)
        return [ToFloat(recipe, shared) for recipe in (training if self.training else evaluation)]

    def _is_finished(self, fields: Fields) -> bool:
        return "views" in fields

    def _targets(self, samples: Sequence[Fields], images: Batch, roles: Mapping[str, str]) -> Batch:
        kept = {}
        for name in self.keep:
            values = [at_path(fields, name) for fields in samples] if "." in name else column(samples, name)
            if isinstance(values, list) and any(value is None for value in values):
                raise DataError(
                    f"the sample has no {name!r} to keep",
                    fix="check keep=, or add the field. It may not be None",
                )
            kept[name] = values
        return images.changed(**kept)

    def _regather(self, gather: Callable[[Samples], Batch], samples: Samples) -> Batch:
        if not isinstance(samples[0], Mapping) or "views" not in samples[0]:
            return gather(samples)
        views = [list(view) for view in zip(*(sample["views"] for sample in samples), strict=True)]
        return self._targets(samples, Batch({"views": views, KEY: column(samples, KEY)}, len(samples)), {})

    def _rows(self, batch: Batch) -> list[dict[str, Any]]:
        columns, rows = batch.columns, []
        for row in range(len(batch)):
            kept = {name: columns[name][row] for name in self.keep}
            if "views" in columns:
                rows.append({"views": [view[row] for view in columns["views"]], **kept})
            else:
                rows.append({"image": columns["image"][row], **kept})
        return rows

    def _stacked_views(self, batch: Batch) -> dict[str, Any]:
        kept = Batch({name: list(batch.columns[name]) for name in self.keep}, len(batch))
        return {"views": list(map(stacked, batch.columns["views"])), **collate(kept)}


class _MakeViews(Op):
    """Puts "views", a list with each recipe's images, in place of the "image"."""

    defers = True

    def __init__(self, finishings: list[Finishing]) -> None:
        self._finishings = finishings
        self._recipes = [finishing.to_float.recipe for finishing in finishings]
        in_python = any(op.place == "python" for recipe in self._recipes for op in recipe.ops)
        self.place = "python" if in_python else "native"

    def apply(self, whole: Batch, seeds: np.ndarray) -> Batch:
        # Every recipe goes as far as it can without pixels, so that one decode serves them all.
        photos: Pictures = whole.columns["image"]
        batches, remaining = [], []
        own_seeds = [_of_view(seeds, number) for number in range(len(self._recipes))]
        for number, recipe in enumerate(self._recipes):
            batch, ops = whole, list(recipe.ops)
            while ops and not ops[0].needs_settled(batch) and batch.columns["image"] is photos:
                batch = ops.pop(0).apply(batch, own_seeds[number])
            batches.append(batch)
            remaining.append(ops)

        waiting = [number for number, batch in enumerate(batches) if batch.columns["image"] is photos]
        placements = [batches[number].placement() for number in waiting]
        shown = self._finishings[0].painter.each(photos.pixels(placements), placements) if waiting else []
        for number, painted, placement in zip(waiting, shown, placements, strict=True):
            batches[number] = whole.changed(image=photos.showing(painted, placement))

        views: list[Painted] = []
        for number, finishing in enumerate(self._finishings):
            batch, ops = batches[number], remaining[number]
            if ops or number not in waiting:
                views.append(finishing.painted(run_ops(ops, batch, own_seeds[number]))[0])
            else:
                views.append(finishing.to_float.checked(batch.columns["image"].painted))
        return whole.changed(image=None, views=views)

    def explain(self) -> Explained:
        return _by_view([[step for step in r.explained if step[1] != "device"] for r in self._recipes])


def _first_view_sizes(
    sizes: Callable[..., np.ndarray], plan: Plan, samples: Samples, seeds: np.ndarray, prepared: bool
) -> np.ndarray:
    """Unless the user has added steps, only the first view's recipe has to run."""
    if not plan.cached and len(plan.ops) == 1 and isinstance(op := plan.ops[0], _MakeViews):
        plan, seeds = replace(plan, ops=op._recipes[0].ops), _of_view(seeds, 0)
    return sizes(plan, samples, seeds, prepared)


def _by_view(views: list[Explained]) -> Explained:
    return [(f"view {number}: {name}", place) for number, steps in enumerate(views) for name, place in steps]


def _of_view(seeds: np.ndarray, number: int) -> np.ndarray:
    return hashed(_VIEWS, forked(seeds, number))


def _as_floats(to_floats: list[ToFloat], batch: Any, seeds: np.ndarray) -> Any:
    if not isinstance(batch, Mapping) or "views" not in batch:
        return batch  # a subclass's own `collate` made it
    seeds = seeds_for(len(batch["views"][0]), seeds)
    views: list[Painted] = []
    for number, (to_float, view) in enumerate(zip(to_floats, batch["views"], strict=True)):
        if isinstance(view, torch.Tensor):
            views.append(to_float(view, _of_view(seeds, number)))
        else:
            views.append(list(map(to_float, view)))
    return {**batch, "views": views}


def _draw(to_floats: list[ToFloat], batch: Any, classes: Sequence[str] | None) -> Image:
    views = list(enumerate(zip(to_floats, batch["views"], strict=True)))
    rows = min(len(batch["views"][0]), max(1, drawing.MOST_TILES // len(views)))
    tiles = [
        drawing.draw_tile(to_float.levels(view[row]), caption=f"image {row}, view {number}")
        for row in range(rows)
        for number, (to_float, view) in views
    ]
    return drawing.draw_grid(tiles)
