import shutil
from types import SimpleNamespace

import pytest

from tests.episodes.support import with_decoded_frames, write


@pytest.fixture(scope="session")
def clean(tmp_path_factory):
    """A v3.0 data set with video, in two files of each kind. Do not change it."""
    root = tmp_path_factory.mktemp("episodes") / "set"
    return SimpleNamespace(root=root, episodes=with_decoded_frames(root, write(root)))


@pytest.fixture
def root(clean, tmp_path):
    """A copy to damage."""
    return shutil.copytree(clean.root, tmp_path / "set")
