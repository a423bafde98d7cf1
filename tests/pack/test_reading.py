import functools
import gzip
import http.server
import json
import pickle
import re
import threading
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import flash_data as fd
from flash_data.io import flat
from flash_data.pack import NDArrayField, Packed, arrow_store
from tests.cache.support import assert_same
from tests.pack.support import FIELDS, assert_every_field, assert_near, every_field, picture, write
from tests.stress import fuzz_pack

BOTH = pytest.mark.parametrize("name", ["data", "data.beton"])
FIXTURES = Path(__file__).parents[1] / "fixtures"


def rows(count=2000, width=256):
    return [{"x": np.full(width, i, np.float32), "label": i} for i in range(count)]


@pytest.fixture
def ffcv_file(real_data, tmp_path):
    def unzip(name):
        (tmp_path / name).write_bytes(gzip.decompress((real_data / "beton" / f"{name}.gz").read_bytes()))
        return tmp_path / name

    return unzip


def test_ffcv_all_fields(ffcv_file):
    assert_every_field(Packed(ffcv_file("all_fields.beton")), 10)


def test_ffcv_scalars(real_data):
    expected = [{"int": 7 * i - 3, "a_name_longer_th": i / 4} for i in range(10)]
    assert list(fd.as_source(real_data / "beton" / "scalars.beton")) == expected


def test_ffcv_multipage(ffcv_file):
    source = Packed(ffcv_file("multipage.beton"))
    for i, sample in enumerate(source):
        assert (sample["i"], sample["a"], sample["b"]) == (
            i,
            bytes([i]) * (700000 + i),
            bytes([100 + i]) * 300000,
        )
        assert_near(sample["smart"], picture(i))
    assert {type(sample["smart"]) for sample in source} == {np.ndarray, fd.EncodedImage}


def test_our_beton_starts_as_ffcvs_does(ffcv_file, tmp_path):
    theirs = ffcv_file("all_fields.beton")
    fields = {name: FIELDS[name] for name in Packed(theirs).fields}
    write(tmp_path / "ours.beton", [every_field(i) for i in range(10)], fields)
    end = 24 + 1041 * len(fields)
    assert (tmp_path / "ours.beton").read_bytes()[24:end] == theirs.read_bytes()[24:end]


def test_no_sample_spans_a_page_of_a_beton(tmp_path):
    samples = [{"a": bytes([i]) * (700_000 + i), "empty": b"", "b": bytes(300_000)} for i in range(7)]
    assert list(write(tmp_path / "x.beton", samples)) == samples
    data = (tmp_path / "x.beton").read_bytes()
    page, table = int.from_bytes(data[4:8], "little"), int.from_bytes(data[16:24], "little")
    _, starts, sizes = np.frombuffer(data[table:], "<i8").reshape(7, 3, 3).T
    assert (starts[0] // page == (starts[2] + sizes[2] - 1) // page).all()
    assert len(set(starts.flat)) == 21
    assert len(set(starts[0] // page)) == 4


def test_version_1_is_still_read():
    source = Packed(FIXTURES / "pack_v1")
    source.verify()
    assert_every_field(source, 2)


def rewrite_manifest(folder, change):
    manifest = json.loads((folder / "pack.json").read_text())
    del manifest["crc32"]
    change(manifest)
    (folder / "pack.json").write_text(json.dumps({**manifest, "crc32": arrow_store._checksum(manifest)}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(version=2), "format version 2"),
        (lambda m: m["parts"][0].update(file="../other.arrow"), "a part is called"),
        (lambda m: m["parts"][0].update(rows=10**12), "makes no sense"),
        (lambda m: m["fields"][0].update(dtype="|O"), "bad dtype"),
        (lambda m: m["fields"][0].update(shape=[10**12]), "outside"),
    ],
)
def test_manifests_that_are_refused(tmp_path, change, message):
    write(tmp_path, rows(3))
    rewrite_manifest(tmp_path, change)
    with pytest.raises(fd.DataError, match=message):
        Packed(tmp_path)


def test_pyarrow_alone_reads_a_pack(tmp_path):
    write(tmp_path, [every_field(i) for i in range(20)], FIELDS)
    table = pa.concat_tables(pa.ipc.open_file(file).read_all() for file in sorted(tmp_path.glob("*.arrow")))
    table.validate(full=True)
    row = table.to_pylist()[17]
    assert (row["int"], row["json"], row["ndarray"]) == (116, '{"id":17}', [17, 18, 19, 20, 21, 22])
    assert row["raw"] == {"data": picture(17).tobytes(), "info": [1, 33, 58]}
    assert row["__crc32__"][3] == zlib.crc32(row["bytes"])


def test_damage_is_named_and_spares_other_samples_and_fields(tmp_path):
    write(tmp_path, rows(40))
    part = sorted(tmp_path.glob("*.arrow"))[1]
    data = bytearray(part.read_bytes())
    data[data.index(np.float32([21, 21]).tobytes()) + 9] ^= 1
    part.write_bytes(data)
    with pytest.raises(fd.DataError, match=rf"{part.name}, sample 21: field 'x' is damaged"):
        list(Packed(tmp_path))
    assert [sample["label"] for sample in Packed(tmp_path, fields=["label"])] == list(range(40))
    with pytest.raises(fd.DataError, match="checksum"):
        Packed(tmp_path, fields=["label"]).verify()
    assert len(list(Packed(tmp_path, checksums=False))) == 40
    loader = fd.Loader(tmp_path, 8, on_error="skip", num_workers=0)
    assert sorted(i for batch in loader for i in batch["label"].tolist()) == [*range(21), *range(22, 40)]
    part.unlink()
    with pytest.raises(fd.DataError, match="no such file"):
        Packed(tmp_path)


@pytest.mark.timeout(120)
def test_mutated_files_give_data_errors_under_a_memory_cap(tmp_path):
    assert fuzz_pack.run(tmp_path, rounds=400, seed=0) == 0


@BOTH
def test_fields_indices_and_pickling(tmp_path, name):
    write(tmp_path / name, rows(50, 2))
    source = pickle.loads(pickle.dumps(Packed(tmp_path / name, fields=["label"])))
    assert list(source.get_batch([49, 0, -2, 0])) == [{"label": i} for i in (49, 0, 48, 0)]
    assert len(source.get_batch([])) == 0
    assert source.make_reader().labels().tolist() == list(range(50))
    with pytest.raises(IndexError):
        source.get_batch([50])
    with pytest.raises(ValueError, match=r"has the fields \['x', 'label'\]"):
        Packed(tmp_path / name, fields=["y"])


@BOTH
def test_an_empty_data_set(tmp_path, name):
    assert list(write(tmp_path / name, fd.as_source(range(0)), {"x": NDArrayField("f4", 2)})) == []


@BOTH
def test_raw_images_are_views_that_outlive_the_source_and_cannot_be_changed(tmp_path, name):
    source = write(tmp_path / name, [{"image": picture(60 + i), "label": i} for i in range(4)])
    image = source[1]["image"]
    assert np.shares_memory(image, source[1]["image"])
    images, labels = next(iter(fd.Loader(source, 4, task=fd.vision.Classification(16), train=False)))
    assert (images.shape, labels.tolist()) == ((4, 3, 16, 16), [0, 1, 2, 3])
    del source
    assert_same(image, picture(61))
    with pytest.raises(ValueError, match="read-only"):
        image[0] = 0


def test_formats_are_told_by_content(tmp_path):
    write(tmp_path / "a.beton", rows(3))
    write(tmp_path / "b", rows(3))
    for path in (
        (tmp_path / "a.beton").rename(tmp_path / "a.ffcv"),
        tmp_path / "b",
        tmp_path / "b/pack.json",
    ):
        assert isinstance(fd.as_source(path), Packed)


@pytest.mark.parametrize("suffix", ["", ".beton"])
def test_several_paths_are_read_end_to_end(tmp_path, suffix):
    paths = [tmp_path / f"{name}{suffix}" for name in "ab"]
    write(paths[0], rows(3))
    write(paths[1], rows(2))
    for given in (paths, f"{tmp_path}/{{a,b}}{suffix}"):
        assert [sample["label"] for sample in fd.as_source(given)] == [0, 1, 2, 0, 1]
    (tmp_path / "other").write_bytes(bytes(100))
    with pytest.raises(fd.DataError, match="other"):
        fd.as_source([*paths, tmp_path / "other"])


@BOTH
def test_block_shuffle_gives_each_sample_once_from_few_blocks_at_a_time(tmp_path, name):
    write(tmp_path / name, rows(4096, 1024))
    loader = fd.Loader(Packed(tmp_path / name, block_shuffle=True, window_bytes=4 << 20), 64, num_workers=0)
    first, second = ([i for batch in loader for i in batch["label"].tolist()] for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(4096))
    window = loader.source.make_reader().blocks()[1]
    assert (np.diff(np.sort(first[:window])) == 1).mean() > 0.8  # a full shuffle gives 0.25
    assert (np.diff(first) == 1).mean() < 0.01


@pytest.fixture
def served(tmp_path):
    """A server for `tmp_path` that knows ranges. Gives its address and the sizes of its answers."""
    sizes = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            path, span = Path(self.translate_path(self.path)), re.findall(r"\d+", self.headers["Range"] or "")
            if not path.is_file() or len(span) < 2:
                return super().do_GET()
            with path.open("rb") as file:
                start = file.seek(int(span[0]))
                data = file.read(int(span[1]) + 1 - start)
            sizes.append(len(data))
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{start + len(data) - 1}/{path.stat().st_size}")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    http.server.ThreadingHTTPServer.request_queue_size = 64
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", sizes
        server.shutdown()


@BOTH
def test_remote_values_are_the_local_ones(tmp_path, served, name):
    write(tmp_path / name, [every_field(i) for i in range(10)], FIELDS)
    assert_every_field(Packed(f"{served[0]}/{name}"), 10)
    source = fd.as_source(f"{served[0]}/{name}")
    source.verify()
    loader = fd.Loader(source.map(lambda sample: sample["int"]), 3, num_workers=2, executor="process")
    assert sorted(i for batch in loader for i in batch.tolist()) == [7 * i - 3 for i in range(10)]
    loader.close()


@BOTH
def test_remote_reads_are_bounded(tmp_path, served, name):
    address, sizes = served
    write(tmp_path / name, rows(2048, 1024))
    assert Packed(f"{address}/{name}")[1000]["x"][5] == 1000
    assert sum(sizes) < 200_000
    sizes.clear()
    loader = fd.Loader(
        Packed(f"{address}/{name}", block_shuffle=True, window_bytes=32 << 20), 64, num_workers=2
    )
    assert sorted(i for batch in loader for i in batch["x"][:, 0].tolist()) == list(range(2048))
    assert sum(sizes) < 1.3 * 2048 * 4096
    assert len(sizes) < 150


def test_a_remote_part_of_the_wrong_size(tmp_path, served):
    write(tmp_path / "p", rows(5))
    part = next(tmp_path.glob("p/*.arrow"))
    whole = part.read_bytes()
    part.write_bytes(whole[:-100])
    source = Packed(f"{served[0]}/p")
    with pytest.raises(fd.DataError, match=part.name):
        source[0]
    part.write_bytes(whole)
    assert source[0]["label"] == 0


def test_other_file_systems_and_very_many_parts(tmp_path, monkeypatch):
    import fsspec

    write(tmp_path, rows(100, 2))
    fsspec.filesystem("memory").put(f"{tmp_path}/", "/test-pack/", recursive=True)
    monkeypatch.setattr(flat, "_MOST_MAPPINGS", 2)
    for path in ("memory://test-pack", tmp_path):
        assert_same(list(Packed(path)), rows(100, 2))
    fsspec.filesystem("memory").rm("/test-pack", recursive=True)
