"""Sources and tasks whose samples are their own numbers, so that a test can see who got what."""

import itertools

import torch

import flash_data as fd

UNEVEN = (31, 25, 22, 17, 8)


class Shards(fd.ShardedSource):
    """The numbers from 0, in shards of these sizes."""

    def __init__(self, counts=UNEVEN, length=None):
        self.counts, self.length = counts, length

    def shards(self):
        return [range(a, b) for a, b in itertools.pairwise([0, *itertools.accumulate(self.counts)])]

    def read(self, shard):
        return shard


class Noisy(fd.Task):
    """Batches of rows (number, random draw); the draw is 0 outside training."""

    def prepare(self, sample):
        return sample, 0.0

    def augment(self, sample, rng):
        return sample[0], rng.random()

    def collate(self, samples):
        return torch.tensor(samples, dtype=torch.float64)


def batches(loader, most=None):
    return [batch.tolist() for batch in itertools.islice(loader, most)]


def flat(*ranks):
    """The samples in these lists of batches."""
    return [sample for rank in ranks for batch in rank for sample in batch]
