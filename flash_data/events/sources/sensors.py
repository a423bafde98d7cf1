"""Finds the sensors of a source. Where a Mix joins several, each sample is told the size of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils.data import ConcatDataset

from flash_data.core.batch import Batch
from flash_data.core.info import Info
from flash_data.core.reader import IndexedReader, Reader
from flash_data.events.formats.layout import Sensor, as_sensor
from flash_data.events.sources.samples import with_fields
from flash_data.events.step import sensor_setting
from flash_data.sources.derived.mapped import Mapped
from flash_data.sources.derived.mix import MixReader
from flash_data.sources.derived.wrapper import IndexedWrapper, ShardedWrapper, Wrapper

SENSORS = "sensors"  # the fact, in an Info, that holds a frozenset of them
_DEEPEST = 16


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
    for _ in range(_DEEPEST):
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
        kind = _SizedIndexed if isinstance(reader, IndexedReader) else _SizedSharded
        return kind(reader, tuple(*sensors), keeps_form)
    if isinstance(reader, MixReader):
        return reader.with_parts([_sized(part, keeps_form) for part in reader.parts])
    if sensors and isinstance(reader, Wrapper):
        return reader.around(_sized(reader.inner, keeps_form or isinstance(reader, Mapped)))
    return reader


class _Sized(Wrapper):
    """With `keeps_form`, a user's function comes next, so a pair must not become a dict."""

    def __init__(self, inner: Reader, size: tuple[int, ...], keeps_form: bool) -> None:
        super().__init__(inner)
        self._size, self._keeps_form = size, keeps_form

    def cache_key(self) -> object:
        return self.inner.cache_key(), self._size

    def load(self, refs: Any) -> Sequence[Any]:
        samples = self.inner.load(refs)
        if isinstance(samples, Batch):
            return samples.changed(sensor_size=[self._size] * len(samples))
        return list(map(self._with_size, samples))

    def _with_size(self, sample: Any) -> Any:
        if self._keeps_form and not isinstance(sample, Mapping):
            return sample
        return with_fields(sample, sensor_size=self._size)


class _SizedIndexed(_Sized, IndexedWrapper):
    pass


class _SizedSharded(_Sized, ShardedWrapper):
    pass
