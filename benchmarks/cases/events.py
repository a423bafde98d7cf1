"""Event recordings, against Tonic and evlib."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from benchmarks.case import OURS, Case, Contender, Target

DIGITS, DIGIT_SENSOR, BATCH = 2048, (34, 34, 2), 64
FILTER_TIME, TIME_BINS, DEGREES, WINDOW = 10_000, 3, 10, 50_000
SCENES, SCENE_EVENTS, SCENE_SENSOR, SCENE_BATCH, VOXEL_BINS = 32, 500_000, (640, 480, 2), 2, 5
TONIC, TONIC_CACHED, EVLIB = "Tonic", "Tonic, warm disk cache", "evlib"
OURS_CACHED, OURS_INDEXED = f"{OURS}, warm disk cache", f"{OURS}, indexed"
OURS_ALONE, TONIC_ALONE = f"{OURS}, one thread", "Tonic, one thread"
Epochs = Callable[[], Iterable[int]]


def make_digits(folder: Path) -> None:
    from examples.toy_events import write_digits

    write_digits(folder / "digits", DIGITS)


def make_scenes(folder: Path) -> None:
    """Upright edges that sweep across the sensor, among a fifth of noise."""
    import numpy as np

    from examples.toy_events import EVENT, write_evt2

    rng, (width, height, _) = np.random.default_rng(0), SCENE_SENSOR
    for number in range(SCENES):
        events = np.empty(SCENE_EVENTS, EVENT)
        events["t"] = np.sort(rng.integers(WINDOW, size=SCENE_EVENTS))
        edges = rng.choice(rng.integers(width, size=12), SCENE_EVENTS) + events["t"] // 2000
        noise = rng.random(SCENE_EVENTS) < 0.2
        events["x"] = np.where(noise, rng.integers(width, size=SCENE_EVENTS), edges % width)
        events["y"], events["p"] = rng.integers((height, 2), size=(SCENE_EVENTS, 2)).T
        write_evt2(folder / f"{number:02}.raw", [events], (width, height))


def _sizes(loader: Iterable[Any]) -> Epochs:
    return lambda: (len(batch[0]) for batch in loader)


def ours_frames(folder: Path, cores: int, rotate: bool = False, **options: Any) -> Epochs:
    import flash_data as fd

    task = fd.events.Classification(
        fd.events.ToFrame(DIGIT_SENSOR, n_time_bins=TIME_BINS, keep_tail=False),
        transform=fd.events.Denoise(FILTER_TIME),
        augment_frames=fd.events.RandomRotation(DEGREES) if rotate else None,
    )
    return _sizes(fd.Loader(fd.events.Recordings(folder / "digits"), BATCH, task=task, **options))


def ours_rotated(folder: Path, cores: int) -> Epochs:
    return ours_frames(folder, cores, rotate=True, cache=folder / "our-cache")


def ours_slices(folder: Path, cores: int, indexed: bool = False) -> Epochs:
    import flash_data as fd

    slicer = fd.events.SliceByTime(WINDOW, keep_tail=False)
    source = fd.events.Sliced(
        folder / "digits", slicer, metadata_path=folder / "our-index" if indexed else None
    )
    return _sizes(fd.Loader(source, BATCH, task=fd.events.Classification(fd.events.ToImage(DIGIT_SENSOR))))


def ours_voxels(folder: Path, cores: int) -> Epochs:
    import flash_data as fd

    task = fd.events.Classification(fd.events.ToVoxelGrid(SCENE_SENSOR, VOXEL_BINS))
    return _sizes(fd.Loader(fd.events.Recordings(folder), SCENE_BATCH, task=task))


class TonicDigits:
    """Tonic's reader of N-MNIST files. Its own data set class insists on downloading all of them."""

    def __init__(self, folder: Path, transform: Callable[[Any], Any] | None = None) -> None:
        self.files, self.transform = sorted(folder.glob("digits/*/*.bin")), transform

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        import tonic

        file = self.files[index]
        events = tonic.io.read_mnist_file(str(file), dtype=tonic.datasets.NMNIST.dtype)
        return events if self.transform is None else self.transform(events), int(file.parent.name)


def _torch_loader(dataset: Any, batch: int, workers: int, **options: Any) -> Epochs:
    from torch.utils.data import DataLoader

    loader = DataLoader(dataset, batch, True, num_workers=workers, persistent_workers=workers > 0, **options)
    return _sizes(loader)


def _tonic_frames(folder: Path) -> TonicDigits:
    from tonic import transforms

    steps = [transforms.Denoise(FILTER_TIME), transforms.ToFrame(DIGIT_SENSOR, n_time_bins=TIME_BINS)]
    return TonicDigits(folder, transforms.Compose(steps))


def tonic_frames(folder: Path, cores: int, alone: bool = False) -> Epochs:
    # Small batches, or a timed run would hold only one or two. They cost it nothing at this rate.
    return _torch_loader(_tonic_frames(folder), BATCH // 8, 0 if alone else cores)


def tonic_cached(folder: Path, cores: int, rotate: bool = False) -> Epochs:
    import tonic
    import torch
    import torchvision

    turn = tonic.transforms.Compose([torch.from_numpy, torchvision.transforms.RandomRotation(DEGREES)])
    cache = str(folder / "tonic-cache")
    dataset = tonic.DiskCachedDataset(_tonic_frames(folder), cache, transform=turn if rotate else None)
    return _torch_loader(dataset, BATCH, cores)


def fill_tonic_cache(folder: Path) -> None:
    sum(tonic_cached(folder, 2)())


def tonic_slices(folder: Path, cores: int) -> Epochs:
    import tonic

    slicer, image = tonic.slicers.SliceByTime(WINDOW), tonic.transforms.ToImage(DIGIT_SENSOR)
    dataset = tonic.SlicedDataset(
        TonicDigits(folder), slicer, str(folder / "tonic-metadata"), transform=image
    )
    return _torch_loader(dataset, BATCH, cores)


class EvlibScenes:
    def __init__(self, folder: Path) -> None:
        self.files = sorted(folder.glob("*.raw"))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        import evlib

        width, height, _ = SCENE_SENSOR
        cells = evlib.create_voxel_grid(evlib.load_events(str(self.files[index])), height, width, VOXEL_BINS)
        return evlib.densify_voxel_grid(cells, VOXEL_BINS, height, width), -1


def evlib_voxels(folder: Path, cores: int, workers: bool = False) -> Epochs:
    """Without workers, Polars spreads each sample over the cores. It is not safe to fork."""
    if not workers:
        return _torch_loader(EvlibScenes(folder), SCENE_BATCH, 0)
    return _torch_loader(EvlibScenes(folder), SCENE_BATCH, cores, multiprocessing_context="spawn")


_DIGITS: dict[str, Any] = {"data": "event-digits", "make_data": make_digits}
_RECORDINGS = f"{DIGITS:,} simulated recordings in N-MNIST's format, of about 4,000 events each"

CASES = [
    Case(
        "event-frames",
        "Event recordings: Denoise and ToFrame",
        contenders=[
            Contender(OURS, ours_frames),
            Contender(TONIC, tonic_frames, env="events"),
            Contender(TONIC_CACHED, tonic_cached, env="events", prepare=fill_tonic_cache),
            Contender(OURS_ALONE, functools.partial(ours_frames, num_workers=0), cores=1),
            Contender(TONIC_ALONE, functools.partial(tonic_frames, alone=True), env="events", cores=1),
        ],
        targets=[Target(TONIC, 60), Target(TONIC_CACHED, 4), Target(TONIC_ALONE, 100, ours=OURS_ALONE)],
        note=f"{_RECORDINGS}: read, `Denoise({FILTER_TIME})`, `ToFrame(n_time_bins={TIME_BINS})`. "
        f"{OURS} uses no cache, and gives the same frames as Tonic.",
        **_DIGITS,
    ),
    Case(
        "event-cache",
        "Event frames from a warm cache, randomly rotated",
        contenders=[
            Contender(OURS_CACHED, ours_rotated, warm=True),
            Contender(
                TONIC_CACHED,
                functools.partial(tonic_cached, rotate=True),
                env="events",
                prepare=fill_tonic_cache,
            ),
        ],
        targets=[Target(TONIC_CACHED, 25, ours=OURS_CACHED)],
        note=f"The same frames from each library's disk cache, turned by up to {DEGREES} degrees by nearest "
        "neighbour. Tonic uses torchvision's `RandomRotation`.",
        **_DIGITS,
    ),
    Case(
        "event-slices",
        "50 ms slices of event recordings, as images",
        contenders=[
            Contender(OURS, ours_slices),
            Contender(OURS_INDEXED, functools.partial(ours_slices, indexed=True)),
            Contender(TONIC, tonic_slices, env="events"),
        ],
        targets=[Target(TONIC, 5)],
        unit="slices",
        note=f"{_RECORDINGS}. {OURS} streams; the other two shuffle fully, after a pass that is not timed.",
        **_DIGITS,
    ),
    Case(
        "event-voxels",
        "Voxel grids",
        data="event-scenes",
        make_data=make_scenes,
        contenders=[Contender(OURS, ours_voxels), Contender(EVLIB, evlib_voxels, env="events")],
        targets=[Target(EVLIB, 10)],
        note=f"EVT2 files of {SCENE_EVENTS:,} events on a 640 x 480 sensor, read into dense grids of "
        f"{VOXEL_BINS} bins: float32 here, float64 in evlib.",
    ),
]
