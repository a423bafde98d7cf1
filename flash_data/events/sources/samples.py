"""How a sample's events, labels and sensor are found, and how sources hand over a batch of them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset

from flash_data.core.batch import Batch
from flash_data.core.fields import USUAL_NAMES
from flash_data.core.info import Info
from flash_data.core.reader import Reader
from flash_data.errors import DataError
from flash_data.events.columns import Events
from flash_data.events.formats import SUFFIXES, TEXT_SUFFIXES, has_side_name, is_never_a_recording
from flash_data.events.formats.annotations import boxes_of, parse_boxes, parse_intervals
from flash_data.events.formats.base import (
    Cursor,
    Piece,
    ReadOptions,
    Sensor,
    as_events,
    as_sensor,
    sorted_by_time,
)
from flash_data.events.formats.recording import NO_LABEL, Recording
from flash_data.events.step import sensor_setting
from flash_data.sources.derived.mapped import Mapped, mapped
from flash_data.sources.derived.mix import MixReader
from flash_data.sources.derived.wrapper import Wrapper
from flash_data.support.optional import built_in

_LABEL_FIELDS = (*USUAL_NAMES["label"], "target")
_DEEPEST = 3
_PLAIN = ReadOptions()
SENSORS = "sensors"  # the fact, in an Info, that holds a frozenset of them
_MOST_WRAPPERS = 16


@dataclass
class LabelledRecording:
    """A recording that may not have been read yet, with its label and its other fields."""

    content: Recording | Any
    given_label: Any = NO_LABEL
    fields: dict[str, Any] = field(default_factory=dict)
    options: ReadOptions = _PLAIN
    overrides_label: bool = False

    @property
    def label(self) -> Any:
        """Known once reading has begun, as a file may hold its own."""
        own = self.content.label if isinstance(self.content, Recording) else NO_LABEL
        return self.given_label if own == NO_LABEL or self.overrides_label else own

    def events(self) -> np.ndarray:
        if isinstance(self.content, Recording):
            return self.content.read()
        events = as_events(self.content)
        return sorted_by_time(events) if self.options.sort else events

    def pieces(self, cursor: Cursor | None) -> Iterator[Piece]:
        if isinstance(self.content, Recording):
            yield from self.content.pieces(cursor)
        elif len(events := self.events()):
            Events.of([events]).check(self.options.sensor, fix="Pass sort=True to fd.events.Sliced.")
            yield events, (0,)


def samples_of(
    events: Events, columns: Mapping[str, Sequence[Any]], others: Sequence[Mapping[str, Any] | None] = ()
) -> Sequence[dict[str, Any]]:
    """A Batch, unless the samples differ in which `others` they have."""
    batch = Batch({"events": events, **{name: list(column) for name, column in columns.items()}}, len(events))
    if not any(others):
        return batch
    extras = [
        {name: value for name, value in (own or {}).items() if name not in batch.columns} for own in others
    ]
    if any(own.keys() != extras[0].keys() for own in extras):
        return [sample | own for sample, own in zip(batch, extras, strict=True)]
    return Batch(batch.columns | {name: [own[name] for own in extras] for name in extras[0]}, len(events))


def read_samples(recordings: Sequence[LabelledRecording]) -> Sequence[dict[str, Any]]:
    events = Events.of([recording.events() for recording in recordings])
    return samples_of(
        events,
        {"label": [recording.label for recording in recordings]},
        [recording.fields for recording in recordings],
    )


def as_recording(sample: Any, options: ReadOptions = _PLAIN) -> LabelledRecording:
    """Reads our own samples, tar samples, Tonic's `(data, target)` pairs and bare arrays."""
    if isinstance(sample, tuple | list) and len(sample) == 2:
        data, target = sample
        if isinstance(target, Mapping) and "boxes" in target:
            return LabelledRecording(_events_inside(data), NO_LABEL, dict(target), options)
        return LabelledRecording(_events_inside(data), NO_LABEL if target is None else target, {}, options)
    if not isinstance(sample, Mapping) or _is_events(sample):
        label = sample.get("label", NO_LABEL) if isinstance(sample, Mapping) else NO_LABEL
        return LabelledRecording(_events_inside(sample), label, {}, options)
    fields = dict(sample)
    labels = [fields.pop(name) for name in _LABEL_FIELDS if name in fields]
    label = next((value for value in labels if value is not None), NO_LABEL)
    if "events" in fields:
        return LabelledRecording(fields.pop("events"), label, fields, options)
    name = "sample"
    if "__url__" in fields:
        name = f"{fields.pop('__url__')}/{fields.pop('__key__', '')}".strip()
    if (boxes := fields.pop("bbox.npy", None)) is not None:
        file = f"{name}.bbox.npy"
        fields |= parse_boxes(boxes, file) if isinstance(boxes, bytes) else boxes_of(boxes, file)
    if (intervals := fields.pop("labels.csv", None)) is not None:
        fields |= parse_intervals(intervals, f"{name}.labels.csv")
    found = _recording_fields(fields, options.format)
    if len(found) != 1:
        raise DataError(
            f"The sample has {'several' if found else 'no'} recordings among its fields {list(sample)}",
            fix='Put the one to use in a field "events", with source.map.',
        )
    content = fields.pop(found[0])
    if isinstance(content, bytes | str):
        content = content.encode() if isinstance(content, str) else content
        content = Recording(f"{name}.{found[0]}", options, content)
    return LabelledRecording(content, label, fields, options)


def with_fields(sample: Any, **fields: Any) -> dict[str, Any]:
    """A sample of any form as a dict, with these fields added."""
    if isinstance(sample, Mapping) and ("events" in sample or "frames" in sample):
        return {**sample, **fields}
    recording = as_recording(sample)
    return {**recording.fields, "events": recording.events(), "label": recording.label, **fields}


def _recording_fields(fields: Mapping[str, Any], format: str | None) -> list[str]:
    """Those that hold events, or a file of them. A tar member's field is named after its suffix."""
    members = {
        name: f"sample.{name}".lower()
        for name, value in fields.items()
        if isinstance(value, bytes | str) and not is_never_a_recording(f"sample.{name}")
    }
    members = {name: file for name, file in members.items() if not str(name).startswith("__")}
    found = [name for name, value in fields.items() if _is_events(value)]
    found += [
        name for name, file in members.items() if isinstance(fields[name], bytes) and file.endswith(SUFFIXES)
    ]
    found = found or [name for name, file in members.items() if format or file.endswith(TEXT_SUFFIXES)]
    return [name for name in found if not has_side_name(str(name))] or found


def _is_events(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return {"x", "t"} <= set(value.dtype.names or ())
    return isinstance(value, Mapping) and "x" in value and "t" in value


def _events_inside(data: Any) -> Any:
    """Data sets with several sensors nest their events. The first array of them counts."""
    level = [data]
    for _ in range(_DEEPEST + 1):
        for value in level:
            if _is_events(value):
                return value
        inner: list[Any] = []
        for value in level:
            if isinstance(value, Mapping | tuple | list):
                inner += value.values() if isinstance(value, Mapping) else value
        level = inner
    return data  # `as_events` reads it or says what is wrong with it


def sensor_facts(sensor: Sensor | None) -> dict[str, object]:
    return {} if sensor is None else {SENSORS: frozenset([sensor])}


def sensors_in(info: Info) -> frozenset[Sensor]:
    stated = (each.facts.get(SENSORS) for each in info.each())
    return frozenset().union(*(sensors for sensors in stated if isinstance(sensors, frozenset)))


def sensors_of(reader: Reader) -> frozenset[Sensor]:
    """Our readers state theirs in their Info. Users' sources and Tonic's have an attribute `sensor_size`."""
    if isinstance(reader, MixReader):
        return frozenset().union(*map(sensors_of, reader.parts))
    if isinstance(reader, Wrapper) and (inner := sensors_of(reader.inner)):
        return inner
    if isinstance(stated := reader.info.facts.get(SENSORS), frozenset):
        return stated
    sensor = _sensor_attribute(reader.owner()) or _sensor_attribute(reader)
    return frozenset([] if sensor is None else [sensor])


def sensor_size_of(reader: Reader) -> tuple[int, int, int] | None:
    """The size of its sensor, if it has just one."""
    sensors = sensors_of(reader)
    return sensor_setting(*sensors) if len(sensors) == 1 else None


def _sensor_attribute(dataset: object) -> Sensor | None:
    """Its own, or that of the data sets that it wraps."""
    for _ in range(_MOST_WRAPPERS):
        if isinstance(dataset, ConcatDataset):
            sensors = set(map(_sensor_attribute, dataset.datasets))
            return sensors.pop() if len(sensors) == 1 else None
        with contextlib.suppress(TypeError, ValueError):  # the name may mean something else
            if sensor := as_sensor(getattr(dataset, "sensor_size", None)):
                return sensor
        dataset = getattr(dataset, "dataset", None)
    return None


def with_sensor_sizes(reader: Reader) -> Reader:
    """The reader as it is, unless its sensors differ: then its samples gain the field "sensor_size"."""
    return _sized(reader, keeps_form=False) if len(sensors_of(reader)) > 1 else reader


def _sized(reader: Reader, keeps_form: bool) -> Reader:
    sensors = sensors_of(reader)
    if len(sensors) == 1:
        (sensor,) = sensors
        return mapped(reader, _WithSize(tuple(sensor), keeps_form))
    if isinstance(reader, MixReader):
        return reader.with_parts([_sized(part, keeps_form) for part in reader.parts])
    if sensors and isinstance(reader, Wrapper):
        return reader.around(_sized(reader.inner, keeps_form or isinstance(reader, Mapped)))
    return reader


@built_in
@dataclass
class _WithSize:
    """With `keeps_form`, a user's function comes next, so a pair must not become a dict."""

    size: tuple[int, ...]
    keeps_form: bool

    def __call__(self, sample: Any) -> Any:
        if self.keeps_form and not isinstance(sample, Mapping):
            return sample
        return with_fields(sample, sensor_size=self.size)
