"""Statistics describe what the model gets."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torchvision.transforms import v2

import flash_data as fd
from flash_data.episodes import LeRobot, Policy, Windows, measure_stats, statistics
from flash_data.support.counters import collecting
from tests.episodes.support import CAMERA, assert_standard, batch_of, robot

STATE, ACTION = "observation.state", {"action": "mean_std"}


def doubled(key):
    return lambda sample: {**sample, key: sample[key] * 2}


def in_place(sample):
    sample["action"] -= sample["state"][1]
    return sample


def rarely(sample):
    return {**sample, "action": sample["action"] + 1000} if sample["state"][1, 0] == RARE else sample


RARE = robot(2)[77]["state"][1, 0]


@pytest.mark.parametrize("function", [doubled("action"), in_place, rarely], ids=["new", "in place", "rarely"])
@pytest.mark.parametrize("wrap", [lambda s: s, lambda s: s.cache(), lambda s: fd.Mix([s]).map(dict)])
def test_a_key_that_a_map_changes_is_measured(function, wrap):
    assert_standard(batch_of(wrap(robot(2).map(function)), Policy(normalize=ACTION))["action"])


def test_the_stats_of_a_mapped_source_describe_what_it_gives():
    mapped = robot(2, episodes=[0]).map(doubled("action"))
    actions = np.concatenate([sample["action"] for sample in mapped])
    np.testing.assert_allclose(mapped.stats["action"]["mean"], actions.mean(0), rtol=1e-5)


def is_early(sample):
    return sample["episode_index"] < 3


def clipped(sample):
    return {**sample, "action": np.clip(sample["action"], -2, 2)}


CHOICES = {
    "episodes": lambda root: LeRobot(root, episodes=":60%"),
    "split": lambda root: LeRobot(root).split(0.6, 0.4)[0],
    "filter": lambda root: LeRobot(root).filter(is_early),
    "mixed and split": lambda root: fd.Mix([LeRobot(root)]).split(0.6, 0.4)[0],
    "mixed and filtered": lambda root: fd.Mix([LeRobot(root)]).filter(is_early),
    "clipped": lambda root: LeRobot(root).map(clipped),
}


@pytest.mark.parametrize("choice", CHOICES)
def test_statistics_are_those_of_the_samples_that_training_gets(clean, choice):
    source = CHOICES[choice](clean.root)
    policy = Policy(normalize={"action": "min_max", STATE: "mean_std", CAMERA: "mean_std"})
    [batch] = fd.Loader(source, 100, task=policy, device="cpu", num_workers=0)
    assert_standard(batch[STATE])
    assert_standard(batch[CAMERA].movedim(1, -1))
    np.testing.assert_allclose(batch["action"].abs().amax(0), 1, atol=1e-5)


def test_a_users_function_sees_real_samples_alone(clean):
    real = {sample[CAMERA].tobytes() for sample in LeRobot(clean.root)}
    seen = set()

    def note(value):
        frame = value[CAMERA] if isinstance(value, dict) else value.numpy()
        seen.add(frame.tobytes())
        return value

    mix = fd.Mix([LeRobot(clean.root).map(note).filter(note), LeRobot(clean.root, cameras=[], episodes=[0])])
    policy = Policy(normalize=ACTION, recipe=[v2.Resize((4, 6))])
    batches = list(fd.Loader(mix, 1, task=policy, device="cpu", num_workers=0))
    assert {batch[CAMERA].shape for batch in batches} == {(1, 3, 4, 6)} and seen == real


def test_a_recipes_function_gets_no_stand_in_for_a_missing_camera():
    def halved(frame):
        assert frame.any()
        return frame[:, ::2, ::2]

    both, one, none = (robot(2, cameras=names, rows=6) for names in (["top", "wrist"], ["top"], []))
    options = {"task": Policy(recipe=halved), "device": "cpu", "num_workers": 0}
    assert {b["wrist"].shape for b in fd.Loader(fd.Mix([both, one]), 1, **options)} == {(1, 2, 3, 8, 8)}
    with pytest.raises(ValueError, match="unknown how large"):
        list(fd.Loader(fd.Mix([both, none]), 1, **options))


@pytest.mark.parametrize("step", ["prepare", "finish"])
def test_a_subclass_that_changes_a_key_is_measured_too(step):
    own = type("Own", (Policy,), {step: lambda self, sample: doubled("action")(sample)})
    assert_standard(batch_of(robot(2), own(normalize=ACTION))["action"])


def test_measured_statistics_are_numpys():
    source = robot(3)
    actions = np.concatenate([sample["action"] - sample["state"][1] for sample in source])
    found = measure_stats(source, relative={"action": "state"})["action"]
    for name in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(found[name], getattr(actions, name)(0), atol=1e-5)
    for name, share in statistics.QUANTILES.items():
        np.testing.assert_allclose(found[name], np.quantile(actions, share, 0), atol=1e-5)


def test_quantiles_of_many_values_come_from_a_bounded_sample_of_every_step(monkeypatch):
    monkeypatch.setattr(statistics, "_QUANTILE_ROWS", 2000)
    table = pa.table({"episode_index": [0] * 20_000, "x": np.arange(20_000) % 2 * 10.0})
    found = measure_stats(Windows(table, delta_steps={"x": [0, 1]}))["x"]
    assert (found["q10"], found["q90"], found["count"]) == (0, 10, 40_000)
    assert measure_stats(Windows(table), max_samples=500)["x"]["mean"] == pytest.approx(5, abs=1)


def test_video_is_decoded_only_for_what_needs_it(clean):
    source = LeRobot(clean.root)
    with collecting() as figures:
        found = measure_stats(source)
        measure_stats(source.split(0.5, 0.5)[0], keys=[STATE])
        fd.Loader(source, task=Policy(normalize={"action": "quantiles", CAMERA: "mean_std"}), device="cpu")
    assert not figures.get("frames_decoded")
    assert np.array_equal(found[CAMERA]["mean"], source.stats[CAMERA]["mean"])
    darker = source.map(lambda s: {**s, CAMERA: s[CAMERA] // 2, "light": s[CAMERA].mean(dtype=np.float32)})
    found, frames = measure_stats(darker), np.stack([sample[CAMERA] for sample in source])
    np.testing.assert_allclose(found[CAMERA]["mean"].ravel(), (frames // 2).mean((0, 2, 3)) / 255, atol=1e-5)
    np.testing.assert_allclose(found["light"]["mean"], frames.mean(), rtol=1e-5)


def test_a_map_that_draws_gives_the_same_statistics_anywhere():
    noisy = robot(2).map(lambda sample: {**sample, "action": sample["action"] + np.random.normal()})
    found = []
    for seed in (1, 2):
        np.random.seed(seed)
        found.append(measure_stats(noisy)["action"]["mean"])
        assert np.random.random() == np.random.RandomState(seed).random()
    assert np.array_equal(*found)


def test_any_source_of_dicts_is_measured_but_a_stream_is_not_used_up():
    samples = [{"action": np.float32([n, -2 * n])} for n in range(9)]
    assert_standard(batch_of(samples, Policy(normalize=ACTION))["action"])
    with pytest.raises(fd.DataError, match="measure_stats"):
        fd.Loader(fd.Stream(lambda: iter(samples)), task=Policy(normalize=ACTION))


@pytest.mark.parametrize("shape", [(1,), (2,), (3, 1), (1, 1, 3)])
def test_statistics_of_another_shape_are_refused(shape):
    policy = Policy(normalize=ACTION, stats={"action": {"mean": np.zeros(shape), "std": np.ones(shape)}})
    with pytest.raises(fd.DataError, match=r"'action' has the shape.*statistics"):
        policy.on_device({"action": torch.zeros(3, 3, 3)})
    with pytest.raises(fd.DataError, match=r"'action' has the shape \[3\]"):
        fd.Loader(robot(3), task=policy)


def test_predictions_of_another_shape_are_refused():
    with pytest.raises(fd.DataError, match="shape"):
        Policy(normalize=ACTION, stats=robot(3).stats).unnormalize("action", torch.zeros(3, 1))


@pytest.mark.parametrize("shape", [(3,), (3, 1, 1), (1, 1, 3), (1, 3, 1, 1)])
@pytest.mark.parametrize("side", [3, 8])
def test_a_cameras_three_numbers_are_its_channels(shape, side):
    mean, std = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
    given = {"cam": {"mean": mean.reshape(shape), "std": std.reshape(shape)}}
    samples = [{"cam": np.full((3, side, side), 255, np.uint8)}]
    frames = batch_of(samples, Policy(normalize={"cam": "mean_std"}, stats=given))["cam"]
    np.testing.assert_allclose(frames[0, :, 0, 1], (1 - mean) / std, rtol=1e-5)
    with pytest.raises(fd.DataError, match="255"):
        batch_of(
            samples, Policy(normalize={"cam": "mean_std"}, stats={"cam": {"mean": mean * 255, "std": std}})
        )


def test_statistics_from_before_a_change_are_refused():
    source, relative = robot(3), {"action": "state"}
    right = measure_stats(source, relative=relative)
    assert_standard(batch_of(source, Policy(normalize=ACTION, relative=relative, stats=right))["action"])
    assert_standard(batch_of(source, Policy(normalize=ACTION, relative=relative, stats=source))["action"])
    scaled = source.map(lambda sample: {**sample, "action": sample["action"] / 100})
    for changed, options in ((source, {"relative": relative}), (scaled, {})):
        with pytest.raises(ValueError, match="describe it as it is stored"):
            batch_of(changed, Policy(normalize=ACTION, stats=source.stats, **options))
    nudged = source.map(lambda sample: {**sample, "action": sample["action"] + 0.01})
    assert batch_of(nudged, Policy(normalize=ACTION, stats=source.stats))["action"].abs().max() < 5


def test_evaluation_goes_by_trainings_statistics_or_is_refused():
    policy, train, other = Policy(normalize=ACTION), robot(2), robot(2, seed=1, scale=3)
    with pytest.raises(ValueError, match="training's statistics"):
        batch_of(other, policy, train=False)
    stored, stats = batch_of(other, Policy())["action"], train.stats["action"]
    expected = (stored - torch.from_numpy(stats["mean"])) / torch.from_numpy(stats["std"])
    training = fd.Loader(train, task=policy, device="cpu")
    for task in (policy, training.task, Policy(normalize=ACTION, stats=train)):
        torch.testing.assert_close(batch_of(other, task, train=False)["action"], expected)


def test_a_loader_needs_a_device_to_normalise():
    source = robot(2, cameras=["cam"])
    recipe = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.5] * 3)]
    for task in (Policy(normalize=ACTION), Policy(recipe=recipe)):
        with pytest.raises(ValueError, match="device"):
            next(iter(fd.Loader(source, task=task)))
        assert next(iter(fd.Loader(source, task=task, device=None)))["cam"].dtype == torch.uint8
    assert next(iter(fd.Loader(source, task=Policy(crop=8, relative={"action": "state"}))))


def test_an_observation_must_be_said_to_have_had_trainings_map():
    policy = Policy()
    source = robot(2).map(lambda sample: {**sample, "state": sample["state"] / 100})
    fd.Loader(source, task=policy)
    state = source[0]["state"]
    with pytest.raises(ValueError, match=r"map changed state.*mapped=True"):
        policy.prepare_observation({"state": state})
    np.testing.assert_array_equal(
        policy.prepare_observation({"state": state}, mapped=True)["state"][0], state
    )


@pytest.mark.parametrize("cut", ["1%", "50%", "90%", "99%"])
def test_a_percent_range_leaves_neither_side_empty(cut):
    first, second = (robot(1, episodes=text).episodes for text in (f":{cut}", f"{cut}:"))
    assert first and second and first + second == [0, 1, 2]


@pytest.mark.parametrize("bad", [None, [1.0]], ids=["null", "short"])
@pytest.mark.parametrize("in_memory", [False, True])
def test_a_faulty_row_is_left_out_of_the_statistics(tmp_path, bad, in_memory):
    rows = [[1.0, 2.0], [3.0, 6.0]] * 200
    table = pa.table({"episode_index": [0] * 401, "action": [*rows, bad]})
    pq.write_table(table, tmp_path / "rows.parquet")
    stats = Windows(table if in_memory else tmp_path / "rows.parquet").stats["action"]
    assert (stats["mean"].tolist(), stats["count"]) == ([2, 4], 400)


def test_a_subclass_of_mix_is_not_measured_as_if_it_changed_nothing():
    class Doubled(fd.Mix):
        def __getitem__(self, index):
            return doubled("action")(super().__getitem__(index))

    mix = Doubled([robot(2), robot(2, seed=1)])
    for measure in (
        lambda: measure_stats(mix),
        lambda: Policy(normalize=ACTION, stats=mix),
        lambda: batch_of(mix, Policy(normalize=ACTION)),
    ):
        with pytest.raises(TypeError, match=r"__getitem__.*\.map\(\)"):
            measure()
    assert len(batch_of(mix, Policy())["action"]) == len(mix)


def test_a_mask_is_not_taken_for_the_episodes_0_and_1():
    with pytest.raises(TypeError, match="mask"):
        robot(1, episodes=np.array([True, False, True]))
