"""Info: what a source knows of its samples without a pass over them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

KNOWN_MAPS = "label maps"  # a fact: the source has settled what 255 stands for


class Demand:
    """A fact that the Task must act on. A loader refuses one whose Plan does not say that it `meets` it."""

    def refusal(self, task: str) -> str:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Info:
    """What a source knows without a pass. It travels through `map`, `filter`, `cache`, `split` and `Mix`.

    Args:
        classes: Class names by label.
        roles: What some fields are, where their names do not say so, as in `{"photo": "image"}`. The
            vision tasks look for the roles "image", "label", "boxes" and "mask", a label map.
            A Task of your own may look for any other.
        facts: What only one domain's Tasks understand, by name.
        parts: In a Mix, each source's own Info.
    """

    classes: Sequence[str] | None = None
    roles: Mapping[str, str] = field(default_factory=dict)
    facts: Mapping[str, object] = field(default_factory=dict)
    parts: tuple[Info, ...] = ()

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"facts": {}} | state)  # a checkpoint's hyperparameters may hold one without

    @cached_property
    def demands(self) -> dict[str, Demand]:
        """Those among its facts and its parts', by name."""
        facts = (fact for info in self.each() for fact in info.facts.items())
        return {name: fact for name, fact in facts if isinstance(fact, Demand)}

    def each(self) -> list[Info]:
        """This Info, followed by those of all the sources that are mixed in it."""
        return [self, *(inner for part in self.parts for inner in part.each())]
