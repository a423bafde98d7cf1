"""What a benchmark is made of. Each module in `cases` has a list of these, called CASES.

Contenders run in processes of their own, some in other environments. So a module in `cases` imports only
the standard library at its top, and everything else inside its functions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

OURS = "flash_data"
TWIN = " (other checkout)"


@dataclass(frozen=True)
class Contender:
    """One loader, or a floor such as bare decoding.

    Attributes:
        build: Takes the data folder and the number of cores. Returns a function that starts an epoch and
            yields each batch's number of samples. The harness starts epochs until a run's time is up.
        env: The environment it runs in: "main", or a peer's from `benchmarks.environments`.
        warm: Run one whole epoch before timing, to fill a cache.
        prepare: Converts the data to the contender's own format. It runs once per data folder, in the
            contender's environment and in a process of its own, so it is not timed.
        cores: Pins it to this many cores, instead of the number that all the others get.
    """

    name: str
    build: Callable[[Path, int], Callable[[], Iterable[int]]]
    env: str = "main"
    warm: bool = False
    prepare: Callable[[Path], None] | None = None
    cores: int | None = None


@dataclass(frozen=True)
class Target:
    """`ours` should reach `ratio` times the rate of `peer`."""

    peer: str
    ratio: float
    ours: str = OURS


@dataclass(frozen=True)
class Case:
    """The same work for several contenders.

    Attributes:
        data: Names the data folder; cases may share one.
        make_data: Fills that empty folder, once, in the main environment.
        note: Markdown that goes under the title in the docs: what exactly the work is.
        gpu: It needs CUDA, and is shown as not run without it.
        takes_photos: `make_data` uses the photos of `--photos`, which `photos.given()` names.
    """

    name: str
    title: str
    data: str
    make_data: Callable[[Path], None]
    contenders: list[Contender]
    targets: list[Target] = field(default_factory=list)
    unit: str = "samples"
    note: str = ""
    gpu: bool = False
    takes_photos: bool = False
