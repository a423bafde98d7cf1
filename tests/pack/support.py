import io

import numpy as np
import torch
from PIL import Image

from flash_data import pack

FIELDS = {
    "int": pack.IntField(),
    "float": pack.FloatField(),
    "ndarray": pack.NDArrayField("float32", (2, 3)),
    "bytes": pack.BytesField(),
    "json": pack.JSONField(),
    "tensor": pack.TorchTensorField(torch.int16, (2, 2)),
    "raw": pack.RGBImageField("raw"),
    "jpg": pack.RGBImageField("jpg"),
}


def picture(i):
    y, x = np.mgrid[: 16 + i, : 24 + 2 * i]
    return (np.stack([4 * x + i, 6 * y + i, x + y + 10 * i], -1) % 256).astype(np.uint8)


def encoded(pixels, kind="JPEG", **options):
    buffer = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(buffer, kind, **options)
    return buffer.getvalue()


def pixels_of(image):
    return image if isinstance(image, np.ndarray) else image.decode().permute(1, 2, 0).numpy()


def assert_near(image, expected):
    assert pixels_of(image).shape == expected.shape
    assert np.abs(pixels_of(image).astype(int) - expected).mean() < 4


def every_field(i):
    """Sample `i` of the file that FFCV wrote."""
    return {
        "int": 7 * i - 3,
        "float": i / 4,
        "ndarray": np.arange(6, dtype=np.float32).reshape(2, 3) + i,
        "bytes": bytes(range(i + 1)),
        "json": {"id": i},
        "tensor": torch.arange(4, dtype=torch.int16).reshape(2, 2) * i,
        "raw": picture(i),
        "jpg": picture(i),
    }


def assert_every_field(source, count):
    from tests.cache.support import assert_same

    assert len(source) == count
    for i, sample in enumerate(source):
        expected = every_field(i)
        assert_near(sample.pop("jpg"), expected.pop("jpg"))
        assert sample.pop("json")["id"] == expected.pop("json")["id"]
        assert_same(dict(sorted(sample.items())), dict(sorted(expected.items())))


def write(path, samples, fields=None, num_workers=0, **options):
    count = pack.DatasetWriter(path, fields, num_workers, progress=False, **options).from_source(samples)
    source = pack.Packed(path)
    assert count == len(source)
    return source
