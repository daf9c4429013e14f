"""Importing data: DQN-Replay against the time to inflate it, a second start, and the check of the rewards.

Times are CPU times of the whole process, so that reading in parallel earns nothing here.
"""

import functools
import gzip
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from coherl import replay
from coherl.bench.harness import Context, Figure, seconds_of
from coherl.bench.layouts import write_dqn_replay, write_rl_unplugged
from coherl.data import cache, checking, copying, formats
from coherl.data.selection import Selection

# The quickest of the benchmark's games to inflate, and a busier one.
_GAMES = ("Breakout", "Seaquest")
_SHARDS = 10
# With frequent rewards, with rare ones, and with too few to decide on.
_CHECKED_GAMES = ("Asterix", "Pong", "Zaxxon")
_CHECKED_STEPS = 10_000

_cpu_seconds = functools.partial(seconds_of, clock=time.process_time)


def measure(context: Context) -> Iterator[Figure]:
    yield from _imports(context)
    yield from _second_starts(context)
    yield from _short_checks(context)


def _second_starts(context: Context) -> Iterator[Figure]:
    """All that a run does with its data before it trains: find, check, load and fingerprint it."""
    play = replay.load(context.play(_GAMES[-1]))
    folders = {
        "DQN-Replay": write_dqn_replay(play, context.scratch / "logs", _SHARDS),
        "RL Unplugged": write_rl_unplugged(play, context.scratch / "episodes"),
    }
    kept = {cache.FOLDER_VARIABLE: str(context.scratch / "cache"), cache.LIMIT_VARIABLE: "50"}

    def start(folder: Path, is_first: bool) -> float:
        with mock.patch.dict(os.environ, kept):
            if is_first:
                cache.clear(cache.folder())
            return _cpu_seconds(lambda: replay.load(folder).record())

    for name, folder in folders.items():
        first, second = context.medians(
            functools.partial(start, folder, is_first=True),
            functools.partial(start, folder, is_first=False),
        )
        yield Figure(f"a second start on {name}, {play.game}", second, "s", first, "the first")


def _short_checks(context: Context) -> Iterator[Figure]:
    for game in _CHECKED_GAMES:
        play = replay.load(context.play(game, _CHECKED_STEPS))
        source = formats.open_source(write_rl_unplugged(play, context.scratch / f"{game}-early"))
        source.select(100)  # loading lists the episodes in any case
        timed = functools.partial(_cpu_seconds, checking.check_rewards, source)
        (seconds,) = context.medians(timed)
        outcome = "finds them early" if checking.check_rewards(source).shift == 1 else "undecided"
        yield Figure(f"the short check of rewards, {game} ({outcome})", seconds, "s")


def _imports(context: Context) -> Iterator[Figure]:
    for game in _GAMES:
        dataset = replay.load(context.play(game))
        small, large = (
            write_dqn_replay(dataset, context.scratch / f"{game}-x{n}", n) for n in (1, _SHARDS)
        )
        jobs: list[tuple[Any, ...]] = [
            (_inflate, small),
            (replay.load, small),
            (_convert, small, context.scratch / "converted"),
            (replay.load, large),
            (replay.load, large, 5),
        ]
        inflate, load, convert, load_large, load_part = context.medians(
            *(functools.partial(_cpu_seconds, *job) for job in jobs)
        )
        frames, more = f"{len(dataset):,} DQN-Replay frames, {game}", f"{_SHARDS} times as many"
        yield Figure(f"loading {frames}", load, "s", inflate, "gzip alone")
        yield Figure(f"converting {frames}", convert, "s", inflate, "gzip alone")
        yield Figure(f"loading {more}, {game}", load_large, "s", load, "a tenth")
        yield Figure(f"loading 5% of {more}, {game}", load_part, "s", load_large, "all")


def _inflate(folder: Path) -> None:
    """Into one small buffer, which is the standard library at its quickest."""
    for path in folder.iterdir():
        with gzip.open(path) as file:
            while file.read(1 << 18):
                pass


def _convert(folder: Path, destination: Path) -> None:
    copying.convert(formats.open_source(folder), Selection(), destination)
    shutil.rmtree(destination)
