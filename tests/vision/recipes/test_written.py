"""A step that runs as written gives what it gives in torchvision's Compose."""

from unittest import mock

import albumentations as A
import numpy as np
import pytest
import torch
import torchvision
from PIL import Image, ImageOps
from torchvision import transforms as v1
from torchvision.transforms import v2

import flash_data as fd
from flash_data.vision import Classification, Detection, During, Views
from tests.vision.pictures import encode, photo

PHOTO = photo(24, 16)
FLOATS = v2.ToDtype(torch.float32, scale=True)
RECIPES = {
    "NumPy before ToImage": [lambda image: np.array(image)[..., ::-1].copy(), v2.ToImage(), FLOATS],
    "NumPy before ToTensor": [lambda image: np.array(image)[:8].copy(), v1.ToTensor()],
    "PIL between native steps": [v2.CenterCrop(12), ImageOps.mirror, v2.Pad(2), v2.PILToTensor(), FLOATS],
    "a tensor after ToImage": [v2.ToImage(), lambda image: image.flip(0), FLOATS],
    "floats after ToTensor": [v1.ToTensor(), lambda image: image * 2 - 1],
    "the functional to_tensor": [v1.CenterCrop(12), v1.functional.to_tensor, v1.Normalize([0.1], [0.3])],
    "PIL again": [v2.PILToTensor(), v2.ToPILImage(), ImageOps.flip, v1.ToTensor()],
    "one channel by a function": [
        lambda image: image.convert("L"),
        v1.ToTensor(),
        v1.Normalize([0.1], [0.3]),
    ],
    "one channel after Normalize": [v1.ToTensor(), v1.Normalize([0.1], [0.3]), v1.Grayscale(1)],
    "one channel by Grayscale": [v1.Grayscale(1), v1.ToTensor()],
    "a fourth channel": [v1.ToTensor(), lambda image: torch.cat([image, image[:1]])],
}
FORMS = {"PIL": PHOTO, "file": fd.EncodedImage(encode(PHOTO, "PNG")), "array": np.array(PHOTO)}


def batches(task, images, **options):
    samples = [{"image": image, "label": 0} for image in images]
    with fd.Loader(samples, len(samples), task=task, shuffle=False, num_workers=0, **options) as loader:
        return list(loader)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("version", [torchvision.__version__, "0.99.0"])
def test_it_equals_compose(name, version):
    wanted = v1.Compose(RECIPES[name])(PHOTO)
    with mock.patch.object(torchvision, "__version__", version):
        for form, image in FORMS.items():
            for cache in (None, "memory"):
                ((images, _),) = batches(
                    Classification(recipe=RECIPES[name]), [image], device="cpu", cache=cache
                )
                torch.testing.assert_close(images[0], wanted, atol=1.01 / 255, rtol=0, msg=f"{form}, {cache}")
        ((views,),) = (batch["views"] for batch in batches(Views([RECIPES[name]]), [PHOTO], device="cpu"))
        torch.testing.assert_close(views[0], wanted, atol=1.01 / 255, rtol=0)


def test_a_function_is_called_once_and_its_form_is_named():
    calls = []

    def grey(image):
        calls.append(type(image))
        return image.convert("L")

    with pytest.raises(TypeError, match=r"given a tensor.*PILToTensor"):
        batches(Classification(recipe=[grey]), [FORMS["file"]])
    assert calls == [torch.Tensor]


@pytest.mark.parametrize("mean", [None, [0.5]])
def test_an_images_numbers_do_not_depend_on_its_mates(mean):
    task = Classification(recipe=[v2.ToImage(), lambda image: image / 255 * 1.4 - 0.2], mean=mean, std=mean)
    for level in (0, 128, 255):
        greys = [np.full((8, 8, 3), value, np.uint8) for value in (128, level)]
        ((images, _),) = batches(task, greys, device="cpu")
        own = 128 / 255 * 1.4 - 0.2
        assert float(images[0].mean()) == pytest.approx((own - 0.5) / 0.5 if mean else own, abs=1e-5)


def test_evaluation_follows_a_scale_inside_a_choice_and_asks_for_one_in_a_function():
    normalised = v2.Compose([v1.ToTensor(), v2.Normalize([0.5], [0.5])])
    task = Classification(recipe=v2.RandomChoice([normalised, v2.Compose([v2.RandomInvert(0), normalised])]))
    for train in (True, False):
        ((images, _),) = batches(task, [PHOTO], device="cpu", train=train)
        torch.testing.assert_close(images[0], normalised(PHOTO))
    with pytest.raises(ValueError, match="different scales"):
        Classification(recipe=v2.RandomChoice([normalised, v1.ToTensor()]))
    steps = [lambda image: np.array(image, np.float32) / 127.5 - 1, v2.ToImage(), v2.RandomResizedCrop(8)]
    with pytest.raises(ValueError, match="eval_recipe"):
        batches(Classification(recipe=steps), [PHOTO], device="cpu", train=False)


@pytest.mark.parametrize("white", [1.0, 255.0, 10000.0])
def test_evaluation_takes_a_sources_floats_as_training_does(white):
    image = np.full((8, 8, 3), 0.75 * white, np.float32)
    by_torchvision = [v2.ToImage(), v2.ToDtype(torch.float32), v2.Normalize([white / 2], [white / 4])]
    for recipe in (A.Compose([A.Normalize(0.5, 0.25, max_pixel_value=white)]), by_torchvision):
        for train in (True, False):
            ((images, _),) = batches(Classification(recipe=recipe), [image], device="cpu", train=train)
            assert float(images.mean()) == pytest.approx(1, abs=1e-4)


def test_first_transforms_in_a_row_get_the_image_alone():
    steps = [
        v1.GaussianBlur(101, 1.0),
        v1.RandomInvert(1),
        v1.ToTensor(),
        v1.Normalize(0.1, 1),
        v1.RandomGrayscale(0),
    ]
    image = photo(120, 110)
    sample = {"image": image, "boxes": [[1, 2, 9, 8]], "labels": [1]}
    ((images, targets),) = fd.Loader([sample], task=Detection(recipe=steps), device="cpu", num_workers=0)
    assert targets[0]["boxes"].tolist() == [[1, 2, 9, 8]]
    torch.testing.assert_close(images[0], v1.Compose(steps)(image), atol=1.01 / 255, rtol=0)


def test_any_normalize_replaces_detrs_own():
    task = Detection(layout="detr", recipe=[FLOATS, v2.Normalize([0], [1])])
    sample = {"image": np.full((8, 8, 3), 255, np.uint8), "boxes": [], "labels": []}
    (batch,) = fd.Loader([sample], task=task, train=False, device="cpu", num_workers=0)
    assert batch["pixel_values"].max() == 1


def test_a_function_that_takes_a_tensor_for_a_pil_image_is_refused():
    task = Classification(recipe=[lambda image: torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255])
    assert batches(task, [PHOTO], device="cpu")[0][0].shape == (1, 3, 16, 24)
    with pytest.raises(TypeError, match="PILToTensor"):
        batches(task, [FORMS["file"]], device="cpu")


def test_floats_are_not_normalised_twice():
    steps = [v2.ToImage(), lambda image: (image / 255 - 0.45) / 0.22]
    with pytest.raises(ValueError, match="leave out mean="):
        batches(Classification(recipe=steps, mean=[0.45], std=[0.22]), [PHOTO], device="cpu")


def test_nothing_is_read_back_from_the_device():
    samples = [
        {"image": Image.new("RGB", (32, 20 + n)), "boxes": [[1, 1, 9, 9]], "labels": [1]} for n in range(4)
    ]
    task = Detection(recipe=[v2.ToImage(), FLOATS, v2.GaussianNoise()], mean=[0.5], std=[0.5])
    ((images, _),) = fd.Loader(samples, 4, task=task, num_workers=0, device="meta")
    assert all(image.is_meta for image in images)


def test_a_step_that_gives_no_image_is_never_skipped_as_bad_data():
    task = Classification(eval_recipe=lambda image: {"pixel_values": [image]})
    with pytest.raises(TypeError, match="gave a dict"):
        batches(task, [PHOTO], train=False, on_error="skip")


@pytest.mark.parametrize("version", [torchvision.__version__, "0.99.0"])
@pytest.mark.parametrize("device", ["cpu", None])
def test_an_idle_mix_is_idle_whoever_calls_on_device(version, device):
    samples = [(PHOTO, number) for number in range(4)]
    with mock.patch.object(torchvision, "__version__", version):
        task = Classification(8, mix=During(v2.MixUp(alpha=5.0, num_classes=4), stop=1))
        with fd.Loader(samples, 4, task=task, device=device, num_workers=0) as loader:
            for epoch in range(2):
                (batch,) = loader
                labels = (batch if device else loader.task.on_device(batch))[1]
                assert labels.shape == (4, 4) and (labels.max() == 1) == (epoch == 1)


def test_a_during_that_own_code_hides_is_refused():
    hidden = During(v2.RandomHorizontalFlip(1), stop=1)
    with pytest.raises(TypeError, match="does not know the epoch"):
        batches(Classification(recipe=[v2.ToImage(), lambda image: hidden(image)]), [PHOTO])


@pytest.mark.parametrize("label", [0.4, -1, 2, np.float32(0.5), torch.tensor(1.5)])
def test_a_mix_refuses_a_label_that_is_no_class(label):
    with pytest.raises(fd.DataError, match="classes"):
        list(
            fd.Loader(
                [(PHOTO, label)] * 2, 2, task=Classification(8, mix=v2.MixUp(num_classes=2)), device="cpu"
            )
        )
