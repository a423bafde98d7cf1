import io
import json
import sys
import tarfile

import numpy as np
import pytest
from PIL import Image

from flash_data.cli.main import main


def jpeg(seed, size=(48, 32)):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def write_shard(path, samples):
    """`samples` maps keys to members by extension."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for key, members in samples.items():
            for extension, data in members.items():
                info = tarfile.TarInfo(f"{key}.{extension}")
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))


def labelled(numbers):
    return {f"s{n}": {"jpg": jpeg(n, (48 + n % 5, 32)), "cls": b"%d" % (n % 3)} for n in numbers}


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder. Gives its status, and its JSON or else all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")

    def run(*arguments):
        status = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in arguments else out + err

    return run


@pytest.fixture
def shards(tmp_path):
    """45 labelled images in three shards."""
    for number, numbers in enumerate([range(5), range(5, 15), range(15, 45)]):
        write_shard(tmp_path / "shards" / f"part-{number}.tar", labelled(numbers))
    return "shards/part-{0..2}.tar"
