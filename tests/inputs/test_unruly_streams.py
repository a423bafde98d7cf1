"""Streams that overwrite, reorder or repeat their samples give each sample once, or are refused."""

import dataclasses
import itertools
import random
from collections import UserDict, namedtuple
from itertools import islice

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import webdataset as wds
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

import flash_data as fd
from tests.inputs.support import Counting, interrupted, loader, values
from tests.support.ranks import run_ranks

SIZE = 600
Pair = namedtuple("Pair", "value")


@dataclasses.dataclass(slots=True)
class Record:
    value: object


class Opaque:
    def __init__(self, value):
        self.value = value


CELLS = {
    "list": lambda: [0],
    "dict": lambda: {0: 0},
    "UserDict": lambda: UserDict({0: 0}),
    "array": lambda: np.zeros(1),
    "view": lambda: np.zeros(4)[::2],
    "tensor": lambda: torch.zeros(1),
    "bytearray": lambda: bytearray(1),
}
HOLDERS = {
    "bare": (lambda cell: cell, lambda sample: sample),
    "dict": (lambda cell: {"a": [cell]}, lambda sample: sample["a"][0]),
    "named tuple": (Pair, lambda sample: sample.value),
    "dataclass": (Record, lambda sample: sample.value),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("cell", CELLS)
def test_a_stream_that_writes_over_its_samples_gives_what_it_yielded(cell, holder):
    put, get = HOLDERS[holder]

    def filled():
        reused = CELLS[cell]()
        for number in range(200):
            reused[0] = max(0, number - 100)  # the first samples do not show it
            yield put(reused)

    found = [int(get(sample)[0]) for batch in loader(filled, task=list) for sample in batch]
    assert found == [int(get(sample)[0]) for sample in filled()]


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("kind", ["object", "image"])
def test_what_cannot_be_copied_is_refused_if_it_is_written_over(kind, batched):
    def filled(reuses):
        for number in range(100):
            if not number or not reuses:
                reused = Opaque(0) if kind == "object" else Image.new("L", (2, 2))
            setattr(reused, "value", number) if kind == "object" else reused.paste(number, (0, 0, 2, 2))
            yield {"x": reused}

    def run(reuses):
        source = fd.Stream(lambda: filled(reuses), batched=batched)
        return list(loader(source, 1, task=None if batched else list))

    assert len(run(False)) == 100
    with pytest.raises(RuntimeError, match="already yielded"):
        run(True)


class Reordered(IterableDataset):
    """Each instance has another order, as with an unseeded shuffle."""

    made = itertools.count()

    def __init__(self, how):
        self.order, number = list(range(SIZE)), next(self.made)
        if how == "all":
            random.Random(number).shuffle(self.order)
        elif number % 2:  # as two files that change places around a third
            self.order[:100], self.order[500:] = self.order[500:], self.order[:100]

    def __iter__(self):
        return iter(self.order)


class Stateful(IterableDataset):
    def __init__(self, samples):
        self.samples, self.place = samples, 0

    def __iter__(self):
        while self.place < len(self.samples):
            self.place += 1
            yield self.samples[self.place - 1]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def changed_filter():
    step = 2 + next(Reordered.made) % 2
    return fd.Stream(Counting(3 * SIZE)).filter(lambda number: number % step == 0)


def unseeded_loader():
    return fd.Stream(DataLoader(range(SIZE), 8, sampler=Reordered("all").order), sharded=True)


REORDERED = {
    "shuffled": lambda: Reordered("all"),
    "files swapped": lambda: Reordered("files"),
    "with a state": lambda: Stateful(Reordered("all").order),
    "sampler": unseeded_loader,
    "filter": changed_filter,
}


@pytest.mark.parametrize("steps", [1, 2, 40])
@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("kind", REORDERED)
def test_a_stream_that_comes_back_in_another_order_is_not_resumed(kind, on_error, steps):
    with loader(REORDERED[kind](), on_error=on_error) as stopped:
        list(islice(stopped, steps))
        state = stopped.state_dict()
    other = REORDERED[kind]()
    refused, fresh = (loader(other, on_error=on_error, on_data_change=how) for how in ("raise", "new_epoch"))
    refused.load_state_dict(state)
    with pytest.raises((RuntimeError, fd.DataError), match='on_data_change="new_epoch"'):
        next(iter(refused))
    fresh.load_state_dict(state)
    assert list(fresh) == [] and fresh.epoch == 1


def noisy(number):
    return {"number": number, "noise": random.random()}


class Noisy:
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return {"number": torch.tensor(index + random.random() / 2).double()}


@pytest.mark.parametrize(
    "make",
    [
        lambda: fd.Stream(lambda: ({"__key__": str(n), **noisy(n)} for n in range(SIZE))),
        lambda: fd.Stream(Counting(SIZE)).map(noisy),
        lambda: Stateful(list(map(noisy, range(SIZE)))),
        lambda: fd.Stream(DataLoader(Noisy(), 8), sharded=True),
    ],
    ids=["keys", "map", "state", "sampler"],
)
@pytest.mark.parametrize("steps", [1, 40])
def test_a_stream_that_augments_at_random_resumes_where_its_order_can_be_told(make, steps):
    assert list(map(int, interrupted(make, steps, "number")[1])) == list(range(SIZE))


class Drawing:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 24

    def __getitem__(self, index):
        assert get_worker_info().dataset is self
        return torch.tensor([index, self.rng.random(), random.random(), np.random.rand(), torch.rand(())])


@pytest.mark.timeout(120)
@pytest.mark.parametrize(("sharded", "batch_size"), [(None, 2), (True, 2), (None, None)])
def test_a_dataloaders_workers_draw_the_same_after_a_resume(sharded, batch_size):
    def make():
        return fd.Stream(DataLoader(Drawing(), batch_size, shuffle=True, num_workers=2), sharded=sharded)

    straight, resumed = interrupted(make, 7)
    assert straight == resumed and len(np.unique(straight)) == 24 * 5


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def training_step(self, batch):
        self.seen += batch.tolist()
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("length", [None, SIZE])
def test_a_trainer_goes_on_with_a_fresh_epoch_if_asked(tmp_path, length):
    def fit(checkpoint=None, **options):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer, model = pl.Trainer(accelerator="cpu", **quiet, **options), Model()
        source = fd.Stream(Reordered("all"), length=length)
        data = fd.DataModule(source, batch_size=50, num_workers=0, on_data_change="new_epoch")
        trainer.fit(model, data, ckpt_path=checkpoint)
        return trainer, model

    fit(max_steps=3)[0].save_checkpoint(tmp_path / "stop.ckpt")
    assert sorted(fit(tmp_path / "stop.ckpt", max_epochs=2)[1].seen) == list(range(SIZE))


class Whole(IterableDataset):
    def __init__(self, shuffles=False, asks=False):
        self.shuffles, self.asks = shuffles, asks

    def __iter__(self):
        assert not self.asks or get_worker_info().id >= 0
        return iter(random.sample(range(12), 12) if self.shuffles else range(12))


class SizedWhole(Whole):
    def __len__(self):
        return 12


class Own(DataLoader):
    def __iter__(self):
        return super().__iter__()


UNSPLIT = {
    "plain": lambda: DataLoader(Whole(), 2, num_workers=2),
    "one batch": lambda: DataLoader(Whole(asks=True), 12, num_workers=2),
    "shuffled": lambda: DataLoader(Whole(shuffles=True), 2, num_workers=2),
    "sized and shuffled": lambda: DataLoader(SizedWhole(shuffles=True), 2, num_workers=2),
    "asks in vain": lambda: DataLoader(Whole(asks=True), 2, num_workers=2),
    "started by a function": lambda: DataLoader(Whole(), 2, num_workers=2, worker_init_fn=int),
    "subclass": lambda: Own(Whole(), 2, num_workers=2),
    "datapipe": lambda: DataLoader(IterableWrapper(range(12)).shuffle(), 2, num_workers=2),
    "webdataset": lambda: DataLoader(wds.DataPipeline(Whole(), wds.shuffle(5)), 2, num_workers=2),
}


@pytest.mark.timeout(120)
@pytest.mark.parametrize("kind", UNSPLIT)
def test_workers_that_each_give_the_whole_dataset_are_refused(kind):
    with pytest.raises(ValueError, match="num_workers=1"), loader(UNSPLIT[kind]()) as batches:
        list(batches)


class Share(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        info = get_worker_info()
        return iter(info.dataset.samples[info.id :: info.num_workers])


@pytest.mark.timeout(120)
@pytest.mark.parametrize("samples", [list(range(12)), [0] * 40], ids=["distinct", "constant"])
def test_workers_that_split_their_dataset_are_not(samples):
    assert sorted(values(loader(DataLoader(Share(samples), 2, num_workers=2)))) == samples
    assert values(loader(DataLoader(Whole(), 2, num_workers=1))) == list(range(12))


def test_ranks_that_give_the_same_samples_are_refused():
    def outcomes():
        streams = [
            lambda rank, world_size: range(100),
            lambda rank, world_size: range(rank % 2, 100, 2),  # as with a local rank
            lambda rank, world_size: range(rank, 100, world_size),
            lambda rank, world_size: [0] * 30,
        ]
        found = []
        for stream in streams:
            try:
                found.append(len(values(loader(fd.Stream(stream)))))
            except fd.DataError as error:
                found.append("sharded=False" in str(error) and "refused")
        return found

    first, second, split, constant = zip(*run_ranks(outcomes, 3), strict=True)
    assert first == second == ("refused",) * 3
    assert (sum(split), sum(constant)) == (100, 90)
