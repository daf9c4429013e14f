"""Full Rainbow and DER, online on Breakout with the real network. Both sides sample by priority."""

from collections.abc import Iterator

from coherl.bench.harness import Context, Figure
from coherl.bench.rig import Rig
from coherl.gin_text import presets

# No window fills it, and beside these updates its size costs nothing.
_SMALL_REPLAY = {"Online.replay_frames": 100_000}


def measure(context: Context) -> Iterator[Figure]:
    for agent in ("full_rainbow", "der"):
        yield _figure(context, agent)


def _figure(context: Context, agent: str) -> Figure:
    rig = Rig(context, agent, (), _SMALL_REPLAY)
    flags = ["online", f"--agent={agent}", "--restore-per"]
    ours, theirs = context.beside_dopamine(flags, rig.rate)
    return Figure(
        f"online {presets.get(agent).title}, float32", ours, "steps/s", theirs, "Dopamine"
    )
