"""The names of a data set's own splits, such as train and val, as every source tells them."""

from __future__ import annotations

import fnmatch
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from flash_data.errors import DataError
from flash_data.io.urls import redact, split_tail

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
    **{name: name for name in ("trainval", "dev", "eval")},
}
_WORD = re.compile(r"[A-Z]?[^\W\d_A-Z]+|[A-Z]+(?![a-z])|\d+")


def words_of(name: str) -> list[str]:
    """In lower case: ibm, gesture, train and 2 for "ibmGestureTrain_2"."""
    return [word.lower() for word in _WORD.findall(name)]


def split_of(name: str) -> str | None:
    """The split that a name such as "Validation", "val2017" or "obj_valid_data" speaks of."""
    return "".join(dict.fromkeys(_SPLITS[word] for word in words_of(name) if word in _SPLITS)) or None


def is_split(name: str) -> bool:
    """Whether it says no more than that, as "Train" and "val2017" do."""
    return name.lower().rstrip("0123456789_- ") in _SPLITS


def own_split(url: str) -> str:
    """Data without splits of its own is the training split, unless the end of its path names another."""
    names = redact(url).rstrip("/").split("/")
    return next(filter(split_of, names[-1:]), None) or next(filter(is_split, names[-2:]), "train")


def splits_among(folders: Collection[str]) -> list[str]:
    """Those of a folder's subfolders that are splits. Among many classes, "bullet_train" is none."""
    named = list(filter(split_of, folders))
    return named if 4 * len(named) >= len(folders) else list(filter(is_split, named))


def choose_split(asked: str | None, names: Collection[str], where: str) -> str:
    """The one of `names` that is the split `asked`, in any spelling. No other ever stands in for it.

    Args:
        asked: None for the only split, or else the training split.
    """
    if asked is None and len(names) == 1:
        return next(iter(names))
    is_joined = {"train", "val", "trainval"} & set(map(split_of, names)) == {"trainval"}
    asked = asked or ("trainval" if is_joined else "train")
    usual = _SPLITS.get(asked.lower())
    found = (
        [name for name in names if name == asked]
        or [name for name in names if name.lower() == asked.lower()]
        or [name for name in names if usual and _SPLITS.get(name.lower()) == usual]
        or [name for name in names if usual and split_of(name) == usual]
    )
    if len(found) == 1:
        return found[0]
    cause = f"the split {asked!r} may be any of several" if found else f"there is no split {asked!r}"
    fix = f"give one of {sorted(found or names)!s:.300}" if names else "leave out the split, to read it all"
    raise DataError(cause, file=redact(where), fix=fix)


def splits_below(paths: Iterable[str]) -> list[str]:
    """The folders of the splits, if the files at these paths lie in several."""
    inner = defaultdict(set)
    for parts in (below.split("/") for below in {path.rpartition("/")[0] for path in paths}):
        for depth, part in enumerate(parts):
            inner["".join(f"{above}/" for above in parts[:depth])].add(part)
    for above, names in sorted(inner.items()):
        if len(set(map(split_of, splits := splits_among(names)))) > 1:
            return [above + name for name in sorted(splits)]
    return []


def refuse_several_splits(paths: Iterable[str], folder: str, *, by_file_name: bool = False) -> None:
    """Refuses a folder whose files, given by their paths below it, belong to more than one split.

    Args:
        by_file_name: Files are named for their split too, as shards are.
    """
    paths = list(paths)
    if folders := splits_below(paths):
        raise several_splits(folders, folder)
    files: dict[str | None, list[str]] = defaultdict(list)
    for path in paths if by_file_name else ():
        files[split_of(path.rpartition("/")[2])].append(path)
    # Beside test.tar, data.tar is another split.
    if len(files) > 2 or (len(files) > 1 and (None not in files or splits_among([*map(_first_part, paths)]))):
        raise several_splits([_pattern(own, paths) for own in files.values()], folder)


def _first_part(path: str) -> str:
    return path.rpartition("/")[2].partition(".")[0]


def _pattern(own: list[str], paths: list[str]) -> str:
    """What matches these paths and no others."""
    start = os.path.commonprefix(own).rstrip("0123456789")  # noqa: RUF071
    extensions = re.sub(r".*?((\.[A-Za-z]\w*)*)$", r"\1", own[0], count=1)  # both of .tar.gz
    patterns = [own[0], f"{start}*{extensions}", start + "*", re.sub(r"\d+", "*", own[0])]
    exact = (pattern for pattern in patterns if fnmatch.filter(paths, pattern) == own)
    return next(exact, "{" + ",".join(own) + "}")


def several_splits(places: Collection[str], folder: str) -> DataError:
    """`places` has a path or a pattern below the folder for each split."""
    head, tail = split_tail(redact(folder))
    example = min(places, key=lambda place: (split_of(place.rpartition("/")[2]) != "train", place))
    return DataError(
        f"it holds several splits ({', '.join(sorted(places))[:300]}), which would be read as one",
        file=redact(folder),
        fix=f"give one of them, such as {head.rstrip('/')}/{example}{tail}",
    )
