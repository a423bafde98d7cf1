"""TensorFlow's protocol buffers: `tf.train.Example`, and the Object Detection API's label map."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any

import numpy as np

from flash_data.codecs.text import decode_text
from flash_data.errors import DataError
from flash_data.sources.shards.tf_objects import GROUPS
from flash_data.support.optional import require

_MOST_CLASSES = 1 << 20


@functools.cache
def message_class(wanted: str) -> Any:
    """An "Example" or a "LabelMap", in a pool of its own so that it cannot clash with TensorFlow's."""
    modules = ("descriptor_pb2", "descriptor_pool", "message_factory")
    descriptors, pools, factory = (require(f"google.protobuf.{name}", "tfrecord") for name in modules)
    kinds = descriptors.FieldDescriptorProto
    file = descriptors.FileDescriptorProto(name="example.proto", syntax="proto3")

    def message(name: str, *fields: tuple[str, int | str], repeated: bool = False) -> Any:
        made = file.message_type.add(name=name)
        label = kinds.LABEL_REPEATED if repeated else kinds.LABEL_OPTIONAL
        for number, (field, kind) in enumerate(fields, 1):
            typed = {"type": kinds.TYPE_MESSAGE, "type_name": kind} if type(kind) is str else {"type": kind}
            made.field.add(name=field, number=number, label=label, **typed)
        return made

    for name, kind in (("Bytes", kinds.TYPE_BYTES), ("Floats", kinds.TYPE_FLOAT), ("Ints", kinds.TYPE_INT64)):
        message(name, ("value", kind), repeated=True)
    feature = message("Feature", ("bytes", ".Bytes"), ("float32", ".Floats"), ("int64", ".Ints"))
    feature.oneof_decl.add(name="kind")
    for field in feature.field:
        field.oneof_index = 0
    message("Entry", ("key", kinds.TYPE_STRING), ("value", ".Feature"))
    message("Features", ("entries", ".Entry"), repeated=True)
    message("Example", ("features", ".Features"), ("sequences", kinds.TYPE_BYTES))
    message(
        "Item", ("name", kinds.TYPE_STRING), ("id", kinds.TYPE_INT32), ("display_name", kinds.TYPE_STRING)
    )
    message("LabelMap", ("item", ".Item"), repeated=True)
    pool = pools.DescriptorPool()
    pool.Add(file)
    return factory.GetMessageClass(pool.FindMessageTypeByName(wanted))


def features_of(payload: bytes) -> dict[str, Any]:
    fix = "write the data as tf.train.Example records"
    try:
        example = message_class("Example").FromString(payload)
    except require("google.protobuf.message", "tfrecord").DecodeError:
        raise DataError("the record is not a tf.train.Example", fix=fix) from None
    if example.sequences or (len(payload) > 2 and not example.features.entries):
        raise DataError("the record is a SequenceExample or another kind of message", fix=fix)
    sample: dict[str, Any] = {}
    for entry in example.features.entries:
        name, feature = entry.key, entry.value
        kind = feature.WhichOneof("kind") or "float32"
        values = getattr(feature, kind).value
        if kind != "bytes":
            sample[name] = np.array(values[:], kind)
        else:
            sample[name] = values[0] if len(values) == 1 and not name.startswith(GROUPS) else values[:]
    return dict(sorted(sample.items()))  # writers give them in any order


def parse_label_map(data: bytes, file: str) -> tuple[list[str], dict[bytes, int]]:
    """The class names by id, and the id of each name that only one class has."""
    text_format = require("google.protobuf.text_format", "tfrecord")
    fix = "correct it, remove it, or pass classes="
    text = decode_text(data, file=file)
    try:
        items = text_format.Parse(text, message_class("LabelMap")(), allow_unknown_field=True).item
    except (text_format.ParseError, RecursionError) as error:
        raise DataError(f"it is not a label map ({error!s:.200})", file=file, fix=fix) from None
    names = {item.id: item.display_name or item.name for item in items}
    if not names or min(names) < 0 or max(names) > _MOST_CLASSES:
        raise DataError(f"it must have items with ids from 0 to {_MOST_CLASSES:,}", file=file, fix=fix)
    pairs = {(name.encode(), item.id) for item in items for name in (item.name, item.display_name) if name}
    uses = Counter(name for name, _ in pairs)
    classes = [names.get(label, "N/A" if label else "background") for label in range(max(names) + 1)]
    return classes, {name: label for name, label in sorted(pairs) if uses[name] == 1}
