"""What a checkpoint records: the loader's position and the Trainer's, as of the last batch trained on."""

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
    """

    position: Position
    identity: Identity
    counters: Counters
    phase: Literal["between", "trained", "settled"]

    def to_state(self) -> dict[str, Any]:
        trainer = {**self.counters._asdict(), "phase": self.phase}
        return {**to_state(self.position, self.identity), "trainer": trainer}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Bookmark:
        position, identity = from_state(state)
        trainer = state["trainer"]
        return cls(
            position, identity, Counters(*(trainer[name] for name in Counters._fields)), trainer["phase"]
        )
