"""Measurements of flash_data alone, which do not fit the mould of a race between loaders."""

from benchmarks.studies import (
    first_epoch,
    gil,
    imports,
    join,
    kernels,
    memory,
    packing,
    share,
    shuffle,
    trainer,
)
from benchmarks.studies.study import Study

STUDIES: list[Study] = [
    first_epoch.STUDY,
    shuffle.STUDY,
    packing.FILL,
    packing.COST,
    trainer.STUDY,
    share.SHARE,
    share.LAUNCHES,
    gil.STUDY,
    kernels.STUDY,
    memory.STUDY,
    join.STUDY,
    imports.STUDY,
]
