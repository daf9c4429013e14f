"""The parts of the later agents, each against a calculation of its own. `make parity` has Dopamine and rlax."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box
from scipy import special, stats

from coherl import agents, config
from coherl.agents import core
from coherl.agents.layers import NoisyDense
from coherl.agents.networks import Outputs
from coherl.batch import Batch, Spec
from coherl.errors import UserError
from coherl.training import inputs

KEY = jax.random.key(0)
HEADS = [
    agents.Scalar(),
    agents.Categorical(atoms=5),
    agents.Quantile(4, 4, 4, 4),
    agents.FixedQuantile(atoms=5),
    agents.HLGauss(bins=5),
]
every_head = pytest.mark.parametrize("head", HEADS, ids=lambda head: type(head).__name__)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def giving(values):
    """A network with these outputs [B, A, N]. Given taus, it repeats the first for each."""

    def apply(states, taus):
        return Outputs(values if taus is None else values[:, :, [0] * len(taus)], None, taus)

    return apply


def transitions(reward, discount=0.9):
    size = len(reward)
    return Batch(None, np.arange(size) % 3, np.float32(reward), np.float32([discount] * size), None)


def td_loss(head, online, target, batch):
    return jax.jit(lambda: head.td_loss(online, target, batch, KEY)[0])()


@every_head
def test_double_q_values_the_online_networks_choice(head):
    online, target = (normal(16, 3, head.outputs_per_action, seed=seed) for seed in (1, 2))
    best, batch = head.q_values(online).argmax(axis=1), transitions(normal(16))
    assert (best != head.q_values(target).argmax(axis=1)).any()
    only_that_action = giving(target[np.arange(16), best][:, None])
    double = agents.DoubleQ()(head, giving(online), giving(target), KEY)
    assert double(batch.next_state).values.shape == target.shape  # as a user's head calls it
    np.testing.assert_allclose(
        td_loss(head, giving(online), double, batch),
        td_loss(head, giving(online), only_that_action, batch),
        rtol=1e-6,
    )


def test_double_q_refuses_munchausen_targets():
    with pytest.raises(UserError, match="choose no next action"):
        agents.DoubleQ()(agents.Quantile(munchausen=agents.Munchausen()), None, None, KEY)


def test_hl_gauss_matches_float64():
    head = agents.HLGauss()
    online, target = normal(64, 3, 51, seed=1), 3 * normal(64, 3, 51, seed=2)
    batch = transitions([*np.linspace(-12, 12, 62), -1e4, 1e4])
    edges = np.linspace(-10, 10, 52)
    q_values = special.softmax(np.float64(target), axis=2) @ (edges[1:] + edges[:-1]) / 2
    means, sigma = np.clip(batch.reward + 0.9 * q_values.max(axis=1), -10, 10), 0.75 * 20 / 51
    blurred = [stats.truncnorm((-10 - m) / sigma, (10 - m) / sigma, m, sigma) for m in means]
    masses = np.diff([each.cdf(edges) for each in blurred])
    logs = special.log_softmax(np.float64(online[np.arange(64), batch.action]), axis=1)
    np.testing.assert_allclose(jax.jit(head.q_values)(target), q_values, atol=1e-5)
    np.testing.assert_allclose(jax.jit(head.histogram)(np.float32(means)), masses, atol=1e-5)
    np.testing.assert_allclose(
        td_loss(head, giving(online), giving(target), batch),
        -(masses * logs).sum(axis=1),
        rtol=1e-5,
    )


def test_qr_dqn_by_hand():
    """Levels 1/4 and 3/4 at 0 and 3, against targets of 1 and 2. With kappa = 1/2, Huber gives 3/8 and 7/8."""
    online, target = np.float32([[[0, 3], [9, 9]]]), np.float32([[[-5, 5], [0, 2]]])
    head = agents.FixedQuantile(atoms=2, kappa=0.5)
    loss = td_loss(head, giving(online), giving(target), transitions([1], discount=0.5))
    assert loss.tolist() == [2 * 0.25 * (3 / 8 + 7 / 8) / 2]


def test_noise_is_factored_and_shared_by_the_rows():
    layer, x = NoisyDense(300, 0.1, "float32", has_noise=True), np.eye(401, 400, dtype=np.float32)
    params = jax.jit(layer.init)(KEY, x)
    noisy, quiet = jax.jit(layer.apply), jax.jit(layer.clone(has_noise=False).apply)
    kernel, bias = (params["params"][name] for name in ("kernel", "bias"))
    assert np.abs(kernel).max() == pytest.approx(1 / 20, rel=1e-3)
    np.testing.assert_allclose(quiet(params, x), x @ kernel + bias, atol=1e-7)

    outputs = np.array(noisy(params, x, rngs=KEY))
    noise = (outputs - quiet(params, x)) / (0.1 / 20)
    of_units = noise[-1]  # the last row of x is zero
    of_inputs = (noise[:-1] - of_units) @ of_units / (of_units @ of_units)
    np.testing.assert_allclose(noise[:-1] - of_units, np.outer(of_inputs, of_units), atol=1e-4)
    for factor in (of_inputs, of_units):
        assert stats.kstest(factor * np.abs(factor), "norm").pvalue > 0.01
    np.testing.assert_allclose(noisy(params, x[:2], rngs=KEY), outputs[:2], atol=1e-7)


@pytest.mark.parametrize("head", HEADS[:3], ids=lambda head: type(head).__name__)
def test_noisy_duelling_layers_suit_each_head_and_are_quiet_in_evaluation(head):
    parts = {"dense_layer": agents.Noisy(), "output_layer": agents.Duelling()}
    agent, spec = agents.Agent(head, agents.MlpTorso(8, ()), **parts), Spec(3, (6,), "float32", 1)
    shapes, states = core.network_shapes(agent, spec).params, normal(4, 6, 1)
    params = jax.tree.map(lambda shape: normal(*shape.shape), shapes)

    @jax.jit
    def both(key):
        return [core.apply(agent, spec, params, states, key, noisy) for noisy in (False, True)]

    (quiet, exploring), (_, again) = jax.device_get([both(KEY), both(jax.random.key(1))])
    assert not np.allclose(exploring.values, quiet.values)
    assert not np.allclose(exploring.values, again.values)
    advantage, value = (
        quiet.features @ layer["kernel"] + layer["bias"]
        for layer in (params["params"]["NoisyDense_1"], params["params"]["NoisyDense_2"])
    )
    advantage = advantage.reshape(4, 3, -1)
    expected = value[:, None] + advantage - advantage.mean(axis=1, keepdims=True)
    values = quiet.values if quiet.taus is None else quiet.values.mean(axis=2, keepdims=True)
    np.testing.assert_allclose(values, expected, atol=1e-4)


def test_impala_has_fifteen_convolutions_and_names_its_layers():
    shapes = core.network_shapes(
        agents.Agent(agents.Scalar(), agents.ImpalaTorso(scale=2)), Spec(4)
    )
    layers = shapes.params["params"]
    channels = [layers[f"Conv_{number}"]["bias"].size for number in range(len(layers) - 2)]
    assert channels == [32] * 5 + [64] * 10
    assert shapes.layers["stack1_block2"] == (42, 42, 32)
    assert (shapes.layers["stacks"], shapes.layers["features"]) == ((11, 11, 64), (512,))


def augmented(part, states):
    batch = Batch(states, 0, 0, 0, states)
    return jax.device_get(jax.jit(part)(batch, KEY))


def test_each_state_gets_a_shift_of_its_own_with_the_edges_repeated():
    image = np.random.default_rng(0).integers(256, size=(9, 7, 3, 2), dtype=np.uint8)
    padded = np.pad(image, ((2, 2), (2, 2), (0, 0), (0, 0)), "edge")
    crops = {padded[i : i + 9, j : j + 7].tobytes() for i in range(4) for j in range(4)}
    batch = augmented(agents.RandomShift(2, intensity=0), np.array([image] * 200))
    for states in (batch.state, batch.next_state):
        assert {state.tobytes() for state in states} == crops
    assert (batch.state != batch.next_state).any(axis=(1, 2, 3, 4)).mean() > 0.8


def test_brightness_is_scaled_and_pixels_do_not_wrap_around():
    states = np.broadcast_to(np.uint8([200, 255]), (2000, 3, 3, 2))
    grey, white = np.moveaxis(augmented(agents.RandomShift(), states).state, 3, 0)
    assert (grey == grey[:, :1, :1]).all()
    assert (grey.min(), grey.max(), white.max()) == (180, 220, 255)
    assert white.min() >= 229
    assert grey.std() == pytest.approx(9.6, rel=0.05)  # a normal clipped at 2 keeps 0.96 of its 10
    vectors = jnp.ones((4, 6, 1))
    assert (augmented(agents.RandomShift(), vectors).state == vectors).all()


@pytest.mark.parametrize(
    ("side", "bindings", "pad"), [(7, [], 1), (7, ["RandomShift.pad_pixels = 4"], 4), (36, [], 4)]
)
def test_a_small_grid_is_not_shifted_as_far_as_ataris_frames(monkeypatch, side, bindings, pad):
    arguments = {"space": Box(0, 1, (side, side), np.float32), "shown": np.zeros((side, side))}
    name = f"Grid{side}-v0"
    monkeypatch.setitem(gymnasium.registry, name, EnvSpec(name, "toy_envs:Shows", kwargs=arguments))
    loaded = config.load("drq_eps", (), bindings, {"Environment.game": name})
    assert inputs.check(loaded).settings.agent.augmentation.pad_pixels == pad
