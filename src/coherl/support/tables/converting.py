"""From rows of cells to numbers. A bad cell is refused by its line and column."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from coherl.errors import UserError, require
from coherl.support.messages import log
from coherl.support.tables.cells import Row, to_number

_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


@dataclass
class Converter:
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

    def convert(self, row: Row) -> np.ndarray:
        line, cells = row
        has_strays = any(cells[column] for column in set(range(len(cells))) - self.known)
        if len(cells) <= self.columns[-1] or has_strays:
            other_fix = ", or see --header_lines" if self.has_flags else ""
            raise UserError(
                f"Line {line} of {self.path} does not line up with the table: it fills {sum(map(bool, cells))} "
                f"columns, not {len(self.known)}. Mend or remove it{other_fix}."
            )
        chosen = [cells[column] for column in self.columns]
        try:
            values = np.array(chosen, np.float64)
        except ValueError:  # slower, for the other spellings
            values = np.array([to_number(cell) for cell in chosen], np.float64)  # None becomes NaN
        if not np.isfinite(values).all():
            raise self._bad_cell(row, self.columns[np.isfinite(values).argmin()])
        self._check_marks(line, chosen)
        with np.errstate(over="ignore"):
            self.sum_above_last = self.sum_above_last + self.last
        self.rows, self.last = self.rows + 1, values
        return values

    def _bad_cell(self, row: Row, column: int) -> UserError:
        cell = row.cells[column]
        found = repr(cell[:40]) if cell else "no value"
        place = f"Line {row.line} of {self.path} has {found} in column {column + 1}"
        if cell and to_number(cell) is None:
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
            log.warning(f"{doubt} Reading them as decimals.")
        # An expected shape would show a row too many.
        if self.has_flags and self.rows > 3 and np.any(self.last):
            summaries = {"sum": self.sum_above_last, "mean": self.sum_above_last / (self.rows - 1)}
            for name, summary in summaries.items():
                if np.abs(self.last - summary).max() <= 1e-3 * np.abs(self.last).max():
                    log.warning(
                        f"the last row of {self.path} is the {name} of the others. Is it a state?"
                    )
