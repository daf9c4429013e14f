"""What a regularizer, a remedy, a method or a choice in `learners/tuning.py` costs, with the real networks on Atari."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax import Array

from coherl import config, losses
from coherl.agents import Agent, TrainState, core, objective
from coherl.agents.objective import Losses
from coherl.backend import compiling
from coherl.batch import Batch, Spec
from coherl.bench.harness import Context, Figure, window_rate
from coherl.bench.rig import SMALL_REPLAY, TINY, Rig, Values
from coherl.gin_text.syntax import Reference
from coherl.learners import tuning
from coherl.losses.penalties import PenaltyInputs, State
from coherl.remedies import ReDo

_SPEC, _ALPHA, _SEEDS = Spec(num_actions=4), 0.1, 5
_REGULARIZERS = (losses.LogSumExp, losses.Leverage, losses.FeatureNorm, losses.DR3, losses.CQL)
_CALL_UPDATES = (1, 2, 10, 250)
_REDO = {"Agent.hooks": (Reference("ReDo"),)}
_SHORT_PERIOD = 2  # the shortest that compiles as the default does

Timing = Callable[[], float]  # milliseconds per step


def penalties(context: Context) -> Iterator[Figure]:
    agent = config.load("iqn").settings.agent
    regularizers = [None, *(kind() for kind in _REGULARIZERS)]
    updates = (_update(dataclasses.replace(agent, regularizer=r), context) for r in regularizers)
    alone, plain, *penalized = context.medians(_leverage_alone(agent, context), *updates)
    for kind, spent in zip(_REGULARIZERS, penalized, strict=True):
        yield Figure(f"IQN update with {kind.__name__}", spent, "ms", plain, "no regularizer")
    # On a CPU the difference between two whole updates is smaller than their noise.
    baseline = "IQN update with no regularizer"
    yield Figure("Leverage and its gradient alone", alone, "ms", plain, baseline)


def _update(agent: Agent, context: Context) -> Timing:
    rng, key, size = np.random.default_rng(0), jax.random.key(0), agent.batch_size
    states, next_states = rng.integers(256, size=(2, size, *_SPEC.state_shape), dtype=np.uint8)
    rewards, discounts = rng.random((2, size), np.float32)
    actions = rng.integers(_SPEC.num_actions, size=size)
    batch = Batch(states, actions, rewards, discounts, next_states)

    if sequence := objective.blank_sequence(agent, _SPEC):
        sequence = sequence._replace(
            states=rng.integers(256, size=sequence.states.shape, dtype=np.uint8)
        )

    def step(state: TrainState, data: Any) -> tuple[TrainState, Losses]:
        tick = jax.numpy.int32(1)
        return core.update(agent, _SPEC, state, data[0], 1.0, key, tick, sequence=data[1])

    return _timing(step, core.init(agent, _SPEC, key, _ALPHA), (batch, sequence), context.seconds)


def methods(context: Context) -> Iterator[Figure]:
    spr = config.load("spr").settings.agent
    tuning.keep_scratch_memory(spr, _SPEC, jax.default_backend())
    milliseconds = _update(spr, context)
    ours, theirs = context.beside_dopamine(["update", "--agent=spr"], lambda: 1000 / milliseconds())
    yield Figure("SPR's update alone", ours, "updates/s", theirs, "Dopamine")

    offline = {"Offline.data": str(context.play())}
    names = {"bc": "BC", "bcq": "BCQ", "spr": "SPR, with sequences from tiles"}
    rigs = [Rig(context, agent, (), offline) for agent in ("dqn_adam", *names)]
    dqn, *rates = context.medians(*(rig.rate for rig in rigs))
    for name, rate in zip(names.values(), rates, strict=True):
        yield Figure(f"offline {name}", rate, "updates/s", dqn, "DQN")


def _leverage_alone(agent: Agent, context: Context) -> Timing:
    leverage, width = losses.Leverage(), agent.network(_SPEC).torso.width

    def step(state: State, features: Array) -> tuple[State, Any]:
        # It reads only the first.
        inputs = PenaltyInputs(features, features, features, features)
        penalty, state = leverage.advance(inputs, state)
        return state, jax.value_and_grad(
            lambda features: penalty(dataclasses.replace(inputs, features=features))
        )(features)

    features = np.random.default_rng(0).random((agent.batch_size, width), np.float32)
    return _timing(step, leverage.initial_state(width), features, context.seconds)


def _timing(step: Callable[..., tuple[Any, Any]], state: Any, data: Any, seconds: float) -> Timing:
    """Compiles `step`, which maps its state and `data` to the next state and a result."""
    compiled, data = compiling.jit(static=0, donate=0)(step), jax.device_put(data)

    def loop(advance: Callable[[int], object]) -> None:
        nonlocal state
        while True:
            state, _ = compiled(state, data)
            advance(1)

    return lambda: 1000 / window_rate(loop, seconds, wait=lambda: jax.block_until_ready(state))


def remedies(context: Context) -> Iterator[Figure]:
    yield from _redo(context, "offline", {"Offline.data": str(context.play())})
    yield from _redo(context, "online", SMALL_REPLAY)


def _redo(context: Context, mode: str, shared: Values) -> Iterator[Figure]:
    """On a CPU no window holds a whole period, so the recycling is timed at a short one and spread out."""
    variants: list[Values] = [{}, _REDO, _REDO | {"ReDo.period_updates": _SHORT_PERIOD}]
    rigs = [Rig(context, "dqn_adam", (), shared | values) for values in variants]
    for rig in rigs:
        rig.rate()  # an update that recycles is compiled when it is first due
    steps = 1 if mode == "offline" else rigs[0].settings.online.update_period_steps  # of an update
    rates = context.medians(*(rig.rate for rig in rigs))
    plain, between, often = (1000 * steps / rate for rate in rates)
    recycling, period = _SHORT_PERIOD * (often - between), ReDo().period_updates
    yield Figure(f"{mode} DQN: one recycling", recycling, "ms", plain, "an update without ReDo")
    name = f"{mode} DQN: an update, with ReDo every {period:,}"
    yield Figure(name, between + recycling / period, "ms", plain, "without ReDo")


def choices(context: Context) -> Iterator[Figure]:
    """It is meant for a GPU. A CPU would take hours over the real network."""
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
        title = f"{name}{network}, {_SEEDS} seeds as lanes"
        yield Figure(title, lanes, unit, turns, "taking turns")
