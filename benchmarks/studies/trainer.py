"""Whether a real Trainer has to wait, for each executor and number of workers."""

from __future__ import annotations

from benchmarks.photos import tenfold_shards
from benchmarks.report import number
from benchmarks.runner import Runner
from benchmarks.studies.study import Check, Findings, Study, photos_of

_LIMIT = 0.03


def _measure(runner: Runner) -> Findings:
    folder = photos_of(runner, "classification")
    cores = len(runner.cpus)
    counts = sorted({max(1, cores // 2), max(1, cores - 1), cores, 2 * cores})
    settings = [("auto", None), *((executor, n) for executor in ("thread", "process") for n in counts)]
    settings.append((None, None))
    fits = [(step, *setting) for step in ("sleeps", "launches") for setting in settings]
    arguments = {"shards": str(folder / tenfold_shards(folder)), "fits": fits, "seconds": 2 * runner.seconds}
    with runner.job("trainer", "benchmarks.studies.trainer_fit:fit_each", **arguments) as job:
        turns = [job.turn(runner.timeout) for _ in fits]

    rows = [
        [
            f"{step}, {number(1000 * turn.value['step'])} ms",
            executor or "floor: no loader",
            str(workers or "default") if executor else "",
            number(turn.value["rate"]),
            f"{turn.value['of_ideal']:.0%}",
            f"{turn.value['between']:.1%}",
            f"{turn.value['waiting']:.1%}",
        ]
        for (step, executor, workers), turn in zip(fits, turns, strict=True)
    ]
    waiting = turns[0].value["waiting"]
    check = Check("waiting for data, by default", f"{waiting:.1%}", f"under {_LIMIT:.0%}", waiting < _LIMIT)
    added = turns[0].value["between"] - turns[len(settings) - 1].value["between"]
    between = Check(
        "time between steps beyond the floor", f"{100 * added:.1f} points", "at most 2", added <= 0.02
    )
    columns = ["step", "executor", "workers", "samples/s", "of the step's own rate", "between steps"]
    return Findings([*columns, "waiting for data"], rows, turns, [check, between])


STUDY = Study(
    "trainer",
    "Inside Trainer.fit",
    "The classification case through `fd.DataModule`, with batches left as uint8. One step sleeps, as if "
    "waiting for a GPU, 25% longer than the loader needs for a batch. The other launches thousands of tiny "
    "torch operations, each of which takes the GIL again; it fills a core, so it lasts 25% longer than the "
    "loader needs on the other cores. Waiting for data is what Lightning's profiler counts as "
    "`train_dataloader_next`. The time between steps includes that and Lightning's own work.",
    _measure,
)
