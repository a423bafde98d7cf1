"""The sources that a command's SOURCE argument stands for, and a quick look into them."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from flash_data.cli.config import Config, is_config, load_config
from flash_data.cli.fields import describe, fitting_task
from flash_data.core.reader import Epoch, ShardedReader, closing_chunks
from flash_data.core.records import approximate_size
from flash_data.errors import DataError
from flash_data.sources.base import IndexedSource, Source, innermost
from flash_data.sources.convert import as_source

_SAMPLED_SHARDS = 8
_SAMPLED_BYTES = 256 << 20  # a sample may be a whole recording
_PLAIN_PASS = Epoch(batch_size=32)


class Opened(NamedTuple):
    """`name` is the stage in a config, and empty for plain paths. `task` is the config's, if asked for."""

    name: str
    source: Source
    task: Any = None


def open_sources(args: argparse.Namespace, *, every_stage: bool, with_task: bool = False) -> list[Opened]:
    if not is_config(args.source) and not (with_task and args.model):
        if args.stage:
            raise ValueError("--stage picks among a config's data, but SOURCE is not a .yaml file.")
        if args.dots == "auto":
            return [Opened("", as_source(args.source))]
        from flash_data.sources.shards.webdataset import WebDataset

        return [Opened("", WebDataset(args.source, dots=args.dots))]
    from flash_data.loading.tasks import own_task

    config = load_config(args, with_model=with_task)
    opened = []
    for stage in config.stages(args.stage)[: None if every_stage else 1]:
        task = config.task(stage) if with_task else None
        task = None if task is None else own_task(task, stage)
        opened += [Opened(name, source, task) for name, source in _named(config, stage).items()]
    return opened if every_stage else opened[:1]


def assume_task(config: Config, stage: str) -> bool:
    """Where neither the model nor `data:` names a Task, take the built-in one that fits, and say so.

    False if none fits, and the samples differ too much for the default one to stack them.
    """
    source = next(iter(_named(config, stage).values()))
    if config.model is not None or config.task(stage) is not None or source.make_reader().traits().batched:
        return True
    samples = [sample for sample in quick_samples(source, 16) if not isinstance(sample, DataError)]
    with contextlib.suppress(DataError):  # the loader will name the sample
        fields = describe(samples)
        if not (section := fitting_task(fields, innermost(source))):
            shapes = [found["shape"] for found in fields.values() if found["type"] != "bytes"]
            return all(isinstance(axis, int) for shape in shapes for axis in shape)
        config.assume_task(section)
    return True


def _named(config: Config, stage: str) -> dict[str, Source]:
    sources = config.data.source(stage)
    if isinstance(sources, Mapping):
        return {f"{stage}/{name}": source for name, source in sources.items()}
    return {stage: sources}


def kind_of(source: Source) -> str:
    """The name that users know a source by."""
    return type(innermost(source)).__name__


def plain_view(source: Any) -> ShardedReader:
    """A sharded source as one unshuffled rank reads it."""
    return source.make_reader().for_epoch(_PLAIN_PASS)


def load_each(source: Source, refs: Any) -> Sequence[Any]:
    """A sample for each index or record, with the DataError in place of a bad one."""
    if not any(isinstance(ref, DataError) for ref in refs):
        try:
            return source.make_reader().load(refs)
        except ImportError:
            raise
        except Exception as error:  # users' datasets meet bad files with errors of every kind
            if len(refs) == 1:
                return [located(error, source, refs[0])]
    return [
        ref if isinstance(ref, DataError) else load_each(source, refs[place : place + 1])[0]
        for place, ref in enumerate(refs)
    ]


def located(error: Exception, source: Source, ref: Any) -> DataError:
    """A copy that names file and sample, and holds no traceback, which would keep the data alive."""
    file, key = source.make_reader().locate(ref)
    if not isinstance(error, DataError):
        return DataError(f"{type(error).__name__}: {error}", file=file, sample=key)
    sample = key if error.sample is None else error.sample
    return DataError(error.cause, file=error.file or file, sample=sample, fix=error.fix)


def quick_samples(source: Source, most: int) -> Iterator[Any]:
    """Up to `most` samples or DataErrors from all over the source, after a bounded read."""
    room = _SAMPLED_BYTES
    for sample in _spread(source, most):
        yield sample
        room -= approximate_size(sample)
        if room <= 0:
            return


def _spread(source: Source, most: int) -> Iterator[Any]:
    if isinstance(source, IndexedSource):
        size = len(source)
        for index in np.unique(np.linspace(0, size - 1, min(most, size)).astype(np.int64)):
            yield from load_each(source, np.array([index]))
        return
    view = plain_view(source)
    shards = len(view.shards())
    picked = np.unique(np.linspace(0, shards - 1, min(shards, most, _SAMPLED_SHARDS)).astype(int)).tolist()
    for done, shard in enumerate(picked):
        wanted = -(-most // (len(picked) - done))
        records: list[Any] = []
        try:
            with closing_chunks(view.chunks(shard, None)) as chunks:
                for chunk in chunks:
                    records += chunk.records[: wanted - len(records)]
                    if len(records) == wanted:
                        break
        except DataError as error:
            error.file = error.file or view.shards()[shard].name
            records.append(error)
        most -= len(records)
        yield from load_each(source, records) if records else ()
