"""Nothing fails silently, nothing hangs, and nothing outlives a loader."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

import flash_data as fd
from tests.support.numbers import Shards, batches, flat

executors = pytest.mark.parametrize(("executor", "workers"), [("thread", 0), ("thread", 2), ("process", 2)])


def damaged(bad, size=40):
    def check(number):
        if number in bad:
            raise fd.DataError("the picture is cut short", fix="copy it again.")
        return number

    return fd.as_source(range(size)).map(check)


class CutShard(Shards):
    def read(self, shard):
        for number in shard:
            if number == 40:
                raise fd.DataError("it ends early")
            yield number


@executors
def test_a_damaged_sample_is_named(executor, workers):
    with pytest.raises(fd.DataError, match=r"sample 17: the picture is cut short\. Fix: copy it again\."):
        list(fd.Loader(damaged({17}), 8, executor=executor, num_workers=workers))


@executors
def test_skipping_shortens_batches_and_reports(executor, workers, caplog):
    options = {"executor": executor, "num_workers": workers}
    with fd.Loader(damaged({3, 17}), 8, on_error="skip", **options) as loader:
        found = batches(loader)
    whole = batches(fd.Loader(damaged(()), 8, **options))
    assert found == [[number for number in batch if number not in (3, 17)] for batch in whole]
    assert sorted(error.sample for error in loader.skipped) == [3, 17]
    assert "Skipped bad data 2 time(s)" in caplog.text


def test_an_emptied_training_batch_repeats_a_good_sample(caplog):
    options = {"shuffle": False, "on_error": "skip", "num_workers": 0}
    found = batches(fd.Loader(damaged(range(4), 12), 4, **options))
    assert found[1:] == [[4, 5, 6, 7], [8, 9, 10, 11]]
    assert found[0] in [[number] for number in range(4, 12)]
    assert "repeats sample" in caplog.text
    assert flat(batches(fd.Loader(damaged(range(4), 12), 4, train=False, **options))) == list(range(4, 12))
    with pytest.raises(fd.DataError, match="no good sample"):
        list(fd.Loader(damaged(range(12), 12), 4, **options))


def test_the_budget_ends_the_run():
    with pytest.raises(fd.DataError, match=r"3 faults.*budget of 2.*max_skipped"):
        list(fd.Loader(damaged({1, 2, 3}), 8, on_error="skip", max_skipped=2, num_workers=0))
    with pytest.raises(fd.DataError, match="budget of 100"):
        list(fd.Loader(damaged(range(0, 400, 2), 400), 8, on_error="skip", num_workers=0))


def test_a_damaged_shard_raises_or_loses_only_its_rest():
    with pytest.raises(fd.DataError, match="shard 1: it ends early"):
        list(fd.Loader(CutShard(), 8))
    good = [number for number in range(103) if not 40 <= number < 56]
    assert sorted(flat(batches(fd.Loader(CutShard(), 8, on_error="skip")))) == good
    sized = fd.Loader(CutShard(length=103), 8, on_error="skip")
    found = batches(sized)
    assert len(found) == len(sized)
    assert sorted(set(flat(found))) == good


@executors
def test_a_bug_is_never_skipped_and_names_its_sample(executor, workers):
    source = fd.as_source(range(20)).map(lambda number: 1 / (number - 13))
    with pytest.raises(ZeroDivisionError, match="While loading sample 13"):
        list(fd.Loader(source, 4, on_error="skip", executor=executor, num_workers=workers))


def test_an_error_that_cannot_be_pickled_still_arrives():
    class Odd(Exception):
        pass

    def fail(sample):
        raise Odd("strange")

    with pytest.raises(RuntimeError, match="Odd: strange"):
        list(fd.Loader(fd.as_source([1]).map(fail), num_workers=1))


def test_a_stop_iteration_in_users_code_is_no_end_of_epoch():
    for workers in (0, 1):
        with pytest.raises((RuntimeError, StopIteration)):
            list(fd.Loader(fd.as_source(range(9)).map(lambda n: next(iter(()))), 2, num_workers=workers))


def test_a_killed_worker_is_reported():
    source = fd.as_source(range(40)).map(lambda n: os.kill(os.getpid(), signal.SIGKILL) if n == 20 else n)
    with pytest.raises(RuntimeError, match="killed by SIGKILL"):
        list(fd.Loader(source, 4, num_workers=2))


def test_stalls_end_the_run(monkeypatch):
    monkeypatch.setattr("flash_data.loading.run.executors.JOIN_SECONDS", 0.1)
    release, before = threading.Event(), set(threading.enumerate())

    class Stalled(Shards):
        def read(self, shard):
            release.wait(60)
            return shard

    with pytest.raises(TimeoutError, match=r"Reading shard \d made no progress for 0\.3 s"):
        list(fd.Loader(Stalled(), timeout=0.3))
    for executor in ("thread", "process"):
        source = fd.as_source(range(4)).map(lambda number: release.wait(60))
        with pytest.raises(TimeoutError, match="starts with sample 0"):
            list(fd.Loader(source, train=False, timeout=0.3, executor=executor))
    release.set()
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()


def holdings():
    gc.collect()
    process = psutil.Process()
    threads = {thread for thread in threading.enumerate() if thread.name.startswith("flash_data")}
    return threads, {child.pid for child in process.children()}, process.num_fds()


@pytest.mark.parametrize("executor", ["thread", "process"])
@pytest.mark.parametrize("ending", ["close", "break and drop", "interrupt"])
def test_nothing_outlives_the_loader(executor, ending, monkeypatch):
    before = holdings()
    loader = fd.Loader(Shards().map(lambda n: bytes(200_000)), 2, executor=executor, shuffle_window=8)
    iterator = iter(loader)
    next(iterator)
    assert holdings() != before
    if ending == "close":
        loader.close()
    elif ending == "interrupt":
        with pytest.raises(KeyboardInterrupt):
            iterator.throw(KeyboardInterrupt)
    else:
        del iterator, loader
    assert all(now <= then for now, then in zip(holdings(), before, strict=True))  # older ones may have ended


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_workers_end_with_the_program(how):
    program = (
        "import signal, time, flash_data as fd\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a background job inherits SIG_IGN
        "source = fd.as_source(range(999)).map(lambda n: time.sleep(0.1) or n)\n"
        "for batch in fd.Loader(source, 1, num_workers=2):\n"
        "    print(flush=True)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as child:
        child.stdout.readline()
        workers = psutil.Process(child.pid).children()
        assert len(workers) == 2
        child.send_signal(how)
        child.wait(30)

    def ended(worker):
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    deadline = time.monotonic() + 30
    while not all(map(ended, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.1)
