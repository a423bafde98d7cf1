"""Colours against the standards' own formulas, and not against PyAV, whose releases differ."""

import itertools

import av
import numpy as np
import pytest

import flash_data as fd
from flash_data.codecs.video import Video
from flash_data.episodes import LeRobot
from tests.episodes.support import CAMERA, VIDEO, write

YUV = (83, 134, 196)
# By H.273's number for the matrix: the weights of red and blue. 2 is "unspecified".
WEIGHTS = {1: (0.2126, 0.0722), 2: (0.299, 0.114), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}
ENCODINGS = {
    "h264": ("libx264", "yuv420p", {"qp": "0"}, {}),
    "h264, 4:4:4": ("libx264", "yuv444p", {"qp": "0"}, {}),
    "h264, 10 bits": ("libx264", "yuv420p10le", {"qp": "0"}, {}),
    "h264, fragmented": ("libx264", "yuv420p", {"qp": "0"}, {"movflags": "frag_keyframe+empty_moov"}),
    "hevc": ("libx265", "yuv420p", {"x265-params": "log-level=none:bframes=0:lossless=1"}, {}),
    "av1": ("libsvtav1", "yuv420p", {"crf": "1"}, {}),
    "mpeg4, told by its container": ("mpeg4", "yuv420p", {"qmax": "2"}, {"movflags": "write_colr"}),
}


def rgb_of(matrix, is_full):
    y, u, v = YUV
    y, chroma = (y, 1) if is_full else ((y - 16) * 255 / 219, 255 / 224)
    red_weight, blue_weight = WEIGHTS[matrix]
    red, blue = y + 2 * (1 - red_weight) * (v - 128) * chroma, y + 2 * (1 - blue_weight) * (u - 128) * chroma
    return np.array([red, (y - red_weight * red - blue_weight * blue) / (1 - red_weight - blue_weight), blue])


def write_flat(path, matrix, is_full, encoding="h264", count=2):
    codec, pixels, options, muxing = ENCODINGS[encoding]
    with av.open(str(path), "w", options=muxing) as container:
        stream = container.add_stream(codec, 10, options=options)
        stream.width, stream.height, stream.pix_fmt = 64, 64, pixels
        colors = matrix, 2 if is_full else 1
        stream.codec_context.colorspace, stream.codec_context.color_range = colors
        stream.codec_context.color_primaries = stream.codec_context.color_trc = 1
        for _ in range(count):
            frame = av.VideoFrame(64, 64, pixels)
            frame.colorspace, frame.color_range = colors
            for plane, value in zip(frame.planes, YUV, strict=True):
                deep = "10" in pixels
                plane.update(np.full(plane.buffer_size >> deep, value << 2 * deep, "<u2" if deep else "u1"))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def test_the_formula_gives_the_published_value():
    assert rgb_of(1, False).round().tolist() == [200, 40, 91]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_each_matrix_and_range_gives_its_colour(tmp_path, encoding, monkeypatch):
    monkeypatch.setenv("SVT_LOG", "0")
    for matrix, is_full in itertools.product(WEIGHTS, (False, True)):
        write_flat(path := tmp_path / f"{matrix}-{is_full}.mp4", matrix, is_full, encoding)
        for _, pixels in Video(str(path)).frames(np.arange(2)):
            assert np.abs(pixels - rgb_of(matrix, is_full)).max() < 3.5, (matrix, is_full, pixels[0, 0])


@pytest.mark.parametrize("options", [{}, {"image_size": 16}, {"block_shuffle": 20}])
def test_a_data_set_has_those_colours(tmp_path, options):
    write(tmp_path, [20], size=(64, 64))
    write_flat(tmp_path / VIDEO, 1, False, count=20)
    frames = LeRobot(tmp_path, **options).get_batch(np.arange(20)).columns[CAMERA]
    assert np.abs(frames.transpose(0, 2, 3, 1) - np.array([200, 40, 90])).max() <= 2


def test_a_matrix_that_cannot_be_converted_is_refused(tmp_path):
    write(tmp_path, [2], size=(64, 64))
    write_flat(tmp_path / VIDEO, 8, False)
    with pytest.raises(fd.DataError, match=r"file-000\.mp4.*matrix 8"):
        LeRobot(tmp_path)
