import numpy as np
import pytest
import torch
from scipy import stats
from timm.data import Mixup
from torchvision.transforms import v2

import flash_data as fd
from flash_data.codecs.images import _native, to_floats
from flash_data.vision import Classification, During
from tests.vision.recipes.support import PHOTO, batches, python_steps

CLASSES = 4
PLAIN = [(torch.full((3, 12, 15), 60 * label, dtype=torch.uint8), label) for label in range(CLASSES)]
MIXUP, CUTMIX = v2.MixUp(alpha=0.2, num_classes=CLASSES), v2.CutMix(num_classes=CLASSES)


class OwnMixup(Mixup):
    pass


def mixing(mix, **options):
    return Classification(recipe=[], mix=mix, **options)


def summary(images, labels):
    """The labels, each image's mean and spread, its middle and a corner, and how two rows go together."""
    columns = [labels, images.mean((1, 2, 3)), images.std((1, 2, 3)), images[:, 0, 6, 7], images[:, 0, 0, 0]]
    columns += [(labels[0, :1] - labels[row, row]).abs() for row in (1, 3)]
    return torch.cat([column.flatten() for column in columns]).numpy().round(4)


@pytest.mark.parametrize(
    "mix",
    [
        MIXUP,
        CUTMIX,
        v2.RandomChoice([MIXUP, CUTMIX], [1, 4]),
        Mixup(0.8, 1.0, num_classes=CLASSES),
        Mixup(0, 0.5, prob=0.6, correct_lam=False, label_smoothing=0, num_classes=CLASSES),
        Mixup(0.4, 1.0, switch_prob=0.2, mode="elem", num_classes=CLASSES),
        Mixup(2, cutmix_minmax=(0.2, 0.8), prob=0.8, mode="pair", num_classes=CLASSES),
    ],
)
def test_batches_are_distributed_as_the_librarys(mix):
    assert not python_steps(mixing(mix))
    own = [summary(*batch) for batch in batches(mixing(mix), PLAIN * 400, CLASSES)]
    np.random.seed(0), torch.manual_seed(0)
    images, labels = batches(mixing(None), PLAIN)[0]
    other = [summary(*mix(images.clone(), labels)) for _ in range(800)]
    assert stats.ks_2samp(own, other, method="asymp").pvalue.min() > 1e-4


@pytest.mark.parametrize("mode", ["batch", "pair", "elem"])
@pytest.mark.parametrize("kind", [Mixup, OwnMixup])
def test_odd_batches_are_mixed_and_labels_say_what_they_show(kind, mode):
    task = mixing(kind(1, 1, mode=mode, label_smoothing=0, num_classes=CLASSES))
    found = batches(task, PLAIN[:3] * 9, 3) + batches(task, PLAIN[:1])
    for images, labels in found:
        assert images.mean((1, 2, 3)) == pytest.approx(labels @ torch.arange(4.0) * 60 / 255, abs=1e-5)
    assert sum(bool(labels.max(1).values.min() < 0.95) for _, labels in found) > 4


@pytest.mark.parametrize("mix", [None, MIXUP, CUTMIX, Mixup(1, 1, mode="elem", num_classes=CLASSES)])
def test_one_pass_gives_the_batches_of_the_steps_in_turn_and_of_a_gpus_code(mix, monkeypatch):
    erasings = [v2.RandomErasing(value="random"), v2.RandomErasing(value=(1, 2, 3))]
    scaling = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4, 0.5, 0.6], [0.3])]
    task = Classification(recipe=[*scaling, *erasings], mix=mix)
    samples = [(PHOTO.rotate(20 * number), number % CLASSES) for number in range(23)]
    expected = batches(task, samples, 5)
    for vector_bits in (0, 256, True):
        _native.allow_simd(vector_bits)
        torch.testing.assert_close(batches(task, samples, 5), expected, rtol=0, atol=0)
    monkeypatch.setattr("flash_data.augment.recipe.has_fast_path", lambda: False)
    torch.testing.assert_close(batches(task, samples, 5), expected, rtol=0, atol=0)
    for module in ("mixup", "erasing", "recipe"):
        monkeypatch.setattr(f"flash_data.augment.{module}.array_of", lambda tensor: tensor)
    torch.testing.assert_close(batches(task, samples, 5), expected)


@pytest.mark.parametrize("box", [(1, 0, 0, 1, 1), (0, -1, 0, 1, 1), (0, 3, 0, 2, 1), (0, 0, 1, 1, 4)])
def test_a_box_outside_the_batch_is_refused(box):
    levels, one = np.zeros((1, 1, 4, 4), np.uint8), np.ones((1, 1, 1), np.float32)
    for step in ({"erased": ([box], [one])}, {"mix": (np.array([box]), one)}):
        with pytest.raises(ValueError, match="boxes inside"):
            to_floats(levels, one, one, **step)


def test_several_labels_for_each_sample():
    samples = [(image, np.float32([label % 2, 1, 0, 0])) for image, label in PLAIN]
    labels = batches(mixing(Mixup(1, multi_label=True, num_classes=CLASSES)), samples)[0][1]
    assert labels.mean(0).tolist() == pytest.approx([0.5, 0.95, 0.05, 0.05])


def test_evaluation_is_not_mixed_and_an_idle_mix_keeps_the_labels_shape():
    assert batches(mixing(MIXUP), PLAIN, train=False)[0][1].tolist() == [0, 1, 2, 3]
    assert batches(mixing(During(MIXUP, start=1)), PLAIN)[0][1].equal(torch.eye(CLASSES))


def test_a_function_runs_as_written_from_our_seeds():
    task = mixing(lambda images, labels: (images + torch.rand(()) + np.random.rand(), labels))
    first, again = (batches(task, PLAIN, 2) for _ in range(2))
    assert first[1][0].equal(again[1][0]) and first[0][0].min() + 120 / 255 != pytest.approx(
        first[1][0].min()
    )
    assert python_steps(task) == ["<lambda>"]


def test_mistakes_are_named():
    with pytest.raises(fd.DataError, match="label 3 is not one of the mix's 3 classes") as caught:
        batches(mixing(v2.MixUp(num_classes=3)), PLAIN)
    assert caught.value.sample == 3
    with pytest.raises(ValueError, match="needs num_classes"):
        batches(mixing(v2.MixUp()), PLAIN)
    with pytest.raises(TypeError, match="Pass it as mix="):
        Classification(recipe=[MIXUP])
    with pytest.raises(TypeError, match="mix must be"):
        mixing([MIXUP, CUTMIX])


class OwnFinish(Classification):
    def finish(self, sample):
        return super().finish(sample)


class OwnAugment(Classification):
    def augment(self, sample, rng):
        return super().augment(sample, rng)


@pytest.mark.parametrize("settings", [{"recipe": v2.RandomResizedCrop(16)}, {"size": 16, "max_side": 40}])
def test_repeats_are_further_draws_of_each_sample(settings):
    samples = [(PHOTO.rotate(90 * label), label) for label in range(3)]
    images, labels = batches(Classification(**settings, repeats=3), samples)[0]
    assert labels.tolist() == [0, 1, 2] * 3 and len(images.unique(dim=0)) == 9
    assert images[:3].equal(batches(Classification(**settings), samples)[0][0])
    for kind in (OwnFinish, OwnAugment):
        assert batches(kind(**settings, repeats=3), samples)[0][0].equal(images)
    assert batches(Classification(**settings, repeats=3), samples, augment=lambda s: s)[0][0].equal(images)
    assert len(batches(Classification(**settings, repeats=3), samples, train=False)[0][0]) == 3
