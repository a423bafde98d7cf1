import copy
import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch

import flash_data as fd
from flash_data.augment.geometry import Crop, Flip, Surround
from flash_data.augment.pictures import Pictures
from flash_data.core.plan import run_ops
from flash_data.episodes.policy.camera_ops import CameraWindows
from flash_data.events.columns import Frames

PHOTO = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)


class Busy(fd.IndexedSource):
    """It has attributes of its own under the names of the reader's."""

    info = load = count = order = labels = close = reader = epoch = "mine"

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return {"photo": PHOTO, "depth": PHOTO[::-1], "kind": index}

    def make_info(self):
        return fd.Info(classes=list("abcdef"), roles={"photo": "image", "kind": "label"})


class Listening(fd.Task):
    def receive_info(self, info):
        self.info = info


WRAPPED = {
    "plain": lambda source: source,
    "map": lambda source: source.map(dict),
    "filter": lambda source: source.filter(bool),
    "cache": lambda source: source.cache(),
    "split": lambda source: source.split(1.0)[0],
    "mix": lambda source: fd.Mix([source]),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_info_reaches_the_task_and_its_roles_are_followed(name):
    source = WRAPPED[name](Busy())
    assert fd.Loader(source, task=Listening()).task.info.classes == list("abcdef")
    for cache in (None, "memory"):
        task = fd.vision.Classification(None)
        ((images, labels),) = fd.Loader(source, 6, task=task, train=False, num_workers=0, cache=cache)
        assert sorted(labels.tolist()) == list(range(6))
        assert np.array_equal(images[0].permute(1, 2, 0), PHOTO)


def test_a_wrapper_shows_the_users_attributes_and_not_the_readers():
    assert Busy().map(dict).load == "mine"


def test_statistics_describe_what_a_map_gives():
    table = pa.table({"episode_index": [0] * 20, "a": np.arange(20.0), "b": np.arange(20.0)})
    windows = fd.episodes.Windows(table, delta_timestamps={}, fps=1)
    known = windows.map(lambda sample: {**sample, "b": sample["b"] * 2}).stats
    assert known["a"]["mean"] == 9.5 and known["b"]["mean"] == 19


@pytest.mark.parametrize("stream", [False, True])
def test_a_source_of_either_shape_stays_what_it_is(stream, tmp_path):
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"n": range(5)}), tmp_path / "a.parquet")
    table = fd.Table(tmp_path / "a.parquet", stream=stream)
    table.classes = ["x"]
    for same in (table, copy.copy(table), pickle.loads(pickle.dumps(table))):
        assert isinstance(same, fd.Table) and isinstance(
            same, fd.ShardedSource if stream else fd.IndexedSource
        )
        assert [row["n"] for row in same] == list(range(5)) and same.map(dict).classes == ["x"]


def test_a_table_stays_in_columns_to_the_end(monkeypatch):
    table = fd.Table(pa.table({"n": range(8), "label": range(8)}))
    source = fd.Mix([table, table]).split(1.0)[0]
    for name in ("__iter__", "__getitem__"):
        monkeypatch.setattr(fd.Batch, name, None)
    assert sorted(torch.cat([batch["n"] for batch in fd.Loader(source, 4)]).tolist()) == sorted(
        [*range(8)] * 2
    )


@pytest.mark.parametrize(
    "ops",
    [
        [Crop((9, 7)), Flip(0, 1), Flip(1, 1)],
        [Crop((9, 7)), Crop((10, 10), padding=(3, 3, 3, 3)), Flip(1, 1)],
        [Flip(0, 1), Crop((8, 8)), Surround((11, 9), centred=True)],
    ],
)
def test_one_set_of_ops_moves_photos_windows_and_frames_alike(ops):
    planes = PHOTO.transpose(2, 0, 1)
    columns = [
        Pictures.of([PHOTO] * 5),
        CameraWindows([planes[None]] * 5),
        Frames(np.stack([planes] * 5)),
    ]
    seeds = np.arange(5, dtype=np.uint64)
    photos, windows, frames = (run_ops(ops, fd.Batch({"x": c}, 5), seeds).settled() for c in columns)
    for photo, window, frame in zip(photos, windows, frames, strict=True):
        assert photo["x"].any()
        assert np.array_equal(photo["x"], window["x"][0]) and np.array_equal(photo["x"], frame["x"])


def test_an_op_of_ones_own_may_replace_the_pixels():
    class Invert(fd.Op):
        def apply(self, batch, seeds):
            return batch.changed(image=[255 - sample["image"] for sample in batch])

    task = fd.vision.Classification(recipe=Invert())
    ((images, _),) = fd.Loader([(PHOTO, 0)], task=task, num_workers=0)
    assert np.array_equal(images[0].permute(1, 2, 0), 255 - PHOTO)
    assert ("Invert", "python") in task.explain()
