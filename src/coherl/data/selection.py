"""What "P% of a dataset" means. The literature has several meanings, so each has a name."""

import dataclasses
import itertools
import math
from fractions import Fraction
from typing import Literal, NamedTuple, get_args

import numpy as np

from coherl.data import steps
from coherl.data.formats.native import Native
from coherl.data.formats.source import Source, Span, leading
from coherl.data.rows import FINAL, FIRST, LAST
from coherl.errors import UserError, require, suggest
from coherl.support.messages import log

Rule = Literal["rows", "episodes", "random_episodes", "random_shards"]

_EPISODES_PER_DRAW = 10  # as in Decision Transformer

_Pieces = list[tuple[int, int]]  # the first row and the number of steps of each episode


class _Shard(NamedTuple):
    name: str
    episodes: _Pieces  # those that start in it, each up to its end or the shard's
    num_steps: int
    final_rows: set[int]


@dataclasses.dataclass(frozen=True)
class Selection:
    """A share of the original data. At 100% every rule keeps everything."""

    percent: float = 100.0
    rule: Rule = "rows"
    seed: int = 0  # of the random rules

    def __post_init__(self) -> None:
        rules = get_args(Rule)
        require(0 < self.percent <= 100, f"percent must lie in (0, 100], not {self.percent}.")
        hint = suggest(str(self.rule), rules) or f" Choose from {', '.join(rules)}."
        require(self.rule in rules, f"There is no selection {self.rule!r}.{hint}")
        require(self.seed >= 0, f"The selection's seed must be at least 0, not {self.seed}.")
        if not self.rule.startswith("random"):
            object.__setattr__(self, "seed", 0)

    def __str__(self) -> str:
        seeded = f" with seed {self.seed}" if self.rule.startswith("random") else ""
        return f"{self.percent:g}% by {self.rule}{seeded}"

    def spans(self, source: Source) -> list[Span]:
        if held := already_applied(source):
            return self._spans_within(held, source)
        if self.rule == "rows" or self.percent == 100:
            return source.select(self.percent)
        shards = [_outlined(source, span) for span in source.select(100)]
        kept = self._kept_episodes(source, shards)
        return [_span(shard, pieces) for shard, pieces in zip(shards, kept, strict=True) if pieces]

    def of_original(self, source: Source) -> "Selection":
        """How much of the original data this is, given that `source` may be a part already."""
        return self if self.percent < 100 else already_applied(source) or self

    def _kept_episodes(self, source: Source, shards: list[_Shard]) -> list[_Pieces]:
        """For each shard, by one of the rules that count episodes."""
        rng = np.random.default_rng(self.seed)
        if self.rule == "episodes":
            return [self._leading_episodes(source, shard) for shard in shards]
        if self.rule == "random_episodes":
            return [
                _up_to([pieces[i] for i in rng.permutation(len(pieces))], leading(n, self.percent))
                for _, pieces, n, _ in shards
            ]
        wanted_steps = leading(sum(shard.num_steps for shard in shards), self.percent)
        return _from_random_shards([shard.episodes for shard in shards], wanted_steps, rng)

    def _leading_episodes(self, source: Source, shard: _Shard) -> _Pieces:
        count = math.floor(len(shard.episodes) * Fraction(str(self.percent)) / 100)
        require(
            count,
            f"{self.percent:g}% of the {len(shard.episodes):,} episodes in {shard.name} of {source.path} is less than "
            "one. Raise --percent, or select by rows.",
        )
        (start, _), (last_start, last_length) = shard.episodes[0], shard.episodes[count - 1]
        return [(start, last_start + last_length - start)]

    def _spans_within(self, held: "Selection", source: Source) -> list[Span]:
        """Percent keeps counting the original, so that 5% of data converted at 5% is all of it."""
        percent = held.percent if self.percent == 100 else self.percent
        is_less = self.rule == held.rule == "rows" and percent < held.percent
        require(
            self.percent == 100 or self == held or is_less,
            f"{source.path} was converted at {held}, so it cannot give {self}. Use --percent 100 for all of it.",
        )
        log.info(f"{source.path} was converted at {held}. Using {percent:g}% of the original.")
        return source.select(100 * Fraction(str(percent)) / Fraction(str(held.percent)))


def already_applied(source: Source) -> Selection | None:
    """The selection with which `source` was converted, if that left something out."""
    origin = source.stored.manifest["origin"] if isinstance(source, Native) else {}
    try:
        held = Selection(**origin.get("selection") or {})
    except (TypeError, UserError) as error:
        raise UserError(f"{source.files[0]} is damaged ({error}). Restore a copy.") from error
    return held if held.percent < 100 else None


def _outlined(source: Source, span: Span) -> _Shard:
    numbers, columns = source.outline(span)
    is_final, flags = columns.flags & FINAL > 0, steps.only(columns).flags
    starts = np.flatnonzero(flags & FIRST)
    ends = np.append(np.flatnonzero(flags & LAST), len(flags) - 1)
    lengths = ends[np.searchsorted(ends, starts)] + 1 - starts
    episodes = list(zip(numbers[~is_final][starts].tolist(), lengths.tolist(), strict=True))
    return _Shard(span.shard, episodes, len(flags), set(numbers[is_final].tolist()))


def _up_to(episodes: _Pieces, frames: int) -> _Pieces:
    """The leading episodes, with the last trimmed so that they hold at most `frames` steps."""
    before = itertools.accumulate((length for _, length in episodes), initial=0)
    return [
        (start, min(n, frames - used))
        for (start, n), used in zip(episodes, before, strict=False)
        if used < frames
    ]


def _from_random_shards(
    episodes: list[_Pieces], frames: int, rng: np.random.Generator
) -> list[_Pieces]:
    kept: list[_Pieces] = [[] for _ in episodes]
    while frames and (unspent := [n for n, each in enumerate(episodes) if kept[n] != each]):
        shard = rng.choice(unspent)
        drawn = _up_to(episodes[shard][len(kept[shard]) :][:_EPISODES_PER_DRAW], frames)
        kept[shard] += drawn
        frames -= sum(length for _, length in drawn)
    return kept


def _span(shard: _Shard, pieces: _Pieces) -> Span:
    """Each piece takes the FINAL row that follows it."""
    pieces = [(start, n + (start + n in shard.final_rows)) for start, n in sorted(pieces)]
    gaps = tuple(
        (start + length, following)
        for (start, length), (following, _) in itertools.pairwise(pieces)
        if start + length < following
    )
    return Span(shard.name, pieces[0][0], sum(pieces[-1]), gaps=gaps)
