import sys
from pathlib import Path

import pytest
import yaml

import flash_data as fd
from examples.any_input import main
from tests.support.ranks import run_ranks

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("input_*.yaml"))
QUIET = [
    "--trainer.enable_progress_bar=false",
    "--trainer.enable_model_summary=false",
    "--trainer.accelerator=cpu",
]
QUICK = ("input_generator", "input_mix", "input_table")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["any_input.py"])


@pytest.mark.parametrize(
    "config",
    [
        pytest.param(path, id=path.stem, marks=() if path.stem in QUICK else pytest.mark.slow)
        for path in CONFIGS
    ],
)
def test_each_config_learns(config):
    metrics = main(["fit", f"--config={config}", *QUIET]).trainer.callback_metrics
    accuracies = [value for name, value in metrics.items() if "accuracy" in name]
    assert accuracies and min(accuracies) > 0.9
    (saved,) = Path("runs").glob("**/config.yaml")
    given, kept = (yaml.safe_load(path.read_text())["data"]["train"] for path in (config, saved))
    assert "Namespace" not in saved.read_text()
    assert kept["class_path"] == given["class_path"]


def test_a_stream_takes_a_dataset_from_yaml():
    inner = "{class_path: examples.any_input.PointStream}"
    train = f"--data.train={{class_path: flash_data.Stream, init_args: {{obj: {inner}, length: 600}}}}"
    cli = main(["fit", f"--config={CONFIGS[0]}", train, "--trainer.max_epochs=1", *QUIET])
    assert isinstance(cli.datamodule.source("train"), fd.Stream)
    assert cli.trainer.num_training_batches == 19


@pytest.mark.slow
def test_each_config_learns_on_two_ranks():
    def accuracies():
        sys.argv = ["any_input.py"]
        ddp = [
            "--trainer.devices=2",
            "--trainer.strategy=ddp",
            "--trainer.logger=false",
            "--data.num_workers=1",
        ]
        found = {}
        for config in CONFIGS:
            metrics = main(["fit", f"--config={config}", *QUIET, *ddp]).trainer.callback_metrics
            found[config.stem] = min(float(value) for name, value in metrics.items() if "accuracy" in name)
        return found

    first, second = run_ranks(accuracies, 2, timeout=230)
    assert first == second and min(first.values()) > 0.9
