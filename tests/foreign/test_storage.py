"""What MDS and TFRecord have from RecordFiles: any storage, parts, resuming, caches and faults."""

import json
import os
import pickle
import threading

import pytest

import flash_data as fd
from flash_data.core.reader import Epoch
from tests.foreign.support import flip, label_of, loader, noise, shard_files, write_mds, write_tfrecord
from tests.shards.test_paths import wait_until
from tests.support.numbers import batches, flat
from tests.support.servers import FileServer

COUNTS = [230, 0, 1, 169]
ALL = list(range(sum(COUNTS)))


@pytest.fixture(params=[(fd.MDS, write_mds), (fd.TFRecord, write_tfrecord)], ids=["mds", "tfrecord"])
def format(request):
    return request.param


@pytest.fixture
def kind(format):
    return format[0]


@pytest.fixture
def write(format):
    return format[1]


def resumed_after(steps, first, second):
    before = batches(first, steps)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    first.close()
    return before + batches(second)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("storage", ["local", "http", "http without ranges"])
def test_each_sample_comes_once_and_a_resume_is_exact(tmp_path, kind, write, storage, compress):
    write(tmp_path / "data", COUNTS, noise, compress)
    with FileServer(tmp_path, ranges=storage == "http") as server:
        url = tmp_path / "data" if storage == "local" else f"{server.url}/data/"
        source = fd.as_source(url)
        assert type(source) is kind
        assert list(map(label_of, source)) == ALL
        whole = batches(loader(source))
        assert sorted(flat(whole)) == ALL != flat(whole)
        for steps in (1, 13, 24):
            assert resumed_after(steps, loader(kind(url)), loader(kind(url))) == whole


def test_the_promises_hold_also_in_worker_processes(tmp_path, kind, write):
    source = kind(write(tmp_path, [9, 0, 14]))
    fd.testing.check_source(source)
    assert list(pickle.loads(pickle.dumps(source))) == list(source)


@pytest.mark.parametrize("parts", [2, 7, 1000])
def test_parts_hold_each_record_once(tmp_path, kind, write, parts):
    reader = kind(write(tmp_path, [60], noise)).make_reader().for_epoch(Epoch(cut=parts))
    chunks = [chunk for part in range(parts) for chunk in reader.chunks(part, None)]
    assert [label_of(sample) for chunk in chunks for sample in reader.load(chunk.records)] == list(range(60))


def test_one_large_file_in_stored_order_is_mixed(tmp_path, kind, write):
    first = batches(loader(kind(write(tmp_path, [1600], noise)), 32, shuffle_window=128), 1)[0]
    assert len({number // 200 for number in first}) >= 7


def test_a_run_goes_on_from_other_storage(tmp_path, kind, write):
    write(tmp_path, [300, 300], noise)
    with FileServer(tmp_path) as server:
        there = f"{server.url}/" + "train-0000{0,1}-of-00002" * (kind is fd.TFRecord)
        for first, second in [(tmp_path, there), (there, tmp_path)]:
            assert resumed_after(9, loader(kind(first)), loader(kind(second))) == batches(loader(kind(first)))


def test_s3_with_options(tmp_path, kind, write, s3):
    s3.upload(write(tmp_path, [20, 13]).iterdir(), url := f"s3://bucket/{kind.__name__}")
    assert list(map(label_of, kind(url, storage_options=s3.options))) == list(range(33))
    assert type(fd.as_source(url)) is kind


def test_headers_reach_every_request_and_secrets_stay_hidden(tmp_path, kind, write):
    write(tmp_path, [5])
    with FileServer(tmp_path, fault=lambda seen: None if "Key" in seen.headers else 403) as server:
        url = f"{server.url}/?token=secret"
        source = kind(url, storage_options={"headers": {"Key": "1"}})
        assert len(samples := list(source)) == 5
        with pytest.raises(fd.DataError) as refused:
            list(kind(url))
    assert "secret" not in f"{source!r} {samples} {refused.value}"


@pytest.mark.parametrize("compress", [False, True])
def test_a_shard_cache_spares_the_second_download(tmp_path, kind, write, compress):
    write(tmp_path / "data", [40, 40], noise, compress)
    with FileServer(tmp_path / "data") as server:
        with loader(kind(f"{server.url}/", shard_cache=tmp_path / "copies")) as data:
            batches(data)
            server.requests.clear()
            assert sorted(flat(batches(data))) == list(range(80))
        assert {seen.method for seen in server.requests} == {"HEAD"}


def test_a_dropped_connection_loses_nothing(tmp_path, kind, write):
    write(tmp_path, [100], noise)
    with FileServer(tmp_path, fault=lambda seen: ("drop", 50_000)) as server:
        assert list(map(label_of, kind(f"{server.url}/"))) == list(range(100))


def test_closing_ends_a_stalled_read_and_spares_other_readers(tmp_path, kind, write):
    write(tmp_path, [900], noise)
    with FileServer(tmp_path) as server:
        source = kind(f"{server.url}/", storage_options={"timeout": 100})
        server.fault = lambda seen: ("stall", 2_500_000)
        found = []
        thread = threading.Thread(target=lambda: found.extend(map(label_of, source)), daemon=True)
        thread.start()
        wait_until(lambda: len(found) >= 50)
        server.fault = None
        for _ in range(100):  # the read may not have reached the stall yet
            source.make_reader().close()
            thread.join(0.3)
    assert found == list(range(900))


def test_a_cache_follows_the_files_and_the_arguments(tmp_path, kind, write):
    def images(**options):
        samples = kind(tmp_path / "data", **options).cache(tmp_path / "cache")
        return [
            (image.data[-1], image.exif)
            for sample in samples
            for image in [sample.get("x") or sample["image"]]
        ]

    for version in (1, 2):
        write(tmp_path / "data", [1], lambda n, version=version: b"\xff\xd8\xff" + bytes([version]))
        os.utime(shard_files(tmp_path / "data")[0], (version, version))
        assert images() == images() == [(version, None)]
    assert images(exif=True) == [(2, True)]
    assert len(list((tmp_path / "cache").iterdir())) == 3


def test_parts_can_be_cached_split_and_mixed(tmp_path, kind, write):
    source = kind(write(tmp_path / "data", COUNTS, noise))
    with loader(fd.Mix(source.split(0.7, 0.3))) as mixed, loader(source.cache(tmp_path / "cache")) as cached:
        for data in (mixed, cached, cached):
            assert sorted(flat(batches(data))) == ALL


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("lost", [1, 5000])
def test_a_file_that_is_cut_short_is_named(tmp_path, kind, write, compress, lost):
    path = shard_files(write(tmp_path, [30, 30], noise, compress))[1]
    os.truncate(path, path.stat().st_size - lost)
    with pytest.raises(fd.DataError, match=rf"{path.name}.*(cut short|index.json says).*Fix"):
        batches(loader(kind(tmp_path)))
    with loader(kind(tmp_path), on_error="skip", train=False) as skipping:
        assert flat(batches(skipping))[:30] == list(range(30))


def test_damage_in_a_compressed_file_is_found(tmp_path, kind, write):
    flip(shard_files(write(tmp_path, [30], noise, compress=True))[0], 50_000)
    with pytest.raises(fd.DataError, match=r"checksum|damaged"):
        list(kind(tmp_path))


def test_a_file_that_changes_in_mid_epoch_is_named(tmp_path, kind, write):
    with loader(kind(write(tmp_path, [2000], noise)), window_bytes=1 << 18) as data:
        steps = iter(data)
        next(steps)
        os.utime(shard_files(tmp_path)[0], (1, 1))
        with pytest.raises(fd.DataError, match="changed while"):
            list(steps)


def test_any_damaged_byte_gives_samples_or_a_data_error(tmp_path, kind, write):
    path = shard_files(write(tmp_path, [3], lambda n: b"image"))[0]
    sound, refused = path.read_bytes(), 0
    for at in range(len(sound)):
        path.write_bytes(sound)
        flip(path, at)
        try:
            assert len(list(kind(tmp_path))) == 3
        except fd.DataError as error:
            assert error.file == str(path)
            refused += 1
    # MDS has no checksums, so only its count, offsets and sizes can show damage.
    assert refused == (len(sound) if kind is fd.TFRecord else 4 + 4 * 4 + 3 * 4)


def test_a_command_is_not_run(tmp_path, kind):
    with pytest.raises(fd.DataError):
        kind(f"pipe:touch {tmp_path}/ran")
    assert not (tmp_path / "ran").exists()
