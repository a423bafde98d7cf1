"""From what `doctor` found to the one change that should help most."""

from __future__ import annotations

from dataclasses import dataclass

STAGES = ("read", "decode", "augment", "collate", "copy")
_OVERSIZED = 3  # stored images this many times the model's size are worth shrinking
_CHEAP_BATCH_MS = 0.5  # below this, the cost per batch outweighs the cost per sample
_CACHE = "set cache= (a folder, or memory)"
_PACK = "flash-data pack SOURCE -o NAME.pack"


@dataclass
class Findings:
    """Times are summed over workers. `image_side` is the usual longer side of the encoded images."""

    milliseconds_per_sample: dict[str, float]
    source: str
    task: str
    device: str
    executor: str
    workers: int
    usable_workers: int
    batch_size: int
    slow_because: str | None
    replaced_steps: list[str]
    user_loading: bool
    user_augment: bool
    user_task: bool
    threads_only: bool
    batched: bool
    through_dali: bool
    remote: bool
    cached: bool
    cache_filling: bool
    image_task: bool
    max_side: int | None
    image_side: int | None
    output_side: int | None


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
    advice = {"read": _read, "decode": _decode, "augment": _augment, "collate": _collate, "copy": _copy}
    return advice[slowest](found)


def _read(found: Findings) -> str:
    if found.cache_filling:
        return "none yet. The cache is still filling: try more --seconds, and then a larger cache_bytes."
    if found.remote:
        return "keep local copies of the remote data: shard_cache= on fd.WebDataset, or `flash-data pack`."
    if found.cached:
        return "make the cached samples smaller, or keep the cache in memory or on a faster disk."
    if found.user_loading:
        return f"{_CACHE}: your dataset or transform then runs once per sample. Random steps go in augment=."
    if found.source in ("LeRobot", "Sliced"):
        return f"{_CACHE}: reading this source means decoding it, again in every epoch."
    if found.source in ("ImageFolder", "Coco", "Recordings"):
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


def _augment(found: Findings) -> str:
    if found.user_augment or found.user_task:
        return "move your augmentation into the Task's on_device, where it runs on the whole batch."
    return "drop the costliest augmentation, or use more CPU cores."


def _collate(found: Findings) -> str:
    if "collate" in found.replaced_steps:
        return "make your collate cheaper: stack small dtypes only, and convert or pad in on_device."
    return "make samples smaller before they are joined: keep them uint8, and drop unused fields."


def _copy(found: Findings) -> str:
    return "send fewer bytes to the device: keep images uint8 until on_device, and drop unused fields."
