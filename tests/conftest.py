import gc
import itertools
import os
import re
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from flash_data.support import locks
from tests.support.memory import use_huge_pages

# Nothing in the tests may reach beyond this host.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    NO_ALBUMENTATIONS_UPDATE="1",
    OMP_NUM_THREADS="1",
)

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
numbers, mend_at = itertools.count(), 1


@pytest.fixture(scope="session")
def real_data():
    """The folder of files that other tools wrote. They are not part of the project."""
    folder = Path(os.environ.get("FLASH_DATA_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs files written by other tools: set FLASH_DATA_TEST_DATA to their folder")
    return folder


@pytest.fixture
def tmp_path(tmp_path_factory, request):
    """With a parent to itself, since image sources look through their folder's neighbours for labels."""
    number, name = next(numbers), re.sub(r"\W", "_", request.node.name)[:30]
    path = tmp_path_factory.getbasetemp() / str(number) / f"{name}{number}"
    path.mkdir(parents=True)
    return path


@pytest.fixture(autouse=True, scope="module")
def no_loaders_left():
    """A loader that is collected later would report its skipped samples in another test's log."""
    yield
    gc.collect()
    gc.freeze()  # or each collection would scan all that the earlier tests have imported


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of objects that stay, and the collector would scan them again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    global mend_at
    if locks.forks() >= mend_at:  # writes beside a living fork break huge pages up
        use_huge_pages()
        mend_at = locks.forks() + 60
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
