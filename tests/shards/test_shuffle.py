"""Shards that are sorted by class still give mixed batches, and cutting them loses nothing."""

import gzip
import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import flash_data as fd
from flash_data.core.reader import Epoch
from flash_data.loading.loader import engine_of
from tests.support.servers import FileServer
from tests.support.shards import write_shards
from tests.support.simulation import simulate


def labels(samples):
    return [sample["cls"] for sample in samples]


def keys(samples):
    return [int(sample["__key__"]) for sample in samples]


def share_of_a_true_shuffle(batches, classes):
    size = len(batches[0])
    return np.mean([len(set(batch)) for batch in batches]) / (classes * (1 - (1 - 1 / classes) ** size))


def sorted_shards(folder, shards, each, classes, size, **options):
    fields = lambda n: {"cls": n * classes // (shards * each), "bin": bytes(size)}  # noqa: E731
    return write_shards(folder, [each] * shards, fields, **options)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """6 shards of 100 samples of 30 KB, in 10 classes."""
    return sorted_shards(tmp_path_factory.mktemp("sorted"), 6, 100, 10, 30_000)


@pytest.mark.parametrize("storage", ["local", "gzip", "http", "mix", "weighted mix", "cached"])
def test_ten_sorted_classes_are_mixed(tmp_path, storage):
    paths = sorted_shards(tmp_path, 20, 112, 10, 5500, compression="gz" * (storage == "gzip"))
    with FileServer(tmp_path) as server:
        source = fd.as_source(f"{server.url}/shard-{{000000..000019}}.tar" if storage == "http" else paths)
        if "mix" in storage:
            source = fd.Mix(
                [fd.as_source(paths[:10]), fd.as_source(paths[10:])], [1, 1] if " " in storage else None
            )
        cache = "memory" if storage == "cached" else None
        batches = list(fd.Loader(source, 64, task=labels, num_workers=0, window_bytes=3 << 20, cache=cache))
    assert share_of_a_true_shuffle(batches, 10) > 0.9


def test_a_thousand_sorted_classes_are_mixed_on_one_rank_and_on_eight(tmp_path):
    source = fd.WebDataset(sorted_shards(tmp_path, 128, 250, 1000, 500))
    for ranks, batch_size, window in [(1, 64, 128), (1, 256, 8192), (8, 64, 1024)]:
        outcome = simulate(
            source.make_reader(), ranks, batch_size, window, keep=lambda refs: [int(r[3]) for r in refs]
        )
        batches = [list(itertools.chain(*step)) for step in zip(*outcome.steps, strict=True)]
        assert share_of_a_true_shuffle(batches, 1000) > 0.9, (ranks, batch_size)


def in_parts(path, parts, **options):
    view = (
        fd.WebDataset(path, **options)
        .make_reader()
        .for_epoch(Epoch(cut={"parts": parts}, buffer_bytes=40_000))
    )
    return [[r[1:] for chunk in view.chunks(part, None) for r in chunk.records] for part in range(parts)]


def test_parts_are_the_same_on_any_storage_and_with_either_parser(photos, parser):
    local = in_parts(photos[0], 7)
    assert all(local) and sum(map(len, local)) == 100
    for ranges in (True, False):
        with FileServer(Path(photos[0]).parent, ranges=ranges) as server:
            assert in_parts(f"{server.url}/shard-000000.tar", 7) == local


def test_a_compressed_shard_among_plain_ones_is_read_whole(photos, tmp_path):
    (tmp_path / "z.tar").write_bytes(gzip.compress(Path(photos[1]).read_bytes()))
    source = fd.WebDataset([photos[0], tmp_path / "z.tar"], raw=["cls"])
    loader = fd.Loader(source, 16, task=keys, num_workers=0)
    assert sorted(itertools.chain(*loader)) == list(range(200))


@pytest.mark.parametrize(("before", "after"), [("local", "moved"), ("local", "http"), ("http", "local")])
def test_resuming_is_exact_after_the_data_has_moved(photos, tmp_path, before, after):
    moved = shutil.copytree(Path(photos[0]).parent, tmp_path / "moved")
    with FileServer(moved) as server:
        places = {"local": photos, "moved": moved, "http": f"{server.url}/shard-{{000000..000005}}.tar"}
        first, second = (
            fd.Loader(places[p], 16, task=keys, num_workers=0, window_bytes=2 << 20) for p in (before, after)
        )
        steps = [(batch, json.dumps(first.state_dict())) for batch in first]
        assert json.loads(steps[0][1])["position"]["shards"]["layout"]["cut"]["parts"] > 1
        for done in (1, 11, 30):
            second.load_state_dict(json.loads(steps[done - 1][1]))
            assert list(second) == [batch for batch, _ in steps[done:]]


def test_a_cache_changes_no_order_and_serves_parts_from_whole_shards(photos, tmp_path):
    def epoch(**options):
        loader = fd.Loader(photos, 16, task=keys, num_workers=0, window_bytes=2 << 20, **options)
        return list(loader), engine_of(loader).figures["cache_misses"]

    plain = epoch()[0]
    assert [epoch(cache=tmp_path / "cold") for _ in range(2)] == [(plain, 600), (plain, 0)]
    assert epoch(cache=tmp_path / "whole", shuffle=False)[1] == 600
    assert [epoch(cache=tmp_path / "whole") for _ in range(2)] == [(plain, 0), (plain, 0)]


@pytest.mark.parametrize("change", ["rewrite", "cut", "replace"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_shard_that_changes_in_mid_epoch_is_noticed(photos, tmp_path, change, shuffle):
    paths = [shutil.copy(path, tmp_path) for path in photos]
    loader = fd.Loader(paths, 8, task=keys, num_workers=0, shuffle=shuffle, shuffle_window=32)
    with pytest.raises(fd.DataError, match=r"shard-000004\.tar.*changed while"):
        for step, _ in enumerate(loader):
            if step == 8 and change == "cut":
                os.truncate(paths[4], 100_000)
            elif step == 8:
                shutil.copy(photos[0], paths[4] + "~" * (change == "replace"))
                if change == "replace":
                    os.replace(paths[4] + "~", paths[4])
    shutil.copy(photos[4], paths[4])
    os.utime(paths[4], (1, 1))
    assert sorted(itertools.chain(*fd.Loader(loader.source, 8, task=keys, num_workers=0))) == list(range(600))
