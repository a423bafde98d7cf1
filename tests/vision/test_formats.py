"""Every image that Pillow reads gives Pillow's pixels: under every Task, recipe, stage and decoder."""

import sys

import albumentations as A
import numpy as np
import pytest
import timm.data
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

import flash_data as fd
from flash_data.codecs import images
from flash_data.vision import Classification, Detection, Letterbox, Mosaic, Segmentation, Views
from tests.vision.formats import files, in_pillow, png
from tests.vision.pictures import difference, encode, photo

BICUBIC, NEAREST = v1.InterpolationMode.BICUBIC, v1.InterpolationMode.NEAREST
CROP = v2.RandomResizedCrop(12)
# Small results, so that decoders shrink. Random crops make them stop early.
TASKS = {
    "classification": Classification(12, color=True),
    "classification, max_side": Classification(12, max_side=20),
    "v1": Classification(recipe=[v1.Resize(16, BICUBIC), v1.RandomCrop(12), v1.ToTensor()]),
    "mostly padding": Classification(recipe=v2.RandomCrop(12, padding=90)),
    "v2, repeated": Classification(recipe=CROP, repeats=2),
    "timm": Classification(
        recipe=timm.data.create_transform(12, True, color_jitter=0, mean=(0,) * 3, std=(1,) * 3)
    ),
    "albumentations": Classification(recipe=A.Compose([A.Resize(12, 12)])),
    "detection": Detection(16),
    "detection, mosaic": Detection(recipe=[Mosaic(12), v2.CenterCrop(12)], eval_recipe=Letterbox(12)),
    "segmentation": Segmentation(12),
    "views": Views([CROP, [v2.CenterCrop(9), v2.Resize(5, NEAREST), v2.PILToTensor()]]),
}


@pytest.fixture(params=["c", "c without imagecodecs", "pillow", "pillow without imagecodecs"])
def decoder(request, monkeypatch):
    if request.param.startswith("pillow"):
        monkeypatch.setattr(images, "_native", None)
        monkeypatch.setattr(images, "_why_not", "a test has hidden it")
    if "without" in request.param:
        monkeypatch.setattr(images, "_imagecodecs", lambda: None)


def sample_of(image, size):
    objects = {"boxes": [[0, 0, *size]], "labels": [1]}
    return {"image": image, "label": 0, "mask": np.zeros(size[::-1], np.uint8), **objects}


def pixels_of(samples, task, **options):
    """[B, levels]"""
    with fd.Loader(
        samples, len(samples), task=task, shuffle=False, num_workers=0, device="cpu", **options
    ) as loader:
        (batch,) = loader
    views = batch["views"] if isinstance(batch, dict) else [batch[0]]
    return torch.cat([view.flatten(1) for view in views], 1) * 255


def too_far_apart(ours, theirs, most):
    apart = (ours - theirs).abs().mean(1).view(-1, len(files())).amax(0).tolist()
    return {name: round(levels, 1) for name, levels in zip(files(), apart, strict=True) if levels > most}


@pytest.fixture(scope="module")
def samples():
    """As files, and as Pillow decodes them."""
    decoded = list(map(in_pillow, files().values()))
    pairs = zip(files().values(), decoded, strict=True)
    encoded = [sample_of(fd.EncodedImage(memoryview(data), exif=False), image.size) for data, image in pairs]
    return encoded, [sample_of(image, image.size) for image in decoded]


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.parametrize("decoder", ["c", "pillow without imagecodecs"], indirect=True)
def test_every_format_under_every_task(samples, decoder, name):
    for train in (True, False):
        ours, theirs = (pixels_of(given, TASKS[name], train=train) for given in samples)
        assert not too_far_apart(ours, theirs, 3)


@pytest.mark.parametrize("cache", [None, "memory"])
@pytest.mark.parametrize("exif", [False, True])
def test_every_format_whole_and_cached(decoder, exif, cache):
    encoded = [{"image": fd.EncodedImage(data, exif=exif), "label": 0} for data in files().values()]
    expected = [in_pillow(data, exif) for data in files().values()]
    whole = fd.as_source(encoded).map(lambda sample: {"image": sample["image"].decode()})
    with fd.Loader(whole, 1, train=False, num_workers=0, cache=cache) as loader:
        found = [batch["image"][0].permute(1, 2, 0) for batch in loader]
    assert not [
        n for n, ours, own in zip(files(), found, expected, strict=True) if not np.array_equal(ours, own)
    ]

    steps = v1.Compose([v1.Resize(20), v1.CenterCrop(16), v1.ToTensor()])
    ours = pixels_of(encoded, Classification(recipe=steps), cache=cache)
    assert not too_far_apart(ours, torch.stack([steps(image).flatten() for image in expected]) * 255, 2)


@pytest.mark.parametrize("name", ["baseline", "restarts", "cmyk", "rgb-coded", "sampled-4x1"])
@pytest.mark.parametrize("end", [b"", b"\xff\xd9", bytes(9000)], ids=["nothing", "an end marker", "zeros"])
def test_a_cut_jpeg_is_refused_whatever_follows(decoder, name, end):
    data = files()[name]
    with pytest.raises(fd.DataError, match="cut short"):
        fd.EncodedImage(data[: len(data) * 3 // 4] + end).decode()


@pytest.mark.parametrize("size", [(40_000, 2), (2, 40_000)])
def test_a_thin_image_keeps_its_levels_when_it_is_stretched(decoder, size):
    image = photo(40, 40).resize(size)
    assert (
        difference(images.resize(encode(image, "PNG"), 4, 4), image.resize((4, 4), Image.BILINEAR)).max() <= 2
    )


ENLARGING = {
    "native": {"recipe": v2.Resize(256)},
    "native, then edited": {"recipe": [v2.Resize(256), v2.ColorJitter(0.1), v2.CenterCrop(224)]},
    "as written": {
        "recipe": [v1.Resize(256, v1.InterpolationMode.LANCZOS), v1.CenterCrop(224), v1.ToTensor()]
    },
    "albumentations": {"recipe": A.Compose([A.SmallestMaxSize(256), A.CenterCrop(224, 224)])},
    "random size": {"recipe": v2.RandomShortestSize(256)},
}


def check_what_outgrows_the_limits():
    good, side = encode(photo()), 2_000_000
    thin = [encode(Image.new("L", size), "PNG") for size in ((60_000, 1), (1, 60_000))]
    declared = [png(*size, 8, 2, []) for size in ((side, 1), (1, side), (60_000, 60_000))]
    samples = [sample_of(fd.EncodedImage(data), (1, 1)) for data in (good, *thin, *declared)]
    tasks = [Classification(**options) for options in ENLARGING.values()]
    for task in (*tasks, Detection(recipe=v2.Resize(256)), Views([v2.Resize(256)])):
        with fd.Loader(samples, 6, task=task, num_workers=0, device="cpu", on_error="skip") as loader:
            assert len(list(loader)) == 1
            assert [str(error).count("limit of 170,000,000") for error in loader.skipped] == [1] * 5

    grey = [sample_of(fd.EncodedImage(encode(Image.new("L", (60_000, 1), 99), "PNG")), (1, 1))]
    for steps in ([v2.Resize(256), v2.CenterCrop(224)], v2.RandomResizedCrop(224)):
        assert (pixels_of(grey, Classification(recipe=steps), train=False).round() == 99).all()
    assert pixels_of(grey, Classification(recipe=v2.Resize((256,), max_size=60_000))).shape == (1, 180_000)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_what_outgrows_the_limits_is_skipped_before_it_is_allocated():
    resource = pytest.importorskip("resource")
    with open("/proc/self/statm") as file:
        used = int(file.read().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30), before[1]))
    try:
        check_what_outgrows_the_limits()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
