"""Crosses batch_by and join with ranks, filter, Mix, cache, skip and resume, on real processes."""

import json
import random
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch.distributed as dist

import flash_data as fd
from tests.support.ranks import run_ranks
from tests.support.shards import write_shards

COUNTS, LIMIT, BATCH = [170, 3, 90, 40, 117], 100, 5
COUNT = sum(COUNTS)
# The first shard's samples are longer, so that the ranks come to differ in their numbers of batches.
SIZES = np.random.default_rng(0).lognormal(np.where(np.arange(COUNT) < COUNTS[0], 3.2, 2), 0.8)
SIZES = np.clip(SIZES, 1, LIMIT).astype(int)
BUCKETS = np.random.default_rng(0).choice(5, COUNT, p=[0.6, 0.25, 0.1, 0.04, 0.01])
CHOICES = {
    "kind": ["list", "shards", "gzip", "stream", "own stream", "mix", "weighted mix"],
    "rule": ["budget", "padded", "few", "buckets", "full buckets"],
    "join": [None, "table", "by shard", "by shard", "table, drop", "by shard, drop"],
    "filter": [False, True],
    "cache": [None, "memory"],
    "skip": [False, True],
    "train": [True, True, False],
    "window": [20, 70, 8192],
    "workers": [(0, "auto"), (0, "auto"), (0, "auto"), (2, "thread"), (1, "process")],
    "ranks": [(1, 3, 2), (2, 1, 3), (3, 2, 1), (2, 3, 3), (3, 1, 1)],
}
CASES = 35
pytestmark = pytest.mark.timeout(480)  # the first test waits for all cases


def case_of(number):
    """Each kind meets each rule, and the rest is drawn."""
    rng = random.Random(number)
    case = SimpleNamespace(number=number, **{name: rng.choice(values) for name, values in CHOICES.items()})
    case.kind, case.rule = CHOICES["kind"][number % 7], CHOICES["rule"][number % 5]
    case.stops = rng.random() * 0.6, rng.randrange(1, 5)
    if case.kind == "own stream":  # which cannot change its world size in mid-epoch
        case.ranks = (max(2, case.ranks[0]),) * 3
    if case.join and case.kind in ("list", "stream", "own stream", "mix"):
        case.join = case.join.replace("by shard", "table")
    if "stream" in case.kind:
        case.cache = None
    return case


def rows(start=0, stop=COUNT, step=1):
    return [{"__key__": f"{n:06d}", "cls": n} for n in range(start, stop, step)]


def is_kept(sample):
    return sample["cls"] % 7 != 3


def is_damaged(n):
    return n % 23 == 5


def checked(sample):
    if is_damaged(sample["cls"]):
        raise fd.DataError("damaged")
    return sample


def has_no_row(case, n):
    return case.join is not None and case.join.endswith("drop") and n % 11 == 4


def write_sides(folder):
    """As one table and for each shard, whole and with gaps. The rows are in reverse."""
    starts = np.cumsum([0, *COUNTS])
    for name in ("whole", "gaps"):
        (folder / name).mkdir()
        for shard in range(len(COUNTS)):
            numbers = [n for n in range(starts[shard], starts[shard + 1]) if name == "whole" or n % 11 != 4]
            lines = [json.dumps({"key": f"{n:06d}", "size": int(SIZES[n])}) for n in reversed(numbers)]
            (folder / name / f"shard-{shard:06d}.jsonl").write_text("\n".join(lines))
    return folder


def size(sample):
    return sample["size"] if "size" in sample else SIZES[sample["cls"]]


class Drawing(fd.Task):
    def augment(self, sample, rng):
        return {**sample, "draw": rng.random()}

    def collate(self, samples):
        return [(sample["cls"], sample.get("draw"), sample.get("size")) for sample in samples]


def source_of(case, files):
    first_three = sum(COUNTS[:3])
    source = {
        "list": rows,
        "shards": lambda: files["shards"],
        "gzip": lambda: files["gzip"],
        "stream": lambda: lambda: iter(rows()),
        "own stream": lambda: fd.Stream(
            lambda rank, world_size: iter(rows(rank, COUNT, world_size)), sharded=True
        ),
        "mix": lambda: fd.Mix([files["shards"][:3], rows(first_three)]),
        "weighted mix": lambda: fd.Mix([files["shards"][:3], files["shards"][3:]], [2, 1], until="first"),
    }[case.kind]()
    source = fd.as_source(source)
    if case.join is not None:
        folder, missing = ("gaps", "drop") if case.join.endswith("drop") else ("whole", "raise")
        name = "{stem}" if case.join.startswith("by shard") else "*"
        source = source.join(f"{files['sides']}/{folder}/{name}.jsonl", on="key", missing=missing)
    source = source.filter(is_kept) if case.filter else source
    return source.map(checked) if case.skip else source


def loader_of(case, files, group, is_plain=False):
    batch_by = {
        "budget": fd.Budget(size, LIMIT),
        "padded": fd.Budget(size, LIMIT, padded=True),
        "few": fd.Budget(size, LIMIT, max_samples=BATCH),
    }.get(case.rule, fd.Buckets(lambda sample: BUCKETS[sample["cls"]]))
    return fd.Loader(
        source_of(case, files),
        BATCH,
        task=Drawing(),
        batch_by=None if is_plain else batch_by,
        drop_last=case.rule == "full buckets" and not is_plain,
        train=case.train,
        seed=case.number,
        cache=case.cache,
        on_error="skip" if case.skip else "raise",
        shuffle_window=case.window,
        num_workers=case.workers[0],
        executor=case.workers[1],
        group=group,
    )


def on_rank(files, numbers):
    groups = {size: dist.new_group(range(size)) for size in (1, 2, 3)}

    def run(case, world_size, state=None, steps=None, **options):
        """Every rank's batches, and the state after them."""
        own = None
        if dist.get_rank() < world_size:
            with loader_of(case, files, groups[world_size], **options) as loader:
                if state is not None:
                    loader.load_state_dict(json.loads(state))
                own = list(islice(loader, steps)), json.dumps(loader.state_dict())
        reports = [None] * 3
        dist.all_gather_object(reports, own)
        batches, states = zip(*reports[:world_size], strict=True)
        assert len(set(states)) == 1, case
        return list(batches), states[0]

    found = []
    for case in map(case_of, numbers):
        first, second, third = case.ranks
        whole, _ = run(case, first)
        begun, state = run(case, first, steps=1 + int(case.stops[0] * len(whole[0])))
        same, _ = run(case, first, state)
        more, later_state = run(case, second, state, case.stops[1])
        found.append(
            SimpleNamespace(
                plain=run(case, first, is_plain=True)[0],
                whole=whole,
                begun=begun,
                same=same,
                more=more,
                rest=run(case, third, later_state)[0],
                unbroken_rest=run(case, second, state)[0] if second == third else None,
            )
        )
    return found


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    files = {
        "shards": write_shards(tmp_path_factory.mktemp("shards"), COUNTS),
        "sides": write_sides(tmp_path_factory.mktemp("sides")),
        "gzip": write_shards(tmp_path_factory.mktemp("gzip"), COUNTS, compression="gz"),
    }
    return run_ranks(on_rank, 3, files, range(CASES), timeout=450)[0]


def samples_in(*runs):
    return sorted(sample for ranks in runs for rank in ranks for batch in rank for sample in batch)


def one_after_another(first, second):
    return [before + after for before, after in zip(first, second, strict=True)]


@pytest.mark.parametrize("number", range(CASES))
def test_each_sample_comes_once_in_batches_that_keep_the_rule(runs, number):
    case, found = case_of(number), runs[number]
    wanted = {
        n for n in range(COUNT) if not (case.filter and n % 7 == 3) and not (case.skip and is_damaged(n))
    }
    wanted -= {n for n in wanted if has_no_row(case, n)}
    for parts in ([found.whole], [found.begun, found.more, found.rest]):
        samples = samples_in(*parts)
        served = [n for n, *_ in samples]
        assert len(set(served)) == len(served) and set(served) <= wanted, case
        assert all(joined == (SIZES[n] if case.join else None) for n, _, joined in samples), case
        assert set(samples) <= set(samples_in(found.plain)), case  # with the same augmentations
        if case.rule == "full buckets":
            assert len(served) > len(samples_in(found.plain)) - (5 + 3) * BATCH, case
        else:
            assert samples == samples_in(found.plain), case
            assert case.kind == "weighted mix" or set(served) == wanted, case
        for ranks in parts:
            assert len(set(map(len, ranks))) == 1, case
            for batch in (np.array([n for n, *_ in batch]) for rank in ranks for batch in rank):
                assert keeps_rule(case.rule, batch), case
    assert one_after_another(found.begun, found.same) == found.whole, case
    assert found.unbroken_rest is None or one_after_another(found.more, found.rest) == found.unbroken_rest


def keeps_rule(rule, batch):
    if not len(batch):
        return False
    return {
        "budget": SIZES[batch].sum() <= LIMIT,
        "padded": SIZES[batch].max() * len(batch) <= LIMIT,
        "few": SIZES[batch].sum() <= LIMIT and len(batch) <= BATCH,
        "buckets": len(set(BUCKETS[batch])) == 1 and len(batch) <= BATCH,
        "full buckets": len(set(BUCKETS[batch])) == 1 and len(batch) == BATCH,
    }[rule]


def test_ranks_with_unlike_samples_still_fill_their_batches(runs):
    for number, found in enumerate(runs):
        served, batches = [n for n, *_ in samples_in(found.whole)], sum(map(len, found.whole))
        if case_of(number).rule == "budget":
            assert batches <= SIZES[served].sum() / LIMIT / 0.97 + 3
        elif case_of(number).rule == "buckets":
            assert batches < (-(-np.bincount(BUCKETS[served]) // BATCH)).sum() + 3
