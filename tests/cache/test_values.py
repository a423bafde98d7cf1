import collections
import dataclasses
import enum
import pathlib
import types

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from torchvision import tv_tensors

import flash_data as fd
from flash_data.cache import CacheSettings, Preparation, cached
from flash_data.core.batch import Batch
from flash_data.sources.base import BackedSource
from flash_data.sources.dataset import MapDataset
from tests.cache.support import Rows, assert_same, read

Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: int
    y: str


class Colour(enum.Enum):
    RED = 1


PIXELS = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)
VALUES = [
    None,
    2**70,
    1 + 2j,
    "é\ud800",
    bytearray(b"ab"),
    (),
    {},
    [1, 2.0, "3", None, True],
    {(1, 2): 3},
    {1: "a", "1": "b"},
    {1, 2},
    collections.OrderedDict(b=1, a=2),
    Pair(1, np.float16(2)),
    Point(1, "y"),
    Colour.RED,
    types.SimpleNamespace(a=1),
    pathlib.Path("a/b"),
    np.array(3.0),
    np.str_("text"),
    np.zeros((0, 4), np.float32),
    np.array(["2020-01-01"], "datetime64[D]"),
    np.ones(3, np.dtype([("x", "u2"), ("t", "i8"), ("v", "f4", (2,))], align=True)),
    np.rec.fromarrays([[1, 2], [3.0, 4.0]], names="a,b"),
    PIXELS[::-1, ::2].T,
    torch.tensor(3),
    torch.Size([1, 2]),
    torch.ones(2, 3, dtype=torch.bfloat16),
    torch.from_numpy(PIXELS).permute(2, 0, 1),
    tv_tensors.BoundingBoxes([[0, 0, 2, 2]], format="XYXY", canvas_size=(4, 5)),
    Image.fromarray(PIXELS),
    Image.fromarray(PIXELS).quantize(8),
    fd.EncodedImage(b"bytes", exif=True),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_hits_have_the_types_and_values_of_the_samples(value, tmp_path):
    for samples in ([value] * 3, [{"v": value}] * 3, [(value, 1), {"v": value}]):
        for expected in ((0, len(samples)), (len(samples), 0)):
            got, figures = read(MapDataset(samples).cache(tmp_path))
            assert figures == expected
            assert_same(got, samples)


LEAVES = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=5)
    | st.binary(max_size=20)
    | arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
)
TREES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(st.text(max_size=2), inner)
    ),
    max_leaves=6,
)


@given(st.lists(TREES, min_size=1, max_size=4))
def test_any_tree_round_trips(samples):
    source = MapDataset(samples).cache()
    assert_same(list(source), samples)
    assert_same(list(source.get_batch([0, 0])), [samples[0]] * 2)


def test_a_batch_of_dicts_comes_by_column_and_repeats_are_loaded_once():
    asked = []

    class Frames(Rows):
        def get_batch(self, indices):
            asked.append(list(indices))
            return super().get_batch(indices)

    source = Frames().cache()
    list(source.get_batch(range(20, 30)))
    asked.clear()
    batch = source.get_batch([3, 1, 3, 21])
    assert asked == [[3, 1]]
    assert isinstance(batch, Batch)
    assert batch.columns["x"][:, 0].tolist() == batch.columns["i"] == [3, 1, 3, 21]


def test_memory_order_is_kept():
    source = MapDataset([torch.from_numpy(PIXELS).permute(2, 0, 1)] * 2).cache()
    assert [sample.stride() for sample in (*source, source[0])] == [(1, 15, 3)] * 3


@pytest.mark.parametrize("shares", [False, True])
def test_only_a_task_that_never_writes_gets_views(shares):
    preparation = Preparation(list, tuple, "nothing", user_code=False, shares_samples=shares)
    images = MapDataset([torch.full((3, 90, 90), i, dtype=torch.uint8) for i in range(3)])
    reader, prepared = cached(images.make_reader(), CacheSettings(None, None, None), preparation)
    source = BackedSource(reader)
    assert prepared
    list(source)
    first, second = source[1], source[1]
    assert (first.data_ptr() == second.data_ptr()) == shares
    assert (first == 1).all()


@pytest.mark.parametrize("max_bytes", [None, 0])
def test_changing_a_sample_in_place_leaves_the_cache_alone(max_bytes):
    source = Rows().cache(max_bytes=max_bytes)
    for _ in range(3):
        for sample in (*source.get_batch([1, 1, 2]), source[1]):
            assert sample["x"][0] == sample["i"]
            sample["x"] += 100


def test_a_value_that_needs_pickle_is_refused_by_name():
    with pytest.raises(TypeError, match=r"sample\['extra'\]\[1\], which is a builtins.object"):
        Rows().map(lambda sample: {"extra": (1, object())}).cache()[0]


def test_indices_outside_the_source():
    source = MapDataset([10, 11, 12]).cache()
    assert source[-1] == source.get_batch([-1])[0] == 12
    with pytest.raises(IndexError):
        source[3]
