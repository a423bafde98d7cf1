"""Installs the last commit outside the checkout, in each way a user may, and uses it there.

    python -m tests.installs [CASE ...] [--keep FOLDER]

torch takes minutes and 5 GB to install. So one fresh environment gets the required dependencies, and each
case gets a hard-linked copy of it.
"""

import argparse
import contextlib
import io
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

from tests.guides import GUIDES, follow

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = [name for name in PROJECT["optional-dependencies"] if name != "dev"]
CASES = ["wheel", "git", "no-compiler", "missing-extras", *EXTRAS, *GUIDES]
GIT_URL = f"git+{ROOT.as_uri()}".replace("://", "://localhost")  # older pips want a host before extras
NATIVE = ROOT / "flash_data" / "codecs" / "native"
EXTENSIONS = sorted({f"flash_data.codecs._{file.parent.name}" for file in NATIVE.glob("*/*.c")})
SAMPLES, EVENTS = 24, 500  # as the probe expects


def run(command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=3600)
    if done.returncode:
        raise AssertionError(f"{shlex.join(map(str, command))} failed:\n{done.stdout}\n{done.stderr}")
    return done


class Environment:
    """A virtual environment, used from the folder `cwd`."""

    def __init__(self, path, cwd):
        self.path, self.cwd, self.variables = path, cwd, {}

    def run(self, program, *arguments, **variables):
        # A copy's own scripts, such as pip, still name the original's Python: use `python -m` for those.
        return run([self.path / "bin" / program, *arguments], self.cwd, **self.variables | variables)

    def install(self, *arguments, **variables):
        self.run("python", "-m", "pip", "install", "-c", ROOT / "constraints.txt", *arguments, **variables)

    def probe(self, *names):
        return self.run("python", "install_probe.py", *names)

    def command(self, *arguments):
        return json.loads(self.run("flash-data", *arguments, "--json").stdout)


def make_base(path):
    if not (path / "ready").exists():
        run([sys.executable, "-m", "venv", path], path.parent)
        base = Environment(path, path.parent)
        base.install("--no-compile", *PROJECT["dependencies"])
        # This compiles only the modules that are used, once for all copies.
        base.run("python", "-c", "import pytorch_lightning, torch._dynamo", PYTHONDONTWRITEBYTECODE="")
        (path / "ready").touch()


def build_wheel(folder):
    run(["git", "clone", "--quiet", ROOT, "clone"], folder)
    run(["make", "wheel", f"PYTHON={sys.executable}"], folder / "clone")
    (wheel,) = (folder / "clone" / "dist").iterdir()
    assert "-cp311-abi3-manylinux" in wheel.name, wheel
    return wheel


def write_data(folder):
    import pyarrow as pa
    import pyarrow.parquet as pq
    from PIL import Image

    import flash_data as fd
    from examples.toy_robot import write_reaching
    from tests.events import files
    from tests.foreign.write_fixtures import FIXTURES
    from tests.support.shards import write_samples, write_shards

    def sample(number):
        Image.new("RGB", (96, 64), (200 * (number % 2), 9 * number, 0)).save(jpeg := io.BytesIO(), "JPEG")
        return {"jpg": jpeg.getvalue(), "cls": number % 2}

    samples = list(map(sample, range(SAMPLES)))
    for number, own in enumerate(samples):
        files.write(folder / "photos" / ("cat", "dog")[own["cls"]] / f"{number}.jpg", own["jpg"])
    shards = write_shards(folder / "shards", [SAMPLES - 9, 9], sample)
    whole = Path(write_samples(folder / "whole.tar", samples)).read_bytes()
    (folder / "shard.tar.zst").write_bytes(pa.compress(whole, "zstd", asbytes=True))
    fd.pack.DatasetWriter(folder / "ready.pack", num_workers=0, progress=False).from_source(shards)
    pq.write_table(pa.table({"n": [1, 2, 3]}), folder / "rows.parquet")
    for name in ("evt3.raw", "dsec.h5", "dv.aedat4", "stream.es"):
        files.write(folder / name, files.WRITERS[name](files.random_events(EVENTS)))
    shutil.copytree(FIXTURES, folder / "foreign")
    write_reaching(folder / "reaching", episodes=2)
    (folder / "shards.yaml").write_text("data: {train: shards/*.tar, batch_size: 8}")
    shutil.copy(Path(__file__).with_name("install_probe.py"), folder)
    return shards


def check_without_extras(environment, *, fast):
    trained = environment.probe("base", "licences", "extensions")
    assert json.loads(trained.stdout.splitlines()[-1]) == (EXTENSIONS if fast else []), trained.stdout
    assert ("Images go through Pillow, which is slower" in trained.stderr) != fast, trained.stderr
    assert environment.command("check", "shards/*.tar")["sources"][0]["samples"] == SAMPLES
    assert environment.command("doctor", "shards.yaml", "--seconds", "0.2")["fast_path"] == fast


def check_missing_extras(environment):
    """Each feature says what to install. The command that one of them gives is then tried."""
    errors = json.loads(environment.probe("missing").stdout.splitlines()[-1])
    # Pillow stands in for `images`.
    assert set(errors) == set(EXTRAS) - {"images", "examples"}, errors
    assert all(": pip install " in error for error in errors.values()), errors
    environment.install(*shlex.split(errors["episodes"].partition(": pip install ")[2]))
    environment.probe("episodes")


def check(case, environment, wheel):
    if case == "wheel":  # from here on no compiler, nor any other program, can be found
        environment.variables = {"PATH": str(environment.path / "bin"), "CC": "/no/compiler"}
        environment.install("--no-index", wheel)
    elif case == "git":
        environment.install(GIT_URL)
    elif case == "no-compiler":
        environment.install(GIT_URL, CC="/no/compiler")
    elif case == "zstd":  # the other way to name an extra
        environment.install(f"flash-data[{case}] @ {GIT_URL}")
    elif case in GUIDES:
        extras, *packages = GUIDES[case]
        environment.install(f"{wheel}[{extras}]", *packages)
    else:
        environment.install(f"{wheel}[{case}]" if case in EXTRAS else wheel)

    if case in GUIDES:
        follow(case, environment)
    elif case == "missing-extras":
        check_missing_extras(environment)
    elif case == "examples":
        short = ["--trainer.max_epochs=1", "--trainer.limit_train_batches=2", "--trainer.limit_val_batches=2"]
        shutil.copytree(ROOT / "examples", environment.cwd / "examples")
        shutil.copytree(ROOT / "configs", environment.cwd / "configs")
        assert "mAP" in environment.run("python", "examples/demo.py", *short).stdout
        environment.probe("licences")
    elif case in EXTRAS:
        environment.probe(case, "licences")
    else:
        check_without_extras(environment, fast=case != "no-compiler")


def main():
    from tests.support.servers import FileServer, s3_server

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the fresh environment here")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(unknown)}")
    if args.keep:
        args.keep.mkdir(parents=True, exist_ok=True)
    failed = []
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=args.keep))).absolute()
        base, data = (args.keep or folder).absolute() / "base", folder / "data"
        make_base(base)
        wheel, shards = build_wheel(folder), write_data(data)
        stack.enter_context(s3_server()).upload(shards, "s3://bucket")
        server = stack.enter_context(FileServer(data / "shards"))
        (data / "http-url").write_text(f"{server.url}/shard-{{000000..000001}}.tar")
        for case in args.cases or CASES:
            started = time.monotonic()
            with tempfile.TemporaryDirectory(dir=folder) as own:
                run(["cp", "-al", base, "venv"], own)
                cwd = shutil.copytree(data, Path(own, "work"))
                try:
                    check(case, Environment(Path(own, "venv"), cwd), wheel)
                except AssertionError as error:
                    failed.append(case)
                    print(error)
            print(
                f"{case}: {'FAILED' if case in failed else 'ok'} ({time.monotonic() - started:.0f} s)",
                flush=True,
            )
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
