"""Frames of MP4 files by number, through PyAV.

FFmpeg reads the same tables, but PyAV gives presentation times only by reading every packet. With the
tables in arrays, a frame costs one ranged read and a pooled decoder. So no file stays open, and a forked
process shares no file position with its parent.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.io.local import read_at
from flash_data.io.transfer import Download
from flash_data.io.transports import Options
from flash_data.support import counters, locks
from flash_data.support.buffers import Recent
from flash_data.support.optional import require

ReadAt = Callable[[int, int], bytes]

MAX_FRAMES = 50_000_000
_MAX_TABLE_BYTES = 1 << 30
_MAX_TOP_BOXES = 1_000_000
_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"skip", b"wide")
_VISUAL_ENTRY_BYTES = 78
# Sample entry -> FFmpeg's decoder, and the box that configures it.
_CODECS = {
    b"av01": ("libdav1d", b"av1C"),
    b"avc1": ("h264", b"avcC"),
    b"avc3": ("h264", b"avcC"),
    b"hev1": ("hevc", b"hvcC"),
    b"hvc1": ("hevc", b"hvcC"),
}
MAX_IDLE_DECODERS = 32
_INDEX_BYTES = 256 << 20
_READ_BYTES = 8 << 20
_FETCH = "fetch the file again"
_DAMAGED = 'fetch the file again, or pass on_error="skip"'
_LIMITED_RANGE, _FULL_RANGE = 1, 2
# By H.273's number, swscale's. A video that names no matrix is BT.601, as FFmpeg takes it.
_MATRICES = {0: 5, 1: 1, 2: 5, 3: 5, 4: 4, 5: 5, 6: 5, 7: 7, 9: 9}

_indexes: Recent[VideoIndex] = Recent(_INDEX_BYTES, lambda index: index.nbytes + 2048)
_idle: list[_Decoder] = []  # the one used last is at the end
_pooling = locks.Lock()
locks.after_fork(_pooling, lambda _: _idle.clear())


class Codec(NamedTuple):
    """All that a decoder is made from. Videos that agree on it share decoders."""

    name: str
    extradata: bytes
    width: int
    height: int
    colors: tuple[int, int] | None = None  # FFmpeg's colour space and range, where the container has them


@dataclass(frozen=True)
class VideoIndex:
    """Packets are numbered as they are stored, and frames as they are shown.

    Attributes:
        offsets, sizes: Each packet's bytes.
        times: Each frame's time in seconds, ascending, in steps of `tick`.
        packets: The packet that holds each frame.
        starts: The key packet from which each frame can be decoded.
    """

    codec: Codec
    tick: float
    offsets: np.ndarray
    sizes: np.ndarray
    times: np.ndarray
    packets: np.ndarray
    starts: np.ndarray

    @property
    def nbytes(self) -> int:
        return sum(a.nbytes for a in (self.offsets, self.sizes, self.times, self.packets, self.starts))

    @property
    def key_spacing(self) -> int:
        """The usual number of frames from one key frame to the next."""
        lengths = np.unique(self.starts, return_counts=True)[1]
        return int(np.sort(lengths)[len(lengths) * 3 // 4])


def _movie_box(read: ReadAt, size: int) -> memoryview:
    position = 0
    for _ in range(_MAX_TOP_BOXES):
        head = read(position, min(16, size - position)) if position < size else b""
        if position == 0 and head[4:8] not in _FIRST_BOXES:
            raise DataError("it is not an MP4 file", fix="repack it: ffmpeg -i FILE -c copy FILE.mp4")
        if len(head) < 8:
            break
        kind, header, length = _box_header(head, 0, size - position)
        if position + length > size:
            break
        if kind == b"moov":
            if length > _MAX_TABLE_BYTES:
                raise DataError(f"its MP4 tables take {length} bytes, above the limit of {_MAX_TABLE_BYTES}")
            return memoryview(read(position + header, length - header))
        position += length
    raise DataError("the video is cut short or was never finished", fix="fetch or record the file again")


def _box_header(data: bytes | memoryview, position: int, left: int) -> tuple[bytes, int, int]:
    length, kind = struct.unpack_from(">I4s", data, position)
    header = 8
    if length == 1:
        header, length = 16, struct.unpack_from(">Q", data, position + 8)[0]
    length = length or left
    if length < header:
        raise ValueError(f"a box of {length} bytes")
    return kind, header, length


def _boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    position = 0
    while position + 8 <= len(data):
        kind, header, length = _box_header(data, position, len(data) - position)
        yield kind, data[position + header : position + length]
        position += length


def _table(box: memoryview, columns: int, dtype: str = ">u4") -> np.ndarray:
    count = struct.unpack_from(">I", box, 4)[0]
    return np.frombuffer(box, dtype, count * columns, 8).astype(np.int64).reshape(count, columns)


def _spread(runs: np.ndarray, count: int) -> np.ndarray:
    """Expand (repeats, value) rows to `count` values."""
    if runs[:, 0].sum() != count or runs[:, 0].min() < 0:
        raise ValueError("tables of different lengths")
    return np.repeat(runs[:, 1], runs[:, 0])


def _timescale(header: memoryview) -> int:
    return struct.unpack_from(">I", header, 20 if header[0] else 12)[0]


def _from_tables(movie: memoryview, size: int) -> VideoIndex | None:
    """None for fragmented files, other codecs and edits that rearrange the video."""
    top = dict(_boxes(movie))
    for track in (dict(_boxes(body)) for kind, body in _boxes(movie) if kind == b"trak"):
        media = dict(_boxes(track[b"mdia"]))
        if media[b"hdlr"][8:12] == b"vide":
            break
    else:
        raise DataError("it has no video track")
    tables = dict(_boxes(dict(_boxes(media[b"minf"]))[b"stbl"]))
    codec = _codec(tables[b"stsd"])
    edits = _edits(track)
    shown = [start for _, start in edits if start >= 0]
    if b"mvex" in top or b"stsz" not in tables or codec is None or len(shown) > 1:
        return None
    offsets, sizes = _places(tables, size)
    durations = _spread(_table(tables[b"stts"], 2), len(sizes))
    ticks = np.cumsum(durations) - durations
    if b"ctts" in tables:
        ticks += _spread(_table(tables[b"ctts"], 2, ">i4"), len(sizes))
    ticks -= shown[0] if shown else ticks.min()
    keys = _table(tables[b"stss"], 1)[:, 0] - 1 if b"stss" in tables else np.arange(len(sizes))
    delay = edits[0][0] / _timescale(top[b"mvhd"]) if edits and edits[0][1] < 0 else 0.0
    return _assemble(codec, 1 / _timescale(media[b"mdhd"]), offsets, sizes, ticks, keys, ticks >= 0, delay)


def _codec(descriptions: memoryview) -> Codec | None:
    entries = list(_boxes(descriptions[8:]))
    if len(entries) > 1:
        raise DataError("the video changes its encoding midway", fix="encode it again in one piece")
    kind, entry = entries[0]
    if kind not in _CODECS:
        return None
    name, configuration = _CODECS[kind]
    width, height = struct.unpack_from(">HH", entry, 24)
    boxes = dict(_boxes(entry[_VISUAL_ENTRY_BYTES:]))
    colors = None
    if b"colr" in boxes and boxes[b"colr"][:4] == b"nclx":
        matrix, full_range = struct.unpack_from(">HB", boxes[b"colr"], 8)
        colors = matrix, _FULL_RANGE if full_range & 0x80 else _LIMITED_RANGE
    elif b"colr" in boxes and boxes[b"colr"][:4] == b"nclc":  # QuickTime's, which states no range
        colors = struct.unpack_from(">H", boxes[b"colr"], 8)[0], 0
    return Codec(name, bytes(boxes[configuration]), width, height, colors)


def _edits(track: dict[bytes, memoryview]) -> list[tuple[int, int]]:
    """Each edit's duration and where in the track it starts; a negative start is a pause."""
    box = dict(_boxes(track[b"edts"])).get(b"elst") if b"edts" in track else None
    if box is None:
        return []
    layout = struct.Struct(">Qq4x" if box[0] else ">Ii4x")
    count = struct.unpack_from(">I", box, 4)[0]
    return list(layout.iter_unpack(box[8 : 8 + count * layout.size]))


def _places(tables: dict[bytes, memoryview], size: int) -> tuple[np.ndarray, np.ndarray]:
    """Packets lie end to end in chunks, and only chunks have offsets."""
    common_size, count = struct.unpack_from(">II", tables[b"stsz"], 4)
    if not 0 < count <= MAX_FRAMES:
        raise DataError(f"the video has {count} frames; it must have 1 to {MAX_FRAMES}")
    if count * common_size > size:
        raise DataError(f"the video is cut short at {size} bytes", fix=_FETCH)
    sizes = np.full(count, common_size) if common_size else _table(tables[b"stsz"][4:], 1)[:, 0]
    chunks = (_table(tables[b"co64"], 1, ">u8") if b"co64" in tables else _table(tables[b"stco"], 1))[:, 0]
    runs = _table(tables[b"stsc"], 3)
    repeats = np.diff(runs[:, 0], append=len(chunks) + 1)
    per_chunk = _spread(np.stack([repeats, runs[:, 1]], 1), len(chunks))
    before = np.cumsum(sizes) - sizes
    shifts = chunks - before[np.cumsum(per_chunk) - per_chunk]
    return before + _spread(np.stack([per_chunk, shifts], 1), count), sizes


def _from_packets(url: str, options: Options) -> VideoIndex:
    """FFmpeg reads the whole file."""
    av = require("av", "episodes")
    try:
        with remote.open_seekable(url, options=options) as file, av.open(file, format="mp4") as container:
            stream = container.streams.video[0]
            context = stream.codec_context
            if context is None:
                raise DataError("PyAV has no decoder for its codec", fix="encode it as AV1 or H.264")
            colors = context.colorspace, context.color_range
            codec = Codec(
                context.name, bytes(context.extradata or b""), context.width, context.height, colors
            )
            tick = float(stream.time_base)
            found = [
                (packet.pos, packet.size, packet.pts, packet.is_keyframe, packet.is_discard)
                for packet in container.demux(stream)
                if packet.size and packet.pts is not None and packet.pos is not None
            ]
    except av.FFmpegError as error:
        raise DataError(f"the video cannot be read ({error.strerror})", fix=_FETCH) from error
    offsets, sizes, ticks, is_key, hidden = np.array(found, np.int64).reshape(-1, 5).T
    return _assemble(codec, tick, offsets, sizes, ticks, np.flatnonzero(is_key), hidden == 0, 0.0)


def _assemble(
    codec: Codec,
    tick: float,
    offsets: np.ndarray,
    sizes: np.ndarray,
    ticks: np.ndarray,
    keys: np.ndarray,
    shown: np.ndarray,
    delay: float,
) -> VideoIndex:
    packets = np.argsort(ticks, kind="stable")
    packets = packets[shown[packets]]
    if not len(packets) or not len(keys):
        raise DataError("the video has no frame that can be shown", fix="fetch or record the file again")
    # A frame stored after a key frame but shown before it depends on the group before.
    groups = np.searchsorted(keys, packets, side="right") - 1
    groups -= ticks[packets] < ticks[keys[groups]]
    starts = keys[np.maximum(groups, 0)]
    if (starts > packets).any() or (np.diff(starts) < 0).any():
        raise DataError("the video has frames that no key frame leads to", fix="encode it again")
    times = ticks[packets] * tick + delay
    return VideoIndex(
        codec,
        tick,
        offsets,
        sizes.astype(np.uint32),
        times,
        packets.astype(np.int32),
        starts.astype(np.int32),
    )


@dataclass(frozen=True)
class Video:
    """One file. `version` is anything that changes with its content; `size` is in bytes, where known."""

    url: str
    size: int | None = None
    version: Any = None
    options: Options = field(default=None, compare=False, repr=False)

    def index(self) -> VideoIndex:
        """That of the file's first video track."""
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
            try:
                index = _from_tables(_movie_box(read, size), size) or _from_packets(self.url, self.options)
            except (struct.error, ValueError, KeyError, IndexError, ZeroDivisionError) as error:
                raise DataError(f"its MP4 tables are damaged ({error!r})", fix=_FETCH) from error
            if index.offsets.min() < 0 or (index.offsets + index.sizes).max() > size:
                raise DataError(f"the video is cut short at {size} bytes", fix=_FETCH)
            return index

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
    with _pooling:
        _idle.clear()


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
        decoder = _idle_decoder(codec) or _Decoder(av, codec)
        yield decoder
    except av.FFmpegError as error:
        raise DataError(f"the video is damaged ({error.strerror})", fix=_DAMAGED) from error
    with _pooling:  # not after a fault, which leaves it in an unknown state
        _idle.append(decoder)
        del _idle[:-MAX_IDLE_DECODERS]


def _idle_decoder(codec: Codec) -> _Decoder | None:
    with _pooling:
        for decoder in reversed(_idle):
            if decoder.codec == codec:
                _idle.remove(decoder)
                return decoder
    return None


class _Decoder:
    def __init__(self, av: Any, codec: Codec) -> None:
        self.codec = codec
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
        context = self._context
        decoded = 0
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
    av = require("av", "episodes")
    pixels = frame.format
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
