"""A sample's values depend neither on its batch-mates, nor on the cache, nor on the executor.

Each case is loaded one sample at a time, without a cache or workers. Every other way must give those values.
Steps that join samples are left out, and padding to a batch's largest is cut off.
"""

import random
from collections.abc import Mapping

import albumentations as A
import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms import v2

import flash_data as fd
from examples.toy_events import write_digits, write_moving_shapes
from examples.toy_robot import write_reaching
from tests.support.shards import write_shards
from tests.vision.pictures import encode, photo, scene

COUNT = 7
ROUNDING = 2e-6  # levels that are stacked with floats are divided by 255 before they are normalised
FLOATS = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5, 0.4, 0.3], [0.2, 0.3, 0.4])]


def files():
    """Of many sizes, formats, bands and depths."""
    pictures = [photo(50 + 9 * n, 70 - 5 * n, n) for n in range(COUNT)]
    deep = Image.fromarray(np.asarray(pictures[3])[..., 0].astype(np.uint16) * 257)
    return [
        encode(pictures[0]),
        encode(pictures[1].convert("L")),
        encode(pictures[2].convert("RGBA"), "PNG"),
        encode(deep, "PNG"),
        encode(pictures[4].convert("P"), "PNG"),
        encode(pictures[5], progressive=True),
        encode(pictures[6], "WEBP"),
    ]


def decoded():
    """In every form that a data set may give them."""
    pixels = [np.array(photo(50 + 9 * n, 70 - 5 * n, n)) for n in range(COUNT)]
    planes = [torch.from_numpy(each).permute(2, 0, 1) for each in pixels]
    grey, dark = pixels[2][..., 0], planes[5] / 100_000
    large = fd.EncodedImage(encode(photo(400, 300)))
    return [Image.fromarray(pixels[0]), pixels[1], grey, large, planes[4] / 255, dark, planes[6][:1]]


def objects(number):
    """Every fourth has none."""
    image, boxes, labels = scene(number)
    outlines = [[[left, top, right, top, right, bottom]] for left, top, right, bottom in boxes]
    points = [[[left + 2, top + 2, 2]] for left, top, _, _ in boxes]
    targets = {"boxes": boxes, "labels": labels, "masks": outlines, "keypoints": points}
    return image.convert("L") if number == 2 else image, targets


def label_map(number):
    image = scene(number)[0]
    classes = np.asarray(image)[..., 0] // 100
    return image, classes.astype(np.uint16) * 300 if number == 3 else classes


class Noisy(torch.utils.data.Dataset):
    """It reads from a source of ours, and then draws from the global generators."""

    def __init__(self, count):
        self.inner = fd.as_source(range(count)).map(float)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return {"x": np.array([self.inner[index], torch.rand(()), np.random.rand(), random.random()])}


def add_noise(sample):
    return {**sample, "noise": torch.rand(2)}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root, images = tmp_path_factory.mktemp("sources"), files()
    for number, data in enumerate(images):
        path = root / "folder" / "ab"[number > 3] / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    photos = write_shards(root / "photos", [4, 3], lambda n: {"jpg": images[n], "cls": n})
    scenes = [(encode(image), targets) for image, targets in map(objects, range(COUNT))]
    boxes = write_shards(root / "boxes", [3, 4], lambda n: {"jpg": scenes[n][0], "json": scenes[n][1]})
    maps = [(encode(a), encode(Image.fromarray(b), "PNG")) for a, b in map(label_map, range(COUNT))]
    masks = write_shards(root / "maps", [5, 2], lambda n: {"jpg": maps[n][0], "seg.png": maps[n][1]})
    for name, source in {"photos": root / "folder", "boxes": boxes}.items():
        fd.pack.DatasetWriter(root / f"{name}.pack", progress=False, num_workers=0).from_source(source)
    table = pa.table({"image": [{"bytes": data, "path": None} for data in images], "label": range(COUNT)})
    write_digits(root / "digits", COUNT)
    write_moving_shapes(root / "traffic", 1, seconds=1)
    write_reaching(root / "robot", episodes=1)
    window = {"observation.image": [-0.1, 0.0], "observation.state": [0.0], "action": [0.0, 0.1]}
    return {
        "tar": lambda: fd.WebDataset(photos),
        "folder": lambda: fd.as_source(root / "folder"),
        "list": lambda: fd.as_source(list(zip(decoded(), range(COUNT), strict=True))),
        "pack": lambda: fd.as_source(root / "photos.pack"),
        "table": lambda: fd.Table(table),
        "large JPEGs": lambda: fd.as_source(
            [(fd.EncodedImage(encode(photo(60 * n, 50 * n, n))), n) for n in (1, 8, 3, 5)]
        ),
        "numbers": lambda: fd.Table(pa.table({"n": range(COUNT), "x": [[0.5] * n for n in range(COUNT)]})),
        "tar of boxes": lambda: fd.WebDataset(boxes),
        "list of boxes": lambda: fd.as_source(list(map(objects, range(COUNT)))),
        "pack of boxes": lambda: fd.as_source(root / "boxes.pack"),
        "tar of maps": lambda: fd.WebDataset(masks),
        "list of maps": lambda: fd.as_source(list(map(label_map, range(COUNT)))),
        "recordings": lambda: fd.events.Recordings(root / "digits", sensor_size=(34, 34, 2)),
        "slices": lambda: fd.events.Sliced(root / "traffic", fd.events.SliceByTime(150_000, start_time=0)),
        "robot": lambda: fd.episodes.LeRobot(root / "robot", delta_timestamps=window),
        "random data set": lambda: fd.as_source(Noisy(COUNT)).map(add_noise),
        "random mix": lambda: fd.Mix([Noisy(2), fd.Mix([Noisy(2), Noisy(3)]).map(dict)]).map(add_noise),
    }


def with_own_steps(kind, *arguments, **options):
    class Own(kind):
        def prepare(self, sample):
            return super().prepare(sample)

        def augment(self, sample, rng):
            return super().augment(sample, np.random.default_rng(rng.integers(100)))

        def finish(self, sample):
            return super().finish(sample)

    return Own(*arguments, **options)


def sometimes_mirror(image):
    return ImageOps.mirror(image) if random.random() < 0.5 else image


def albumentations(**options):
    steps = [A.Resize(24, 32), A.HorizontalFlip(), A.RandomBrightnessContrast(), A.Normalize()]
    return A.Compose(steps, **options)


def case(name, task, on, *, pads=False, draws_globally=False, marks=(), **options):
    """On threads, draws from the global generators are promised nothing."""
    values = pads, draws_globally, options
    return [pytest.param(task, source, *values, id=f"{name}, {source}", marks=marks) for source in on]


V, E, P = fd.vision, fd.events, fd.episodes
PHOTOS = "tar", "folder", "list", "pack", "table"
BOXES = "tar of boxes", "list of boxes", "pack of boxes"
MAPS = "tar of maps", "list of maps"
CROP = v2.RandomResizedCrop(24)
NATIVE = [CROP, v2.RandomHorizontalFlip(), v2.TrivialAugmentWide(), *FLOATS, v2.RandomErasing()]
RESIZED = [
    v2.Resize(30),
    v2.RandomCrop(24, padding=3),
    v2.RandomAffine(0, (0.1, 0.1), (0.8, 1.2)),
    v2.RandAugment(),
]
CHOICES = [
    v2.RandomApply([v2.Pad(3, fill=50), v2.Resize(40)]),
    v2.RandomOrder([v2.RandomVerticalFlip(), v2.RandomChoice([CROP, v2.RandomRotation(20)])]),
    v2.Resize((24, 24)),
]
WRITTEN = [CROP, v2.RandomPerspective(p=0.7), v2.ColorJitter(0.3), *FLOATS]
OWN = [CROP, sometimes_mirror, v2.PILToTensor(), *FLOATS]
SSD = [v2.RandomPhotometricDistort(), v2.RandomZoomOut(), v2.RandomIoUCrop(), v2.Resize((48, 40))]
MOVING = [v2.Resize((48, 40)), v2.RandomRotation(20), v2.RandomPerspective(p=0.7)]
WITH_OBJECTS = {"bbox_params": A.BboxParams("pascal_voc"), "keypoint_params": A.KeypointParams("xy")}
CENTRE = [v2.Resize(28), v2.CenterCrop(24), *FLOATS]
FRAMES, HISTOGRAM = E.ToFrame(n_time_bins=2), E.ToStackedHistogram(n_time_bins=2)
SHAKEN = [E.RandomFlipLR(), E.DropEvent(0.2), E.SpatialJitter()]
CASES = [
    *case("no Task", list, PHOTOS),
    *case("no Task", None, ["numbers"]),
    *case("no Task", None, ["random data set", "random mix"], draws_globally=True),
    *case("augment=", None, ["numbers"], augment=lambda sample, rng: {**sample, "r": rng.random()}),
    *case("Classification", V.Classification(24, color=True), [*PHOTOS, "large JPEGs"]),
    *case("Classification, resized", V.Classification(recipe=RESIZED), ["tar", "list", "large JPEGs"]),
    *case(
        "Classification, choices", V.Classification(recipe=CHOICES, eval_recipe=CENTRE[:2]), ["large JPEGs"]
    ),
    *case("Classification, max_side", V.Classification(24, max_side=40), ["tar", "list"]),
    *case("Classification, native", V.Classification(recipe=NATIVE), PHOTOS),
    *case("Classification, written", V.Classification(recipe=WRITTEN), PHOTOS[:3], draws_globally=True),
    *case("Classification, A", V.Classification(recipe=albumentations()), PHOTOS[2:]),
    *case(
        "Classification, function",
        V.Classification(recipe=OWN, eval_recipe=CENTRE),
        PHOTOS[::2],
        draws_globally=True,
    ),
    *case("Classification, own steps", with_own_steps(V.Classification, 24), PHOTOS[::2]),
    *case(
        "Classification, augment=",
        V.Classification(24),
        PHOTOS[1:3],
        draws_globally=True,
        augment=v2.RandomInvert(),
    ),
    *case("Views", V.Views([NATIVE, [v2.RandomResizedCrop(12), v2.GaussianBlur(3), *FLOATS]]), PHOTOS[::2]),
    *case("Views, written", V.Views([NATIVE, WRITTEN]), ["pack"], draws_globally=True),
    *case("Detection", V.Detection(48), BOXES),
    *case("Detection, padded", V.Detection(None, layout="padded"), BOXES[:1], pads=True),
    *case("Detection, detr", V.Detection(48, layout="detr", keep_ratio=True), BOXES[1:2]),
    *case("Detection, yolo", V.Detection(48, layout="yolo", keep_ratio=True), BOXES[:2]),
    *case("Detection, native", V.Detection(recipe=SSD), BOXES[:2]),
    *case("Detection, written", V.Detection(recipe=MOVING), BOXES[1:], draws_globally=True),
    *case("Detection, A", V.Detection(recipe=albumentations(**WITH_OBJECTS)), BOXES[:2]),
    *case("Detection, own steps", with_own_steps(V.Detection, 48), BOXES[:2]),
    *case("Segmentation", V.Segmentation(40, color=True), MAPS),
    *case("Segmentation, own size", V.Segmentation(None, crop=False), MAPS[:1], pads=True),
    *case("Segmentation, written", V.Segmentation(recipe=MOVING), MAPS[1:], draws_globally=True),
    *case("Segmentation, A", V.Segmentation(recipe=albumentations()), MAPS[:1]),
    *case("Segmentation, own steps", with_own_steps(V.Segmentation, 40), MAPS[:1]),
    *case(
        "events", E.Classification(FRAMES, transform=E.Denoise(10_000), augment_events=SHAKEN), ["recordings"]
    ),
    *case(
        "events by time",
        E.Classification(E.ToFrame(time_window=40_000), augment_frames=E.RandomRotation(10)),
        ["recordings"],
        pads=True,
    ),
    *case(
        "events, native",
        E.Classification(
            E.ToVoxelGrid(n_time_bins=2), augment_frames=[v2.RandomCrop(30), v2.RandomHorizontalFlip()]
        ),
        ["recordings"],
    ),
    *case(
        "events, written",
        E.Classification(FRAMES, augment_frames=v2.RandomPerspective()),
        ["recordings"],
        draws_globally=True,
    ),
    *case(
        "events, own steps", with_own_steps(E.Classification, FRAMES, augment_events=SHAKEN), ["recordings"]
    ),
    *case(
        "events.Detection",
        E.Detection(HISTOGRAM, augment_events=E.RandomFlipLR(), augment_frames=E.RandomFrameCrop(40)),
        ["slices"],
    ),
    *case("Policy", P.Policy(crop=0.9, color=0.2, normalize={"action": "mean_std"}), ["robot"]),
    *case("Policy, native", P.Policy(recipe=[CROP, v2.ColorJitter(0.3)], eval_recipe=CENTRE[:2]), ["robot"]),
    *case("Policy, written", P.Policy(recipe=[v2.RandomPerspective()]), ["robot"], draws_globally=True),
    *case("Policy, A", P.Policy(recipe=[A.HorizontalFlip()]), ["robot"], draws_globally=True),
    *case("Policy, own steps", with_own_steps(P.Policy, crop=0.9), ["robot"]),
]


def row_of(batch, row):
    """One sample's part of a batch in any layout."""
    if isinstance(batch, tuple):
        return [row_of(part, row) for part in batch]
    if not isinstance(batch, Mapping):
        return batch[row]
    if "views" in batch:
        return [view[row] for view in batch["views"]]
    if "batch_idx" in batch:  # Ultralytics' objects lie end to end
        own = batch["batch_idx"] == row
        picks = {"cls": own, "bboxes": own, "iscrowd": own, "keypoints": own}
        return {name: part[picks.get(name, row)] for name, part in batch.items() if name != "batch_idx"}
    return {name: row_of(part, row) for name, part in batch.items()}


def length_of(batch):
    if isinstance(batch, tuple):
        return len(batch[0])
    return len(batch.get("views", list(batch.values()))[0]) if isinstance(batch, Mapping) else len(batch)


def rows_of(loader, count):
    rows = []
    for batch in loader:
        rows += [row_of(batch, row) for row in range(length_of(batch))]
        if len(rows) >= count:
            break
    return rows[:count]


def differences(found, alone, pads, path):
    if isinstance(alone, Mapping):
        if found.keys() != alone.keys():
            yield f"{path} has {sorted(found)}, and alone {sorted(alone)}"
        for name in found.keys() & alone.keys():
            yield from differences(found[name], alone[name], pads, f"{path}[{name!r}]")
    elif isinstance(alone, list | tuple):
        for number, pair in enumerate(zip(found, alone, strict=True)):
            yield from differences(*pair, pads, f"{path}[{number}]")
    elif isinstance(alone, torch.Tensor | np.ndarray):
        found, alone = np.asarray(found), np.asarray(alone)
        found = found[tuple(map(slice, alone.shape))] if pads else found
        if found.shape[:1] == alone.shape[:1] == (0,):
            return  # without objects, a sample cannot say how many keypoints they would have
        if (found.dtype, found.shape) != (alone.dtype, alone.shape):
            yield f"{path} is {found.dtype}{found.shape}, and alone {alone.dtype}{alone.shape}"
        elif not np.allclose(found, alone, rtol=0, atol=ROUNDING):
            yield f"{path} differs by {np.abs(found.astype(float) - alone).max():.3g}"
    elif found != alone:
        yield f"{path} is {found!r}, and alone {alone!r}"


@pytest.mark.parametrize(("task", "source", "pads", "draws_globally", "options"), CASES)
def test_a_sample_is_the_same_however_it_is_loaded(
    task, source, pads, draws_globally, options, sources, tmp_path, request
):
    rng, found = random.Random(request.node.name), []
    caches = [None] * 3 if source.startswith("random") else [None, "memory", tmp_path]
    executors = [("auto", 0), ("auto" if draws_globally else "thread", 2), ("process", 1)]
    for train in (True, False):
        settings = {"task": task, "train": train, "shuffle": False, "device": "cpu", **options}
        data = sources[source]()
        with fd.Loader(data, 1, num_workers=0, **settings) as loader:
            expected = rows_of(loader, COUNT)
        ways = list(zip(rng.sample([2, 3, COUNT], 3), caches, rng.sample(executors, 3), strict=True))
        for size, cache, (executor, workers) in ways if train else [rng.choice(ways)]:
            for state in ("cold", "warm") if cache else ("",):
                way = {"cache": cache, "executor": executor, "num_workers": workers}
                with fd.Loader(data, size, **way, **settings) as loader:
                    rows = rows_of(loader, COUNT)
                name = f"train={train}, batches of {size}, {state} {way}: sample"
                found += differences(rows, expected, pads, name)
    assert not found, "\n".join(found)
