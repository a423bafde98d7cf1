"""Convert a data set once, and read it fast: packs, and FFCV's .beton files."""

from typing import TYPE_CHECKING

from flash_data.support.optional import lazy_exports as _lazy_exports

_HOMES = {
    "BytesField": "fields",
    "DatasetWriter": "writer",
    "FloatField": "fields",
    "IntField": "fields",
    "JSONField": "fields",
    "NDArrayField": "array_fields",
    "Packed": "packed",
    "RGBImageField": "image_field",
    "TorchTensorField": "array_fields",
}
__all__ = sorted(_HOMES)
__getattr__, __dir__ = _lazy_exports(__name__, _HOMES)

if TYPE_CHECKING:
    from flash_data.pack.array_fields import NDArrayField as NDArrayField
    from flash_data.pack.array_fields import TorchTensorField as TorchTensorField
    from flash_data.pack.fields import BytesField as BytesField
    from flash_data.pack.fields import FloatField as FloatField
    from flash_data.pack.fields import IntField as IntField
    from flash_data.pack.fields import JSONField as JSONField
    from flash_data.pack.image_field import RGBImageField as RGBImageField
    from flash_data.pack.packed import Packed as Packed
    from flash_data.pack.writer import DatasetWriter as DatasetWriter
