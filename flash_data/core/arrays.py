"""Lets one piece of code work on a GPU's tensors and on NumPy's views of the CPU's.

After each of torch's operations on the CPU its threads spin for a while, on cores that the workers need.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch


def array_of(tensor: torch.Tensor) -> Any:
    return tensor.detach().numpy() if tensor.is_cpu and tensor.dtype != torch.bfloat16 else tensor


def beside(values: np.ndarray, other: np.ndarray | torch.Tensor) -> Any:
    """The values in the form and on the device of the other array."""
    return (
        values
        if isinstance(other, np.ndarray)
        else torch.from_numpy(values).to(other.device, non_blocking=True)
    )
