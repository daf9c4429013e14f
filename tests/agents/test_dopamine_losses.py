"""Heads, optimizers and networks against what Dopamine's own functions gave."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special

from coherl import agents, config
from coherl.agents import core
from coherl.agents.networks import Outputs
from coherl.batch import Batch, Spec
from coherl.losses import td

from support import DOPAMINE

with np.load(DOPAMINE / "losses.npz") as stored:
    F = dict(stored)


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-6)


def table(values):
    """A lookup table in place of a network."""
    return lambda states, taus: Outputs(values, None, taus)


def losses_and_gradient(head, prefix, values, next_values, weights=1.0):
    discount = F[f"{prefix}_discount"] * (1.0 - F["batch_terminal"])
    batch = Batch(None, F["batch_action"], F["batch_reward"], discount, None)

    def loss(values):
        per_sample, _ = head.td_loss(table(values), table(next_values), batch, jax.random.key(0))
        return jnp.mean(weights * per_sample), per_sample

    return jax.jit(jax.value_and_grad(loss, has_aux=True))(values)


@pytest.mark.parametrize("kind", ["huber", "mse"])
def test_dqn(kind):
    tables = F["dqn_q"][:, :, None], F["dqn_next_q"][:, :, None]
    (loss, per_sample), gradient = losses_and_gradient(agents.Scalar(kind), "dqn", *tables)
    close(per_sample, F[f"dqn_{kind}_per_sample"])
    close(loss, F[f"dqn_{kind}_loss"])
    close(gradient[:, :, 0], F[f"dqn_{kind}_grad"])


def test_c51():
    tables = F["c51_logits"], F["c51_next_logits"]
    (loss, per_sample), gradient = losses_and_gradient(
        agents.Categorical(), "c51", *tables, F["c51_weight"]
    )
    close(per_sample, F["c51_per_sample"])
    close(loss, F["c51_loss"])
    close(gradient, F["c51_grad"])


def test_the_projection():
    close(
        td.project(F["projection_atoms"], F["projection_probs"], F["projection_support"]),
        F["projection_out"],
    )


@pytest.mark.parametrize("shift", [0, 2])
def test_a_target_that_lands_on_an_atom_keeps_its_mass(shift):
    support, probabilities = (
        agents.Categorical(21).support,
        np.random.default_rng(0).dirichlet(np.ones(21)),
    )
    expected = np.bincount(np.minimum(np.arange(21) + shift, 20), probabilities)
    close(td.project(support[None] + shift, probabilities[None], support)[0], expected)


@pytest.mark.parametrize("kappa", [1, 2])
def test_iqn(kappa, monkeypatch):
    """Dopamine drew taus per sample here, and a batch of ours shares them, so each sample is a batch."""
    head = agents.Quantile(online_samples=5, target_samples=7, policy_samples=3, kappa=kappa)

    def sample_loss(z, next_z, taus, action, reward, terminal):
        monkeypatch.setattr(jax.random, "uniform", lambda key, shape: jnp.resize(taus, shape))
        batch = Batch(
            None, action[None], reward[None], F["iqn_discount"] * (1.0 - terminal[None]), None
        )
        return head.td_loss(table(z.T[None]), table(next_z.T[None]), batch, None)[0][0]

    next_z = np.concatenate([F["iqn_next_z_select"], F["iqn_next_z"]], axis=1)
    rest = next_z, F["iqn_tau"], F["batch_action"], F["batch_reward"], F["batch_terminal"]
    loss, gradient = jax.jit(jax.value_and_grad(lambda z: jax.vmap(sample_loss)(z, *rest).mean()))(
        F["iqn_z"]
    )
    close(loss, F[f"iqn_kappa{kappa}_loss"])
    close(gradient, F[f"iqn_kappa{kappa}_grad"])


@pytest.mark.parametrize("spread", [0.02, 1.0, 1000.0])
def test_munchausen_against_float64(spread):
    rng = np.random.default_rng(0)
    signs = np.array([[-1, 1], [1, -1], [-1, 1], [1, 1]])[:, :, None]
    now, later = (
        np.float32(spread * signs + min(spread, 1) * rng.normal(size=(4, 2, n))) for n in (3, 3 + 4)
    )
    if spread == 1000:  # float32 cannot resolve a near tie this far from zero
        now[3], later[3] = now[0], later[0]
    online = rng.normal(size=(4, 2, 5)).astype(np.float32)
    batch = Batch(
        "now",
        np.array([0, 0, 1, 1]),
        np.float32([1, 0, -1, 0]),
        np.float32([0.99, 0.99, 0, 0.99]),
        "later",
    )
    head = agents.Quantile(5, 4, 3, munchausen=agents.Munchausen())

    def target(states, taus):
        return Outputs(jnp.asarray({"now": now, "later": later}[states]), None, taus)

    actual, outputs = jax.device_get(
        jax.jit(lambda key: head.td_loss(table(online), target, batch, key))(jax.random.key(0))
    )

    for i, (action, reward, discount) in enumerate(zip(*batch[1:4], strict=True)):
        log_policy, next_log_policy = (
            special.log_softmax(np.float64(z[i, :, :3]).mean(1) / 0.03) for z in (now, later)
        )
        soft_values = np.exp(next_log_policy) @ (later[i, :, 3:] - 0.03 * next_log_policy[:, None])
        targets = reward + 0.9 * np.clip(0.03 * log_policy[action], -1, 0) + discount * soft_values
        expected = sum(
            abs(float(tau) - (t < z)) * special.huber(1, t - z) / 4
            for tau, z in zip(outputs.taus, np.float64(online[i, action]), strict=True)
            for t in targets
        )
        assert actual[i] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("agent", "expected"),
    [
        ("dqn", "rmsprop"),
        ("dqn_adam", "adam_dqn"),
        ("rainbow", "adam_dqn"),
        ("iqn", "adam_iqn"),
        ("miqn", "adam_iqn"),
    ],
)
def test_the_presets_optimizers(agent, expected):
    optimizer, params = config.load(agent).settings.agent.optimizer(), F["opt_params0"]
    state = optimizer.init(params)
    for gradient, after in zip(F["opt_grads"], F[f"opt_{expected}"], strict=True):
        step, state = optimizer.update(gradient, state)
        params = optax.apply_updates(params, step)
        np.testing.assert_allclose(params, after, rtol=0, atol=2e-7)


@pytest.mark.parametrize("agent", ["dqn", "rainbow", "iqn"])
def test_parameter_names_shapes_and_initial_ranges(agent):
    expected = json.loads((DOPAMINE / "param_trees.json").read_text())["networks"][agent]
    params = core.init(config.load(agent).settings.agent, Spec(4), jax.random.key(0), 0.0).params[
        "params"
    ]
    leaves = {
        f"params/{layer}/{kind}": np.asarray(leaf)
        for layer in params
        for kind, leaf in params[layer].items()
    }
    assert {name: list(leaf.shape) for name, leaf in leaves.items()} == expected["shapes"]
    for name, leaf in leaves.items():
        assert np.abs(leaf).max() == pytest.approx(expected["init_max_abs"].get(name, 0), rel=0.01)
