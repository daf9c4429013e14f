"""A few states of a large dataset, for the probe, without storing the frames of all the others."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from coherl.data import cache, copying, dataset, steps, store
from coherl.data.dataset import Dataset
from coherl.data.formats.native import Native
from coherl.data.formats.source import Source
from coherl.data.rows import Columns, Rows
from coherl.data.selection import Selection
from coherl.support import progress

Draw = Callable[[np.ndarray, int], np.ndarray]  # (rows, how many) -> the chosen rows, ascending


class Excerpt(NamedTuple):
    dataset: Dataset  # its `record` is that of the whole
    rows: np.ndarray  # only the states and next states of these may be read
    rows_in_whole: np.ndarray


def states(source: Source, percent: float, count: int, draw: Draw) -> Excerpt:
    """The states that `draw` takes from `dataset.from_source(source, percent)`."""
    chosen = Selection(percent)
    if isinstance(source, Native) and percent == 100:  # it is mapped, so nothing is decoded
        whole = dataset.from_source(source, percent)
        rows = draw(whole.state_rows(), count)
        return Excerpt(whole, rows, rows)

    write = functools.partial(_write, source, chosen, count, draw)
    stored = cache.dataset(source, f"{count:,} states to probe, of {chosen}", float(percent), write)
    origin = stored.manifest["origin"]
    part = dataclasses.replace(dataset.of_stored(source, chosen, stored), whole=origin["whole"])
    return Excerpt(part, np.array(origin["drawn"]), np.array(origin["drawn_in_whole"]))


def _write(source: Source, chosen: Selection, count: int, draw: Draw, writer: store.Writer) -> None:
    spans = chosen.spans(source)
    outlines = copying.outlines(source, spans)
    edges = np.cumsum([0, *(len(part.flags) for part in outlines)])
    columns = Columns.joined(outlines)
    drawn = draw(dataset.state_rows(columns.flags, source.spec.stack), count)
    sampled = dataset.fingerprint_rows(columns.flags)
    around = drawn[:, None] + np.arange(1 - source.spec.stack, 2)  # a state's frames, and the next
    # Reading up to each shard's last row also checks its file's checksum.
    needed = np.concatenate([around.ravel(), sampled, edges[1:] - 1])
    wanted = np.unique(needed.clip(0, edges[-1] - 1))

    sampled_frames: dict[int, np.ndarray] = {}
    with progress.track(f"Reading {source.path.name}", len(wanted), "frames") as advance:
        for span, start, stop in zip(spans, edges, edges[1:], strict=False):
            inside = wanted[(start <= wanted) & (wanted < stop)]
            if not len(inside):
                continue
            numbers = source.outline(span)[0][inside - start]
            for frames in source.frames(span.shard, numbers):
                rows = wanted[writer.rows :][: len(frames)]
                is_sampled = np.isin(rows, sampled)
                sampled_frames |= dict(zip(rows[is_sampled], frames[is_sampled], strict=True))
                writer.append(Rows(frames, columns.at(rows)))
                advance(len(frames))
    fingerprint = dataset.fingerprint(columns, np.array([sampled_frames[row] for row in sampled]))
    origin = {
        "rows": [dataclasses.asdict(span) for span in spans],
        "whole": {"frames": steps.count(columns.flags), "fingerprint": fingerprint},
        "drawn": np.searchsorted(wanted, drawn).tolist(),
        "drawn_in_whole": drawn.tolist(),
    }
    writer.commit(origin)
