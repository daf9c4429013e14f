"""Numbers in CSV and its relatives, as people and spreadsheets save them. What is left out or in doubt is said.

`cells` splits the file, `rows` and `columns` find the numbers in it, and `converting` reads them.
"""

import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from coherl.errors import require
from coherl.support.tables import columns
from coherl.support.tables.cells import Shape, find_delimiter, lines_of, open_text, rows_of
from coherl.support.tables.rows import first_numbers, states_only, without_summaries

__all__ = ["Shape", "batches", "open_text", "read"]

_BATCH_CELLS = 1 << 16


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
        lines = lines_of(file, path)
        sample_lines = min(columns.SAMPLE_ROWS + (header_lines or 0), sys.maxsize)
        first = list(itertools.islice(lines, sample_lines))
        delimiter = find_delimiter([text for _, text in first], shape)
        table = rows_of(itertools.chain(first, lines), delimiter)
        if shape is None:
            table = without_summaries(table, path)
            sample = list(itertools.islice(table, len(first)))
        else:
            sample = states_only(list(table), shape, path)

        if header_lines is None:
            start = first_numbers(sample, shape, path)
        else:
            start = sum(row.line <= header_lines for row in sample)
        header = sample[start - 1].cells if start else []
        body = sample[start:]
        require(body, f"{path} has no rows of numbers. Give CSV or .npy, with a state to a row.")

        converter = columns.settle(path, header, body, skip_columns, shape)
        converted = map(converter.convert, itertools.chain(body, table))
        batch_rows = _BATCH_CELLS // len(converter.columns) + 1
        while batch := list(itertools.islice(converted, batch_rows)):
            yield np.stack(batch)
        converter.say_doubts(delimiter)
