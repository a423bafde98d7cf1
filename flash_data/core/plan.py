"""The Plan: all that is done to a step's samples, as a list of ops on a Batch."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np
import torch
from PIL.Image import Image

from flash_data.codecs.images import fast_path
from flash_data.core.batch import Batch
from flash_data.core.collate import collate, decode_images, refuse_unclear_turns
from flash_data.core.info import Info
from flash_data.errors import DataError
from flash_data.support.counters import timed
from flash_data.support.randomness import each_seeded, forked, generators, hashed

Place = Literal["native", "device", "python"]
Explained = list[tuple[str, Place]]
Samples = Sequence[Any]  # a Batch, or a list of whatever a source gives
Convert = Callable[[Any], Any]
NO_SEEDS = np.zeros(0, np.uint64)


def image_place() -> Place:
    """Where pixels are decoded and moved: in the C extension, or else by Pillow."""
    return "native" if fast_path() is None else "python"


class Op:
    """One step of a Task's work, on a whole Batch at once. Subclass it and define `apply`.

    Attributes:
        place: "native" for work that leaves Python's lock free most of the time, so that threads suit it.
            With "python", `executor="auto"` picks processes.
        is_random: It draws from its seeds, so it belongs to training and comes after any cache.
        defers: It only adds to the batch's Placement and reads no pixel, so nothing has to be decoded or
            moved for it.
        keeps_place: It defers, and adds no geometry either, so a recipe's colours may stay pending too.
        is_optional: Among a Plan's `device` ops, a Loader that has no device may leave it out.
    """

    place: Place = "python"
    is_random: bool = True
    defers: bool = False
    keeps_place: bool = False
    is_optional: bool = False

    def needs_settled(self, batch: Batch) -> bool:
        """Whether what is pending must be applied to the batch's columns before this op can run."""
        if not self.defers:
            return True
        return batch.pending is not None and batch.pending.is_closed and not self.keeps_place

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        """Do the work. It runs on several threads at once, and must not write to the batch's columns.

        Args:
            batch: Settled, unless the op `defers`. Among a Plan's `device` ops, what its `layout` has made.
            seeds: A uint64 for each sample. Draw from these alone, so that any workers give the same batches.
                Before a cache there may be none.

        Returns:
            The changed batch.

        Raises:
            DataError: A sample is unusable. The loader then tries each alone, to find out which.
        """
        raise NotImplementedError(f"{type(self).__name__} must define apply(batch, seeds).")

    def explain(self) -> Explained:
        """Its entries in `Task.explain`."""
        return [(type(self).__name__, self.place)]


def run_ops(ops: Iterable[Op], batch: Batch, seeds: np.ndarray = NO_SEEDS) -> Batch:
    """Apply the ops in turn. Geometry may be left pending."""
    for op in ops:
        batch = _applied(op, batch.settled() if op.needs_settled(batch) else batch, seeds)
    return batch


def _applied(op: Op, batch: Any, seeds: np.ndarray) -> Any:
    if (result := op.apply(batch, seeds)) is None:
        raise TypeError(f"{type(op).__name__}.apply must return the batch.")
    return result


class Branch(Op):
    """An op that draws from a branch of the seeds, so that its draws are not those of its neighbours."""

    def __init__(self, op: Op, number: int, names: Explained | None = None) -> None:
        self.op, self.number, self.names = op, number, names
        self.place, self.is_random, self.defers = op.place, op.is_random, op.defers

    def needs_settled(self, batch: Batch) -> bool:
        return self.op.needs_settled(batch)

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        return self.op.apply(batch, forked(seeds, self.number) if self.is_random else seeds)

    def explain(self) -> Explained:
        return self.op.explain() if self.names is None else self.names


class Call(Op):
    """A function of `(batch, seeds)` as an op. It is given the batch as it is, in any form."""

    def __init__(
        self,
        function: Callable[[Any, np.ndarray], Any],
        names: Explained | None = None,
        place: Place = "native",
        *,
        is_optional: bool = False,
    ) -> None:
        self.function, self.names = function, names or []
        self.place, self.is_optional = place, is_optional

    def needs_settled(self, batch: Batch) -> bool:
        return False

    def apply(self, batch: Any, seeds: np.ndarray) -> Any:
        return self.function(batch, seeds)

    def explain(self) -> Explained:
        return self.names


def each_sample(name: str, function: Callable[[Any, np.random.Generator], Any], key: int | None = None) -> Op:
    """The op for a user's function of `(sample, rng)`. With a `key`, its rng is no other step's."""

    def apply(samples: Samples, seeds: np.ndarray) -> list[Any]:
        rngs = generators(seeds if key is None else hashed(key, seeds))
        return [function(own_copy(sample), next(rngs)) for sample in each_seeded(samples)]

    return Call(apply, [(name, "python")], "python")


def own_copy(sample: Any) -> Any:
    """Users' steps often assign to a dict, which may be the data set's own."""
    return sample.copy() if type(sample) is dict else sample


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What a Plan is made for. The stage is the Task's own `stage`.

    Attributes:
        info: The source's.
        epoch: None outside a pass.
        augment: The loader's `augment=`, also in a stage that does not run it.
        device: Where the loader will send the batches.
        pins_memory: Batches may be allocated pinned.
    """

    info: Info = field(default_factory=Info)
    epoch: int | None = None
    augment: Callable[..., Any] | None = None
    device: str | None = None
    pins_memory: bool = False


def _unset(samples: Samples) -> Batch:
    raise NotImplementedError  # a Plan puts its default in this place


def _stacked_again(roles: Mapping[str, str], rows: Samples) -> Batch:
    """A column whose arrays have one shape is one array again."""
    batch = Batch.of(rows, roles)
    for name, values in batch.columns.items():
        forms = {(type(value), getattr(value, "shape", None)) for value in values}
        if len(forms) == 1 and isinstance(values[0], np.ndarray | np.generic):
            batch = batch.changed(**{name: np.stack(values)})
        elif len(forms) == 1 and isinstance(values[0], torch.Tensor):
            batch = batch.changed(**{name: torch.stack(list(values))})
    return batch


def _decoded(samples: Samples) -> list[Any]:
    refuse_unclear_turns(samples)
    return [decode_images(sample) for sample in samples]


class WithPlan:
    """A Plan's function that is given that Plan first. In a copy with other ops, it is given the copy."""

    def __init__(self, function: Callable[..., Any], plan: Plan | None = None) -> None:
        self.function, self.plan = function, plan

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self.function(self.plan, *arguments, **named)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a loader does with each step's samples in one pass. Its functions run on several threads at once.

    Attributes:
        roles: What the samples' fields are, by name. A sample without one of these is a DataError.
        gather: Makes a Batch of the source's samples. By default it has a list for each field.
        cached: Ops that are not random, whose result a cache may keep.
        ops: Those after the cache, random ones among them.
        layout: Makes what the model gets of the Batch, which may have geometry pending.
        device: Ops on that result, once it is on the device.
        rows: Makes samples of a settled Batch, for a user's own step or a cache.
        regather: Makes a Batch of such samples. By default a column whose arrays have one shape is stacked.
        store: In place of `rows` for a cache. The Batch is not settled.
        stores_alone: A cache prepares one sample at a time, since `rows` show traces of their batch.
        cache_key: Whatever decides the values that a cache keeps. By default the whole Task.
        repeats: How many times each sample is in its batch. Row i shows sample `i % len(samples)`.
        catch_up: What `finish` does in training to a sample from a subclass's own `augment`.
        adapt: Wraps the user's `transform=`, or with True `augment=`, into a function of `(sample, rng)`.
        with_keys: When predicting, adds the samples' keys to them.
        size_of: What `group_by="size"` sorts a sample by, which with a cache has been prepared.
        output_sizes: From `(samples, seeds, prepared)`, with one seed for each sample, the [n, 2] heights and
            widths that they will have before their batch is padded. `Buckets("size")` goes by it.
        in_precision: Applies the Trainer's cast to half precision to some parts of a batch alone.
        draw: Makes a picture of a batch as the model gets it, given the class names.
        needs_seeding: It is wrong unless the global generators are seeded, which rules out threads.
        meets: The names of the source's Demands that it acts on.
        slow_steps: A recipe's steps that run as written, for the log.
        decoding: Where images are decoded, for `Task.explain`. None if there are none.
    """

    roles: Mapping[str, str] = field(default_factory=dict)
    gather: Callable[[Samples], Batch] = _unset
    cached: Sequence[Op] = ()
    ops: Sequence[Op] = ()
    layout: Callable[[Batch], Any] = collate
    device: Sequence[Op] = ()

    rows: Callable[[Batch], list[Any]] = _decoded
    regather: Callable[[Samples], Batch] = _unset
    store: Callable[[Batch], list[Any]] | None = None
    stores_alone: bool = False
    cache_key: object = None

    repeats: int = 1
    catch_up: Convert | None = None
    adapt: Callable[[Callable[..., Any], bool], Callable[..., Any]] | None = None
    with_keys: Callable[[Samples, Sequence[str | int | None]], Samples] | None = None
    size_of: Callable[[Any], float] | None = None
    output_sizes: Callable[[Samples, np.ndarray, bool], np.ndarray] | None = None
    in_precision: Callable[[Any, Convert], Any] | None = None
    draw: Callable[[Any, Sequence[str] | None], Image | None] | None = None
    needs_seeding: bool = False
    meets: Collection[str] = ()
    slow_steps: Sequence[str] = ()
    decoding: Place | None = field(default_factory=image_place)

    def __post_init__(self) -> None:
        for op in (*self.cached, *self.ops, *self.device):
            if not isinstance(op, Op) or op.place not in get_args(Place):
                raise TypeError(
                    f"A Plan takes instances of fd.Op with a place of {get_args(Place)}, not {op!r}."
                )
        if self.gather is _unset:
            object.__setattr__(self, "gather", functools.partial(Batch.of, roles=self.roles))
        if self.regather is _unset:
            object.__setattr__(self, "regather", functools.partial(_stacked_again, self.roles))
        if isinstance(self.output_sizes, WithPlan):
            object.__setattr__(self, "output_sizes", WithPlan(self.output_sizes.function, self))

    def through_ops(self, samples: Samples, seeds: np.ndarray, *, prepared: bool = False) -> Batch:
        """All but the layout. `prepared` samples come from `for_cache`. There is a seed for each row."""
        with timed("decode"):
            if prepared:
                batch = self.regather(samples)
            else:
                batch = self.gather(samples)
                if self.cached:  # settled, as a cache would hold it
                    batch = _settled(run_ops(self.cached, batch, seeds[: len(batch)]))
        if self.repeats > 1:
            batch = _repeated(batch, self.repeats)
        if not self.ops:
            return batch
        with timed("augment"):
            return run_ops(self.ops, batch, seeds)

    def for_cache(self, samples: Samples) -> list[Any]:
        """The samples as a cache keeps them."""
        parts = [[sample] for sample in samples] if self.stores_alone else [samples]
        store = self.store or self.to_samples
        try:
            batches = (run_ops(self.cached, self.gather(part)) for part in parts)
            return [row for batch in batches for row in store(batch)]
        except (ValueError, IndexError) as error:
            for op in self.cached:
                if op.is_random and not isinstance(op, Call) and not isinstance(error, DataError):
                    error.add_note(f"{type(op).__name__} runs before the cache, where there are no seeds.")
            raise

    def to_samples(self, batch: Batch) -> list[Any]:
        """The `rows` of a Batch that may have geometry pending."""
        return self.rows(_settled(batch))

    def on_device(self, batch: Any, seeds: np.ndarray) -> Any:
        """Runs the `device` ops on what `layout` has made."""
        for op in self.device:
            batch = _applied(op, batch, seeds)
        return batch


def _settled(samples: Any) -> Any:
    return samples.settled() if isinstance(samples, Batch) else samples


def _repeated(samples: Any, times: int) -> Any:
    if isinstance(samples, Batch):
        return samples.repeated(times)
    return [copy.deepcopy(sample) for _ in range(times) for sample in samples]
