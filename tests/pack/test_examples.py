from pathlib import Path

import pytest

CONFIGS = Path(__file__).parents[2] / "configs"


def fit(example, config, *options):
    arguments = ["fit", f"--config={CONFIGS / config}", "--trainer.enable_progress_bar=false", *options]
    return example.main(arguments).trainer.callback_metrics


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["example"])
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # so that what seed_everything sets is undone
        monkeypatch.setenv(name, "0")


@pytest.mark.parametrize("train", ["train", "train.beton"])
def test_linear_regression_reaches_the_noise(train):
    from examples import linear_regression

    metrics = fit(linear_regression, "linear_regression.yaml", f"--data.train=data/regression/{train}")
    assert metrics["val_error"] < 1.2 * linear_regression.NOISE**2


@pytest.mark.slow
def test_packed_images_are_learnt():
    from examples import packed_images

    assert fit(packed_images, "packed_images.yaml")["val_accuracy"] > 0.85
