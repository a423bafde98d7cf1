import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.gpu import checks

# What a machine with only torch, torchvision and Lightning lacks.
ABSENT = ("timm", "psutil", "matplotlib", "webdataset", "chardet", "msgspec", "jsonargparse", "pyarrow")


@pytest.mark.slow
@pytest.mark.parametrize("absent", [(*ABSENT, "nvidia"), ABSENT], ids=["bare", "dali"])
def test_the_gpu_benchmark_runs_small_on_the_cpu(absent, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    program = f"import runpy, sys, pytorch_lightning; sys.modules.update(dict.fromkeys({absent})); "
    program += "runpy.run_module('benchmarks.gpu', run_name='__main__', alter_sys=True)"
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=root, capture_output=True, text=True, timeout=220
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("| equal |") == 9 + ("nvidia" not in absent)
    assert "| synthetic batches |" in done.stdout and "\n| 1 |" in done.stdout


@pytest.mark.parametrize("wrong", [1.0, float("nan")])
def test_its_comparison_sees_one_wrong_value(wrong):
    assert checks._largest_difference([{"x": torch.tensor([0, wrong])}], [{"x": torch.zeros(2)}]) >= 1
