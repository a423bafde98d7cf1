"""The sources of episodes. Here their arguments are checked, and become keys, offsets and episodes."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from flash_data.errors import DataError

Size = tuple[int, int]  # height and width
TOLERANCE = 1e-4  # seconds, as in LeRobot
_RANGE = re.compile(r"\s*(\d+(?:\.\d+)?%|\d*)\s*:\s*(\d+(?:\.\d+)?%|\d*)\s*")
_MAX_STEPS = 1 << 40


class KeyNames:
    """Finds the stored keys that arguments mean. They may use the names that `rename` gives."""

    def __init__(self, rename: Mapping[str, str] | None, keys: Collection[str], file: str) -> None:
        is_mapping = isinstance(rename, Mapping) and all(isinstance(name, str) for name in rename.values())
        if rename is not None and not is_mapping:
            raise TypeError(f"rename must map stored keys to new ones, not be {rename!r}.")
        self.rename, self.file = dict(rename or {}), file
        known("rename", self.rename, keys, file)

    def stored(self, argument: str, names: Collection[str] | None, among: Collection[str]) -> list[str]:
        """The keys that an argument lists, or else all."""
        if names is None:
            return list(among)
        lookup = {key: key for key in among} | {self.rename[key]: key for key in among if key in self.rename}
        return [lookup[name] for name in known(argument, names, lookup, self.file)]

    def of_samples(self, kept: Collection[str]) -> dict[str, str]:
        """The new names of those of a sample's keys that get one."""
        names = self.rename | {f"{old}_is_pad": f"{new}_is_pad" for old, new in self.rename.items()}
        names = {key: names[key] for key in kept if key in names}
        owners: dict[str, str] = {}
        for key in kept:
            name = names.get(key, key)
            if owners.setdefault(name, key) != key:
                raise DataError(
                    f"after rename, both {owners[name]!r} and {key!r} would be called {name!r}",
                    file=self.file,
                    fix="rename the other too, or leave it out with columns= or cameras=",
                )
        return names


def check_count(name: str, value: Any, least: int, unit: str = "frames") -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a number of {unit}, at least {least}, not {value!r}.")


def size_of(name: str, value: Any) -> Size | None:
    if value is None:
        return None
    sides: list[Any] = [value] * 2 if isinstance(value, Real) else list(value)
    if len(sides) != 2 or not all(isinstance(side, Integral) and int(side) > 0 for side in sides):
        raise ValueError(f"{name} must be a number of pixels or (height, width), not {value!r}.")
    return int(sides[0]), int(sides[1])


def known(argument: str, names: Collection[str] | None, there: Collection[str], file: str) -> list[str]:
    """The names that an argument lists, or all that are there. One that is not there is an error."""
    if names is None:
        return list(there)
    listed = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    for name in listed:
        if name not in there:
            close = difflib.get_close_matches(str(name), list(there), 1)
            hint = f"did you mean {close[0]!r}? " if close else ""
            choices = f"choose from {', '.join(there)}" if there else "remove it; there is none to choose"
            raise DataError(f"{argument} names {name!r}, which is not there", file=file, fix=hint + choices)
    return listed


def offsets_of(
    delta_timestamps: Mapping[str, Sequence[float]] | None,
    delta_steps: Mapping[str, Sequence[int]] | None,
    fps: float | None,
    keys: Collection[str],
    names: KeyNames,
) -> dict[str, tuple[int, ...]]:
    """Each stored key's offsets in rows."""
    offsets: dict[str, tuple[int, ...]] = {}
    for argument, given, unit in (
        ("delta_timestamps", delta_timestamps, "seconds"),
        ("delta_steps", delta_steps, "whole steps"),
    ):
        if not isinstance(given, Mapping | None):
            raise TypeError(f"{argument} must map keys to lists of {unit}, not be {given!r}.")
        deltas = given or {}
        rate = fps if unit == "seconds" else 1
        for key, (name, listed) in zip(names.stored(argument, deltas, keys), deltas.items(), strict=True):
            if rate is None:
                raise ValueError("delta_timestamps needs fps. Give it, or count in rows with delta_steps.")
            if key in offsets:
                raise ValueError(f"{name!r} has two windows in delta_timestamps and delta_steps. Keep one.")
            exact = np.asarray(listed, np.float64) * rate
            is_list = exact.ndim == 1 and len(exact) and (np.abs(exact) < _MAX_STEPS).all()
            if not is_list or (unit != "seconds" and (exact % 1).any()):
                raise ValueError(f"{argument}[{name!r}] must be a list of {unit}, not {listed!r}.")
            steps = np.rint(exact)
            is_off = np.abs(exact - steps) / rate > TOLERANCE
            if is_off.any():
                place = is_off.argmax()
                raise DataError(
                    f"the offset {exact[place] / rate:g} s of {name!r} is off the frame grid at {rate:g} fps",
                    file=names.file,
                    fix=f"use multiples of 1/{rate:g}, such as {steps[place] / rate:.5f}, or delta_steps=",
                )
            offsets[key] = tuple(steps.astype(np.int64).tolist())
    return offsets


def choose(ids: np.ndarray, episodes: Sequence[Any] | str | None, file: str) -> np.ndarray:
    """Which episodes a list of ids or a range such as "0:40" or "90%:" stands for."""
    if episodes is None:
        return np.ones(len(ids), bool)
    if isinstance(episodes, str):
        chosen = _in_range(ids, episodes, file)
    elif isinstance(episodes, Real):
        raise TypeError(f'episodes must be a list, or a range in quotes such as "10:50", not {episodes!r}.')
    else:
        wanted = {episode.item() if hasattr(episode, "item") else episode for episode in episodes}
        if ids.dtype != bool and any(isinstance(episode, bool) for episode in wanted):
            raise TypeError("episodes must list the episodes themselves, not be a mask of True and False.")
        _refuse_unknown(sorted(wanted - set(ids.tolist()), key=str), ids, file)
        chosen = np.array([episode in wanted for episode in ids.tolist()])
    if not chosen.any():
        raise DataError(f"episodes={episodes!r} chooses none of its {len(ids)} episodes", file=file)
    return chosen


def _in_range(ids: np.ndarray, text: str, file: str) -> np.ndarray:
    found = _RANGE.fullmatch(text)
    if found is None:
        raise ValueError(f'episodes must be a list, or a range such as "0:40" or "90%:", not {text!r}.')

    def before(bound: str, is_end: bool) -> np.ndarray:
        if bound.endswith("%"):
            percent = float(bound[:-1])
            cut = round(percent * len(ids) / 100)
            if 0 < percent < 100 and len(ids) > 1:  # as in `split`, neither side is left empty
                cut = min(max(cut, 1), len(ids) - 1)
            return np.arange(len(ids)) < cut
        if ids.dtype.kind not in "iu":
            raise ValueError(f'These episodes are not numbered, so give {text!r} in percent, as in ":90%".')
        if int(bound) - is_end > ids.max():
            _refuse_unknown([int(bound) - is_end], ids, file)
        return ids < int(bound)

    chosen = np.ones(len(ids), bool)
    if found[1]:
        chosen &= ~before(found[1], is_end=False)
    if found[2]:
        chosen &= before(found[2], is_end=True)
    return chosen


def _refuse_unknown(unknown: list[Any], ids: np.ndarray, file: str) -> None:
    if unknown:
        raise DataError(
            f"there is no episode {', '.join(map(repr, unknown[:5]))}",
            file=file,
            fix=f"choose among its {len(ids)} episodes, from {min(ids.tolist())!r} to {max(ids.tolist())!r}",
        )
