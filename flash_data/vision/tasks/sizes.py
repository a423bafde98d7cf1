"""The size that each image will have in its batch, found without its pixels where the steps allow it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from PIL.Image import Image

from flash_data.augment.box_ops import IoUCrop, TargetOp
from flash_data.augment.choice import InTurn
from flash_data.augment.images import find_images, pictures_of
from flash_data.augment.joining import JoiningOp
from flash_data.augment.pictures import Pictures
from flash_data.core.batch import Batch
from flash_data.core.fields import all_as_fields, column
from flash_data.core.placement import Placement
from flash_data.core.plan import Branch, Call, Op, Plan, Samples
from flash_data.errors import DataError
from flash_data.support.optional import is_ours
from flash_data.support.randomness import for_repeats

_BY_FUNCTION = "or give Buckets a function of the sample"


class _Outlines(Pictures):
    """Pictures that have only their sizes, so that settling them decodes nothing."""

    def moved(self, placement: Placement) -> Self:
        return replace(self, stored_sizes=placement.canvases())


def output_sizes(
    roles: Mapping[str, str], maker: object, plan: Plan, samples: Samples, seeds: np.ndarray, prepared: bool
) -> np.ndarray:
    """A Plan's `output_sizes`. `maker` is the Task's `make_plan`, which may be a user's."""
    steps = list(_steps([*plan.cached, *plan.ops]))
    if joining := [type(step).__name__ for step in steps if isinstance(step, JoiningOp)]:
        raise ValueError(
            f"{joining[0]} takes partners from the batch, so a sample's size is not known before its batch "
            f"is. Leave it out of the recipe, {_BY_FUNCTION}."
        )
    if is_ours(maker) and all(step.defers and is_ours(type(step)) for step in steps):
        plan = _without_pixels(plan, roles, prepared)
    elif prepared and any(isinstance(step, Call) for step in steps):
        samples = _copied(list(samples))  # a user's step may work in place on what a cache has handed out
    made = plan.through_ops(samples, for_repeats(seeds, plan.repeats), prepared=prepared)
    sizes = _sizes_of(made, roles).reshape(plan.repeats, -1, 2)
    if (sizes != sizes[0]).any():
        raise ValueError(
            "The repeats of a sample have drawn different sizes, so it fits in no one bucket. "
            "Leave out repeats=, or the steps that draw a size."
        )
    return sizes[0]


def _steps(ops: Iterable[Op]) -> Iterator[Op]:
    for op in ops:
        if isinstance(op, Branch | InTurn):
            yield from _steps([op.op] if isinstance(op, Branch) else op.parts)
        else:
            yield op


def _without_pixels(plan: Plan, roles: Mapping[str, str], prepared: bool) -> Plan:
    """The Plan less the work that decides no size. Only a crop that goes by the boxes needs them moved."""
    ops = plan.ops
    if not any(isinstance(step, IoUCrop) for step in _steps(ops)):
        ops = [op for op in ops if not all(step.keeps_place for step in _steps([op]))]
    needs_boxes = any(isinstance(step, IoUCrop | TargetOp) for step in _steps(ops))

    def outlined(samples: Samples) -> Batch:
        gather = plan.regather if prepared else plan.gather
        batch = gather(samples) if needs_boxes else _photos(samples, roles)
        return batch.changed(image=_Outlines((), batch.columns["image"].sizes()))

    return replace(plan, gather=outlined, regather=outlined, ops=ops)


def _copied(value: Any) -> Any:
    """As `deepcopy`, which fails on the memoryviews that samples may hold."""
    if type(value) is dict:
        return {name: _copied(part) for name, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if isinstance(value, torch.Tensor):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray | Image) else value


def _photos(samples: Samples, roles: Mapping[str, str]) -> Batch:
    return Batch({"image": pictures_of(find_images(all_as_fields(samples), roles))}, len(samples))


def _sizes_of(made: Samples, roles: Mapping[str, str]) -> np.ndarray:
    """Heights and widths after the ops. Those leave a list of samples for a subclass's own `collate`."""
    if isinstance(made, Batch) and "views" in made.columns:
        return np.array([image.shape[-2:] for image in made.columns["views"][0]])
    if not isinstance(made, Batch):
        try:
            views = column(all_as_fields(made), "views")
            made = _photos(made if views[0] is None else [own[0] for own in views], roles)
        except DataError as error:  # no sample is damaged, so none may be skipped for it
            raise ValueError(
                f"The Task's own steps leave no one image to take the size of. Return it as 'image', "
                f"{_BY_FUNCTION}."
            ) from error
    return made.placement().canvases()[:, ::-1]
