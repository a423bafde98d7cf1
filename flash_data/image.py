"""An image that has not been decoded yet."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


class EncodedImage:
    """An image file's bytes, so that a Task can decode only what it needs."""

    __slots__ = ("data",)

    def __init__(self, data: bytes | memoryview) -> None:
        self.data = data

    def decode(self) -> torch.Tensor:
        """The pixels, as a uint8 RGB tensor of shape [3, height, width]."""
        import numpy as np
        import torch
        from PIL import Image

        return torch.from_numpy(np.array(Image.open(io.BytesIO(self.data)).convert("RGB"))).permute(2, 0, 1)
