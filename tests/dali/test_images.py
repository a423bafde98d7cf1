"""fd.dali.Images against the native path."""

import io
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import flash_data as fd
from flash_data.loading.loader import engine_of
from flash_data.vision.tasks import layouts
from tests.cli.conftest import write_shard
from tests.support.ranks import run_ranks
from tests.vision.objects import MAPPED, OBJECTS, first_batch

COUNT = 11


def photo(number, mode="RGB", kind="JPEG", **options):
    """Smooth, and different everywhere, so that a wrong crop or flip shows."""
    coarse = np.random.default_rng(number).integers(0, 256, (5, 6, 3), np.uint8)
    image = Image.fromarray(coarse).resize((90 + 13 * number, 120 - 5 * number), Image.Resampling.BICUBIC)
    image.convert(mode).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def sample(number, data=None):
    boxes = [[5, 8, 60, 50], [30, 20, 85, 65]][: number % 3]
    image = fd.EncodedImage(photo(number)) if data is None else data
    return {"image": image, "label": number, "boxes": boxes, "labels": [number] * len(boxes)}


SAMPLES = [sample(number) for number in range(COUNT)]


def assert_alike(ours, native, levels=1.0):
    """Images agree to rounding, and all else exactly."""
    assert type(ours) is type(native)
    if isinstance(native, dict):
        assert list(ours) == list(native)
        ours, native = list(ours.values()), list(native.values())
    if isinstance(native, list | tuple):
        for a, b in zip(ours, native, strict=True):
            assert_alike(a, b, levels)
    elif isinstance(native, torch.Tensor):
        assert (ours.shape, ours.dtype) == (native.shape, native.dtype)
        if native.dtype == torch.uint8:
            assert (ours.cpu().float() - native.cpu()).abs().mean((-3, -2, -1)).max() <= levels
        else:
            assert torch.equal(ours, native)
    else:
        assert ours == native


def both(samples, task, **options):
    sources = fd.dali.Images(samples), samples
    return [list(fd.Loader(source, 4, task=task, **{"device": None} | options)) for source in sources]


TASKS = {
    "classification": lambda: fd.vision.Classification((32, 40), color=True),
    "stretched": lambda: fd.vision.Classification(160, crop=False),
    "torchvision": lambda: fd.vision.Detection(48),
    "own size": lambda: fd.vision.Detection(None),
    "padded": lambda: fd.vision.Detection(48, keep_ratio=True, layout="padded"),
    "detr": lambda: fd.vision.Detection(None, layout="detr"),
    "yolo": lambda: fd.vision.Detection((40, 64), keep_ratio=True, layout="yolo"),
}


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("name", TASKS)
def test_batches_are_the_native_ones(name, train):
    assert_alike(*both(SAMPLES, TASKS[name](), train=train))


def test_dali_does_the_pixel_work(monkeypatch):
    monkeypatch.setattr("flash_data.codecs.images.render", None)
    task = fd.vision.Classification(16, mean=[0.5], std=[0.5])
    images, _ = next(iter(fd.Loader(fd.dali.Images(SAMPLES), 4, task=task, device="cpu")))
    assert images.dtype == torch.float32 and -1 <= images.min() < 0 < images.max() <= 1
    assert "_render" not in vars(task)


def test_every_kind_of_image():
    turned = Image.Exif()
    turned[0x0112] = 6
    files = [
        *(photo(1, mode) for mode in ("L", "CMYK")),
        *(photo(2, mode, "PNG") for mode in ("RGBA", "P", "I;16")),
        *(photo(3, "RGB", kind) for kind in ("WEBP", "GIF")),
        photo(4, progressive=True),
        photo(5) + bytes(500),
        photo(6, exif=turned),
    ]
    pictures = [fd.EncodedImage(memoryview(file)) for file in files]
    pictures += [
        fd.EncodedImage(files[-1], exif=True),
        Image.open(io.BytesIO(files[0])),
        pictures[1].decode(),
    ]
    samples = [sample(number, picture) for number, picture in enumerate(pictures)]
    assert_alike(*both(samples, fd.vision.Classification(32), train=False))
    assert_alike(*both([sample(0, torch.rand(3, 20, 20))], fd.vision.Classification(32), train=False))


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-60], lambda data: data[:300] + data[-2:], lambda data: b"text"],
    ids=["cut below the crop", "cut in the header", "no image"],
)
def test_a_bad_image_is_named_or_skipped_alone(damage):
    samples = [*SAMPLES[:5], sample(5, fd.EncodedImage(damage(photo(5)))), *SAMPLES[6:]]
    task = fd.vision.Classification(16, center_crop=0.2)
    with pytest.raises(fd.DataError, match="sample 5"):
        list(fd.Loader(fd.dali.Images(samples), 4, task=task, train=False))
    assert_alike(*both(samples, task, train=False, on_error="skip"))


def test_what_dali_cannot_decode_goes_through_our_decoder(monkeypatch):
    monkeypatch.setattr("flash_data.dali.images._as_file", lambda picture: np.zeros(100, np.uint8))
    assert_alike(*both(SAMPLES[:3], fd.vision.Classification(16)))


def test_workers_do_not_matter_and_batches_are_kept():
    def run(source, workers):
        with fd.Loader(source, 2, task=fd.vision.Detection(32), num_workers=workers) as loader:
            return list(loader) + list(loader)

    source = fd.dali.Images(SAMPLES)
    expected = run(source, 0)
    assert_alike(run(source, 3), expected, levels=0)
    assert_alike(run(pickle.loads(pickle.dumps(source)), 1), expected, levels=0)
    assert_alike(expected, run(SAMPLES, 0))


def test_the_users_functions_and_the_cache_are_honoured():
    def inverted(sample):
        return {**sample, "image": 255 - sample["image"]}

    class Doubling(fd.vision.Classification):
        def on_device(self, batch):
            return batch[0], 2 * batch[1]

    assert_alike(*both(SAMPLES, Doubling(16), augment=inverted, cache="memory", device="cpu", num_workers=0))


def test_what_dali_cannot_follow_is_refused_by_name():
    class Noisy(fd.vision.Detection):
        def augment(self, sample, rng):
            return sample

    source = fd.dali.Images(SAMPLES)
    for task, message in [
        (Noisy(), "Noisy has its own augment"),
        (None, "default"),
        (list, "collate function"),
    ]:
        with pytest.raises(TypeError, match=message):
            fd.Loader(source, task=task)
    with pytest.raises(ValueError, match="worker processes"):
        fd.Loader(source, task=fd.vision.Detection(), executor="process")


def test_uneven_shards_on_two_ranks_and_resume(tmp_path):
    for name, numbers in (("a", range(9)), ("b", range(9, COUNT))):
        write_shard(tmp_path / f"{name}.tar", {n: {"jpg": photo(n), "cls": b"%d" % n} for n in numbers})

    def rank():
        def loader():
            return fd.Loader(fd.dali.Images(tmp_path / "*.tar"), 2, task=fd.vision.Classification(8))

        first, second = loader(), loader()
        batches = iter(first)
        head = next(batches)
        second.load_state_dict(first.state_dict())
        rest = list(batches)
        assert_alike(list(second), rest, levels=0)
        return [labels.tolist() for _, labels in (head, *rest)]

    ranks = run_ranks(rank, 2)
    assert list(map(len, ranks)) == [3, 3]
    assert sorted(label for batches in ranks for batch in batches for label in batch) == list(range(COUNT))


@pytest.mark.gpu
@pytest.mark.parametrize("name", TASKS)
def test_nvjpeg_and_gpu_operators_give_the_native_batches(name):
    task = TASKS[name]()
    task.on_device = lambda batch: batch
    ours, native = both(SAMPLES, task, device="cuda")
    assert_alike(ours, native, levels=2)
    loader = fd.Loader(fd.dali.Images(SAMPLES), 4, task=task, device="cuda")
    plan = engine_of(loader).plan
    made = plan.layout(plan.through_ops(SAMPLES[:2], np.arange(2, dtype=np.uint64)))
    assert layouts.images_of(made)[0].is_cuda


def test_a_checkpoint_of_the_native_path_resumes_through_dali():
    native = fd.Loader(SAMPLES, 4, task=fd.vision.Detection(32))
    batches = iter(native)
    next(batches)
    ours = fd.Loader(fd.dali.Images(SAMPLES), 4, task=fd.vision.Detection(32))
    ours.load_state_dict(native.state_dict())
    assert_alike(list(ours), list(batches))


@pytest.mark.parametrize("kind", [fd.vision.Detection, fd.vision.Segmentation])
def test_recipes_that_only_move_pixels(kind):
    samples = OBJECTS if kind is fd.vision.Detection else MAPPED
    flips = [v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()]
    for recipe in (None, [v2.RandomCrop(120), *flips, fd.vision.Letterbox((90, 140), fill=50)]):
        native, through_dali = (
            first_batch(source, kind(96, recipe=recipe)) for source in (samples, fd.dali.Images(samples))
        )
        assert (native[0] - through_dali[0]).abs().mean() < 1 / 255
        torch.testing.assert_close(native[1], through_dali[1])


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (fd.vision.During(fd.vision.Mosaic(32), start=5), "Mosaic"),
        (v2.RandomApply([v2.RandomPhotometricDistort()]), "RandomApply"),
        (v2.Resize(32, v2.InterpolationMode.BICUBIC), "Resize"),
    ],
)
def test_other_steps_are_refused_by_name(step, name):
    with pytest.raises(TypeError, match=f"DALI cannot run {name}:"):
        fd.Loader(fd.dali.Images(OBJECTS), task=fd.vision.Detection(recipe=[v2.RandomHorizontalFlip(), step]))
