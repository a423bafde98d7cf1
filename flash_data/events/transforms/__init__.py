"""Transforms of events, frames and labels."""

# Tasks that are pickled in earlier releases' checkpoints look for these here.
from flash_data.events.transforms.deterministic import (  # noqa: F401
    CenterCrop,
    CropTime,
    Denoise,
    Downsample,
    MergePolarities,
    RefractoryPeriod,
    SortByTime,
    TimeAlignment,
)
