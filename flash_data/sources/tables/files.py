"""Finds and opens the files of a table, and gives each column one type where they store it in several."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from flash_data.codecs import parquet
from flash_data.codecs.text import is_text, parse_json
from flash_data.errors import DataError
from flash_data.io import patterns, remote
from flash_data.io.local import Watch, map_file
from flash_data.io.transports import FileInfo, Options
from flash_data.sources.split_names import refuse_several_splits
from flash_data.sources.tables import STARTS, SUFFIXES, TEXT_SUFFIXES, suffix_of
from flash_data.sources.tables.columns import features_of, pa
from flash_data.sources.tables.text import read_text
from flash_data.support.optional import require

pq: Any = require("pyarrow.parquet", "arrow")

_EXPORT = "save the table as Parquet, CSV or JSON Lines."
# What people take for a table, by its first bytes: what it is, and what to do.
_OTHER_FORMATS = {
    rb"\x89HDF": ("an HDF5 file", _EXPORT),
    rb"PK\x03\x04": ("a zip archive or an Excel workbook", f"unpack it, or {_EXPORT}"),
    rb"\xd0\xcf\x11\xe0": ("an Excel workbook", _EXPORT),
    rb"SQLite format": ("an SQLite database", _EXPORT),
    rb"\x93NUMPY": ("a NumPy array", _EXPORT),
    rb"(?i)(\xef\xbb\xbf)?\s*<(\?xml|!doctype|html)": (
        "a web page or XML",
        f"check the address, or {_EXPORT}",
    ),
}
_NUMBER = re.compile(r"-?\d{1,18}")
_ONE_SCHEMA = "write all files with one schema, or leave the column out with columns=."
_LIST_GROWTH = 2  # their items are stored as codes into a dictionary


class TableFile(NamedTuple):
    """`partition` holds the columns that folders such as `year=2020` stand for."""

    url: str
    options: Options = None
    partition: tuple[tuple[str, Any], ...] = ()

    @property
    def name(self) -> str:
        return remote.redact(self.url)

    def state(self) -> tuple[Any, ...]:
        """Changes when the file does."""
        return self.name, *remote.stat(self.url, options=self.options)


def find_files(urls: Sequence[str], options: Options = None) -> list[TableFile]:
    if len(urls) > 1 or not patterns.is_folder(urls[0], options):
        return [TableFile(url, options) for url in patterns.expand(urls, options=options)]
    folder = remote.local_path(urls[0]) if remote.is_local(urls[0]) else urls[0]
    shown = remote.redact(folder)
    if remote.exists(remote.join(folder, "dataset_dict.json"), options=options):
        fix = "give one of its subfolders, such as train."
        raise DataError("this folder holds several splits of a dataset", file=shown, fix=fix)
    found = _saved_dataset(folder, options) or _tables_below(folder, options)
    if not found:
        cause = "there are no Parquet or Arrow files here, and none of CSV, TSV or JSON Lines"
        raise DataError(cause, file=shown, fix="check the path.")
    # A folder such as split=test becomes a column, by which the rows can still be told apart.
    names = [re.sub(r"[^/=]*=[^/]*/", "*/", name) for _, name in found]
    refuse_several_splits(names, folder, by_file_name=True)
    return _partitioned(found, options)


def _saved_dataset(folder: str, options: Options) -> list[tuple[str, str]]:
    """The files that `save_to_disk` lists. Caches of mapped copies may lie beside them."""
    url = remote.join(folder, "state.json")
    if not remote.exists(url, options=options):
        return []
    state = parse_json(remote.read_bytes(url, options=options), file=remote.redact(url))
    try:
        names = [os.path.basename(entry["filename"]) for entry in state["_data_files"]]
    except (KeyError, TypeError):
        return []
    return [(remote.join(folder, name), name) for name in names]


def _tables_below(folder: str, options: Options) -> list[tuple[str, str]]:
    """Text beside Parquet or Arrow only describes it. Spark starts the names of its notes with "_"."""
    below = patterns.files_below(folder, options, leave_out=("_",))
    names = [name for name in below if not name.rpartition("/")[2].startswith("_")]
    binary = [name for name in names if name.lower().endswith(SUFFIXES)]
    tables = binary or [name for name in names if suffix_of(name) in TEXT_SUFFIXES]
    return [(remote.join(folder, name), name) for name in tables]


def _partitioned(found: list[tuple[str, str]], options: Options) -> list[TableFile]:
    """A column of folders' names holds numbers only if all its values are."""
    each = []
    for _, name in found:
        pairs = [part.split("=", 1) for part in name.split("/")[:-1] if "=" in part]
        each.append({key: unquote(value) for key, value in pairs})
    texts = {key for values in each for key, value in values.items() if not _NUMBER.fullmatch(value)}
    files = []
    for (url, _), values in zip(found, each, strict=True):
        partition = tuple((key, value if key in texts else int(value)) for key, value in values.items())
        files.append(TableFile(url, options, partition))
    return files


@contextlib.contextmanager
def reading(file: TableFile) -> Iterator[None]:
    """Turns Arrow's complaints into a DataError."""
    try:
        yield
    except MemoryError as error:
        raise DataError(
            "it claims to hold more than fits in memory",
            file=file.name,
            fix="if it is sound, pass stream=True, and write it in smaller row groups.",
        ) from error
    except (pa.ArrowException, OSError, ValueError) as error:
        head = _head(file)
        if is_text(head):
            cause = f"it is text that begins with {head[:24]!r}, where Parquet or Arrow was expected"
            fix = "if it is CSV or JSON Lines, end its name so, and read it apart from the other formats."
            raise DataError(cause, file=file.name, fix=fix) from None
        if head and not head.startswith(STARTS) and suffix_of(file.url) not in SUFFIXES:
            cause = f"it is in none of the formats of a table (it begins with {head[:16]!r})"
            raise DataError(cause, file=file.name, fix=_EXPORT) from None
        raise DataError(
            f"not a whole Parquet or Arrow file ({str(error).strip()[:200]})",
            file=file.name,
            fix='copy or write it again; stream=True with on_error="skip" reads around the damage.',
        ) from error


def _head(file: TableFile) -> bytes:
    """Its first bytes. Refuses a sound file of another format, which is not to be called damaged."""
    head = remote.read_bytes(file.url, 512, options=file.options)
    for start, (kind, fix) in _OTHER_FORMATS.items():
        if re.match(start, head):
            raise DataError(f"it is {kind}", file=file.name, fix=fix)
    return head


def is_text_table(file: TableFile) -> bool:
    if suffix_of(file.url) in SUFFIXES:
        return False
    head = _head(file)
    is_named_so = suffix_of(file.url) in (*TEXT_SUFFIXES, ".txt", ".json")
    return is_text(head) or (is_named_so and not head.startswith(STARTS))


def is_parquet(file: TableFile) -> bool:
    return remote.read_bytes(file.url, 4, options=file.options) == b"PAR1"


@contextlib.contextmanager
def open_parquet(
    file: TableFile, footer: Any = None, *, info: FileInfo | None = None, whole: bool = False
) -> Iterator[Any]:
    """`info` is the state of a local file when its `footer` was read. `whole` fetches by row group."""
    info = (info or remote.stat(file.url)) if remote.is_local(file.url) else None
    url, options, _ = file
    with reading(file), parquet.open_parquet(url, options, footer, info=info, whole_groups=whole) as opened:
        yield opened


def group_bytes(footer: Any, columns: Sequence[str] | None) -> list[int]:
    """About how much memory these columns of each row group take once read.

    The columns' own sizes are not asked for, because pyarrow aborts the process where those are damaged.
    """
    leaves = [
        leaf
        for leaf in footer.schema
        if columns is None or any(f"{leaf.path}.".startswith(f"{name}.") for name in columns)
    ]
    has_lists = any(leaf.max_repetition_level for leaf in leaves)
    has_bytes = any("BYTE_ARRAY" in leaf.physical_type for leaf in leaves)
    growth = _LIST_GROWTH if has_lists else int(has_bytes)
    groups = map(footer.row_group, range(footer.num_row_groups))
    return [max(group.total_byte_size * growth, 8 * len(leaves) * group.num_rows) for group in groups]


def watch_over(found: Sequence[TableFile]) -> Watch:
    return Watch([remote.local_path(file.url) for file in found if remote.is_local(file.url)])


def _mapped(file: TableFile) -> Any:
    with remote.local_errors(file.url), open(remote.local_path(file.url), "rb") as stream:
        return pa.py_buffer(map_file(stream.fileno(), os.fstat(stream.fileno()).st_size))


@contextlib.contextmanager
def open_arrow(
    file: TableFile, columns: Sequence[str] | None = None, as_text: Sequence[str] = ()
) -> Iterator[Any]:
    """A reader of either of Arrow's two formats, which maps a local file, or of what `read_text` gives."""
    if is_text_table(file):
        yield read_text(file.url, file.options, columns, as_text).to_reader()
        return
    has_footer = remote.read_bytes(file.url, 6, options=file.options) == b"ARROW1"
    with reading(file), contextlib.ExitStack() as stack:
        if remote.is_local(file.url):
            data = _mapped(file)
        else:
            opener = remote.open_seekable if has_footer else remote.open_stream
            data = stack.enter_context(opener(file.url, options=file.options))
        yield (pa.ipc.open_file if has_footer else pa.ipc.open_stream)(data)


def arrow_batches(reader: Any, first: int = 0) -> Iterator[tuple[int, Any]]:
    if isinstance(reader, pa.ipc.RecordBatchFileReader):
        return ((number, reader.get_batch(number)) for number in range(first, reader.num_record_batches))
    return ((number, batch) for number, batch in enumerate(reader) if number >= first)


def is_compressed(file: TableFile) -> bool:
    """Whether a local Arrow file's columns have to be unpacked into memory."""
    with watch_over([file]), reading(file):
        data = _mapped(file)
        reader = (pa.ipc.open_file if data[:6].to_pybytes() == b"ARROW1" else pa.ipc.open_stream)(data)
        _, batch = next(arrow_batches(reader), (0, None))
    if not batch:
        return False
    buffers = [buffer for column in batch.columns for buffer in column.buffers() if buffer]
    return any(not 0 <= buffer.address - data.address < data.size for buffer in buffers)


def text_columns(*schemas: Any) -> list[str]:
    return [field.name for schema in schemas for field in schema if field.type == pa.string()]


def chosen(names: Sequence[str], columns: Sequence[str] | None, file: str | None) -> list[str]:
    missing = [name for name in columns or () if name not in names]
    if missing:
        raise DataError(
            f"there is no column {missing[0]!r}", file=file, fix=f"choose from {', '.join(names[:50])}."
        )
    return list(names if columns is None else columns)


def table_columns(first: TableFile, schema: Any, columns: Sequence[str] | None) -> list[str]:
    """The columns of the whole table, which its first file decides."""
    names = list(dict.fromkeys([*schema.names, *(key for key, _ in first.partition)]))
    return chosen(names, columns, first.name)


def stored_columns(file: TableFile, schema: Any, names: Sequence[str], only_these: bool) -> list[str]:
    """Which of the table's columns to read from this file, after checking that it has the same ones."""
    has = [*schema.names, *(key for key, _ in file.partition)]
    chosen(has, names, file.name)
    for name in names:
        if schema.names.count(name) > 1:
            raise DataError(f"two columns are called {name!r}", file=file.name, fix="rename one of them.")
    extra = [name for name in has if name not in names]
    if extra and only_these:
        raise DataError(
            f"it has a column {extra[0]!r} that the first file lacks",
            file=file.name,
            fix="name the columns that all files share, with columns=.",
        )
    return [name for name in names if name in schema.names]


def completed(table: Any, file: TableFile, names: Sequence[str]) -> Any:
    """The table with its folders' columns, in the order of `names`."""
    for key, value in file.partition:
        if key in names and key not in table.schema.names:
            table = table.append_column(key, pa.repeat(value, table.num_rows))
    return table if table.schema.names == list(names) else table.select(names)


def common_schema(schemas: Iterable[tuple[str, Any]], names: Sequence[str]) -> Any:
    """The types that hold these columns of all the files, which are given by name and schema."""
    common = pa.schema([])
    for file, schema in schemas:
        own = pa.schema({field.name: field.type for field in schema if field.name in names}, schema.metadata)
        if not common.names:
            common = own
        check_classes(common, own, file)
        if own != common:
            types = dict(zip(common.names, common.types, strict=True))
            for name, kind in zip(own.names, own.types, strict=True):
                types[name] = _wider_type(types.get(name, kind), kind, name, file)
            common = pa.schema(types, common.metadata)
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
