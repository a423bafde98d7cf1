"""What the two shapes of Mix share."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from flash_data.core.batch import Batch
from flash_data.core.info import Info
from flash_data.core.reader import Epoch, Location, Reader, Traits
from flash_data.sources.derived.wrapper import layers
from flash_data.support.randomness import key_of


class MixReader(Reader):
    """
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
        shift = 0 if mix_in(self.parts[owner]) is None else number
        if isinstance(samples, Batch):
            own = samples.columns.get(field)
            column = (
                np.full(len(samples), number) if own is None else np.asarray(own) + shift if shift else own
            )
            return samples.changed(**{field: column})
        return [
            {
                **sample,
                field: sample[field] + shift if field in sample else np.int64(number),
            }
            if isinstance(sample, dict) and (shift or field not in sample)
            else sample
            for sample in samples
        ]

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
            filtered=any(traits.filtered for traits in each),
            one_reader=any(traits.one_reader for traits in each),
            adapt_chain=next((traits.adapt_chain for traits in each if traits.adapt_chain), None),
        )

    def fingerprint(self) -> str:
        rule = "" if self.weights is None else f" by {np.round(self.weights, 6).tolist()} until {self._until}"
        return f"a mix of ({'; '.join(part.fingerprint() for part in self.parts)}){rule}"

    def toggle_sizes(self) -> None:
        for part in self.parts:
            part.toggle_sizes()

    def cache_key(self) -> object:
        return [part.cache_key() for part in self.parts]

    def close(self) -> None:
        for part in self.parts:
            part.close()


def mix_in(reader: Reader) -> MixReader | None:
    """The Mix that a reader is or wraps."""
    inner = layers(reader)[-1]
    return inner if isinstance(inner, MixReader) else None


def epoch_of(epoch: Epoch, source: int, round: int) -> Epoch:
    """The epoch as one source sees it. Each source has its own order, and another when it starts again."""
    seed = key_of(epoch.seed, "mix", source, round) >> 1
    return replace(epoch, seed=seed, cut=epoch.cut and epoch.cut[source])
