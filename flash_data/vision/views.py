"""The task that gives several views of each image."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from flash_data.core.batch import Batch
from flash_data.core.chain import Explained
from flash_data.core.collate import collate
from flash_data.core.op import Op, run_ops
from flash_data.errors import DataError
from flash_data.preview import drawing
from flash_data.support import moment
from flash_data.support.counters import timed
from flash_data.support.randomness import forked, hashed, key_of, seed_from
from flash_data.vision import inputs
from flash_data.vision.base import ImageChain, ImageTask, device_seeds, one_tensor
from flash_data.vision.recipes import Recipe
from flash_data.vision.recipes.evaluation import refuse_changing_view
from flash_data.vision.recipes.floats import ToFloat, agreed

if TYPE_CHECKING:
    from PIL.Image import Image

_VIEWS = key_of("views")


class Views(ImageTask):
    """Gives `{"views": [a tensor for each recipe], **kept fields}`, as DINO, SimCLR and CLIP need.

    Each view is [B, 3, H, W]: uint8 until `on_device`, then float32 on its recipe's scale. All views of an
    image come from one decode, and each has its own draws. A sample needs one image, and no label.

    Args:
        recipes: One for each view, as `Classification` takes them. The same one may stand several times.
        eval_recipes: Those for evaluation. By default the training ones, with the same draws each time.
        keep: The names of other fields to put in the batch, such as a caption's.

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
            raise ValueError(
                'keep cannot name "image" or "views". Give the field another name with a transform.'
            )
        super().__init__(None, False, False, False, None, None, None, None)

    def augment(self, sample: Any, rng: np.random.Generator) -> dict[str, Any]:
        """Puts a list of uint8 "views" in place of the "image"."""
        return self.make_chain().placed(sample, seed_from(rng))

    def finish(self, sample: Any) -> dict[str, Any]:
        """Makes the "views", unless `augment` has."""
        return sample if "views" in sample else self.make_chain().placed(sample, None)

    def collate(self, samples: list[Any]) -> dict[str, Any]:
        views = zip(*(sample["views"] for sample in samples), strict=True)
        kept = {name: collate([sample[name] for sample in samples]) for name in self.keep}
        return {"views": [one_tensor(list(view)) for view in views], **kept}

    @moment.of_last_batch
    def on_device(self, batch: Any) -> Any:
        if not isinstance(batch, Mapping) or "views" not in batch:
            return batch  # a subclass's own `collate` made it
        seeds, pairs = (
            device_seeds(len(batch["views"][0])),
            zip(self._endings(self.training), batch["views"], strict=True),
        )
        return {**batch, "views": [end(view, _of_view(seeds, n)) for n, (end, view) in enumerate(pairs)]}

    def make_chain(self) -> _ViewsChain:
        return _ViewsChain(self)

    def _translate(self) -> tuple[list[ToFloat], list[ToFloat]]:
        start = self._before_recipe()
        training = [Recipe(recipe, start=start) for recipe in self.recipes]
        evaluation = [Recipe(recipe) for recipe in self.eval_recipes or self.recipes]
        shared = agreed(training, evaluation, None)
        return [ToFloat(r, shared) for r in training], [ToFloat(r, shared) for r in evaluation]


def _of_view(seeds: np.ndarray, number: int) -> np.ndarray:
    return hashed(_VIEWS, forked(seeds, number))


class _ViewsChain(ImageChain[Views]):
    def targets(
        self, samples: Sequence[Mapping[str, Any]], sizes: np.ndarray, prepared: bool
    ) -> dict[str, Any]:
        kept = {name: inputs.column(samples, name) for name in self.task.keep}
        for name, values in kept.items():
            if isinstance(values, list) and any(value is None for value in values):
                raise DataError(f"the sample has no {name!r} to keep", fix="check keep=, or add the field")
        return kept

    def rows(self, batch: Batch, placed: bool) -> list[dict[str, Any]]:
        return [{name: row[name] for name in ("image", *self.task.keep)} for row in batch]

    def begin(self, augment: Callable[..., Any] | None) -> None:
        super().begin(augment)
        if not self.task.training and self.task.eval_recipes is None:
            for recipe in self.task.recipes:
                refuse_changing_view(recipe)

    def late_ops(self, training: bool) -> list[Op]:
        return [op for ending in self.endings(training) for op in ending.recipe.ops]

    def run(self, samples: Sequence[Any], seeds: np.ndarray, prepared: bool) -> dict[str, Any]:
        with timed("decode"):
            batch = self.gather(samples, prepared)
            views = self._views(batch, seeds)
        return {"views": views, **{name: collate(list(batch.columns[name])) for name in self.task.keep}}

    def run_to_samples(self, samples: Sequence[Any], seeds: np.ndarray, prepared: bool) -> list[Any] | None:
        if not self.decodes_by_the_batch():
            return None
        batch = self.gather(samples, prepared)
        views, names = self._views(batch, seeds), self.task.keep
        rows = [
            {"views": [view[row] for view in views], **{name: batch.columns[name][row] for name in names}}
            for row in range(len(batch))
        ]
        return self._keyed(rows, batch)

    def placed(self, sample: Any, seeds: np.ndarray | None) -> dict[str, Any]:
        views = self._views(self.gather([sample], True), np.zeros(1, np.uint64) if seeds is None else seeds)
        others = {name: value for name, value in inputs.as_fields(sample).items() if name != "image"}
        return {**others, "views": [view[0] for view in views]}

    def _views(self, whole: Batch, seeds: np.ndarray) -> list[Any]:
        """Every recipe goes as far as it can without pixels, so that one decode serves them all."""
        photos, begun = whole.columns["image"], []
        for number, ending in enumerate(self.endings(self.task.training)):
            batch, ops, own = (
                Batch({"image": photos}, len(whole)),
                list(ending.recipe.ops),
                _of_view(seeds, number),
            )
            while ops and not ops[0].needs_settled(batch) and batch.columns["image"] is photos:
                batch = ops.pop(0).apply(batch, own)
            begun.append((batch, ops, own))
        waiting = [b for b, _, _ in begun if b.columns["image"] is photos and b.placement().turn is None]
        placements = [batch.placement() for batch in waiting]
        shown = map(photos.showing, self.last_painter().each(photos.stored, placements), placements)
        views = []
        for batch, ops, own in begun:
            is_painted = any(batch is other for other in waiting)
            if is_painted:
                batch = Batch({"image": next(shown)}, len(whole))
            if ops or not is_painted:
                batch = self.painted(run_ops(ops, batch, own))
            views.append(one_tensor(batch.columns["image"].painted))
        return views

    def explain(self) -> Explained:
        recipes = [ending.recipe for ending in self.endings(True)]
        steps = [(f"view {n}: {name}", place) for n, r in enumerate(recipes) for name, place in r.explained]
        return super().explain() | {
            "augment": [step for step in steps if step[1] != "device"],
            "on_device": [step for step in steps if step[1] == "device"],
        }

    def cache_key(self) -> object:
        return super().cache_key(), "views", self.task.keep

    def draw(self, batch: Any, classes: Sequence[str] | None) -> Image | None:
        if "collate" in self.replaced_steps():
            return None
        views = list(enumerate(zip(self.endings(self.task.training), batch["views"], strict=True)))
        tiles = [
            drawing.draw_tile(ending.levels(view[row]), caption=f"image {row}, view {number}")
            for row in range(min(len(batch["views"][0]), max(1, drawing.MOST_TILES // len(views))))
            for number, (ending, view) in views
        ]
        return drawing.draw_grid(tiles)
