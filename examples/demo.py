"""Draws a small detection data set as tar shards, trains a detector on it, and prints its mAP.

It is short for: python examples/detection.py fit --config configs/detection.yaml
Further arguments are passed on, such as --trainer.devices 2.
"""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]

if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    from examples.detection import main

    if sys.argv[1:2] != ["fit"]:  # Lightning starts further ranks with the arguments as they are here
        sys.argv[1:1] = ["fit", "--config", str(ROOT / "configs" / "detection.yaml")]
    main()
