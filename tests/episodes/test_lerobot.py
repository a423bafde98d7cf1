import json
import pickle

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flash_data as fd
from flash_data.episodes import LeRobot
from flash_data.episodes.sources import parquet
from flash_data.support import counters
from tests.episodes.support import (
    CAMERA,
    DATA,
    LENGTHS,
    assert_same,
    edit_table,
    make_episodes,
    naive_samples,
    seconds,
    with_decoded_frames,
    write,
    write_v2,
)

OFFSETS = {CAMERA: [-1, 0], "action": [0, 1, 5], "observation.state": [-2, 0]}
steps = st.lists(st.integers(-14, 14), min_size=2, max_size=5)


@given(
    offsets=st.dictionaries(st.sampled_from([CAMERA, "action", "observation.state", "next.done"]), steps),
    chosen=st.none() | st.lists(st.sampled_from([0, 1, 3, 4]), min_size=1),
    drop=st.integers(0, 4),
    picks=st.lists(st.integers(0, 99), min_size=1, max_size=20),
)
def test_batches_agree_with_a_row_at_a_time(clean, offsets, chosen, drop, picks):
    source = LeRobot(clean.root, delta_timestamps=seconds(offsets), episodes=chosen, drop_last_frames=drop)
    expected = naive_samples(clean.episodes, offsets, chosen, drop)
    assert len(source) == len(expected)
    picks = [pick % len(source) for pick in picks]
    assert_same(source.get_batch(picks), [expected[pick] for pick in picks])


def test_a_subset_gives_the_windows_of_the_full_set(clean):
    full = LeRobot(clean.root, delta_timestamps=seconds(OFFSETS))
    subset = LeRobot(clean.root, delta_timestamps=seconds(OFFSETS), episodes=[4, 1])
    assert subset.episodes == [1, 4]
    assert_same(subset, [sample for sample in full if sample["episode_index"] in (1, 4)])
    np.testing.assert_array_equal(subset.stats["action"]["mean"], full.stats["action"]["mean"])


@pytest.mark.parametrize(
    ("text", "episodes"),
    [("1:3", [1, 2]), ("3:", [3, 4]), (":80%", [0, 1, 2, 3]), ("80%:", [4]), (":5", [0, 1, 2, 3, 4])],
)
def test_ranges_of_episodes(clean, text, episodes):
    assert LeRobot(clean.root, episodes=text).episodes == episodes


def test_split_keeps_episodes_whole(clean):
    parts = [[sample["episode_index"] for sample in part] for part in LeRobot(clean.root).split(0.6, 0.4)]
    assert all(parts) and not set(parts[0]) & set(parts[1])
    assert sum(map(len, parts)) == sum(LENGTHS)


@pytest.mark.parametrize("version", ["v2.0", "v2.1"])
def test_a_file_per_episode(tmp_path, version):
    write_v2(tmp_path, episodes := make_episodes(), version)
    source = fd.as_source(str(tmp_path))
    assert_same(source, naive_samples(with_decoded_frames(tmp_path, episodes), {}))


def test_images_in_parquet_are_exact(tmp_path):
    episodes = [e | {CAMERA: e[CAMERA].transpose(0, 3, 1, 2)} for e in write(tmp_path, codec="png")]
    assert_same(LeRobot(tmp_path, delta_timestamps=seconds(OFFSETS)), naive_samples(episodes, OFFSETS))
    assert LeRobot(tmp_path, delta_timestamps={CAMERA: [0]})[0][CAMERA].shape == (1, 3, 32, 48)
    assert LeRobot(tmp_path, image_size=(8, 12))[0][CAMERA].shape == (3, 8, 12)


def test_a_video_window_of_one_step_has_no_time_axis(clean):
    sample = LeRobot(clean.root, delta_timestamps={CAMERA: [0.1], "action": [0.1]})[0]
    np.testing.assert_array_equal(sample[CAMERA], clean.episodes[0][CAMERA][1])
    assert (sample["action"].shape, sample[f"{CAMERA}_is_pad"].shape) == ((1, 2, 2), (1,))


def test_choosing_cameras_and_columns(clean):
    sample = LeRobot(clean.root, cameras=[], columns=["next.done"], delta_timestamps={"action": [0]})[0]
    bookkeeping = {"timestamp", "frame_index", "episode_index", "index", "task_index", "task"}
    assert sample.keys() == {"action", "action_is_pad", "next.done"} | bookkeeping


def test_image_size_resizes_as_pillow_does(clean):
    from PIL import Image

    frame = Image.fromarray(clean.episodes[0][CAMERA][3].transpose(1, 2, 0))
    expected = np.asarray(frame.resize((20, 10), Image.Resampling.BILINEAR)).transpose(2, 0, 1)
    np.testing.assert_allclose(
        LeRobot(clean.root, image_size=(10, 20))[3][CAMERA].astype(int), expected, atol=2
    )


def test_each_frame_is_decoded_once_a_batch(clean):
    source = LeRobot(clean.root, delta_timestamps=seconds({CAMERA: [-2, -1, 0, 1, 2]}))
    with counters.collecting() as figures:
        source.get_batch(np.random.default_rng(0).permutation(len(source)))
    assert figures["video_packets"] == sum(LENGTHS)


def test_text_and_ragged_columns(root):
    events = [[{"role": "user", "at": step}] * (step % 3) for step in range(20)]
    edit_table(root / DATA, note=pa.array([f"é{n}" for n in range(20)]), events=pa.array(events))
    source = LeRobot(root, episodes="0:3", delta_timestamps={"note": [-0.1, 0]})
    batch = next(iter(fd.Loader(source, 3, task=fd.episodes.Policy(), train=False, num_workers=0)))
    assert batch["note"] == [["é0", "é0"], ["é0", "é1"], ["é1", "é2"]]
    assert batch["events"] == events[:3]


@pytest.mark.parametrize("full_disk", [False, True])
@pytest.mark.parametrize("codec", ["png", "h264"])
def test_tables_larger_than_memory(tmp_path, monkeypatch, caplog, codec, full_disk):
    write(tmp_path, codec=codec)
    expected = list(LeRobot(tmp_path, delta_timestamps=seconds(OFFSETS)))
    monkeypatch.setattr(parquet, "MEMORY_BYTES", 0)
    monkeypatch.setattr(parquet, "RESERVED_DISK_BYTES", full_disk << 62)
    monkeypatch.setattr(parquet, "PART_BYTES", 1)
    monkeypatch.setattr(parquet, "_PIECE_BYTES", 300)
    source = LeRobot(tmp_path, delta_timestamps=seconds(OFFSETS))
    for picks in ([20, 3, 33], range(len(source))):
        assert_same(source.get_batch(picks), [expected[pick] for pick in picks])
    assert source._rows._scratch.state.all() != full_disk
    assert ("read from Parquet for every batch" in caplog.text) == full_disk


def test_only_the_files_of_a_batch_are_read(root):
    source = LeRobot(root, cameras=[])
    (root / "data/chunk-000/file-001.parquet").write_bytes(b"x" * 2000)
    assert source[19]["episode_index"] == 2
    with pytest.raises(fd.DataError, match=r"file-001\.parquet.*cannot be read as Parquet"):
        source[20]


def test_it_survives_pickling(clean):
    source = LeRobot(clean.root, delta_timestamps=seconds(OFFSETS))
    assert_same(pickle.loads(pickle.dumps(source)), source)


def test_batches_share_no_memory(clean):
    source = LeRobot(clean.root, delta_timestamps=seconds({"action": [-1, 0], "next.done": [-1, 0]}))
    expected = list(source)
    columns = source.get_batch(range(len(source))).columns
    columns["action_is_pad"][...] = False
    assert columns["next.done_is_pad"].any()
    for key in columns.keys() - {"task"}:
        columns[key][...] = 0
    assert_same(source, expected)


def test_statistics_of_episodes_are_pooled(tmp_path):
    write_v2(tmp_path, episodes := make_episodes())
    stats = LeRobot(tmp_path).stats
    for key in ("observation.state", "action"):  # the second is not in the file, so it is measured
        values = np.concatenate([episode[key] for episode in episodes])
        for name in ("mean", "std", "min", "max"):
            np.testing.assert_allclose(stats[key][name], getattr(values, name)(0), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(stats["action"]["q90"], np.quantile(values, 0.9, 0), rtol=1e-5)


def test_stored_statistics_are_used_as_they_are(root):
    stored = json.loads((root / "meta/stats.json").read_text())
    stored["action"]["mean"] = [[1, 2], [3, 4]]
    (root / "meta/stats.json").write_text(json.dumps(stored))
    stats = LeRobot(root).stats
    assert stats["action"]["mean"].tolist() == [[1, 2], [3, 4]]
    assert stats[CAMERA]["std"].shape == (3, 1, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"delta_timestamps": {"acton": [0]}}, "'acton'.*did you mean 'action'"),
        ({"delta_timestamps": {"action": [0, 0.15]}}, "0.15 s of 'action'.*10 fps"),
        ({"episodes": [0, 7]}, "no episode 7"),
        ({"episodes": "2:9"}, "no episode 8"),
        ({"episodes": []}, "chooses none"),
        ({"cameras": ["wrist"]}, "cameras names 'wrist'"),
        ({"columns": ["state"]}, "columns names 'state'"),
        ({"drop_last_frames": 12}, "no episode is longer"),
    ],
)
def test_wrong_names_fail_at_construction(clean, arguments, message):
    with pytest.raises(fd.DataError, match=message):
        LeRobot(clean.root, **arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        {"episodes": 650},
        {"episodes": "1-3"},
        {"delta_timestamps": {"action": []}},
        {"block_shuffle": True},
        {"image_size": 0},
        {"frame_match": "time"},
        {"revision": "main"},
        {"drop_last_frames": -1},
    ],
)
def test_wrong_arguments_are_named(clean, arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        LeRobot(clean.root, **arguments)
