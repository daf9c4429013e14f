"""Offline training on Breakout, with the penalty on."""

from collections.abc import Iterator
from typing import Any

from coherl.bench import arithmetic
from coherl.bench.harness import Context, Figure
from coherl.bench.rig import TINY, Rig

# For each agent and network: our variants, which Dopamine's one figure stands beside.
_CASES: list[tuple[str, tuple[str, ...], dict[str, dict[str, Any]]]] = [
    ("iqn", TINY, {"IQN, tiny network": {}}),
    ("dqn_adam", (), {"DQN, float32": {}}),
    ("iqn", (), {"IQN, float32": {}, "IQN, bfloat16": {"Agent.precision": "bfloat16"}}),
]


def measure(context: Context) -> Iterator[Figure]:
    shared = {"Offline.data": str(context.play()), "Run.alpha": 0.1}
    for precision in ("float32", "bfloat16"):
        peak = arithmetic.peak_flops(precision)
        yield Figure(f"matrix-multiply peak, {precision}", peak / 1e9, "GFLOP/s")
    for agent, files, variants in _CASES:
        rigs = {
            name: Rig(context, agent, files, shared | values) for name, values in variants.items()
        }
        flags = ["offline", f"--agent={agent}"]
        if files:
            flags.append("--tiny-network")
        *rates, theirs = context.beside_dopamine(flags, *(rig.rate for rig in rigs.values()))
        for (name, rig), rate in zip(rigs.items(), rates, strict=True):
            share = None if files else rig.peak_share(rate)
            yield Figure(f"offline {name}: set-up and compiling", rig.setup_seconds, "s")
            yield Figure(f"offline {name}", rate, "updates/s", theirs, "Dopamine", share)
