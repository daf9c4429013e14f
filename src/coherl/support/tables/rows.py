"""Which rows of a table are states, and not its title, its header or the summaries under it."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from coherl.errors import require
from coherl.support.messages import log
from coherl.support.tables.cells import Row, Shape, counts_up

TOTAL = re.compile(
    r"(?i)(?:grand |sub|row |column )?(total[es]?|sum|summe|somme|gesamt\w*)(?:[: ].*)?"
)
STATISTIC = re.compile(
    r"(?i)(mean|average|avg|median|std|stdev|sd|variance|min|max|count|all|mittelwert|moyenne):?"
)


def _summary_word(row: Row) -> str | None:
    """The word, such as "total", that labels a row of numbers as a summary of the others."""
    for cell in itertools.islice(filter(None, row.cells), 2):  # an index may stand before the label
        match = TOTAL.fullmatch(cell) or STATISTIC.fullmatch(cell)
        if match and row.numbers():
            return match[1].lower()
    return None


def without_summaries(rows: Iterable[Row], path: Path) -> Iterator[Row]:
    """Leaves out the summaries that end a table. Further up, or when it recurs, such a word may well name a state."""
    held: dict[str, Row] = {}
    state_names: set[str] = set()
    for row in rows:
        word = _summary_word(row)
        if word and word not in held and word not in state_names:
            held[word] = row
            continue
        for name, kept in held.items():
            log.warning(
                f"line {kept.line} of {path} is labelled {name!r}. If it is no state, remove it."
            )
            yield kept
        state_names.update(held)
        held.clear()
        yield row
    for name, row in held.items():
        log.warning(
            f"left out line {row.line} of {path}, labelled {name!r}. If it is a state, rename it."
        )


def states_only(rows: list[Row], shape: Shape, path: Path) -> list[Row]:
    """A last row called "max", say, is a state if the table would be too short without it."""
    word = _summary_word(rows[-1]) if rows else None
    if not word:
        return rows
    is_needed = sum(bool(row.numbers()) for row in rows) <= (shape.rows or len(rows[-1].numbers()))
    if is_needed and not TOTAL.fullmatch(word):
        return rows
    return list(without_summaries(rows, path))


def first_numbers(sample: list[Row], shape: Shape | None, path: Path) -> int:
    """The index of the first row that is neither a title nor the header."""
    usual = int(np.median([len(row.numbers()) for row in sample[len(sample) // 2 :][:20]] or [0]))
    for index, row in enumerate(sample):
        found, filled = row.numbers(), sum(map(bool, row.cells))
        # A row with one bad cell is data, to be refused. Skipping it as a header would hide the fault.
        has_few_numbers = len(found) < filled and 2 * len(found) < usual
        is_sentence = 2 * len(found) < filled and len(row.cells) != len(sample[-1].cells)
        if not found or has_few_numbers or (is_sentence and (shape or len(found) != usual)):
            continue
        if not counts_up(found):
            return index
        # Columns called 0, 1, 2, ..., as pandas calls them, could be a state's numbers too.
        if shape:
            names = [
                cell for cell in row.cells[row.cells.index(found[0]) :] if not TOTAL.fullmatch(cell)
            ]
            if len(sample) - index != (shape.rows or len(names)) + 1:
                return index
            if found == row.cells:
                log.info(f"{path} has a line too many: reading line {row.line} as its header.")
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
