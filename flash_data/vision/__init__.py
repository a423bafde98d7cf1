"""Sources and tasks for image classification, object detection and segmentation."""

from typing import TYPE_CHECKING

from flash_data.support.optional import lazy_exports as _lazy_exports

_HOMES = {
    "Classification": "classification",
    "Coco": "sources.coco",
    "CopyPaste": "composing",
    "Detection": "detection",
    "During": "recipes",
    "ImageFolder": "sources.folder",
    "Letterbox": "composing",
    "Mosaic": "composing",
    "ReadBoxes": "read_boxes",
    "Segmentation": "segmentation",
    "Voc": "sources.voc",
    "Yolo": "sources.yolo",
    "Views": "views",
}
__all__ = sorted(_HOMES)
__getattr__, __dir__ = _lazy_exports(__name__, _HOMES)

if TYPE_CHECKING:
    from flash_data.ops.during import During as During
    from flash_data.vision.classification import Classification as Classification
    from flash_data.vision.composing import CopyPaste as CopyPaste
    from flash_data.vision.composing import Letterbox as Letterbox
    from flash_data.vision.composing import Mosaic as Mosaic
    from flash_data.vision.detection import Detection as Detection
    from flash_data.vision.read_boxes import ReadBoxes as ReadBoxes
    from flash_data.vision.segmentation import Segmentation as Segmentation
    from flash_data.vision.sources.coco import Coco as Coco
    from flash_data.vision.sources.folder import ImageFolder as ImageFolder
    from flash_data.vision.sources.voc import Voc as Voc
    from flash_data.vision.sources.yolo import Yolo as Yolo
    from flash_data.vision.views import Views as Views
