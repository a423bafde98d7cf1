"""The readers of a Mix: what both shapes share, and the indexed one."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, Literal, Self

import numpy as np

from flash_data.core.batch import Batch, gathered
from flash_data.core.info import Info
from flash_data.core.reader import (
    Epoch,
    IndexedReader,
    Location,
    Order,
    Reader,
    Traits,
    block_order,
    shuffled_order,
)
from flash_data.sources.derived.wrapper import layers
from flash_data.support.randomness import key_of

_BLOCK_WINDOW = 64


class MixReader(Reader):
    """Several readers as one.

    Args:
        weights: They add up to 1.
        numbers: Each part's place among the sources, and then their count. A Mix among them takes a place for
            each of its own.
        classes: The names that the labels of all parts stand for.
    """

    def __init__(
        self,
        parts: list[Any],
        weights: np.ndarray | None,
        until: Literal["all", "first"],
        numbers: list[int],
        classes: Sequence[str] | None,
    ) -> None:
        self.parts, self.weights, self._until, self.numbers = parts, weights, until, numbers
        if len({(traits.batched, traits.collate) for traits in self._each_traits()}) > 1:
            raise TypeError(
                "Mix cannot join finished batches with samples. Mix the datasets, not their loaders."
            )
        if any(traits.rows for traits in self._each_traits()):
            raise TypeError("Mix cannot join sequences. Mix the slices, as in Sequences(Mix([...]), length).")
        each = tuple(part.info for part in parts)
        roles = {name: role for info in each for name, role in info.roles.items()}
        self.info = Info(classes=classes, roles=roles, parts=each)
        self._lay_out()

    def _lay_out(self) -> None:
        raise NotImplementedError

    @cached_property
    def place_field(self) -> str | None:
        """The field in which samples get their source's place, if one of the sources asks by that fact."""
        for part in self.parts:
            inner = mix_in(part)
            field = part.info.facts.get("place_field") if inner is None else inner.place_field
            if field is not None:
                return str(field)
        return None

    def tagged(self, owner: int, samples: Sequence[Any]) -> Sequence[Any]:
        """A part's samples, with its place in `place_field`, unless the user gave them that field."""
        field = self.place_field
        if field is None:
            return samples
        number = self.numbers[owner]
        shift = 0 if mix_in(self.parts[owner]) is None else number  # an inner Mix has counted from 0

        def place(own: Any, default: Any) -> Any:
            if own is None:
                return default
            return np.asarray(own) + shift if shift else own

        if isinstance(samples, Batch):
            column = place(samples.columns.get(field), np.full(len(samples), number))
            return samples.changed(**{field: column})
        tagged = list(samples)
        for row, sample in enumerate(tagged):
            if isinstance(sample, dict):
                tagged[row] = {**sample, field: place(sample.get(field), np.int64(number))}
        return tagged

    def _located(self, owner: int, location: Location) -> Location:
        file, key = location
        return file, None if key is None else f"source {self.numbers[owner]}, {key}"

    def with_parts(self, parts: list[Any]) -> Self:
        other = copy.copy(self)
        other.parts = parts
        other._lay_out()
        return other

    def _each_traits(self) -> list[Traits]:
        return [part.traits() for part in self.parts]

    def traits(self) -> Traits:
        each = self._each_traits()
        return replace(
            each[0],
            user_code=any(traits.user_code for traits in each),
            threads_only=any(traits.threads_only for traits in each),
            keeps_much=any(traits.keeps_much for traits in each),
            one_reader=any(traits.one_reader for traits in each),
        )

    def fingerprint(self) -> str:
        rule = "" if self.weights is None else f" by {np.round(self.weights, 6).tolist()} until {self._until}"
        return f"a mix of ({'; '.join(part.fingerprint() for part in self.parts)}){rule}"

    def cache_key(self) -> object:
        return [part.cache_key() for part in self.parts]

    def close(self) -> None:
        for part in self.parts:
            part.close()


def mix_in(reader: Reader) -> MixReader | None:
    """The Mix that a reader is or wraps."""
    inner = layers(reader)[-1]
    return inner if isinstance(inner, MixReader) else None


def joined_labels(each: list[Any]) -> np.ndarray | None:
    """Several sources' labels end to end, if all are known and of one kind: names, numbers or vectors."""
    if any(labels is None for labels in each):
        return None
    kinds = {(labels.dtype.kind == "U", labels.shape[1:]) for labels in each}
    return np.concatenate(each) if len(kinds) == 1 else None


def epoch_of(epoch: Epoch, source: int, round: int) -> Epoch:
    """The epoch as one source sees it. Each source has its own order, and another when it starts again."""
    seed = key_of(epoch.seed, "mix", source, round) >> 1
    return replace(epoch, seed=seed, cut=epoch.cut and epoch.cut[source])


class IndexedMix(MixReader, IndexedReader):
    """The sources' samples end to end, and an order that draws on each by its weight."""

    def _lay_out(self) -> None:
        self._starts = np.cumsum([0] + [len(source) for source in self.parts])
        self._sizes = sizes = np.array([source.epoch_size() for source in self.parts], np.int64)
        self._quotas = sizes
        if self.weights is not None:
            if not sizes.all():
                raise ValueError(f"Source {int(sizes.argmin())} of the Mix has a weight but no samples.")
            totals = sizes / self.weights  # at which each source runs out
            total = totals.max() if self._until == "all" else totals.min()
            self._quotas = np.round(total * self.weights).astype(np.int64)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def load(self, indices: np.ndarray) -> Sequence[Any]:
        if len(indices) and not 0 <= indices.min() <= indices.max() < len(self):
            raise IndexError(f"Some indices are outside a source of {len(self)} samples.")

        def load(owner: int, rows: np.ndarray) -> Sequence[Any]:
            return self.tagged(owner, self.parts[owner].load(indices[rows] - self._starts[owner]))

        return gathered(self._starts.searchsorted(indices, "right") - 1, load)

    def locate(self, ref: Any) -> Location:
        owner = int(self._starts.searchsorted(ref, "right")) - 1
        file, key = self.parts[owner].locate(ref - self._starts[owner])
        is_index = file is None and not isinstance(key, str)
        return (None, int(ref)) if is_index else self._located(owner, (file, key))

    def groups(self) -> np.ndarray | None:
        each = [source.groups() for source in self.parts]
        if all(groups is None for groups in each) and len(set(self._origins())) == len(each):
            return None
        starts = []
        for first, source, groups in zip(self._starts, self.parts, each, strict=False):
            starts.append(first + (np.arange(len(source)) if groups is None else groups))
        return np.concatenate(starts)

    def group_keys(self) -> Sequence[str] | None:
        each = [source.group_keys() for source in self.parts]
        origins = self._origins()
        if all(names is None for names in each) and len(set(origins)) == len(each):
            return None
        found: list[str] = []
        for number, source, names in zip(origins, self.parts, each, strict=True):
            groups = source.groups()
            found += names or [f"{number} {run}" for run in range(len(source if groups is None else groups))]
        return found

    def _origins(self) -> list[int]:
        """For each part, the first that is made from the same samples."""
        firsts: dict[object, int] = {}
        found = []
        for number, part in enumerate(self.parts):
            owner = layers(part)[-1].owner()
            data = id(vars(owner).get("dataset", owner)), part.fingerprint(), len(part)
            found.append(firsts.setdefault(data, number))
        return found

    def labels(self) -> np.ndarray | None:
        return joined_labels([source.labels() for source in self.parts])

    def epoch_size(self) -> int:
        return int(self._quotas.sum())

    def may_repeat(self) -> bool:
        return bool((self._quotas > self._sizes).any()) or any(each.may_repeat() for each in self.parts)

    def order(self, epoch: Epoch) -> Order:
        total = self.epoch_size()
        in_turn = self.weights is None and not epoch.shuffle
        mixed = self._mixed(epoch, total)

        @cache
        def order_of(owner: int, round: int) -> Order:
            return self.parts[owner].order(epoch_of(epoch, owner, round))

        def order(positions: np.ndarray) -> np.ndarray:
            indices = np.empty(len(positions), np.int64)
            rows = np.arange(len(positions))
            places = mixed(positions)
            left = total
            for owner, quota in enumerate(self._quotas.tolist()):
                if not quota:
                    continue
                # Of the places still free, this source takes the first ones, or evenly spaced ones.
                if in_turn:
                    before = np.minimum(places, quota)
                    mine = places < quota
                else:
                    before = _scaled(places, quota, left)
                    mine = _scaled(places + 1, quota, left) > before
                rounds, draws = np.divmod(before[mine], self._sizes[owner])
                for round in np.unique(rounds).tolist():
                    chosen = rounds == round
                    indices[rows[mine][chosen]] = self._starts[owner] + order_of(owner, round)(draws[chosen])
                rows, places, left = rows[~mine], (places - before)[~mine], left - quota
            return indices

        return order

    def _mixed(self, epoch: Epoch, total: int) -> Order:
        if not epoch.shuffle or not total:
            return lambda positions: positions
        starts_again = bool((self._quotas > self._sizes).any())
        if starts_again or any(source.blocks() is not None for source in self.parts):
            # Only nearby places change over: rounds stay in sequence, and blocks stay together.
            return block_order(epoch.key("mix"), total, np.zeros(1, np.int64), _BLOCK_WINDOW)
        return shuffled_order(epoch.key("mix"), total)


def _scaled(places: np.ndarray, part: int, whole: int) -> np.ndarray:
    exact = places if (whole + 1) * part < 2**63 else places.astype(object)
    return (exact * part // whole).astype(np.int64)


def checked_weights(weights: Any, count: int, item: str) -> np.ndarray:
    values = np.asarray(weights, np.float64)
    if values.shape != (count,):
        raise ValueError(
            f"weights needs one number for each {item}, {count} in all, but has shape {values.shape}."
        )
    if not (np.isfinite(values).all() and (values >= 0).all() and values.any()):
        raise ValueError("weights must be finite and not negative, and at least one must be above 0.")
    return values
