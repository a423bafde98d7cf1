"""Lightning's hooks, and which of them the user has overridden.

Lightning comes as two packages with unrelated classes, and ours inherit from each one that is installed. The
model needs no base class for `configure_task`, `collate_fn` and `configure_dataloader`.
"""

from __future__ import annotations

import importlib
import importlib.util
import logging
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from pytorch_lightning import LightningModule, Trainer

from flash_data.loading.loader import Loader

log = logging.getLogger("flash_data")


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


def _package_of(trainer: Trainer | None) -> ModuleType:
    return next((package for package in PACKAGES if isinstance(trainer, package.Trainer)), PACKAGES[0])


def unsupported_version(trainer: Trainer) -> str | None:
    """pip bounds only `pytorch-lightning`. The `lightning` package may be of any version."""
    version = importlib.import_module(_package_of(trainer).__name__.partition(".")[0]).__version__
    if OLDEST <= tuple(map(int, version.split(".")[:2])) <= NEWEST:
        return None
    return f'Lightning {version} is not supported. Install one that is: pip install "lightning>=2.5,<2.7"'


def check_can_resume(trainer: Trainer) -> None:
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
        return getattr(_package_of(trainer).LightningDataModule, self._name).__get__(datamodule, owner)


def task_of(model: Any, stage: str, said: set[str]) -> Any:
    """The Task or collate function that a model asks for, or None."""
    configure = getattr(model, "configure_task", None)
    task = configure(stage) if configure is not None else None
    collate = getattr(model, "collate_fn", None)
    if task is not None and collate is not None and task != collate and "collate" not in said:
        said.add("collate")
        log.warning("Using %s.configure_task, not its collate_fn.", type(model).__name__)
    return collate if task is None else task


def has_task(model: LightningModule) -> bool:
    return any(getattr(model, name, None) is not None for name in ("configure_task", "collate_fn"))


def configured(model: Any, loader: Loader, stage: str) -> Any:
    configure = getattr(model, "configure_dataloader", None)
    replacement = configure(loader, stage) if configure is not None else None
    return loader if replacement is None else replacement


def moves_own_batches(model: LightningModule) -> bool:
    return _overrides(model, "transfer_batch_to_device")


def touches_batches(model: LightningModule, datamodule: Any) -> bool:
    """Whether code of the user's may change a batch before it is copied to the device."""
    in_model = moves_own_batches(model) or _overrides(model, "on_before_batch_transfer")
    names = "on_before_batch_transfer", "transfer_batch_to_device"
    return in_model or any(is_replaced(datamodule, name) for name in names)


def may_replace_loader(model: LightningModule, datamodule: Any) -> bool:
    return hasattr(model, "configure_dataloader") or is_replaced(datamodule, "train_dataloader")


def is_replaced(datamodule: Any, name: str) -> bool:
    """Whether a hook of a DataModule is the user's, and not ours."""
    owner = next(kind for kind in type(datamodule).__mro__ if name in vars(kind))
    return name in vars(datamodule) or AnyDataModule not in owner.__bases__


def _overrides(model: LightningModule, name: str) -> bool:
    hook = getattr(getattr(model, name), "__func__", None)
    return not any(hook is getattr(package.LightningModule, name) for package in PACKAGES)
