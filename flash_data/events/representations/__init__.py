"""From events to frames."""

# Tasks that are pickled in earlier releases' checkpoints look for these here.
from flash_data.events.representations.grids import (  # noqa: F401
    ToFrame,
    ToImage,
    ToStackedHistogram,
    ToTimesurface,
    ToVoxelGrid,
)
