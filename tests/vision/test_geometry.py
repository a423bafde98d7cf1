import numpy as np
import pytest

from flash_data.codecs import images
from flash_data.vision import geometry

pytestmark = pytest.mark.skipif(images.fast_path() is not None, reason=str(images.fast_path()))


def everything():
    rng, count = np.random.default_rng(0), 3000
    sizes = np.where(
        rng.random((count, 2)) < 0.1, rng.integers(1, 5, (count, 2)), rng.integers(5, 900, (count, 2))
    )
    seeds, counts = rng.integers(0, 2**64, count, np.uint64), rng.integers(0, 6, count)
    corners = np.sort(rng.uniform(-0.2, 1.2, (counts.sum(), 2, 2)), 1) * sizes.repeat(counts, 0)[:, None]
    boxes = corners.reshape(-1, 4).astype(np.float32)
    clipped, states = geometry.clip_boxes(boxes, counts, sizes)
    plans = images.whole(sizes, (120, 90))
    plans[:, :4], plans[:, images.FLIP] = (
        geometry.iou_crops(sizes, seeds, clipped, counts),
        geometry.flips(seeds),
    )
    geometry.letterbox(plans, (120, 90), centred=True)
    bad = np.float32([[0, 0, np.inf, 1], [0, np.nan, 1, 1], [2, 0, 1, 1], [1, 1, 1, 2]])
    return [
        clipped,
        states,
        plans,
        *geometry.move_boxes(clipped, counts, plans),
        geometry.to_source(plans),
        geometry.colors(seeds, (0.4, 0.3, 0.2, 0.1)),
        geometry.resized_crops(sizes, seeds, (0.08, 1), (0.5, 4 / 3)),
        geometry.clip_boxes(bad, np.array([4]), np.array([[9, 9]]))[1],
    ]


def test_c_and_numpy_agree(monkeypatch):
    assert geometry._native is not None
    in_c = everything()
    monkeypatch.setattr(geometry, "_native", None)
    for found, expected in zip(in_c, everything(), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6, strict=True)
    assert in_c[-1].tolist() == [-1, -1, -1, 0]


@pytest.mark.parametrize("counts", [[3], [1], [-1], [1, 1]])
def test_counts_that_do_not_match_are_refused(counts):
    with pytest.raises(ValueError, match="do not match"):
        geometry.clip_boxes(np.zeros((2, 4), np.float32), np.array(counts), np.array([[9, 9]]))
