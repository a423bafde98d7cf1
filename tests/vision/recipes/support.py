"""Runs a recipe through our loader, and as its own library does."""

import random

import numpy as np
import torch
from torchvision.transforms import v2

import flash_data as fd
from tests.vision.pictures import photo

PHOTO = photo(67, 53, 1)
# The steps before and after one under test, with which it is given a PIL image, a uint8 tensor or floats.
FORMS = {
    "pil": ([], [v2.PILToTensor()]),
    "tensor": ([v2.PILToTensor()], []),
    "float": ([v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True)], []),
}


def in_form(form, *steps):
    before, after = FORMS[form]
    return [*before, *steps, *after]


def batches(task, samples, batch_size=None, **options):
    options = {"num_workers": 0, "shuffle": False, "device": "cpu"} | options
    with fd.Loader(samples, batch_size or len(samples), task=task, **options) as loader:
        return list(loader)


def python_steps(task):
    return [name for name, place in task.explain() if place == "python"]


def ours(steps, image=PHOTO, count=1, *, natively=True):
    """[count, C, H, W], on the scale from 0 to 1 unless the steps normalise."""
    task = fd.vision.Classification(recipe=steps)
    assert not natively or not python_steps(task)
    return batches(task, [(image, 0)] * count)[0][0]


def theirs(steps, image=PHOTO, count=1):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    results = []
    for _ in range(count):
        result = image
        for step in steps:
            result = step(result)
        results.append(result / 255 if result.dtype == torch.uint8 else result)
    return torch.stack(results)


def levels_apart(first, second):
    assert first.shape == second.shape
    return float((first - second).abs().mean()) * 255
