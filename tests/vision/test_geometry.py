from dataclasses import replace

import numpy as np
import pytest

from flash_data.augment import box_ops, choice, color, geometry
from flash_data.codecs import images
from flash_data.core import columns, placement

pytestmark = pytest.mark.skipif(images.fast_path() is not None, reason=str(images.fast_path()))


def everything():
    rng, count = np.random.default_rng(0), 3000
    sizes = np.where(
        rng.random((count, 2)) < 0.1, rng.integers(1, 5, (count, 2)), rng.integers(5, 900, (count, 2))
    )
    seeds, counts = rng.integers(0, 2**64, count, np.uint64), rng.integers(0, 6, count)
    corners = np.sort(rng.uniform(0, 1, (counts.sum(), 2, 2)), 1) * sizes.repeat(counts, 0)[:, None]
    boxes = columns.Boxes(corners.reshape(-1, 4).astype(np.float32), columns.offsets_of(counts))
    placed = placement.Placement.whole(sizes).cropped(sizes * rng.uniform(-0.5, 0.5, (count, 2)), sizes)
    placed = placed.resized(sizes[::-1]).flipped(counts > 2).flipped(counts % 2 == 0, 1)
    return [
        boxes.moved(placed).values,
        replace(boxes, need_centres=False).moved(placed).values,
        columns.Origin(np.hstack([sizes / 7, np.where(sizes < 5, np.inf, 0.3)]), None).moved(placed).mapping,
        choice.uniforms(seeds, 3),
        placed.plans(),
        placed.sampled().plans(),
        placed.sampled().sampling,
        box_ops.iou_crops(sizes, seeds, boxes.values, counts, box_ops.SSD_RULE),
        color.colors(seeds, (0.4, 0.3, 0.2, 0.1)),
        geometry.resized_crops(sizes, seeds, (0.08, 1), (0.5, 4 / 3)),
    ]


def test_c_and_numpy_agree(monkeypatch):
    assert geometry.native is not None
    in_c = everything()
    for module in (choice, geometry, columns, placement):
        monkeypatch.setattr(module, "native", None)
    for found, expected in zip(in_c, everything(), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6, strict=True)


@pytest.mark.parametrize("counts", [[3], [1], [-1], [1, 1]])
def test_counts_that_do_not_match_are_refused(counts):
    with pytest.raises(ValueError, match="do not match"):
        box_ops.iou_crops(
            np.array([[9, 9]]), np.zeros(1, np.uint64), np.zeros((2, 4)), np.array(counts), box_ops.SSD_RULE
        )
