"""Which model and data a folder's predictions come from, so that others are never mixed in."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from pytorch_lightning import Trainer

from flash_data.cache.key import lasting_key
from flash_data.core.info import Demand
from flash_data.core.reader import IndexedReader, readers_in
from flash_data.core.records import digest
from flash_data.errors import DataError, Unkeyable
from flash_data.lightning.predictions.folder import START_AGAIN, Folder
from flash_data.lightning.predictions.rows import as_numpy, whole
from flash_data.lightning.run import TrainerLoader
from flash_data.loading.loader import Loader, engine_of
from flash_data.support.optional import is_instance
from flash_data.support.randomness import key_of

_COMPARED_SAMPLES = 8


def weights_of(trainer: Trainer) -> str:
    """Every rank must call it, and rank 0 gets the digest. Names are left out, as wrappers change them."""
    sums = []
    for value in trainer.strategy.lightning_module_state_dict().values():
        if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
            continue
        if is_instance(value, "torch.distributed._shard.sharded_tensor", "ShardedTensor") or value.is_meta:
            continue
        value = whole(value)
        if trainer.is_global_zero:
            sums.append(zlib.crc32(as_numpy(value).data))
    return f"{key_of(*sorted(sums)):016x}"


def checked_origin(folder: Folder, loader: TrainerLoader, weights: str) -> dict[str, Any]:
    """What the record is to say of this run. Refuses a folder that says otherwise."""
    record, key = folder.record, None
    with suppress(Unkeyable, DataError):
        key = lasting_key(loader.source)
    if record["loader"] is None:
        return {"weights": weights, "source": key, "samples": _samples_of(loader)}

    def refusal(cause: str) -> DataError:
        return DataError(cause, file=str(folder.path), fix=f"undo the change, {START_AGAIN}")

    if record["weights"] != weights:
        raise refusal("its predictions come from a model with other weights, or with unseeded random ones")
    try:
        start = loader.predict_from(record["loader"])
    except ValueError as error:
        changes = str(error).partition(": ")[2].partition(". Undo")[0] or error
        raise refusal(f"its predictions come from other data or settings: {changes}") from None
    if key is None or key != record["source"]:  # as when the data has only been moved
        samples = _samples_of(loader)
        if samples and record["samples"] and samples != record["samples"]:
            raise refusal("its predictions come from other data: the samples differ")
        if start.ended and engine_of(loader).traits.one_reader:  # before its end, the position would tell
            raise refusal("it is finished, and nothing shows that its predictions come from this stream")
    return {"source": key}


def _samples_of(loader: Loader) -> list[str] | None:
    """Digests of a few samples. None if the source cannot be looked into, or they differ at each look."""
    engine = engine_of(loader)
    facts = [fact for reader in readers_in(engine.maker.reader) for fact in reader.info.facts.values()]
    if engine.traits.one_reader or any(isinstance(fact, Demand) for fact in facts):
        return None
    options, looks = engine.options, []
    # In a worker like the run's own, so that a dataset opens no file here which those would then share.
    with Loader(
        loader.source,
        engine.batch_size if engine.traits.batched else _COMPARED_SAMPLES,
        task=None if engine.traits.batched else _digests,
        train=False,
        shuffle=isinstance(engine.maker.reader, IndexedReader),
        num_workers=0 if options.num_workers == 0 else 1,
        executor=options.executor,
        on_error=options.on_error,
        max_skipped=options.max_skipped,
        timeout=options.timeout,
        shuffle_window=_COMPARED_SAMPLES,
        rank=0,
        world_size=1,
    ) as probe:
        for _ in range(2):
            probe.set_epoch(0)
            first = next(iter(probe), None)
            looks.append(_digests([first]) if engine.traits.batched else first)
    return looks[0] if looks[0] == looks[1] else None


def _digests(samples: list[Any]) -> list[str]:
    """By content, which `digest` passes over where there is a key, and not by where the data lies."""
    return [
        digest({f"{name}:": value for name, value in sample.items() if name != "__url__"})
        if isinstance(sample, Mapping)
        else digest(sample)
        for sample in samples
    ]
