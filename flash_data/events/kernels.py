"""Compiled loops from events to events.

Each takes a batch's events and offsets, and fills `out` and `ends`. Dropping is branch-free: every event
is written, and the count moves on only past those that stay.
"""

from __future__ import annotations

import math

import numpy as np

from flash_data.events.formats.compiled import kernel

Array = np.ndarray
X_SCALE, Y_SCALE, X_OFFSET, Y_OFFSET, T_SCALE, T_OFFSET, P_FLIP, P_MASK = range(8)
SCALES, OFFSETS = slice(X_SCALE, Y_SCALE + 1), slice(X_OFFSET, Y_OFFSET + 1)
UNMOVED = (1.0, 1.0, 0.0, 0.0, 1.0, 0.0, 0.0, 1.0)
_U = np.uint64


@kernel
def _uniform(seed: np.uint64, draw: int) -> float:
    """As `randomness.uniforms`."""
    mixed = _U(draw + 1) * _U(0x9E3779B97F4A7C15) + seed
    mixed = (mixed ^ (mixed >> _U(30))) * _U(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> _U(27))) * _U(0x94D049BB133111EB)
    return np.int64((mixed ^ (mixed >> _U(31))) >> _U(11)) * 2.0**-53  # type: ignore[return-value]


@kernel
def _forget(memory: Array, part: Array, row: int, first: int, value: int) -> None:
    """Reset what a sample wrote. On a large sensor, visiting its events again is quicker than a sweep."""
    if len(memory) < 4 * len(part):
        for i in range(len(memory)):
            memory[i] = value
    else:
        for i in range(len(part)):
            memory[_U(first + part[i].y * row + part[i].x)] = value


@kernel
def denoise(
    events: Array, offsets: Array, out: Array, ends: Array, fired: Array, row: int, within: int
) -> None:
    """`fired` holds zeros, in rows of `row`, with a border of one pixel."""
    count, one, step = 0, _U(1), _U(row)
    for sample in range(len(offsets) - 1):
        part = events[offsets[sample] : offsets[sample + 1]]
        for i in range(len(part)):
            event = part[i]
            at = _U((event.y + 1) * row + event.x + 1)
            latest = max(max(fired[at - one], fired[at + one]), max(fired[at - step], fired[at + step]))
            fired[at] = event.t
            out[_U(count)] = event
            count += event.t - latest < within
        ends[sample + 1] = count
        _forget(fired, part, row, row + 1, 0)


@kernel
def refractory(
    events: Array, offsets: Array, out: Array, ends: Array, fired: Array, row: int, rests: Array
) -> None:
    """`fired` holds zeros. It keeps each time plus the rest, so a pixel begins as if ready at t = 0."""
    count = 0
    for sample in range(len(offsets) - 1):
        part, rest = events[offsets[sample] : offsets[sample + 1]], rests[sample]
        for i in range(len(part)):
            event = part[i]
            at = _U(event.y * row + event.x)
            out[_U(count)] = event
            count += event.t > fired[at]
            fired[at] = event.t + rest
        ends[sample + 1] = count
        _forget(fired, part, row, 0, 0)


@kernel
def move(events: Array, offsets: Array, out: Array, ends: Array, moves: Array, views: Array) -> None:
    """Scale and shift. Drop what lands outside its xyxy view. A negative time scale reverses the order."""
    count = 0
    for sample in range(len(offsets) - 1):
        part, own = events[offsets[sample] : offsets[sample + 1]], moves[sample]
        x_scale, y_scale, x_offset, y_offset = own[X_SCALE], own[Y_SCALE], own[X_OFFSET], own[Y_OFFSET]
        left, top, right, bottom = views[sample, 0], views[sample, 1], views[sample, 2], views[sample, 3]
        t_scale, t_offset, flip, mask = own[T_SCALE], own[T_OFFSET], int(own[P_FLIP]), int(own[P_MASK])
        for i in range(len(part)):
            event, moved = part[_U(len(part) - 1 - i if t_scale < 0 else i)], out[_U(count)]
            x, y = int(event.x * x_scale + x_offset), int(event.y * y_scale + y_offset)
            moved.x, moved.y, moved.t = min(x, 0x7FFF), min(y, 0x7FFF), int(event.t * t_scale + t_offset)
            moved.p = (int(event.p > 0) ^ flip) & mask
            count += (x >= left) & (x < right) & (y >= top) & (y < bottom)
        ends[sample + 1] = count


@kernel
def select(events: Array, offsets: Array, out: Array, ends: Array, regions: Array, inside: bool) -> None:
    """Keep what is inside, or else outside, each sample's half-open ranges of x, y and t."""
    count = 0
    for sample in range(len(offsets) - 1):
        part, own = events[offsets[sample] : offsets[sample + 1]], regions[sample]
        left, right, top, bottom, start, end = own[0], own[1], own[2], own[3], own[4], own[5]
        for i in range(len(part)):
            event = part[i]
            out[_U(count)] = event
            in_area = (event.x >= left) & (event.x < right) & (event.y >= top) & (event.y < bottom)
            count += (in_area & (event.t >= start) & (event.t < end)) == inside
        ends[sample + 1] = count


@kernel
def thin(events: Array, offsets: Array, out: Array, ends: Array, seeds: Array, keep: Array) -> None:
    """Keep exactly `keep` events of each sample, every choice being equally likely."""
    count = 0
    for sample in range(len(offsets) - 1):
        part, goal = events[offsets[sample] : offsets[sample + 1]], count + keep[sample]
        for i in range(len(part)):
            out[_U(count)] = part[i]
            count += _uniform(seeds[sample], i + 1) * (len(part) - i) < goal - count
        ends[sample + 1] = count


@kernel
def jitter(
    events: Array, offsets: Array, out: Array, ends: Array, seeds: Array, mix: Array, limits: Array
) -> None:
    """Add `mix` [3, 2] times two normal draws to x, y and t. Drop what leaves the half-open `limits`."""
    count = 0
    for sample in range(len(offsets) - 1):
        part, seed = events[offsets[sample] : offsets[sample + 1]], seeds[sample]
        for i in range(len(part)):
            radius = math.sqrt(-2 * math.log(1 - _uniform(seed, 2 * i)))
            angle = 2 * math.pi * _uniform(seed, 2 * i + 1)
            a, b = radius * math.cos(angle), radius * math.sin(angle)
            event, moved = part[i], out[_U(count)]
            x = event.x + math.floor(mix[0, 0] * a + mix[0, 1] * b + 0.5)
            y = event.y + math.floor(mix[1, 0] * a + mix[1, 1] * b + 0.5)
            t = event.t + math.floor(mix[2, 0] * a + mix[2, 1] * b + 0.5)
            moved.x, moved.y, moved.t, moved.p = x, y, t, event.p
            count += limits[0] <= x < limits[1] and limits[2] <= y < limits[3] and limits[4] <= t < limits[5]
        ends[sample + 1] = count


@kernel
def locate(events: Array, offsets: Array, owners: Array, times: Array, out: Array) -> None:
    """For each time, the index of its owner's first event that is not earlier."""
    for i in range(len(times)):
        low, high = offsets[owners[i]], offsets[owners[i] + 1]
        while low < high:
            middle = (low + high) >> 1
            if events[middle].t < times[i]:
                low = middle + 1
            else:
                high = middle
        out[i] = low


@kernel
def decimate(events: Array, offsets: Array, out: Array, ends: Array, seen: Array, row: int, n: int) -> None:
    """Keep every nth event of each pixel. `seen` holds zeros."""
    count = 0
    for sample in range(len(offsets) - 1):
        part = events[offsets[sample] : offsets[sample + 1]]
        for i in range(len(part)):
            event = part[i]
            at = _U(event.y * row + event.x)
            due = seen[at] + 1 == n
            seen[at] = 0 if due else seen[at] + 1
            out[_U(count)] = event
            count += due
        ends[sample + 1] = count
        _forget(seen, part, row, 0, 0)


@kernel
def drop_pixels(
    events: Array, offsets: Array, out: Array, ends: Array, seen: Array, listed: Array, row: int, most: Array
) -> None:
    """Drop the `listed` pixels, and those with more events than their sample's `most`. `seen` holds zeros."""
    count = 0
    for sample in range(len(offsets) - 1):
        part = events[offsets[sample] : offsets[sample + 1]]
        for i in range(len(part)):
            seen[_U(part[i].y * row + part[i].x)] += 1
        for i in range(len(part)):
            event = part[i]
            at = _U(event.y * row + event.x)
            out[_U(count)] = event
            count += (seen[at] <= most[sample]) & (not listed[at])
        ends[sample + 1] = count
        _forget(seen, part, row, 0, 0)


@kernel
def thin_pixels(events: Array, offsets: Array, out: Array, ends: Array, seeds: Array, p: float) -> None:
    """Drop each pixel with probability `p`."""
    count = 0
    for sample in range(len(offsets) - 1):
        part = events[offsets[sample] : offsets[sample + 1]]
        for i in range(len(part)):
            event = part[i]
            out[_U(count)] = event
            count += _uniform(seeds[sample], event.y * 0x10000 + event.x) >= p
        ends[sample + 1] = count
