"""Cuts and mutates packs and .beton files, and reads them under a memory cap.

Any outcome but samples or a DataError is a failure; so is a pack whose samples come back changed.

    python -m tests.stress.fuzz_pack --seconds 60
"""

import argparse
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import psutil

if not __package__:
    sys.path.insert(0, str(Path(__file__).parents[2]))

import flash_data as fd
from flash_data.pack import arrow_store
from tests.cache.support import assert_same
from tests.pack.support import FIELDS, every_field, write

HEADROOM = 512 << 20
EXTREMES = [0, 1, 255, 2**15, 2**16 - 1, 2**31, 2**32 - 1, 2**40, 2**63 - 1, 2**63, 2**64 - 1]
JSON_VALUES = [
    *EXTREMES,
    -1,
    1.5,
    None,
    True,
    "",
    "|O",
    "<U9",
    "|V0",
    "tensor",
    "image",
    [],
    [None],
    [[]],
    {},
]


def mutated(data, rng, places):
    data = bytearray(data)
    if rng.random() < 0.15:
        return data[: rng.choice(places)]
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, width = rng.choice(places), rng.choice([1, 2, 4, 8])
        if rng.random() < 0.5:
            data[at] ^= 1 << rng.randrange(8)
        else:
            data[at : at + width] = (rng.choice(EXTREMES) % 256**width).to_bytes(width, "little")
    return data


def forged(data, rng):
    """A manifest with one wrong value and a right checksum."""
    manifest = json.loads(data)
    del manifest["crc32"]
    holder = manifest
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not isinstance(holder[key], dict | list) or not holder[key] or rng.random() < 0.1:
            break
        holder = holder[key]
    holder[key] = rng.choice(JSON_VALUES)
    return json.dumps({**manifest, "crc32": arrow_store._checksum(manifest)}).encode()


def read(path, **options):
    source = fd.pack.Packed(path, **options)
    samples = list(source)
    source.make_reader().blocks()
    for sample in samples:
        for value in sample.values():
            if isinstance(value, fd.EncodedImage):
                value.decode()
    return source, samples


def fuzz(folder, rounds, seconds, seed):
    boxes = {"boxes": fd.pack.NDArrayField("float32", (None, 4))}
    samples = [every_field(i) | {"boxes": np.ones((i, 4), np.float32)} for i in range(3)]
    pack, beton = folder / "pack", folder / "data.beton"
    expected = list(write(pack, samples, FIELDS | boxes))
    write(beton, samples, FIELDS)
    files = {file: file.read_bytes() for file in (beton, *sorted(pack.iterdir()))}
    # Most of a .beton file is padding, so aim at what is near a byte that is not zero.
    near = {
        file: np.convolve(np.frombuffer(data, np.uint8) > 0, np.ones(9), "same")
        for file, data in files.items()
    }
    places = {file: np.flatnonzero(used).tolist() for file, used in near.items()}
    structure = [at for at in places[beton] if at < 1 << 20 or at >= len(files[beton]) - 500]
    read(beton)
    cap = psutil.Process().memory_info().vms + HEADROOM
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))

    deadline, number, refused = time.monotonic() + seconds, 0, 0
    while number < rounds and time.monotonic() < deadline:
        rng = random.Random(f"{seed} {number}")
        file = rng.choice(list(files))
        forges = file.suffix == ".json" and rng.random() < 0.7
        aim = structure if file == beton and rng.random() < 0.7 else places[file]
        data = forged(files[file], rng) if forges else mutated(files[file], rng, aim)
        file.write_bytes(data)
        checksums = rng.random() < 0.7
        try:
            source, got = read(beton if file == beton else pack, checksums=checksums, block_shuffle=True)
            if file != beton and checksums and not forges:
                assert_same(got, expected)
            source.verify()
            assert file.suffix != ".arrow" or data == files[file], "verify() missed it"
        except fd.DataError:
            refused += 1
        except Exception:
            traceback.print_exc()
            sys.exit(f"Round {number} of seed {seed} failed, on {file.name}.")
        if file != beton:  # which is written whole for its next turn anyway
            file.write_bytes(files[file])
        number += 1
    print(f"{number} files, {refused} refused")
    sys.exit(0 if refused > number // 2 else "Too few were refused: the mutations miss.")


def run(folder, rounds=sys.maxsize, seconds=1e9, seed=0):
    """The exit status of a fuzzing process, which is negative after a crash."""
    child = multiprocessing.get_context("fork").Process(target=fuzz, args=(folder, rounds, seconds, seed))
    child.start()
    child.join()
    return child.exitcode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(run(Path(scratch), seconds=arguments.seconds, seed=arguments.seed) != 0)
