"""Numbers in CSV and its relatives, with a state to a row. The csv module splits the file.

What is plainly no state or no feature is left out, and what could be either is refused.
"""

import codecs
import collections
import contextlib
import csv
import gzip
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from coherl.errors import UserError, require, suggest
from coherl.support.messages import log

_SAMPLE_ROWS = 200  # the layout is settled on these, and every later row must follow it
_DELIMITERS = "\t;|, "  # a tie goes to the first: "1,5;2,5" is two numbers
_COMMENT = re.compile(r"\s*(```|#(?!N/A|[A-Z/0]+[!?]))")  # but not a spreadsheet's #DIV/0!
_WORD = re.compile(r"(?i)(?!(n/?a|null|none)$)[./]*[^\W\d]")  # or a path, but not a missing number
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_INDEX = re.compile(
    r"(?i)unnamed: \d+|index|idx|id|row|state|from|\w*step|time|iteration|epoch|episode|frame"
)
_TOTAL = re.compile(r"(?i)(grand |sub|row |column )?(total|sum)s?([: ].*)?")
_SUMMARY = re.compile(rf"{_TOTAL.pattern}|(mean|average|avg|median|std|stdev|min|max|count|all):?")
_SPELLINGS = str.maketrans(",\N{FULLWIDTH FULL STOP}\N{MINUS SIGN}", "..-")


class Shape(NamedTuple):
    """What a caller expects of a table. It tells names of rows and columns from numbers, in place of flags."""

    rows: int | None  # None for a square matrix
    is_vector: bool = False  # then `0,5` alone on its line is a half


class _Row(NamedTuple):
    line: int  # from 1
    cells: list[str]  # up to the last that is not empty

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def numbers(self) -> list[float]:
        return [value for value in map(_number, self.cells) if value is not None]


def read(path: Path, shape: Shape) -> np.ndarray:
    """The whole table as float64 [N, k]."""
    return np.concatenate(list(batches(path, shape=shape)))


def batches(
    path: Path,
    header_lines: int | None = None,
    skip_columns: Sequence[str] = (),
    shape: Shape | None = None,
) -> Iterator[np.ndarray]:
    """The table as float64 batches [B, k]. Without `shape`, memory does not grow with the number of rows.

    Args:
        header_lines: the lines above the first row of numbers; by default, found from the content.
        skip_columns: columns to leave out, each by its name in the header or its position from 1.
    """
    with open_text(path) as file:
        rows = _without_summaries(_rows(file, path, shape), path, shape)
        sample = list(itertools.islice(rows, None if shape else _SAMPLE_ROWS))
        if header_lines is None:
            header_lines = _header_lines(sample, shape, path)
        above = [row.cells for row in sample if row.line <= header_lines]
        body = sample[len(above) :]
        require(body, f"{path} has no rows of numbers. Give CSV or .npy, with a state to a row.")
        columns, left_out = _columns(above[-1] if above else [], body, skip_columns, shape, path)
        for column, why in left_out.items():
            log.info(f"Reading {path} without column {column + 1} ({why}).")
        states = _values(itertools.chain(body, rows), columns, left_out, path)
        if not shape:  # which would show a row too many
            log.info(f"Reading {len(columns):,} columns of {path} from line {body[0].line}.")
            states = _refusing_bare_summaries(states, path)
        while batch := list(itertools.islice(states, _SAMPLE_ROWS)):
            yield np.stack(batch)


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """A text file, gzipped if it is named so. Only labels hold letters that a code page would spell otherwise."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as raw:
            start = raw.read(4096)
        is_wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        require(is_wide or b"\0" not in start, f"{path} is not text. Save it as CSV or .npy.")
        encoding = "utf-16" if is_wide else "utf-8-sig"
        with opener(path, "rt", encoding=encoding, errors="replace") as file:
            yield file
    except (csv.Error, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is damaged, or is not CSV ({error}).") from error


def _number(cell: str) -> float | None:
    """
    >>> [_number(cell) for cell in ("0,25", "1/4", "25%", "2.5e-1", "True", "a quarter")]
    [0.25, 0.25, 0.25, 0.25, 1.0, None]
    """
    text = cell.translate(_SPELLINGS)
    numerator, _, denominator = text.replace("%", "/100").partition("/")
    try:
        return float(numerator) / float(denominator or 1)
    except (ValueError, ZeroDivisionError):
        return {"true": 1.0, "false": 0.0}.get(text.lower())


def _counts_up(values: Sequence[float | None]) -> bool:
    return any(list(values) == list(range(start, start + len(values))) for start in (0, 1))


def _split(text: str, delimiter: str) -> list[str]:
    text = " ".join(text.split()) if delimiter == " " else text
    cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _rows(file: IO[str], path: Path, shape: Shape | None) -> Iterator[_Row]:
    """Without comments and empty rows."""
    numbered = enumerate(file, 1)
    lines = (each for each in numbered if each[1].strip() and not _COMMENT.match(each[1]))
    first = list(itertools.islice(lines, _SAMPLE_ROWS))
    delimiter, empty = _delimiter([text.strip() for _, text in first], shape), []
    for line, text in itertools.chain(first, lines):
        if text.strip(' \t\n\x1a,;|"'):
            yield _Row(line, _split(text, delimiter))
        else:  # as pandas writes a row of NaN
            empty.append(line)
    if empty:
        log.warning(f"left out empty rows of {path}: {len(empty):,}, from line {empty[0]} on.")


def _delimiter(lines: list[str], shape: Shape | None) -> str:
    """The one that leaves the largest share of numbers. `csv.Sniffer` would split at decimal commas."""
    tail = [text[:2000] for text in lines[len(lines) // 2 :][-20:]]  # titles stand at the top

    def numeric_share(delimiter: str) -> float:
        parted = [text for text in tail if delimiter in re.sub('".*?"', "x", text)]
        cells = [cell for text in parted for cell in _split(text, delimiter) if cell]
        numbers = sum(_number(cell) is not None for cell in cells)
        return numbers / len(cells) if 2 * len(cells) > len(tail) else 0.0

    if shape and shape.is_vector:  # `1,5` is a number, unless what comes first counts the rows
        found = [text for text in lines if re.fullmatch(r"([^,]*\s)?[-+]?\d+(,\d+)?", text)]
        is_indexed = _counts_up([_number(text.partition(",")[0]) for text in found])
        if len(found) >= max(len(lines) - 1, 2) and not is_indexed:
            return " "
    return max(_DELIMITERS, key=numeric_share)


def _without_summaries(rows: Iterable[_Row], path: Path, shape: Shape | None) -> Iterator[_Row]:
    """Leaves out the last rows if they are labelled "Total", "Mean" or the like."""
    held, states = [], 0
    for row in rows:
        held.append(row)
        labels = list(filter(None, row.cells))[:2]  # an index may stand before it
        is_summary = any(map(_SUMMARY.fullmatch, labels)) and bool(row.numbers())
        if shape and not any(map(_TOTAL.fullmatch, labels)):
            # A row called "max" is a state if the table would be too short without it.
            is_summary = is_summary and states >= (shape.rows or len(row.numbers()))
            states += any(_number(cell) is not None for cell in row.cells)
        if not is_summary:
            yield from held
            held.clear()
    for row in held:
        log.warning(f"left out line {row.line} of {path} as a summary. Rename it if it is a state.")


def _header_lines(sample: list[_Row], shape: Shape | None, path: Path) -> int:
    """The number of lines above the first row that is neither a title nor the header."""
    usual = int(np.median([len(row.numbers()) for row in sample[len(sample) // 2 :][:20]] or [0]))
    for index, row in enumerate(sample):
        found, filled = row.numbers(), sum(map(bool, row.cells))
        # A row with one bad cell is data, to be refused. Skipping it as a header would hide the fault.
        has_few_numbers = len(found) < filled and 2 * len(found) < usual
        is_sentence = 2 * len(found) < filled and len(row.cells) != len(sample[-1].cells)
        if not found or has_few_numbers or (is_sentence and len(found) != usual):
            continue
        # Columns called 0, 1, 2, ..., as pandas calls them, could be a state's numbers too.
        if not _counts_up(found) or "." in "".join(row.cells[-len(found) :]):
            return row.line - 1
        if shape:
            names = [cell for cell in row.cells[1:] if not _TOTAL.fullmatch(cell)]
            width = len(names) + (_number(row.cells[0]) is not None)
            is_spare = len(sample) - index == (shape.rows or width) + 1
            return row.line if is_spare else row.line - 1
        is_under_header = index and filled == len(sample[index - 1].cells) and usual == len(found)
        if is_under_header or row.cells == ["1"]:
            return row.line - 1
        has_fractions = any(x % 1 for later in sample[index:] for x in later.numbers())
        require(
            has_fractions or len(found) < len(row.cells),
            f"Line {row.line} of {path} could be column names or a state's features. Add --header_lines {row.line} "
            f"for names, or --header_lines {row.line - 1} for features.",
        )
        return row.line
    return sample[-1].line if sample else 0


def _columns(
    names: list[str], body: list[_Row], skipped: Sequence[str], shape: Shape | None, path: Path
) -> tuple[list[int], dict[int, str]]:
    """The columns of the numbers, from 0, and why each other is left out."""
    width = max(len(row.cells) for row in body)
    table = [[row.cell(column) for row in body[:_SAMPLE_ROWS]] for column in range(width)]
    filled = [c for c, cells in enumerate(table) if 2 * sum(map(bool, cells)) >= len(cells)]
    require(filled, f"The rows of {path} do not line up as a table.")
    values = {c: np.array([_number(cell) for cell in table[c]], float) for c in filled}
    whole = [c for c in filled if all(value.is_integer() for value in values[c])]
    # With one stride, such as 0, 1, 2 or 250, 500, 750.
    counters = [c for c in whole if len(set(np.diff(values[c]))) == 1 and np.ptp(values[c])]
    if 0 in counters and len(names) == filled[-1] > 0:  # R gives its row names no name
        names = ["", *names]
    names = names if len(names) > filled[-1] else []
    positions = {name: c for c, name in enumerate(names)} | {f"{c + 1}": c for c in range(width)}
    for choice in skipped:
        require(choice in positions, f"{path} has no column {choice}.{suggest(choice, names)}")
    left_out = {positions[choice]: "skipped" for choice in skipped}
    left_out |= {
        c: "empty" for c, name in enumerate(names) if name and not any(r.cell(c) for r in body)
    }
    is_square = shape is not None and shape.rows is None
    # The names of a square table's columns are those of its states, if it has none to spare.
    kinds = [] if is_square and len(filled) == len(body) else names
    for c in filled:
        are_labels = all(map(_WORD.match, filter(None, table[c]))) or (shape and c == filled[0])
        if are_labels and len(body) > 1 and all(_number(cell) is None for cell in table[c]):
            left_out.setdefault(c, "text")
        elif kinds and (not any(kinds[: c + 1]) or (c in whole and _INDEX.fullmatch(kinds[c]))):
            left_out.setdefault(c, "an index")
        elif kinds and _TOTAL.fullmatch(kinds[c]):
            left_out.setdefault(c, "a total")
    columns = [c for c in filled if c not in left_out]
    require(columns, f"No column of numbers is left in {path}.")
    has_spare = shape and len(columns) == (len(body) + 1 if is_square else 2 * shape.is_vector)
    if has_spare and _counts_up(values[columns[0]].tolist()):
        left_out[columns.pop(0)] = "an index"

    for c in columns if len(columns) > 1 and not is_square else ():
        where, name = f"Column {c + 1} of {path}", names[c] if names else ""
        fix = "If it is no feature, " + ("remove it" if shape else f"add --skip_columns {c + 1}")
        if _SUMMARY.fullmatch(name) or _INDEX.fullmatch(name):
            raise UserError(f"{where} is called {name!r}. {fix}. If it is one, rename it.")
        # In a chain's features, such as 1, s and s^2, only the first column is suspect.
        if c in counters and len(body) > 3 and not (shape and c > columns[0]):
            raise UserError(f"{where} counts the rows. {fix}. If it is one, use .npy.")
    across = [names[c] for c in columns if names]
    for down in ([row.cell(c) for row in body] for c in left_out):
        if across != down and sorted(across) == sorted(down):
            raise UserError(f"The columns of {path} are in another order than its rows. Sort both.")
    return columns, dict(sorted(left_out.items()))


def _values(
    rows: Iterable[_Row], columns: list[int], left_out: dict[int, str], path: Path
) -> Iterator[np.ndarray]:
    """Each row's numbers [k]."""
    marks, has_decimal_comma = set(), False
    fix = "Use one decimal mark, and no mark for thousands."
    for row in rows:
        cells, where = [row.cell(column) for column in columns], f"Line {row.line} of {path}"
        text = " ".join(cells)
        marks |= {mark for mark in ".," if mark in text}
        if "," in text and not has_decimal_comma:
            has_decimal_comma = any("," in x and not _THOUSANDS.fullmatch(x) for x in cells)
        if len(marks) == 2 or re.search(r" 0\d\d(?!\d)", text):  # `1,000`, split at its comma
            raise UserError(f"{where} has a mark for thousands, or mixed decimal commas. {fix}")
        filled = sum(map(bool, row.cells)) - sum(bool(row.cell(column)) for column in left_out)
        if len(row.cells) <= columns[-1] or filled != sum(map(bool, cells)):
            raise UserError(f"{where} does not line up: {filled} columns, not {len(cells)}.")
        for column, why in left_out.items():
            if why != "skipped" and _TOTAL.fullmatch(row.cell(column)):
                raise UserError(f"{where} is labelled {row.cell(column)!r}. Remove or rename it.")
        try:
            values = np.array(cells, np.float64)
        except ValueError:  # slower, for the other spellings
            values = np.array([_number(cell) for cell in cells], np.float64)  # None becomes NaN
        if not np.isfinite(values).all():
            column = columns[np.isfinite(values).argmin()]
            found = repr(row.cell(column)[:40]) if row.cell(column) else "no value"
            raise UserError(f"{where} has {found} in column {column + 1}, where a number belongs.")
        yield values
    if "," in marks and not has_decimal_comma:
        raise UserError(f"The commas in {path} could mark decimals or thousands. {fix}")


def _refusing_bare_summaries(rows: Iterable[np.ndarray], path: Path) -> Iterator[np.ndarray]:
    """Passes `rows` on, and then checks that none of the last three is the sum or mean of those above it."""
    total, count, tail = np.zeros(1), 0, collections.deque[np.ndarray](maxlen=8)
    for row in rows:
        total, count = total + row, count + 1
        tail.append(row)
        yield row
    for back, row in enumerate(list(tail)[::-1][:3], 1):
        total, above = total - row, count - back
        for name, summary in (("sum", total), ("mean", total / above)) if above > 2 else ():
            # Nearer than the other rows, since in collapsed features every row is near the mean.
            near = min(np.abs(row).max(), np.median(np.abs(np.stack(tail) - summary).max(axis=1)))
            require(
                np.abs(row - summary).max() >= 1e-3 * near,
                f"Row {above + 1:,} of the {count:,} in {path} is the {name} of those above it. Remove it or, if it "
                "is a state, move it to the top.",
            )
