"""A model learns as well from the translated recipe as from the original."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits
from timm.data import Mixup, create_transform
from torch import nn
from torch.utils.data import DataLoader

import flash_data as fd
from tests.vision.recipes.support import python_steps

EPOCHS, BATCH, SEEDS = 12, 64, 6


def digits():
    data = load_digits()
    levels = (data.images * 255 / 16).astype(np.uint8)
    images = [Image.fromarray(image).resize((32, 32), Image.BILINEAR).convert("RGB") for image in levels]
    samples = list(zip(images, data.target.tolist(), strict=True))
    return samples[:1280], samples[1280:]


def accuracy(batches, held_out, seed):
    torch.manual_seed(seed)
    layers = [(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in ((3, 24), (24, 48))]
    model = nn.Sequential(*layers[0], *layers[1], nn.Flatten(), nn.Linear(48 * 36, 10))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, EPOCHS * len(batches))
    for _ in range(EPOCHS):
        for images, labels in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step(), schedule.step()
    images, labels = next(iter(held_out))
    return float((model.eval()(images).argmax(1) == labels).float().mean())


@pytest.mark.slow
def test_digits_with_deits_recipe():
    train, test = digits()
    options = {"scale": (0.6, 1), "hflip": 0, "auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25}
    recipe, eval_recipe = create_transform(24, True, **options), create_transform(24)
    mix = Mixup(0.8, 1.0, num_classes=10)
    task = fd.vision.Classification(recipe=recipe, eval_recipe=eval_recipe, mix=mix)
    assert not python_steps(task)

    def as_written(transform, samples):
        return torch.utils.data.default_collate([(transform(image), label) for image, label in samples])

    ours, theirs = [], []
    for seed in range(SEEDS):
        settings = {"task": task, "device": "cpu", "num_workers": 0, "seed": seed}
        held_out = fd.Loader(test, len(test), train=False, **settings)
        ours.append(accuracy(fd.Loader(train, BATCH, **settings), held_out, seed))
        np.random.seed(seed), random.seed(seed)
        loader = DataLoader(train, BATCH, True, collate_fn=lambda some: mix(*as_written(recipe, some)))
        theirs.append(accuracy(loader, [as_written(eval_recipe, test)], seed))
    print(*(f"{np.mean(side):.2%} ± {np.std(side):.2%}" for side in (ours, theirs)), sep=" against ")
    assert min(np.mean(ours), np.mean(theirs)) > 0.85
    assert abs(np.mean(ours) - np.mean(theirs)) < 0.015
