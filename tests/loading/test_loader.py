"""The Loader in one process."""

import collections
import dataclasses
import json
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import flash_data as fd
from flash_data.loading.loader import engine_of
from flash_data.loading.run.device import to_device
from tests.support.numbers import Noisy, Shards, batches, flat
from tests.support.servers import FileServer
from tests.support.shards import write_shards

SOURCES = {"indexed": lambda: list(range(103)), "shards": Shards}
WORKERS = [("thread", 0), ("thread", 1), ("thread", 3), ("process", 1), ("process", 3), ("auto", None)]
each_source = pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)


@each_source
def test_batches_do_not_depend_on_the_workers(make):
    runs = []
    for executor, workers in WORKERS:
        with fd.Loader(
            make(), 8, task=Noisy(), executor=executor, num_workers=workers, shuffle_window=30
        ) as loader:
            runs.append([batches(loader), batches(loader)])
    assert all(run == runs[0] for run in runs)
    first, second = (dict(flat(epoch)) for epoch in runs[0])
    assert sorted(first) == sorted(second) == list(range(103))
    assert list(first) != list(second)
    assert len({*first.values(), *second.values()}) == 206


def test_seed_and_epoch_are_not_added():
    def order(seed, epoch):
        loader = fd.Loader(range(50), 50, seed=seed, num_workers=0)
        loader.set_epoch(epoch)
        return batches(loader)

    assert order(0, 1) != order(1, 0)


@each_source
def test_evaluation_keeps_stored_order_and_does_not_augment(make):
    loader = fd.Loader(make(), 10, train=False, task=Noisy(), augment=lambda sample: 1 / 0, shuffle_window=25)
    rows = batches(loader)
    assert flat(rows) == [[number, 0] for number in range(103)]
    assert [len(batch) for batch in rows] == [10] * 9 + [7, 6]


def test_a_count_gives_a_length_and_changes_nothing_else():
    sized, unsized = (fd.Loader(Shards(length=length), 8, shuffle_window=20) for length in (103, None))
    assert batches(sized) == batches(unsized)
    assert len(sized) == 13
    with pytest.raises(TypeError, match="flash-data index"):
        len(unsized)


@pytest.mark.parametrize("length", [60, 130])
def test_a_wrong_count_is_an_error(length):
    loader = fd.Loader(Shards(length=length), 8, shuffle_window=20)
    with pytest.raises(fd.DataError, match=f"given as {length}"):
        batches(loader, len(loader))


@each_source
def test_drop_last(make):
    assert [len(batch) for batch in fd.Loader(make(), 10, drop_last=True)] == [10] * 10
    with pytest.raises(fd.DataError, match="leaves no batch"):
        list(fd.Loader(make(), 200, drop_last=True))


def test_global_batches_of_an_indexed_source_do_not_depend_on_the_ranks():
    def global_batches(ranks):
        options = {"task": Noisy(), "num_workers": 0, "world_size": ranks}
        each = [batches(fd.Loader(range(99), 12 // ranks, rank=rank, **options)) for rank in range(ranks)]
        return [flat(step) for step in zip(*each, strict=True)]

    assert global_batches(1) == global_batches(2) == global_batches(6)


def test_without_a_process_group_shards_are_dealt_once():
    loaders = [fd.Loader(Shards(length=103), 8, rank=rank, world_size=2) for rank in range(2)]
    assert sorted(flat(*map(batches, loaders))) == list(range(103))
    with pytest.raises(TypeError):
        len(loaders[0])


class Dicey(torch.utils.data.Dataset):
    """Draws from each global generator; from Python's only for a few late samples."""

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), np.random.rand(), random.random() if index > 30 else 0])


def test_global_generators_are_seeded_for_each_sample_and_restored():
    def rows(batch_size, workers):
        return flat(batches(fd.Loader(Dicey(), batch_size, shuffle=False, num_workers=workers)))

    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    first = rows(4, 0)
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()
    assert np.array_equal(before[2], np.random.get_state()[1])
    assert first == rows(4, 1) == rows(4, 3) == rows(10, 2)
    assert [len(set(column)) for column in zip(*first, strict=True)] == [40, 40, 40, 10]


def test_steps_run_in_order_and_on_a_copy_of_the_task():
    class Trail(fd.Task):
        def prepare(self, sample):
            return f"{sample} prepare"

        def augment(self, sample, rng):
            return f"{sample} augment"

        def finish(self, sample):
            return f"{sample} finish"

        def on_device(self, batch):
            return f"{batch[0]} on {self.stage}"

    task = Trail()
    source = fd.as_source([0]).map(lambda sample: "map")
    loader = fd.Loader(source, task=task, augment=lambda sample, rng: f"{sample} mine", device="cpu")
    assert list(loader) == ["map prepare mine augment finish on train"]
    assert not task.training
    assert list(fd.Loader(source, task=task, train=False, device=None)) == [["map prepare finish"]]


def test_auto_takes_processes_for_users_code_only(tmp_path):
    shards = fd.WebDataset(write_shards(tmp_path, [3]))
    assert engine_of(fd.Loader(shards)).workers.kind == "thread"
    for options in ({"task": Noisy()}, {"task": len}, {"augment": lambda sample: sample}):
        assert engine_of(fd.Loader(shards, **options)).workers.kind == "process"
    assert engine_of(fd.Loader(shards.map(dict))).workers.kind == "process"


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_a_batch_is_never_overwritten(executor):
    source = fd.as_source(range(24)).map(lambda number: np.full(100_000, number, np.uint8))
    held = list(fd.Loader(source, 2, train=False, executor=executor, num_workers=2))
    assert torch.equal(torch.cat(held), torch.arange(24, dtype=torch.uint8)[:, None].expand(-1, 100_000))


def test_values_come_back_from_a_process_as_they_were():
    from torchvision import tv_tensors

    def collate(samples):
        return {
            "channels last": torch.rand(2, 3, 200, 100).to(memory_format=torch.channels_last),
            "view": torch.arange(1000)[::100],
            "bfloat16": torch.full((3, 2), 1.5, dtype=torch.bfloat16),
            "scalar": torch.tensor(True),
            "empty": torch.zeros(0, 4),
            "boxes": tv_tensors.BoundingBoxes([[0, 1, 2, 3]], format="XYXY", canvas_size=(5, 6)),
        }

    [theirs], [ours] = (list(fd.Loader([0], task=collate, num_workers=workers)) for workers in (1, 0))
    for name, tensor in ours.items():
        assert (type(theirs[name]), theirs[name].dtype) == (type(tensor), tensor.dtype)
        assert torch.equal(theirs[name], tensor)
    assert theirs["channels last"].is_contiguous(memory_format=torch.channels_last)
    assert theirs["boxes"].canvas_size == (5, 6)


def test_batches_of_any_structure_are_moved():
    frozen = dataclasses.make_dataclass("Frozen", ["x"], frozen=True)
    pair = collections.namedtuple("Pair", "a b")
    batch = to_device(
        {"x": pair([torch.ones(1)], frozen(torch.ones(1))), "keys": ["a"]}, torch.device("meta")
    )
    assert batch["x"].a[0].is_meta
    assert batch["x"].b.x.is_meta
    assert batch["keys"] == ["a"]


@pytest.mark.gpu
@pytest.mark.parametrize("executor", ["thread", "process"])
def test_batches_reach_the_gpu_whole(executor):
    source = fd.as_source(range(64)).map(lambda number: torch.full((1 << 20,), number))
    loader = fd.Loader(source, 4, train=False, device="cuda", executor=executor)
    means = torch.cat([batch.double().mean(1) for batch in loader])
    assert means.is_cuda
    assert means.tolist() == list(range(64))


@each_source
def test_a_plain_loop_with_set_epoch_resumes(make):
    def loop(first_epoch, state=None):
        loader = fd.Loader(make(), 30, task=Noisy(), num_workers=0, shuffle_window=70)
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        for epoch in range(first_epoch, 3):
            loader.set_epoch(epoch)
            for batch in loader:
                yield batch.tolist(), epoch, loader.state_dict()

    whole = list(loop(0))
    for step, (_, epoch, state) in enumerate(whole):
        assert [batch for batch, *_ in loop(epoch, state)] == [batch for batch, *_ in whole[step + 1 :]]


def test_a_pass_after_a_break_is_the_next_epoch():
    loader, other = (fd.Loader(Shards(), 8) for _ in range(2))
    abandoned = iter(loader)
    next(abandoned)
    iter(loader)
    other.set_epoch(1)
    assert batches(loader) == batches(other)
    with pytest.raises(RuntimeError, match="newer pass"):
        next(abandoned)


def test_a_state_of_format_1_resumes_and_a_newer_one_is_refused():
    saved = json.loads((Path(__file__).parents[1] / "fixtures" / "loader-state-v1.json").read_text())
    loader = fd.Loader(Shards(), 5, shuffle_window=20)
    loader.load_state_dict(saved["state"])
    assert batches(loader) == saved["to come"]
    with pytest.raises(ValueError, match="Upgrade"):
        loader.load_state_dict({**saved["state"], "version": 4})
    with pytest.raises(ValueError, match="not a state"):
        loader.load_state_dict({"epoch": 1})


def test_resuming_opens_no_finished_shard(tmp_path):
    write_shards(tmp_path, [20] * 30)
    with FileServer(tmp_path) as server:
        urls = f"{server.url}/shard-{{000000..000029}}.tar"
        with fd.Loader(fd.WebDataset(urls), 10, shuffle_window=40) as loader:
            seen = [batch["cls"].tolist() for _, batch in zip(range(52), loader, strict=False)]
            state = loader.state_dict()
    with FileServer(tmp_path) as server:
        loader = fd.Loader(fd.WebDataset(f"{server.url}/shard-{{000000..000029}}.tar"), 10, shuffle_window=40)
        loader.load_state_dict(state)
        assert sorted(flat(seen, [batch["cls"].tolist() for batch in loader])) == list(range(600))
        assert len(set(server.opened())) <= 16  # 10 lanes, and a look at the first


def test_read_ahead_is_bounded_in_bytes():
    class Heavy(fd.ShardedSource):
        read_bytes, lock = 0, threading.Lock()

        def shards(self):
            return range(8)

        def read(self, shard):
            for _ in range(1000):
                with self.lock:
                    self.read_bytes += 500_000
                yield bytes(500_000)

    source = Heavy()
    with fd.Loader(source, 2, task=len, window_bytes=8_000_000, num_workers=0) as loader:
        for step, _ in zip(range(100), loader, strict=False):
            assert source.read_bytes - step * 1_000_000 < 4 * 8_000_000


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"batch_size": 1.5},
        {"executor": "threads"},
        {"on_error": "ignore"},
        {"timeout": None},
        {"timeout": float("inf")},
        {"max_skipped": None},
        {"max_skipped": float("nan")},
        {"world_size": 2},
    ],
)
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fd.Loader([1], **options)


def test_on_device_gives_the_same_whoever_calls_it():
    from torchvision.transforms import v2

    samples = [(torch.full((3, 8, 8), 20 * n, dtype=torch.uint8), n) for n in range(10)]
    recipe = [v2.ToDtype(torch.float32, scale=True), v2.RandomErasing(1)]
    task = fd.vision.Classification(recipe=recipe, mix=fd.vision.During(v2.MixUp(num_classes=10), 1))
    ours, theirs = (fd.Loader(samples, 4, task=task, num_workers=0, device=place) for place in ("cpu", None))
    for _ in range(2):
        called = [theirs.task.on_device(batch) for batch in theirs]
        torch.testing.assert_close(called, list(ours), rtol=0, atol=0)
    with pytest.raises(ValueError, match="device=None"):
        fd.Loader(samples, 4, task=task)
