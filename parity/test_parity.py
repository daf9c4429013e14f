"""coherl against the real dopamine-rl, on the full Atari networks. Run it with `make parity`.

Both sides read the same gin text, so the translation and Dopamine's defaults are under test too.
"""

import json
import os
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

from coherl import cli, config, replay
from coherl.agents import agent as agents
from coherl.batch import Batch
from coherl.config import saved
from coherl.dopamine import table
from coherl.replay import priorities

UPDATES, BATCH = 3, 8
N, K, N_PRIME = 8, 4, 6  # all different, which is how the peer tells the draws apart
KEY = jax.random.key(0)

COMMON = """
atari_lib.create_atari_environment.game_name = 'Breakout'
create_runner.schedule = 'continuous_train'
Runner.num_iterations = 1
Runner.training_steps = 40
Runner.max_steps_per_episode = 40
ReplayBuffer.max_capacity = 100
ReplayBuffer.batch_size = 8
PrioritizedSamplingDistribution.max_capacity = 100
CollectorDispatcher.collectors = ()
"""
RMSPROP = """
JaxDQNAgent.optimizer = 'rmsprop'
create_optimizer.learning_rate = 2.5e-4
create_optimizer.eps = 1e-5
"""
CASES = {
    "dqn-adam-mse": ("jax_dqn", ""),
    "dqn-adam-huber": ("jax_dqn", "JaxDQNAgent.loss_type = 'huber'\ncreate_optimizer.beta1 = 0.8"),
    "dqn-rmsprop-mse": ("jax_dqn", RMSPROP),
    "dqn-rmsprop-huber": (
        "jax_dqn",
        f"{RMSPROP}JaxDQNAgent.loss_type = 'huber'\ncreate_optimizer.beta2 = 0.95\ncreate_optimizer.centered = True",
    ),
    "c51": (
        "jax_rainbow",
        """
        JaxRainbowAgent.replay_scheme = 'uniform'
        JaxRainbowAgent.num_atoms = 21
        JaxRainbowAgent.vmin = 0.0
        JaxRainbowAgent.vmax = 2.0
        JaxDQNAgent.gamma = 0.5
        """,
    ),
    "rainbow": (
        "jax_rainbow",
        "JaxRainbowAgent.replay_scheme = 'prioritized'\nJaxRainbowAgent.update_horizon = 3",
    ),
    "iqn": (
        "jax_implicit_quantile",
        f"""
        JaxImplicitQuantileAgent.update_horizon = 3
        JaxImplicitQuantileAgent.kappa = 0.5
        JaxImplicitQuantileAgent.num_tau_samples = {N}
        JaxImplicitQuantileAgent.num_quantile_samples = {K}
        JaxImplicitQuantileAgent.num_tau_prime_samples = {N_PRIME}
        create_optimizer.learning_rate = 5e-5
        create_optimizer.eps = 3.125e-4
        """,
    ),
}
# What one part of Dopamine hands to another. A gin file has no use for these.
WIRING = {
    "sess", "environment", "base_dir", "base_directory", "logging_dir", "create_agent_fn", "num_actions",
    "summary_writer", "transition_accumulator", "sampling_distribution",
}  # fmt: skip


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Batches of real Breakout states, with rewards on both sides of Huber's bend."""
    folder = tmp_path_factory.mktemp("play") / "data"
    assert cli.main(["collect", "--game", "Breakout", "--steps", "600", "--out", str(folder)]) == 0
    data, rng, shape = replay.load(folder), np.random.default_rng(0), (UPDATES, BATCH)
    states = data.states(rng.choice(data.state_rows(), 2 * UPDATES * BATCH)).reshape(
        2, *shape, 84, 84, 4
    )
    # As our update draws them.
    taus = np.split(np.asarray(jax.random.uniform(KEY, (N + K + N_PRIME,))), [N, N + K])
    return {
        "state": states[0],
        "next_state": states[1],
        "action": rng.integers(4, size=shape, dtype=np.int32),
        "reward": rng.uniform(-2.5, 2.5, shape).astype(np.float32),
        "terminal": rng.random(shape) < 0.25,
        "sampling_probabilities": rng.uniform(0.001, 0.1, shape),
        **{
            f"{name}_taus": draw
            for name, draw in zip(("online", "policy", "target"), taus, strict=True)
        },
    }


@pytest.fixture(scope="module")
def peer(tmp_path_factory, inputs):
    """The folder that peer.py has filled."""
    python = os.environ.get("DOPAMINE_PYTHON") or pytest.fail(
        "Set DOPAMINE_PYTHON, or run `make parity`."
    )
    folder = tmp_path_factory.mktemp("peer")
    np.savez(folder / "inputs.npz", **inputs)
    for case, (name, text) in CASES.items():
        agent = table.AGENT_NAMES[name]
        lines = [
            f"create_agent.agent_name = {name!r}",
            f"{agent}.min_replay_history = 20",
            f"{agent}.seed = 1",
        ]
        (folder / f"{case}.gin").write_text(
            "\n".join([*lines, *map(str.strip, (COMMON + text).splitlines())])
        )
    selectors = {
        name.partition(".")[0] for name in table.RULES if not name.startswith("OutOfGraph")
    }
    (folder / "selectors.json").write_text(json.dumps(sorted(selectors)))
    done = subprocess.run(
        [python, Path(__file__).with_name("peer.py"), folder], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return folder


def opened(peer, case):
    return saved.open_run(peer / case, gin=config.syntax.read_file(peer / f"{case}.gin"))


def tree(results, prefix, like):
    return {
        "params": {
            name: {part: results[f"{prefix}/{name}/{part}"] for part in layer}
            for name, layer in like["params"].items()
        }
    }


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_gives_the_same_q_values(peer, inputs, case):
    run = opened(peer, case)
    outputs = agents.apply(run.settings.agent, run.spec, run.params, inputs["state"][0], None)
    ours, theirs = (
        run.settings.agent.head.q_values(outputs.values),
        np.load(peer / f"{case}.npz")["q_values"],
    )
    print(f"\n{case}: Q-values differ by at most {np.abs(ours - theirs).max():.1e}")
    assert np.ptp(theirs, axis=0).min() > 2e-5  # or any state would do
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=5e-6)


@pytest.mark.parametrize("case", CASES)
def test_updates_give_the_same_losses_and_parameters(peer, inputs, case):
    run, theirs = opened(peer, case), np.load(peer / f"{case}.npz")
    agent, is_prioritized = run.settings.agent, run.settings.online.prioritized
    target = tree(theirs, "target", run.params)
    state = agents.TrainState(run.params, target, agent.optimizer().init(run.params), np.float32(0))
    update, losses = jax.jit(agents.update, static_argnums=(0, 1)), []
    for step in range(UPDATES):
        row = {name: array[step] for name, array in inputs.items()}
        discount = np.float32(agent.gamma**agent.n_step) * ~row["terminal"]
        batch = Batch(row["state"], row["action"], row["reward"], discount, row["next_state"])
        weights = (
            priorities.importance_weights(row["sampling_probabilities"]) if is_prioritized else 1.0
        )
        state, loss = update(agent, run.spec, state, batch, weights, KEY, 1)
        losses.append(loss)

    def error_of_step(before, ours, expected):
        return np.linalg.norm(ours - expected) / np.linalg.norm(expected - before)

    errors = jax.tree.leaves(
        jax.tree.map(error_of_step, run.params, state.params, tree(theirs, "next", run.params))
    )
    loss_error = np.abs(np.array([loss.total for loss in losses]) / theirs["losses"] - 1).max()
    print(
        f"\n{case}: losses differ by {loss_error:.1e} of their size, parameters by {max(errors):.1e} of their step"
    )
    assert loss_error < 1e-5
    assert np.max(errors) < 1e-4
    assert is_prioritized == (case == "rainbow") == bool(len(theirs["priorities"]))
    if is_prioritized:
        ours = [priorities.from_losses(np.asarray(loss.td)) for loss in losses]
        np.testing.assert_allclose(ours, theirs["priorities"], rtol=1e-5)


@pytest.mark.parametrize("case", ["dqn-adam-mse", "rainbow", "iqn"])
def test_the_commands_open_a_run_given_only_its_game(peer, case, capsys):
    run = [
        str(peer / case),
        "--game",
        "Breakout",
        "--json",
        "--gin_bindings",
        "Runner.max_steps_per_episode = 30",
    ]
    assert cli.main(["eval", *run, "--episodes", "1"]) == 0
    assert json.loads(capsys.readouterr().out)["lengths"] == [30]
    if case != "iqn":  # whose probe costs 32 times as much
        assert cli.main(["probe", *run, "--states", "512"]) == 0
        assert json.loads(capsys.readouterr().out)["states"] == 512


def test_the_table_has_every_setting(peer):
    theirs = json.loads((peer / "parameters.json").read_text())
    unlisted = {
        name for name in theirs.keys() - table.RULES.keys() if name.partition(".")[2] not in WIRING
    }
    assert unlisted == {"PrioritizedSamplingDistribution.seed"}  # the agent passes its own


@pytest.mark.parametrize("agent", table.HEADS)
def test_the_table_has_the_same_defaults(peer, agent):
    theirs, ours = (
        json.loads((peer / "parameters.json").read_text()),
        table.defaults(agent, is_todays=True),
    )
    assert ours == {name: theirs[name] for name in ours}
