"""An image that has not been decoded yet, and which way up it is."""

from __future__ import annotations

from collections.abc import Sized
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from PIL import Image

from flash_data.codecs import images, images_pillow
from flash_data.core.fields import Fields, at_path, is_named_as, names_of
from flash_data.errors import DataError

if TYPE_CHECKING:
    import torch

_OBJECTS = (
    *(name for role in ("boxes", "other_boxes", "masks", "keypoints") for name in names_of(role)),
    *("boxes.npy", "objects.bbox", "annotations.bbox"),
)


class EncodedImage:
    """An image file's bytes, so that a Task can decode only what it needs.

    The format is told by content: JPEG, PNG, WebP, AVIF, TIFF and the others that Pillow decodes itself.

    Args:
        data: The file's bytes. A memoryview is kept without a copy.
        exif: True turns the image upright, as its EXIF orientation says, and False keeps the stored pixels.
            By default it is upright, but a turned photo with boxes or a label map is refused, since those may
            lie on either.
    """

    __slots__ = ("data", "exif")

    def __init__(self, data: bytes | memoryview, *, exif: bool | None = None) -> None:
        self.data = data
        self.exif = exif

    @property
    def width(self) -> int:
        """The width of what `decode` gives, from the header alone."""
        return images.image_size(shown(self))[0]

    @property
    def height(self) -> int:
        """The height of what `decode` gives, from the header alone."""
        return images.image_size(shown(self))[1]

    @property
    def bands(self) -> int:
        """The number of channels that `decode("raw")` gives, from the header alone."""
        return images_pillow.bands(self.data).number

    @property
    def dtype(self) -> np.dtype:
        """The NumPy type of the values that `decode("raw")` gives, from the header alone."""
        return images_pillow.bands(self.data).dtype

    def decode(self, mode: Literal["rgb", "raw"] = "rgb") -> torch.Tensor:
        """The pixels, as a tensor of shape [channels, height, width].

        Args:
            mode: "rgb" gives three uint8 channels. "raw" gives the stored values, as label maps and depth
                images need: a palette's indices, the file's own channels, and int32 or float32 above 8 bits
                (64 bits where those would not hold them). Colour above 8 bits needs the `images` extra.

        Raises:
            DataError: The file is damaged.
        """
        import torch

        if mode not in ("rgb", "raw"):
            raise ValueError(f'mode must be "rgb" or "raw", not {mode!r}.')
        if mode == "raw" and not images.is_plain_rgb(self.data):
            values = np.atleast_3d(images_pillow.stored_values(self.data, turn_of(self)))
            return torch.from_numpy(values.transpose(2, 0, 1).copy())
        return torch.from_numpy(images.decode(shown(self), channels_first=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return EncodedImage, (bytes(self.data),), (None, {"exif": self.exif})

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, EncodedImage):
            return NotImplemented
        return bytes(self.data) == bytes(other.data) and turn_of(self) == turn_of(other)

    def __hash__(self) -> int:
        return hash(bytes(self.data))

    def __repr__(self) -> str:
        return f"EncodedImage({len(self.data)} bytes{', exif=True' if self.exif else ''})"


def turn_of(image: EncodedImage) -> int:
    """The EXIF orientation that decoding follows."""
    return images.orientation(image.data) if image.exif or image.exif is None else 1


def shown(image: EncodedImage) -> Any:
    """What `codecs.images` reads."""
    return images.turned(image.data, turn_of(image))


def as_encoded(value: Any) -> EncodedImage | None:
    """The value, if it is an image file in any form: also as bytes, or as Hugging Face's undecoded dict."""
    if isinstance(value, EncodedImage):
        return value
    data = value.get("bytes") if type(value) is dict else value
    if isinstance(data, bytes | memoryview) and images.looks_like_image(data):
        return EncodedImage(data)
    return None


def has_unclear_turn(value: Any) -> bool:
    """Whether it is a file with an EXIF orientation, whose source has not said which way up it is."""
    image = as_encoded(value)
    return image is not None and image.exif is None and images.orientation(image.data) != 1


def unclear_turn(file: str | None = None) -> DataError:
    return DataError(
        "the photo or its label map has an EXIF orientation, so the targets may lie on the upright photo "
        "or on the stored pixels",
        file=file,
        fix="pass exif=True if they were drawn on the upright photo, as in CVAT, Label Studio, Roboflow and "
        "VIA; or exif=False for the stored pixels, as in COCO itself. Pass it to the source or, if that is a "
        "path or takes none, to as_source, the Loader or the DataModule. A command takes --exif true",
    )


def has_targets(fields: Fields) -> bool:
    """Whether, by their usual names, a sample has objects or maps that lie on its photo."""
    for path in _OBJECTS:
        objects = at_path(fields, path)
        if isinstance(objects, Sized) and getattr(objects, "shape", None) != () and len(objects):
            return True
    has_jpeg = "jpg" in fields or "jpeg" in fields
    return any(
        isinstance(value, EncodedImage | Image.Image) or getattr(value, "ndim", 0) > 1
        for name, value in fields.items()
        if any(is_named_as(role, name) for role in ("mask", "depth", "target"))
        or (has_jpeg and name == "png")
    )
