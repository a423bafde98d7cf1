"""With worker processes, the training process plans and receives, and the batches are the same."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from itertools import islice, product

import psutil
import pytest
import torch

import flash_data as fd
from flash_data.loading.loader import engine_of
from flash_data.loading.plan.steps import Position
from tests.foreign.support import write_mds, write_tfrecord
from tests.loading.standin_gpu import StandInGpu
from tests.support.servers import FileServer
from tests.support.shards import write_shards
from tests.vision.pictures import encode, photo

pytestmark = pytest.mark.timeout(120)
COUNTS = [30, 11, 24, 15]
JPEG = encode(photo(32, 32))
PADDING = 60_000


def picture(n):
    return JPEG + bytes([n]) * (PADDING + 997 * n)


def tars(folder, **options):
    return write_shards(folder, COUNTS, lambda n: {"cls": n, "jpg": picture(n)}, **options)


def source_of(kind, folder, url):
    if kind in ("mds", "tfrecord"):
        return fd.as_source((write_mds if kind == "mds" else write_tfrecord)(folder, COUNTS, picture))
    paths = tars(folder, compression="gz" * ("gzip" in kind))
    if "http" in kind:
        paths = [path.replace(str(folder), url) for path in paths]
    if kind == "pipe":
        paths = [f"pipe:cat {path}" for path in paths]
    if "mix" in kind:
        return fd.Mix([paths[:2], paths[2:]], [1, 2] if "weighted" in kind else None)
    return fd.WebDataset(paths).split(0.8, 0.2)[0] if kind == "split" else fd.WebDataset(paths)


def summary(sample):
    data = next(value for value in sample.values() if isinstance(value, fd.EncodedImage)).data
    # Not assert, through which the search for generators would reach all of pytest.
    if type(data) is not bytes or data != picture(data[-1]):
        raise ValueError("These are not the sample's bytes.")
    return data[-1]


@pytest.mark.parametrize(
    "kind",
    [
        *("tar", "http", "mds", "weighted gzip mix"),
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in ("gzip", "http gzip", "pipe", "tfrecord", "mix", "split")
        ),
    ],
)
def test_batches_and_states_are_the_same_and_no_sample_passes_through_the_training_process(kind, tmp_path):
    def steps(loader):
        return [(batch.tolist(), loader.state_dict()) for _ in range(2) for batch in loader]

    def own_reading():
        tasks = (
            f"/proc/self/task/{thread.native_id}/io" for thread in threading.enumerate() if is_ours(thread)
        )
        return sum(int(psutil._common.cat(task).split()[1]) for task in tasks)

    def is_ours(thread):
        return thread.name.startswith(("flash_data", "MainThread"))

    with FileServer(tmp_path) as server:
        source = source_of(kind, tmp_path, server.url).map(summary)
        options = {"batch_size": 4, "window_bytes": 2 << 20}
        expected = steps(fd.Loader(source, num_workers=0, **options))
        with fd.Loader(source, num_workers=2, **options) as loader:
            before = own_reading()
            for _ in loader:
                assert not any(thread.name == "flash_data read" for thread in threading.enumerate())
            assert own_reading() - before < sum(COUNTS) * PADDING / 4
            loader.set_epoch(0)
            assert steps(loader) == expected
            loader.load_state_dict(expected[4][1])
            assert steps(loader) == expected[5:]


def test_the_memory_that_holds_downloads_is_used_again(tmp_path):
    paths = write_shards(tmp_path, [100] * 8, lambda n: {"bin": bytes(20_000 + 50 * n)}, compression="gz")
    source, window = fd.WebDataset(paths).map(lambda sample: len(sample["bin"])), 2 << 20
    with fd.Loader(source, 4, num_workers=1, window_bytes=window, shuffle=False) as loader:
        for _ in range(3):
            assert [int(n) for batch in loader for n in batch] == list(range(20_000, 60_000, 50))
        held = os.fstat(engine_of(loader).resources.lanes._spool.descriptor).st_blocks * 512
    assert window < held < 800 * 40_000  # that of one epoch


def test_records_of_an_earlier_loader_do_not_free_those_of_a_later_one(tmp_path):
    source = fd.WebDataset(tars(tmp_path, compression="gz")).map(summary)
    with fd.Loader(source, 4, num_workers=1) as loader:
        held = [delivery.job for delivery in iter(engine_of(loader).begin(Position()).next, None)]
    with fd.Loader(source, 4, num_workers=1, window_bytes=1 << 20, shuffle=False) as loader:
        for step, batch in enumerate(loader):
            held.clear()
            assert batch.tolist() == list(range(4 * step, 4 * step + 4))


@pytest.mark.parametrize("kind", ["tar", "gzip", "weighted gzip mix"])
def test_a_damaged_shard_is_named_or_skipped_as_on_threads(kind, tmp_path):
    tars(tmp_path, compression="gz" * ("gzip" in kind))
    shard = tmp_path / "shard-000002.tar"
    os.truncate(shard, shard.stat().st_size // 2)
    source = (
        fd.Mix([sorted(tmp_path.iterdir())[n : n + 2] for n in (0, 2)], [1, 2]) if "mix" in kind else tmp_path
    )
    source = fd.as_source(source).map(summary)
    with pytest.raises(fd.DataError, match=r"shard-000002.*cut short"):
        list(fd.Loader(source, 4, num_workers=2))
    runs = []
    for workers in (0, 2):
        with fd.Loader(source, 4, num_workers=workers, on_error="skip") as loader:
            steps = [(batch.tolist(), loader.state_dict()) for _ in range(2) for batch in loader]
            runs.append((steps, sorted(map(str, loader.skipped))))
    assert runs[0] == runs[1] and runs[0][1]


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_a_shard_that_is_rewritten_after_its_headers_were_read_is_named(tmp_path, executor):
    with fd.Loader(fd.WebDataset(tars(tmp_path)).map(summary), 2, num_workers=1, executor=executor) as loader:
        batches = iter(loader)
        next(batches)
        write_shards(tmp_path, COUNTS, lambda n: {"cls": n, "jpg": picture(n + 1)})
        with pytest.raises(fd.DataError, match=r"shard-00000\d.*changed while"):
            list(batches)


def image_loader(folder, **options):
    paths = tars(folder, compression="gz")
    return fd.Loader(paths, 2, task=fd.vision.Classification(8), window_bytes=1 << 19, **options)


def test_auto_takes_processes_for_photos_with_an_accelerator_or_many_workers(tmp_path):
    def kind(**options):
        return engine_of(image_loader(tmp_path, **options)).workers.kind

    assert [kind(num_workers=count, device="cpu") for count in (1, 4, 5, 40)] == 2 * ["thread"] + 2 * [
        "process"
    ]
    assert engine_of(fd.Loader(tars(tmp_path), num_workers=8)).workers.kind == "thread"
    expected = list(image_loader(tmp_path, num_workers=0, device="cpu"))
    with StandInGpu(1) as gpu, image_loader(tmp_path, num_workers=2, device=gpu.device) as loader:
        assert all(found[0].equal(images) for found, (images, _) in zip(loader, expected, strict=True))
        assert engine_of(loader).workers.kind == "process" and gpu.contexts == {1}


def holdings():
    gc.collect()
    process = psutil.Process()
    threads = {thread for thread in threading.enumerate() if thread.name.startswith("flash_data")}
    return threads, {child.pid for child in process.children()}, process.num_fds()


@pytest.mark.parametrize(
    ("ending", "steps"),
    [
        *product(("close", "drop", "interrupt"), (1, 38, 41)),  # the later two with the next epoch begun
        *product(("kill reader", "kill worker", "stop reader"), [1]),
    ],
)
def test_nothing_outlives_the_loader(tmp_path, ending, steps):
    before = holdings()
    loader = image_loader(tmp_path, num_workers=5, timeout=2 if ending == "stop reader" else 60)
    batches = iter(loader)
    assert len(list(islice(batches, steps))) == min(steps, 40)
    reader = engine_of(loader).resources.lanes._child._process.pid
    workers = holdings()[1] - before[1] - {reader}
    assert len(workers) == 2
    if ending == "close":
        loader.close()
    elif ending == "drop":
        del batches, loader
    elif ending == "interrupt":
        batches = iter(loader) if steps > 40 else batches
        next(batches)
        with pytest.raises(KeyboardInterrupt):
            batches.throw(KeyboardInterrupt)
    else:
        victim = reader if "reader" in ending else min(workers)
        os.kill(victim, signal.SIGSTOP if "stop" in ending else signal.SIGKILL)
        message = "has not answered" if "stop" in ending else f"{ending[5:]} .process {victim}. was killed"
        with pytest.raises((RuntimeError, TimeoutError), match=message):
            list(batches)
    assert all(now <= then for now, then in zip(holdings(), before, strict=True))


def test_a_command_of_the_users_sees_the_end_of_its_input(tmp_path):
    command = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with command, image_loader(tmp_path, num_workers=5) as loader:
        next(iter(loader))
        assert command.communicate(b"frames", timeout=30)[0] == b"frames"


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("how", ["Ctrl-C", "kill"])
def test_the_reader_its_commands_and_the_workers_end_with_the_program(tmp_path, how):
    (shard, *_) = tars(tmp_path)
    program = (
        "import signal, sys, flash_data as fd\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a background job inherits SIG_IGN
        "source = fd.WebDataset(f'pipe:head -c 2000000 {sys.argv[1]}; sleep 100')\n"
        "for batch in fd.Loader(source, 2, task=fd.vision.Classification(8), num_workers=5, shuffle=False):\n"
        "    print(flush=True)"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, shard], **pipes, process_group=0) as child:
        child.stdout.readline()
        descendants = psutil.Process(child.pid).children(recursive=True)
        assert len(descendants) > 4
        os.killpg(child.pid, signal.SIGINT) if how == "Ctrl-C" else child.kill()
        said = child.communicate(timeout=30)[1].decode()
    assert said.count("Traceback") == (how == "Ctrl-C")
    deadline = time.monotonic() + 30
    while not all(map(has_ended, descendants)):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def converted(_=None):
    import av

    return av.VideoFrame(340, 256, "yuv420p").reformat(format="rgb24").to_ndarray().shape[0]


@contextlib.contextmanager
def on_a_thread(function):
    """The thread is in the function, or has been through it and lives on."""
    entered, leave = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (function(entered), entered.set(), leave.wait(60)))
    thread.start()
    entered.wait(60)
    yield
    leave.set()
    thread.join()


def compiling(entered):
    from numba.core.compiler_lock import global_compiler_lock

    with global_compiler_lock:
        entered.set()
        time.sleep(0.3)


def compiled(number):
    import numba

    return numba.njit(lambda n: 256)(number)


@pytest.mark.parametrize("forker", ["Loader", "DataLoader"])
@pytest.mark.parametrize("state", ["PyAV here", "PyAV on a thread", "numba on a thread"])
def test_a_fork_does_not_hang_on_a_librarys_lock(state, forker):
    pytest.importorskip("numba" if "numba" in state else "av")
    source = fd.as_source(range(2)).map(compiled if "numba" in state else converted)
    if state == "PyAV here":
        converted()
    with on_a_thread(compiling if "numba" in state else converted if "thread" in state else bool):
        kind = fd.Loader if forker == "Loader" else torch.utils.data.DataLoader
        assert [batch.tolist() for batch in kind(source, 2, num_workers=1, timeout=30)] == [[256, 256]]


def test_workers_are_not_forked_while_another_loaders_thread_is_in_a_library():
    lock, inside = threading.Lock(), threading.Event()

    def library(number):
        with lock:
            inside.set()
            time.sleep(0.2 * (number == 1))
            return number

    source = fd.as_source(range(2)).map(library)
    with fd.Loader(source, 1, executor="thread", num_workers=1, train=False) as other:
        batches = iter(other)
        next(batches)
        assert len(list(fd.Loader(source, 1, num_workers=1, timeout=10))) == 2
