"""The Task: what a batch looks like, and how a subclass's own steps enter its Plan."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from flash_data.core.batch import Batch
from flash_data.core.info import Info
from flash_data.core.plan import Call, Explained, Op, Plan, Samples, Setting, each_sample, own_copy, run_ops
from flash_data.support.randomness import each_seeded, hashed, key_of, seed_from

_STEPS = ("prepare", "augment", "finish", "collate")
_PREPARE = key_of("prepare")
_REST = "__rest__"  # the column of the fields that a user's step has added


@dataclass
class Binding:
    """Ties a loader's copy of a Task to the pass that is under way.

    Attributes:
        plan: As `make_plan` gave it. The Task's steps are its parts.
        seeds: Those of the batch that is next for `on_device`.
    """

    stage: tuple[str, bool]
    setting: Setting
    plan: Plan
    seeds: np.ndarray | None = None


class Task:
    """Turns samples into the batch a model wants. Override the steps you need.

    They run in this order: `prepare`, the cache if there is one, `augment`, `finish`, `collate`, the copy
    to the device, `on_device`. Each loader works on its own copy and sets `training` and `stage` on it.
    """

    training: bool = False
    stage: str = "val"
    _binding: Binding | None = None

    def prepare(self, sample: Any) -> Any:
        """Deterministic work, which a cache may keep. By default images become uint8 CHW tensors.

        Args:
            sample: From the source, after `transform`. Do not change its arrays in place.

        Returns:
            The sample for `augment`, or in evaluation for `finish`.

        Raises:
            DataError: The sample is unusable, so that `on_error="skip"` may leave it out.
        """
        plan = plan_of(self)
        return plan.to_samples(run_ops(plan.cached, plan.gather([sample])))[0]

    def augment(self, sample: Any, rng: np.random.Generator) -> Any:
        """Random work, in training only. `rng` depends on the seed, the epoch and the sample alone.

        Args:
            sample: From `prepare` or the cache, after the loader's `augment=`.
            rng: Valid during this call only.

        Returns:
            The sample for `finish`.
        """
        trainee = self if self.training else in_stage(self, "train")  # when it is called by hand
        return _alone(plan_of(trainee), sample, seed_from(rng))

    def finish(self, sample: Any) -> Any:
        """Work on each sample after augmentation, at every stage.

        Args:
            sample: From `augment`, or in evaluation from `prepare`.

        Returns:
            The sample for `collate`.
        """
        plan = plan_of(self)
        if not self.training:
            return _alone(plan, sample, np.zeros(1, np.uint64))
        return sample if plan.catch_up is None else plan.catch_up(sample)

    def collate(self, samples: list[Any]) -> Any:
        """Join samples into a batch. By default as torch's DataLoader does, and None is kept in a list.

        Args:
            samples: One rank's samples of a step, from `finish`.

        Returns:
            The batch, whose tensors are copied to the device.
        """
        plan = plan_of(self)
        return plan.layout(plan.regather(samples))

    def on_device(self, batch: Any) -> Any:
        """Work on the batch once it is on the device, such as conversion to float.

        Args:
            batch: From `collate`.

        Returns:
            What the model receives.
        """
        seeds = None if self._binding is None else self._binding.seeds
        if seeds is None:
            seeds = torch.randint(1 << 62, (1,)).numpy().astype(np.uint64)
        return plan_of(self).on_device(batch, seeds)

    def explain(self) -> Explained:
        """What is done to a training batch, in order.

        Returns:
            A `(step, place)` for each step. The place is "native" for built-in work in the workers, "python"
            for your own code or where the C extension is missing, and "device" after the copy.
        """
        setting = Setting() if self._binding is None else replace(self._binding.setting, epoch=None)
        trainee = in_stage(self, "train")
        return explained(trainee, with_own_steps(trainee, bound(trainee, setting)))

    def receive_info(self, info: Info) -> None:
        """Learn what the source knows. A loader calls this once on its own copy, before the first batch.

        Args:
            info: The source's. Copies of a Task share their attributes, so replace them, not their contents.
        """

    def make_plan(self, setting: Setting) -> Plan:
        """What a loader runs, asked once a pass. Override it to do the work for a whole batch at once.

        The five steps above then run parts of that Plan, so a subclass may still override any of them.

        Args:
            setting: The source's Info, the epoch and the device.

        Returns:
            A `fd.protocol.Plan` for this Task's `stage`.
        """
        return Plan(gather=_as_they_are, regather=_as_they_are, cache_key="decoded images")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_binding"}


def in_stage(task: Task, stage: str) -> Task:
    """A copy of the Task for this stage."""
    task = copy.copy(task)
    task.training, task.stage = stage == "train", stage
    return task


def plan_of(task: Task) -> Plan:
    """The Plan of the pass that the Task is in, or else a new one."""
    binding = task._binding
    if binding is not None and binding.stage == (task.stage, task.training):
        return binding.plan
    return task.make_plan(Setting() if binding is None else binding.setting)


def note_seeds(task: Task, seeds: np.ndarray) -> None:
    """Tell the Task which batch its `on_device` will get next, from the loader or from the user."""
    assert task._binding is not None
    task._binding.seeds = seeds


def is_replaced(task: Task, step: str) -> bool:
    """Whether a subclass, or the instance, has put its own code in place of this step."""
    return getattr(type(task), step) is not getattr(Task, step) or step in vars(task)


def replaced_steps(task: Task) -> list[str]:
    """Those that run in the workers."""
    return [step for step in _STEPS if is_replaced(task, step)]


def has_on_device(task: Task) -> bool:
    return is_replaced(task, "on_device") or bool(plan_of(task).device)


def runs_user_code(task: Task, plan: Plan) -> bool:
    """Whether the workers call Python for each sample, for which `executor="auto"` picks processes."""
    return is_replaced(task, "collate") or any(op.place == "python" for op in (*plan.cached, *plan.ops))


def explained(task: Task, plan: Plan) -> Explained:
    """Each step and its place, for a Plan `with_own_steps`."""
    steps: Explained = [] if plan.decoding is None else [("decode", plan.decoding)]
    steps += [entry for op in (*plan.cached, *plan.ops) for entry in op.explain()]
    steps.append(("collate", "python" if is_replaced(task, "collate") else "native"))
    steps += [entry for op in plan.device for entry in op.explain()]
    if has_on_device(task):
        steps.append(("on_device", "device"))
    return steps


def bound(task: Task, setting: Setting) -> Plan:
    """The Task's own Plan for a pass, whose parts its steps will run from now on.

    Raises:
        TypeError: The source demands what the Plan does not do.
    """
    plan = task.make_plan(setting)
    for name, demand in setting.info.demands.items():
        if name not in plan.meets:
            raise TypeError(demand.refusal(type(task).__name__))
    task._binding = Binding((task.stage, task.training), setting, plan)
    return plan


def with_own_steps(task: Task, plan: Plan, augments: Sequence[Op] = ()) -> Plan:
    """The Plan with an op for each step of the user's, and the ways from columns to samples and back.

    Args:
        augments: Ops on a list of samples, for the loader's `augment=`.
    """
    replaced = replaced_steps(task)
    # The Plan's own ops take columns. Those before and after them are the user's, and take samples.
    before = list(augments)
    own = plan.ops
    after: list[Op] = []
    if task.training and "augment" in replaced:
        before.append(each_sample("augment", task.augment))
        own = []
    if "finish" in replaced:
        after.append(each_sample("finish", lambda sample, _: task.finish(sample)))
        own = own if task.training else []
    elif task.training and "augment" in replaced and (catch_up := plan.catch_up):
        after.append(Call(lambda samples, _: list(map(catch_up, samples))))

    to_samples = Call(lambda batch, _: _to_samples(plan, batch))
    ops: list[Op] = []
    has_samples = "prepare" in replaced
    if before:
        ops += before if has_samples else [to_samples, *before]
        has_samples = True
    if own:
        is_followed = bool(after) or "collate" in replaced
        ops += [Call(functools.partial(_regathered, plan, is_followed)), *own] if has_samples else own
        has_samples = False
    if after or "collate" in replaced:
        ops += after if has_samples else [to_samples, *after]
        has_samples = True
    if has_samples and "collate" not in replaced:
        ops.append(Call(functools.partial(_regathered, plan, False)))

    result = replace(plan, ops=ops)
    if "collate" in replaced:
        result = replace(result, layout=task.collate)  # type: ignore[arg-type]
    return _with_own_prepare(task, result) if "prepare" in replaced else result


def _with_own_prepare(task: Task, plan: Plan) -> Plan:
    def prepare(samples: Samples, seeds: np.ndarray) -> list[Any]:
        # With seeds of its own, so that later draws are the same whether or not a cache spares it.
        return [task.prepare(own_copy(sample)) for sample in each_seeded(samples, hashed(_PREPARE, seeds))]

    return replace(
        plan,
        decoding=None,
        gather=_as_they_are,
        cached=[Call(prepare, [("prepare", "python")], "python")],
        store=list,
        stores_alone=False,
        regather=_as_they_are,
        cache_key=(plan.cache_key, copy.copy(task).prepare),
    )


def _as_they_are(samples: Any) -> Any:
    return samples


def _alone(plan: Plan, sample: Any, seeds: np.ndarray) -> Any:
    """The Plan's ops after the cache, on one prepared sample."""
    if not plan.ops:
        return sample
    return _to_samples(plan, run_ops(plan.ops, _with_the_rest(plan, [sample]), seeds))[0]


def _regathered(plan: Plan, is_followed: bool, samples: Samples, seeds: np.ndarray) -> Batch:
    return _with_the_rest(plan, samples) if is_followed else plan.regather(samples)


def _with_the_rest(plan: Plan, samples: Samples) -> Batch:
    """A Batch that also carries the fields which the Plan does not know, for the user's next step."""
    batch = plan.regather(samples)
    rest = [
        {name: value for name, value in sample.items() if name not in batch.columns}
        if isinstance(sample, Mapping)
        else {}
        for sample in samples
    ]
    return batch.changed(**{_REST: rest}) if any(rest) else batch


def _to_samples(plan: Plan, batch: Batch) -> list[Any]:
    rest = batch.columns.get(_REST) if isinstance(batch, Batch) else None
    if rest is None:
        return plan.to_samples(batch)
    rows = plan.to_samples(batch.changed(**{_REST: None}))
    return [others | row for others, row in zip(rest, rows, strict=True)]
