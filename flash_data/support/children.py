"""How worker processes are started, and how they end with their parent."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flash_data.support import locks

FORKS = sys.platform == "linux" and locks.CAN_FORK  # on macOS, the system's libraries do not survive a fork
CONTEXT: Any = multiprocessing.get_context("fork" if FORKS else "spawn")


@contextmanager
def starting(otherwise: str) -> Iterator[None]:
    """Around the start of processes. `otherwise` names the argument that does without them."""
    try:
        yield
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        if not FORKS:
            error.add_note(
                "On this system worker processes are spawned, so the source, the Task and their functions "
                f"must pickle. Define them at the top of a module, not as lambdas, or pass {otherwise}."
            )
        raise


def end_with_parent(parent: int, seconds: float) -> None:
    """End this worker at most so many seconds after the process `parent`."""

    def watch() -> None:
        if FORKS:  # later forks hold the parent's end of our pipe too, so that says nothing
            while os.getppid() == parent:
                time.sleep(seconds)
        elif process := multiprocessing.parent_process():
            process.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
