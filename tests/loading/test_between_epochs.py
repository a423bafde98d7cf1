"""Workers and early batches outlive an epoch, and no change that a user makes meanwhile is missed."""

import functools
import gc
import linecache
import multiprocessing
import os
import pickle
import sys
import time
import types
from concurrent.futures import Future
from itertools import islice
from multiprocessing import shared_memory

import numpy as np
import psutil
import pyarrow as pa
import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from PIL import Image
from torchvision.io import read_file
from torchvision.transforms import v2

import flash_data as fd
from flash_data.loading.loader import engine_of
from flash_data.loading.run import carryover, changes, lane
from tests.support.ranks import run_ranks
from tests.support.servers import FileServer
from tests.support.shards import write_shards
from tests.vision.pictures import encode, photo

pytestmark = pytest.mark.timeout(120)
COUNTS = [7, 5, 9, 3]
SIZE = sum(COUNTS)
FACTOR = 1


@pytest.fixture(autouse=True)
def even_quick_batches_are_made_ahead(monkeypatch):
    monkeypatch.setattr(carryover, "QUICK_SECONDS", 0)


def shards(folder, shift=0, **options):
    return write_shards(folder, COUNTS, lambda n: {"cls": n + shift, "bin": bytes([n]) * 20_000}, **options)


def numbers(kind, folder):
    """Samples with a "cls"."""
    return (
        fd.WebDataset(shards(folder)) if kind == "shards" else fd.as_source([{"cls": n} for n in range(SIZE)])
    )


def settle(loader):
    """Wait for the batches that are being made ahead, and return how many there are."""
    begun = engine_of(loader).resources.next_epoch
    pending = [each for _, each in begun.running._queue if isinstance(each, Future)] if begun else []
    for each in pending:
        each.exception(60)
    return len(pending)


def children():
    return {child.pid for child in psutil.Process().children()}


# Each kind gives a function of a number, and one that changes what it returns.


class Holder:
    shared = 1

    def __init__(self, value=1):
        self.value = value

    def times(self, number):
        return number * self.value * self.shared


class Slotted:
    __slots__ = ("value",)


class Forgetful(Holder):
    def __getstate__(self):
        return {}


def attribute(holder):
    holder.value = 1
    return lambda n: n * holder.value, lambda: setattr(holder, "value", holder.value + 1)


def item(container, place):
    def change():
        container[place] = container[place] + 1

    return lambda n: n * int(container[place]), change


def method(*_):
    holder = Holder()
    return holder.times, lambda: setattr(holder, "value", holder.value + 1)


def class_attribute(_, patch):
    return Holder().times, lambda: patch.setattr(Holder, "shared", Holder.shared + 1)


def replaced_method(_, patch):
    def change():
        before = Holder.times
        patch.setattr(Holder, "times", lambda self, n: before(self, n) + 1)

    holder = Holder()
    return lambda n: holder.times(n), change


def global_variable(_, patch):
    return lambda n: n * FACTOR, lambda: patch.setitem(globals(), "FACTOR", FACTOR + 1)


def global_by_text(_, patch):
    return lambda n: n * globals()["FAC" + "TOR".upper()], global_variable(_, patch)[1]


def settings_module(_, patch, file="/project/settings.py", is_imported_late=False):
    module = types.ModuleType("some_settings")
    module.__file__, module.value = file, 1
    patch.setitem(sys.modules, "some_settings", module)

    def late(n):
        import some_settings

        return n * some_settings.value

    early, change = attribute(module)
    return late if is_imported_late else early, change


def installed_package(_, patch):
    _, change = settings_module(_, patch, os.path.join(os.path.dirname(np.__path__[0]), "some_settings.py"))
    scope = vars(sys.modules["some_settings"])
    exec("def times(n):\n    return n * value", scope)
    return scope["times"], change


def environment(_, patch):
    patch.setenv("A_FACTOR", "1")
    return lambda n: n * int(os.getenv("A_FACTOR")), lambda: patch.setenv(
        "A_FACTOR", os.getenv("A_FACTOR") + "1"
    )


def shared_value(*_):
    return attribute(multiprocessing.Value("i", 1))


def mapped_file(folder, _):
    array = np.memmap(folder / "mapped", np.int64, "w+", shape=3)
    array[:] = 1
    return item(array, 1)


def written(folder):
    """A file that holds a number, and the function that changes it."""
    path = folder / "factor"
    path.write_text("1")
    return path, lambda: path.write_text(str(int(path.read_text()) + 1))


def file_read_by_python(folder, _):
    path, change = written(folder)
    return lambda n: n * int(path.read_text()), change


def file_read_by_c(folder, _):
    path, change = written(folder)
    return lambda n: n * int(pa.OSFile(str(path)).readall()), change


def file_mapped_by_c(folder, _):
    path, change = written(folder)
    return lambda n: n * int(bytes(read_file(str(path)).tolist())), change


def file_kept_by_the_worker(folder, _):
    (path, change), kept = written(folder), {}

    def times(n):
        if os.getpid() not in kept:
            kept[os.getpid()] = int(path.read_text())
        return n * kept[os.getpid()]

    return times, lambda: (change(), kept.clear())


def file_in_an_lru_cache(folder, _):
    path, change = written(folder)
    factor = functools.cache(lambda: int(path.read_text()))
    return lambda n: n * factor(), lambda: (change(), factor.cache_clear())


def file_that_appears(folder, _):
    flags = folder / "flags"
    flags.mkdir()
    return (
        lambda n: n * (1 + sum((flags / str(flag)).exists() for flag in range(3))),
        lambda: (flags / str(len(os.listdir(flags)))).touch(),
    )


def reopened(opener, folder, _):
    """The file is replaced, and the user opens the new one."""
    holder, path = Holder(0), folder / "numbers.npy"

    def change():
        holder.value += 1
        np.save(folder / "new.npy", np.full(3, holder.value, np.uint8))
        os.replace(folder / "new.npy", path)
        held[:] = [opener(path)]

    held = []
    change()
    last = lambda: os.pread(held[0].fileno(), 1, 130)[0] if hasattr(held[0], "fileno") else held[0][2]  # noqa: E731
    return lambda n: n * int(last()), change


def module_by_name(_, patch):
    return lambda n: n * sys.modules["some_settings"].value, settings_module(_, patch)[1]


def shareable_list(_, patch):
    shared = shared_memory.ShareableList([1])
    shared.shm.unlink()
    return item(shared, 0)


def line_cache(folder, _):
    path, change = written(folder)
    return lambda n: n * int(linecache.getline(str(path), 1)), change


def package_with_a_librarys_name(_, patch):
    module = types.ModuleType("datasets.mine")
    module.__file__, module.value = "/project/datasets/mine.py", 1
    patch.setitem(sys.modules, "datasets.mine", module)
    exec("def times(n):\n    return n * value", vars(module))
    return module.times, attribute(module)[1]


def models_weight(*_):
    model = torch.nn.Linear(1, 1).requires_grad_(False)
    model.bias.fill_(1)
    return lambda n: n * int(model.bias), lambda: model.bias.data.add_(1)


CHANGES = {
    "attribute": lambda *_: attribute(Holder()),
    "slot": lambda *_: attribute(Slotted()),
    "attribute that does not pickle": lambda *_: attribute(Forgetful()),
    "list": lambda *_: item([1] * 5000, 4321),
    "dict": lambda *_: item(dict.fromkeys(range(5000), 1), 4321),
    "array": lambda *_: item(np.ones(100_000), 54_321),
    "array over the limit": lambda *_: item(np.ones(changes.MOST_BYTES + 1, np.uint8), 54_321),
    "tensor": lambda *_: item(torch.ones(100_000), 54_321),
    "shared tensor": lambda *_: item(torch.ones(3).share_memory_(), 1),
    "mapped again": functools.partial(reopened, functools.partial(np.load, mmap_mode="r")),
    "opened again": functools.partial(reopened, functools.partial(open, mode="rb")),
    "late import": functools.partial(settings_module, is_imported_late=True),
    **{
        kind.__name__: kind
        for kind in (
            *(method, class_attribute, replaced_method, global_variable, global_by_text, settings_module),
            *(module_by_name, shareable_list, line_cache, package_with_a_librarys_name),
            *(installed_package, environment, shared_value, mapped_file, models_weight, file_that_appears),
            *(
                file_read_by_python,
                file_read_by_c,
                file_mapped_by_c,
                file_kept_by_the_worker,
                file_in_an_lru_cache,
            ),
        )
    },
}


def using(function, place, source):
    """The Loader's arguments, with the function in this place. Batches are lists of numbers."""

    class Rows:
        def __len__(self):
            return SIZE

        def __getitem__(self, index):
            return function(index)

    class Private(fd.IndexedSource):
        __slots__ = ("_inner",)

        def __init__(self):
            self._inner = fd.as_source(range(SIZE)).map(function)

        def __len__(self):
            return SIZE

        def __getitem__(self, index):
            return self._inner[index]

    class Own(fd.Task):
        def finish(self, sample):
            return function(sample["cls"])

    return {
        "map": {"source": source.map(lambda sample: function(sample["cls"]))},
        "augment": {"source": source, "augment": lambda sample: function(sample["cls"])},
        "collate": {
            "source": source,
            "task": lambda samples: np.array([function(s["cls"]) for s in samples]),
        },
        "Task": {"source": source, "task": Own()},
        "dataset": {"source": Rows()},
        "source": {"source": Private()},
    }[place]


PLACES = ("map", "augment", "collate", "Task", "dataset", "source")


@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_between_epochs_is_in_every_batch(kind, tmp_path, monkeypatch):
    function, change = CHANGES[kind](tmp_path, monkeypatch)
    turn = list(CHANGES).index(kind)
    place, shape = PLACES[turn % 6], "shards" if turn % 4 == 0 else "list"
    options = using(function, place, numbers(shape, tmp_path / "shards"))
    with fd.Loader(batch_size=4, num_workers=2, **options) as loader:
        for epoch in range(3):
            found = sorted(int(n) for batch in loader for n in batch)
            settle(loader)
            child = os.fork()  # asking here would fill what the workers are to fill
            if not child:
                os._exit(found != sorted(map(function, range(SIZE))))
            assert os.waitpid(child, 0)[1] == 0, (place, epoch, found)
            if epoch == 1:
                change()


@pytest.mark.parametrize(
    ("place", "kind"),
    list(
        zip(
            PLACES,
            ["attribute", "dict", "array", "method", "settings_module", "file_read_by_python"],
            strict=True,
        )
    ),
)
def test_without_a_change_the_workers_stay(place, kind, tmp_path, monkeypatch):
    function, _ = CHANGES[kind](tmp_path, monkeypatch)
    with fd.Loader(
        batch_size=4, num_workers=1, **using(function, place, numbers("shards", tmp_path))
    ) as loader:
        processes = [children() for _ in range(3) if list(loader)]
        assert processes == processes[:1] * 3 and bool(settle(loader)) == ("file" not in kind)


@pytest.mark.parametrize("kind", ["shared_value", "shared tensor", "mapped_file"])
def test_nothing_is_made_ahead_from_memory_that_may_change_and_change_back(kind, tmp_path, monkeypatch):
    function, _ = CHANGES[kind](tmp_path, monkeypatch)
    with fd.Loader(fd.as_source(range(SIZE)).map(function), 4, num_workers=1) as loader:
        assert len(list(loader)) == 6 and not settle(loader)


def stamped(sample):
    return {"cls": sample["cls"], "made": time.monotonic(), "by": os.getpid(), "drawn": torch.rand(())}


@pytest.mark.parametrize("kind", ["shards", "list"])
@pytest.mark.parametrize("options", [{}, {"on_error": "skip"}, {"drop_last": True, "shuffle": False}])
def test_the_same_workers_have_the_first_batch_ready(kind, options, tmp_path):
    source, processes = numbers(kind, tmp_path).map(stamped), []
    with fd.Loader(source, 4, num_workers=2, **options) as loader:
        oracle = fd.Loader(source, 4, num_workers=0, **options)
        for epoch in range(4):
            assert bool(settle(loader)) == (epoch > 0)
            began, batches = time.monotonic(), list(loader)
            assert (batches[0]["made"].max() < began) == (epoch > 0)
            for batch, expected in zip(batches, oracle, strict=True):
                assert batch["cls"].equal(expected["cls"]) and batch["drawn"].equal(expected["drawn"])
            assert loader.state_dict() == oracle.state_dict()
            processes.append({int(pid) for batch in batches for pid in batch["by"]})
    assert processes == processes[:1] * 4 and len(processes[0]) == 2


def photos(folder, shade=0):
    for n in range(SIZE):
        (folder / f"class{n % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (24, 24), (n + shade,) * 3).save(folder / f"class{n % 2}" / f"{n}.png")
    return folder


def other_shards(loader, folder):
    fields = lambda n: {"cls": n, "jpg": encode(photo(200, 200, n + 50), quality=100)}  # noqa: E731
    write_shards(folder / "shards", COUNTS, fields)


def another_recipe(loader, folder):
    loader.task.recipe.transforms[1].p = 1.0


def resumed(loader, folder):
    other = fd.Loader(loader.source, 4, task=fd.vision.Classification(8), num_workers=0)
    other.set_epoch(2)
    next(iter(other))
    loader.load_state_dict(other.state_dict())


@pytest.mark.parametrize("executor", ["thread", "process"])
@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("folder", lambda loader, folder: photos(folder / "folder", 100)),
        ("shards", other_shards),
        ("folder", another_recipe),
        ("shards", another_recipe),
        ("shards", lambda loader, _: setattr(loader, "batch_size", 5)),
        ("shards", lambda loader, _: loader.set_epoch(7)),
        ("folder", lambda loader, _: loader.set_epoch(0)),
        ("shards", resumed),
        ("shards", lambda loader, _: loader.close()),
        ("shards", lambda *_: None),
    ],
)
def test_built_in_work_that_was_done_ahead_follows_changes(kind, change, executor, tmp_path):
    write_shards(
        tmp_path / "shards", COUNTS, lambda n: {"cls": n, "jpg": encode(photo(200, 200, n), quality=100)}
    )
    photos(tmp_path / "folder")
    steps = [
        v2.RandomResizedCrop(8),
        v2.RandomHorizontalFlip(0.0),
        fd.vision.During(v2.RandomInvert(1.0), 2),
    ]
    task = fd.vision.Classification(recipe=v2.Compose(steps))
    source = fd.as_source(tmp_path / kind)
    with fd.Loader(source, 4, task=task, executor=executor, num_workers=2) as loader:
        list(loader), list(loader)
        assert settle(loader)
        change(loader, tmp_path)
        oracle = fd.Loader(source, loader.batch_size, task=task, num_workers=0)
        oracle.load_state_dict(loader.state_dict())
        oracle.set_epoch(loader.epoch)
        for batch, expected in zip(loader, oracle, strict=True):
            assert all(map(torch.equal, batch, expected))


def test_a_fault_of_an_epoch_that_never_runs_is_not_reported(tmp_path):
    def recipe_of(epoch):
        return [v2.Resize((8, 8)), fd.vision.During(v2.Lambda(lambda image: 1 / 0), epoch)]

    task = fd.vision.Classification(recipe=v2.Compose(recipe_of(1)))
    with fd.Loader(photos(tmp_path), 4, task=task, num_workers=2) as loader:
        assert len(list(loader)) == 6
        settle(loader)
        with pytest.raises(ZeroDivisionError):
            next(iter(loader))


def test_a_single_pass_downloads_and_logs_nothing_twice(tmp_path):
    shards(tmp_path, compression="gz")

    def logged(sample):
        with open(tmp_path / "log", "a") as log:
            print(sample["cls"], file=log)
        return sample["cls"]

    with FileServer(tmp_path) as server:
        source = fd.WebDataset(f"{server.url}/shard-{{000000..000003}}.tar")
        for each in (source.map(logged), source.map(stamped), fd.WebDataset(tmp_path).map(logged)):
            with fd.Loader(each, 4, num_workers=2) as loader:
                assert len(list(loader)) == 6 and not settle(loader)
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == sorted(2 * list(range(SIZE)))


def test_a_worker_that_died_between_epochs_is_replaced(tmp_path):
    others = children()
    with fd.Loader(numbers("shards", tmp_path).map(stamped), 4, num_workers=2) as loader:
        for victim in range(3):
            assert sorted(int(n) for batch in loader for n in batch["cls"]) == list(range(SIZE))
            settle(loader)
            process = psutil.Process(sorted(children() - others)[victim])
            process.kill()
            while process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                time.sleep(0.01)
        assert len(list(loader)) == 6


class Owner:
    def __init__(self, paths):
        self.loader = fd.Loader(paths, 4, num_workers=1, augment=self.same)

    def same(self, sample):
        return sample


def test_a_loader_with_its_next_epoch_begun_can_be_pickled_and_dropped(tmp_path, monkeypatch):
    monkeypatch.setenv("A_TOKEN", "open sesame")
    others, owner = children(), Owner(shards(tmp_path))
    assert len(list(owner.loader)) == 6 and settle(owner.loader)
    pickled = pickle.dumps(owner)
    assert b"sesame" not in pickled and len(list(pickle.loads(pickled).loader)) == 6
    del owner
    gc.collect()
    assert children() <= others


def test_a_stall_in_the_next_epoch_does_not_end_this_one(tmp_path, monkeypatch):
    windows = lane.LaneReader.windows

    def stalled(self, least=0):
        if engine_of(loader).resources.next_epoch is not None:
            raise TimeoutError("Reading made no progress")
        return windows(self, least)

    monkeypatch.setattr(lane.LaneReader, "windows", stalled)
    with fd.Loader(shards(tmp_path), 4, num_workers=1, executor="thread") as loader:
        assert [len(list(loader)) for _ in range(2)] == [6, 6]


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen, self.ended = torch.nn.Parameter(torch.ones(1)), [], []

    def training_step(self, batch):
        self.seen.append((self.current_epoch, batch))
        return self.weight.sum()

    def on_train_epoch_end(self):
        self.ended.append((settle(self.trainer.train_dataloader), time.monotonic()))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fitted(datamodule, **options):
    model = Model()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    pl.Trainer(accelerator="cpu", max_epochs=3, enable_checkpointing=False, **quiet, **options).fit(
        model, datamodule
    )
    return model


@pytest.mark.parametrize("limit", [None, 3])
def test_a_trainer_has_each_first_batch_ready_but_begins_no_epoch_after_its_last(tmp_path, limit):
    paths = shards(tmp_path)
    early, plain = (
        fitted(
            fd.DataModule(paths, transform=stamped, batch_size=4, num_workers=n), limit_train_batches=limit
        )
        for n in (2, 0)
    )
    assert [batch["cls"].tolist() for _, batch in early.seen] == [b["cls"].tolist() for _, b in plain.seen]
    assert [bool(ahead) for ahead, _ in early.ended] == [True, True, False]
    for epoch, (_, ended) in enumerate(early.ended[:2], 1):
        assert next(batch for number, batch in early.seen if number == epoch)["made"].max() < ended
    assert len({int(pid) for _, batch in early.seen for pid in batch["by"]}) == 2


def test_a_transform_that_follows_the_trainers_epoch(tmp_path):
    class Curriculum(fd.DataModule):
        def train_source(self):
            return fd.WebDataset(shards(tmp_path)).map(self.with_epoch)

        def with_epoch(self, sample):
            return self.trainer.current_epoch

    seen = fitted(Curriculum(batch_size=4, num_workers=2)).seen
    assert len(seen) == 18 and all(set(batch.tolist()) == {epoch} for epoch, batch in seen)


def test_ranks_begin_the_next_epoch_together_or_not_at_all(tmp_path):
    paths = write_shards(
        tmp_path, [40, 3, 2], lambda n: {"cls": n, "bin": bytes([n]) * 20_000}, compression="gz"
    )

    def rank():
        holder, runs, ahead = Holder(), [], []
        source = fd.WebDataset(paths).map(
            lambda s: {"cls": s["cls"], "byte": s["bin"][-1], "value": holder.value}
        )
        for workers in (0, 2, 2 * dist.get_rank()):
            holder.value = 0
            runs.append([])
            with fd.Loader(source, 3, num_workers=workers, shuffle_window=12) as loader:
                for epoch in range(5):
                    for batch in islice(loader, 7 if epoch == 3 else None):
                        dist.all_reduce(torch.zeros(1))
                        runs[-1].append({name: values.tolist() for name, values in batch.items()})
                    ahead.append(bool(settle(loader)))
                    holder.value += epoch == 1 and dist.get_rank()  # on one rank alone
        return runs, ahead

    (first, ahead), (second, ahead_too) = run_ranks(rank, 2)
    assert first[0] == first[1] == first[2] and second[0] == second[1] == second[2]
    assert all(batch["byte"] == batch["cls"] for batch in first[1] + second[1])
    assert ahead == ahead_too and ahead[5:8] == [True, True, False] and not any(ahead[:5] + ahead[10:])
