"""Numbers in CSV and its relatives, as people and spreadsheets save them. What is left out or in doubt is said."""

import contextlib
import csv
import gzip
import itertools
import re
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import charset_normalizer
import numpy as np

from coherl.errors import UserError, require, suggest
from coherl.support import progress

MAX_LINE_CHARACTERS = 10_000_000
# Only labels hold letters that other code pages would spell differently.
_ENCODINGS = ["utf_8", "utf_16", "latin_1"]
_DELIMITERS = "\t;|, "  # a tie goes to the first: "1,5;2,5" is two numbers
_SAMPLE_ROWS = 200  # the layout is settled on these, and every later row must follow it
_BATCH_CELLS = 1 << 16
# A comment, but not a spreadsheet's error, such as #DIV/0!.
_COMMENT = re.compile(r"\s*(```|#(?!N/A|[A-Z/0]+[!?]))")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_WORD = re.compile(r"(?i)(?!(n/?a|null|none)$)[./]*[^\W\d]")  # or a path, but not a missing number
_INDEX_NAME = re.compile(r"(?i)|unnamed: \d+|index|idx|id|row")
_TOTAL = re.compile(
    r"(?i)(?:grand |sub|row |column )?(total[es]?|sum|summe|somme|gesamt\w*)(?:[: ].*)?"
)
_STATISTIC = re.compile(
    r"(?i)(mean|average|avg|median|std|stdev|sd|variance|min|max|count|all|mittelwert|moyenne):?"
)
_SPELLINGS = str.maketrans(
    {",": ".", "\N{FULLWIDTH FULL STOP}": ".", "\N{MINUS SIGN}": "-", '"': None}
)


class Shape(NamedTuple):
    """What a caller expects of a table. It tells names of rows and columns from numbers, in place of flags."""

    rows: int | None  # None for a square matrix
    is_vector: bool = False  # then `0,5` alone on its line is a half


class _Row(NamedTuple):
    line: int  # from 1
    cells: list[str]  # up to the last that is not empty

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def numbers(self) -> list[str]:
        return [cell for cell in self.cells if _number(cell) is not None]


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
        lines = _lines(file, path)
        first = list(itertools.islice(lines, min(_SAMPLE_ROWS + (header_lines or 0), sys.maxsize)))
        delimiter = _delimiter([text for _, text in first], shape)
        rows = _rows(itertools.chain(first, lines), delimiter)
        if shape is None:
            rows = _without_summaries(rows, path)
            sample = list(itertools.islice(rows, len(first)))
        else:
            sample = _states_only(list(rows), shape, path)
        if header_lines is None:
            start = _first_numbers(sample, shape, path)
        else:
            start = sum(row.line <= header_lines for row in sample)
        header, body = sample[start - 1].cells if start else [], sample[start:]
        require(body, f"{path} has no rows of numbers. Give CSV or .npy, with a state to a row.")
        parser = _parser(path, header, body, skip_columns, shape)
        parsed = map(parser.parse, itertools.chain(body, rows))
        while batch := list(itertools.islice(parsed, _BATCH_CELLS // len(parser.columns) + 1)):
            yield np.stack(batch)
        parser.say_doubts(delimiter)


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


def _lines(file: IO[str], path: Path) -> Iterator[tuple[int, str]]:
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


def _number(cell: str) -> float | None:
    """
    >>> [_number(cell) for cell in ("0,25", "1/4", "25%", "2.5e-1", "True", "a quarter")]
    [0.25, 0.25, 0.25, 0.25, 1.0, None]
    """
    text = (
        cell.replace(",", ".") if cell.isascii() and '"' not in cell else cell.translate(_SPELLINGS)
    )
    try:
        if "/" in text:
            numerator, denominator = text.split("/")
            return float(numerator) / float(denominator)
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except (ValueError, ZeroDivisionError):
        return {"true": 1.0, "false": 0.0}.get(text.lower())


def _counts_up(cells: list[str]) -> bool:
    return any(
        all(cell == str(number) for number, cell in enumerate(cells, start)) for start in (0, 1)
    )


def _delimiter(lines: list[str], shape: Shape | None) -> str:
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
        is_number = [_number(cell) is not None for cells in rows for cell in cells if cell]
        return float(np.mean(is_number)) if 2 * len(is_number) > len(tail) else 0.0

    best = max(_DELIMITERS, key=numeric_share)
    return " " if best == "," and shape and _has_decimal_commas(lines, shape) else best


def _has_decimal_commas(lines: list[str], shape: Shape) -> bool:
    """Whether lines such as `0,5` are a column of numbers."""
    numbers = [text for text in lines if re.match(r"\s*[-+\d]", text)]
    has_row_names = _counts_up([text.partition(",")[0].strip() for text in numbers])
    could_be = len(lines) > 1 and all(
        ", " not in text and _number(text.split()[-1]) is not None for text in numbers
    )
    return could_be and ("," not in lines[-1] or (shape.is_vector and not has_row_names))


def _rows(lines: Iterable[tuple[int, str]], delimiter: str) -> Iterator[_Row]:
    has_numbers, empty_rows, first_empty = False, 0, 0
    for line, text in lines:
        if text.strip(' \t\n\xa0,;|"') and (cells := _split(text, delimiter)):
            row = _Row(line, cells)
            has_numbers = has_numbers or bool(row.numbers())
            yield row
        elif has_numbers:  # pandas writes a row of NaN so
            empty_rows, first_empty = empty_rows + 1, first_empty or line
    if empty_rows:
        progress.say(
            f"Warning: left out rows of empty cells: {empty_rows:,}, the first on line {first_empty}."
        )


def _summary_word(row: _Row) -> str | None:
    """The word, such as "total", that labels a row of numbers as a summary of the others."""
    for cell in itertools.islice(filter(None, row.cells), 2):  # an index may stand before the label
        match = _TOTAL.fullmatch(cell) or _STATISTIC.fullmatch(cell)
        if match and row.numbers():
            return match[1].lower()
    return None


def _without_summaries(rows: Iterable[_Row], path: Path) -> Iterator[_Row]:
    """Leaves out the summaries that end a table. Further up, or when it recurs, such a word may well name a state."""
    held: dict[str, _Row] = {}
    state_names: set[str] = set()
    for row in rows:
        word = _summary_word(row)
        if word and word not in held and word not in state_names:
            held[word] = row
            continue
        for name, kept in held.items():
            progress.say(
                f"Warning: line {kept.line} of {path} is labelled {name!r}. If it is no state, remove it."
            )
            yield kept
        state_names.update(held)
        held.clear()
        yield row
    for name, row in held.items():
        progress.say(
            f"Warning: left out line {row.line} of {path}, labelled {name!r}. If it is a state, rename it."
        )


def _states_only(rows: list[_Row], shape: Shape, path: Path) -> list[_Row]:
    """A last row called "max", say, is a state if the table would be too short without it."""
    word = _summary_word(rows[-1]) if rows else None
    if not word:
        return rows
    is_needed = sum(bool(row.numbers()) for row in rows) <= (shape.rows or len(rows[-1].numbers()))
    return (
        rows if is_needed and not _TOTAL.fullmatch(word) else list(_without_summaries(rows, path))
    )


def _first_numbers(sample: list[_Row], shape: Shape | None, path: Path) -> int:
    """The index of the first row that is neither a title nor the header."""
    usual = int(np.median([len(row.numbers()) for row in sample[len(sample) // 2 :][:20]] or [0]))
    for index, row in enumerate(sample):
        found, filled = row.numbers(), sum(map(bool, row.cells))
        # A row with one bad cell is data, to be refused. Skipping it as a header would hide the fault.
        has_few_numbers = len(found) < filled and 2 * len(found) < usual
        is_sentence = 2 * len(found) < filled and len(row.cells) != len(sample[-1].cells)
        if not found or has_few_numbers or (is_sentence and (shape or len(found) != usual)):
            continue
        if not _counts_up(found):
            return index
        # Columns called 0, 1, 2, ..., as pandas calls them, could be a state's numbers too.
        if shape:
            names = [
                cell
                for cell in row.cells[row.cells.index(found[0]) :]
                if not _TOTAL.fullmatch(cell)
            ]
            if len(sample) - index != (shape.rows or len(names)) + 1:
                return index
            if found == row.cells:
                progress.say(f"{path} has a line too many: reading line {row.line} as its header.")
        elif row.cells == ["1"]:
            return index
        elif index > 0 and usual == len(found) < filled == len(sample[index - 1].cells):
            return index  # a labelled state under its header
        elif len(found) == len(row.cells):
            later = (cell for other in sample[index + 1 :] for cell in other.numbers())
            require(
                not all(cell.lstrip("-").isdecimal() for cell in later),
                f"Line {row.line} of {path} counts up from {found[0]}, so it could be column names or a state's "
                f"features. Add --header_lines {row.line} for names, or --header_lines {row.line - 1} for features.",
            )
        return index + 1
    return len(sample)


def _parser(
    path: Path,
    header: list[str],
    body: list[_Row],
    skip_columns: Sequence[str],
    shape: Shape | None,
) -> "_Parser":
    """Settles which columns hold the numbers, and says which do not."""
    sample = body[:_SAMPLE_ROWS]
    cells = [
        [row.cell(column) for row in sample]
        for column in range(max(len(row.cells) for row in sample))
    ]
    known = [
        column for column, values in enumerate(cells) if 2 * sum(map(bool, values)) >= len(values)
    ]
    require(known, f"The rows of {path} do not line up as a table.")
    first, width = known[0], known[-1] + 1
    counts_rows = len(body) > 1 and _counts_up([row.cell(first) for row in body])
    is_square = shape is not None and shape.rows is None
    if (
        len(header) == width - 1 > first
        and header[first]
        and counts_rows
        and (shape or len(body) > 2)
    ):
        header = ["", *header]  # R's write.table has no name above its row names
    names = header if len(header) >= width else []

    chosen = {_column(path, choice, names, width) for choice in skip_columns}
    reasons = {column: "empty" for column, name in enumerate(names) if name and column not in known}
    for column in known[:-1]:  # saving what pandas has read adds a second index
        if column not in chosen:
            if not (names and _INDEX_NAME.fullmatch(names[column])) or (
                is_square and len(known) == len(body)
            ):
                break
            reasons[column] = "an index"
    for column in known:
        is_text = all(cell and _number(cell) is None for cell in cells[column])
        are_words = len(body) > 1 and all(map(_WORD.match, cells[column]))
        if is_text and (are_words or (shape and column == first)):
            reasons.setdefault(column, "text")
    if is_square and names and _TOTAL.fullmatch(names[known[-1]]):
        reasons[known[-1]] = "a total"
    if shape and counts_rows and len(known) > 1:
        spare = len(set(known) - set(reasons)) - (1 if shape.is_vector else len(body))
        is_named = bool(names) and names[first].lower() in ("s", "state", "from")
        if spare == 1 if is_square or shape.is_vector else is_named:
            reasons[first] = "an index"
    columns = [column for column in known if column not in chosen and column not in reasons]
    require(columns, f"No column of numbers is left in {path}.")

    for labels in reasons if shape and names else ():
        across, down = [names[column] for column in columns], [row.cell(labels) for row in body]
        require(
            across == down or sorted(across) != sorted(down),
            f"The columns of {path} name the states in another order than its rows. Put both in one order.",
        )
    if reasons or not shape:
        without = "".join(
            f", without column {column + 1} ({reasons[column]})" for column in sorted(reasons)
        )
        progress.say(
            f"Reading {len(columns):,} columns from line {body[0].line} of {path} on{without}."
        )
    parser = _Parser(path, columns, set(known) | chosen, has_flags=shape is None)
    if counts_rows and len(body) > 2 and len(columns) > 1 and first in columns:
        progress.say(f"Warning: column {first + 1} counts the rows. {parser.how_to_skip(first)}")
    for column in columns if names and len(columns) > 1 and not is_square else ():
        if _TOTAL.fullmatch(names[column]) or _STATISTIC.fullmatch(names[column]):
            progress.say(
                f"Warning: column {column + 1} of {path} is {names[column]!r}. {parser.how_to_skip(column)}"
            )
    return parser


def _column(path: Path, choice: str, names: list[str], width: int) -> int:
    if choice.isdecimal():  # a position, even where the header names the columns by numbers
        width = max(width, len(names))
        require(
            1 <= int(choice) <= width,
            f"{path} has no column {choice}: they count from 1 to {width}.",
        )
        return int(choice) - 1
    require(choice in names, f"{path} has no column named {choice!r}.{suggest(choice, names)}")
    return names.index(choice)


@dataclass
class _Parser:
    """Turns rows into numbers, and keeps track of what only the whole table can show."""

    path: Path
    columns: list[int]  # that hold the numbers
    known: set[int]  # those, and the ones left out
    has_flags: bool  # whether the user can give --header_lines and --skip_columns
    point_line: int = 0  # the first with a point in a number
    comma_line: int = 0
    may_be_thousands: bool = True  # every comma so far
    rows: int = 0
    last: np.ndarray | float = 0.0
    sum_above_last: np.ndarray | float = 0.0

    def how_to_skip(self, column: int) -> str:
        fix = f"add --skip_columns {column + 1}" if self.has_flags else "remove it"
        return f"If the column does not belong, {fix}."

    def parse(self, row: _Row) -> np.ndarray:
        line, cells = row
        if len(cells) <= self.columns[-1] or any(
            cells[column] for column in set(range(len(cells))) - self.known
        ):
            other_fix = ", or see --header_lines" if self.has_flags else ""
            raise UserError(
                f"Line {line} of {self.path} does not line up with the table: it fills {sum(map(bool, cells))} "
                f"columns, not {len(self.known)}. Mend or remove it{other_fix}."
            )
        chosen = [cells[column] for column in self.columns]
        try:
            values = np.array(chosen, np.float64)
        except ValueError:  # slower, for the other spellings
            values = np.array([_number(cell) for cell in chosen], np.float64)  # None becomes NaN
        if not np.isfinite(values).all():
            raise self._bad_cell(row, self.columns[np.isfinite(values).argmin()])
        self._check_marks(line, chosen)
        with np.errstate(over="ignore"):
            self.rows, self.sum_above_last, self.last = (
                self.rows + 1,
                self.sum_above_last + self.last,
                values,
            )
        return values

    def _bad_cell(self, row: _Row, column: int) -> UserError:
        cell = row.cells[column]
        place = f"Line {row.line} of {self.path} has {repr(cell[:40]) if cell else 'no value'} in column {column + 1}"
        if cell and _number(cell) is None:
            return UserError(f"{place}, which is not a number. Mend it. {self.how_to_skip(column)}")
        return UserError(f"{place}, where a finite number belongs. Mend or remove the row.")

    def _check_marks(self, line: int, cells: list[str]) -> None:
        joined = "".join(cells)
        if "." in joined:
            self.point_line = self.point_line or line
        if "," in joined:
            self.comma_line = self.comma_line or line
            self.may_be_thousands &= all(
                _THOUSANDS.fullmatch(cell) for cell in cells if "," in cell
            )
        if self.point_line and self.comma_line:
            raise UserError(
                f"{self.path} has a decimal comma on line {self.comma_line} and a point on line {self.point_line}. "
                "Use one decimal mark, and no mark for thousands."
            )

    def say_doubts(self, delimiter: str) -> None:
        if self.comma_line and self.may_be_thousands:
            doubt = f"The commas from line {self.comma_line} of {self.path} on could mark decimals or thousands."
            # Spreadsheets write semicolons where the comma is decimal. The theory has always read it as decimal.
            require(
                delimiter == ";" or not self.has_flags,
                f"{doubt} Save the numbers with a decimal point.",
            )
            progress.say(f"Warning: {doubt} Reading them as decimals.")
        # An expected shape would show a row too many.
        if self.has_flags and self.rows > 3 and np.any(self.last):
            for name, summary in (
                ("sum", self.sum_above_last),
                ("mean", self.sum_above_last / (self.rows - 1)),
            ):
                if np.abs(self.last - summary).max() <= 1e-3 * np.abs(self.last).max():
                    progress.say(
                        f"Warning: the last row of {self.path} is the {name} of the others. Is it a state?"
                    )
