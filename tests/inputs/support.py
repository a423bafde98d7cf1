import json
from itertools import islice

import torch
from torch.utils.data import IterableDataset

import flash_data as fd


class Counting(IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(range(self.size))


def loader(source, batch_size=8, **options):
    return fd.Loader(source, batch_size, **{"num_workers": 0, **options})


def values(batches, field=None):
    """The samples in these batches, end to end."""
    batches = (batch if field is None else batch[field] for batch in batches)
    return [value for batch in batches for value in torch.as_tensor(batch).tolist()]


def by_rank(make, ranks=2, field=None, **options):
    """One epoch on each of several ranks that have no process group."""
    return [values(loader(make(), rank=rank, world_size=ranks, **options), field) for rank in range(ranks)]


def interrupted(make, steps, field=None, epoch=1, **options):
    """An epoch's samples when run straight through, and when stopped and resumed by a new source."""
    straight, first, second = (loader(make(), **options) for _ in range(3))
    straight.set_epoch(epoch)
    first.set_epoch(epoch)
    before = values(islice(first, steps), field)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    first.close()
    return values(straight, field), before + values(second, field)
