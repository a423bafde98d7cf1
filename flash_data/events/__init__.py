"""Event cameras: recordings, slicers, transforms, representations and tasks. Needs the `events` extra."""

from typing import TYPE_CHECKING

from flash_data.support.optional import lazy_exports as _lazy_exports

_HOMES = {
    "CenterCrop": "transforms.deterministic",
    "Classification": "tasks.classification",
    "Compose": "tasks.steps",
    "CropTime": "transforms.deterministic",
    "Decimation": "transforms.deterministic",
    "Denoise": "transforms.deterministic",
    "Detection": "tasks.detection",
    "Downsample": "transforms.deterministic",
    "DropEvent": "transforms.random",
    "DropEventByArea": "transforms.random",
    "DropEventByTime": "transforms.random",
    "DropPixel": "transforms.deterministic",
    "EventDownsampling": "transforms.deterministic",
    "EventDrop": "transforms.random",
    "MergePolarities": "transforms.deterministic",
    "NumpyAsType": "representations.encodings",
    "RandomCrop": "transforms.random",
    "RandomDropPixel": "transforms.deterministic",
    "RandomFlipLR": "transforms.random",
    "RandomFlipPolarity": "transforms.random",
    "RandomFlipUD": "transforms.random",
    "RandomFrameCrop": "transforms.random",
    "RandomRotation": "transforms.random",
    "RandomTimeReversal": "transforms.random",
    "Recordings": "sources.recordings",
    "RefractoryPeriod": "transforms.deterministic",
    "Repeat": "transforms.deterministic",
    "Sequences": "sources.sequences",
    "SliceAtIndices": "slicers",
    "SliceAtLabels": "slicers",
    "SliceAtTimePoints": "slicers",
    "SliceByEventBins": "slicers",
    "SliceByEventCount": "slicers",
    "SliceByTime": "slicers",
    "SliceByTimeBins": "slicers",
    "Sliced": "sources.sliced",
    "SortByTime": "transforms.deterministic",
    "SpatialJitter": "transforms.random",
    "TimeAlignment": "transforms.deterministic",
    "TimeJitter": "transforms.random",
    "TimeSkew": "transforms.random",
    "ToAveragedTimesurface": "representations.encodings",
    "ToBinaRep": "representations.encodings",
    "ToFrame": "representations.grids",
    "ToImage": "representations.grids",
    "ToOneHotEncoding": "transforms.deterministic",
    "ToSparseTensor": "representations.encodings",
    "ToStackedHistogram": "representations.grids",
    "ToTimesurface": "representations.grids",
    "ToVoxelGrid": "representations.grids",
    "UniformNoise": "transforms.random",
    "read": "sources.recordings",
}
__all__ = sorted(_HOMES)
__getattr__, __dir__ = _lazy_exports(__name__, _HOMES)

if TYPE_CHECKING:
    from flash_data.events.representations.encodings import NumpyAsType as NumpyAsType
    from flash_data.events.representations.encodings import ToAveragedTimesurface as ToAveragedTimesurface
    from flash_data.events.representations.encodings import ToBinaRep as ToBinaRep
    from flash_data.events.representations.encodings import ToSparseTensor as ToSparseTensor
    from flash_data.events.representations.grids import ToFrame as ToFrame
    from flash_data.events.representations.grids import ToImage as ToImage
    from flash_data.events.representations.grids import ToStackedHistogram as ToStackedHistogram
    from flash_data.events.representations.grids import ToTimesurface as ToTimesurface
    from flash_data.events.representations.grids import ToVoxelGrid as ToVoxelGrid
    from flash_data.events.slicers import SliceAtIndices as SliceAtIndices
    from flash_data.events.slicers import SliceAtLabels as SliceAtLabels
    from flash_data.events.slicers import SliceAtTimePoints as SliceAtTimePoints
    from flash_data.events.slicers import SliceByEventBins as SliceByEventBins
    from flash_data.events.slicers import SliceByEventCount as SliceByEventCount
    from flash_data.events.slicers import SliceByTime as SliceByTime
    from flash_data.events.slicers import SliceByTimeBins as SliceByTimeBins
    from flash_data.events.sources.recordings import Recordings as Recordings
    from flash_data.events.sources.recordings import read as read
    from flash_data.events.sources.sequences import Sequences as Sequences
    from flash_data.events.sources.sliced import Sliced as Sliced
    from flash_data.events.tasks.classification import Classification as Classification
    from flash_data.events.tasks.detection import Detection as Detection
    from flash_data.events.tasks.steps import Compose as Compose
    from flash_data.events.transforms.deterministic import CenterCrop as CenterCrop
    from flash_data.events.transforms.deterministic import CropTime as CropTime
    from flash_data.events.transforms.deterministic import Decimation as Decimation
    from flash_data.events.transforms.deterministic import Denoise as Denoise
    from flash_data.events.transforms.deterministic import Downsample as Downsample
    from flash_data.events.transforms.deterministic import DropPixel as DropPixel
    from flash_data.events.transforms.deterministic import EventDownsampling as EventDownsampling
    from flash_data.events.transforms.deterministic import MergePolarities as MergePolarities
    from flash_data.events.transforms.deterministic import RandomDropPixel as RandomDropPixel
    from flash_data.events.transforms.deterministic import RefractoryPeriod as RefractoryPeriod
    from flash_data.events.transforms.deterministic import Repeat as Repeat
    from flash_data.events.transforms.deterministic import SortByTime as SortByTime
    from flash_data.events.transforms.deterministic import TimeAlignment as TimeAlignment
    from flash_data.events.transforms.deterministic import ToOneHotEncoding as ToOneHotEncoding
    from flash_data.events.transforms.random import DropEvent as DropEvent
    from flash_data.events.transforms.random import DropEventByArea as DropEventByArea
    from flash_data.events.transforms.random import DropEventByTime as DropEventByTime
    from flash_data.events.transforms.random import EventDrop as EventDrop
    from flash_data.events.transforms.random import RandomCrop as RandomCrop
    from flash_data.events.transforms.random import RandomFlipLR as RandomFlipLR
    from flash_data.events.transforms.random import RandomFlipPolarity as RandomFlipPolarity
    from flash_data.events.transforms.random import RandomFlipUD as RandomFlipUD
    from flash_data.events.transforms.random import RandomFrameCrop as RandomFrameCrop
    from flash_data.events.transforms.random import RandomRotation as RandomRotation
    from flash_data.events.transforms.random import RandomTimeReversal as RandomTimeReversal
    from flash_data.events.transforms.random import SpatialJitter as SpatialJitter
    from flash_data.events.transforms.random import TimeJitter as TimeJitter
    from flash_data.events.transforms.random import TimeSkew as TimeSkew
    from flash_data.events.transforms.random import UniformNoise as UniformNoise
