"""The DALI examples, from their YAML."""

import sys
from pathlib import Path

import pytest
import torch

import flash_data as fd
from examples import classification, dali_detection

CONFIGS = Path(__file__).parents[2] / "configs"
DETECTION = ["dali_detection.yaml", "dali_own_pipeline.yaml"]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", sys.argv[:1])
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")


@pytest.fixture
def few_shapes():
    dali_detection.SHAPES.mkdir(parents=True)
    dali_detection.write_raw_shards(dali_detection.SHAPES, (21, 12, 19))


def fit(example, config, *options):
    quiet = ["--trainer.enable_progress_bar=false", "--trainer.accelerator=cpu"]
    return example.main(["fit", "--config", str(CONFIGS / config), *quiet, *options]).trainer


@pytest.mark.parametrize("config", DETECTION)
def test_the_detector_trains_and_its_saved_config_runs_again(config, few_shapes):
    trainer = fit(dali_detection, config, "--trainer.max_epochs=1")
    assert (trainer.global_step, trainer.callback_metrics["val_images"]) == (3, 19)
    assert fit(dali_detection, Path(trainer.log_dir).resolve() / "config.yaml").global_step == 3


def test_the_own_pipeline_reads_what_the_native_path_does(few_shapes):
    shards = str(dali_detection.SHAPES / "val-*.tar")
    kwargs = {"shards": shards, "size": 64}
    own = fd.dali.Pipeline(
        dali_detection.boxes_pipeline, outputs=["image", "boxes", "labels"], kwargs=kwargs, collate=True
    )
    native = fd.as_source(shards).map(fd.vision.ReadBoxes("bboxes", "labels", "xywh", normalized=True))
    (images, targets), (native_images, native_targets) = (
        next(iter(fd.Loader(source, 19, task=fd.vision.Detection(64), train=False)))
        for source in (own, native)
    )
    assert (images.float() - native_images).abs().mean() < 1.5
    assert targets[0]["boxes"].shape == (0, 4)
    for target, expected in zip(targets, native_targets, strict=True):
        torch.testing.assert_close(target["boxes"], expected["boxes"], atol=1e-3, rtol=0)
        torch.testing.assert_close(target["labels"], expected["labels"])


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("config", DETECTION)
def test_the_detector_learns(config):
    assert fit(dali_detection, config).callback_metrics["val_map_50"] > 0.3


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_classifier_learns():
    assert fit(classification, "dali_classification.yaml").callback_metrics["val_accuracy"] > 0.7
