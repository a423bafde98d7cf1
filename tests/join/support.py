"""Sources and sides for the tests of `join`. Sample n's row has the caption f"caption {n}"."""

import csv
import gzip
import io
import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq

import flash_data as fd
from tests.support.shards import write_samples, write_shards

FORMATS = ["parquet", "arrow", "jsonl", "jsonl.gz", "csv", "tar", "tar.gz"]
COUNTS = [13, 2, 15]


def write_side(path, rows):
    """Dicts with a `__key__`, in the format that the path's end says. Returns the path."""
    path, name = Path(path), str(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".tar" in path.name:
        return write_samples(path, rows, compression="gz" if name.endswith(".gz") else "")
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif name.endswith(".arrow"):
        pyarrow.feather.write_feather(pa.Table.from_pylist(rows), path, "uncompressed")
    elif name.endswith(".csv"):
        text = io.StringIO()
        csv.writer(text).writerows([*(list(row) for row in rows[:1]), *(row.values() for row in rows)])
        path.write_text(text.getvalue())
    else:
        data = "".join(json.dumps(row) + "\n" for row in rows).encode()
        path.write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return name


def write_sides(folder, format, keys_by_stem, per_shard, keep=lambda n: True, word="caption"):
    """Shuffled sides. Returns the path to join, and the captions by key."""
    captions, by_stem, number = {}, {}, 0
    for stem, keys in keys_by_stem.items():
        own = {key: f"{word} {n}" for n, key in enumerate(keys, number) if keep(n)}
        by_stem[stem] = [{"__key__": key, "txt": text} for key, text in own.items()]
        captions, number = captions | own, number + len(keys)
    if not per_shard:
        by_stem = {"all": [row for rows in by_stem.values() for row in rows]}
    for stem, rows in by_stem.items():
        random.Random(0).shuffle(rows)
        write_side(f"{folder}/{stem}.{format}", rows)
    return f"{folder}/{'{stem}' if per_shard else 'all'}.{format}", captions


def keys_by_stem(counts=COUNTS, stem="shard-{:06d}", key="{:06d}"):
    numbers = iter(range(sum(counts)))
    return {stem.format(at): [key.format(next(numbers)) for _ in range(n)] for at, n in enumerate(counts)}


def tars(folder, counts=COUNTS, fields=lambda n: {"cls": n}, **options):
    return fd.WebDataset(write_shards(folder / "shards", counts, fields, **options)), keys_by_stem(counts)


def loader(source, batch_size=4, **options):
    return fd.Loader(source, batch_size, **{"num_workers": 0, "task": list, **options})


def pairs(batches):
    batches = (fd.Batch(each, len(each["__key__"])) if isinstance(each, dict) else each for each in batches)
    return [(sample["__key__"], sample.get("txt")) for batch in batches for sample in batch]


def epoch(source, **options):
    with loader(source, **options) as batches:
        return pairs(batches)
