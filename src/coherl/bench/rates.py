"""The rates of training and evaluation, beside Dopamine's. On Breakout, and online at epsilon 0.01."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from coherl import config, envs
from coherl.bench import arithmetic, steps
from coherl.bench.harness import GAME, Context, Figure, seconds_of, window_rate
from coherl.bench.rig import SMALL_REPLAY, TINY, Rig, Values
from coherl.gin_text import presets
from coherl.learners import learner
from coherl.play import acting, evaluate
from coherl.play.team import Team
from coherl.settings import Environment
from coherl.support.progress import Advance

_SEEDS, _EMULATORS = 5, 16
_DQN = ["online", "--agent=dqn_adam"]  # for Dopamine's script
# For each agent and network: our variants, which Dopamine's one figure stands beside.
_OFFLINE: list[tuple[str, tuple[str, ...], dict[str, Values]]] = [
    ("iqn", TINY, {"IQN, tiny network": {}}),
    ("dqn_adam", (), {"DQN, float32": {}}),
    ("iqn", (), {"IQN, float32": {}, "IQN, bfloat16": {"Agent.precision": "bfloat16"}}),
]


def offline(context: Context) -> Iterator[Figure]:
    """With the penalty on."""
    shared = {"Offline.data": str(context.play()), "Run.alpha": 0.1}
    for precision in ("float32", "bfloat16"):
        peak = arithmetic.peak_flops(precision)
        yield Figure(f"matrix-multiply peak, {precision}", peak / 1e9, "GFLOP/s")
    for agent, files, variants in _OFFLINE:
        rigs = [Rig(context, agent, files, shared | values) for values in variants.values()]
        flags = ["offline", f"--agent={agent}", *(["--tiny-network"] if files else [])]
        *rates, theirs = context.beside_dopamine(flags, *(rig.rate for rig in rigs))
        for name, rig, rate in zip(variants, rigs, rates, strict=True):
            share = None if files else rig.peak_share(rate)
            yield Figure(f"offline {name}: set-up and compiling", rig.setup_seconds, "s")
            yield Figure(f"offline {name}", rate, "updates/s", theirs, "Dopamine", share)


def online(context: Context) -> Iterator[Figure]:
    packs = {"DQN": 1, f"DQN, {_SEEDS} seeds summed": _SEEDS}
    yield from _tiny(context, "dqn_adam", SMALL_REPLAY, packs)
    yield from _tiny(context, "rainbow", {}, {"Rainbow with priorities": 1})
    rig = Rig(context, "dqn_adam", (), SMALL_REPLAY)
    ours, theirs = context.beside_dopamine(_DQN, rig.rate)
    yield Figure("online DQN, float32: set-up, compiling and warm-up", rig.setup_seconds, "s")
    yield Figure("online DQN, float32", ours, "steps/s", theirs, "Dopamine", rig.peak_share(ours))


def _tiny(context: Context, agent: str, values: Values, packs: dict[str, int]) -> Iterator[Figure]:
    """`packs` has the number of seeds behind each figure."""
    rigs = [Rig(context, agent, TINY, values, seeds) for seeds in packs.values()]
    emulators = [functools.partial(_players_rate, n, context.seconds) for n in packs.values()]
    flags = ["online", f"--agent={agent}", "--tiny-network"]
    flags += ["--restore-per"] if agent == "rainbow" else []
    *rates, theirs = context.beside_dopamine(flags, *(rig.rate for rig in rigs), *emulators)
    for index, title in enumerate(packs):
        name, ours, bare = f"online {title}, tiny network", rates[index], rates[len(rigs) + index]
        yield Figure(f"{name}: set-up, compiling and warm-up", rigs[index].setup_seconds, "s")
        yield Figure(name, ours, "steps/s", theirs, "Dopamine")
        yield Figure(f"{name}, beside the emulator", ours, "steps/s", bare, "bare emulator")


def rainbows(context: Context) -> Iterator[Figure]:
    """With the real network. Both sides sample by priority."""
    for agent in ("full_rainbow", "der"):
        flags = ["online", f"--agent={agent}", "--restore-per"]
        ours, theirs = context.beside_dopamine(flags, Rig(context, agent, (), SMALL_REPLAY).rate)
        name = f"online {presets.get(agent).title}, float32"
        yield Figure(name, ours, "steps/s", theirs, "Dopamine")


def parallel(context: Context) -> Iterator[Figure]:
    variants: Any = {"Online.num_envs": _EMULATORS}, {}, {"Online.compress_replay": False}
    rates = [Rig(context, "dqn_adam", TINY, SMALL_REPLAY | values).rate for values in variants]
    rates.append(_team_rate(GAME, _EMULATORS, context.seconds))
    many, one, raw, bare, theirs = context.beside_dopamine([*_DQN, "--tiny-network"], *rates)
    del rates  # which hold the replays
    name = f"online DQN, tiny network, {_EMULATORS} emulators"
    yield Figure(name, many, "steps/s", theirs, "Dopamine")
    yield Figure(f"{name}, beside the emulators", many, "steps/s", bare, "bare emulators")
    yield Figure("online DQN, tiny network, compressed replay", one, "steps/s", raw, "raw replay")

    values = {"Environment.game": "Pong", "Online.warmup_steps": 0, "Online.iteration_steps": 1}
    rig, name = Rig(context, "pqn", (), values), "PQN on Pong"
    num_envs, rollouts = rig.settings.online.num_envs, rig.settings.online.rollouts
    assert rollouts is not None
    updates_per_step = rollouts.epochs / rig.settings.agent.batch_size
    emulators = _team_rate("Pong", num_envs, context.seconds)
    look, _, update = steps.rollout_steps(rig.settings, rig.spec, num_lanes=1)

    def limit() -> float:
        """From the times of acting, of the updates and of the emulators, each alone."""
        network_seconds = _seconds(look) / num_envs + _seconds(update) * updates_per_step
        return 1 / (network_seconds + 1 / emulators())

    ours, bare, theirs = context.beside_dopamine(_DQN, rig.rate, limit)
    yield Figure(name, ours, "steps/s", theirs, "Dopamine's DQN")
    yield Figure(f"{name}, beside its limit", ours, "steps/s", bare, "bare emulators and network")


def evaluation(context: Context) -> Iterator[Figure]:
    """At the paper's settings, with the real network, untrained."""
    for agent, name in (("dqn_adam", "DQN"), ("iqn", "IQN")):
        values = {"Environment.game": GAME, "Evaluation.steps": 10**9}
        settings = config.load(agent, values=values).settings
        spec = envs.spec(settings.environment)
        greedy = acting.policy(settings.agent, spec, learner.initial_state(settings, spec).params)
        size = settings.evaluation.max_envs // 2
        team = np.zeros((size, spec.stack, *spec.frame_shape), spec.dtype)
        compile_seconds = seconds_of(greedy, team, np.uint32(0))
        yield Figure(f"evaluation of {name}: compiling", compile_seconds, "s")
        protocol = settings.environment, settings.evaluation
        loop = functools.partial(evaluate.episodes, greedy, *protocol, np.random.default_rng(0))
        timed = functools.partial(window_rate, loop, context.seconds)
        ours, theirs = context.beside_dopamine(["eval", f"--agent={agent}"], timed)
        step_flops = arithmetic.action_flops(settings.agent, spec, size)
        share = ours * step_flops / arithmetic.peak_flops("float32")
        yield Figure(f"evaluation of {name}", ours, "steps/s", theirs, "Dopamine", share)


def _players_rate(num_envs: int, seconds: float) -> float:
    """Random play, with each emulator sent its next action as soon as it has answered."""

    def loop(advance: Advance) -> None:
        rng = np.random.default_rng(0)
        with acting.players(Environment(GAME), [rng] * num_envs) as players:
            acting.act(players, None, 1.0, rng)
            while True:
                for player in players:
                    player.receive()
                    acting.act([player], None, 1.0, rng)
                advance(num_envs)

    return window_rate(loop, seconds)


def _team_rate(game: str, size: int, seconds: float) -> Callable[[], float]:
    """Times random play in lockstep."""
    team = Team(Environment(game), size, rng := np.random.default_rng(0))

    def loop(advance: Advance) -> None:
        while True:
            team.send(rng.integers(4, size=size))
            advance(len(team.receive().actions))

    return functools.partial(window_rate, loop, seconds)


def _seconds(step: steps.CompiledStep) -> float:
    """Of one call on zeros: the median of several, after one that compiles."""

    def call_seconds() -> float:
        arrays = jax.block_until_ready(jax.tree.map(jnp.zeros_like, step.arrays))
        return seconds_of(lambda: jax.block_until_ready(step.program(*step.static, *arrays)))

    return float(np.median([call_seconds() for _ in range(8)][1:]))
