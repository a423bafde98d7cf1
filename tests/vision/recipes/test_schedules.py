"""Changes from epoch to epoch reach any workers, and resume exactly."""

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from timm.data import Mixup, create_transform
from torchvision.transforms import v2

import flash_data as fd
from flash_data.vision import Classification, During
from tests.vision.pictures import photo
from tests.vision.recipes.support import batches, python_steps

PHOTOS = [{"image": photo(40, 30, n), "label": n % 3} for n in range(8)]
BLACK = [{"image": torch.zeros(3, 8, 8, dtype=torch.uint8), "label": 0}] * 4
WORKERS = [
    {"num_workers": 0},
    {"num_workers": 2, "executor": "thread"},
    {"num_workers": 2, "executor": "process"},
]


class Unsized(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


class Model(pl.LightningModule):
    def __init__(self, task_at, at_epoch_start=lambda epoch: None):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []
        self.task_at, self.at_epoch_start = task_at, at_epoch_start

    def configure_task(self, stage):
        return self.task_at(self.current_epoch)

    def on_train_epoch_start(self):
        self.at_epoch_start(self.current_epoch)

    def training_step(self, batch):
        self.seen.append(batch)
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(model, samples, folder=None, resume=None, **options):
    saving = folder and [ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1)]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(max_epochs=3, callbacks=saving, enable_checkpointing=bool(folder), **quiet)
    trainer.fit(model, fd.DataModule(samples, batch_size=4, **options), ckpt_path=resume)
    return model.seen


def brightness(seen):
    return [float(images.mean()) for images, _ in seen]


@pytest.mark.parametrize("workers", WORKERS)
def test_during_in_a_recipe_and_as_the_augment(workers):
    step = During(v2.RandomInvert(1), 1, 2)
    assert brightness(fit(Model(lambda _: Classification(recipe=step)), BLACK, **workers)) == [0, 1, 0]
    assert brightness(fit(Model(lambda _: Classification(8)), BLACK, augment=step, **workers)) == [0, 1, 0]
    nested = Classification(recipe=v2.RandomApply([During(lambda image: 255 - image, stop=1)], 1))
    assert brightness(fit(Model(lambda _: nested), BLACK, **workers)) == [1, 0, 0]


@pytest.mark.parametrize("samples", [BLACK, Unsized(BLACK)], ids=["sized", "unsized"])
@pytest.mark.parametrize("workers", WORKERS)
def test_a_change_at_an_epochs_start_reaches_the_workers(workers, samples):
    invert = v2.RandomInvert(0)
    task = Classification(recipe=invert)
    model = Model(lambda _: task, lambda epoch: setattr(invert, "p", epoch != 1))
    assert brightness(fit(model, samples, **workers)) == [1, 0, 1]

    task = Classification(4)
    model = Model(lambda _: task, lambda epoch: setattr(task, "size", (5 + epoch,) * 2))
    assert [images.shape[-1] for images, _ in fit(model, samples, **workers)] == [5, 6, 7]


def progressive(epoch):
    deit = create_transform(
        16 + 8 * epoch, True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.5, re_mode="pixel"
    )
    recipe = [During(v2.RandomInvert(), stop=2), lambda image: image.rotate(int(torch.randint(90, ()))), deit]
    return Classification(recipe=recipe, mix=During(Mixup(0.8, 1.0, num_classes=3), start=1), repeats=2)


def assert_same(first, second):
    assert len(first) == len(second)
    assert all(a[0].equal(b[0]) and a[1].equal(b[1]) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("samples", [PHOTOS, Unsized(PHOTOS)], ids=["sized", "unsized"])
def test_progressive_resizing_resumes_exactly_with_other_workers(samples, tmp_path):
    unbroken = fit(Model(progressive), samples, tmp_path, num_workers=0)
    assert [tuple(images.shape[::3]) for images, _ in unbroken] == [(8, 16)] * 2 + [(8, 24)] * 2 + [
        (8, 32)
    ] * 2
    for step in (2, 3):
        resumed = fit(Model(progressive), samples, resume=tmp_path / f"step={step}.ckpt", num_workers=2)
        assert_same(resumed, unbroken[step:])


def test_a_native_recipe_gives_the_same_batches_on_any_workers():
    deit = create_transform(24, True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.5, re_mode="pixel")
    task = Classification(recipe=deit, mix=Mixup(0.8, 1.0, num_classes=3))
    assert not python_steps(task)
    first, *others = (batches(task, PHOTOS, 3, **workers) for workers in WORKERS)
    for other in others:
        assert_same(first, other)


def test_a_cache_outlasts_a_change_of_size():
    loads = []

    class Counting(torch.utils.data.Dataset):
        def __len__(self):
            return len(PHOTOS)

        def __getitem__(self, index):
            loads.append(index)
            return PHOTOS[index]

    def count_loads(task_at):
        loads.clear()
        fit(Model(task_at), Counting(), cache="memory", cache_key="photos", num_workers=0)
        return len(loads)

    once = count_loads(lambda _: Classification(8))
    assert count_loads(lambda epoch: Classification(8 + epoch)) == once
    assert count_loads(lambda epoch: Classification(8, max_side=20 + epoch)) == 3 * once


def test_epochs_in_the_wrong_order_are_refused():
    with pytest.raises(ValueError, match="start <= stop"):
        During(v2.RandomInvert(), 3, 2)
