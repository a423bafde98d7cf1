"""preview and doctor."""

import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import yaml
from PIL import Image

import flash_data as fd
from flash_data.cli.doctor import advise
from flash_data.codecs import images
from tests.cli.conftest import jpeg, write_shard

HERE = __name__


class Painted(fd.Task):
    def __init__(self, level):
        self.level = level

    def collate(self, samples):
        return torch.zeros(len(samples), 3, 32, 32, dtype=torch.uint8)

    def on_device(self, batch):
        print("this must not reach the JSON")
        return batch + (self.level if self.training else self.level + 1)


class Model(pl.LightningModule):
    def __init__(self, level: int = 20):
        super().__init__()
        self.level = level

    def configure_task(self, stage):
        return Painted(self.level)


class Data(fd.DataModule):
    def __init__(self, root: str, **kwargs):
        super().__init__(**kwargs)
        self.root = root

    def val_source(self):
        return self.root


def config(**sections):
    Path("config.yaml").write_text(yaml.safe_dump(sections))
    return "config.yaml"


def commonest_level(path):
    levels = np.bincount(np.asarray(Image.open(path)).ravel())
    return levels[:255].argmax()


def test_preview_draws_what_the_model_receives(cli, shards):
    model = {"class_path": f"{HERE}.Model", "init_args": {"level": 77}}
    path = config(seed_everything=0, model=model, data={"train": shards, "val": shards})
    assert cli("preview", path, "--json")[1]["output"] == "preview.png"
    assert commonest_level("preview.png") == 77
    assert cli("preview", path, "--stage", "val", "-o", "new/val.png")[0] == 0
    assert commonest_level("new/val.png") == 78
    assert "no test data" in cli("preview", path, "--stage", "test")[1]


def test_preview_with_a_subclass_and_a_model_named_on_the_command_line(cli, shards):
    data = {"class_path": f"{HERE}.Data", "init_args": {"root": shards, "batch_size": 4}}
    path = config(fit={"model": {"level": 50}, "data": data})
    status, text = cli("preview", path)
    assert status == 0 and "--model" in text and "flash_data.vision.Classification" in text
    assert cli("preview", path, "--model", f"{HERE}.Model")[0] == 0
    assert commonest_level("preview.png") == 51


def test_preview_takes_a_path_and_sections_in_files_of_their_own(cli, shards, tmp_path):
    assert "flash_data.vision.Classification" in cli("preview", shards)[1]
    assert cli("preview", shards, "--model", f"{HERE}.Model", "--stage", "val")[0] == 0
    assert commonest_level("preview.png") == 21
    Path("data.yaml").write_bytes(f"\ufefftrain: {shards}\r\n".encode())
    path = config(data="data.yaml", model={"class_path": "no.Such", "init_args": {"level": 90}})
    assert cli("preview", path, "--model", f"{HERE}.Model")[0] == 0
    assert commonest_level("preview.png") == 90


def test_samples_that_no_task_fits_are_drawn_but_not_timed(cli, tmp_path):
    write_shard(tmp_path / "a.tar", {f"s{n}": {"jpg": jpeg(n, (48 + n, 32))} for n in range(2)})
    status, text = cli("preview", "a.tar")
    assert status == 0 and "not stacked" in text
    status, text = cli("doctor", "a.tar")
    assert status == 2 and "no built-in Task fits" in text


def faulty(sample):
    return sample["nothing"]


def test_a_bug_in_the_users_code_names_the_sample_without_a_traceback(cli, shards):
    status, text = cli("preview", config(data={"train": shards, "transform": f"{HERE}.faulty"}))
    assert status == 2 and "KeyError: 'nothing'" in text and "sample 's" in text and "File " not in text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"batch_sise": 3}, "batch_sise"),
        ({"batch_size": "many"}, "many"),
        ({"task": {"class_path": "flash_data.vision.Detection", "init_args": {"sise": 3}}}, "'sise'"),
        ({"transform": f"{HERE}.nothing"}, "no attribute 'nothing'"),
        ({"train": {"class_path": "flash_data.WebDatast"}}, "attribute WebDatast"),
        ({"train": {"class_path": "flash_data.WebDataset", "init_args": {"urls": "x.tar"}}}, "no such file"),
    ],
)
def test_a_wrong_config_gets_a_short_reason(cli, data, message):
    status, text = cli("preview", config(data=data))
    assert status == 2 and message in text and len(text) < 250 and "<class" not in text


def dawdle(sample):
    time.sleep(0.005)
    return sample


def doctor(cli, source, **data):
    task = {"class_path": "flash_data.vision.Classification", "init_args": {"size": 16}}
    path = config(data={"train": source, "task": task, "batch_size": 8, **data})
    status, found = cli("doctor", path, "--seconds", "0.2", "--json")
    assert status == 0, found
    return found


def doctor_advice(found, **changes):
    """What doctor would have said, had it found these instead."""
    return advise(SimpleNamespace(**found | changes))


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    monkeypatch.setattr("flash_data.cli.doctor.default_workers", lambda: 1)


@pytest.mark.parametrize(
    ("option", "stage", "advice"), [("transform", "read", "cache="), ("augment", "augment", "on_device")]
)
def test_doctor_finds_the_slow_stage(cli, shards, option, stage, advice):
    found = doctor(cli, shards, num_workers=0, **{option: f"{HERE}.dawdle"})
    times = found["milliseconds_per_sample"]
    assert list(times) == ["read", "decode", "augment", "collate", "copy"]
    assert times[stage] >= 4 and max(times, key=times.get) == stage
    assert advice in found["advice"]


def test_doctor_notices_idle_cores_and_python_on_threads(cli, shards, monkeypatch):
    slow = {"augment": f"{HERE}.dawdle"}
    assert 'executor="process"' in doctor(cli, shards, num_workers=2, executor="thread", **slow)["advice"]
    monkeypatch.setattr("flash_data.cli.doctor.default_workers", lambda: 8)
    assert "remove num_workers" in doctor(cli, shards, num_workers=0, **slow)["advice"]


def test_doctor_on_large_photos_with_and_without_the_fast_path(cli, tmp_path, monkeypatch):
    write_shard(tmp_path / "big.tar", {f"s{n}": {"jpg": jpeg(0, (800, 600)), "cls": b"0"} for n in range(8)})
    monkeypatch.setattr(images, "_why_not", None)
    found = doctor(cli, "big.tar", num_workers=0)
    found["milliseconds_per_sample"]["decode"] = 1000  # whatever a busy machine has measured
    assert found["fast_path"] and "--max-resolution 32" in doctor_advice(found)
    assert "max_side=32" in doctor_advice(found, cached=True)
    assert "more CPU cores" in doctor_advice(found, cached=True, max_side=32)
    assert "more CPU cores" in doctor_advice(found, image_side=None)  # stored raw
    assert "--images raw" in doctor_advice(found, image_side=20)
    assert "enlarged" in doctor_advice(found, image_side=4)
    assert "take flash_data.dali.Images off" in doctor_advice(found, through_dali=True)
    monkeypatch.setattr(images, "_why_not", "the C extension was not built")
    status, text = cli("doctor", "config.yaml", "--seconds", "0.1")
    assert status == 0 and "off: the C extension was not built" in text and "decode (python)" in text
    assert "get the fast path" in doctor_advice(found, slow_because="the C extension was not built")
    assert "--device nowhere cannot be used" in cli("doctor", "config.yaml", "--device", "nowhere")[1]
