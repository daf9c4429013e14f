"""Our own play in the layouts of the public data, for timing."""

import contextlib
import gzip
import io
from pathlib import Path

import numpy as np
from PIL import Image
from tensorboardX.record_writer import RecordWriter

from coherl import replay
from coherl.data.formats import example
from coherl.data.rows import LAST, TERMINAL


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


def write_rl_unplugged(dataset: replay.Dataset, folder: Path) -> Path:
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
            writer.write(example.serialized(features))
    return folder


def _png(frame: np.ndarray) -> bytes:
    Image.fromarray(frame).save(content := io.BytesIO(), "PNG")
    return content.getvalue()
