"""Reads the plain values of a checkpoint, without its tensors and without running any of its code.

`torch.load(weights_only=True)` refuses the whole file if, say, the model's hyperparameters hold an object.
"""

from __future__ import annotations

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

from flash_data.errors import DataError
from flash_data.io import remote


class _Inert:
    """Stands for every class and function that the file names, and for whatever is made of them."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def _ignore(self, *_: Any) -> _Inert:
        return self

    __call__ = __setstate__ = __setitem__ = append = extend = add = _ignore


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else _Inert

    def persistent_load(self, storage: Any) -> None:
        return None


def plain_values_of(path: str | Path) -> dict[str, Any]:
    try:
        with remote.open_seekable(str(path)) as file, zipfile.ZipFile(file) as archive:
            [name] = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(name) as pickled:
                return dict(_PlainUnpickler(pickled).load())
    except DataError:
        raise
    except (zipfile.BadZipFile, pickle.UnpicklingError, EOFError, ValueError, TypeError) as error:
        fix = "give a .ckpt file that a Trainer has finished writing"
        raise DataError(
            f"it is not a checkpoint ({error})", file=remote.redact(str(path)), fix=fix
        ) from error
