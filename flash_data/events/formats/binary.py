"""Headers of the formats that `decoders` reads, and the loop that feeds it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import BinaryIO

import numpy as np

from flash_data.errors import DataError
from flash_data.events.formats import decoders
from flash_data.events.formats.base import (
    EVENT,
    PIECE_EVENTS,
    Cursor,
    FormatReader,
    Piece,
    ReadOptions,
    Sensor,
    stated_sensor,
    truncated,
)

Opener = Callable[[int], BinaryIO]  # opens the file at a byte offset
MAX_HEADER_BYTES = 16 << 20  # jAER writes all its preferences there
_BLOCK_BYTES = 1 << 18
_LONGEST_LINE = 1 << 15
HEAD_BYTES = 2 * _LONGEST_LINE
_COMMENT = re.compile(rb"%[\t -~]{3}[^\0\n]*\n|% ?\r?\n(?=%)")
_JAER_COMMENT = re.compile(rb"#[^\0-\x08\n]*\n")
_EVT_VERSIONS = {"2.0": "evt2", "2.1": "evt21", "3.0": "evt3"}
_FIRST_LITTLE_SYSTEM = 0x37  # Prophesee's earlier cameras write EVT 2.1 in the legacy order
_PLUGIN_SIZES = {
    r"genx320": (320, 320),
    r"gen4|imx6[34]6": (1280, 720),
    r"gen3": (640, 480),
    r"gen1": (304, 240),
}
_CHIP_SIZES = {
    r"dvs128|tmpdiff128": (128, 128),
    r"davis ?128": (128, 128),
    r"davis ?240|sbret": (240, 180),
    r"davis ?346": (346, 260),
    r"davis ?640|dvxplorer": (640, 480),
}
# Big-endian, bits that mark other records, polarity shift, x shift, x mask, y shift, y mask.
_DAT1_BITS = (0, 0, 17, 0, 0x1FF, 9, 0xFF)
_DAT2_BITS = (0, 0, 28, 0, 0x3FFF, 14, 0x3FFF)
_DVS128_BITS = (1, 0x8000, 0, 1, 0x7F, 8, 0x7F)
_DAVIS_BITS = (1, 0x80000400, 11, 12, 0x3FF, 22, 0x1FF)


class BinaryReader(FormatReader):
    """A header of `start` bytes, then records for `decode`."""

    def __init__(
        self,
        open_at: Opener,
        head: bytes,
        start: int,
        decode: Callable[..., tuple[int, int]],
        sensor: Sensor | None = None,
        bits: tuple[int, ...] | None = None,
    ) -> None:
        self._open_at, self._head, self._start, self._decode = open_at, head, start, decode
        self._arguments = () if bits is None else (np.array(bits, np.int64),)
        self.sensor = sensor

    def pieces(self, cursor: Cursor | None) -> Iterator[Piece]:
        offset = self._start if cursor is None else cursor[0]
        state = np.zeros(decoders.STATE_LENGTH, np.int64)
        if cursor is not None:
            state[:] = cursor[1:]
        data = np.frombuffer(b"", np.uint8)
        for block in self._blocks(offset):
            data = np.frombuffer(data.tobytes() + block, np.uint8)
            while len(data):
                here = (offset, *state.tolist())
                out = np.empty(min(PIECE_EVENTS, len(data) + decoders.MOST_PER_WORD), EVENT)
                used, count = self._decode(data, state, out, *self._arguments)
                if used < 0:
                    raise _bad_packet(used, offset)
                if used == 0:
                    break
                offset, data = offset + used, data[used:]
                if count:
                    yield out[:count], here
        if len(data) or (self._decode is decoders.decode_aedat3 and state[:2].any()):
            raise truncated(f"it ends inside a record, after {offset + len(data)} bytes")

    def _blocks(self, offset: int) -> Iterator[bytes]:
        if offset < len(self._head):
            yield self._head[offset:]
        if len(self._head) >= HEAD_BYTES:  # a shorter head is the whole file
            offset = max(offset, len(self._head))
            size = _BLOCK_BYTES - (offset - self._start) % 8  # later blocks then hold whole records
            with self._open_at(offset) as stream:
                while block := stream.read(size):
                    yield block
                    size = _BLOCK_BYTES


def _bad_packet(code: int, offset: int) -> DataError:
    if code == decoders.SEVERAL_CAMERAS:
        return DataError("The file holds the events of several cameras", fix="Export one camera per file.")
    return DataError(f"A packet header after byte {offset} is damaged", fix="Replace the file.")


def open_prophesee(open_at: Opener, head: bytes, options: ReadOptions) -> FormatReader:
    lines, start, head = _header(open_at, head, _COMMENT, "% end")
    fields = {key.lower(): value.strip() for key, _, value in (s[1:].strip().partition(" ") for s in lines)}
    encoding, *settings = fields.get("format", "").lower().split(";")
    fields.update(setting.partition("=")[::2] for setting in settings)
    sensor = _prophesee_sensor(fields)
    encoding = encoding or _EVT_VERSIONS.get(fields.get("evt", ""), fields.get("evt", ""))
    if options.format and options.format in _EVT_VERSIONS.values():
        if encoding not in ("", options.format):
            raise DataError(f"The header says {encoding!r}, not {options.format!r}", fix="Leave format= out.")
        encoding = options.format
    if encoding in _EVT_VERSIONS.values():
        endianness = fields.get("endianness", "").lower()
        if endianness not in ("", "little", "legacy"):
            raise DataError("Big-endian RAW files are not supported", fix="Convert it to DAT or HDF5.")
        if encoding == "evt21":
            is_legacy = endianness == "legacy" if endianness else _has_legacy_order(head[start:], fields)
            upper_half = 0 if is_legacy else 4
            return BinaryReader(open_at, head, start, decoders.decode_evt21, sensor, (upper_half,))
        decode = decoders.decode_evt2 if encoding == "evt2" else decoders.decode_evt3
        return BinaryReader(open_at, head, start, decode, sensor)
    if encoding:
        raise DataError(
            f"The encoding {encoding!r} is not supported", fix="Convert it to EVT 2.0, 2.1 or 3.0, or to DAT."
        )
    if len(head) < start + 2:
        raise truncated("it ends inside its header")
    if head[start] not in (0, 12) or head[start + 1] != 8:
        raise DataError(
            "The header names no encoding, and no DAT change-detection events follow it",
            fix='For a RAW file, pass format="evt2", "evt21" or "evt3".',
        )
    bits = _DAT1_BITS if fields.get("version") in ("0", "1") else _DAT2_BITS
    return BinaryReader(open_at, head, start + 2, decoders.decode_pairs, sensor, bits)


def _has_legacy_order(data: bytes, fields: dict[str, str]) -> bool:
    """Whether EVT 2.1 words have their upper half first. Words of time show it, as their lower half is 0."""
    halves = np.frombuffer(data, "<u4", len(data) // 8 * 2).reshape(-1, 2)
    upper_first, upper_last = ((halves >> 28 == 8) & (halves[:, ::-1] == 0)).sum(0)
    if upper_first != upper_last:
        return bool(upper_first > upper_last)
    system = fields.get("system_id", "")
    return system.isdecimal() and 0 < int(system) < _FIRST_LITTLE_SYSTEM


def _prophesee_sensor(fields: dict[str, str]) -> Sensor | None:
    geometry = fields.get("geometry") or f"{fields.get('width')}x{fields.get('height')}"
    if match := re.fullmatch(r"([0-9]{1,9})x([0-9]{1,9})", geometry):
        return stated_sensor(int(match[1]), int(match[2]))
    return _named_sensor(_PLUGIN_SIZES, f"{fields.get('sensor_name', '')} {fields.get('plugin_name', '')}")


def _named_sensor(sizes: dict[str, tuple[int, int]], text: str) -> Sensor | None:
    return next((Sensor(*size) for name, size in sizes.items() if re.search(name, text.lower())), None)


def open_aedat(open_at: Opener, head: bytes, options: ReadOptions) -> FormatReader:
    version = head[9:12].decode("latin-1")
    if version not in ("2.0", "3.1"):
        raise DataError(f"AEDAT {version!r} is not supported", fix="Convert it to AEDAT 2.0, 3.1 or 4.")
    last = "#End Of ASCII Header" if version == "2.0" else "#!END-HEADER"
    lines, start, head = _header(open_at, head, _JAER_COMMENT, last)
    chip = " ".join(line for line in lines if re.match(r"# ?(AEChip|Source \d+):", line))
    sensor = _named_sensor(_CHIP_SIZES, chip)
    if version == "3.1":
        if lines[-1:] != [last]:
            raise truncated("its header has no end")
        if any(line.startswith("#Format:") and line[8:].strip() != "RAW" for line in lines):
            raise DataError("Compressed AEDAT 3.1 is not supported", fix="Convert it to the RAW format.")
        return BinaryReader(open_at, head, start, decoders.decode_aedat3, sensor)
    size = sensor or options.sensor
    if size is None:
        raise DataError(
            "The header names no chip that is known, and the layout of AEDAT 2.0 depends on it",
            fix="Pass sensor_size: (128, 128, 2) is read as a DVS128, any other as a DAVIS.",
        )
    is_dvs128 = size[:2] == (128, 128) and "davis" not in chip.lower()
    bits = _DVS128_BITS if is_dvs128 else _DAVIS_BITS
    return BinaryReader(open_at, head, start, decoders.decode_pairs, sensor, bits)


def _header(
    open_at: Opener, head: bytes, comment: re.Pattern[bytes], last: str
) -> tuple[list[str], int, bytes]:
    """The header's lines, where it ends, and the file's first bytes, which reach past that."""
    lines: list[str] = []
    start = 0
    more = len(head) >= HEAD_BYTES
    while lines[-1:] != [last]:
        if more and len(head) - start < _LONGEST_LINE:
            with open_at(len(head)) as stream:
                block = stream.read(len(head))
            head, more = head + block, bool(block)
        match = comment.match(head, start)
        if match is None:
            if len(head) - start > 4 and re.fullmatch(rb"[#%][ -~]*\r?", head[start : start + 256]):
                raise truncated("it ends inside its header")
            break
        lines.append(match[0].decode("latin-1").rstrip())
        start = match.end()
        if start > MAX_HEADER_BYTES:
            raise DataError(f"The header is longer than {MAX_HEADER_BYTES >> 20} MiB", fix="Shorten it.")
    return lines, start, head
