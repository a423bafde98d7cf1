"""The model's side: `configure_task`, `collate_fn` and `configure_dataloader`. No base class is needed."""

from __future__ import annotations

import logging
from typing import Any

from flash_data.lightning.packages import PACKAGES, AnyDataModule
from flash_data.loading.loader import Loader

log = logging.getLogger("flash_data")


def task_of(model: Any, stage: str, said: set[str]) -> Any:
    """The Task or collate function that a model asks for, or None."""
    configure = getattr(model, "configure_task", None)
    task = configure(stage) if configure is not None else None
    collate = getattr(model, "collate_fn", None)
    if task is not None and collate is not None and task != collate and "collate" not in said:
        said.add("collate")
        log.warning("Using %s.configure_task, not its collate_fn.", type(model).__name__)
    return collate if task is None else task


def has_task(model: Any) -> bool:
    return any(getattr(model, name, None) is not None for name in ("configure_task", "collate_fn"))


def configured(model: Any, loader: Loader, stage: str) -> Any:
    configure = getattr(model, "configure_dataloader", None)
    replacement = configure(loader, stage) if configure is not None else None
    return loader if replacement is None else replacement


def moves_own_batches(model: Any) -> bool:
    return _overrides(model, "transfer_batch_to_device")


def touches_batches(model: Any, datamodule: Any) -> bool:
    """Whether code of the user's may change a batch before it is copied to the device."""
    in_model = moves_own_batches(model) or _overrides(model, "on_before_batch_transfer")
    names = "on_before_batch_transfer", "transfer_batch_to_device"
    return in_model or any(is_replaced(datamodule, name) for name in names)


def may_replace_loader(model: Any, datamodule: Any) -> bool:
    return hasattr(model, "configure_dataloader") or is_replaced(datamodule, "train_dataloader")


def is_replaced(datamodule: Any, name: str) -> bool:
    """Whether a hook of a DataModule is the user's, and not ours."""
    owner = next(kind for kind in type(datamodule).__mro__ if name in vars(kind))
    return name in vars(datamodule) or AnyDataModule not in owner.__bases__


def _overrides(model: Any, name: str) -> bool:
    hook = getattr(getattr(model, name), "__func__", None)
    return not any(hook is getattr(package.LightningModule, name) for package in PACKAGES)
