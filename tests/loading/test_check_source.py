import random

import pytest

import flash_data as fd
from tests.support.numbers import Shards


class Squares(fd.IndexedSource):
    def __len__(self):
        return 20

    def get_batch(self, indices):
        return [int(index) ** 2 for index in indices]


def test_sound_sources_pass():
    for source in (Squares(), Shards(), Shards(length=103).map(str)):
        assert fd.testing.check_source(source) is None
    assert list(Squares())[3] == Squares()[3] == 9


def test_a_source_that_changes_its_order_fails():
    class Shuffling(Shards):
        def read(self, shard):
            return random.SystemRandom().sample(shard, len(shard))

    with pytest.raises(AssertionError, match="batches differ"):
        fd.testing.check_source(Shuffling())


def test_a_source_that_changes_its_samples_fails():
    with pytest.raises(AssertionError, match="second reading lacks 20 of 20"):
        fd.testing.check_source(Squares().map(lambda sample: random.random()))


def test_a_large_source_is_refused():
    with pytest.raises(ValueError, match="max_samples"):
        fd.testing.check_source(Shards(), max_samples=10)
