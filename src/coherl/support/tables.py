"""Numbers in CSV and its relatives, as people and spreadsheets save them, with a state to a row.

The csv module splits the file. This finds the numbers in it: what is plainly no state or no feature
is left out, and what could be either is refused.
"""

import codecs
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
_TAIL_ROWS = 8  # those that are checked for an unlabelled sum or mean
_SKIPPED = "skipped"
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

    def summary_label(self) -> str | None:
        labels = itertools.islice(filter(None, self.cells), 2)  # an index may stand before it
        return next(filter(_SUMMARY.fullmatch, labels), None)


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
        below = (row for row in rows if row.line > (header_lines or 0))
        sample = list(itertools.islice(rows, None if shape else _SAMPLE_ROWS))
        if header_lines is None:
            start = _first_numbers(sample, shape, path)
        else:
            start = sum(row.line <= header_lines for row in sample)
        body = sample[start:] or list(itertools.islice(below, _SAMPLE_ROWS))
        require(body, f"{path} has no rows of numbers. Give CSV or .npy, with a state to a row.")
        header = sample[start - 1].cells if start else []
        columns, left_out = _columns(header, body, skip_columns, shape, path)
        if left_out or not shape:
            without = "".join(f", without column {c + 1} ({why})" for c, why in left_out.items())
            log.info(
                f"Reading {len(columns):,} columns of {path} from line {body[0].line}{without}."
            )

        states = _with_one_decimal_mark(itertools.chain(body, below), columns, path)
        total, count, tail = np.zeros(len(columns)), 0, np.empty((0, len(columns)))
        while batch := list(itertools.islice(states, _SAMPLE_ROWS)):
            values = np.stack([_values(row, columns, left_out, path) for row in batch])
            total, count = total + values.sum(axis=0), count + len(values)
            tail = np.concatenate([tail, values])[-_TAIL_ROWS:]
            yield values
        if not shape:  # which would show a row too many
            _refuse_bare_summaries(tail, total, count, path)


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """A text file, gzipped if it is named so. Only labels hold letters that a code page would spell otherwise."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as raw:
            start = raw.read(4096)
        is_wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        require(is_wide or b"\0" not in start, f"{path} is not text. Save it as CSV or .npy.")
        with opener(
            path, "rt", encoding="utf-16" if is_wide else "utf-8-sig", errors="replace"
        ) as file:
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
        log.warning(
            f"left out rows of empty cells in {path}: {len(empty):,}, from line {empty[0]} on."
        )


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
    held: dict[str, _Row] = {}
    state_labels, states = set[str](), 0
    for row in rows:
        has_numbers = any(_number(cell) is not None for cell in row.cells)
        label = has_numbers and row.summary_label()
        if label and label not in held and label not in state_labels:
            held[label] = row
            continue
        yield from (*held.values(), row)
        states += len(held) + has_numbers
        state_labels.update(held)
        held.clear()
    for label, row in held.items():
        # A last row called "max" is a state if the table would be too short without it.
        if shape and states < (shape.rows or len(row.numbers())) and not _TOTAL.fullmatch(label):
            states += 1
            yield row
        else:
            log.warning(
                f"left out line {row.line} of {path}, labelled {label!r}. If it is a state, rename it."
            )


def _first_numbers(sample: list[_Row], shape: Shape | None, path: Path) -> int:
    """The index of the first row that is neither a title nor the header."""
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
            return index
        if shape:
            names = [cell for cell in row.cells[1:] if not _TOTAL.fullmatch(cell)]
            width = len(names) + (_number(row.cells[0]) is not None)
            return index + (len(sample) - index == (shape.rows or width) + 1)
        if row.cells == ["1"] or (
            index and filled == len(sample[index - 1].cells) and usual == len(found)
        ):
            return index  # a state under its header
        require(
            len(found) < len(row.cells)
            or any(x % 1 for later in sample[index:] for x in later.numbers()),
            f"Line {row.line} of {path} counts up from {found[0]:g}, so it could be column names or a state's "
            f"features. Add --header_lines {row.line} for names, or --header_lines {row.line - 1} for features.",
        )
        return index + 1
    return len(sample)


def _columns(
    names: list[str], body: list[_Row], skipped: Sequence[str], shape: Shape | None, path: Path
) -> tuple[list[int], dict[int, str]]:
    """The columns of the numbers, from 0, and why each other is left out."""
    width = max(len(row.cells) for row in body)
    table = [[row.cell(column) for row in body[:_SAMPLE_ROWS]] for column in range(width)]
    filled = {c: cells for c, cells in enumerate(table) if 2 * sum(map(bool, cells)) >= len(cells)}
    require(filled, f"The rows of {path} do not line up as a table.")
    counters = [column for column, cells in filled.items() if _is_counter(cells)]
    if 0 in counters and len(names) == max(filled) > 0:  # R gives its row names no name
        names = ["", *names]
    names = names if len(names) > max(filled) else []
    left_out = {_position(choice, names, width, path): _SKIPPED for choice in skipped}
    left_out |= {
        c: "empty" for c, name in enumerate(names) if name and not any(r.cell(c) for r in body)
    }
    is_square = shape is not None and shape.rows is None
    # The names of a square table's columns are those of its states, if it has none to spare.
    kinds = names if names and not (is_square and len(filled) == len(body)) else None
    for column, cells in filled.items():
        values = [_number(cell) for cell in cells]
        are_labels = all(map(_WORD.match, filter(None, cells))) or (shape and column == min(filled))
        is_whole = all(value is not None and value.is_integer() for value in values)
        if set(values) == {None} and are_labels and len(body) > 1:
            left_out.setdefault(column, "text")
        elif kinds and (
            not any(kinds[: column + 1]) or (is_whole and _INDEX.fullmatch(kinds[column]))
        ):
            left_out.setdefault(column, "an index")
        elif kinds and _TOTAL.fullmatch(kinds[column]):
            left_out.setdefault(column, "a total")
    columns = [column for column in filled if column not in left_out]
    require(columns, f"No column of numbers is left in {path}.")
    if shape and len(columns) > 1 and _counts_up([_number(cell) for cell in table[columns[0]]]):
        is_spare = len(columns) == (len(body) + 1 if is_square else 2 * shape.is_vector)
        if is_spare or (names and names[columns[0]].lower() == "s"):
            left_out[columns.pop(0)] = "an index"

    for column in columns if len(columns) > 1 and not is_square else ():
        where, name = f"Column {column + 1} of {path}", names[column] if names else ""
        fix = "If it is no feature, " + (
            "remove it" if shape else f"add --skip_columns {column + 1}"
        )
        require(
            not (_SUMMARY.fullmatch(name) or _INDEX.fullmatch(name)),
            f"{where} is called {name!r}. {fix}. If it is one, rename it.",
        )
        # In a chain's features, such as 1, s and s^2, only the first column is suspect.
        require(
            column not in counters or len(body) < 4 or (shape and column > columns[0]),
            f"{where} counts the rows. {fix}. If it is one, save the table as .npy.",
        )
    across = [names[column] for column in columns if names]
    for down in ([row.cell(column) for row in body] for column in left_out):
        require(
            across == down or sorted(across) != sorted(down),
            f"The columns of {path} name the states in another order than its rows. Put both in one order.",
        )
    return columns, dict(sorted(left_out.items()))


def _is_counter(cells: list[str]) -> bool:
    """Whether these are whole numbers with one stride, such as 0, 1, 2 or 250, 500, 750."""
    values = np.array([_number(cell) for cell in cells], float)
    strides = set(np.diff(values).tolist())
    return len(strides) == 1 and strides != {0} and all(value.is_integer() for value in values)


def _position(choice: str, names: list[str], width: int, path: Path) -> int:
    if choice.isdecimal():  # a position, even where the header names the columns by numbers
        require(
            1 <= int(choice) <= width,
            f"{path} has no column {choice}: they count from 1 to {width}.",
        )
        return int(choice) - 1
    require(choice in names, f"{path} has no column named {choice!r}.{suggest(choice, names)}")
    return names.index(choice)


def _with_one_decimal_mark(rows: Iterable[_Row], columns: list[int], path: Path) -> Iterator[_Row]:
    first_lines: dict[str, int] = {}  # on which a number has a point, and a comma
    may_be_thousands = True
    for row in rows:
        text = " ".join(map(row.cell, columns))
        first_lines = {mark: row.line for mark in ".," if mark in text} | first_lines
        if "," in text:
            may_be_thousands &= all(_THOUSANDS.fullmatch(x) for x in text.split() if "," in x)
        # What is left of `1,000` once it has been split at the comma.
        if len(first_lines) == 2 or re.search(r" 0\d\d(?!\d)", text):
            raise UserError(
                f"By line {row.line}, {path} has a mark for thousands, or both a decimal comma and a point. Use one "
                "decimal mark, and no mark for thousands."
            )
        yield row
    require(
        "," not in first_lines or not may_be_thousands,
        f"The commas from line {first_lines.get(',')} of {path} on could mark decimals or thousands. Save the "
        "numbers with a decimal point, and no mark for thousands.",
    )


def _values(row: _Row, columns: list[int], left_out: dict[int, str], path: Path) -> np.ndarray:
    cells = [row.cell(column) for column in columns]
    filled = sum(map(bool, row.cells)) - sum(bool(row.cell(column)) for column in left_out)
    require(
        len(row.cells) > columns[-1] and filled == sum(map(bool, cells)),
        f"Line {row.line} of {path} does not line up with the table: it fills {filled} columns, not {len(columns)}. "
        "Correct or remove it.",
    )
    try:
        values = np.array(cells, np.float64)
    except ValueError:  # slower, for the other spellings
        values = np.array([_number(cell) for cell in cells], np.float64)  # None becomes NaN
    if not np.isfinite(values).all():
        column = columns[np.isfinite(values).argmin()]
        found = repr(row.cell(column)[:40]) if row.cell(column) else "no value"
        raise UserError(
            f"Line {row.line} of {path} has {found} in column {column + 1}, where a finite number belongs. Correct "
            "it, or leave out its row or column."
        )
    for column, why in left_out.items():
        require(
            why == _SKIPPED or not _TOTAL.fullmatch(row.cell(column)),
            f"Line {row.line} of {path} is labelled {row.cell(column)!r}. Remove it or, if it is a state, rename it "
            f"or add --skip_columns {column + 1}.",
        )
    return values


def _refuse_bare_summaries(tail: np.ndarray, total: np.ndarray, count: int, path: Path) -> None:
    """`tail` [T, k] holds the last of `count` rows, which sum to `total` [k]."""
    for back, row in enumerate(tail[::-1][:3], 1):
        total, above = total - row, count - back
        for name, summary in (("sum", total), ("mean", total / above)) if above > 2 else ():
            # Nearer than the other rows, since in collapsed features every row is near the mean.
            near = min(np.abs(row).max(), np.median(np.abs(tail - summary).max(axis=1)))
            require(
                np.abs(row - summary).max() >= 1e-3 * near,
                f"Row {above + 1:,} of the {count:,} in {path} is the {name} of those above it. Remove it or, if it "
                "is a state, move it to the top.",
            )
