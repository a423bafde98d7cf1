"""The user's own DALI pipeline as a batched source."""

from __future__ import annotations

import base64
import functools
import inspect
import itertools
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from flash_data.core.reader import Chunk, Epoch, Shard, ShardedReader, Traits
from flash_data.core.records import approximate_size
from flash_data.errors import DataError
from flash_data.sources.base import ShardedSource, ShardedSourceReader
from flash_data.support.optional import built_in, require

_DATA_OPERATOR = re.compile(
    r"operator `nvidia\.dali\.(?:fn|ops)\.((?:experimental\.)?(?:readers|decoders)\.\w+)`"
)
_FROM_THE_RUN = {
    "batch_size": "batch_size=",
    "seed": "seed=",
    "device_id": "the Trainer's devices",
    "shard_id": "the rank",
    "num_shards": "the number of ranks",
}
_SEED_LIMIT = 2**31  # some operators keep their seed in a C int
_PINNED_HOST = 3  # kDLCUDAHost

# One output of one batch: a tensor where all samples have one shape, else a tensor per sample.
Column = torch.Tensor | list[torch.Tensor]
_Batch = list[Column] | DataError


@built_in
class Pipeline(ShardedSource):
    """Your own DALI pipeline as a source of finished batches: dicts of tensors by output name.

    Batch size, threads, seed and device come from the loader. The function is also given those of these
    arguments that it names: `shard_id` and `num_shards` (pass them to the reader), `train`, `shuffle`,
    `epoch`, `use_gpu`, and `shuffle_seed`, which changes with the epoch and is the same on every rank.

    Args:
        factory: A `@pipeline_def` function, uncalled.
        outputs: A name for each of its outputs.
        kwargs: Its other arguments, and pipeline options such as `prefetch_queue_depth`.
        reader_name: The reader whose size is the epoch's. Needed only where readers differ in size.
        collate: Split batches into samples for the model's `collate` and `on_device`.
        ragged: Outputs that are always a list of tensors. Others are a list only in a batch whose
            samples differ in shape.
        classes: Class names by label.
    """

    def __init__(
        self,
        factory: Callable[..., Any],
        *,
        outputs: Sequence[str],
        kwargs: dict[str, Any] | None = None,
        reader_name: str | None = None,
        collate: bool = False,
        ragged: Sequence[str] = (),
        classes: Sequence[str] | None = None,
    ) -> None:
        if isinstance(outputs, str) or not outputs or len(set(outputs)) != len(outputs):
            raise ValueError(f"outputs= needs a list of different names, one per output, not {outputs!r}.")
        if isinstance(ragged, str) or not set(ragged) <= set(outputs):
            raise ValueError(f"ragged= needs a list of names from {list(outputs)}, not {ragged!r}.")
        self.classes = classes
        self._outputs, self._ragged, self._collate = list(outputs), set(ragged), collate
        self._builder = _Builder(Factory(factory, kwargs or {}), reader_name)

    def make_reader(self) -> ShardedReader:
        return _PipelineReader(self, Epoch())


class _PipelineReader(ShardedSourceReader[Pipeline]):
    def __init__(self, source: Pipeline, epoch: Epoch) -> None:
        super().__init__(source)
        self._epoch, self._builder = epoch, source._builder
        self._outputs, self._ragged, self._collate = source._outputs, source._ragged, source._collate
        self._name = f"DALI pipeline {self._builder.factory.name}"

    def traits(self) -> Traits:
        return Traits(batched=True, split="own", threads_only=True, collate=self._collate, one_reader=True)

    def fingerprint(self) -> str:
        # The size is in each cursor instead: learning it takes a built pipeline.
        return f"DALI {self._builder.factory.name} {' '.join(self._outputs)}"

    def for_epoch(self, epoch: Epoch) -> ShardedReader:
        return _PipelineReader(self.source, epoch)

    def shards(self) -> Sequence[Shard]:
        return [Shard(self._name)]

    def count(self) -> int | None:
        size = self._builder.size(self._epoch)
        if size is None:
            return None
        return sum(_plan(size, shard, self._epoch)[1] for shard in range(self._epoch.world_size))

    def load(self, refs: Any) -> Sequence[Any]:
        return refs

    def close(self) -> None:
        self._builder.release()

    def chunks(self, index: int, cursor: Any) -> Iterator[Chunk]:
        pipeline, size = self._builder.take(self._epoch)
        run = [size, self._epoch.batch_size, self._epoch.world_size]
        first = 0
        if cursor is not None:
            if list(cursor["run"]) != run:
                raise ValueError(
                    f"The checkpoint is from a DALI epoch of (samples, batch size, ranks) = {cursor['run']}, "
                    f"but now they are {run}. Keep them, or resume from the end of an epoch."
                )
            first = cursor["batch"]
            pipeline = self._builder.factory.build(self._epoch, base64.b64decode(cursor["state"]))
        batches = self._until_exhausted(pipeline) if size is None else self._planned(pipeline, size, first)
        for number, (columns, state) in enumerate(batches, first):
            at = None if state is None else {"run": run, "batch": number, "state": state}
            yield Chunk([self._record(columns)], [approximate_size(columns)], at)

    def _until_exhausted(self, pipeline: Any) -> Iterator[tuple[_Batch, str | None]]:
        """Without a reader, the epoch ends when an external source does."""
        sources = _SampleSources(pipeline)
        for number in itertools.count():
            try:
                columns = self._next(pipeline, schedule=True)
            except StopIteration:
                if not self._epoch.drop_last and sources.have_more_than(number):
                    raise ValueError(
                        f"DALI would drop the last samples of {self._name}, which do not fill a "
                        "batch. Have its external source give batches, or in training pass drop_last=True."
                    ) from None
                if number == 0 and self._epoch.world_size == 1:
                    raise ValueError(
                        f"{self._name} gave no batch in epoch {self._epoch.number}. If its "
                        "external source is a one-shot iterator, create that inside the function."
                    ) from None
                return
            least = self._epoch.batch_size if self._epoch.drop_last else 1
            if isinstance(columns, DataError) or len(columns[0]) >= least:
                yield columns, None

    def _planned(self, pipeline: Any, size: int, first: int) -> Iterator[tuple[_Batch, str | None]]:
        """A reader never ends: after its shard it pads or reads on. So count, and cut the surplus off."""
        batch_size = self._epoch.batch_size
        samples, steps = _plan(size, _shard_id(self._epoch), self._epoch)
        reads = -(-samples // batch_size)
        depth = pipeline.cpu_queue_size if pipeline.exec_dynamic else 0

        def read(number: int) -> _Batch:
            try:  # DALI works `depth` batches ahead; past the epoch's end that would be wasted
                return self._next(pipeline, schedule=number == first or number + depth <= reads)
            except StopIteration:
                raise ValueError(
                    f"An external source of {self._name} ended after {number} batches, "
                    f"but its reader has {reads}."
                ) from None

        whole = steps if samples == steps * batch_size else max(0, steps - 2)
        for number in range(first, whole):
            state = self._state(pipeline, number)
            yield read(number), state
        if whole == steps:
            return
        state = self._state(pipeline, whole)
        tail: list[Any] = [read(number) for number in range(whole, reads)]
        if errors := [batch for batch in tail if isinstance(batch, DataError)]:
            yield from [(errors[0], state), (errors[-1], None)][: steps - whole]
            return
        rows = [[sample for part in parts for sample in part] for parts in zip(*tail, strict=True)]
        rest = samples - whole * batch_size
        middle = -(-rest // (steps - whole))
        yield [_stacked_if_even(column[:middle]) for column in rows], state
        if middle < rest:
            yield [_stacked_if_even(column[middle:rest]) for column in rows], None

    def _state(self, pipeline: Any, number: int) -> str | None:
        if number == 0 or not self._builder.factory.checkpoints:
            return None
        return base64.b64encode(pipeline.checkpoint()).decode("ascii")

    def _next(self, pipeline: Any, *, schedule: bool) -> _Batch:
        try:
            if schedule:
                pipeline.schedule_run()
            outputs = pipeline.outputs()
        except RuntimeError as error:
            return _as_data_error(error, self._name)
        if len(outputs) != len(self._outputs):
            raise ValueError(
                f"{self._name} has {len(outputs)} outputs, but outputs= names "
                f"{len(self._outputs)}: {self._outputs}."
            )
        return [to_column(output, copy=not pipeline.exec_dynamic) for output in outputs]

    def _record(self, columns: _Batch) -> Any:
        if isinstance(columns, DataError):
            return columns
        if self._collate:
            return [dict(zip(self._outputs, row, strict=True)) for row in zip(*columns, strict=True)]
        return {
            name: list(column) if name in self._ragged else column
            for name, column in zip(self._outputs, columns, strict=True)
        }


class _Builder:
    """Builds a pipeline per epoch, so that no epoch depends on how far an earlier one was read."""

    def __init__(self, factory: Factory, reader_name: str | None) -> None:
        self.factory, self._reader_name = factory, reader_name
        self._lock = threading.Lock()
        self._sizes: dict[bool, int | None] = {}  # by `train`, on which the function may pick its data
        self._unused: tuple[Epoch, Any] | None = None  # built to learn the size, and kept for its epoch

    def __reduce__(self) -> tuple[Any, ...]:
        return _Builder, (self.factory, self._reader_name)

    def size(self, epoch: Epoch) -> int | None:
        with self._lock:
            if epoch.train not in self._sizes:
                self._unused = epoch, self._build(epoch)
            return self._sizes[epoch.train]

    def take(self, epoch: Epoch) -> tuple[Any, int | None]:
        with self._lock:
            unused, self._unused = self._unused, None
            pipeline = unused[1] if unused and unused[0] == epoch else self._build(epoch)
            return pipeline, self._sizes[epoch.train]

    def release(self) -> None:
        self._unused = None

    def _build(self, epoch: Epoch) -> Any:
        pipeline = self.factory.build(epoch)
        readers = pipeline.reader_meta()
        name = self.factory.name
        if self._reader_name is not None:
            if self._reader_name not in readers:
                raise ValueError(f"{name} has no reader named {self._reader_name!r}, only {list(readers)}.")
            readers = {self._reader_name: readers[self._reader_name]}
        sizes = {meta["epoch_size"] for meta in readers.values()}
        if len(sizes) > 1:
            raise ValueError(
                f"{name} has readers of {sorted(sizes)} samples. Say which makes an epoch: give it a name= "
                "and pass that as reader_name=."
            )
        wanted = _shard_id(epoch), epoch.world_size
        if readers:
            is_split = all((m["shard_id"], m["number_of_shards"]) == wanted for m in readers.values())
        else:
            is_split = epoch.world_size == 1 or self.factory.takes_shards
        if not is_split:
            raise ValueError(
                f"{name} does not read shard {wanted[0]} of {wanted[1]}, so samples would be repeated or "
                "lost. Give it the arguments `shard_id` and `num_shards`, and pass them to its reader."
            )
        self._sizes[epoch.train] = sizes.pop() if sizes else None
        return pipeline


class Factory:
    """A `@pipeline_def` function, or any function that returns a DALI pipeline, with its own arguments."""

    def __init__(self, function: Callable[..., Any], kwargs: Mapping[str, Any]) -> None:
        self._function, self._kwargs = function, dict(kwargs)
        inner = function
        while isinstance(inner, functools.partial):
            inner = inner.func
        if not callable(inner):
            raise TypeError(
                f"fd.dali.Pipeline takes the @pipeline_def function itself, not {type(inner).__name__}. "
                "Leave it uncalled, and put its arguments in kwargs=."
            )
        self.name = getattr(inner, "__name__", type(inner).__name__)
        parameters = inspect.signature(function).parameters
        self._names = set(parameters)
        decorated = getattr(inner, "_is_pipeline_def", False)
        self._takes_options = decorated or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        self._has_python_source: bool | None = None
        if name := min(_FROM_THE_RUN.keys() & self._kwargs.keys(), default=None):
            raise ValueError(f"Take {name!r} out of kwargs=: it comes from {_FROM_THE_RUN[name]}.")
        hiding = self._names & {"batch_size", "num_threads", "device_id", "seed"}
        if decorated and hiding:
            raise ValueError(
                f"{self.name} has an argument {min(hiding)!r}, which hides DALI's own. Remove it; inside the "
                "function, nvidia.dali.Pipeline.current() has the value."
            )

    @property
    def takes_shards(self) -> bool:
        return {"shard_id", "num_shards"} <= self._names

    @property
    def checkpoints(self) -> bool:
        """Whether DALI's checkpoints hold all of the pipeline's state. Known after the first `build`."""
        enabled = self._takes_options and self._kwargs.get("enable_checkpointing", True)
        return bool(enabled) and self._has_python_source is False

    def build(self, epoch: Epoch, checkpoint: bytes | None = None) -> Any:
        """A new pipeline, at the start of this epoch or at a checkpoint."""
        pipeline = None
        if self._has_python_source is None:
            pipeline = self._define(epoch, None)
            self._has_python_source = any(type(op._op).__name__ == "ExternalSource" for op in pipeline._ops)
        if pipeline is None or self.checkpoints:
            pipeline = self._define(epoch, checkpoint)
        self._vary_with_epoch(pipeline, epoch)
        pipeline.build()
        return pipeline

    def _define(self, epoch: Epoch, checkpoint: bytes | None) -> Any:
        dali = require("nvidia.dali", "dali")
        options: dict[str, Any] = {
            "batch_size": epoch.batch_size,
            "num_threads": max(1, epoch.num_workers),
            "device_id": device_id(epoch.device),
            "seed": epoch.key("dali", epoch.rank) % _SEED_LIMIT,
        }
        offered = {
            **options,
            "shard_id": _shard_id(epoch),
            "num_shards": epoch.world_size,
            "train": epoch.train,
            "shuffle": epoch.shuffle,
            "shuffle_seed": _shuffle_seed(epoch),
            "epoch": epoch.number,
            "use_gpu": options["device_id"] is not None,
        }
        arguments = {name: value for name, value in offered.items() if name in self._names}
        if self._takes_options:
            arguments.update(options)
            if options["device_id"] is not None:  # DALI refuses to fork its Python workers once CUDA is up
                arguments["py_start_method"] = "spawn"
        if self.checkpoints:
            arguments.update(enable_checkpointing=True, checkpoint=checkpoint)
        pipeline = self._function(**{**arguments, **self._kwargs})
        if not isinstance(pipeline, dali.Pipeline):
            raise TypeError(
                f"{self.name} returned {type(pipeline).__name__}, not a DALI pipeline. "
                "Decorate it with @nvidia.dali.pipeline_def."
            )
        if pipeline.max_batch_size != epoch.batch_size:
            raise ValueError(
                f"{self.name} made a pipeline of batch size {pipeline.max_batch_size}, but the loader's is "
                f"{epoch.batch_size}. Give it a `batch_size` argument and pass that to DALI."
            )
        pipeline.start_py_workers()  # lists the operators
        return pipeline

    def _vary_with_epoch(self, pipeline: Any, epoch: Epoch) -> None:
        """Each epoch is a new pipeline's first, so seeds that ignore the pipeline's would repeat it."""
        for op in pipeline._ops:
            given = getattr(op._op, "_init_args", {})
            if given.get("shuffle_after_epoch") and "shuffle_after_epoch_seed" not in given:
                op.spec.AddArg("shuffle_after_epoch_seed", _shuffle_seed(epoch))
            is_reader = ".readers" in type(op._op).__module__ or "Reader" in type(op._op).__name__
            seeds = ["shuffle_after_epoch_seed"] if given.get("shuffle_after_epoch") else []
            if not is_reader or given.get("random_shuffle"):
                seeds.append("seed")
            fixed = [name for name in seeds if given.get(name) not in (None, -1)]
            if fixed and epoch.train and self._names.isdisjoint({"shuffle_seed", "epoch"}):
                raise ValueError(
                    f"{self.name} gives an operator its own {fixed[0]}=, so it would draw the same in every "
                    "epoch. Remove it, or give the function a `shuffle_seed` argument and derive it from "
                    "that."
                )


def _shard_id(epoch: Epoch) -> int:
    """As DALI's readers do, ranks move on to the next shard with each shuffled epoch."""
    return (epoch.rank + epoch.number * epoch.shuffle) % epoch.world_size


def _shuffle_seed(epoch: Epoch) -> int:
    return epoch.key("dali shuffle") % _SEED_LIMIT


def _plan(size: int, shard: int, epoch: Epoch) -> tuple[int, int]:
    """How many samples of a reader's shard are used, and in how many steps."""
    if epoch.drop_last:
        steps = size // epoch.world_size // epoch.batch_size
        return steps * epoch.batch_size, steps
    samples = size * (shard + 1) // epoch.world_size - size * shard // epoch.world_size
    return samples, min(samples, -(-size // (epoch.world_size * epoch.batch_size)))


def _as_data_error(error: RuntimeError, name: str) -> DataError:
    """A reader's or decoder's failure is the data's. Any other is a bug in the pipeline, and is raised."""
    operator = _DATA_OPERATOR.search(str(error))
    if operator is None:
        raise error
    cause = str(error).rpartition("encountered:")[2].strip().partition("\n")[0]
    return DataError(
        f"{operator[1]} failed, and its whole batch is lost: {cause}",
        file=name,
        fix="find the bad samples with `flash-data check`, or use fd.dali.Images, which skips them singly",
    )


class _SampleSources:
    """Watches a pipeline's external sources with `batch=False`. Make it before the pipeline runs.

    DALI drops their last samples, if those do not fill a batch.
    """

    def __init__(self, pipeline: Any) -> None:
        self._batch_size = pipeline.max_batch_size
        groups = [group for group in pipeline._input_callbacks if not group.batch]
        # DALI's workers call these by a sample's number, so they can be asked here too.
        self._numbered = [group for group in groups if group.parallel]
        self._counted = []
        for group in groups:
            if not group.parallel:
                group.callback = _Counted(group.callback)
                self._counted.append(group.callback)

    def have_more_than(self, batches: int) -> bool:
        samples = batches * self._batch_size
        found = [source.samples > samples for source in self._counted]
        following = require("nvidia.dali.types", "dali").SampleInfo(samples, 0, batches, 0)
        for group in self._numbered:
            try:
                group.callback(following)
            except StopIteration:
                return False
            found.append(True)
        return bool(found) and all(found)


class _Counted:
    def __init__(self, callback: Any) -> None:
        self._callback, self.samples = callback, 0

    def __call__(self, *arguments: Any) -> Any:
        sample = self._callback(*arguments)
        self.samples += 1
        return sample


def device_id(device: str | None) -> int | None:
    """DALI's name for a torch device. None is its CPU mode."""
    if device is None or torch.device(device).type != "cuda":
        return None
    index = torch.device(device).index
    return torch.cuda.current_device() if index is None else index


def to_column(output: Any, *, copy: bool) -> Column:
    """A TensorList's memory, which then lives as long as the tensors.

    DALI's older executor reuses its output buffers whoever holds them, and so needs `copy`.
    """

    def convert(tensor: Any) -> torch.Tensor:
        # torch refuses DLPack's device type for pinned memory, which NumPy takes.
        pinned = tensor.__dlpack_device__()[0] == _PINNED_HOST
        shared = torch.from_numpy(np.from_dlpack(tensor)) if pinned else torch.from_dlpack(tensor)
        return shared.clone() if copy else shared

    if output.is_dense_tensor():
        column: Column = convert(output.as_tensor())
    else:
        column = _stacked_if_even([convert(output[index]) for index in range(len(output))])
    if copy and len(column) and column[0].is_cuda:  # the copy is only queued, and DALI would not wait for it
        torch.cuda.current_stream(column[0].device).synchronize()
    return column


def _stacked_if_even(samples: list[torch.Tensor]) -> Column:
    return torch.stack(samples) if len({sample.shape for sample in samples}) == 1 else samples
