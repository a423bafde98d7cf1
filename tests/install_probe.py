"""What tests/installs.py runs inside each fresh environment, in a folder of sample data.

    python install_probe.py NAME...

It may import only what the install under test provides.
"""

import importlib.metadata
import json
import re
import sys
from pathlib import Path

import pytorch_lightning as pl
import torch

import flash_data as fd

SAMPLES, EVENTS = 24, 500


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 2)
        self.labels = []

    def configure_task(self, stage):
        return fd.vision.Classification(32)

    def training_step(self, batch):
        images, labels = batch
        self.labels += labels.tolist()
        return torch.nn.functional.cross_entropy(self.layer(images.mean((2, 3))), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def train(source="shards/*.tar"):
    model = Model()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    pl.Trainer(max_epochs=1, accelerator="cpu", **quiet).fit(model, fd.DataModule(source, batch_size=8))
    assert sorted(model.labels) == [0] * (SAMPLES // 2) + [1] * (SAMPLES // 2), model.labels


def extensions():
    """Prints the C extensions that training has loaded."""
    train()
    print(json.dumps(sorted(name for name in sys.modules if name.startswith("flash_data.codecs._"))))


def base():
    """What needs no extra, besides the above."""
    train("photos")
    train("ready.pack")
    count_labels("foreign/mosaic/gz")
    train(fd.as_source("shards/*.tar").cache("cache"))
    http()


def http():
    train(Path("http-url").read_text())


def s3():
    train("s3://bucket/shard-{000000..000001}.tar")


def zstd():
    train("shard.tar.zst")


def arrow():
    fd.pack.DatasetWriter("new.pack", overwrite=True).from_source("shards/*.tar")
    train("new.pack")
    assert next(iter(fd.Loader("rows.parquet", train=False)))["n"].tolist() == [1, 2, 3]


def webdataset():
    writer = fd.pack.DatasetWriter("piped.pack", overwrite=True)
    writer.from_webdataset("shards/*.tar", lambda shard: shard.decode("rgb8").to_tuple("jpg", "cls"))
    train("piped.pack")


def count_events(path):
    task = fd.events.Classification(fd.events.ToFrame((40, 30, 2), n_time_bins=2))
    frames, _ = next(iter(fd.Loader(path, task=task)))
    assert frames.sum() == EVENTS


def events():
    count_events("evt3.raw")
    count_events("dsec.h5")


def aedat4():
    count_events("dv.aedat4")


def es():
    count_events("stream.es")


def episodes():
    source = fd.episodes.LeRobot("./reaching", delta_timestamps={"observation.image": [-0.1, 0.0]})
    batch = next(iter(fd.Loader(source, 4, task=fd.episodes.Policy(), device="cpu")))
    assert batch["observation.image"].shape == (4, 2, 3, 64, 64)


def masks():
    sample = {"image": torch.zeros(3, 8, 8, dtype=torch.uint8), "boxes": [[0, 0, 4, 2]], "labels": [1]}
    samples = [{**sample, "masks": [[[0, 0, 4, 0, 4, 2, 0, 2]]]}]
    _, targets = next(iter(fd.Loader(samples, task=fd.vision.Detection(8), train=False, device="cpu")))
    assert targets[0]["masks"].sum() == 8


def count_labels(path):
    _, labels = next(iter(fd.Loader(path, 8, task=fd.vision.Classification(8), train=False)))
    assert labels.tolist() == list(range(6))


def images():
    count_labels("foreign/mosaic/gz")  # its pictures are PNGs
    assert "imagecodecs" in sys.modules


def mds():
    for compression in ("snappy", "br", "zstd"):
        count_labels(f"foreign/mosaic/{compression}")


def tfrecord():
    count_labels("foreign/tensorflow/gzip")


def dali():
    train(fd.dali.Images("shards/*.tar"))


def missing():
    """Prints the error that each feature gives without its extra."""
    errors = {}
    for probe in (s3, zstd, mds, tfrecord, arrow, webdataset, events, aedat4, es, episodes, masks, dali):
        try:
            probe()
        except ModuleNotFoundError as error:
            errors[probe.__name__] = str(error)
    print(json.dumps(errors))


def licences():
    """No installed package's own licence is the GPL or the AGPL."""
    for package in importlib.metadata.distributions():
        about = package.metadata
        stated = [about["License-Expression"] or "", (about["License"] or "").strip().partition("\n")[0]]
        stated += [line for line in about.get_all("Classifier", []) if line.startswith("License")]
        copyleft = re.search(r"(?<!L)GPL|GNU (Affero )?General Public", " ".join(stated), re.IGNORECASE)
        assert not copyleft, (about["Name"], stated)


if __name__ == "__main__":
    assert Path(fd.__file__).is_relative_to(sys.prefix), f"{fd.__file__} is not the installed copy"
    for name in sys.argv[1:]:
        globals()[name]()
