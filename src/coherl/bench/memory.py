"""Bytes per frame of real play on the device, and the memory that loading DQN-Replay takes."""

import gzip
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from coherl import replay
from coherl.bench.harness import Context, Figure, peak_megabytes
from coherl.replay.rows import TERMINAL

_GAMES = ("Breakout", "Asterix", "Seaquest", "Enduro")
_PLAY_STEPS = 40_000
_SHARDS = 10


def measure(context: Context) -> Iterator[Figure]:
    for game in _GAMES:
        dataset = replay.load(context.play(game, _PLAY_STEPS))
        size = (dataset.nbytes + dataset.state_rows().nbytes) / len(dataset)
        yield Figure(f"memory per frame, {game}", size, "bytes", dataset.spec.frame_bytes, "raw")
    dataset = replay.load(context.play("Breakout", _PLAY_STEPS))
    folder = write_dqn_replay(dataset, context.scratch / "replay_logs", _SHARDS)
    raw_megabytes = _SHARDS * len(dataset) * dataset.spec.frame_bytes / 1e6
    peak = peak_megabytes(replay.load, folder)
    yield Figure(f"peak memory loading {_SHARDS * len(dataset):,} DQN-Replay frames", peak, "MB", raw_megabytes, "raw")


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
        with gzip.open(first := folder / f"$store$_{name}_ckpt.0.gz", "wb", compresslevel=6) as file:
            np.save(file, array)
        for shard in range(1, shards):
            (folder / f"$store$_{name}_ckpt.{shard}.gz").hardlink_to(first)
    for shard in range(shards):
        with gzip.open(folder / f"add_count_ckpt.{shard}.gz", "wb") as file:
            np.save(file, (shard + 1) * len(dataset) - 1)
    return folder
