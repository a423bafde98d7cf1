"""Training's statistics reach evaluation, the checkpoint and live observations."""

import argparse
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torchvision.transforms import v2

import flash_data as fd
from flash_data.episodes import Policy
from tests.episodes.support import batch_of, robot
from tests.support.ranks import run_ranks

FIXTURES = Path(__file__).parents[1] / "fixtures"
ACTION = {"action": "mean_std"}
RULES = {
    "normalize": {"action": "quantiles", "state": "mean_std", "top": "mean_std"},
    "relative": {"action": "state"},
    "pad_to": {"action": 6, "state": 6},
    "per_source": True,
}


class Model(pl.LightningModule):
    def __init__(self, make_task):
        super().__init__()
        self.layer, self.make_task, self.seen = torch.nn.Linear(1, 1), make_task, {}

    def configure_task(self, stage):
        return self.make_task()

    def training_step(self, batch):
        self.seen["train"] = batch
        return self.layer.weight.sum()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.seen["val", dataloader_idx] = batch

    def test_step(self, batch):
        self.seen["test"] = batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def trainer(**options):
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    return pl.Trainer(**{"max_epochs": 1, "accelerator": "cpu", **quiet, **options})


def data(*sources, **options):
    return fd.DataModule(*sources, **{"batch_size": 120, "shuffle": False, "num_workers": 0, **options})


def fitted(path, make_task, *sources, weights_only=False, **options):
    model, run = Model(make_task), trainer(**options)
    run.fit(model, data(*sources))
    run.save_checkpoint(path, weights_only=weights_only)
    return model


def robots(**options):
    first = robot(2, cameras=["top"], rows=30, **options)
    return [
        first,
        robot(
            5,
            scale=1000,
            cameras=["eye", "wrist"],
            rows=30,
            side=24,
            rename={"eye": "top"},
            image_size=16,
            **options,
        ),
    ]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Validation reads the robots alone, and in another order."""
    path = tmp_path_factory.mktemp("rollouts") / "model.ckpt"
    val = dict(zip("ba", robots(episodes=[2])[::-1], strict=True))
    model = fitted(path, lambda: Policy(crop=12, size=8, **RULES), fd.Mix(robots(episodes=[0, 1])), val)
    return Policy.from_checkpoint(path), [model.seen["val", 1], model.seen["val", 0]], path


def assert_part_of(prepared, batch, rows):
    for key, value in prepared.items():
        if not key.endswith("_is_pad") or "_dim_" in key:
            assert value.dtype == batch[key].dtype and torch.equal(value, batch[key][rows]), key


@pytest.mark.parametrize("number", [0, 1])
def test_an_observation_becomes_the_validation_batch(trained, number):
    policy, batch, source = trained[0], trained[1][number], robots(episodes=[2])[number]
    assert batch["dataset_index"].tolist() == [number] * 10 and batch["wrist_is_missing"].all() == (
        number == 0
    )
    raw = batch_of(source, Policy(), device=None)
    observed = {key: raw[key] for key in ("state", *source.cameras)}
    prepared = policy.prepare_observation(observed)
    assert batch.keys() - prepared.keys() == {"action", "action_is_pad", "episode_index"}
    assert_part_of(prepared, batch, slice(None))
    torch.testing.assert_close(policy.unnormalize("action", batch["action"], batch=prepared), raw["action"])
    one = {key: value[3].numpy() for key, value in observed.items()}
    assert_part_of(policy.prepare_observation(one), batch, slice(3, 4))
    one |= {"state": one["state"].astype(np.float64), "top": one["top"].transpose(0, 2, 3, 1) / 255}
    assert_part_of(policy.prepare_observation(one), batch, slice(3, 4))
    step = policy.prepare_observation({key: value[-1] for key, value in one.items()})
    for key in ("state", "top", "wrist"):
        assert torch.equal(step[key], batch[key][3:4, -1])
    assert torch.equal(step["action_anchor"], batch["action_anchor"][3:4])


def test_an_observation_has_the_stored_names_and_sizes(trained):
    stored = robot(5, scale=1000, cameras=["eye", "wrist"], rows=30, side=24, episodes=[2])[4]
    assert_part_of(trained[0].prepare_observation(stored), trained[1][1], slice(4, 5))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"stat": np.zeros(2)}, KeyError, "Did you mean 'state'"),
        ({"state": np.zeros((2, 3))}, ValueError, "shapes"),
        ({"top": np.full((2, 3, 16, 16), 255.0)}, ValueError, "from 0 to 1"),
        ({"top": np.zeros((2, 3, 20, 20), np.uint8)}, ValueError, "in training"),
        ({"dataset_index": 2}, ValueError, "must be one of"),
        ({"dataset_index": 1, "state": np.zeros((2, 5))}, KeyError, "lacks the camera 'wrist'"),
    ],
)
def test_a_wrong_observation_is_refused(trained, change, error, message):
    with pytest.raises(error, match=message):
        trained[0].prepare_observation({"state": np.zeros((2, 2)), "top": np.zeros((2, 3, 16, 16))} | change)


def test_robots_that_look_alike_must_be_named():
    policy = Policy(normalize={"state": "mean_std"}, per_source=True)
    batch = batch_of(fd.Mix([robot(2), robot(2, scale=10)]), policy)
    observation = {"state": robot(2, scale=10)[0]["state"]}
    with pytest.raises(ValueError, match="Pass dataset_index="):
        policy.prepare_observation(observation)
    assert_part_of(policy.prepare_observation(observation, dataset_index=1), batch, slice(120, 121))
    with pytest.raises(ValueError, match="dataset_index"):
        policy.unnormalize("state", batch["state"])


def test_a_policy_with_statistics_alone_prepares_observations():
    policy = Policy(size=4, normalize={"state": "mean_std", **ACTION}, stats=robot(2).stats)
    sample = robot(2, cameras=["top"], delta_steps={})[5]
    prepared = policy.prepare_observation({"state": sample["state"], "top": sample["top"], "task": "lift"})
    with pytest.raises(KeyError, match="'stat'"):
        policy.prepare_observation({"stat": sample["state"]})
    with pytest.raises(KeyError, match="Did you mean 'action'"):
        policy.unnormalize("actions", torch.zeros(2))
    assert prepared.pop("task") == ["lift"] and prepared.keys() == {"state", "top"}
    assert_part_of(prepared, batch_of([sample], policy, train=False), slice(1))
    assert policy.unnormalize("episode_index", torch.ones(1)) == 1


def test_every_stage_and_epoch_has_trainings_statistics(tmp_path):
    calls = []

    def counted(sample):
        calls.append(0)
        return {**sample, "action": sample["action"] * 2}

    train, other, path = robot(2).map(counted), robot(2, seed=1), tmp_path / "model.ckpt"
    make_task = lambda: Policy(normalize=ACTION)  # noqa: E731
    model = fitted(path, make_task, train, other, max_epochs=3, weights_only=True)
    assert len(calls) < 4.5 * 120  # three epochs and one measuring
    expected = batch_of(other, Policy(normalize=ACTION, stats=train))["action"]
    assert torch.equal(model.seen["val", 0]["action"], expected)
    for tested, sources, options in (
        (model, {}, {}),
        (Model(make_task), {}, {"ckpt_path": path}),
        (Model(make_task), {"train": train}, {}),
        (Model(lambda: Policy.from_checkpoint(path)), {"train": robot(2, seed=5)}, {}),
    ):
        trainer().test(tested, data(test=other, **sources), verbose=False, **options)
        assert torch.equal(tested.seen["test"]["action"], expected)
    given = Model(lambda: Policy(normalize=ACTION, stats=other))
    trainer().test(given, data(train, test=other), verbose=False, ckpt_path=path)
    assert torch.equal(given.seen["test"]["action"], batch_of(other, make_task())["action"])


@pytest.mark.parametrize("per_source", [False, True])
def test_statistics_stay_for_the_run_when_the_data_grows(tmp_path, per_source):
    sets, path = [robot(2), robot(2, scale=10)], tmp_path / "model.ckpt"
    make_task = lambda: Policy(normalize=ACTION, per_source=per_source)  # noqa: E731
    expected = batch_of(sets[0], make_task())["action"]
    first = fitted(path, make_task, fd.Mix(sets[:1]))
    growing = iter([fd.Mix(sets[:1]), fd.Mix(sets)])
    reloaded, resumed, fresh = Model(make_task), Model(make_task), first
    trainer(max_epochs=2, reload_dataloaders_every_n_epochs=1).fit(
        reloaded, data(lambda: next(growing), batch_size=240)
    )
    trainer(max_epochs=2).fit(
        resumed, data(fd.Mix(sets), batch_size=240, on_data_change="new_epoch"), ckpt_path=path
    )
    for model in (reloaded, resumed):
        actions = model.seen["train"]["action"]
        assert torch.equal(actions[:120], expected)
        assert (actions[120:].mean().abs() < 0.1) == per_source  # a new robot gets its own
    trainer().fit(fresh, data(sets[1]))
    assert fresh.seen["train"]["action"].mean().abs() < 0.1


class Keeper(Model):
    def __init__(self, policy):
        super().__init__(lambda: self.hparams.policy)
        self.save_hyperparameters()


def test_a_policy_among_the_hyperparameters_brings_its_statistics_back(tmp_path):
    train, other, run = robot(2), robot(2, seed=1), trainer()
    run.fit(model := Keeper(Policy(normalize=ACTION)), data(train, other))
    run.save_checkpoint(tmp_path / "model.ckpt")
    loaded = Keeper.load_from_checkpoint(tmp_path / "model.ckpt", weights_only=False)
    trainer().test(loaded, data(robot(2, seed=5), test=other), verbose=False)
    assert torch.equal(loaded.seen["test"]["action"], model.seen["val", 0]["action"])


def test_a_loaded_model_is_never_tested_with_the_statistics_of_its_test_data(tmp_path):
    make_task, other = lambda: Policy(normalize=ACTION), robot(2, seed=1)
    model = fitted(tmp_path / "model.ckpt", make_task, robot(2), other)
    loaded = Model.load_from_checkpoint(tmp_path / "model.ckpt", make_task=make_task)
    with pytest.raises(ValueError, match="training's statistics"):
        trainer().test(loaded, data(test=other), verbose=False)
    trainer().test(loaded, data(robot(2), test=other), verbose=False)
    assert torch.equal(loaded.seen["test"]["action"], model.seen["val", 0]["action"])


def test_a_robot_that_training_never_saw_has_no_statistics_of_its_own():
    sources = fd.Mix([robot(2), robot(2, scale=10)]), robot(2, seed=7)
    model = Model(lambda: Policy(normalize=ACTION, per_source=True))
    with pytest.raises(fd.DataError, match="cannot tell which"):
        trainer().fit(model, data(*sources))
    trainer().fit(model, data(sources[0], sources[1].map(lambda sample: {**sample, "dataset_index": 1})))
    assert model.seen["val", 0]["action"].mean() < -2


def test_anchors_stay_exact_in_half_precision(tmp_path):
    options = {"relative": {"action": "state"}, "normalize": ACTION}
    batch = fitted(tmp_path / "m.ckpt", lambda: Policy(**options), robot(2), precision="bf16-true").seen[
        "train"
    ]
    assert (batch["action"].dtype, batch["action_anchor"].dtype) == (torch.bfloat16, torch.float32)


class Negated(Policy):
    def prepare(self, sample):
        return {**sample, "state": -sample["state"]}


FLOATS = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4] * 3, [0.2] * 3)]
OWN = [v2.CenterCrop(10), torch.flipud]


@pytest.mark.parametrize(
    ("kind", "options", "needed"),
    [
        (Policy, {"recipe": [v2.RandomCrop(9), *FLOATS], "size": 9}, None),
        (
            Policy,
            {"eval_recipe": v2.Compose([v2.Resize(12, v2.InterpolationMode.BICUBIC), v2.Pad(1), *FLOATS])},
            None,
        ),
        (Policy, {"eval_recipe": OWN}, {"eval_recipe": OWN}),
        (Policy, {"recipe": v2.RandomCrop(9)}, {"recipe": v2.RandomCrop(9)}),
        (Policy, {"recipe": v2.RandomCrop(9)}, {"eval_recipe": v2.CenterCrop(9)}),
        (Policy, {"recipe": v2.ColorJitter(0.2)}, None),
        (Negated, {"normalize": {"state": "mean_std"}}, {}),
    ],
)
def test_the_checkpoint_repeats_evaluation_or_says_what_it_lacks(tmp_path, kind, options, needed):
    source, path = robot(2, cameras=["top"], rows=6), tmp_path / "model.ckpt"
    batch = fitted(path, lambda: kind(**options), source, source).seen["val", 0]
    if needed is not None:
        with pytest.raises(fd.DataError, match="from_checkpoint"):
            Policy.from_checkpoint(path)
    assert_part_of(
        kind.from_checkpoint(path, **needed or {}).prepare_observation(source[2]), batch, slice(2, 3)
    )


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_checkpoint_holds_plain_values_and_none_of_it_is_run(trained, tmp_path):
    checkpoint = torch.load(trained[2], weights_only=True)
    learned = checkpoint["flash_data"]["flash_data_learned"]
    assert json.loads(json.dumps(learned)) == learned
    checkpoint["hyper_parameters"] = {"a": argparse.Namespace(b=np.ones(2)), "c": Touch(tmp_path / "touched")}
    torch.save(checkpoint, tmp_path / "objects.ckpt")
    observation = robots()[0][0]
    policy = pickle.loads(pickle.dumps(Policy.from_checkpoint(tmp_path / "objects.ckpt")))
    assert_part_of(
        policy.prepare_observation(observation), trained[0].prepare_observation(observation), slice(1)
    )
    assert not (tmp_path / "touched").exists()
    (tmp_path / "cut.ckpt").write_bytes(trained[2].read_bytes()[:500])
    for path, message in (
        (FIXTURES / "checkpoint-v1.ckpt", "holds no Policy"),
        (tmp_path / "cut.ckpt", "not a checkpoint"),
    ):
        with pytest.raises(fd.DataError, match=message):
            Policy.from_checkpoint(path)


def test_a_policy_of_format_version_1_opens(tmp_path):
    torch.save({"DataModule": json.loads((FIXTURES / "policy-v1.json").read_text())}, tmp_path / "old.ckpt")
    policy = Policy.from_checkpoint(tmp_path / "old.ckpt")
    batch = policy.prepare_observation({"state": [10.0, 20.0]})
    assert policy.unnormalize("action", torch.ones(1, 3), batch=batch).tolist() == [[14, 26]]


@pytest.mark.timeout(150)
def test_ranks_agree_on_measured_statistics():
    def rank():
        np.random.seed(torch.distributed.get_rank())
        noisy = robot(2).map(lambda sample: {**sample, "action": sample["action"] + np.random.normal()})
        policy = Policy(normalize=ACTION)
        trainer(devices=2, strategy="ddp", max_steps=1).fit(Model(lambda: policy), data(noisy, batch_size=8))
        return policy.unnormalize("action", torch.ones(2)).tolist()

    first, second = run_ranks(rank, 2)
    assert first == second and min(first) > 50
