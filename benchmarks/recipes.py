"""Well-known training recipes, as their users write them, and the nearest that other libraries have."""

from __future__ import annotations

from typing import Any

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLASSES = 1000
# For each of DINO's views: its side, its share of the area, and the chances of a blur and of solarizing.
DINO_VIEWS = [(224, (0.4, 1), 1, 0), (224, (0.4, 1), 0.1, 0.2), *[(96, (0.05, 0.4), 0.5, 0)] * 8]


def _to_floats() -> list[Any]:
    import torch
    from torchvision.transforms import v2

    return [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]


def torchvision_recipe() -> tuple[Any, Any]:
    """That of ResNet-50's second weights, and its mix. It takes tensors."""
    from torchvision.transforms import v2

    trivial = v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR)
    steps = [
        v2.RandomResizedCrop(176),
        v2.RandomHorizontalFlip(),
        trivial,
        *_to_floats(),
        v2.RandomErasing(0.1),
    ]
    mix = v2.RandomChoice([v2.MixUp(alpha=0.2, num_classes=CLASSES), v2.CutMix(num_classes=CLASSES)])
    return v2.Compose(steps), mix


def deit_recipe() -> tuple[Any, Any]:
    """DeiT's, and its mix. It takes PIL images."""
    from timm.data import Mixup, create_transform

    options = {
        "auto_augment": "rand-m9-mstd0.5-inc1",
        "interpolation": "bicubic",
        "re_prob": 0.25,
        "re_mode": "pixel",
    }
    return create_transform(224, is_training=True, **options), Mixup(0.8, 1.0, num_classes=CLASSES)


def dino_recipes() -> list[Any]:
    """One for each view. They take tensors."""
    from torchvision.transforms import v2

    return [
        v2.Compose(
            [
                v2.RandomResizedCrop(side, scale, interpolation=v2.InterpolationMode.BICUBIC),
                v2.RandomHorizontalFlip(),
                v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
                v2.RandomGrayscale(0.2),
                v2.RandomApply([v2.GaussianBlur(9)], blur),
                v2.RandomSolarize(128, solarize),
                *_to_floats(),
            ]
        )
        for side, scale, blur, solarize in DINO_VIEWS
    ]


def dino_in_albumentations() -> list[Any]:
    import albumentations as A
    import cv2

    return [
        A.Compose(
            [
                A.RandomResizedCrop((side, side), scale, interpolation=cv2.INTER_CUBIC),
                A.HorizontalFlip(),
                A.ColorJitter(0.4, 0.4, 0.2, 0.1, p=0.8),
                A.ToGray(p=0.2),
                A.GaussianBlur((9, 9), (0.1, 2), p=blur),
                A.Solarize(p=solarize),
                A.Normalize(MEAN, STD),
                A.ToTensorV2(),
            ]
        )
        for side, scale, blur, solarize in DINO_VIEWS
    ]


def dino_in_dali(image: Any) -> list[Any]:
    """Inside a pipeline, from the decoded image. Its colour jitter is one matrix, and it cannot solarize."""
    from nvidia.dali import fn, types

    def drawn(least: float, most: float, chance: Any, neutral: float) -> Any:
        return neutral + chance * (fn.random.uniform(range=[least, most]) - neutral)

    views = []
    for side, scale, blur, _ in DINO_VIEWS:
        view = fn.random_resized_crop(image, size=side, random_area=scale, interp_type=types.INTERP_CUBIC)
        jitters, has_color = (fn.random.coin_flip(probability=0.8) for _ in range(2))
        view = fn.color_twist(
            view,
            brightness=drawn(0.6, 1.4, jitters, 1),
            contrast=drawn(0.6, 1.4, jitters, 1),
            saturation=drawn(0.8, 1.2, jitters, 1) * has_color,
            hue=drawn(-36, 36, jitters, 0),
        )
        # A window of one pixel stands for no blur.
        window = 1 + 8 * fn.random.coin_flip(probability=blur)
        view = fn.gaussian_blur(view, sigma=fn.random.uniform(range=[0.1, 2]), window_size=window)
        levels = {"mean": [255 * m for m in MEAN], "std": [255 * s for s in STD]}
        views.append(fn.crop_mirror_normalize(view, mirror=fn.random.coin_flip(), **levels))
    return views


def policy_in_dali(side: int, is_trivial: bool, jpegs: Any, on_gpu: bool = False) -> list[Any]:
    """Inside a pipeline: torchvision's recipe or DeiT's, up to the erasing."""
    from nvidia.dali import fn, types
    from nvidia.dali.auto_aug import rand_augment, trivial_augment

    kernel = types.INTERP_LINEAR if is_trivial else types.INTERP_CUBIC
    image = fn.decoders.image_random_crop(jpegs, device="mixed" if on_gpu else "cpu", random_area=[0.08, 1.0])
    image = fn.resize(image, size=[side, side], interp_type=kernel)
    if is_trivial:
        image = trivial_augment.trivial_augment_wide(image, interp_type=types.INTERP_LINEAR)
    else:  # one operation, which is what timm's two at even odds come to
        image = rand_augment.rand_augment(image, 1, 27, interp_type=types.INTERP_LINEAR)
    levels = {"mean": [255 * m for m in MEAN], "std": [255 * s for s in STD]}
    return [fn.crop_mirror_normalize(image, mirror=fn.random.coin_flip(), **levels)]
