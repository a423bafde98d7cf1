"""Shares out each class of a source among the parts of a split."""

from __future__ import annotations

import math
from collections import defaultdict

import numpy as np

from flash_data.support.randomness import permutation


def stratified(labels: np.ndarray, groups: np.ndarray, edges: list[float], key: int) -> np.ndarray:
    """Each sample's part. Those with one number in `groups` stay together. The last part may be left over."""
    if labels.dtype.kind == "f" and (labels % 1).any():
        raise ValueError("stratify=True needs classes, and these labels are fractions or NaN. Leave it out.")
    classes = np.unique(labels, axis=0 if labels.ndim > 1 else None, return_inverse=True)[1].ravel()
    shares = np.diff(edges if edges[-1] == 1 else [*edges, 1.0]).tolist()
    quotas = _quotas(np.bincount(classes).tolist(), shares)
    distinct, groups = np.unique(groups, return_inverse=True)
    if len(distinct) < len(groups):
        owners = _by_group(classes, groups, quotas, key)[groups]
    else:
        shuffled = permutation(key, len(classes))
        by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
        owners = np.empty(len(classes), np.int64)
        owners[by_class] = np.tile(np.arange(len(shares)), len(quotas)).repeat(np.ravel(quotas).astype(int))
    if not np.isin(range(len(edges) - 1), owners).all():
        raise ValueError(
            f"{len(quotas)} classes in {len(distinct)} samples, episodes or recordings are too few of each "
            "to give every part its share. Leave out stratify=True, or make the smallest part larger."
        )
    return owners


def _quotas(sizes: list[int], shares: list[float]) -> list[list[int]]:
    """How many of each class each part gets: its share, rounded so that the parts' totals are kept too."""
    parts = range(len(shares))
    largest = int(np.round(shares, 6).argmax())
    owed = [0.0] * len(shares)
    quotas: list[list[int]] = [[]] * len(sizes)
    for number in sorted(range(len(sizes)), key=sizes.__getitem__):  # large classes make up for small ones
        exact = [round(sizes[number] * share, 6) for share in shares]
        quota = list(map(math.floor, exact))
        quota[largest] = quota[largest] or 1  # or a class could be evaluated that was never trained on
        short = [part for part in parts if quota[part] < exact[part]]
        short.sort(key=lambda part: quota[part] - exact[part] - owed[part])
        for part in short[: sizes[number] - sum(quota)]:
            quota[part] += 1
        owed = [owed[part] + exact[part] - quota[part] for part in parts]
        quotas[number] = quota
    return quotas


def _by_group(classes: np.ndarray, groups: np.ndarray, quotas: list[list[int]], key: int) -> np.ndarray:
    """Each group's part: the one that it overfills least, and of those the one that is emptiest."""
    pairs, counts = np.unique(groups * len(quotas) + classes, return_counts=True)
    contents = defaultdict(list)
    for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
        contents[pair // len(quotas)].append((pair % len(quotas), count))
    room, sizes = [quota.copy() for quota in quotas], list(map(sum, quotas))

    def cost(group: int, part: int) -> tuple[float, float]:
        excess = emptiness = 0.0
        for number, count in contents[group]:
            excess += max(0, count - max(0, room[number][part])) / sizes[number]
            emptiness += count * room[number][part] / max(1, quotas[number][part])
        return excess, -emptiness

    # Small groups come last, to fill the gaps. The order is only rough, so that the seed has a say.
    shuffled = permutation(key, len(contents))
    magnitudes = np.frexp(np.bincount(groups))[1]
    owners = np.empty(len(contents), np.int64)
    for group in shuffled[np.argsort(-magnitudes[shuffled], kind="stable")].tolist():
        owners[group] = part = min((cost(group, part), part) for part in range(len(room[0])))[1]
        for number, count in contents[group]:
            room[number][part] -= count
    return owners
