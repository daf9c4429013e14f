"""The leverage penalty and the controls, against float64 NumPy and in training."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special

from coherl import config, losses, probe
from coherl.agents import core
from coherl.batch import Batch, Spec
from coherl.errors import UserError
from coherl.losses import penalties

LEVERAGE = losses.Leverage()


def of_features(features):
    return losses.PenaltyInputs(features, None, None, None)


@functools.partial(jax.jit, static_argnums=0)
def step(leverage, state, features):
    """The next state, the penalty and its gradient."""
    penalty, state = leverage.advance(of_features(features), state)
    return state, *jax.value_and_grad(lambda features: penalty(of_features(features)))(features)


def last_step(batches, leverage=LEVERAGE):
    state = leverage.initial_state(batches[0].shape[1])
    for features in batches:
        state, value, gradient = step(leverage, state, features)
    return jax.device_get((state, value, gradient))


def relu_batches(count, rows=32, width=8, seed=0):
    rng = np.random.default_rng(seed)
    return np.float32(
        np.maximum(rng.laplace(size=(count, rows, width)) @ rng.normal(size=(width, width)), 0)
    )


def naive_penalty(batches, leverage=LEVERAGE):
    """From the definition in docs/penalty.md, in float64."""
    count, rows, width = np.shape(batches)
    scaled = [z / np.sqrt((z**2).sum() / rows) for z in np.float64(batches)]
    weights = np.exp(-np.arange(count)[::-1] * rows / (leverage.memory_rows_per_unit * width))
    moment = np.average([z.T @ z / rows for z in scaled], axis=0, weights=weights)
    scores = np.diag(
        scaled[-1] @ np.linalg.inv(moment + leverage.ridge / width * np.eye(width)) @ scaled[-1].T
    )
    return np.log(np.mean(scores**leverage.power) ** (1 / leverage.power) / scores.mean())


def numerical_gradient(function, point, size=1e-5):
    nudges = size * np.eye(point.size).reshape(-1, *point.shape)
    return np.reshape([function(point + h) - function(point - h) for h in nudges], point.shape) / (
        2 * size
    )


@pytest.mark.parametrize(
    "leverage", [LEVERAGE, losses.Leverage(power=16.0, ridge=0.5, memory_rows_per_unit=20.0)]
)
@pytest.mark.parametrize("count", [1, 12])
def test_leverage_matches_its_definition(leverage, count):
    batches = relu_batches(count)
    assert last_step(batches, leverage)[1] == pytest.approx(
        naive_penalty(batches, leverage), rel=1e-4
    )


def test_on_the_first_minibatch_the_gradient_is_the_definitions():
    (features,) = relu_batches(1)
    expected = numerical_gradient(lambda z: naive_penalty([z]), np.float64(features))
    np.testing.assert_allclose(
        last_step([features])[2], expected, atol=1e-4 * np.abs(expected).max()
    )


def test_later_the_gradient_follows_that_of_a_model_whose_past_features_move_too():
    """Under a linear map of all features only the ridge changes a leverage, so no direction is worth giving up."""
    leverage = losses.Leverage(ridge=1e-3, memory_rows_per_unit=500.0)
    rng = np.random.default_rng(0)
    batches = np.float32(rng.normal(size=(1500, 32, 8)))
    # The outliers all lie along one unit.
    batches[:, :, 0] *= 1 + 5 * (rng.random((1500, 32)) < 0.05)

    def pull(state, features):
        state, _, gradient = step(leverage, state, features)
        return state, features.T @ gradient  # [D, D]: the gradient by the map, at the identity

    pulls = np.asarray(jax.lax.scan(pull, leverage.initial_state(8), batches)[1])[300:]
    assert np.linalg.norm(pulls.mean(axis=0)) < 0.1 * np.linalg.norm(pulls, axis=(1, 2)).mean()


@pytest.mark.parametrize("scale", [1e-25, 1e-3, 1e25])
def test_leverage_neither_sees_nor_changes_the_scale(scale):
    batches = relu_batches(6)
    state, value, gradient = last_step(batches)
    drifting = batches * np.float32(scale * np.arange(1, 7))[:, None, None]
    scaled_state, scaled_value, scaled_gradient = last_step(drifting)
    chex.assert_trees_all_close((scaled_state, scaled_value), (state, value), rtol=1e-4, atol=1e-7)
    np.testing.assert_allclose(
        scaled_gradient * 6 * scale, gradient, atol=1e-4 * np.abs(gradient).max()
    )
    assert abs(np.vdot(gradient, batches[-1])) < 1e-5 * np.linalg.norm(gradient) * np.linalg.norm(
        batches[-1]
    )


def test_the_running_moment_tells_apart_rows_that_one_minibatch_cannot():
    batches = np.float32(np.random.default_rng(0).normal(size=(60, 8, 32)))
    batches[:, :, 0] *= 0.2
    batches[-1, 0, 0] = 2  # far out in a direction in which states differ little
    assert last_step(batches[-1:])[1] < 1e-3
    _, value, gradient = last_step(batches)
    assert value > 0.1
    # Descent draws that state in along that direction.
    assert gradient[0, 0] > 0.9 * np.linalg.norm(gradient[0])


def test_collapsed_and_dead_features_stay_finite():
    rng = np.random.default_rng(0)
    rank_one = np.float32(rng.random((3, 32, 1)) * rng.random(512))
    rank_one[:, 0] = 0
    dead = np.zeros((32, 512), np.float32)
    for batches in ([dead], rank_one, [dead, *rank_one, dead]):
        chex.assert_tree_all_finite(last_step(batches, losses.Leverage(ridge=1e-3)))
    chex.assert_trees_all_equal(last_step([dead, *rank_one, dead])[0], last_step(rank_one)[0])


@jax.jit
def fit_toy(alpha, seed):
    """Regression on heavy-tailed inputs. Gives the features of 8,192 fresh inputs, and the squared error on them."""
    keys = jax.random.split(jax.random.key(seed), 4)
    optimizer = optax.adam(3e-3)

    def forward(layers, key, count):
        inputs = features = jax.random.laplace(key, (count, 8))
        for weights, biases in layers[:-1]:
            features = jax.nn.relu(features @ weights + biases)
        targets = jnp.sin(inputs[:, 0]) + jnp.tanh(inputs[:, 1] * inputs[:, 2])
        return features, ((features @ layers[-1] - targets) ** 2).mean()

    def loss(layers, state, key):
        features, error = forward(layers, key, 32)
        penalty, state = LEVERAGE.advance(of_features(jax.lax.stop_gradient(features)), state)
        return penalties.mix(error, penalty(of_features(features)), alpha, 1.0), state

    def update(carry, key):
        layers, moments, state = carry
        gradients, state = jax.grad(loss, has_aux=True)(layers, state, key)
        steps, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(layers, steps), moments, state), None

    layers = [
        (jax.random.normal(keys[0], (8, 64)) / 4, jnp.zeros(64)),
        (jax.random.normal(keys[1], (64, 32)) / 8, jnp.zeros(32)),
        jnp.zeros(32),
    ]
    start = (layers, optimizer.init(layers), LEVERAGE.initial_state(32))
    (layers, _, _), _ = jax.lax.scan(update, start, jax.random.split(keys[2], 1500))
    return forward(layers, keys[3], 8192)


@pytest.mark.filterwarnings("ignore::coherl.probe.ProbeWarning")
def test_leverage_lowers_held_out_effective_dimension_and_keeps_rank_norm_and_fit():
    def medians(alpha):
        rows = []
        for seed in range(5):  # a maximum is noisy: one dying unit raises it tenfold
            features, error = fit_toy(alpha, seed)
            result = probe.effective_dimension(features)
            spread = result.singular_values[16] / result.singular_values[0]
            rows.append((result.d_eff, result.rank, spread, np.linalg.norm(features), error))
        return np.median(rows, axis=0)

    d_eff, rank, spread, norm, error = medians(0.05) / medians(0.0)
    assert d_eff < 0.6
    assert rank >= 31 / 32
    assert spread > 0.7  # the weaker directions have not merely stayed above the cut-off
    assert 0.8 < norm < 1.25
    assert error < 1.5


def cql(features, next_features, q_values, actions):
    return np.mean(special.logsumexp(q_values, axis=1) - q_values[np.arange(len(actions)), actions])


@pytest.mark.parametrize(
    ("regularizer", "naive"),
    [
        (losses.FeatureNorm(), lambda features, *_: np.mean(np.linalg.norm(features, axis=1) ** 2)),
        (
            losses.DR3(),
            lambda features, following, *_: np.trace(features @ following.T) / len(features),
        ),
        (losses.CQL(), cql),
    ],
)
@pytest.mark.parametrize("scale", [1, 1000])
def test_the_controls_and_their_gradients_match_their_formulas(regularizer, naive, scale):
    rng = np.random.default_rng(0)
    inputs = [np.float32(scale * rng.normal(size=(5, width))) for width in (4, 4, 3)]
    actions, exact = rng.integers(3, size=5), [np.float64(part) for part in inputs]
    value, gradients = jax.jit(
        jax.value_and_grad(lambda x: regularizer(losses.PenaltyInputs(*x, actions)))
    )(inputs)
    assert value == pytest.approx(naive(*exact, actions), rel=1e-5)
    for n, gradient in enumerate(gradients):
        expected = numerical_gradient(
            lambda x, n=n: naive(*exact[:n], x, *exact[n + 1 :], actions), exact[n], 1e-4
        )
        np.testing.assert_allclose(gradient, expected, rtol=1e-4, atol=1e-5)


SPEC, KEY = Spec(3), jax.random.key(0)


def tiny(regularizer):
    return dataclasses.replace(
        config.load("dqn_adam", ["tiny_network.gin"]).settings.agent, regularizer=regularizer
    )


def atari_batch(seed):
    rng = np.random.default_rng(seed)
    state, next_state = rng.integers(256, size=(2, 8, 84, 84, 4), dtype=np.uint8)
    return Batch(state, rng.integers(3, size=8), *rng.random((2, 8), np.float32), next_state)


def test_dr3_is_dopamines_on_relu_features_and_counts_pairs_that_end_an_episode():
    features, following = np.float32([[1, 2], [0, 3], [4, 0]]), np.float32([[2, 1], [5, 0], [2, 7]])
    batch = Batch(None, None, None, np.float32([0.99, 0.99, 0]), None)
    inputs = losses.PenaltyInputs(features, following, None, None, batch=batch)
    assert losses.DR3()(inputs) == pytest.approx((4 + 0 + 8) / 3)
    # Dopamine takes each product's absolute value. That changes no gradient, even at a product of 0.
    ours = jax.grad(lambda x: losses.DR3()(dataclasses.replace(inputs, features=x)))(features)
    theirs = jax.grad(lambda x: jnp.abs(jnp.einsum("ij,ij->i", x, following)).mean())(features)
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)


def test_the_update_gives_a_regularizer_the_online_networks_view_of_the_minibatch():
    agent = tiny(lambda inputs: losses.DR3()(inputs) + losses.CQL()(inputs))
    batch, state = atari_batch(0), core.init(agent, SPEC, KEY, 0.1)
    now, then = (
        jax.jit(core.apply, static_argnums=(0, 1))(agent, SPEC, state.params, states, None)
        for states in (batch.state, batch.next_state)
    )
    expected = np.vdot(now.features, then.features) / 8 + cql(
        None, None, np.float64(now.values[..., 0]), batch.action
    )
    state = state._replace(target_params=jax.tree.map(jnp.zeros_like, state.params))
    _, found = jax.jit(core.update, static_argnums=(0, 1))(agent, SPEC, state, batch, 1.0, KEY, 1)
    assert found.penalty == pytest.approx(expected, rel=1e-5)


def test_runs_under_vmap_each_keep_their_own_moment():
    agent = tiny(LEVERAGE)

    def update(state, batch):
        return core.update(agent, SPEC, state, batch, 1.0, KEY, 1)[0]

    def stacked(states):
        return jax.tree.map(lambda *leaves: np.stack(leaves), *states)

    runs = [
        core.init(agent, SPEC, jax.random.key(seed), alpha) for seed, alpha in enumerate([0.0, 0.5])
    ]
    together, each, at_once = stacked(runs), jax.jit(update), jax.jit(jax.vmap(update, (0, None)))
    for batch in map(atari_batch, range(4)):
        runs, together = [each(state, batch) for state in runs], at_once(together, batch)
    chex.assert_trees_all_close(together, stacked(runs), rtol=1e-3, atol=1e-5)
    decay = np.exp(-8 / (8 * 16))
    np.testing.assert_allclose(
        together.regularizer_state.batches, (decay ** np.arange(4)).sum(), rtol=1e-6
    )


@pytest.mark.parametrize("binding", ["power = 1", "ridge = 1e-6", "memory_rows_per_unit = 0"])
def test_wrong_settings_are_refused(binding):
    with pytest.raises(UserError, match=f"Leverage.{binding.split()[0]} must be"):
        config.load("iqn", (), ["Agent.regularizer = @Leverage()", f"Leverage.{binding}"])
