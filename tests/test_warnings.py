"""A warning never stands beside a wrong result. Each one is listed here, with why it is harmless."""

import ast
from pathlib import Path

import flash_data as fd

HARMLESS = {
    "The batches are the same, and only come more slowly.": [
        "Images go through Pillow",
        "PNG and WebP go through Pillow",
        "images are decoded before they reach DALI",
        "These steps run in Python, as written",
        "Decoded rows cannot be kept",
        "The slice index cannot be kept",
        "Cannot write to the shard cache",
        "Each rank keeps its own memory cache",
        "has used its size budget",
        "cannot be written",
    ],
    "A copy was stale or damaged, so the data itself is read again.": [
        "is filled again, as its data or code changed",
        "has entries that cannot be read here",
        "has damaged entries",
        "from the start: the data or its code may have changed",
        "Writing starts again with",
    ],
    "A count only gives the loader a len(). Without it, the same samples come.": [
        "Run `flash-data index` on the shards to count them again",
        "samples, but there are %d",
    ],
    "The request is made again from the same byte, and the last failure is raised.": ["Retry %d in"],
    'The user asked for it with on_error="skip", and max_skipped bounds it.': [
        "Skipping %s",
        "Skipped bad data",
        "short on this rank, so it repeats samples",
        "short of its length",
    ],
    'The user asked for it with on_data_change="new_epoch".': [
        "Starting a fresh epoch",
        "Going on with the next epoch",
    ],
    'The user asked for dtype="uint8", whose counts stop at 255 by definition.': ["where its count stops"],
    "The user gave the stream its order, and gets exactly that.": ["A stream is served in its own order"],
    "Two were given, and the documented one is used.": [
        "configure_task, not its collate_fn",
        "Using the DataModule's task=",
        "The source makes finished batches",
    ],
    "Training ranks must take equal steps, which no split of these samples allows. None is left out.": [
        "repeats %d sample(s), to give each of %d ranks a last batch"
    ],
    "The other ranks get those samples, and without a process group no rank waits for this one.": [
        "was dealt no samples"
    ],
    "The files leave only one meaning, and that is what is read.": [
        "departs from LeRobot's format",
        "meta/ lacks some statistics",
        "[_BY_ROW]",
    ],
    "They cannot be loaded at all, so training raises at them or skips them too.": [
        "Statistics were measured without %d damaged samples"
    ],
    "No batch is changed. A resume that this Lightning cannot make exact is an error.": ["Resuming may fail"],
    "It is about figures for the logs, and not about data.": ["DataMonitor logs nothing"],
    "Stored data must open, and that release kept nothing from which the step could be made whole.": [
        "An earlier release saved this between optimizer steps"
    ],
    "It passes on a message that is listed here.": ["(warning)", "(notes)", "(error)", "The cache in %s %s."],
}


def warnings_in_the_source():
    for path in Path(fd.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            called = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
            names = (".warning", "warn", "warn_once", "say_once", "log.log", "logger.log", "log.error")
            if called.endswith(names):
                yield ast.unparse(node)


def test_every_warning_is_listed_with_why_it_is_harmless():
    listed = [text for texts in HARMLESS.values() for text in texts]
    found = list(warnings_in_the_source())
    assert [call for call in found if not any(text in call for text in listed)] == []
    assert [text for text in listed if not any(text in call for call in found)] == []
