"""One classifier, trained from each kind of input. Only the config changes.

    python examples/any_input.py fit --config configs/input_table.yaml

The samples are points around three centres: `x`, eight floats, and `label`.
"""

import io
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.cli import LightningCLI
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler

import flash_data as fd

DATA = Path("data/points")
FEATURES, CLASSES = 8, 3


class Classifier(pl.LightningModule):
    def __init__(self, lr: float = 0.05):
        super().__init__()
        self.linear, self.lr = torch.nn.Linear(FEATURES, CLASSES), lr

    def training_step(self, batch: dict) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.linear(batch["x"]), batch["label"])

    def validation_step(self, batch: dict, batch_idx: int, dataloader_idx: int = 0) -> None:
        right = self.linear(batch["x"]).argmax(1) == batch["label"]
        self.log("val_accuracy", right.float().mean(), prog_bar=True, sync_dist=True, batch_size=len(right))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.lr)


def points(count: int, seed: int, shares: list[float] | None = None) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    labels = rng.choice(CLASSES, count, p=shares)
    return {
        "x": (4 * np.eye(FEATURES)[labels] + rng.normal(size=(count, FEATURES))).astype(np.float32),
        "label": labels,
    }


class Points(Dataset):
    """A map-style dataset. `targets` lets fd.Sampled balance its classes."""

    def __init__(self, count: int = 600, seed: int = 0, shares: list[float] | None = None):
        self.x, self.targets = points(count, seed, shares).values()

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> dict:
        return {"x": self.x[index], "label": self.targets[index]}


class PointStream(IterableDataset):
    """Knows nothing of ranks or workers: every rank reads it, and keeps its share."""

    def __iter__(self) -> Iterator[dict]:
        data = Points(seed=1)
        return (data[index] for index in range(len(data)))


def endless(rank: int, world_size: int, seed: int) -> Iterator[dict]:
    """A generator function that takes `rank` and `world_size` makes its own rank's share."""
    rng = np.random.default_rng([seed, rank, world_size])
    while True:
        data = Points(64, rng.integers(2**32))
        yield from (data[index] for index in range(len(data)))


def dataloader() -> fd.Source:
    return fd.as_source(DataLoader(Points(), batch_size=32, shuffle=True, num_workers=1))


def datapipe() -> fd.Source:
    from torch.utils.data.datapipes.iter import IterableWrapper

    data = Points()
    return fd.as_source(IterableWrapper(range(len(data))).shuffle().sharding_filter().map(data.__getitem__))


def node() -> fd.Source:
    from torchdata import nodes

    data = Points()
    return fd.as_source(nodes.Prefetcher(nodes.MapStyleWrapper(data, RandomSampler(data)), 64))


def webdataset_pipeline(urls: str) -> fd.Source:
    import webdataset as wds

    return fd.as_source(
        wds.WebDataset(urls, shardshuffle=4).shuffle(100).decode().rename(x="npy", label="cls")
    )


def hugging_face(streaming: bool = False) -> fd.Source:
    import datasets

    dataset = datasets.Dataset.from_dict(points(600, 0)).with_format("torch")
    return fd.as_source(dataset.to_iterable_dataset(4).with_format("torch") if streaming else dataset)


def write_data(folder: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder.mkdir()
    for seed, name in enumerate(("train-0", "train-1", "val")):
        x, labels = points(300, 10 + seed).values()
        pq.write_table(pa.table({"x": list(x), "label": labels}), folder / f"{name}.parquet")
        with tarfile.open(folder / f"{name}.tar", "w") as shard:
            for number, (point, label) in enumerate(zip(x, labels, strict=True)):
                np.save(array := io.BytesIO(), point)
                for extension, data in (("npy", array.getvalue()), ("cls", str(label).encode())):
                    member = tarfile.TarInfo(f"{name}-{number}.{extension}")
                    member.size = len(data)
                    shard.addfile(member, io.BytesIO(data))


def main(args: list[str] | None = None) -> LightningCLI:
    if not DATA.exists():
        DATA.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=DATA.parent) as unfinished:
            write_data(Path(unfinished, "points"))
            if not DATA.exists():  # under torchrun, another rank may have been quicker
                Path(unfinished, "points").rename(DATA)
    return LightningCLI(pl.LightningModule, fd.DataModule, subclass_mode_model=True, args=args)


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))  # for the configs' `examples.` class paths
    main()
