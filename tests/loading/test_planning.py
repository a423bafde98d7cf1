"""Order, steps and hand-over as pure functions."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from flash_data.core.reader import Chunk, block_order
from flash_data.loading.plan.shards import Window, deal
from flash_data.loading.plan.steps import Batching
from flash_data.loading.run.executors import ReadWatch
from flash_data.loading.run.lane import Lane, Quota, ShardAccess
from flash_data.support.randomness import generators, hashed, permuted, seed_from, uniforms
from tests.support.simulation import Numbers, simulate

shard_counts = st.lists(st.integers(0, 150), min_size=1, max_size=25).filter(lambda counts: sum(counts) >= 54)


@pytest.mark.parametrize("size", [1, 2, 1000, 65_537, 300_001])
def test_a_permutation_holds_each_index_once_and_mixes(size):
    order = permuted(7, size, np.arange(size))
    assert np.array_equal(np.sort(order), np.arange(size))
    assert np.array_equal(permuted(7, size, np.arange(size)[::-1][:5]), order[::-1][:5])
    if size >= 1000:
        assert abs(np.corrcoef(order, np.arange(size))[0, 1]) < 0.1
        assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.1


def test_orders_and_draws_never_change():
    # Saved positions rest on these values.
    assert permuted(1, 10, np.arange(10)).tolist() == [8, 4, 3, 7, 0, 1, 5, 9, 6, 2]
    assert permuted(1, 10**12, np.arange(2)).tolist() == [654416393568, 609247226159]
    assert uniforms(np.array([5], np.uint64), 1).tolist() == [[0.386768045983934]]


def test_fused_and_stepwise_tasks_get_the_same_seed():
    seeds = hashed(1, np.arange(5))
    assert [seed_from(rng)[0] for rng in generators(seeds)] == list(seeds)


@pytest.mark.parametrize("window", [0, 7])
def test_block_order_keeps_blocks_near_each_other(window):
    order = block_order(1, 100, np.arange(0, 100, 5), window)(np.arange(100))
    assert sorted(order) == list(range(100)) != order.tolist()
    places = np.argsort(order).reshape(20, 5)
    assert np.ptp(places, axis=1).max() <= (13 if window else 4)


def test_steps_on_a_grid():
    for batch_size in range(1, 6):
        for ranks in range(1, 7):
            batching = Batching(batch_size, ranks, False)
            for samples in range(1, 70):
                sizes = batching.step_sizes(samples)
                assert sum(sizes) == samples
                assert len(sizes) == batching.count_steps(samples)
                assert max(sizes) <= batch_size * ranks
                assert batch_size == 1 or samples < ranks or min(sizes) >= ranks


def test_dealing_by_size_leaves_ranks_level():
    sizes = np.random.default_rng(0).integers(1, 1000, 200).tolist()
    hands = deal(sizes, range(200), 8, 4, key=1)
    assert sorted(shard for hand in hands for lane in hand for shard in lane) == list(range(200))
    assert np.ptp([sum(sizes[shard] for lane in hand for shard in lane) for hand in hands]) < 200


@given(st.lists(st.integers(1, 50), min_size=1, max_size=60), st.integers(1, 9), st.integers(1, 300))
def test_windows_do_not_depend_on_chunks(sizes, least, limit):
    def windows(chunk):
        def read(shard, cursor):
            return (Chunk(sizes[i : i + chunk], sizes[i : i + chunk]) for i in range(0, len(sizes), chunk))

        lane, seen = Lane([0, 1], Window(), ShardAccess(read, str, ReadWatch(60), opens_ahead=1)), []
        while lane.active:
            window = lane.fill(Quota(least, 20, limit, 1))
            count = sum(window.runs)
            seen.append((window.runs, []))
            lane.take(count if window.exhausted else -(-count // 2), window, seen[-1][1], [])
        return seen

    assert windows(1) == windows(7) == windows(100)
    assert [record for _, records in windows(7) for record in records] == sizes * 2


@settings(max_examples=100)
@given(shard_counts, st.integers(1, 9), st.integers(1, 6), st.integers(1, 60), st.booleans(), st.booleans())
@example([103], 3, 4, 10, False, False)
def test_each_sample_once_in_equal_steps(counts, ranks, batch_size, window, drop_last, sizes_known):
    total, source = sum(counts), Numbers(counts, counts if sizes_known else [None] * len(counts), lanes=9)
    outcome = simulate(source, ranks, batch_size, window, drop_last=drop_last)
    served = outcome.served
    assert len(served) == len(set(served)) == total - (total % (batch_size * ranks) if drop_last else 0)
    assert [sum(step) for step in outcome.sizes] == Batching(batch_size, ranks, drop_last).step_sizes(total)
    assert all(max(step) - min(step) <= 1 for step in outcome.sizes)


@settings(max_examples=100)
@given(
    shard_counts, st.lists(st.tuples(st.integers(1, 6), st.integers(1, 5), st.integers(1, 15)), max_size=4)
)
def test_any_series_of_resizes_serves_each_sample_once(counts, legs):
    served, position = [], None
    for ranks, batch_size, steps in [*legs, (2, 3, None)]:
        outcome = simulate(
            Numbers(counts, counts, lanes=9), ranks, batch_size, 30, start=position, most=steps
        )
        served, position = served + outcome.served, outcome.position
    assert sorted(served) == list(range(sum(counts)))
