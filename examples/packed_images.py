"""Packs image shards, and trains a small classifier on the pack.

    python examples/packed_images.py fit --config configs/packed_images.yaml

That draws a few shards first. For your own, run `flash-data pack` and point --data.train at the result.
"""

import sys
from pathlib import Path

import pytorch_lightning as pl
from pytorch_lightning.cli import LightningCLI

import flash_data as fd

FOLDER = Path("data/shapes-packed")


def write_shards(folder: Path) -> None:
    from examples.shapes import write_class_folders

    write_class_folders(folder / "images")
    for split in ("train", "val"):
        writer = fd.pack.DatasetWriter(folder / f"{split}-%03d.tar", shard_bytes=1 << 20, progress=False)
        writer.from_source(fd.vision.ImageFolder(folder / "images" / split))


def pack_shards(split: str) -> None:
    """Small raw images cost more disk than JPEGs, and no decoding in any epoch."""
    fields = {"jpg": fd.pack.RGBImageField("raw", max_resolution=64), "cls": fd.pack.IntField()}
    fd.pack.DatasetWriter(FOLDER / split, fields).from_webdataset(f"{FOLDER}/shards/{split}-*.tar")


class CLI(LightningCLI):
    def before_instantiate_classes(self) -> None:
        from examples.shapes import write_once

        for split in ("train", "val"):
            if str(FOLDER) in str(self.config) and not (FOLDER / split / "pack.json").exists():
                write_once(FOLDER / "shards", write_shards)
                pack_shards(split)

    def after_fit(self) -> None:
        if "val_accuracy" in self.trainer.callback_metrics:
            self.trainer.print(f"Validation accuracy: {self.trainer.callback_metrics['val_accuracy']:.3f}")


def main(args: list[str] | None = None) -> LightningCLI:
    return CLI(pl.LightningModule, fd.DataModule, subclass_mode_model=True, args=args)


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))  # for the config's `examples.` class path
    main()
