"""The callback."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pytorch_lightning import LightningModule, Trainer

from flash_data.lightning import internals
from flash_data.lightning.internals import AnyCallback
from flash_data.lightning.run import run_of
from flash_data.support.optional import require


class PredictionWriter(AnyCallback):
    """Writes the dicts of batched values that `predict_step` returns to Parquet, with a `__key__` column.

    Rows are committed together with the loader's position. So after a kill, the same command goes on from
    there and leaves each sample's row exactly once, on any number of ranks. It needs an `fd.DataModule`.

    Args:
        folder: New, empty, or from an earlier run with this model and data. All hosts must share it.
    """

    def __init__(self, folder: str | Path) -> None:
        require("pyarrow", "arrow")
        if "://" in str(folder):
            raise ValueError(
                "PredictionWriter commits by renaming files, so it needs a local or mounted folder and not a "
                "URL. Write to one, and copy it when it is finished."
            )
        self.folder = Path(folder).expanduser()
        self._job: Any = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        from flash_data.lightning.predictions.job import Job

        if stage != "predict":
            return
        run = run_of(trainer)
        if run is None or run.is_closed:
            raise TypeError("PredictionWriter needs an fd.DataModule: pass one to predict, as datamodule=.")
        if run.awaits_positions:
            raise ValueError("A Trainer takes one PredictionWriter, since that decides where loaders start.")
        run.awaits_positions = True
        internals.keep_predictions_only_if_asked(trainer)
        self._job = Job(run, self.folder.absolute())

    def on_predict_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._job.begin()  # not sooner, as `on_predict_start` may swap the weights

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._job.add(outputs, batch, dataloader_idx)

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._job.end()
        self._close(None)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close(None)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._job is not None and "new_epoch" in str(exception):
            exception.add_note("on_data_change does not apply to a PredictionWriter. Give it another folder.")
        self._close(exception)

    def _close(self, error: BaseException | None) -> None:
        job, self._job = self._job, None
        if job is not None:
            job.close(error)
