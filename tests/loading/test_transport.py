"""Shared blocks are used again, but never while anything can still see them."""

import multiprocessing

import numpy as np
import pytest
import torch

from flash_data.loading.run import transport

pytestmark = pytest.mark.skipif(not transport._CAN_SHARE, reason="needs Linux")


@pytest.fixture
def passed():
    sender, receiver = map(transport.Channel, multiprocessing.Pipe())
    yield lambda value: sender.send(value) or receiver.receive()()
    sender.close()
    receiver.close()


def large(value, size=200_000):
    return np.full(size, value, np.uint8)


def test_values_arrive_whole(passed):
    columns = np.asfortranarray(np.arange(90_000.0).reshape(300, 300))
    found = passed({"files": [bytes([n]) * 90_000 for n in range(5)], "a": columns, "b": large(7), "c": "é"})
    assert found["files"] == [bytes([n]) * 90_000 for n in range(5)] and found["c"] == "é"
    assert (found["a"] == columns).all() and (found["b"] == 7).all()


def test_a_block_is_used_again_only_once_its_last_view_is_gone(passed):
    first = passed(large(1))
    address, view = first.ctypes.data, torch.from_numpy(first[5:])[3:]
    del first
    assert passed(large(2)).ctypes.data != address and (view == 1).all()
    del view
    assert passed(large(3)).ctypes.data == address


def test_batches_that_are_kept_stay_as_they_were(passed):
    kept = [passed(large(n, 150_000 * (1 + n % 7))) for n in range(40)]
    assert [np.unique(array).tolist() for array in kept] == [[n] for n in range(40)]


@pytest.mark.timeout(60)
def test_a_forked_process_keeps_the_batch_that_it_was_given(passed):
    context = multiprocessing.get_context("fork")
    overwritten, held = context.Event(), [passed(large(1))]

    def look():
        assert overwritten.wait(30) and (held[0] == 1).all()

    child = context.Process(target=look)
    child.start()
    held.clear()
    assert (passed(large(2)) == 2).all()
    overwritten.set()
    child.join()
    assert child.exitcode == 0
