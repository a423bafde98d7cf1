import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_the_example_is_killed_and_finishes(devices):
    command = [sys.executable, ROOT / "examples/embeddings.py", f"--devices={devices}"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    said = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, text=True, check=True, timeout=220
    )
    assert 0 < int(re.search(r"Killed with (\d+) of 4096 rows", said.stdout)[1]) < 4096
    assert "Finished with 4096 keys, and a matrix of shape (4096, 16)." in said.stdout
