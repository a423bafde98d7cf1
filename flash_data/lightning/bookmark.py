"""What a checkpoint records: the loader's position and the Trainer's, as of the last optimizer step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from flash_data.lightning.internals import Counters
from flash_data.loading.plan.position import Identity, Position, from_state, to_state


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
