"""What holds for every preset."""

import dataclasses
import functools

import chex
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from coherl import config
from coherl.agents import core, objective
from coherl.backend import compiling
from coherl.batch import Batch, Spec

SPEC, KEY = Spec(3), jax.random.key(0)
update, apply = (jax.jit(each, static_argnums=(0, 1)) for each in (core.update, core.apply))

every_agent = pytest.mark.parametrize("name", config.AGENTS)
# These have no part that the others lack.
COVERED = {"dqn_adam", "rainbow", "der"}
every_update = pytest.mark.parametrize("name", sorted({*config.AGENTS} - COVERED))


@functools.cache
def tiny(name, **changes):
    return dataclasses.replace(config.load(name, ["tiny_network.gin"]).settings.agent, **changes)


def batch(seed=0):
    rng = np.random.default_rng(seed)
    state, next_state = rng.integers(256, size=(2, 8, 84, 84, 4), dtype=np.uint8)
    return Batch(
        state,
        rng.integers(3, size=8),
        np.float32(rng.normal(size=8)),
        np.float32([0.99] * 7 + [0]),
        next_state,
    )


@functools.cache
def start(agent):
    """Random weights, and an optimizer's state of zeros. `core.init` would take as long to compile as the update."""
    rng = np.random.default_rng(0)
    state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), core.shapes(agent, SPEC))
    params = jax.tree.map(lambda x: np.float32(rng.normal(0, 0.2, x.shape)), state.params)
    return state._replace(params=params, target_params=params)


def step(agent, alpha=0.0, weights=(1,) * 8, tick=1):
    state = start(agent)._replace(alpha=np.float32(alpha))
    sequence = objective.blank_sequence(dataclasses.replace(agent, batch_size=8), SPEC)
    given = batch(), np.float32(weights), KEY, tick
    return jax.device_get((state, *update(agent, SPEC, state, *given, sequence=sequence)))


@every_agent
def test_the_real_network_exposes_512_features(name):
    agent = config.load(name).settings.agent
    assert core.network_shapes(agent, SPEC).layers["features"] == (512,)


@every_agent
@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_second_derivatives_can_be_taken_on_any_backend(name, backend):
    agent = config.load(name, values={"Agent.precision": "bfloat16"}).settings.agent
    params, given = core.network_shapes(agent, SPEC).params, batch()

    def total(params):
        q_values = core.view.function(agent, SPEC, (), params, given.state).q_values
        losses = core.td_losses.function(agent, SPEC, params, params, given, 0)
        return q_values.sum() + losses.sum()

    with compiling.targeting(backend):
        curvature = jax.eval_shape(lambda p: jax.jvp(jax.grad(total), (p,), (p,))[1], params)
    chex.assert_trees_all_equal_shapes(curvature, params)


def test_alpha_zero_is_no_regularizer():
    """Two compiled programs may round the same sums differently."""
    (_, with_it, _), (_, without, _) = step(tiny("dqn")), step(tiny("dqn", regularizer=None))
    chex.assert_trees_all_close(with_it, without, rtol=1e-5, atol=1e-9)


@every_update
def test_the_penalty_changes_the_weights_but_not_the_priorities(name):
    (_, plain, plain_losses), (_, penalized, losses) = (
        step(tiny(name)),
        step(tiny(name), alpha=0.25),
    )
    assert not np.array_equal(
        *(jax.flatten_util.ravel_pytree(state.params)[0] for state in (plain, penalized))
    )
    assert np.array_equal(losses.td, plain_losses.td)
    mixed = 0.75 * losses.td.mean() + 0.25 * losses.penalty
    assert losses.total == pytest.approx(mixed + 5 * losses.scalars.get("loss/SPR", 0), rel=1e-5)


@every_update
def test_weights_scale_the_td_loss_only(name):
    weights = np.linspace(0, 1, 8)
    plain, weighted = step(tiny(name), 0.5)[2], step(tiny(name), 0.5, weights)[2]
    assert weighted.td_loss == pytest.approx(np.mean(weights * plain.td), rel=1e-5)
    assert weighted.penalty == plain.penalty


@every_update
def test_the_target_is_copied_only_when_due(name):
    if name not in ("drq_eps", "spr"):  # which copy it after every update
        before, after, _ = step(tiny(name), tick=7999)
        chex.assert_trees_all_equal(after.target_params, before.params)
    _, after, _ = step(tiny(name), tick=8000)
    chex.assert_trees_all_equal(after.target_params, after.params)


def test_the_penalty_reads_the_features_that_the_probe_reads():
    agent = tiny("dqn", penalty_scale=1 / 16)
    before, _, losses = step(agent, alpha=0.1)
    view = core.view(agent, SPEC, ("features",), before.params, batch().state)
    features = np.float64(view.layers["features"])
    assert losses.penalty == pytest.approx(special.logsumexp((features**2).sum(axis=1)), rel=1e-5)
    assert losses.total == pytest.approx(0.9 * losses.td_loss + 0.1 * losses.penalty / 16, rel=1e-5)


def test_iqn_matches_a_numpy_network():
    agent = tiny("iqn")
    params = start(agent).params

    def dense(number, x):
        layer = params["params"][f"Dense_{number}"]
        return x @ np.float64(layer["kernel"]) + np.float64(layer["bias"])

    outputs = apply(agent, SPEC, params, batch().state, None)
    taus = (np.arange(8) + 0.5) / 8
    embedding = np.maximum(dense(0, np.cos(np.pi * np.outer(taus, np.arange(1, 65)))), 0)
    for state, features, values in zip(
        batch().state, outputs.features, outputs.values, strict=True
    ):
        hidden = np.maximum(dense(1, state[::21, ::21].ravel() / 255 * embedding), 0)
        np.testing.assert_allclose(features, hidden.mean(axis=0), atol=1e-4)
        np.testing.assert_allclose(values, dense(2, hidden).T, atol=1e-4)


def test_acting_takes_the_environments_layout():
    agent = tiny("dqn")
    params = start(agent).params
    states = np.concatenate([batch(seed).state for seed in range(8)])
    best = apply(agent, SPEC, params, states, None).values[:, :, 0].argmax(axis=1)
    assert len(set(best.tolist())) > 1
    assert np.array_equal(
        core.greedy(agent, SPEC, params, states.transpose(0, 3, 1, 2), 0)[0], best
    )


def test_a_regularizer_that_gives_nan_cannot_touch_a_run_at_alpha_zero():
    agent = tiny("dqn", regularizer=lambda inputs: jnp.sqrt(-1 - inputs.next_features).sum())
    chex.assert_trees_all_equal(step(agent)[1], step(tiny("dqn"))[1])
    assert np.isnan(step(agent, alpha=0.1)[2].total)
