"""Writes tests/fixtures/foreign with the other tools' own packages, whose pins clash with ours.

python -m tests.foreign.write_fixtures mosaic       # mosaicml-streaming 0.13.0
python -m tests.foreign.write_fixtures tensorflow   # tensorflow-cpu 2.22.1 tensorflow-datasets 4.9.10
python -m tests.foreign.write_fixtures energon      # megatron-energon 7.4.1
"""

import io
import os
import shutil
import sys
import tempfile
from decimal import Decimal
from pathlib import Path

import numpy as np
from PIL import Image

FIXTURES = Path(__file__).parents[1] / "fixtures" / "foreign"
COUNT = 6
COMPRESSIONS = ["br", "bz2", "gz:9", "snappy", "zstd:7"]
CORNERS = [[0.25, 0.5, 0.75, 1.0], [0.0, 0.125, 0.5, 0.25]]  # left, top, right and bottom, as shares


def picture(number, mode="RGB"):
    return Image.new("RGB", (16, 8), (40 * number, 90, 200)).convert(mode)


def encoded(image, format="PNG"):
    image.save(file := io.BytesIO(), format)
    return file.getvalue()


def every_encoding(n):
    """By encoding, which is also the column's name."""
    numbers = [f"{kind}{bits}" for kind in ("uint", "int", "float") for bits in (8, 16, 32, 64)]
    return {
        **{name: np.dtype(name).type(n + 1) for name in numbers if name != "float8"},
        "bytes": bytes(n),
        "str": "é" * n,
        "int": -(2**40) * n,
        "json": {"a": [n, None]},
        "str_int": 10**30 + n,
        "str_float": n / 3,
        "str_decimal": Decimal(n) / 8,
        "ndarray": np.arange(300 * n + 2, dtype=["int8", "float16"][n]).reshape(-1, 1),
        "ndarray:int32": np.arange(6, dtype=np.int32).reshape(1, 2, 3) - n,
        "ndarray:float32:2,2": np.full((2, 2), n, np.float32),
        "pil": picture(n, ["RGB", "1"][n]),
        "jpeg": picture(n),
        "png": picture(n),
        "list[pil]": [picture(1, "L")] * (2 * n),
        "list[png]": [picture(n), picture(3)],
        "list[jpeg]": [picture(n)],
        "jpeg_array": [bytearray(encoded(picture(n), "JPEG"))] * (n + 1),
    }


def mosaic(root):
    from streaming import MDSWriter
    from streaming.base.util import merge_index

    def write(name, columns, samples, **options):
        with MDSWriter(out=str(root / name), columns=columns, **options) as writer:
            for sample in samples:
                writer.write(sample)

    write("encodings", {name: name for name in every_encoding(0)}, map(every_encoding, range(2)))
    write("pickled", {"n": "int", "object": "pkl"}, [{"n": 7, "object": {1, 2}}])
    photos = [{"x": encoded(picture(n)), "y": n} for n in range(COUNT)]
    for name in ["plain", *COMPRESSIONS]:
        options = {} if name == "plain" else {"compression": name, "hashes": ["xxh64"]}
        write(
            name.partition(":")[0],
            {"x": "jpeg", "y": "int"},
            photos,
            size_limit=600 + 100 * (name == "plain"),
            **options,
        )
    for part in range(2):
        write(f"merged/{part}", {"x": "jpeg", "y": "int"}, photos[3 * part : 3 * part + 3])
    merge_index([str(root / f"merged/{part}/index.json") for part in range(2)], str(root / "merged"))


def tensorflow(root):
    os.environ["NO_GCE_CHECK"] = "true"  # nothing here needs the network
    import tensorflow as tf
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True

    def write(name, samples, compression=""):
        def feature(values):
            if isinstance(values[0], bytes):
                return {"bytes_list": {"value": values}}
            return {"float_list" if isinstance(values[0], float) else "int64_list": {"value": values}}

        (root / name).parent.mkdir(exist_ok=True)
        with tf.io.TFRecordWriter(str(root / name), compression) as writer:
            for sample in samples:
                features = {"feature": {key: feature(values) for key, values in sample.items()}}
                writer.write(tf.train.Example(features=features).SerializeToString())

    def photo(n):
        return {"image/encoded": [encoded(picture(n))], "image/height": [8], "image/width": [16]}

    root.mkdir()
    classic = [
        {**photo(n), "image/class/label": [n + 1], "image/class/synset": [b"n%d" % n]} for n in range(COUNT)
    ]
    for compression in ("", "GZIP", "ZLIB"):
        write(f"{compression.lower() or 'plain'}/train-00000-of-00001", classic, compression)
    sides = dict(zip(("xmin", "ymin", "xmax", "ymax"), zip(*CORNERS, strict=True), strict=True))
    boxes = {f"image/object/bbox/{side}": list(values) for side, values in sides.items()}
    write(
        "objects.record",
        [{**photo(0), **boxes, "image/object/class/label": [2, 1], "image/source_id": [b"42"]}],
    )
    with tf.io.TFRecordWriter(str(root / "sequences.tfrecord")) as writer:
        lists = {"feature_list": {"steps": {"feature": [{"int64_list": {"value": [1]}}]}}}
        context = {"feature": {"n": {"int64_list": {"value": [1]}}}}
        writer.write(tf.train.SequenceExample(context=context, feature_lists=lists).SerializeToString())

    class Toy(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            kinds = tfds.features
            objects = {
                "bbox": kinds.BBoxFeature(),
                "label": kinds.ClassLabel(num_classes=3),
                "is_crowd": np.bool_,
            }
            features = {
                "image": kinds.Image(),
                "label": kinds.ClassLabel(names=list("abcdef")),
                "segmentation_mask": kinds.Image(shape=(None, None, 1)),
                "objects": kinds.Sequence(objects),
            }
            return tfds.core.DatasetInfo(builder=self, features=kinds.FeaturesDict(features))

        def _split_generators(self, manager):
            return {"train": self._generate_examples(COUNT), "test": self._generate_examples(2)}

        def _generate_examples(self, count):
            for n in range(count):
                objects = [
                    {"bbox": tfds.features.BBox(top, left, bottom, right), "label": label, "is_crowd": False}
                    for (left, top, right, bottom), label in zip(CORNERS[: n % 3], (2, 1), strict=False)
                ]
                mask = np.full((8, 16, 1), n, np.uint8)
                yield (
                    n,
                    {
                        "image": np.asarray(picture(n)),
                        "label": n,
                        "segmentation_mask": mask,
                        "objects": objects,
                    },
                )

    with tempfile.TemporaryDirectory() as scratch:
        config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=2)
        Toy(data_dir=scratch).download_and_prepare(download_config=config)
        shutil.copytree(Path(scratch, "toy", "1.0.0"), root / "tfds")


def energon(root):
    """Only its index is kept. The tests write the same shard again."""
    from megatron.energon import BaseWebdatasetFactory

    from tests.support.shards import write_shards

    with tempfile.TemporaryDirectory() as scratch:
        (shard,) = write_shards(scratch, [COUNT])
        BaseWebdatasetFactory.prepare_dataset(
            Path(scratch), [Path(shard).name], split_parts_ratio=[("train", 1)], workers=1
        )
        root.mkdir()
        shutil.copy(f"{shard}.idx", root)


if __name__ == "__main__":
    (tool,) = sys.argv[1:]
    shutil.rmtree(FIXTURES / tool, ignore_errors=True)
    FIXTURES.mkdir(exist_ok=True)
    {"mosaic": mosaic, "tensorflow": tensorflow, "energon": energon}[tool](FIXTURES / tool)
