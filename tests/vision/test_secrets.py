"""Annotated images open behind a password or a signature, which reaches no key, cache or message."""

import base64
import json

import pytest

import flash_data as fd
from flash_data.vision import Classification, Coco, Detection, ImageFolder, Segmentation, Voc, Yolo
from tests.support.servers import FileServer
from tests.vision.test_annotated_sources import BOX, NAMES, coco, voc, write, yolo

SECRET = "s3cr3t-word"
SOURCES = {
    "folder": (lambda url: ImageFolder(url("folder")), Classification),
    "folder by its path": (lambda url: fd.as_source(url("folder")), Classification),
    "files": (lambda url: fd.as_source([url("coco/1.jpg"), url("coco/2.jpg")]), None),
    "coco": (lambda url: Coco(url("coco"), url("coco/labels.json")), Detection),
    "coco by its path": (lambda url: fd.as_source(url("coco/")), Detection),
    "voc": (lambda url: Voc(url("voc")), Detection),
    "voc by its list": (lambda url: fd.as_source(url("voc/ImageSets/Main/train.txt")), Detection),
    "voc maps": (lambda url: Voc(url("voc"), segmentation=True), Segmentation),
    "yolo": (lambda url: Yolo(url("yolo")), Detection),
    "yolo by its images": (lambda url: fd.as_source(url("yolo/images/train")), Detection),
    "yolo from above": (lambda url: Yolo(url("yolo/configs/above.yaml")), Detection),
    "yolo by a list": (lambda url: fd.as_source(url("yolo/configs/listed.yaml")), Detection),
}


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "sets"
    coco(root / "coco")
    voc(root / "voc")
    files = {
        "configs/above.yaml": f"path: ..\ntrain: images/train\n{NAMES}",
        "configs/listed.yaml": f"train: ../list.txt\n{NAMES}",
        "list.txt": "./images/train/7.jpg\n./images/train/a #1.jpg\n",
        "images/train/a #1.jpg": None,
        "labels/train/a #1.txt": BOX,
        "labels/train/9.txt": "",
    }
    write(yolo(root / "yolo"), files)
    return write(root, {"folder/cat/a.jpg": None, "folder/dog/b #1.jpg": None})


def guarded(root):
    """A server that wants some password or signature."""

    def refusal(seen):
        user = base64.b64decode(seen.headers.get("Authorization", "").removeprefix("Basic "))
        return None if user.startswith(b"me:") or "?sig=" in seen.path else 403

    return FileServer(root, fault=refusal)


def urls(server, access, secret=SECRET):
    if access == "password":
        return lambda path: f"{server.url.replace('//', f'//me:{secret}@')}/{path}"
    return lambda path: f"{server.url}/{path}?sig={secret}"


def contents(source):
    return [{name: repr(value) for name, value in sample.items() if name != "__key__"} for sample in source]


@pytest.mark.parametrize("access", ["password", "signature"])
@pytest.mark.parametrize("name", SOURCES)
def test_no_secret_is_shown_or_stored(tmp_path, root, caplog, name, access):
    make, task = SOURCES[name]
    caplog.set_level("DEBUG", "flash_data")
    with guarded(root) as server:
        source, renewed = (make(urls(server, access, secret)) for secret in (SECRET, "another"))
        assert contents(source) == contents(make(lambda path: f"{root}/{path}"))
        options = {"task": task(8) if task else list, "num_workers": 0, "device": None}
        with fd.Loader(source, cache=tmp_path / "cache", **options) as loader:
            next(iter(loader))
            shown = [[sample["__key__"] for sample in source], loader.state_dict()]
        reader, other = source.make_reader(), renewed.make_reader()
        assert (reader.fingerprint(), reader.cache_key()) == (other.fingerprint(), other.cache_key())
        for damage in (lambda path: path.write_bytes(b"{<"), lambda path: path.unlink()):
            for path in [
                path for path in root.rglob("*.*") if path.suffix in (".jpg", ".txt", ".xml", ".json")
            ]:
                damage(path)
            for opened in (lambda: source, lambda: make(urls(server, access))):
                with pytest.raises(fd.DataError) as caught:
                    list(fd.Loader(opened().map(decoded), **options))
                shown.append(str(caught.value))
    stored = [path.read_bytes() for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert stored and SECRET not in repr([shown, stored, caplog.text])


def decoded(sample):
    return {**sample, "image": sample["image"].decode()}


def test_urls_inside_label_files_keep_their_secrets(root):
    with guarded(root) as server:
        url = urls(server, "signature")
        write(root, {"yolo/list.txt": url("yolo/images/train/7.jpg")})
        (sample,) = Yolo(urls(server, "password", "other")("yolo/configs/listed.yaml"))
        assert (sample["__key__"], sample["image_id"]) == (f"{server.url}/yolo/images/train/7.jpg", 7)
        write(root, {"yolo/data.yaml": f"train: {url('gone')}\n{NAMES}"})
        with pytest.raises(fd.DataError, match=f"^(?!.*{SECRET}).*not there"):
            len(Yolo(root / "yolo"))
    write(root, {"coco/labels.json": json.dumps({"images": [{"id": 1, "file_name": url("x/1.jpg")}]})})
    assert fd.as_source(root / "coco")[0]["__key__"] == "1.jpg"


def test_a_cache_notices_labels_that_changed_on_a_server(tmp_path, root):
    with FileServer(root) as server:
        for count in (1, 2):
            write(root, {"yolo/labels/val/8.txt": BOX * count})
            options = {"task": Detection(8), "train": False, "device": None, "cache": tmp_path / "cache"}
            with fd.Loader(Yolo(f"{server.url}/yolo", "val"), **options) as loader:
                assert len(next(iter(loader))[1][0]["labels"]) == count
