"""Tells our own sources and functions, which are safe on threads, from those of users."""

from __future__ import annotations

from typing import TypeVar

Class = TypeVar("Class", bound=type)
_classes: set[type] = set()


def built_in(kind: Class) -> Class:
    """Marks a class whose work calls no code of users. Its subclasses are not marked with it."""
    _classes.add(kind)
    return kind


def is_built_in(value: object) -> bool:
    return type(value) in _classes
