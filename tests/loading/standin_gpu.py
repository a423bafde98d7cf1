"""A stand-in for CUDA. torch's own `device` and `stream` contexts run, over Python in place of the driver.

Tensors stay on the CPU, so their values can be checked. As in CUDA 12, each new thread starts on GPU 0, and
selecting a GPU, pinning memory or copying opens a context on the GPU in question.
"""

import contextlib
import threading
from unittest import mock

import torch

from flash_data.loading.run import device as moving


class _Stream:
    def __init__(self, device):
        self.device, self.awaited = device, []

    def record_event(self):
        return self

    def wait_event(self, event):
        self.awaited.append(event)


class StandInGpu(contextlib.ExitStack):
    """
    Attributes:
        contexts: The GPUs on which a context is open.
        copies: For each copy to any accelerator, the tensor and the thread that made it.
        recorded: The addresses of the tensors that were handed over to the compute stream.
    """

    def __init__(self, index):
        super().__init__()
        self.device, self.contexts, self.copies, self.recorded = torch.device("cuda", index), set(), [], set()
        self.copied = threading.Condition()
        self._thread, self._to, self._empty = threading.local(), torch.Tensor.to, torch.empty

    def __enter__(self):
        driver = {
            "is_available": lambda: True,
            "current_device": self._current,
            "current_stream": lambda device=None: _Stream(device or torch.device("cuda", self._current())),
            "Stream": _Stream,
            "set_stream": lambda stream: self._select(stream.device.index),
            "_exchange_device": self._select,
            "_maybe_exchange_device": lambda index: self._select(index, opens=False),
        }
        methods = {
            "to": lambda tensor, *args, **options: self._copy(tensor, *args, **options),
            "pin_memory": lambda tensor: self._pin(tensor),
            "is_pinned": lambda tensor: False,
            "record_stream": lambda tensor, stream: self.recorded.add(tensor.data_ptr()),
        }
        self.enter_context(mock.patch.multiple(torch.cuda, **driver))
        self.enter_context(mock.patch.multiple(torch.Tensor, **methods))
        self.enter_context(mock.patch.object(torch, "empty", self._allocate))
        self.callback(moving._side_stream.cache_clear)
        self._select(self.device.index)
        return self

    def _current(self):
        return getattr(self._thread, "index", 0)

    def _select(self, index, opens=True):
        before, self._thread.index = self._current(), index
        if opens:
            self.contexts.add(index)
        return before

    def _pin(self, tensor):
        self.contexts.add(self._current())
        return tensor.as_subclass(torch.Tensor).clone()  # as torchvision 0.20 strips a tv_tensor's type

    def _allocate(self, *size, pin_memory=False, **options):
        if pin_memory:
            self.contexts.add(self._current())
        return self._empty(*size, **options)

    def _copy(self, tensor, *args, **options):
        if not args or not isinstance(args[0], torch.device) or args[0].type not in ("cuda", "mps"):
            return self._to(tensor, *args, **options)
        with self.copied:
            self.copies.append((tensor, threading.current_thread()))
            self.copied.notify_all()
        return tensor.clone()
