"""With random parameters, a translated step's results are distributed as its library's are."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from timm.data import auto_augment, create_transform
from timm.data.random_erasing import RandomErasing
from timm.data.transforms import RandomResizedCropAndInterpolation
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.vision.pictures import photo
from tests.vision.recipes.support import in_form, ours, theirs

SMALL = photo(28, 22, 3).point(lambda level: 30 + level * 3 // 4)
BILINEAR = v2.InterpolationMode.BILINEAR
SETTINGS = {"interpolation": Image.BICUBIC, "img_mean": (124, 116, 104), "translate_const": 9}
UNLIKELY = 1e-4
FEW_OUTCOMES = {
    "flips": lambda lib: lib.Compose([lib.RandomHorizontalFlip(0.2), lib.RandomVerticalFlip(0.7)]),
    "apply": lambda lib: lib.RandomApply([lib.RandomInvert(0.6), lib.RandomGrayscale(0.3)], 0.7),
    "choice": lambda lib: lib.RandomChoice([lib.Resize((9, 9)), lib.CenterCrop(9)], [1, 3]),
    "order": lambda lib: lib.RandomOrder([lib.RandomInvert(1), lib.Pad(2), lib.RandomSolarize(99, 1)]),
    "crop": lambda lib: lib.RandomCrop((22, 27), padding=1),
    "padded crop": lambda lib: lib.RandomCrop((24, 26), pad_if_needed=True),
    "shift": lambda lib: lib.RandomAffine(0, (0.06, 0.1)),
    "trivial": lambda lib: lib.TrivialAugmentWide(3, BILINEAR),
    "rand": lambda lib: lib.RandAugment(1, 17, fill=99),
}


def assert_same_outcomes(steps, count=500):
    """Each of ours is one of theirs, and they are as frequent."""
    other, own = theirs(steps, SMALL, 2 * count).flatten(1), ours(steps, SMALL, count).flatten(1)
    outcomes = other.unique(dim=0)
    apart = [torch.cdist(side, outcomes, p=1) * 255 / side.shape[1] for side in (own, other)]
    assert apart[0].min(1).values.max() <= 1
    # Outcomes that are nearly alike count as one.
    kinds = (torch.cdist(outcomes, outcomes, p=1) * 255 / own.shape[1] < 2).int().argmax(1)
    table = np.array([kinds[side.argmin(1)].bincount(minlength=len(kinds)) for side in apart])
    assert stats.chi2_contingency(table[:, table.sum(0) > 0]).pvalue > UNLIKELY


@pytest.mark.parametrize("form", ["pil", "tensor"])
@pytest.mark.parametrize("library", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("name", FEW_OUTCOMES)
def test_steps_with_few_outcomes(name, library, form):
    assert_same_outcomes(in_form(form, FEW_OUTCOMES[name](library)), 250 if name != "trivial" else 500)


def test_timms_rand_augment():
    assert_same_outcomes(
        in_form("pil", auto_augment.rand_augment_transform("rand-m7-n1-inc1", dict(SETTINGS)))
    )


def features(batch):
    """Brightness, colour, detail, and where in the picture the light and the black lie."""
    height, width = batch.shape[2:]
    y, x = torch.linspace(-1, 1, height)[:, None], torch.linspace(-1, 1, width)
    grey = batch.mean(1)
    planes = [grey, batch[:, 0] - batch[:, 2], batch.std(1), grey * x, grey * y, grey * x * y, grey**2]
    planes += [grey.diff(dim=2).abs(), (grey == 0).float(), (grey == 0) * x, (grey == 0) * y]
    return torch.stack([plane.mean((1, 2)) for plane in planes]).numpy()


def assert_same_distribution(steps, count=600):
    own, other = features(ours(steps, SMALL, count)), features(theirs(steps, SMALL, count))
    blur = np.random.default_rng(0).normal(0, 1 / 255, (2, *own.shape))  # a level's difference is allowed
    assert stats.ks_2samp(own + blur[0], other + blur[1], axis=1, method="asymp").pvalue.min() > UNLIKELY


def timms(make, text):
    return in_form("pil", make(text, dict(SETTINGS)))


MANY_OUTCOMES = {
    "resized crop": in_form("pil", v1.RandomResizedCrop(16, (0.2, 0.9), (0.5, 3))),
    "timm's crop": in_form("pil", RandomResizedCropAndInterpolation(16, interpolation="random")),
    "affine": in_form("tensor", v2.RandomAffine((-5, 40), (0.2, 0.1), (0.6, 1.1), (0, 20, -9, 0), BILINEAR)),
    "rotation": in_form("pil", v2.RandomRotation((-10, 50))),
    "jitter": in_form("pil", v2.ColorJitter(0.8, 0.8, 0.8, 0.2)),
    "float jitter": in_form("float", v1.ColorJitter(0.3, 0, 0.6, 0.4)),
    "distort": in_form("tensor", v2.RandomPhotometricDistort()),
    "permute": in_form("tensor", v2.RandomChannelPermutation()),
    "blur": in_form("tensor", v2.GaussianBlur(7)),
    "trivial": in_form("pil", v2.TrivialAugmentWide()),
    "rand": in_form("tensor", v2.RandAugment(3)),
    **{f"v1 {policy.value}": in_form("pil", v1.AutoAugment(policy)) for policy in v1.AutoAugmentPolicy},
    "v2 auto": in_form("tensor", v2.AutoAugment()),
    "erase": in_form("float", v2.RandomErasing(0.8)),
    "erase levels": in_form("tensor", v2.RandomErasing(0.8, value=(255, 0, 99))),
    "erase noise": in_form("float", v1.Normalize(0.5, 0.2), v1.RandomErasing(value="random")),
    **{
        f"timm's {mode} erase": in_form("float", RandomErasing(0.7, mode=mode, max_count=3, device="cpu"))
        for mode in ("const", "rand", "pixel")
    },
    **{
        text: timms(auto_augment.rand_augment_transform, text)
        for text in (
            "rand-m9-mstd0.5-inc1",
            "rand-m8-n3-mstd101-p0.9",
            "rand-m12-mmax15-mstd2",
            "rand-m9-t3aw",
        )
    },
    **{
        text: timms(auto_augment.auto_augment_transform, text)
        for text in ("v0", "v0r", "original-mstd1", "3a")
    },
    "deit": [create_transform(16, True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.25, re_mode="pixel")],
    "timm's colours": [create_transform(16, True, color_jitter_prob=0.8, grayscale_prob=0.2, vflip=0.5)],
}


@pytest.mark.parametrize("name", MANY_OUTCOMES)
def test_steps_with_many_outcomes(name):
    assert_same_distribution(MANY_OUTCOMES[name])


def test_the_comparison_sees_a_wrong_range():
    own = features(ours(in_form("pil", v2.ColorJitter(0.8)), SMALL, 600))
    other = features(theirs(in_form("pil", v2.ColorJitter(0.5)), SMALL, 600))
    assert stats.ks_2samp(own[0], other[0]).pvalue < UNLIKELY
