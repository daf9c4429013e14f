"""A few states of a large dataset, for the probe, without storing the frames of all the others."""

import dataclasses
from collections.abc import Callable

import numpy as np

from coherl.replay import cache, copying, dataset, store
from coherl.replay.dataset import Dataset
from coherl.replay.formats.native import Native
from coherl.replay.formats.source import Source, Span
from coherl.replay.rows import Columns, Rows
from coherl.replay.selection import Selection
from coherl.support import progress

Draw = Callable[[np.ndarray, int], np.ndarray]  # (rows, how many) -> the chosen rows, ascending


def states(source: Source, percent: float, count: int, draw: Draw) -> tuple[Dataset, np.ndarray]:
    """A dataset, and its rows that hold the states which `draw` takes from `dataset.from_source(source, percent)`.

    Only those rows' states and next states may be read. The dataset's `record` is that of the whole.
    """
    chosen = Selection(percent)
    if isinstance(source, Native) and percent == 100:  # it is mapped, so nothing is decoded
        whole = dataset.from_source(source, percent)
        return whole, draw(whole.state_rows(), count)
    stored = cache.dataset(
        source,
        {f"{count:,} states to probe, of {chosen}": float(percent)},
        lambda writer: _write(source, chosen.spans(source), count, draw, writer),
    )
    origin = stored.manifest["origin"]
    part = dataset.of_copy(source, chosen, stored)
    return dataclasses.replace(part, whole=origin["whole"]), np.array(origin["drawn"], np.int32)


def _write(source: Source, spans: list[Span], count: int, draw: Draw, writer: store.Writer) -> None:
    outlines = copying.outlines(source, spans)
    edges = np.cumsum([0, *(len(part.flags) for part in outlines)])
    columns = Columns(*map(np.concatenate, zip(*outlines, strict=True)))
    drawn = draw(dataset.state_rows(columns.flags, source.spec.stack), count)
    sampled = dataset.fingerprint_rows(edges[-1])
    around = drawn[:, None] + np.arange(1 - source.spec.stack, 2)  # a state's frames, and the next
    # Reading up to each shard's last row also checks its file's checksum.
    wanted = np.unique(
        np.concatenate([around.ravel(), sampled, edges[1:] - 1]).clip(0, edges[-1] - 1)
    )

    sampled_frames = {}
    with progress.track(f"Reading {source.path.name}", len(wanted), "frames") as advance:
        for span, start, stop in zip(spans, edges, edges[1:], strict=False):
            inside = wanted[(start <= wanted) & (wanted < stop)]
            if not len(inside):
                continue
            numbers = source.outline(span)[0][inside - start]
            for frames, _ in source.read(Span.of(span.shard, numbers)):
                rows = wanted[writer.rows :][: len(frames)]
                is_sampled = np.isin(rows, sampled)
                sampled_frames |= dict(zip(rows[is_sampled], frames[is_sampled], strict=True))
                writer.append(Rows(frames, Columns(*(column[rows] for column in columns))))
                advance(len(frames))
    fingerprint = dataset.fingerprint(columns, np.array([sampled_frames[row] for row in sampled]))
    writer.commit(
        {
            "rows": [dataclasses.asdict(span) for span in spans],
            "whole": {"frames": int(edges[-1]), "fingerprint": fingerprint},
            "drawn": np.searchsorted(wanted, drawn).tolist(),
        }
    )
