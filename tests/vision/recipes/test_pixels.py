"""With fixed parameters, a translated step is within one level of its library, and a chain within two."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import auto_augment, create_transform
from torchvision import transforms as v1
from torchvision.models import ResNet50_Weights
from torchvision.transforms import InterpolationMode, v2

import flash_data as fd
from flash_data.codecs import images
from flash_data.codecs.edits import Edit, Form, Kernel, rows_of
from tests.vision.pictures import encode, photo
from tests.vision.recipes.support import FORMS, PHOTO, in_form, levels_apart, ours, python_steps, theirs

NEAREST, EXACT, BILINEAR, BICUBIC = map(
    InterpolationMode, ("nearest", "nearest-exact", "bilinear", "bicubic")
)
STEPS = [
    *[
        ("Resize", (size, mode), {})
        for size in (31, (90, 41), [80])
        for mode in (NEAREST, EXACT, BILINEAR, BICUBIC)
    ],
    ("Resize", (40,), {"max_size": 45}),
    ("Resize", ((20, 99),), {"antialias": False}),
    ("CenterCrop", (32,), {}),
    ("CenterCrop", ((60, 30),), {}),
    ("CenterCrop", (80,), {}),
    ("RandomCrop", ((59, 71),), {"padding": (2, 3), "fill": "grey"}),
    ("RandomCrop", ((59, 71),), {"padding": (1, 2, 3, 4)}),
    ("RandomResizedCrop", (40, (1, 1), (3, 3)), {"interpolation": BICUBIC}),
    ("Pad", (3,), {}),
    ("Pad", ([1, 2, 3, 4],), {"fill": "grey"}),
    ("Pad", ([-3, 2],), {}),
    ("RandomHorizontalFlip", (1,), {}),
    ("RandomVerticalFlip", (1,), {}),
    *[("RandomRotation", ((17, 17), mode), {"fill": "grey"}) for mode in (NEAREST, BILINEAR)],
    ("RandomRotation", ((-100, -100), BILINEAR), {"center": (10, 20)}),
    ("RandomRotation", ((90, 90),), {"fill": None}),
    *[("RandomAffine", ((9, 9), None, (1.2, 1.2), (7, 7, -4, -4), mode), {}) for mode in (NEAREST, BILINEAR)],
    *[
        ("RandomAffine", (0, None, (s, s), None, m), {"fill": "grey"})
        for s in (0.7, 1.3)
        for m in (NEAREST, BILINEAR)
    ],
    ("RandomAffine", ((30, 30),), {"center": (5, 40), "interpolation": BILINEAR}),
    *[
        ("ColorJitter", (), {name: (f, f)})
        for name in ("brightness", "contrast", "saturation")
        for f in (0.3, 1.7)
    ],
    *[("ColorJitter", (), {"hue": (turn, turn)}) for turn in (-0.5, -0.07, 0.02, 0.3)],
    ("Grayscale", (), {}),
    ("Grayscale", (3,), {}),
    ("RandomGrayscale", (1,), {}),
    ("GaussianBlur", (23, (2, 2)), {}),
    ("GaussianBlur", ((3, 9), (0.7, 0.7)), {}),
    *[("RandomAdjustSharpness", (factor, 1), {}) for factor in (0, 0.5, 3)],
    ("RandomSolarize", (), {"threshold": "grey", "p": 1}),
    *[("RandomPosterize", (bits, 1), {}) for bits in (1, 3, 8)],
    ("RandomInvert", (1,), {}),
    ("RandomEqualize", (1,), {}),
    ("RandomAutocontrast", (1,), {}),
]
DULL = PHOTO.point(lambda level: 40 + level * 2 // 3)
LARGE = encode(photo(640, 480, 2), quality=90)


def built(library, form, name, arguments, options):
    grey = 0.4 if form == "float" else 102
    return getattr(library, name)(*arguments, **{k: grey if v == "grey" else v for k, v in options.items()})


def comparable_steps():
    for library in (v1, v2):
        for form in FORMS:
            for name, arguments, options in STEPS:
                only_uint8 = library is v1 and name in ("RandomPosterize", "RandomEqualize")
                if not (form == "float" and only_uint8):
                    yield (
                        f"{library.__name__} {form} {name}{arguments}{options}",
                        in_form(form, built(library, form, name, arguments, options)),
                    )


@pytest.mark.filterwarnings("ignore:Anti-alias option is always")
@pytest.mark.parametrize("has_extension", [True, False])
def test_each_step(has_extension, monkeypatch):
    if not has_extension:
        monkeypatch.setattr(images, "_native", None)
        monkeypatch.setattr(images, "_why_not", "it was taken away")
    apart = {
        name: levels_apart(ours(steps, DULL, natively=has_extension), theirs(steps, DULL))
        for name, steps in comparable_steps()
    }
    assert {name: round(levels, 2) for name, levels in apart.items() if levels > 1} == {}


@pytest.mark.parametrize("vector_bits", [0, 256])
def test_narrower_loops_give_the_same_pixels(vector_bits):
    steps = [steps for name, steps in comparable_steps() if ".v2" in name]
    tuned = [ours(step, DULL) for step in steps]
    images._native.allow_simd(vector_bits)
    try:
        assert [
            step for step, pixels in zip(steps, tuned, strict=True) if not ours(step, DULL).equal(pixels)
        ] == []
    finally:
        images._native.allow_simd(True)


def edited(pixels, *rows):
    out = np.empty((1, 3, *pixels.shape[:2]), np.uint8)
    size = images.sizes([pixels])
    images.render([pixels], images.whole(size, size), out, edits=np.array([rows]))
    return out[0].transpose(1, 2, 0).astype(int)


@pytest.mark.parametrize("form", list(Form))
def test_edits_that_share_a_table_give_the_pixels_of_each_in_turn(form):
    rng = np.random.default_rng(0)
    values = {Edit.BRIGHTNESS: 1.3, Edit.CONTRAST: 0.6, Edit.SOLARIZE: 99, Edit.SOLARIZE_ADD: 30}
    values |= {Edit.POSTERIZE: 5, Edit.INVERT: 0, Edit.EQUALIZE: 0, Edit.HUE: 0.1, Edit.NOTHING: 0}
    every = rows_of(np.array(list(values)), form, np.array(list(values.values())))
    for rows in rng.choice(every, (40, 4)):
        in_turn = np.asarray(PHOTO)
        for row in rows:
            in_turn = edited(in_turn, row).astype(np.uint8)
        assert (edited(np.asarray(PHOTO), *rows) == in_turn).all()


@pytest.mark.parametrize(
    ("form", "kernel", "fill"),
    [(Form.PIL, Kernel.BICUBIC, 99), (Form.PIL, Kernel.BILINEAR, 99), (Form.TENSOR, Kernel.BILINEAR, -1)],
)
def test_rows_that_only_slide_are_within_a_level_of_any_other_warp(form, kernel, fill):
    for shear, x, y in [(0.37, -9, 0), (0, 5.3, 2), (0, -66.8, 0), (0, 4, -7.7), (0, 0, 52.8), (0, 900, 0)]:
        sliding, general = (
            edited(np.asarray(PHOTO), [Edit.WARP, form, 1, shear, x, tilt, 1, y, kernel, *[fill] * 3])
            for tilt in (0, 1e-12)
        )
        assert abs(sliding - general).max() <= 1


@pytest.mark.parametrize("form", FORMS)
def test_chains_of_steps_in_any_order(form):
    generator, apart = torch.Generator().manual_seed(0), {}
    # A threshold makes much of a level's difference, in the libraries too, so those steps come first.
    smooth = [
        s for s in STEPS if s[0] not in ("RandomSolarize", "RandomPosterize", "RandomEqualize", "RandomCrop")
    ]
    smooth = [s for s in smooth if s[:2] != ("Grayscale", ()) and "antialias" not in s[2]]
    for _ in range(150):
        chosen = [smooth[n] for n in torch.randint(len(smooth), (3,), generator=generator)]
        steps = in_form(form, *(built(v2, form, *step) for step in chosen))
        apart[str(chosen)] = levels_apart(ours(steps), theirs(steps))
    assert {name: round(levels, 2) for name, levels in apart.items() if levels > 2} == {}


@pytest.mark.parametrize("interpolation", [Image.NEAREST, Image.BILINEAR, Image.BICUBIC])
def test_each_of_timms_operations(interpolation):
    apart = {}
    for name in set(auto_augment.NAME_TO_OP) - {"GaussianBlurRand"}:
        for magnitude in (0, 3, 9, 10):
            settings = {"interpolation": interpolation, "img_mean": (124, 116, 104), "translate_const": 20}
            steps = in_form("pil", auto_augment.AugmentOp(name, 1, magnitude, settings))
            both_signs = theirs(steps, DULL, 8)
            apart[name, magnitude] = max(
                min(levels_apart(own, other) for other in both_signs) for own in ours(steps, DULL, 6)
            )
    assert {name: round(levels, 2) for name, levels in apart.items() if levels > 1} == {}


@pytest.mark.parametrize(
    "recipe",
    [
        ResNet50_Weights.IMAGENET1K_V2.transforms(),
        create_transform(224, interpolation="bicubic"),
        create_transform(64, crop_mode="squash"),
        v1.Compose([v1.Resize(48, BICUBIC), v1.CenterCrop(40), v1.ToTensor(), v1.Normalize(0.5, 0.25)]),
        v1.Compose([v1.Pad(40, 99), v1.Resize(300), v1.RandomVerticalFlip(1), v1.ToTensor()]),
    ],
)
def test_whole_recipes_on_a_jpeg(recipe):
    expected = theirs([recipe], Image.open(io.BytesIO(LARGE)))
    span = max(1, float(expected.max() - expected.min()))
    assert levels_apart(ours(recipe, fd.EncodedImage(LARGE)), expected) / span < 1


def test_float_images_take_the_same_steps():
    floats = v1.ToTensor()(PHOTO)
    steps = [
        v2.Resize((30, 40)),
        v2.RandomRotation((9, 9)),
        v2.ColorJitter((1.2, 1.2)),
        v2.Normalize([0.5], [0.5]),
    ]
    assert levels_apart(ours(steps, floats), theirs(steps, floats)) < 1


class OwnFlip(v2.RandomHorizontalFlip):
    def transform(self, image, params):
        return v2.functional.vertical_flip(image)


@pytest.mark.parametrize(
    "step",
    [
        v2.Pad(4, padding_mode="reflect"),
        v2.Resize(30, InterpolationMode.LANCZOS),
        v2.RandomRotation((30, 30), expand=True),
        OwnFlip(1),
        v2.JPEG((30, 30)),
    ],
    ids=lambda step: type(step).__name__,
)
def test_what_is_not_known_runs_as_written_between_native_steps(step, caplog):
    steps = in_form("pil", v2.CenterCrop(48), step, v2.RandomInvert(1))
    assert python_steps(fd.vision.Classification(recipe=steps)) == [type(step).__name__]
    assert levels_apart(ours(steps, natively=False), theirs(steps)) < 1e-4
    assert [type(step).__name__ in message for message in caplog.messages] == [True]


def test_an_unknown_version_runs_as_written(monkeypatch, caplog):
    monkeypatch.setattr("torchvision.__version__", "1.7.0")
    steps = in_form("tensor", v2.Resize(20))
    assert "Resize" in python_steps(fd.vision.Classification(recipe=steps))
    assert levels_apart(ours(steps, natively=False), theirs(steps)) < 1e-4
    assert "torchvision 1.7.0 is not known" in caplog.text
