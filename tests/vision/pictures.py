"""Small images for the tests. Nothing here imports torch, so the fuzzer starts quickly."""

import io

import numpy as np
from PIL import Image

COLORS = [(250, 30, 30), (30, 250, 30), (30, 30, 250)]


def photo(width=160, height=120, seed=0):
    """Blotches at several scales and a little noise, which is roughly a photo's spectrum."""
    rng = np.random.default_rng(seed)
    total = rng.normal(128, 4, (height, width, 3))
    for cells, strength in ((3, 0.6), (12, 0.3), (48, 0.2)):
        coarse = Image.fromarray(rng.integers(0, 256, (cells, cells, 3), np.uint8))
        total += strength * (np.asarray(coarse.resize((width, height), Image.BICUBIC)) - 128.0)
    return Image.fromarray(total.clip(0, 255).astype(np.uint8))


def encode(image, format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def by_pillow(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def difference(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float))


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def scene(seed):
    """Up to three rectangles on black, each in its own third, coloured by its label."""
    rng = np.random.default_rng(seed)
    width, height = 3 * int(rng.integers(40, 70)), int(rng.integers(90, 200))
    pixels, boxes, labels = np.zeros((height, width, 3), np.uint8), [], []
    for third, label in enumerate(rng.permutation(3)[: seed % 4].tolist()):
        left, top = third * width // 3 + int(rng.integers(2, 8)), int(rng.integers(height // 2))
        right, bottom = left + int(rng.integers(20, 30)), top + int(rng.integers(20, height // 2))
        pixels[top:bottom, left:right] = COLORS[label]
        boxes.append([left, top, right, bottom])
        labels.append(label)
    return Image.fromarray(pixels), boxes, labels
