"""Shuffled numeric rows from Arrow and Parquet."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from benchmarks.case import OURS, Case, Contender, Target

ROWS, SCALARS, WIDTH, BATCH = 500_000, 8, 32, 256
HUGGING_FACE = "Hugging Face + DataLoader"
Epochs = Callable[[], Iterable[int]]


def make_data(folder: Path) -> None:
    import datasets
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)
    columns: dict[str, Any] = {f"f{number}": rng.random(ROWS, np.float32) for number in range(SCALARS)}
    columns["vector"] = pa.FixedSizeListArray.from_arrays(rng.random(ROWS * WIDTH, np.float32), WIDTH)
    columns["label"] = rng.integers(10, size=ROWS)
    table = pa.table(columns)
    datasets.Dataset(table).save_to_disk(folder / "arrow")
    pq.write_table(table, folder / "rows.parquet", row_group_size=50_000)


def _sizes(loader: Iterable[Any]) -> Epochs:
    return lambda: (len(batch["label"]) for batch in loader)


def ours(folder: Path, cores: int) -> Epochs:
    import flash_data as fd

    return _sizes(fd.Loader(fd.Table(folder / "arrow"), BATCH))


def ours_streamed(folder: Path, cores: int) -> Epochs:
    import flash_data as fd

    return _sizes(fd.Loader(fd.Table(folder / "rows.parquet", stream=True), BATCH))


def hugging_face(folder: Path, cores: int) -> Epochs:
    import datasets
    from torch.utils.data import DataLoader

    dataset = datasets.load_from_disk(folder / "arrow").with_format("torch")
    return _sizes(DataLoader(dataset, BATCH, shuffle=True, num_workers=cores, persistent_workers=True))


def hugging_face_by_batch(folder: Path, cores: int) -> Epochs:
    """Its fastest use: each worker indexes the dataset with a whole batch, and nothing is collated."""
    import datasets
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler

    dataset = datasets.load_from_disk(folder / "arrow").with_format("torch")
    batches = BatchSampler(RandomSampler(dataset), BATCH, drop_last=False)
    return _sizes(DataLoader(dataset, None, sampler=batches, num_workers=cores, persistent_workers=True))


CASES = [
    Case(
        "table",
        "Shuffled numeric rows",
        data="table",
        make_data=make_data,
        contenders=[
            Contender(OURS, ours),
            Contender(f"{OURS}, Parquet by row group", ours_streamed),
            Contender(HUGGING_FACE, hugging_face),
            Contender(f"{HUGGING_FACE}, indexed by batch", hugging_face_by_batch),
        ],
        targets=[Target(HUGGING_FACE, 20)],
        unit="rows",
        note=f"{ROWS:,} rows of {SCALARS} floats, a vector of {WIDTH} floats and a label, as tensors in "
        f"batches of {BATCH}. The Arrow files are from `save_to_disk`. Parquet is shuffled in windows.",
    )
]
