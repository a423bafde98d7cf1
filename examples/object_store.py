"""Trains the classifier from shards in an S3 bucket.

    pip install ".[examples,s3]" "moto[server]"
    python examples/object_store.py fit --config configs/object_store.yaml

So that it needs no account, it first serves the config's example bucket itself, on this host.
"""

import io
import logging
import os
import socket
import sys
import tarfile
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import pytorch_lightning as pl
from pytorch_lightning.cli import LightningCLI

import flash_data as fd

BUCKET = "s3://example-shapes"


def draw_shard(first: int, count: int) -> bytes:
    from examples.shapes import draw_scene

    rng, buffer = np.random.default_rng(first), io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as shard:
        for number in range(first, first + count):
            jpeg, _, (label,) = draw_scene(rng, 1, (60, 110))
            for extension, data in (("jpg", jpeg), ("cls", b"%d" % label)):
                member = tarfile.TarInfo(f"{number:06d}.{extension}")
                member.size = len(data)
                shard.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def serve_bucket(options: dict[str, Any]) -> None:
    import s3fs
    from moto.server import ThreadedMotoServer

    address = "127.0.0.1", urlsplit(options["endpoint_url"]).port
    socket.create_server(address).close()  # fails if the port is taken, perhaps by a real store
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    ThreadedMotoServer(*address, verbose=False).start()
    store = s3fs.S3FileSystem(**options, client_kwargs={"region_name": "eu-west-1"})
    store.mkdir(BUCKET)
    for number, name in enumerate([*(f"train-{n:03d}" for n in range(6)), "val-000"]):
        store.pipe_file(f"{BUCKET}/{name}.tar", draw_shard(200 * number, 200))


class CLI(LightningCLI):
    def before_instantiate_classes(self) -> None:
        data = self.config[self.subcommand].data
        options = getattr(getattr(data.train, "init_args", None), "storage_options", None) or {}
        on_this_host = urlsplit(options.get("endpoint_url", "")).hostname == "127.0.0.1"
        if BUCKET in str(data) and on_this_host and os.environ.get("LOCAL_RANK", "0") == "0":
            serve_bucket(options)

    def after_fit(self) -> None:
        if "val_accuracy" in self.trainer.callback_metrics:
            self.trainer.print(f"Validation accuracy: {self.trainer.callback_metrics['val_accuracy']:.3f}")


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))  # for the config's `examples.` class path
    CLI(pl.LightningModule, fd.DataModule, subclass_mode_model=True)
