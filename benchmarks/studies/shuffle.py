"""How near the default shuffle of sorted shards comes to a true one."""

from __future__ import annotations

import itertools
import statistics
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import flash_data as fd
from benchmarks.runner import Runner
from benchmarks.studies.study import Check, Findings, Study

_SAMPLE_BYTES = 215 * tarfile.BLOCKSIZE
_BATCH = 64
_FEATURES = 32
_SEEDS = 3
_EPOCHS = 2
_LEAST_SHARE = 0.9
_MOST_POINTS = 1.5


def write_shards(folder: str, shards: int, each: int) -> fd.WebDataset:
    """The members' data are holes in the files, so that gigabytes take no time to write."""
    for shard in range(shards):
        with open(Path(folder, f"{shard:06}.tar"), "wb") as file:
            for number in range(shard * each, (shard + 1) * each):
                member = tarfile.TarInfo(f"{number}.bin")
                member.size = _SAMPLE_BYTES
                file.write(member.tobuf())
                file.seek(_SAMPLE_BYTES, 1)
            file.write(bytes(2 * tarfile.BLOCKSIZE))
    return fd.WebDataset(folder)


def _numbers(samples: list[dict[str, Any]]) -> np.ndarray:
    return np.array([int(sample["__key__"]) for sample in samples])


def _true_shuffle(samples: int, batch: int, seed: int) -> list[np.ndarray]:
    return np.array_split(np.random.default_rng(seed).permutation(samples), -(-samples // batch))


def _classes_a_batch(batches: list[np.ndarray], labels: np.ndarray) -> float:
    return statistics.mean(len(set(labels[batch])) for batch in batches)


def _accuracy(batches: list[np.ndarray], labels: np.ndarray, seed: int) -> float:
    """Of a small network with batch norm, on overlapping Gaussian classes."""
    torch.manual_seed(seed)
    centres = 0.72 * torch.randn(labels.max() + 1, _FEATURES)
    targets = torch.from_numpy(labels)
    train, test = centres[targets] + torch.randn(2, len(labels), _FEATURES)
    blocks = [(torch.nn.Linear(n, 64), torch.nn.BatchNorm1d(64), torch.nn.ReLU()) for n in (_FEATURES, 64)]
    network = torch.nn.Sequential(*itertools.chain(*blocks), torch.nn.Linear(64, len(centres)))
    optimizer = torch.optim.SGD(network.parameters(), lr=0.05, momentum=0.9)
    for batch in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(train[batch]), targets[batch]).backward()
        optimizer.step()
    return 100 * (network.eval()(test).argmax(1) == targets).double().mean().item()


def ten_classes() -> Iterator[dict[str, list[float]]]:
    labels, runs = np.arange(20 * 560) // 1120, []
    with tempfile.TemporaryDirectory() as folder:
        source = write_shards(folder, 20, 560)
        for seed in range(_SEEDS):
            with fd.Loader(source, _BATCH, task=_numbers, seed=seed, num_workers=0) as loader:
                ours = [batch for _ in range(_EPOCHS) for batch in loader]
            true = [b for e in range(_EPOCHS) for b in _true_shuffle(len(labels), _BATCH, seed * _EPOCHS + e)]
            runs.append([(_classes_a_batch(b, labels), _accuracy(b, labels, seed)) for b in (ours, true)])
    classes, accuracy = np.mean(runs, axis=0).T.tolist()
    yield {"classes": classes, "accuracy": accuracy}


def thousand_classes() -> Iterator[dict[str, list[float]]]:
    from tests.support.simulation import simulate

    labels, found = np.arange(128 * 500) // 64, {}
    with tempfile.TemporaryDirectory() as folder:
        source = write_shards(folder, 128, 500).make_reader()
        for ranks, size in [(1, _BATCH), (1, 256), (8, _BATCH)]:
            outcome = simulate(source, ranks, size, keep=lambda records: _numbers(source.load(records)))
            ours = [np.concatenate(step) for step in zip(*outcome.steps, strict=True)]
            true = _true_shuffle(len(labels), ranks * size, 0)
            found[f"{ranks} x {size}"] = [_classes_a_batch(batches, labels) for batches in (ours, true)]
    yield found


def _measure(runner: Runner) -> Findings:
    turns = []
    for name in ("ten_classes", "thousand_classes"):
        with runner.job(name, f"{__name__}:{name}") as job:
            turns.append(job.turn(5 * runner.timeout))
    ten, thousand = (turn.value for turn in turns)
    mixtures = {f"10 classes in 20 shards, 1 x {_BATCH}": ten["classes"]}
    mixtures |= {f"1,000 classes in 128 shards, {shape}": pair for shape, pair in thousand.items()}
    rows = [[f"classes a batch: {name}", f"{a:.1f}", f"{b:.1f}"] for name, (a, b) in mixtures.items()]
    checks = [
        Check(name, f"{a / b:.1%} of a true shuffle", f"{_LEAST_SHARE:.0%}", a / b >= _LEAST_SHARE)
        for name, (a, b) in mixtures.items()
    ]
    ours, true = ten["accuracy"]
    rows.append(["accuracy on the 10 classes", f"{ours:.1f}%", f"{true:.1f}%"])
    target = f"within {_MOST_POINTS} points"
    checks.append(Check("accuracy", f"{ours - true:+.1f} points", target, true - ours <= _MOST_POINTS))
    return Findings(["measure", "flash_data", "true shuffle"], rows, turns, checks)


STUDY = Study(
    "shuffle",
    "Shuffling sorted shards",
    "Local shards of 560 or 500 samples of 110 KB, sorted by class and read with default settings. "
    "A row names its ranks x batch size, and classes are counted in the global batch; the ranks are threads "
    "that run the loader's own epoch. Accuracy is that of a three-layer network with batch norm on generated "
    f"vectors, trained for {_EPOCHS} epochs in each order. The 10-class rows are means of {_SEEDS} seeds.",
    _measure,
)
