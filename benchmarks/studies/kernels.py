"""Our C loops beside OpenCV's, for the operations that both have."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.report import duration
from benchmarks.runner import Runner
from benchmarks.studies.study import Findings, Study

_SIDE, _BATCH, _ROUNDS = 224, 32, 9


def _pairs() -> dict[str, tuple[Any, Callable[[Any], Any]]]:
    import cv2
    import numpy as np
    from torchvision.transforms import v2

    turn, size = cv2.getRotationMatrix2D((_SIDE / 2,) * 2, 27, 1), (_SIDE, _SIDE)
    hues = np.stack([(np.arange(256) + 9) % 180, np.arange(256), np.arange(256)], 1).astype(np.uint8)[None]

    def hue(image: Any) -> Any:
        return cv2.cvtColor(cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2HSV), hues), cv2.COLOR_HSV2RGB)

    def saturation(image: Any) -> Any:
        grey = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
        return cv2.addWeighted(image, 1.3, grey, -0.3, 0)

    def rotation(flags: int) -> Callable[[Any], Any]:
        return lambda image: cv2.warpAffine(image, turn, size, flags=flags)

    modes = v2.InterpolationMode
    return {
        "antialiased resize to 96": (
            v2.Resize(96),
            lambda i: cv2.resize(i, (96, 96), interpolation=cv2.INTER_AREA),
        ),
        "bilinear rotation": (v2.RandomRotation((27, 27), modes.BILINEAR), rotation(cv2.INTER_LINEAR)),
        "bicubic rotation": (v2.RandomRotation((27, 27), modes.BICUBIC), rotation(cv2.INTER_CUBIC)),
        "hue": (v2.ColorJitter(hue=(0.05, 0.05)), hue),
        "saturation": (v2.ColorJitter(saturation=(1.3, 1.3)), saturation),
        "blur of 9 pixels": (v2.GaussianBlur(9, 2), lambda image: cv2.GaussianBlur(image, (9, 9), 2)),
        "equalize": (
            v2.RandomEqualize(1),
            lambda image: cv2.merge(list(map(cv2.equalizeHist, cv2.split(image)))),
        ),
    }


def time_each() -> Iterator[list[list[Any]]]:
    import cv2
    import numpy as np
    from torchvision.transforms import v2

    import flash_data as fd
    from benchmarks.photos import photo

    cv2.setNumThreads(0)
    images = [np.asarray(photo(number, (_SIDE, _SIDE), 0.5)[0]) for number in range(_BATCH)]
    planar = [(np.ascontiguousarray(image.transpose(2, 0, 1)), 0) for image in images]
    seeds, rows = np.arange(_BATCH, dtype=np.uint64), []
    for name, (step, in_opencv) in _pairs().items():
        task = fd.vision.Classification(recipe=[step, v2.PILToTensor()])
        task.training = True
        plan, seconds = task.make_plan(fd.protocol.Setting()), []
        for _ in range(_ROUNDS):
            start = time.thread_time()
            plan.layout(plan.through_ops(planar, seeds))
            between = time.thread_time()
            np.stack([in_opencv(image) for image in images])
            seconds.append((between - start, time.thread_time() - between))
        rows.append([name, *(statistics.median(side) / _BATCH for side in zip(*seconds, strict=True))])
    yield rows


def _measure(runner: Runner) -> Findings:
    with runner.job("kernels", f"{__name__}:time_each", cores=1) as job:
        turn = job.turn(runner.timeout)
    rows = [
        [name, duration(ours), duration(other), f"{other / ours:.2f}x"] for name, ours, other in turn.value
    ]
    return Findings(["operation", "flash_data", "OpenCV", "ratio"], rows, [turn])


STUDY = Study(
    "kernels",
    "Our image operations beside OpenCV's",
    "The time for one image of 224 x 224, from decoded pixels into a batch, on one core. Ours include "
    "drawing the parameters. OpenCV's filters and hues are not torchvision's, so it could not replace ours "
    "where it is faster.",
    _measure,
)
