"""Episodes under the Loader: workers, block shuffling and the cache."""

import os
from itertools import groupby

import numpy as np
import pytest
import torch

import flash_data as fd
from flash_data.codecs.video import Video
from flash_data.episodes import LeRobot, Policy
from flash_data.support import buffers, counters
from tests.episodes.support import (
    CAMERA,
    LENGTHS,
    VIDEO,
    assert_same,
    decode_all,
    rewrite_video,
    seconds,
    write,
)
from tests.support.ranks import run_ranks

OFFSETS = seconds({CAMERA: [-1, 0, 1], "action": [0, 1]})


@pytest.fixture
def decoded(monkeypatch):
    """Every (file, frame) that this process decodes."""
    seen, frames = [], Video.frames

    def noting(self, numbers):
        seen.extend((self.url, number) for number in numbers.tolist())
        return frames(self, numbers)

    monkeypatch.setattr(Video, "frames", noting)
    return seen


def epoch(source, batch_size=8, **options):
    loader = fd.Loader(source, batch_size, **{"task": Policy(), "num_workers": 0, **options})
    try:
        return list(loader)
    finally:
        loader.close()


def joined(batches, key):
    return torch.cat([batch[key] for batch in batches])


def test_it_keeps_the_promises_of_a_source(clean):
    fd.testing.check_source(LeRobot(clean.root, delta_timestamps=OFFSETS))


@pytest.mark.timeout(120)
@pytest.mark.parametrize("executor", ["thread", "process"])
def test_workers_change_nothing_even_after_a_read(clean, executor):
    source, task = LeRobot(clean.root, delta_timestamps=OFFSETS), Policy(crop=0.8, color=0.2)
    source[0]  # a decoder now exists before the fork
    parallel = epoch(source, task=task, executor=executor, num_workers=2)
    assert torch.equal(joined(parallel, CAMERA), joined(epoch(source, task=task), CAMERA))


def test_blocks_start_at_key_frames_and_come_in_a_new_order(tmp_path):
    write(tmp_path, [16, 8, 14], key_spacing=4)
    loader = fd.Loader(LeRobot(tmp_path, block_shuffle=3), 8, num_workers=0)
    first, second = (joined(list(loader), "index").tolist() for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(38))
    assert first != second
    for block, rows in groupby(first, lambda row: row // 4):
        assert list(rows) == list(range(4 * block, min(38, 4 * block + 4)))


@pytest.mark.parametrize("options", [{"block_shuffle": 8}, {}], ids=["blocks", "in order"])
def test_long_groups_of_pictures_are_decoded_once(tmp_path, decoded, options):
    write(tmp_path, [120, 80], key_spacing=40)
    source = LeRobot(tmp_path, **options)
    decoded.clear()
    batches = epoch(source, 20, shuffle=bool(options))
    assert len(decoded) == len(set(decoded)) == 200
    np.testing.assert_array_equal(
        joined(batches, CAMERA), decode_all(tmp_path / VIDEO)[joined(batches, "index")]
    )


WRAPPED = {
    "plain": lambda source: source,
    "mapped": lambda source: source.map(dict),
    "split": lambda source: source.split(0.8, 0.2)[0],
    "mixed": lambda source: fd.Mix([source]),
    "mixed and mapped": lambda source: fd.Mix([source]).map(dict),
}


@pytest.mark.parametrize("wrap", WRAPPED)
def test_the_cache_holds_each_frame_once(clean, tmp_path, decoded, wrap):
    def source(**offsets):
        deltas = seconds({CAMERA: range(-4, 5), **offsets})
        return WRAPPED[wrap](LeRobot(clean.root, delta_timestamps=deltas, image_size=(32, 40)))

    expected = joined(epoch(source()), CAMERA)
    assert torch.equal(joined(epoch(source(), cache=tmp_path), CAMERA), expected)
    used = sum(os.stat(path).st_blocks * 512 for path in tmp_path.rglob("*") if path.is_file())
    assert used < 3 * sum(LENGTHS) * 3 * 32 * 40  # whole windows would take nine times
    with fd.Loader(source(action=[0, 1]), 8, task=Policy(), num_workers=0, cache=tmp_path) as other_windows:
        decoded.clear()
        assert torch.equal(joined(list(other_windows), CAMERA), expected)
    assert not decoded


def test_the_cache_follows_the_video_and_the_size(root, tmp_path):
    list(LeRobot(root).cache(tmp_path / "cache"))
    assert LeRobot(root, image_size=8).cache(tmp_path / "cache")[0][CAMERA].shape == (3, 8, 8)
    frames = rewrite_video(root / VIDEO, 20)
    np.testing.assert_array_equal(LeRobot(root).cache(tmp_path / "cache")[3][CAMERA], frames[3])


def test_a_full_cache_still_gives_every_frame(clean):
    source = LeRobot(clean.root, delta_timestamps=OFFSETS)
    cached = source.cache(max_bytes=60_000)
    for index in range(len(source)):
        cached[index]
    with counters.collecting() as figures:
        assert_same(cached, source)
    assert figures["cache_hits"] and figures["cache_misses"]


def test_two_ranks_share_the_windows(clean):
    def rank(root):
        return joined(
            epoch(LeRobot(root, delta_timestamps=OFFSETS, block_shuffle=4), 4, cache="memory"), "index"
        ).tolist()

    first, second = run_ranks(rank, 2, clean.root)
    assert sorted(first + second) == list(range(sum(LENGTHS)))


def test_memory_is_used_again_only_once_nothing_refers_to_it(clean, monkeypatch):
    monkeypatch.setattr(buffers, "_SMALLEST_BYTES", 1)
    buffers.release()
    source = LeRobot(clean.root)
    held = torch.from_numpy(source.get_batch([0, 1]).columns[CAMERA][1:])[0]
    address = source.get_batch([2, 3]).columns[CAMERA].ctypes.data
    assert [block.ctypes.data for block in buffers._free.values()] == [address]
    assert source.get_batch([4, 5]).columns[CAMERA].ctypes.data == address
    np.testing.assert_array_equal(held, clean.episodes[0][CAMERA][1])


def test_one_cache_folder_serves_every_subset(clean, tmp_path, decoded):
    list(LeRobot(clean.root).cache(tmp_path))
    subset = LeRobot(clean.root, episodes=[3], delta_timestamps=OFFSETS)
    expected = list(subset)
    decoded.clear()
    assert_same(subset.cache(tmp_path), expected)
    assert not decoded
