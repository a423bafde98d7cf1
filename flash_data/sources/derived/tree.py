"""The readers that a reader is made of, through wrappers and mixes."""

from __future__ import annotations

from flash_data.core.reader import Reader
from flash_data.sources.derived.filtered import Filtered
from flash_data.sources.derived.mapped import Mapped
from flash_data.support.optional import is_built_in


def readers_in(reader: Reader) -> list[Reader]:
    """The reader and all below it, from the outside in."""
    return [reader, *(each for below in _below(reader) for each in readers_in(below))]


def leaves(reader: Reader) -> list[Reader]:
    return [each for each in readers_in(reader) if not _below(each)]


def users_objects(reader: Reader) -> list[object]:
    """The datasets and functions of users that take part in loading."""
    functions = [each.function for each in readers_in(reader) if isinstance(each, Mapped | Filtered)]
    datasets = [leaf.owner() for leaf in leaves(reader) if leaf.traits().user_code]
    return [*datasets, *(function for function in functions if not is_built_in(function))]


def _below(reader: Reader) -> list[Reader]:
    below = vars(reader).get("parts", [vars(reader).get("inner")])
    return [each for each in below if isinstance(each, Reader)] if isinstance(below, list) else []
