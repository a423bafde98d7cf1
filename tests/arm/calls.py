"""Calls of the C extensions, written down on one machine and made again on another. It needs only NumPy.

python calls.py RECORDING FOLDER_OF_EXTENSIONS
"""

import hashlib
import importlib
import marshal
import os
import pickle
import platform
import sys
import threading
from collections import Counter
from pathlib import Path

import numpy as np

FUNCTIONS = {
    "_image": ["render", "floats", "sizes"],
    "_geometry": ["colors", "resized_crops", "ssd_crops"],
    "_tar": ["scan"],
}
MOST_BYTES = 8 << 20  # of an array


def frozen(value):
    """Plain values. Arrays keep their strides, which decide the loop that is taken."""
    if isinstance(value, np.ndarray | memoryview | bytearray):
        array = np.asarray(value)
        if array.nbytes > MOST_BYTES or array.dtype.hasobject or min(array.strides, default=0) < 0:
            raise ValueError("This array is left out.")
        return "array", (array.tobytes(), array.dtype.str, array.shape, array.strides)
    if type(value) is list:
        return "list", list(map(frozen, value))
    if type(value).__name__ == "PyCapsule" and '"workspace"' in repr(value):
        return "workspace", None
    if type(value) is tuple and len(value) == 6 and type(value[0]) is bytes:  # a file for the tar scanner
        with open(value[0], "rb") as file:
            return "file", (file.read(), os.fstat(file.fileno()).st_mtime_ns, value[1:])
    marshal.dumps(value)  # refuses the objects of other packages, such as Pillow's
    return "plain", value


def thawed(kind, value, workspace):
    if kind == "array":
        data, dtype, shape, strides = value
        room = sum(max(0, length - 1) * step for length, step in zip(shape, strides, strict=True)) + 8
        array = np.ndarray(shape, dtype, bytearray(room), 0, strides)
        array[...] = np.frombuffer(data, dtype).reshape(shape)
        return array
    if kind == "list":
        return [thawed(*item, workspace) for item in value]
    if kind == "file":
        data, modified, rest = value
        (path := Path(sys.path[0], "scanned.tar")).write_bytes(data)
        os.utime(path, ns=(modified, modified))
        return bytes(path), *rest
    return workspace if kind == "workspace" else value


def outcome(name, result, arguments):
    """The result, and all that the call has written to its arguments."""

    def plain(value):
        if isinstance(value, np.ndarray | memoryview | bytearray):
            return np.asarray(value).tobytes()
        return (
            list(map(plain, value))
            if type(value) is list
            else value
            if type(value) in (tuple, dict)
            else None
        )

    # What a damaged image leaves in its output is not defined.
    return result, None if name == "render" and result else plain(list(arguments[1:]))


def record(file):
    """From now on, writes each call of this process to `file`."""
    lock, process = threading.Lock(), os.getpid()

    def recording(module, name, function):
        def call(*arguments):
            try:
                before = pickle.dumps(frozen(list(arguments)), 4)
            except (ValueError, TypeError, OSError):  # such as the pixels that Pillow lends
                return function(*arguments)
            result = function(*arguments)
            if os.getpid() == process:
                with lock:
                    pickle.dump((module, name, before, digest(name, result, arguments)), file, 4)
            return result

        return call

    for module, names in FUNCTIONS.items():
        extension = importlib.import_module(f"flash_data.codecs.{module}")
        for name in names:
            setattr(extension, name, recording(module, name, getattr(extension, name)))


def digest(name, result, arguments):
    return hashlib.sha1(marshal.dumps(outcome(name, result, arguments), 2)).hexdigest()


def replay(path, folder):
    sys.path.insert(0, folder)
    workspace, made, differing = importlib.import_module("_image").workspace(), Counter(), Counter()
    with open(path, "rb") as file:
        while file.peek(1):
            module, name, before, expected = pickle.load(file)
            arguments = thawed(*pickle.loads(before), workspace)
            result = getattr(importlib.import_module(module), name)(*arguments)
            made[name] += 1
            differing[name] += digest(name, result, arguments) != expected
    for name in (name for names in FUNCTIONS.values() for name in names):
        print(f"{platform.machine()} {name}: {made[name]} calls, {differing[name]} differ")
    return all(made[name] and not differing[name] for names in FUNCTIONS.values() for name in names)


if __name__ == "__main__":
    sys.exit(0 if replay(*sys.argv[1:]) else 1)
