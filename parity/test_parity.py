"""coherl against the real dopamine-rl, on the full Atari networks. Run it with `make parity`.

Both sides read the same gin text, so the translation and Dopamine's defaults are under test too.
"""

import dataclasses
import json
import os
import re
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

from coherl import cli, config, replay
from coherl.agents import Quantile, RandomShift, TrainState, core, layers, products
from coherl.batch import Batch
from coherl.dopamine import checkpoints, table
from coherl.dopamine.defaults import defaults
from coherl.replay import priorities
from coherl.training import saved

UPDATES, BATCH = 3, 8
N, K, N_PRIME = 8, 4, 6  # all different, which is how the peer tells the draws apart
KEY = jax.random.key(0)
FIELDS = ("state", "action", "reward", "terminal", "next_state", "sampling_probabilities")

# Dopamine does not seed its emulator, so only without sticky actions does it always train to the same weights.
COMMON = """
create_atari_environment.sticky_actions = False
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
IQN = f"""
JaxImplicitQuantileAgent.update_horizon = 3
JaxImplicitQuantileAgent.kappa = 0.5
JaxImplicitQuantileAgent.num_tau_samples = {N}
JaxImplicitQuantileAgent.num_quantile_samples = {K}
JaxImplicitQuantileAgent.num_tau_prime_samples = {N_PRIME}
create_optimizer.learning_rate = 5e-5
create_optimizer.eps = 3.125e-4
"""
ATARI_100K = """
import dopamine.labs.atari_100k.atari_100k_rainbow_agent
JaxDQNAgent.update_horizon = 10
JaxDQNAgent.update_period = 1
create_optimizer.learning_rate = 1e-4
AtariPreprocessing.terminal_on_life_loss = True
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
    "iqn": ("jax_implicit_quantile", IQN),
    "double-iqn": ("jax_implicit_quantile", f"{IQN}JaxImplicitQuantileAgent.double_dqn = True"),
    "qr-dqn": (
        "jax_quantile",
        "JaxQuantileAgent.replay_scheme = 'prioritized'\nJaxQuantileAgent.kappa = 0.5",
    ),
    "full-rainbow": (
        "full_rainbow",
        "JaxFullRainbowAgent.replay_scheme = 'prioritized'\nJaxDQNAgent.update_horizon = 3",
    ),
    "der": ("full_rainbow", f"{ATARI_100K}JaxFullRainbowAgent.replay_scheme = 'prioritized'"),
    "drq": (
        "full_rainbow",
        f"""{ATARI_100K}
        JaxFullRainbowAgent.noisy = False
        JaxFullRainbowAgent.distributional = False
        JaxFullRainbowAgent.num_atoms = 1
        JaxFullRainbowAgent.replay_scheme = 'uniform'
        Atari100kRainbowAgent.data_augmentation = True
        """,
    ),
    "impala": ("jax_dqn", "JaxDQNAgent.network = @dopamine.jax.networks.ImpalaDQNNetwork"),
}
# What one part of Dopamine hands to another. A gin file has no use for these.
WIRING = {
    "sess", "environment", "base_dir", "base_directory", "logging_dir", "create_agent_fn", "num_actions",
    "summary_writer", "transition_accumulator", "sampling_distribution",
    "parent", "name",  # Flax's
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
        "input_noise": rng.normal(size=7744).astype(np.float32),
        "unit_noise": rng.normal(size=512).astype(np.float32),
        "corners": rng.integers(8, size=(BATCH, 2), dtype=np.int32),
        "brightness": np.linspace(-2.5, 2.5, BATCH, dtype=np.float32),
        **{
            f"{name}_taus": draw
            for name, draw in zip(("online", "policy", "target"), taus, strict=True)
        },
    }


@pytest.fixture(scope="module")
def peer(request, tmp_path_factory, inputs):
    """The folder that peer.py has filled. Dopamine trains only the cases that `-k` leaves."""
    python = os.environ.get("DOPAMINE_PYTHON") or pytest.fail(
        "Set DOPAMINE_PYTHON, or run `make parity`."
    )
    folder = tmp_path_factory.mktemp("peer")
    np.savez(folder / "inputs.npz", **inputs)
    chosen = {item.name.partition("[")[2].rstrip("]") for item in request.session.items}
    for case in CASES.keys() & chosen:
        name, text = CASES[case]
        agent = table.AGENT_NAMES[name]
        lines = [
            f"create_agent.agent_name = {name!r}",
            f"{table.DQN if agent == table.FULL else agent}.min_replay_history = 20",
            f"{agent}.seed = 1",
        ]
        (folder / f"{case}.gin").write_text(
            "\n".join([*lines, *map(str.strip, (COMMON + text).splitlines())])
        )
    # The wheel has no offline agents, and its JAX agents none of these buffers.
    selectors = {
        name for name in table.SELECTORS if not re.search("OutOfGraph|Fixed|Offline", name)
    }
    (folder / "selectors.json").write_text(json.dumps(sorted(selectors)))
    done = subprocess.run(
        [python, Path(__file__).with_name("peer.py"), folder], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return folder


def opened(peer, case):
    return saved.open_run(peer / case, gin=config.syntax.read_file(peer / f"{case}.gin"))


def weights_in(path):
    return {"params": checkpoints.read(path).layers}


def cast(arrays, dtype):
    return jax.tree.map(lambda array: np.asarray(array, dtype), arrays)


@pytest.fixture
def fixed_draws(inputs, monkeypatch):
    """Our parts get the random numbers that the peer gave Dopamine's. Brightness has a test of its own."""

    def factors(_, fan_in, units):
        normals = inputs["input_noise"][:fan_in], inputs["unit_noise"][:units]
        return [np.sign(normal) * np.sqrt(np.abs(normal)) for normal in normals]

    draws = np.array([inputs["corners"]] * 2), np.zeros((2, BATCH), np.float32)
    monkeypatch.setattr(layers, "factors", factors)
    monkeypatch.setattr(RandomShift, "draws", lambda *_: draws)
    monkeypatch.setattr(Quantile, "taus", lambda *_: inputs["policy_taus"])


@pytest.fixture
def precision(case, monkeypatch):
    """Both sides update Impala in float64.

    A batch gives its ReLUs 1.5 million inputs, and in float32 some lie within rounding of zero. One that falls on
    the other side switches a gradient on or off, which can move a layer's step by 1%. The other networks have a
    sixth as many, and stay in float32, which tests our hand-written gradients too.
    """
    if case == "impala":
        monkeypatch.setattr(jax.numpy, "float32", jax.numpy.float64)
        monkeypatch.setattr(products, "dense", lambda x, kernel, _: x @ kernel)
    with jax.enable_x64(case == "impala"):
        yield "float64" if case == "impala" else "float32"


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_gives_the_same_q_values(peer, inputs, case):
    run = opened(peer, case)
    outputs = core.apply(run.settings.agent, run.spec, run.params, inputs["state"][0], None)
    ours, theirs = (
        run.settings.agent.head.q_values(outputs.values),
        np.load(peer / f"{case}.npz")["q_values"],
    )
    print(f"\n{case}: Q-values differ by at most {np.abs(ours - theirs).max():.1e}")
    assert np.ptp(theirs, axis=0).min() > 2e-5  # or any state would do
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=5e-6)


@pytest.mark.usefixtures("fixed_draws")
@pytest.mark.parametrize("case", CASES)
def test_updates_give_the_same_losses_and_parameters(peer, inputs, case, precision):
    run, theirs = opened(peer, case), np.load(peer / f"{case}.npz")
    agent = dataclasses.replace(run.settings.agent, precision=precision)
    is_prioritized = run.settings.online.prioritized
    start, target = cast((run.params, weights_in(peer / f"{case}.target")), precision)
    state = TrainState(start, target, agent.optimizer().init(start), np.float32(0))
    update, losses = jax.jit(core.update, static_argnums=(0, 1)), []
    for step in range(UPDATES):
        row = {name: array[step] for name, array in inputs.items() if name in FIELDS}
        discount = agent.gamma**agent.n_step * ~row["terminal"]
        batch = Batch(row["state"], row["action"], row["reward"], discount, row["next_state"])
        weights = 1.0
        if is_prioritized and run.settings.online.importance_weights:
            weights = priorities.importance_weights(row["sampling_probabilities"])
        state, loss = update(agent, run.spec, state, batch, weights, KEY, 1)
        losses.append(loss)

    def error_of_step(before, ours, expected):
        return np.linalg.norm(ours - expected) / np.linalg.norm(expected - before)

    after, expected = cast(state.params, "float32"), weights_in(peer / f"{case}.next")
    errors = jax.tree.leaves(jax.tree.map(error_of_step, run.params, after, expected))
    loss_error = np.abs(np.array([loss.total for loss in losses]) / theirs["losses"] - 1).max()
    print(
        f"\n{case}: losses differ by {loss_error:.1e} of their size, parameters by {max(errors):.1e} of their step"
    )
    assert loss_error < 1e-5
    assert np.max(errors) < 1e-4
    assert (
        is_prioritized
        == (case in ("rainbow", "qr-dqn", "full-rainbow", "der"))
        == bool(len(theirs["priorities"]))
    )
    if is_prioritized:
        ours = [priorities.from_losses(np.asarray(loss.td)) for loss in losses]
        np.testing.assert_allclose(ours, theirs["priorities"], rtol=1e-5)


def test_the_augmentation_differs_only_by_rounding_to_pixels(peer, inputs, monkeypatch):
    draws = np.array([inputs["corners"]] * 2), np.array([inputs["brightness"]] * 2)
    monkeypatch.setattr(RandomShift, "draws", lambda *_: draws)
    states = inputs["state"][0]
    ours = RandomShift()(Batch(states, None, None, None, states), KEY).state
    assert np.abs(ours - 255 * np.load(peer / "augmented.npy")).max() <= 0.5001


@pytest.mark.parametrize(
    "case", ["dqn-adam-mse", "rainbow", "iqn", "qr-dqn", "full-rainbow", "der", "drq", "impala"]
)
def test_the_commands_open_a_run_given_only_its_game(peer, case, capsys):
    run = [
        str(peer / case),
        "--game",
        "Breakout",
        "--json",
        "--gin_bindings",
        "Runner.max_steps_per_episode = 30",
    ]
    if case in ("full-rainbow", "der", "drq"):  # so short a run of this class may be of Atari-100k
        assert cli.main(["eval", *run]) == 2
        assert "Environment.sticky" in capsys.readouterr().err
        run.append("Environment.sticky = 0")
    assert cli.main(["eval", *run, "--episodes", "1"]) == 0
    assert json.loads(capsys.readouterr().out)["lengths"] == [30]
    if case not in ("iqn", "impala"):  # whose probes cost many times as much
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
        defaults(agent, is_todays=True),
    )
    assert ours == {name: theirs[name] for name in ours}
