"""Frames of MP4 files by number, through PyAV.

Packets are fetched with ranged reads and fed to pooled decoders, so no file stays open and a forked
process shares no file position with its parent.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np

from flash_data.codecs.video_index import Codec, ReadAt, VideoIndex, read_index
from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.io.transfer import Download
from flash_data.io.transports import Options
from flash_data.support import counters
from flash_data.support.descriptors import read_at
from flash_data.support.optional import require
from flash_data.support.pools import Idle, Recent

MAX_IDLE_DECODERS = 32
_INDEX_BYTES = 256 << 20
_READ_BYTES = 8 << 20
_DAMAGED = 'fetch the file again, or pass on_error="skip"'
_LIMITED_RANGE, _FULL_RANGE = 1, 2
# By H.273's number, swscale's. A video that names no matrix is BT.601, as FFmpeg takes it.
_MATRICES = {0: 5, 1: 1, 2: 5, 3: 5, 4: 4, 5: 5, 6: 5, 7: 7, 9: 9}

_indexes = Recent[VideoIndex](_INDEX_BYTES, lambda index: index.nbytes + 2048)
_decoders = Idle(MAX_IDLE_DECODERS)


@dataclass(frozen=True)
class Video:
    """One file. `version` is anything that changes with its content; `size` is in bytes, where known."""

    url: str
    size: int | None = None
    version: Any = None
    options: Options = field(default=None, compare=False, repr=False)

    def index(self) -> VideoIndex:
        return _indexes.get(self, self._read_index)

    def frames(self, numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Decode these distinct, ascending frames, each once. Gives (place in `numbers`, RGB [H, W, 3])."""
        index = self.index()
        packets, starts = index.packets[numbers], index.starts[numbers]
        # A run ends where jumping to the next key frame skips packets.
        jumps = np.flatnonzero(starts[1:] > np.maximum.accumulate(packets)[:-1] + 1) + 1
        wanted = packets.tolist()
        with self._reader() as read, _decoder(index.codec) as decoder:
            for first, end in pairwise([0, *jumps.tolist(), len(wanted)]):
                places = dict(zip(wanted[first:end], range(first, end), strict=True))
                yield from decoder.run(_packets(read, index, int(starts[first]), max(places) + 1), places)

    def _read_index(self) -> VideoIndex:
        with self._reader() as read:
            size = remote.stat(self.url, options=self.options).size if self.size is None else self.size
            if size is None:
                raise DataError("the video's size is unknown", fix="download the data set first")
            return read_index(read, size, lambda: remote.open_seekable(self.url, options=self.options))

    @contextmanager
    def _reader(self) -> Iterator[ReadAt]:
        """Ranged reads. Faults inside the block get this file's name."""
        try:
            if remote.is_local(self.url):
                with remote.local_errors(self.url), open(self.url, "rb", buffering=0) as file:
                    yield lambda offset, size: read_at(file.fileno(), size, offset)
            else:
                yield lambda offset, size: Download(self.url, self.options, offset, offset + size).read_all()
        except DataError as error:
            error.file = error.file or remote.redact(self.url)
            raise


def release() -> None:
    """Free the decoders that are not in use."""
    _decoders.clear()


def _packets(read: ReadAt, index: VideoIndex, first: int, end: int) -> Iterator[tuple[int, memoryview]]:
    offsets, sizes = index.offsets[first:end].tolist(), index.sizes[first:end].tolist()
    last = max(offset + size for offset, size in zip(offsets, sizes, strict=True))
    block, base = memoryview(b""), 0
    for number, offset, size in zip(range(first, end), offsets, sizes, strict=True):
        if not base <= offset <= base + len(block) - size:
            block, base = memoryview(read(offset, max(size, min(last - offset, _READ_BYTES)))), offset
            if len(block) < size:
                raise DataError("the video is cut short", fix=_DAMAGED)
        yield number, block[offset - base : offset - base + size]


@contextmanager
def _decoder(codec: Codec) -> Iterator[_Decoder]:
    av = require("av", "episodes")
    try:
        decoder = _decoders.take(codec) or _Decoder(av, codec)
        yield decoder
    except av.FFmpegError as error:
        raise DataError(f"the video is damaged ({error.strerror})", fix=_DAMAGED) from error
    _decoders.give_back(codec, decoder)  # not after a fault, which leaves it in an unknown state


class _Decoder:
    def __init__(self, av: Any, codec: Codec) -> None:
        self._packet = av.Packet
        self._context = context = av.CodecContext.create(codec.name, "r")
        context.thread_count = 1  # the loader has its own workers, and a decoder's would not survive a fork
        context.options = {"err_detect": "explode"}  # instead of painting over damage
        context.width, context.height = codec.width, codec.height
        if codec.extradata:
            context.extradata = codec.extradata
        if codec.colors is not None:
            context.colorspace, context.color_range = codec.colors
        self._can_skip = codec.name == "h264"
        self._converters: dict[tuple[int, int], Callable[[Any], Any]] = {}  # by colour space and range

    def run(
        self, packets: Iterator[tuple[int, memoryview]], places: dict[int, int]
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Decode from a key packet on, and give the frames of the packets in `places`, which is emptied."""
        context, decoded = self._context, 0
        for number, data in packets:
            packet = self._packet(len(data))  # FFmpeg reads past the end of a buffer, so it must be its own
            packet.update(data)
            packet.pts = number
            if self._can_skip:
                context.skip_frame = "DEFAULT" if number in places else "NONREF"
            decoded += 1
            yield from self._wanted(context.decode(packet), places)
        if places:
            yield from self._wanted(context.decode(None), places)
        context.flush_buffers()
        counters.count("video_packets", decoded)
        if places:
            raise DataError(f"the video is damaged: packet {min(places)} gives no frame", fix=_DAMAGED)

    def _wanted(self, frames: list[Any], places: dict[int, int]) -> Iterator[tuple[int, np.ndarray]]:
        for frame in frames:
            place = places.pop(frame.pts, None)
            if place is None:
                continue
            if frame.is_corrupt:
                raise DataError(f"the video is damaged at packet {frame.pts}", fix=_DAMAGED)
            colors = frame.colorspace, frame.color_range
            if colors not in self._converters:
                self._converters[colors] = _converter(frame)
            plane = self._converters[colors](frame).planes[0]
            shape, strides = (plane.height, plane.width, 3), (plane.line_size, 3, 1)
            yield place, np.ndarray(shape, np.uint8, plane, 0, strides)


def _converter(frame: Any) -> Callable[[Any], Any]:
    """To RGB, for frames like this one. PyAV before 17 takes all for limited-range BT.601 unless told."""
    av, pixels = require("av", "episodes"), frame.format
    if len(pixels.components) == 1 and pixels.components[0].bits > 8:
        raise DataError(
            f"the video holds depth ({pixels.name}), which is not supported",
            fix="leave this camera out with cameras=[...]",
        )
    if frame.colorspace not in _MATRICES:
        raise DataError(
            f"the video has the colour matrix {frame.colorspace} of H.273, which is not supported",
            fix="encode it again as BT.709, or leave this camera out with cameras=[...]",
        )
    matrix = _MATRICES[frame.colorspace]
    is_full = frame.color_range == _FULL_RANGE or pixels.name.startswith("yuvj")
    return partial(
        av.video.reformatter.VideoReformatter().reformat,
        format="rgb24",
        src_colorspace=matrix,
        dst_colorspace=1 if matrix == 5 else 5,  # RGB has none, but those releases heed only a difference
        src_color_range=_FULL_RANGE if is_full else _LIMITED_RANGE,
        dst_color_range=_FULL_RANGE,
        **_single_threaded(),
    )


@cache
def _single_threaded() -> dict[str, int]:
    """Newer PyAV converts colours on a thread per core unless told otherwise; older PyAV cannot be."""
    av = require("av", "episodes")
    try:
        av.video.reformatter.VideoReformatter().reformat(av.VideoFrame(2, 2, "rgb24"), threads=1)
    except TypeError:
        return {}
    return {"threads": 1}
