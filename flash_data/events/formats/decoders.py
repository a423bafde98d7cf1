"""Compiled decoders of the binary formats.

Each is `decode(data, state, out) -> (bytes used, events written)`. It stops where either array ends, and
keeps in `state` all that the next call needs, so that a byte offset and a state make a cursor.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np

from flash_data.events.formats.base import EVENT, kernel, numba
from flash_data.support import buffers

STATE_LENGTH = 7
MOST_PER_WORD = 32  # events
DAMAGED = -1
SEVERAL_CAMERAS = -2
_BIN_OVERFLOW_ROW = 240
_PACKET_HEADER = 28
_POLARITY_PACKET = 1


@kernel
def _little32(data: np.ndarray, at: int) -> int:
    i, one = np.uint64(at), np.uint64(1)  # unsigned indices let the four loads become one
    low = np.int64(data[i]) | np.int64(data[i + one]) << 8
    return low | np.int64(data[i + one + one]) << 16 | np.int64(data[i + one + one + one]) << 24  # type: ignore[return-value]


@kernel
def _swapped32(word: int) -> int:
    return (word & 0xFF) << 24 | (word & 0xFF00) << 8 | (word >> 8) & 0xFF00 | word >> 24


@kernel
def decode_bin(data: np.ndarray, state: np.ndarray, out: np.ndarray) -> tuple[int, int]:
    """N-MNIST and N-Caltech101: x, y, then a polarity bit and 23 bits of time."""
    records, count, base = min(len(data) // 5, len(out)), 0, state[0]
    for i in range(records):
        word = _little32(data, 5 * i + 1)
        if word & 0xFF == _BIN_OVERFLOW_ROW:
            base += 1 << 13
            continue
        event = out[np.uint64(count)]
        event.x, event.y, event.p = data[np.uint64(5 * i)], word & 0xFF, word >> 15 & 1
        event.t = base + (_swapped32(word) & 0x7FFFFF)
        count += 1
    state[0] = base
    return 5 * records, count


@kernel
def decode_bins(data: np.ndarray, offsets: np.ndarray, state: np.ndarray, out: np.ndarray) -> None:
    """Many files at once. `offsets` counts bytes on the way in and events on the way out."""
    start = offsets[0]
    for file in range(len(offsets) - 1):
        end, state[0] = offsets[file + 1], 0
        offsets[file + 1] = offsets[file] + decode_bin(data[start:end], state, out[offsets[file] :])[1]
        start = end


@kernel
def decode_pairs(data: np.ndarray, state: np.ndarray, out: np.ndarray, bits: np.ndarray) -> tuple[int, int]:
    """DAT and AEDAT 2.0: 32 bits of time and 32 of address, whose layout `bits` gives."""
    big_endian, skipped, p_shift = bits[0], bits[1], bits[2]
    x_shift, x_mask, y_shift, y_mask = bits[3], bits[4], bits[5], bits[6]
    records, count, base, before = min(len(data) // 8, len(out)), 0, state[0], state[1]
    for i in range(records):
        time, address = _little32(data, 8 * i), _little32(data, 8 * i + 4)
        if big_endian:
            time, address = _swapped32(address), _swapped32(time)
        if address & skipped:
            continue
        if before - time > 1 << 31:
            base += 1 << 32
        before = time
        event = out[np.uint64(count)]
        event.x, event.y = address >> x_shift & x_mask, address >> y_shift & y_mask
        event.t, event.p = base + time, address >> p_shift & 1
        count += 1
    state[0], state[1] = base, before
    return 8 * records, count


@kernel
def decode_evt2(data: np.ndarray, state: np.ndarray, out: np.ndarray) -> tuple[int, int]:
    """Events before the first word of high time bits have no time, and are left out."""
    words, count = min(len(data) // 4, len(out)), 0
    timed, base, high = state[0], state[1], state[2]
    for i in range(words):
        word = _little32(data, 4 * i)
        kind = word >> 28
        if kind <= 1:
            event = out[np.uint64(count)]
            event.x, event.y, event.p = word >> 11 & 0x7FF, word & 0x7FF, kind
            event.t = base + (high << 6) + (word >> 22 & 0x3F)
            count += timed
        elif kind == 8:
            if high - (word & 0xFFFFFFF) > 1 << 27:
                base += 1 << 34
            timed, high = 1, word & 0xFFFFFFF
    state[0], state[1], state[2] = timed, base, high
    return 4 * words, count


@kernel
def decode_evt21(data: np.ndarray, state: np.ndarray, out: np.ndarray, bits: np.ndarray) -> tuple[int, int]:
    """A word of 64 bits gives up to 32 events of one row. Its upper half lies at the byte `bits[0]`."""
    timed, base, high = state[0], state[1], state[2]
    used = count = 0
    while used + 8 <= len(data) and count + MOST_PER_WORD <= len(out):
        word, mask = _little32(data, used + bits[0]), _little32(data, used + 4 - bits[0])
        used += 8
        kind = word >> 28
        if kind <= 1:
            x, time = word >> 11 & 0x7FF, base + (high << 6) + (word >> 22 & 0x3F)
            while mask:
                event = out[np.uint64(count)]
                event.x, event.y, event.t, event.p = x, word & 0x7FF, time, kind
                count += mask & timed
                mask, x = mask >> 1, x + 1
        elif kind == 8:
            if high - (word & 0xFFFFFFF) > 1 << 27:
                base += 1 << 34
            timed, high = 1, word & 0xFFFFFFF
    state[0], state[1], state[2] = timed, base, high
    return used, count


@kernel
def decode_evt3(data: np.ndarray, state: np.ndarray, out: np.ndarray) -> tuple[int, int]:
    """A word sets part of the state, or gives up to 12 events. Words before the first time are left out."""
    timed, base, high, low = state[0], state[1], state[2], state[3]
    y, vector_x, vector_p = state[4], state[5], state[6]
    used = count = 0
    while used + 2 <= len(data) and count + 12 <= len(out):
        word = np.int64(data[np.uint64(used)]) | np.int64(data[np.uint64(used + 1)]) << 8
        used += 2
        kind, value = word >> 12, word & 0xFFF
        if kind == 2:
            event = out[np.uint64(count)]
            event.x, event.y, event.t, event.p = value & 0x7FF, y, base + (high << 12) + low, value >> 11
            count += timed
        elif kind == 0:
            y = value & 0x7FF
        elif kind == 4 or kind == 5:
            width = 12 if kind == 4 else 8
            for bit in range(width):
                event = out[np.uint64(count)]
                event.x, event.y, event.t, event.p = vector_x + bit, y, base + (high << 12) + low, vector_p
                count += value >> bit & timed
            vector_x = min(vector_x + width, 0x7000)
        elif kind == 3:
            vector_x, vector_p = value & 0x7FF, value >> 11
        elif kind == 6:
            low = value
        elif kind == 8:
            if high - value > 1 << 11:
                base += 1 << 24
            if value != high:
                low = 0
            timed, high = 1, value
    state[0], state[1], state[2], state[3] = timed, base, high, low
    state[4], state[5], state[6] = y, vector_x, vector_p
    return used, count


@kernel
def decode_aedat3(data: np.ndarray, state: np.ndarray, out: np.ndarray) -> tuple[int, int]:
    """Packets of one kind of record each. `state` starts with the events and other bytes still to come."""
    events_left, bytes_left, base, camera = state[0], state[1], state[2], state[3]
    used = count = 0
    while True:
        if events_left:
            if used + 8 > len(data) or count == len(out):
                break
            address, event = _little32(data, used), out[count]
            event.x, event.y, event.p = address >> 17, address >> 2 & 0x7FFF, address >> 1 & 1
            event.t = base + (_little32(data, used + 4) & 0x7FFFFFFF)
            count += address & 1  # the valid mark
            used += 8
            events_left -= 1
        elif bytes_left:
            step = min(bytes_left, len(data) - used)
            if step == 0:
                break
            used += step
            bytes_left -= step
        elif used + _PACKET_HEADER <= len(data):
            kind, size = _little32(data, used), _little32(data, used + 4)
            overflow, capacity = _little32(data, used + 12), _little32(data, used + 16)
            number, valid = _little32(data, used + 20), _little32(data, used + 24)
            if not (0 < size < 1 << 31 and valid <= number <= capacity < 1 << 31 and overflow < 1 << 22):
                return DAMAGED, 0
            bytes_left = size * capacity
            if kind & 0xFFFF == _POLARITY_PACKET:
                if size != 8:
                    return DAMAGED, 0
                if camera and camera != kind:
                    return SEVERAL_CAMERAS, 0
                events_left, bytes_left, base, camera = number, bytes_left - 8 * number, overflow << 31, kind
            used += _PACKET_HEADER
        else:
            break
    state[0], state[1], state[2], state[3] = events_left, bytes_left, base, camera
    return used, count


@kernel
def walk_event_stream(data: np.ndarray, at: int, first_marker: int) -> int:
    """How far past `data` the last Event Stream record reaches. A marker takes 1 byte, an event 5."""
    while at < len(data):
        at += 1 if data[at] >= first_marker else 5
    return at - len(data)


_types = numba.types
_open = _types.ExternalFunction("open", _types.intc(_types.uintp, _types.intc))
_read = _types.ExternalFunction("read", _types.intp(_types.intc, _types.uintp, _types.intp))
_close = _types.ExternalFunction("close", _types.intc(_types.intc))
_FLAGS = os.O_RDONLY | getattr(os, "O_CLOEXEC", 0)


def read_bin_files(paths: Sequence[str], usual_bytes: int) -> tuple[np.ndarray, np.ndarray] | None:
    """All their events, and where each file's begin.

    None if any is unreadable, cut, or far larger than usual: the ordinary reader then deals with it.
    """
    if os.name != "posix":
        return None
    names = np.frombuffer(os.fsencode("\0".join(paths) + "\0"), np.uint8)
    data = buffers.empty(usual_bytes * (2 * len(paths) + 4), np.uint8)
    offsets = np.zeros(len(paths) + 1, np.int64)
    if not _read_files(names, data, offsets):
        return None
    data.flags.writeable = False  # as the ordinary reader's is, so that one compiled decoder serves both
    events = buffers.empty(offsets[-1] // 5, EVENT)
    decode_bins(data, offsets, np.zeros(STATE_LENGTH, np.int64), events)
    return events[: offsets[-1]], offsets


@kernel
def _read_files(names: np.ndarray, data: np.ndarray, offsets: np.ndarray) -> bool:
    name = end = 0
    for file in range(len(offsets) - 1):
        descriptor = _open(names.ctypes.data + np.uintp(name), np.intc(_FLAGS))
        if descriptor < 0:
            return False
        got = 1
        while got > 0 and end < len(data):
            got = _read(descriptor, data.ctypes.data + np.uintp(end), len(data) - end)
            end += max(got, 0)
        _close(descriptor)
        size = end - offsets[file]
        if got != 0 or size == 0 or size % 5:
            return False
        offsets[file + 1] = end
        while names[name]:
            name += 1
        name += 1
    return True
