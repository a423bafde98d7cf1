"""The way to the device. Without a GPU, "meta" shows what is moved, and a stand-in shows how."""

import dataclasses
import functools
import threading
import types
from collections import ChainMap, OrderedDict, UserDict, UserList, defaultdict, deque, namedtuple
from collections.abc import Mapping, Sequence
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.accelerators import CPUAccelerator
from pytorch_lightning.plugins.precision import DoublePrecision, FSDPPrecision, HalfPrecision, Precision
from pytorch_lightning.strategies import SingleDeviceStrategy
from pytorch_lightning.utilities import move_data_to_device
from torch.fx.immutable_collections import immutable_dict
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision import tv_tensors

import flash_data as fd
from flash_data.loading.run.device import Shipment, pinned, to_device
from flash_data.vision.tasks.layouts import LAYOUTS
from tests.loading.standin_gpu import StandInGpu
from tests.vision.pictures import scene

SCENES = [
    {"image": image, "boxes": boxes, "labels": labels} for image, boxes, labels in map(scene, range(16))
]
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


class Copies(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function is torch.ops.aten._to_copy.default
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [64, None])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_arrives_whole_in_ten_copies(layout, size, device):
    samples = [
        {**s, "masks": torch.ones(len(s["boxes"]), *s["image"].size[::-1], dtype=torch.uint8)} for s in SCENES
    ]
    samples = [{**s, "keypoints": torch.ones(len(s["boxes"]), 2, 3)} for s in samples]
    task = fd.vision.Detection(size, flip=False, layout=layout)
    batch = next(iter(fd.Loader(samples, 16, task=task, num_workers=0, device=None)))
    with Copies() as copies:
        to_device(batch, torch.device("meta"))
    assert 0 < copies.count <= 10
    arrived = Shipment(batch, torch.device(device)).receive()
    torch.testing.assert_close(arrived, batch, rtol=0, atol=0, check_device=False)


def test_unusual_tensors_keep_their_form_among_many():
    batch = {
        "many": [torch.full((), n) for n in range(20)] + [torch.zeros(0, 4, dtype=torch.int64)],
        "channels last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "boxes": tv_tensors.BoundingBoxes([[0.0, 1, 2, 3]], format="XYXY", canvas_size=(5, 6)),
        "expanded": torch.ones(1).expand(4),
        "sparse": torch.eye(2).to_sparse(),
    }
    arrived = Shipment(batch, torch.device("cpu")).receive()
    torch.testing.assert_close(arrived, batch)
    assert arrived["channels last"].stride(1) == 1 and arrived["boxes"].canvas_size == (5, 6)


@pytest.fixture
def gpu():
    with StandInGpu(3) as gpu:
        yield gpu


NUMBERS = [{"n": n} for n in range(6)]


def is_one_ahead(gpu, number):
    """Whether the batches up to the next have been copied, once each, and no others."""
    expected = list(range(min(number + 2, len(NUMBERS))))
    with gpu.copied:
        gpu.copied.wait_for(lambda: len(gpu.copies) >= len(expected), 20)
        return [int(tensor) for tensor, _ in gpu.copies] == expected


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_the_copy_runs_one_batch_ahead(executor, gpu):
    loader = fd.Loader(NUMBERS, 1, shuffle=False, device="cuda", executor=executor, num_workers=2)
    assert [int(batch["n"]) for batch in loader if is_one_ahead(gpu, int(batch["n"]))] == list(range(6))


@pytest.mark.parametrize(("executor", "workers"), [("thread", 0), ("thread", 2), ("process", 1)])
@pytest.mark.parametrize("task", [fd.vision.Detection(32), fd.vision.Detection(32, layout="padded")])
def test_no_thread_opens_another_gpu(task, executor, workers, gpu):
    with fd.Loader(SCENES, 4, task=task, device="cuda", executor=executor, num_workers=workers) as loader:
        arrived = list(loader)
    torch.testing.assert_close(arrived, list(fd.Loader(SCENES, 4, task=task, device="cpu", num_workers=0)))
    assert gpu.contexts == {3}


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_mps_is_used_from_the_calling_thread_alone(executor, gpu):
    with fd.Loader(NUMBERS, 1, shuffle=False, device="mps", executor=executor, num_workers=2) as loader:
        assert [int(batch["n"]) for batch in loader] == list(range(6))
    device_copy = Shipment(torch.ones(1), torch.device("mps"))
    (sender := threading.Thread(target=device_copy.send)).start()
    sender.join()
    assert [thread for _, thread in gpu.copies] == [threading.current_thread()] * 6


@pytest.mark.parametrize("move", [to_device, pinned])
@pytest.mark.parametrize("count", [1, 12])
def test_each_tensor_arrives_with_its_own_memory_and_type(move, count, gpu):
    kinds = (torch.float32, torch.bfloat16, torch.int64, torch.uint16, torch.bool, torch.complex64)
    shapes = [(3,), (), (0, 4), (2, 3, 4, 5)]
    batch = [torch.full(shapes[n % 4], n + 1).to(kind) for n in range(count) for kind in kinds]
    boxes = tv_tensors.BoundingBoxes([[0.0, 1, 2, 3]], format="XYWH", canvas_size=(5, 6))
    *arrived, moved_boxes = move([*batch, boxes], gpu.device)
    torch.testing.assert_close(arrived, batch, rtol=0, atol=0)
    assert (moved_boxes.format, moved_boxes.canvas_size) == (boxes.format, (5, 6))
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in arrived)
    assert move is pinned or gpu.recorded >= {tensor.data_ptr() for tensor in arrived}

    weight = torch.ones(3, requires_grad=True)
    loss = (arrived[0] * weight).sum()
    arrived[-5].zero_()
    arrived[-6 if count > 1 else 1][...] = weight[0]
    loss.backward()
    assert weight.grad.tolist() == [1, 1, 1]


class ReadOnly(Mapping):
    def __init__(self, items):
        self.inner = dict(items)

    def __getitem__(self, key):
        return self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


class Row(Sequence):
    def __init__(self, items):
        self.inner = list(items)

    def __getitem__(self, place):
        return self.inner[place]

    def __len__(self):
        return len(self.inner)


class Attributes(dict):
    def __init__(self, items):
        super().__init__(items)
        self.__dict__ = self


class InPlace(UserDict):
    def to(self, device):
        self.x = move_data_to_device(self.x, device)


def in_place(value):
    holder = InPlace()
    holder.x = value
    return holder


@dataclasses.dataclass
class Fields:
    x: object

    @functools.cached_property
    def cached(self):
        return self.x


def cached(value):
    fields = Fields(value)
    assert fields.cached is value
    return fields


def keyed(kind):
    return lambda value: kind({"x": value, "name": "a"}), lambda held: held["x"]


def listed(kind):
    return lambda value: kind(["a", b"b", 1.5, None, value]), lambda held: held[4]


MAPPINGS = dict, OrderedDict, UserDict, ChainMap, types.MappingProxyType, immutable_dict, ReadOnly
CONTAINERS = [
    *map(keyed, (*MAPPINGS, functools.partial(defaultdict, list))),
    *map(listed, (list, tuple, deque, UserList, Row, namedtuple("Five", "a b c d e")._make)),
    (keyed(Attributes)[0], lambda held: held.x),
    (in_place, lambda held: held.x),
    (Fields, lambda held: held.x),
    (cached, lambda held: held.cached),
]


@pytest.mark.parametrize("device", ["meta", "cpu"])
@pytest.mark.parametrize("count", [1, 11])
def test_every_container_that_lightning_moves_in_every_other(count, device):
    def found(move, outer, inner):
        tensors = [torch.ones(2)] * count
        moved = move(outer[0](inner[0](tensors)), torch.device(device))
        assert all(tensor.is_cpu for tensor in tensors)
        held = outer[1](moved)
        return type(moved), type(held), [tensor.device.type for tensor in inner[1](held)]

    for outer in CONTAINERS:
        for inner in CONTAINERS:
            assert found(to_device, outer, inner) == found(move_data_to_device, outer, inner)


def test_containers_that_lightning_cannot_rebuild():
    class Named(dict):
        def __init__(self, name, items):
            super().__init__(items)
            self.name = name

    frozen = dataclasses.make_dataclass("Frozen", ["x"], frozen=True)
    moved = to_device(Named("a", {"x": frozen(torch.ones(1))}), torch.device("meta"))
    assert moved.name == "a" and moved["x"].x.is_meta


class Model(pl.LightningModule):
    def __init__(self, look):
        super().__init__()
        self.automatic_optimization, self.look, self.seen = False, look, []

    def training_step(self, batch):
        self.seen.append(self.look(int(batch["n"])))

    def configure_optimizers(self):
        return None


class AnyDevice(CPUAccelerator):
    def setup_device(self, device):
        pass


def fit(model, gpu, kind=fd.DataModule, precision=None):
    strategy = SingleDeviceStrategy(gpu.device, accelerator=AnyDevice(), precision_plugin=precision)
    strategy.model_to_device = lambda: None
    strategy.batch_to_device = functools.partial(strategy.batch_to_device, device=gpu.device)
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing"), False)
    data = kind(NUMBERS, batch_size=1, shuffle=False, executor="thread", num_workers=2)
    tensor = torch.tensor
    with mock.patch("torch.tensor", lambda *args, device=None, **options: tensor(*args, **options)):
        pl.Trainer(strategy=strategy, max_epochs=1, enable_model_summary=False, **quiet).fit(model, data)
    return model.seen


@pytest.mark.parametrize(
    "precision", [Precision(), FSDPPrecision("32-true"), DoublePrecision(), HalfPrecision("bf16-true")]
)
def test_under_a_trainer_each_batch_is_copied_once(precision, gpu):
    assert fit(Model(lambda number: is_one_ahead(gpu, number)), gpu, precision=precision) == [True] * 6
    assert gpu.contexts == {3}


def test_a_hook_that_changes_the_batch_first_is_waited_for(gpu):
    class Changing(Model):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            batch["n"] = batch["n"] + 10
            return batch

    class ChangingData(fd.DataModule):
        def transfer_batch_to_device(self, batch, *args):
            batch["n"] = batch["n"] + 10
            return super().transfer_batch_to_device(batch, *args)

    assert fit(Changing(int), gpu) == fit(Model(int), gpu, ChangingData) == list(range(10, 16))
