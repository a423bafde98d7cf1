"""Simulated event-camera recordings, so that the examples need no download."""

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

EVENT = np.dtype([("x", "i8"), ("y", "i8"), ("t", "i8"), ("p", "i8")])
BOX = np.dtype([("t", "u8"), ("x", "f4"), ("y", "f4"), ("w", "f4"), ("h", "f4"), ("class_id", "u4")])
SHAPES = ("square", "disc")


def sense(pictures: np.ndarray, step: int, rng: np.random.Generator, gain: float, noise: int) -> np.ndarray:
    """Events where the brightness changes between pictures [n, H, W], which are `step` microseconds apart."""
    change = np.diff(pictures, axis=0)
    moment, y, x = np.nonzero(change)
    amount = change[moment, y, x]
    fired = np.arange(len(x)).repeat(rng.poisson(gain * np.abs(amount)))
    stray = rng.integers((*change.shape, 2), size=(noise, 4)).T
    events = np.empty(len(fired) + noise, EVENT)
    for field, own, extra in zip("tyxp", (moment, y, x, amount > 0), stray, strict=True):
        events[field] = np.concatenate([own[fired], extra])
    events["t"] = events["t"] * step + rng.integers(step, size=len(events))
    return events[np.argsort(events["t"], kind="stable")]


def write_digits(folder: Path, count: int, seed: int = 0) -> None:
    """Like N-MNIST: a folder of `.bin` files per digit, 34 x 34 pixels, three saccades in 300 ms."""
    rng = np.random.default_rng(seed)
    corners = np.array([[0, 0], [6, 12], [12, 0], [0, 0]])
    path = np.stack([np.interp(np.linspace(0, 3, 31), range(4), side) for side in corners.T], 1).astype(int)
    for number in range(count):
        digit, canvas = number % 10, Image.new("L", (148, 148))
        font = ImageFont.load_default(int(rng.integers(80, 110)))
        place = tuple(rng.uniform(64, 84, 2))
        ImageDraw.Draw(canvas).text(place, str(digit), 255, font, anchor="mm", stroke_width=2)
        canvas = canvas.rotate(rng.uniform(-20, 20))
        pictures = np.stack([canvas.crop((x, y, x + 136, y + 136)).reduce(4) for x, y in path]) / 255
        events = sense(pictures, 10_000, rng, gain=10, noise=250)
        columns = (
            events["x"],
            events["y"],
            events["p"] << 7 | events["t"] >> 16,
            events["t"] >> 8,
            events["t"],
        )
        (folder / str(digit)).mkdir(parents=True, exist_ok=True)
        np.stack(columns, 1).astype(np.uint8).tofile(folder / str(digit) / f"{number:05}.bin")


def write_moving_shapes(folder: Path, count: int, seed: int = 0, seconds: int = 2) -> None:
    """Prophesee RAW files of a square and a disc that circle on a 64 x 48 sensor, with boxes every 50 ms."""
    rng, step = np.random.default_rng(seed), 10_000
    folder.mkdir(parents=True, exist_ok=True)
    times = np.arange(seconds * 100 + 1) * step
    rows, columns = np.mgrid[:48, :64] + 0.5
    for number in range(count):
        pictures, boxes = np.zeros((len(times), 48, 64)), []
        for label, shape in enumerate(SHAPES):
            radius = rng.uniform(5, 9)
            angle = rng.uniform(0, 7) + times / 1e6 * rng.uniform(2, 4) * rng.choice([-1, 1])
            x, y = 32 + rng.uniform(12, 22) * np.cos(angle), 24 + rng.uniform(8, 14) * np.sin(angle)
            across, down = np.abs(columns - x[:, None, None]), np.abs(rows - y[:, None, None])
            distance = np.maximum(across, down) if shape == "square" else np.hypot(across, down)
            pictures += (radius + 0.5 - distance).clip(0, 1)
            sides = 2 * radius, 2 * radius
            boxes += [
                (times[i], x[i] - radius, y[i] - radius, *sides, label) for i in range(4, len(times), 5)
            ]
        write_evt2(folder / f"{number:03}.raw", [sense(pictures, step, rng, gain=3, noise=2000)], (64, 48))
        np.save(folder / f"{number:03}_bbox.npy", np.array(sorted(boxes), BOX))


def write_hops(folder: Path, count: int, seed: int = 0) -> None:
    """RAW files of 2 to 20 s, in which a disc hops between the quarters of a 16 x 16 sensor.

    It rests for up to 2 s, and the camera then sees only noise. The label is the quarter that it is in.
    """
    rng, step = np.random.default_rng(seed), 50_000
    folder.mkdir(parents=True, exist_ok=True)
    rows, columns = np.mgrid[:16, :16] + 0.5
    for number in range(count):
        pictures, lines, quarter = (
            [np.zeros((16, 16))],
            ["class,startTime_usec,endTime_usec"],
            rng.integers(4),
        )
        steps = rng.integers(40, 401)
        while (done := len(pictures) - 1) < steps:
            quarter, rest = (quarter + rng.integers(1, 4)) % 4, min(rng.integers(10, 41), steps - done)
            x, y = 4 + 8 * np.array([quarter % 2, quarter // 2]) + rng.uniform(-1, 1, 2)
            pictures += [(3 - np.hypot(columns - x, rows - y)).clip(0, 1)] * rest
            lines.append(f"{quarter},{done * step},{(done + rest) * step}")
        events = sense(np.stack(pictures), step, rng, gain=3, noise=10 * steps)
        write_evt2(folder / f"{number:03}.raw", [events], (16, 16))
        (folder / f"{number:03}_labels.csv").write_text("\n".join(lines))


def write_evt2(path: Path, blocks: Iterable[np.ndarray], size: tuple[int, int]) -> None:
    with path.open("wb") as file:
        file.write("% evt 2.0\n% format EVT2;height={1};width={0}\n% end\n".format(*size).encode())
        for events in blocks:
            words = events["p"] << 28 | (events["t"] & 63) << 22 | events["x"] << 11 | events["y"]
            ticks = np.flatnonzero(np.diff(events["t"] >> 6, prepend=-1))
            np.insert(words, ticks, 8 << 28 | events["t"][ticks] >> 6).astype("<u4").tofile(file)


def make_once(folder: Path, write: Callable[[Path], None]) -> None:
    """The folder appears whole, even where several ranks start at once."""
    if folder.exists():
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as unfinished:
        write(Path(unfinished, "set"))
        try:
            Path(unfinished, "set").rename(folder)
        except OSError:
            if not folder.exists():
                raise
