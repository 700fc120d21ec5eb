"""Reads a table file into rows, and finds columns by name. Values stay as they were typed."""

import csv
import gzip
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from rlvr_kit.errors import InputError

Row = Mapping[str, Any]

SUFFIXES = (".jsonl", ".jsonl.gz", ".json", ".csv", ".tsv", ".parquet")
REFERENCE_COLUMNS = ("reference", "answer", "ground_truth", "solution")
# Spreadsheets that use semicolons write a half as 0,5. In 1,200 the comma may group thousands.
DECIMAL_COMMA = re.compile(r"-?(?:0,\d+|\d[\d.]*,(?:\d{1,2}|\d{4,}))%?")
MAX_ROWS_ABOVE_HEADER = 20
MAX_CELL_CHARACTERS = 10_000_000


def find_column(columns: Iterable[str], names: Sequence[str]) -> str | None:
    """The column that bears the earliest of `names`, in any letter case."""
    columns = list(columns)
    for name in names:
        found = [column for column in columns if str(column).strip().casefold() == name.casefold()]
        if len(found) > 1:
            raise InputError(f"More than one column is called {name!r}. Rename all but one.")
        if found:
            return found[0]
    return None


def require_column(row: Row, names: Sequence[str]) -> Any:
    """The row's value under the earliest of `names`."""
    if (column := find_column(row, names)) is None:
        raise InputError(f"No column is called {' or '.join(names)}. Found: {', '.join(map(str, row))}.")
    return row[column]


def read_rows(path: str | Path, header_names: Sequence[str]) -> dict[int, Row]:
    """The non-empty rows by row number. A CSV's header is its first row with one of `header_names`."""
    path = Path(path).expanduser()
    name = path.name.lower()
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if not name.endswith(SUFFIXES):
        raise InputError(f"Cannot read {path}: its name must end in one of {', '.join(SUFFIXES)}.")
    try:
        rows = _read(path, name, header_names)
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except (ValueError, OSError, EOFError, RecursionError, csv.Error) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    for number, row in rows.items():
        if not isinstance(row, Mapping):
            raise InputError(f"Row {number} of {path} is not a record with named fields.")
    rows = {number: row for number, row in rows.items() if not all(map(_is_blank, row.values()))}
    if not rows:
        raise InputError(f"{path} has no rows.")
    return rows


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _read(path: Path, name: str, header_names: Sequence[str]) -> dict[int, Any]:
    if name.endswith(".parquet"):
        import pyarrow.parquet

        return dict(enumerate(pyarrow.parquet.read_table(path).to_pylist(), 1))
    with (gzip.open if name.endswith(".gz") else open)(path, "rt", encoding="utf-8-sig", newline="") as file:
        text = file.read()
    if name.endswith((".csv", ".tsv")):
        return _read_delimited(text, header_names)
    if text.lstrip().startswith("["):
        return dict(enumerate(json.loads(text), 1))
    return {
        number: _parse_line(line, number) for number, line in enumerate(text.split("\n"), 1) if line.strip()
    }


def _parse_line(line: str, number: int) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(f"line {number} is not a JSON record ({error.msg}).") from None


def _read_delimited(text: str, header_names: Sequence[str]) -> dict[int, Any]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    headers = (
        (number, delimiter, cells)
        for delimiter in ",;\t|"
        for number, cells in enumerate(
            islice(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter), MAX_ROWS_ABOVE_HEADER + 1),
            1,
        )
        if len(cells) > 1 and find_column(cells, header_names)
    )
    if (first := min(headers, default=None)) is None:
        raise InputError(
            f"no header row has two or more columns, one of them called {' or '.join(header_names)}."
        )
    header_number, delimiter, header = first
    for name in filter(str.strip, header):
        find_column(header, [name.strip()])  # Refuses a name that is used twice.
    width = max(index for index, name in enumerate(header, 1) if name.strip())
    rows, reference = {}, find_column(header, REFERENCE_COLUMNS)
    table = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    for number, cells in islice(enumerate(table, 1), header_number, None):
        if not all(map(_is_blank, cells[width:])):
            raise InputError(
                f"row {number} has more cells than the header. Quote values that hold {delimiter!r}."
            )
        if cells != header:
            row = rows[number] = dict(zip(header, cells + [""] * len(header), strict=False))
            if delimiter == ";" and reference and DECIMAL_COMMA.fullmatch(row[reference].strip()):
                raise InputError(
                    f"row {number} has the reference {row[reference]}, which looks like a decimal comma. "
                    "Write decimals with a point, and a list with a space after each comma."
                )
    return rows
