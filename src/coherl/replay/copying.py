"""Copying part of any source into coherl's format: in one go, or in parallel and resumably."""

import contextlib
import dataclasses
import fcntl
import hashlib
import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from coherl import files, progress
from coherl.errors import UserError, require
from coherl.replay import store
from coherl.replay.formats import threads
from coherl.replay.formats.source import Source, Span
from coherl.replay.rows import CUT, FIRST, LAST, Columns, Rows
from coherl.replay.selection import Selection

_WORKER_SLOT_BITS = 21  # a worker's encoder then takes at most 0.16 GB; merging finds the repeats that it forgot


def write(source: Source, spans: list[Span], folder: Path) -> None:
    """Copies spans into coherl's format, a chunk at a time."""
    with (
        store.Writer(folder, source.spec, source.game) as writer,
        progress.track(f"Reading {source.path.name}", _total_rows(spans), "frames") as advance,
    ):
        shard_rows = [_copy(source, span, cut, writer, advance) for span, cut in with_cuts(spans)]
        _commit(writer, source, spans, shard_rows)


def convert(source: Source, selection: Selection, destination: Path, workers: int | None = None) -> None:
    """Like `write`, but several shards at a time, and the shards that an interrupted call finished are kept.

    Each shard becomes a dataset of its own beside `destination`. They are merged in order, so the result depends
    neither on the workers nor on interruptions.
    """
    files.require_vacant(destination)
    spans = selection.spans(source)
    stats = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in source.files]
    stamp = {"stamp": hashlib.sha256(repr((stats, spans, source.spec)).encode()).hexdigest()}
    with _workshop(destination) as workshop:
        parts = {workshop / str(number): job for number, job in enumerate(with_cuts(spans))}
        finished = {part for part in parts if _is_finished(part, stamp)}
        if finished:
            progress.say(f"Resuming: {len(finished)} of {len(parts)} shards are converted.")

        def make(part: Path, advance: progress.Advance) -> store.Stored | None:
            if part not in finished:
                with store.Writer(part, source.spec, source.game, slot_bits=_WORKER_SLOT_BITS) as part_writer:
                    if not _copy(source, *parts[part], part_writer, advance):
                        return None
                    part_writer.commit(stamp)
            return store.read(part, verify_up_to_bytes=0)

        rows_left = _total_rows(spans) - sum(parts[part][0].rows for part in finished)
        with (
            files.staged_folder(destination) as scratch,
            store.Writer(scratch, source.spec, source.game) as writer,
            progress.track(f"Converting {source.path.name}", rows_left, "frames") as advance,
            threads.mapped(make, parts, advance, workers) as made,
        ):
            shard_rows = [writer.merge(part) if part else 0 for part in made]
            _commit(writer, source, spans, shard_rows, selection=dataclasses.asdict(selection.of_original(source)))


def _total_rows(spans: list[Span]) -> int:
    rows = sum(span.rows for span in spans)
    require(rows <= store.MAX_ROWS, f"A dataset is limited to {store.MAX_ROWS:,} rows, not {rows:,}. Lower --percent.")
    return rows


def with_cuts(spans: list[Span]) -> list[tuple[Span, bool]]:
    """Each span, and whether its last row is an edge."""
    return [(span, not (following and following.joined)) for span, following in itertools.zip_longest(spans, spans[1:])]


def require_sound(source: Source, span: Span, columns: Columns) -> None:
    action, where = columns.action, f"{span.shard} of {source.path}"
    require(np.isfinite(columns.reward).all(), f"A reward in {where} is NaN or infinite: the data is damaged.")
    if len(action) and (action.min() < 0 or action.max() >= source.spec.num_actions):
        raise UserError(
            f"Actions in {where} run from {action.min()} to {action.max()}, but "
            f"{source.game or 'Atari'} has {source.spec.num_actions}. Is this data of another game?"
        )


def mark_edges(flags: np.ndarray, cut: bool) -> None:
    """Cuts, in place, each unfinished episode that a new one follows; with `cut`, the last row too."""
    is_edge = np.append(flags[1:] & FIRST > 0, cut)[: len(flags)]
    flags[is_edge & (flags & LAST == 0)] |= CUT


def _copy(source: Source, span: Span, cut: bool, writer: store.Writer, advance: progress.Advance) -> int:
    """Appends a span, checked, and returns its number of rows."""
    rows_before = writer.rows
    held: Rows | None = None  # until the next chunk tells whether its last row is an edge
    for chunk in itertools.chain((chunk for chunk in source.read(span) if len(chunk.frames)), [None]):
        if held is not None:
            require_sound(source, span, held.columns)
            mark_edges(held.columns.flags, cut if chunk is None else bool(chunk.columns.flags[0] & FIRST))
            writer.append(held)
            advance(len(held.frames))
        held = chunk
    return writer.rows - rows_before


def _commit(writer: store.Writer, source: Source, spans: list[Span], shard_rows: list[int], **notes: Any) -> None:
    require(writer.rows, f"The selected part of {source.path} holds no frames. Raise --percent.")
    rows = [dataclasses.asdict(span) for span in spans]
    writer.commit({"converted_from": source.format, "rom_md5": source.rom_md5, **notes, "rows": rows}, shard_rows)


def _is_finished(part: Path, stamp: dict[str, str]) -> bool:
    try:
        return store.read(part).manifest["origin"] == stamp
    except UserError:
        return False


@contextlib.contextmanager
def _workshop(destination: Path) -> Iterator[Path]:
    """A locked folder for finished shards. It outlives an interruption or a full disk, but not bad data."""
    destination = destination.resolve()
    folder = destination.with_name(f"{destination.name}.shards{files.PARTIAL}")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise UserError(f"Another process is writing {destination}. Wait for it or stop it.") from error
        except OSError:
            pass  # some cluster file systems have no locks
        try:
            yield folder
        except UserError:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    shutil.rmtree(folder, ignore_errors=True)
