"""Stores more of what a release writes: `python -m tests.releases.store_domains FOLDER`.

That is a loader state of each kind of source, two checkpoints with our objects in them, and packed data.
Run it with that release installed.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from PIL import Image
from torch.utils.data import DataLoader

import flash_data as fd
from examples.toy_robot import write_lerobot
from tests.conformance.kinds import KINDS, NUMBERS, write_files
from tests.conformance.test_conformance import batches, installed, loader

STOPPED_AFTER = 3
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
OBSERVATION = {"observation.state": np.float32([[3, 4], [5, 6]])}


class Holder(pl.LightningModule):
    def __init__(self, task=None, source=None):
        super().__init__()
        self.save_hyperparameters()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def training_step(self, batch):
        self.seen.append(batch["index"].tolist() if isinstance(batch, dict) else batch[1].tolist())
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def loaders(folder):
    """A function that makes each kind's loader."""
    makers = {name: lambda name=name: loader(name, folder) for name in filter(installed, KINDS)}
    options = {"batch_size": 8, "num_workers": 0, "shuffle_window": 32}
    own_share = fd.Stream(DataLoader(NUMBERS, 8, sampler=NUMBERS[::-1]), sharded=True)
    makers["dataloader that is split"] = lambda: fd.Loader(own_share, **options)
    makers["grouped"] = lambda: fd.Loader(NUMBERS, group_by=lambda number: number % 5, **options)
    return makers


def samples():
    return [
        {"image": Image.new("RGB", (3, 2), (n, 0, 9)), "label": n, "x": np.float32([n, -n]), "json": {"n": n}}
        for n in range(4)
    ]


def write_photos(folder):
    for number in range(12):
        (folder / str(number % 3)).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (9, 8), (20 * number, 7, 90)).save(folder / str(number % 3) / f"{number}.png")


def first_photos(task, source):
    images, labels = next(iter(fd.Loader(source, 2, task=task, train=False, num_workers=0, device="cpu")))
    return [images.flatten().tolist(), labels.tolist()]


def robot_data(folder):
    steps = [np.arange(2 * count, dtype=np.float32).reshape(count, 2) for count in (9, 14)]
    write_lerobot(folder, [{"observation.state": x, "action": 3 * x, "task": "wait"} for x in steps], 10)
    source = fd.episodes.LeRobot(
        folder, delta_timestamps={"observation.state": [-0.1, 0], "action": [0, 0.1]}
    )
    return fd.DataModule(source, task=fd.episodes.Policy(), batch_size=4, num_workers=0, seed=1)


def acts(policy):
    batch = policy.prepare_observation(OBSERVATION)
    action = policy.unnormalize("action", torch.ones(1, 2, 2), batch=batch)
    return batch["observation.state"].flatten().tolist() + action.flatten().tolist()


def fit(model, data, checkpoint=None, **options):
    trainer = pl.Trainer(max_epochs=1, enable_model_summary=False, **QUIET, **options)
    trainer.fit(model, data, ckpt_path=checkpoint)
    return trainer


def store(target):
    """Its data is written into the current folder."""
    target.mkdir(parents=True)
    write_files(Path())
    expected = {"states": {}}
    for name, make in loaders(Path()).items():
        with make() as stopped:
            batches(stopped, STOPPED_AFTER)
            state = stopped.state_dict()
        with make() as whole:
            expected["states"][name] = {"state": state, "to come": batches(whole)[STOPPED_AFTER:]}

    write_photos(Path("photos"))
    task = fd.vision.Classification(2, mean=(0.5, 0.4, 0.3), std=(0.2, 0.3, 0.4))
    source = fd.vision.ImageFolder("photos")
    data = fd.DataModule(source, task=task, batch_size=2, num_workers=0, seed=1)
    fit(Holder(task, source), data, max_steps=STOPPED_AFTER).save_checkpoint(target / "hyperparameters.ckpt")
    expected["photos"] = first_photos(task, source)

    data = robot_data(Path("arm"))
    fit(Holder(), data, max_steps=STOPPED_AFTER).save_checkpoint(target / "policy.ckpt")
    expected["acts"] = acts(fd.episodes.Policy.from_checkpoint(target / "policy.ckpt"))
    expected["steps"] = fit(Holder(), data).model.seen[STOPPED_AFTER:]

    for name in ("pack", "packed.tar"):
        fd.pack.DatasetWriter(target / name, num_workers=0, progress=False).from_indexed_dataset(samples())
    (target / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    from tests.releases.store_domains import store

    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as data, contextlib.chdir(data):
        store(target)
