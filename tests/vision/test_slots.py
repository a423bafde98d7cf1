"""Each library's objects work wherever a transform is taken, with any Task or none."""

import functools

import albumentations as A
import pytest
import timm.data
import torch
from timm.data import create_transform
from torchvision import transforms as v1
from torchvision.transforms import v2

import flash_data as fd
from flash_data.vision import Classification, Views
from tests.vision.pictures import encode, photo

TRANSFORMS = {
    "v1": v1.Compose([v1.RandomResizedCrop(16), v1.RandAugment(), v1.ToTensor()]),
    "v1 without conversion": v1.RandomResizedCrop(16),
    "v2": v2.Compose([v2.ToImage(), v2.RandomResizedCrop(16), v2.ToDtype(torch.float32, True)]),
    "timm": create_transform(16, is_training=True, auto_augment="rand-m9", re_prob=0.5),
    "timm's evaluation": create_transform(16),
    "albumentations": A.Compose([A.RandomResizedCrop((16, 16)), A.Normalize(), A.ToTensorV2()]),
}
TASKS = {
    "none": None,
    "own": type("Own", (fd.Task,), {"finish": lambda self, sample: sample})(),
    "collate": lambda samples: torch.utils.data.default_collate(v2.PILToTensor()(samples)),
    "Classification": Classification(None, crop=False),
    "Views": Views([v2.RandomHorizontalFlip()]),
}
PHOTO = photo(40, 30)
SAMPLES = {
    "shard": {"jpg": fd.EncodedImage(encode(PHOTO)), "cls": 3},
    "PIL pair": (PHOTO, 3),
    "tensor pair": (v2.functional.pil_to_tensor(PHOTO), 3),
}


def images_of(batch):
    if isinstance(batch, dict):
        return batch["views"][0] if "views" in batch else batch["jpg"]
    return batch[0]


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("task", TASKS)
def test_every_slot(name, task):
    for form, sample in SAMPLES.items():
        transform, samples = TRANSFORMS[name], [sample] * 2
        slots = {
            "map": {"train": fd.as_source(samples).map(transform)},
            "transform": {"transform": transform},
            "augment": {"augment": transform},
        }
        if task == "Classification":
            slots["recipe"] = {"task": Classification(recipe=transform)}
        for slot, options in slots.items():
            data = fd.DataModule(**{"train": samples, "task": TASKS[task], "num_workers": 0} | options)
            assert images_of(next(iter(data.train_dataloader()))).shape == (2, 3, 16, 16), (form, slot)


def test_a_partial_function_is_not_taken_for_one_of_timms_steps():
    assert timm.data.auto_augment.partial is functools.partial
    image = fd.EncodedImage(b"not decoded")
    mapped = fd.as_source([{"image": image}]).map(functools.partial(dict, more=1))
    assert mapped[0] == {"image": image, "more": 1}
