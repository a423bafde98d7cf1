"""200 short epochs in a Trainer, with validation: memory, handles, threads and processes must not grow."""

import tempfile

import psutil
import pytorch_lightning as pl

import flash_data as fd
from tests.lightning.models import Model, quiet_trainer
from tests.support.shards import uncounted, write_shards

EPOCHS, SETTLED = 200, 40
SLACK_MB = 10


class Watch(pl.Callback):
    def __init__(self):
        self.readings = {}

    def on_train_epoch_end(self, trainer, model):
        model.events.clear()
        if trainer.current_epoch in (SETTLED, EPOCHS - 1):
            main = psutil.Process()
            family = [main, *main.children(recursive=True)]
            self.readings[trainer.current_epoch] = {
                "MB": sum(process.memory_info().rss for process in family) >> 20,
                "handles": sum(process.num_fds() for process in family),
                "threads": sum(process.num_threads() for process in family),
                "processes": len(family),
            }


def main():
    grew = False
    with tempfile.TemporaryDirectory() as folder:
        paths = write_shards(folder, [31, 25, 22, 17, 8], lambda n: {"cls": n, "bin": bytes(50_000)})
        for executor, reload in [("thread", 0), ("process", 0), ("process", 1)]:
            options = {"transform": lambda sample: sample["cls"], "executor": executor, "num_workers": 2}
            data = fd.DataModule(uncounted(paths), uncounted(paths[3:]), batch_size=16, **options)
            watch = Watch()
            trainer = quiet_trainer(
                max_epochs=EPOCHS, callbacks=[watch], reload_dataloaders_every_n_epochs=reload
            )
            trainer.fit(Model(), datamodule=data)
            early, late = watch.readings.values()
            print(f"{executor}, reload={reload}: epoch {SETTLED} {early}, epoch {EPOCHS} {late}")
            grew |= any(late[name] > early[name] + SLACK_MB * (name == "MB") for name in early)
    raise SystemExit(grew)


if __name__ == "__main__":
    main()
