import io
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

import flash_data as fd
from flash_data.pack import (
    BytesField,
    FloatField,
    IntField,
    JSONField,
    NDArrayField,
    RGBImageField,
    TorchTensorField,
)
from tests.cache.support import assert_same
from tests.pack.support import assert_near, encoded, picture, pixels_of, write

BOTH = pytest.mark.parametrize("name", ["data", "data.beton"])
EVENT = np.dtype([("x", "<u2"), ("y", "<u2"), ("t", "<i8"), ("p", "?")], align=True)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)


@st.composite
def array_fields(draw, for_ffcv):
    tensor = draw(st.booleans())
    dtype = np.dtype(
        draw(st.sampled_from(["?", "u1", "i2", "i8", "f2", "f4", "c8", *([] if tensor else [">u4"])]))
    )
    side = st.integers(1, 3) if for_ffcv else st.none() | st.integers(0, 3)
    shape = draw(st.lists(side, min_size=int(for_ffcv), max_size=3))
    if not shape and not tensor:
        return NDArrayField(dtype.newbyteorder("="), ()), arrays.from_dtype(dtype.newbyteorder("=")).map(
            dtype.type
        )
    values = arrays.arrays(dtype, st.tuples(*(st.integers(0, 3) if n is None else st.just(n) for n in shape)))
    if tensor:
        return TorchTensorField(dtype.name, shape), values.map(torch.from_numpy)
    return NDArrayField(dtype, shape), values


@BOTH
@settings(max_examples=50)
@given(data=st.data())
def test_every_field_round_trips(name, data):
    pixels = arrays.arrays(np.uint8, st.tuples(st.integers(1, 5), st.integers(1, 5), st.just(3)))
    jpegs = pixels.map(lambda array: fd.EncodedImage(encoded(array)))
    plain = [
        (IntField(), st.integers(-(2**63), 2**63 - 1)),
        (FloatField(), st.floats()),
        (BytesField(), st.binary(max_size=9)),
        (JSONField(), JSON),
        (RGBImageField("raw"), pixels),
        (RGBImageField(), jpegs | pixels),
    ]
    chosen = data.draw(
        st.lists(st.sampled_from(plain) | array_fields("beton" in name), min_size=1, max_size=6)
    )
    fields = {f"f{number}": field for number, (field, _) in enumerate(chosen)}
    samples = data.draw(st.lists(st.tuples(*(values for _, values in chosen)), min_size=1, max_size=4))
    with tempfile.TemporaryDirectory() as folder:
        source = write(Path(folder, name), samples, fields)
        source.verify()
        assert_same([tuple(sample.values()) for sample in source], samples)
        assert_same(tuple(source[-1].values()), samples[-1])


def test_boxes_events_and_bfloat16(tmp_path):
    def sample(i):
        events = np.ones(i, EVENT)
        events["t"] = np.arange(i)
        return {"boxes": torch.rand(i % 3, 4), "events": events, "half": torch.rand(2).bfloat16()}

    samples = [sample(i) for i in range(5)]
    source = write(tmp_path, samples)
    assert source.fields == {
        "boxes": TorchTensorField(torch.float32, (None, 4)),
        "events": NDArrayField(EVENT, -1),
        "half": TorchTensorField("bfloat16", (2,)),
    }
    assert_same(list(source), samples)


def test_lists_and_exact_conversions_are_taken(tmp_path):
    fields = {"boxes": NDArrayField("float32", (None, 4)), "n": IntField(), "small": NDArrayField("uint8", 2)}
    samples = [([], np.int8(1), np.array([1, 255])), ([[0.1, 0, 1, 2]], torch.tensor([2.0]), (3, 4))]
    first, second = write(tmp_path, samples, fields)
    assert (first["boxes"].shape, first["n"], first["small"].tolist()) == ((0, 4), 1, [1, 255])
    assert (second["boxes"][0, 0], second["n"], second["small"].tolist()) == (np.float32(0.1), 2, [3, 4])


@BOTH
@pytest.mark.parametrize(
    ("field", "good", "bad"),
    [
        (IntField(), 1, 1.5),
        (IntField(), 1, 2**63),
        (IntField(), 1, "1"),
        (FloatField(), 1, None),
        (FloatField(), 1, 2**53 + 1),
        (BytesField(), b"", "text"),
        (JSONField(), 1, {"a": b"x"}),
        (JSONField(), 1, eval("[" * 101 + "]" * 101)),
        (NDArrayField("uint8", 2), [1, 2], [1, 256]),
        (NDArrayField("uint8", 2), [1, 2], np.array([1, -1], np.int8)),
        (NDArrayField("uint8", 2), [1, 2], [1, 2, 3]),
        (NDArrayField("uint8", 2), [1, 2], [1, [2]]),
        (NDArrayField("uint8", 2), [1, 2], ["1", "2"]),
        (NDArrayField("float32", 1), [1], np.array([0.1])),
        (NDArrayField("float16", 1), [1], [1e9]),
        (TorchTensorField(torch.int64, 1), [1], torch.tensor([0.5])),
        (RGBImageField(), picture(0), picture(0) / 255),
        (RGBImageField(), picture(0), b"not an image"),
        (RGBImageField("raw"), picture(0), encoded(picture(9))[:-90]),
        (RGBImageField(), picture(0), "no-such-file.jpg"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_misfit_names_the_sample_and_the_field(tmp_path, name, field, good, bad):
    with pytest.raises(fd.DataError, match="field 'value'") as caught:
        write(tmp_path / name, [(good,), (good,), (bad,)], {"value": field})
    assert caught.value.sample == 2
    with pytest.raises(fd.DataError, match="has not finished"):
        fd.pack.Packed(tmp_path / name)


def test_samples_that_do_not_match_the_fields(tmp_path):
    with pytest.raises(fd.DataError, match=r"sample 1: it has 3 values for the 2 fields"):
        write(tmp_path / "a", [(1, 2), (1, 2, 3)], {"a": IntField(), "b": IntField()})
    with pytest.raises(fd.DataError, match=r"sample 1: it has the fields \['b'\]"):
        write(tmp_path / "b", [{"a": 1}, {"b": 1}], {"a": IntField()})
    with pytest.raises(fd.DataError, match=r"sample 1: it has the fields \['a', 'b'\]"):
        write(tmp_path / "c", [{"a": 1}, {"a": 1, "b": 1}])
    assert list(write(tmp_path / "d", [{"b": 2, "a": 1}], {"a": IntField()})) == [{"a": 1}]


def test_inference(tmp_path):
    sample = {"i": 1, "f": 0.5, "s": "é", "t": True, "b": b"x", "j": {"a": [1]}, "y": np.float32(2)}
    sample |= {"v": np.ones(3), "image": fd.EncodedImage(encoded(picture(0), "PNG")), "pixels": picture(1)}
    assert_same(list(write(tmp_path / "a", [sample] * 2)), [sample] * 2)
    assert list(write(tmp_path / "b", [(Image.fromarray(picture(0)), 3)]).fields) == ["image", "label"]
    assert list(write(tmp_path / "c", [(1, 2.0)])) == [{"field_0": 1, "field_1": 2.0}]


def test_arrays_become_json_only_where_that_is_asked_for(tmp_path):
    samples = [{"nested": {"x": [1.0]}}] * 40 + [{"nested": {"x": np.ones(1)}}]
    with pytest.raises(fd.DataError, match=r"sample 40.*'nested'.*read back as a list.*JSONField"):
        write(tmp_path / "inferred", samples)
    assert write(tmp_path / "asked", samples, {"nested": fd.pack.JSONField()})[40] == samples[0]


def test_a_late_surprise_widens_an_inferred_field(tmp_path):
    samples = [{"y": 1, "v": np.ones(2)} for _ in range(100)]
    samples[97], samples[98] = {"y": 0.5, "v": np.ones(2)}, {"y": 1, "v": np.ones(5)}
    source = write(tmp_path, samples, num_workers=2)
    assert source.fields == {"y": FloatField(), "v": NDArrayField("float64", (None,))}
    assert (source[97]["y"], len(source[98]["v"])) == (0.5, 5)


def test_what_ffcv_cannot_hold(tmp_path):
    for fields in (
        {"a" * 17: IntField()},
        {"a": NDArrayField("f4", (None, 4))},
        {"a": NDArrayField(EVENT, 1)},
    ):
        with pytest.raises(ValueError, match="cannot hold field 'a"):
            fd.pack.DatasetWriter(tmp_path / "x.beton", fields)
    inferred = write(tmp_path / "x.beton", [{"boxes": np.ones((1, 4)), "y": np.float32(2)}])
    assert list(inferred) == [{"boxes": [[1, 1, 1, 1]], "y": 2}]


def stored(path, images, **options):
    return [
        sample["image"] for sample in write(path, [(i,) for i in images], {"image": RGBImageField(**options)})
    ]


def test_original_bytes_are_kept(tmp_path):
    jpeg, png = encoded(picture(1)), encoded(picture(2), "PNG")
    (tmp_path / "a.jpg").write_bytes(jpeg)
    with Image.open(tmp_path / "a.jpg") as opened:
        images = stored(
            tmp_path / "p", [jpeg, png, tmp_path / "a.jpg", opened, fd.EncodedImage(jpeg, exif=True)]
        )
        assert [image.data for image in images] == [jpeg, png, jpeg, jpeg, jpeg]
        assert [image.exif for image in images] == [False] * 4 + [True]
        opened.paste((1, 2, 3), (0, 0, 4, 4))
        assert stored(tmp_path / "edited", [opened])[0][0, 0].tolist() == [1, 2, 3]
    mask = Image.fromarray(picture(0)).quantize(5)
    assert Image.open(io.BytesIO(stored(tmp_path / "mask", [mask])[0].data)).tobytes() == mask.tobytes()


def test_a_beton_holds_only_what_ffcv_decodes(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    given = [
        encoded(picture(1)),
        encoded(picture(2), "PNG"),
        encoded(Image.fromarray(picture(3)).convert("CMYK")),
        fd.EncodedImage(encoded(picture(4), exif=turned, quality=95), exif=True),
    ]
    kept, png, cmyk, upright = stored(tmp_path / "x.beton", given)
    assert kept.data == given[0]
    assert_same(png, picture(2))
    assert Image.open(io.BytesIO(cmyk.data)).mode == "RGB"
    assert_near(upright, np.rot90(picture(4), -1))


@BOTH
def test_write_modes(tmp_path, name):
    images = [picture(i % 10) for i in range(40)]

    def compressed(folder, **options):
        read = stored(tmp_path / folder / name, images, **options)
        for image, expected in zip(read, images, strict=True):
            assert_near(image, expected)
        return [isinstance(image, fd.EncodedImage) for image in read]

    assert not any(compressed("raw", write_mode="raw"))
    assert compressed("smart", write_mode="smart", smart_threshold=picture(4).size)[:10] == [0] * 5 + [1] * 5
    some = compressed("a", write_mode="proportion", compress_probability=0.25)
    assert 3 < sum(some) < 18
    assert some == compressed("b", write_mode="proportion", compress_probability=0.25)
    low, high = (
        stored(tmp_path / f"{q}{name}", images[:1], write_mode="jpg", jpeg_quality=q)[0] for q in (9, 99)
    )
    assert len(low.data) < len(high.data)
    assert b"\xff\xdd" in low.data  # restart markers


def test_layouts_of_pixels(tmp_path):
    rgb = picture(0)
    given = [torch.from_numpy(rgb).permute(2, 0, 1), np.dstack([rgb, rgb[..., :1] * 0 + 255]), rgb[..., 0]]
    assert_same(stored(tmp_path, given, write_mode="raw"), [rgb, rgb, rgb[..., [0, 0, 0]]])


def test_boxes_shrink_with_their_image(tmp_path):
    big, small = encoded(picture(8)), encoded(picture(0)[:9, :9])  # 40x24
    samples = [
        {
            "image": fd.EncodedImage(data),
            "boxes": np.float32([[0, 2, 8, 6]]),
            "json": {"boxes": [[2, 2, 4, 4]]},
        }
        for data in (big, small)
    ]
    shrunk, kept = write(tmp_path, samples, image=RGBImageField(max_resolution=20))
    assert pixels_of(shrunk["image"]).shape == (12, 20, 3)
    assert (shrunk["boxes"].tolist(), shrunk["json"]) == ([[0, 1, 4, 3]], {"boxes": [[1, 1, 2, 2]]})
    assert_same(kept, samples[1])


def test_a_damaged_label_map_is_named(tmp_path):
    sample = {"image": picture(0), "mask": fd.EncodedImage(encoded(picture(0)[..., 0], "PNG")[:50])}
    with pytest.raises(fd.DataError, match=r"sample 0.*field 'mask'"):
        write(tmp_path, [sample], image=RGBImageField("jpg"))
