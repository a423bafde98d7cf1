"""Checks and measures the way to the GPU, on photos that it makes. Without one it runs small, on the CPU."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import logging
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks import photos
from benchmarks.case import OURS
from benchmarks.gpu import checks, feeds, training
from benchmarks.report import number, table


def _gpu_name() -> str | None:
    return torch.cuda.get_device_name(0) if torch.cuda.is_available() else None


def _process() -> ProcessPoolExecutor:
    """This process never uses CUDA, so it can fork, which spares each contender the imports."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"))


def _medians(
    processes: dict[str, ProcessPoolExecutor], measure: Callable[..., float], runs: int, *arguments: object
) -> dict[str, float]:
    rates: dict[str, list[float]] = {name: [] for name in processes}
    for turn in range(runs):
        for name in list(processes)[:: -1 if turn % 2 else 1]:
            rates[name].append(processes[name].submit(measure, name, *arguments).result())
    return {name: statistics.median(found) for name, found in rates.items()}


def _race(setting: feeds.Setting, runs: int) -> None:
    cpus = sorted(os.sched_getaffinity(0))
    names = [feeds.SYNTHETIC, OURS, feeds.PROCESSES, feeds.DATALOADER, *[feeds.DALI] * checks.has_dali()]
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(_process()) for name in names}
        rates = _medians(processes, training.training_rate, runs, setting, cpus)
        rows = [
            [
                name,
                number(rate),
                f"{rate / rates[feeds.SYNTHETIC]:.0%}",
                f"{rate / rates[feeds.DATALOADER]:.2f}x",
            ]
            for name, rate in rates.items()
        ]
        print(f"\nResNet-50 in bf16 with DeiT's recipe, in batches of {setting.batch_size}:\n")
        print(table(["fed by", "samples/s", "of synthetic", "against DataLoader"], rows), flush=True)

        loaders = {name: processes[name] for name in names[1:]}
        alone = dataclasses.replace(
            setting, batch_size=min(32, setting.batch_size), seconds=setting.seconds / 3
        )
        rows = []
        for cores in [*(1 << n for n in range((len(cpus) - 1).bit_length())), len(cpus)]:
            rates = _medians(loaders, training.loading_rate, 1, alone, cpus[:cores])
            rows.append([str(cores), *map(number, rates.values())])
        print(f"\nSamples/s of the loaders alone, onto the device, in batches of {alone.batch_size}:\n")
        print(table(["cores", *loaders], rows))


def main() -> int:
    argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__).parse_args()
    start = time.monotonic()
    warnings.simplefilter("ignore")
    for library in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(library).setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder, _process() as process:
        gpu = process.submit(_gpu_name).result()
        print(
            f"{gpu or 'No GPU'}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}", flush=True
        )
        photos.make_generated(Path(folder), *((8192, 128) if gpu else (16, 4)))
        setting = feeds.Setting(Path(folder), *(("cuda:0", 224, 128, 6) if gpu else ("cpu", 32, 4, 0.1)))
        found = process.submit(checks.compare, setting).result()
        rows = [
            [name, f"{apart:.2g}", "equal" if is_equal else "DIFFERENT"] for name, apart, is_equal in found
        ]
        print("\n" + table(["batches beside the CPU's", "largest difference", "result"], rows), flush=True)
        process.shutdown()
        _race(setting, 3 if gpu else 1)
    if not gpu:
        print(
            "\nWithout a GPU these runs are too short to mean anything. They only show that the code works."
        )
    print(f"\nThis took {time.monotonic() - start:.0f} s.")
    return 0 if all(is_equal for _, _, is_equal in found) else 1


if __name__ == "__main__":
    sys.exit(main())
