"""An image that has not been decoded yet."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from flash_data.codecs import images, images_pillow

if TYPE_CHECKING:
    import torch


class EncodedImage:
    """An image file's bytes, so that a Task can decode only what it needs.

    The format is told by content: JPEG, PNG, WebP, AVIF, TIFF and the others that Pillow decodes itself.

    Args:
        data: The file's bytes. A memoryview is kept without a copy.
        exif: True turns the image as its EXIF orientation says, and False keeps the stored pixels. By default
            they are kept too, but a turned photo with boxes or a label map is refused, since those may lie on
            either.
    """

    __slots__ = ("data", "exif")

    def __init__(self, data: bytes | memoryview, *, exif: bool | None = None) -> None:
        self.data = data
        self.exif = exif

    @property
    def width(self) -> int:
        """The width of what `decode` gives, from the header alone."""
        return images.image_size(self.data, exif=bool(self.exif))[0]

    @property
    def height(self) -> int:
        """The height of what `decode` gives, from the header alone."""
        return images.image_size(self.data, exif=bool(self.exif))[1]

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
            values = np.atleast_3d(images_pillow.stored_values(self.data, exif=bool(self.exif)))
            return torch.from_numpy(values.transpose(2, 0, 1).copy())
        return torch.from_numpy(images.decode(self.data, exif=bool(self.exif), channels_first=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return EncodedImage, (bytes(self.data),), (None, {"exif": self.exif})

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, EncodedImage):
            return NotImplemented
        return bool(self.exif) == bool(other.exif) and bytes(self.data) == bytes(other.data)

    def __hash__(self) -> int:
        return hash((bytes(self.data), bool(self.exif)))

    def __repr__(self) -> str:
        return f"EncodedImage({len(self.data)} bytes{', exif=True' if self.exif else ''})"
