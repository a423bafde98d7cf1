"""Transforms of labels. Given a sample, as by `source.map`, they change its "label"."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from flash_data.events.formats.recording import NO_LABEL
from flash_data.events.step import ShownBySettings, whole
from flash_data.support.built_in import built_in


class _LabelStep(ShownBySettings):
    def __call__(self, target: Any) -> Any:
        """The new label, or for a sample a copy that has it."""
        if isinstance(target, Mapping):
            return {**target, "label": self._changed(np.asarray(target["label"]))}
        return self._changed(np.asarray(target))

    def _changed(self, label: np.ndarray) -> np.ndarray:
        raise NotImplementedError


@built_in
class Repeat(_LabelStep):
    """Repeats a label along a new first axis, `n_repeat` times. For `source.map`."""

    def __init__(self, n_repeat: int) -> None:
        self.n_repeat = whole("n_repeat", n_repeat, 1)

    def _changed(self, label: np.ndarray) -> np.ndarray:
        return np.atleast_1d(label)[None].repeat(self.n_repeat, 0)


@built_in
class ToOneHotEncoding(_LabelStep):
    """Turns a label into a row of `n_classes` with a single 1, and -1 into a row of -1. For `source.map`."""

    def __init__(self, n_classes: int) -> None:
        self.n_classes = whole("n_classes", n_classes, 1)

    def _changed(self, label: np.ndarray) -> np.ndarray:
        if ((label < NO_LABEL) | (label >= self.n_classes)).any():
            raise ValueError(f"The label {label} is not among the {self.n_classes} classes of {self!r}.")
        return np.where(
            label[..., None] == NO_LABEL, np.float32(NO_LABEL), label[..., None] == np.arange(self.n_classes)
        )
