"""The behaviour-cloning example, run as its docstring says."""

import csv
import subprocess
import sys

import pytest
import torch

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
