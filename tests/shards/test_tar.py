import bz2
import gzip
import lzma
import multiprocessing
import os
import pickle
import random
import shutil
import subprocess
import sys
import tarfile
import tracemalloc
import zlib
from pathlib import Path

import pytest

import flash_data as fd
from flash_data.codecs.tar import samples
from flash_data.codecs.tar import shard as tar_shard
from flash_data.core.reader import Epoch
from tests.stress import fuzz_tar
from tests.support.shards import tar_bytes, write_shards

pytestmark = pytest.mark.usefixtures("parser")
FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]


@pytest.fixture
def read(tmp_path):
    """Reads members, or an archive's bytes, into (key, fields) pairs. `read.given` outlasts an error."""

    def read(content, *, piped=False, format=tarfile.USTAR_FORMAT, **options):
        path = tmp_path / "shard.tar"
        path.write_bytes(content if isinstance(content, bytes) else tar_bytes(content, format))
        tar_shard._survey.cache_clear()
        read.given = []
        for sample in fd.WebDataset(f"pipe:cat {path}" if piped else path, **options):
            read.given.append((sample["__key__"], {k: v for k, v in sample.items() if k[:2] != "__"}))
        return read.given

    return read


def pairs(count, size=3):
    return [m for n in range(count) for m in ((f"{n:05d}.bin", bytes([n % 251]) * size), (f"{n:05d}.cls", n))]


def expected(count, size=3):
    return [(f"{n:05d}", {"bin": bytes([n % 251]) * size, "cls": n}) for n in range(count)]


def entry(name, kind, **attributes):
    info = tarfile.TarInfo(name)
    info.type = kind
    for attribute, value in attributes.items():
        setattr(info, attribute, value)
    return info


def resized(archive, field):
    header = bytearray(archive[:512])
    header[124:136] = field
    return fuzz_tar.with_checksum(header) + archive[512:]


@pytest.mark.parametrize("format", FORMATS)
def test_an_untidy_archive_reads_as_its_samples(read, format):
    deep = "v1.2/" + "long-folder/" * 11 + "größe-猫"
    members = [
        entry("./", tarfile.DIRTYPE),
        ("./.DS_Store", b"x"),
        ("README", b"x"),
        ("__meta__/a.json", b"x"),
    ]
    for n in range(4):
        members += [
            entry(f"./v1.2/{n}.d", tarfile.DIRTYPE),
            (f"./{deep}/._{n}.BIN", b"junk"),
            (f"./{deep}/{n}.BIN", bytes(512 * n)),
            (f"./{deep}/Thumbs.db", b"junk"),
            (f"__MACOSX/{n}.cls", b"junk"),
            (f"{deep}/{n}.Cls", f"{n}\r\n"),
        ]
    assert read(members, format=format) == [
        (f"{deep}/{n}", {"bin": bytes(512 * n), "cls": n}) for n in range(4)
    ]


@pytest.mark.parametrize("format", FORMATS[1:])
def test_names_beyond_ustar(read, format):
    keys = [letter * 300 for letter in "aé猫"] + ["not-utf8-\udce9", "z"]
    assert read([(f"{key}.cls", 1) for key in keys], format=format) == [(key, {"cls": 1}) for key in keys]
    with pytest.raises(fd.DataError, match="limit of 4096 bytes"):
        read([("a.cls", 1), ("b" * 5000 + ".cls", 1)], format=format)


@pytest.mark.skipif(not shutil.which("tar"), reason="needs the tar program")
@pytest.mark.parametrize("format", ["v7", "ustar", "gnu", "posix"])
def test_what_the_tar_program_writes(read, tmp_path, format):
    (tmp_path / "in").mkdir()
    for name, value in pairs(5):
        (tmp_path / "in" / name).write_bytes(value if isinstance(value, bytes) else b"%d\n" % value)
    made = subprocess.run(
        ["tar", "c", "--sort=name", f"--format={format}", "."], cwd=tmp_path / "in", stdout=-1
    )
    if made.returncode:
        pytest.skip("needs GNU tar")
    assert read(made.stdout) == expected(5)


def test_binary_sizes_and_global_headers(read):
    assert read(resized(tar_bytes(pairs(2)), b"\x80" + (3).to_bytes(11, "big"))) == expected(2)
    assert read(tarfile.TarInfo.create_pax_global_header({"comment": "x"}) + tar_bytes(pairs(2))) == expected(
        2
    )


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize(("count", "size"), [(1200, 700), (40, 70_000), (4, 1_300_000)])
def test_samples_across_buffers(read, count, size, piped):
    assert read(pairs(count, size), piped=piped) == expected(count, size)


def compressors():
    yield from (gzip.compress, bz2.compress, lzma.compress)
    for module in ("compression.zstd", "backports.zstd"):
        try:
            yield __import__(module, fromlist=["compress"]).compress
            return
        except ImportError:
            pass


@pytest.mark.parametrize("compress", list(compressors()))
def test_compression_is_told_by_content(read, compress):
    packed = compress(tar_bytes(pairs(30, 40_000)))
    assert read(packed + packed) == expected(30, 40_000) * 2
    for damaged in (packed[:-3], packed[: len(packed) // 2], packed + b"junk at the end"):
        with pytest.raises(fd.DataError, match=r"cut short|damaged"):
            read(damaged)


def test_a_name_that_looks_like_compression(read):
    assert read([("BZh91.cls", 1)]) == [("BZh91", {"cls": 1})]


def test_joined_archives_may_share_keys(read):
    first, second = tar_bytes([("a.cls", 1)]), tar_bytes([("a.txt", "x"), ("b.txt", "y")])
    assert read(first + tar_bytes([]) + second) == [
        ("a", {"cls": 1}),
        ("a", {"txt": "x"}),
        ("b", {"txt": "y"}),
    ]


def test_an_empty_shard_among_others(tmp_path):
    assert [sample["cls"] for sample in fd.WebDataset(write_shards(tmp_path, [2, 0, 1]))] == [0, 1, 2]


@pytest.mark.parametrize("format", FORMATS)
def test_every_cut_is_an_error_after_whole_samples_only(read, format):
    archive = tar_bytes(pairs(3, 600), format)
    end = -(-len(archive.rstrip(b"\0")) // 512) * 512 + 1024
    for cut in [*range(0, end, 512), *range(100, end, 512)]:
        with pytest.raises(fd.DataError, match=r"shard\.tar.*(cut short|0 bytes)"):
            read(archive[:cut])
        assert read.given == expected(len(read.given), 600)
    assert read(archive[:end]) == expected(3, 600)


@pytest.mark.parametrize("damage", [b"\xff" * 512, bytes(512)])
def test_a_damaged_header_keeps_the_samples_before_it(read, damage):
    archive = bytearray(tar_bytes(pairs(4)))
    archive[5 * 1024 : 5 * 1024 + 512] = damage
    with pytest.raises(fd.DataError, match="sample '00002': the header at byte 5120"):
        read(bytes(archive))
    assert read.given == expected(2)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"PK\x03\x04" + bytes(600), "zip archive"),
        (b"<html>Sign in</html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"words " * 200, "not a tar archive"),
        ([("a.bin", b""), entry("a.cls", tarfile.LNKTYPE, linkname="b.cls")], "link.*hard-dereference"),
        ([entry("a.bin", tarfile.GNUTYPE_SPARSE)], "sparse"),
        ([("a.bin", b"1"), ("a.BIN", b"2")], "comes twice"),
        ([("a.__key__", b"1")], "comes twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_their_cause(read, content, cause):
    with pytest.raises(fd.DataError, match=cause):
        read(content)


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize(("size", "cause"), [(1_900_000_000, "cut short"), (8_000_000_000, "over 2 GB")])
def test_a_claimed_size_takes_no_memory(read, size, cause, piped):
    archive = resized(tar_bytes(pairs(1)), b"%011o\0" % size)
    tracemalloc.start()
    try:
        with pytest.raises(fd.DataError, match=cause):
            read(archive, piped=piped)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "listing",
    [
        "a.1.bin a.2.bin",
        "cat.1.bin dog.1.bin",
        "a.bin a.1.bin b.bin b.1.bin",
        "a.1.bin a.1.dat a.2.bin a.2.dat",
        "a.bin a.dat a.copy.bin a.copy.dat",
        "img.v2.bin img.v2.dat",
        "john.smith.bin john.doe.bin mary.major.bin",
        "x_jpg.rf.8a7f.bin y_jpg.rf.c3d1.bin",
        "a.bin my.photo.bin z.bin",
    ],
)
def test_dots_in_keys_are_refused_or_read_on_request(read, listing):
    members = [(name, name) for name in listing.split()]
    with pytest.raises(fd.DataError, match='dots="key"'):
        read(members)
    assert read.given == []
    found = [
        (f"{key}.{field}", data)
        for key, fields in read(members, dots="key")
        for field, data in fields.items()
    ]
    assert found == [(name, name.encode()) for name, _ in members]


@pytest.mark.parametrize(
    "fields",
    ["bin seg.bin", "left.bin right.bin", "left.bin right.bin dat", "0.bin 1.bin dat", "bin bin.dat"],
)
def test_dots_in_fields_just_work(read, fields):
    members = [(f"{key}.{field}", b"x") for key in "abc" for field in fields.split()]
    assert read(members) == [(key, dict.fromkeys(fields.split(), b"x")) for key in "abc"]


def test_dots_on_request(read):
    assert read([("a.1.bin", b""), ("a.2.bin", b"")], dots="field") == [("a", {"1.bin": b"", "2.bin": b""})]
    packed = [(f"a.{n}.txt.gz", gzip.compress(b"x")) for n in range(3)]
    assert read(packed, dots="key") == [(f"a.{n}", {"txt.gz": "x"}) for n in range(3)]


def scattered(how):
    members = pairs(60, 50_000)
    if how == "by kind":
        return members[::2] + members[1::2]
    if how == "appended":
        return members + [(f"{n:05d}.txt", "late") for n in range(60)]
    if how == "one stray":
        return [*members[:61], *members[62:], members[61]]
    return random.Random(0).sample(members, len(members))


@pytest.mark.parametrize(
    ("how", "piped"),
    [
        ("appended", False),
        *((how, p) for how in ("by kind", "one stray", "at random") for p in (False, True)),
    ],
)
def test_members_that_lie_apart_give_no_half_samples(read, monkeypatch, how, piped):
    if not piped:
        monkeypatch.setattr(tar_shard, "HELD_BYTES", 0)  # a local shard is refused however large it is
    with pytest.raises(fd.DataError, match=r"not adjacent.*--sort=name"):
        read(scattered(how), piped=piped)
    assert read.given == expected(len(read.given), 50_000)
    assert how == "one stray" or not read.given


def test_optional_fields_and_repeated_keys_are_whole_samples(read):
    members = [("a.cls", 1), ("a.txt", "x"), ("b.cls", 2), ("a.txt", "y"), ("a.cls", 3)]
    assert read(members) == [("a", {"cls": 1, "txt": "x"}), ("b", {"cls": 2}), ("a", {"cls": 3, "txt": "y"})]


def test_remembered_keys_are_bounded_but_keep_the_first(read, monkeypatch):
    monkeypatch.setattr(samples, "REMEMBERED_KEYS", 10)
    grouping = samples.Grouping("auto")
    for n in range(500):
        grouping.fields(str(n), [b"bin"], None)
        grouping.forget_some()
        assert len(grouping.seen) <= 30
    with pytest.raises(fd.DataError, match="not adjacent"):
        grouping.fields("0", [b"cls"], None)


@pytest.mark.parametrize("form", ["plain", "gz", "pipe"])
def test_every_cursor_gives_the_rest(tmp_path, form):
    archive = tar_bytes(pairs(50, 50_000), tarfile.PAX_FORMAT) * 2
    path = tmp_path / "shard.tar"
    path.write_bytes(gzip.compress(archive, 1) if form == "gz" else archive)
    source = fd.WebDataset(f"pipe:cat {path}" if form == "pipe" else path)
    chunks = [chunk for chunk in source.make_reader().chunks(0, None) if chunk.records]
    assert len(chunks) > 3
    for number, chunk in enumerate(chunks):
        rest = [
            (r, s)
            for later in source.make_reader().chunks(0, chunk.cursor)
            for r, s in zip(*later[:2], strict=True)
        ]
        assert rest == [(r, s) for later in chunks[number:] for r, s in zip(*later[:2], strict=True)]
    if form == "plain":  # it seeks: what lies before the cursor is not even looked at
        with path.open("r+b") as file:
            file.write(b"\xff" * chunks[2].cursor[0])
        assert next(source.make_reader().chunks(0, chunks[2].cursor)).records[0] == chunks[2].records[0]


@pytest.mark.parametrize("parser", ["native"], indirect=True)
def test_the_extension_takes_the_ordinary_samples(read, monkeypatch):
    taken, scan = [], samples.native_scan
    monkeypatch.setattr(samples, "native_scan", lambda *args: taken.append(scan(*args)) or taken[-1])
    for format in FORMATS:
        taken.clear()
        assert read(pairs(100), format=format) == expected(100)
        assert sum(taken) >= 97 * 2048


@pytest.mark.parametrize("parser", ["native"], indirect=True)
def test_packed_records_pickle_and_reach_a_subclass_as_tuples(tmp_path):
    class Plain(fd.WebDataset):
        def decode(self, record):
            return {"record": record}

    (path := tmp_path / "shard.tar").write_bytes(tar_bytes(pairs(9)))
    source = Plain(path)
    view, plain = source.make_reader().for_epoch(Epoch(by_reference=True)), list(source.read(str(path)))
    records = [record for chunk in view.chunks(0, None) for record in chunk.records]
    assert type(records[-1]) is samples.Packed
    assert pickle.loads(pickle.dumps(records)) == plain == [each["record"] for each in view.load(records)]


@pytest.mark.parametrize("parser", ["native"], indirect=True)
def test_both_parsers_agree_on_mutated_archives():
    outcomes = [fuzz_tar.check(seed) for seed in range(400)]
    assert 40 < sum(outcomes) < 360  # both sound and refused archives came up


@pytest.mark.parametrize("format", FORMATS)
def test_a_tidy_shard_is_read_only_once(read, format, large):
    assert len(read([("long/" * 25 + name, value) for name, value in pairs(3, 100_000)], format=format)) == 3
    assert tar_shard._survey.cache_info().misses == 0


def test_a_half_is_remembered_longer_than_whole_samples(monkeypatch):
    monkeypatch.setattr(samples, "REMEMBERED_KEYS", 10)
    grouping = samples.Grouping("auto")
    for n in range(500):
        grouping.fields(str(n), [b"bin", b"cls"][: 1 if n == 100 else 2], None)
        grouping.forget_some()
    with pytest.raises(fd.DataError, match="not adjacent"):
        grouping.fields("100", [b"cls"], None)


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
@pytest.mark.parametrize("form", ["cut short", "whole", "gzip", "xz dictionary"])
def test_a_sample_that_does_not_fit_in_memory_is_a_data_error(tmp_path, form):
    import resource

    path, size = tmp_path / "shard.tar", 900 << 20
    header = resized(tar_bytes(pairs(1)), b"%011o\0" % size)[:512]
    if form == "xz dictionary":
        packed = bytearray(lzma.compress(header, preset=0))
        packed[16] = 32  # 256 MiB
        packed[20:24] = zlib.crc32(packed[12:20]).to_bytes(4, "little")
        path.write_bytes(packed)
    elif form == "gzip":
        path.write_bytes(gzip.compress(header) + gzip.compress(bytes(1 << 20)) * 901)
    else:
        path.write_bytes(header)
        os.truncate(path, size + 10240 if form == "whole" else size // 2)
    source = fd.WebDataset(path)

    def read():
        limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + (100 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        with pytest.raises(fd.DataError, match="cut short" if form == "cut short" else "memory that is left"):
            list(source)

    child = multiprocessing.get_context("fork").Process(target=read)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize("suffix", [".tar.gz", ".tgz", ".tar.zst"])
def test_a_shard_beside_its_compressed_copy_is_refused_unless_both_are_named(tmp_path, suffix):
    (plain,) = write_shards(tmp_path, [3])
    twin = shutil.copy(plain, plain.removesuffix(".tar") + suffix)
    for found in (tmp_path, f"{tmp_path}/shard-*"):
        with pytest.raises(fd.DataError, match=r"samples would come twice.*\*\.tar"):
            fd.WebDataset(found)
    assert [len(list(fd.WebDataset(given))) for given in (f"{tmp_path}/*.tar", [plain, twin])] == [3, 6]
