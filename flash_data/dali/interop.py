"""DALI's devices and batches as torch's."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

_PINNED_HOST = 3  # kDLCUDAHost

# One output of one batch: a tensor where all samples have one shape, else a tensor per sample.
Column = torch.Tensor | list[torch.Tensor]


def device_id(device: str | None) -> int | None:
    """DALI's name for a torch device. None is its CPU mode."""
    if device is None or torch.device(device).type != "cuda":
        return None
    index = torch.device(device).index
    return torch.cuda.current_device() if index is None else index


def to_column(output: Any, *, copy: bool) -> Column:
    """A TensorList's memory, which then lives as long as the tensors.

    DALI's older executor reuses its output buffers whoever holds them, and so needs `copy`.
    """

    def convert(tensor: Any) -> torch.Tensor:
        # torch refuses DLPack's device type for pinned memory, which NumPy takes.
        pinned = tensor.__dlpack_device__()[0] == _PINNED_HOST
        shared = torch.from_numpy(np.from_dlpack(tensor)) if pinned else torch.from_dlpack(tensor)
        return shared.clone() if copy else shared

    if output.is_dense_tensor():
        column: Column = convert(output.as_tensor())
    else:
        column = stacked_if_even([convert(output[index]) for index in range(len(output))])
    if copy and len(column) and column[0].is_cuda:  # the copy is only queued, and DALI would not wait for it
        torch.cuda.current_stream(column[0].device).synchronize()
    return column


def stacked_if_even(samples: list[torch.Tensor]) -> Column:
    return torch.stack(samples) if len({sample.shape for sample in samples}) == 1 else samples
