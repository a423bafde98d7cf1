"""Pickles a source of each kind: `python store_sources.py FILE`, with that release installed.

Their files lie in fsspec's memory, so that a test can put them there again.
"""

import gzip
import io
import pickle
import sys
import tarfile
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper

import flash_data as fd

ROOT = "memory://released/sources"
ROWS = [{"label": number % 2, "n": number} for number in range(12)]


def write_data():
    memory = fsspec.filesystem("memory")
    foreign = Path(__file__).parents[1] / "fixtures" / "foreign"
    memory.put(f"{foreign}/mosaic/plain/", f"{ROOT}/mds", recursive=True)
    memory.put(f"{foreign}/tensorflow/plain/", f"{ROOT}/tfrecord", recursive=True)
    with memory.open(f"{ROOT}/rows.parquet", "wb") as file:
        pq.write_table(pa.Table.from_pylist(ROWS), file)
    with memory.open(f"{ROOT}/shard.tar", "wb") as file, tarfile.open(fileobj=file, mode="w") as archive:
        for row in ROWS:
            member = tarfile.TarInfo(f"{row['n']}.cls")
            member.size = 1
            archive.addfile(member, io.BytesIO(b"%d" % row["label"]))


def sources():
    shard = fd.WebDataset(f"{ROOT}/shard.tar", classes=["a", "b"])
    table = fd.Table(f"{ROOT}/rows.parquet", stream=False)
    return {
        "list": fd.as_source(ROWS),
        "tar": shard,
        "mds": fd.MDS(f"{ROOT}/mds"),
        "tfrecord": fd.TFRecord(f"{ROOT}/tfrecord"),
        "table": table,
        "table in memory": fd.Table(pa.Table.from_pylist(ROWS)),
        "streamed table": fd.Table(f"{ROOT}/rows.parquet"),
        "stream": fd.Stream(ROWS),
        "datapipe": fd.Stream(IterableWrapper(ROWS)),
        "dataloader": fd.as_source(DataLoader(range(9), 2)),
        "map": shard.map(dict),
        "filter": table.filter(bool),
        "indexed split": table.split(0.5, 0.5)[0],
        "sharded split": shard.split(0.5, 0.5)[0],
        "indexed mix": fd.Mix([table, table], [1, 2]),
        "sharded mix": fd.Mix([shard, table], [1, 2]),
        "sampled": fd.Sampled(table),
        "renumbered": fd.DataModule(fd.WebDataset(f"{ROOT}/shard.tar", classes=["b", "a"]), shard).source(
            "val"
        ),
    }


if __name__ == "__main__":
    write_data()
    Path(sys.argv[1]).write_bytes(gzip.compress(pickle.dumps(sources()), mtime=0))
