"""Compares the native steps with every release of torchvision and timm that `KNOWN_VERSIONS` names.

The transforms are plain Python, so each is unpacked without its compiled part, for the installed torch.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from flash_data.augment.translate import KNOWN_VERSIONS

(_, FIRST), (_, LAST) = KNOWN_VERSIONS["torchvision"]
RELEASES = [
    *(f"torchvision==0.{minor}.*" for minor in range(FIRST, LAST)),
    *(f"timm==1.0.{n} pillow<13" for n in (3, 15)),
]
TESTS = [f"tests/vision/recipes/test_{name}.py" for name in ("pixels", "draws", "mixing")]


def passes(release):
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--no-compile", "--target", folder]
        subprocess.run([*pip, *release.split()], check=True)
        for compiled in Path(folder).glob("torchvision/*.so"):
            compiled.unlink()
        for registrations in Path(folder).glob("torchvision/_meta_registrations.py"):
            registrations.write_text("")
        print(f"== {release}", flush=True)
        paths = os.pathsep.join([folder, os.environ.get("PYTHONPATH", "")])
        pytest = [sys.executable, "-m", "pytest", "-q", "--tb=line", "--disable-warnings", *TESTS]
        pytest += ["-k", "not several_labels"] * release.startswith("timm")  # an option of later releases
        return subprocess.run(pytest, env=os.environ | {"PYTHONPATH": paths}).returncode == 0


if __name__ == "__main__":
    failed = [release for release in sys.argv[1:] or RELEASES if not passes(release)]
    sys.exit(f"These differ: {', '.join(failed)}" if failed else 0)
