"""Images and COCO exports as other tools save them."""

import io
import json
import struct

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin

import flash_data as fd

FORMATS = [
    "JPEG",
    "MPO",
    "PNG",
    "WEBP",
    "BMP",
    "GIF",
    "TIFF",
    "PPM",
    "JPEG2000",
    "TGA",
    "PCX",
    "SGI",
    "DDS",
    "QOI",
    "IM",
]


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def ramp(mode, size):
    levels = np.broadcast_to(np.linspace(0, 1, size[0]), size[::-1])
    if mode in ("I;16", "I", "F"):
        return Image.fromarray(
            (levels * (1 if mode == "F" else 65535)).astype({"I": "i4", "F": "f4"}.get(mode, "u2"))
        )
    return Image.fromarray((levels * 255).astype(np.uint8)).convert("RGB").convert(mode)


def rows_from_every_task(data, sizes=(8, 100)):
    """The middle row's grey levels, as each Task gives them."""
    sample = {"image": fd.EncodedImage(data), "label": 0, "boxes": [], "labels": []}
    tasks = [fd.vision.Classification(size, crop=False) for size in sizes]
    for task in [*tasks, fd.vision.Detection(20), fd.vision.Classification(None, max_side=16)]:
        batch = next(iter(fd.Loader([sample], train=False, task=task, num_workers=0)))
        image = batch[0][0]
        yield image[:, image.shape[1] // 2].float().mean(0)


@pytest.mark.parametrize("format", FORMATS)
def test_whatever_pillow_reads_keeps_its_contrast(format):
    tried = 0
    for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "YCbCr", "LAB", "I;16", "I", "F"):
        for size in ((257, 33), (601, 1)):
            try:
                data = saved(ramp(mode, size), format)
                Image.open(io.BytesIO(data)).load()
            except (OSError, ValueError, KeyError, DeprecationWarning):
                continue
            if format in ("GIF", "WEBP") and mode in ("I;16", "I", "F"):  # Pillow clips them as it writes
                continue
            tried += 1
            for row in rows_from_every_task(data):
                quarter = len(row) // 4
                assert row[:quarter].mean() < 80 and row[-quarter:].mean() > 175, (mode, size)
    assert tried


def tiff(data, width, bits, sample_format, channels=1):
    tags = {
        256: width,
        257: 1,
        258: bits,
        259: 1,
        262: min(channels, 2),
        273: 8,
        277: channels,
        278: 1,
        279: len(data),
        339: sample_format,
    }
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    return (
        b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)
    )


def test_deep_grey_is_scaled_by_its_range():
    twelve = tiff(bytes.fromhex("000800fff000"), 4, 12, 1)
    small = tiff(np.array([0, 128, 255, 0], "<i4").tobytes(), 4, 32, 2)
    floats = tiff(np.array([0, 128, 255, 0], "<f4").tobytes(), 4, 32, 3)
    assert [fd.EncodedImage(data).decode()[0, 0].tolist() for data in (twelve, small, floats)] == [
        [0, 128, 255, 0]
    ] * 3


@pytest.mark.parametrize(
    "data",
    [
        tiff(np.array([-1000, 3000], "<i2").tobytes(), 2, 16, 2),
        tiff(np.array([0, 4000.5], "<f4").tobytes(), 2, 32, 3),
        tiff(np.array([0, np.nan], "<f4").tobytes(), 2, 32, 3),
        tiff(bytes(24), 2, 32, 3, channels=3),
        b"\0\0\0\x18ftypheic" + bytes(40),
        b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n",
    ],
)
def test_a_sound_image_that_cannot_be_read_is_not_called_damaged(data):
    with pytest.raises(fd.DataError, match=r"^(?!.*damaged).*not supported"):
        fd.EncodedImage(data).decode()


def test_stray_bytes_and_large_metadata_do_no_harm():
    jpeg, text = saved(ramp("RGB", (64, 48)), "JPEG"), PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "x" * 2_000_000, zip=True)
    files = [
        jpeg.replace(b"\xff\xdb", stray + b"\xff\xdb", 1)
        for stray in (b"\xff\0\xff\0", b"\0\0\0", b"\xff\xff")
    ]
    files += [
        saved(ramp("RGB", (64, 48)), "PNG", **how)
        for how in ({"pnginfo": text}, {"icc_profile": bytes(2_000_000)})
    ]
    for data in files:
        for row, expected in zip(rows_from_every_task(data), rows_from_every_task(jpeg), strict=True):
            assert torch.allclose(row, expected, atol=3)


def export(root, images, annotations, file_name="a.jpg", **extra):
    for path in (root / images / "a.jpg", root / annotations):
        path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (32, 24)).save(root / images / "a.jpg")
    box = {"id": 1, "image_id": "1", "category_id": 1, "bbox": [1, 2, 3, 4], **extra}
    picture = {"id": 1, "file_name": file_name, "width": 32, "height": 24}
    (root / annotations).write_text(json.dumps({"info": {}, "images": [picture], "annotations": [box]}))
    return root


@pytest.mark.parametrize(
    ("images", "annotations", "file_name"),
    [
        ("images/Train", "annotations/instances_Train.json", "a.jpg"),
        ("images", "annotations/instances_default.json", "a.jpg"),
        ("images", "result.json", "..\\..\\media\\upload\\5\\a.jpg"),
        ("images", "result.json", "/data/upload/5/a.jpg"),
        ("images", "result.json", "images/a.jpg"),
        ("images", "result.json", "/data/local-files/?d=a.jpg"),
        ("images/default", "annotations/person_keypoints_default.json", "a.jpg"),
        ("", "_annotations.coco.json", "a.jpg"),
        ("", "via_project_1Jan2026_coco.json", "a.jpg"),
        ("images", "via_export_coco.json", "a.jpg"),
        ("images", "annotations.json", "images/a.jpg"),
    ],
)
def test_an_export_opens_by_its_folder(tmp_path, images, annotations, file_name):
    source = fd.as_source(export(tmp_path, images, annotations, file_name, area=float("nan")))
    assert source[0]["boxes"].tolist() == [[1, 2, 4, 6]]


def test_real_boxes_are_those_of_pycocotools_and_train_torchvisions_detector(real_data):
    from pycocotools.coco import COCO
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    source = fd.as_source(real_data / "coco-mini" / "train2017")
    reference = COCO(source.annotations)
    for sample in source:
        boxes = np.array([entry["bbox"] for entry in reference.imgToAnns[sample["image_id"]]]).reshape(-1, 4)
        assert np.allclose(sample["boxes"], np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]), atol=1e-3)
    images, targets = next(iter(fd.Loader(source, 2, task=fd.vision.Detection(320), device="cpu")))
    assert sum(ssdlite320_mobilenet_v3_large(weights_backbone=None)(images, targets).values()).isfinite()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_text_is_not_called_damaged(tmp_path, encoding):
    (tmp_path / "file").write_text("a.tar\n" * 200, encoding)
    with pytest.raises(fd.DataError, match=r"^(?!.*copy or write).* text"):
        list(fd.WebDataset(tmp_path / "file"))


def test_server_paths_among_plain_ones_and_regions_without_a_class(tmp_path):
    root = export(tmp_path, "images", "result.json", "images/a.jpg", category_id=None)
    document = json.loads((root / "result.json").read_text())
    document["images"].append({"id": 2, "file_name": "/data/upload/1/b.png"})
    (root / "result.json").write_text(json.dumps(document))
    Image.new("RGB", (5, 5)).save(root / "images/b.png")
    assert [(s["image"].width, s["labels"].tolist()) for s in fd.as_source(root)] == [(32, [0]), (5, [])]


def test_a_folder_of_rarer_formats_is_read_whole(tmp_path):
    (tmp_path / "a").mkdir()
    for suffix in ("png", "tga", "pnm", "pcx", "j2k", "dib", "sgi"):
        Image.new("RGB", (8, 8), (9, 9, 9)).save(tmp_path / "a" / f"0.{suffix}")
    assert [sample["image"].decode().unique().tolist() for sample in fd.as_source(tmp_path)] == [[9]] * 7
