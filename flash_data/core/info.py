"""Info: what a source knows of its samples without a pass over them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

Role = Literal["image", "frames", "events", "boxes", "per_box", "label", "mask", "origin"]
Place = Literal["native", "device", "python"]


@dataclass(frozen=True, kw_only=True)
class Info:
    """What a source knows without a pass. It travels through `map`, `filter`, `cache`, `split` and `Mix`.

    Args:
        classes: Class names by label.
        roles: What some fields are, where their names do not say so, as in `{"photo": "image"}`. The
            vision tasks look for the roles "image", "label", "boxes" and "mask", a label map.
        facts: What only one domain's Tasks understand, by name.
        parts: In a Mix, each source's own Info.

    Raises:
        ValueError: A role is unknown.
    """

    classes: Sequence[str] | None = None
    roles: Mapping[str, Role] = field(default_factory=dict)
    facts: Mapping[str, object] = field(default_factory=dict)
    parts: tuple[Info, ...] = ()

    def __post_init__(self) -> None:
        for name, role in self.roles.items():
            if role not in get_args(Role):
                raise ValueError(f"The role of {name!r} must be one of {get_args(Role)}, not {role!r}.")

    def each(self) -> list[Info]:
        """This Info, followed by those of all the sources that are mixed in it."""
        return [self, *(inner for part in self.parts for inner in part.each())]
