"""How torchvision and Albumentations each take an image and its targets."""

from __future__ import annotations

import copy
import math
import re
import threading
import warnings
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image

from flash_data.augment.choice import parts_of, steps_of
from flash_data.augment.objects import as_boxes, as_integers, from_xyxy, to_xyxy
from flash_data.augment.pictures import too_enlarged
from flash_data.augment.translate import TIMM, V1, V2
from flash_data.codecs.images_pillow import MAX_PIXELS
from flash_data.errors import DataError
from flash_data.support.optional import comes_from, require

# torchvision's box filters drop only boxes, masks and labels, so the rest travels in a label's high bits.
_TAG_SHIFT = 40
_LIBRARIES = {
    "albumentations": ("albumentations", "albumentations.pytorch"),
    "v2": (V2,),
    "v1": (V1, *TIMM),
}
_FROM_PIL = frozenset({"ToTensor", "PILToTensor", "MaybeToTensor", "MaybePILToTensor", "ToNumpy"})
_TENSORS_ONLY = frozenset(
    {"ToPILImage", "Normalize", "ConvertImageDtype", "RandomErasing", "LinearTransformation"}
)
_LEAVE_IN_PLACE = {
    *_FROM_PIL,
    *_TENSORS_ONLY,
    *("ToImage", "ToDtype", "ToPureTensor", "RGB", "Identity"),
    *("ColorJitter", "RandomPhotometricDistort", "RandomChannelPermutation", "Grayscale", "RandomGrayscale"),
    *("RandomInvert", "RandomPosterize", "RandomSolarize", "RandomAutocontrast", "RandomEqualize"),
    *("GaussianBlur", "RandomAdjustSharpness", "GaussianNoise", "JPEG"),
}
_TO_TENSOR = _FROM_PIL | {"ToImage", "ToTensorV2"}
_GEOMETRY = re.compile("Flip|Crop|Resize|Size|Scale|Pad|Zoom|Rotat|Affine|Perspective|Transpose|D4")
_THIN = 16  # times as long as wide; other images are spared the check
_local = threading.local()


@dataclass
class Carried:
    """What goes through a transform with the image.

    Attributes:
        photos: Other photos of its size, by name, in the image's own form.
        masks: [n, H, W].
        points: [n, K, 2].
        maps: [H, W] or [C, H, W], by name.
        probes: [k, 2]. They come back as None if the transform could not move them.
        rows: In a result with points, the given boxes that are left.
    """

    photos: dict[str, Any] = field(default_factory=dict)
    boxes: np.ndarray | None = None
    labels: np.ndarray | None = None
    iscrowd: np.ndarray | None = None
    masks: np.ndarray | None = None
    points: np.ndarray | None = None
    maps: dict[str, np.ndarray] = field(default_factory=dict)
    probes: np.ndarray | None = None
    rows: np.ndarray | None = None


def name_of(step: Any) -> str:
    return str(getattr(step, "__name__", type(step).__name__))


def library_of(transform: Any) -> str | None:
    """One of "albumentations", "v2" and "v1" (torchvision's, and timm's), or None for any other callable."""
    return next((name for name, modules in _LIBRARIES.items() if comes_from(transform, *modules)), None)


def is_stock_step(step: Any) -> bool:
    is_offered = any(comes_from(step, *modules, exactly=True) for modules in _LIBRARIES.values())
    return is_offered and type(step).__name__ not in ("Lambda", "function")


def has_no_own_code(transform: Any) -> bool:
    return is_stock_step(transform) and all(map(is_stock_step, steps_of(transform)))


def hides_scale(step: Any) -> bool:
    """Whether it is the user's own, or normalises each image by its own values."""
    return not is_stock_step(step) or getattr(step, "normalization", "standard") != "standard"


def moving_step(transform: Any) -> str | None:
    """The name of a step that may move pixels."""
    for step in steps_of(transform):
        name = type(step).__name__
        if library_of(step) == "albumentations":
            if hasattr(step, "apply_to_bboxes"):
                return name
        elif name not in _LEAVE_IN_PLACE:
            return name
    return None


def only_moves_whole_pixels(transform: Any) -> bool:
    """Whether it does the same to a photo as to a map of colours."""
    names = (type(step).__name__ for step in steps_of(transform))
    return all(re.fullmatch("(Random)?(Horizontal|Vertical)Flip|(Random|Center)Crop", name) for name in names)


def only_moves(transform: Any) -> bool:
    """Whether no step of it needs to know which level is white."""
    return all(_GEOMETRY.search(type(step).__name__) for step in steps_of(transform))


def converts(transform: Any) -> bool:
    """Whether a step of it says which form its result is to have."""
    return any(type(step).__name__ in _TO_TENSOR | {"ToPILImage"} for step in steps_of(transform))


def check_thin_image(transform: Any, width: int, height: int) -> None:
    """Refuses an image that the first resize would take past the limit, by setting its shorter side."""
    short, long = sorted((width, height))
    if long <= _THIN * short:
        return
    for step in steps_of(transform):
        name = type(step).__name__ if is_stock_step(step) else ""
        if name == "SmallestMaxSize":
            sides = step.max_size or [side for side in step.max_size_hw if side]
        elif name == "RandomResize":
            sides = step.max_size
        elif name == "ResizeKeepRatio" and not step.longest:
            sides = step.size
        elif name == "RandomShortestSize" and step.max_size is None:
            sides = step.min_size
        elif name == "Resize" and getattr(step, "max_size", 0) is None and np.size(step.size) == 1:
            sides = step.size
        elif re.search("Resize|Size|Crop|ScaleJitter", name):
            return
        else:
            continue
        factor = float(np.max(sides)) / short
        if factor > 1 and width * height * factor**2 > MAX_PIXELS:
            raise too_enlarged(round(width * factor), round(height * factor))
        return


def wants_pil(transform: Any) -> bool | None:
    """Whether its first step would get a PIL image in a Compose, and not a tensor. None if no step tells."""
    steps = list(steps_of(transform))
    has_own_step = False
    for step in steps:
        name = name_of(step)
        if name in _FROM_PIL or name in ("to_tensor", "pil_to_tensor"):
            return True
        if name in _TENSORS_ONLY:  # a step of the user's before it may be what makes the tensor
            return None if has_own_step else False
        if name == "ToImage":  # which takes both, and the libraries' own steps before it do too
            return has_own_step
        has_own_step = has_own_step or not is_stock_step(step)
    if any(comes_from(step, *TIMM) for step in steps):
        return True
    if has_own_step:
        return None
    return bool(steps) and all(library_of(step) == "v1" for step in steps)


def torchvision(transform: Any, image: Image.Image | torch.Tensor, given: Carried) -> tuple[Any, Carried]:
    """Calls `transform(image)`, `transform(image, label map)` or `transform(image, dict of targets)`."""
    if {type(step).__name__ for step in steps_of(transform)} & {"SanitizeKeyPoints", "ClampKeyPoints"}:
        if given.points is not None:
            raise TypeError(
                "Leave out SanitizeKeyPoints and ClampKeyPoints: points outside become invisible."
            )
        given = replace(given, probes=None)
    if given.boxes is None and not given.maps and not given.photos and given.probes is None:
        return _plain(transform(image)), Carried()
    tv = require("torchvision.tv_tensors", "examples")

    def typed(photo: Any) -> Any:
        return tv.Image(photo) if isinstance(photo, torch.Tensor) else photo

    canvas = _canvas(image)
    image = typed(image)
    target = {name: tv.Mask(torch.from_numpy(planes)) for name, planes in given.maps.items()}
    if given.boxes is None and len(target) == 1 and not given.photos:
        image, planes = transform(image, *target.values())
        return _plain(image), Carried(maps=dict.fromkeys(target, np.ascontiguousarray(planes)))

    target |= {name: typed(photo) for name, photo in given.photos.items()}
    if given.boxes is not None and given.labels is not None:
        tags = np.array(given.iscrowd != 0, np.int64)
        if given.points is not None:
            tags += 2 * np.arange(len(tags))  # each box's row
        target["boxes"] = tv.BoundingBoxes(given.boxes, format="XYXY", canvas_size=canvas)
        target["labels"] = torch.from_numpy(given.labels + (tags << _TAG_SHIFT))
    if given.masks is not None:
        target["masks"] = tv.Mask(torch.from_numpy(given.masks))
    for name, points in (("keypoints", given.points), ("probes", given.probes)):
        if points is not None and hasattr(tv, "KeyPoints"):
            target[name] = tv.KeyPoints(torch.tensor(points, dtype=torch.float32), canvas_size=canvas)
        elif points is not None and name == "keypoints":
            raise TypeError("This torchvision cannot move keypoints. Install 0.23 or later.")
    image, target = transform(image, target)

    moved = Carried(maps={name: np.ascontiguousarray(target[name]) for name in given.maps})
    moved.photos = {name: _plain(target[name]) for name in given.photos}
    probed_canvas = tuple(getattr(target.get("probes"), "canvas_size", ()))
    if probed_canvas == _canvas(image):  # or a step has passed them by
        moved.probes = target["probes"].numpy().astype(np.float64)
    if given.boxes is not None:
        moved.boxes = as_boxes(target["boxes"])
        labels = as_integers(target["labels"], "labels", len(moved.boxes))
        tags = (labels + (1 << _TAG_SHIFT - 1)) >> _TAG_SHIFT
        moved.labels, moved.iscrowd = labels - (tags << _TAG_SHIFT), tags & 1
        if given.points is not None:
            moved.rows = tags >> 1
            points = np.asarray(target["keypoints"])
            moved.points = points[moved.rows] if len(points) == len(given.points) else points
    if given.masks is not None:
        moved.masks = np.ascontiguousarray(target["masks"])
    return _plain(image), moved


def box_params(transform: Any) -> Any:
    processor = getattr(transform, "processors", {}).get("bboxes")
    return None if processor is None else processor.params


def albumentations(
    transform: Any, array: np.ndarray, given: Carried, rng: np.random.Generator | None
) -> tuple[Any, Carried]:
    """Calls it on [H, W, C] and the targets, in the formats that it has been set up for."""
    stacks = given.maps if given.masks is None else {**given.maps, "masks": given.masks}
    every_plane = (plane for stack in stacks.values() for plane in stack.reshape(-1, *array.shape[:2]))
    planes = {f"mask{number or ''}": plane for number, plane in enumerate(every_plane)}
    photos = {f"photo{number}": photo for number, photo in enumerate(given.photos.values())}
    added = dict.fromkeys(list(planes)[1:], "mask") | dict.fromkeys(photos, "image")
    arguments: dict[str, Any] = {"image": array, **planes, **photos}
    params = box_params(transform)
    if params is not None:
        form, unit = _box_format(params, array)
        boxes = np.zeros((0, 4)) if given.boxes is None else given.boxes
        arguments["bboxes"] = _numbered(from_xyxy(boxes / unit, form))
        labels = [] if given.labels is None else given.labels.tolist()
        arguments |= dict.fromkeys(params.label_fields or (), labels)
        if given.points is not None or (given.probes is not None and _probes_cheaply(transform)):
            parts = [part.reshape(-1, 2) for part in (given.probes, given.points) if part is not None]
            arguments["keypoints"] = _numbered(np.concatenate(parts))

    result = _called(transform, arguments, added, rng)

    image = result["image"]
    pixels = image.movedim(0, -1) if isinstance(image, torch.Tensor) else image
    moved_planes = (np.asarray(result[name]) for name in planes)
    moved_stacks = {}
    for name, stack in stacks.items():
        found = np.array(list(islice(moved_planes, math.prod(stack.shape[:-2]))), stack.dtype)
        moved_stacks[name] = found.reshape(*stack.shape[:-2], *pixels.shape[:2])
    moved = replace(given, maps={name: moved_stacks[name] for name in given.maps}, probes=None)
    moved.photos = {name: result[sent_as] for name, sent_as in zip(given.photos, photos, strict=True)}
    if "keypoints" in arguments:
        numbered = np.asarray(result["keypoints"], np.float64).reshape(-1, 3)
        points = np.full((len(arguments["keypoints"]), 2), np.nan)
        points[numbered[:, 2].astype(np.int64)] = numbered[:, :2]
        moved.probes, points = np.split(points, [0 if given.probes is None else len(given.probes)])
        moved.points = None if given.points is None else points.reshape(given.points.shape)
    kept = np.arange(0 if given.boxes is None else len(given.boxes))
    if params is not None and given.labels is not None and given.iscrowd is not None:
        rows = np.asarray(result["bboxes"], np.float32).reshape(-1, 5)
        kept = rows[:, 4].astype(np.int64)
        if len(set(kept.tolist())) < len(kept) and (given.masks is not None or given.points is not None):
            cause = "the transform has copied objects, and their masks or keypoints cannot be told apart"
            raise DataError(cause, fix="pad with border_mode=cv2.BORDER_CONSTANT")
        form, unit = _box_format(params, pixels)
        moved.boxes = to_xyxy(rows[:, :4], form) * unit
        moved.labels, moved.iscrowd = given.labels[kept], given.iscrowd[kept]
    moved.masks = None if given.masks is None else moved_stacks["masks"][kept]
    moved.points = None if moved.points is None else moved.points[kept]
    moved.rows = kept
    return image, moved


def _box_format(params: Any, pixels: np.ndarray | torch.Tensor) -> tuple[str, np.ndarray]:
    """Our name for it, and for an image [H, W, C] the pixels that 1 stands for in each coordinate."""
    name = getattr(params, "coord_format", None) or params.format
    height, width = pixels.shape[:2] if name in ("yolo", "albumentations") else (1, 1)
    return {"coco": "xywh", "yolo": "cxcywh"}.get(name, "xyxy"), np.array([width, height] * 2, np.float32)


def _called(
    transform: Any, arguments: dict[str, Any], added: dict[str, str], rng: np.random.Generator | None
) -> dict[str, Any]:
    """The result of this thread's copy, which is told the kinds of the `added` targets."""
    moves_points = "keypoints" in arguments
    reflects = moves_points and any(getattr(step, "border_mode", 0) for step in steps_of(transform))
    if rng is None and reflects:
        rng = np.random.default_rng(_own_copy(transform, True, False).py_random.getrandbits(64))
    seed = None if rng is None else int(rng.integers(1 << 32))

    def call(constant_border: bool) -> dict[str, Any]:
        own = _own_copy(transform, moves_points, constant_border)
        if added:
            own.add_targets(added)
        if seed is not None and hasattr(own, "set_random_seed"):
            own.set_random_seed(seed)
        return own(**arguments)

    result = call(False)
    if reflects:  # it has added mirror images of the points, and nothing tells which those are
        result["keypoints"] = call(True)["keypoints"]
    return result


def _probes_cheaply(transform: Any) -> bool:
    """Distortions have no way back that could be noted, and take long to move a point."""
    return type(transform).__name__ == "Compose" and all(
        not hasattr(step, "keypoint_remapping_method") and "keypoints" in step.targets
        for step in steps_of(transform)
        if hasattr(step, "apply_to_bboxes")
    )


def _own_copy(transform: Any, moves_points: bool, constant_border: bool) -> Any:
    """Albumentations keeps its generator and parameters in the transform, so threads cannot share one."""
    copies = vars(_local).setdefault("copies", {})
    key = id(transform), moves_points, constant_border
    settings = _settings(transform)
    if key not in copies or list(map(id, copies[key][0])) != list(map(id, settings)):  # the user changed it
        if len(copies) > 16:
            copies.clear()
        own = copy.deepcopy(transform)
        for step in steps_of(own) if constant_border else ():
            step.border_mode = 0
        if moves_points or "keypoints" in getattr(own, "processors", {}):
            library = require("albumentations", "examples")
            points = library.KeypointParams("xy", remove_invisible=False) if moves_points else None
            with warnings.catch_warnings(action="ignore"):  # that no step moves points
                own = library.Compose(own.transforms, box_params(own), points, p=own.p, seed=own.seed)
        copies[key] = settings, own
    return copies[key][1]


def _settings(transform: Any) -> list[Any]:
    """It, its steps, and their options."""
    options = [value for name, value in vars(transform).items() if "random" not in name and name != "seed"]
    return [transform, *options, *(value for part in parts_of(transform) or () for value in _settings(part))]


def _numbered(rows: np.ndarray) -> np.ndarray:
    return np.column_stack([rows, np.arange(len(rows))]).astype(np.float32)


def _canvas(image: Any) -> tuple[int, ...]:
    return (image.height, image.width) if isinstance(image, Image.Image) else tuple(image.shape[-2:])


def _plain(image: Any) -> Any:
    return image.as_subclass(torch.Tensor) if isinstance(image, torch.Tensor) else image
