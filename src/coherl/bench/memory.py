"""Bytes per frame of real play on the device, and the memory that loading DQN-Replay takes."""

from collections.abc import Iterator

from coherl import replay
from coherl.bench.harness import Context, Figure, peak_megabytes
from coherl.bench.layouts import write_dqn_replay

_GAMES = ("Breakout", "Asterix", "Seaquest", "Enduro")
_SHARDS = 10


def measure(context: Context) -> Iterator[Figure]:
    for game in _GAMES:
        dataset = replay.load(context.play(game))
        size = (dataset.nbytes + dataset.state_rows().nbytes) / len(dataset)
        yield Figure(f"memory per frame, {game}", size, "bytes", dataset.spec.frame_bytes, "raw")
    dataset = replay.load(context.play())
    folder = write_dqn_replay(dataset, context.scratch / "replay_logs", _SHARDS)
    frames, peak = _SHARDS * len(dataset), peak_megabytes(replay.load, folder)
    raw = frames * dataset.spec.frame_bytes / 1e6
    yield Figure(f"peak memory loading {frames:,} DQN-Replay frames", peak, "MB", raw, "raw")
