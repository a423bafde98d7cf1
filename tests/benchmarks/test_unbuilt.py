import os
import shutil
import subprocess
import sys

import pytest

from benchmarks import native
from benchmarks.environments import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")


@pytest.fixture
def clone(tmp_path):
    for name in ("benchmarks", "flash_data"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def refusal(clone, *arguments):
    variables = {**os.environ, "CC": "false", "PYTHONPATH": str(clone)}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=clone, env=variables, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 1 and "Traceback" not in done.stderr and "|" not in done.stdout, done.stderr
    return done.stderr


@pytest.mark.parametrize("command", ["benchmarks.gpu", "benchmarks --only threads --quick"])
def test_without_a_compiler_the_fallback_is_not_timed(clone, command):
    assert "C could not be built" in refusal(clone, "-m", *command.split())


def test_missing_dependencies_are_named_with_their_install_command(clone):
    program = "import runpy, sys; sys.modules.update(lazy_loader=None, bracex=None); "
    said = refusal(clone, "-c", program + "runpy.run_module('benchmarks.gpu', run_name='__main__')")
    assert "not installed: bracex, lazy-loader." in said and "pip install 'bracex>=" in said


def test_an_unbuilt_checkout_is_not_raced_against(clone):
    arguments = ["--only", "threads", "--quick", "--beside", "."]
    assert "is not built" in refusal(clone, "-m", "benchmarks", *arguments)


def test_an_extension_that_does_not_load_counts_as_unbuilt(clone):
    for folder in clone.glob("flash_data/codecs/native/*"):
        (folder.parents[1] / f"_{folder.name}.abi3.so").write_text("for another machine")
    assert "ImportError" in native.why_unbuilt(clone)
