"""Libraries that may not be installed, and whether an object is theirs, ours or the user's."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import TypeVar

# Messages name these, not "flash-data[extra]": the project is not on PyPI, where that name may be anyone's.
EXTRAS = {
    "s3": ["s3fs>=2024.6"],
    "zstd": ["backports.zstd>=1"],
    "mds": ["cramjam>=2.8", "backports.zstd>=1"],
    "tfrecord": ["protobuf>=4.25", "google-crc32c>=1.6"],
    "arrow": ["pyarrow>=16"],
    "webdataset": ["pyarrow>=16", "webdataset>=0.2.100"],
    "events": ["numba>=0.60", "h5py>=3.10", "hdf5plugin>=4", "clevercsv>=0.8"],
    "aedat4": ["numba>=0.60", "dv-processing>=2", "lz4>=4"],
    "es": ["numba>=0.60", "faery>=0.7"],
    "episodes": ["pyarrow>=16", "av>=14.1", "huggingface-hub>=0.25"],
    "images": ["imagecodecs>=2024.6"],
    "masks": ["pycocotools>=2.0.8"],
    "dali": ["nvidia-dali-cuda130>=2.0"],
    "examples": ["pyarrow>=16", "torchvision>=0.20", "torchmetrics>=1.4", "pycocotools>=2.0.8"],
}
Class = TypeVar("Class", bound=type)
_classes: set[type] = set()


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        packages = " ".join(f'"{package}"' for package in EXTRAS[extra])
        raise ModuleNotFoundError(
            f"This needs {module}, from the `{extra}` extra. Install that with: pip install {packages}",
            name=error.name,
        ) from error


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for a library that may not be installed. If it is not imported, `value` is not its own."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and isinstance(value, kind)


def comes_from(value: object, *modules: str, exactly: bool = False) -> bool:
    """Whether it is a function that one of these modules offers, or an instance of one of their classes.

    With `exactly`, a subclass of such a class does not count.
    """
    return any(
        vars(sys.modules[module]).get(getattr(offered, "__name__", "")) is offered
        # A module also holds what it has imported from elsewhere, such as functools.partial.
        and str(getattr(offered, "__module__", "")).partition(".")[0] == module.partition(".")[0]
        for module in modules
        if module in sys.modules
        for offered in (value, *type(value).__mro__[: 1 if exactly else -1])
    )


def built_in(kind: Class) -> Class:
    """Marks a class whose work calls no code of users. Its subclasses are not marked with it."""
    _classes.add(kind)
    return kind


def is_built_in(value: object) -> bool:
    return type(value) in _classes
