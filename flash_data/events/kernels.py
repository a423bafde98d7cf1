"""Compiled loops over events and frames.

Those from events to events take a batch's events and offsets, and fill `out` and `ends`. Dropping is
branch-free: every event is written, and the count moves on only past those that stay.
"""

from __future__ import annotations

import math

import numpy as np

from flash_data.events.formats.base import kernel

Array = np.ndarray
X_SCALE, Y_SCALE, X_OFFSET, Y_OFFSET, T_SCALE, T_OFFSET, P_FLIP, P_MASK = range(8)
SCALES, OFFSETS = slice(X_SCALE, Y_SCALE + 1), slice(X_OFFSET, Y_OFFSET + 1)
UNMOVED = (1.0, 1.0, 0.0, 0.0, 1.0, 0.0, 0.0, 1.0)
_U = np.uint64
_NEGLIGIBLE = 1e-30  # below this, floats are slow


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


# These make and move frames. `out` is flat, and holds zeros where it is added to.


@kernel
def count(
    events: Array, firsts: Array, ends: Array, places: Array, out: Array, row: int, on: int, most: int
) -> int:
    """Count each range of events into the frame at its place; ON events go `on` further.

    Returns how many found their pixel at `most` already.
    """
    beyond = 0
    for frame in range(len(firsts)):
        part, place = events[firsts[frame] : ends[frame]], places[frame]
        for i in range(len(part)):
            event = part[i]
            at = _U(place + (event.p > 0) * on + event.y * row + event.x)
            if out[at] < most:
                out[at] += 1
            else:
                beyond += 1
    return beyond


@kernel
def count_afresh(
    events: Array, firsts: Array, ends: Array, places: Array,
    out: Array, row: int, on: int, most: int, pixels: int,
) -> None:  # fmt: skip
    """As `count`, into used memory. Each frame is cleared just in time, so that it stays in the cache."""
    for i in range(len(firsts)):
        for start in (places[i], places[i] + on):
            out[start : start + pixels] = 0
        count(events, firsts[i : i + 1], ends[i : i + 1], places[i : i + 1], out, row, on, most)


@kernel
def voxels(
    events: Array, offsets: Array, starts: Array, durations: Array,
    out: Array, row: int, pixels: int, bins: int, steps: int,
) -> None:  # fmt: skip
    """Share each event's sign between the two nearest bins. A sample's duration is `steps` bins long."""
    for sample in range(len(offsets) - 1):
        part, grid = events[offsets[sample] : offsets[sample + 1]], sample * bins * pixels
        start, duration = starts[sample], max(durations[sample], 1)
        for i in range(len(part)):
            event = part[i]
            position = steps * float(min(max(event.t - start, 0), duration)) / duration
            early = int(position)
            sign = 2.0 * (event.p > 0) - 1.0
            late_share = sign * (position - early)
            at = grid + early * pixels + event.y * row + event.x
            if early < bins:
                out[_U(at)] += sign - late_share
                if early + 1 < bins:
                    out[_U(at + pixels)] += late_share


@kernel
def surfaces(
    events: Array, firsts: Array, ends: Array, places: Array, numbers: Array, moments: Array,
    out: Array, row: int, on: int, size: int, fade: float, tau: float,
) -> None:  # fmt: skip
    """Each surface is the one before it, faded, under the events since. `moments` are their times."""
    for frame in range(len(firsts)):
        part, surface = events[firsts[frame] : ends[frame]], out[places[frame] : places[frame] + size]
        if numbers[frame]:
            before = out[places[frame] - size : places[frame]]
            for i in range(size):
                surface[i] = before[i] * fade if before[i] > _NEGLIGIBLE else 0.0
        for i in range(len(part)):
            event = part[i]
            surface[_U((event.p > 0) * on + event.y * row + event.x)] = math.exp(
                (event.t - moments[frame]) / tau
            )


@kernel
def warp(
    frames: Array,
    height: int,
    width: int,
    maps: Array,
    views: Array,
    out: Array,
    columns: int,
    sources: Array,
) -> None:
    """[B, planes, pixels] to the same, by nearest neighbour. `maps` [B, 6] lead from `out` back.

    The arrays hold integers of the values' size, so that one compiled form serves several types.
    """
    for sample in range(len(frames)):
        own = maps[sample]
        left, top, right, bottom = views[sample, 0], views[sample, 1], views[sample, 2], views[sample, 3]
        for y in range(len(sources) // columns):
            x_step, y_step, x_start, y_start = own[0], own[3], own[1] * y + own[2], own[4] * y + own[5]
            for x in range(columns):
                from_x, from_y = x_step * x + x_start, y_step * x + y_start
                inside = (from_x >= 0) & (from_x < width) & (from_y >= 0) & (from_y < height)
                inside &= (x >= left) & (x < right) & (y >= top) & (y < bottom)
                sources[_U(y * columns + x)] = np.int32(from_y) * width + np.int32(from_x) if inside else -1
        for plane in range(frames.shape[1]):
            old, new = frames[sample, plane], out[sample, plane]
            for i in range(len(sources)):
                new[i] = old[_U(max(sources[i], 0))] * (sources[i] >= 0)


@kernel
def integrate_and_fire(counts: Array, charge: Array, threshold: int) -> None:
    """Turn counts [T, 2, pixels] into spikes. ON events charge a pixel, OFF events drain it."""
    for frame in range(len(counts)):
        off, on = counts[frame, 0], counts[frame, 1]
        for i in range(len(charge)):
            charge[i] += on[i] - off[i]
            off[i], on[i] = -charge[i] >= threshold, charge[i] >= threshold
            if abs(charge[i]) >= threshold:
                charge[i] = 0


@kernel
def averaged_surfaces(
    events: Array, out: Array, previous: Array, latest: Array, totals: Array,
    cell: int, across: int, window: float, tau: float, linear: bool,
) -> None:  # fmt: skip
    """One sample into [cells, P, side, side]. `previous` chains the events of each cell and polarity.

    `latest` [cells, P] holds -1, and `totals` zeros.
    """
    radius = out.shape[2] // 2
    for i in range(len(events)):
        event = events[i]
        at, p = event.y // cell * across + event.x // cell, int(event.p > 0) * (out.shape[1] - 1)
        surface, other = out[at, p], latest[at, p]
        previous[i], latest[at, p] = other, i
        totals[at, p] += 1
        surface[radius, radius] += 1
        while other >= 0 and event.t - events[other].t <= window:
            x, y, age = events[other].x - event.x, events[other].y - event.y, event.t - events[other].t
            if abs(x) <= radius and abs(y) <= radius:
                surface[y + radius, x + radius] += 1 - age / (3 * tau) if linear else math.exp(-age / tau)
            other = previous[other]
