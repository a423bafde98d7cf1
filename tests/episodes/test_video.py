import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import psutil
import pytest

import flash_data as fd
from examples.toy_robot import write_video
from flash_data.codecs import video
from flash_data.codecs.video import Video
from flash_data.support import counters
from tests.episodes.support import decode_all, frames_of


def drifting(count):
    """Frames that are alike, so that encoders use B-frames."""
    scene = frames_of(1, size=(64, 256))[0]
    return [scene[:, step : step + 64] for step in range(count)]


def read(path, numbers):
    found = dict(Video(str(path), version=os.stat(path).st_mtime_ns).frames(np.array(numbers)))
    return np.stack([found[place] for place in range(len(numbers))]).transpose(0, 3, 1, 2)


def encode(path, encoder="libx264", times=range(40), audio=False, settings=(), **muxer):
    with av.open(str(path), "w", options=muxer) as container:
        sound = container.add_stream("aac", 8000, layout="mono") if audio else None
        stream = container.add_stream(encoder, 10, options={"g": "9"})
        stream.width = stream.height = 64
        for name, value in dict(settings).items():
            setattr(stream.codec_context, name, value)
        for pixels, time in zip(drifting(len(times)), times, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
            frame.pts, frame.time_base = time, Fraction(1, 10)
            container.mux(stream.encode(frame))
            if sound:
                samples = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.float32), "fltp", "mono")
                samples.sample_rate, samples.pts = 8000, time * 800
                container.mux(sound.encode(samples))
        container.mux(stream.encode())


def assert_random_access(path):
    expected, rng = decode_all(path), np.random.default_rng(0)
    with av.open(str(path)) as container:
        times = [frame.time for frame in container.decode(video=0)]
    np.testing.assert_allclose(Video(str(path)).index().times, times, atol=1e-3)
    picks = [[number] for number in range(len(expected))]
    picks += [np.unique(rng.integers(0, len(expected), size)) for size in (2, 5, 5, 12, 200)]
    for numbers in picks:
        np.testing.assert_array_equal(read(path, numbers), expected[numbers])


@pytest.mark.parametrize(
    ("codec", "spacing"), [("av1", 2), ("av1", 17), ("h264", 2), ("h264", 250), ("hevc", 9)]
)
def test_any_frames_equal_those_of_a_plain_decode(tmp_path, codec, spacing):
    write_video(tmp_path / "a.mp4", drifting(40), 10, codec, spacing)
    assert Video(str(tmp_path / "a.mp4")).index().key_spacing == pytest.approx(min(spacing, 40), abs=3)
    assert_random_access(tmp_path / "a.mp4")


@pytest.mark.parametrize(
    "options",
    [
        {"movflags": "frag_keyframe+empty_moov"},
        {"movflags": "faststart+negative_cts_offsets"},
        {"audio": True},
        {"encoder": "mpeg4"},
        {"times": [step * step // 8 + step for step in range(30)]},
        {"times": range(7, 40)},
        {"times": range(-4, 30)},
        {"settings": {"colorspace": 1, "color_range": 2}, "movflags": "write_colr"},
    ],
    ids=["fragmented", "negative offsets", "audio", "other codec", "uneven", "late", "cut", "bt709"],
)
def test_other_kinds_of_mp4(tmp_path, options):
    encode(tmp_path / "a.mp4", **options)
    assert_random_access(tmp_path / "a.mp4")


def test_only_the_needed_packets_are_decoded(tmp_path):
    write_video(tmp_path / "a.mp4", drifting(40), 10, "av1", 2)
    with counters.collecting() as figures:
        read(tmp_path / "a.mp4", [3, 4, 5, 30])
    assert figures["video_packets"] == len([2, 3, 4, 5, 30])


def test_files_and_decoders_stay_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(video, "MAX_IDLE_DECODERS", 3)
    before = psutil.Process().num_fds()
    for number in range(1, 7):
        write_video(tmp_path / f"{number}.mp4", frames_of(2, size=(16, 16 * number)), 10, "h264")
        assert read(tmp_path / f"{number}.mp4", [1]).shape == (1, 3, 16, 16 * number)
    assert len(video._idle) == 3
    assert psutil.Process().num_fds() <= before


@pytest.mark.timeout(60)
def test_threads_and_forked_processes_agree(tmp_path):
    write_video(path := tmp_path / "a.mp4", drifting(40), 10, "av1", 2)
    expected, picks = decode_all(path), [(path, [n, n + 1, n + 9]) for n in range(30)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda pick: read(*pick), picks))
    with multiprocessing.get_context("fork").Pool(2) as processes:
        results += processes.starmap(read, picks)
    for result, (_, numbers) in zip(results, picks * 2, strict=True):
        np.testing.assert_array_equal(result, expected[numbers])


@pytest.mark.parametrize("muxer", [{}, {"movflags": "faststart"}])
def test_a_cut_file_is_named(tmp_path, muxer):
    encode(path := tmp_path / "a.mp4", **muxer)
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(fd.DataError, match=r"a\.mp4.*cut short"):
        read(path, [0])


@pytest.mark.parametrize("codec", ["av1", "h264"])
def test_a_damaged_packet_fails_alone(tmp_path, codec):
    write_video(path := tmp_path / "a.mp4", drifting(12), 10, codec, 2)
    expected, index, data = decode_all(path), Video(str(path)).index(), bytearray(path.read_bytes())
    data[index.offsets[4] : index.offsets[5]] = b"\xff" * int(index.sizes[4])
    path.write_bytes(data)
    with pytest.raises(fd.DataError, match=r"a\.mp4.*damaged"):
        read(path, [5])
    np.testing.assert_array_equal(read(path, [0, 7]), expected[[0, 7]])


def test_another_kind_of_file_is_named(tmp_path):
    (tmp_path / "a.mp4").write_text("<html>Sign in first</html>")
    with pytest.raises(fd.DataError, match="not an MP4"):
        read(tmp_path / "a.mp4", [0])
