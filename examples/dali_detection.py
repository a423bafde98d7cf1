"""Trains the detector of examples/detection.py through DALI, on shards whose boxes are raw bytes.

    python examples/dali_detection.py fit --config configs/dali_detection.yaml       # the ready-made pipeline
    python examples/dali_detection.py fit --config configs/dali_own_pipeline.yaml    # `boxes_pipeline` below

A sample has `jpg`, `bboxes` (float32, normalised xywh, padded with zeros to 64 rows) and `labels` (int32).
"""

import io
import sys
import tarfile
from glob import glob
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
from nvidia.dali import fn, math, pipeline_def, types
from pytorch_lightning.cli import LightningCLI

import flash_data as fd

SHAPES = Path("data/shapes-raw-boxes")
ROWS = 64


@pipeline_def
def boxes_pipeline(shards, size, shard_id, num_shards, train, shuffle, use_gpu):
    """`shards` and `size` come from the config; fd.dali.Pipeline supplies the rest."""
    jpeg, boxes, labels = fn.readers.webdataset(
        paths=sorted(glob(shards)),
        ext=["jpg", "bboxes", "labels"],
        dtypes=[types.UINT8, types.FLOAT, types.INT32],
        missing_component_behavior="error",
        random_shuffle=shuffle,
        shard_id=shard_id,
        num_shards=num_shards,
    )
    boxes = fn.reshape(boxes, shape=[-1, 4])
    count = fn.reductions.sum(fn.cast(boxes[:, 2] > 0, dtype=types.INT32))
    boxes = fn.cat(boxes[:, :2], boxes[:, :2] + boxes[:, 2:], axis=1)
    boxes, labels = math.min(boxes, 1.0)[:count], labels[:count]
    device = "mixed" if use_gpu else "cpu"
    if train:
        start, shape, boxes, labels = fn.random_bbox_crop(
            boxes, labels, bbox_layout="xyXY", aspect_ratio=[0.5, 2], scaling=[0.6, 1], thresholds=[0.1]
        )
        flip = fn.random.coin_flip()
        image = fn.flip(fn.decoders.image_slice(jpeg, start, shape, device=device), horizontal=flip)
        boxes = fn.bb_flip(boxes, ltrb=True, horizontal=flip)
    else:
        image = fn.decoders.image(jpeg, device=device)
    return fn.transpose(fn.resize(image, size=[size, size]), perm=[2, 0, 1]), boxes * size, labels


def write_raw_shards(folder: Path, counts: tuple[int, ...] = (500, 400, 300, 200)) -> None:
    """train-*.tar, and with the last count val-0.tar."""
    from examples.shapes import HEIGHT, WIDTH, draw_scene

    rng = np.random.default_rng(0)
    names = [*(f"train-{number}" for number in range(len(counts) - 1)), "val-0"]
    for name, count in zip(names, counts, strict=True):
        with tarfile.open(folder / f"{name}.tar", "w", format=tarfile.USTAR_FORMAT) as shard:
            for index in range(count):
                jpeg, corners, classes = draw_scene(rng, 4 if index % 20 else 0, (26, 60))
                boxes, labels = np.zeros((ROWS, 4), "<f4"), np.zeros(ROWS, "<i4")
                boxes[: len(corners)] = np.reshape(corners, (-1, 4)) / (WIDTH, HEIGHT, WIDTH, HEIGHT)
                boxes[:, 2:] -= boxes[:, :2]
                labels[: len(classes)] = classes
                for extension, data in (("jpg", jpeg), ("bboxes", bytes(boxes)), ("labels", bytes(labels))):
                    member = tarfile.TarInfo(f"{name}-{index:04d}.{extension}")
                    member.size = len(data)
                    shard.addfile(member, io.BytesIO(data))


class CLI(LightningCLI):
    def before_instantiate_classes(self) -> None:
        if str(SHAPES) in str(self.config):
            from examples.shapes import write_once

            write_once(SHAPES, write_raw_shards)

    def after_fit(self) -> None:
        if "val_map_50" in self.trainer.callback_metrics:
            self.trainer.print(
                f"Validation mAP at IoU 0.5: {self.trainer.callback_metrics['val_map_50']:.3f}"
            )


def main(args: list[str] | None = None) -> LightningCLI:
    return CLI(pl.LightningModule, fd.DataModule, subclass_mode_model=True, args=args)


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))  # for the configs' `examples.` class paths
    main()
