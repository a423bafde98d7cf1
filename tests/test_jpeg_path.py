"""Whoever follows a JPEG from its shard to the model should have few files to read."""

import inspect
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import flash_data as fd
from tests.support.shards import write_shards
from tests.vision.pictures import encode, photo

MOST_FILES = 40


@contextmanager
def noting_calls(files):
    """Note each file in which a function is called, on this thread and on those that start meanwhile."""

    def note(frame, event, argument):
        is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED  # and not the body of a module or class
        if event == "call" and is_function:
            files.add(frame.f_code.co_filename)

    threading.setprofile(note)
    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(None)
        threading.setprofile(None)


def test_a_jpeg_passes_through_few_files(tmp_path):
    """Counts from the request for the first batch until it has been through `on_device`.

    That takes in planning the epoch, reading, shuffling, decoding and augmenting, on all threads. It leaves
    out what building the Loader does, and what a process does only once, such as imports.
    """
    shards = write_shards(tmp_path, [5, 4, 3], lambda n: {"jpg": encode(photo(seed=n)), "cls": n % 3})

    def loader():
        task = fd.vision.Classification(32)
        return fd.Loader(shards, 4, task=task, device="cpu", executor="thread", num_workers=2)

    with loader() as earlier:
        next(iter(earlier))
    files = set()
    with loader() as counted, noting_calls(files):
        batches = iter(counted)
        images, _ = next(batches)

    package = Path(fd.__file__).parent
    own = sorted(str(Path(file).relative_to(package)) for file in files if package in Path(file).parents)
    assert images.shape == (4, 3, 32, 32) and "codecs/images.py" in own
    assert len(own) <= MOST_FILES, f"{len(own)} files: {' '.join(own)}"
