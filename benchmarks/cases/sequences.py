"""Sequences of stacked histograms, as RVT trains on them: from raw events, and ready-made from HDF5."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.case import OURS, Case, Contender, Target

WIDTH, HEIGHT, EVENTS_PER_SECOND = 304, 240, 1_000_000
RECORDINGS, SHORTEST, LONGEST = 32, 2, 20
WINDOW, BINS, CUTOFF, ROWS, LENGTH = 50_000, 10, 10, 8, 21
PLAIN, MIXED = f"{OURS}, plain slices", f"{OURS}, half the rows random"
TONIC, EVLIB, READY_MADE = "Tonic", "evlib", "Blosc HDF5, ready-made"
Epochs = Callable[[], Iterable[int]]


def make_recordings(folder: Path) -> None:
    """DAT files of upright edges that sweep across the sensor, among a fifth of noise."""
    import numpy as np

    rng, seconds = np.random.default_rng(0), []
    for _ in range(LONGEST):
        t = np.sort(rng.integers(1_000_000, size=EVENTS_PER_SECOND))
        edges = (rng.choice(rng.integers(WIDTH, size=12), len(t)) + t // 5000) % WIDTH
        x = np.where(rng.random(len(t)) < 0.2, rng.integers(WIDTH, size=len(t)), edges)
        y, p = rng.integers((HEIGHT, 2), size=(len(t), 2)).T
        seconds.append(np.stack([t, p << 28 | y << 14 | x], 1).astype("<u4"))
    header = f"% Data file containing CD events.\n% Version 2\n% Height {HEIGHT}\n% Width {WIDTH}\n"
    for number, duration in enumerate(rng.permutation(np.linspace(SHORTEST, LONGEST, RECORDINGS)).round()):
        with (folder / f"{number:02}_td.dat").open("wb") as file:
            file.write(header.encode() + b"\x0c\x08")
            for second, chosen in enumerate(rng.permutation(LONGEST)[: int(duration)]):
                (seconds[chosen] + np.array([second * 1_000_000, 0], "<u4")).tofile(file)


def _recordings(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.dat"))


def _slices(source: Any, **options: Any) -> Any:
    import flash_data as fd

    return fd.events.Sliced(source, fd.events.SliceByTime(WINDOW, start_time=0), **options)


def _histogram() -> Any:
    import flash_data as fd

    return fd.events.ToStackedHistogram((WIDTH, HEIGHT, 2), BINS, count_cutoff=CUTOFF)


def ours(folder: Path, cores: int, random_share: float = 0) -> Epochs:
    import flash_data as fd

    recordings = fd.events.Recordings(_recordings(folder), labels=lambda path: 0)
    slices = _slices(recordings, metadata_path=folder / "index" if random_share else None)
    sequences = fd.events.Sequences(slices, LENGTH, random_share=random_share)
    loader = fd.Loader(sequences, ROWS, task=fd.events.Classification(_histogram()))
    return lambda: (int((~batch["is_pad"]).sum()) for batch in loader)


def write_index(folder: Path) -> None:
    ours(folder, 1, random_share=0.5)


def ours_plain(folder: Path, cores: int) -> Epochs:
    import flash_data as fd

    loader = fd.Loader(
        _slices(_recordings(folder)), ROWS * LENGTH, task=fd.events.Classification(_histogram())
    )
    return lambda: (len(frames) for frames, _ in loader)


def write_histograms(folder: Path) -> None:
    """With RVT's settings: a chunk for each slice, and Blosc's Zstandard at level 1 with byte shuffling."""
    import h5py
    import hdf5plugin

    shape, histogram = (2 * BINS, HEIGHT, WIDTH), _histogram()
    blosc = hdf5plugin.Blosc("zstd", 1, hdf5plugin.Blosc.SHUFFLE)
    for path in _recordings(folder):
        with h5py.File(path.with_suffix(".h5"), "w") as file:
            data = file.create_dataset(
                "data", (0, *shape), "u1", maxshape=(None, *shape), chunks=(1, *shape), **blosc
            )
            for number, sample in enumerate(_slices(path)):
                data.resize(number + 1, 0)
                data[number] = histogram(sample["events"])


def ready_made_clips(path: Path) -> Iterator[Any]:
    import h5py
    import hdf5plugin  # noqa: F401  It registers the filter.

    with h5py.File(path.with_suffix(".h5")) as file:
        data = file["data"]
        for start in range(0, len(data), LENGTH):
            yield data[start : start + LENGTH]


def tonic_clips(path: Path) -> Iterator[Any]:
    """Each file is read once. Tonic's SlicedDataset would read it again for every slice."""
    import numpy as np
    import tonic
    from expelliarmus import Wizard

    to_frame = tonic.transforms.ToFrame((WIDTH, HEIGHT, 2), n_time_bins=BINS)
    slicer = tonic.slicers.SliceByTime(WINDOW, include_incomplete=True, start_time=0)
    slices, _ = slicer.slice(Wizard(encoding="dat").read(path), None)
    for start in range(0, len(slices), LENGTH):
        frames = [
            to_frame(events).clip(max=CUTOFF).astype(np.uint8) for events in slices[start : start + LENGTH]
        ]
        yield np.stack([frame.swapaxes(0, 1) for frame in frames]).reshape(-1, 2 * BINS, HEIGHT, WIDTH)


def evlib_clips(path: Path) -> Iterator[Any]:
    """With the compiled histogram of evlib's own RVT loader. It has no reader of DAT files."""
    import evlib
    import numpy as np
    from expelliarmus import Wizard

    events = Wizard(encoding="dat").read(path)
    t, others = np.ascontiguousarray(events["t"]), [events[field] for field in "xyp"]
    ends = np.arange(WINDOW, t[-1] + WINDOW + 1, WINDOW)
    for start in range(0, len(ends), LENGTH):
        own = ends[start : start + LENGTH]
        part = slice(*t.searchsorted([own[0] - WINDOW, own[-1]]))
        columns = (column[part].astype(np.int64) for column in (t, *others))
        yield evlib.representations_rs.stacked_histogram_dense(
            *columns, own, WINDOW, BINS, CUTOFF, np.arange(HEIGHT), np.arange(WIDTH), HEIGHT, WIDTH
        )


def _rows(clips_of: Callable[[Path], Iterator[Any]], paths: list[Path]) -> Iterator[Any]:
    """A worker's share of the recordings as whole batches, as in RVT. Nothing is padded."""
    import torch

    worker = torch.utils.data.get_worker_info()
    queue = iter(paths[worker.id :: worker.num_workers])
    rows = [(clip for path in queue for clip in clips_of(path)) for _ in range(ROWS)]
    while clips := [clip for row in rows if (clip := next(row, None)) is not None]:
        yield [torch.from_numpy(clip) for clip in clips]


def peer(clips_of: Callable[[Path], Iterator[Any]], folder: Path, cores: int) -> Epochs:
    import torch

    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self) -> Iterator[Any]:
            return _rows(clips_of, _recordings(folder))

    loader = torch.utils.data.DataLoader(Rows(), None, num_workers=cores, persistent_workers=True)
    return lambda: (sum(map(len, clips)) for clips in loader)


CASES = [
    Case(
        "event-sequences",
        "Sequences of stacked histograms, for recurrent models",
        data="event-sequences",
        make_data=make_recordings,
        contenders=[
            Contender(OURS, ours),
            Contender(MIXED, functools.partial(ours, random_share=0.5), prepare=write_index),
            Contender(PLAIN, ours_plain),
            Contender(READY_MADE, functools.partial(peer, ready_made_clips), prepare=write_histograms),
            Contender(TONIC, functools.partial(peer, tonic_clips), env="events"),
            Contender(EVLIB, functools.partial(peer, evlib_clips), env="events"),
        ],
        targets=[Target(PLAIN, 0.85), Target(TONIC, 5), Target(READY_MADE, 1)],
        unit="slices",
        note=f"{RECORDINGS} simulated DAT files of {SHORTEST} to {LONGEST} s, with a million events a second "
        f"on {WIDTH} x {HEIGHT} pixels. Each 50 ms slice becomes a histogram of {BINS} time bins, and a "
        f"batch has {ROWS} rows of {LENGTH}, as RVT uses on Gen1. Padding is not counted. The plain slices "
        f"come {ROWS * LENGTH} to a batch. The HDF5 files hold the finished histograms, compressed as RVT "
        "does it. The three peers run in DataLoader workers that each make whole batches, and Tonic and "
        "evlib get their events from expelliarmus, which reads each file once an epoch.",
    ),
]
