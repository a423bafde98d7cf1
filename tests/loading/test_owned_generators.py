"""Generators that users' objects own draw anew for each sample and epoch, whoever makes the batch."""

import functools
import random

import albumentations as A
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset

import flash_data as fd
from flash_data.support.seeding import reachable

SIZE = 12
RAMP = np.arange(1 << 20, dtype=np.float32).reshape(1024, 1024, 1)


def cropper(**options):
    compose = A.Compose([A.RandomCrop(1, 1)], **options)
    return lambda: compose(image=RAMP)["image"].item()


def torch_draws():
    generator = torch.Generator().manual_seed(1)
    return lambda: torch.rand(1, generator=generator, dtype=torch.float64).item()


KINDS = {
    "albumentations": cropper,
    "seeded albumentations": lambda: cropper(seed=1),
    "python": lambda: random.Random(1).random,
    "numpy": lambda: np.random.default_rng(1).random,
    "unseeded numpy": lambda: np.random.default_rng().random,
    "old numpy": lambda: np.random.RandomState(1).rand,
    "old numpy on Philox": lambda: np.random.RandomState(np.random.Philox(1)).rand,
    "old numpy's normals on Philox": lambda: np.random.RandomState(np.random.Philox(1)).randn,
    "torch": torch_draws,
}


class Draws:
    def __init__(self, draw, size=SIZE):
        self.steps, self.size = {"train": [draw]}, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.steps["train"][0]()


class Lazy(Draws):
    def __getitem__(self, index):
        if not hasattr(self, "draw"):
            self.draw = self.steps["train"][0]()
        return self.draw()


class Slotted:
    __slots__ = ("draw",)

    def __call__(self, _):
        return self.draw()


def in_slots(draw):
    step = Slotted()
    step.draw = draw
    return {"source": fd.as_source(range(SIZE)).map(step)}


def in_a_class(draw):
    class Drawing(fd.Task):
        shared = staticmethod(draw)

        def finish(self, sample):
            return self.shared()

    return {"source": range(SIZE), "task": Drawing()}


def in_a_global(draw):
    scope = {"__name__": "script", "DRAW": draw}
    exec("def helper(): return DRAW()\ndef step(_): return [helper() for _ in 'a'][0]", scope)
    return {"source": fd.Stream(lambda: iter(range(SIZE))).map(scope["step"])}


PLACES = {
    "attribute": lambda make: {"source": Draws(make())},
    "made on first use": lambda make: {"source": Lazy(make)},
    "many datasets": lambda make: {"source": ConcatDataset([Draws(make(), n < SIZE) for n in range(70)])},
    "slots": lambda make: in_slots(make()),
    "class": lambda make: in_a_class(make()),
    "global": lambda make: in_a_global(make()),
    "augment": lambda make: {"source": range(SIZE), "augment": functools.partial(lambda f, _: f(), make())},
    "collate": lambda make: {"source": range(SIZE), "task": (lambda f: lambda xs: [f() for _ in xs])(make())},
}


def epochs_of(loader, count=2):
    with loader:
        return [[float(draw) for batch in loader for draw in batch] for _ in range(count)]


@pytest.mark.parametrize(
    ("kind", "place"),
    [(k, p) for k in KINDS for p in PLACES if p == "attribute" or k in ("albumentations", "numpy")],
)
def test_no_draw_repeats_and_workers_change_nothing(kind, place):
    def loader(workers):
        return fd.Loader(batch_size=3, num_workers=workers, device="cpu", **PLACES[place](KINDS[kind]))

    first, second = epochs_of(loader(2))
    assert len(set(first + second)) == 2 * SIZE
    assert epochs_of(loader(0)) == [first, second]


def test_a_generator_that_the_model_shares_is_left_as_it_was():
    rng = np.random.default_rng(1)
    epochs_of(fd.Loader(Draws(rng.random), 3, num_workers=0))
    assert rng.random() == np.random.default_rng(1).random()


def test_a_stream_keeps_its_own_generator_though_its_map_reaches_it():
    class Noise(IterableDataset):
        def __iter__(self):
            self.rng = random.Random(1)
            return (self.rng.random() for _ in range(3000))

        def keep(self, sample):
            return sample

    noise = Noise()
    assert epochs_of(fd.Loader(fd.Stream(noise).map(noise.keep), 4, num_workers=0), 1) == [list(Noise())]


@pytest.mark.parametrize("kind", KINDS)
def test_the_workers_of_a_dataloader_draw_anew(kind):
    first, second = epochs_of(fd.Loader(DataLoader(Draws(KINDS[kind]()), 3, num_workers=2)))
    assert len(set(first + second)) == 2 * SIZE


def test_an_iterable_dataset_in_a_dataloader_is_augmented_anew_and_keeps_its_shared_order():
    class Shuffled(IterableDataset):
        def __init__(self):
            self.order, self.crop = random.Random(1), cropper()

        def __iter__(self):
            mine = self.order.sample(range(SIZE), SIZE)[torch.utils.data.get_worker_info().id :: 2]
            return ((number, self.crop()) for number in mine)

    with fd.Loader(DataLoader(Shuffled(), 3, num_workers=2)) as loader:
        batches = [*loader, *loader]
    assert sorted(torch.cat([numbers for numbers, _ in batches]).tolist()) == sorted([*range(SIZE)] * 2)
    assert len(set(torch.cat([draws for _, draws in batches]).tolist())) == 2 * SIZE


@pytest.mark.parametrize("draw", ["random", "standard_normal"])
def test_numpys_global_generator_may_use_another_algorithm(draw):
    def drawn():
        return torch.cat(list(fd.Loader(Draws(lambda: getattr(np.random, draw)(), 11), 4, num_workers=0)))

    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(1))
    try:
        first = drawn()
        assert getattr(np.random, draw)() == getattr(np.random.RandomState(np.random.PCG64(1)), draw)()
        assert torch.equal(first, drawn()) and len(first.unique()) == 11
    finally:
        np.random.set_bit_generator(usual)


def test_an_assert_in_a_test_does_not_lead_the_search_into_pytest():
    def checked(sample):
        assert sample == 1

    assert not reachable((checked,), lambda value: isinstance(value, pytest.Config))
