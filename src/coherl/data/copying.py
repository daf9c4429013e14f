"""Copying part of any source into coherl's format: in one go, or in parallel and resumably."""

import dataclasses
import hashlib
import itertools
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from coherl.data import store
from coherl.data.formats import threads
from coherl.data.formats.source import Source, Span
from coherl.data.rows import CUT, FIRST, LAST, Columns, Rows
from coherl.data.selection import Selection
from coherl.errors import UserError, require
from coherl.support import files, progress, workshops
from coherl.support.messages import log

# A worker's encoder then takes at most 0.16 GB; merging finds the repeats that it forgot.
_WORKER_SLOT_BITS = 21


def copy(source: Source, spans: list[Span], writer: store.Writer) -> None:
    """Copies spans into coherl's format, a chunk at a time, and commits them."""
    with progress.track(f"Reading {source.path.name}", _total_rows(spans), "frames") as advance:
        shard_rows = [_copy(source, span, cut, writer, advance) for span, cut in with_cuts(spans)]
    _commit(writer, source, spans, shard_rows)


def outlines(source: Source, spans: list[Span]) -> list[Columns]:
    """The columns that a copy of each span would have. Decodes no frames."""
    found = []
    with progress.track("Counting", len(spans), "shards") as advance:
        for span, cut in with_cuts(spans):
            found.append(source.outline(span)[1])
            require_sound(source, span, found[-1])
            mark_edges(found[-1].flags, cut)
            advance(1)
    require(
        any(len(columns.flags) for columns in found),
        f"The selected part of {source.path} holds no frames. Raise --percent.",
    )
    return found


def convert(
    source: Source, selection: Selection, destination: Path, workers: int | None = None
) -> None:
    """Copies several shards at a time, and keeps the shards that an interrupted call finished.

    Each shard becomes a dataset of its own beside `destination`. They are merged in order, so the result depends
    neither on the workers nor on interruptions.
    """
    files.require_vacant(destination)
    spans = selection.spans(source)
    stamp = _stamp(source, spans)
    workshop = workshops.workshop_for(
        destination, "shards", lambda folder: _may_work_in(folder, source)
    )
    was_unmarked = _is_unmarked_workshop(workshop)
    with workshops.new_folder(destination, workshop) as draft:
        if was_unmarked:
            _remove_unmarked_draft(destination)
        parts = {workshop / str(number): job for number, job in enumerate(with_cuts(spans))}
        finished = {part for part in parts if _is_finished(part, stamp)}
        if finished:
            log.info(f"Resuming: {len(finished)} of {len(parts)} shards are converted.")

        def make(part: Path, advance: progress.Advance) -> store.Stored | None:
            if part not in finished:
                # Where locks are lacking, a second process must not write the same files.
                own = draft / part.name
                copier = store.Writer(own, source.spec, source.game, slot_bits=_WORKER_SLOT_BITS)
                with copier:
                    rows = _copy(source, *parts[part], copier, advance)
                    copier.commit(stamp)
                if not rows:
                    shutil.rmtree(own)
                    return None
                shutil.rmtree(part, ignore_errors=True)
                own.rename(part)
            stored = store.read(part, verify_up_to_bytes=0)
            require(
                stored.manifest["origin"] == stamp,
                f"Another process is writing {destination}. Stop it.",
            )
            return stored

        rows_left = _total_rows(spans) - sum(parts[part][0].rows for part in finished)
        with (
            store.Writer(draft, source.spec, source.game) as writer,
            progress.track(f"Converting {source.path.name}", rows_left, "frames") as advance,
            threads.mapped(make, parts, advance, workers) as made,
        ):
            shard_rows = [writer.merge(part) if part else 0 for part in made]
            of_original = dataclasses.asdict(selection.of_original(source))
            _commit(writer, source, spans, shard_rows, selection=of_original)


def _stamp(source: Source, spans: list[Span]) -> dict[str, str]:
    """What a finished shard must have been made of, to be of use."""
    stats = [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in source.files]
    made_of: tuple[object, ...] = (stats, spans, source.spec)
    if source.rewards == "moved":  # otherwise as the first release stamped them
        made_of += ("moved",)
    return {"stamp": hashlib.sha256(repr(made_of).encode()).hexdigest()}


def _total_rows(spans: list[Span]) -> int:
    rows = sum(span.rows for span in spans)
    require(
        rows <= store.MAX_ROWS,
        f"A dataset is limited to {store.MAX_ROWS:,} rows, not {rows:,}. Lower --percent.",
    )
    return rows


def with_cuts(spans: list[Span]) -> list[tuple[Span, bool]]:
    """Each span, and whether its last row is an edge."""
    neighbours = itertools.zip_longest(spans, spans[1:])
    return [(span, following is None or not following.joined) for span, following in neighbours]


def require_sound(source: Source, span: Span, columns: Columns) -> None:
    action, where = columns.action, f"{span.shard} of {source.path}"
    require(
        np.isfinite(columns.reward).all(),
        f"A reward in {where} is NaN or infinite: the data is damaged.",
    )
    if len(action) and (action.min() < 0 or action.max() >= source.spec.num_actions):
        raise UserError(
            f"Actions in {where} run from {action.min()} to {action.max()}, but "
            f"{source.game or 'Atari'} has {source.spec.num_actions}. Is this data of another game?"
        )


def mark_edges(flags: np.ndarray, cut: bool) -> None:
    """Cuts, in place, each unfinished episode that a new one follows; with `cut`, the last row too."""
    is_edge = np.append(flags[1:] & FIRST > 0, cut)[: len(flags)]
    flags[is_edge & (flags & LAST == 0)] |= CUT


def _copy(
    source: Source, span: Span, cut: bool, writer: store.Writer, advance: progress.Advance
) -> int:
    """Appends a span, checked, and returns its number of rows."""
    rows_before = writer.rows
    held: Rows | None = None  # until the next chunk tells whether its last row is an edge
    chunks = (chunk for chunk in source.read(span) if len(chunk.frames))
    for chunk in itertools.chain(chunks, [None]):
        if held is not None:
            require_sound(source, span, held.columns)
            is_edge = cut if chunk is None else bool(chunk.columns.flags[0] & FIRST)
            mark_edges(held.columns.flags, is_edge)
            writer.append(held)
            advance(len(held.frames))
        held = chunk
    return writer.rows - rows_before


def _commit(
    writer: store.Writer, source: Source, spans: list[Span], shard_rows: list[int], **notes: Any
) -> None:
    require(writer.rows, f"The selected part of {source.path} holds no frames. Raise --percent.")
    rows = [dataclasses.asdict(span) for span in spans]
    origin = {
        "converted_from": source.format,
        "rom_md5": source.rom_md5,
        "rewards": source.rewards,
        "camera": list(source.camera),
    }
    writer.commit({**origin, **notes, "rows": rows}, shard_rows)


def _is_finished(part: Path, stamp: dict[str, str]) -> bool:
    try:
        return store.read(part).manifest["origin"] == stamp
    except UserError:
        return False


def _may_work_in(folder: Path, source: Source) -> bool:
    if source.path.resolve().is_relative_to(folder):
        return False
    return workshops.is_workshop(folder) or _is_unmarked_workshop(folder)


def _is_unmarked_workshop(folder: Path) -> bool:
    """The first release did not mark its workshops. They hold a lock, numbered shards and nothing else."""
    lock = folder / workshops.WORKSHOP_LOCK
    return lock.is_file() and all(_is_shard(entry) for entry in folder.iterdir() if entry != lock)


def _remove_unmarked_draft(destination: Path) -> None:
    """That release merged into NAME.partial, where a kill left the arrays without their manifest."""
    draft = Path(f"{destination.resolve()}{files.PARTIAL}")
    if (draft / "flags.bin").is_file() and all(file.suffix == ".bin" for file in draft.iterdir()):
        shutil.rmtree(draft, ignore_errors=True)


def _is_shard(folder: Path) -> bool:
    if not (folder.name.isdecimal() and folder.is_dir()):
        return False
    manifest = folder / store.MANIFEST
    if manifest.is_file() and b'"stamp"' not in manifest.read_bytes():  # a dataset in its own right
        return False
    return all(
        file.suffix == ".bin" or file.name.startswith(store.MANIFEST) for file in folder.iterdir()
    )
