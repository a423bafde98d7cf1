"""Data sets as they are really found: read rightly with one warning, or refused by name."""

import io
import json
import shutil

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import flash_data as fd
from flash_data.episodes import LeRobot
from tests.episodes.support import (
    CAMERA,
    DATA,
    EPISODE_TABLE,
    FPS,
    VIDEO,
    assert_same,
    edit_info,
    edit_table,
    make_episodes,
    naive_samples,
    rewrite_video,
    seconds,
    with_decoded_frames,
    write,
    write_v2,
)

OFFSETS = {CAMERA: [-1, 0], "action": [0, 3]}
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 12345\n"


def edit_rows(root, drop=(), **columns):
    for path in root.glob("data/*/*"):
        edit_table(path, drop, **columns)


def stale_pointers(root):
    edit_table(root / EPISODE_TABLE, **{"data/file_index": lambda old: [0] * len(old)})


UNTIDY = {
    "other placeholders": (
        lambda root: edit_info(
            root, data_path="data/chunk-{episode_chunk:03d}/file-{episode_file:03d}.parquet"
        ),
        None,
    ),
    "wrong template": (
        lambda root: edit_info(root, video_path="clips/{video_key}/{file_index}.mp4"),
        "named",
    ),
    "no bookkeeping": (lambda root: edit_rows(root, ["index", "timestamp"]), "worked out"),
    "no pointers": (lambda root: edit_table(root / EPISODE_TABLE, ["/", "dataset_"]), "rows were counted"),
    "stale pointers": (stale_pointers, "rows were counted"),
    "no task table": (lambda root: (root / "meta/tasks.parquet").unlink(), "only task"),
    "old task table": (
        lambda root: pq.write_table(
            pa.table({"task_index": [1, 0], "__index_level_0__": ["task 1", "task 0"]}),
            root / "meta/tasks.parquet",
        ),
        None,
    ),
    "doubles in plain lists": (lambda root: edit_rows(root, action=list), "action is as stored"),
    "lists of one": (lambda root: edit_rows(root, frame_index=lambda old: [[n] for n in old]), None),
    "wrong codec": (
        lambda root: edit_info(root, features={CAMERA: {"dtype": "video", "info": {"video.codec": "av1"}}}),
        "h264, not av1",
    ),
    "video called an image": (
        lambda root: edit_info(root, features={CAMERA: {"dtype": "image", "info": {"video.codec": "h264"}}}),
        None,
    ),
    "camera without files": (
        lambda root: edit_info(root, features={"wrist": {"dtype": "video"}}),
        "'wrist' has no",
    ),
    "hidden files": (
        lambda root: (root / "meta/episodes/chunk-000/._file-000.parquet").write_text("x"),
        None,
    ),
}


@pytest.mark.parametrize("kind", UNTIDY)
def test_it_reads_the_same_and_warns_once(clean, root, caplog, kind):
    change, warning = UNTIDY[kind]
    change(root)
    for _ in range(2):
        assert_same(LeRobot(root, delta_timestamps=seconds(OFFSETS)), naive_samples(clean.episodes, OFFSETS))
    assert len(caplog.records) == (warning is not None)
    assert warning is None or warning in caplog.text


def test_v2_with_the_episode_number_as_its_chunk_and_windows_text(tmp_path, caplog):
    write_v2(tmp_path, episodes := make_episodes())
    edit_info(
        tmp_path, data_path="data/chunk-{episode_index:03d}/episode_{episode_index:06d}.parquet", fps=10.0
    )
    for path, encoding in zip(
        sorted(tmp_path.glob("meta/*")), ["utf-16", "utf-8", "utf-8-sig", "utf-16"], strict=True
    ):
        path.write_bytes((path.read_text() + "\n").replace("\n", "\r\n").encode(encoding))
    assert_same(LeRobot(tmp_path), naive_samples(with_decoded_frames(tmp_path, episodes), {}))
    assert "not as info.json says" in caplog.text


def frames(source):
    return np.stack([sample[CAMERA] for sample in source])


@pytest.mark.parametrize("clock", [lambda t: t + 1 / FPS, lambda t: 1.37 * t], ids=["late", "drifting"])
def test_rows_match_frames_whatever_the_timestamps(clean, root, caplog, clock):
    edit_rows(root, timestamp=lambda old: np.float32([clock(t) for t in old]))
    np.testing.assert_array_equal(frames(LeRobot(root)), np.concatenate([e[CAMERA] for e in clean.episodes]))
    assert caplog.text.count("n-th row gets its n-th frame") == 1


def test_drift_in_a_later_episode_is_noticed(root, caplog):
    edit_table(root / "data/chunk-000/file-001.parquet", timestamp=lambda old: np.float32(old) * 2)
    source = LeRobot(root)
    assert not caplog.text
    list(source), list(source)
    assert caplog.text.count("n-th row gets its n-th frame") == 1


def test_matching_by_timestamp_is_a_choice(clean, root):
    edit_rows(root, timestamp=lambda old: np.float32(old) + 1 / FPS)
    source = LeRobot(root, episodes=[0], frame_match="timestamp")
    np.testing.assert_array_equal(frames(source), clean.episodes[0][CAMERA][[1, 2, 3, 4, 5, 6, 6]])


def test_more_frames_than_rows_go_by_exact_time_or_are_refused(tmp_path):
    write_v2(tmp_path, make_episodes([5]))
    stored = rewrite_video(next(tmp_path.glob("videos/*/*/*.mp4")), 12)
    edit_rows(tmp_path, timestamp=lambda old: np.float32(old) * 2)
    np.testing.assert_array_equal(frames(LeRobot(tmp_path)), stored[:10:2])
    np.testing.assert_array_equal(frames(LeRobot(tmp_path, frame_match="row")), stored[:5])
    edit_rows(tmp_path, timestamp=lambda old: np.float32(old) + 0.03)
    with pytest.raises(fd.DataError, match=r"episode 0 has 12 frames for its 5 rows.*frame_match"):
        LeRobot(tmp_path)[1]


def test_a_partial_download_serves_the_episodes_it_has(clean, root):
    (root / DATA).unlink()
    (root / VIDEO).unlink()
    assert_same(LeRobot(root, episodes=[3, 4]), naive_samples(clean.episodes, {}, [3, 4]))
    with pytest.raises(fd.DataError, match=r"file-000\.parquet.*missing.*episodes="):
        LeRobot(root)


@pytest.mark.parametrize("arguments", [{"cameras": [CAMERA]}, {"delta_timestamps": {CAMERA: [0]}}])
def test_a_camera_that_was_asked_for_must_have_files(root, arguments):
    shutil.rmtree(root / "videos")
    with pytest.raises(fd.DataError, match=f"'{CAMERA}' has no video files"):
        LeRobot(root, **arguments)


@pytest.mark.parametrize(
    "name",
    [
        DATA,
        "data/chunk-000/file-001.parquet",
        VIDEO.replace("0.mp4", "1.mp4"),
        EPISODE_TABLE,
        "meta/info.json",
    ],
)
def test_git_lfs_pointers_fail_at_construction(root, name):
    (root / name).write_text(POINTER)
    with pytest.raises(fd.DataError, match=f"{name}.*Git LFS pointer.*git lfs pull"):
        LeRobot(root)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"storage_format": "lance"}, "storage_format 'lance'"),
        ({"codebase_version": "v4.0"}, "'v4.0'"),
        ({"fps": 0}, "'fps' is 0"),
        (
            {"features": {CAMERA: {"dtype": "video", "info": {"is_depth_map": True}}}},
            f"'{CAMERA}' is a depth map",
        ),
        ({"features": {CAMERA: {"dtype": "video", "video_info": {"video.is_depth_map": True}}}}, "depth map"),
        ({"data_path": "data/{shard}.parquet"}, "placeholder 'shard'"),
        ({"data_path": "data/{file_index.real}.parquet"}, "placeholder"),
    ],
)
def test_unsupported_metadata_is_named(root, changes, message):
    edit_info(root, **changes)
    with pytest.raises(fd.DataError, match=rf"info\.json.*{message}"):
        LeRobot(root)


def test_undeclared_depth_is_not_read_as_colour(tmp_path, root):
    with av.open(str(root / VIDEO), "w") as container:
        # With B-frames on, x265 gives a video of one frame an arbitrary decoding time.
        stream = container.add_stream("libx265", FPS, options={"x265-params": "log-level=none:bframes=0"})
        stream.width, stream.height, stream.pix_fmt = 48, 32, "gray12le"
        container.mux(stream.encode(av.VideoFrame(48, 32, "gray12le")) + stream.encode())
    write(tmp_path / "png", [2], codec="png")
    Image.new("I;16", (8, 8)).save(file := io.BytesIO(), "TIFF")
    edit_rows(tmp_path / "png", **{CAMERA: pa.array([{"bytes": file.getvalue(), "path": "a.tif"}] * 2)})
    for folder in (root, tmp_path / "png"):
        with pytest.raises(fd.DataError, match="holds depth"):
            LeRobot(folder)
        assert CAMERA not in LeRobot(folder, cameras=[])[0]


def test_wrong_lengths_never_blend_episodes(root):
    edit_table(root / EPISODE_TABLE, length=lambda old: [old[0] + 1, old[1] - 1, *old[2:]])
    with pytest.raises(fd.DataError, match="does not change where the lengths"):
        LeRobot(root, cameras=[])[0]


def test_an_episode_that_is_said_to_be_empty_keeps_its_rows(clean, root, tmp_path):
    edit_table(root / EPISODE_TABLE, length=lambda old: [old[0], 0, *old[2:]])
    assert_same(LeRobot(root), naive_samples(clean.episodes, {}))
    write_v2(old := tmp_path / "v2", make_episodes([4, 6]))
    lines = [{"episode_index": number, "length": length} for number, length in enumerate([4, 0, 0])]
    (old / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert (LeRobot(old).episodes, len(list(LeRobot(old)))) == ([0, 1], 10)


def test_files_of_equal_length_are_not_taken_for_each_other(tmp_path):
    write(tmp_path, [4, 4], episodes_per_file=1)
    edit_table(tmp_path / EPISODE_TABLE, **{"data/file_index": lambda old: old[::-1]})
    with pytest.raises(fd.DataError, match=r"file-001\.parquet.*rows of episode 1"):
        LeRobot(tmp_path)[0]


def test_one_video_of_several_is_not_taken_for_all(root):
    edit_table(root / EPISODE_TABLE, [f"{CAMERA}/chunk", f"{CAMERA}/file"])
    assert len(frames(LeRobot(root))) == 34
    (root / VIDEO.replace("0.mp4", "1.mp4")).unlink()
    with pytest.raises(fd.DataError, match="does not say which files hold"):
        LeRobot(root)


def test_without_end_times_rows_are_not_taken_to_be_as_many_as_frames(tmp_path):
    write(tmp_path, [5])
    stored = rewrite_video(tmp_path / VIDEO, 10)
    edit_table(tmp_path / EPISODE_TABLE, ["to_timestamp"])
    edit_rows(tmp_path, timestamp=lambda old: np.float32(old) * 2)
    np.testing.assert_array_equal(frames(LeRobot(tmp_path)), stored[::2])


def test_one_of_an_episodes_tasks_is_not_given_to_all_its_rows(root):
    edit_rows(root, ["task_index"])
    edit_table(root / EPISODE_TABLE, tasks=lambda old: [["pick", "place"], *old[1:]])
    with pytest.raises(fd.DataError, match=r"episode 0 has several tasks.*episodes="):
        LeRobot(root)
    assert LeRobot(root, episodes=[1])[0]["task"] == "task 1"


def test_a_wrong_length_in_v2_names_the_file(tmp_path):
    write_v2(tmp_path, make_episodes([4, 6]))
    lines = [{"episode_index": 0, "length": 4}, {"episode_index": 1, "length": 5}]
    (tmp_path / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, lines)))
    with pytest.raises(fd.DataError, match=r"episode_000001\.parquet.*6 rows.*add up to 5"):
        list(LeRobot(tmp_path))


@pytest.mark.parametrize("bad", [None, [1.0]], ids=["null", "short"])
def test_a_faulty_row_costs_only_the_windows_that_hold_it(root, bad):
    edit_table(
        root / "data/chunk-000/file-001.parquet",
        **{"observation.state": lambda old: [*old[:3], bad, *old[4:]]},
    )
    source = LeRobot(root, delta_timestamps={"observation.state": [-0.1, 0]})
    with pytest.raises(
        fd.DataError, match=r"file-001\.parquet.*episode 3, step 3.*'observation.state' is null"
    ):
        list(fd.Loader(source, 8, train=False, num_workers=0))
    kept = [
        n for batch in fd.Loader(source, 8, train=False, on_error="skip") for n in batch["index"].tolist()
    ]
    assert kept == [n for n in range(len(source)) if n not in (23, 24)]


def test_videos_of_another_size_need_image_size(root):
    write(root.parent / "wide", size=(32, 64))
    shutil.copy(*(folder / VIDEO.replace("0.mp4", "1.mp4") for folder in (root.parent / "wide", root)))
    with pytest.raises(fd.DataError, match=r"file-001\.mp4.*image_size"):
        list(LeRobot(root))
    assert frames(LeRobot(root, image_size=16)).shape == (34, 3, 16, 16)


def test_a_folder_that_is_no_data_set(tmp_path):
    with pytest.raises(fd.DataError, match=r"no meta/info\.json"):
        LeRobot(tmp_path)
