"""Calls the user's pipeline function with what the run decides."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from flash_data.core.reader import Epoch
from flash_data.dali.interop import device_id
from flash_data.support.optional import require

_FROM_THE_RUN = {
    "batch_size": "batch_size=",
    "seed": "seed=",
    "device_id": "the Trainer's devices",
    "shard_id": "the rank",
    "num_shards": "the number of ranks",
}
_SEED_LIMIT = 2**31  # some operators keep their seed in a C int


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
            "shard_id": shard_id(epoch),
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


def shard_id(epoch: Epoch) -> int:
    """As DALI's readers do, ranks move on to the next shard with each shuffled epoch."""
    return (epoch.rank + epoch.number * epoch.shuffle) % epoch.world_size


def _shuffle_seed(epoch: Epoch) -> int:
    return epoch.key("dali shuffle") % _SEED_LIMIT
