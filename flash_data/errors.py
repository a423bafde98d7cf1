"""The error for every fault in the data."""

from __future__ import annotations


class DataError(Exception):
    """A fault in the data, naming the file, the sample, the cause and the fix.

    Raise it from your own dataset or Task for a sample that `on_error="skip"` may leave out.
    The loader fills in `file` and `sample` where you leave them out.
    """

    def __init__(
        self, cause: str, *, file: str | None = None, sample: str | int | None = None, fix: str | None = None
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.file = file
        self.sample = sample
        self.fix = fix

    def __str__(self) -> str:
        place = [] if self.file is None else [str(self.file)]
        if self.sample is not None:
            place.append(f"sample {self.sample!r}")
        text = f"{', '.join(place)}: {self.cause}" if place else self.cause
        return f"{text.rstrip('.')}. Fix: {self.fix}" if self.fix else text
