"""Importing DQN-Replay, against the standard library's time to inflate the same bytes.

Times are CPU times of the whole process, so that reading in parallel earns nothing here.
"""

import functools
import gzip
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from coherl import replay
from coherl.bench.harness import Context, Figure
from coherl.replay import copying, formats
from coherl.replay.rows import TERMINAL
from coherl.replay.selection import Selection

# The quickest of the benchmark's games to inflate, and a busier one.
_GAMES = ("Breakout", "Seaquest")
_PLAY_STEPS = 40_000
_SHARDS = 10


def measure(context: Context) -> Iterator[Figure]:
    for game in _GAMES:
        dataset = replay.load(context.play(game, _PLAY_STEPS))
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


def write_dqn_replay(dataset: replay.Dataset, folder: Path, shards: int) -> Path:
    """Shards in DQN-Replay's layout that each repeat the dataset. They lack padding, so they only suit timing."""
    folder.mkdir()
    arrays = {
        "observation": dataset.frames.get(np.arange(len(dataset))),
        "action": dataset.columns.action,
        "reward": dataset.columns.reward,
        "terminal": np.uint8(dataset.columns.flags & TERMINAL > 0),
    }
    for name, array in arrays.items():
        with gzip.open(
            first := folder / f"$store$_{name}_ckpt.0.gz", "wb", compresslevel=6
        ) as file:
            np.save(file, array)
        for shard in range(1, shards):
            (folder / f"$store$_{name}_ckpt.{shard}.gz").hardlink_to(first)
    for shard in range(shards):
        with gzip.open(folder / f"add_count_ckpt.{shard}.gz", "wb") as file:
            np.save(file, (shard + 1) * len(dataset) - 1)
    return folder


def _inflate(folder: Path) -> None:
    """Into one small buffer, which is the standard library at its quickest."""
    for path in folder.iterdir():
        with gzip.open(path) as file:
            while file.read(1 << 18):
                pass


def _convert(folder: Path, destination: Path) -> None:
    copying.convert(formats.open_source(folder), Selection(), destination)
    shutil.rmtree(destination)


def _cpu_seconds(function: Callable[..., object], *arguments: Any) -> float:
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start
