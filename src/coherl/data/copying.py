"""Copying part of any source into coherl's format: in one go, or in parallel and resumably."""

import contextlib
import dataclasses
import hashlib
import itertools
import re
import shutil
from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np

from coherl.data import store
from coherl.data.formats import streams
from coherl.data.formats.source import Source, Span
from coherl.data.rows import CUT, FIRST, LAST, Columns, Rows
from coherl.data.selection import Selection
from coherl.errors import UserError, require
from coherl.support import files, progress
from coherl.support.messages import log

# A worker's encoder then takes at most 0.16 GB; merging finds the repeats that it forgot.
_WORKER_SLOT_BITS = 21
_PART_NAME = re.compile(r"[0-9a-f]{16}-[0-9]+(\.coherl-.*)?")  # a converted shard, or its draft
_NO_FRAMES = "The selected part of {} holds no frames. Raise --percent."


def copy(source: Source, spans: list[Span], writer: store.Writer) -> None:
    """Copies spans into coherl's format, a chunk at a time, and commits them."""
    with progress.track(f"Reading {source.path.name}", _total_rows(spans), "frames") as advance:
        shard_rows = [_copy(source, span, cut, writer, advance) for span, cut in _with_cuts(spans)]
    _commit(writer, source, spans, shard_rows)


def outlines(source: Source, spans: list[Span]) -> list[Columns]:
    """The columns that a copy of each span would have. Decodes no frames."""
    found = []
    with progress.track("Counting", len(spans), "shards") as advance:
        for span, cut in _with_cuts(spans):
            found.append(_outline(source, span, cut)[1])
            advance(1)
    require(any(len(columns.flags) for columns in found), _NO_FRAMES.format(source.path))
    return found


def convert(
    source: Source, selection: Selection, destination: Path, workers: int | None = None
) -> None:
    """Copies several shards at a time, and keeps the shards that an interrupted call finished.

    Each shard becomes a dataset of its own beside `destination`. They are merged in order, so the result depends
    neither on the workers nor on interruptions.
    """
    spans = selection.spans(source)
    kept = Path(f"{destination.resolve()}.shards{files.PARTIAL}")
    # A shard's name tells what it was made of, so that one of other data is never taken for it.
    made_of = repr((source.identity(), spans, source.spec, source.rewards == "moved"))
    stamp = hashlib.sha256(made_of.encode()).hexdigest()[:16]
    parts = {kept / f"{stamp}-{number}": job for number, job in enumerate(_with_cuts(spans))}
    with files.new_folder(destination) as draft:
        finished = set(filter(_is_finished, parts))
        _remove_parts(kept, source, spared=finished)
        if finished:
            log.info(f"Resuming: {len(finished)} of {len(parts)} shards are converted.")

        def make(part: Path, advance: progress.Advance) -> store.Stored | None:
            if part not in finished:
                with (
                    files.staged_folder(part) as own,
                    store.Writer(own, source.spec, source.game, slot_bits=_WORKER_SLOT_BITS) as out,
                ):
                    rows = _copy(source, *parts[part], out, advance)
                    out.commit({})
                if not rows:
                    return None
            return store.read(part, verify_up_to_bytes=0)

        rows_left = _total_rows(spans) - sum(parts[part][0].rows for part in finished)
        bar = progress.track(f"Converting {source.path.name}", rows_left, "frames")
        try:
            with (
                store.Writer(draft, source.spec, source.game) as writer,
                streams.in_threads(make, parts, bar, workers) as made,
            ):
                shard_rows = [writer.merge(part) if part else 0 for part in made]
                of_original = dataclasses.asdict(selection.of_original(source))
                _commit(writer, source, spans, shard_rows, selection=of_original)
        except UserError:  # unlike after an interruption or a full disk, there is nothing to resume
            _remove_parts(kept, source)
            raise
    _remove_parts(kept, source)


def _total_rows(spans: list[Span]) -> int:
    rows = sum(span.rows for span in spans)
    require(rows <= store.MAX_ROWS, f"{rows:,} rows are more than 2^31 - 1. Lower --percent.")
    return rows


def _with_cuts(spans: list[Span]) -> list[tuple[Span, bool]]:
    """Each span, and whether its last row is an edge."""
    neighbours = itertools.zip_longest(spans, spans[1:])
    return [(span, following is None or not following.joined) for span, following in neighbours]


def _outline(source: Source, span: Span, cut: bool) -> tuple[np.ndarray, Columns]:
    """As `Source.outline`, checked. Cuts each unfinished episode that a new one follows; with `cut`, the last too."""
    numbers, columns = source.outline(span)
    (action, reward, flags), where = columns, f"{span.shard} of {source.path}"
    require(np.isfinite(reward).all(), f"A reward in {where} is NaN or infinite. {streams.FIX}")
    require(
        ((action >= 0) & (action < source.spec.num_actions)).all(),
        f"Actions in {where} lie outside the {source.spec.num_actions} of {source.game or 'Atari'}. "
        "Is this data of another game?",
    )
    is_edge = np.append(flags[1:] & FIRST > 0, cut)[: len(flags)]
    flags[is_edge & (flags & LAST == 0)] |= CUT
    return numbers, columns


def _copy(
    source: Source, span: Span, cut: bool, writer: store.Writer, advance: progress.Advance
) -> int:
    """Appends a span, and returns its number of rows."""
    (numbers, columns), done = _outline(source, span, cut), 0
    for frames in source.frames(span.shard, numbers):
        writer.append(Rows(frames, columns.at(slice(done, done + len(frames)))))
        done += len(frames)
        advance(len(frames))
    return done


def _commit(
    writer: store.Writer, source: Source, spans: list[Span], shard_rows: list[int], **notes: Any
) -> None:
    require(writer.rows, _NO_FRAMES.format(source.path))
    rows = [dataclasses.asdict(span) for span in spans]
    origin = source.protocol | {
        "converted_from": source.format,
        "rom_md5": source.rom_md5,
        "spaces": source.spaces,
        "rewards": source.rewards,
        "camera": list(source.camera),
    }
    writer.commit({**origin, **notes, "rows": rows}, shard_rows)


def _is_finished(part: Path) -> bool:
    try:
        return bool(store.read(part))
    except UserError:
        return False


def _remove_parts(folder: Path, source: Source, spared: Container[Path] = ()) -> None:
    """Removes the converted shards, and then their folder unless it holds anything else."""
    for part in folder.glob("*"):
        if _PART_NAME.fullmatch(part.name) and part not in spared and part != source.path.resolve():
            shutil.rmtree(part, ignore_errors=True)
    with contextlib.suppress(OSError):
        folder.rmdir()
