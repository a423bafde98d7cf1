"""Writes tar shards for tests."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np


def encoded(value):
    """A member's bytes: from bytes, text, a number, an array (as npy), or anything else as JSON."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, str | int | np.integer):
        return str(value).encode()
    if isinstance(value, np.ndarray):
        buffer = io.BytesIO()
        np.save(buffer, value)
        return buffer.getvalue()
    return json.dumps(value).encode()


def tar_bytes(members, format=tarfile.USTAR_FORMAT, compression=""):
    """An archive of (name, value) pairs. A TarInfo among them is added as it is, without data."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}", format=format) as archive:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                archive.addfile(member)
                continue
            info, data = tarfile.TarInfo(member[0]), encoded(member[1])
            info.size = len(data)
            info.mtime = 1.5 if format == tarfile.PAX_FORMAT else 1  # a fraction needs a PAX header
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def write_samples(path, samples, **options):
    """Write one shard from dicts such as {"__key__": "a", "jpg": b"...", "cls": 3}. Returns its path."""
    members = [
        (f"{sample.get('__key__', f'{number:06d}')}.{field}", value)
        for number, sample in enumerate(samples)
        for field, value in sample.items()
        if not field.startswith("__")
    ]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(tar_bytes(members, **options))
    return str(path)


def write_shards(folder, counts, fields=None, **options):
    """Write shard-000000.tar and so on, and return their paths.

    Samples are numbered through all shards. Sample n has the key f"{n:06d}", `cls` n and `txt` f"sample {n}",
    or else the fields that `fields(n)` returns.
    """
    fields = fields or (lambda n: {"cls": n, "txt": f"sample {n}"})
    paths, first = [], 0
    for shard, count in enumerate(counts):
        samples = [{"__key__": f"{n:06d}", **fields(n)} for n in range(first, first + count)]
        paths.append(write_samples(Path(folder) / f"shard-{shard:06d}.tar", samples, **options))
        first += count
    return paths


def uncounted(urls, **options):
    """A WebDataset whose length is unknown, as that of a large one is."""
    from flash_data.sources.shards.webdataset import WebDataset

    source = WebDataset(urls, **options)
    source._counts = None
    return source
