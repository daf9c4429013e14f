"""Full Rainbow and DER, online on Breakout with the real network. Both sides sample by priority."""

from collections.abc import Iterator

from coherl.bench.harness import Context, Figure
from coherl.bench.rig import SMALL_REPLAY, Rig
from coherl.gin_text import presets


def measure(context: Context) -> Iterator[Figure]:
    for agent in ("full_rainbow", "der"):
        flags = ["online", f"--agent={agent}", "--restore-per"]
        ours, theirs = context.beside_dopamine(flags, Rig(context, agent, (), SMALL_REPLAY).rate)
        name = f"online {presets.get(agent).title}, float32"
        yield Figure(name, ours, "steps/s", theirs, "Dopamine")
