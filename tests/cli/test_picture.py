"""The generic drawing of a batch, checked by its pixels."""

import collections

import numpy as np
import pytest
import torch
from PIL import Image

import flash_data as fd
from flash_data.lightning.preview import picture

GREEN = (0, 200, 0)


def draw(batch, classes=None):
    return np.asarray(picture(fd.Task().make_chain(), batch, classes))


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
    assert green_share(draw(batch)) > 0.4


def test_box_formats_draw_the_same_rectangle():
    def tile(boxes):
        batch = {"images": green(1, 3, 100, 200), "boxes": torch.tensor([boxes])}
        return draw(batch)[34 : 34 + 112, 8 : 8 + 224]

    pixels = tile([[100.0, 50, 150, 75]])
    rows, columns = np.nonzero((pixels != GREEN).any(2))
    assert (columns.min(), rows.min(), columns.max(), rows.max()) == (112, 56, 168, 84)
    assert np.array_equal(tile([[0.5, 0.5, 0.25, 0.25], [0, 0, 0, 0]]), pixels)


def test_class_names_are_written():
    batch = green(2, 3, 32, 32), torch.tensor([0, 1])
    assert not np.array_equal(draw(batch, ["cat", "dog"]), draw(batch))


def test_sequences_become_curves():
    curves = draw({"action": torch.linspace(0, 1, 24).reshape(2, 6, 2)})
    assert (curves == (0xE6, 0x19, 0x4B)).all(2).sum() > 200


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


def test_the_tasks_own_drawing_wins():
    own = Image.new("RGB", (3, 3))

    class Drawn(fd.protocol.Chain):
        def draw(self, batch, classes):
            return own

    assert picture(Drawn(fd.Task()), torch.zeros(2), None) is own
