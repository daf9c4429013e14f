"""Bytes per frame of real play on the device, and the memory that loading DQN-Replay takes."""

from collections.abc import Iterator

from coherl import replay
from coherl.bench.harness import Context, Figure, peak_megabytes
from coherl.bench.layouts import write_dqn_replay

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
    yield Figure(
        f"peak memory loading {_SHARDS * len(dataset):,} DQN-Replay frames",
        peak,
        "MB",
        raw_megabytes,
        "raw",
    )
