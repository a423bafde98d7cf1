"""Where a run stands, and how that is saved."""

from __future__ import annotations

import logging
from dataclasses import asdict, dataclass, replace
from typing import Any

FORMAT_VERSION = 3
log = logging.getLogger("flash_data")


@dataclass(frozen=True)
class Position:
    """The same on every rank, so that any one of them can save it.

    Attributes:
        step: Steps done in this epoch.
        samples: Samples done in this epoch, on all ranks together.
        ended: The epoch has no step left.
        shards: For sharded sources, the current round; see `progress.Progress`.
        round_step: Steps done in that round.
        grouped: For an indexed source under `group_by`, the current window's first position and its order.
    """

    epoch: int = 0
    step: int = 0
    samples: int = 0
    ended: bool = False
    shards: dict[str, Any] | None = None
    round_step: int = 0
    grouped: list[Any] | None = None

    @property
    def mid_epoch(self) -> bool:
        return self.samples > 0 and not self.ended

    def finished(self) -> Position:
        return replace(self, ended=True, shards=None, round_step=0, grouped=None)

    def restarted(self) -> Position:
        """The start of the first epoch that is not finished."""
        return Position(self.epoch + self.ended)


@dataclass(frozen=True)
class Identity:
    """What must stay the same for a position to mean the same samples."""

    data: str
    seed: int
    shuffle: bool

    def differences(self, saved: Identity) -> list[str]:
        old, new = asdict(saved), asdict(self)
        return [
            f"{name} was {old[name]!r} and is now {new[name]!r}" for name in old if old[name] != new[name]
        ]


def to_state(position: Position, identity: Identity) -> dict[str, Any]:
    """Plain values only, so that it loads with `weights_only=True`."""
    fields = {name: value for name, value in vars(position).items() if name != "grouped" or value}
    return {"version": FORMAT_VERSION, "identity": asdict(identity), "position": fields}


def from_state(state: dict[str, Any]) -> tuple[Position, Identity]:
    version = state.get("version") if isinstance(state, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(
            f"The loader state has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade flash-data."
        )
    try:
        return Position(**state["position"]), Identity(**state["identity"])
    except (KeyError, TypeError, IndexError) as error:
        raise ValueError("This is not a state that flash_data's Loader.state_dict() returned.") from error


def settle(position: Position, changes: list[str], on_data_change: str) -> Position:
    """Where to go on from a saved position, given what has changed since."""
    if not changes:
        return position
    summary = "; ".join(changes)
    if on_data_change == "raise":
        raise ValueError(
            f"Cannot resume where the checkpoint stopped: {summary}. Undo the change, or set "
            'on_data_change="new_epoch" to start a fresh epoch on the new data.'
        )
    log.warning("Starting a fresh epoch, because since the checkpoint: %s.", summary)
    return position if position.ended else Position(position.epoch)
