"""The Tasks for images, and the steps of their recipes that torchvision lacks."""

from flash_data.augment.choice import During
from flash_data.augment.geometry import NearestSize
from flash_data.augment.joining import CopyPaste, Letterbox, Mosaic

__all__ = ["CopyPaste", "During", "Letterbox", "Mosaic", "NearestSize"]
