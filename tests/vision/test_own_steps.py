"""A replaced step gets what it always got, and the steps before it stay native."""

import pytest
import torch

import flash_data as fd
from flash_data.codecs import images
from tests.vision.pictures import encode, scene

SAMPLES = [
    {"jpg": fd.EncodedImage(encode(image)), "cls": n, "boxes": boxes, "labels": labels}
    for n, (image, boxes, labels) in enumerate(map(scene, range(7)))
]


def passing_on(task, *steps):
    """A subclass whose steps only call the built-in ones."""
    methods = {step: lambda self, *a, step=step: getattr(task, step)(self, *a) for step in steps}
    return type("Own", (task,), methods)


def batches(task, train, **options):
    return list(fd.Loader(SAMPLES, 4, task=task, train=train, num_workers=0, **options))


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("cache", [None, "memory"])
@pytest.mark.parametrize("steps", [["collate"], ["finish"], ["augment", "collate"]])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (fd.vision.Classification, {"size": 160, "color": True}),
        (fd.vision.Detection, {"size": 160, "keep_ratio": True, "layout": "padded"}),
        (fd.vision.Detection, {"size": None, "max_side": 100}),
    ],
)
def test_a_step_that_only_calls_super_changes_nothing(kind, options, steps, cache, train):
    found = batches(passing_on(kind, *steps)(**options), train, cache=cache)
    torch.testing.assert_close(found, batches(kind(**options), train, cache=cache), atol=1e-3, rtol=0)


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("kind", [fd.vision.Classification, fd.vision.Detection])
def test_an_own_collate_gets_the_same_samples_from_one_native_call(kind, train, monkeypatch):
    stepwise = passing_on(kind, "prepare")(160)
    together, calls, render = kind(160), [], images.render
    stepwise.collate = together.collate = list
    expected = batches(stepwise, train)
    monkeypatch.setattr(images, "render", lambda *a, **k: calls.append(len(a[0])) or render(*a, **k))
    torch.testing.assert_close(batches(together, train), expected, atol=1e-3, rtol=0)
    assert calls == [4, 3]


def test_explain_names_each_step_and_its_place():
    pixels = "native" if images.fast_path() is None else "python"
    task = passing_on(fd.vision.Classification, "collate")(flip=False)
    assert task.explain() == [
        ("decode", pixels),
        ("crop", pixels),
        ("resize", pixels),
        ("collate", "python"),
        ("on_device", "device"),
    ]
    assert fd.Task().explain() == [("decode", pixels), ("collate", "native")]
    assert fd.episodes.Policy(crop=0.9).explain()[1] == ("crop", pixels)
    frames = fd.events.ToFrame((34, 34, 2), n_time_bins=3)
    events = fd.events.Classification(frames, transform=fd.events.Denoise(10), augment_frames=abs)
    assert events.explain()[:3] == [("Denoise", "native"), ("ToFrame", "native"), ("abs", "python")]


@pytest.mark.timeout(120)
@pytest.mark.parametrize("steps", [[], ["collate"]])
@pytest.mark.parametrize("kind", [fd.vision.Classification, fd.vision.Detection])
def test_worker_processes_give_the_same_batches(kind, steps):
    task, samples = passing_on(kind, *steps)(200), SAMPLES * 8
    with fd.Loader(samples, 4, task=task, num_workers=2) as loader:
        found = [images.clone() if step % 3 else images for step, (images, _) in enumerate(loader)]
    expected = [images for images, _ in fd.Loader(samples, 4, task=task, num_workers=0)]
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
