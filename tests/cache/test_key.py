import functools
import importlib
import os
import random
import sqlite3
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import flash_data as fd
from flash_data.cache import key as keys
from flash_data.sources.dataset import MapDataset
from tests.cache.support import Rows, read

PROGRAM = """
import functools, re
import numpy as np
from torchvision.transforms import v2
SCALE = 2
TABLE = np.array([1.5, 2.5])
WORDS = {"a", "b", "c"}
PATTERN = re.compile("x+")

@functools.lru_cache
def helper(x):
    return x + 11

class Base:
    offset = 21
    def shift(self, x):
        return x - self.offset

class Step(Base):
    def __init__(self, gain):
        self.gain, self.resize = gain, v2.Resize(31)
    def __call__(self, x, bias=41):
        return self.shift(helper(x)) * SCALE * self.gain + TABLE[0] + bias + (x in {"p", "q"})

def make(limit):
    step = Step(51)
    return functools.partial(lambda x, k: [min(step(v), limit) for v in (x, WORDS, PATTERN)], k=61)

fn = make(71)
"""


def key_of_program(text):
    scope = {"__name__": "__main__"}
    exec(text, scope)
    return keys.cache_key(Rows().map(scope["fn"]))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((str(n), str(n + 1)) for n in (11, 21, 31, 41, 51, 61, 71)),
        ("SCALE = 2", "SCALE = 2.0"),
        ("2.5", "2.6"),
        ('"c"', '"d"'),
        ("x+", "y+"),
        ("x - self", "x + self"),
        ("min(", "max("),
    ],
)
def test_changing_code_or_an_argument_changes_the_key(old, new):
    assert key_of_program(PROGRAM) != key_of_program(PROGRAM.replace(old, new))


def test_comments_and_line_numbers_do_not():
    assert key_of_program(PROGRAM) == key_of_program("\n# a note\n\n" + PROGRAM + "\nUNUSED = 1")


def test_the_key_is_the_same_in_another_process():
    code = "from tests.cache.test_key import *; print(key_of_program(PROGRAM))"
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    environment = {**os.environ, "PYTHONHASHSEED": "7"}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=root, env=environment, timeout=200)
    assert output.decode().strip() == key_of_program(PROGRAM)


@pytest.mark.parametrize("use", ["import steps\nfn = lambda x: steps.go(x)", "def fn(x):\n import steps"])
def test_a_change_in_an_imported_module_changes_the_key(tmp_path, monkeypatch, use):
    monkeypatch.syspath_prepend(tmp_path)
    found = []
    for body in ("x + 1", "x + 1", "x + 100"):
        (tmp_path / "steps.py").write_text(textwrap.dedent(f"def go(x):\n    return {body}\n"))
        importlib.invalidate_caches()
        found.append(key_of_program(use))
        sys.modules.pop("steps", None)
    assert found[0] == found[1] != found[2]


class Files(torch.utils.data.Dataset):
    def __init__(self, root):
        self.root, self.lock = root, threading.Lock()

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return np.load(os.path.join(self.root, f"{index}.npy"))


@pytest.mark.parametrize(
    "make",
    [
        lambda root: MapDataset(Files(root)),
        lambda root: MapDataset(Files(str(root))),
        lambda root: MapDataset([f"{root}/{index}.npy" for index in range(3)]).map(np.load),
        lambda root: MapDataset(np.load(root / "1.npy", mmap_mode="r")),
    ],
)
def test_changing_a_source_file_is_a_miss(tmp_path, make):
    for index in range(3):
        np.save(tmp_path / f"{index}.npy", np.full((3, 2), index))
    assert read(make(tmp_path).cache(tmp_path / "cache"))[1] == (0, 3)
    assert read(make(tmp_path).cache(tmp_path / "cache"))[1] == (3, 0)
    np.save(tmp_path / "1.npy", np.full((3, 3), 9))
    samples, figures = read(make(tmp_path).cache(tmp_path / "cache"))
    assert figures == (0, 3)
    assert (samples[1] == 9).all()


def test_weights_and_data_in_memory_count():
    layer, data = torch.nn.Linear(2, 2), torch.zeros(4, 2)
    source = MapDataset(torch.utils.data.TensorDataset(data)).map(v2.Compose([layer]))
    found = [keys.cache_key(source), keys.cache_key(source)]
    layer.bias.data += 1
    found.append(keys.cache_key(source))
    data[3, 1] = 1
    assert len({*found, keys.cache_key(source)}) == 3


def test_a_task_counts_by_what_runs_before_the_cache():
    def key(prepare="1", augment="1"):
        scope = {"__name__": "__main__", "fd": fd}
        steps = f" def prepare(self, s): return {prepare}\n def augment(self, s, rng): return {augment}"
        exec(f"class Mine(fd.Task):\n{steps}", scope)
        return keys.cache_key(Rows(), scope["Mine"]().prepare)

    assert key() == key(augment="2") != key(prepare="2")


def test_the_user_is_asked_for_a_key_that_cannot_be_worked_out(tmp_path):
    def make(value=1):
        return MapDataset([value]).map(functools.partial(lambda x, db: x, db=sqlite3.connect(":memory:")))

    with pytest.raises(ValueError, match=r'sqlite3.Connection.*key="v1"'):
        make().cache(tmp_path)
    assert [read(make().cache(tmp_path, key=key))[1] for key in ("a", "a", "b")] == [(0, 1), (1, 0), (0, 1)]
    assert list(make(2).cache(tmp_path, key="a")) == [2]  # one key may be given for train and val
    assert list(make().cache()) == [1]


def test_with_a_given_key_code_counts_however_large_the_data(monkeypatch):
    monkeypatch.setattr(keys, "MOST_VALUES", 100)
    data = [(str(number), number) for number in range(10_000)]
    sources = [MapDataset(data).map(lambda _: 1), MapDataset(data).map(lambda _: 2)]
    sources += [MapDataset(data[::-1]).map(lambda _: 1)]
    sources += [MapDataset(fill((2000, 1000))) for fill in (torch.zeros, torch.ones, np.zeros, np.ones)]
    assert len({keys.cache_key(source, given="v1") for source in sources}) == len(sources)


def test_an_object_that_cannot_be_looked_into_needs_a_key_and_can_be_packed(tmp_path):
    class Shy(Rows):
        def __getstate__(self):
            raise RuntimeError("open handles")

    with pytest.raises(ValueError, match=r"Shy.*cache_key="):
        Shy().cache(tmp_path / "cache")
    assert read(Shy().cache(tmp_path / "cache", key="v1"))[1] == (0, 40)
    assert fd.pack.DatasetWriter(tmp_path / "pack", num_workers=0).from_source(Shy()) == 40


def test_too_many_files_need_a_key(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "MOST_FILES", 2)
    for name in "abc":
        (tmp_path / name).touch()
    with pytest.raises(ValueError, match="more than 2 files"):
        MapDataset(Files(tmp_path)).cache(tmp_path / "cache")


@pytest.mark.parametrize(
    "noise",
    [
        lambda: random.random() < 0.05,
        lambda: float(np.random.rand()),
        lambda: bool(torch.rand(1) < 0.5),
        lambda: np.random.default_rng().random(),
    ],
)
def test_a_random_dataset_is_refused_before_anything_is_stored(noise):
    random.seed(0)
    source = Rows().map(lambda sample: (sample, noise())).cache()
    with pytest.raises(ValueError, match=r"Rows > <lambda> gave two different values.*augment="):
        list(source)
    assert not len(source.make_reader()._place.store)
