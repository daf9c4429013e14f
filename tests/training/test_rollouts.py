"""PQN: its targets, its network, and what it learns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import coherl as library
from coherl import config
from coherl.agents import RAdam, core
from coherl.batch import Spec
from coherl.data.rows import CUT, TERMINAL
from coherl.learners.rollouts import lambda_returns


def test_the_targets_of_a_worked_example():
    rewards, next_values = jnp.array([1.0, 0, 2, 1]), jnp.array([2.0, 3, 4, 5])
    targets = lambda_returns(rewards, jnp.zeros(4, int), next_values, 0.9, 0.5)
    assert targets.tolist() == pytest.approx([3.778188, 4.17375, 6.275, 5.5], abs=1e-5)


@pytest.mark.parametrize("q_lambda", [0, 0.65, 1])
def test_the_targets_are_the_weighted_mean_of_the_n_step_returns_within_an_episode(q_lambda):
    rng, gamma = np.random.default_rng(0), 0.9
    rewards, next_values = rng.normal(size=(2, 12, 20))
    flags = rng.choice([0, TERMINAL, CUT], size=(12, 20), p=[0.7, 0.15, 0.15])
    found = np.asarray(
        lambda_returns(*map(jnp.array, (rewards, flags, next_values)), gamma, q_lambda)
    )
    for t, env in np.ndindex(flags.shape):
        last = next((u for u in range(t, 12) if flags[u, env]), 11)
        expected = 0
        for u in range(t, last + 1):
            n_step = sum(gamma ** (k - t) * rewards[k, env] for k in range(t, u + 1))
            n_step += gamma ** (u + 1 - t) * next_values[u, env] * (flags[u, env] != TERMINAL)
            expected += q_lambda ** (u - t) * (1 if u == last else 1 - q_lambda) * n_step
        assert found[t, env] == pytest.approx(expected, abs=1e-4)


def test_the_network_is_the_papers():
    shapes = core.network_shapes(config.load("pqn").with_torso(Spec(6)).settings.agent, Spec(6))
    assert shapes.layers == {
        "conv1": (20, 20, 32), "conv2": (9, 9, 64), "conv3": (7, 7, 64), "features": (512,),
    }  # fmt: skip
    products = (8 * 8 * 4 + 1) * 32 + (4 * 4 * 32 + 1) * 64 + (3 * 3 * 64 + 1) * 64
    products += (3136 + 1) * 512 + (512 + 1) * 6
    layer_norms = 2 * (32 + 64 + 64 + 512)
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes.params)) == products + layer_norms


def test_it_learns_values_through_time_limits_with_a_penalty_a_loss_and_a_remedy(tmp_path):
    """Each step pays 5, so every value is 5 / (1 - gamma). If the limit were an end, the last would be 5."""
    bindings = (
        "MlpTorso.hidden = ()", "MlpTorso.width = 16", "Agent.gamma = 0.5", "Agent.batch_size = 16",
        "Environment.max_episode_steps = 4", "Rollouts.steps = 6", "RAdam.learning_rate = 0.02",
        "Agent.losses = [(@DR3(), 1e-6)]", "Agent.hooks = [@ReDo()]", "ReDo.period_updates = 100",
    )  # fmt: skip
    run = library.train(
        tmp_path, agent="pqn", game="toy_envs:Endless-v0", num_envs=8, iterations=1, steps=4000, alpha=1e-4,
        eval_steps=4, probe_states=0, gin_bindings=bindings,
    )  # fmt: skip
    assert run.q_values(np.arange(4.0)[:, None]) == pytest.approx(10, abs=1)
    (line,) = run.metrics
    assert (line["steps"], line["updates"], line["eval_return"]) == (84 * 48, 84 * 2 * 3, 20)
    assert line["loss/DR3"] > 0


@pytest.mark.parametrize(
    ("binding", "fault"),
    [
        ("Offline.data = 'anywhere'", "online"),
        ("Agent.n_step = 3", "Agent.n_step"),
        ("Online.prioritized = True", "Online.prioritized"),
        ("Agent.bootstrap = @DoubleQ()", "Agent.bootstrap"),
    ],
)
def test_what_needs_a_replay_or_a_target_network_is_refused(binding, fault):
    with pytest.raises(library.UserError, match=fault):
        config.load("pqn", bindings=[binding])


def test_the_rate_can_fall_linearly_to_zero():
    """RAdam's first steps are its rate times the mean gradient."""
    optimizer, steps = RAdam(learning_rate=1.0, decay_updates=4)(), []
    state = optimizer.init(jnp.zeros(()))
    for _ in range(5):
        step, state = optimizer.update(jnp.ones(()), state)
        steps.append(-float(step))
    assert steps == pytest.approx([1, 0.75, 0.5, 0.25, 0], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_it_balances_the_pole(tmp_path, seed):
    run = library.train(tmp_path, agent="pqn", gin_files="cartpole.gin", seed=seed)
    assert max(line["eval_return"] for line in run.metrics) >= 195
