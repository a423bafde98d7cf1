import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.gpu import checks, feeds, race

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
    assert "\nResNet-50 in" in done.stdout and "\nViT-S/16 in" in done.stdout and "\n| 1 |" in done.stdout
    for name in (feeds.SYNTHETIC, feeds.THREADS, feeds.PROCESSES, feeds.DATALOADER):
        assert done.stdout.count(f"\n| {name} |") == 2


def test_a_step_is_the_median_of_its_runs_and_a_failed_feed_spoils_no_other():
    rates = {feeds.SYNTHETIC: [1000, 2000, 500], feeds.THREADS: [800, 100, 900], feeds.DATALOADER: []}
    rows = race._steps_table(rates, 100).splitlines()
    assert rows[3] == f"| {feeds.THREADS} | 125 ms | 1.250x | 111 ms to 1.00 s | 800 |"
    assert rows[4].startswith("| DataLoader | failed |")


@pytest.mark.parametrize("wrong", [1.0, float("nan")])
def test_its_comparison_sees_one_wrong_value(wrong):
    assert checks._largest_difference([{"x": torch.tensor([0, wrong])}], [{"x": torch.zeros(2)}]) >= 1
