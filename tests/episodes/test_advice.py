"""Faulty video offsets, and the advice in messages about opening: each is followed here."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import flash_data as fd
from flash_data.episodes import LeRobot, Windows
from tests.episodes.support import (
    CAMERA,
    DATA,
    EPISODE_TABLE,
    FPS,
    VIDEO,
    decode_all,
    edit_info,
    edit_table,
    make_episodes,
    rewrite_video,
    write,
    write_v2,
)

FROM, TO = (f"videos/{CAMERA}/{end}_timestamp" for end in ("from", "to"))
# In frames, for the first video's three episodes. The truth is 0, 7, 19 and 7, 19, 20.
WRONG = {
    "all late": ([2, 9, 21], [9, 21, 22]),
    "all early": ([-1, 6, 18], [6, 18, 19]),
    "one late": ([0, 8, 19], [7, 20, 20]),
    "one early": ([0, 5, 19], [7, 17, 20]),
    "a boundary late": ([0, 9, 19], [9, 19, 20]),
    "a boundary early": ([0, 5, 19], [5, 19, 20]),
    "all from zero": ([0, 0, 0], [7, 12, 1]),
    "each the next one's": ([7, 19, 0], [19, 20, 7]),
    "another frame rate": ([0, 3.5, 9.5], [3.5, 9.5, 10]),
}


def frames(source):
    return np.stack([sample[CAMERA] for sample in source])


def truth(clean, episodes=range(5)):
    return np.concatenate([clean.episodes[number][CAMERA] for number in episodes])


def set_times(root, begins, ends, drop=()):
    def first_three(numbers):
        return lambda old: [number / FPS for number in numbers] + old[3:]

    edit_table(root / EPISODE_TABLE, **{FROM: first_three(begins), TO: first_three(ends)})
    edit_table(root / EPISODE_TABLE, drop)


@pytest.mark.parametrize("match", ["auto", "row"])
@pytest.mark.parametrize("drop", [[], [TO]], ids=["", "without ends"])
@pytest.mark.parametrize("fault", WRONG)
def test_wrong_offsets_never_give_a_neighbours_frames(clean, root, fault, drop, match):
    set_times(root, *WRONG[fault], drop)
    for episode in range(3):
        with pytest.raises(fd.DataError, match=r"file-000\.mp4.*each other's frames.*0 to 2, with episodes="):
            LeRobot(root, episodes=[episode], frame_match=match)
    np.testing.assert_array_equal(frames(LeRobot(root, episodes=[3, 4])), truth(clean, [3, 4]))
    edit_table(root / EPISODE_TABLE, [FROM, TO])
    np.testing.assert_array_equal(frames(LeRobot(root)), truth(clean))


@pytest.mark.parametrize("fault", ["all late", "all early", "one late", "all from zero"])
def test_matching_by_timestamp_does_not_hide_a_shift(root, fault):
    set_times(root, *WRONG[fault])
    with pytest.raises(fd.DataError, match="each other's frames"):
        LeRobot(root, frame_match="timestamp")


def test_a_later_video_is_checked_when_it_is_read(root):
    later = dict.fromkeys((FROM, TO), lambda old: old[:3] + [time + 0.1 for time in old[3:]])
    edit_table(root / EPISODE_TABLE, **later)
    with pytest.raises(fd.DataError, match=r"file-001\.mp4.*each other's frames.*3 to 4"):
        LeRobot(root)[20]


@pytest.mark.parametrize("drop", [[], [TO]])
def test_a_video_that_lacks_frames_somewhere(root, drop):
    rewrite_video(root / VIDEO, 19)
    edit_table(root / EPISODE_TABLE, drop)
    with pytest.raises(fd.DataError, match="19 frames for 20 rows"):
        LeRobot(root)


def test_rounded_times_and_unused_frames_are_no_fault(clean, root):
    set_times(root, [0, 6.99, 19.01], [7.01, 19.02, 20.01])
    np.testing.assert_array_equal(frames(LeRobot(root)), truth(clean))
    stored = rewrite_video(root / VIDEO, 30)
    set_times(root, [2, 10, 25], [9, 22, 26])
    np.testing.assert_array_equal(frames(LeRobot(root, episodes="0:3")), stored[np.r_[2:9, 10:22, 25]])


def test_times_place_episodes_in_a_video_with_more_frames(root):
    stored, table = rewrite_video(root / VIDEO, 25), (root / EPISODE_TABLE).read_bytes()
    edit_table(root / EPISODE_TABLE, [FROM, TO])
    with pytest.raises(fd.DataError, match=f"add {FROM} and to_timestamp"):
        LeRobot(root)
    (root / EPISODE_TABLE).write_bytes(table)
    np.testing.assert_array_equal(frames(LeRobot(root, episodes="0:3")), stored[:20])


@pytest.mark.parametrize("count", [4, 5, 8])
def test_each_frame_match_that_is_advised_works(tmp_path, count):
    write(tmp_path, [6])
    stored = rewrite_video(tmp_path / VIDEO, count)
    edit_table(tmp_path / EPISODE_TABLE, [FROM, TO])
    if count > 6:
        edit_table(tmp_path / DATA, timestamp=lambda old: np.float32(old) + np.float32(0.03))
    with pytest.raises(fd.DataError, match="leave the episode out") as raised:
        frames(LeRobot(tmp_path))
    advised = [match for match in ("row", "timestamp") if f'"{match}"' in raised.value.fix]
    assert advised == {4: [], 5: ["timestamp"], 8: ["row", "timestamp"]}[count]
    for match in advised:
        expected = stored[np.minimum(np.arange(6), count - 1)]
        np.testing.assert_array_equal(frames(LeRobot(tmp_path, frame_match=match)), expected)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("kind", ["data", "videos"])
@pytest.mark.parametrize("place", [0, -1])
def test_missing_files_are_left_out_with_episodes(tmp_path, version, kind, place):
    if version == 2:
        write_v2(tmp_path, make_episodes([3, 4, 5]))
    else:
        write(tmp_path, [3, 4, 5], episodes_per_file=1)
    videos = sorted(tmp_path.glob("videos/**/*.mp4"))
    del videos[place]
    sorted(tmp_path.glob(f"{kind}/**/*[0-9].*"))[place].unlink()
    with pytest.raises(fd.DataError, match="episodes="):
        LeRobot(tmp_path)
    source = LeRobot(tmp_path, episodes=[1, 2] if place == 0 else [0, 1])
    np.testing.assert_array_equal(frames(source), decode_all(*videos))


def test_a_depth_camera_is_left_out_with_cameras(clean, root):
    edit_info(root, features={"depth": {"dtype": "video", "info": {"is_depth_map": True}}})
    with pytest.raises(fd.DataError, match="cameras="):
        LeRobot(root)
    np.testing.assert_array_equal(frames(LeRobot(root, cameras=[CAMERA])), truth(clean))


def test_advice_about_arguments(clean):
    root = clean.root
    with pytest.raises(fd.DataError, match="give the folder that holds meta/"):
        LeRobot(root / "meta")
    with pytest.raises(fd.DataError, match=r"such as 0\.10000, or delta_steps="):
        LeRobot(root, delta_timestamps={"action": [0.13]})
    by_time, by_steps = {"delta_timestamps": {"action": [0.10000]}}, {"delta_steps": {"action": [1]}}
    for window in (by_time, by_steps):
        np.testing.assert_array_equal(LeRobot(root, **window)[0]["action"], clean.episodes[0]["action"][1:2])
    with pytest.raises(fd.DataError, match="lower drop_last_frames"):
        LeRobot(root, drop_last_frames=12)
    assert len(LeRobot(root, drop_last_frames=11)) == 1
    clash = {"observation.state": "action"}
    with pytest.raises(fd.DataError, match="rename the other too, or leave it out with columns="):
        LeRobot(root, rename=clash)
    for mended in (
        {"rename": clash | {"action": "old"}},
        {"rename": clash, "columns": ["observation.state"]},
    ):
        assert LeRobot(root, **mended)[0]["action"].shape == (3,)


def test_advice_about_tables(tmp_path):
    table = pa.table({"episode_index": [0, 1, 0], "speed": [1.0, 2.0, 3.0], "grip": [[1.0], [2.0], None]})
    with pytest.raises(fd.DataError, match="sort the rows by 'episode_index'"):
        Windows(table)
    pq.write_table(table.sort_by("episode_index"), path := tmp_path / "rows.parquet")
    with pytest.raises(fd.DataError, match="columns="):
        list(Windows(path))
    assert [sample["speed"] for sample in Windows(path, columns=["speed"])] == [1, 3, 2]
    with pytest.raises(ValueError, match=r"needs fps\. Give it, or count in rows with delta_steps"):
        Windows(path, delta_timestamps={"speed": [0.5]})
    for window in ({"delta_timestamps": {"speed": [0.5]}, "fps": 2}, {"delta_steps": {"speed": [1]}}):
        assert Windows(path, columns=[], **window)[0]["speed"].tolist() == [3]
    with pytest.raises(TypeError, match=r"Give it the files or the fd\.Table, and call \.map"):
        Windows(fd.Table(path).map(dict))
    assert len(Windows(fd.Table(path), columns=["speed"]).map(dict)) == 3


def test_wrong_lengths_are_left_out_with_episodes(clean, root):
    edit_table(root / EPISODE_TABLE, length=lambda old: [*old[:4], old[4] + 1])
    with pytest.raises(fd.DataError, match="leave these episodes out with episodes="):
        list(LeRobot(root, cameras=[]))
    np.testing.assert_array_equal(frames(LeRobot(root, episodes="0:3")), truth(clean, range(3)))
