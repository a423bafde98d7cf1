"""Small files of events, tables and episodes that declare great sizes, and addresses that hold secrets."""

import io
import logging
import multiprocessing
import struct
import sys
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import flash_data as fd
from tests.episodes import support as robots
from tests.events import files
from tests.events.files import events_of, write
from tests.support.servers import FileServer

E = fd.events
EVENTS = events_of(np.arange(100))
HUGE = 1 << 34


def npy(shape, descr=EVENTS.dtype.descr):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": shape})
    return file.getvalue() + EVENTS.tobytes()


def npz(data, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.writestr("events.npy", data)
    return file.getvalue()


def hdf5(folder, shapes):
    with pytest.importorskip("h5py").File(folder / "a.h5", "w") as file:
        for name, shape in shapes.items():
            file.create_dataset(name, shape, "i8", chunks=True)
    return E.Recordings(folder)


def recording(folder, name, data):
    write(folder / name, data)
    return E.Recordings(folder)


def boxes(folder):
    write(folder / "a_bbox.npy", npy((HUGE,)))
    return recording(folder, "a.dat", files.dat_bytes(EVENTS))


def frames(folder, representation, geometry):
    source = recording(
        folder, "a.raw", files.evt2_bytes(EVENTS, b"% evt 2.0\n% geometry " + geometry + b"\n")
    )
    return fd.Loader(source, 1, task=E.Classification(representation), num_workers=0, device="cpu")


def arrow(folder):
    """Its one buffer claims to unpack to 16 GiB."""
    table, options = pa.table({"x": np.zeros(1000)}), pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_file(sink := io.BytesIO(), table.schema, options=options) as writer:
        writer.write_table(table)
    assert struct.pack("<q", 8000) in sink.getvalue()
    return write(
        folder / "a.arrow", sink.getvalue().replace(struct.pack("<q", 8000), struct.pack("<q", HUGE))
    )


def parquet(folder):
    """One string of a megabyte, in every row."""
    column = pa.DictionaryArray.from_arrays(np.zeros(20_000, np.int32), ["x" * (1 << 20)])
    pq.write_table(pa.table({"x": column}), folder / "a.parquet", store_schema=False)
    return fd.Table(folder)


def lengths(folder, episode):
    robots.write(folder, [3, 3], camera=False, episodes_per_file=1)
    robots.edit_table(
        folder / robots.EPISODE_TABLE, length=lambda old: [HUGE if n == episode else 3 for n in (0, 1)]
    )
    return fd.episodes.LeRobot(folder)


def video(folder):
    robots.write(folder, [3])
    data = (folder / robots.VIDEO).read_bytes()
    at = data.rindex(b"stsz") + 8
    write(folder / robots.VIDEO, data[:at] + struct.pack(">II", 100, 50_000_000) + data[at + 8 :])
    return fd.episodes.LeRobot(folder)


def nested(folder, name, opener):
    write(folder / name, b'{"a":' + b"[" * 200_000)
    return opener(folder)


CASES = {
    "npy rows": lambda f: recording(f, "a.npy", npy((HUGE,))),
    "npy columns": lambda f: recording(f, "a.npy", npy((4, HUGE), "<i8")),
    "npy field": lambda f: recording(f, "a.npy", npy((4,), [("x", "u1", (1 << 30,))])),
    "npy header": lambda f: recording(f, "a.npy", b"\x93NUMPY\2\0\xff\xff\xff\xff{"),
    "npz rows": lambda f: recording(f, "a.npz", npz(npy((HUGE,)))),
    "npz method": lambda f: recording(f, "a.npz", npz(npy((100,)), zipfile.ZIP_BZIP2)),
    "boxes": boxes,
    "hdf5 rows": lambda f: hdf5(f, {f"events/{name}": (HUGE,) for name in "xytp"}),
    "hdf5 columns": lambda f: hdf5(f, {f"events/{name}": (4, HUGE) for name in "xytp"}),
    "hdf5 offset": lambda f: hdf5(f, {**{f"events/{name}": (4,) for name in "xytp"}, "t_offset": (HUGE,)}),
    "hdf5 spikes": lambda f: hdf5(f, {"spikes/times": (1 << 26,), "spikes/units": (1 << 26,)}),
    "sensor": lambda f: frames(f, E.ToImage(), b"16384x4096"),
    "frames": lambda f: frames(f, E.ToFrame(time_window=1), b"2048x2048"),
    "time": lambda f: E.Sliced(
        recording(f, "a.npy", files.npy_bytes(events_of([0, 1 << 50]))), E.SliceByTime(1000)
    ),
    "arrow": lambda f: fd.Table(arrow(f), stream=False),
    "streamed arrow": lambda f: fd.Table(arrow(f), stream=True),
    "parquet": parquet,
    "first episode": lambda f: lengths(f, 0),
    "later episode": lambda f: lengths(f, 1),
    "video": video,
    "info.json": lambda f: nested(f, "meta/info.json", fd.episodes.LeRobot),
    "state.json": lambda f: nested(f, "state.json", fd.Table),
}


def refuse_all(root):
    import resource

    E.ToImage((1, 1, 2))(EVENTS)  # the compiler needs room of its own
    missed = {}
    for name, make in CASES.items():
        (root / name).mkdir()
        with open("/proc/self/statm") as file:
            used = int(file.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(
            resource.RLIMIT_AS, (used + (400 << 20), resource.getrlimit(resource.RLIMIT_AS)[1])
        )
        try:
            list(make(root / name))
            missed[name] = "was read"
        except (fd.DataError, pytest.skip.Exception):
            pass
        except Exception as error:
            missed[name] = repr(error)
    assert not missed, missed


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
def test_sizes_that_files_declare_are_refused_under_a_limit_on_memory(tmp_path):
    child = multiprocessing.get_context("fork").Process(target=refuse_all, args=[tmp_path])
    child.start()
    child.join(300)
    child.kill()
    assert child.exitcode == 0


def test_a_vast_sensor_is_taken_on_the_users_word(tmp_path):
    path = write(tmp_path / "a.raw", files.evt2_bytes(EVENTS, b"% evt 2.0\n% geometry 4096x4096\n"))
    with pytest.raises(fd.DataError, match=r"a\.raw.*4096 x 4096.*sensor_size="):
        E.read(path)
    assert len(E.read(path, sensor_size=(4096, 4096))) == 100


def test_no_password_or_signature_reaches_a_sample_an_index_or_a_message(tmp_path, caplog):
    data, index = tmp_path / "data", tmp_path / "index"
    for name in ("a.dat", "b/c.dat"):
        write(data / name, files.dat_bytes(EVENTS))
    files.write_tar(data / "a.tar", {"a.dat": files.dat_bytes(EVENTS), "b.dat": b"% bad\n1"})
    files.write_tar(data / "b.tar", {"a.dat": files.dat_bytes(EVENTS)})
    pq.write_table(pa.table({"episode_index": [0, 1]}), data / "a.parquet")
    robots.write(data / "robot", [3])
    for name in ("bad.h5", "bad.npz", "bad.parquet", "bad.arrow"):
        write(data / name, b"\x89HDF\r\n\x1a\n" + bytes(99))
    caplog.set_level(logging.DEBUG, "flash_data")
    with FileServer(data) as server:
        root, seen = server.url.replace("//", "//user:secret@"), []

        def urls(*names):
            return [f"{root}/{name}?X-Amz-Signature=secret" for name in names]

        openers = [lambda: fd.episodes.LeRobot(f"{root}/robot"), lambda: fd.episodes.LeRobot(f"{root}/b")]
        for names in (["a.dat", "b/c.dat"], ["a.tar"], ["b.tar"], ["bad.h5"], ["bad.npz"], ["none.dat"]):
            recordings = E.Recordings(urls(*names))
            openers += [lambda r=recordings: r]
            openers += [
                lambda r=recordings, p=p: E.Sliced(r, E.SliceByTime(50), metadata_path=p)
                for p in (None, index)
            ]
        for name in ("a.parquet", "bad.parquet", "bad.arrow", "none.arrow"):
            openers += [lambda n=name, k=kind: k(urls(n)) for kind in (fd.Table, fd.episodes.Windows)]
        read = 0
        for opener in openers:
            try:
                source = opener()
                seen += [repr(source), source.classes, source.make_reader().fingerprint(), *source]
                seen.append(source.make_reader().cache_key())
                read += 1
            except fd.DataError as error:
                seen.append(str(error))
    assert read == 9
    for path in index.iterdir():
        assert path.stat().st_mode & 0o077 == 0 or sys.platform == "win32"
        with zipfile.ZipFile(path) as archive:
            seen += [archive.read(name) for name in archive.namelist()]
    assert not [item for item in (*seen, caplog.text) if "secret" in str(item)]
