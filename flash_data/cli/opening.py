"""A quick or a whole look into a source, which faults do not stop, and the built-in Task that fits it."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice
from typing import Any

import numpy as np

from flash_data.augment.images import is_picture, map_names, photo_names
from flash_data.cli.config import Config
from flash_data.core.fields import lookup, names_of
from flash_data.core.image import EncodedImage
from flash_data.core.reader import Epoch, Ref, ShardedReader, closing_chunks
from flash_data.core.records import approximate_size
from flash_data.errors import DataError
from flash_data.preview.fields import by_name, describe, leaves
from flash_data.sources.base import IndexedSource, Source, innermost

PIECE = 32
_SAMPLED_SHARDS = 8
_SAMPLED_BYTES = 256 << 20  # a sample may be a whole recording


def kind_of(source: Source) -> str:
    """The name that users know a source by."""
    return type(innermost(source)).__name__


def plain_view(source: Any) -> ShardedReader:
    """A sharded source as one unshuffled rank reads it."""
    return source.make_reader().for_epoch(Epoch(batch_size=PIECE))


def stated_length(source: Source) -> int | None:
    return len(source) if isinstance(source, IndexedSource) else plain_view(source).count()


def pieces_of(view: ShardedReader, shard: int) -> Generator[list[Any], None, None]:
    """A shard's records, a few at a time. A DataError stands for a bad one, or for all the rest."""
    try:
        with closing_chunks(view.chunks(shard, None)) as chunks:
            for chunk in chunks:
                for start in range(0, len(chunk.records), PIECE):
                    yield chunk.records[start : start + PIECE]
    except DataError as error:
        yield [located(error, view.shards()[shard].name, None)]


def load_each(source: Source, refs: Any) -> Sequence[Any]:
    """A sample for each index or record, with the DataError in place of a bad one."""
    if not any(isinstance(ref, DataError) for ref in refs):
        try:
            return source.make_reader().load(refs)
        except Exception as error:  # users' datasets meet bad files with errors of every kind
            if len(refs) == 1:
                return [fault_of(error, source, refs[0])]
    elif len(refs) == 1:
        return refs
    return [load_each(source, refs[place : place + 1])[0] for place in range(len(refs))]


def fault_of(error: Exception, source: Source, ref: Ref) -> DataError:
    if isinstance(error, ImportError):  # a missing extra is no fault of the data
        raise error
    if not isinstance(error, DataError):
        error = DataError(f"{type(error).__name__}: {error}")
    return located(error, *source.make_reader().locate(ref))


def located(error: DataError, file: str | None, key: str | int | None) -> DataError:
    """A copy that names file and sample, and holds no traceback, which would keep the data alive."""
    sample = key if error.sample is None else error.sample
    return DataError(error.cause, file=error.file or file, sample=sample, fix=error.fix)


def quick_samples(source: Source, most: int) -> tuple[list[Any], list[DataError]]:
    """The samples and the faults of a bounded read from all over the source. Images have sound headers."""
    samples, bad, size = [], [], 0
    for sample in _spread(source, most):
        if (error := sample if isinstance(sample, DataError) else _bad_header(sample)) is not None:
            bad.append(error)
            continue
        samples.append(sample)
        if (size := size + approximate_size(sample)) >= _SAMPLED_BYTES:
            break
    return samples, bad


def _spread(source: Source, most: int) -> Iterator[Any]:
    def evenly(size: int, count: int) -> np.ndarray:
        return np.unique(np.linspace(0, size - 1, min(size, count)).astype(np.int64))

    if isinstance(source, IndexedSource):
        for index in evenly(len(source), most):
            yield from load_each(source, np.array([index]))
        return
    view = plain_view(source)
    picked = evenly(len(view.shards()), min(most, _SAMPLED_SHARDS)).tolist()
    for done, shard in enumerate(picked):
        wanted = -(-most // (len(picked) - done))
        with closing(pieces_of(view, shard)) as pieces:
            records = list(islice(chain.from_iterable(pieces), wanted))
        most -= len(records)
        yield from load_each(source, records) if records else ()


def image_sides(sample: Any) -> list[int]:
    """The longer side of each of its encoded images."""
    images = [value for _, value in leaves(by_name(sample)) if isinstance(value, EncodedImage)]
    return [max(image.width, image.height) for image in images]


def _bad_header(sample: Any) -> DataError | None:
    try:
        image_sides(sample)
    except DataError as error:
        fields = by_name(sample)
        return located(error, fields.get("__url__"), fields.get("__key__"))
    return None


def fitting_task(source: Source, samples: list[Any]) -> dict[str, Any] | None:
    """A built-in Task that reads these samples, as a config would name it."""
    fields, roles = by_name(samples[0] if samples else {}), source.make_info().roles
    if {"episode_index", "timestamp"} <= fields.keys():
        return {"class_path": "flash_data.episodes.Policy"}
    has_boxes = lookup(fields, *names_of("boxes", roles)) is not None
    found = describe(samples)
    if {"events.x", "events.y"} <= found.keys():
        options: dict[str, Any] = {"n_time_bins": 3}
        if getattr(innermost(source), "sensor_size", None) is None:
            seen = [(found[name]["range"] or [0, 0])[1] + 1 for name in ("events.x", "events.y")]
            options["sensor_size"] = [*seen, 2]
        frames = {"class_path": "flash_data.events.ToFrame", "init_args": options}
        kind = "Detection" if has_boxes else "Classification"
        return {"class_path": f"flash_data.events.{kind}", "init_args": {"representation": frames}}
    if len(photo_names(fields, roles)) != 1:
        return None
    if has_boxes and lookup(fields, *names_of("box_labels", roles)) is not None:
        return {"class_path": "flash_data.vision.Detection"}
    label = lookup(fields, *names_of("label", roles))
    if label is not None and not is_picture(label):
        return {"class_path": "flash_data.vision.Classification"}
    return {"class_path": "flash_data.vision.Segmentation"} if map_names(fields, roles) else None


def assume_task(config: Config, stage: str) -> bool:
    """Where neither the model nor `data:` names a Task, take the built-in one that fits, and say so.

    False if none fits, and the samples differ too much for the default one to stack them.
    """
    source = next(iter(config.sources(stage).values()))
    if config.model is not None or config.task(stage) is not None or source.make_reader().traits().batched:
        return True
    samples, _ = quick_samples(source, 16)
    if section := fitting_task(source, samples):
        config.assume_task(section)
        return True
    shapes = [found["shape"] for found in describe(samples).values() if found["type"] != "bytes"]
    return all(isinstance(axis, int) for shape in shapes for axis in shape)
