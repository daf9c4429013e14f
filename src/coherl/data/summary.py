"""What `coherl data info` shows. Counts come from the columns alone, since frames are a thousand times larger."""

from typing import Any

import numpy as np

from coherl.data import copying, steps, tiles
from coherl.data.formats.native import Native
from coherl.data.formats.source import Source, Span
from coherl.data.rows import FIRST, Columns
from coherl.data.selection import Selection
from coherl.support import progress

SAMPLE_ROWS = 100_000  # beyond this many, memory is estimated
_COLUMN_BYTES = 9  # an action, a reward and the flags
_STATISTICS: dict[str, Any] = {"mean": np.mean, "min": np.min, "median": np.median, "max": np.max}


def summarize(source: Source, selection: Selection, *, verify: bool = False) -> dict[str, Any]:
    """`verify` checks every file whole, and decodes every selected frame, which makes the memory exact."""
    if verify:
        source.verify()
    spans = selection.spans(source)
    _, reward, flags = Columns.joined(copying.outlines(source, spans))
    frames, returns = len(flags), steps.episode_returns(reward, flags)
    frame_bytes, is_estimate = _frame_bytes(source, spans, frames, verify)
    original = selection.of_original(source)
    return {
        "format": source.format,
        "path": str(source.path),
        "game": source.game,
        "percent": original.percent,
        "selection": original.rule,
        "shards": len(spans),
        "frames": steps.count(flags),
        "episodes": int(np.count_nonzero(flags & FIRST)),
        "whole_episodes": len(returns),
        **{
            f"{name}_return": float(of(returns)) if len(returns) else None
            for name, of in _STATISTICS.items()
        },
        "memory_bytes": frame_bytes + frames * _COLUMN_BYTES,
        "memory_is_estimate": is_estimate,
        "raw_bytes": frames * source.spec.frame_bytes,
        "verified": verify,
    }


def _frame_bytes(source: Source, spans: list[Span], frames: int, exact: bool) -> tuple[int, bool]:
    """What the frames take once loaded, and whether that is an estimate."""
    if isinstance(source, Native) and frames == source.stored.manifest["rows"]:
        return source.stored.frames.nbytes, False
    if not tiles.suits(source.spec):
        return frames * source.spec.frame_bytes, False
    is_estimate = not exact and frames > SAMPLE_ROWS
    most = max(SAMPLE_ROWS // len(spans), 10) if is_estimate else frames  # rows of each span
    encoder = tiles.Encoder()
    sampled, distinct = 0, 0  # frames so far, and their distinct tiles
    history = [(sampled, distinct)]
    with progress.track("Measuring memory", min(most * len(spans), frames), "frames") as advance:
        for span in spans[::2] + spans[1::2] if is_estimate else spans:  # both halves span all play
            for chunk in source.frames(span.shard, source.outline(span)[0][:most]):
                sampled += len(chunk)
                distinct += len(encoder.encode(chunk)[0])
                history.append((sampled, distinct))
                advance(len(chunk))
    # New tiles grow ever rarer, so going on at the rate of the sample's second half errs on the high side.
    half_frames, half_tiles = history[(len(history) - 1) // 2]
    distinct += (frames - sampled) * (distinct - half_tiles) // max(sampled - half_frames, 1)
    return distinct * tiles.TILE_BYTES + frames * tiles.TILES_PER_FRAME * 4, is_estimate
