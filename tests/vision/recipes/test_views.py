import pytest
import torch
from PIL import ImageOps
from torchvision import transforms as v1
from torchvision.transforms import v2

import flash_data as fd
from flash_data.codecs import images
from flash_data.vision import Classification, Views
from tests.vision.pictures import encode, photo
from tests.vision.recipes.support import batches, levels_apart, theirs

PHOTOS = [photo(90, 70, seed) for seed in range(3)]
SAMPLES = [{"jpg": fd.EncodedImage(encode(p, quality=95)), "txt": f"photo {n}"} for n, p in enumerate(PHOTOS)]
LOCAL = v1.Compose([v1.RandomResizedCrop(16), v1.ColorJitter(0.4), v1.ToTensor(), v1.Normalize([0.5], [0.5])])
OWN_STEP = [v1.Resize((20, 24)), ImageOps.invert, v1.CenterCrop(12), v1.ToTensor()]


class OwnCollate(Views):
    def collate(self, samples):
        return super().collate(samples)


class OwnAugment(Views):
    def augment(self, sample, rng):
        return super().augment(sample, rng)


def test_each_view_is_its_recipes():
    recipes = [
        [v1.CenterCrop(30), v1.ToTensor()],
        OWN_STEP,
        [ImageOps.mirror, v1.Resize((9, 9)), v1.ToTensor()],
    ]
    batch = batches(Views(recipes, keep=["txt"]), SAMPLES)[0]
    assert list(batch) == ["views", "txt"] and batch["txt"] == ["photo 0", "photo 1", "photo 2"]
    for view, recipe in zip(batch["views"], recipes, strict=True):
        decoded = [v1.ToPILImage()(sample["jpg"].decode()) for sample in SAMPLES]
        assert levels_apart(view, torch.cat([theirs(recipe, image) for image in decoded])) < 1


@pytest.mark.parametrize("task", [Views([LOCAL, OWN_STEP, LOCAL]), Classification(recipe=LOCAL, repeats=3)])
def test_each_file_is_decoded_once(task, monkeypatch):
    files, render = [], images.render

    def noting(pictures, *args, **kwargs):
        files.extend(picture for picture in pictures if isinstance(picture, bytes))
        render(pictures, *args, **kwargs)

    monkeypatch.setattr(images, "render", noting)
    batches(task, [{**sample, "cls": 0} for sample in SAMPLES])
    assert files == [sample["jpg"].data for sample in SAMPLES]


@pytest.mark.parametrize("train", [True, False])
def test_one_recipe_twice_gives_two_draws_on_every_path(train):
    first, second = batches(Views([LOCAL] * 2), SAMPLES, train=train)[0]["views"]
    assert first.shape == (3, 3, 16, 16) and first.min() < 0 and levels_apart(first, second) > 10
    for kind, options in ((OwnCollate, {}), (OwnAugment, {}), (Views, {"cache": "memory"})):
        batch = batches(kind([LOCAL] * 2, keep="txt"), SAMPLES, train=train, **options)[0]
        assert levels_apart(batch["views"][1], second) < 0.5 and len(batch["txt"]) == 3


def test_evaluation_has_its_own_views_on_trainings_scale():
    task = Views([LOCAL] * 2, eval_recipes=[v2.Resize((8, 8))])
    (view,) = batches(task, [{"image": torch.zeros(3, 9, 9, dtype=torch.uint8)}], train=False)[0]["views"]
    assert view.shape == (1, 3, 8, 8) and (view == -1).all()
    assert ("view 1: ColorJitter", "native") in task.explain()


def test_the_preview_shows_every_view():
    datamodule = fd.DataModule(SAMPLES, task=Views([LOCAL] * 2), num_workers=0)
    fewer = fd.DataModule(SAMPLES, task=Views([LOCAL]), num_workers=0)
    (width, height), (other_width, other_height) = datamodule.show_batch().size, fewer.show_batch().size
    assert width * height > other_width * other_height


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="a list with a recipe for each view"):
        Views(LOCAL)
    with pytest.raises(fd.DataError, match="no 'caption' to keep"):
        batches(Views([LOCAL], keep=["caption"]), SAMPLES)
    with pytest.raises(ValueError, match="cannot be stacked"):
        batches(Views([[]]), [{"image": PHOTOS[0]}, {"image": photo(9, 9, 0)}])
