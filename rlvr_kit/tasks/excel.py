"""Reads an Excel workbook into cells of text, and marks those that Excel has changed from what was typed."""

import math
import re
import warnings
from contextlib import closing
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any

from rlvr_kit.errors import InputError

DATE = "is a date or time, as a spreadsheet makes of 1/2 or 3:4 (format the column as text, and retype it)"
ERROR = "is a spreadsheet error"
ROUNDED = "is a long number that has lost its last digits (store it as text, and retype it)"


class Damaged(str):
    """A cell's text, with the reason not to trust it."""

    cause: str


def refuse_damaged(cell: Any, part: str) -> None:
    if isinstance(cell, Damaged):
        raise InputError(f"The {part} {cell.cause}.")


def read_sheets(path: Path, sheet: str | None) -> dict[str, list[list[str]]]:
    """The named sheet, or every visible one."""
    formulas = _cells(path, sheet, results=False)
    if not any(cell.data_type == "f" for table in formulas.values() for row in table for cell in row):
        return {name: [list(map(_text, row, row)) for row in table] for name, table in formulas.items()}
    return {
        name: [list(map(_text, *pair)) for pair in zip(table, formulas[name], strict=True)]
        for name, table in _cells(path, sheet, results=True).items()
    }


def _cells(path: Path, sheet: str | None, results: bool) -> dict[str, list[Any]]:
    from openpyxl import load_workbook

    try:
        # Its warnings are about styles and extensions that only saving would lose.
        with (
            warnings.catch_warnings(action="ignore"),
            closing(load_workbook(path, read_only=True, data_only=results)) as book,
        ):
            if sheet is not None and sheet not in book.sheetnames:
                raise InputError(f"it has no sheet {sheet!r}, only {book.sheetnames}.")
            pages = [book[sheet]] if sheet else [p for p in book.worksheets if p.sheet_state == "visible"]
            for page in pages:
                page.reset_dimensions()  # Some programs record too small a size.
            return {page.title: list(page.iter_rows()) for page in pages}
    except (LookupError, SyntaxError, TypeError) as error:
        raise InputError(f"it is damaged, or is not an Excel workbook ({error}).") from None


def _text(cell: Any, formula: Any) -> str:
    value = cell.value
    if value is None and cell.data_type == "n" and formula.data_type == "f":
        return _damaged(formula.value, "is a formula with no saved result (open the file and save it again)")
    if cell.data_type == "e":
        return _damaged(value, ERROR)
    if value is None or isinstance(value, str):
        return re.sub(r"(?:_x000D_|\r)\n", "\n", value or "")  # openpyxl leaves Excel's escape for CR.
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return _damaged(str(value).removesuffix(" 00:00:00"), DATE)
    number = Decimal(f"{value:.15g}")  # Excel keeps 15 digits; any more are binary noise.
    style = re.sub(r'"[^"]*"|\\.', "", cell.number_format)
    if abs(number) >= 10**15 and ("E+" not in style or len(number.as_tuple().digits) > 12):
        return _damaged(f"{number:f}", ROUNDED)
    if "?/" in style and math.isclose(typed := Fraction(value).limit_denominator(9999), value, rel_tol=1e-14):
        return str(typed)
    if "%" in style:
        return f"{number.scaleb(2):f}%"
    return f"{number:f}".zfill(len(style) if set(style) == {"0"} else 0)


def _damaged(value: Any, cause: str) -> Damaged:
    cell = Damaged(value)
    cell.cause = cause
    return cell
