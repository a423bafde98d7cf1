"""Cutting a shard gives the samples and errors of reading it in order, which gives those of `tarfile`."""

import gzip
import io
import itertools
import json
import random
import tarfile
from pathlib import Path

import pytest

import flash_data as fd
from flash_data.core.reader import Epoch
from tests.support.ranks import run_ranks
from tests.support.servers import FileServer
from tests.support.shards import tar_bytes

FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
FAULTS = [None, None, None, "apart", "updated", "link", "twice", "dots", "header", "zeros", "gap", "cut"]


def special(name, kind):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, "elsewhere" * (kind == tarfile.SYMTYPE)
    return info


def odd_members(rng, numbers, inner):
    """`inner` says what archives inside members hold: None, "alike" samples or "other" ones."""
    folder, members = rng.choice(["", "./", "d" * 140 + "/"]), []
    captioned = rng.choice([[], numbers[:4], numbers[:-9], rng.sample(numbers, len(numbers) // 3)])
    for number in numbers:
        data = rng.choice([b"", b"ustar" * 900, bytes(2048), rng.randbytes(rng.randrange(9000))])
        if rng.random() < 0.02:
            data = bytes(90_000)
        if inner and rng.random() < 0.03:
            names = (
                "{:04}.bin {:04}.dat" if inner == "alike" else rng.choice(["{:04}.png", "x{}.bin x{}.dat"])
            )
            data = tar_bytes([(name, bytes(900)) for n in range(30) for name in names.format(n, n).split()])
        members += [(f"{folder}{number:04}.bin", data), (f"{folder}{number:04}.dat", b"%d" % number)]
        members += [(f"{folder}{number:04}.cap", b"a")] * (number in captioned)
        if rng.random() < 0.1:
            ignored = [(".hidden", b"x"), ("README", bytes(3000)), special("v1.2", tarfile.DIRTYPE)]
            members.insert(len(members) - rng.randrange(2), rng.choice(ignored))
    return members


def odd_shard(seed, *, inner="alike", faults=FAULTS):
    """The shard, the samples that `tarfile` finds in it before it was damaged, and its fault."""
    rng, archives = random.Random(seed), []
    fault, count = rng.choice(faults), rng.choice([1, 1, 3])
    for archive in range(count):
        members = odd_members(rng, list(range(archive * 200, archive * 200 + 120 // count)), inner)
        labels = [at for at, member in enumerate(members) if type(member) is tuple and ".dat" in member[0]]
        at = rng.choice(labels[:-10])
        name, later = members[at][0], rng.choice([other for other in labels if other > at + 8]) - 1
        if fault and archive == count // 2:
            if fault in ("apart", "updated"):
                members.insert(later, members[at])
                del members[at : at + (fault == "apart")]
            members[at:at] = {
                "link": [special(name.replace(".dat", ".lnk"), tarfile.SYMTYPE)],
                "twice": [(name, b"again")],
                "dots": [("my.photo.bin", b"")],
            }.get(fault, [])
        archives.append(tar_bytes(members, rng.choice(FORMATS)) + bytes(512 * rng.choice([0, 0, 1, 90])))
    data = bytearray(b"".join(archives))
    with tarfile.open(fileobj=io.BytesIO(data), ignore_zeros=True) as tar:
        files = [m for m in tar if m.isfile() and m.name[-4:] in (".bin", ".dat", ".cap")]
        samples = [
            (key, {m.name[-3:]: tar.extractfile(m).read() for m in group})
            for key, group in itertools.groupby(files, lambda m: m.name.removeprefix("./")[:-4])
        ]
    at = rng.choice(files).offset
    if fault in ("header", "zeros", "gap"):
        data[at : at + 512] = {
            "header": b"\xff" * 512,
            "zeros": bytes(512),
            "gap": data[at + 100 : at + 512],
        }[fault]
    elif fault == "cut":
        del data[at + rng.choice([0, 100, 512]) :]
    return bytes(data), samples, fault


def in_parts(url, count):
    """The samples of all parts, and their errors."""
    epoch = Epoch(cut=count and {"parts": count}, buffer_bytes=40_000)
    view, samples, errors = fd.WebDataset(url).make_reader().for_epoch(epoch), [], []
    for part in range(count or 1):
        try:
            for chunk in view.chunks(part, None):
                samples += [
                    (key, dict(zip(fields, data, strict=True))) for _, key, fields, *data in chunk.records
                ]
        except fd.DataError as error:
            errors.append((error.cause, error.sample))
    return samples, errors


def written(folder, seed, **options):
    data, samples, fault = odd_shard(seed, **options)
    (folder / f"{seed}.tar").write_bytes(data)
    return str(folder / f"{seed}.tar"), samples, fault


@pytest.mark.parametrize("seed", range(30))
def test_parts_give_the_samples_and_errors_of_reading_in_order(tmp_path, parser, seed):
    path, expected, fault = written(tmp_path, seed)
    samples, errors = in_parts(path, None)
    assert samples == expected[: len(samples)]
    if fault != "zeros":  # beside a block of zeros, one more is an end marker
        assert bool(errors) == bool(fault) and (fault or samples == expected)
    if fault in ("apart", "updated", "dots"):
        assert not samples
    for count in (3, 29):
        assert in_parts(path, count) == (samples, errors)


def test_the_same_holds_on_a_server(tmp_path):
    with FileServer(tmp_path) as server:
        for seed in range(8):
            url = f"{server.url}/{Path(written(tmp_path, seed)[0]).name}"
            assert in_parts(url, 5) == in_parts(url, None), seed


@pytest.mark.parametrize("seed", range(100, 130))
def test_parts_of_large_data_give_true_samples_and_the_same_fault(tmp_path, large, seed):
    path, expected, _ = written(tmp_path, seed, inner="other")
    samples, errors = in_parts(path, None)
    found, found_errors = in_parts(path, 17)
    assert found_errors[:1] == errors[:1]
    assert found == samples if not errors else all(sample in expected for sample in found)


def keys(samples):
    return [sample["__key__"] for sample in samples]


def loader(path, **options):
    source = fd.WebDataset(path).filter(bool)  # of unknown length, so that no step is filled up
    return fd.Loader(source, 8, task=keys, num_workers=0, shuffle_window=32, **options)


def outcome(path, **options):
    try:
        with loader(path, **options) as batches:
            return sorted(itertools.chain(*batches)), [error.cause for error in batches.skipped]
    except fd.DataError as error:
        return None, [error.cause]


def test_a_shuffled_epoch_has_the_same_samples_on_one_rank_and_on_two(tmp_path):
    paths = [
        written(tmp_path, seed, faults=[fault])[0] for seed, fault in enumerate([None, "apart", "gap", "cut"])
    ]

    def epochs(shuffle=True, **options):
        return [outcome(path, shuffle=shuffle, train=False, **options) for path in paths]

    assert epochs() == epochs(shuffle=False)
    expected = epochs(shuffle=False, on_error="skip")
    assert epochs(on_error="skip") == expected
    for (samples, errors), *ranks in zip(
        expected, *run_ranks(lambda: epochs(on_error="skip"), 2), strict=True
    ):
        if len(samples or ()) > 1:  # or else too few for two ranks
            assert (sorted(ranks[0][0] + ranks[1][0]), ranks[0][1] + ranks[1][1]) == (samples, errors)


@pytest.mark.parametrize("form", ["small", "large", "gzip"])
@pytest.mark.parametrize("fault", ["apart", "header", "link", "cut"])
def test_resuming_after_a_skip_is_exact(tmp_path, request, form, fault):
    paths = [
        written(tmp_path, 1, inner=None, faults=[fault])[0],
        written(tmp_path, 2, inner=None, faults=[None])[0],
    ]
    if form == "large":
        request.getfixturevalue("large")
    elif form == "gzip":
        for path in map(Path, paths):
            path.write_bytes(gzip.compress(path.read_bytes(), 1))
    with loader(paths, on_error="skip", window_bytes=1 << 16) as first:
        steps = [(batch, json.dumps(first.state_dict())) for batch in first]
        assert first.skipped
    for done in range(1, len(steps), 4):
        with loader(paths, on_error="skip", window_bytes=1 << 16) as second:
            second.load_state_dict(json.loads(steps[done - 1][1]))
            assert list(second) == [batch for batch, _ in steps[done:]]


def test_a_cut_that_was_misled_in_large_data_is_never_skipped(tmp_path, large):
    inner = tar_bytes([(f"{n:04}.bin", bytes(2000)) for n in range(900, 1100)])
    path = tmp_path / "a.tar"
    path.write_bytes(tar_bytes([(f"{n:04}.bin", inner if n == 50 else bytes(2000)) for n in range(100)]))
    assert "itself an archive" in outcome(path, on_error="skip")[1][0]
    assert outcome(path, on_error="skip")[0] is None
    path.write_bytes(gzip.compress(path.read_bytes(), 1))
    assert len(outcome(path)[0]) == 100


@pytest.mark.parametrize("captioned", [range(4), range(0, 6000, 3), range(5000, 6000)], ids=str)
def test_optional_members_cost_large_data_neither_its_cut_nor_a_pass(tmp_path, large, captioned):
    members = [
        (f"{n:04}.{field}", bytes(3000 * (field == "bin")))
        for n in range(6000)
        for field in ["bin", "dat", *["cap"] * (n in captioned)]
    ]
    (tmp_path / "a.tar").write_bytes(tar_bytes(members))
    with FileServer(tmp_path) as server:
        view = fd.WebDataset(f"{server.url}/a.tar").make_reader().for_epoch(Epoch(cut={"parts": 12}))
        assert [400 < sum(len(c.records) for c in view.chunks(part, None)) < 600 for part in (0, 5)] == [
            True
        ] * 2
        ranges = [seen.headers.get("Range") for seen in server.requests if seen.method == "GET"]
        assert (
            sum(text in (None, "bytes=0-") for text in ranges) <= 1
        )  # a look at the head, which is broken off


def test_an_epoch_that_was_saved_with_a_bare_number_keeps_its_parts(tmp_path):
    members = [(f"{n:04}.{field}", bytes(3000)) for n in range(200) for field in ["bin", *["cap"] * (n < 4)]]
    (tmp_path / "a.tar").write_bytes(tar_bytes(members))
    view = fd.WebDataset(tmp_path / "a.tar").make_reader().for_epoch(Epoch(cut=4))
    assert [sum(len(chunk.records) for chunk in view.chunks(part, None)) for part in range(4)] == [
        200,
        0,
        0,
        0,
    ]
