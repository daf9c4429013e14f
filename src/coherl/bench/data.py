"""The time and the memory that data takes. It is our own play, in the layouts of the public data.

Times are CPU times of the whole process, so that reading in parallel earns nothing here.
"""

import contextlib
import functools
import gzip
import io
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image
from tensorboardX.record_writer import RecordWriter

from coherl import replay
from coherl.bench.harness import Context, Figure, in_fresh_process, seconds_of
from coherl.data import cache, checking, copying, formats
from coherl.data.formats import records
from coherl.data.rows import LAST, TERMINAL
from coherl.data.selection import Selection

# The quickest of the benchmark's games to inflate, and a busier one.
_GAMES = ("Breakout", "Seaquest")
_SHARDS = 10
# With frequent rewards, with rare ones, and with too few to decide on.
_CHECKED_GAMES = ("Asterix", "Pong", "Zaxxon")
_CHECKED_STEPS = 10_000

_cpu_seconds = functools.partial(seconds_of, clock=time.process_time)


def memory(context: Context) -> Iterator[Figure]:
    """Bytes per frame on the device, and the peak while loading DQN-Replay or writing arrays."""
    for game in ("Breakout", "Asterix", "Seaquest", "Enduro"):
        dataset = replay.load(context.play(game))
        size = (dataset.nbytes + dataset.state_rows().nbytes) / len(dataset)
        yield Figure(f"memory per frame, {game}", size, "bytes", dataset.spec.frame_bytes, "raw")
    dataset = replay.load(context.play())
    folder = _write_dqn_replay(dataset, context.scratch / "replay_logs", _SHARDS)
    frames, peak = _SHARDS * len(dataset), in_fresh_process(replay.load, folder)[1]
    raw = frames * dataset.spec.frame_bytes / 1e6
    yield Figure(f"peak memory loading {frames:,} DQN-Replay frames", peak, "MB", raw, "raw")
    np.save(path := context.scratch / "frames.npy", dataset.frames.get(np.arange(len(dataset))))
    few, peak = (in_fresh_process(_from_map, path, len(dataset) // n)[1] for n in (10, 1))
    yield Figure(f"peak memory of from_arrays, {len(dataset):,} frames", peak, "MB", few, "a tenth")


def data(context: Context) -> Iterator[Figure]:
    for game in _GAMES:
        dataset = replay.load(context.play(game))
        small, large = (
            _write_dqn_replay(dataset, context.scratch / f"{game}-x{n}", n) for n in (1, _SHARDS)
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
    np.save(path := context.scratch / "frames.npy", dataset.frames.get(np.arange(len(dataset))))
    (seconds,) = context.medians(functools.partial(_cpu_seconds, _from_map, path, len(dataset)))
    name = f"from_arrays, {len(dataset):,} mapped frames, {game}"
    yield Figure(name, seconds, "s", convert, "converting DQN-Replay")
    yield from _second_starts(context)
    yield from _short_checks(context)


def _second_starts(context: Context) -> Iterator[Figure]:
    """All that a run does with its data before it trains: find, check, load and fingerprint it."""
    play = replay.load(context.play(_GAMES[-1]))
    folders = {
        "DQN-Replay": _write_dqn_replay(play, context.scratch / "logs", _SHARDS),
        "RL Unplugged": _write_rl_unplugged(play, context.scratch / "episodes"),
    }
    kept = {cache.FOLDER_VARIABLE: str(context.scratch / "cache"), cache.LIMIT_VARIABLE: "50"}

    def start(folder: Path, is_first: bool) -> float:
        with mock.patch.dict(os.environ, kept):
            if is_first:
                cache.clear(cache.folder())
            return _cpu_seconds(lambda: replay.load(folder).record())

    for name, folder in folders.items():
        starts = (functools.partial(start, folder, is_first) for is_first in (True, False))
        first, second = context.medians(*starts)
        yield Figure(f"a second start on {name}, {play.game}", second, "s", first, "the first")


def _short_checks(context: Context) -> Iterator[Figure]:
    for game in _CHECKED_GAMES:
        play = replay.load(context.play(game, _CHECKED_STEPS))
        source = formats.open_source(_write_rl_unplugged(play, context.scratch / f"{game}-early"))
        source.select(100)  # loading lists the episodes in any case
        timed = functools.partial(_cpu_seconds, checking.check_rewards, source)
        (seconds,) = context.medians(timed)
        outcome = "finds them early" if checking.check_rewards(source).shift == 1 else "undecided"
        yield Figure(f"the short check of rewards, {game} ({outcome})", seconds, "s")


def _inflate(folder: Path) -> None:
    """Into one small buffer, which is the standard library at its quickest."""
    for path in folder.iterdir():
        with gzip.open(path) as file:
            while file.read(1 << 18):
                pass


def _convert(folder: Path, destination: Path) -> None:
    copying.convert(formats.open_source(folder), Selection(), destination)
    shutil.rmtree(destination)


def _from_map(path: Path, steps: int) -> None:
    frames, zeros = np.load(path, mmap_mode="r")[:steps], np.zeros(steps)
    shutil.rmtree(
        replay.from_arrays(path.with_suffix(""), frames, zeros, zeros, zeros, game="Pong")
    )


def _write_dqn_replay(dataset: replay.Dataset, folder: Path, shards: int) -> Path:
    """Shards in DQN-Replay's layout that each repeat the dataset. They lack padding, so they only suit timing."""
    folder.mkdir()
    arrays = {
        "observation": dataset.frames.get(np.arange(len(dataset))),
        "action": dataset.columns.action,
        "reward": dataset.columns.reward,
        "terminal": np.uint8(dataset.columns.flags & TERMINAL > 0),
    }
    for name, array in arrays.items():
        first = folder / f"$store$_{name}_ckpt.0.gz"
        with gzip.open(first, "wb", compresslevel=6) as file:
            np.save(file, array)
        for shard in range(1, shards):
            (folder / f"$store$_{name}_ckpt.{shard}.gz").hardlink_to(first)
    for shard in range(shards):
        with gzip.open(folder / f"add_count_ckpt.{shard}.gz", "wb") as file:
            # A finished log closes with a partial lap of its buffer.
            np.save(file, (shard + 1) * len(dataset) - (2 if shard == shards - 1 else 1))
    return folder


def _write_rl_unplugged(dataset: replay.Dataset, folder: Path) -> Path:
    """One file of RL Unplugged's raw episodes, with each reward a row early."""
    folder.mkdir()
    action, reward, flags = dataset.columns
    episodes = np.split(np.arange(len(dataset)), np.flatnonzero(flags & LAST)[:-1] + 1)
    with contextlib.closing(RecordWriter(str(folder / "run_2-00000-of-00001"))) as writer:
        for number, rows in enumerate(episodes):
            features = {
                "checkpoint_idx": ("integers", [0]),
                "episode_idx": ("integers", [number]),
                "observations": ("strings", map(_png, dataset.frames.get(rows))),
                "actions": ("integers", action[rows].tolist()),
                "unclipped_rewards": ("floats", [*reward[rows[1:]].clip(-1, 1).tolist(), 0]),
                "discounts": ("floats", (flags[rows] & TERMINAL == 0).astype(float).tolist()),
            }
            writer.write(records.serialized(features))
    return folder


def _png(frame: np.ndarray) -> bytes:
    Image.fromarray(frame).save(content := io.BytesIO(), "PNG")
    return content.getvalue()
