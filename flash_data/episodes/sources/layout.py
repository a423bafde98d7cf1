"""Which file of a LeRobot data set holds each episode's rows and frames.

Real data sets name their files in ways that their own templates do not, and omit columns of the episode
table. What is worked out here instead of read is added to `notes`, for one warning.
"""

from __future__ import annotations

import re
import string
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from flash_data.codecs.video import Video
from flash_data.episodes.sources import parquet
from flash_data.episodes.sources.folder import DatasetFile, Folder, refuse_pointer
from flash_data.episodes.sources.meta import INFO, DatasetInfo, fault
from flash_data.errors import DataError
from flash_data.io import remote

_USUAL = {  # by (a file per episode, video)
    (True, False): "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    (True, True): "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    (False, False): "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    (False, True): "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}
_NUMBER_FORMAT = re.compile(r"(0?\d{1,2})?d?")


class Placed(NamedTuple):
    """Files in the order of their first episodes, and the number of each episode's file."""

    names: list[str]
    numbers: np.ndarray


def video_of(file: DatasetFile) -> Video:
    return Video(file.url, file.size, file.version, file.options)


def with_true_lengths(
    folder: Folder, info: DatasetInfo, table: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The episode table without its empty episodes. A length of 0 is held against the episode's file."""
    lengths, empty = table["length"].copy(), table["length"] == 0
    placed = Layout(folder, info, table, empty, []).pointed(None) if empty.any() else None
    if placed is not None:
        for episode in np.flatnonzero(empty).tolist():
            name = placed.names[placed.numbers[episode]]
            if folder.has(name) and folder.file(name).size != 0:
                folder.fetch([name])
                lengths[episode] = _rows_of(table["episode_index"][episode], folder.file(name), info)
    return {key: column[lengths > 0] for key, column in (table | {"length": lengths}).items()}


def _rows_of(episode: int, file: DatasetFile, info: DatasetInfo) -> int:
    if info.file_per_episode:
        return parquet.count_rows(file)
    pieces = parquet.read_column(file, "episode_index", "episode_index")
    return sum(int(np.count_nonzero(np.asarray(piece) == episode)) for piece in pieces)


class Layout:
    """`table` is the episode table, and `chosen` says which of its episodes are wanted."""

    def __init__(
        self,
        folder: Folder,
        info: DatasetInfo,
        table: dict[str, np.ndarray],
        chosen: np.ndarray,
        notes: list[str],
    ) -> None:
        self._folder, self._info, self._table, self._chosen, self._notes = folder, info, table, chosen, notes

    def data_files(self) -> Placed:
        pointed = self.pointed(None)
        if pointed is not None and (self._info.file_per_episode or self._holds_its_rows(pointed)):
            return self._checked(pointed)
        counted = self._counted(None, parquet.count_rows)
        if counted is not None:
            self._notes.append("the episode table does not point at the data files, so rows were counted")
            return self._checked(counted)
        if pointed is None:
            raise self._unplaced("data")
        return self._checked(pointed)

    def video_files(self, camera: str) -> Placed | None:
        """None if the camera has no files."""
        placed = self.pointed(camera)
        if placed is None:
            if not self._series(camera):
                return None
            placed = self._counted(camera, lambda file: len(video_of(file).index().times))
            if placed is None or self._starts_again(camera, placed):
                raise self._unplaced(camera)
            self._notes.append(
                f"the episode table does not point at the videos of {camera!r}, so they were taken in order"
            )
        elif not self._present(placed) and not (
            self._folder.listable and any(map(self._folder.has, placed.names))
        ):
            return None
        return self._checked(placed)

    def pointed(self, camera: str | None) -> Placed | None:
        """By the declared template, or else by the usual one, whichever names more files that exist."""
        table, info = self._table, self._info
        if info.file_per_episode:
            chunks, files = table["episode_index"] // info.chunk_size, table["episode_index"]
        else:
            prefix = "data" if camera is None else f"videos/{camera}"
            if not {f"{prefix}/chunk_index", f"{prefix}/file_index"} <= table.keys():
                return None
            chunks, files = table[f"{prefix}/chunk_index"], table[f"{prefix}/file_index"]
        places = list(zip(chunks.tolist(), files.tolist(), table["episode_index"].tolist(), strict=True))
        best = None
        for template in self._templates(camera):
            numbers: dict[str, int] = {}
            name = self._namer(template, camera)
            found = [numbers.setdefault(name(*place), len(numbers)) for place in places]
            placed = Placed(list(numbers), np.array(found))
            present = self._present(placed)
            if best is None or present > best[0]:
                if best is not None:
                    self._notes.append(f"its files are named {template!r}, not as info.json says")
                best = present, placed
            if present == len(self._needed(placed)):
                break
        return None if best is None else best[1]

    def _templates(self, camera: str | None) -> list[str]:
        declared = self._info.data_path if camera is None else self._info.video_path
        usual = _USUAL[self._info.file_per_episode, camera is not None]
        if not declared:
            return [usual]
        declared = declared.replace("\\", "/").removeprefix("./")
        return list(
            dict.fromkeys([declared, declared.replace("chunk-{episode_index", "chunk-{episode_chunk"), usual])
        )

    def _namer(self, template: str, camera: str | None) -> Callable[[int, int, int], str]:
        """Fills a template from (chunk, file, episode). Only plain placeholders are allowed."""
        rewritten = ""
        try:
            for text, field, spec, conversion in string.Formatter().parse(template):
                rewritten += text.replace("{", "{{").replace("}", "}}")
                if field is None:
                    continue
                slot = _slot(field)
                if slot is None or conversion or not _NUMBER_FORMAT.fullmatch(spec or ""):
                    raise ValueError(f"its placeholder {field!r} is not understood")
                rewritten += "{3}" if slot == 3 else f"{{{slot}:{spec}}}"
        except ValueError as error:
            raise fault(
                self._folder, INFO, f"the path template {template!r} cannot be filled: {error}"
            ) from None
        return lambda chunk, file, episode: rewritten.format(chunk, file, episode, camera)

    def _needed(self, placed: Placed) -> list[str]:
        return [placed.names[number] for number in np.unique(placed.numbers[self._chosen]).tolist()]

    def _present(self, placed: Placed) -> int:
        needed = self._needed(placed)
        if self._folder.listable:
            return sum(map(self._folder.has, needed))
        return len(needed) * (self._folder.has(needed[0]) + self._folder.has(needed[-1])) // 2

    def _holds_its_rows(self, placed: Placed) -> bool:
        """Pointers are sometimes stale, which LeRobot never notices, because it ignores them."""
        number = placed.numbers[self._chosen][0]
        name = placed.names[number]
        if (np.diff(placed.numbers) < 0).any() or self._present(placed) < len(self._needed(placed)):
            return False
        self._folder.fetch([name])
        return (
            parquet.count_rows(self._folder.file(name))
            == self._table["length"][placed.numbers == number].sum()
        )

    def _series(self, camera: str | None) -> list[str]:
        """The files that exist, in order."""
        names: list[str] = []
        for template in self._templates(camera):
            name = self._namer(template, camera)
            if self._folder.listable:
                parts = (re.escape(part) for part in name(10**18, 10**18, 10**18).split(str(10**18)))
                pattern, top = re.compile(r"\d+".join(parts)), name(0, 0, 0).partition("/")[0]
                names = [found for found in self._folder.under(f"{top}/", "") if pattern.fullmatch(found)]
            else:
                while (
                    following := name(*divmod(len(names), self._info.chunk_size), len(names))
                ) not in names:
                    if not self._folder.has(following):
                        break
                    names.append(following)
            if names:
                break
        return names

    def _counted(self, camera: str | None, count: Callable[[DatasetFile], int]) -> Placed | None:
        """Deal the episodes to the files in order, if each file ends where an episode does."""
        names, ends = self._series(camera), np.cumsum(self._table["length"])
        if len(names) == 1 and camera is not None:
            return Placed(names, np.zeros(len(ends), np.int64))  # the camera checks how many frames it has
        self._folder.fetch(names)
        for name in names:
            refuse_pointer(self._folder.file(name))
        file_ends = np.cumsum([count(self._folder.file(name)) for name in names])
        if not names or file_ends[-1] != ends[-1] or not np.isin(file_ends, ends).all():
            return None
        return Placed(names, file_ends.searchsorted(ends))

    def _starts_again(self, camera: str, placed: Placed) -> bool:
        """Whether the times of episodes that were put in one video show that they lie in several."""
        begins = self._table.get(f"videos/{camera}/from_timestamp")
        return begins is not None and bool(((np.diff(begins) <= 0) & (np.diff(placed.numbers) == 0)).any())

    def _checked(self, placed: Placed) -> Placed:
        needed = self._needed(placed)
        files = [self._folder.file(name) for name in needed]
        missing = [file for file in files if not file.exists]
        if missing:
            raise DataError(
                f"the file is missing, as are {len(missing) - 1} more of the {len(files)} of its kind",
                file=remote.redact(missing[0].url),
                fix="fetch them, or choose the episodes that are there with episodes=[...]",
            )
        self._folder.fetch(needed)
        for file in files if self._folder.listable else files[:1]:
            refuse_pointer(file)
        return placed

    def _unplaced(self, what: str) -> DataError:
        return fault(
            self._folder,
            "meta/episodes",
            f"it does not say which files hold {what!r}, and those that exist do not add up to the episodes",
            "fetch all the files, or add the chunk_index and file_index columns",
        )


def _slot(field: str) -> int | None:
    if not field.isidentifier():
        return None
    for slot, word in ((3, "key"), (3, "camera"), (0, "chunk"), (1, "file"), (2, "episode")):
        if word in field:
            return slot
    return None
