"""Jobs for the harness to run in its tests."""

import os
import time

SIZE = 100_000_000


def share_memory_with_workers():
    block = b"x" * SIZE
    pids = []
    for _ in range(3):
        if not (pid := os.fork()):
            time.sleep(60)
            os._exit(0)
        pids.append(pid)
    yield pids
    del block


def burn_cpu_in_a_worker():
    if not (pid := os.fork()):
        while time.process_time() < 0.3:
            pass
        os._exit(0)
    os.waitpid(pid, 0)
    yield "first"
    yield "second"


def raise_error():
    yield 1 / 0


def crash():
    yield os._exit(3)


def hang():
    yield time.sleep(60)
