import pickle

import numpy as np
import pytest
import torch

import flash_data as fd
from flash_data.episodes import LeRobot, Policy
from tests.episodes.support import CAMERA, seconds, write

STATE = "observation.state"
OFFSETS = seconds({CAMERA: [0, 0, 1], "action": [0, 1, 2]})


def batch_of(source, task, **options):
    options = {"num_workers": 0, "shuffle": False, **options}
    return next(iter(fd.Loader(source, len(source), task=task, **options)))


@pytest.fixture(scope="module")
def source(clean):
    return LeRobot(clean.root, delta_timestamps=OFFSETS)


def test_frames_are_uint8_until_the_device(source):
    raw, moved = batch_of(source, Policy()), batch_of(source, Policy(), device="cpu")
    assert (raw[CAMERA].dtype, raw[CAMERA].shape) == (torch.uint8, (34, 3, 3, 32, 48))
    assert torch.equal(moved[CAMERA], raw[CAMERA] / 255)
    assert torch.equal(moved["action"], raw["action"])
    assert moved["task"] == [sample["task"] for sample in source]


@pytest.mark.parametrize("options", [{"crop": 0.6}, {"crop": (20, 30), "size": 16}, {"color": 0.4}])
def test_augmentation_is_one_draw_per_window(clean, options):
    source = fd.Mix([LeRobot(clean.root, episodes=[2], delta_timestamps=OFFSETS)] * 8)  # one frame in all
    frames = batch_of(source, Policy(**options))[CAMERA]
    assert (frames == frames[:, :1]).all()
    assert len(frames.unique(dim=0)) > 5
    assert not torch.equal(frames, batch_of(source, Policy(**options), seed=1)[CAMERA])
    assert len(batch_of(source, Policy(**options), train=False)[CAMERA].unique(dim=0)) == 1


def test_crops_are_parts_of_the_frame_and_central_in_evaluation(source):
    whole = batch_of(source, Policy())[CAMERA]
    assert torch.equal(batch_of(source, Policy(crop=(20, 30)), train=False)[CAMERA], whole[..., 6:26, 9:39])
    corners = set()
    for window, full in zip(batch_of(source, Policy(crop=(31, 47)))[CAMERA], whole, strict=True):
        found = {
            (y, x) for y in (0, 1) for x in (0, 1) if torch.equal(window, full[..., y : y + 31, x : x + 47])
        }
        assert len(found) == 1
        corners |= found
    assert len(corners) == 4


class Stepwise(Policy):
    def prepare(self, sample):
        return sample


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("options", [{}, {"crop": 0.8}, {"crop": 24, "size": (10, 12), "color": 0.3}])
def test_the_fused_and_stepwise_paths_agree(source, train, options):
    fused = batch_of(source, Policy(**options), train=train)
    for other in (
        batch_of(source, Stepwise(**options), train=train),
        batch_of(source.map(dict), Policy(**options), train=train),
    ):
        assert other.keys() == fused.keys()
        for key, value in fused.items():
            assert value == other[key] if key == "task" else torch.equal(value, other[key]), key
            assert key == "task" or value.dtype == other[key].dtype


def test_normalising(source):
    modes = {STATE: "mean_std", "action": "min_max", CAMERA: "mean_std"}
    raw, batch = (batch_of(source, Policy(normalize=some), device="cpu") for some in ({}, modes))
    np.testing.assert_allclose(batch[STATE].mean(0), 0, atol=1e-5)
    np.testing.assert_allclose(batch[STATE].std(0, correction=0), 1, atol=1e-5)
    np.testing.assert_allclose(batch["action"].amin((0, 1)), -1, atol=1e-5)
    np.testing.assert_allclose(batch["action"].amax((0, 1)), 1, atol=1e-5)
    stats = source.stats[CAMERA]
    np.testing.assert_allclose(batch[CAMERA], (raw[CAMERA].numpy() - stats["mean"]) / stats["std"], atol=1e-5)
    policy = pickle.loads(pickle.dumps(Policy(normalize=modes, stats=source.stats)))
    np.testing.assert_allclose(policy.unnormalize("action", batch["action"]), raw["action"], atol=1e-5)


def test_quantiles_and_constant_values():
    stats = {"action": {"q01": [0, 5], "q99": [4, 5]}}
    batch = Policy(normalize={"action": "quantiles"}, stats=stats).on_device(
        {"action": torch.tensor([[3, 5.5]])}
    )
    assert batch["action"].tolist() == [[0.5, 0.5]]


@pytest.mark.parametrize("mode", ["mean_std", "min_max", "quantiles"])
def test_a_dimension_that_never_varies_becomes_zero(mode):
    samples = [{"action": np.float32([n, 7])} for n in range(5)]
    assert not batch_of(samples, Policy(normalize={"action": mode}), device="cpu")["action"][:, 1].any()


def test_a_mix_pools_its_statistics(clean, source, tmp_path):
    write(tmp_path, [20, 4], seed=1)
    mix = fd.Mix([source, LeRobot(tmp_path, delta_timestamps=OFFSETS)]).map(dict)
    task = Policy(normalize={STATE: "mean_std"})
    batch = batch_of(mix, task, device="cpu")
    np.testing.assert_allclose(batch[STATE].mean(0), 0, atol=1e-5)
    np.testing.assert_allclose(batch[STATE].std(0, correction=0), 1, atol=1e-5)
    named = Policy(normalize={STATE: "mean_std"}, stats=[str(clean.root), str(tmp_path)])
    np.testing.assert_allclose(batch_of(source, named, device="cpu")[STATE], batch[STATE][:34], atol=1e-5)
    np.testing.assert_allclose(batch_of(source, task, device="cpu")[STATE].mean(0), 0, atol=1e-5)


def test_mixed_sets_must_fit_together(clean, source, tmp_path):
    with pytest.raises(fd.DataError, match=r"only some samples.*action_is_pad"):
        batch_of(fd.Mix([source, LeRobot(clean.root, cameras=[])]), Policy())
    write(tmp_path, [3], size=(16, 16))
    mix = fd.Mix([source, LeRobot(tmp_path, delta_timestamps=OFFSETS)])
    with pytest.raises(fd.DataError, match=f"'{CAMERA}' has the shapes"):
        batch_of(mix, Policy())
    assert batch_of(mix, Policy(size=8))[CAMERA].shape == (37, 3, 3, 8, 8)


def test_missing_statistics_fail_before_the_first_batch(source):
    with pytest.raises(fd.DataError, match="'actoin' by mean_std"):
        fd.Loader(source, task=Policy(normalize={"actoin": "mean_std"}))
    with pytest.raises(fd.DataError, match="q01 and q99"):
        Policy(normalize={"action": "quantiles"}, stats=source.stats)


@pytest.mark.parametrize(
    "options", [{"crop": 1.5}, {"size": (1, 2, 3)}, {"color": 2}, {"normalize": {"a": "std"}}]
)
def test_wrong_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Policy(**options)


def test_the_picture_shows_frames_as_they_were_before_normalising(clean):
    source = LeRobot(clean.root, episodes=[2], delta_timestamps=OFFSETS)
    policy = Policy(normalize={CAMERA: "mean_std"}, stats=source)
    picture = policy.make_plan(fd.protocol.Setting()).draw(batch_of(source, policy, device="cpu"), None)
    assert picture.getpixel((20, 45)) == pytest.approx(clean.episodes[2][CAMERA][0, :, 6, 6].tolist(), abs=3)
    assert picture.getpixel((picture.width - 3, picture.height - 1)) == (255, 214, 214)  # padded actions


@pytest.mark.gpu
def test_on_a_gpu(source):
    task = Policy(normalize={STATE: "mean_std"})
    there, here = (batch_of(source, task, device=device) for device in ("cuda", "cpu"))
    for key in (CAMERA, STATE):
        torch.testing.assert_close(there[key].cpu(), here[key])
