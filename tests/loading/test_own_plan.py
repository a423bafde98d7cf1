"""A Task that is written on the public names alone gets what the built-in ones get."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import flash_data as fd

CLIPS = [{"audio": np.full(6, n + 1, np.float32), "speaker": n} for n in range(12)]


class Halve(fd.Op):
    place, is_random = "native", False

    def apply(self, batch, seeds):
        return batch.changed(
            **{name: np.stack(batch.columns[name])[:, ::2] / 2 for name in batch.names("waveform")}
        )


class Gain(fd.Op):
    place = "native"

    def apply(self, batch, seeds):
        gains = (1 + fd.protocol.uniforms(seeds, 1)).astype(np.float32)
        return batch.changed(**{name: batch.columns[name] * gains for name in batch.names("waveform")})


class Negate(fd.Op):
    place = "device"

    def apply(self, batch, seeds):
        return {**batch, "audio": -batch["audio"]}


class Audio(fd.Task):
    def make_plan(self, setting):
        ops = [Gain()] if self.training else []
        return fd.protocol.Plan(roles={"audio": "waveform"}, cached=[Halve()], ops=ops, device=[Negate()])


def calling_super(step):
    def method(self, *arguments):
        return getattr(Audio, step)(self, *arguments)

    return type("Own", (Audio,), {step: method})()


def epoch(task, **options):
    with fd.Loader(CLIPS, 4, task=task, device="cpu", **{"num_workers": 0} | options) as loader:
        return list(loader)


def test_each_part_runs_once():
    for train in (False, True):
        batch = epoch(Audio(), train=train)[0]
        gains = batch["audio"][:, 0] / -((batch["speaker"] + 1) / 2)
        assert ((gains > 1) & (gains < 2)).all() if train else (gains == 1).all()


@pytest.mark.timeout(120)
@pytest.mark.parametrize("step", [None, "prepare", "augment", "finish", "collate", "on_device"])
@pytest.mark.parametrize("train", [False, True])
def test_own_steps_caches_and_workers_change_nothing(step, train):
    task, expected = calling_super(step) if step else Audio(), epoch(Audio(), train=train)
    for options in ({}, {"cache": "memory"}, {"num_workers": 2, "executor": "thread"}):
        torch.testing.assert_close(epoch(task, train=train, **options), expected)
    if step is None:
        torch.testing.assert_close(epoch(task, train=train, num_workers=1, executor="process"), expected)


def test_a_sample_without_the_role_can_be_skipped():
    with fd.Loader([*CLIPS, {"speaker": 99}], 4, task=Audio(), device="cpu", on_error="skip") as loader:
        assert sorted(torch.cat([batch["speaker"] for batch in loader]).tolist()) == list(range(12))


@pytest.mark.parametrize(
    ("parts", "samples", "words"),
    [
        ({"ops": [Gain]}, CLIPS, "of fd.Op"),
        ({"ops": [type("Far", (Gain,), {"place": "gpu"})()]}, CLIPS, "place"),
        ({"cached": [Gain()], "roles": {"audio": "waveform"}}, CLIPS, "no seeds"),
        ({"ops": [type("Mute", (fd.Op,), {"apply": lambda *_: None})()]}, CLIPS, "Mute.apply must return"),
        ({"ops": [Gain()]}, [(np.ones(3), 0)], "made of dicts"),
        ({"device": [Negate()]}, CLIPS, "device="),
    ],
)
def test_mistakes_are_named(parts, samples, words):
    task = type("Own", (fd.Task,), {"make_plan": lambda self, setting: fd.protocol.Plan(**parts)})()
    with pytest.raises((TypeError, ValueError), match=words):
        list(fd.Loader(samples, 4, task=task, num_workers=0, cache="memory"))


class Paint(fd.Op):
    is_random = False

    def __init__(self, level):
        self.level = level

    def apply(self, batch, seeds):
        return batch.changed(image=[torch.full_like(sample["image"], self.level) for sample in batch])


class Extended(fd.vision.Classification):
    def __init__(self, **ops):
        super().__init__(8)
        self.ops = ops

    def make_plan(self, setting):
        plan = super().make_plan(setting)
        return replace(plan, **{part: [*getattr(plan, part), op] for part, op in self.ops.items()})


def test_ops_that_are_added_to_a_built_in_plan_are_never_left_out():
    photos = fd.as_source([(np.zeros((8, 8, 3), np.uint8), 0)] * 2)
    for level in (1, 2):
        (batch,) = fd.Loader(photos, 2, task=Extended(cached=Paint(level)), cache="memory", num_workers=0)
        assert batch[0].unique().tolist() == [level]
    with pytest.raises(ValueError, match="device="):
        list(fd.Loader(photos, 2, task=Extended(device=Negate()), num_workers=0))
