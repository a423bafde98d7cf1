"""Feeds whole and damaged JPEGs, with random crops, to the C decoder, resizer and edits.

Whole files must give Pillow's pixels, cut ones a DataError, and mutated ones a DataError or an image of the
size that Pillow reads. The AVX2 and portable loops must agree, and nothing around the output may change. It
runs under the address and undefined-behaviour sanitizers.

python tests/stress/fuzz_jpeg.py --seconds 600 --seed 1000000
"""

import argparse
import importlib.util
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile

from flash_data.codecs import edits, images
from flash_data.codecs.edits import Edit, Form, Kernel
from flash_data.errors import DataError

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))
from tests.vision.pictures import by_pillow, difference, encode, photo  # noqa: E402

GUARD = 0xA5
MOST_PIXELS = 1 << 22


def make_jpeg(rng):
    width, height = (rng.choice([rng.randint(1, 40), rng.randint(1, 300)]) for _ in range(2))
    if rng.random() < 0.3:
        image = Image.frombytes("RGB", (width, height), rng.randbytes(3 * width * height))
    else:
        image = photo(width, height, rng.getrandbits(32))
    options = {"quality": rng.choice([20, 50, 75, 90, 100]), "subsampling": rng.randrange(3)}
    options |= rng.choice([{}, {"restart_marker_rows": 1}, {"restart_marker_blocks": rng.randint(1, 30)}])
    if rng.random() < 0.3 and options["quality"] < 90:
        options[rng.choice(["optimize", "optimize", "progressive"])] = True
    ImageFile.MAXBLOCK = 1 << 20  # Pillow's own guess is too small for optimised noise
    return encode(image.convert(rng.choice(["RGB", "RGB", "RGB", "L"])), **options)


def mutate(data, rng):
    data, scan = bytearray(data), data.index(b"\xff\xda")
    frame = max(data.find(b"\xff\xc0"), 0)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.choice([rng.randrange(scan + 14), rng.randrange(len(data)), frame + rng.randrange(19)])
        size = rng.choice([1, 1, 1, 2, 50])
        filler = rng.choice([rng.randbytes(size), b"\xff" * size, bytes(size), b"\xff\xd0", b"\x12", b""])
        data[at : at + rng.choice([size, len(filler), len(filler)])] = filler
    return bytes(data)


def make_plan(width, height, rng, resize):
    plan = np.zeros(images.PLAN_COLUMNS)
    for axis, size in enumerate((width, height)):
        low, high = sorted(rng.sample(range(size + 1), 2)) if rng.random() < 0.7 else (0, size)
        shift = rng.random() * 0.9 if resize and rng.random() < 0.3 else 0
        count = rng.choice([rng.randint(1, 12), rng.randint(1, 150)]) if resize else high - low
        plan[axis::2][:4] = low + shift, high, rng.randrange(3), count
    plan[images.FLIP] = rng.randrange(2)
    return plan


def render(image, plan, colors=None):
    """The placed pixels as [H, W, 3], the same from both sets of loops and both memory orders."""
    x, y, width, height = plan[images.X : images.FLIP].astype(int)
    results = []
    for simd in (True, False):
        images._native.allow_simd(simd)
        shape = y + height + 3, x + width + 3
        guarded = np.full((3, *shape) if simd else (*shape, 3), GUARD, np.uint8)
        guarded = guarded if simd else guarded.transpose(2, 0, 1)
        images.render([image], plan[None], [guarded[:, 1:-1, 1:-1]], colors=colors, fill=7)
        assert (guarded[:, [0, -1]] == GUARD).all() and (guarded[:, :, [0, -1]] == GUARD).all(), (
            "wrote outside"
        )
        results.append(guarded[:, 1 + y :, 1 + x :][:, :height, :width].transpose(1, 2, 0))
    assert np.array_equal(*results), "the AVX2 and portable loops differ"
    return results[0][:, ::-1] if plan[images.FLIP] else results[0]


def edit_at_random(data, width, height, rng):
    """Several outputs from one decode, with any filters and edits, are the same from all sets of loops."""
    count, shape = rng.randint(1, 3), (3, 155, 155)
    plans = np.array([make_plan(width, height, rng, resize=True) for _ in range(count)])
    plans[:, images.FLIP] = [rng.randrange(4) for _ in plans]
    sampling = [[rng.choice(list(Kernel)), *np.floor(plan[:2]), *plan[2:4]] for plan in plans]
    numbers = np.random.default_rng(rng.getrandbits(32))
    rows = numbers.normal(0, 10 ** numbers.uniform(-1, 2, (count, 3, 1)), (count, 3, edits.COLUMNS))
    rows[..., edits.CODE], rows[..., edits.FORM] = (
        numbers.integers(len(kind), size=(count, 3)) for kind in (Edit, Form)
    )
    rows[..., edits.KERNEL] = numbers.integers(len(Kernel), size=(count, 3))
    shape = rng.choice(
        [
            shape,
            (
                3,
                *(plans[:, [images.Y, images.X]] + plans[:, [images.HEIGHT, images.WIDTH]])
                .max(0)
                .astype(int),
            ),
        ]
    )
    results = []
    for simd in (True, 256, False):
        images._native.allow_simd(simd)
        results.append([np.empty(shape, np.uint8) for _ in plans])
        images.render([data], plans, results[-1], sampling=np.array(sampling), edits=rows)
    assert np.array_equal(results[0], results[1]) and np.array_equal(results[0], results[2]), "edits differ"


def one_round(seed):
    rng = random.Random(seed)
    data = make_jpeg(rng)
    expected = by_pillow(data)
    height, width = expected.shape[:2]
    plan = make_plan(width, height, rng, resize=False)
    left, top, right, bottom = plan[:4].astype(int)
    assert np.array_equal(render(data, plan), expected[top:bottom, left:right]), "differs from Pillow"

    plan = make_plan(width, height, rng, resize=True)
    size = tuple(plan[images.WIDTH : images.FLIP].astype(int))
    resized = Image.fromarray(expected).resize(size, Image.BILINEAR, tuple(plan[:4]))
    planar = np.ascontiguousarray(expected.transpose(2, 0, 1)).transpose(1, 2, 0)
    for source in (expected.copy(), planar, Image.fromarray(expected)):
        assert difference(render(source, plan), resized).max() <= 2, "the resize differs from Pillow's"
    colors = np.float32([rng.uniform(-2, 2) for _ in range(12)]).reshape(1, 3, 4)
    render(data, plan, colors)
    edit_at_random(data, width, height, rng)
    try:
        render(data[: rng.randrange(len(data) - 2)], plan)  # without only its end marker, no row is missing
    except DataError:
        pass
    else:
        raise AssertionError("a truncated file passed")

    for _ in range(12):
        damaged = mutate(data, rng)
        try:
            width, height = images.image_size(damaged)
            if width * height <= MOST_PIXELS:
                exact = np.frombuffer(damaged, np.uint8).copy()  # no terminator to hide a read past the end
                render(memoryview(exact), make_plan(width, height, rng, resize=True))
                images.decode(images.turned(memoryview(exact), images.orientation(memoryview(exact))))
                assert images.decode(damaged).shape == by_pillow(damaged).shape, (
                    "read otherwise than by Pillow"
                )
        except DataError:
            pass


def run_sanitized():
    """Build the extension with the address and undefined-behaviour sanitizers, and run again on that."""
    with tempfile.TemporaryDirectory() as folder:
        built = f"{folder}/_image.so"
        sources = sorted((ROOT / "flash_data/codecs/native/image").glob("*.c"))
        flags = [
            "-O1",
            "-g",
            "-shared",
            "-fPIC",
            "-fsanitize=address,undefined",
            "-fno-sanitize-recover=all",
            "-ffp-contract=off",
        ]
        subprocess.run(
            ["gcc", *flags, f"-I{sysconfig.get_path('include')}", *sources, "-o", built], check=True
        )
        runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
        environment = os.environ | {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
        return subprocess.run([sys.executable, *sys.argv, "--extension", built], env=environment).returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--sanitize", action=argparse.BooleanOptionalAction, default=True, help="needs libasan"
    )
    parser.add_argument("--extension", help="another build of the extension")
    arguments = parser.parse_args()
    if arguments.sanitize and not arguments.extension:
        return run_sanitized()
    if arguments.extension:
        images._native = importlib.util.module_from_spec(
            importlib.util.spec_from_file_location("_image", arguments.extension)
        )
    if images._native is None:
        return f"Nothing to fuzz: {images.fast_path()}"
    warnings.simplefilter("ignore")
    print(f"starting at --seed {arguments.seed}", flush=True)
    seed, deadline = arguments.seed, time.monotonic() + arguments.seconds
    while time.monotonic() < deadline:
        try:
            one_round(seed)
        except BaseException:
            print(f"failed with --seed {seed}")
            raise
        seed += 1
    print(f"{seed - arguments.seed} rounds passed")
    return 0


if __name__ == "__main__":
    sys.exit(main())
