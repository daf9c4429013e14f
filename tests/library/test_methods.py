"""Losses on sequences and on both networks; SPR; and cloning and BCQ."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import coherl as library
from coherl import UserError, agents, config, replay
from coherl.agents import core, objective
from coherl.batch import Spec
from coherl.data.rows import Window
from coherl.replay.feeds import Feed

from support import same_arrays

KEY, SPEC = jax.random.key(0), Spec(2, (3,), "float32", 1)


def updated(loss, weight=1.0, **parts):
    """A state whose target network is twice the online one, and an update's result from it."""
    agent = agents.Agent(
        agents.Scalar(), agents.MlpTorso(4, (5,)), batch_size=6, losses=((loss, weight),), **parts
    )
    state = core.init(agent, SPEC, KEY, 0.0)
    state = state._replace(target_params=jax.tree.map(lambda w: 2 * w, state.params))
    states = jax.random.normal(KEY, (6, 3, 1))
    batch = objective.blank_batch(agent, SPEC)._replace(state=states)
    update = jax.jit(functools.partial(core.update, agent, SPEC))
    return state, states[:, :, 0], *update(state, batch, 1.0, KEY, 1)


def test_a_loss_runs_both_networks_and_its_own_layers_copy():
    def loss(inputs):
        states, own = inputs.batch.state, nn.Dense(1)
        from_ones = inputs.online(states, replacing={"hidden1": jnp.ones((6, 5))})
        return own(inputs.features).sum(), {
            "online": inputs.online(states).layers["hidden1"].sum(),
            "target": inputs.target(states).layers["hidden1"].sum(),
            "from_ones": from_ones.features.sum(),
            "copy": inputs.target_of(own)(jnp.ones(4)).sum(),
        }

    state, states, _, losses = updated(loss)
    first, second = (state.params["params"][f"Dense_{n}"]["kernel"] for n in (0, 1))
    hidden = np.maximum(states @ first, 0).sum()  # the biases start at 0
    own = state.params["loss_params"]["loss"]["Dense_0"]["kernel"].sum()
    from_ones = 6 * np.maximum(second.sum(axis=0), 0).sum()
    expected = {"online": hidden, "target": 2 * hidden, "from_ones": from_ones, "copy": 2 * own}
    assert [losses.scalars[name] for name in expected] == pytest.approx(
        [*map(float, expected.values())], rel=1e-5
    )


def test_only_the_online_network_passes_a_gradient_and_not_at_weight_zero():
    def through(network, weight=1.0):
        def loss(inputs):
            return jnp.sqrt(getattr(inputs, network)(inputs.batch.state).features).sum()

        return float(updated(loss, weight)[3].scalars["gradient_norm"])

    assert through("target") == pytest.approx(through("online", 0.0))
    assert through("online") != pytest.approx(through("target"))


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda i: i.online(i.batch.state[0]).features.sum(), "takes states"),
        (lambda i: i.online(i.batch.state, replacing={"hiden1": 1}).values.sum(), "hidden1"),
        (
            lambda i: i.online(i.batch.state, replacing={"hidden1": i.features}).values.sum(),
            "A row",
        ),
        (agents.SPR(), "SPR needs"),
    ],
)
def test_a_mistaken_loss_is_told_why(loss, words):
    with pytest.raises(UserError, match=words):
        updated(loss)


def miscounted(inputs):
    """In toy_envs.Endless, a state is its step's number, and each step pays 5."""
    states, _, rewards, valid = inputs.sequence
    later = inputs.batch.state[:, 0] + jnp.arange(1, 4)
    wrong = (states[:, 1:, 0, 0] != later * valid) | (rewards != 5 * valid) | (valid & (later > 7))
    return jnp.float32(wrong.sum()), {"valid": valid.mean()}


@pytest.mark.parametrize(
    "binding", ["Online.prioritized = True", "Online.num_envs = 3", "Offline.placement = 'stream'"]
)
def test_every_learner_gives_the_steps_that_follow(train, tmp_path, binding):
    bindings = (
        "Environment.max_episode_steps = 7",
        "Agent.sequence_steps = 3",
        "Online.replay_frames = 24",
    )
    keywords = {
        "game": "toy_envs:Endless-v0",
        "losses": [(miscounted, 1.0)],
        "probe_states": 0,
        "iterations": 1,
    }
    if "Offline" in binding:
        keywords["data"] = train(tmp_path / "log", *bindings, **keywords).path / "experience"
    line = train(tmp_path / "run", binding, *bindings, **keywords).metrics[0]
    assert line["loss/miscounted"] == 0
    assert 0.5 < line["valid"] < 0.95


def test_sequences_from_tiles_are_the_states_that_follow(breakout):
    data, window = replay.load(breakout), Window(4, 2, sequence_steps=2)
    resident = Feed(data, window, 16, jax.devices()[0], 1).resident
    batch, future = jax.jit(lambda data: data.batches(0, KEY, np.arange(1), window, 16)(0))(
        resident
    )
    is_whole = np.asarray(future.valid[:, 1])
    assert is_whole.any()
    assert np.array_equal(future.states[:, 0], batch.state)
    assert np.array_equal(future.states[is_whole, 2], batch.next_state[is_whole])


def test_pqn_has_no_sequences_and_its_target_is_the_online_network(train, tmp_path):
    with pytest.raises(UserError, match="sequence_steps needs a replay"):
        config.load("pqn", bindings=["Agent.sequence_steps = 2"])

    def gap(inputs):
        return jnp.abs(inputs.target(inputs.batch.state).features - inputs.features).max()

    run = train(tmp_path, agent="pqn", losses=[(gap, 0.0)], iterations=1, probe_states=0)
    assert run.metrics[0]["loss/gap"] < 1e-6


def test_sprs_loss_falls_and_it_resumes_exactly(train, tmp_path):
    whole = train(tmp_path / "whole", agent="spr", steps=200, alpha=0.01)
    train(tmp_path / "parts", agent="spr", steps=200, alpha=0.01, iterations=1)
    library.train(tmp_path / "parts", iterations=2)
    assert same_arrays(whole.path, tmp_path / "parts")
    assert whole.metrics[1]["loss/SPR"] < whole.metrics[0]["loss/SPR"] / 1.5


@pytest.fixture(scope="module")
def bandit(tmp_path_factory):
    """The commonest action pays least. The best one is so rare that BCQ does not allow it."""
    actions = np.repeat([0, 1, 2], [600, 350, 50])
    folder = tmp_path_factory.mktemp("bandit") / "data"
    ones = np.ones(len(actions))
    replay.from_arrays(folder, ones[:, None], actions, actions / 2, ones)
    return folder


@pytest.mark.parametrize(("agent", "action"), [("bc", 0), ("bcq", 1), ("dqn_adam", 2)])
def test_each_baseline_chooses_its_own_action(bandit, tmp_path, agent, action):
    bindings = "MlpTorso.hidden = (8,)", "MlpTorso.width = 8", "Adam.learning_rate = 3e-3"
    keywords = {"iterations": 1, "steps": 1500, "alpha": 0.001, "probe_states": 16}
    run = library.train(tmp_path, agent=agent, data=bandit, gin_bindings=bindings, **keywords)
    assert run.actions([[1.0]]).tolist() == [action]
    assert run.metrics[0]["rank"] == 1
    if agent == "bc":
        np.testing.assert_allclose(np.exp(run.q_values([[1.0]])), [[0.6, 0.35, 0.05]], atol=0.05)
    else:
        np.testing.assert_allclose(run.q_values([[1.0]]), [[0, 0.5, 1]], atol=0.1)


def test_bcq_bootstraps_from_the_best_allowed_action():
    def network(q_values):
        values = jnp.stack([jnp.array([q_values]), jnp.log(jnp.array([[0.6, 0.35, 0.05]]))], axis=2)
        return lambda states, taus: agents.Outputs(values, values, None)

    batch = replay.Batch(None, jnp.array([0]), jnp.array([0.25]), jnp.array([0.5]), None)
    online, target = network([1.0, 2.0, 3.0]), network([9.0, 0.5, 7.0])
    loss, *_ = agents.BCQ(logit_weight=0).td_loss(online, target, batch, KEY)
    assert loss.item() == pytest.approx((1 - 0.25 - 0.5 * 0.5) ** 2 / 2 - np.log(0.6))


@pytest.mark.parametrize("agent", ["bc", "bcq"])
def test_the_baselines_refuse_to_train_online(coherl, tmp_path, agent):
    flags = "--base_dir", tmp_path / "run", "--agent", agent, "--game", "Pong"
    assert "offline only" in coherl("train", *flags, status=2).err
    assert not (tmp_path / "run").exists()
