"""The examples, run as their docstrings say."""

import csv
import re
import shutil
import subprocess
import sys

import pytest
import torch
import yaml

import flash_data as fd
from examples.co_training import Generalist
from flash_data.episodes import LeRobot

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture
def fit(tmp_path, pytestconfig):
    def run(config, name, *arguments):
        """Train, and return each epoch's validation loss and the last checkpoint."""
        logger = f"{{class_path: CSVLogger, init_args: {{save_dir: runs, name: {name}}}}}"
        command = [sys.executable, pytestconfig.rootpath / "examples/behavior_cloning.py", "fit"]
        command += ["--config", pytestconfig.rootpath / "configs" / config, "--trainer.accelerator=cpu"]
        command += [f"--trainer.logger={logger}", "--trainer.enable_progress_bar=false", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=400)
        assert done.returncode == 0, done.stderr
        folder = tmp_path / "runs" / name / "version_0"
        with open(folder / "metrics.csv") as file:
            losses = [float(row["val_loss"]) for row in csv.DictReader(file) if row.get("val_loss")]
        [checkpoint] = folder.glob("checkpoints/*.ckpt")
        return losses, checkpoint

    return run


def test_it_learns_the_toy_task(fit):
    losses, _ = fit("behavior_cloning.yaml", "toy")
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_learns_from_gr00t_and_resumes(real_data, tmp_path, fit, ranks):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/gr00t").symlink_to(real_data / "lerobot/gr00t_picknplace_v20")
    config, devices = "behavior_cloning_gr00t.yaml", f"--trainer.devices={ranks}"
    losses, whole = fit(config, "whole", devices)
    print(f"validation loss on {ranks} ranks:", losses)
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.9 * losses[0]
    _, halfway = fit(config, "first", devices, "--trainer.max_epochs=3")
    later, resumed = fit(config, "second", devices, f"--ckpt_path={halfway}")
    assert later == pytest.approx(losses[3:])
    torch.testing.assert_close(*(torch.load(path)["state_dict"] for path in (resumed, whole)))


PREPARE = """
import sys, torch, flash_data as fd
policy = fd.episodes.Policy.from_checkpoint(sys.argv[1])
torch.save([policy.prepare_observation(one) for one in torch.load("observations.pt")], "prepared.pt")
"""


@pytest.mark.parametrize("name", ["co_training", "co_training_real"])
def test_it_co_trains_and_acts_without_the_data(request, tmp_path, pytestconfig, monkeypatch, name):
    def python(*arguments):
        done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return done.stdout

    monkeypatch.chdir(tmp_path)
    script, config = (
        pytestconfig.rootpath / "examples/co_training.py",
        pytestconfig.rootpath / f"configs/{name}.yaml",
    )
    if name.endswith("real"):
        (tmp_path / "data").mkdir()
        (tmp_path / "data/lerobot").symlink_to(request.getfixturevalue("real_data") / "lerobot")
    python(
        script, "fit", "--config", config, "--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"
    )

    settings, checkpoint = yaml.safe_load(config.read_text()), f"runs/{name}/last.ckpt"
    train, val = (
        [s["init_args"] for s in settings["data"][stage]["init_args"]["sources"]]
        for stage in ("train", "val")
    )
    mixes = (fd.Mix([LeRobot(**arguments) for arguments in stage]) for stage in (train, val))
    task = Generalist(**settings["model"]).configure_task("val")
    loader = fd.DataModule(*mixes, batch_size=10_000, task=task, num_workers=0).val_dataloader()
    batch = loader.task.on_device(next(iter(loader)))
    observations, rows, first = [], [], 0
    for arguments in val:
        # As the robot gives it: under its own names, at its own size, and without the action.
        stored = {new: old for old, new in arguments["rename"].items()}
        steps = {
            stored.get(key, key): offsets
            for key, offsets in arguments["delta_steps"].items()
            if key != "action"
        }
        source = LeRobot(arguments["root"], episodes=arguments["episodes"], delta_steps=steps)
        observations.append({key: torch.from_numpy(source[5][key]) for key in steps})
        rows.append(first + 5)
        first += len(source)
    torch.save(observations, "observations.pt")
    shutil.rmtree("data")

    python("-c", PREPARE, checkpoint)
    for row, prepared in zip(rows, torch.load("prepared.pt"), strict=True):
        assert prepared.keys() >= {"top", "side", "observation.state", "dataset_index", "action_anchor"}
        for key, value in prepared.items():
            assert torch.equal(value[0], batch[key][row]), key
    if name == "co_training":
        print(output := python(script, "act", checkpoint))
        left = list(map(int, re.findall(r"(\d+)% of the way", output)))
        assert len(left) == 2 and max(left) < 50
