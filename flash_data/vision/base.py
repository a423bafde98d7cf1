"""What the image tasks share: their options and their chain."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from flash_data.core.batch import Batch
from flash_data.core.chain import Explained, OpChain
from flash_data.core.info import Info, Role
from flash_data.core.op import Op, run_ops
from flash_data.core.pictures import Painter, Pictures, image_place
from flash_data.core.task import Task
from flash_data.ops import draws
from flash_data.ops.geometric import Flip, Recolor, Resize
from flash_data.support import buffers, moment
from flash_data.support.randomness import hashed, seed_from
from flash_data.vision import inputs
from flash_data.vision.libraries import hides_scale, steps_of
from flash_data.vision.recipes import During, Recipe, state_after
from flash_data.vision.recipes.evaluation import evaluation_of, size_after
from flash_data.vision.recipes.floats import ToFloat, agreed, normalizing
from flash_data.vision.recipes.scales import UNIT, ImageState, Scale
from flash_data.vision.transforms import Adapted, UsersTransform, library_of

log = logging.getLogger("flash_data")
_MOST_JITTER = (1.0, 1.0, 1.0, 0.5)
ROLES: dict[str, Role] = {"image": "image", "label": "label", "origin": "origin", **inputs.BOX_ROLES}


class ImageTask(Task):
    """Each step is a part of the chain, run on a batch of one."""

    _has_boxes = False
    _default_size: int | None = None
    _roles: Mapping[str, Role] = {}
    _augment: Any = None
    # For Tasks that the first release has pickled.
    recipe: Any = None
    eval_recipe: Any = None

    def __init__(
        self,
        size: int | Sequence[int] | None,
        crop: bool,
        flip: bool,
        color: bool | Sequence[float],
        mean: Sequence[float] | None,
        std: Sequence[float] | None,
        max_side: int | None,
        transforms: Any,
        recipe: Any = None,
        eval_recipe: Any = None,
    ) -> None:
        self.size = height_and_width(size)
        self.crop, self.flip, self.color = crop, flip, _jitter(color)
        self.mean, self.std = _per_channel("mean", mean), _per_channel("std", std)
        if self.std is not None and min(self.std) <= 0:
            raise ValueError(f"std must be positive, not {std!r}.")
        if max_side is not None and not _is_count(max_side):
            raise ValueError(f"max_side must be a positive integer or None, not {max_side!r}.")
        self.max_side = max_side
        self.transforms = transforms
        if transforms is not None and not isinstance(transforms, Op):
            Adapted(transforms, self._has_boxes)  # refuses a wrong one now, not in a worker
        self.recipe, self.eval_recipe = recipe, eval_recipe
        self._endings(True)

    def prepare(self, sample: Any) -> dict[str, Any]:
        """A dict with the decoded "image", a uint8 CHW tensor no larger than `max_side`, and its targets."""
        return self.make_chain().prepared([sample])[0]

    def augment(self, sample: Any, rng: np.random.Generator) -> dict[str, Any]:
        """Runs `transforms`, then crops, resizes, flips and recolours the "image", and moves any "boxes"."""
        return self.make_chain().placed(sample, seed_from(rng) if self.training else None)

    def receive_info(self, info: Info) -> None:
        self._roles = info.roles

    def make_chain(self) -> ImageChain[Any]:
        raise NotImplementedError

    def _is_sized(self, fields: Mapping[str, Any]) -> bool:
        if self._has_recipe:
            return self.training  # the recipe's own size counts, and `augment` has run it
        image = fields.get("image")
        return self.size is not None and isinstance(image, torch.Tensor) and image.shape == (3, *self.size)

    def _to_float(self, batch: torch.Tensor, seeds: np.ndarray | None = None) -> torch.Tensor:
        return self._endings(self.training)[0](batch, seeds)

    @property
    def _has_recipe(self) -> bool:
        """Whether a recipe decides this stage's size."""
        return self.recipe is not None or (not self.training and self.eval_recipe is not None)

    def _recipe(self, training: bool) -> Recipe | None:
        if (self.recipe if training else self.eval_recipe) is not None:
            return self._endings(training)[0].recipe
        return None if self.recipe is None else moment.now().once(self, "evaluation", self._follow_training)

    def _follow_training(self) -> Recipe:
        center_crop = getattr(self, "center_crop", None)
        ops = evaluation_of(self.recipe, before=self._earlier_steps(), center_crop=center_crop)
        size = size_after(ops)
        if size is not None and self.size not in (size[::-1], height_and_width(self._default_size)):
            raise ValueError(
                f"The recipe trains at {size[::-1]}, but the Task has size={self.size}, so evaluation could "
                "have either. Leave out size= to follow the recipe, or pass eval_recipe= for another size."
            )
        return Recipe(ops, self._has_boxes)

    def _endings(self, training: bool) -> list[ToFloat]:
        """For each view of an image, its recipe and the conversion after it."""
        return moment.now().once(self, "endings", self._translate)[not training]

    def _translate(self) -> tuple[list[ToFloat], list[ToFloat]]:
        training = Recipe([] if self.recipe is None else self.recipe, self._has_boxes, self._before_recipe())
        evaluation = Recipe([] if self.eval_recipe is None else self.eval_recipe, self._has_boxes)
        shared = agreed([training], [evaluation], self._asked_scale())
        stated, used = self._stated_scale(), normalizing([shared])
        if stated and used and not stated.is_close(used[0]):
            raise ValueError(
                f"Your Normalize has {used[0]}, but the Task has {stated}. Leave out one of them: either "
                "holds for every stage."
            )
        earlier = self._earlier_steps()
        has_steps = bool(earlier) or self.recipe is not None or self.eval_recipe is not None
        if not has_steps:
            ending = ToFloat(training, shared, stated is not None, True)
            return [ending], [ending]
        is_unread = self.eval_recipe is None and shared.scale == UNIT and _hide_their_scale(earlier)
        return [ToFloat(training, shared, True, is_unread)], [ToFloat(evaluation, shared)]

    def _earlier_steps(self) -> list[Any]:
        return [step for step in (self._augment, self.transforms) if step is not None]

    def _before_recipe(self) -> ImageState | None:
        return state_after(self._earlier_steps())

    def _stated_scale(self) -> Scale | None:
        """The user's `mean` and `std`, and not a layout's."""
        return self._asked_scale()

    def _asked_scale(self) -> Scale | None:
        return UNIT.normalized(self.mean or 0, self.std or 1) if self.mean or self.std else None


def _hide_their_scale(steps: Any) -> bool:
    """Whether one of them may change the images' scale in a way that its type does not tell."""
    return any(
        _hide_their_scale(step.step) if type(step) is During else hides_scale(step)
        for step in steps_of(steps)
    )


def device_seeds(count: int) -> np.ndarray:
    """Those of the batch in `on_device`. Without a loader, torch's global generator gives them."""
    seeds = moment.now().seeds
    if seeds is None:
        return torch.randint(1 << 62, (count,)).numpy().astype(np.uint64)
    # A subclass's `collate` may have made more images than there were samples, or fewer.
    return seeds if len(seeds) == count else hashed(seeds[0], np.arange(count))


AnyImageTask = TypeVar("AnyImageTask", bound=ImageTask)


class ImageChain(OpChain[AnyImageTask]):
    """Subclasses say what goes with the images (`targets`, `rows`) and how they are cut (`placing_ops`).

    Attributes:
        painter: Does the last pixel work, in place of our own code.
    """

    painter: Painter | None = None

    def targets(
        self, samples: Sequence[Mapping[str, Any]], sizes: np.ndarray, prepared: bool
    ) -> dict[str, Any]:
        """The columns beside the images, which have these widths and heights."""
        raise NotImplementedError

    def rows(self, batch: Batch, placed: bool) -> list[dict[str, Any]]:
        """A settled batch as the samples that `prepare` gives, or once it is `placed`, `augment`."""
        raise NotImplementedError

    def placing_ops(self, training: bool) -> list[Op]:
        raise NotImplementedError

    def recipe_ops(self, recipe: Recipe, training: bool) -> list[Op]:
        """In place of `placing_ops`, where the stage has a recipe."""
        return recipe.ops

    def endings(self, training: bool) -> list[ToFloat]:
        return self.task._endings(training)

    def written_steps(self) -> list[str]:
        """Those of this stage's recipes that are not translated."""
        return [name for ending in self.endings(self.task.training) for name in ending.recipe.written]

    def begin(self, augment: Callable[..., Any] | None) -> None:
        task = self.task
        if augment is not None:
            task._augment = augment
        if written := dict.fromkeys(self.written_steps()):
            log.warning("These steps run in Python, as written, which is slower: %s.", ", ".join(written))
        task._recipe(task.training)  # refuses now an evaluation that cannot follow training

    def needs_device(self) -> bool:
        return super().needs_device() or any(end.was_asked_for for end in self.endings(self.task.training))

    def repeated(self, batch: Batch, times: int) -> Batch:
        lists = {name: list(column) * times for name, column in batch.columns.items() if name != "image"}
        columns = {"image": batch.columns["image"].repeated(times), **lists}
        return Batch(columns, len(batch) * times, roles=batch.roles)

    @property
    def needs_targets(self) -> bool:
        return self.task.stage != "predict"

    def fields(self, samples: Sequence[Any]) -> Sequence[Mapping[str, Any]]:
        return inputs.by_usual_names(samples, self.task._roles)

    def gather(self, samples: Sequence[Any], prepared: bool) -> Batch:
        fields = self.fields(samples)
        pictures = Pictures.of(list(map(inputs.as_pixels, inputs.find_images(fields))))
        columns = {"image": pictures, **self.targets(fields, pictures.sizes(), prepared)}
        return Batch(
            {**columns, inputs.KEY: inputs.column(fields, inputs.KEY, nested=False)}, len(fields), roles=ROLES
        )

    def early_ops(self) -> list[Op]:
        side = self.task.max_side
        return [] if side is None else [Resize((side, side), keeps_ratio=True, shrinks_only=True)]

    def late_ops(self, training: bool) -> list[Op]:
        given = self.task.transforms if training else None
        own = (
            []
            if given is None
            else [given if isinstance(given, Op) else UsersTransform(given, self.task._has_boxes)]
        )
        recipe = self.task._recipe(training)
        return [*own, *(self.placing_ops(training) if recipe is None else self.recipe_ops(recipe, training))]

    def flip_and_color(self, training: bool) -> list[Op]:
        flip: list[Op] = [Flip()] if training and self.task.flip else []
        return [*flip, Recolor(self.task.color)] if training and self.task.color is not None else flip

    def last_painter(self) -> Painter:
        return self.painter or Painter(stacks=True, pinned_for=self.device if self.pins_memory else None)

    def painted(self, batch: Batch) -> Batch:
        """The batch settled, with its images in one tensor where they have one size."""
        batch = batch.changed(image=replace(batch.columns["image"], painter=self.last_painter()))
        return batch.placed(batch.placement()).settled()

    def prepared(self, samples: Sequence[Any]) -> list[dict[str, Any]]:
        batch = run_ops(self.early_ops(), self.gather(samples, False), None).settled()
        return self._keyed(self.rows(batch, False), batch)

    def placed(self, sample: Any, seeds: np.ndarray | None) -> dict[str, Any]:
        """A prepared sample, cut and brought to `size`. Without seeds, as in evaluation."""
        ops = self.late_ops(seeds is not None)
        batch = run_ops(ops, self.gather([sample], True), np.zeros(1, np.uint64) if seeds is None else seeds)
        return {**inputs.as_fields(sample), **self.rows(batch.settled(), True)[0]}

    def prepare_all(self, samples: Sequence[Any]) -> list[Any]:
        return super().prepare_all(samples) if "prepare" in self.replaced_steps() else self.prepared(samples)

    def decodes_by_the_batch(self) -> bool:
        """Whether no replaced step asks for the whole image."""
        return {"prepare", "augment" if self.task.training else "finish"}.isdisjoint(self.replaced_steps())

    def decodes_first(self, training: bool) -> bool:
        """Whether whole images are decoded before they are cut."""
        return self.task.max_side is not None or not all(op.defers for op in self.late_ops(training))

    def run_to_samples(self, samples: Sequence[Any], seeds: np.ndarray, prepared: bool) -> list[Any] | None:
        if not self.decodes_by_the_batch():
            return None
        batch = self._through_ops(samples, seeds, prepared).settled()
        return self._keyed(self.rows(batch, True), batch)

    @staticmethod
    def _keyed(rows: list[dict[str, Any]], batch: Batch) -> list[dict[str, Any]]:
        keys = batch.columns[inputs.KEY]
        return [row if key is None else {**row, inputs.KEY: key} for row, key in zip(rows, keys, strict=True)]

    def explain(self) -> Explained:
        place = image_place() if self.painter is None else self.painter.place
        ops, recipe = self.late_ops(True), self.endings(True)[0].recipe
        steps = [(n, place if op.defers and p == "native" else p) for op in ops for n, p in op.explain()]
        return super().explain() | {
            "prepare": [("decode", image_place() if self.decodes_first(True) else place)],
            "augment": steps,
            "on_device": [step for step in recipe.explained if step[1] == "device"],
        }

    def size_of(self, sample: Any) -> float:
        image = inputs.as_pixels(inputs.find_image(self.fields([sample])[0]))
        width, height = Pictures.of([image]).sizes()[0].tolist()
        return width / height

    def with_keys(self, samples: Sequence[Any], keys: Sequence[str | int | None]) -> Sequence[Any]:
        if isinstance(samples, Batch):
            return samples if inputs.KEY in samples.columns else samples.changed(**{inputs.KEY: list(keys)})
        as_it_was = "prepare" in self.replaced_steps()  # which may expect a tuple
        return [
            sample
            if key is None or (as_it_was and not isinstance(sample, Mapping))
            else {inputs.KEY: key, **inputs.as_fields(sample)}
            for sample, key in zip(samples, keys, strict=True)
        ]

    def adapted(self, transform: Callable[..., Any]) -> Callable[..., Any]:
        return Adapted(transform, self.task._has_boxes) if library_of(transform) else transform

    def cache_key(self) -> object:
        task = self.task
        if "prepare" in self.replaced_steps():
            return task
        return "flash_data.vision", task._has_boxes, task.max_side, self.needs_targets

    def levels(self, image: torch.Tensor) -> np.ndarray:
        """uint8 [H, W, 3], from an image as `on_device` gives it."""
        return self.endings(self.task.training)[0].levels(image)


def one_tensor(pictures: torch.Tensor | list[torch.Tensor]) -> torch.Tensor:
    if isinstance(pictures, torch.Tensor):
        return pictures
    first = pictures[0].shape[-2:]
    for picture in pictures:
        if picture.shape[-2:] != first:
            raise ValueError(
                f"Images of {list(first)} and {list(picture.shape[-2:])} cannot be stacked. Pass size=, or "
                "end the recipe with a crop or resize to one size."
            )
    return stacked(pictures)


def stacked(pictures: list[torch.Tensor]) -> torch.Tensor:
    """As `torch.stack`, but where a worker process can hand the result over without a copy."""
    if not all(
        type(p) is torch.Tensor and p.dtype == torch.uint8 and p.is_cpu and p.is_contiguous()
        for p in pictures
    ):
        return torch.stack(pictures)
    return torch.stack(pictures, out=torch.from_numpy(buffers.for_batch((len(pictures), *pictures[0].shape))))


def _is_count(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and int(value) > 0


def height_and_width(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    pair = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(pair) != 2 or not all(map(_is_count, pair)):
        raise ValueError(f"size must be a positive integer, a (height, width) pair or None, not {size!r}.")
    return int(pair[0]), int(pair[1])


def _jitter(color: Any) -> tuple[float, ...] | None:
    if color is None or isinstance(color, bool):
        return draws.DEFAULT_JITTER if color else None
    amounts = tuple(map(float, color)) if isinstance(color, list | tuple) else ()
    if len(amounts) != 4 or not all(
        0 <= amount <= most for amount, most in zip(amounts, _MOST_JITTER, strict=True)
    ):
        raise ValueError(
            "color must be True, False or (brightness, contrast, saturation, hue), with hue from 0 to 0.5 "
            f"and the others from 0 to 1, not {color!r}."
        )
    return amounts


def _per_channel(name: str, values: Any) -> tuple[float, ...] | None:
    if values is None:
        return None
    numbers = np.asarray(values, np.float64).reshape(-1)
    if len(numbers) not in (1, 3) or not np.isfinite(numbers).all():
        raise ValueError(f"{name} must be one number or three, not {values!r}.")
    return tuple(np.broadcast_to(numbers, 3).tolist())
