import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch

import flash_data as fd
from examples.detection import Detector
from flash_data.vision import Classification, Detection
from tests.support.shards import write_samples
from tests.vision.test_tasks import SCENES

ROOT = Path(__file__).parents[2]
QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    samples = [{**sample, "jpg": sample["jpg"].data} for sample in SCENES]
    return str(write_samples(tmp_path_factory.mktemp("scenes") / "scenes.tar", samples))


class Detr(pl.LightningModule):
    def __init__(self):
        from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

        super().__init__()
        backbone = ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"])
        sizes = {
            "d_model": 32,
            "encoder_ffn_dim": 16,
            "decoder_ffn_dim": 16,
            "num_queries": 5,
            "num_labels": 3,
        }
        self.net = DetrForObjectDetection(
            DetrConfig(backbone_config=backbone, encoder_layers=1, decoder_layers=1, **sizes)
        )
        self.losses = []

    def configure_task(self, stage):
        return Detection(64, keep_ratio=True, layout="detr")

    def training_step(self, batch):
        self.losses.append(self.net(**batch).loss)
        return self.losses[-1]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4)


def test_one_datamodule_feeds_torchvision_and_detr(shard):
    data = fd.DataModule(shard, shard, predict=shard, batch_size=8)
    trainer, detector = pl.Trainer(max_epochs=1, **QUIET), Detector(num_classes=3, size=64)
    trainer.fit(detector, datamodule=data)
    assert trainer.callback_metrics["loss"].isfinite() and trainer.callback_metrics["val_images"] == 24
    predictions = [one for batch in trainer.predict(detector, datamodule=data) for one in batch]
    assert [(one["key"], one["image_id"]) for one in predictions] == [
        (f"{n:06d}", 100 + n) for n in range(24)
    ]

    detr = Detr()
    pl.Trainer(max_epochs=1, limit_val_batches=0, **QUIET).fit(detr, datamodule=data)
    assert len(detr.losses) == 3 and torch.stack(detr.losses).isfinite().all()


@pytest.mark.parametrize("cache", [None, "memory"])
def test_predicting_needs_no_labels_and_carries_keys(cache):
    def batch(task):
        data = fd.DataModule(predict=[(sample["jpg"],) for sample in SCENES[:3]], task=task, cache=cache)
        return next(iter(data.predict_dataloader()))

    _, labels, keys = batch(Classification(16))
    assert (labels.tolist(), keys) == ([-1] * 3, [0, 1, 2])
    assert [target["key"] for target in batch(Detection(16))[1]] == [0, 1, 2]
    assert batch(Detection(16, layout="yolo"))["key"] == [0, 1, 2]


@pytest.mark.parametrize("task", [Classification(48, color=True), Detection(48), Detection(48, max_side=64)])
def test_batches_depend_on_neither_workers_nor_cache(shard, task):
    def epochs(**options):
        loader = fd.Loader(shard, 7, task=task, **options)
        batches = [list(loader), list(loader)]
        loader.close()
        return batches

    expected = epochs(num_workers=0)
    assert not torch.equal(expected[0][0][0], expected[1][0][0])
    for options in ({"num_workers": 3}, {"num_workers": 1, "executor": "process"}, {"cache": "memory"}):
        torch.testing.assert_close(epochs(**options), expected, atol=0, rtol=0)


def test_a_subclass_sees_its_step_called(shard):
    class Inverted(Detection):
        def augment(self, sample, rng):
            sample = super().augment(sample, rng)
            return {**sample, "image": 255 - sample["image"]}

    plain, inverted = (
        next(iter(fd.Loader(shard, 8, task=kind(64), num_workers=0))) for kind in (Detection, Inverted)
    )
    torch.testing.assert_close(inverted, (255 - plain[0], plain[1]), atol=1e-3, rtol=0)


def test_show_batch(shard):
    for task in (Classification(32, mean=[0.5] * 3), Detection(None)):
        assert fd.DataModule(shard, task=task, batch_size=4).show_batch().width > 256


@pytest.mark.gpu
def test_batches_reach_the_gpu_unchanged(shard):
    on_cpu, on_gpu = (
        list(fd.Loader(shard, 8, task=Detection(48), device=device)) for device in ("cpu", "cuda")
    )
    assert on_gpu[0][0].is_cuda
    torch.testing.assert_close(on_gpu, on_cpu, check_device=False)


def run_example(folder, script, *arguments):
    command = [sys.executable, ROOT / "examples" / script, *arguments, "--trainer.enable_progress_bar=false"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    return float(re.search(r"Validation .*: (\S+)", done.stdout)[1])


@pytest.mark.slow
@pytest.mark.timeout(1000)
def test_the_demo_learns(tmp_path):
    assert run_example(tmp_path, "demo.py") > 0.3


@pytest.mark.slow
@pytest.mark.timeout(1000)
def test_mask_rcnn_learns_on_two_ranks(tmp_path):
    arguments = [
        f"--config={ROOT}/configs/mask_rcnn.yaml",
        "--trainer.devices=2",
        "--trainer.accelerator=cpu",
    ]
    assert run_example(tmp_path, "detection.py", "fit", *arguments) > 0.3


@pytest.mark.slow
@pytest.mark.timeout(1000)
def test_the_classifier_learns(tmp_path):
    assert (
        run_example(tmp_path, "classification.py", "fit", f"--config={ROOT}/configs/classification.yaml")
        > 0.8
    )


@pytest.mark.slow
@pytest.mark.timeout(1000)
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("form", ["folder", "shards"])
def test_the_demo_trains_on_real_coco(tmp_path, real_data, form, ranks):
    paths = {split: real_data / "coco-mini" / f"{split}2017" for split in ("train", "val")}
    val_images = len(fd.as_source(paths["val"]))
    for split in paths if form == "shards" else ():
        samples = [
            {
                "jpg": sample["image"].data,
                "json": {name: sample[name].tolist() for name in ("boxes", "labels", "iscrowd")},
            }
            for sample in fd.as_source(paths[split])
        ]
        write_samples(tmp_path / f"{split}-0.tar", samples[:3])
        write_samples(tmp_path / f"{split}-1.tar", samples[3:])
        paths[split] = tmp_path / f"{split}-*.tar"
    logger = json.dumps({"class_path": "CSVLogger", "init_args": {"save_dir": "logs"}})
    arguments = [f"--data.{split}={path}" for split, path in paths.items()]
    arguments += ["--data.batch_size=4", "--trainer.max_epochs=2", f"--trainer.devices={ranks}"]
    assert (
        run_example(
            tmp_path, "demo.py", *arguments, "--trainer.accelerator=cpu", f"--trainer.logger={logger}"
        )
        >= 0
    )
    header, *rows = (
        line.split(",") for line in next(tmp_path.glob("logs/**/metrics.csv")).read_text().splitlines()
    )
    assert [row[header.index("val_images")] for row in rows].count(f"{val_images}.0") == 2
