"""Streams made with webdataset, Hugging Face, torchdata and torch's datapipes."""

import io

import datasets
import pytest
import webdataset as wds
from datasets.distributed import split_dataset_by_node
from PIL import Image
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler
from torch.utils.data.datapipes.iter import IterableWrapper
from torchdata import nodes

import flash_data as fd
from tests.inputs.support import by_rank, interrupted, loader, values
from tests.support.shards import write_shards

ALL = list(range(600))


def png():
    stream = io.BytesIO()
    Image.new("RGB", (4, 3)).save(stream, "PNG")
    return stream.getvalue()


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"), [200, 150, 150, 100], lambda n: {"cls": n})


def number(sample):
    return int(sample["cls"])


def table():
    return datasets.Dataset.from_dict({"n": ALL})


def pipelines(shards):
    def web(**options):
        return wds.WebDataset(shards, **{"shardshuffle": 4, **options})

    def hugging(shards=4):
        return table().to_iterable_dataset(shards)

    def halves():
        return [wds.WebDataset(part, shardshuffle=False).map(number) for part in (shards[:2], shards[2:])]

    pipe = IterableWrapper(ALL)
    return {
        "webdataset": lambda: web().shuffle(50).map(number),
        "split_by_node": lambda: web(nodesplitter=wds.split_by_node, detshuffle=True).map(number),
        "no splitter": lambda: web(nodesplitter=None).shuffle(50).map(number),
        "two splitters": lambda: web(nodesplitter=wds.split_by_node).compose(wds.split_by_node).map(number),
        "DataPipeline": lambda: wds.DataPipeline(
            wds.SimpleShardList(shards, seed=True),
            wds.split_by_node,
            wds.tarfile_to_samples(),
            wds.map(number),
        ),
        "RandomMix": lambda: wds.RandomMix(halves(), longest=True),
        "WebLoader": lambda: wds.WebLoader(
            web().map(number).batched(10, list), batch_size=None, num_workers=2
        ),
        "hugging face": lambda: fd.as_source(hugging()).map(lambda row: row["n"]),
        "mapped": lambda: fd.as_source(hugging(3).map(lambda rows: rows, batched=True, batch_size=7)).map(
            lambda row: row["n"]
        ),
        "shuffled": lambda: fd.as_source(hugging().shuffle(0, buffer_size=50)).map(lambda row: row["n"]),
        "datapipe": lambda: pipe.shuffle(),
        "sharding_filter": lambda: pipe.shuffle().sharding_filter(),
        "half filtered": lambda: (
            IterableWrapper(ALL[:99]).sharding_filter().concat(IterableWrapper(ALL[99:])).shuffle()
        ),
        "datapipe in a DataLoader": lambda: DataLoader(pipe.shuffle().sharding_filter(), 10, num_workers=2),
        "node": lambda: nodes.MapStyleWrapper(ALL, RandomSampler(ALL)),
        "node loader": lambda: nodes.Loader(nodes.Prefetcher(nodes.SamplerWrapper(RandomSampler(ALL)), 4)),
    }


@pytest.mark.parametrize("name", pipelines([]))
def test_is_split_once_reshuffled_and_resumed(name, shards, caplog):
    make = pipelines(shards)[name]
    first, second = by_rank(make)
    assert first and second and sorted(first + second) == ALL
    straight, resumed = interrupted(make, 45)
    assert straight == resumed and sorted(straight) == ALL
    batches = loader(make())
    batches.set_epoch(1)
    assert any(values(batches) != straight for _ in range(10))  # four shards often fall the same way twice
    assert not [record for record in caplog.records if record.name == "flash_data"]


def test_fewer_shards_than_ranks(shards):
    parts = by_rank(lambda: wds.WebDataset(shards[:1], shardshuffle=False).map(number))
    assert parts == [list(range(200)), []]


def test_a_slice_is_the_same_on_any_number_of_ranks(shards):
    first, second = by_rank(lambda: wds.WebDataset(shards, shardshuffle=False).slice(50).map(number))
    assert sorted(first + second) == list(range(50))


def test_resampled_shards_differ_by_rank_and_repeat_by_seed(shards):
    def make():
        return wds.WebDataset(shards, resampled=True, shardshuffle=False).map(number).with_epoch(900)

    first, second = by_rank(make)
    assert first != second and len(first) == 900
    assert by_rank(make) == [first, second]


def test_a_bare_pipeline_is_decoded_and_a_decoding_one_left_alone(tmp_path):
    shards = write_shards(tmp_path, [2], lambda n: {"png": png(), "cls": n})
    bare = next(iter(fd.as_source(wds.WebDataset(shards, shardshuffle=False).shuffle(1))))
    assert isinstance(bare["png"], fd.EncodedImage) and bare["cls"] == 0
    own = next(iter(fd.as_source(wds.WebDataset(shards, shardshuffle=False).map(dict))))
    assert own["png"] == png() and own["cls"] == b"0"


def test_pipelines_that_batch_skip_the_task(shards):
    for stream in (
        wds.WebDataset(shards, shardshuffle=False).map(number).batched(5, list),
        IterableWrapper(ALL).batch(5).collate(),
        nodes.Batcher(nodes.IterableWrapper(ALL), 5),
    ):
        assert values([next(iter(loader(stream)))]) == ALL[:5]


def test_what_the_user_has_split_is_not_split_again():
    def datapipe(rank):
        pipe = IterableWrapper(ALL).sharding_filter()
        pipe.apply_sharding(2, rank)
        return pipe

    for make, field in [
        (datapipe, None),
        (lambda rank: split_dataset_by_node(table().to_iterable_dataset(4), rank, 2), "n"),
        (lambda rank: nodes.SamplerWrapper(DistributedSampler(ALL, 2, rank)), None),
    ]:
        first, second = (values(loader(make(rank), rank=rank, world_size=2), field) for rank in range(2))
        assert sorted(first + second) == ALL
        with pytest.raises(ValueError, match="twice"):
            fd.Stream(make(0), sharded=False)


def test_a_split_for_another_world_size_is_refused():
    dataset = split_dataset_by_node(table().to_iterable_dataset(4), 0, 4)
    with pytest.raises(ValueError, match="splits the data 4 ways"):
        list(loader(dataset, rank=0, world_size=2))


def test_take_keeps_its_samples_on_two_ranks():
    first, second = by_rank(lambda: table().to_iterable_dataset(4).take(50), field="n", train=False)
    assert sorted(first + second) == ALL[:50]


def test_hugging_face_images_stay_encoded():
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["a", "b"])})
    rows = {"image": [{"bytes": png(), "path": None}] * 2, "label": [1, 0]}
    source = fd.as_source(datasets.Dataset.from_dict(rows, features).to_iterable_dataset())
    assert next(iter(source))["image"].data == png()
    assert source.classes == ["a", "b"]
