"""What a checkpoint records: the loader's position and the Trainer's, as of the last optimizer step."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from pytorch_lightning import Trainer

from flash_data.lightning import internals
from flash_data.lightning.internals import Counters
from flash_data.loading.plan.steps import Identity, Position, from_state, to_state


@dataclass(frozen=True)
class Bookmark:
    """
    Attributes:
        phase: "between" epochs; just "trained" on a batch, with a validation perhaps due; or "settled",
            with nothing due before the next batch or the epoch's end.
        accumulated: The batches that were trained on after `position`, and that no optimizer step has used.
        validated: How many of those have had any validation that was due after them.
    """

    position: Position
    identity: Identity
    counters: Counters
    phase: Literal["between", "trained", "settled"]
    accumulated: int = 0
    validated: int = 0

    def to_state(self) -> dict[str, Any]:
        trainer = {**self.counters._asdict(), "phase": self.phase}
        trainer |= {"accumulated": self.accumulated, "validated": self.validated}
        return {**to_state(self.position, self.identity), "trainer": trainer}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Bookmark:
        position, identity = from_state(state)
        trainer = state["trainer"]
        counters = Counters(*(trainer[name] for name in Counters._fields))
        waiting = trainer.get("accumulated", 0), trainer.get("validated", 0)
        return cls(position, identity, counters, trainer["phase"], *waiting)


class Accumulation:
    """
    Attributes:
        batches: How many this process has trained on since the last optimizer step.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self.batches = trainer, 0
        self._buffers: dict[str, torch.Tensor] = {}
        self._latest: Bookmark | None = None
        self._has_stepped = False
        self._hooks: list[Any] = []

    def start(self, resume: Bookmark | None) -> None:
        trainer, model = self._trainer, self._trainer.lightning_module
        if not model.automatic_optimization:  # `global_step` misses the steps of an unwrapped optimizer
            optimizers = [each for each in trainer.optimizers if isinstance(each, torch.optim.Optimizer)]
            self._hooks = [optimizer.register_step_post_hook(self._note_step) for optimizer in optimizers]
        if resume is not None and resume.accumulated:
            self._buffers = {name: buffer.to("cpu", copy=True) for name, buffer in model.named_buffers()}

    def follow_schedule(self) -> None:
        """GradientAccumulationScheduler acts as an epoch starts, and so misses a resume in mid-epoch."""
        trainer = self._trainer
        for callback in trainer.callbacks:
            if hasattr(callback, "get_accumulate_grad_batches"):
                trainer.accumulate_grad_batches = callback.get_accumulate_grad_batches(trainer.current_epoch)

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def after_batch(self, before: Bookmark | None, after: Bookmark | None, stepped: bool) -> Bookmark | None:
        """The bookmark that holds now: `after` this batch, or `before` it if its gradients are waiting."""
        stepped = stepped or self._has_stepped
        self._has_stepped = False
        if before is None or after is None or stepped or not self._has_gradients():
            self.batches, self._buffers = 0, {}
            return after
        self.batches, self._latest = self.batches + 1, after
        if self.batches <= before.accumulated:
            self._restore_buffers()
        if self.batches <= before.validated:
            internals.skip_validation(self._trainer)
        return replace(before, accumulated=max(self.batches, before.accumulated))

    def settled(self, bookmark: Bookmark) -> Bookmark:
        """The bookmark once no validation is due."""
        is_manual = not self._trainer.lightning_module.automatic_optimization
        if is_manual and self.batches and self._latest is not None and not self._has_gradients():
            self.batches, bookmark = 0, self._latest  # Lightning has cleared them for a validation
        phase = "settled" if bookmark.phase == "trained" else bookmark.phase
        validated = min(max(self.batches, bookmark.validated), bookmark.accumulated)
        return replace(bookmark, phase=phase, validated=validated)

    def _note_step(self, *_: Any) -> None:
        self._has_stepped = True

    def _has_gradients(self) -> bool:
        trainer = self._trainer
        if trainer.lightning_module.automatic_optimization:
            return not internals.at_last_batch(trainer)
        groups = (group for optimizer in trainer.optimizers for group in optimizer.param_groups)
        return any(parameter.grad is not None for group in groups for parameter in group["params"])

    @torch.no_grad()
    def _restore_buffers(self) -> None:
        """The checkpoint's running statistics have counted this batch already."""
        for name, buffer in self._trainer.lightning_module.named_buffers():
            saved = self._buffers.get(name)
            if saved is not None and saved.shape == buffer.shape and not saved.equal(buffer.cpu()):
                buffer.copy_(saved)
