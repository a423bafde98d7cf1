"""The model's side: `configure_task`, `collate_fn` and `configure_dataloader`. No base class is needed."""

from __future__ import annotations

import inspect
import logging
from typing import Any

from flash_data.lightning.packages import PACKAGES, UnlessAbsent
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
    owners = [kind for kind in type(datamodule).__mro__ if "transfer_batch_to_device" in vars(kind)]
    is_ours = isinstance(vars(owners[0]).get("on_before_batch_transfer"), UnlessAbsent)
    own_hooks = moves_own_batches(model) or _overrides(model, "on_before_batch_transfer")
    return own_hooks or not is_ours or not uncovers_batches(datamodule)


def _overrides(model: Any, name: str) -> bool:
    hook = getattr(getattr(model, name), "__func__", None)
    return not any(hook is getattr(package.LightningModule, name) for package in PACKAGES)


def uncovers_batches(datamodule: Any) -> bool:
    """Whether its `on_before_batch_transfer` is still ours, which takes a batch out of its wrapper."""
    return isinstance(inspect.getattr_static(datamodule, "on_before_batch_transfer"), UnlessAbsent)
