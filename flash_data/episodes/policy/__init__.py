"""The Task for policy training."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from PIL.Image import Image

from flash_data.augment.choice import steps_of
from flash_data.augment.libraries import is_stock_step, library_of, name_of
from flash_data.augment.recipe import ToFloat, normalizing, seeds_for
from flash_data.core.learning import Learned, Learner, learned_in
from flash_data.core.plan import Call, Op, Plan, Setting
from flash_data.core.reader import Reader
from flash_data.core.task import Task, bound, in_stage, is_replaced
from flash_data.episodes.policy.camera_ops import Framing, each_camera, size_after
from flash_data.episodes.policy.collate import as_samples, collated, gathered
from flash_data.episodes.policy.inference import observe
from flash_data.episodes.schema import DATASET_INDEX
from flash_data.episodes.sources import Size, check_count, size_of
from flash_data.episodes.statistics.normalize import NEEDS, Normalizer, Rules
from flash_data.episodes.statistics.resolve import PolicyState, from_argument, resolved
from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.sources.base import Source
from flash_data.support.randomness import hashed, key_of

_VERSION = 1  # of what checkpoints hold
_EVALUATION_STEPS = ("prepare", "finish", "collate", "on_device")


class Policy(Task, Learner):
    """Batches for behaviour cloning: a dict of tensors, with text and ragged columns as lists.

    Frames are the uint8 values shaped `[3, H, W]` or `[T, 3, H, W]`. They stay uint8 until `on_device`,
    which makes them floats from 0 to 1 and then normalises. Each camera of each sample draws one crop and
    one colour change for its whole window.

    Args:
        crop: Cut frames to a side or (height, width) in pixels, or to a fraction of each side: at random in
            training, else in the centre.
        size: Then resize them to this side or (height, width).
        color: In training, the most by which brightness, contrast and saturation change, as in 0.2 for
            factors from 0.8 to 1.2. Four numbers give these three and the hue's turn, in circles.
        normalize: Key -> "mean_std", or "min_max" or "quantiles", which map min to max, or q01 to q99,
            onto -1 to 1.
        stats: The statistics to normalise with: a dict like `LeRobot.stats`, data sets (sources, or what
            `LeRobot` opens), or a list of these. By default they are those of the training data, after its
            maps. Evaluation is refused where those are not at hand.
        relative: Key -> the key whose value at the anchor step is subtracted from it, before normalising.
            The batch keeps that value as `<key>_anchor`.
        pad_to: Key -> the length to which its last axis is padded with zeros. `<key>_dim_is_pad` marks them.
        per_source: Normalise each data set of a Mix with its own statistics, and not with pooled ones.
        recipe: Your own training transform of frames, as the vision tasks take it. It replaces `crop` and
            `size` in training, and cannot go with `color`.
        eval_recipe: The same for evaluation. Without it, evaluation goes by `crop` and `size`, or else
            follows the training recipe, and uses its `Normalize`.

    Raises:
        DataError: `stats` lacks something that `normalize` needs.
    """

    def __init__(
        self,
        *,
        crop: int | float | tuple[int, int] | None = None,
        size: int | tuple[int, int] | None = None,
        color: float | tuple[float, float, float, float] = 0.0,
        normalize: dict[str, Literal["mean_std", "min_max", "quantiles"]] | None = None,
        stats: str | Source | list[str | Source | dict[str, Any]] | dict[str, Any] | None = None,
        relative: dict[str, str] | None = None,
        pad_to: dict[str, int] | None = None,
        per_source: bool = False,
        recipe: Any = None,
        eval_recipe: Any = None,
    ) -> None:
        jitter = tuple(color) if isinstance(color, Iterable) else (color, color, color, 0.0)
        if len(jitter) != 4 or not all(0 <= amount <= 1 for amount in jitter):
            raise ValueError(f"color must be one number or four, each from 0 to 1, not {color!r}.")
        if recipe is not None and (any(jitter) or (eval_recipe is not None and (crop or size))):
            raise ValueError(
                "recipe= replaces color=, and with eval_recipe= also crop= and size=, so these would have no "
                "effect. Leave them out, and put the steps in the recipe."
            )
        cut: float | Size | None
        if isinstance(crop, float | np.floating) and 0 < crop <= 1:
            cut = float(crop)
        else:
            cut = size_of("crop", crop)
        self._framing = Framing(cut, size_of("size", size), tuple(map(float, jitter)), recipe, eval_recipe)
        self._framing.to_float(True)  # refuses a wrong recipe now, not in a worker
        for name, given in (("normalize", normalize), ("relative", relative), ("pad_to", pad_to)):
            if not isinstance(given, Mapping | None):
                raise TypeError(f'{name} must be a dict with keys such as "action", not {given!r}.')
        modes = dict(normalize or {})
        for key, mode in modes.items():
            if mode not in NEEDS:
                raise ValueError(f"normalize[{key!r}] must be one of {', '.join(NEEDS)}, not {mode!r}.")
        for key, width in (pad_to or {}).items():
            check_count(f"pad_to[{key!r}]", width, 1, "dimensions")
        widths = {key: int(width) for key, width in (pad_to or {}).items()}
        rules = Rules(modes, dict(relative or {}), widths, bool(per_source))
        self._state = PolicyState(rules, None if stats is None else from_argument(stats, rules))

    @classmethod
    def from_checkpoint(cls, path: str | Path, **arguments: Any) -> Self:
        """The Policy that a model was evaluated with, and training's statistics. It needs no data.

        Args:
            path: A checkpoint of a Trainer that was given a DataModule. No code in it is run.
            **arguments: For the constructor: those of a subclass, a `recipe` that evaluation follows or for
                more training, or an `eval_recipe` with other steps than torchvision's resizing, padding and
                conversions.

        Returns:
            A Policy for rollouts, or for the `task=` of any loader.

        Raises:
            DataError: The checkpoint holds no Policy, or that of a subclass with steps that this class lacks.
        """
        by_stage = learned_in(path)
        saved = next((by_stage[stage] for stage in ("val", "test", "train") if stage in by_stage), None)
        file = remote.redact(str(path))
        if saved is None:
            fix = "train with an fd.DataModule and a Policy, or make the Policy with stats="
            raise DataError("the checkpoint holds no Policy", file=file, fix=fix)
        policy = cls(**arguments)
        normalizer = _normalizer_in(saved)
        if lacking := [step for step in saved["own_steps"] if not is_replaced(policy, step)]:
            cause = f"it was trained with {saved['class']}, which has its own {' and '.join(lacking)}"
            raise DataError(cause, file=file, fix=f"call {saved['class']}.from_checkpoint")
        policy._framing = policy._framing.restored(saved, file)
        policy._state = PolicyState(normalizer.rules, normalizer, normalizer)
        return policy

    def prepare_observation(
        self,
        observation: Mapping[str, Any],
        *,
        dataset_index: int | None = None,
        device: str | torch.device | None = None,
        mapped: bool = False,
    ) -> dict[str, Any]:
        """Do to a live observation what evaluation does to a sample. The source's maps are not repeated.

        Args:
            observation: Some of a sample's keys, by their stored or new names. Values are arrays or tensors,
                all with or all without a batch axis. A key with a window takes all of it, or one step. Frames
                are RGB, channels first or last, as uint8 or floats from 0 to 1.
            dataset_index: Which robot of a Mix it is, where keys and shapes do not tell.
            device: Where the batch is to be. By default where the observation's tensors are.
            mapped: Says that you have done to the observation what a map did to training's samples. It is
                needed if that map changed one of the observation's keys.

        Returns:
            A batch as the model gets it, so always with a batch axis.

        Raises:
            KeyError: A key is not known.
            ValueError: A shape or type is not training's, it is not clear which robot this is, or
                `mapped` is needed.
        """
        known = self._state
        any_size = self._framing.takes_any_size()
        samples, schemas, made_up = observe(observation, known.normalizer, dataset_index, any_size)
        changed = [key for key in schemas.loaded[0].mapped if key in samples[0].keys() - made_up]
        if changed and not mapped:
            raise ValueError(
                f"In training a map changed {', '.join(changed)}, and its code is not saved. Do the same to "
                "the observation, and pass mapped=True."
            )
        task: Any = in_stage(self, "predict")
        task._state = replace(known, trained=known.normalizer, schemas=schemas)
        bound(task, Setting())
        batch = task.collate([task.finish(task.prepare(sample)) for sample in samples])
        if known.normalizer.is_per_source:
            batch.setdefault(DATASET_INDEX, torch.full((len(samples),), schemas.numbers[0]))
        if device is None:
            device = next((v.device for v in observation.values() if isinstance(v, torch.Tensor)), "cpu")
        batch = task.on_device(
            {k: v.to(device) if isinstance(v, torch.Tensor) else v for k, v in batch.items()}
        )
        return {k: v for k, v in batch.items() if k not in made_up} if isinstance(batch, Mapping) else batch

    def unnormalize(
        self,
        key: str,
        values: Any,
        *,
        batch: Mapping[str, Any] | None = None,
        dataset_index: int | None = None,
    ) -> Any:
        """Turn predictions back into the robot's own values: not normalised, relative or padded.

        Args:
            key: What they are.
            values: A tensor or a NumPy array.
            batch: What they were predicted from, which a relative key needs: a loader's batch, or the result
                of `prepare_observation`. It also tells the robot.
            dataset_index: Tells the robot of a Mix where there is no batch.

        Returns:
            The same kind of array. In a batch of several robots it is as wide as the widest of them.

        Raises:
            KeyError: The key is not known at all.
            ValueError: `batch` or `dataset_index` is needed, or the Policy has no statistics yet.
            DataError: The shape does not fit the statistics.
        """
        is_tensor = isinstance(values, torch.Tensor)
        tensor = values if is_tensor else torch.from_numpy(np.array(values))
        result = self._state.normalizer.restored(key, tensor, batch or {}, dataset_index)
        return result if is_tensor else result.numpy()

    def make_plan(self, setting: Setting) -> Plan:
        rules, schemas = self._state.rules, self._state.schemas
        to_float = self._framing.to_float(self.training, setting.epoch)
        recipe = to_float.recipe
        if not self.training:
            for size in schemas.frame_sizes.values():
                self._framing.check_evaluation(size)
        cameras = rules.normalize.keys() & schemas.frame_sizes.keys()
        if cameras and normalizing([to_float.shared]):
            raise ValueError(
                f"Both normalize= and the recipe's Normalize apply to {min(cameras)!r}. Keep one."
            )
        ops: list[Op] = []
        if recipe.ops:
            is_native = all(op.place != "python" for op in recipe.ops)
            names = [entry for op in recipe.ops for entry in op.explain()]
            ops.append(Call(partial(each_camera, to_float), names, "native" if is_native else "python"))
        is_optional = not rules.normalize and not to_float.was_asked_for
        return Plan(
            gather=partial(gathered, schemas.optional_cameras),
            regather=partial(gathered, schemas.optional_cameras),
            ops=ops,
            layout=partial(collated, rules, schemas, partial(_missing_size, to_float)),
            device=[Call(partial(self._normalized, to_float), to_float.explain(), is_optional=is_optional)],
            rows=partial(as_samples, schemas.optional_cameras),
            cache_key="decoded frames",
            adapt=_adapted,
            in_precision=self._in_precision,
            draw=partial(self._draw, to_float),
            needs_seeding=self.training and bool(recipe.written),
            slow_steps=recipe.written,
        )

    def fit(self, reader: Reader) -> None:
        steps = [step for step in ("prepare", "finish") if is_replaced(self, step)]
        if is_replaced(self, "augment") and "finish" in steps:
            steps.remove("finish")  # it may expect what `augment` gives
        trainee = in_stage(self, "train")
        bound(trainee, Setting())
        self._state = resolved(self._state, reader, self.training, [getattr(trainee, step) for step in steps])

    def learned(self) -> Learned:
        return {
            "version": _VERSION,
            "class": type(self).__name__,
            "own_steps": [step for step in _EVALUATION_STEPS if is_replaced(self, step)],
            **self._framing.to_state(self._state.schemas.frame_sizes.values()),
            **self._state.normalizer.to_state(),
        }

    def load_state(self, ask: Callable[[bool], Learned | None]) -> Task:
        known, rules = self._state, self._state.rules
        is_needed = bool(rules.pad_to or rules.per_source or (rules.normalize and known.given is None))
        task = copy.copy(self)
        learned = ask(is_needed and known.trained is None and known.pickled is None)
        if learned is not None:
            task._state = replace(known, trained=_normalizer_in(learned))
        return task

    def _normalized(self, to_float: ToFloat, batch: Any, seeds: np.ndarray) -> Any:
        rules, schemas = self._state.rules, self._state.schemas
        if not isinstance(batch, Mapping):
            if rules.normalize:
                raise TypeError(f"normalize= needs a batch that is a dict, not a {type(batch).__name__}.")
            return batch
        result = dict(batch)
        for name, frames in batch.items():
            if self._holds_frames(to_float, name, frames):
                each = frames.flatten(0, -4)
                own_seeds = None
                if to_float.recipe.erasings:
                    own_seeds = hashed(key_of(name), seeds_for(len(frames), seeds))
                    own_seeds = own_seeds.repeat(len(each) // len(frames))
                result[name] = to_float(each, own_seeds).unflatten(0, frames.shape[:-3])
        self._state.normalizer.normalize(result)
        is_shifted = to_float.was_asked_for or to_float.recipe.written
        for key in schemas.optional_cameras:
            if key in result and (is_shifted or key in rules.normalize):
                missing = result[f"{key}_is_missing"].view(-1, *[1] * (result[key].ndim - 1))
                result[key] = result[key].masked_fill(missing, 0)
        return result

    def _holds_frames(self, to_float: ToFloat, name: str, value: Any) -> bool:
        if not isinstance(value, torch.Tensor) or value.ndim not in (4, 5) or value.shape[-3] != 3:
            return False
        # A step that runs as written may have made floats of them.
        stored = self._state.schemas.fields.get(name)
        is_camera = stored is None or stored.is_camera
        return value.dtype == torch.uint8 or (is_camera and bool(to_float.recipe.written))

    def _in_precision(self, batch: Any, convert: Callable[[Any], Any]) -> Any:
        anchors = [f"{key}_anchor" for key in self._state.rules.relative]
        if not anchors or not isinstance(batch, dict):
            return convert(batch)
        return convert(batch) | {key: batch[key] for key in anchors if key in batch}  # positions stay exact

    def _draw(self, to_float: ToFloat, batch: Any, classes: Sequence[str] | None) -> Image | None:
        from flash_data.episodes.policy.drawing import draw_windows

        return draw_windows(batch, self._state.normalizer, to_float) if isinstance(batch, Mapping) else None

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(super().__getstate__())
        return other

    def __getstate__(self) -> dict[str, Any]:
        """Among a model's hyperparameters, it takes training's statistics into the checkpoint."""
        return {**super().__getstate__(), "_state": replace(self._state, pickled=self._state.of_training)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_knowledge" in state:  # pickled by the second release
            old = state.pop("_knowledge")
            recipes = vars(state.pop("_recipes"))
            state["_state"] = PolicyState(old.rules, old.given, old.trained)
            later = recipes["training"], recipes["evaluation"], recipes["shared"]
            state["_framing"] = Framing(state["_crop"], state["_size"], state["_jitter"], *later)
        elif "_state" not in state:  # by the first
            rules = Rules(state["_modes"], {}, {}, False)
            stats = [{key: part[key] | {"count": [rows]} for key in part} for part, rows in state["_parts"]]
            state["_state"] = PolicyState(rules, from_argument(stats, rules) if stats else None)
            state["_framing"] = Framing(state["_crop"], state["_size"], state["_jitter"])
        vars(self).update(state)


def _adapted(function: Callable[..., Any], is_augment: bool) -> Callable[..., Any]:
    if is_augment and library_of(function):
        raise TypeError(f"Pass {name_of(function)} as Policy(recipe=...), which has one draw for a window.")
    return function


def _missing_size(to_float: ToFloat, camera: str, size: Size) -> Size:
    """That of a camera's finished frames, where no frames of a batch tell."""
    if not all(isinstance(step, Op) or is_stock_step(step) for step in steps_of(to_float.recipe.steps)):
        raise ValueError(
            f"No sample of this batch has the camera {camera!r} or another of its size, so it is unknown "
            "how large your own steps would make its frames. Give all cameras one image_size=."
        )
    return size_after(to_float.recipe.ops, size)


def _normalizer_in(learned: Learned) -> Normalizer:
    if learned["version"] > _VERSION:
        cause = f"the checkpoint's Policy has the format version {learned['version']}, which is too new"
        raise DataError(cause, fix="upgrade flash-data")
    return Normalizer.from_state(learned)
