"""The classification case's photos in other tools' shards, beside tar and those tools' own readers."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from benchmarks.case import OURS, Case, Contender, Target
from benchmarks.image_peers import BATCH, SIZE, Epochs, crop_and_flip, decode_jpeg
from benchmarks.photos import PHOTO_COUNT, SHARDS, labelled_files, make_photos

TAR, MDS, TFRECORD = (f"{OURS}, {name}" for name in ("tar", "MDS", "TFRecord"))
MOSAIC, DALI = "Mosaic Streaming, MDS", "DALI on CPU, TFRecord"
_EACH = PHOTO_COUNT // SHARDS


def _write_mds(folder: Path) -> None:
    """As a column of bytes, which Mosaic's reader can hand to a faster decoder than its own Pillow."""
    from tests.foreign.support import write_mds

    files = labelled_files(folder)
    write_mds(folder / "mds", [_EACH] * SHARDS, lambda n: files[n][0].read_bytes(), encoding="bytes")


def _write_tfrecord(folder: Path) -> None:
    """With the features of ImageNet's classic files, and the indexes that DALI needs."""
    from tfrecord import TFRecordWriter
    from tfrecord.tools.tfrecord2idx import create_index

    files = labelled_files(folder)
    (folder / "tfrecord").mkdir(exist_ok=True)
    for shard in range(SHARDS):
        path = str(folder / "tfrecord" / f"train-{shard:05}-of-{SHARDS:05}")
        writer = TFRecordWriter(path)
        for file, label in files[shard * _EACH : (shard + 1) * _EACH]:
            numbers = {"height": 375, "width": 500, "channels": 3, "class/label": label + 1}
            texts = {
                "colorspace": "RGB",
                "format": "JPEG",
                "filename": file.name,
                "class/synset": f"n{label}",
            }
            writer.write(
                {"image/encoded": (file.read_bytes(), "byte")}
                | {f"image/{name}": (value, "int") for name, value in numbers.items()}
                | {f"image/{name}": (text.encode(), "byte") for name, text in texts.items()}
            )
        writer.close()
        create_index(path, f"{path}.idx")


def _ours(layout: str, folder: Path, cores: int) -> Epochs:
    import flash_data as fd

    loader = fd.Loader(folder / layout, BATCH, task=fd.vision.Classification(SIZE), num_workers=cores)
    return lambda: (len(images) for images, _ in loader)


def _mosaic(folder: Path, cores: int) -> Epochs:
    from streaming import StreamingDataset
    from torch.utils.data import DataLoader

    transform = crop_and_flip()

    class Photos(StreamingDataset):
        def __getitem__(self, index: int) -> tuple:
            sample = super().__getitem__(index)
            return transform(decode_jpeg(sample["x"])), sample["y"]

    dataset = Photos(local=str(folder / "mds"), shuffle=True, batch_size=BATCH)
    loader = DataLoader(dataset, BATCH, num_workers=cores, persistent_workers=True)
    return lambda: (len(images) for images, _ in loader)


def _dali(folder: Path, cores: int) -> Epochs:
    from nvidia.dali import fn, pipeline_def, tfrecord
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    indexes = sorted(map(str, folder.glob("tfrecord/*.idx")))

    @pipeline_def(batch_size=BATCH, num_threads=cores, device_id=None)
    def pipeline() -> tuple:
        found = fn.readers.tfrecord(
            path=[index.removesuffix(".idx") for index in indexes],
            index_path=indexes,
            features={
                "image/encoded": tfrecord.FixedLenFeature((), tfrecord.string, ""),
                "image/class/label": tfrecord.FixedLenFeature([1], tfrecord.int64, -1),
            },
            random_shuffle=True,
            name="reader",
        )
        images = fn.decoders.image_random_crop(
            found["image/encoded"], device="cpu", random_area=[0.08, 1.0], random_aspect_ratio=[3 / 4, 4 / 3]
        )
        flipped = fn.resize_crop_mirror(
            images, size=[SIZE, SIZE], mirror=fn.random.coin_flip(), antialias=True
        )
        return flipped, found["image/class/label"]

    loader = DALIGenericIterator(pipeline(), ["images", "labels"], reader_name="reader", auto_reset=True)
    return lambda: (len(batch[0]["images"]) for batch in loader)


CASES = [
    Case(
        "other-shards",
        "Classification from MDS and TFRecord",
        "photos",
        make_photos,
        [
            Contender(TAR, partial(_ours, "shards")),
            Contender(MDS, partial(_ours, "mds"), prepare=_write_mds),
            Contender(TFRECORD, partial(_ours, "tfrecord"), prepare=_write_tfrecord),
            Contender(MOSAIC, _mosaic, "mosaic", prepare=_write_mds),
            Contender(DALI, _dali, prepare=_write_tfrecord),
        ],
        [Target(TAR, 0.9, MDS), Target(TAR, 0.9, TFRECORD)],
        note="The classification case, from 16 local shards of each format. flash_data checks the "
        "checksum of every TFRecord record.",
    )
]
