"""Runs with many emulators, each beside Dopamine's DQN and beside its limit."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from coherl.bench import steps, window
from coherl.bench.harness import GAME, Context, Figure, seconds_of
from coherl.bench.rig import SMALL_REPLAY, TINY, Rig
from coherl.play.team import Team
from coherl.settings import Environment
from coherl.support.progress import Advance

_DQN = ["online", "--agent=dqn_adam"]
_EMULATORS = 16


def measure(context: Context) -> Iterator[Figure]:
    for suite in (_tiny_dqn, _pqn):
        yield from suite(context)


def _tiny_dqn(context: Context) -> Iterator[Figure]:
    variants: tuple[dict[str, Any], ...]
    variants = {"Online.num_envs": _EMULATORS}, {}, {"Online.compress_replay": False}
    rates = [Rig(context, "dqn_adam", TINY, SMALL_REPLAY | values).rate for values in variants]
    emulators = functools.partial(_emulator_rate, _team(GAME, _EMULATORS), context.seconds)
    many, one, raw, bare, theirs = context.beside_dopamine(
        [*_DQN, "--tiny-network"], *rates, emulators
    )
    name = f"online DQN, tiny network, {_EMULATORS} emulators"
    yield Figure(name, many, "steps/s", theirs, "Dopamine")
    yield Figure(f"{name}, beside the emulators", many, "steps/s", bare, "bare emulators")
    yield Figure("online DQN, tiny network, compressed replay", one, "steps/s", raw, "raw replay")


def _pqn(context: Context) -> Iterator[Figure]:
    """The limit is the time of the emulators, of acting and of the updates, each alone, added up."""
    rig = Rig(
        context,
        "pqn",
        (),
        {"Environment.game": "Pong", "Online.warmup_steps": 0, "Online.iteration_steps": 1},
    )
    online = rig.settings.online
    assert online.rollouts is not None
    team = _team("Pong", online.num_envs)
    look, _, update = steps.rollout_steps(rig.settings, rig.spec, num_lanes=1)

    def limit() -> float:
        updates_per_step = online.rollouts.epochs / rig.settings.agent.batch_size  # type: ignore[union-attr]
        network_seconds = _seconds(look) / online.num_envs + _seconds(update) * updates_per_step
        return 1 / (network_seconds + 1 / _emulator_rate(team, context.seconds))

    ours, bare, theirs = context.beside_dopamine(_DQN, rig.rate, limit)
    yield Figure("PQN on Pong", ours, "steps/s", theirs, "Dopamine's DQN")
    yield Figure(
        "PQN on Pong, beside its limit", ours, "steps/s", bare, "bare emulators and network"
    )


def _team(game: str, size: int) -> Team:
    return Team(Environment(game), size, np.random.default_rng(0))


def _emulator_rate(team: Team, seconds: float) -> float:
    def loop(advance: Advance) -> None:
        rng = np.random.default_rng(0)
        while True:
            team.send(rng.integers(4, size=len(team.is_first)))
            advance(len(team.receive().actions))

    return window.rate(loop, seconds)


def _seconds(step: steps.CompiledStep) -> float:
    """Of one call on zeros: the median of several, after one that compiles."""

    def call_seconds() -> float:
        arrays = jax.block_until_ready(jax.tree.map(jnp.zeros_like, step.arrays))
        return seconds_of(lambda: jax.block_until_ready(step.program(*step.static, *arrays)))

    return float(np.median([call_seconds() for _ in range(8)][1:]))
