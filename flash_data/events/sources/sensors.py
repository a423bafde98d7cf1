"""Where a Mix joins cameras of different sizes, each sample is told the size of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from flash_data.core.batch import Batch
from flash_data.core.info import Info
from flash_data.core.reader import IndexedReader, Reader
from flash_data.events.formats.layout import Sensor
from flash_data.events.sources.samples import with_fields
from flash_data.sources.derived.mapped import Mapped
from flash_data.sources.derived.mix_reader import MixReader
from flash_data.sources.derived.wrapper import IndexedWrapper, ShardedWrapper, Wrapper


def sensors_in(info: Info) -> frozenset[Sensor]:
    return frozenset(Sensor(*each.sensor_size) for each in info.each() if each.sensor_size is not None)


def with_sensor_sizes(reader: Reader) -> Reader:
    """The reader as it is, unless its sensors differ: then its samples gain the field "sensor_size"."""
    return _sized(reader, keeps_form=False) if len(sensors_in(reader.info)) > 1 else reader


def _sized(reader: Reader, keeps_form: bool) -> Reader:
    sensors = sensors_in(reader.info)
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
        return [
            sample
            if self._keeps_form and not isinstance(sample, Mapping)
            else with_fields(sample, sensor_size=self._size)
            for sample in samples
        ]


class _SizedIndexed(_Sized, IndexedWrapper):
    pass


class _SizedSharded(_Sized, ShardedWrapper):
    pass
