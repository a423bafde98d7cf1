"""Several robots in one batch."""

import numpy as np
import pytest
import torch

import flash_data as fd
from flash_data.episodes import LeRobot, Policy
from tests.episodes.support import CAMERA, assert_standard, batch_of, robot

RULES = {"normalize": {"action": "mean_std"}, "pad_to": {"action": 6, "state": 6}}


@pytest.fixture(scope="module")
def robots():
    return [robot(2, cameras=["top"], rows=30), robot(5, scale=1000, cameras=["top", "wrist"], rows=30)]


class Stepwise(Policy):
    def collate(self, samples):
        return super().collate(samples)


@pytest.mark.parametrize("kind", [Policy, Stepwise])
def test_each_robot_is_relative_padded_and_normalised_by_itself(robots, kind):
    policy = kind(**RULES, relative={"action": "state"}, per_source=True)
    batch = batch_of(fd.Mix(robots), policy, shuffle=True)
    back = policy.unnormalize("action", batch["action"], batch=batch)
    assert batch["action"].shape == (60, 3, 6) and back.shape == (60, 3, 5)
    for number, (source, dims) in enumerate(zip(robots, (2, 5), strict=True)):
        rows = batch["dataset_index"] == number
        assert_standard(batch["action"][rows, :, :dims])
        assert not batch["action"][rows, :, dims:].any() and not back[rows, :, dims:].any()
        assert batch["action_dim_is_pad"][rows].tolist() == [[dim >= dims for dim in range(6)]] * 30
        raw = batch_of(source, Policy())["action"]
        torch.testing.assert_close(back[rows, :, :dims].sort(0).values, raw.sort(0).values)


def test_pooled_statistics_leave_padding_out():
    sources = [robot(2, delta_steps={}), robot(5, rows=60, delta_steps={})]
    policy = Policy(**RULES)
    actions = batch_of(fd.Mix(sources), policy)["action"]
    assert_standard(actions[:, :2])
    assert_standard(actions[120:, 2:5])
    assert not actions[:120, 2:].any()
    back = policy.unnormalize("action", actions[:120].numpy(), dataset_index=0)
    np.testing.assert_allclose(back, [sample["action"] for sample in sources[0]], rtol=1e-5)


def test_sets_that_a_map_makes_alike_are_pooled():
    padded = robot(2).map(lambda s: {**s, "action": np.pad(s["action"], ((0, 0), (0, 3))), "state": 0.0})
    other = robot(5).map(lambda s: {**s, "action": s["action"] * 2, "state": 0.0})
    assert_standard(batch_of(fd.Mix([other, padded]), Policy(normalize=RULES["normalize"]))["action"])


@pytest.mark.parametrize("kind", [Policy, Stepwise])
@pytest.mark.parametrize("size", [60, 20])
def test_a_camera_that_a_robot_lacks_is_zeros_with_a_flag(robots, kind, size):
    policy = kind(crop=12, color=0.2, normalize={"wrist": "mean_std"}, pad_to=RULES["pad_to"])
    batches = list(fd.Loader(fd.Mix(robots), size, task=policy, shuffle=False, device="cpu", num_workers=0))
    assert all(batch.keys() == batches[0].keys() and "top_is_missing" not in batch for batch in batches)
    frames, missing, pads = (
        torch.cat([b[f"wrist{end}"] for b in batches]) for end in ("", "_is_missing", "_is_pad")
    )
    assert frames.shape == (60, 2, 3, 12, 12)
    assert missing.tolist() == [True] * 30 + [False] * 30 == (frames == 0).flatten(1).all(1).tolist()
    assert pads[:30].all() and not pads[30:, 1].any()


def test_given_statistics_go_by_data_set(robots):
    expected = batch_of(fd.Mix(robots), Policy(**RULES, per_source=True))["action"]
    for stats in (robots[::-1], [source.stats for source in robots]):
        assert torch.equal(
            batch_of(fd.Mix(robots), Policy(**RULES, per_source=True, stats=stats))["action"], expected
        )
    with pytest.raises(fd.DataError, match="an entry for each"):
        batch_of(fd.Mix(robots), Policy(**RULES, per_source=True, stats=robots[0].stats))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"normalize": {"action": "mean_std"}}, "pad_to"),
        ({"pad_to": {"action": 4}}, "more than 4"),
        ({"relative": {"action": "episode_index"}}, "cannot be relative"),
        ({"relative": {"action": "stat"}}, "relative names 'stat'"),
    ],
)
def test_what_cannot_fit_fails_before_the_first_batch(robots, options, message):
    with pytest.raises(fd.DataError, match=message):
        fd.Loader(fd.Mix(robots), task=Policy(**options))


def test_relative_needs_the_anchor_step_wherever_it_is_in_the_window():
    policy = Policy(relative={"action": "state"})
    source = robot(2, delta_steps={"state": [-2, 0, 3], "action": [0, 1]})
    raw, batch = batch_of(source, Policy()), batch_of(source, policy)
    assert torch.equal(batch["action"], raw["action"] - raw["state"][:, 1:2])
    with pytest.raises(ValueError, match="batch="):
        policy.unnormalize("action", batch["action"])
    with pytest.raises(fd.DataError, match="offset 0"):
        fd.Loader(robot(2, delta_steps={"state": [-2, -1]}), task=policy)


@pytest.mark.parametrize("sharded", [False, True])
def test_keys_and_indices_name_the_source_in_nested_mixes(sharded):
    first, second, third = (robot(1, seed=seed, rows=6) for seed in range(3))
    first = first.filter(bool) if sharded else first
    mix = fd.Mix([first, robot(1), fd.Mix([second, third])], [1, 0, 2])
    assert sorted(int(sample["dataset_index"]) for sample in mix) == [0] * 6 + [2] * 6 + [3] * 6
    reader = fd.Mix([second, fd.Mix([third, third])]).make_reader()
    assert len({reader.locate(index)[1] for index in range(18)}) == 18


def test_renamed_keys_and_steps_are_the_stored_ones(clean):
    stored = LeRobot(clean.root, delta_timestamps={CAMERA: [-0.1, 0], "action": [0, 0.2]})
    names = {CAMERA: "top", "action": "observation.state", "observation.state": "action"}
    renamed = LeRobot(clean.root, rename=names, delta_steps={"top": [-1, 0], "observation.state": [0, 2]})
    for old, new in (names | {"action_is_pad": "observation.state_is_pad"}).items():
        assert np.array_equal(stored[3][old], renamed.cache()[3][new])
    assert renamed.cameras == ["top"] and "top" in renamed.features
    assert np.array_equal(renamed.stats["action"]["mean"], stored.stats["observation.state"]["mean"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rename": {"acton": "a"}}, "did you mean 'action'"),
        ({"rename": {"action": "episode_index"}}, "both"),
        ({"delta_steps": {"action": [0.5]}}, "whole steps"),
        ({"delta_timestamps": {"action": [0]}, "fps": 10}, "two windows"),
        ({"delta_timestamps": {"action": [0]}}, "needs fps"),
    ],
)
def test_wrong_names_and_steps_are_refused(options, message):
    with pytest.raises((ValueError, fd.DataError), match=message):
        robot(1, **options)


def test_all_real_sets_share_a_batch(real_data):
    names = {
        "cosmos_droid_v30": {
            "action.gripper_position": "action",
            "observation.image.exterior_image_2_left": "side",
        },
        "gr00t_picknplace_v20": {"observation.images.ego_view": CAMERA},
    } | {f"written_{name}": {} for name in ("v21", "v30_image", "v30_video")}
    options = {"columns": [], "delta_steps": {"action": [0, 1]}}
    mix = fd.Mix(
        [LeRobot(real_data / "lerobot" / name, rename=new, **options) for name, new in names.items()], [1] * 5
    )
    policy = Policy(size=16, normalize={"action": "quantiles"}, pad_to={"action": 44}, per_source=True)
    batch = next(iter(fd.Loader(mix, 32, task=policy, device="cpu", num_workers=0)))
    widths = torch.tensor([1, 44, 4, 4, 4])[batch["dataset_index"]]
    assert len(batch["dataset_index"].unique()) == 5
    assert torch.equal((~batch["action_dim_is_pad"]).sum(1), widths)
    assert torch.equal(batch[f"{CAMERA}_is_missing"], ~batch["side_is_missing"])
    assert (batch["action"].abs() <= 1.001).float().mean() > 0.95
