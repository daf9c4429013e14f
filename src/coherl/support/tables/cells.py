"""From a file's bytes to rows of cells: the encoding, the delimiter, and how a number may be spelled."""

import contextlib
import csv
import gzip
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import charset_normalizer
import numpy as np

from coherl.errors import UserError
from coherl.support.messages import log

MAX_LINE_CHARACTERS = 10_000_000
# Only labels hold letters that other code pages would spell differently.
_ENCODINGS = ["utf_8", "utf_16", "latin_1"]
_DELIMITERS = "\t;|, "  # a tie goes to the first: "1,5;2,5" is two numbers
# A comment, but not a spreadsheet's error, such as #DIV/0!.
_COMMENT = re.compile(r"\s*(```|#(?!N/A|[A-Z/0]+[!?]))")
_SPELLINGS = str.maketrans(
    {",": ".", "\N{FULLWIDTH FULL STOP}": ".", "\N{MINUS SIGN}": "-", '"': None}
)


class Shape(NamedTuple):
    """What a caller expects of a table. It tells names of rows and columns from numbers, in place of flags."""

    rows: int | None  # None for a square matrix
    is_vector: bool = False  # then `0,5` alone on its line is a half


class Row(NamedTuple):
    line: int  # from 1
    cells: list[str]  # up to the last that is not empty

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def numbers(self) -> list[str]:
        return [cell for cell in self.cells if to_number(cell) is not None]


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """A text file, gzipped if it is named so. Its start gives the encoding, since the whole may not fit in memory."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as raw:
            start = raw.read(1 << 16) + raw.readline(MAX_LINE_CHARACTERS)
        start += bytes(len(start) % 2)  # a whole last character, also in UTF-16
        # Numbers are no language, so what decodes must decide, and not how likely the letters look.
        found = charset_normalizer.from_bytes(
            start, steps=1, chunk_size=1, threshold=np.inf, cp_isolation=_ENCODINGS
        )
        best = found.best()
        if best is None:
            raise UserError(f"{path} is not text. Save it as CSV or .npy.")
        with opener(path, "rt", encoding=best.encoding, errors="replace") as file:
            yield file
    except (csv.Error, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is damaged, or is not CSV ({error}).") from error


def lines_of(file: IO[str], path: Path) -> Iterator[tuple[int, str]]:
    for line, text in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
        if "\0" in text or len(text) == MAX_LINE_CHARACTERS:
            raise UserError(
                f"{path} is not text in lines of under {MAX_LINE_CHARACTERS:,} characters. Save it as CSV or .npy."
            )
        text = text.strip("\ufeff\x1a")  # Windows marks the start of a file, and DOS its end
        if text.strip() and not _COMMENT.match(text):
            yield line, text


def _split(text: str, delimiter: str) -> list[str]:
    content = " ".join(text.split()) if delimiter == " " else text
    cells = [
        cell.strip()
        for cell in next(csv.reader([content], delimiter=delimiter, skipinitialspace=True))
    ]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def to_number(cell: str) -> float | None:
    """
    >>> [to_number(cell) for cell in ("0,25", "1/4", "25%", "2.5e-1", "True", "a quarter")]
    [0.25, 0.25, 0.25, 0.25, 1.0, None]
    """
    is_plain = cell.isascii() and '"' not in cell  # then `replace` does, which is quicker
    text = cell.replace(",", ".") if is_plain else cell.translate(_SPELLINGS)
    try:
        if "/" in text:
            numerator, denominator = text.split("/")
            return float(numerator) / float(denominator)
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except (ValueError, ZeroDivisionError):
        return {"true": 1.0, "false": 0.0}.get(text.lower())


def counts_up(cells: list[str]) -> bool:
    return any(
        all(cell == str(number) for number, cell in enumerate(cells, start)) for start in (0, 1)
    )


def find_delimiter(lines: list[str], shape: Shape | None) -> str:
    """The one that leaves the largest share of numbers. `csv.Sniffer` would split at decimal commas."""
    tail = lines[len(lines) // 2 :][-20:]  # titles stand at the top

    def numeric_share(delimiter: str) -> float:
        try:
            rows = [
                _split(text, delimiter)
                for text in tail
                if delimiter in re.sub('".*?"', "x", text.strip())
            ]
        except csv.Error:  # under the wrong delimiter, a long line is one cell that is too long
            return 0.0
        is_number = [to_number(cell) is not None for cells in rows for cell in cells if cell]
        return float(np.mean(is_number)) if 2 * len(is_number) > len(tail) else 0.0

    best = max(_DELIMITERS, key=numeric_share)
    return " " if best == "," and shape and _has_decimal_commas(lines, shape) else best


def _has_decimal_commas(lines: list[str], shape: Shape) -> bool:
    """Whether lines such as `0,5` are a column of numbers."""
    numbers = [text for text in lines if re.match(r"\s*[-+\d]", text)]
    has_row_names = counts_up([text.partition(",")[0].strip() for text in numbers])
    could_be = len(lines) > 1 and all(
        ", " not in text and to_number(text.split()[-1]) is not None for text in numbers
    )
    return could_be and ("," not in lines[-1] or (shape.is_vector and not has_row_names))


def rows_of(lines: Iterable[tuple[int, str]], delimiter: str) -> Iterator[Row]:
    has_numbers, empty_rows, first_empty = False, 0, 0
    for line, text in lines:
        if text.strip(' \t\n\xa0,;|"') and (cells := _split(text, delimiter)):
            row = Row(line, cells)
            has_numbers = has_numbers or bool(row.numbers())
            yield row
        elif has_numbers:  # pandas writes a row of NaN so
            empty_rows, first_empty = empty_rows + 1, first_empty or line
    if empty_rows:
        log.warning(
            f"left out rows of empty cells: {empty_rows:,}, the first on line {first_empty}."
        )
