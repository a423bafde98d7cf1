"""An ordinary map-style dataset, whose Python code neither loader can see into."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.case import OURS, Case, Contender, Target
from benchmarks.image_peers import BATCH, SIZE, Epochs
from benchmarks.photos import labelled_files, make_photos

DATALOADER = "DataLoader"


class LightDataset:
    def __init__(self, folder: Path) -> None:
        import torch

        self.features = torch.randn(100_000, 64, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, index: int) -> tuple:
        row = self.features[index]
        return row - row.mean(), index % 10


class HeavyDataset:
    def __init__(self, folder: Path) -> None:
        from torchvision import transforms

        self.files = labelled_files(folder)
        self.transform = transforms.Compose(
            [
                transforms.RandomResizedCrop(SIZE),
                transforms.RandomHorizontalFlip(),
                transforms.ColorJitter(0.4, 0.4, 0.4),
                transforms.PILToTensor(),
            ]
        )

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple:
        from PIL import Image

        file, label = self.files[index]
        with Image.open(file) as image:
            return self.transform(image.convert("RGB")), label


def _ours(dataset: Callable[[Path], Any], folder: Path, cores: int) -> Epochs:
    import flash_data as fd

    loader = fd.Loader(dataset(folder), BATCH, num_workers=cores)
    return lambda: (len(inputs) for inputs, _ in loader)


def _dataloader(dataset: Callable[[Path], Any], folder: Path, cores: int) -> Epochs:
    from torch.utils.data import DataLoader

    loader = DataLoader(dataset(folder), BATCH, shuffle=True, num_workers=cores, persistent_workers=True)
    return lambda: (len(inputs) for inputs, _ in loader)


def _case(weight: str, dataset: Callable[[Path], Any], work: str) -> Case:
    return Case(
        f"map-style-{weight}",
        f"Any Python dataset, {weight}",
        "photos",
        make_photos,
        [Contender(OURS, partial(_ours, dataset)), Contender(DATALOADER, partial(_dataloader, dataset))],
        [Target(DATALOADER, 1)],
        note=f"{work}; shuffled batches of 64, with the same number of workers.",
    )


CASES = [
    _case("light", LightDataset, "`__getitem__` centres a vector of 64 floats"),
    _case(
        "heavy",
        HeavyDataset,
        "`__getitem__` opens a photo with PIL, crops and flips it and jitters its colour",
    ),
]
