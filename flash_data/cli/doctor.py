"""`flash-data doctor`: runs a config's loader alone, and names the one change that should help most."""

from __future__ import annotations

import argparse
import itertools
import statistics
import textwrap
import time
from typing import Any

import torch

from flash_data.cli.config import Config, load_config
from flash_data.cli.opening import assume_task, image_sides, kind_of, plain_view, quick_samples
from flash_data.cli.report import Report, counted, progress, table
from flash_data.codecs import images
from flash_data.core.task import explained, plan_of, replaced_steps, runs_user_code, with_own_steps
from flash_data.io import remote
from flash_data.loading.loader import Loader, engine_of
from flash_data.loading.run.executors import default_workers
from flash_data.sources.base import ShardedSource
from flash_data.vision.tasks.base import ImageTask

_STAGES = ("read", "decode", "augment", "collate", "copy")
_BAR = 30
_LOOKED_AT = 8
_OVERSIZED = 3  # stored images this many times the model's size are worth shrinking
_CHEAP_BATCH_MS = 0.5  # below this, the cost per batch outweighs the cost per sample
_CACHE = "set cache= (a folder, or memory)"
_PACK = "flash-data pack SOURCE -o NAME.pack"


def doctor(args: argparse.Namespace) -> Report:
    config = load_config(args)
    stage = config.stages(args.stage)[0]
    if not assume_task(config, stage):
        raise ValueError(
            "The samples differ in shape, and no built-in Task fits them. "
            "Name one in a config: as `task:` under `data:`, or by the model's configure_task."
        )
    device = _device(args.device, config)
    loaders = config.view.loaders(stage, config.model, None, rank=0, world_size=1, device=device)
    with next(iter(loaders.values())) as loader:
        found = Findings(loader, config.view.options, device, args)
    advice = advise(found)
    data = {"stage": stage, **vars(found), "advice": advice, "notes": config.notes}
    wrapped = textwrap.wrap(f"Best change: {advice}", 100, break_on_hyphens=False, break_long_words=False)
    return Report(data, [*config.notes, *_lines(stage, found), "", *wrapped])


def _device(wanted: str | None, config: Config) -> str:
    if wanted is None:
        may_use_gpu = config.accelerator in ("auto", "gpu", "cuda")
        return "cuda" if may_use_gpu and torch.cuda.is_available() else "cpu"
    try:
        torch.empty(0, device=wanted)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"--device {wanted} cannot be used: {str(error).splitlines()[0]}") from error
    return wanted


class Findings:
    """What a run of the loader shows. The attributes are those of --json. Times are summed over workers."""

    def __init__(
        self, loader: Loader, options: dict[str, Any], device: str, args: argparse.Namespace
    ) -> None:
        self._measure(loader, args)
        source, task, engine = loader.source, loader.task, engine_of(loader)
        self.source, self.task, self.device = kind_of(source), type(task).__name__, device
        self.executor, self.workers = engine.workers.kind, engine.workers.workers
        self.usable_workers = default_workers()
        self.batch_size = loader.batch_size
        self.batched, self.threads_only = engine.traits.batched, engine.traits.threads_only
        self.steps = [] if self.batched else explained(engine.task, engine.plan)
        self.replaced_steps = [] if self.batched else replaced_steps(task)
        self.user_loading = engine.traits.user_code
        self.user_augment = engine.options.train and options["augment"] is not None
        self.user_task = not self.batched and runs_user_code(task, with_own_steps(task, plan_of(task)))
        self.through_dali = "painter" in engine.plan.meets
        self.cached = options["cache"] is not None
        shards = plain_view(source).shards() if isinstance(source, ShardedSource) else []
        self.remote = bool(shards) and not remote.is_local(shards[0].name)
        mixture = engine.shuffle_quality.mixture()
        self.mixing = mixture._asdict() if mixture else None

        samples = [] if self.batched else quick_samples(source, _LOOKED_AT)[0]
        sides = [side for sample in samples for side in image_sides(sample)]
        self.image_side = round(statistics.median(sides)) if sides else None
        self.image_task = isinstance(task, ImageTask)
        self.max_side = getattr(task, "max_side", None)
        size = getattr(task, "size", None)
        self.output_side = max(size) if isinstance(size, tuple) else None
        self.slow_because = self._why_slow(task.training)
        self.fast_path = self.slow_because is None

    def _measure(self, loader: Loader, args: argparse.Namespace) -> None:
        """Rates leave out the first batch, which pays for start-up and compiling."""
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        figures = engine_of(loader).figures
        with progress(args, "Loading", 100, "%", bar_format="{l_bar}{bar}|") as bar:
            begun = time.perf_counter()
            next(batches)
            before = dict(figures)
            start = time.perf_counter()
            self.seconds = 0.0
            while self.seconds < args.seconds:
                next(batches)
                self.seconds = time.perf_counter() - start
                bar.update(min(100, int(100 * self.seconds / args.seconds)) - bar.n)
        since = {name: figures[name] - before.get(name, 0) for name in ("samples", *_STAGES)}
        self.samples = int(since["samples"])
        self.samples_per_second = self.samples / self.seconds
        self.first_batch_seconds = start - begun
        self.milliseconds_per_sample = {name: 1000 * since[name] / self.samples for name in _STAGES}
        self.cache_hits, self.cache_misses = int(figures["cache_hits"]), int(figures["cache_misses"])
        self.skipped = int(figures["skipped"])

    def _why_slow(self, training: bool) -> str | None:
        replaced = self.replaced_steps
        needs_whole_images = {"prepare", "augment" if training else "finish"} & set(replaced)
        if replaced and (needs_whole_images or not self.image_task):
            return f"your code replaces the Task's {', '.join(replaced)}, so samples go step by step"
        if self.image_side is None:
            return None
        if not self.through_dali and images.fast_path() is not None:
            return images.fast_path()
        if not self.image_task:
            return "the Task is not one of fd.vision's, so every image is decoded whole"
        if self.user_augment and not self.cached:
            return "augment= needs whole images, so more than the crop is decoded"
        return None


def _lines(stage: str, found: Findings) -> list[str]:
    worker = counted(found.workers, found.executor) if found.workers else "the calling thread"
    facts = [
        ("loader", f"{stage}: {found.source} -> {found.task} -> {found.device}, on {worker}"),
        ("speed", f"{found.samples_per_second:,.0f} samples/s over {found.seconds:.1f} s"),
        ("first batch", f"after {found.first_batch_seconds:.2f} s"),
        ("fast path", "active" if found.fast_path else f"off: {found.slow_because}"),
    ]
    if found.steps:
        facts.append(("training steps", ", ".join(f"{step} ({place})" for step, place in found.steps)))
    if found.mixing:
        text = "{found:.1f} classes a batch; a true shuffle of the {classes:,} seen gives {shuffled:.1f}"
        facts.append(("mixing", text.format_map(found.mixing)))
    if found.cached:
        facts.append(("cache", f"{found.cache_hits:,} hits, {found.cache_misses:,} misses"))
    if found.skipped:
        facts.append(("skipped", counted(found.skipped, "fault")))
    rows = [("stage", "ms/sample", "share", "")]
    total = sum(found.milliseconds_per_sample.values()) or 1
    for name, ms in found.milliseconds_per_sample.items():
        rows.append((name, f"{ms:9.3f}", f"{ms / total:5.0%}", "#" * round(_BAR * ms / total)))
    return [*table(facts), "", *table(rows)]


def advise(found: Findings) -> str:
    """Idle cores come first, because they speed up every stage; then the slowest stage."""
    times = found.milliseconds_per_sample
    slowest = max(times, key=times.__getitem__)
    user_code = found.user_loading or found.user_augment or found.user_task
    if sum(times.values()) * found.batch_size < _CHEAP_BATCH_MS:
        return "raise batch_size. Samples cost so little that the fixed cost of each batch is what is left."
    if slowest != "copy" and 1.5 * max(1, found.workers) <= found.usable_workers:
        return f"remove num_workers, which is {found.workers}: there are cores for {found.usable_workers}."
    if user_code and found.executor == "thread" and found.workers > 1 and not found.threads_only:
        return 'set executor="process". On threads your Python code runs on one core at a time.'
    if found.batched:
        where = "more CPU cores" if found.device == "cpu" else 'device="mixed" decoders and GPU operators'
        return f"the source makes whole batches by itself, so speed it up there, with {where}."
    if slowest in ("read", "decode"):
        return _read(found) if slowest == "read" else _decode(found)
    if slowest == "augment" and (found.user_augment or found.user_task):
        return "move your augmentation into the Task's on_device, where it runs on the whole batch."
    if slowest == "collate" and "collate" in found.replaced_steps:
        return "make your collate cheaper: stack small dtypes only, and convert or pad in on_device."
    return {
        "augment": "drop the costliest augmentation, or use more CPU cores.",
        "collate": "make samples smaller before they are joined: keep them uint8, and drop unused fields.",
        "copy": "send fewer bytes to the device: keep images uint8 until on_device, and drop unused fields.",
    }[slowest]


def _read(found: Findings) -> str:
    if found.cache_misses > found.cache_hits:
        return "none yet. The cache is still filling: try more --seconds, and then a larger cache_bytes."
    if found.remote:
        return "keep local copies of the remote data: shard_cache= on fd.WebDataset, or `flash-data pack`."
    if found.cached:
        return "make the cached samples smaller, or keep the cache in memory or on a faster disk."
    if found.user_loading:
        return f"{_CACHE}: your dataset or transform then runs once per sample. Random steps go in augment=."
    if found.source in ("LeRobot", "Sliced"):
        return f"{_CACHE}: reading this source means decoding it, again in every epoch."
    if found.source in (
        "ImageFolder",
        "ImageFiles",
        "ImageList",
        "Annotated",
        "Coco",
        "Paired",
        "Voc",
        "Yolo",
        "Recordings",
    ):
        return f"join the many small files into a pack: `{_PACK}`."
    if found.source == "WebDataset":
        return "reading is the limit: use faster storage, and store shards without compression."
    return "read only the fields that the model needs, and raise batch_size if it can take more."


def _decode(found: Findings) -> str:
    if found.image_task and found.slow_because is None:
        return _decode_images(found)
    if found.image_side and found.replaced_steps:
        return (
            f"leave {', '.join(found.replaced_steps)} to one of fd.vision's tasks, which decode only the "
            "crop, and do your own work in on_device."
        )
    if found.image_side:
        return f"get the fast path, which is off because {found.slow_because}."
    if found.cached:
        return "more CPU cores: what is left runs after the cache."
    return f"{_CACHE}, so that each sample is decoded and prepared only once."


def _decode_images(found: Findings) -> str:
    """On the fast path, where this stage is both decoding and resizing."""
    stored, wanted = found.image_side, found.output_side
    if found.through_dali and found.device == "cpu":
        return "take flash_data.dali.Images off the source. Without a GPU, the native path is the faster."
    if stored and wanted and min(stored, found.max_side or stored) >= _OVERSIZED * wanted:
        why = f"Images are about {stored} pixels and the model takes {wanted}"
        if found.cached:
            return f"cache smaller images. {why}: give the Task max_side={2 * wanted}."
        return f"store smaller images. {why}: `{_PACK} --max-resolution {2 * wanted}`."
    if stored and wanted and wanted >= _OVERSIZED * stored:
        return f"lower the Task's size: images of about {stored} pixels are being enlarged to {wanted}."
    if not stored or found.cached or found.through_dali:
        return "more CPU cores, or a smaller size for the Task."
    if found.device != "cpu":
        return "decode on the GPU: wrap the source in flash_data.dali.Images."
    return f"if the data fits on a fast disk decoded, store it so: `{_PACK} --images raw`."
