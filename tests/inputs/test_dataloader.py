import gc

import av
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import flash_data as fd
from flash_data.loading.loader import engine_of
from tests.inputs.support import by_rank, interrupted, loader, values

ALL = list(range(103))


class Logged(Dataset):
    def __init__(self):
        self.read = []

    def __len__(self):
        return len(ALL)

    def __getitem__(self, index):
        self.read.append(index)
        return index


class Doubling(DataLoader):
    def __iter__(self):
        return (batch * 2 for batch in super().__iter__())


@pytest.mark.parametrize("ranks", [1, 2, 5])
@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda data, rank, ranks: DataLoader(data, 10, shuffle=True),
        lambda data, rank, ranks: DataLoader(data, 10, sampler=DistributedSampler(data, ranks, rank)),
        lambda data, rank, ranks: StatefulDataLoader(data, 10, shuffle=True),
        lambda data, rank, ranks: DataLoader(data, batch_sampler=[ALL[n::11] for n in range(11)]),
    ],
)
def test_ranks_load_only_their_own_batches_and_nothing_is_padded(make, train, ranks):
    steps, seen = set(), []
    for rank in range(ranks):
        data = Logged()
        ours = loader(make(data, rank, ranks), rank=rank, world_size=ranks, train=train)
        batches = list(ours)
        assert sorted(data.read) == sorted(values(batches))
        assert engine_of(ours).count() is None or len(ours) == len(batches)
        steps.add(len(batches))
        seen += values(batches)
    assert sorted(seen) == ALL and len(steps) == 1


@pytest.mark.timeout(30)
def test_a_batch_sampler_that_rewinds_in_iter_is_started_once():
    class Pairs:
        def __iter__(self):
            self.left = iter([[n, n + 1] for n in range(0, 12, 2)])
            return self

        def __next__(self):
            return next(self.left)

    assert values(loader(DataLoader(range(12), batch_sampler=Pairs()))) == list(range(12))


def test_drop_last_gives_full_batches():
    parts = by_rank(lambda: DataLoader(ALL, 10, drop_last=True), ranks=3)
    assert [len(part) for part in parts] == [30] * 3


def test_epochs_differ_and_leave_the_global_generator_alone():
    batches = loader(DataLoader(ALL, 10, sampler=WeightedRandomSampler([1] * 103, 50)))
    before = torch.get_rng_state()
    assert values(batches) != values(batches)
    assert torch.equal(before, torch.get_rng_state())


def test_resume_loads_little_again():
    made = []
    straight, resumed = interrupted(
        lambda: made.append(Logged()) or DataLoader(made[-1], 2, shuffle=True), 40
    )
    assert straight == resumed
    assert len(made[2].read) < 40


def test_its_workers_and_collate_are_used():
    def collate(samples):
        return torch.utils.data.get_worker_info().id, samples

    assert list(loader(DataLoader(range(4), 2, num_workers=2, collate_fn=collate))) == [
        (0, [0, 1]),
        (1, [2, 3]),
    ]


def test_no_batching_a_subclass_and_a_map():
    assert list(loader(DataLoader(range(3), batch_size=None))) == [0, 1, 2]
    assert by_rank(lambda: Doubling(range(4), 2)) == [[0, 2], [4, 6]]
    assert list(loader(fd.as_source(DataLoader(range(5), 2)).map(len))) == [2, 2, 1]


def test_one_that_is_split_already_is_left_as_it_is():
    source = fd.Stream(DataLoader(range(6), 2), sharded=True)
    assert values(loader(source, rank=1, world_size=2)) == list(range(6))


@pytest.mark.timeout(60)
def test_its_workers_start_after_pyav_was_used_on_the_main_thread():
    av.VideoFrame(640, 480, "yuv420p").to_ndarray(format="rgb24")
    assert values(loader(DataLoader(range(4), 2, num_workers=1, timeout=20))) == [0, 1, 2, 3]


@pytest.mark.timeout(60)
def test_a_stream_forks_after_pyav_was_used_on_the_main_thread():
    def forking():
        yield from DataLoader(range(4), None, num_workers=1, timeout=20)

    av.VideoFrame(640, 480, "yuv420p").to_ndarray(format="rgb24")
    gc.freeze()  # as programs that fork often do; it hides objects from gc.get_objects
    assert sorted(values(loader(fd.Stream(forking)))) == [0, 1, 2, 3]
