"""The table of translators, by a step's exact type. No library is imported for it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from flash_data.codecs.edits import Form
from flash_data.ops.during import During, is_active
from flash_data.ops.selective import InTurn, SelectiveOp
from flash_data.support.optional import comes_from

V1, V2 = "torchvision.transforms", "torchvision.transforms.v2"
TORCHVISION = (V1, V2)
_TIMM = tuple(f"timm.data.{name}" for name in ("transforms", "auto_augment", "random_erasing", "mixup"))
# The first and last releases whose steps were compared with ours. Those of any other run as written.
KNOWN_VERSIONS = {"torchvision": ((0, 20), (0, 29)), "timm": ((1, 0), (1, 0))}
_METHODS = {"forward", "transform", "make_params", "get_params", "_transform", "_get_params"}

Translator = Callable[[Any, Form], Sequence[SelectiveOp]]
AnyTranslator = TypeVar("AnyTranslator", bound=Translator)
_translators: dict[tuple[str, str], Translator] = {}


class Untranslatable(Exception):
    """A step has an option that we do not do exactly as its library does. The text names the option."""


def translates(modules: str | Sequence[str], *names: str) -> Callable[[AnyTranslator], AnyTranslator]:
    """Registers `translator(step, form) -> ops` for these classes. It may raise Untranslatable."""

    def register(translator: AnyTranslator) -> AnyTranslator:
        for module in [modules] if isinstance(modules, str) else modules:
            _translators.update({(module, name): translator for name in names})
        return translator

    return register


def is_stock(step: object, modules: str | Sequence[str], *names: str) -> bool:
    """Whether it is exactly one of these classes, with no method replaced and no hook."""
    name = type(step).__name__
    homes = (sys.modules.get(module) for module in ([modules] if isinstance(modules, str) else modules))
    if name not in names or not any(getattr(home, name, None) is type(step) for home in homes):
        return False
    state = vars(step)
    return (
        _METHODS.isdisjoint(state) and not state.get("_forward_hooks") and not state.get("_forward_pre_hooks")
    )


def check_version(step: object) -> None:
    """Raises Untranslatable for a step of a release that we do not know."""
    for library, modules in (("torchvision", TORCHVISION), ("timm", _TIMM)):
        if comes_from(step, *modules, exactly=True):
            version, (first, last) = sys.modules[library].__version__, KNOWN_VERSIONS[library]
            if not first <= _release(version) <= last:
                raise Untranslatable(f"{library} {version} is not known")


@functools.cache
def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def translate(step: Any, form: Form) -> SelectiveOp:
    """One op that does what the step does to an image of this form.

    Raises:
        Untranslatable: It has to run as written.
    """
    if isinstance(step, SelectiveOp):
        return step
    if isinstance(step, list | tuple):
        return InTurn([translate(part, form) for part in step])
    if type(step) is During:
        op = translate(step.step, form)
        return op if is_active(step) else InTurn([])
    name = type(step).__name__
    for (module, known), translator in _translators.items():
        if known == name and is_stock(step, module, name):
            check_version(step)
            ops = translator(step, form)
            return ops[0] if len(ops) == 1 else InTurn(ops)
    raise Untranslatable
