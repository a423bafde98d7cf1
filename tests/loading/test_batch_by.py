import io
import json
import random
import threading
from collections import Counter
from itertools import chain, count, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import flash_data as fd
from tests.support.numbers import Shards
from tests.support.shards import write_shards
from tests.vision.pictures import encode, photo

COUNT, LIMIT = 1500, 1000
SIZES = np.clip(np.random.default_rng(0).lognormal(np.log(LIMIT / 10), 1, COUNT), 1, LIMIT).astype(int)
BUCKETS = np.random.default_rng(0).choice(8, COUNT, p=[0.4, 0.25, 0.15, 0.1, 0.05, 0.03, 0.015, 0.005])
KINDS = ["indexed", "shards", "stream"]


def size(sample):
    return SIZES[sample["cls"]]


def bucket(sample):
    return BUCKETS[sample["cls"]]


def numbers(samples):
    return [sample["cls"] for sample in samples]


def stream():
    return ({"cls": n} for n in range(COUNT))


BUDGET = fd.Budget(size, LIMIT)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    shards = write_shards(tmp_path_factory.mktemp("shards"), [700, 500, 297, 3])
    return {"indexed": list(stream()), "shards": shards, "stream": stream}


def loader(source, batch_by=BUDGET, batch_size=8, **options):
    return fd.Loader(source, batch_size, batch_by=batch_by, **{"task": numbers, "num_workers": 0} | options)


def flat(batches):
    return sorted(n for batch in batches for n in batch)


def stopped(each, steps):
    with each:
        return list(islice(each, steps)), json.loads(json.dumps(each.state_dict()))


def resumed(each, state):
    each.load_state_dict(state)
    return each


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"train": False}, {"shuffle_window": 64}, {"window_bytes": 1}])
def test_batches_are_full(sources, kind, options):
    packed = list(loader(sources[kind], **options))
    padded = list(loader(sources[kind], fd.Budget(size, LIMIT, padded=True), **options))
    bucketed = list(loader(sources[kind], fd.Buckets(bucket), **options))
    assert flat(packed) == flat(padded) == flat(bucketed) == list(range(COUNT))
    assert max(SIZES[batch].sum() for batch in packed) <= LIMIT
    assert max(SIZES[batch].max() * len(batch) for batch in padded) <= LIMIT
    assert all(len(set(BUCKETS[batch])) == 1 and len(batch) <= 8 for batch in bucketed)
    assert SIZES.sum() / LIMIT / len(packed) > 0.97
    assert SIZES.sum() / LIMIT / len(padded) > 0.8
    assert COUNT / 8 / len(bucketed) > 0.97


def test_batches_may_be_larger_than_the_window():
    batches = list(loader(Shards([2000] * 5), fd.Budget(lambda n: 1, 999), task=list, shuffle_window=32))
    assert sorted(map(len, batches)) == [10] + [999] * 10


def test_the_order_is_random_and_depends_on_no_worker_or_batch_size(sources):
    padded = fd.Budget(size, LIMIT, padded=True)
    for kind in KINDS:
        first = loader(sources[kind], padded)
        epochs = [list(first), list(first)]
        lengths = list(map(len, epochs[0]))
        assert epochs[0] != epochs[1] and abs(np.corrcoef(lengths[1:], lengths[:-1])[0, 1]) < 0.25
        for executor in ("thread", "process"):
            with loader(sources[kind], padded, 99, num_workers=2, executor=executor, drop_last=True) as other:
                assert [list(other), list(other)] == epochs


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("executor", ["thread", "process"])
def test_a_map_runs_once_for_a_sample(sources, tmp_path, kind, executor):
    def tokenised(sample):
        with open(tmp_path / "calls", "a") as calls:
            calls.write(f"{sample['cls']}\n")
        return sample

    with loader(fd.as_source(sources[kind]).map(tokenised), num_workers=1, executor=executor) as each:
        assert flat(each) == list(range(COUNT))
    assert sorted(map(int, (tmp_path / "calls").read_text().split())) == list(range(COUNT))


def test_a_random_map_draws_what_plain_batches_do_even_where_it_runs_again(sources):
    def cropped(sample):
        lock = threading.Lock() if sample["cls"] % 3 == 0 else None  # which does not pickle
        return {**sample, "length": random.randint(1, 50), "lock": lock}

    def lengths(samples):
        return [(sample["cls"], sample["length"]) for sample in samples]

    source = fd.as_source(sources["indexed"][:200]).map(cropped)
    batches = list(loader(source, fd.Budget(lambda sample: sample["length"], 100), task=lengths))
    assert flat(batches) == flat(loader(source, None, task=lengths))
    assert max(sum(length for _, length in batch) for batch in batches) == 100


class Forwarding:
    """It pickles, but does not unpickle."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


@pytest.mark.parametrize("make", [Forwarding, pa.array(range(100_000)).slice], ids=["wrapper", "view"])
def test_samples_that_pickle_badly_are_loaded_again(make):
    loaded = []

    def sample_of(n):
        loaded.append(n)
        return {"cls": n, "part": make(n) if make is Forwarding else make(n, 10)}

    assert flat(loader(fd.as_source(range(40)).map(sample_of))) == list(range(40))
    assert sorted(loaded) == sorted(2 * list(range(40)))


@pytest.mark.parametrize("window", [{"shuffle_window": 100}, {"window_bytes": 100 * 4000}])
def test_little_is_loaded_beyond_what_is_served(window):
    loaded = Counter()

    def large(n):
        loaded["all"] += 1
        return {"cls": n % COUNT, "values": np.zeros(4000, np.uint8)}

    served, ahead = 0, []
    for batch in loader(fd.as_source(range(3000)).map(large), executor="thread", num_workers=1, **window):
        served += len(batch)
        ahead.append(loaded["all"] - served)
    assert ahead[0] < 300 and max(ahead) < 500


def test_a_resume_reads_little_again_though_a_bucket_never_fills():
    read = []

    class Watched(Shards):
        def read(self, shard):
            read.append(shard.start)
            return shard

    def make():
        return loader(Watched([100] * 60), fd.Buckets(lambda n: n == 0), 4, task=list, **options)

    options = {"shuffle": False, "shuffle_window": 100}
    begun, state = stopped(make(), 1000)
    read.clear()
    assert [0] in begun and flat(begun + list(resumed(make(), state))) == list(range(6000))
    assert min(read) >= 3700 and len(json.dumps(state)) < 2000


def test_keys_that_never_repeat_do_not_pile_up():
    seen = []

    def key(n):
        seen.append(n)
        return n

    batches = loader(range(100_000), fd.Buckets(key), 4, task=list, shuffle_window=64)
    assert all(len(batch) == 1 for batch in islice(batches, 300)) and len(seen) < 1000


@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_may_change_how_batches_are_made(sources, kind):
    others = [fd.Budget(size, 2 * LIMIT), fd.Budget(lambda sample: 100, LIMIT), fd.Buckets(bucket)]
    begun, state = stopped(loader(sources[kind], None), 30)
    for batch_by in (BUDGET, *others):
        more, state = stopped(resumed(loader(sources[kind], batch_by), state), 15)
        begun += more
    assert flat(begun + list(resumed(loader(sources[kind]), state))) == list(range(COUNT))
    with pytest.raises(ValueError, match="begun with batch_by"):
        resumed(loader(sources[kind], None), state)
    assert flat(resumed(loader(sources[kind], None, on_data_change="new_epoch"), state)) == list(range(COUNT))


@pytest.mark.parametrize("window", [64, 200])
def test_a_filter_that_changes_within_what_is_read_again_is_noticed(window):
    def make(without, window):
        source = Shards([COUNT]).filter(lambda n: n != without)
        return loader(source, fd.Buckets(lambda n: n == 0), task=list, shuffle=False, shuffle_window=window)

    _, state = stopped(make(None, 64), 100)
    with pytest.raises(fd.DataError, match="no longer give"):
        list(resumed(make(600, window), state))


def test_the_first_stored_state_goes_on():
    stored = json.loads((Path(__file__).parents[1] / "fixtures" / "batch-by-state-v3.json").read_text())
    each = loader(Shards([90, 70, 40]), fd.Budget(lambda n: n % 17, 40), task=list, shuffle_window=32)
    assert flat(stored["served"] + list(resumed(each, stored["state"]))) == list(range(200))


@pytest.mark.parametrize("kind", KINDS)
def test_a_sample_over_the_limit_is_named_or_skipped(sources, kind):
    fits = [n for n in range(COUNT) if SIZES[n] <= 900]
    with pytest.raises(fd.DataError, match=r"its size is \d+, and a whole batch may hold 900") as error:
        list(loader(sources[kind], fd.Budget(size, 900)))
    assert kind == "stream" or SIZES[int(error.value.sample)] > 900
    skipping = loader(sources[kind], fd.Budget(size, 900), on_error="skip")
    assert flat(skipping) == fits and skipping.skipped
    with pytest.raises(fd.DataError, match="past the budget of 3"):
        list(loader(sources[kind], fd.Budget(size, 900), on_error="skip", max_skipped=3))


def test_drop_last_keeps_buckets_full_and_apart_where_the_task_skips(sources):
    class Picky(fd.Task):
        def finish(self, sample):
            if sample["cls"] % 50 == 0:
                raise fd.DataError("damaged")
            return sample

        collate = staticmethod(numbers)

    whole = list(loader(sources["shards"], fd.Buckets(bucket), drop_last=True))
    assert len(set(flat(whole))) == 8 * len(whole) == 8 * (np.bincount(BUCKETS) // 8).sum()
    options = {"drop_last": True, "task": Picky(), "on_error": "skip"}
    skipping = list(loader(sources["shards"], fd.Buckets(bucket), **options))
    assert [(len(batch), len(set(BUCKETS[batch]))) for batch in skipping] == [(8, 1)] * len(whole)
    for source in (range(100), lambda: count()):
        with pytest.raises(fd.DataError, match="leaves no batch"):
            list(loader(source, fd.Buckets(int), drop_last=True))


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("world_size", [1, 2])
def test_drop_last_refuses_to_lose_whole_batches_of_a_rare_bucket(sharded, world_size):
    def served(key, drop_last=True):
        source = (lambda: iter(range(12_000))) if sharded else range(12_000)
        options = {"task": list, "shuffle": False, "shuffle_window": 64, "rank": 0, "world_size": world_size}
        return flat(loader(source, fd.Buckets(key), 4, drop_last=drop_last, **options))

    assert 0 not in served(lambda n: n in (0, 3000, 6000))  # too few for a batch
    assert 0 in served(lambda n: n % 1000 == 0, drop_last=False)
    for rare in (lambda n: n % 1000 == 0, lambda n: n % 500):  # it waits too long, or too many wait
        with pytest.raises(fd.DataError, match="whole batches of a bucket"):
            served(rare)


@pytest.mark.parametrize("sizes", [[0.1], [7.5], [0.1, 0.2, 0.7, 1 / 3], [0, 1], [0]])
@pytest.mark.parametrize("padded", [False, True])
def test_fractions_and_zeros(sizes, padded):
    limit = 3 * max(sizes) or 1
    batches = list(loader(sizes * 120, fd.Budget(float, limit, padded=padded, max_samples=50), task=list))
    totals = [max(batch) * len(batch) if padded else sum(batch) for batch in batches]
    assert flat(batches) == sorted(sizes * 120) and max(totals) <= limit and max(map(len, batches)) <= 50
    assert sizes != [7.5] or len(batches) == 40


def test_equal_keys_of_any_type_are_one_bucket():
    pairs = [(2, 3), [2, 3], torch.Size([2, 3]), np.array([2, 3]), torch.tensor([2.0, 3.0]), (np.int8(2), 3)]
    keys = [*pairs, "a", np.str_("a"), None, None, 1, 1.0, torch.tensor(1), 0.5, "0.5", 2**70, 2**70 + 1]
    batches = loader(range(len(keys)), fd.Buckets(keys.__getitem__), task=list, train=False)
    assert list(batches) == [[0, 1, 2, 3, 4, 5], [6, 7], [8, 9], [10, 11, 12], [13], [14], [15], [16]]


@pytest.mark.parametrize("kind", ["indexed", "stream"])
@pytest.mark.parametrize("train", [True, False])
def test_ranks_without_a_process_group_take_equal_steps(sources, kind, train):
    ranks = [list(loader(sources[kind], rank=rank, world_size=7, train=train)) for rank in range(7)]
    assert len(set(map(len, ranks))) == 1 and all(batch for rank in ranks for batch in rank)
    assert flat(batch for rank in ranks for batch in rank) == list(range(COUNT))


def test_ranks_without_a_process_group_share_the_shards(sources):
    ranks = [loader(sources["shards"], rank=rank, world_size=5) for rank in range(5)]
    assert flat(batch for rank in ranks for batch in rank) == list(range(COUNT))


def test_where_no_batch_can_be_split_training_repeats_and_evaluation_idles(caplog):
    def on_ranks(train):
        options = {"task": list, "world_size": 3, "train": train}
        return [list(loader(range(7), fd.Budget(lambda n: 2, 3), rank=rank, **options)) for rank in range(3)]

    trained, evaluated = on_ranks(True), on_ranks(False)
    assert list(map(len, trained)) == [3, 3, 3] and set(flat(chain(*trained))) == set(range(7))
    assert list(map(len, evaluated)) == [3, 2, 2] and flat(chain(*evaluated)) == list(range(7))
    assert "repeats 2 sample" in caplog.text


@pytest.mark.parametrize("options", [{}, {"cache": "memory"}, {"executor": "process", "num_workers": 1}])
@pytest.mark.parametrize("step", [v2.RandomHorizontalFlip(), v2.RandomRotation(80, expand=True), lambda x: x])
def test_size_is_the_tasks_output_size(tmp_path, options, step):
    jpegs = [encode(photo(*shape)) for shape in ((60, 24), (24, 60), (40, 40), (41, 38))]
    shards = write_shards(
        tmp_path, [30, 30], lambda n: {"jpg": {7: b"x", 9: jpegs[0][:-200]}.get(n, jpegs[n % 4]), "cls": n}
    )
    task = fd.vision.Classification(recipe=[step, fd.vision.NearestSize([(16, 32), (32, 16), (24, 24)])])
    options = {"task": task, "on_error": "skip", "device": None, **options}

    def images(batch_by, batch_size):
        with loader(shards, batch_by, batch_size, **options) as each:
            batches = list(each)
        pairs = (pair for images, labels in batches for pair in zip(labels.tolist(), images, strict=True))
        return len(batches), {label: image.tolist() for label, image in pairs}

    steps, bucketed = images(fd.Buckets("size"), 8)
    assert steps <= 10 and len(bucketed) == 58 and bucketed == images(None, 1)[1]


@pytest.mark.parametrize("cache", [None, "memory"])
@pytest.mark.parametrize("kind", ["JPEG", "long header", "PNG"])
def test_sizes_of_large_files_leave_their_pixels_whole(tmp_path, kind, cache):
    def stored(n):
        pixels = np.random.default_rng(n).integers(0, 256, (150, 300, 3), np.uint8)
        exif, buffer = Image.Exif(), io.BytesIO()
        exif[0x0112] = 6 if n % 2 else 1
        profile = bytes(50_000) if kind == "long header" and n == 3 else None
        Image.fromarray(pixels).save(
            buffer, "PNG" if kind == "PNG" else "JPEG", quality=100, exif=exif, icc_profile=profile
        )
        return {"png" if kind == "PNG" else "jpg": buffer.getvalue(), "cls": n}

    shards = fd.WebDataset(write_shards(tmp_path, [8], stored))
    task = fd.vision.Classification(recipe=[fd.vision.NearestSize([(8, 16), (16, 8)])])
    options = {"task": task, "train": False, "device": None}
    alone = [images[0] for images, _ in loader(shards, None, 1, **options)]
    batches = list(loader(shards.cache() if cache else shards, fd.Buckets("size"), **options))
    assert [labels.tolist() for _, labels in batches] == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert all(images.equal(torch.stack(alone[at::2])) for at, (images, _) in enumerate(batches))


def test_what_cannot_be_batched_is_refused(sources):
    for size_of, limit, most in (("tokens", 9, None), (size, 0, None), (size, "9", None), (size, 9, 0)):
        with pytest.raises((TypeError, ValueError), match="must be"):
            fd.Budget(size_of, limit, max_samples=most)
    with pytest.raises(TypeError, match='"size" or a function'):
        fd.Buckets("label")
    with pytest.raises(TypeError, match=r"fd\.Budget or fd\.Buckets"):
        fd.DataModule(batch_by=size)
    with pytest.raises(ValueError, match="not both"):
        fd.DataModule(batch_by=BUDGET, group_by=size)
    with pytest.raises(ValueError, match="takes no batch_by"):
        loader(fd.Stream(stream, batched=True), task=None)
    with pytest.raises(TypeError, match="Pass a function"):
        loader(sources["indexed"], fd.Buckets("size"))
    with pytest.raises(TypeError, match="no len"):
        len(loader(sources["indexed"]))
    for wrong in (-1, float("nan"), "3", [1, 2], None):
        with pytest.raises(TypeError, match="one number"):
            list(loader(sources["indexed"], fd.Budget(lambda sample, wrong=wrong: wrong, 9)))
    with pytest.raises(TypeError, match="a number, a string or a tuple"):
        list(loader(sources["indexed"], fd.Buckets(lambda sample: object())))
    with pytest.raises(KeyError, match="While loading sample"):
        list(loader(sources["indexed"], fd.Buckets(lambda sample: sample["tokens"])))
    with pytest.raises(fd.DataError, match="no samples"):
        list(loader(sources["indexed"][:9], fd.Budget(lambda sample: 10, 9), on_error="skip"))
