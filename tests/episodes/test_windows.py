import io
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import flash_data as fd
from flash_data.episodes import Windows
from tests.episodes.support import FPS, assert_same, frames_of, make_episodes, naive_samples, seconds

OFFSETS = {"action": [-1, 0, 4], "task": [0, 1]}


def table_of(episodes):
    rows = naive_samples(episodes, {})
    return pa.Table.from_pylist(
        [{key: np.asarray(value).tolist() for key, value in row.items()} for row in rows]
    )


def expected_of(episodes):
    samples = naive_samples(episodes, {"action": OFFSETS["action"]})
    for sample, following in zip(samples, [*samples[1:], None], strict=True):
        is_last = following is None or following["episode_index"] != sample["episode_index"]
        sample |= {"task": np.array([sample["task"]] * 2, object), "task_is_pad": np.array([False, is_last])}
    return samples


def parquet_files(table, folder):
    for number, start in enumerate(range(0, len(table), 10)):  # episodes straddle files and row groups
        pq.write_table(table.slice(start, 10), folder / f"{number}.parquet", row_group_size=4)
    return str(folder)


def arrow_file(table, folder):
    with pa.ipc.new_file(folder / "a.arrow", table.schema) as writer:
        writer.write_table(table, 5)
    return folder / "a.arrow"


def reordered_dataset(table, folder):
    datasets = pytest.importorskip("datasets")
    backwards = np.arange(len(table))[::-1].copy()
    return datasets.Dataset(table.take(backwards)).select(backwards)


FORMS = {
    "memory": lambda table, folder: table,
    "parquet": parquet_files,
    "glob": lambda table, folder: f"{parquet_files(table, folder)}/*.parquet",
    "arrow": arrow_file,
    "Table of Parquet": lambda table, folder: fd.Table(parquet_files(table, folder), stream=True),
    "Table in memory": lambda table, folder: fd.Table(table),
    "pandas": lambda table, folder: table.to_pandas(),
    "Hugging Face": reordered_dataset,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_table_gives_the_same_windows(tmp_path, form):
    episodes = make_episodes(camera=False)
    source = Windows(FORMS[form](table_of(episodes), tmp_path), delta_timestamps=seconds(OFFSETS), fps=FPS)
    assert_same(source, expected_of(episodes))
    assert_same(pickle.loads(pickle.dumps(source)), source)
    states = np.concatenate([episode["observation.state"] for episode in episodes])
    np.testing.assert_allclose(source.stats["observation.state"]["std"], states.std(0), rtol=1e-5)


@given(
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=6),
    offsets=st.lists(st.integers(-10, 10), min_size=1, max_size=5),
    chunk=st.integers(1, 12),
)
def test_windows_agree_with_a_row_at_a_time(lengths, offsets, chunk):
    episodes = make_episodes(lengths, camera=False)
    table = pa.Table.from_batches(table_of(episodes).to_batches(chunk))
    source = Windows(table, delta_timestamps=seconds({"action": offsets}), fps=FPS)
    assert_same(source, naive_samples(episodes, {"action": offsets}))


def png(frame):
    Image.fromarray(frame).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize("form", ["memory", "parquet"])
def test_structs_images_and_named_episodes(tmp_path, form):
    frames = frames_of(5)
    table = pa.Table.from_pylist(
        [
            {
                "run": "ba"[step > 2],
                "observation": {"speed": step / 2, "top": {"bytes": png(frame), "path": None}},
                "side": png(frame),
                "blob": b"not a picture",
            }
            for step, frame in enumerate(frames)
        ]
    )
    deltas = {"observation.top": [-1, 0], "observation.speed": [0, 1]}
    source = Windows(
        FORMS[form](table, tmp_path), delta_timestamps=deltas, fps=1, episode_column="run", episodes=["a"]
    )
    assert (source.episodes, source.cameras, len(source)) == (["a"], ["observation.top", "side"], 2)
    sample = source.cache()[1]
    np.testing.assert_array_equal(sample["observation.top"], frames[3:].transpose(0, 3, 1, 2))
    np.testing.assert_array_equal(sample["side"], frames[4].transpose(2, 0, 1))
    assert (sample["observation.speed"].tolist(), sample["blob"]) == ([2, 2], b"not a picture")


@pytest.mark.parametrize("form", ["memory", "parquet"])
def test_tensor_columns_keep_their_shape_and_integers_their_type(tmp_path, form):
    datasets = pytest.importorskip("datasets")
    values = np.arange(24, dtype=np.int16).reshape(4, 2, 3)
    features = datasets.Features(
        {"episode_index": datasets.Value("int64"), "grid": datasets.Array2D((2, 3), "int16")}
    )
    table = datasets.Dataset.from_dict({"episode_index": [0] * 4, "grid": values}, features).data.table
    table = table.append_column("tensor", pa.FixedShapeTensorArray.from_numpy_ndarray(values))
    source = Windows(FORMS[form](table, tmp_path), delta_timestamps={"grid": [0, 1]}, fps=1)
    assert_same(
        [{key: source[1][key] for key in ("grid", "tensor")}], [{"grid": values[1:3], "tensor": values[1]}]
    )


@pytest.mark.parametrize(
    ("ids", "message"),
    [([0, 1, 0], "episode 0 begins a second time at row 2"), ([0, None, 1], "one value in every row")],
)
def test_episodes_must_be_runs(ids, message):
    with pytest.raises(fd.DataError, match=message):
        Windows(pa.table({"episode_index": ids}), delta_timestamps={}, fps=1)


def test_a_missing_episode_column_is_named():
    with pytest.raises(fd.DataError, match="did you mean 'episode_id'"):
        Windows(pa.table({"episode_id": [0]}), delta_timestamps={}, fps=1)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("stored", ["memory", "parquet"])
def test_arrays_of_frames_are_a_camera(channels_last, stored, tmp_path):
    frames = frames_of(4)
    column = frames if channels_last else np.ascontiguousarray(frames.transpose(0, 3, 1, 2))
    table = pa.table({"episode_index": [0] * 4, "image": pa.FixedShapeTensorArray.from_numpy_ndarray(column)})
    if stored == "parquet":
        pq.write_table(table, table := tmp_path / "rows.parquet")
    source = Windows(table, delta_steps={"image": [-1, 0]})
    assert source.cameras == ["image"]
    assert np.array_equal(source[2]["image"], frames[1:3].transpose(0, 3, 1, 2))
    small = Windows(table, image_size=(16, 24))[3]["image"]
    assert np.array_equal(small[:, 4::8, 4::8], frames[3, ::16, ::16].transpose(2, 0, 1))
