"""During: a step that is active in some epochs only."""

from __future__ import annotations

from typing import Any

from flash_data.support import moment


class During:
    """Runs a step only from epoch `start` up to, but not including, epoch `stop`. Epochs count from 0.

    It may stand in a recipe, or be the `mix` or the `augment`. The epoch is the loader's, so a resumed run
    switches where the unbroken one would. Outside a loader the step always runs.

    Args:
        step: Whatever may stand in its place, also a list.
        start: The first epoch with the step.
        stop: The first epoch without it again, or None.

    Raises:
        ValueError: The epochs are negative or in the wrong order.
    """

    def __init__(self, step: Any, start: int = 0, stop: int | None = None) -> None:
        if start < 0 or (stop is not None and stop < start):
            raise ValueError(f"During needs 0 <= start <= stop, not start={start!r} and stop={stop!r}.")
        self.step, self.start, self.stop = step, start, stop

    def __call__(self, *inputs: Any) -> Any:
        outputs = inputs if len(inputs) > 1 else inputs[0]
        if is_active(self):
            for step in self.step if isinstance(self.step, list | tuple) else [self.step]:
                outputs = step(*outputs) if len(inputs) > 1 else step(outputs)
        return outputs

    def __repr__(self) -> str:
        return f"During({self.step!r}, start={self.start}, stop={self.stop})"


def is_active(during: During) -> bool:
    epoch = moment.now().epoch
    return epoch is None or (during.start <= epoch and (during.stop is None or epoch < during.stop))
