"""The Task: what a batch looks like."""

from __future__ import annotations

from typing import Any

import numpy as np

from flash_data.core.chain import STEPS, Chain
from flash_data.core.collate import collate, decode_images
from flash_data.core.info import Info
from flash_data.core.op import Place


class Task:
    """Turns samples into the batch a model wants. Override the steps you need.

    They run in this order: `prepare`, the cache if there is one, `augment`, `finish`, `collate`, the copy
    to the device, `on_device`. Each loader works on its own copy and sets `training` and `stage` on it.
    """

    training: bool = False
    stage: str = "val"

    def prepare(self, sample: Any) -> Any:
        """Deterministic work, which a cache may keep. By default images become uint8 CHW tensors.

        Args:
            sample: From the source, after `transform`. Do not change its arrays in place.

        Returns:
            The sample for `augment`, or in evaluation for `finish`.

        Raises:
            DataError: The sample is unusable, so that `on_error="skip"` may leave it out.
        """
        return decode_images(sample)

    def augment(self, sample: Any, rng: np.random.Generator) -> Any:
        """Random work, in training only. `rng` depends on the seed, the epoch and the sample alone.

        Args:
            sample: From `prepare` or the cache, after the loader's `augment=`.
            rng: Valid during this call only.

        Returns:
            The sample for `finish`.
        """
        return sample

    def finish(self, sample: Any) -> Any:
        """Work on each sample after augmentation, at every stage.

        Args:
            sample: From `augment`, or in evaluation from `prepare`.

        Returns:
            The sample for `collate`.
        """
        return sample

    def collate(self, samples: list[Any]) -> Any:
        """Join samples into a batch. By default as torch's DataLoader does, and None is kept in a list.

        Args:
            samples: One rank's samples of a step, from `finish`.

        Returns:
            The batch, whose tensors are copied to the device.
        """
        return collate(samples)

    def on_device(self, batch: Any) -> Any:
        """Work on the batch once it is on the device, such as conversion to float.

        Args:
            batch: From `collate`.

        Returns:
            What the model receives.
        """
        return batch

    def explain(self) -> list[tuple[str, Place]]:
        """What is done to a training batch, in order.

        Returns:
            A `(step, place)` for each step. The place is "native" for built-in work in the workers, "python"
            for your own code or where the C extension is missing, and "device" after the copy.
        """
        return explained(self.make_chain())

    def receive_info(self, info: Info) -> None:
        """Learn what the source knows. A loader calls this once on its own copy, before the first batch.

        Args:
            info: The source's. Copies of a Task share their attributes, so replace them, not their contents.
        """

    def make_chain(self) -> Chain[Any]:
        """What a loader runs for this Task. Override it to do the steps for a whole batch at once.

        Returns:
            A `fd.protocol.Chain` that gives the same batches as this class's steps.
        """
        return Chain(self)


def explained(chain: Chain[Any]) -> list[tuple[str, Place]]:
    replaced, built_in = chain.replaced_steps(), chain.explain()
    steps: list[tuple[str, Place]] = []
    for step in STEPS:
        steps += [(step, "python")] if step in replaced else built_in.get(step, [])
    steps += built_in.get("on_device", [])
    return [*steps, ("on_device", "device")] if has_on_device(chain.task) else steps


def has_on_device(task: Task) -> bool:
    return getattr(task.on_device, "__func__", None) is not Task.on_device
