"""Tasks that need more of their source than its Info: to learn from its data, or to wrap its reader."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flash_data.codecs.checkpoint import plain_values_of

if TYPE_CHECKING:
    from flash_data.core.reader import Reader
    from flash_data.core.task import Task

Learned = dict[str, Any]  # plain values, as a checkpoint holds them
LEARNED_KEY = "flash_data_learned"


class ReaderAdapter:
    def adapt_reader(self, reader: Reader) -> Reader:
        """What a loader reads in place of the source's reader, with the same samples in the same order."""
        raise NotImplementedError


class Learner:
    def fit(self, reader: Reader) -> None:
        """A loader calls this once, before the first batch."""
        raise NotImplementedError

    def learned(self) -> Learned:
        raise NotImplementedError

    def load_state(self, ask: Callable[[bool], Learned | None]) -> Task:
        """A copy of the Task that goes by what training's has learned.

        Args:
            ask: Gives that, if it can be had. It takes whether that is worth opening the training data for.
        """
        raise NotImplementedError


def learned_in(checkpoint: Mapping[str, Any] | str | Path) -> dict[str, Learned]:
    """By stage. It is in the DataModule's state, which even a weights-only checkpoint has, under any name."""
    if not isinstance(checkpoint, Mapping):
        checkpoint = plain_values_of(checkpoint)
    states = (state for state in checkpoint.values() if isinstance(state, Mapping))
    return next((state[LEARNED_KEY] for state in states if LEARNED_KEY in state), {})
