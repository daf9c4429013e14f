"""Which columns of a table hold its numbers, and not an index, labels or a total."""

import re
from collections.abc import Sequence
from pathlib import Path

from coherl.errors import require, suggest
from coherl.support.messages import log
from coherl.support.tables.cells import Row, Shape, counts_up, to_number
from coherl.support.tables.converting import Converter
from coherl.support.tables.rows import STATISTIC, TOTAL

SAMPLE_ROWS = 200  # the layout is settled on these, and every later row must follow it
_WORD = re.compile(r"(?i)(?!(n/?a|null|none)$)[./]*[^\W\d]")  # or a path, but not a missing number
_INDEX_NAME = re.compile(r"(?i)|unnamed: \d+|index|idx|id|row")


class _Layout:
    """What a table's header and first rows show of its columns, which count from 0 here."""

    def __init__(self, path: Path, header: list[str], body: list[Row], shape: Shape | None) -> None:
        self.body, self.shape = body, shape
        self.is_square = shape is not None and shape.rows is None

        sample = body[:SAMPLE_ROWS]
        widest = max(len(row.cells) for row in sample)
        self.cells = [[row.cell(column) for row in sample] for column in range(widest)]
        # The columns that at least half of the rows fill.
        self.filled = [
            column
            for column, cells in enumerate(self.cells)
            if 2 * sum(map(bool, cells)) >= len(cells)
        ]
        require(self.filled, f"The rows of {path} do not line up as a table.")
        self.first, self.width = self.filled[0], self.filled[-1] + 1
        self.counts_rows = len(body) > 1 and counts_up([row.cell(self.first) for row in body])

        # R's write.table has no name above its row names.
        lacks_a_name = len(header) == self.width - 1 > self.first and header[self.first]
        if lacks_a_name and self.counts_rows and (shape or len(body) > 2):
            header = ["", *header]
        self.names = header if len(header) >= self.width else []


def settle(
    path: Path, header: list[str], body: list[Row], skip_columns: Sequence[str], shape: Shape | None
) -> Converter:
    """Settles which columns hold the numbers, and says which do not."""
    layout = _Layout(path, header, body, shape)
    skipped = {_column(path, choice, layout.names, layout.width) for choice in skip_columns}
    reasons = _reasons_to_leave_out(layout, skipped)
    columns = sorted(set(layout.filled) - skipped - reasons.keys())
    require(columns, f"No column of numbers is left in {path}.")

    if shape and layout.names:
        across = [layout.names[column] for column in columns]
        for labels in reasons:
            down = [row.cell(labels) for row in body]
            require(
                across == down or sorted(across) != sorted(down),
                f"The columns of {path} name the states in another order than its rows. Put both in one order.",
            )
    if reasons or not shape:
        without = "".join(
            f", without column {column + 1} ({reasons[column]})" for column in sorted(reasons)
        )
        log.info(
            f"Reading {len(columns):,} columns from line {body[0].line} of {path} on{without}."
        )
    converter = Converter(path, columns, set(layout.filled) | skipped, has_flags=shape is None)
    if len(columns) > 1:
        _warn_of_doubtful_columns(layout, converter)
    return converter


def _reasons_to_leave_out(layout: _Layout, skipped: set[int]) -> dict[int, str]:
    """By column. The user has `skipped` others."""
    names, filled, shape, num_rows = layout.names, layout.filled, layout.shape, len(layout.body)
    reasons = {
        column: "empty" for column, name in enumerate(names) if name and column not in filled
    }

    needs_every_column = layout.is_square and len(filled) == num_rows
    if names and not needs_every_column:
        for column in filled[:-1]:  # saving what pandas has read adds a second index
            if column in skipped:
                continue
            if not _INDEX_NAME.fullmatch(names[column]):
                break
            reasons[column] = "an index"

    for column in filled:
        is_text = all(cell and to_number(cell) is None for cell in layout.cells[column])
        are_words = num_rows > 1 and all(map(_WORD.match, layout.cells[column]))
        if is_text and (are_words or (shape and column == layout.first)):
            reasons.setdefault(column, "text")

    if layout.is_square and names and TOTAL.fullmatch(names[filled[-1]]):
        reasons[filled[-1]] = "a total"

    # A first column that counts the rows is an index if there is one column too many, or if its name says so.
    if shape and layout.counts_rows and len(filled) > 1:
        left = len(set(filled) - reasons.keys())
        if shape.is_vector:
            is_index = left == 2
        elif layout.is_square:
            is_index = left == num_rows + 1
        else:
            is_index = bool(names) and names[layout.first].lower() in ("s", "state", "from")
        if is_index:
            reasons[layout.first] = "an index"
    return reasons


def _warn_of_doubtful_columns(layout: _Layout, converter: Converter) -> None:
    first = layout.first
    if layout.counts_rows and len(layout.body) > 2 and first in converter.columns:
        log.warning(f"column {first + 1} counts the rows. {converter.how_to_skip(first)}")
    if layout.is_square or not layout.names:
        return
    for column in converter.columns:
        name = layout.names[column]
        if TOTAL.fullmatch(name) or STATISTIC.fullmatch(name):
            fix = converter.how_to_skip(column)
            log.warning(f"column {column + 1} of {converter.path} is {name!r}. {fix}")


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
