import gzip
import io
import json
import pickle

import numpy as np
import pytest

import flash_data as fd
from flash_data.codecs.tar import fields
from flash_data.codecs.text import decode_text, parse_json
from tests.support.shards import encoded, write_samples


@pytest.fixture
def decode(tmp_path):
    """A member's value, which must be the same alone and in a batch."""

    def decode(field, data, **options):
        source = fd.WebDataset(write_samples(tmp_path / "a.tar", [{field: data}] * 2), **options)
        records = [record for chunk in source.make_reader().chunks(0, None) for record in chunk.records]
        together = source.make_reader().load(records)[1][field]
        alone = source.decode(records[0])[field]
        if isinstance(alone, fd.EncodedImage):  # NumPy would ask for its dtype
            assert alone == together
        else:
            np.testing.assert_equal(alone, together)
        return together

    return decode


@pytest.mark.parametrize(
    ("field", "data", "value"),
    [
        ("cls", b"7\r\n", 7),
        ("cls", b"\xef\xbb\xbf7", 7),
        ("cls", "-1\r\n".encode("utf-16"), -1),
        ("cls", b"3.0", 3),
        ("txt", "é\n".encode(), "é\n"),
        ("txt", "é".encode("utf-8-sig"), "é"),
        ("txt", "café".encode("cp1252"), "café"),
        ("json", b' {"a": [1]}\n', {"a": [1]}),
        ("json", '{"a": "é"}'.encode("utf-16"), {"a": "é"}),
        ("meta.json", b"[]", []),
        ("json.gz", gzip.compress(b"[1]", mtime=0), [1]),
        ("bboxes", b"\0\1", b"\0\1"),
        ("pkl", pickle.dumps(print), pickle.dumps(print)),
    ],
)
def test_values(decode, field, data, value):
    assert decode(field, data) == value


@pytest.mark.parametrize(
    "array",
    [np.arange(6).reshape(2, 3), np.arange(6.0).reshape(2, 3).T, np.arange(3, dtype=">i4"), np.zeros((0, 4))],
)
def test_arrays_are_writable_and_native(decode, array):
    found = decode("npy", array)
    np.testing.assert_array_equal(found, array)
    assert found.flags.writeable and found.flags.c_contiguous and found.dtype == array.dtype.newbyteorder("=")


def npz(**arrays):
    np.savez_compressed(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def test_npz(decode):
    assert decode("npz", npz(a=np.arange(3)))["a"].tolist() == [0, 1, 2]


def test_options(decode):
    assert decode("cls", b"dog\n", classes=["cat", "dog"]) == 1
    assert decode("id", b"8f-3c", raw=["id"]) == b"8f-3c"
    assert decode("jpg", b"x") == fd.EncodedImage(b"x")
    assert decode("seg.png", b"x", exif=True) == fd.EncodedImage(b"x", exif=True)


@pytest.mark.parametrize(
    ("field", "data", "cause"),
    [
        ("cls", b"dog", "whole number"),
        ("cls", b"", "whole number"),
        ("cls", b"1_0", "whole number"),
        ("cls", b"1.000", "whole number"),
        ("cls", b"9" * 19, "whole number"),
        ("json", b'{"a": 1,}', "line 1, column"),
        ("json", b"{}\n{}", "one value"),
        ("json", b"[" * 500 + b"]" * 500, "nested"),
        ("npy", encoded(np.array([print], object)), "pickled"),
        ("npy", encoded(np.arange(4))[:-1], "cannot have 31 bytes"),
        ("npy", b"words", "not an npy"),
        ("npz", npz(a=np.array([print], object)), "pickled"),
        ("npz", npz(a=np.zeros(1000)), "unpacks to more"),
        ("txt.gz", gzip.compress(bytes(5000)), "unpacks to more"),
        ("txt.gz", gzip.compress(b"x")[:-2], "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_values_name_shard_sample_and_field(decode, monkeypatch, field, data, cause):
    monkeypatch.setattr(fields, "MAX_UNPACKED_BYTES", 4000)
    with pytest.raises(fd.DataError, match=rf"a\.tar, sample '000000': field '{field}': .*{cause}"):
        decode(field, data)


def test_a_batch_with_different_fields(tmp_path):
    source = fd.WebDataset(
        write_samples(tmp_path / "a.tar", [{"cls": 1}, {"cls": 2, "txt": "x"}, {"txt": "y"}])
    )
    records = pickle.loads(pickle.dumps(list(source.read(source.shards()[0]))))
    assert (
        list(source.make_reader().load(records)) == list(source) == list(pickle.loads(pickle.dumps(source)))
    )
    assert source.make_reader().locate(records[1]) == (str(tmp_path / "a.tar"), "000001")


def test_shards_that_webdataset_wrote(real_data):
    import webdataset

    for name, count in (("sample.tgz", 90), ("compressed.tar", 3), ("mpdata.tar", 100)):
        path = str(real_data / "webdataset" / name)
        theirs = list(webdataset.WebDataset(path, shardshuffle=False))
        source = fd.WebDataset(path, raw=["png", "cls", "txt.gz"])
        assert source.make_reader().count() == len(theirs) == count
        assert list(source) == [{k: v for k, v in one.items() if k != "__local_path__"} for one in theirs]
    assert next(iter(fd.as_source(real_data / "webdataset" / "compressed.tar")))["txt.gz"] == "hello\n"


def test_the_code_page_of_json_is_not_guessed():
    with pytest.raises(fd.DataError, match="save the file as UTF-8"):
        parse_json('{"name": "Größe é"}'.encode("cp1252"))


def test_a_short_text_in_a_known_code_page_can_be_decoded_by_hand(decode):
    assert decode("txt", "naïve".encode("cp1252"), raw=["txt"]).decode("cp1252") == "naïve"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_text_as_people_save_it(encoding):
    assert parse_json('{"name": "Größe é"}\r\n'.encode(encoding)) == {"name": "Größe é"}


@pytest.mark.parametrize(
    ("text", "code_page"),
    [
        ("Ein großer Hund läuft über die Straße", "cp1252"),
        ("кот и пёс", "cp1251"),
        ("Кошка сидит на окне", "koi8-r"),
        ("ağaç ışık", "cp1254"),  # noqa: RUF001
        ("一只大狗在公园里奔跑", "gbk"),
        ("猫と犬の写真", "shift_jis"),
    ],
)
def test_a_caption_is_read_as_it_was_written(decode, text, code_page):
    for encoding in (code_page, "utf-8", "utf-16"):
        assert decode("txt", text.encode(encoding)) == text


def test_a_code_page_that_shows_only_late_in_a_long_text():
    text = "a.jpg,dog\n" * 50_000 + "b.jpg,un café très chaud et une crème brûlée\n"
    assert decode_text(text.encode("cp1252")) == text


@pytest.mark.parametrize("start", ["", "\x1b[31m", "a\x01b", "a\0", "~{ab~}", "+AGE-", "GIF89a", "%PDF-1"])
@pytest.mark.parametrize("end", ["", "naïve", "猫"])
@pytest.mark.parametrize("lines", [0, 1 << 20])
def test_valid_utf8_is_never_taken_for_anything_else(start, end, lines):
    text = start + "a b\n" * lines + end
    assert decode_text(text.encode()).encode() == text.encode()


@pytest.mark.parametrize("text", ["\x1b[31mred\x1b[0m", "a\x01b", "ü\x07", "+AGE-", ""])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_text_does_not_depend_on_how_its_batch_mate_is_encoded(tmp_path, text, encoding):
    mate = "Un café très chaud, s'il vous plaît, et une crème brûlée"
    shard = write_samples(tmp_path / "a.tar", [{"txt": text.encode()}, {"txt": mate.encode(encoding)}])
    [batch] = fd.Loader(shard, 2, shuffle=False, num_workers=0)
    assert list(batch["txt"]) == [text, mate]


@pytest.mark.parametrize("data", ["Привет, мир".encode()[:-1], b"\x89PNG\r\n\x1a\n\0\0"])
def test_what_is_no_text_is_refused(data):
    with pytest.raises(fd.DataError, match="save the file as UTF-8"):
        decode_text(data)


def test_only_real_nesting_counts():
    value = [{"text": '\\"' + "[" * 200 + "\\"}] * 200
    assert parse_json(encoded(value)) == value
    assert parse_json(b"[" * 100 + b"]" * 100)
    with pytest.raises(fd.DataError, match="nested more than 100"):
        parse_json(b"[" * 101 + b"]" * 101)


@pytest.mark.parametrize(
    "text", ["19899396853293371649", "[NaN, 1e999, -0.0, -0]", '"\\ud83d"', '{"a": 1, "a": 0.1} ']
)
def test_json_is_read_as_python_reads_it(text):
    assert repr(fields.column_decoder("json", {})([text.encode()])) == repr([json.loads(text)])
