"""The records of one file, each with its place: JSON, CSV or Parquet."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxckpt._base.errors import import_extra
from jaxckpt._base.sizes import format_size
from jaxckpt._cli.records import LONGEST_RECORD, TOO_DEEP, TOO_LONG, has_content, spelled

LARGEST_FILE = 4 << 30
_SPACE = re.compile(r"\s*")
_BEGINS_AS_JSON = re.compile(r'[\s\[]*\{\s*"[^"\n]*"\s*:|\s*\[\s*"(\\.|[^"\\\n])*"\s*[,\]]')
_DELIMITERS = ",;\t|"
_COLUMN_NAME = re.compile(r"\s*[^\W\d][\w.-]*\s*")
# How far down a header is looked for, and how many rows tell a table from prose.
_FIRST_ROWS = 10


class RawRecord(NamedTuple):
    """A record as it was stored, and where: "line 3"."""

    place: str
    value: Any


def check_size(size: int) -> None:
    """Refuses a file that has, or unpacks to, too many bytes."""
    if size > LARGEST_FILE:
        raise ValueError(
            f"it holds more than the {format_size(LARGEST_FILE)} that a file may. Split it into "
            "a folder of files, or take a sample"
        )


def looks_like_json(text: str) -> bool:
    """Whether a text begins with an object that has a key, or with an array of strings."""
    return bool(_BEGINS_AS_JSON.match(text))


def looks_like_csv(text: str) -> bool:
    """Whether a text begins with a table: a known header, or one of words over rows as wide."""
    for delimiter in _DELIMITERS:
        header, *rows = [row for row in _first_rows(text, delimiter) if row] or [[]]
        if len(header) == 1:
            # One word above some lines may well be a title, unless there are a table's quotes.
            if has_content(header) and re.search(r'^"', text[:65536], re.MULTILINE):
                return True
        elif header and all(_COLUMN_NAME.fullmatch(name) for name in header if name):
            even = len(rows) > 1 and all(len(row) == len(header) for row in rows)
            if even or has_content(header):
                return True
    return False


def json_records(text: str) -> Iterator[RawRecord]:
    """Records one after another, as in JSON Lines, or in arrays. The first fault ends the file."""
    decoder = json.JSONDecoder(object_pairs_hook=_object, parse_constant=_missing)
    line, counted = 1, 0

    def after_space(at: int) -> int:
        return _SPACE.match(text, at).end()  # pyright: ignore[reportOptionalMemberAccess]

    def place(at: int) -> str:
        nonlocal line, counted
        line, counted = line + text.count("\n", counted, at), at
        return f"line {line}"

    def record(at: int) -> tuple[RawRecord, int]:
        where = place(at)
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            fault = f"{error.msg}: line {error.lineno}, column {error.colno}"
            found = text[error.pos : error.pos + 20].partition("\n")[0]
            raise ValueError(f"{where}: it is not JSON ({fault}, at {found!r})") from None
        except RecursionError:
            raise ValueError(f"{where}: {TOO_DEEP}") from None
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None
        if end - at > LONGEST_RECORD:
            raise ValueError(f"{where}: {TOO_LONG}")
        return RawRecord(where, value), end

    # An array is decoded an item at a time, as `json.loads` would not give their lines.
    at, in_array = after_space(0), False
    while at < len(text) or in_array:
        if text.startswith("]" if in_array else "[", at):
            at, in_array = after_space(at + 1), not in_array
            continue
        found, end = record(at)
        yield found
        at = after_space(end)
        if text.startswith(",", at):
            comma, at = at, after_space(at + 1)
            if not in_array or text.startswith("]", at):
                raise ValueError(f"{place(comma)}: JSON allows no trailing comma. Remove it")
        elif in_array and not text.startswith("]", at):
            raise ValueError(f'{place(end)}: a comma or a closing "]" is missing')


def csv_records(text: str, skipped: list[str], usual: str) -> Iterator[RawRecord]:
    """The rows below the header, by its names.

    Args:
        text: The table.
        skipped: The lines above the header are added to these.
        usual: The delimiter, if the header has only one column and so doesn't show it.
    """
    csv.field_size_limit(LONGEST_RECORD)
    delimiter, above = _header_of(text, usual)
    # In a table that was typed, a space follows each delimiter. In any other, it is a cell's own.
    _, *others = _first_rows(text, delimiter)[above]
    spaced = bool(others) and all(name.startswith(" ") for name in others)
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    header, line = [], 1
    try:
        for number, row in enumerate(reader):
            place, line = f"line {line}", reader.line_num + 1
            if not "".join(row).strip() or row == header:
                continue
            if number < above:
                skipped.append(place)
            elif number == above:
                header = row
            else:
                yield RawRecord(place, _row(header, row, place))
    except csv.Error as error:
        fault = TOO_LONG if "field limit" in str(error) else f"its quotes don't match ({error})"
        raise ValueError(f"line {line}: {fault}") from None


def parquet_records(data: bytes) -> Iterator[RawRecord]:
    """The rows of a Parquet file."""
    arrow = import_extra("pyarrow", extra="parquet", needed_by="A Parquet file")
    parquet = import_extra("pyarrow.parquet", extra="parquet", needed_by="A Parquet file")
    try:
        file = parquet.ParquetFile(arrow.BufferReader(data))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_size(sum(group.total_byte_size for group in groups))
        rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield RawRecord(f"row {number}", _without_nulls(row))
    except (arrow.ArrowException, OSError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"it is cut short, or is not Parquet ({reason})") from error


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise ValueError(f"it has two values for {spelled(key)}")
    return found


def _missing(constant: str) -> float | None:
    """Python writes pandas's missing values as NaN."""
    return None if constant == "NaN" else float(constant)


def _first_rows(text: str, delimiter: str) -> list[list[str]]:
    rows: list[list[str]] = []
    try:
        reader = csv.reader(io.StringIO(text[:65536]), delimiter=delimiter)
        rows += itertools.islice(reader, _FIRST_ROWS)
    except csv.Error:
        pass
    return rows


def _header_of(text: str, usual: str) -> tuple[str, int]:
    """The delimiter with which a row names known columns, and how many rows are above that."""
    tables = {delimiter: _first_rows(text, delimiter) for delimiter in usual + _DELIMITERS}
    for above in range(_FIRST_ROWS):
        for delimiter, rows in tables.items():
            if above < len(rows) and has_content([name.strip('" ') for name in rows[above]]):
                return delimiter, above
    first = text.lstrip().partition("\n")[0]
    raise ValueError(
        f"line 1: it is a table, but {first!r:.80} is not a header with the columns text, "
        "messages, prompt and completion, or instruction and output. Name the columns so, or "
        "pass --format text to train on the file as it stands"
    )


def _row(header: list[str], cells: list[str], place: str) -> dict[str, str]:
    if "".join(cells[len(header) :]).strip():
        raise ValueError(
            f"{place}: it has {len(cells)} cells, and the header has {len(header)}. Put quotes "
            "around a cell that holds the delimiter"
        )
    names = (name if name.strip() else f"column {n}" for n, name in enumerate(header, 1))
    try:
        return _object(list(itertools.zip_longest(names, cells[: len(header)], fillvalue="")))
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object of a column the keys that any of them has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
