"""Targets lie on their objects in a photo with any EXIF orientation, or the photo is refused."""

import io
import json

import numpy as np
import pytest
from PIL import Image, ImageOps
from torchvision.transforms import v2

import flash_data as fd
from flash_data.vision import Coco, Detection, Segmentation, Voc
from tests.support.shards import write_samples
from tests.vision.pictures import encode, turned
from tests.vision.test_annotated_sources import write


def drawn_on(upright, orientation, kind="JPEG"):
    """A photo of a white square, and the mask that someone drew who saw it upright, or as it is stored."""
    pixels = np.zeros((32, 48, 3), np.uint8)
    pixels[:8, 8:16] = 255
    data = encode(Image.fromarray(pixels), kind, exif=turned(orientation))
    seen = Image.open(io.BytesIO(data))
    seen = ImageOps.exif_transpose(seen) if upright else seen
    return data, Image.fromarray((np.asarray(seen)[:, :, 0] > 128).astype(np.uint8))


def coco(root, data, mask, states_size=True, **options):
    left, top, right, bottom = mask.getbbox()
    image = {"id": 1, "file_name": "a.jpg"}
    image |= {"width": mask.width, "height": mask.height} if states_size else {}
    box = {"image_id": 1, "category_id": 1, "bbox": [left, top, right - left, bottom - top]}
    write(root, {"a.jpg": data, "a.json": json.dumps({"images": [image], "annotations": [box]})})
    return Coco(root, root / "a.json", **options)


def coco_without_sizes(root, data, mask, **options):
    return coco(root, data, mask, False, **options)


def voc(root, data, mask, **options):
    left, top, right, bottom = mask.getbbox()
    xml = f"""<annotation><size><width>{mask.width}</width><height>{mask.height}</height></size>
    <object><name>dog</name><bndbox><xmin>{left + 1}</xmin><ymin>{top + 1}</ymin>
    <xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object></annotation>"""
    return Voc(write(root, {"a.jpg": data, "a.xml": xml}), **options)


def voc_maps(root, data, mask, **options):
    write(root, {"JPEGImages/a.jpg": data, "SegmentationClass/a.png": mask})
    return Voc(root, segmentation=True, **options)


def shard(root, data, mask, **options):
    sample = {"jpg": data, "json": {"boxes": [mask.getbbox()], "labels": [1]}}
    return fd.WebDataset(write_samples(root / "a.tar", [sample]), **options)


def shard_maps(root, data, mask, **options):
    sample = {"jpg": data, "mask.png": encode(mask, "PNG")}
    return fd.WebDataset(write_samples(root / "a.tar", [sample]), **options)


def listed(root, data, mask, **options):
    return fd.as_source(
        [{"image": fd.EncodedImage(data, **options), "boxes": [mask.getbbox()], "labels": [1]}]
    )


def mapped(*arguments, **options):
    return listed(*arguments, **options).map(v2.Pad(2))


def cached(*arguments, **options):
    return listed(*arguments, **options).cache()


def is_on_its_object(source, has_maps=False):
    task = Segmentation(None) if has_maps else Detection(None)
    (image,), (target,) = next(iter(fd.Loader(source, task=task, train=False, num_workers=0, device="cpu")))
    if has_maps:
        return image[:, target == 1].mean() > 0.9
    left, top, right, bottom = target["boxes"][0].int().tolist()
    return image[:, top:bottom, left:right].mean() > 0.9


@pytest.mark.parametrize("upright", [False, True])
@pytest.mark.parametrize(
    "make", [coco, coco_without_sizes, voc, voc_maps, shard, shard_maps, listed, mapped, cached]
)
def test_targets_are_on_their_objects_or_refused(tmp_path, make, upright):
    has_maps = make in (voc_maps, shard_maps)
    for orientation in range(1, 9):
        given = tmp_path, *drawn_on(upright, orientation)
        assert is_on_its_object(make(*given, exif=upright), has_maps)
        if orientation == 1 or (orientation > 4 and make in (coco, voc, voc_maps)):  # the size tells
            assert is_on_its_object(make(*given), has_maps)
        else:
            with pytest.raises(fd.DataError, match=r"exif=True.*exif=False"):
                is_on_its_object(make(*given), has_maps)


@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
def test_other_formats_are_refused_too(tmp_path, kind):
    with pytest.raises(fd.DataError, match="EXIF"):
        is_on_its_object(coco(tmp_path, *drawn_on(True, 3, kind)))


@pytest.mark.parametrize("upright", [False, True])
def test_the_wrong_exif_argument_is_told_by_the_size(tmp_path, upright):
    with pytest.raises(fd.DataError, match=f"pass exif={upright}"):
        coco(tmp_path, *drawn_on(upright, 6), exif=not upright)[0]


@pytest.mark.parametrize("upright", [False, True])
def test_a_pack_keeps_what_its_source_has_said(tmp_path, upright):
    source = coco(tmp_path, *drawn_on(upright, 3), exif=upright)
    fd.pack.DatasetWriter(tmp_path / "out.pack", num_workers=0).from_source(source)
    assert is_on_its_object(tmp_path / "out.pack")


def test_a_photo_without_objects_is_not_refused():
    sample = {"image": fd.EncodedImage(drawn_on(True, 3)[0]), "boxes": [], "labels": []}
    assert next(iter(fd.Loader([sample], task=Detection(8), num_workers=0, device="cpu")))
