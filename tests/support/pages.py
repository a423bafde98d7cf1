"""Lets a page of the docs run the YAML that it shows."""

import re
from pathlib import Path
from unittest import mock

from pytorch_lightning import LightningModule
from pytorch_lightning.cli import LightningCLI

import flash_data as fd

DOCS = Path(__file__).parents[2] / "docs"


def yaml_of(page, number=0):
    path = DOCS / page
    return re.findall(r"^```yaml\n(.*?)^```", path.read_text(), re.MULTILINE | re.DOTALL)[number]


def datamodule_of(page, number=0):
    """As LightningCLI builds it from a YAML block that has only `data`."""
    Path("page.yaml").write_text(yaml_of(page, number))
    options = {"run": False, "seed_everything_default": False, "trainer_defaults": {"logger": False}}
    with mock.patch("sys.argv", ["page", "--config", "page.yaml"]):
        return LightningCLI(LightningModule, fd.DataModule, **options).datamodule


def fit(page, number=0, *arguments):
    """Runs `fit` with one of a guide's configs, whose `train.py` is the page's own code."""
    Path("page.yaml").write_text(yaml_of(page, number).replace("class_path: train.", "class_path: page."))
    with mock.patch(
        "sys.argv", ["train.py", "fit", "--config", "page.yaml", "--trainer.max_epochs=1", *arguments]
    ):
        return LightningCLI(LightningModule, fd.DataModule, subclass_mode_model=True)
