"""A photo is the same way up in every source and stage, and its targets lie on it, or it is refused."""

import functools
import io
import itertools
import json
import pickle
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from PIL import Image, ImageOps, PngImagePlugin
from torchvision.transforms import v2

import flash_data as fd
from flash_data.cli.main import main
from flash_data.codecs import images
from flash_data.pack import DatasetWriter, RGBImageField
from flash_data.vision import Classification, Coco, Detection, ImageFolder, Paired, Segmentation, Voc, Yolo
from tests.foreign.support import write_mds, write_tfrecord
from tests.foreign.test_tfrecord import example, write_records
from tests.support.shards import write_samples
from tests.vision.pictures import encode, photo, turned
from tests.vision.test_annotated_sources import write

KINDS = {"jpg": "JPEG", "png": "PNG", "webp": "WEBP", "tif": "TIFF"}
ORIENTATIONS = range(1, 9)
CASES = list(itertools.product(KINDS, ORIENTATIONS))
# Each orientation once, and each kind of file with and without a swap of the axes.
MIXED = list(zip(itertools.cycle(KINDS), (3, 4, 1, 2, 6, 5, 8, 7)))
REFUSAL = r"exif=True.*exif=False"


@pytest.fixture(params=["c", "pillow"])
def decoder(request, monkeypatch):
    if request.param == "pillow":
        monkeypatch.setattr(images, "_native", None)
        monkeypatch.setattr(images, "_why_not", "a test has hidden it")


def saved(image, extension, orientation):
    options = {"jpg": {"quality": 95}, "webp": {"lossless": True}}.get(extension, {})
    return encode(image, KINDS[extension], exif=turned(orientation), **options)


def upright(data):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))


@functools.cache
def square(extension, orientation):
    """The file of a white square near a corner."""
    pixels = np.zeros((32, 48, 3), np.uint8)
    pixels[:8, 8:16] = 255
    return saved(Image.fromarray(pixels), extension, orientation)


@functools.cache
def seen(extension, orientation, exif):
    """Where the square is, on the upright photo or on the stored pixels."""
    return upright(square(extension, 1 if exif is False else orientation))[:, :, 0] > 128


def shows(image, expected):
    levels = np.asarray(image, float)
    levels = levels[0] if len(levels) == 3 else levels[:, :, 0]
    return np.array_equal(levels > levels.max() / 2, expected)


def loaded(source, task, train=False, **options):
    options |= {"shuffle": False, "num_workers": 0, "device": "cpu"}
    with fd.Loader(source, 1, task=task, train=train, **options) as loader:
        return [list(loader) for _ in range(2 if options.get("cache") else 1)][-1]


# Decoding.


@pytest.mark.parametrize("extension", KINDS)
def test_decoding_gives_pillows_pixels(decoder, extension):
    picture = photo(53, 37)
    for orientation, exif in itertools.product(ORIENTATIONS, (None, True, False)):
        image = fd.EncodedImage(saved(picture, extension, orientation), exif=exif)
        expected = upright(saved(picture, extension, 1 if exif is False else orientation))
        assert (image.height, image.width) == expected.shape[:2]
        for mode in ("rgb", "raw"):
            assert np.array_equal(pickle.loads(pickle.dumps(image)).decode(mode).permute(1, 2, 0), expected)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("shrink", [1, 5, 9, 18])
def test_crops_of_a_jpeg_that_is_shrunk_as_it_is_decoded(decoder, shrink, progressive):
    """Its sides are no multiples of the scale, so mirroring moves the grid of the shrunk pixels."""
    down, across = np.indices((201, 233))
    waves = np.stack([np.sin(across / 14), np.sin(down / 14), np.sin((across + down) / 20)], 2)
    picture = Image.fromarray((128 + 120 * waves).astype(np.uint8))
    boxes, side = [(0, 0, 180, 180), (20.5, 21, 200.5, 201)], 180 // shrink
    plans = np.array([[*box, 0, 0, side, side, 0] for box in boxes])
    for orientation in ORIENTATIONS:
        data = encode(picture, exif=turned(orientation), quality=95, progressive=progressive)
        expected = [Image.fromarray(upright(data)).resize((side, side), Image.BILINEAR, box) for box in boxes]
        for copies in (1, 2):  # one decode for both crops, and one for each
            out = np.empty((2, 3, side, side), np.uint8)
            images.render([images.turned(data, orientation)] * copies, plans, out)
            assert abs(out.transpose(0, 2, 3, 1) - np.array(expected, float)).mean() < 2


def test_a_turned_jpeg_needs_no_pillow(monkeypatch):
    files = [fd.EncodedImage(square("jpg", orientation)) for orientation in ORIENTATIONS]
    monkeypatch.delattr(Image, "open")
    assert len(loaded([(file, 0) for file in files], Classification(16), train=True)) == 8


def other_ways_to_say_it():
    picture, xmp = photo(24, 16), b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
    little, large = turned(6), turned(1)
    little.endian = "<"
    large[0x010E] = "\x01\x12\0\x03\0\0\0\x01\0\x06" * 3000  # a description that looks like the entry
    as_long = b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, 0x0112, 4, 1, 6, 0)
    jpeg, png, chunk = encode(picture, exif=little), encode(picture, "PNG"), b"eXIf" + little.tobytes()[6:]
    chunk = (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    as_xmp, as_text = PngImagePlugin.PngInfo(), PngImagePlugin.PngInfo()
    as_xmp.add_itxt("XML:com.adobe.xmp", xmp.decode())
    as_text.add_text("Raw profile type exif", f"\nexif\n32\n{little.tobytes().hex()}\n", zip=True)

    def with_segment(marker, body):
        return b"\xff\xd8\xff" + marker + (len(body) + 2).to_bytes(2) + body

    xmp_start = with_segment(b"\xe1", b"http://ns.adobe.com/xap/1.0/\0" + xmp)
    return {
        "little-endian": jpeg,
        "after a long profile": with_segment(b"\xe2", bytes(60_000)) + jpeg[2:],
        "after stray bytes": with_segment(b"\xfe", b"note") + b"\0\0" + jpeg[2:],
        "as a long number": encode(picture, exif=as_long),
        "none, in a large block": encode(picture, exif=large),
        "out of range": encode(picture, exif=turned(9)),
        "XMP": xmp_start + encode(picture)[2:],
        "XMP, against EXIF": xmp_start + encode(picture, exif=turned(3))[2:],
        "grey": encode(picture.convert("L"), exif=little),
        "CMYK": encode(picture.convert("CMYK"), exif=little),
        "PNG, after the pixels": png[:-12] + chunk + png[-12:],
        "PNG with XMP": encode(picture, "PNG", pnginfo=as_xmp),
        "PNG from ImageMagick": encode(picture, "PNG", pnginfo=as_text),
        "lossy WebP": encode(picture, "WEBP", exif=little),
        "big-endian TIFF": encode(Image.new("I;16B", picture.size), "TIFF", exif=turned(6)),
        "BigTIFF": encode(picture, "TIFF", exif=turned(6), big_tiff=True),
        "compressed TIFF": encode(picture, "TIFF", exif=turned(6), compression="tiff_lzw"),
    }


def test_other_ways_to_state_an_orientation(decoder, tmp_path):
    files = other_ways_to_say_it()
    for name, data in files.items():
        assert np.array_equal(fd.EncodedImage(data).decode().permute(1, 2, 0), upright(data)), name
    stored = [fd.EncodedImage(data, exif=False) for data in files.values()]
    DatasetWriter(tmp_path / "a.tar", num_workers=0).from_source(fd.as_source(stored))
    for image, sample in zip(stored, fd.WebDataset(tmp_path / "a.tar"), strict=True):
        (written,) = (value for value in sample.values() if isinstance(value, fd.EncodedImage))
        assert image.decode().shape == (3, 16, 24) and torch.equal(written.decode(), image.decode())


# Photos without targets. Each of these gives a source of all CASES, or of those that it can hold.


def folder(root):
    return write(root / "in", {f"a/{at:02}.{case[0]}": square(*case) for at, case in enumerate(CASES)})


def pattern(root):
    return f"{folder(root)}/a/*.*"


def image_list(root):
    names = sorted(str(file) for file in folder(root).glob("a/*"))
    return fd.vision.ImageList(pa.table({"path": names, "label": ["a"] * len(names)}))


def tar(root):
    return write_samples(root / "a.tar", [{f"image.{case[0]}": square(*case), "cls": 0} for case in CASES])


def mds(root):
    return write_mds(root / "mds", [len(CASES)], lambda n: square(*CASES[n]))


def tfrecord(root):
    return write_tfrecord(root / "records", [len(CASES)], lambda n: square(*CASES[n]))


def parquet(root):
    rows = [{"image": {"bytes": square(*case), "path": None}, "label": 0} for case in CASES]
    pq.write_table(pa.Table.from_pylist(rows), root / "a.parquet")
    return root / "a.parquet"


def pairs(root):
    return [(fd.EncodedImage(square(*case)), 0) for case in CASES]


def mix(root):
    return fd.Mix([fd.as_source(pairs(root)[:16]), fd.as_source(pairs(root)[16:])])


def pack(root):
    DatasetWriter(root / "pack", num_workers=0).from_source(ImageFolder(folder(root)))
    return root / "pack"


def photo_in(value):
    """Of a sample or of a batch of one."""
    if isinstance(value, dict):
        names = ("image", "x", "tiff", *KINDS, *(f"image.{extension}" for extension in KINDS))
        return photo_in(next(value[name] for name in names if name in value))
    if isinstance(value, fd.EncodedImage):
        return value.decode()
    return photo_in(value[0]) if isinstance(value, tuple | list) or value.ndim == 4 else value


def wrong_ones(samples, exif):
    found = zip(CASES, samples, strict=True)
    return [case for case, sample in found if not shows(photo_in(sample), seen(*case, exif))]


@pytest.mark.parametrize("exif", [None, False])
@pytest.mark.parametrize("make", [folder, pattern, image_list, tar, mds, tfrecord, parquet, pairs, mix, pack])
def test_every_source_in_every_stage(tmp_path, make, exif):
    given = make(tmp_path)
    assert not wrong_ones(fd.as_source(given, exif=exif), exif)
    whole = Classification(recipe=v2.Identity(), eval_recipe=v2.Identity())
    for task, cache in ((None, None), (whole, None), (whole, "memory")):
        options = {"task": task, "cache": cache, "exif": exif, "shuffle": False, "num_workers": 0}
        is_labelled = make not in (pattern, mds)
        data = fd.DataModule(given, given, predict=given, batch_size=1, **options)
        loaders = [data.train_dataloader(), data.val_dataloader()] if is_labelled or task is None else []
        for loader in [*loaders, data.predict_dataloader()]:
            with loader:
                for _ in range(2 if cache else 1):
                    assert not wrong_ones(loader, exif)


@pytest.mark.parametrize("exif", [None, False])
def test_bytes_and_the_other_tasks(tmp_path, decoder, exif):
    files = [square(*case) for case in CASES]
    assert not wrong_ones(loaded(list(map(fd.EncodedImage, files)), list, exif=exif), exif)
    column = fd.MDS(write_mds(tmp_path, [len(files)], files.__getitem__, encoding="bytes"), exif=exif)
    data = fd.DataModule(predict=column, task=Detection(None), batch_size=1, num_workers=0)
    assert not wrong_ones(data.predict_dataloader(), exif)
    for form in (bytes, lambda data: {"bytes": data, "path": None}):
        samples = [{"image": form(data), "boxes": [], "labels": []} for data in files]
        assert not wrong_ones(loaded(samples, Detection(None), exif=exif), exif)
    samples = [{"image": fd.EncodedImage(data)} for data in files]
    data = fd.DataModule(predict=samples, task=Segmentation(None), batch_size=1, num_workers=0, exif=exif)
    assert not wrong_ones(data.predict_dataloader(), exif)
    assert not wrong_ones(fd.as_source(samples, exif=exif).map(v2.Identity()), exif)


@pytest.mark.parametrize("cache", [None, "memory"])
def test_training_is_as_on_files_that_were_stored_upright(cache):
    picture = photo(331, 250)
    files = [saved(picture, "jpg", orientation) for orientation in ORIENTATIONS]
    views = fd.vision.Views([v2.RandomResizedCrop(96), v2.RandomResizedCrop(80)])
    for task in (Classification(96, color=True), Classification(96, repeats=2), views):
        ours, theirs = (
            loaded([(form(data), 0) for data in files], task, train=True, cache=cache)
            for form in (fd.EncodedImage, upright)
        )
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_cache_changes_no_pixel_of_a_photo_that_is_much_shrunk():
    samples = [(fd.EncodedImage(saved(photo(331, 250), "jpg", turn)), 0) for turn in ORIENTATIONS]
    plain, cached = (loaded(samples, Classification(16), cache=cache) for cache in (None, "memory"))
    torch.testing.assert_close(plain, cached, rtol=0, atol=0)


@pytest.mark.parametrize("exif", [None, False])
def test_dali(tmp_path, exif):
    pytest.importorskip("nvidia.dali")
    source = fd.dali.Images(folder(tmp_path))
    data = fd.DataModule(predict=source, task=Detection(None), batch_size=1, num_workers=0, exif=exif)
    assert not wrong_ones(data.predict_dataloader(), exif)


@pytest.mark.parametrize("exif", [None, True, False])
@pytest.mark.parametrize("output", ["out", "out.tar", "out.beton"])
@pytest.mark.parametrize("mode", ["original", "jpg", "raw"])
def test_what_is_packed_stays_the_same_way_up(tmp_path, mode, output, exif):
    said = [] if exif is None else ["--exif", str(exif)]
    arguments = [str(folder(tmp_path)), "-o", str(tmp_path / output), "--images", mode, "--workers", "1"]
    assert main(["pack", *arguments, *said]) == 0
    assert not wrong_ones(fd.as_source(tmp_path / output), exif)


@pytest.mark.parametrize("exif", [None, False])
def test_a_preview_from_yaml(tmp_path, exif):
    def preview(name, data, **options):
        write(tmp_path / name, {"a/a.png": data})
        config = tmp_path / f"{name}.yaml"
        task = {"class_path": "flash_data.vision.Classification", "init_args": {"size": 16}}
        config.write_text(yaml.safe_dump({"data": {"val": str(tmp_path / name), "task": task, **options}}))
        assert main(["preview", str(config), "-o", str(tmp_path / f"{name}.png")]) == 0
        return np.asarray(Image.open(tmp_path / f"{name}.png"))

    plain = encode(Image.fromarray(upright(square("png", 1 if exif is False else 6))), "PNG")
    assert np.array_equal(preview("turned", square("png", 6), exif=exif), preview("plain", plain))


def test_what_a_source_has_said_comes_first(tmp_path):
    stored = pickle.loads(pickle.dumps(ImageFolder(folder(tmp_path), exif=False)))
    assert not wrong_ones(fd.as_source(stored, exif=True), False)
    assert not wrong_ones(fd.as_source(fd.WebDataset(tar(tmp_path), exif=True), exif=False), True)
    with pytest.raises(TypeError, match="exif must be"):
        fd.as_source(stored, exif="false")


def test_a_pack_of_an_earlier_release_keeps_its_pixels(tmp_path, monkeypatch):
    """It has every file in mode 0, and its targets lie on what Pillow opens, which turns only a TIFF."""
    monkeypatch.setattr("flash_data.pack.fields._kept", lambda image: (0, image.data))
    for case, sample in zip(CASES, fd.as_source(pack(tmp_path)), strict=True):
        assert shows(photo_in(sample), seen(*case, case[0] == "tif"))


# Photos with targets. Each of these gives a source of one, whose object is where `mask` is.


def coco(root, name, data, mask, states_size=True):
    left, top, right, bottom = mask.getbbox()
    image = {"id": 1, "file_name": name}
    image |= {"width": mask.width, "height": mask.height} if states_size else {}
    box = {"image_id": 1, "category_id": 1, "bbox": [left, top, right - left, bottom - top]}
    write(root, {name: data, "a.json": json.dumps({"images": [image], "annotations": [box]})})
    return Coco(root, root / "a.json")


def coco_without_sizes(root, name, data, mask):
    return coco(root, name, data, mask, False)


def voc(root, name, data, mask):
    left, top, right, bottom = mask.getbbox()
    xml = f"""<annotation><size><width>{mask.width}</width><height>{mask.height}</height></size>
    <object><name>dog</name><bndbox><xmin>{left + 1}</xmin><ymin>{top + 1}</ymin>
    <xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object></annotation>"""
    return Voc(write(root, {name: data, "a.xml": xml}))


def yolo(root, name, data, mask):
    low, high = np.reshape(mask.getbbox(), (2, 2)) / mask.size
    line = " ".join(map(str, [0, *(low + high) / 2, *high - low]))
    return Yolo(write(root, {f"images/train/{name}": data, "labels/train/a.txt": line}) / "images/train")


def shard(root, name, data, mask):
    sample = {name[2:]: data, "json": {"boxes": [mask.getbbox()], "labels": [1]}}
    return write_samples(root / "a.tar", [sample])


def records(root, name, data, mask):
    shares = np.divide(mask.getbbox(), mask.size * 2)
    sides = zip(("xmin", "ymin", "xmax", "ymax"), shares, strict=True)
    features = {f"image/object/bbox/{side}": ([share], "float") for side, share in sides}
    features |= {"image/encoded": (data, "byte"), "image/object/class/label": ([1], "int")}
    return write_records(root / "a.tfrecord", [example(**features)])


def table(root, name, data, mask):
    row = {"image": {"bytes": data, "path": name}, "boxes": [mask.getbbox()], "labels": [1]}
    return pa.Table.from_pylist([row])


def listed(root, name, data, mask):
    return [(fd.EncodedImage(data), {"boxes": [mask.getbbox()], "labels": [1]})]


def voc_maps(root, name, data, mask):
    write(root, {f"JPEGImages/{name}": data, "SegmentationClass/a.png": mask})
    return Voc(root, segmentation=True)


def paired_maps(root, name, data, mask):
    write(root, {f"images/{name}": data, "masks/a.png": mask})
    return Paired({"image": root / "images", "mask": root / "masks"}, classes={"object": 1, "rest": 0})


def shard_maps(root, name, data, mask):
    mask = mask if isinstance(mask, bytes) else encode(mask, "PNG")
    return write_samples(root / "a.tar", [{name[2:]: data, "mask.png": mask}])


WITH_BOXES = [coco, coco_without_sizes, voc, yolo, shard, records, table, listed]
WITH_MAPS = [voc_maps, paired_maps, shard_maps]


def drawn(make, root, extension, orientation, on_upright, mask=None):
    root = root / f"{extension}{orientation}"
    root.mkdir()
    mask = mask or Image.fromarray(seen(extension, orientation, on_upright).astype(np.uint8))
    return make(root, f"a.{extension}", square(extension, orientation), mask)


def is_on_its_object(source, make, **options):
    (((image,), (target,)),) = loaded(
        source, (Segmentation if make in WITH_MAPS else Detection)(None), **options
    )
    if make in WITH_MAPS:
        return image[:, target != target[-1, target.shape[1] // 2]].mean() > 0.8
    left, top, right, bottom = target["boxes"][0].round().int().tolist()
    return image[:, top:bottom, left:right].mean() > 0.8


@pytest.mark.parametrize("on_upright", [False, True])
@pytest.mark.parametrize("make", WITH_BOXES + WITH_MAPS)
def test_targets_are_on_their_objects_or_refused(tmp_path, make, on_upright):
    for extension, orientation in CASES if make is coco else MIXED:
        source = drawn(make, tmp_path, extension, orientation, on_upright)
        assert is_on_its_object(source, make, exif=on_upright)
        size_tells = on_upright and orientation > 4 and make in (coco, voc, voc_maps, paired_maps)
        if orientation == 1 or size_tells or (make is yolo and on_upright):
            assert is_on_its_object(source, make)
        elif make is not yolo:
            with pytest.raises(fd.DataError, match=REFUSAL):
                is_on_its_object(source, make)


@pytest.mark.parametrize("make", [shard, table, listed, shard_maps])
def test_every_other_way_to_decode_refuses_too(tmp_path, make):
    source = fd.as_source(drawn(make, tmp_path, "jpg", 3, True))
    task = Segmentation(None) if make in WITH_MAPS else Detection(None)
    writer = DatasetWriter(tmp_path / "out", num_workers=0)
    for way in (
        lambda: loaded(source, None),
        lambda: loaded(source, list),
        lambda: loaded(source.map(v2.Pad(2)), task),
        lambda: loaded(source.cache(), task),
        lambda: loaded(source, task, cache="memory"),
        lambda: list(fd.DataModule(predict=source, task=task, num_workers=0).predict_dataloader()),
        lambda: writer.from_source(source),
    ):
        with pytest.raises(fd.DataError, match=REFUSAL):
            way()


def test_shares_of_a_photo_become_pixels_only_once_it_is_known_which_way_up_it_is():
    samples = [{"image": fd.EncodedImage(square("jpg", 6)), "box": [[0, 0, 1, 1]], "kind": [1]}]
    read = fd.vision.ReadBoxes("box", "kind", format="xyxy", normalized=True)
    with pytest.raises(fd.DataError, match=REFUSAL):
        fd.as_source(samples).map(read)[0]
    assert fd.as_source(samples, exif=False).map(read)[0]["boxes"].tolist() == [[0, 0, 48, 32]]


@pytest.mark.parametrize("make", WITH_MAPS)
@pytest.mark.parametrize("photo_is_turned", [False, True])
def test_a_label_map_with_an_orientation_of_its_own(tmp_path, make, photo_is_turned):
    stored = Image.fromarray(seen("jpg", 1, False).astype(np.uint8))
    for own in ORIENTATIONS[1:]:
        (tmp_path / str(own)).mkdir()
        orientation = own if photo_is_turned else 1
        source = drawn(make, tmp_path / str(own), "jpg", orientation, None, saved(stored, "png", own))
        assert is_on_its_object(source, make, exif=False)
        assert not photo_is_turned or is_on_its_object(source, make, exif=True)
        if orientation > 4 and make is not shard_maps:
            assert is_on_its_object(source, make)
        else:
            with pytest.raises(fd.DataError, match=REFUSAL):
                is_on_its_object(source, make)


@pytest.mark.parametrize("on_upright", [False, True])
def test_the_wrong_exif_argument_is_told_by_the_size(tmp_path, on_upright):
    with pytest.raises(fd.DataError, match=f"pass exif={on_upright}"):
        fd.as_source(drawn(coco, tmp_path, "jpg", 6, on_upright), exif=not on_upright)[0]


@pytest.mark.parametrize("on_upright", [False, True])
@pytest.mark.parametrize("make", [coco, voc_maps, "tagged maps"])
@pytest.mark.parametrize(
    ("output", "options"),
    [("out", {}), ("out.tar", {}), ("out", {"write_mode": "jpg"}), ("out.tar", {"max_resolution": 24})],
)
def test_packed_targets_stay_on_their_objects(tmp_path, output, options, make, on_upright):
    for extension, orientation in zip(KINDS, (3, 6, 5, 7) if options else (8, 2, 4, 6), strict=True):
        mask, maker = None, make
        if make == "tagged maps":
            stored = Image.fromarray(seen("png", 1, False).astype(np.uint8))
            mask, maker = saved(stored, "png", orientation), voc_maps
        source = fd.as_source(
            drawn(maker, tmp_path, extension, orientation, on_upright, mask), exif=on_upright
        )
        path = tmp_path / f"{extension}-{orientation}-{output}"
        DatasetWriter(path, num_workers=0, image=RGBImageField(**options)).from_source(source)
        ((image, _),) = loaded(path, Detection(None) if make is coco else Segmentation(None))
        assert (image[0].shape[1] > image[0].shape[2]) == (on_upright and orientation > 4)
        assert is_on_its_object(path, maker)


def test_a_photo_without_objects_is_upright_whatever_size_is_stated(tmp_path):
    for width, height in ((48, 32), (32, 48)):
        image = {"id": 1, "file_name": "a.jpg", "width": width, "height": height}
        write(
            tmp_path,
            {"a.jpg": square("jpg", 6), "a.json": json.dumps({"images": [image], "annotations": []})},
        )
        (batch,) = loaded(Coco(tmp_path, tmp_path / "a.json"), Detection(None))
        assert shows(photo_in(batch), seen("jpg", 6, None))
