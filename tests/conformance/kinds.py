"""Every kind of source, each holding the numbers 0 to 102, and its row in docs/reference/sources.md."""

import functools
import itertools
import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, RandomSampler
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.map import SequenceWrapper

import flash_data as fd
from tests.foreign.support import write_mds, write_tfrecord
from tests.inputs.support import Counting
from tests.support.numbers import UNEVEN, Shards
from tests.support.shards import uncounted, write_shards

SIZE, BATCH = sum(UNEVEN), 8
NUMBERS = list(range(SIZE))
EDGES = list(itertools.pairwise([0, *itertools.accumulate(UNEVEN)]))


class Kind(NamedTuple):
    """`make(folder)` gives a source of numbers or of batches of them; with `images`, of labelled images."""

    row: str
    make: Callable
    needs: str
    images: bool


KINDS = {}


def kind(row, needs="flash_data", images=False):
    def add(make):
        KINDS[make.__name__] = Kind(row, make, needs, images)
        return make

    return add


def field(source, name):
    return fd.as_source(source).map(lambda sample: int(sample[name]))


def write_files(folder):
    import pyarrow as pa
    import pyarrow.parquet as pq
    from pyarrow import feather

    from examples.toy_robot import write_lerobot

    write_shards(folder / "shards", UNEVEN)
    write_mds(folder / "mds", UNEVEN)
    write_tfrecord(folder / "tfrecord", UNEVEN)
    for name in ("parquet", "arrow", "images/only", "recordings", "long"):
        (folder / name).mkdir(parents=True)
    events = np.zeros(SIZE, [("x", "i2"), ("y", "i2"), ("t", "i8"), ("p", "i1")])
    events["x"] = events["t"] = NUMBERS
    for part, (first, end) in enumerate(EDGES):
        table = pa.table({"n": NUMBERS[first:end], "episode_index": [part] * (end - first)})
        pq.write_table(table, folder / "parquet" / f"{part}.parquet", row_group_size=10)
        feather.write_feather(table, folder / "arrow" / f"{part}.arrow", "uncompressed")
        np.save(folder / "long" / f"{part}.npy", events[first:end])
    for number in NUMBERS:
        Image.new("RGB", (number + 1, 2)).save(folder / "images/only" / f"{number:03d}.png")
        np.save(folder / "recordings" / f"{number:03d}.npy", events[number : number + 1])
    pictures = sorted(folder.glob("images/only/*.png"))
    write_shards(folder / "pictures", UNEVEN, lambda n: {"png": pictures[n].read_bytes(), "cls": n})
    images = [{"id": n, "file_name": f"{n:03d}.png", "width": n + 1, "height": 2} for n in NUMBERS]
    (folder / "coco.json").write_text(json.dumps({"images": images, "annotations": [], "categories": []}))
    fd.pack.DatasetWriter(folder / "pack", num_workers=0, progress=False).from_source(
        fd.Table(folder / "arrow")
    )
    steps = [np.zeros((count, 1), np.float32) for count in UNEVEN]
    write_lerobot(
        folder / "robot", [{"observation.state": x, "action": x, "task": "wait"} for x in steps], 10
    )


@kind("Map-style dataset or datapipe")
def dataset(folder):
    return NUMBERS


@kind("Map-style dataset or datapipe")
def map_datapipe(folder):
    return SequenceWrapper(NUMBERS).map(abs)


@kind("`vision.ImageFolder`, `vision.Coco`")
def image_folder(folder):
    return fd.vision.ImageFolder(folder / "images").map(lambda sample: sample["image"].width - 1)


@kind("`vision.ImageFolder`, `vision.Coco`")
def coco(folder):
    return field(fd.vision.Coco(folder / "images/only", folder / "coco.json"), "image_id")


@kind("`pack.Packed`")
def packed(folder):
    return field(fd.pack.Packed(folder / "pack"), "n")


def first_x(sample):
    return int(sample["events"]["x"][0])


@kind("`events.Recordings` of files, `events.Sliced` with `metadata_path`")
def recordings(folder):
    return fd.events.Recordings(folder / "recordings").map(first_x)


@kind("`events.Recordings` of files, `events.Sliced` with `metadata_path`")
def indexed_slices(folder):
    slicer = fd.events.SliceByEventCount(1)
    return fd.events.Sliced(folder / "long", slicer, metadata_path=folder / "slices").map(first_x)


@kind("`events.Sliced`")
def slices(folder):
    return fd.events.Sliced(folder / "long", fd.events.SliceByEventCount(1)).map(first_x)


@kind("`episodes.LeRobot`, `episodes.Windows`")
def lerobot(folder):
    return field(fd.episodes.LeRobot(folder / "robot", delta_timestamps={"action": [0, 0.1]}), "index")


@kind("`episodes.LeRobot`, `episodes.Windows`")
def windows(folder):
    source = fd.episodes.Windows(folder / "parquet", delta_timestamps={"n": [0, 0.1]}, fps=10)
    return source.map(lambda sample: int(sample["n"][0]))


@kind("`Table`, mapped or in memory")
def arrow(folder):
    return field(folder / "arrow", "n")


@kind("`Table`, mapped or in memory")
def parquet(folder):
    return field(folder / "parquet", "n")


@kind("`Table`, mapped or in memory")
def hugging_face(folder):
    import datasets

    return field(datasets.Dataset.from_dict({"n": NUMBERS}), "n")


@kind("`Table`, by row group")
def streamed_parquet(folder):
    return field(fd.Table(folder / "parquet", stream=True), "n")


@kind("`WebDataset`, `MDS`, `TFRecord` or your own `ShardedSource`, count known")
def counted_shards(folder):
    return field(fd.WebDataset(folder / "shards", length=SIZE), "cls")


@kind("`WebDataset`, `MDS`, `TFRecord` or your own `ShardedSource`, count known")
def own_counted_shards(folder):
    return Shards(length=SIZE)


@kind("`WebDataset`, `MDS`, `TFRecord` or your own `ShardedSource`, count known")
def mds(folder):
    return field(folder / "mds", "y")


@kind("The same, count unknown")
def tfrecord(folder):
    return field(folder / "tfrecord", "label")


@kind("The same, count unknown")
def shards(folder):
    return field(uncounted(folder / "shards"), "cls")


@kind("The same, count unknown")
def one_shard(folder):
    return Shards([SIZE])


@kind("`.cache()`, `.split()` or `Mix` of indexed sources")
def cached(folder):
    return field(fd.Table(folder / "arrow").cache(), "n")


@kind("`.cache()`, `.split()` or `Mix` of indexed sources")
def split_and_mixed(folder):
    return fd.Mix(fd.as_source(NUMBERS).split(0.7, 0.3))


@kind("`.cache()`, `.split()` or `Mix` of shards, count unknown")
def cached_shards(folder):
    return field(uncounted(folder / "shards").cache(), "cls")


@kind("`.cache()`, `.split()` or `Mix` of shards, count unknown")
def split_and_mixed_shards(folder):
    return field(fd.Mix(fd.WebDataset(folder / "shards").split(0.7, 0.3)), "cls")


@kind("`.cache()`, `.split()` or `Mix` of shards, count unknown")
def shards_mixed_with_a_dataset(folder):
    return fd.Mix([Shards([40, 20]), NUMBERS[60:]])


@kind("`.filter()` of an indexed or sharded source")
def filtered(folder):
    return fd.as_source(range(-40, SIZE)).filter(lambda n: n >= 0)


@kind("`.filter()` of an indexed or sharded source")
def filtered_shards(folder):
    return Shards([*UNEVEN, 50]).filter(lambda n: n < SIZE)


@kind("`Sampled`, weighted `Mix` of indexed sources")
def sampled(folder):
    return fd.Sampled(NUMBERS, np.arange(SIZE))


@kind("`Sampled`, weighted `Mix` of indexed sources")
def weighted(folder):
    return fd.Mix([NUMBERS[:80], NUMBERS[80:]], [1, 1])


@kind("Weighted `Mix` with shards")
def weighted_shards(folder):
    return fd.Mix([Shards([40, 25, 15]), NUMBERS[80:]], [1, 1])


@kind("Unweighted `Mix` with a stream that every rank reads")
def mixed_with_a_stream(folder):
    return fd.Mix([Counting(60), NUMBERS[60:]])


@kind("Stream that every rank reads")
def iterable_dataset(folder):
    return Counting(SIZE)


@kind("Stream that every rank reads")
def generator_function(folder):
    def numbers():
        yield from NUMBERS

    return numbers


@kind("Stream that every rank reads, with its own shuffle")
def node(folder):
    from torchdata import nodes

    return nodes.MapStyleWrapper(NUMBERS, RandomSampler(NUMBERS))


@kind("Stream that every rank reads, with its own shuffle")
def shuffled_hugging_face_stream(folder):
    import datasets

    return field(datasets.Dataset.from_dict({"n": NUMBERS}).to_iterable_dataset(4).shuffle(0), "n")


@kind("Stream that splits itself")
def factory(folder):
    return lambda rank, world_size: itertools.chain(*(range(*edge) for edge in EDGES[rank::world_size]))


@kind("Stream that splits itself, with its own shuffle")
def webdataset_pipeline(folder):
    import webdataset as wds

    return field(
        wds.WebDataset(sorted(map(str, folder.glob("shards/*.tar"))), shardshuffle=5).shuffle(20), "cls"
    )


@kind("Stream that splits itself, with its own shuffle")
def datapipe(folder):
    return IterableWrapper(NUMBERS).sharding_filter().shuffle()


@kind("Stream that splits itself, with its own shuffle")
def hugging_face_stream(folder):
    import datasets

    return field(datasets.Dataset.from_dict({"n": NUMBERS}).to_iterable_dataset(8), "n")


@kind("Map-style DataLoader with `shuffle=True`")
def dataloader(folder):
    return DataLoader(NUMBERS, BATCH, shuffle=True)


@functools.cache
def reader_pipeline():
    from nvidia.dali import fn, pipeline_def

    @pipeline_def
    def numbered(files, shard_id, num_shards, shuffle):
        options = {"shard_id": shard_id, "num_shards": num_shards, "random_shuffle": shuffle}
        return fn.readers.file(files=files, labels=NUMBERS, initial_fill=16, **options)[1]

    return numbered


@kind("`dali.Pipeline` with a DALI reader", needs="nvidia.dali")
def dali_pipeline(folder):
    files = sorted(map(str, folder.glob("images/only/*.png")))
    source = fd.dali.Pipeline(reader_pipeline(), outputs=["n"], kwargs={"files": files})
    return source.map(lambda batch: batch["n"].flatten())


@kind("`dali.Images` of shards, count known", needs="nvidia.dali", images=True)
def dali_images(folder):
    return fd.dali.Images(fd.WebDataset(folder / "pictures", length=SIZE))
