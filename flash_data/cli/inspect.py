"""`flash-data inspect`: what a source holds, from a quick sample."""

from __future__ import annotations

import argparse
import statistics
import sys
from contextlib import closing
from typing import Any

import yaml

from flash_data.cli.config import is_config, open_sources, source_section
from flash_data.cli.opening import fitting_task, kind_of, plain_view, quick_samples, stated_length
from flash_data.cli.report import Report, counted, fault, in_bytes, printable, progress, table
from flash_data.core.records import approximate_size
from flash_data.errors import DataError
from flash_data.io.remote import redact
from flash_data.io.urls import is_pipe
from flash_data.layouts import recognise
from flash_data.preview.fields import describe, shape_text, values_text
from flash_data.sources.base import IndexedSource, Source, innermost
from flash_data.sources.shards.webdataset import WebDataset

_CLASSES_SHOWN = 8
_TRAITS = ("sensor_size", "fps")
_UNBALANCED = 4  # the largest shard against the median


def inspect(args: argparse.Namespace) -> Report:
    source = next(iter(open_sources(args).values()))
    with closing(source.make_reader()), progress(args, "Sampling", None, "", bar_format="{desc}"):
        samples, bad = quick_samples(source, args.samples)
        count = stated_length(source)
        shards = None if isinstance(source, IndexedSource) else _shards(source)
    task = fitting_task(source, samples)
    data = {
        "format": kind_of(source),
        "layout": _layout(args),
        "unit": "batches" if source.make_reader().traits().batched else "samples",
        "samples": count,
        "sampled": len(samples),
        "mean_sample_bytes": round(statistics.mean(map(approximate_size, samples))) if samples else None,
        "shards": shards,
        "classes": None if source.classes is None else list(source.classes),
        **{name: getattr(innermost(source), name, None) for name in _TRAITS},
        "fields": describe(samples),
        "task": task,
        "yaml": None if is_config(args.source) else _yaml(args, task),
        "bad": [fault(error) for error in bad],
    }
    data["notes"] = _notes(args, source, data)
    return Report(data, _lines(data, bad), status=1 if bad else 0)


def _layout(args: argparse.Namespace) -> dict[str, str] | None:
    """Why plain paths were opened as they were."""
    if is_config(args.source) or args.dots != "auto" or any(map(is_pipe, args.source)):
        return None
    match = recognise(args.source)
    return {"name": match.layout.name, "why": match.why}


def _shards(source: Source) -> dict[str, Any]:
    sizes: list[Any] = [shard.size for shard in plain_view(source).shards()]
    if not sizes or None in sizes:
        return {"count": len(sizes), "sizes": None}
    return {
        "count": len(sizes),
        "sizes": {
            "unit": "bytes" if isinstance(innermost(source), WebDataset) else "relative",
            "total": sum(sizes),
            "least": min(sizes),
            "median": statistics.median(sizes),
            "greatest": max(sizes),
        },
    }


def _yaml(args: argparse.Namespace, task: dict[str, Any] | None) -> str:
    paths = [redact(path) for path in args.source]
    train = source_section(argparse.Namespace(source=paths, dots=args.dots))
    section = {"data": {"train": train, "batch_size": 32}}
    encoding = getattr(sys.__stdout__, "encoding", None) or ""
    readable = encoding.lower().startswith("utf") and all(path.isprintable() for path in paths)
    text = yaml.safe_dump(section, sort_keys=False, width=sys.maxsize, allow_unicode=readable)
    if task is not None:
        line = yaml.safe_dump(task, default_flow_style=True, sort_keys=False, width=sys.maxsize)
        text += f"  # For a model without configure_task:\n  # task: {line}"
    return text


def _notes(args: argparse.Namespace, source: Source, data: dict[str, Any]) -> list[str]:
    notes = []
    if data["samples"] is None and isinstance(source, WebDataset) and data["sampled"]:
        notes.append("Loaders have no len() until `flash-data index` has counted the shards.")
    if "events.x" in data["fields"] and data["sensor_size"] is None:
        notes.append(
            "No header gives the sensor's size. The Task's is a guess from the events that were read."
        )
    if data["yaml"] and data["format"] == "LeRobot":
        notes.append("For windows of steps, name flash_data.episodes.LeRobot with its delta_timestamps.")
    sizes = (data["shards"] or {}).get("sizes")
    if sizes and sizes["greatest"] > _UNBALANCED * sizes["median"]:
        notes.append("The shards are uneven. That loses no sample, but ranks must pass more between them.")
    if any("box" in name and field["type"] == "bytes" for name, field in data["fields"].items()):
        notes.append("Boxes in raw bytes need a transform that says how to read them: fd.vision.ReadBoxes.")
    if any(redact(path) != path for path in args.source):
        notes.append("Credentials in the URL are hidden in the YAML; put them back before using it.")
    return notes


def _lines(data: dict[str, Any], bad: list[DataError]) -> list[str]:
    count = data["samples"]
    facts = [("format", data["format"]), (data["unit"], "unknown" if count is None else f"{count:,}")]
    if data["layout"]:
        facts[1:1] = [("layout", data["layout"]["why"])]
    if data["shards"]:
        facts.append(("shards", _shards_text(data["shards"])))
    if classes := data["classes"]:
        more = ", ..." if len(classes) > _CLASSES_SHOWN else ""
        facts.append(("classes", f"{len(classes):,}: {', '.join(map(str, classes[:_CLASSES_SHOWN]))}{more}"))
    facts += [(name.replace("_", " "), str(data[name])) for name in _TRAITS if data[name] is not None]
    lines = table(facts)
    if data["fields"]:
        rows = [("field", "type", "shape", "size", "values")]
        for name, field in data["fields"].items():
            values = values_text(field)
            if field["present"] < data["sampled"]:
                values = f"{values} (only in {field['present']})".lstrip()
            rows.append((name, field["type"], shape_text(field), in_bytes(field["mean_bytes"]), values))
        size = in_bytes(data["mean_sample_bytes"])
        lines += ["", f"Fields of {counted(data['sampled'], 'sample')}, of about {size} each:"]
        lines += table(rows, "  ")
    if bad:
        lines += ["", "Bad data in the sample (`flash-data check` finds all of it):"]
        lines += [f"  {printable(error)}" for error in bad]
    if data["notes"]:
        lines += ["", *data["notes"]]
    if data["yaml"]:
        lines += ["", "# To load it with LightningCLI:", data["yaml"].rstrip("\n")]
    return lines


def _shards_text(shards: dict[str, Any]) -> str:
    sizes, text = shards["sizes"], f"{shards['count']:,}"
    if sizes is None:
        return text
    if sizes["unit"] == "bytes":
        text += f", {in_bytes(sizes['total'])} in all"
    if sizes["unit"] == "bytes" and shards["count"] > 1:
        text += f", from {in_bytes(sizes['least'])} to {in_bytes(sizes['greatest'])}"
    if shards["count"] > 1 and sizes["median"]:
        text += f"; the largest is {sizes['greatest'] / sizes['median']:.1f} times the median"
    return text
