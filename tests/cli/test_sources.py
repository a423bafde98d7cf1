"""inspect, check, index, pack and cache."""

import argparse
import contextlib
import json
import os
import pty
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import pytest
from torchvision.transforms import v2

import flash_data as fd
from flash_data.cli.config import load_config
from flash_data.sources.shards import counts as shard_counts
from tests.cli.conftest import jpeg, labelled, write_shard
from tests.pack.support import encoded


def data_of(path):
    return load_config(argparse.Namespace(source=[path]), with_model=False).data


def test_inspect_describes_fields_and_shards(cli, shards):
    status, found = cli("inspect", shards, "--json")
    assert (status, found["format"], found["samples"], found["shards"]["count"]) == (0, "WebDataset", 45, 3)
    assert found["shards"]["sizes"]["greatest"] == os.path.getsize("shards/part-2.tar")
    assert found["fields"]["jpg"]["shape"] == [32, [48, 52]]
    assert found["fields"]["cls"]["range"] == [0, 2]
    assert found["task"] == {"class_path": "flash_data.vision.Classification"}
    text = cli("inspect", shards, "--samples", 6)[1]
    assert "32 x 48.." in text and "Fields of 6 samples" in text


class Nested:
    """Tar members with dots, JSON at several depths, and pairs with a label or a target."""

    def __init__(self, form: str):
        self.form = form

    def __call__(self, sample):
        image, target = sample["jpg"], {"id": 3, "scores": {"clip": 0.5}}
        forms = {"members": sample, "label": (image, 3), "target": (image, target), "list": [image, 3]}
        return forms[self.form]


@pytest.mark.parametrize("form", ["members", "label", "target", "list"])
def test_inspect_prints_the_names_that_views_keeps(cli, tmp_path, form):
    notes = b'{"similarity": 0.5, "a.b": 1, "deep": {"score": 2, "ids": [1, 2]}}'
    members = {"jpg": jpeg(0), "json": notes, "en.txt": b"hi", "meta": b"x", "meta.json": notes}
    write_shard(tmp_path / "a.tar", {"s0": members, "s1": members})
    transform = {"class_path": f"{__name__}.Nested", "init_args": {"form": form}}
    Path("config.yaml").write_text(json.dumps({"data": {"train": "a.tar", "transform": transform}}))
    fields = cli("inspect", "config.yaml", "--json")[1]["fields"]
    names = [name for name, field in fields.items() if field["type"] != "encoded image"]
    task = fd.vision.Views([[v2.Resize((8, 8))]], keep=names)
    (batch,) = fd.Loader(fd.as_source("a.tar").map(Nested(form)), 2, task=task, num_workers=0)
    assert names and set(batch) == {"views", *names}
    for name in names:
        if fields[name]["range"]:
            assert [(kept := np.asarray(batch[name])).min(), kept.max()] == fields[name]["range"]


@pytest.mark.parametrize(
    ("targets", "task"),
    [
        ({"json": b'{"label": 1}'}, "Classification"),
        ({"json": b'{"boxes": [[0, 0, 4, 4]], "labels": [1]}'}, "Detection"),
        ({"png": encoded(np.zeros((32, 48), np.uint8), "PNG")}, "Segmentation"),
        ({"seg.png": encoded(np.zeros((32, 48), np.uint8), "PNG")}, "Segmentation"),
        ({"json": b'{"other": {"label": 1}}'}, None),
    ],
)
def test_inspect_names_a_task_only_if_it_reads_the_samples(cli, tmp_path, targets, task):
    write_shard(tmp_path / "a.tar", {"s0": {"jpg": jpeg(0), **targets}})
    found = cli("inspect", "a.tar", "--json")[1]["task"]
    assert found == (task and {"class_path": f"flash_data.vision.{task}"})
    assert cli("preview", "a.tar")[0] == 0


def test_inspect_reads_few_of_many_shards(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(shard_counts, "QUICK_LOOK_BYTES", 0)
    write_shard(tmp_path / "00.tar", labelled([0]))
    for number in range(1, 40):
        os.link("00.tar", f"{number:02}.tar")
    status, found = cli("inspect", "*.tar", "--json")
    assert (status, found["samples"], found["sampled"]) == (0, None, 8)
    assert "flash-data index" in found["notes"][0]


def test_inspect_stops_early_on_large_samples(cli, shards, monkeypatch):
    monkeypatch.setattr("flash_data.cli.opening._SAMPLED_BYTES", 3 * len(jpeg(0)))
    assert cli("inspect", shards, "--json")[1]["sampled"] in (3, 4)


def test_inspect_guesses_a_sensor_that_no_header_gives(cli):
    events = np.array([(3, 9, 0, 1), (20, 1, 50, 0)], [(name, "i8") for name in "xytp"])
    np.save("events.npy", events)
    found = cli("inspect", "events.npy", "--json")[1]
    assert found["fields"]["events.t"]["range"] == [0, 50] and "guess" in found["notes"][0]
    assert found["task"]["init_args"]["representation"]["init_args"]["sensor_size"] == [21, 10, 2]


@pytest.mark.parametrize("name", ["a: b #c", "123", "no", "é 'q' \"r\"", "- x", "&x!", "two\nlines"])
def test_the_printed_yaml_loads(cli, tmp_path, name):
    write_shard(tmp_path / name / "a.tar", labelled(range(3)))
    text = cli("inspect", f"./{name}" if name.startswith("-") else name)[1]
    Path("config.yaml").write_text(text[text.index("# To load") :].replace("# task:", "task:"), "utf-8")
    images, labels = next(iter(data_of("config.yaml").train_dataloader()))
    assert images.shape == (3, 3, 224, 224) and sorted(labels.tolist()) == [0, 1, 2]


def test_the_printed_yaml_keeps_patterns_lists_and_dots(cli, shards, tmp_path):
    write_shard(tmp_path / "dots.tar", {f"a.{n}": {"txt": b"x"} for n in range(4)})
    cases = {
        ("{shards,shards}/part-0.tar",): 10,
        (shards, "shards/*1.tar"): 55,
        ("dots.tar", "--dots", "key"): 4,
    }
    for arguments, count in cases.items():
        Path("config.yaml").write_text(cli("inspect", *arguments, "--json")[1]["yaml"])
        assert len(list(data_of("config.yaml").source("train"))) == count


@pytest.mark.parametrize("workers", [1, 3])
def test_check_lists_every_bad_sample_and_shard(cli, tmp_path, workers):
    samples = labelled(range(80))
    samples["s3"]["jpg"] = samples["s3"]["jpg"][:-200]
    samples["s4"]["cls"] = b"not a number"
    samples["s70"]["jpg"] = b""
    write_shard(tmp_path / "a.tar", samples)
    write_shard(tmp_path / "b.tar", labelled(range(100, 110)))
    os.truncate("b.tar", 20_000)
    write_shard(tmp_path / "c.tar", {"last": {"json": b"{"}})
    status, found = cli("check", "*.tar", "--workers", workers, "--json")
    bad = [(Path(fault["file"]).name, fault["sample"]) for fault in found["sources"][0]["bad"]]
    assert (status, found["ok"]) == (1, False)
    assert bad[:3] == [("a.tar", "s3"), ("a.tar", "s4"), ("a.tar", "s70")]
    assert [file for file, _ in bad[3:]] == ["b.tar", "c.tar"]
    assert cli("inspect", "a.tar", "--samples", 80)[0] == 1


def test_check_and_inspect_an_image_folder(cli, tmp_path):
    for name in ("cat/a.jpg", "cat/b.jpg", "dog/\x1b[2Jc.jpg"):
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "photos" / name).write_bytes(jpeg(0))
    assert cli("check", "photos") == (0, "Checked 3 samples: all good.\n")
    assert cli("inspect", "photos", "--json")[1]["classes"] == ["cat", "dog"]
    assert "needs no index" in cli("index", "photos")[1]
    (tmp_path / "photos" / name).write_bytes(jpeg(0)[:900])
    status, text = cli("check", "photos")
    assert status == 1 and r"\x1b[2Jc.jpg" in text and "\x1b" not in text and "1 fault" in text


def test_check_of_a_config_covers_its_stages_task_and_lengths(cli, shards, tmp_path):
    write_shard(tmp_path / "val.tar", {**labelled(range(2)), "unlabelled": {"jpg": jpeg(0)}})
    wrong = {"class_path": "flash_data.WebDataset", "init_args": {"urls": shards, "length": 44}}
    task = {"class_path": "flash_data.vision.Classification"}
    data = {"train": shards, "val": {"photos": "val.tar"}, "test": wrong, "task": task}
    Path("config.yaml").write_text(json.dumps({"data": data}))
    status, found = cli("check", "config.yaml", "--json")
    train, val, test = found["sources"]
    assert (status, train) == (1, {"name": "train", "samples": 45, "bad": []})
    assert (val["name"], [fault["sample"] for fault in val["bad"]]) == ("val/photos", ["unlabelled"])
    assert "given as 44" in test["bad"][0]["cause"]
    assert cli("check", "config.yaml", "--stage", "train")[0] == 0


def picky(sample):
    if sample["__key__"] in ("s7", "s20"):
        raise OSError("cannot identify image file")
    return sample


def test_check_lists_what_the_users_code_raises(cli, shards):
    Path("config.yaml").write_text(json.dumps({"data": {"train": shards, "transform": f"{__name__}.picky"}}))
    status, text = cli("check", "config.yaml")
    assert status == 1 and "part-1.tar, sample 's7': OSError: cannot identify" in text and "2 faults" in text


def test_check_verifies_a_packs_checksums(cli):
    fd.pack.DatasetWriter("numbers", num_workers=0).from_indexed_dataset([{"n": 0x1122334455}] * 4)
    assert cli("check", "numbers")[0] == 0
    file = next(Path("numbers").glob("*.arrow"))
    file.write_bytes(file.read_bytes().replace(b"\x55\x44\x33\x22\x11", b"\x56\x44\x33\x22\x11", 1))
    status, text = cli("check", "numbers")
    assert status == 1 and "checksum" in text


def test_index_gives_loaders_a_length(cli, shards, monkeypatch):
    monkeypatch.setattr(shard_counts, "QUICK_LOOK_BYTES", 0)
    assert cli("index", shards, "--count-only") == (0, "45 samples in 3 shards.\n")
    alike = [f"pipe:cat {path[:-2]}?r" for path in fd.WebDataset(shards).shards()]  # all have one name
    assert cli("index", *alike, "--count-only") == (0, "45 samples in 3 shards.\n")
    with pytest.raises(TypeError, match="flash-data index"):
        len(fd.Loader(shards, 10))
    status, found = cli("index", shards, "--json")
    assert (status, list(found["sources"][0]["shards"].values())) == (0, [5, 10, 30])
    assert len(fd.Loader(shards, 10)) == 5


@pytest.mark.parametrize("output", ["out.pack", "out.beton", "out/part-%03d.tar"])
def test_pack_writes_what_loads_again(cli, shards, output):
    assert (
        cli("pack", shards, "-o", output, "--workers", 1, "--max-resolution", 24, "--json")[1]["samples"]
        == 45
    )
    written = output.replace("%03d", "*")
    samples = list(fd.as_source(written))
    assert [int(sample["cls"]) for sample in samples] == [n % 3 for n in range(45)]
    assert {sample["jpg"].width for sample in samples} == {24}
    assert cli("check", written)[0] == 0
    status, text = cli("pack", shards, "-o", output)
    assert status == 2 and "--overwrite" in text


@pytest.mark.parametrize("output", ["out.pack", "out.beton", "out.tar"])
def test_pack_a_coco_folder(cli, tmp_path, output):
    (tmp_path / "coco").mkdir()
    Path("coco/a.jpg").write_bytes(jpeg(0))
    coco = {
        "images": [{"id": 7, "file_name": "a.jpg", "width": 48, "height": 32}],
        "annotations": [{"id": 1, "image_id": 7, "category_id": 2, "bbox": [8, 4, 16, 12]}],
        "categories": [{"id": 2, "name": "cat"}],
    }
    Path("coco/_annotations.coco.json").write_text(json.dumps(coco))
    assert cli("pack", "coco", "-o", output, "--workers", 1, "--max-resolution", 24)[0] == 0
    _, (target,) = next(iter(fd.Loader(output, train=False, task=fd.vision.Detection(None))))
    assert (target["boxes"].tolist(), target["labels"].tolist()) == ([[4, 2, 12, 8]], [2])


def test_cache_lists_and_clears(cli, shards):
    with fd.Loader(shards, 8, task=fd.vision.Classification(16), cache="kept") as loader:
        list(loader)
    Path("kept/notes.txt").write_text("mine")
    (cache,) = cli("cache", "list", "kept", "--json")[1]["caches"]
    assert cache["samples"] == 45 and cache["key"][:12] in cli("cache", "list", "kept")[1]
    assert cli("cache", "clear", "kept", "--key", "z")[0] == 2
    assert "Removed 1 cache" in cli("cache", "clear", "kept")[1]
    assert os.listdir("kept") == ["notes.txt"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "missing*.tar"], "no file matches"),
        (["check", "notes.txt"], "not in a format"),
        (["index", "notes.txt", "--stage", "val"], "not a .yaml file"),
        (["preview", "missing.yaml"], "no config file"),
        (["doctor", "notes.yaml"], "no `data:` section"),
        (["check", "notes.yaml", "notes.txt"], "one config"),
        (["pack", "notes.txt", "-o", "out-{0..3}.tar"], "place for their number"),
        (["pack", "notes.txt", "-o", "out.tar", "--shard-mb", "1"], "place for their number"),
        (["cache", "list", "missing"], "no folder"),
    ],
)
def test_mistakes_get_one_line(cli, arguments, message):
    for name in ("notes.txt", "notes.yaml"):
        Path(name).write_text("hello")
    status, text = cli(*arguments)
    assert status == 2 and message in text and text.count("\n") == 1
    assert message in cli(*arguments, "--json")[1]["error"]
    status, text = cli(*arguments, "--traceback")
    assert status == 2 and "Traceback" in text and message in text


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], text=True, timeout=120, **options)


def test_help_imports_nothing_heavy():
    code = """
import contextlib, sys
from flash_data.cli.main import main
for command in ([], *([name] for name in "inspect check index preview doctor pack cache".split())):
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
assert not {"torch", "numpy", "pytorch_lightning"} & set(sys.modules)
"""
    assert python(code, check=True, capture_output=True).stdout.count("Example: flash-data") == 7


def test_works_without_extras_and_shows_progress_on_a_terminal(cli, shards):
    extras = "pyarrow torchvision numba av nvidia.dali aiohttp s3fs h5py lightning matplotlib"
    code = f"""
import sys
sys.modules.update(dict.fromkeys({extras.split()}))
from flash_data.cli.main import main
assert [main([command, {shards!r}]) for command in ("inspect", "check", "index")] == [0, 0, 0]
assert main(["pack", {shards!r}, "-o", "out.pack"]) == 2
"""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    status = python(code, stdout=subprocess.DEVNULL, stderr=terminal).returncode
    os.close(terminal)
    shown = ""
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as file:
        while data := file.read(4096):
            shown += data.decode(errors="replace")
    assert status == 0, shown
    assert all(text in shown for text in ("Sampling", "Checking", "Counting", 'pip install "pyarrow')), shown
