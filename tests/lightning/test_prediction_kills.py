"""PredictionWriter on several ranks, and under SIGKILL."""

import json
import os
import signal
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from pytorch_lightning.strategies import ModelParallelStrategy

import flash_data as fd
from flash_data.lightning.predictions import commits
from tests.lightning.predicting import (
    SIZE,
    Model,
    die_at,
    launch,
    numbers,
    predict,
    source_of,
    start_ranks,
    written,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")
# The ranks, the batch size, the one that dies, and when. A run's first record only claims the folder.
KILLS = [
    (1, 3, 0, ("before", "record", 1)),
    (2, 2, 1, ("before", "staged", 2)),
    (3, 1, 0, ("after", "staged", 1)),
    (1, 4, 0, ("before", "record", 3)),
    (3, 2, 0, ("after", "record", 2)),
    (1, 2, 0, ("after", "part", 1)),  # while it completes the commit before
    (2, 3, 0, ("before", "part", 3)),
]


@pytest.fixture(autouse=True)
def commits_of_three_batches(monkeypatch):
    monkeypatch.setattr(commits, "MOST_BYTES", 10_000)
    monkeypatch.setattr(commits, "FEWEST_SECONDS", 1000)


def record():
    return json.loads(Path("out/_flash_data/commit.json").read_text())


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def succeeds(function, ranks):
    assert launch(function, ranks) == [0] * ranks


@pytest.mark.parametrize("kind", ["indexed", "sharded", "stream"])
def test_a_kill_at_each_step_of_a_commit_loses_and_repeats_nothing(kind):
    source, before = source_of(kind), []
    for ranks, batch_size, victim, when in KILLS:

        def run(rank, batch_size=batch_size, victim=victim, when=when):
            if rank == victim:
                die_at(*when)
            predict(source, data={"batch_size": batch_size})

        assert launch(run, ranks)[victim] == -signal.SIGKILL
        assert set(before) <= set(before := written())
    committed = record()["loader"]["position"]["samples"]
    assert 0 < len(before) < committed < SIZE
    assert len(predict(source, data={"num_workers": 2, "executor": "thread"})) == SIZE - committed
    assert written() == list(range(SIZE))
    assert sorted(os.listdir("out/_flash_data")) == ["commit.json", "lock"]


@pytest.mark.parametrize("kind", ["indexed", "sharded", "stream"])
def test_kills_under_a_budget(kind):
    source, data = source_of(kind), {"batch_by": fd.Budget(lambda sample: 1 + sample["cls"] % 9, 12)}

    def run(rank):
        if rank == 0:
            die_at("after", "record", 4)
        predict(source, data=data)

    for ranks in (2, 3):
        assert launch(run, ranks)[0] == -signal.SIGKILL
    committed = record()["loader"]["position"]["samples"]
    assert committed > 40 and len(predict(source, data=data)) == SIZE - committed
    assert written() == list(range(SIZE)) and predict(source, data=data) == []


def test_a_kill_within_the_last_commit_is_made_good_without_a_batch():
    def run(rank):
        commits.MOST_BYTES = 1 << 30
        die_at("after", "part", 1)
        predict(numbers())

    assert launch(run, 2)[0] == -signal.SIGKILL
    assert len(written()) == SIZE // 2
    assert predict(numbers()) == []
    assert written() == list(range(SIZE))


def test_a_kill_while_files_get_a_columns_late_type():
    def step(numbers):
        return {"late": numbers if numbers[0] >= 36 else None}

    def run(rank):
        die_at("after", "part", 4)  # three commits without the type, and one of their files rewritten
        predict(numbers(), Model(step=step))

    assert launch(run, 1) == [-signal.SIGKILL]
    assert len({str(pq.read_schema(file)) for file in Path("out").glob("*.parquet")}) == 2
    predict(numbers(), Model(step=step))
    assert pq.read_table("out")["late"].to_pylist() == [None] * 36 + list(range(36, SIZE))
    assert len({str(pq.read_schema(file)) for file in Path("out").glob("*.parquet")}) == 1


def test_a_rank_that_skipped_the_cut_and_is_past_it_commits_only_the_rows_before():
    def without_5(sample):
        if sample["cls"] == 5:  # rank 1's batch in the third step, after which rank 0 cuts
            raise fd.DataError("it is damaged")
        return sample

    class Late(Model):
        def on_predict_batch_start(self, batch, batch_idx):
            wait_for(lambda: any(Path("out").rglob("*-0-0.staged")) or any(Path("out").glob("*.parquet")))

    def run(rank):
        commits.MOST_BYTES *= 1 + rank
        die_at("after", "part", 2)
        predict(numbers(20), Late() if rank else Model(), data=data)

    data = {"batch_size": 1, "transform": without_5, "on_error": "skip"}
    assert launch(run, 2)[0] == -signal.SIGKILL
    assert written() == list(range(5))
    assert predict(numbers(20), data=data) == list(range(6, 20))


def test_a_second_job_is_refused_and_a_rank_that_outlives_its_job_does_no_harm(monkeypatch):
    monkeypatch.setattr("flash_data.lightning.predictions.folder._LOCK_SECONDS", 0)

    class Pausing(Model):
        def on_predict_batch_start(self, batch, batch_idx):
            if batch_idx == 5 and self.global_rank == 1:
                wait_for(Path("go on").exists)

    first, second = start_ranks(lambda rank: predict(numbers(), Pausing()), 2)
    try:
        wait_for(lambda: len(list(Path("out").glob("*.parquet"))) == 2)
        with pytest.raises(RuntimeError, match="Another job is writing"):
            predict(numbers())
        first.kill()
        first.join()
        predict(numbers(), limit_predict_batches=5)
        Path("go on").touch()
        predict(numbers())
        second.join(60)
        assert second.exitcode == 1
    finally:
        first.kill()
        second.kill()
    assert written() == list(range(SIZE))


def test_commits_go_on_while_one_rank_is_far_behind():
    class Lagging(Model):
        def on_predict_batch_start(self, batch, batch_idx):
            if self.global_rank == 1 and batch_idx == 0:
                wait_for(lambda: any(Path("out").rglob("*-8-0.staged")))  # the other's last rows
            if self.global_rank == 1 and batch_idx == 20:
                wait_for(lambda: record()["commits"] == 6)

    succeeds(lambda rank: predict(numbers(), Lagging()), 2)
    assert written() == list(range(SIZE))


def damaged(sample):
    if sample["cls"] % 7 in (2, 3) or 80 < sample["cls"] < 110 or sample["cls"] > SIZE - 5:
        raise fd.DataError("it is damaged")
    return sample


@pytest.mark.parametrize("kind", ["indexed", "sharded", "stream"])
def test_ranks_that_skip_whole_batches(kind):
    source, data = source_of(kind), {"batch_size": 1, "transform": damaged, "on_error": "skip"}
    succeeds(lambda rank: predict(source, data=data), 3)
    good = [n for n in range(SIZE - 4) if n % 7 not in (2, 3) and not 80 < n < 110]
    assert written() == good
    assert record()["loader"]["position"]["ended"]


def test_a_resumed_rank_may_get_only_damaged_samples():
    data = {"batch_size": 1, "transform": damaged, "on_error": "skip"}
    predict(numbers(3), data=data, limit_predict_batches=1)
    succeeds(lambda rank: predict(numbers(3), data=data), 2)
    assert written() == [0, 1]


def test_a_limit_on_ranks_that_skip_or_idle():
    def run(rank):
        data = {"batch_size": 1, "transform": damaged, "on_error": "skip"}
        predict(numbers(), folder="skips", data=data, limit_predict_batches=4)
        assert written("skips") == [0, 1, 4, 5, 6, 7]
        predict(numbers(5), data={"batch_size": 1}, limit_predict_batches=2)  # all that rank 1 has
        assert written() == [0, 1, 2, 3]
        predict(numbers(5), data={"batch_size": 1})  # and now it has nothing

    succeeds(run, 2)
    assert written() == list(range(5))


def test_several_sources_on_ranks():
    sources = {"a": source_of("sharded"), "b": numbers(9), "c": source_of("stream")}

    def run(rank):
        predict(sources, limit_predict_batches=4)
        predict(sources, data={"batch_size": 1})

    succeeds(run, 2)
    assert [written(f"out/{name}") for name in sources] == [list(range(n)) for n in (SIZE, 9, SIZE)]


def test_every_rank_hears_why_the_job_ends():
    class Failing(Model):
        def on_predict_batch_start(self, batch, batch_idx):
            if self.global_rank == 1 and batch_idx == 7:
                raise ZeroDivisionError("a bug")

    def run(rank):
        with pytest.raises(RuntimeError, match="Rank 1 does not see the folder"):
            predict(numbers(), folder=f"host-{rank}")
        predict(numbers(), limit_predict_batches=1)
        with pytest.raises((fd.DataError, RuntimeError), match="other weights"):
            predict(numbers(), Model(3.0))
        with pytest.raises((ZeroDivisionError, RuntimeError), match="a bug"):
            predict(numbers(), Failing())
        torch.distributed.barrier()

    succeeds(run, 2)


def test_ranks_whose_types_differ_commit_nothing():
    def run(rank):
        with pytest.raises((ValueError, RuntimeError), match="other columns or types"):
            predict(numbers(), Model(step=lambda numbers: {"x": numbers.float() if rank else numbers}))
        torch.distributed.barrier()

    succeeds(run, 2)
    assert written() == []


def test_a_rank_that_never_ends_is_not_awaited_for_ever():
    def run(rank):
        commits.MOST_SECONDS = 0
        if rank:
            predict(numbers(), Model(step=lambda numbers: time.sleep(60)))
        with pytest.raises(TimeoutError, match="Another rank has ended"):
            predict(numbers(), Hasty())
        os._exit(7)

    class Hasty(Model):
        def on_predict_batch_end(self, *_):
            object.__setattr__(self.trainer.predict_dataloaders._engine.options, "timeout", 0.05)

    assert launch(run, 2)[0] == 7


def test_tensor_parallel_ranks_write_once_and_sharded_weights_are_recognised():
    from torch.distributed.fsdp import fully_shard

    class Parallel(Model):
        def configure_model(self):
            fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])

    def run(rank):
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=2)
        predict(numbers(), Parallel(), strategy=strategy, limit_predict_batches=5)

    predict(numbers(), limit_predict_batches=2)
    succeeds(run, 4)
    assert written() == list(range(48))
    predict(numbers())
    assert written() == list(range(SIZE))
