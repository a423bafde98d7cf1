"""What a Policy does to frames: a recipe with one draw for each window, and then floats."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from flash_data.augment.color import Recolor
from flash_data.augment.evaluation import evaluation_of
from flash_data.augment.geometry import Crop, ToSize
from flash_data.augment.joining import JoiningOp
from flash_data.augment.pictures import Painter, Pictures
from flash_data.augment.recipe import Recipe, ToFloat, agreed
from flash_data.augment.scale import ImageState, Scale
from flash_data.augment.translate import TORCHVISION, is_stock
from flash_data.codecs.edits import Form
from flash_data.core.batch import Batch
from flash_data.core.columns import Picture
from flash_data.core.placement import Placement
from flash_data.core.plan import Op, run_ops
from flash_data.episodes.schema import is_frames, is_like_frames
from flash_data.episodes.sources import Size
from flash_data.errors import DataError
from flash_data.support import buffers
from flash_data.support.optional import require
from flash_data.support.randomness import hashed, is_loading, key_of, seeding_with
from flash_data.support.seeding import restoring_generators, seed_globals

Windows = Sequence[Any] | np.ndarray  # each sample's frames, [3, H, W] or [T, 3, H, W]
_IMAGE = "image"
# The steps that a checkpoint can name. Their arguments are attributes of the same names.
_SAVED_STEPS = (
    *("Resize", "CenterCrop", "Pad", "Grayscale", "Normalize"),
    *("ToDtype", "ConvertImageDtype", "ToTensor", "ToImage", "PILToTensor", "ToPILImage", "ToPureTensor"),
)


@dataclass(frozen=True, eq=False)
class Framing:
    """A Policy's arguments for frames. `shared` is their scale in training, where a checkpoint tells it."""

    crop: float | Size | None
    size: Size | None
    jitter: tuple[float, ...]
    recipe: Any = None
    eval_recipe: Any = None
    shared: ImageState | None = None

    def to_float(self, training: bool, epoch: int | None = None) -> ToFloat:
        """The end of a stage's work. Its `recipe` has the ops before that."""
        recipe = Recipe(self._steps(training), epoch)
        if joining := recipe.steps_with(lambda op: isinstance(op, JoiningOp)):
            raise TypeError(f"{joining[0]} joins several photos, so it cannot work on a camera's windows.")
        if self.shared is not None:
            return ToFloat(recipe, self.shared)
        trained = recipe if training else Recipe(self.recipe, epoch)
        return ToFloat(recipe, agreed([trained], [Recipe(self.eval_recipe, epoch)], None))

    def _steps(self, training: bool) -> Any:
        """The stage's recipe, or else the one that the other arguments stand for."""
        if (given := self.recipe if training else self.eval_recipe) is not None:
            return given
        if self.recipe is not None and self.crop is None and self.size is None:
            return self._following_training()
        ops: list[Op] = []
        if self.crop is not None:
            size = self.crop if isinstance(self.crop, float) else self.crop[::-1]
            ops.append(Crop(size, is_random=training, rounds_down=True))
        if self.size is not None:
            ops.append(ToSize(self.size[::-1]))
        if training and any(self.jitter):
            ops.append(Recolor(self.jitter))
        return ops

    @functools.lru_cache(maxsize=16)  # noqa: B019 (a robot asks at every step)
    def _following_training(self) -> Sequence[Op]:
        return evaluation_of(self.recipe)

    def takes_any_size(self) -> bool:
        """Whether evaluation shows the same view in one size, however many pixels a frame has."""
        if self.eval_recipe is None:
            return self.size is not None and not isinstance(self.crop, tuple)
        return any(is_stock(step, TORCHVISION, "Resize") for step in Recipe(self.eval_recipe).steps[:1])

    def check_evaluation(self, size: Size) -> None:
        """Refuses to evaluate frames of this size by `crop` and `size`, if training's recipe differs."""
        if self.recipe is None or self.eval_recipe is not None or not (self.crop or self.size):
            return
        trained = size_after(self._following_training(), size)
        if trained != (evaluated := size_after(self._steps(False), size)):
            raise ValueError(
                f"The recipe trains on frames of {trained}, but evaluation would give {evaluated}. "
                "Leave out crop= and size= to follow the recipe, or pass eval_recipe=."
            )

    def to_state(self, sizes: Iterable[Size]) -> dict[str, Any]:
        """Of evaluation alone. Its "steps" are None if a recipe must be given again."""
        shared = self.to_float(True).shared
        scale, dtype, channels = shared.scale, shared.dtype, shared.channels
        assert scale is not None
        has_own = self.eval_recipe is not None
        try:
            for size in sizes:
                self.check_evaluation(size)
            is_by_options = not has_own and (self.crop or self.size)
            steps = [] if is_by_options else [_saved(step) for step in Recipe(self._steps(False)).steps]
        except (TypeError, ValueError):
            steps = None
        floats = {"mean": scale.mean, "std": scale.std, "dtype": dtype, "channels": channels}
        framing = {"crop": self.crop, "size": self.size, "jitter": self.jitter}
        return {
            "framing": {name: _plain(value) for name, value in framing.items()},
            "recipe": {"has_own": has_own, "steps": steps} | {name: _plain(v) for name, v in floats.items()},
        }

    def restored(self, state: dict[str, Any], file: str) -> Framing:
        """With a checkpoint's evaluation, unless this has a recipe for it."""
        saved, eval_recipe = state["recipe"], self.eval_recipe
        if eval_recipe is None and saved["steps"] is None and (saved["has_own"] or self.recipe is None):
            argument = "eval_recipe" if saved["has_own"] else "recipe"
            cause = f"its Policy's evaluation goes by {argument}=, whose steps a checkpoint cannot hold"
            raise DataError(cause, file=file, fix=f"pass it to from_checkpoint as {argument}=")
        if eval_recipe is None and saved["has_own"]:
            eval_recipe = [_made(*step) for step in saved["steps"]]
        scale = Scale(tuple(saved["mean"]), tuple(saved["std"]))
        shared = ImageState(Form.FLOAT, scale, _value(saved["dtype"]), saved["channels"])
        own: Any = {name: tuple(v) if isinstance(v, list) else v for name, v in state["framing"].items()}
        return replace(self, **own, eval_recipe=eval_recipe, shared=shared)


def size_after(ops: Sequence[Op], size: Size) -> Size:
    """That of a frame after ops which run no code of the user's."""
    [frame] = _moved(ops, np.zeros((1, 3, *size), np.uint8), np.zeros(1, np.uint64))
    return frame.shape[-2:]


def each_camera(to_float: ToFloat, batch: Batch, seeds: np.ndarray) -> Batch:
    """Runs the recipe on every column of frames. Each camera of each sample has one draw for its window."""
    if not isinstance(batch, Batch):
        raise TypeError(f"A Policy finds frames in dicts, but this sample is a {type(batch[0]).__name__}.")
    ops = to_float.recipe.ops
    moved: dict[str, Windows] = {}
    for name, column in batch.columns.items():
        # In a Mix, samples of a data set without this camera have None.
        first = next((window for window in column if window is not None), None)
        if not is_frames(first):
            _refuse_other_frames(name, first)
            continue
        own_seeds = hashed(key_of(name), seeds)
        try:
            if isinstance(column, list):
                rows = [row for row, window in enumerate(column) if window is not None]
                done = iter(_moved(ops, [column[row] for row in rows], own_seeds[rows]))
                moved[name] = [None if window is None else next(done) for window in column]
            else:
                moved[name] = _moved(ops, column, own_seeds)
        except (ValueError, DataError) as error:
            error.add_note(f"In the frames of {name!r}.")
            raise
        if to_float.recipe.written:
            for window in moved[name]:
                if window is not None:
                    to_float.check(torch.from_numpy(window))
    return batch.changed(**moved)


def _refuse_other_frames(name: str, value: Any) -> None:
    if is_like_frames(value) and (value.shape[-3] == 3 or "int" in str(value.dtype)):
        raise ValueError(
            f"{name!r} holds {value.dtype} of the shape {list(value.shape)}, which crop=, size=, color= and "
            "recipes would pass over. Make its frames uint8 [3, H, W] with .map(), or leave it out."
        )


@dataclass
class CameraWindows(Picture):
    """A column with one Placement for all frames of a window."""

    windows: Windows

    def __getitem__(self, sample: int) -> Any:
        return self.windows[sample]

    def sizes(self) -> np.ndarray:
        if isinstance(self.windows, np.ndarray):
            return np.full((len(self.windows), 2), self.windows.shape[:-3:-1])
        return np.array([window.shape[:-3:-1] for window in self.windows])

    def moved(self, placement: Placement) -> Self:
        sizes = placement.canvases()
        changes_pixels = any(part is not None for part in (placement.colors, placement.edits, placement.turn))
        is_crop = not changes_pixels and (placement.scale == 1).all() and not placement.padded().any()
        shapes = _shapes(self.windows)
        if not is_crop or len(shapes) > 1 or (sizes != sizes[0]).any():
            pictures, owners = _as_pictures(self.windows)
            return replace(self, windows=_as_windows(pictures.moved(placement.take(owners)), self.windows))
        # Copying whole windows is twice as fast as painting their frames.
        width, height = sizes[0].tolist()
        result = buffers.for_batch((len(sizes), *shapes.pop()[:-2], height, width))
        corners = np.rint(placement.shift).astype(np.int64).tolist()
        for window, out, (left, top) in zip(self.windows, result, corners, strict=True):
            out[...] = window[..., top : top + height, left : left + width]
        return replace(self, windows=result)


def _moved(ops: Sequence[Op], windows: Windows, seeds: np.ndarray) -> Windows:
    deferring = next((number for number, op in enumerate(ops) if not op.defers), len(ops))
    windows = [np.asarray(window) for window in windows] if isinstance(windows, list) else np.asarray(windows)
    camera = Batch({_IMAGE: CameraWindows(windows)}, len(seeds))
    windows = run_ops(ops[:deferring], camera, seeds).settled().columns[_IMAGE].windows
    if deferring == len(ops):
        return windows
    # Steps that read pixels expect single images, so a window's frames get the same seed.
    pictures, owners = _as_pictures(windows)
    frames = Batch({_IMAGE: pictures}, len(owners), roles={_IMAGE: "image"})
    with _seeding_global_generators():
        return _as_windows(run_ops(ops[deferring:], frames, seeds[owners]).settled().columns[_IMAGE], windows)


def _shapes(windows: Windows) -> set[tuple[int, ...]]:
    return {windows.shape[1:]} if isinstance(windows, np.ndarray) else {window.shape for window in windows}


def _as_pictures(windows: Windows) -> tuple[Pictures, np.ndarray]:
    """All frames, and the sample of each."""
    stacks = [window if window.ndim == 4 else window[None] for window in windows]
    pictures = Pictures.of([frame for stack in stacks for frame in stack.transpose(0, 2, 3, 1)])
    owners = np.arange(len(stacks)).repeat(list(map(len, stacks)))
    return replace(pictures, painter=Painter(stacks=True)), owners


def _as_windows(pictures: Pictures, given: Windows) -> Windows:
    painted = pictures.painted
    steps = {shape[:-3] for shape in _shapes(given)}
    assert painted is not None
    if isinstance(painted, torch.Tensor) and len(steps) == 1:
        return painted.numpy().reshape(len(given), *steps.pop(), *painted.shape[1:])
    frames = (frame.numpy() for frame in painted)
    return [np.stack([next(frames) for _ in old]) if old.ndim == 4 else next(frames) for old in given]


@contextmanager
def _seeding_global_generators() -> Iterator[None]:
    """As a loader does, where a Policy's steps are called by hand."""

    def seeded(samples: Iterable[Any], seeds: Any) -> Iterator[Any]:
        for sample, seed in zip(samples, seeds.tolist(), strict=True):
            seed_globals(seed)
            yield sample

    if is_loading():
        yield
    else:
        with restoring_generators(), seeding_with(seeded):
            yield


def _saved(step: Any) -> list[Any]:
    for module in TORCHVISION:
        if is_stock(step, module, *_SAVED_STEPS):
            names = inspect.signature(type(step)).parameters.keys() - {"args", "kwargs"}
            arguments = {name: _plain(getattr(step, name)) for name in sorted(names)}
            return [module, type(step).__name__, arguments]
    raise TypeError(step)


def _made(module: str, name: str, arguments: dict[str, Any]) -> Any:
    if module not in TORCHVISION or name not in _SAVED_STEPS:
        raise DataError(f"the checkpoint names the unknown step {name!r}", fix="upgrade flash-data")
    kind = getattr(require(module, "examples"), name)
    return kind(**{key: _value(value) for key, value in arguments.items()})


def _plain(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if type(value).__name__ == "InterpolationMode":
        return {"interpolation": value.value}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    if not isinstance(value, int | float | str | None):
        raise TypeError(value)
    return value


def _value(plain: Any) -> Any:
    if not isinstance(plain, dict):
        return plain
    if "dtype" in plain:
        return getattr(torch, plain["dtype"])
    return require(TORCHVISION[0], "examples").InterpolationMode(plain["interpolation"])
