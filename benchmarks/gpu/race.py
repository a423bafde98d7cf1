"""Runs the checks, the training and the loaders alone, and prints their tables."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import flash_data as fd
from benchmarks import photos
from benchmarks.gpu import checks, feeds, training
from benchmarks.report import duration, number, table
from flash_data.codecs.images import fast_path
from flash_data.support.host import cores_of_rank

_TRAINING_CORES = 16  # about one GPU's share of a large machine; more would only lengthen the warm-ups
_LAST_ROUND_SECONDS = 100  # no round of a model starts later, which bounds the time on a slow GPU

# Imported now, so that a bad dependency shows at once and each contender is spared the time.
_ = fd.DataModule, fd.Loader, fd.WebDataset, fd.vision.Classification, fd.vision.Detection


def _gpu() -> tuple[str, str] | None:
    """Its name, and the precision that it trains in."""
    if not torch.cuda.is_available():
        return None
    has_bf16 = torch.cuda.get_device_capability(0)[0] >= 8  # older ones only emulate it
    return torch.cuda.get_device_name(0), "bf16-mixed" if has_bf16 else "16-mixed"


def _process() -> ProcessPoolExecutor:
    """This process never uses CUDA, so it can fork, which spares each contender the imports."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"))


def _take_turns(
    processes: dict[str, ProcessPoolExecutor], measure: Callable[..., float], runs: int, *arguments: object
) -> dict[str, list[float]]:
    """Each contender's rates. One that failed has none, and the others go on."""
    rates: dict[str, list[float]] = {name: [] for name in processes}
    waiting, start = list(processes), time.monotonic()
    for _ in range(runs):
        for name in list(waiting):
            try:
                rates[name].append(processes[name].submit(measure, name, *arguments).result())
            except Exception:
                print(f"{name} failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
                waiting.remove(name)
                rates[name] = []
        waiting.reverse()  # so that a machine that speeds up or slows down favours nobody
        if time.monotonic() - start > _LAST_ROUND_SECONDS:
            break
    return rates


def _steps_table(rates: dict[str, list[float]], batch_size: int) -> str:
    steps = {name: sorted(batch_size / rate for rate in found) for name, found in rates.items()}
    floor = statistics.median(steps[feeds.SYNTHETIC] or [math.nan])
    rows = []
    for name, seconds in steps.items():
        if not seconds:
            rows.append([name, "failed", "", "", ""])
            continue
        step = statistics.median(seconds)
        ratio = "" if math.isnan(floor) else f"{step / floor:.3f}x"
        spread = f"{duration(seconds[0])} to {duration(seconds[-1])}"
        rows.append([name, duration(step), ratio, spread, number(batch_size / step)])
    return table(["fed by", "a step", "over synthetic", "fastest to slowest run", "samples/s"], rows)


def _race(setting: feeds.Setting, runs: int) -> bool:
    """Whether every contender ran."""
    cpus = sorted(os.sched_getaffinity(0))[: cores_of_rank(1)]  # a container may see more than it may use
    loaders = [feeds.THREADS, feeds.PROCESSES, feeds.DATALOADER]
    fed_by = [feeds.SYNTHETIC, *loaders]
    loaders += [feeds.DALI] * checks.has_dali()
    all_ran = True
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(_process()) for name in [feeds.SYNTHETIC, *loaders]}
        trainers, share = {name: processes[name] for name in fed_by}, cpus[:_TRAINING_CORES]
        for model in training.MODELS:
            rates = _take_turns(trainers, training.training_rate, runs, model, setting, share)
            all_ran &= all(rates.values())
            print(
                f"\n{model} in {setting.precision} with DeiT's recipe, in batches of {setting.batch_size}, "
                f"on {len(share)} cores. Runs for each median: {max(map(len, rates.values()))}.\n"
            )
            print(_steps_table(rates, setting.batch_size), flush=True)

        alone = dataclasses.replace(
            setting, batch_size=min(32, setting.batch_size), seconds=setting.seconds / 2
        )
        rows = []
        for cores in [*(1 << n for n in range((len(cpus) - 1).bit_length())), len(cpus)]:
            rates = _take_turns(
                {n: processes[n] for n in loaders}, training.loading_rate, 1, alone, cpus[:cores]
            )
            all_ran &= all(rates.values())
            rows.append([str(cores), *(number(found[0]) if found else "failed" for found in rates.values())])
        print(f"\nSamples/s of the loaders alone, onto the device, in batches of {alone.batch_size}:\n")
        print(table(["cores", *loaders], rows))
    return all_ran


def run() -> bool:
    """Whether the batches were equal and every contender ran."""
    if why := fast_path():  # another flash_data than this clone's may come first on the path
        sys.exit(f"Nothing was measured, since in {Path(fd.__file__).parent} {why}.")
    warnings.simplefilter("ignore")
    for library in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(library).setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as temporary, _process() as process:
        folder, gpu = Path(temporary), process.submit(_gpu).result()
        name, precision = gpu or ("No GPU", "bf16-mixed")
        print(f"{name}, {cores_of_rank(1)} cores, torch {torch.__version__}", flush=True)
        photos.make_generated(folder, *((8192, 128) if gpu else (16, 4)))
        setting = feeds.Setting(
            folder, precision, *(("cuda:0", 224, 128, 3) if gpu else ("cpu", 32, 4, 0.05))
        )
        found = process.submit(checks.compare, setting).result()
        rows = [
            [name, f"{apart:.2g}", "equal" if is_equal else "DIFFERENT"] for name, apart, is_equal in found
        ]
        print("\n" + table(["batches beside the CPU's", "largest difference", "result"], rows), flush=True)
        process.shutdown()
        all_ran = _race(setting, 3 if gpu else 1)
    if not gpu:
        print(
            "\nWithout a GPU these runs are too short to mean anything. They only show that the code works."
        )
    return all_ran and all(is_equal for _, _, is_equal in found)
