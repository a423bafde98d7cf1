"""Reads from a function's bytecode which attributes of an object it uses."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Iterable
from itertools import takewhile
from types import CodeType, FunctionType

from flash_data.support.optional import is_instance

_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")
_LIGHTNING = [
    (package, name)
    for package in ("pytorch_lightning", "lightning.pytorch")
    for name in ("LightningModule", "LightningDataModule", "Trainer")
]


def is_part_of_training(value: object) -> bool:
    """Most of such an object changes with every step, and has no bearing on the samples."""
    return any(is_instance(value, package, name) for package, name in _LIGHTNING)


@functools.lru_cache(1024)
def instructions_of(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def attributes_used(code: CodeType, variable: str) -> list[tuple[str, ...]]:
    """Each chain of names, as ("hparams", "size"). An empty one means that the whole object is used."""
    chains: list[tuple[str, ...]] = []
    instructions = instructions_of(code)
    for at, instruction in enumerate(instructions):
        if not any(load in instruction.opname for load in _LOADS):
            continue
        *earlier, last = instruction.argval if type(instruction.argval) is tuple else [instruction.argval]
        if variable in earlier:
            chains.append(())
        if last == variable and instructions[at + 1].opname != "STORE_ATTR":
            loads = takewhile(
                lambda each: each.opname in ("LOAD_ATTR", "LOAD_METHOD"), instructions[at + 1 :]
            )
            chains.append(tuple(each.argval for each in loads))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            chains += attributes_used(inner, variable)
    return chains


def reached_from(kind: type, methods: Iterable[str]) -> tuple[set[str], list[FunctionType]]:
    """The names that these methods use, also through the class's other methods, and all those methods."""
    names, waiting, functions = set(methods), list(methods), []
    while waiting:
        name = waiting.pop()
        for member in (vars(base).get(name) for base in kind.__mro__):
            function = getattr(member, "fget", None) or getattr(member, "func", member)
            if isinstance(function, FunctionType):
                functions.append(function := inspect.unwrap(function))
                used = names_in(function.__code__)
                waiting += used - names
                names |= used
    return names, functions


def uses_whole_self(code: CodeType) -> bool:
    return bool(code.co_varnames) and () in attributes_used(code, code.co_varnames[0])


def names_in(code: object) -> set[str]:
    """The globals and attributes that it may use."""
    if not isinstance(code, CodeType):
        return set()
    return set(code.co_names).union(*map(names_in, code.co_consts))
