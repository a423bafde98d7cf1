"""What each format version has stored still resumes, hits and parses."""

import ast
import json
import pickle
import shutil
import sys
from pathlib import Path

import pytest

import flash_data as fd
from flash_data.loading.loader import engine_of
from tests import api_reference
from tests.releases import store

FIXTURES = Path(__file__).parents[1] / "fixtures"
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=["version-1", "version-2"])
def stored(request):
    folder = FIXTURES / request.param
    return folder, json.loads((folder / "expected.json").read_text())


def test_the_state_of_every_kind_of_source_resumes_exactly(stored, tmp_path):
    store.write_data(tmp_path)
    sources, found = store.sources(tmp_path), {}
    for name, saved in stored[1]["states"].items():
        loader = store.loader(sources[name])
        loader.load_state_dict(saved["state"])
        found[name] = list(loader)
    assert found == {name: saved["to come"] for name, saved in stored[1]["states"].items()}


def test_a_saved_config_resumes_its_checkpoint(stored, tmp_path, monkeypatch):
    store.write_data(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["train"])
    folder, expected = stored
    cli = store.fit(
        f"--config={folder}/config.yaml", "--trainer.max_steps=-1", checkpoint=folder / "mid-epoch.ckpt"
    )
    assert cli.model.seen == expected["fit"][store.STOPPED_AFTER :]


def test_warm_caches_hit(stored, tmp_path):
    folder, expected = stored
    if tuple(expected["python"]) != sys.version_info[:2]:
        pytest.skip("a cache's key covers the version of Python")
    for loader in store.cached_loaders(shutil.copytree(folder / "caches", tmp_path / "caches")):
        list(loader)
        assert engine_of(loader).figures["cache_hits"] and not engine_of(loader).figures["cache_misses"]


def test_hyperparameters_that_the_first_release_pickled_still_load():
    stream = pickle.loads(b"cflash_data.sources.stream\nStream\n.")
    info = pickle.loads(b"cflash_data.formats.transports\nInfo\n(I7\ntR.")
    assert (stream, info.size) == (fd.Stream, 7)
    assert pickle.loads(b"cflash_data.task\nTask\n.") is fd.Task


def test_the_first_releases_signatures_still_stand():
    """Each is still there. It may have gained defaults, and arguments that move no other."""
    now = {line.partition("(")[0]: line for line in api_reference.signatures().splitlines()}
    for line in (FIXTURES / "version-1" / "public_api.txt").read_text().splitlines():
        (places, defaults), (new_places, new_defaults) = map(
            arguments_of, (line, now[line.partition("(")[0]])
        )
        assert new_places[: len(places)] == places, line
        assert all(default in (None, new_defaults[name]) for name, default in defaults.items()), line
        assert None not in (new_defaults[name] for name in new_defaults.keys() - defaults.keys()), line


def arguments_of(signature):
    """The names that can be given by place, and each argument's default as text, or None."""
    inside = signature.partition("(")[2].removesuffix(")")
    found = ast.parse(f"lambda {inside}: 0", mode="eval").body.args
    places = [argument.arg for argument in found.posonlyargs + found.args]
    names = places + [argument.arg for argument in found.kwonlyargs]
    values = [None] * (len(places) - len(found.defaults)) + found.defaults + found.kw_defaults
    defaults = {name: value and ast.unparse(value) for name, value in zip(names, values, strict=True)}
    return places, defaults | {star: "any" for star in ("vararg", "kwarg") if getattr(found, star)}
