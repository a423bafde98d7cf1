"""How full `batch_by` makes its batches, and what packing text costs."""

from __future__ import annotations

import json
import os
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.report import megabytes
from benchmarks.runner import Runner
from benchmarks.studies.study import Check, Findings, Study

_COUNT, _LIMIT, _BATCH = 20_000, 4096, 64
_SHARES = [0.4, 0.25, 0.15, 0.1, 0.05, 0.03, 0.015, 0.005]
_TEXTS, _TEXT_SHARDS, _WORDS = 6000, 6, 5000
_PLAIN_SIZES = (6, 32)  # as many tokens in a step, and the default
_MOST_CPU = 1.25


def _lengths(count: int) -> list[int]:
    import numpy as np

    return (
        np.random.default_rng(0).lognormal(np.log(_LIMIT / 10), 1, count).clip(1, _LIMIT).astype(int).tolist()
    )


def our_fills(window: int) -> Iterator[list[float]]:
    import numpy as np

    import flash_data as fd

    def batches(samples: list[int], batch_by: Any) -> int:
        options = {"task": len, "batch_by": batch_by, "shuffle_window": window, "num_workers": 0}
        return sum(1 for _ in fd.Loader(samples, _BATCH, **options))

    lengths = _lengths(_COUNT)
    buckets = np.random.default_rng(0).choice(len(_SHARES), _COUNT, p=_SHARES).tolist()
    budgets = [batches(lengths, fd.Budget(int, _LIMIT, padded=padded)) for padded in (False, True)]
    yield [
        *(sum(lengths) / _LIMIT / count for count in budgets),
        _COUNT / _BATCH / batches(buckets, fd.Buckets(int)),
    ]


def grain_fill(bins: int) -> Iterator[float]:
    import grain
    import numpy as np

    lengths = _lengths(_COUNT)
    documents = grain.MapDataset.source(lengths).map(lambda length: {"tokens": np.ones(length, np.int32)})
    rows = grain.experimental.BestFitPackIterDataset(
        documents.to_iter_dataset(), length_struct={"tokens": _LIMIT}, num_packing_bins=bins
    )
    yield sum(lengths) / _LIMIT / sum(1 for _ in rows)


def _fill(runner: Runner) -> Findings:
    rows, turns, checks = [], [], []
    for window in (8192, 256):
        with runner.job("fill", f"{__name__}:our_fills", window=window) as job:
            turns.append(job.turn(runner.timeout))
        rows.append([f"flash_data, `shuffle_window={window}`", *(f"{fill:.1%}" for fill in turns[-1].value)])
    for name, fill, least in zip(
        ("Budget", "padded Budget", "Buckets"), turns[0].value, (0.97, 0.8, 0.9), strict=True
    ):
        checks.append(Check(f"fill of {name}", f"{fill:.1%}", f"at least {least:.0%}", fill >= least))
    for bins in (1280, 40):
        found = runner.environment("grain").missing
        if not found:
            with runner.job("fill Grain", f"{__name__}:grain_fill", env="grain", bins=bins) as job:
                found = f"{job.turn(runner.timeout).value:.1%}"
        rows.append([f"Grain's best fit, {bins:,} bins", found, "", ""])
    return Findings(["", "`Budget`", "`Budget(padded=True)`", "`Buckets`"], rows, turns, checks)


def write_texts(folder: str) -> Iterator[None]:
    """Documents of made-up words, and a byte-level BPE tokeniser that has a token for each word."""
    import numpy as np
    from tokenizers import ByteLevelBPETokenizer

    rng = np.random.default_rng(0)
    words = ["".join(map(chr, rng.integers(97, 123, rng.integers(2, 8)))) for _ in range(_WORDS)]
    texts = [" ".join(words[at] for at in rng.integers(0, _WORDS, length)) for length in _lengths(_TEXTS)]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts[:500], 30_000, show_progress=False)
    Path(folder).mkdir(parents=True, exist_ok=True)
    for shard in range(_TEXT_SHARDS):
        lines = (json.dumps({"text": text}) + "\n" for text in texts[shard::_TEXT_SHARDS])
        Path(folder, f"{shard}.jsonl").write_text("".join(lines))
    tokenizer.save(f"{folder}/tokenizer.json")
    yield None


def text_epochs(folder: str, batch_size: int | None, times: int = 1) -> Iterator[int]:
    from tokenizers import Tokenizer
    from transformers import DataCollatorWithFlattening

    import flash_data as fd

    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    files = []
    for number, shard in enumerate(times * sorted(Path(folder).glob("*.jsonl"))):
        files.append(Path(folder, "links", shard.with_stem(str(number)).name))
        files[-1].parent.mkdir(exist_ok=True)
        if not files[-1].exists():
            files[-1].hardlink_to(shard)
    source = fd.Table(files, stream=True).map(
        lambda row: {"input_ids": tokenizer.encode(row["text"]).ids[:_LIMIT]}
    )
    batch_by = None if batch_size else fd.Budget(lambda sample: len(sample["input_ids"]), _LIMIT)
    options = {"task": DataCollatorWithFlattening(), "num_workers": len(os.sched_getaffinity(0))}
    loader = fd.Loader(source, batch_size or 1, batch_by=batch_by, **options)
    yield 0
    while True:
        yield sum(batch["input_ids"].numel() for batch in loader)


def _cost(runner: Runner) -> Findings:
    folder, epochs = runner.work / "data" / "texts", f"{__name__}:text_epochs"
    if not (folder / "tokenizer.json").exists():
        with runner.job("data texts", f"{__name__}:write_texts", folder=str(folder)) as job:
            job.turn(runner.timeout)
    names = ["`Budget`", *(f"plain batches of {size}" for size in _PLAIN_SIZES)]
    jobs = [
        runner.job(f"text {size}", epochs, folder=str(folder), batch_size=size)
        for size in (None, *_PLAIN_SIZES)
    ]
    try:
        by_run = [[job.turn(runner.timeout) for job in jobs] for _ in range(1 + runner.runs)][1:]
    finally:
        for job in jobs:
            job.close()
    turns = [turn for run in by_run for turn in run]
    rows, cpu = [], []
    for name, job, own in zip(names, jobs, zip(*by_run, strict=True), strict=True):
        cpu.append(statistics.median(turn.cpu for turn in own))
        rate = statistics.median(turn.value / turn.seconds for turn in own)
        rows.append([name, f"{cpu[-1]:.1f}", f"{rate / 1e6:.2f}", megabytes(job.peak_memory)])
    for times in (4, 10):
        with runner.job("text, more", epochs, folder=str(folder), batch_size=None, times=times) as job:
            job.turn(runner.timeout)
            turns.append(turn := job.turn(5 * runner.timeout))
        figures = f"{turn.cpu:.1f}", f"{turn.value / turn.seconds / 1e6:.2f}", megabytes(job.peak_memory)
        rows.append([f"`Budget`, {times} times the data, one run", *figures])
    ratio = cpu[0] / min(cpu[1:])
    check = Check(
        "CPU time of a Budget's epoch", f"{ratio:.2f}x", f"at most {_MOST_CPU}x", ratio <= _MOST_CPU
    )
    return Findings(["", "CPU seconds an epoch", "million tokens/s", "peak memory"], rows, turns, [check])


FILL = Study(
    "fill",
    "How full batches by budget and bucket are",
    f"{_COUNT:,} log-normal lengths with sigma 1 and a median of a tenth of the limit of {_LIMIT:,}, cut "
    "at the limit. The fill is the real tokens' share of the limit. Grain has as many bins as each window "
    f"holds. The 8 buckets have from {_SHARES[0]:.0%} to {_SHARES[-1]:.1%} of the samples, at batch size "
    f"{_BATCH}.",
    _fill,
)
COST = Study(
    "packing",
    "What packing text costs",
    f"{_TEXTS:,} generated documents of those lengths are streamed from JSON Lines, tokenised by a "
    "byte-level BPE in a `.map`, and joined by Hugging Face's flattening collator. The CPU time is that of "
    "all processes.",
    _cost,
)
