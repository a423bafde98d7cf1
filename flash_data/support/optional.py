"""Libraries that may not be installed, and whether an object is theirs, ours or the user's."""

from __future__ import annotations

import importlib.metadata
import sys
from types import ModuleType
from typing import TypeVar

Class = TypeVar("Class", bound=type)
_classes: set[type] = set()


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        # Not "flash-data[extra]": the project is not on PyPI, where that name may be anyone's.
        packages = " ".join(f'"{package}"' for package in _packages_of(extra)) or error.name
        raise ModuleNotFoundError(
            f"This needs {module}, from the `{extra}` extra. Install that with: pip install {packages}",
            name=error.name,
        ) from error


def _packages_of(extra: str) -> list[str]:
    try:
        requirements = importlib.metadata.requires("flash-data") or []
    except importlib.metadata.PackageNotFoundError:
        return []
    return [line.partition(";")[0] for line in requirements if f'extra == "{extra}"' in line]


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for a library that may not be installed. If it is not imported, `value` is not its own."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and isinstance(value, kind)


def comes_from(value: object, *modules: str, exactly: bool = False) -> bool:
    """Whether it is a function that one of these modules offers, or an instance of one of their classes.

    With `exactly`, a subclass of such a class does not count.
    """
    candidates = value, *type(value).__mro__[: 1 if exactly else -1]
    for module in filter(sys.modules.__contains__, modules):
        for candidate in candidates:
            if vars(sys.modules[module]).get(getattr(candidate, "__name__", "")) is not candidate:
                continue
            # A module also holds what it has imported from elsewhere, such as functools.partial.
            if str(getattr(candidate, "__module__", "")).partition(".")[0] == module.partition(".")[0]:
                return True
    return False


def built_in(kind: Class) -> Class:
    """Marks a class whose work calls no code of users. Its subclasses are not marked with it."""
    _classes.add(kind)
    return kind


def is_built_in(value: object) -> bool:
    return type(value) in _classes


def is_ours(definition: object) -> bool:
    """Whether a class or a function is one of this package."""
    return str(getattr(definition, "__module__", "")).startswith("flash_data.")
