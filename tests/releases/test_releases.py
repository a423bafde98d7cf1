"""What each format version has stored still opens and resumes."""

import gzip
import io
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

import flash_data as fd
from flash_data.core.records import digest
from flash_data.loading.loader import engine_of
from tests.conformance.kinds import write_files
from tests.conformance.test_conformance import batches
from tests.episodes.support import batch_of
from tests.releases import store, store_domains, store_episodes, store_objects, store_sources

FIXTURES = Path(__file__).parents[1] / "fixtures"
DOMAINS = FIXTURES / "version-2" / "domains"
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=["version-1", "version-2", "version-3"])
def stored(request):
    folder = FIXTURES / request.param
    return folder, json.loads((folder / "expected.json").read_text())


@pytest.fixture
def expected():
    return json.loads((DOMAINS / "expected.json").read_text())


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


@pytest.mark.parametrize("version", ["version-1", "version-2"])
def test_old_caches_are_left_alone_and_filled_again(version, tmp_path):
    old = shutil.copytree(FIXTURES / version / "caches", tmp_path / "caches")
    before = {file: file.read_bytes() for file in old.rglob("*") if file.is_file()}
    for loader, fresh in zip(store.cached_loaders(old), store.cached_loaders(tmp_path / "new"), strict=True):
        for _ in range(2):
            torch.testing.assert_close(list(loader), list(fresh), rtol=0, atol=0)
        assert engine_of(loader).figures["cache_hits"] == engine_of(fresh).figures["cache_hits"] > 0
    assert all(file.read_bytes() == data for file, data in before.items())


def test_hyperparameters_that_the_first_release_pickled_still_load():
    stream = pickle.loads(b"cflash_data.sources.stream\nStream\n.")
    info = pickle.loads(b"cflash_data.formats.transports\nInfo\n(I7\ntR.")
    assert (stream, info.size) == (fd.Stream, 7)
    assert pickle.loads(b"cflash_data.task\nTask\n.") is fd.Task


def test_the_state_of_each_domains_sources_resumes_exactly(expected, tmp_path):
    write_files(tmp_path)
    found = {}
    for name, make in store_domains.loaders(tmp_path).items():
        if name in expected["states"]:
            with make() as loader:
                loader.load_state_dict(expected["states"][name]["state"])
                found[name] = batches(loader)
    assert len(found) > 35 and found == {name: expected["states"][name]["to come"] for name in found}


def test_a_task_and_a_source_in_hyperparameters_load(expected, tmp_path):
    saved = torch.load(DOMAINS / "hyperparameters.ckpt", weights_only=False)["hyper_parameters"]
    assert (list(saved["source"].classes), len(saved["source"])) == (["0", "1", "2"], 12)
    store_domains.write_photos(tmp_path)
    images, labels = store_domains.first_photos(saved["task"], tmp_path)
    assert (images, labels) == (pytest.approx(expected["photos"][0], abs=1e-5), expected["photos"][1])


def test_a_policy_acts_and_trains_on(expected, tmp_path):
    policy = fd.episodes.Policy.from_checkpoint(DOMAINS / "policy.ckpt")
    assert store_domains.acts(policy) == pytest.approx(expected["acts"])
    data = store_domains.robot_data(tmp_path / "arm")
    trainer = store_domains.fit(store_domains.Holder(), data, DOMAINS / "policy.ckpt")
    assert trainer.model.seen == expected["steps"]


@pytest.mark.parametrize("name", ["pack", "packed.tar"])
def test_packed_samples_are_whole(name):
    for sample, written in zip(fd.as_source(DOMAINS / name), store_domains.samples(), strict=True):
        found = {field.partition(".")[0]: value for field, value in sample.items()}
        pixels = found["image"] if name == "pack" else Image.open(io.BytesIO(found["png"].data))
        assert pixels.tobytes() == written["image"].tobytes()
        assert found.get("label", found.get("cls")) == written["label"]
        assert (found["x"].tolist(), found["json"]) == (written["x"].tolist(), written["json"])


def test_pickled_sources_give_the_samples_of_new_ones():
    store_sources.write_data()
    old = pickle.loads(gzip.decompress((FIXTURES / "version-2" / "sources.pickle.gz").read_bytes()))
    for name, new in store_sources.sources().items():
        assert list(map(digest, old[name])) == list(map(digest, new)) != [], name
        assert old[name].map(str).classes == new.classes
        with fd.Loader(old[name].map(digest), num_workers=0) as loader:
            assert list(loader)
    assert [sample["cls"] for sample in old["renumbered"]][:2] == [1, 0]


@pytest.mark.parametrize("version", ["version-1", "version-2"])
def test_pickled_policies_and_episodes_give_the_batches_of_new_ones(version):
    store_episodes.write_data()
    old = pickle.loads(gzip.decompress((FIXTURES / version / "episodes.pickle.gz").read_bytes()))
    new = store_episodes.objects()
    for name, value in old.items():
        is_task = isinstance(value, fd.Task)
        found, wanted = (
            batch_of(new["arm"], each) if is_task else batch_of(each, new["plain"])
            for each in (value, new[name])
        )
        assert found.pop("task", None) == wanted.pop("task", None)
        torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("version", ["version-1", "version-2"])
def test_each_pickled_task_step_and_source_gives_the_batches_of_a_new_one(version):
    store_objects.write_data()
    makers = store_objects.makers()
    saved = pickle.loads(gzip.decompress((FIXTURES / version / "objects.pickle.gz").read_bytes()))
    assert len(saved) > 50
    for name, checkpoint in saved.items():
        old = torch.load(io.BytesIO(checkpoint), weights_only=False)
        found = store_objects.first_batch(*pickle.loads(pickle.dumps(old)), train=True)
        if not name.endswith("transforms"):  # that argument is gone
            wanted = store_objects.first_batch(*makers[name](), train=True)
            assert digest(found) == digest(wanted), name
