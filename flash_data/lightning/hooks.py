"""The model's side: `configure_task`, `collate_fn` and `configure_dataloader`. No base class is needed."""

from __future__ import annotations

from typing import Any

from flash_data.loading.loader import Loader


def task_of(model: Any, stage: str) -> Any:
    """The Task or collate function that a model asks for, or None."""
    configure = getattr(model, "configure_task", None)
    task = configure(stage) if configure is not None else None
    return getattr(model, "collate_fn", None) if task is None else task


def has_task(model: Any) -> bool:
    return any(getattr(model, name, None) is not None for name in ("configure_task", "collate_fn"))


def configured(model: Any, loader: Loader, stage: str) -> Any:
    configure = getattr(model, "configure_dataloader", None)
    replacement = configure(loader, stage) if configure is not None else None
    return loader if replacement is None else replacement


def moves_own_batches(model: Any) -> bool:
    module = getattr(model.transfer_batch_to_device, "__module__", "")
    return not module.startswith(("pytorch_lightning.", "lightning."))
