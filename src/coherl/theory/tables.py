"""Arrays from files: NumPy's own, or text as people and spreadsheets write it."""

import codecs
import csv
import re
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from coherl import progress
from coherl.errors import UserError, require

MAX_TEXT_BYTES = 100_000_000
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?])")  # but not a spreadsheet's #N/A or #DIV/0!
_INDEX_NAMES = ("", "index", "id", "s", "state", "from", "unnamed: 0")


class _Row(NamedTuple):
    line: int
    cells: list[str]


def read_array(path: Path, states: int | None = None, *, vector: bool = False) -> Any:
    """The array in a .npy, sparse .npz or delimited text file.

    Args:
        states: the rows to expect, or None for a square matrix. It tells a header of numbers from a row of data.
        vector: one number a state is expected, so that `0,5` alone on its line is a half.
    """
    _require_file(path)
    if path.suffix.lower() not in (".npy", ".npz"):
        return _parse(read_text(path), path, states, vector)
    try:
        if path.suffix.lower() == ".npy":
            return np.lib.format.open_memmap(path, mode="r")
        matrix = sparse.load_npz(path)
        if hasattr(matrix, "check_format"):  # indices out of range would crash SciPy's compiled code
            matrix.check_format(full_check=True)
        return matrix
    except (ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{path} is not a whole array of numbers. Write a .npy with numpy.save, or a .npz with "
            "scipy.sparse.save_npz."
        ) from error


def read_text(path: Path) -> str:
    _require_file(path)
    require(
        path.stat().st_size <= MAX_TEXT_BYTES,
        f"{path} passes the limit of {MAX_TEXT_BYTES // 10**6} MB for text. Save it as .npy or a sparse .npz.",
    )
    content = path.read_bytes()
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Only labels can hold the letters that another encoding would spell differently.
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace").rstrip("\x1a")
    require("\0" not in text, f"{path} is not text. Save it as CSV or .npy.")
    return text


def _require_file(path: Path) -> None:
    require(path.is_file(), f"{path} is not a file." if path.exists() else f"{path} does not exist.")


def _parse(text: str, path: Path, states: int | None, vector: bool) -> np.ndarray:
    rows = _split(text, path, vector)
    header: list[str] = []
    while rows and _is_heading(rows, states):
        line, header = rows.pop(0)
        if len(header) == 1 and _number(header[0]) is not None:  # as pandas heads a Series, or else a stray value
            progress.say(f"{path} has a line too many: reading the {header[0]} on line {line} as its header.")
    require(rows, f"{path} holds no numbers.")
    width = len(rows[0].cells)
    for line, cells in rows:
        require(len(cells) == width, f"Line {line} of {path} has {len(cells)} values, and line {rows[0].line} {width}.")

    labels = [cells[0] for _, cells in rows]
    if width > 1 and _are_labels(labels, header, width, states, vector):
        columns = header[1 - width :]
        require(
            columns == labels or sorted(columns) != sorted(labels),
            f"The columns of {path} name the states in another order than its rows. Put both in one order.",
        )
        rows = [_Row(line, cells[1:]) for line, cells in rows]
    _require_one_decimal_mark(rows, path)
    return np.array([_numbers(row, path) for row in rows])


def _split(text: str, path: Path, vector: bool) -> list[_Row]:
    """The cells of each line, without comments, empty lines and empty columns at either side."""
    lines = {
        number: line
        for number, line in enumerate(text.splitlines(), 1)
        if line.strip(' \t\xa0,;|"') and not _COMMENT.match(line)
    }
    if not lines:
        return []
    delimiter = _delimiter(list(lines.values()), vector)
    rows = []
    for number, line in lines.items():
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) if delimiter else line.split()
        except csv.Error as error:
            raise UserError(f"Line {number} of {path} is not CSV: {error}.") from error
        cells = [cell.strip().strip('"') for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append(_Row(number, cells))
    while rows and not any(cells[0] for _, cells in rows):
        rows = [_Row(line, cells[1:]) for line, cells in rows]
    return rows


def _delimiter(lines: list[str], vector: bool) -> str | None:
    """Judged from the last line, which is data whatever stands above it. None stands for spaces."""
    last = lines[-1].strip()
    for mark in ";\t|":
        if mark in last:
            return mark
    if re.fullmatch(r"[-+\d,eE]+( +[-+\d][-+\d,eE]*)+", last) and ", " not in last:  # 0,5 0,5
        return None
    if vector and len(lines) > 1 and not any(re.search(r"\d\.\d", line) for line in lines):
        pairs = [line.split(",") for line in lines if re.match(r"\s*[-+\d]", line)]
        if pairs and max(map(len, pairs)) <= 2 and not _counts_up([pair[0].strip() for pair in pairs]):
            return None
    return "," if "," in last else None


def _is_heading(rows: list[_Row], states: int | None) -> bool:
    """Whether the first row is a title or a header. A row of data with a typing mistake is neither."""
    cells, width = rows[0].cells, len(rows[-1].cells)
    is_number = [_number(cell) is not None for cell in cells]
    if not any(is_number) or (not is_number[0] and sum(is_number) * 2 < len(cells) != width):
        return True
    # Column numbers, as pandas writes them, could be data too: they are a header only if they are a row too many.
    names = cells if is_number[0] else cells[1:]
    expected = len(names) if states is None else states
    return _counts_up(names) and len(rows) == expected + 1


def _are_labels(cells: list[str], header: list[str], width: int, states: int | None, vector: bool) -> bool:
    """Whether the first column names the states."""
    if all(cell and _number(cell) is None for cell in cells):
        return True
    is_named = len(header) == width and header[0].lower() in _INDEX_NAMES
    is_spare = width == len(cells) + 1 if states is None else vector and width == 2
    return len(cells) > 1 and _counts_up(cells) and (is_named or is_spare or len(header) == width - 1)


def _counts_up(cells: list[str]) -> bool:
    return any(all(cell == str(number) for number, cell in enumerate(cells, start)) for start in (0, 1))


def _require_one_decimal_mark(rows: list[_Row], path: Path) -> None:
    """Beside decimal points, the comma in 1,234 may well mark thousands."""
    comma, point = (next((line for line, cells in rows if mark in "".join(cells)), None) for mark in ",.")
    require(
        not (comma and point),
        f"{path} has a comma in a number on line {comma} and a point on line {point}. Use one decimal mark, and "
        "no mark for thousands.",
    )


def _numbers(row: _Row, path: Path) -> list[float]:
    numbers = []
    for column, cell in enumerate(row.cells, 1):
        number = _number(cell)
        if number is None:
            raise UserError(f"Value {column} on line {row.line} of {path} is {cell[:40]!r}, which is not a number.")
        numbers.append(number)
    return numbers


def _number(cell: str) -> float | None:
    """
    >>> [_number(cell) for cell in ("0,25", "1/4", "25%", "2.5e-1", "a quarter")]
    [0.25, 0.25, 0.25, 0.25, None]
    """
    text = cell.replace(",", ".").replace("\N{MINUS SIGN}", "-").replace("\N{FULLWIDTH FULL STOP}", ".")
    try:
        if "/" in text:
            numerator, denominator = text.split("/")
            return float(numerator) / float(denominator)
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except (ValueError, ZeroDivisionError):
        return None
