"""Lightning comes as two packages with unrelated classes. Ours inherit from each one that is installed."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any


def _installed() -> list[ModuleType]:
    packages = [importlib.import_module("pytorch_lightning")]
    spec = importlib.util.find_spec("lightning")
    if spec is not None and spec.origin is not None:  # not some folder that happens to have the name
        packages.append(importlib.import_module("lightning.pytorch"))
    return packages


PACKAGES = _installed()
OLDEST, NEWEST = (2, 5), (2, 6)

if TYPE_CHECKING:
    from pytorch_lightning import Callback as AnyCallback
    from pytorch_lightning import LightningDataModule as AnyDataModule
else:

    class AnyDataModule(*(package.LightningDataModule for package in PACKAGES)):
        def __init__(self) -> None:
            for package in PACKAGES:
                package.LightningDataModule.__init__(self)

    class AnyCallback(*(package.Callback for package in PACKAGES)):
        pass


def unsupported_version(trainer: Any) -> str | None:
    """pip bounds only `pytorch-lightning`. The `lightning` package may be of any version."""
    package = next((package for package in PACKAGES if isinstance(trainer, package.Trainer)), PACKAGES[0])
    version = importlib.import_module(package.__name__.partition(".")[0]).__version__
    if OLDEST <= tuple(map(int, version.split(".")[:2])) <= NEWEST:
        return None
    return f'Lightning {version} is not supported. Install one that is: pip install "lightning>=2.5,<2.7"'


def check_can_resume(trainer: Any) -> None:
    if not hasattr(trainer.fit_loop, "update_restart_stage"):
        raise RuntimeError(f"Cannot resume. {unsupported_version(trainer)}")


class UnlessAbsent:
    """A hook that a Trainer takes for not overridden where `present(datamodule)` is false.

    Each package compares a hook with its own stub, so inheriting the other's would count as overriding.
    """

    def __init__(self, hook: Callable[..., Any] | None, present: Callable[[Any], bool]) -> None:
        self._hook, self._present = hook, present

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, datamodule: Any, owner: type | None = None) -> Any:
        trainer = getattr(datamodule, "trainer", None)
        if self._hook is not None and (trainer is None or self._present(datamodule)):
            return self._hook.__get__(datamodule, owner)
        package = next((package for package in PACKAGES if isinstance(trainer, package.Trainer)), PACKAGES[0])
        return getattr(package.LightningDataModule, self._name).__get__(datamodule, owner)


__all__ = ["AnyCallback", "AnyDataModule", "UnlessAbsent", "check_can_resume", "unsupported_version"]
