"""Reads a table file into rows, and finds columns by name. Values stay as they were typed."""

import csv
import gzip
import io
import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from rlvr_kit.errors import InputError
from rlvr_kit.tasks.excel import read_sheets

Row = Mapping[str, Any]

SUFFIXES = (".jsonl", ".jsonl.gz", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".xlsm", ".parquet")
REFERENCE_COLUMNS = ("reference", "answer", "ground_truth", "final_answer", "solution", "target", "정답")
NAMEABLE = ("prompt", "reference", "completion")
MAX_BYTES = 1 << 30
MAX_ROWS_ABOVE_HEADER = 20
MAX_CELL_CHARACTERS = 10_000_000
TOTAL = re.compile(r"(?:(?:grand |sub)?totals?|sum|average|합계|총계|평균)\s*:?", re.I)
# int() refuses over 4,300 digits.
JSON = json.JSONDecoder(parse_int=lambda digits: int(digits) if len(digits) <= 4300 else Decimal(digits))


def find_column(columns: Iterable[str], names: Sequence[str]) -> str | None:
    """The column that bears the earliest of `names`, in any letter case, with spaces or underscores."""
    return _find_column(tuple(columns), tuple(names))


@lru_cache(maxsize=256)  # Every row of a file asks the same.
def _find_column(columns: tuple[str, ...], names: tuple[str, ...]) -> str | None:
    keys = [(_key(column), column) for column in columns]
    for name in names:
        wanted = _key(name)
        found = [column for key, column in keys if key == wanted]
        if len(found) > 1:
            raise InputError(f"More than one column is called {name!r}. Rename all but one.")
        if found:
            return found[0]
    return None


def require_column(row: Row, names: Sequence[str], hint: bool = False) -> Any:
    """The row's value under the earliest of `names`."""
    if (column := find_column(row, names)) is None:
        raise InputError(no_column(row, names, hint))
    return row[column]


def no_column(columns: Iterable[str], names: Sequence[str], hint: bool = True) -> str:
    """The message for a missing column. `hint` adds the option that names it, if there is one."""
    found = ", ".join(map(str, columns)) or "none"
    fix = f" Name it with {names[0]}_column= (--{names[0]}-column)." if hint and names[0] in NAMEABLE else ""
    return f"No column is called {' or '.join(names)}. Found: {found:.300}.{fix}"


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and value != value)


def say(text: str) -> None:
    """Print, even where the output's encoding lacks a letter, as redirected output on Windows does."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def read_rows(path: str | Path, header_names: Sequence[str], sheet: str | None = None) -> dict[int, Row]:
    """The non-empty rows by row number. A table's header is its first row with one of `header_names`."""
    path = Path(path).expanduser()
    name = path.name.lower()
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if not name.endswith(SUFFIXES):
        raise InputError(f"Cannot read {path}: its name must end in one of {', '.join(SUFFIXES)}.")
    try:
        _check_size(path.stat().st_size)
        rows = _read(path, name, header_names, sheet)
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except (ValueError, OSError, EOFError, RecursionError, BadZipFile, csv.Error) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    for number, row in rows.items():
        if not isinstance(row, Mapping):
            raise InputError(f"Row {number} of {path} is not a record with named fields.")
    rows = {number: row for number, row in rows.items() if not all(map(is_blank, row.values()))}
    if not rows:
        raise InputError(f"{path} has no rows.")
    return rows


def _key(name: Any) -> str:
    return "_".join(str(name).casefold().split())


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"it holds over {MAX_BYTES:,} bytes. Split it, or take a sample.")


def _read(path: Path, name: str, header_names: Sequence[str], sheet: str | None) -> dict[int, Any]:
    if name.endswith((".xlsx", ".xlsm")):
        return _read_workbook(path, header_names, sheet)
    if sheet is not None:
        raise InputError("only an Excel file has sheets.")
    if name.endswith(".parquet"):
        from pyarrow import parquet

        about = parquet.read_metadata(path)
        _check_size(sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups)))
        return dict(enumerate(parquet.read_table(path).to_pylist(), 1))
    if name.endswith(".gz"):
        with gzip.open(path) as packed:
            _check_size(packed.seek(MAX_BYTES + 1))  # Unpacks without keeping anything.
    with (gzip.open if name.endswith(".gz") else open)(path, "rt", encoding="utf-8-sig", newline="") as file:
        text = file.read()
    if name.endswith((".csv", ".tsv")):
        return _read_delimited(text, header_names)
    if text.lstrip().startswith("["):
        return dict(enumerate(JSON.decode(text), 1))
    return {
        number: _parse_line(line, number) for number, line in enumerate(text.split("\n"), 1) if line.strip()
    }


def _parse_line(line: str, number: int) -> Any:
    try:
        return JSON.decode(line)
    except json.JSONDecodeError as error:
        raise InputError(
            f"line {number} is not a JSON record ({error.msg}). Give a record a line, or one list of records."
        ) from None


def _read_workbook(path: Path, header_names: Sequence[str], sheet: str | None) -> dict[int, Any]:
    with ZipFile(path) as archive:
        _check_size(sum(part.file_size for part in archive.infolist()))
    sheets = read_sheets(path, sheet)
    name, number = _find_header(sheets, header_names)
    if len(tables := [name for name, table in sheets.items() if _headers(table, header_names)]) > 1:
        raise InputError(f"the sheets {tables} each hold a table. Choose one with sheet= (--sheet).")
    return _records(sheets[name], number)


def _read_delimited(text: str, header_names: Sequence[str]) -> dict[int, Any]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))

    def split(delimiter: str, **dialect: Any) -> Iterable[list[str]]:
        return csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, **dialect)

    tops = {delimiter: list(islice(split(delimiter), MAX_ROWS_ABOVE_HEADER + 1)) for delimiter in ",;\t|"}
    delimiter, number = _find_header(tops, header_names)
    spaced = all(name.startswith(" ") for name in tops[delimiter][number - 1][1:])
    table = list(split(delimiter, strict=True, skipinitialspace=spaced))
    width = max(index for index, name in enumerate(table[number - 1], 1) if name.strip())
    if long := [
        f"row {n}" for n, cells in enumerate(table, 1) if n > number and "".join(cells[width:]).strip()
    ]:
        raise InputError(
            f"there are more cells than the header has in {', '.join(long):.2000}. "
            f"Name every column, quote values that hold {delimiter!r}, and write decimals with a point."
        )
    return _records(table, number)


def _headers(table: list[list[str]], names: Sequence[str]) -> list[tuple[bool, int]]:
    """Each row that may be the header, and whether it has a lone cell, which is more likely a title."""
    return [
        (sum(not is_blank(cell) for cell in cells) < 2, number)
        for number, cells in enumerate(table[: MAX_ROWS_ABOVE_HEADER + 1], 1)
        if set(map(_key, cells)) & set(map(_key, names))
    ]


def _find_header(tables: Mapping[str, list[list[str]]], names: Sequence[str]) -> tuple[str, int]:
    """Which of the tables has the header, and in which row."""
    if found := [(rank, key) for key, table in tables.items() for rank in _headers(table, names)]:
        (_, number), key = min(found, key=lambda pair: pair[0])
        return key, number
    tops = (list(filter(None, cells)) for row in zip_longest(*tables.values(), fillvalue=[]) for cells in row)
    first = next((cells for cells in tops if len(cells) > 1), [])
    raise InputError(no_column(first, names))


def _records(table: list[list[str]], header_number: int) -> dict[int, Any]:
    header = table[header_number - 1]
    named = {name: index for index, name in enumerate(header) if name.strip()}
    if len(set(map(_key, named))) < sum(not is_blank(name) for name in header):
        for name in named:
            find_column(header, [name])  # Refuses the name that is used twice.
    rows = {
        number: {name: cells[index] if index < len(cells) else "" for name, index in named.items()}
        for number, cells in enumerate(table, 1)
        if number > header_number and cells != header and "".join(cells).strip()
    }
    while rows:
        label, *rest = filter(None, map(str.strip, table[(last := next(reversed(rows))) - 1]))
        if not TOTAL.fullmatch(label) or any(map(str.isalpha, "".join(rest))):
            break
        say(f"Skipped row {last}, {label!r}, as a summary of the rows above it.")
        del rows[last]
    return rows
