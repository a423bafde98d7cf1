"""Compiled loops that make and move frames. `out` is flat, and holds zeros where it is added to."""

from __future__ import annotations

import math

import numpy as np

from flash_data.events.formats.compiled import kernel

Array = np.ndarray
_U = np.uint64
_NEGLIGIBLE = 1e-30  # below this, floats are slow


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
