"""The other loaders on the photos of `benchmarks.photos`, each at its best ordinary settings.

All shuffle and resize with antialiasing, and all but TurboLoader give uint8 batches. The torchvision recipes
decode straight to tensors, which costs less than half of what the same transforms cost on PIL images.
"""

from __future__ import annotations

import itertools
import json
import math
import random
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from benchmarks.photos import labelled_files, shard_files, write_tar

Epochs = Callable[[], Iterable[int]]

BATCH = 64
SMALL_BATCH = 16  # for detection and large photos
SIZE = 224
DETECTION_SIZE = 416


def decode_jpeg(data: bytes) -> Any:
    import torch
    from torchvision import io

    return io.decode_jpeg(torch.frombuffer(data, dtype=torch.uint8), io.ImageReadMode.RGB)


def crop_and_flip() -> Any:
    from torchvision.transforms import v2

    return v2.Compose([v2.RandomResizedCrop(SIZE, antialias=True), v2.RandomHorizontalFlip()])


def image_folder(folder: Path, cores: int, batch_size: int = BATCH) -> Epochs:
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder

    dataset = ImageFolder(
        folder / "folder", crop_and_flip(), loader=lambda path: decode_jpeg(Path(path).read_bytes())
    )
    loader = DataLoader(dataset, batch_size, shuffle=True, num_workers=cores, persistent_workers=True)
    return lambda: (len(images) for images, _ in loader)


def webdataset_classification(folder: Path, cores: int, batch_size: int = BATCH) -> Epochs:
    from torch.utils.data import default_collate

    transform = crop_and_flip()

    def load(sample: dict) -> tuple:
        return transform(decode_jpeg(sample["jpg"])), int(sample["cls"])

    return through_webdataset(folder, cores, batch_size, load, default_collate)


def webdataset_detection(folder: Path, cores: int, full: bool = False) -> Epochs:
    import torch
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    steps = [v2.Resize((DETECTION_SIZE,) * 2, antialias=True), v2.RandomHorizontalFlip()]
    if full:
        colour = v2.ColorJitter(brightness=0.125, contrast=0.5, saturation=0.5, hue=0.05)
        steps = [v2.RandomIoUCrop(), *steps, v2.SanitizeBoundingBoxes(), colour]
    transform = v2.Compose(steps)

    def load(sample: dict) -> tuple:
        image, objects = decode_jpeg(sample["jpg"]), json.loads(sample["json"])
        boxes = tv_tensors.BoundingBoxes(
            objects["boxes"], format="XYXY", canvas_size=image.shape[1:], dtype=torch.float32
        )
        image, target = transform(image, {"boxes": boxes, "labels": torch.tensor(objects["labels"])})
        # Every tensor that leaves a worker costs a piece of shared memory; small arrays are cheaper.
        return image, {name: value.numpy() for name, value in target.items()}

    def collate(samples: list) -> tuple:
        return torch.utils.data.default_collate([image for image, _ in samples]), [t for _, t in samples]

    return through_webdataset(folder, cores, SMALL_BATCH, load, collate)


def through_webdataset(
    folder: Path, cores: int, batch_size: int, load: Callable, collate: Callable
) -> Epochs:
    import webdataset
    from torch.utils.data import DataLoader

    shards = shard_files(folder)
    samples = (
        webdataset.WebDataset(shards, shardshuffle=len(shards), empty_check=False).shuffle(256).map(load)
    )
    loader = DataLoader(samples, batch_size, collate_fn=collate, num_workers=cores, persistent_workers=True)
    return lambda: (len(images) for images, _ in loader)


def dali_classification(folder: Path, cores: int, batch_size: int = BATCH, gpu: bool = False) -> Epochs:
    """DALI with its fused decode and crop. It reads files, since its tar reader needs an index."""
    from nvidia.dali import fn, pipeline_def
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    @pipeline_def(batch_size=batch_size, num_threads=cores, device_id=0 if gpu else None)
    def pipeline() -> tuple:
        jpegs, labels = fn.readers.file(file_root=str(folder / "folder"), random_shuffle=True, name="reader")
        images = fn.decoders.image_random_crop(
            jpegs,
            device="mixed" if gpu else "cpu",
            random_area=[0.08, 1.0],
            random_aspect_ratio=[3 / 4, 4 / 3],
        )
        flip = fn.random.coin_flip()
        return fn.resize_crop_mirror(images, size=[SIZE, SIZE], mirror=flip, antialias=True), labels

    loader = DALIGenericIterator(pipeline(), ["images", "labels"], reader_name="reader", auto_reset=True)
    return lambda: (len(batch[0]["images"]) for batch in loader)


def dali_detection(folder: Path, cores: int, full: bool = False) -> Epochs:
    from nvidia.dali import fn, pipeline_def
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    @pipeline_def(batch_size=SMALL_BATCH, num_threads=cores, device_id=None)
    def pipeline() -> tuple:
        jpegs, boxes, labels = fn.readers.coco(
            file_root=str(folder / "images"),
            annotations_file=str(folder / "instances.json"),
            ltrb=True,
            ratio=True,
            random_shuffle=True,
            initial_fill=256,
            name="reader",
        )
        if full:
            anchor, shape, boxes, labels = fn.random_bbox_crop(
                boxes,
                labels,
                aspect_ratio=[0.5, 2.0],
                thresholds=[0, 0.1, 0.3, 0.5, 0.7, 0.9],
                scaling=[0.3, 1.0],
                bbox_layout="xyXY",
                allow_no_crop=True,
                num_attempts=40,
            )
            images = fn.decoders.image_slice(jpegs, anchor, shape, device="cpu")
        else:
            images = fn.decoders.image(jpegs, device="cpu")
        images = fn.resize(images, size=[DETECTION_SIZE] * 2, antialias=True)
        if full:
            images = fn.color_twist(
                images,
                brightness=fn.random.uniform(range=[0.875, 1.125]),
                contrast=fn.random.uniform(range=[0.5, 1.5]),
                saturation=fn.random.uniform(range=[0.5, 1.5]),
                hue=fn.random.uniform(range=[-18, 18]),
            )
        flip = fn.random.coin_flip()
        boxes = fn.bb_flip(boxes, ltrb=True, horizontal=flip)
        return fn.flip(images, horizontal=flip), fn.pad(boxes), fn.pad(labels)

    outputs = ["images", "boxes", "labels"]
    loader = DALIGenericIterator(pipeline(), outputs, reader_name="reader", auto_reset=True)
    return lambda: (len(batch[0]["images"]) for batch in loader)


def write_beton(folder: Path) -> None:
    """FFCV's file, holding the photos' own bytes. Left to itself its writer would encode them again."""
    import numpy as np
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter
    from PIL import Image

    def keep_bytes(row: Any, file: Path, malloc: Callable) -> None:
        data = np.fromfile(file, np.uint8)
        with Image.open(file) as image:
            row["mode"], (row["width"], row["height"]) = 0, image.size
        row["data_ptr"], storage = malloc(data.nbytes)
        storage[:] = data

    field = RGBImageField(write_mode="jpg")
    field.encode = keep_bytes
    writer = DatasetWriter(str(folder / "photos.beton"), {"image": field, "label": IntField()}, num_workers=1)
    writer.from_indexed_dataset(labelled_files(folder))


def ffcv_classification(folder: Path, cores: int) -> Epochs:
    from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.transforms import RandomHorizontalFlip, ToTensor, ToTorchImage

    crop = RandomResizedCropRGBImageDecoder((SIZE, SIZE))
    pipelines = {
        "image": [crop, RandomHorizontalFlip(), ToTensor(), ToTorchImage()],
        "label": [IntDecoder(), ToTensor()],
    }
    loader = Loader(
        str(folder / "photos.beton"),
        BATCH,
        num_workers=cores,
        order=OrderOption.RANDOM,
        os_cache=True,
        pipelines=pipelines,
    )
    return lambda: (len(images) for images, _ in loader)


def write_litdata(folder: Path) -> None:
    import litdata

    shutil.rmtree(folder / "litdata", ignore_errors=True)
    writer = litdata.streaming.Cache(str(folder / "litdata"), chunk_bytes="64MB")
    for index, (file, label) in enumerate(labelled_files(folder)):
        writer[index] = {"jpeg": file.read_bytes(), "label": label}
    writer.done()
    writer.merge()


def litdata_classification(folder: Path, cores: int) -> Epochs:
    import litdata
    from torchcodec import decoders

    transform = crop_and_flip()

    def load(sample: dict) -> tuple:
        return transform(decoders.decode_jpeg(sample["jpeg"])), sample["label"]

    dataset = litdata.StreamingDataset(str(folder / "litdata"), shuffle=True, transform=load)
    loader = litdata.StreamingDataLoader(dataset, batch_size=BATCH, num_workers=cores)
    return lambda: (len(images) for images, _ in loader)


def write_one_tar(folder: Path) -> None:
    """TurboLoader reads a single archive."""
    samples = ((file.stem, {"jpg": file.read_bytes()}) for file, _ in labelled_files(folder))
    write_tar(folder / "photos.tar", samples)


def turboloader_classification(folder: Path, cores: int) -> Epochs:
    """Its fused crop and flip end only in float32, and its number of threads cannot be set."""
    import torch
    import turboloader

    labels = torch.tensor([label for _, label in labelled_files(folder)])
    loader = turboloader.DataLoader(
        str(folder / "photos.tar"),
        BATCH,
        shuffle=True,
        image_size=SIZE,
        output_format="pytorch",
        train_aug=True,
        antialias=True,
        pin_memory=True,  # it then reuses its batches' memory, which is faster also without a GPU
    )
    numbers = itertools.count()

    def epoch() -> Iterable[int]:
        loader.set_epoch(next(numbers))  # or the order and the crops would repeat
        return (len(labels[about["indices"]]) for _, about in loader)

    return epoch


def spdl_classification(folder: Path, cores: int) -> Epochs:
    import torch
    from spdl import io
    from spdl.pipeline import PipelineBuilder

    files = labelled_files(folder)

    def load(item: tuple[Path, int]) -> tuple:
        packets = io.demux_image(item[0].read_bytes())
        crop = "crop={}:{}:{}:{}".format(*_random_crop(packets.width, packets.height))
        flip = ",hflip" if random.random() < 0.5 else ""
        filters = f"{crop},scale={SIZE}:{SIZE}:flags=bilinear{flip},format=rgb24"
        return io.decode_packets(packets, filter_desc=filters), item[1]

    def collate(samples: list) -> tuple:
        images = io.to_torch(io.convert_frames([frames for frames, _ in samples]))
        return images.permute(0, 3, 1, 2), torch.tensor([label for _, label in samples])

    def epoch() -> Iterable[int]:
        builder = (
            PipelineBuilder().add_source(random.sample(files, len(files))).pipe(load, concurrency=2 * cores)
        )
        pipeline = builder.aggregate(BATCH).pipe(collate).add_sink(3).build(num_threads=cores, max_failures=0)
        with pipeline.auto_stop():
            yield from (len(images) for images, _ in pipeline)

    return epoch


def _random_crop(width: int, height: int) -> tuple[int, int, int, int]:
    """Width, height, left and top of the usual random resized crop."""
    for _ in range(10):
        area = width * height * random.uniform(0.08, 1)
        aspect = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if w <= width and h <= height:
            return w, h, random.randint(0, width - w), random.randint(0, height - h)
    return width, height, 0, 0
