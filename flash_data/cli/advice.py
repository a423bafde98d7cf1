"""From what `doctor` found to the one change that should help most."""

from __future__ import annotations

from dataclasses import dataclass

STAGES = ("read", "decode", "augment", "collate", "copy")
_OVERSIZED = 3  # stored images this many times the model's size are worth shrinking
_CHEAP_BATCH_MS = 0.5  # below this, the cost per batch outweighs the cost per sample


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
    if found.remote:
        return "keep local copies of the remote data: shard_cache= on fd.WebDataset, or `flash-data pack`."
    if found.user_loading and not found.cached:
        return "set cache= (a folder, or memory): your dataset or transform then runs once per sample."
    if found.source == "LeRobot" and not found.cached:
        return (
            "set cache= (a folder, or memory): reading episodes means decoding their frames, again and again."
        )
    if found.cached:
        return "nothing, if the cache is still filling: run again with more --seconds to see it warm."
    if found.source in ("ImageFolder", "Coco", "Recordings"):
        return "join the many small files into a pack, with `flash-data pack`."
    return "reading is the limit: use faster storage, and store shards without compression."


def _decode(found: Findings) -> str:
    if found.slow_because and found.image_side and not found.replaced_steps:
        return f"get the fast path, which is off because {found.slow_because}."
    if found.replaced_steps and found.image_side:
        return (
            f"leave {', '.join(found.replaced_steps)} to one of fd.vision's tasks, which decode only the "
            "crop, and do your own work in on_device."
        )
    if found.image_side and found.output_side and found.image_side >= _OVERSIZED * found.output_side:
        return (
            f"store smaller images. They are about {found.image_side} pixels and the model takes "
            f"{found.output_side}: `flash-data pack --max-resolution {2 * found.output_side}`."
        )
    if found.image_side and found.device != "cpu" and not found.through_dali:
        return "decode on the GPU: wrap the source in flash_data.dali.Images."
    if found.image_side and not found.replaced_steps:
        return "if the data fits on a fast disk decoded, store it so: `flash-data pack --images raw`."
    if not found.cached:
        return "set cache= (a folder, or memory), so that each sample is decoded and prepared only once."
    return "more CPU cores, or a larger cache_bytes if the cache is still missing after an epoch."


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
