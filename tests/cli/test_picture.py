"""The generic drawing of a batch, checked by its pixels."""

import collections

import numpy as np
import pytest
import torch

from flash_data.preview.drawing import color_of
from flash_data.preview.generic import draw_batch

GREEN = (0, 200, 0)


def draw(batch, classes=None):
    return np.asarray(draw_batch(batch, classes))


def green(*shape):
    return torch.tensor(GREEN, dtype=torch.uint8)[:, None, None].expand(*shape).clone()


def green_share(pixels):
    return (pixels == GREEN).all(2).mean()


@pytest.mark.parametrize(
    "batch",
    [
        [green(4, 3, 32, 32), torch.arange(4)],
        {"image": green(4, 3, 32, 32).permute(0, 2, 3, 1)},
        {"inputs": {"clip": green(2, 4, 3, 32, 32)}},
        ([green(3, 32, 30 + i) for i in range(4)], [{"id": i} for i in range(4)]),
        [(green(3, 32, 32), i) for i in range(4)],
        green(4, 3, 32, 32) / 255,
    ],
)
def test_images_are_found_in_any_layout(batch):
    assert green_share(draw(batch)) > 0.25


def test_box_formats_draw_the_same_rectangle():
    def tile(boxes):
        batch = {"images": green(1, 3, 100, 200), "boxes": torch.tensor([boxes])}
        return draw(batch)[22 + 32 : 22 + 128, 4 : 4 + 256]  # below the caption

    pixels = tile([[100.0, 50, 150, 75]])
    rows, columns = np.nonzero((pixels != GREEN).any(2))
    assert (columns.min(), columns.max(), 32 + rows.max()) == (128, 192, 96)
    assert np.array_equal(tile([[0.5, 0.5, 0.25, 0.25], [0, 0, 0, 0]]), pixels)


def test_class_names_are_written():
    batch = green(2, 3, 32, 32), torch.tensor([0, 1])
    assert not np.array_equal(draw(batch, ["cat", "dog"]), draw(batch))


def test_sequences_become_curves():
    curves = draw({"action": torch.linspace(0, 1, 24).reshape(2, 6, 2)})
    assert (curves == color_of(0, 0.75)).all(2).sum() > 200


@pytest.mark.parametrize(
    "batch",
    [
        None,
        [],
        {},
        ["some", "text\nin two lines"],
        {"x": torch.full((3, 5), torch.nan), "empty": torch.zeros(3, 0, 4), "n": 3, "z": torch.tensor(1j)},
        {"half": torch.ones(2, 3, 8, 8, dtype=torch.bfloat16), "flags": torch.ones(2, 30, 30, dtype=bool)},
        collections.namedtuple("Batch", "a b")(np.array(["x", "y"]), object()),
    ],
)
def test_anything_else_gets_a_table(batch):
    assert (draw(batch) < 100).any()
