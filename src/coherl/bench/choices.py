"""The choices in `loops/tuning.py` against their alternatives, with the real networks. It is meant for a GPU."""

from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax

from coherl.bench.harness import Context, Figure
from coherl.bench.rig import GAME, PLAY_STEPS, TINY, Rig
from coherl.learners import tuning

_SEEDS = 5
_CALL_UPDATES = (1, 2, 10, 250)


def measure(context: Context) -> Iterator[Figure]:
    # A CPU would take hours over the real network.
    files = TINY if jax.default_backend() == "cpu" else ()
    network = ", tiny network" if files else ""
    offline = {"Offline.data": str(context.play(GAME, PLAY_STEPS)), "Run.alpha": 0.1}
    rigs = [
        Rig(context, "iqn", files, offline | {"Offline.dispatch_updates": count})
        for count in _CALL_UPDATES
    ]
    for count, rate in zip(
        _CALL_UPDATES, context.medians(*(rig.rate for rig in rigs)), strict=True
    ):
        yield Figure(f"offline IQN{network}, calls of length {count}", rate, "updates/s")
    del rigs

    lanes, turns = _lanes_and_turns(context, "iqn", files, offline)
    yield Figure(
        f"offline IQN{network}, {_SEEDS} seeds as lanes", lanes, "updates/s", turns, "taking turns"
    )
    lanes, turns = _lanes_and_turns(context, "rainbow", files, {"Online.replay_frames": 100_000})
    yield Figure(
        f"online Rainbow{network}, {_SEEDS} seeds as lanes", lanes, "steps/s", turns, "taking turns"
    )


def _lanes_and_turns(
    context: Context, agent: str, files: tuple[str, ...], values: dict[str, Any]
) -> list[float]:
    """The summed rates of a pack whose runs share each call, and of one whose runs have calls of their own."""
    rigs = []
    for shares in (True, False):
        with mock.patch.object(tuning, "shares_a_call", return_value=shares):
            rigs.append(Rig(context, agent, files, values, _SEEDS))
    return context.medians(*(rig.rate for rig in rigs))
