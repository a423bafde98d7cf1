"""Whole training recipes, from JPEG photos to normalised float batches."""

from __future__ import annotations

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import recipes
from benchmarks.case import OURS, Case, Contender, Target
from benchmarks.image_peers import BATCH, SMALL_BATCH, Epochs, decode_jpeg, through_webdataset
from benchmarks.photos import make_recipe_photos, shard_files

WEBDATASET = "webdataset + DataLoader"
ALBUMENTATIONS = "webdataset + Albumentations"
DALI = "DALI on CPU"


def recipe_loader(make_recipe: Callable[[], Any], folder: Path, cores: int, **options: Any) -> Any:
    import flash_data as fd

    recipe, mix = make_recipe()
    task = fd.vision.Classification(recipe=recipe, mix=mix)
    return fd.Loader(
        fd.WebDataset(shard_files(folder)), BATCH, task=task, num_workers=cores, **{"device": None} | options
    )


def _ours(make_recipe: Callable[[], Any], folder: Path, cores: int) -> Epochs:
    loader = recipe_loader(make_recipe, folder, cores, device="cpu")
    return lambda: (len(images) for images, _ in loader)


def open_with_pillow(data: bytes) -> Any:
    from PIL import Image

    return Image.open(io.BytesIO(data)).convert("RGB")


def _webdataset(make_recipe: Callable[[], Any], decode: Callable, folder: Path, cores: int) -> Epochs:
    """The mix runs in the workers, which is faster on a CPU than in the main process."""
    from torch.utils.data import default_collate

    recipe, mix = make_recipe()

    def load(sample: dict) -> tuple:
        return recipe(decode(sample["jpg"])), int(sample["cls"])

    return through_webdataset(folder, cores, BATCH, load, lambda samples: mix(*default_collate(samples)))


def _our_views(folder: Path, cores: int) -> Epochs:
    import flash_data as fd

    source, task = fd.WebDataset(shard_files(folder)), fd.vision.Views(recipes.dino_recipes())
    loader = fd.Loader(source, SMALL_BATCH, task=task, num_workers=cores, device="cpu")
    return lambda: (len(batch["views"][0]) for batch in loader)


def _views_by(make_views: Callable[[bytes], list[Any]], folder: Path, cores: int) -> Epochs:
    from torch.utils.data import default_collate

    def load(sample: dict) -> tuple:
        first, *others = make_views(sample["jpg"])
        return first, others

    return through_webdataset(folder, cores, SMALL_BATCH, load, default_collate)


def _torchvision_views(decode: Callable, folder: Path, cores: int) -> Epochs:
    from torchvision.transforms import v2

    views = recipes.dino_recipes()
    if decode is open_with_pillow:
        for view in views:
            view.transforms.insert(-2, v2.PILToTensor())

    def make_views(data: bytes) -> list[Any]:
        image = decode(data)
        return [view(image) for view in views]

    return _views_by(make_views, folder, cores)


def _albumentations_views(folder: Path, cores: int) -> Epochs:
    import cv2
    import simplejpeg

    cv2.setNumThreads(0)
    views = recipes.dino_in_albumentations()

    def make_views(data: bytes) -> list[Any]:
        image = simplejpeg.decode_jpeg(data)
        return [view(image=image)["image"] for view in views]

    return _views_by(make_views, folder, cores)


def _dali(make_outputs: Callable[[Any], list[Any]], batch_size: int, folder: Path, cores: int) -> Epochs:
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=batch_size, num_threads=cores, device_id=None, enable_conditionals=True)
    def pipeline() -> tuple:
        jpegs, labels = fn.readers.file(file_root=str(folder / "folder"), random_shuffle=True)
        return *make_outputs(jpegs), labels

    running = pipeline()
    return lambda: (len(running.run()[0]) for _ in range(64))


def _dali_views(jpegs: Any) -> list[Any]:
    from nvidia.dali import fn

    return recipes.dino_in_dali(fn.decoders.image(jpegs, device="cpu"))


def _case(name: str, title: str, contenders: list[Contender], ratio: float, note: str) -> Case:
    peers = [c.name for c in contenders[1:]]
    targets = [Target(peer, ratio if peer.startswith(WEBDATASET) else 1) for peer in peers]
    return Case(
        name, title, "recipe-photos", make_recipe_photos, contenders, targets, note=note, takes_photos=True
    )


CASES = [
    _case(
        "torchvision-recipe",
        "torchvision's ResNet-50 recipe",
        [
            Contender(OURS, partial(_ours, recipes.torchvision_recipe)),
            Contender(WEBDATASET, partial(_webdataset, recipes.torchvision_recipe, decode_jpeg)),
            Contender(DALI, partial(_dali, partial(recipes.policy_in_dali, 176, True), BATCH)),
        ],
        6,
        "A random resized crop to 176, flip, TrivialAugmentWide, normalising, erasing, and MixUp or CutMix, "
        "in batches of 64. webdataset runs the same transform objects. DALI neither erases nor mixes, and "
        "Albumentations has no such policy.",
    ),
    _case(
        "deit-recipe",
        "DeiT's recipe, from timm",
        [
            Contender(OURS, partial(_ours, recipes.deit_recipe)),
            Contender(WEBDATASET, partial(_webdataset, recipes.deit_recipe, open_with_pillow)),
            Contender(DALI, partial(_dali, partial(recipes.policy_in_dali, 224, False), BATCH)),
        ],
        6.5,
        "A bicubic random resized crop to 224, flip, RandAugment, normalising, erasing with noise and "
        "Mixup, in batches of 64. webdataset runs the same transform objects. DALI warps bilinearly, and "
        "neither erases nor mixes.",
    ),
    _case(
        "dino-recipe",
        "DINO's 2 + 8 views",
        [
            Contender(OURS, _our_views),
            Contender(WEBDATASET, partial(_torchvision_views, decode_jpeg)),
            Contender(f"{WEBDATASET}, on PIL images", partial(_torchvision_views, open_with_pillow)),
            Contender(ALBUMENTATIONS, _albumentations_views),
            Contender(DALI, partial(_dali, _dali_views, SMALL_BATCH)),
        ],
        6,
        "Two views of 224 and eight of 96, each with a bicubic crop, flip, colour jitter, grey, blur, "
        "solarize and normalising, in batches of 16. A sample is one photo with its ten views. "
        "Albumentations resizes without antialiasing. DALI jitters with one matrix and does not solarize.",
    ),
]
