"""Writes tests/fixtures/predictions-v1: a folder whose two ranks were killed within their first commit.

python -m tests.releases.store_predictions FOLDER
"""

import contextlib
import sys
import tempfile
from pathlib import Path

from flash_data.lightning.predictions import commits
from tests.lightning.predicting import die_at, launch, predict, source_of


def main(folder):
    def run(rank):
        commits.MOST_BYTES = 10_000
        die_at("after", "part", 1)
        predict(source, folder=folder)

    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        source = source_of("sharded")
        launch(run, 2)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
