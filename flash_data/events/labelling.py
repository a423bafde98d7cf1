"""Labels that the user gives by a function or a mapping."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from flash_data.errors import DataError

Label = int | str
Labels = Callable[[str], Label] | Mapping[str, Label]


class Labelling:
    """A mapping may know a recording by any end of its path, with or without the suffix."""

    def __init__(self, labels: Labels) -> None:
        if isinstance(labels, Mapping):
            labels = {
                os.fspath(name) if isinstance(name, os.PathLike) else str(name): label
                for name, label in labels.items()
            }
        elif not callable(labels):
            raise TypeError(
                f"labels must be a function of a path, or a mapping from names, not {labels!r:.60}."
            )
        self.given = labels

    def label_of(self, path: str) -> Label:
        label = self._looked_up(self.given, path) if isinstance(self.given, Mapping) else self.given(path)
        if not isinstance(label, int | np.integer | str):
            raise TypeError(
                f"labels= gives {label!r:.60} for {path}. A label is a whole number or a class name."
            )
        return label if isinstance(label, str) else int(label)

    def numbered(
        self, paths: Sequence[str], classes: Sequence[str] | None
    ) -> tuple[list[int], Sequence[str] | None]:
        """The recordings' labels, and the classes: as given, or else the sorted names among the labels."""
        labels = list(map(self.label_of, paths))
        names = sorted({label for label in labels if isinstance(label, str)})
        if classes is None and names and not all(isinstance(label, str) or label < 0 for label in labels):
            raise ValueError("labels= gives both numbers and names. Give one kind, or pass classes=.")
        classes = (names or None) if classes is None else classes
        numbers = {name: number for number, name in enumerate(classes or ())}
        for path, label in zip(paths, labels, strict=True):
            if isinstance(label, str) and label not in numbers:
                raise DataError(
                    f"The label {label!r} is not among the classes", file=path, fix="Add it to classes=."
                )
        return [numbers[label] if isinstance(label, str) else label for label in labels], classes

    @staticmethod
    def _looked_up(labels: Mapping[str, Label], path: str) -> Label:
        parts = path.split("/")
        for name in ("/".join(parts[first:]) for first in range(len(parts))):
            for key in (name, os.path.splitext(name)[0]):
                if key in labels:
                    return labels[key]
        raise DataError(
            "labels= has no entry for this recording", file=path, fix="Add one. -1 means no label."
        )
