import io
import json

import numpy as np
import pytest
import torch

import flash_data as fd
from tests.support.ranks import run_ranks
from tests.support.shards import write_shards
from tests.vision.pictures import encode, photo

COUNT = 203
KINDS = ["indexed", "shards", "stream"]


def length(sample):
    return sample["cls"] * 37 % 101


def numbers(samples):
    return [sample["cls"] for sample in samples]


def stream():
    return ({"cls": n} for n in range(COUNT))


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    shards = write_shards(tmp_path_factory.mktemp("shards"), [90, 70, 40, 3])
    return {"indexed": list(stream()), "shards": shards, "stream": stream}


def loader(source, batch_size=4, **options):
    options = {"group_by": length, "num_workers": 0, "shuffle_window": 64} | options
    return fd.Loader(source, batch_size, task=numbers, **options)


def spread(batches):
    return np.mean([np.ptp([length({"cls": n}) for n in batch]) for batch in batches])


def flat(batches):
    return sorted(n for batch in batches for n in batch)


def saved(state):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"train": False}, {"drop_last": True}])
def test_only_the_order_changes(sources, kind, options):
    plain, grouped = (list(loader(sources[kind], group_by=key, **options)) for key in (None, length))
    assert list(map(len, grouped)) == list(map(len, plain)) and flat(grouped) == flat(plain)
    assert spread(grouped) < spread(plain) / 3


def test_batches_are_shuffled_anew_and_depend_on_no_worker(sources):
    for kind in ("indexed", "shards"):
        first = loader(sources[kind])
        epochs = [list(first), list(first)]
        keys = [length({"cls": batch[0]}) for batch in epochs[0][:12]]
        assert epochs[0] != epochs[1] and keys != sorted(keys)
        for executor in ("thread", "process"):
            with loader(sources[kind], num_workers=2, executor=executor) as other:
                assert list(other) == epochs[0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stop", [1, 7, 16, 49])
def test_resuming(sources, kind, stop):
    whole = list(loader(sources[kind]))
    with loader(sources[kind]) as first:
        begun = [batch for _, batch in zip(range(stop), first, strict=False)]
        state = saved(first.state_dict())
    for change in ({}, {"batch_size": 7}, {"group_by": None}, {"group_by": lambda sample: -sample["cls"]}):
        second = loader(sources[kind], **change)
        second.load_state_dict(state)
        rest = list(second)
        assert flat(begun + rest) == list(range(COUNT))
        assert change or begun + rest == whole


def test_grouping_may_begin_at_a_resume(sources):
    for source in sources.values():
        with loader(source, group_by=None) as first:
            begun = [batch for _, batch in zip(range(3), first, strict=False)]
            state = first.state_dict()
        second = loader(source)
        second.load_state_dict(state)
        assert flat(begun + list(second)) == list(range(COUNT))


def test_ranks_resume_on_another_world_size(sources):
    def on_rank():
        found = {}
        for kind, source in sources.items():
            with loader(source) as each:
                steps = [(batch, each.state_dict()) for batch in each]
            found[kind] = [batch for batch, _ in steps], steps[4][1], list(loader(source, 1, train=False))
        return found

    ranks = run_ranks(on_rank, 2)
    for kind, source in sources.items():
        (first, state, evaluated), (second, other_state, also_evaluated) = (rank[kind] for rank in ranks)
        assert len(first) == len(second) and json.dumps(state) == json.dumps(other_state)
        assert flat(first + second) == flat(evaluated + also_evaluated) == list(range(COUNT))
        assert spread(first + second) < 15
        alone = loader(source, 5)
        alone.load_state_dict(state)
        assert flat(first[:5] + second[:5] + list(alone)) == list(range(COUNT))
    joined = [a + b for a, b in zip(*(rank["indexed"][0] for rank in ranks), strict=True)]
    assert joined == list(loader(sources["indexed"], 8))


def test_damaged_samples_are_reported_by_their_batches(sources):
    def damaged(sample):
        if sample["cls"] % 20 == 0:
            raise fd.DataError("damaged")
        return sample

    source = fd.as_source(sources["indexed"]).map(damaged)
    skipping = loader(source, on_error="skip")
    assert flat(skipping) == [n for n in range(COUNT) if n % 20] and len(skipping.skipped) == 11
    with pytest.raises(fd.DataError, match="damaged"):
        list(loader(source))


def test_a_map_that_works_in_place_is_not_applied_twice():
    def doubled(sample):
        sample["cls"] *= 2
        return sample

    source = fd.as_source(lambda: ({"cls": np.array(n)} for n in range(20))).map(doubled)
    assert flat(loader(source)) == list(range(0, 40, 2))


def test_what_cannot_be_grouped_is_refused(sources):
    with pytest.raises(ValueError, match="group_by"):
        fd.DataModule(group_by="length")
    with pytest.raises(TypeError, match="one number"):
        list(loader(sources["indexed"], group_by=lambda sample: (1, 2)))
    with pytest.raises(TypeError, match="Pass a function"):
        list(loader(sources["indexed"], group_by="size"))
    with pytest.raises(KeyError, match="While loading sample"):
        list(loader(sources["indexed"], group_by=lambda sample: sample["tokens"]))


def test_size_is_a_recordings_duration():
    def recording(duration):
        events = np.zeros(2, [(name, np.int64) for name in "xytp"])
        events["t"][1] = duration
        return events, duration // 1000

    samples = [recording(1000 * n) for n in (5, 1, 6, 2, 7, 3, 8, 4)]
    task = fd.events.Classification(fd.events.ToFrame((2, 2, 2), n_time_bins=2))
    batches = fd.Loader(samples, 4, task=task, train=False, group_by="size", num_workers=0)
    assert [batch[1].tolist() for batch in batches] == [[1, 2, 3, 4], [5, 6, 7, 8]]


@pytest.mark.parametrize("cache", [None, "memory"])
def test_size_is_an_images_aspect_ratio(tmp_path, cache):
    jpegs = [encode(photo(*size)) for size in ((40, 24), (24, 40))]
    shards = write_shards(
        tmp_path, [16], lambda n: {"jpg": jpegs[n % 2], "json": {"boxes": [], "labels": []}}
    )
    task = fd.vision.Detection(None, crop=False, layout="detr")
    data = fd.DataModule(shards, task=task, batch_size=4, group_by="size", cache=cache, num_workers=0)
    assert [bool(batch["pixel_mask"].all()) for batch in data.train_dataloader()] == [True] * 4
