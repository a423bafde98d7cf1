"""Writers of each format, made from its description and independent of the readers."""

import io
import struct
import tarfile

import numpy as np

EVENT = np.dtype([("x", "<i2"), ("y", "<i2"), ("t", "<i8"), ("p", "i1")])
SENSOR = (40, 30, 2)


def events_of(t, x=0, y=0, p=1):
    events = np.zeros(len(t), EVENT)
    events["t"], events["x"], events["y"], events["p"] = t, x, y, p
    return events


def random_events(count, seed=0, duration=200_000, size=SENSOR, start=100):
    rng = np.random.default_rng(seed)
    x, y, p = rng.integers(size, size=(count, 3)).T
    return events_of(start + np.sort(rng.integers(duration, size=count)), x, y, p)


def same(a, b):
    return a.dtype == b.dtype and a.tobytes() == b.tobytes()


def columns(events):
    return (events[field].astype(np.int64) for field in "xytp")


def bin_bytes(events):
    x, y, t, p = columns(events)
    return np.stack([x, y, p << 7 | t >> 16, t >> 8, t], 1).astype(np.uint8).tobytes()


def dat_bytes(events, header=b"% Data file containing CD events.\n% Version 2\n% Height 30\n% Width 40\n"):
    x, y, t, p = columns(events)
    return header + b"\x0c\x08" + np.stack([t, p << 28 | y << 14 | x], 1).astype("<u4").tobytes()


def evt2_bytes(events, header=b"% evt 2.0\n% geometry 40x30\n"):
    x, y, t, p = columns(events)
    ticks = np.flatnonzero(np.diff(t >> 6, prepend=-1))
    words = np.insert(p << 28 | (t & 63) << 22 | x << 11 | y, ticks, 8 << 28 | (t[ticks] >> 6) & 0xFFFFFFF)
    return header + words.astype("<u4").tobytes()


def evt21_bytes(events, header=b"% format EVT21;height=30;width=40\n% end\n"):
    """Neighbours in a row share a word where their order allows. Words of other kinds lie between."""
    words, high, open_word = [], None, None
    for x, y, t, p in events.tolist():
        if t >> 6 != high:
            high, open_word = t >> 6, None
            words += [[0xE << 28, 0xFFFFFFFF], [0xA << 28 | 1, 0], [8 << 28 | high & 0xFFFFFFF, 0]]
        upper, bit = p << 28 | (t & 63) << 22 | (x & ~31) << 11 | y, 1 << x % 32
        if open_word is None or open_word[0] != upper or open_word[1] >= bit:
            words.append(open_word := [upper, 0])
        open_word[1] |= bit
    return header + np.array(words, "<u4")[:, :: 1 if b"legacy" in header else -1].tobytes()


def evt3_bytes(events, header=b"% format EVT3;height=30;width=40\n% end\n"):
    """Every third event goes as a vector with one bit set. Gaps must be under 8 seconds."""
    words, high = [], None
    for number, (x, y, t, p) in enumerate(events.tolist()):
        if t >> 12 != high:
            high = t >> 12
            words.append(0x8000 | high & 0xFFF)
        words += [0x6000 | t & 0xFFF, y]
        if number % 3 == 0 and x >= 15:
            words += [0x3000 | p << 11 | x - 15, 0x4000, 0x5000 | 1 << 3]
        else:
            words.append(0x2000 | p << 11 | x)
    return header + np.array(words, "<u2").tobytes()


def aedat2_bytes(events, chip="DVS128"):
    """Among the events are records of other kinds."""
    x, y, t, p = columns(events)
    addresses, other = (
        (y << 22 | x << 12 | p << 11, 1 << 31) if "Davis" in chip else (y << 8 | x << 1 | p, 1 << 15)
    )
    records = np.insert(np.stack([addresses, t], 1), np.arange(0, len(t), 7), [other | 5, 0], axis=0)
    header = f"#!AER-DAT2.0\r\n# This is a raw AE data file - do not edit\r\n# AEChip: chip.{chip}\r\n"
    return header.encode() + records.astype(">u4").tobytes()


def aedat3_bytes(events, packet=50):
    """Between the packets are others, and each has an invalid event and spare room."""
    parts = [b"#!AER-DAT3.1\r\n#Format: RAW\r\n#Source 1: DVS128\r\n#!END-HEADER\r\n"]
    edges = np.union1d(np.arange(packet, len(events), packet), np.flatnonzero(np.diff(events["t"] >> 31)) + 1)
    for part in np.split(events, edges.astype(int)):
        x, y, t, p = columns(part)
        count = len(t)
        parts.append(struct.pack("<hh6i", 1, 1, 8, 4, t[0] >> 31, count + 2, count + 1, count))
        parts.append(np.stack([x << 17 | y << 2 | p << 1 | 1, t & 0x7FFFFFFF], 1).astype("<u4").tobytes())
        parts += [bytes(8) + b"\xff" * 8, struct.pack("<hh6i", 3, 1, 36, 4, 0, 2, 2, 2), b"\xff" * 72]
    return b"".join(parts)


def es_bytes(events):
    parts, before = [b"Event Stream\2\0\0\1" + struct.pack("<HH", *SENSOR[:2])], 0
    for x, y, t, p in events.tolist():
        overflows, rest = divmod(t - before, 127)
        parts.append(b"\xff" * overflows + struct.pack("<BHH", rest << 1 | p, x, SENSOR[1] - 1 - y))
        before = t
    return b"".join(parts)


def npy_bytes(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def npz_bytes(events):
    stream = io.BytesIO()
    np.savez_compressed(stream, **{field: events[field] for field in "txyp"})
    return stream.getvalue()


def dsec_bytes(events):
    import h5py

    stream, offset = io.BytesIO(), int(events["t"][0])
    with h5py.File(stream, "w") as file:
        for field, dtype in (("x", "u2"), ("y", "u2"), ("p", "u1")):
            file.create_dataset(f"events/{field}", data=events[field].astype(dtype), compression="gzip")
        file["events/t"], file["t_offset"] = (events["t"] - offset).astype("u4"), offset
    return stream.getvalue()


def aedat4_bytes(events):
    import tempfile
    from pathlib import Path

    import dv_processing as dv

    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/events.aedat4"
        writer = dv.io.MonoCameraWriter(path, dv.io.MonoCameraWriter.EventOnlyConfig("camera", SENSOR[:2]))
        writer.setPackagingCount(100)
        for first in range(0, len(events), 100):
            store = dv.EventStore()
            for x, y, t, p in events[first : first + 100].tolist():
                store.push_back(t, x, y, bool(p))
            writer.writeEvents(store)
        del writer
        return Path(path).read_bytes()


WRITERS = {
    "nmnist.bin": bin_bytes,
    "cd.dat": dat_bytes,
    "evt2.raw": evt2_bytes,
    "evt21.raw": evt21_bytes,
    "legacy.raw": lambda events: evt21_bytes(events, b"% evt 2.1\n% endianness legacy\n% geometry 40x30\n"),
    "evt3.raw": evt3_bytes,
    "dvs128.aedat": aedat2_bytes,
    "davis.aedat": lambda events: aedat2_bytes(events, "Davis240C"),
    "gesture.aedat": aedat3_bytes,
    "dv.aedat4": aedat4_bytes,
    "stream.es": es_bytes,
    "table.npy": npy_bytes,
    "fields.npz": npz_bytes,
    "dsec.h5": dsec_bytes,
}


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def box_bytes(rows, time="t"):
    """Rows of t, x, y, w, h and class."""
    fields = [(time, "u8"), *((name, "f4") for name in "xywh"), ("class_id", "u1")]
    return npy_bytes(np.array([tuple(row) for row in rows], fields))


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def write_classes(folder, count, events=300):
    """`.bin` files in three class folders. Returns each one's events by name."""
    recordings = {f"{n % 3}/{n:03}.bin": random_events(events + n, seed=n) for n in range(count)}
    for name, own in recordings.items():
        write(folder / name, bin_bytes(own))
    return dict(sorted(recordings.items()))
