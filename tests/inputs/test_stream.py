import itertools
import json
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import flash_data as fd
from flash_data.core.records import digest
from flash_data.sources.streams.state import from_plain, to_plain
from tests.inputs.support import Counting, by_rank, interrupted, loader, values
from tests.support.numbers import Shards
from tests.support.ranks import run_ranks


def numbers(size=30):
    yield from range(size)


class Stateful(IterableDataset):
    """Follows StatefulDataLoader's convention, and counts what it reads."""

    reads = 0

    def __init__(self):
        self.at = self.start = self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.at, self.start = self.start, 0
        while self.at < 2000:
            self.at += 1
            self.reads += 1
            yield self.at - 1 + 10_000 * self.epoch

    def state_dict(self):
        return {"at": (self.at,)}

    def load_state_dict(self, state):
        (self.start,) = state["at"]


@pytest.mark.parametrize(
    ("make", "indexed"),
    [
        (lambda: list(range(30)), True),
        (lambda: np.arange(30), True),
        (lambda: range(30), True),
        (lambda: lambda: list(range(30)), True),
        (lambda: torch.utils.data.datapipes.map.SequenceWrapper(range(30)), True),
        (lambda: [fd.as_source(range(10)), fd.as_source(range(10, 30))], True),
        (lambda: Counting(30), False),
        (lambda: numbers, False),
        (lambda: partial(numbers, 30), False),
        (lambda: lambda: iter(range(30)), False),
        (lambda: lambda rank, world_size: range(rank, 30, world_size), False),
    ],
)
def test_as_source_takes(make, indexed):
    source = fd.as_source(make())
    assert isinstance(source, fd.IndexedSource) == indexed
    assert list(source) == list(source) == list(range(30))


@pytest.mark.parametrize(
    ("obj", "message"),
    [
        (None, "Cannot read samples"),
        ({1, 2}, "ordered iterable"),
        ({"train": [1]}, "Pick one"),
        ({"class_path": "flash_data.Tabel"}, "spelling"),
        ([], "empty"),
        ((np.ones((9, 2)), torch.ones(9)), "TensorDataset"),
        (lambda root: [1], "needs root"),
        (lambda: None, "returned None"),
        (torch.utils.data.Dataset(), "no __len__"),
    ],
)
def test_as_source_refuses(obj, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fd.as_source(obj)


class Rewinding(IterableDataset):
    def __iter__(self):
        self.done = 0
        return self

    def __next__(self):
        if self.done == 200:
            raise StopIteration
        self.done += 1
        return self.done - 1


@pytest.mark.timeout(30)
@pytest.mark.parametrize("make", [Rewinding, lambda: fd.Stream(Rewinding)])
def test_an_iterator_that_rewinds_in_iter_is_started_once(make):
    assert interrupted(make, 20) == (list(range(200)),) * 2


class Wrapped(IterableDataset):
    def __init__(self):
        self.inner = numbers()

    def __iter__(self):
        yield from self.inner


@pytest.mark.parametrize("make", [numbers, Wrapped, lambda: map(int, range(30))])
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_one_shot_stream_fails_at_the_second_epoch(make, on_error):
    batches = loader(make(), on_error=on_error)
    assert values(batches) == list(range(30))
    with pytest.raises(RuntimeError, match="only once"):
        values(batches)


def test_an_endless_stream_resumes():
    first, second = loader(itertools.count), loader(itertools.count)
    assert values(itertools.islice(first, 70)) == list(range(560))
    second.load_state_dict(first.state_dict())
    assert values(itertools.islice(second, 2)) == list(range(560, 576))


def test_a_factory_is_given_what_it_names():
    def make(epoch, seed):
        return [epoch, seed]

    batches = loader(make)
    (first, seed), (second, other_seed) = values(batches), values(batches)
    assert (first, second) == (0, 1) and seed != other_seed
    assert by_rank(lambda: lambda rank, world_size: [rank, world_size]) == [[0, 2], [1, 2]]


def test_length_comes_from_the_argument_or_the_object():
    assert len(loader(fd.Stream(numbers, length=30))) == len(loader(fd.Stream(range(30)))) == 4
    with pytest.raises(TypeError):
        len(loader(numbers))


def test_own_state_spares_reading_again():
    made = []
    straight, resumed = interrupted(lambda: made.append(Stateful()) or made[-1], 200)
    assert straight == resumed == list(range(10_000, 12_000))
    assert made[2].reads < 800


def test_two_readers_of_one_stateful_stream_are_refused():
    source = fd.Stream(Stateful())
    first = iter(source)
    next(first)
    next(iter(source))
    with pytest.raises(RuntimeError, match="started again"):
        list(first)


def test_samples_before_a_fault_are_kept():
    def failing():
        yield from range(10)
        raise fd.DataError("cut short")

    batches = loader(failing, on_error="skip")
    assert values(batches) == list(range(10))
    assert [error.cause for error in batches.skipped] == ["cut short"]


def test_a_factory_of_batches_has_to_say_so():
    def make(epoch):
        return DataLoader(range(6), 4)

    with pytest.raises(ValueError, match="batched=True"):
        list(loader(make))
    assert [batch.tolist() for batch in loader(fd.Stream(make, batched=True))] == [[0, 1, 2, 3], [4, 5]]


def test_state_survives_json():
    state = {"a": (1, [2.5, None]), 3: torch.tensor([1, 2], dtype=torch.uint8), "b": np.arange(2)}
    back = from_plain(json.loads(json.dumps(to_plain(state))))
    assert back["a"] == state["a"] and back[3].dtype == torch.uint8 and back["b"].tolist() == [0, 1]
    for bad in ({"file": object()}, {"buffer": np.zeros(10**6)}):
        with pytest.raises(TypeError):
            to_plain(bad)


def test_digests_follow_content():
    def samples():
        return [1, "a", b"b", {"x": np.ones(3)}, {"x": np.zeros(3)}, (torch.ones(2).bfloat16(), 1), {1, 2}]

    assert list(map(digest, samples())) == list(map(digest, samples()))
    assert len(set(map(digest, samples()))) == len(samples())


def test_no_stream_is_split_twice_or_left_whole_without_a_word():
    def on_each_rank():
        rank = torch.distributed.get_rank()

        class Mine(IterableDataset):
            def __iter__(self):
                return iter(range(rank, 40, 2))

        class Unseeded:
            def __iter__(self):
                return iter(random.Random(rank).sample(range(40), 40))

        errors = []
        for source in (
            Mine(),
            fd.Mix([Shards(), Mine()]),
            fd.Mix([fd.Stream(Mine(), sharded=True), Counting(9)]),
            DataLoader(TensorDataset(torch.arange(40)), 4, sampler=Unseeded()),
        ):
            with pytest.raises((fd.DataError, ValueError)) as caught:
                list(loader(source))
            errors.append(str(caught.value))
        told = values(loader(fd.Stream(Mine(), sharded=True)))
        with pytest.raises(fd.DataError, match="same samples on several ranks"):
            list(loader(fd.Stream(Counting(40), sharded=True)))
        return errors, told

    (errors, first), (_, second) = run_ranks(on_each_rank, 2)
    assert all("sharded=True" in error for error in errors)
    assert sorted(first + second) == list(range(40))
