"""The Task for policy training."""

from __future__ import annotations

import copy
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import torch
from torch.utils.data import default_collate

from flash_data.core.batch import Batch
from flash_data.core.chain import Explained, OpChain
from flash_data.core.collate import decode_images
from flash_data.core.info import Role
from flash_data.core.learning import Learned, Learner, learned_in
from flash_data.core.op import Op, run_ops
from flash_data.core.pictures import image_place
from flash_data.core.reader import Reader
from flash_data.core.task import Task
from flash_data.episodes.arguments import check_count, size_of
from flash_data.episodes.frames import EachCamera, is_frames
from flash_data.episodes.policy.camera_ops import Framing, Recipes
from flash_data.episodes.policy.collate import by_column, collated
from flash_data.episodes.policy.inference import observe
from flash_data.episodes.schema import DATASET_INDEX
from flash_data.episodes.statistics.normalize import NEEDS, Normalizer, Rules
from flash_data.episodes.statistics.resolve import PolicyState, from_argument, resolved
from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.sources.base import Source
from flash_data.support import moment
from flash_data.support.randomness import seed_from
from flash_data.vision.recipes.floats import normalizing

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger("flash_data")
_VERSION = 1  # of what checkpoints hold
_EVALUATION_STEPS = ("prepare", "finish", "collate", "on_device")


class Policy(Task):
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
        recipe: Your own training transform of frames, as the vision tasks take it. It replaces `crop`, `size`
            and `color` in training.
        eval_recipe: The same for evaluation. Without it, evaluation goes by `crop` and `size`, and uses the
            training recipe's `Normalize`.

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
        is_fraction = isinstance(crop, float) and 0 < crop <= 1
        self._crop: Any = crop if is_fraction else size_of("crop", crop)
        self._size = size_of("size", size)
        self._jitter = (color, color, color, 0.0) if isinstance(color, int | float) else tuple(color)
        if len(self._jitter) != 4 or not all(0 <= amount <= 1 for amount in self._jitter):
            raise ValueError(f"color must be one number or four, each from 0 to 1, not {color!r}.")
        self._modes = dict(normalize or {})
        for key, mode in self._modes.items():
            if mode not in NEEDS:
                raise ValueError(f"normalize[{key!r}] must be one of {', '.join(NEEDS)}, not {mode!r}.")
        for name, given in (("relative", relative), ("pad_to", pad_to)):
            if not isinstance(given, Mapping | None):
                raise TypeError(f'{name} must be a dict with keys such as "action", not {given!r}.')
        for key, width in (pad_to or {}).items():
            check_count(f"pad_to[{key!r}]", width, 1, "dimensions")
        widths = {key: int(width) for key, width in (pad_to or {}).items()}
        rules = Rules(self._modes, dict(relative or {}), widths, bool(per_source))
        self._state = PolicyState(
            rules, None if stats is None else from_argument(stats, rules, _open_without_cameras)
        )
        self._recipes = Recipes(recipe, eval_recipe)
        self._recipes.ending(True)  # refuses a wrong one now, not in a worker

    @classmethod
    def from_checkpoint(cls, path: str | Path, **arguments: Any) -> Self:
        """The Policy that a model was evaluated with, and training's statistics. It needs no data.

        Args:
            path: A checkpoint of a Trainer that was given a DataModule. No code in it is run.
            **arguments: For the constructor: those of a subclass, a `recipe` for more training, or an
                `eval_recipe` with other steps than torchvision's resizing, padding and conversions.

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
        policy, normalizer = cls(**arguments), _normalizer_in(saved)
        if lacking := [step for step in saved["own_steps"] if step not in policy._own_steps()]:
            cause = f"it was trained with {saved['class']}, which has its own {' and '.join(lacking)}"
            raise DataError(cause, file=file, fix=f"call {saved['class']}.from_checkpoint")
        policy._crop, policy._size, policy._jitter = Framing.from_state(saved["framing"])
        policy._recipes, policy._modes = (
            policy._recipes.restored(saved["recipe"], file),
            normalizer.rules.normalize,
        )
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
        known, task = self._state, copy.copy(self)
        any_size = self._size is not None and not isinstance(self._crop, tuple)
        if (recipe := self._recipes.of(False)) is not None:
            any_size = any(type(step).__name__ == "Resize" for step in recipe.steps[:1])
        samples, schemas, made_up = observe(observation, known.normalizer, dataset_index, any_size)
        changed = [key for key in schemas.loaded[0].mapped if key in samples[0].keys() - made_up]
        if changed and not mapped:
            raise ValueError(
                f"In training a map changed {', '.join(changed)}, and its code is not saved. Do the same to "
                "the observation, and pass mapped=True."
            )
        task.training, task.stage = False, "predict"
        task._state = replace(known, trained=known.normalizer, schemas=schemas)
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

    def augment(self, sample: Any, rng: np.random.Generator) -> Any:
        return self.make_chain().placed(sample, seed_from(rng))

    def finish(self, sample: Any) -> Any:
        return sample if self.training else self.make_chain().placed(sample, None)

    def collate(self, samples: list[Any]) -> Any:
        if not all(isinstance(sample, Mapping) for sample in samples):
            return default_collate(samples)
        columns = by_column(samples, self._state.schemas.optional_cameras)
        return self.make_chain().layout(Batch(dict(columns), len(samples)))

    @moment.of_last_batch
    def on_device(self, batch: Any) -> Any:
        if not isinstance(batch, Mapping):
            return batch
        known, recipes, result = self._state, self._recipes, dict(batch)
        for name in [
            n for n, value in batch.items() if getattr(value, "ndim", 0) > 3 and self._holds_frames(n, value)
        ]:
            if name in self._modes and normalizing([recipes.ending(self.training).shared]):
                raise ValueError(f"Both normalize= and the recipe's Normalize apply to {name!r}. Keep one.")
            result[name] = recipes.as_floats(name, batch[name], self.training)
        known.normalizer.normalize(result)
        for key in known.schemas.optional_cameras:
            if key in result and (key in self._modes or recipes != Recipes()):
                missing = result[f"{key}_is_missing"].view(-1, *[1] * (result[key].ndim - 1))
                result[key] = result[key].masked_fill(missing, 0)
        return result

    def make_chain(self) -> _PolicyChain:
        return _PolicyChain(self)

    def _holds_frames(self, name: str, value: Any) -> bool:
        if not isinstance(value, torch.Tensor) or value.ndim > 5 or value.shape[-3] != 3:
            return False
        if value.dtype == torch.uint8:
            return True
        # A step that runs as written may have made floats of them.
        recipe, stored = self._recipes.of(self.training), self._state.schemas.fields.get(name)
        return recipe is not None and bool(recipe.written) and (stored is None or stored.is_camera)

    def _framing(self) -> Framing:
        return Framing(self._crop, self._size, self._jitter)

    def _own_steps(self) -> list[str]:
        """Those of evaluation that a subclass has replaced."""
        return [step for step in _EVALUATION_STEPS if getattr(type(self), step) is not getattr(Policy, step)]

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
            state["_state"] = PolicyState(old.rules, old.given, old.trained)
            state["_recipes"] = Recipes(**vars(state["_recipes"]))
        elif "_state" not in state:  # by the first
            rules = Rules(state["_modes"], {}, {}, False)
            stats = [{key: part[key] | {"count": [rows]} for key in part} for part, rows in state["_parts"]]
            given = from_argument(stats, rules, _open_without_cameras) if stats else None
            state |= {"_state": PolicyState(rules, given), "_recipes": Recipes()}
        vars(self).update(state)


class _PolicyChain(OpChain[Policy], Learner):
    def fit(self, reader: Reader) -> None:
        task, replaced, steps = self.task, self.replaced_steps(), None
        if "prepare" in replaced or ("finish" in replaced and "augment" not in replaced):
            trainee = copy.copy(task)
            trainee.training = True
            steps = functools.partial(_stepped, trainee, "augment" not in replaced)
        task._state = resolved(task._state, reader, task.training, steps)

    def learned(self) -> Learned:
        task = self.task
        return {
            "version": _VERSION,
            "class": type(task).__name__,
            "own_steps": task._own_steps(),
            "framing": task._framing().to_state(),
            "recipe": task._recipes.to_state(),
            **task._state.normalizer.to_state(),
        }

    def load_state(self, ask: Callable[[bool], Learned | None]) -> Task:
        task, known = copy.copy(self.task), self.task._state
        rules = known.rules
        is_needed = bool(rules.pad_to or rules.per_source or (rules.normalize and known.given is None))
        if (learned := ask(is_needed and known.trained is None and known.pickled is None)) is not None:
            task._state = replace(known, trained=_normalizer_in(learned))
        return task

    def begin(self, augment: Callable[..., Any] | None) -> None:
        recipe = self.task._recipes.of(self.task.training)
        if recipe is not None and recipe.written:
            self.needs_seeding = self.task.training
            log.warning(
                "These steps run in Python, as written, which is slower: %s.", ", ".join(recipe.written)
            )

    def needs_device(self) -> bool:
        ending = self.task._recipes.ending(self.task.training)
        is_asked = self.task._modes or normalizing([ending.shared]) or ending.recipe.erasings
        return super().needs_device() or bool(is_asked)

    def in_precision(self, batch: Any, convert: Callable[[Any], Any]) -> Any:
        anchors = [f"{key}_anchor" for key in self.task._state.rules.relative]
        if not anchors or not isinstance(batch, dict):
            return convert(batch)
        return convert(batch) | {key: batch[key] for key in anchors if key in batch}  # positions stay exact

    def run(self, samples: Sequence[Any], seeds: np.ndarray, prepared: bool) -> Any:
        if not isinstance(samples, Batch):
            samples = samples if prepared else [decode_images(sample, rgb=True) for sample in samples]
            if not all(isinstance(sample, Mapping) for sample in samples):
                return default_collate(list(samples))
            prepared = True
        return super().run(samples, seeds, prepared)

    def gather(self, samples: Sequence[Any], prepared: bool) -> Batch:
        optional = self.task._state.schemas.optional_cameras
        columns = {
            name: column
            if prepared or not isinstance(column, list) or name == "task"
            else decode_images(column, rgb=True)
            for name, column in by_column(samples, optional).items()
        }
        roles: dict[str, Role] = {
            name: "image"
            for name, column in columns.items()
            if name in optional
            or (is_frames(column, 1) if type(column) is np.ndarray else is_frames(column[0], 0))
        }
        return Batch(columns, len(samples), roles=roles)

    def late_ops(self, training: bool) -> list[Op]:
        recipe = self.task._recipes.of(training)
        ops = self.task._framing().ops(training) if recipe is None else recipe.ops
        return [EachCamera(ops)] if ops else []

    def layout(self, batch: Batch) -> dict[str, Any]:
        state = self.task._state
        seeds = np.zeros(1, np.uint64) if self.task.training else None

        def blank(key: str) -> np.ndarray:
            return self.placed({key: np.zeros(state.schemas.fields[key].shape[-3:], np.uint8)}, seeds)[key]

        return collated(batch, state.rules, state.schemas, blank)

    def placed(self, sample: Any, seeds: np.ndarray | None) -> Any:
        ops = self.late_ops(seeds is not None)
        return (
            run_ops(ops, self.gather([sample], True), np.zeros(1, np.uint64) if seeds is None else seeds)[0]
            if ops and isinstance(sample, Mapping)
            else sample
        )

    def explain(self) -> Explained:
        on_device = [step for step in self.task._recipes.ending(True).recipe.explained if step[1] == "device"]
        return super().explain() | {"prepare": [("decode", image_place())], "on_device": on_device}

    def draw(self, batch: Any, classes: Sequence[str] | None) -> Image | None:
        from flash_data.episodes.policy.drawing import SAMPLES, draw_windows

        if not isinstance(batch, Mapping):
            return None
        task, shown = self.task, dict(batch)
        ending, fields = task._recipes.ending(task.training), task._state.schemas.fields
        for name, value in batch.items():
            if isinstance(value, torch.Tensor):
                value = task._state.normalizer.unscaled(name, value, batch.get(DATASET_INDEX)).cpu()
                if name in fields and fields[name].is_camera:
                    levels = np.stack([ending.levels(frame) for frame in value[:SAMPLES].flatten(0, -4)])
                    value = (
                        torch.from_numpy(levels / 255).movedim(-1, 1).unflatten(0, value[:SAMPLES].shape[:-3])
                    )
                shown[name] = (value.float() if value.is_floating_point() else value).numpy()
        return draw_windows(shown)


def _stepped(task: Policy, finishes: bool, sample: Any) -> Any:
    return task.finish(task.prepare(sample)) if finishes else task.prepare(sample)


def _normalizer_in(learned: Learned) -> Normalizer:
    if learned["version"] > _VERSION:
        cause = f"the checkpoint's Policy has the format version {learned['version']}, which is too new"
        raise DataError(cause, fix="upgrade flash-data")
    return Normalizer.from_state(learned)


def _open_without_cameras(path: str | Path) -> Source:
    from flash_data.episodes.sources.lerobot import LeRobot  # which needs the extra

    return LeRobot(path, cameras=[])
