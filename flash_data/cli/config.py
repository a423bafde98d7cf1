"""What SOURCE and CONFIG stand for: sources, or the DataModule and model of a LightningCLI config."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from flash_data.cli.report import STAGES
from flash_data.core.task import Task
from flash_data.sources.base import Source
from flash_data.sources.convert import as_source
from flash_data.sources.shards.webdataset import WebDataset
from flash_data.vision.sources.yolo_description import is_description

if TYPE_CHECKING:
    from flash_data.lightning.datamodule import DataModule, Stages

_ALTERNATIVES = re.compile(
    r"^(Does not validate against|Subtypes:|Errors:|Given value"
    r"|Expected a <class '(str|list|dict|NoneType)'>$"
    r"|Not of type Path|Problem with given class_path 'flash_data\.DataModule'"
    r"|Parser key \"(data|model)\":$)"
    r"|does not correspond to a subclass of Dataset"
)
_LATER_TRIES = re.compile(
    r" (Type <class '[\w.]*Callable'> expects|Problem with given class_path 'flash_data\.Source').*"
)
_JARGON = (
    (r'Parser key "([\w.]+)"', r"\1"),
    (r"Problem with given class_path '([\w.]+)'", r"\1"),
    (r"Type <class '[\w.]*Callable'> expects a function or a callable class: ", ""),
    (r"a <class '([\w.]+)'>", r"\1"),
    (r"a typing\.Literal", "one of "),
)
_SUBCOMMANDS = ("fit", "validate", "test", "predict")


@dataclass
class Config:
    """`origin` names it in errors. `notes` says what was assumed; `accelerator` is the Trainer's."""

    origin: str
    data: DataModule
    view: Stages
    model: Any
    accelerator: str
    notes: list[str]

    def stages(self, wanted: str | None) -> list[str]:
        """The stage that was asked for, or else all that have data."""
        stages = [stage for stage in ([wanted] if wanted else STAGES) if self.view.sources(stage)]
        if not stages:
            raise ValueError(f"The config has no {wanted or 'train, val, test or predict'} data.")
        return stages

    def sources(self, stage: str) -> dict[str, Source]:
        """By names such as "train" and "val/photos"."""
        sources = self.data.source(stage)
        if isinstance(sources, Mapping):
            return {f"{stage}/{name}": source for name, source in sources.items()}
        return {stage: sources}

    def task(self, stage: str) -> Any:
        return self.view.task(stage, self.model)

    def assume_task(self, section: dict[str, Any]) -> None:
        self.view.options["task"] = _build(self.origin, "task", section)
        self.notes.append(f"No Task was named, so this uses {section['class_path']}.")


def open_sources(args: argparse.Namespace) -> dict[str, Source]:
    """Those of a config's stages by name, or that of plain paths, whose name is empty."""
    if is_config(args.source):
        config = load_config(args, with_model=False)
        stages = config.stages(args.stage)
        return {name: source for stage in stages for name, source in config.sources(stage).items()}
    if args.stage:
        raise ValueError("--stage picks among a config's data, but SOURCE is not a .yaml file.")
    given = args.source if args.dots == "auto" else WebDataset(args.source, dots=args.dots)
    return {"": as_source(given, exif=_exif(args))}


def _exif(args: argparse.Namespace) -> bool | None:
    return {"true": True, "false": False}.get(getattr(args, "exif", None) or "")


def is_config(paths: list[str]) -> bool:
    found = any(
        path.lower().endswith((".yaml", ".yml")) and not (os.path.isfile(path) and is_description(path))
        for path in paths
    )
    if found and len(paths) > 1:
        raise ValueError("Give one config, or the paths of data, not several configs or both kinds.")
    return found


def source_section(args: argparse.Namespace) -> Any:
    """The paths on the command line, as a config would name them."""
    paths = args.source[0] if len(args.source) == 1 else args.source
    if getattr(args, "dots", "auto") == "auto":
        return paths
    return {"class_path": "flash_data.WebDataset", "init_args": {"urls": paths, "dots": args.dots}}


def load_config(args: argparse.Namespace, *, with_model: bool = True) -> Config:
    """The config that was named. Paths of data stand for one that has only them."""
    if is_config(args.source):
        origin = args.source[0]
        sections = _read(Path(origin))
    else:
        origin = "the command line"
        sections = {"data": {args.stage or "train": source_section(args)}}
    from flash_data.lightning.datamodule import DataModule, Stages

    if os.getcwd() not in sys.path:  # as for `python -m`, so that class paths find the user's own files
        sys.path.insert(0, os.getcwd())
    seed = sections.get("seed_everything")
    if type(seed) is int:
        from pytorch_lightning import seed_everything

        seed_everything(seed, verbose=False)
    data = _build(origin, "data", _with_class(sections["data"], "flash_data.DataModule"))
    if not isinstance(data, DataModule):
        raise ValueError(f"{origin}: `data:` is a {type(data).__name__}, which is not an fd.DataModule.")
    view = Stages(data)
    if _exif(args) is not None:
        view.options["exif"] = _exif(args)
    data.prepare_data()
    data.setup("fit")

    model, notes = None, []
    section = sections.get("model")
    if with_model and (args.model or isinstance(section, str) or "class_path" in (section or {})):
        section = _with_class(section, None)
        model = _build(origin, "model", {**section, "class_path": args.model or section["class_path"]})
    elif with_model and section and view.options["task"] is None:
        notes.append("`model:` has no class_path, so its Task is unknown. Name the class with --model.")
    accelerator = str((sections.get("trainer") or {}).get("accelerator", "auto"))
    return Config(origin, data, view, model, accelerator, notes)


def _parse(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no config file {path}. `flash-data inspect` prints one for your data."
        )
    try:
        return yaml.safe_load(path.read_bytes())
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)  # not the error's own text, which quotes the line
        where = "" if mark is None else f", in line {mark.line + 1}, column {mark.column + 1}"
        raise ValueError(f"{path} is not valid YAML: {getattr(error, 'problem', error)}{where}") from None


def _read(path: Path) -> dict[str, Any]:
    sections = _parse(path)
    if isinstance(sections, dict) and "data" not in sections:
        sections = next((sections[name] for name in _SUBCOMMANDS if name in sections), None)
    if not isinstance(sections, dict) or not isinstance(sections.get("data"), dict | str):
        raise ValueError(f"{path} has no `data:` section. `flash-data inspect` prints one for your data.")
    for name, kinds in (("model", dict | str), ("trainer", dict), ("data", dict | str)):
        if isinstance(sections.get(name), str) and is_config([sections[name]]):  # a file of its own
            sections[name] = _parse(path.parent / sections[name]) or {}
        if not isinstance(sections.get(name) or {}, kinds):
            raise ValueError(f"{path}: `{name}:` must hold names and values, not {sections[name]!r:.80}.")
    return sections


def _with_class(section: Any, default: str | None) -> dict[str, Any]:
    """A section as class_path and init_args, whichever way it was written."""
    if isinstance(section, str):
        return {"class_path": section}
    section = section or {}
    return section if "class_path" in section else {"class_path": default, "init_args": section}


def _build(origin: str, name: str, section: dict[str, Any]) -> Any:
    import jsonargparse
    from pytorch_lightning import LightningDataModule
    from torch.nn import Module

    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments({"data": LightningDataModule, "model": Module, "task": Task}[name], name)
    instantiate = getattr(parser, "instantiate", None) or parser.instantiate_classes
    try:
        return instantiate(parser.parse_object({name: section}))[name]
    except (jsonargparse.ArgumentError, ValueError) as error:
        message = _gist(str(error))
        secrets = _secrets(section, hidden=False)
        for secret in secrets:
            message = message.replace(secret, "***")
        raise ValueError(f"{origin}, in `{name}:`: {message}") from (None if secrets else error)


def _secrets(value: Any, hidden: bool) -> list[str]:
    """The texts under `storage_options`, which an error may quote with the rest of its section."""
    if isinstance(value, dict):
        found = []
        for name, item in value.items():
            found += _secrets(item, hidden or "storage_opt" in str(name))
        return found
    if isinstance(value, list):
        return [secret for item in value for secret in _secrets(item, hidden)]
    return [value] if hidden and isinstance(value, str) and len(value) > 3 else []


def _gist(message: str) -> str:
    """jsonargparse says why a value is none of the types it might have been. One of those is the reason."""
    lines = [line.strip().removeprefix("- ") for line in message.splitlines()]
    reasons = list(dict.fromkeys(line for line in lines if line and not _ALTERNATIVES.search(line)))
    # Once a class_path has given its reason, the rest is about types that the user did not mean.
    before, problem, after = (" ".join(reasons) or message).partition("Problem with given class_path")
    gist = before + problem + _LATER_TRIES.sub("", after)
    for jargon, plain in _JARGON:
        gist = re.sub(jargon, plain, gist)
    return gist
