"""Absurd labels get a DataError, in a process that has little memory to spare."""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import flash_data as fd
from flash_data.vision import Coco, Detection, Voc, Yolo
from tests.support.shards import write_samples
from tests.vision.pictures import encode, photo
from tests.vision.test_annotated_sources import BOX, NAMES, XML, voc, write, yolo

JPEG = encode(photo(640, 480))
RING, POINTS = [1, 1, 30, 1, 30, 30], [5, 5, 2, 9, 9, 2]
GOOD = {
    "boxes": [[1, 1, 30, 30]],
    "labels": [1],
    "masks": [[RING]],
    "keypoints": [POINTS],
    "flip_pairs": [[0, 1]],
}
# JSON texts, each of which is tried in place of each value.
ODD = [
    *("NaN", "-Infinity", "1e999", "1e300", "-1", "0.5", str(10**20), str(10**400), "9" * 5000),
    *('"x"', "null", "true", "[]", "{}", "[[]]", "[1, [2]]", '{"size": 1, "counts": 1}'),
    *("[" * depth + "]" * depth for depth in (70, 700)),
]
CODE = {"size": [480, 640], "counts": [100, 480 * 640 - 100]}
PAST_A_LIMIT = {
    "outline": {"masks": [[[0, 0, 640, 480] * 50_000]]},
    "outlines": {"masks": [[[0, 0, 640, 480] * 100] * 500]},
    "rings": {"masks": [[RING] * 10_001]},
    "declared size": {"masks": [{"size": [10**6] * 2, "counts": [10**12]}]},
    "run": {"masks": [CODE | {"counts": [10**15]}]},
    "runs": {"masks": [CODE | {"counts": "0" * 10**6}]},
    "keypoints": {"keypoints": [POINTS * 50_000]},
}


def variants(value):
    """The JSON value with "@" in place of each of its parts in turn. Of a list, only the first is tried."""
    yield "@"
    if isinstance(value, dict):
        yield from ({**value, name: part} for name in value for part in variants(value[name]))
    elif isinstance(value, list) and value:
        yield from ([part, *value[1:]] for part in variants(value[0]))


def damaged(value):
    return (json.dumps(variant).replace('"@"', odd) for variant in variants(value) for odd in ODD)


def shard(root, text):
    samples = [{"jpg": JPEG, "json": own.encode()} for own in (json.dumps(GOOD), json.dumps(GOOD), text)]
    return write_samples(root / "0.tar", samples)


def coco_document(targets=GOOD):
    def annotation(image, own):
        shapes = {"segmentation": own["masks"][0], "keypoints": own["keypoints"][0]}
        return {"image_id": image, "category_id": 1, "bbox": [1, 1, 29, 29], "iscrowd": 0, **shapes}

    return {
        "images": [{"id": n, "file_name": "a.jpg", "width": 640, "height": 480} for n in range(3)],
        "annotations": [annotation(0, targets), annotation(1, GOOD), annotation(2, GOOD)],
        "categories": [{"id": 1, "name": "cat", "keypoints": ["left", "right"]}],
    }


def coco(root, text):
    return Coco(write(root, {"a.jpg": JPEG, "a.json": text}), root / "a.json", masks=True, keypoints=True)


def described(root, text):
    return Yolo(write(yolo(root, ""), {"data.yaml": text}) / "data.yaml")


def count(source, task=None, **options):
    task = task or Detection(32)
    with fd.Loader(source, 3, task=task, train=False, num_workers=0, device=None, **options) as loader:
        return sum(len(batch["img"] if isinstance(batch, dict) else batch[0]) for batch in loader)


def limits(root):
    for name, change in PAST_A_LIMIT.items():
        for source in (
            shard(root, json.dumps(GOOD | change)),
            coco(root, json.dumps(coco_document(GOOD | change))),
        ):
            with pytest.raises(fd.DataError):
                count(source)
            assert count(source, on_error="skip") == 2, name
    for objects, size, cause in ((100_001, 32, "objects"), (5000, 1000, "limit"), (2000, 1000, "memory")):
        crowd = json.dumps({name: value * objects for name, value in GOOD.items() if name != "flip_pairs"})
        for layout in ("torchvision", "padded")[: 1 if objects > 10**5 else 2]:
            with pytest.raises(fd.DataError, match=cause):
                count(shard(root, crowd), Detection(size, layout=layout))
    padded = coco_document(GOOD | {"keypoints": [POINTS * 2000]})
    padded["annotations"] += padded["annotations"][1:] * 10_000
    long = "x" * 100_000
    laughs = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))
    for make in (
        partial(coco, root, json.dumps(padded)),
        partial(described, root, f"train: images\n{NAMES}kpt_shape: [{10**9}, 3]"),
        partial(described, root, f"train: images\nnames: {{{10**9}: a}}"),
        partial(described, root, f"train: images\na0: &a0 x\n{laughs}names: *a30"),
        partial(described, root, f"train: images\na: &a {long}\nnames: [{'*a, ' * 100}]"),
        partial(described, root, f"a: &a images\ntrain: [{'*a, ' * 1001}]\n{NAMES}"),
        partial(described, root, "train: images\nnames: &a [*a]"),
        partial(described, root, "train: images\nnames: " + "[" * 100_000),
        partial(described, root, 'train: images\nnames: ["\\UFFFFFFFF"]'),
        partial(described, root, f"train: {'/a' * 50_000}\n{NAMES}"),
        partial(described, root, f"train: images\n{NAMES}#{long * 50}"),
        lambda: Yolo(yolo(root, BOX * 100_001)),
        lambda: Yolo(yolo(root, f"{10**20} 0.5 0.5 0.5 0.5")),
        lambda: Yolo(yolo(root, "0 " * (9 << 20))),
        lambda: Voc(voc(root, "<annotation>" + "<a>" * 100_000)),
        lambda: Voc(voc(root, XML + " " * (17 << 20))),
        lambda: Voc(voc(root, XML.replace("<width>80", f"<width>{10**9}"))),
        lambda: Voc(
            voc(root, XML.replace("<annotation>", '<!DOCTYPE a [<!ATTLIST b c CDATA "d">]><annotation>'))
        ),
    ):
        with pytest.raises(fd.DataError) as caught:
            count(make())
        assert len(str(caught.value)) < 1000


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_input_past_a_limit_is_refused_with_little_memory():
    done = subprocess.run([sys.executable, "-m", __name__], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "change",
    [
        {"masks": None},
        {"keypoints": [POINTS * 2]},
        {"flip_pairs": [0]},
        {"flip_pairs": [[0, 7]]},
        {"flip_pairs": []},
    ],
    ids=str,
)
def test_a_sample_that_does_not_fit_its_batch_can_be_skipped(tmp_path, change):
    source = shard(tmp_path, json.dumps(GOOD | change))
    with pytest.raises(fd.DataError):
        count(source)
    assert count(source, on_error="skip") == 2


def test_a_label_of_another_shape_can_be_skipped():
    samples = [(photo(8, 8), label) for label in (1, [], 2)]
    assert count(samples, fd.vision.Classification(8), on_error="skip") == 2


def loads_or_is_refused(make, text):
    try:
        count(make(text))
    except fd.DataError as error:
        assert len(str(error)) < 1000
    except Exception as error:
        raise AssertionError(text[:500]) from error


@pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")
@pytest.mark.parametrize(
    ("make", "value"),
    [
        (shard, GOOD | {"iscrowd": [0], "image_id": 1}),
        (shard, {"boxes": GOOD["boxes"], "labels": [1], "masks": [CODE]}),
        (coco, coco_document()),
        (
            described,
            {"train": ["images"], "nc": 1, "names": {"0": "a"}, "kpt_shape": [2, 3], "flip_idx": [1, 0]},
        ),
    ],
)
def test_no_odd_value_gives_a_raw_exception(tmp_path, make, value):
    texts = list(damaged(value))
    for at in np.random.default_rng(0).permutation(len(texts))[:30]:
        loads_or_is_refused(partial(make, tmp_path), texts[at])


if __name__ == "__main__":
    import resource

    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (1500 << 20),) * 2)
    with tempfile.TemporaryDirectory() as folder:
        limits(Path(folder))
