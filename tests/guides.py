"""Follows a guide as its reader would: saves its files, runs its commands, and types the rest into Python."""

import contextlib
import re
import shlex
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs" / "guides"
# What each guide tells its reader to install: our extras, then other packages.
GUIDES = {
    "classification-guide": ["arrow", "timm"],
    "detection-guide": ["examples"],
    "events-guide": ["events"],
    "robots-guide": ["episodes"],
}
# Without a GPU or the network, Mask R-CNN has to be small and untrained.
SMALLER = {
    "size: 640": "size: 64",
    "pretrained: true": "pretrained: false",
    "max_epochs: 12": "max_epochs: 1",
}
HIDDEN = re.compile(r"<!-- setup\n(.*?)-->", re.DOTALL)


def follow(case, environment):
    text = (DOCS / f"{case.removesuffix('-guide')}.md").read_text()
    folder = environment.cwd = environment.cwd.with_name("reader")
    folder.mkdir()
    with contextlib.chdir(folder):
        exec(HIDDEN.search(text)[1], {})  # the reader's own data
    for large, small in SMALLER.items():
        text = text.replace(large, small)
    typed = []
    for before, language, code in re.findall(r"(.*?)```(\w+)\n(.*?)```", HIDDEN.sub("", text), re.DOTALL):
        before = " ".join(before.split())
        if language == "sh":
            for line in code.splitlines():
                environment.run(*shlex.split(line, comments=True))
        elif name := re.search(r"Save this as `(.*?)`", before):
            (folder / name[1]).write_text(code)
            if f"run `python {name[1]}`" in before:
                environment.run("python", name[1])
        elif re.search(r"^class ", code, re.MULTILINE):
            script = folder / "train.py"
            script.write_text(script.read_text().replace("if __name__", f"{code}\n\nif __name__"))
        else:
            typed.append(code)
    environment.run("python", "-c", "\n".join(["from train import *", *typed]))
    assert (folder / "preview.png").exists() and list(folder.rglob("*.ckpt"))
