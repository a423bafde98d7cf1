"""Shared blocks are used again, but never while anything can still see them."""

import multiprocessing

import numpy as np
import pytest
import torch

from flash_data.loading.run import transport

pytestmark = pytest.mark.skipif(not transport.HAS_MEMORY_FILES, reason="needs Linux")


@pytest.fixture
def ends():
    ends = list(map(transport.Channel, multiprocessing.Pipe()))
    yield ends
    for end in ends:
        end.close()


@pytest.fixture
def passed(ends):
    return lambda value: ends[0].send(value) or ends[1].receive()()


def large(value, size=200_000):
    return np.full(size, value, np.uint8)


def test_values_arrive_whole(passed):
    columns = np.asfortranarray(np.arange(90_000.0).reshape(300, 300))
    found = passed({"files": [bytes([n]) * 90_000 for n in range(5)], "a": columns, "b": large(7), "c": "é"})
    assert found["files"] == [bytes([n]) * 90_000 for n in range(5)] and found["c"] == "é"
    assert (found["a"] == columns).all() and (found["b"] == 7).all()


def test_many_small_tensors_arrive_whole_and_independent(passed):
    dtypes = torch.float32, torch.int64, torch.bool, torch.uint8, torch.bfloat16, torch.float8_e4m3fn
    shapes = (), (0,), (3,), (0, 4), (2, 4), (5, 4), (3, 0), (2, 3, 2), (2000,)
    sent = [(9 * torch.rand(shape)).to(dtype) for _ in range(2) for dtype in dtypes for shape in shapes]
    sent += [torch.rand(4, 2).T, torch.rand(8)[::2], sent[-5]]
    found = passed(sent)
    for one, expected in zip(found, sent, strict=True):
        assert one.dtype == expected.dtype and one.float().equal(expected.float())
    assert found[-1] is found[-8] and not found[-3].is_contiguous()

    first, second = found[4], found[5]
    loss = (torch.ones(1, requires_grad=True) * first).sum()
    second.add_(1)
    loss.backward()
    assert first.equal(sent[4])


def test_a_block_is_used_again_only_once_its_last_view_is_gone(passed):
    first = passed(large(1))
    address, view = first.ctypes.data, torch.from_numpy(first[5:])[3:]
    del first
    assert passed(large(2)).ctypes.data != address and (view == 1).all()
    del view
    assert passed(large(3)).ctypes.data == address


def filled(sender, value):
    batch = sender.empty(300_000)
    batch[:] = value
    return batch


def test_a_batch_that_was_made_in_a_block_is_not_copied(ends):
    sender, receiver = ends
    sender.send({"images": torch.from_numpy(filled(sender, 4)), "labels": [1]})
    assert (receiver.receive()()["images"] == 4).all() and len(sender._outgoing) == 1


def test_it_is_copied_if_the_sender_keeps_it(ends, passed):
    kept = filled(ends[0], 4)
    received = passed(kept)
    kept[:] = 5
    assert (received == 4).all()


def test_one_value_may_lie_in_more_blocks_than_are_kept(ends):
    sender, receiver = ends
    for _ in range(3):
        sender.send([*(filled(sender, n) for n in range(20)), large(20), bytes(200_000)])
        assert [set(part) for part in receiver.receive()()] == [{n % 21} for n in range(22)]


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


def test_a_strided_tensor_of_a_type_that_numpy_lacks(passed):
    assert passed(torch.arange(6).bfloat16().view(2, 3)[1:, 1]).tolist() == [4]
