"""PredictionWriter in one process: what it stores, where it goes on, and what it refuses."""

import dataclasses
import json
import shutil
from pathlib import Path

import lightning.pytorch
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from pytorch_lightning.cli import LightningCLI
from torch.utils.data import DataLoader, default_collate

import flash_data as fd
from flash_data.lightning.predictions import commits
from flash_data.loading.engine import Engine
from tests.lightning.models import quiet_trainer
from tests.lightning.predicting import SIZE, Doubling, Model, keyed, numbers, predict, source_of, written
from tests.support.shards import uncounted, write_samples, write_shards

FIXTURE = Path(__file__).parents[1] / "fixtures" / "predictions-v1"
KINDS = ["indexed", "sharded", "stream"]


def contents(folder="out"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def rows(*names):
    return [tuple(row[name] for name in names) for row in pq.read_table("out").to_pylist()]


def test_every_reader_opens_the_folder_and_embeddings_come_as_a_matrix():
    predict(source_of("stream"), limit_predict_batches=3)
    predict(source_of("stream"))
    matrix = 2 * np.arange(SIZE, dtype=np.float32)[:, None].repeat(3, 1)
    frame = pd.read_parquet("out")
    assert list(frame) == ["__key__", "number", "embedding"]
    np.testing.assert_array_equal(np.stack(frame["embedding"]), matrix, strict=True)
    for source in (fd.Table("out"), "out"):
        [batch] = fd.Loader(source, SIZE, train=False, num_workers=0)
        np.testing.assert_array_equal(batch["embedding"].numpy(), matrix, strict=True)
        assert batch["__key__"] == [sample["__key__"] for sample in keyed()]


def test_values_of_every_kind_keep_one_schema(monkeypatch):
    monkeypatch.setattr(commits, "MOST_BYTES", 1)

    def step(numbers):
        first, each = int(numbers[0]), numbers.tolist()
        return {
            "bfloat": (numbers * 2.0**100).bfloat16(),
            "half": numbers.half()[:, None],
            "flag": numbers % 2 == 1,
            "complex": numbers * 1j,
            "sparse": torch.eye(2).to_sparse(),
            "padded": torch.ones(2, first, 2, dtype=torch.uint8),
            "numpy": np.array([[first, 1], [first, 2]], np.int16).T,
            "text": [f"é{n}" for n in each],
            "names": np.array(["a", "bc"]),
            "scalars": list(numbers.float()),
            "boxes": [torch.ones(n // 3, 4) for n in each],
            "found": [{"masks": torch.ones(n // 3, 1, n, dtype=torch.bool), "id": n} for n in each],
            "nested": {"number": numbers, "absent": None},
            "codes": np.array([b"\1\0\2", b"\0\3"]),
            "found late": [torch.ones(1, 2, dtype=torch.int8) if n > 2 else torch.tensor([]) for n in each],
            "notes": [{"n": n} if n > 2 else {} for n in each],
            "words": [["w"] * (n // 4) for n in each],
            "some": [torch.ones(1) if n == 3 else None for n in each],
            "late": numbers if first == 2 else None,
            "never": None,
        }

    predict(numbers(6), Model(step=step), data={"batch_size": 2}, limit_predict_batches=1)
    predict(numbers(6), Model(step=step), data={"batch_size": 2})
    first, *others = map(pq.read_schema, Path("out").glob("*.parquet"))
    assert others == [first, first]
    assert (first.field("bfloat").type, first.field("scalars").type) == (pa.float32(), pa.float32())
    assert first.field("half").type == pa.list_(pa.float16())
    assert pq.read_table("out").to_pylist() == [
        {
            "__key__": n,
            "bfloat": n * 2.0**100,
            "half": [n],
            "flag": n % 2 == 1,
            "complex": [0, n],
            "sparse": [1 - n % 2, n % 2],
            "padded": [[1, 1]] * (n - n % 2),
            "numpy": [1, 2] if n % 2 else [n, n],
            "text": f"é{n}",
            "names": "bc" if n % 2 else "a",
            "scalars": n,
            "boxes": [[1] * 4] * (n // 3),
            "found": {"masks": [[[True] * n]] * (n // 3), "id": n},
            "nested": {"number": n, "absent": None},
            "codes": b"\0\3" if n % 2 else b"\1\0\2",
            "found late": [[1, 1]] if n > 2 else [],
            "notes": {"n": n} if n > 2 else None,
            "words": ["w"] * (n // 4),
            "some": [1] if n == 3 else None,
            "late": n if n in (2, 3) else None,
            "never": None,
        }
        for n in range(6)
    ]
    assert len(pd.read_parquet("out")) == len(list(fd.Table("out"))) == 6


def test_an_output_that_the_model_writes_to_again_is_copied():
    reused = torch.zeros(4)
    predict(numbers(8), Model(step=lambda numbers: {"x": reused.copy_(numbers)}))
    assert rows("x") == [(n,) for n in range(8)]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda numbers: numbers, "needs a dict of batched values from predict_step, not a Tensor"),
        (lambda numbers: {"x": numbers[1:]}, "'x' has 3 rows for a batch of 4"),
        (lambda numbers: {"x": numbers.sum()}, "'x' cannot be stored.*not one for each sample"),
        (lambda numbers: {"x": "text"}, "'x' cannot be stored.*one str value"),
        (lambda numbers: {"x": [object()] * 4}, "'x' cannot be stored"),
        (lambda numbers: {"x": numbers.float() if numbers[0] else numbers}, "other columns or types"),
        (lambda numbers: {f"x{numbers[0]}": numbers}, "other columns or types"),
        (lambda numbers: {"__key__": [None] * 4}, "a text or an integer"),
        (lambda numbers: next(iter(())), "stopped before the data's end"),
    ],
)
def test_bad_predictions(step, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        predict(numbers(8), Model(step=step))
    predict(numbers(8), Model())  # the lock is free, and nothing was committed
    assert written() == list(range(8))


def test_rows_are_committed_by_time(monkeypatch):
    monkeypatch.setattr(commits, "MOST_SECONDS", -1)
    visible = []

    class Watching(Model):
        def on_predict_batch_end(self, *_):
            visible.append(len(written()))

    predict(numbers(12), Watching())
    assert visible == [4, 8, 12]


@pytest.mark.parametrize("kind", KINDS)
def test_a_limit_leaves_the_job_open_and_a_finished_job_starts_no_pass(kind, monkeypatch):
    source = source_of(kind)
    assert len(predict(source, fast_dev_run=True)) == 4
    assert not Path("out").exists()
    assert len(predict(source, limit_predict_batches=3)) == len(written()) == 12
    assert len(predict(source, limit_predict_batches=2, data={"batch_size": 5})) == 10
    assert len(predict(source)) == SIZE - 22
    monkeypatch.delattr(Engine, "begin")
    assert predict(source_of(kind)) == []
    assert written() == list(range(SIZE))


def test_finished_shards_are_not_read_again():
    opened = []

    class Watched(fd.ShardedSource):
        def shards(self):
            return [fd.Shard(str(number)) for number in range(10)]

        def read(self, shard):
            note(shard.name)
            return (
                {"__key__": str(n), "cls": n} for n in range(int(shard.name) * 20, int(shard.name) * 20 + 20)
            )

    def note(name):
        opened.append(int(name))

    predict(Watched(), limit_predict_batches=30)
    opened.clear()
    predict(Watched())
    assert min(opened) == 5
    assert written() == list(range(SIZE))


def test_keys_that_repeat_between_files_and_sources_are_told_apart():
    shards = [write_samples(f"{name}.tar", [{"cls": n}, {"cls": n + 1}]) for name, n in (("a", 0), ("b", 2))]
    predict(fd.Mix([fd.WebDataset(shards), fd.WebDataset(shards[0])]))
    found = [
        (key, Path(file).name, source) for key, file, source in rows("__key__", "__file__", "__source__")
    ]
    files = [("a.tar", "0"), ("b.tar", "0"), ("a.tar", "1")]
    assert found == [(key, *file) for file in files for key in ("000000", "000001")]


def test_a_collate_that_sorts_keeps_keys_and_files_with_their_rows():
    paths = write_shards(Path.cwd(), (2, 2))
    predict(paths, data={"task": lambda samples: default_collate(list(samples)[::-1])})
    assert rows("number", "__key__", "__file__") == [(n, f"{n:06d}", paths[n // 2]) for n in (3, 2, 1, 0)]
    with pytest.raises(ValueError, match="Keys repeat in this batch"):
        predict([paths[0], paths[0]], folder="twice", data={"task": lambda s: default_collate(list(s)[::-1])})


def test_a_dataset_with_keys_of_its_own_keeps_them():
    predict(list(keyed())[:2])
    assert rows("__key__") == [("000000",), ("000001",)]


@pytest.mark.parametrize("is_batched", [True, False])
def test_sources_without_keys_need_them_from_the_model(is_batched):
    def source():
        batches = [default_collate(numbers(4, first)) for first in range(0, 20, 4)]
        return fd.Stream(batches if is_batched else numbers(20), batched=is_batched)

    with pytest.raises(ValueError, match='have predict_step return their keys as "__key__"'):
        predict(source())
    for limit in (2, 1.0):
        predict(source(), Model(step=lambda numbers: {"__key__": numbers}), limit_predict_batches=limit)
    assert rows("__key__") == [(n,) for n in range(20)]


def rewritten_shards():
    write_shards("shards", (61, 9, 83, 30, 17), lambda n: {"cls": n + 1, "txt": "other"})
    return source_of("sharded")


def other_stream():
    return fd.Stream(lambda: ({**sample, "cls": 0} for sample in keyed()))


@pytest.mark.parametrize("limit", [2, 1.0], ids=["begun", "finished"])
@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("indexed", lambda: {"source": numbers(SIZE + 1)}, "other data or settings: data was '200 samples'"),
        ("indexed", lambda: {"source": numbers(9), "data": {"on_data_change": "new_epoch"}}, "other data"),
        ("indexed", lambda: {"source": numbers(first=1)}, "the samples differ"),
        ("indexed", lambda: {"data": {"transform": lambda s: {"cls": -s["cls"]}}}, "the samples differ"),
        ("indexed", lambda: {"data": {"seed": 1}}, "seed was 0"),
        ("indexed", lambda: {"model": Model(2.001)}, "other weights"),
        ("sharded", lambda: {"source": rewritten_shards()}, "the samples differ"),
        ("stream", lambda: {"source": other_stream()}, "the samples differ"),
    ],
)
def test_other_data_or_weights_are_refused(kind, change, message, limit):
    predict(source_of(kind), limit_predict_batches=limit)
    before = contents()
    with pytest.raises(fd.DataError, match=message):
        predict(**{"source": source_of(kind)} | change())
    assert contents() == before


def test_moved_data_and_samples_with_noise_go_on():
    predict(source_of("sharded"), limit_predict_batches=2)
    shutil.move("shards", "moved")
    predict(uncounted("moved/*.tar"))
    assert written() == list(range(SIZE))

    for limit in (2, 1.0):
        source = fd.as_source(numbers()).map(
            lambda s, n=limit: {**s, "noise": np.random.default_rng().random()}
        )
        predict(source, folder="noisy", limit_predict_batches=limit)
    assert written("noisy") == list(range(SIZE))


def test_a_generator_goes_on_but_cannot_vouch_for_a_finished_folder():
    predict(fd.Stream(keyed()), limit_predict_batches=2)
    with pytest.raises(RuntimeError, match=r"(?s)gives other samples.*does not apply"):
        predict(fd.Stream(iter(list(keyed())[1:])), data={"on_data_change": "new_epoch"})
    predict(fd.Stream(keyed()))
    assert written() == list(range(SIZE))
    with pytest.raises(fd.DataError, match="nothing shows that its predictions come from this stream"):
        predict(fd.Stream(keyed()))


def test_other_columns_after_a_resume_are_refused():
    predict(numbers(), limit_predict_batches=1)
    with pytest.raises(ValueError, match="other columns or types"):
        predict(numbers(), Model(step=lambda numbers: {"number": numbers}))
    assert written() == list(range(4))


@pytest.mark.parametrize("source", [numbers(), {"a": numbers()}], ids=["one", "named"])
def test_a_folder_that_is_not_ours_is_left_alone(source):
    Path("out").mkdir()
    Path("out/part-000000-00000.parquet").write_text("mine")
    with pytest.raises(FileExistsError, match="nothing shows that flash-data wrote it"):
        predict(source)
    assert [path.read_text() for path in Path("out").iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda record: next(Path("out").glob("*.parquet")).unlink(), "0 files of predictions, and 1 were"),
        (lambda record: record.unlink(), "1 files of predictions, and 0 were"),
        (lambda record: record.write_text("{"), "the commit record is damaged"),
        (lambda record: record.write_text('{"version": 2}'), "format version 2"),
    ],
)
def test_a_damaged_folder_is_refused(harm, message):
    predict(numbers(), limit_predict_batches=1)
    harm(Path("out/_flash_data/commit.json"))
    with pytest.raises(fd.DataError, match=message):
        predict(numbers())


def test_a_job_stops_once_another_has_taken_the_folder_past_the_lock():
    class Overtaken(Model):
        def on_predict_batch_start(self, batch, batch_idx):
            if batch_idx == 1:
                Path("out/_flash_data/lock").unlink()
                predict(numbers())

    with pytest.raises(RuntimeError, match="Another job has taken over"):
        predict(numbers(), Overtaken())
    assert written() == list(range(SIZE))


def test_set_ups_that_cannot_give_each_row_once_are_refused():
    class Wrapping(Model):
        def configure_dataloader(self, loader, stage):
            return (batch for batch in loader)

    class Drawing(Model):
        def predict_step(self, dataloader_iter):
            return {}

    class Repeating(fd.Task):
        def make_plan(self, setting):
            return dataclasses.replace(super().make_plan(setting), repeats=2)

    with pytest.raises(ValueError, match="one row for each sample"):
        predict(numbers(), data={"task": Repeating()})
    for model in (Wrapping(), Drawing()):
        with pytest.raises(TypeError, match="must know which samples each step has"):
            predict(numbers(), model)
    for source in (fd.Sampled(numbers(), [1] * SIZE), fd.Mix([source_of("sharded"), numbers()], [1, 2])):
        with pytest.raises(ValueError, match="one row for each sample"):
            predict(source)
    with pytest.raises(ValueError, match="names of folders"):
        predict({"../up": numbers()})
    with pytest.raises(ValueError, match="not a URL"):
        fd.PredictionWriter("s3://bucket/out")
    with pytest.raises(TypeError, match=r"needs an fd\.DataModule"):
        quiet_trainer(callbacks=[fd.PredictionWriter("out")]).predict(Model(), DataLoader(numbers()))
    with pytest.raises(ValueError, match="one PredictionWriter"):
        trainer = quiet_trainer(callbacks=[fd.PredictionWriter("out"), fd.PredictionWriter("other")])
        trainer.predict(Model(), datamodule=fd.DataModule(predict=numbers()))
    assert not Path("out").exists()


def test_one_trainer_predicts_again_and_keeps_predictions_only_if_asked():
    trainer = quiet_trainer(callbacks=[fd.PredictionWriter("out")], limit_predict_batches=2)
    data = fd.DataModule(predict=numbers(), batch_size=4, num_workers=0)
    assert trainer.predict(Model(), datamodule=data) is None
    kept = trainer.predict(Model(), datamodule=data, return_predictions=True)
    assert torch.cat([batch["number"] for batch in kept]).tolist() == list(range(8, 16))
    assert written() == list(range(16))


def test_the_weights_are_those_after_ckpt_path_and_the_other_package_works():
    class Other(Doubling, lightning.pytorch.LightningModule):
        pass

    torch.save({"state_dict": Model().state_dict(), "pytorch-lightning_version": "2.5.0"}, "model.ckpt")
    predict(source_of("sharded"), Model(5.0), call={"ckpt_path": "model.ckpt"}, limit_predict_batches=3)
    predict(source_of("sharded"), Other(), package=lightning.pytorch)
    assert written() == list(range(SIZE))


def test_from_yaml(monkeypatch):
    write_shards("shards", (5, 6))
    writer = {"class_path": "flash_data.PredictionWriter", "init_args": {"folder": "out"}}
    trainer = {"callbacks": [writer], "logger": False, "accelerator": "cpu"}
    Path("job.yaml").write_text(json.dumps({"trainer": trainer, "data": {"predict": "shards/*.tar"}}))
    monkeypatch.setattr("sys.argv", ["main.py", "predict", "--config=job.yaml", "--data.num_workers=1"])
    LightningCLI(Model, fd.DataModule, seed_everything_default=False)
    assert written() == list(range(11))


def test_a_half_finished_folder_of_version_1_goes_on():
    """Two ranks made it, and were killed with one file of their last commit still staged."""
    shutil.copytree(FIXTURE, "out")
    assert len(written()) == 12
    with pytest.raises(fd.DataError, match="other weights"):
        predict(source_of("sharded"), Model(3.0))
    assert len(predict(source_of("sharded"))) == SIZE - 24
    assert written() == list(range(SIZE))


def test_predictions_join_their_shards_unless_a_key_is_in_several():
    predict(source_of("sharded"))
    shutil.move("shards", "moved")
    assert all(sample["number"] == sample["cls"] for sample in uncounted("moved/*.tar").join("out"))

    twins = fd.WebDataset([write_samples(f"twins/{n}.tar", [{"cls": n}] * 4) for n in range(2)])
    for limit in (1, 1.0):
        predict(twins, folder="twin rows", limit_predict_batches=limit)
        with pytest.raises(fd.DataError, match="unique across files"):
            list(twins.join("twin rows"))
