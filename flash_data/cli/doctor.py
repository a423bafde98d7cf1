"""`flash-data doctor`: runs a config's loader alone, and reports where its time goes."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import statistics
import textwrap
import time
from collections.abc import Iterator
from typing import Any

import torch

from flash_data.cli.advice import STAGES, Findings, advise
from flash_data.cli.config import Config, load_config
from flash_data.cli.fields import leaves
from flash_data.cli.opening import assume_task, kind_of, plain_view, quick_samples
from flash_data.cli.report import Report, counted, progress, table
from flash_data.codecs import images
from flash_data.core.image import EncodedImage
from flash_data.core.task import explained, plan_of, replaced_steps, with_own_steps
from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.loading.loader import Loader, engine_of
from flash_data.loading.run.executors import default_workers
from flash_data.sources.base import ShardedSource
from flash_data.vision.tasks.base import ImageTask

_BAR = 30
_LOOKED_AT = 8


def run(args: argparse.Namespace) -> Report:
    config = load_config(args)
    stage = config.stages(args.stage)[0]
    if not assume_task(config, stage):
        raise ValueError(
            "The samples differ in shape, and no built-in Task fits them. "
            "Name one in a config: as `task:` under `data:`, or by the model's configure_task."
        )
    device = _device(args.device, config)
    alone: dict[str, Any] = {"rank": 0, "world_size": 1, "device": device}
    loaders = config.view.loaders(stage, config.model, None, **alone)
    with next(iter(loaders.values())) as loader:
        engine = engine_of(loader)
        timing = _measure(loader, args)
        mixture = engine.shuffle_quality.mixture()
        steps = [] if engine.traits.batched else explained(engine.task, engine.plan)
        filling = timing["cache_misses"] > timing["cache_hits"]
        findings = _examine(loader, config, device, timing.pop("stages"), filling)
    data = {"stage": stage, **timing, **dataclasses.asdict(findings), "advice": advise(findings)}
    data["mixing"] = mixture and mixture._asdict()
    data |= {"fast_path": findings.slow_because is None, "steps": steps, "notes": config.notes}
    return Report(data, _lines(data))


def _device(wanted: str | None, config: Config) -> str:
    if wanted is None:
        return (
            "cuda" if config.accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available() else "cpu"
        )
    try:
        torch.empty(0, device=wanted)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"--device {wanted} cannot be used: {str(error).splitlines()[0]}") from error
    return wanted


def _endless(loader: Loader) -> Iterator[Any]:
    while True:
        yield from loader


def _measure(loader: Loader, args: argparse.Namespace) -> dict[str, Any]:
    """Rates leave out the first batch, which pays for start-up and compiling."""
    batches, figures = _endless(loader), engine_of(loader).figures
    with progress(args, "Loading", 100, "%", bar_format="{l_bar}{bar}|") as bar:
        begun = time.perf_counter()
        next(batches)
        before, start, elapsed = dict(figures), time.perf_counter(), 0.0
        while elapsed < args.seconds:
            next(batches)
            elapsed = time.perf_counter() - start
            bar.update(min(100, int(100 * elapsed / args.seconds)) - bar.n)

    def since(name: str) -> float:
        return figures[name] - before.get(name, 0)

    samples = since("samples")
    return {
        "samples": int(samples),
        "seconds": elapsed,
        "samples_per_second": samples / elapsed,
        "first_batch_seconds": start - begun,
        "stages": {name: 1000 * since(name) / samples for name in STAGES},
        **{name: int(figures[name]) for name in ("cache_hits", "cache_misses", "skipped")},
    }


def _examine(
    loader: Loader, config: Config, device: str, stages: dict[str, float], filling: bool
) -> Findings:
    source, task, options = loader.source, loader.task, config.view.options
    engine = engine_of(loader)
    batched = engine.traits.batched
    sides = [] if batched else _image_sides(loader)
    replaced = [] if batched else replaced_steps(task)
    through_dali = "painter" in engine.plan.meets
    user_augment = engine.options.train and options["augment"] is not None
    slow_because = None
    needs_whole_images = {"prepare", "augment" if task.training else "finish"} & set(replaced)
    if replaced and (needs_whole_images or not isinstance(task, ImageTask)):
        slow_because = f"your code replaces the Task's {', '.join(replaced)}, so samples go step by step"
    elif sides and not through_dali and images.fast_path() is not None:
        slow_because = images.fast_path()
    elif sides and not isinstance(task, ImageTask):
        slow_because = "the Task is not one of fd.vision's, so every image is decoded whole"
    elif sides and user_augment and options["cache"] is None:
        slow_because = "augment= needs whole images, so more than the crop is decoded"
    shards = plain_view(source).shards() if isinstance(source, ShardedSource) else []
    size = getattr(task, "size", None)
    return Findings(
        milliseconds_per_sample=stages,
        source=kind_of(source),
        task=type(task).__name__,
        device=device,
        executor=engine.workers.kind,
        workers=engine.workers.workers,
        usable_workers=default_workers(),
        batch_size=loader.batch_size,
        slow_because=slow_because,
        replaced_steps=replaced,
        user_loading=engine.traits.user_code,
        user_augment=user_augment,
        user_task=not batched and with_own_steps(task, plan_of(task)).runs_user_code(),
        threads_only=engine.traits.threads_only,
        batched=batched,
        through_dali=through_dali,
        remote=bool(shards) and not remote.is_local(shards[0].name),
        cached=options["cache"] is not None,
        cache_filling=filling,
        image_task=isinstance(task, ImageTask),
        max_side=getattr(task, "max_side", None),
        image_side=round(statistics.median(sides)) if sides else None,
        output_side=max(size) if isinstance(size, tuple) else None,
    )


def _image_sides(loader: Loader) -> list[int]:
    """The longer sides of some encoded images."""
    sides = []
    for sample in quick_samples(loader.source, _LOOKED_AT):
        for _, value in leaves(sample):
            if isinstance(value, EncodedImage):
                with contextlib.suppress(DataError):
                    sides.append(max(value.width, value.height))
    return sides


def _lines(data: dict[str, Any]) -> list[str]:
    stages = data["milliseconds_per_sample"]
    total = sum(stages.values()) or 1
    worker = counted(data["workers"], data["executor"]) if data["workers"] else "the calling thread"
    facts = [
        ("loader", f"{data['stage']}: {data['source']} -> {data['task']} -> {data['device']}, on {worker}"),
        ("speed", f"{data['samples_per_second']:,.0f} samples/s over {data['seconds']:.1f} s"),
        ("first batch", f"after {data['first_batch_seconds']:.2f} s"),
        ("fast path", "active" if data["fast_path"] else f"off: {data['slow_because']}"),
    ]
    if data["steps"]:
        facts.append(("training steps", ", ".join(f"{step} ({place})" for step, place in data["steps"])))
    if mixing := data["mixing"]:
        facts.append(
            (
                "mixing",
                f"{mixing['found']:.1f} classes a batch; a true shuffle of the {mixing['classes']:,} seen "
                f"gives {mixing['shuffled']:.1f}",
            )
        )
    if data["cached"]:
        facts.append(("cache", f"{data['cache_hits']:,} hits, {data['cache_misses']:,} misses"))
    if data["skipped"]:
        facts.append(("skipped", counted(data["skipped"], "fault")))
    rows = [
        (name, f"{ms:9.3f}", f"{ms / total:5.0%}", "#" * round(_BAR * ms / total))
        for name, ms in stages.items()
    ]
    return [
        *data["notes"],
        *table(facts),
        "",
        *table([("stage", "ms/sample", "share", ""), *rows]),
        "",
        *textwrap.wrap(f"Best change: {data['advice']}", 100, break_on_hyphens=False, break_long_words=False),
    ]
