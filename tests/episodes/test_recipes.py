"""Frames take the recipes of the vision tasks."""

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import flash_data as fd
from examples.co_training import lerobot_transforms
from flash_data.episodes import Policy
from tests.episodes.support import batch_of

FRAME = np.random.default_rng(0).integers(0, 256, (3, 24, 32), np.uint8)
STILL = [{"left": np.stack([FRAME] * 3), "right": np.stack([FRAME] * 3)}] * 8
FLOATS = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4])]


def noisy(image):
    return (image + torch.randint(50, image.shape) + np.random.randint(50)).to(torch.uint8)


RANDOM = {
    "lerobot": lerobot_transforms(),
    "geometry": [
        v2.RandomResizedCrop(16),
        v2.RandomRotation(30),
        v2.RandomVerticalFlip(),
        v2.RandomCrop(12, 2),
    ],
    "erasing": [*FLOATS, v2.RandomErasing(1, value="random")],
    "python": [v2.RandomCrop(20), noisy, v2.RandomHorizontalFlip()],
    "python on floats": [FLOATS[0], lambda image: image * torch.rand(()), FLOATS[1]],
}


@pytest.mark.parametrize(("name", "workers"), [*((name, 0) for name in RANDOM), ("python", 1)])
def test_each_camera_of_each_sample_has_one_draw(name, workers):
    batch = batch_of(STILL, Policy(recipe=RANDOM[name]), num_workers=workers)
    frames = torch.cat([batch["left"], batch["right"]])
    assert frames.dtype == torch.float32 and (frames == frames[:, :1]).all()
    assert len(frames.unique(dim=0)) == 16


def test_one_draw_outside_a_loader_and_a_refusal_on_threads():
    policy = Policy(recipe=noisy)
    window = policy.augment(STILL[0], np.random.default_rng(0))["left"]
    assert (window == window[0]).all() and (window[0] != FRAME).any()
    with pytest.raises(ValueError, match="executor"):
        fd.Loader(STILL, task=policy, executor="thread", num_workers=2)


@pytest.mark.parametrize(
    "steps",
    [
        [v2.Resize(12), v2.CenterCrop(10), *FLOATS],
        [
            v2.ColorJitter(contrast=(0.7, 0.7)),
            v2.RandomAdjustSharpness(1.5, 1),
            v2.Pad(3),
            v2.Resize((9, 9)),
            *FLOATS,
        ],
        [v2.RandomVerticalFlip(1), v2.Grayscale(), FLOATS[0]],
        [FLOATS[0], torch.sqrt, FLOATS[1]],
    ],
)
def test_frames_equal_torchvisions_of_the_whole_window(steps):
    windows = np.random.default_rng(1).integers(0, 256, (2, 3, 3, 24, 32), np.uint8)
    samples = [{"cam": window, "still": window[0]} for window in windows]
    expected = v2.Compose(steps)(torch.from_numpy(windows))
    for options, train in (({"recipe": steps}, True), ({"recipe": steps, "eval_recipe": steps}, False)):
        batch = batch_of(samples, Policy(**options), train=train)
        torch.testing.assert_close(batch["cam"], expected, atol=1.01 / 255 / 0.2, rtol=0)
        assert torch.equal(batch["still"], batch["cam"][:, 0])


def test_evaluation_has_the_policys_size_and_trainings_scale():
    policy = Policy(size=8, recipe=[v2.RandomResizedCrop(8), *FLOATS])
    plain = batch_of(STILL, Policy(size=8), train=False)["left"]
    torch.testing.assert_close(batch_of(STILL, policy, train=False)["left"], FLOATS[1](plain))
    with pytest.raises(ValueError, match="Keep one"):
        batch_of(STILL, Policy(recipe=FLOATS, normalize={"left": "mean_std"}))


def test_lerobots_transforms_run_natively():
    assert {place for _, place in Policy(recipe=lerobot_transforms()).explain()} == {"native", "device"}
    assert ("noisy", "python") in Policy(recipe=RANDOM["python"]).explain()


def dark(image):
    return image // 2


@pytest.mark.parametrize("as_tensors", [False, True])
@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("slot", ["map", "transform", "augment", "recipe"])
@pytest.mark.parametrize("step", [v2.RandomHorizontalFlip(1), v2.CenterCrop(10), v2.RandomInvert(1)], ids=str)
def test_a_torchvision_step_changes_every_camera_alone_or_is_refused(step, slot, steps, as_tensors):
    frames = torch.from_numpy(np.stack([FRAME] * steps) if steps else FRAME)
    sample = {"action": torch.rand(4, 2), "left": frames, "right": frames // 2}
    samples = [sample if as_tensors else {key: value.numpy() for key, value in sample.items()}]

    def load():
        source = fd.as_source(samples).map(step) if slot == "map" else samples
        options = {slot: step} if slot in ("transform", "augment") else {}
        task = Policy(recipe=step if slot == "recipe" else None)
        return next(iter(fd.DataModule(source, task=task, num_workers=0, **options).train_dataloader()))

    if slot == "augment" or (steps and slot != "recipe"):
        with pytest.raises(TypeError, match=r"Policy\(recipe="):
            load()
    else:
        expected = {key: value if key == "action" else step(value) / 255 for key, value in sample.items()}
        torch.testing.assert_close({key: value[0] for key, value in load().items()}, expected)


@pytest.mark.parametrize(
    "options",
    [{"crop": 8}, {"size": 8}, {"color": 0.1}, {"recipe": dark}],
    ids="".join,
)
@pytest.mark.parametrize("other", [FRAME.transpose(1, 2, 0), FRAME / 255], ids=["channels last", "floats"])
@pytest.mark.parametrize("steps", [0, 2])
def test_frames_of_another_form_are_not_passed_over(options, other, steps):
    with pytest.raises(ValueError, match=r"'wrist' holds.*would pass over"):
        batch_of([{"top": FRAME, "wrist": np.stack([other] * steps) if steps else other}], Policy(**options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": v2.RandomResizedCrop(8), "crop": 0.5}, r"trains on frames of \(8, 8\)"),
        ({"recipe": v2.RandomCrop(20), "size": 16}, r"would give \(16, 16\)"),
        ({"recipe": dark}, "unknown what dark does"),
        ({"recipe": v2.RandomInvert(), "color": 0.2}, "no effect"),
        ({"recipe": dark, "eval_recipe": dark, "size": 8}, "no effect"),
    ],
)
def test_evaluation_cannot_differ_from_training_unasked(options, message):
    with pytest.raises(ValueError, match=message):
        batch_of(STILL, Policy(**options), train=False)


def test_evaluation_follows_a_recipe_that_stands_alone():
    batch = batch_of(STILL, Policy(recipe=[v2.RandomCrop(20), v2.ColorJitter(0.3), *FLOATS]), train=False)
    expected = v2.Compose([v2.CenterCrop(20), *FLOATS])(torch.from_numpy(STILL[0]["left"]))
    torch.testing.assert_close(batch["left"][0], expected)
