"""What ReDo adds to training DQN's real network on Breakout."""

from collections.abc import Iterator
from typing import Any

from coherl import remedies
from coherl.bench.harness import Context, Figure
from coherl.bench.rig import SMALL_REPLAY, Rig
from coherl.gin_text.syntax import Reference

_REDO = {"Agent.hooks": (Reference("ReDo"),)}
_SHORT_PERIOD = 2  # the shortest that compiles as the default does


def measure(context: Context) -> Iterator[Figure]:
    yield from _redo(context, "offline", {"Offline.data": str(context.play())})
    yield from _redo(context, "online", SMALL_REPLAY)


def _redo(context: Context, mode: str, shared: dict[str, Any]) -> Iterator[Figure]:
    """On a CPU no window holds a whole period, so the recycling is timed at a short one and spread out."""
    variants: list[dict[str, Any]] = [{}, _REDO, _REDO | {"ReDo.period_updates": _SHORT_PERIOD}]
    rigs = [Rig(context, "dqn_adam", (), shared | values) for values in variants]
    for rig in rigs:
        rig.rate()  # an update that recycles is compiled when it is first due
    steps = 1 if mode == "offline" else rigs[0].settings.online.update_period_steps  # of an update
    rates = context.medians(*(rig.rate for rig in rigs))
    plain, between, often = (1000 * steps / rate for rate in rates)
    recycling, period = _SHORT_PERIOD * (often - between), remedies.ReDo().period_updates
    yield Figure(f"{mode} DQN: one recycling", recycling, "ms", plain, "an update without ReDo")
    name = f"{mode} DQN: an update, with ReDo every {period:,}"
    yield Figure(name, between + recycling / period, "ms", plain, "without ReDo")
