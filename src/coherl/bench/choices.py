"""The choices in `learners/tuning.py` against their alternatives, with the real networks. It is meant for a GPU."""

from collections.abc import Iterator
from unittest import mock

import jax

from coherl.bench.harness import Context, Figure
from coherl.bench.rig import SMALL_REPLAY, TINY, Rig
from coherl.learners import tuning

_SEEDS = 5
_CALL_UPDATES = (1, 2, 10, 250)


def measure(context: Context) -> Iterator[Figure]:
    # A CPU would take hours over the real network.
    files = TINY if jax.default_backend() == "cpu" else ()
    network = ", tiny network" if files else ""
    offline = {"Offline.data": str(context.play()), "Run.alpha": 0.1}
    lengths = [offline | {"Offline.dispatch_updates": count} for count in _CALL_UPDATES]
    rates = context.medians(*(Rig(context, "iqn", files, values).rate for values in lengths))
    for count, rate in zip(_CALL_UPDATES, rates, strict=True):
        yield Figure(f"offline IQN{network}, calls of length {count}", rate, "updates/s")

    for name, agent, values, unit in (
        ("offline IQN", "iqn", offline, "updates/s"),
        ("online Rainbow", "rainbow", SMALL_REPLAY, "steps/s"),
    ):
        timings = []  # of a pack whose runs share each call, and of one whose runs take turns
        for shares in (True, False):
            with mock.patch.object(tuning, "shares_a_call", return_value=shares):
                timings.append(Rig(context, agent, files, values, _SEEDS).rate)
        lanes, turns = context.medians(*timings)
        yield Figure(
            f"{name}{network}, {_SEEDS} seeds as lanes", lanes, unit, turns, "taking turns"
        )
