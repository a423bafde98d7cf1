import json
import multiprocessing
import os
import signal
import time

import numpy as np
import psutil
import pytest
import torch

import flash_data as fd
from flash_data.pack import DatasetWriter, IntField, Packed, RGBImageField, work
from tests.cache.support import Parts, assert_same, row
from tests.pack.support import encoded, picture, pixels_of, write
from tests.support.ranks import run_ranks

ALL = pytest.mark.parametrize("name", ["data", "data.beton", "data-%03d.tar"])


class Logged:
    """Notes in $LOG which process loads what. At index $STOP_AT it kills the writer, or waits."""

    def __init__(self, size=400, shift=0):
        self.size, self.shift = size, shift

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        with open(os.environ["LOG"], "a") as log:
            log.write(f"{os.environ.get('RANK', os.getpid())} {index}\n")
        if os.environ.get("STOP_AT") == str(index):
            os.kill(int(os.environ["WRITER"]), signal.SIGSTOP if "WAIT" in os.environ else signal.SIGKILL)
            time.sleep(60)
        return {"label": index + self.shift}


@pytest.fixture
def loads(tmp_path, monkeypatch):
    """Gives the (process, index) pairs loaded since it was last called."""
    monkeypatch.setenv("LOG", str(tmp_path / "log"))

    def take():
        lines = (tmp_path / "log").read_text().splitlines()
        (tmp_path / "log").unlink()
        return [tuple(map(int, line.split())) for line in lines]

    return take


def labels(path):
    if path.suffix == ".tar":
        return [sample["cls"] for sample in fd.WebDataset(path.with_name("data-*.tar"))]
    return [sample["label"] for sample in Packed(path)]


def interrupted(path, source, workers=0, **environment):
    def job():
        os.environ.update(STOP_AT="310", WRITER=str(os.getpid()), **environment)
        DatasetWriter(path, num_workers=workers, progress=False).from_source(source)

    child = multiprocessing.get_context("fork").Process(target=job)
    child.start()
    if not environment:
        child.join(60)
        assert child.exitcode == -signal.SIGKILL
    return child


def test_the_files_do_not_depend_on_the_workers(tmp_path, loads):
    for workers in (0, 3):
        assert [s["label"] for s in write(tmp_path / str(workers), Logged(), None, workers)] == list(
            range(400)
        )
        assert (len({process for process, _ in loads()}) > 1) == bool(workers)
    one, other = ({file.name: file.read_bytes() for file in (tmp_path / n).iterdir()} for n in "03")
    assert one == other


def test_workers_draw_different_random_numbers(tmp_path):
    source = fd.as_source(range(200)).map(
        lambda _: {"a": np.random.rand(), "b": torch.rand(1, dtype=float).item()}
    )
    assert len({value for sample in write(tmp_path, source, None, 3) for value in sample.values()}) == 400


@pytest.mark.parametrize("workers", [0, 2, 9])
def test_sharded_sources_in_small_parts(tmp_path, monkeypatch, workers):
    monkeypatch.setattr(work, "PART_BYTES", 2000)
    assert_same(list(write(tmp_path, Parts(), None, workers)), [row(i) for i in range(40)])
    assert len(list(tmp_path.glob("*.arrow"))) > 8


def test_a_stream_that_runs_once_and_a_filter(tmp_path):
    assert len(write(tmp_path / "a", fd.Stream(row(i) for i in range(70)), None, 2)) == 70
    odd = fd.as_source([row(i) for i in range(70)]).filter(lambda sample: sample["i"] % 2)
    assert [sample["i"] for sample in write(tmp_path / "b", odd, None, 2)] == list(range(1, 70, 2))


def test_indices_classes_and_progress(tmp_path, capsys):
    class Named(list):
        classes = ("cat", "dog")

    writer = DatasetWriter(tmp_path, {"label": IntField()}, 0)
    assert writer.from_indexed_dataset(Named((i,) for i in range(9)), indices=[7, 2]) == 2
    assert (labels(tmp_path), Packed(tmp_path).classes) == ([7, 2], ["cat", "dog"])
    assert "2/2" in capsys.readouterr().err


@ALL
@pytest.mark.parametrize("workers", [0, 2])
def test_writing_continues_after_a_kill(tmp_path, loads, name, workers):
    path = tmp_path / name
    interrupted(path, Logged(), workers)
    with pytest.raises(fd.DataError, match=r"has not finished|no file"):
        labels(path)
    with pytest.raises(fd.DataError):
        fd.as_source(path)
    alive = [psutil.Process(pid) for pid in {pid for pid, _ in loads()} if psutil.pid_exists(pid)]
    deadline = time.monotonic() + 20
    while any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in alive):
        assert time.monotonic() < deadline, "workers outlived the writer"
        time.sleep(0.05)
    assert DatasetWriter(path, num_workers=workers, progress=False).from_source(Logged()) == 400
    assert len(loads()) <= 200
    assert labels(path) == list(range(400))
    assert not list(tmp_path.rglob("*unfinished*"))


@pytest.mark.parametrize("other", [Logged(shift=1), Logged(size=390)])
def test_other_data_is_not_joined_to_an_unfinished_write(tmp_path, loads, other):
    interrupted(tmp_path / "p", Logged())
    assert [sample["label"] - other.shift for sample in write(tmp_path / "p", other)] == list(
        range(len(other))
    )


@pytest.mark.parametrize("in_files", [False, True])
def test_labels_that_were_corrected_after_a_stop_are_written(tmp_path, monkeypatch, in_files):
    def sample(index):
        if os.environ.get("STOP_AT") == str(index):
            raise KeyboardInterrupt
        with open(str(index)) as file:
            return {"label": int(file.read()) + shifts[index]}

    monkeypatch.chdir(tmp_path)
    for index in range(100):
        (tmp_path / str(index)).write_text("0")
    shifts, source = [0] * 100, fd.as_source(range(100)).map(sample)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setenv("STOP_AT", "90")
        write(tmp_path / "p", source)
    if in_files:
        (tmp_path / "37").write_text("5")
    else:
        shifts[37] = 5
    assert [found["label"] for found in write(tmp_path / "p", source)] == [0] * 37 + [5] + [0] * 62


def test_a_second_writer_is_refused(tmp_path, loads):
    child = interrupted(tmp_path / "p", Logged(), WAIT="1")
    try:
        os.waitpid(child.pid, os.WUNTRACED)
        with pytest.raises(FileExistsError, match="Another process"):
            write(tmp_path / "p", Logged())
    finally:
        child.kill()
        child.join()


@ALL
def test_overwriting_is_asked_for_and_keeps_the_old_until_the_new_is_whole(tmp_path, name):
    def put(values, **options):
        writer = DatasetWriter(
            tmp_path / name, {"label": IntField()}, 0, progress=False, shard_bytes=4096, **options
        )
        writer.from_indexed_dataset([(value,) for value in values])

    put(range(40))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        put(range(3))
    with pytest.raises(fd.DataError):
        put([1, None], overwrite=True)
    assert labels(tmp_path / name) == list(range(40))
    put([5, 6], overwrite=True)
    assert labels(tmp_path / name) == [5, 6]


def test_other_files_are_never_removed(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError):
        write(tmp_path, [{"a": 1}])
    write(tmp_path, [{"a": 1}], overwrite=True)
    assert list(write(tmp_path, Packed(tmp_path).map(lambda s: {"b": s["a"]}), overwrite=True)) == [{"b": 1}]
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [(lambda: 1 / 0, ZeroDivisionError, "sample 33"), (lambda: os._exit(1), RuntimeError, "worker died")],
)
def test_a_workers_failure_arrives(tmp_path, fault, error, message):
    with pytest.raises(error, match=message):
        write(tmp_path, fd.as_source(range(99)).map(lambda i: fault() if i == 33 else {"i": i}), None, 2)


def test_ranks_share_the_work(tmp_path, loads):
    def rank():
        counts = []
        for name in ("data", "data.beton", "data-%03d.tar"):
            counts.append(DatasetWriter(tmp_path / name, num_workers=0, progress=False).from_source(Logged()))
            assert labels(tmp_path / name) == list(range(400))
        with pytest.raises(FileExistsError):
            write(tmp_path / "data", Logged())
        fd.pack.writer.GRACE_SECONDS = 0.1
        for turn in range(2):  # rank 0 alone, as in prepare_data; then rank 1, too late to help
            if torch.distributed.get_rank() == turn:
                counts.append(len(write(tmp_path / "alone", [{"a": i} for i in range(99)])))
            torch.distributed.barrier()
        return counts

    assert run_ranks(rank, 2) == [[400, 400, 400, 99]] * 2
    by_rank = np.bincount([process for process, _ in loads()])
    assert by_rank.min() >= 3 * 200
    assert by_rank.sum() <= 3 * (400 + 16)


@pytest.fixture
def shards(tmp_path):
    samples = [
        {
            "__key__": f"k{i}",
            "image": fd.EncodedImage(encoded(picture(i), "PNG" if i == 5 else "JPEG")),
            "label": i,
        }
        for i in range(12)
    ]
    DatasetWriter(tmp_path / "s-%02d.tar", num_workers=0, progress=False, shard_bytes=9000).from_source(
        samples
    )
    return sorted(map(str, tmp_path.glob("s-*.tar"))), samples


def test_from_webdataset(tmp_path, shards):
    files, samples = shards
    assert len(files) > 2
    DatasetWriter(tmp_path / "p", num_workers=2, progress=False).from_webdataset(files)
    assert [list(sample.values()) for sample in Packed(tmp_path / "p")] == [list(s.values()) for s in samples]


def test_from_webdataset_with_a_pipeline(tmp_path, shards):
    def pipeline(shard):
        return shard.decode("rgb8").to_tuple("jpg;png", "cls").select(lambda sample: sample[1] != 3)

    writer = DatasetWriter(tmp_path / "p.beton", {"image": RGBImageField("raw"), "label": IntField()}, 2)
    assert writer.from_webdataset(shards[0], pipeline) == 11
    assert labels(tmp_path / "p.beton") == [0, 1, 2, *range(4, 12)]
    assert_same(Packed(tmp_path / "p.beton")[4]["image"], picture(5))
    os.truncate(shards[0][1], 1024)
    with pytest.raises(fd.DataError, match=r"s-01\.tar"):
        DatasetWriter(tmp_path / "q", progress=False).from_webdataset(shards[0], pipeline)


def test_shards_hold_every_kind_of_value(tmp_path):
    sample = {"__key__": "../a.b", "image": picture(1), "boxes": torch.ones(1, 4), "labels": np.array([2])}
    sample |= {"json": {"id": 4}, "y": 0.5, "v": np.arange(3), "txt": "é", "wav": b"x"}
    DatasetWriter(tmp_path / "one.tar", num_workers=0, progress=False).from_source([sample])
    (read,) = fd.WebDataset(tmp_path / "one.tar")
    assert (read["__key__"], read["txt"], read["wav"]) == ("000000000", "é", b"x")
    assert read["json"] == {"id": 4, "boxes": [[1, 1, 1, 1]], "labels": [2], "y": 0.5}
    assert_same([read["v.npy"], pixels_of(read["png"])], [np.arange(3), picture(1)])


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        (["000139.jpg", "n01/a_7.JPEG", "001.Gull/IMG (2).png"], ["000139", "n01/a_7", "001.Gull/IMG (2)"]),
        (["кот.jpg", "2007_000027"], ["кот", "2007_000027"]),
        *(
            (["a.jpg", "b.jpg", odd], None)
            for odd in ("a.png", "a.jpg", "a_jpg.rf.9f.jpg", "__x__/c", "/c.jpg")
        ),
    ],
)
def test_written_samples_can_be_traced_to_their_files(tmp_path, names, keys):
    images = [fd.EncodedImage(encoded(picture(0), "PNG" if "png" in name else "JPEG")) for name in names]
    samples = [{"__key__": name, "image": images[n], "label": n} for n, name in enumerate(names)]
    for path in ("a.tar", "pack"):
        DatasetWriter(tmp_path / path, num_workers=0, progress=False).from_source(samples)
    assert [sample["__key__"] for sample in Packed(tmp_path / "pack")] == names
    read = list(fd.WebDataset(tmp_path / "a.tar"))
    assert [sample["__key__" if keys else "key.txt"] for sample in read] == (keys or names)
    assert len({sample["__key__"] for sample in read}) == len(names)
    with fd.Loader(tmp_path / "a.tar", 4, task=fd.vision.Classification(8), train=False) as loader:
        assert next(iter(loader))[1].tolist() == list(range(len(names)))


@pytest.mark.parametrize(("path", "key"), [("a.tar", "street/007"), ("pack", "street/007.jpg")])
def test_a_batch_names_the_file_of_a_coco_image(tmp_path, path, key):
    (tmp_path / "street").mkdir()
    (tmp_path / "street/007.jpg").write_bytes(encoded(picture(0), "JPEG"))
    coco = {"images": [{"id": 42, "file_name": "street/007.jpg"}], "categories": [{"id": 1, "name": "cat"}]}
    coco["annotations"] = [{"id": 1, "image_id": 42, "category_id": 1, "bbox": [1, 1, 3, 3]}]
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    source = fd.vision.Coco(tmp_path, tmp_path / "coco.json")
    DatasetWriter(tmp_path / path, num_workers=0, progress=False).from_source(source)
    data = fd.DataModule(predict=tmp_path / path, task=fd.vision.Detection(8), batch_size=1, num_workers=0)
    data.setup("predict")
    (found,) = fd.vision.Detection.to_original(next(iter(data.predict_dataloader())))
    assert (found["key"], found["image_id"]) == (key, 42)


def test_a_coco_pack_gives_the_same_batches(tmp_path, real_data):
    annotations = next((real_data / "coco-mini").rglob("instances_train*.json"))
    coco = fd.vision.Coco(next((real_data / "coco-mini").rglob("train2017")), annotations)
    expected, *others = (
        next(iter(fd.Loader(source, 8, task=fd.vision.Detection(64), num_workers=0)))
        for source in (coco, write(tmp_path / "p", coco), write(tmp_path / "p.beton", coco))
    )
    for batch in others:
        assert_same(batch, expected)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("t-{000..003}.tar", "%06d"),
        ("t-*.tar", "%06d"),
        ("t.parquet", "folder"),
        ("t.tar.gz", "uncompressed"),
    ],
)
def test_a_name_that_would_mislead_is_refused(tmp_path, name, message):
    with pytest.raises(ValueError, match=message):
        fd.pack.DatasetWriter(tmp_path / name)
