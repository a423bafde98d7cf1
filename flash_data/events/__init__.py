"""Event cameras: recordings, slicers, transforms, representations and tasks. Needs the `events` extra."""

from typing import TYPE_CHECKING

from flash_data.support.optional import lazy_exports as _lazy_exports

_HOMES = {
    "CenterCrop": "transforms",
    "Classification": "classification",
    "Compose": "pipeline",
    "CropTime": "transforms",
    "Decimation": "pixels",
    "Denoise": "transforms",
    "Detection": "detection",
    "Downsample": "transforms",
    "DropEvent": "augmentations",
    "DropEventByArea": "augmentations",
    "DropEventByTime": "augmentations",
    "DropPixel": "pixels",
    "EventDownsampling": "integrating",
    "EventDrop": "augmentations",
    "MergePolarities": "transforms",
    "NumpyAsType": "other_representations",
    "RandomCrop": "augmentations",
    "RandomDropPixel": "pixels",
    "RandomFlipLR": "augmentations",
    "RandomFlipPolarity": "augmentations",
    "RandomFlipUD": "augmentations",
    "RandomFrameCrop": "frame_transforms",
    "RandomRotation": "frame_transforms",
    "RandomTimeReversal": "augmentations",
    "Recordings": "recordings",
    "RefractoryPeriod": "transforms",
    "Repeat": "label_transforms",
    "Sequences": "sequences",
    "SliceAtIndices": "slicers",
    "SliceAtLabels": "slicers",
    "SliceAtTimePoints": "slicers",
    "SliceByEventBins": "slicers",
    "SliceByEventCount": "slicers",
    "SliceByTime": "slicers",
    "SliceByTimeBins": "slicers",
    "Sliced": "sliced",
    "SortByTime": "transforms",
    "SpatialJitter": "augmentations",
    "TimeAlignment": "transforms",
    "TimeJitter": "augmentations",
    "TimeSkew": "augmentations",
    "ToAveragedTimesurface": "other_representations",
    "ToBinaRep": "other_representations",
    "ToFrame": "representations",
    "ToImage": "representations",
    "ToOneHotEncoding": "label_transforms",
    "ToSparseTensor": "other_representations",
    "ToStackedHistogram": "representations",
    "ToTimesurface": "representations",
    "ToVoxelGrid": "representations",
    "UniformNoise": "augmentations",
    "read": "recordings",
}
__all__ = sorted(_HOMES)
__getattr__, __dir__ = _lazy_exports(__name__, _HOMES)

if TYPE_CHECKING:
    from flash_data.events.augmentations import DropEvent as DropEvent
    from flash_data.events.augmentations import DropEventByArea as DropEventByArea
    from flash_data.events.augmentations import DropEventByTime as DropEventByTime
    from flash_data.events.augmentations import EventDrop as EventDrop
    from flash_data.events.augmentations import RandomCrop as RandomCrop
    from flash_data.events.augmentations import RandomFlipLR as RandomFlipLR
    from flash_data.events.augmentations import RandomFlipPolarity as RandomFlipPolarity
    from flash_data.events.augmentations import RandomFlipUD as RandomFlipUD
    from flash_data.events.augmentations import RandomTimeReversal as RandomTimeReversal
    from flash_data.events.augmentations import SpatialJitter as SpatialJitter
    from flash_data.events.augmentations import TimeJitter as TimeJitter
    from flash_data.events.augmentations import TimeSkew as TimeSkew
    from flash_data.events.augmentations import UniformNoise as UniformNoise
    from flash_data.events.classification import Classification as Classification
    from flash_data.events.detection import Detection as Detection
    from flash_data.events.frame_transforms import RandomFrameCrop as RandomFrameCrop
    from flash_data.events.frame_transforms import RandomRotation as RandomRotation
    from flash_data.events.integrating import EventDownsampling as EventDownsampling
    from flash_data.events.label_transforms import Repeat as Repeat
    from flash_data.events.label_transforms import ToOneHotEncoding as ToOneHotEncoding
    from flash_data.events.other_representations import NumpyAsType as NumpyAsType
    from flash_data.events.other_representations import ToAveragedTimesurface as ToAveragedTimesurface
    from flash_data.events.other_representations import ToBinaRep as ToBinaRep
    from flash_data.events.other_representations import ToSparseTensor as ToSparseTensor
    from flash_data.events.pipeline import Compose as Compose
    from flash_data.events.pixels import Decimation as Decimation
    from flash_data.events.pixels import DropPixel as DropPixel
    from flash_data.events.pixels import RandomDropPixel as RandomDropPixel
    from flash_data.events.recordings import Recordings as Recordings
    from flash_data.events.recordings import read as read
    from flash_data.events.representations import ToFrame as ToFrame
    from flash_data.events.representations import ToImage as ToImage
    from flash_data.events.representations import ToStackedHistogram as ToStackedHistogram
    from flash_data.events.representations import ToTimesurface as ToTimesurface
    from flash_data.events.representations import ToVoxelGrid as ToVoxelGrid
    from flash_data.events.sequences import Sequences as Sequences
    from flash_data.events.sliced import Sliced as Sliced
    from flash_data.events.slicers import SliceAtIndices as SliceAtIndices
    from flash_data.events.slicers import SliceAtLabels as SliceAtLabels
    from flash_data.events.slicers import SliceAtTimePoints as SliceAtTimePoints
    from flash_data.events.slicers import SliceByEventBins as SliceByEventBins
    from flash_data.events.slicers import SliceByEventCount as SliceByEventCount
    from flash_data.events.slicers import SliceByTime as SliceByTime
    from flash_data.events.slicers import SliceByTimeBins as SliceByTimeBins
    from flash_data.events.transforms import CenterCrop as CenterCrop
    from flash_data.events.transforms import CropTime as CropTime
    from flash_data.events.transforms import Denoise as Denoise
    from flash_data.events.transforms import Downsample as Downsample
    from flash_data.events.transforms import MergePolarities as MergePolarities
    from flash_data.events.transforms import RefractoryPeriod as RefractoryPeriod
    from flash_data.events.transforms import SortByTime as SortByTime
    from flash_data.events.transforms import TimeAlignment as TimeAlignment
