"""One type for each column, where the files of a table store it in several."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from flash_data.errors import DataError
from flash_data.sources.tables.columns import features_of, pa

_ONE_SCHEMA = "write all files with one schema, or leave the column out with columns=."


def common_schema(schemas: Iterable[tuple[str, Any]], names: Sequence[str]) -> Any:
    """The types that hold these columns of all the files, which are given by name and schema."""
    common = pa.schema([])
    for file, schema in schemas:
        own = pa.schema({field.name: field.type for field in schema if field.name in names}, schema.metadata)
        common = _widened(common, own, file) if common.names else own
    return common


def conformed(table: Any, schema: Any, file: str) -> Any:
    """The table in the types of `schema`, with no value changed."""
    if table.schema == schema:
        return table
    types = dict(zip(schema.names, schema.types, strict=True))
    for number, field in enumerate(table.schema):
        if field.type == (wanted := types.get(field.name, field.type)):
            continue
        table.column(number).validate(full=True)  # a cast trusts the offsets
        wider = _wider_type(wanted, field.type, field.name, file)
        if _has_null_type(wanted) and not pa.types.is_floating(wider):
            wanted = wider  # the other files' nulls are None, as they are in this type
        try:
            column = table.column(number).cast(wanted)
            # Even a safe cast rounds floats, and drops a struct's other fields.
            if wider != wanted and not column.cast(wider).equals(table.column(number).cast(wider)):
                raise pa.ArrowInvalid("a value has changed")
        except pa.ArrowException as error:
            raise DataError(
                f"its column {field.name!r} is {field.type}, which does not fit the table's {wanted}",
                file=file,
                fix=f"list this file first, or {_ONE_SCHEMA}",
            ) from error
        table = table.set_column(number, field.name, column)
    return table


def check_classes(table: Any, own: Any, file: str) -> None:
    """Takes two schemas. Hugging Face stores a class as its place in each file's list of names."""
    if table.metadata == own.metadata:
        return
    expected, found = features_of(table), features_of(own)
    for name in table.names:
        features = expected.get(name), found.get(name)
        lists = [feature.get("names") for feature in features if isinstance(feature, dict)]
        if len(lists) == 2 and all(lists) and lists[0] != lists[1]:
            raise DataError(
                f"its column {name!r} has other class names than the first file's", file=file, fix=_ONE_SCHEMA
            )


def _widened(common: Any, own: Any, file: str) -> Any:
    check_classes(common, own, file)
    if own == common:
        return common
    types = dict(zip(common.names, common.types, strict=True))
    for field in own:
        types[field.name] = _wider_type(types.get(field.name, field.type), field.type, field.name, file)
    return pa.schema(types, common.metadata)


def _wider_type(first: Any, second: Any, name: str, file: str) -> Any:
    if first == second:
        return first
    kinds = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in (first, second)]
    try:
        schemas = [pa.schema({name: kind}) for kind in kinds]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException as error:
        cause = f"its columns' types differ from the other files': {name!r} is {second}, not {first}"
        raise DataError(cause, file=file, fix=_ONE_SCHEMA) from error


def _has_null_type(kind: Any) -> bool:
    return pa.types.is_null(kind) or any(_has_null_type(kind.field(n).type) for n in range(kind.num_fields))
