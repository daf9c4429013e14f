"""Every agent learns: the known values of `toy_envs.Fork`, and, slowly, CartPole."""

import itertools

import jax
import numpy as np
import pytest

from coherl import config
from coherl.agents import core
from coherl.cli import main
from coherl.training import saved

from support import metrics

GAME = "toy_envs:Fork-v0"
SETTINGS = """
Agent.gamma = 0.5
Agent.n_step = 1  # longer returns would be those of the random policy
Agent.target_period_updates = 100
Agent.batch_size = 64
Agent.torso = @MlpTorso()
MlpTorso.hidden = (32,)
MlpTorso.width = 32
Adam.learning_rate = 1e-3
RMSProp.learning_rate = 2e-4
Categorical.atoms = 9
Categorical.v_min = -0.5
Categorical.v_max = 1.5
HLGauss.bins = 16
HLGauss.v_min = -0.5
HLGauss.v_max = 1.5
FixedQuantile.atoms = 4
FixedQuantile.kappa = 0.1
Quantile.online_samples = 8
Quantile.target_samples = 8
Quantile.cosines = 8
Quantile.kappa = 0.01  # a large kappa learns expectiles
Online.epsilon = 1.0
Online.warmup_steps = 1000
Online.update_period_steps = 1
Online.replay_frames = 5000
Online.iteration_steps = 3000
Offline.iteration_updates = 2000
Run.iterations = 1
Evaluation.episodes = 20
Evaluation.epsilon = 0.0
Probe.states = 0
"""
LEARNERS = {name: ("--agent", name) for name in config.AGENTS if name not in ("bc", "bcq")}
LEARNERS["hl_gauss"] = ("--agent", "dqn_adam", "--gin_bindings", "Agent.head = @HLGauss()")
TRUE_VALUES = np.array([[0.25, 0.375], [0.0, 0.75]])


def munchausen_values():
    """The fixed point of M-IQN's regularized Bellman operator, which widens the gap between actions."""
    q = np.zeros((2, 2))
    for _ in range(500):
        soft_value = 0.03 * np.logaddexp(*(q.T / 0.03))
        q = [[0.25, 0.5 * soft_value[1]], [0, 0.75]] + 0.5 * np.clip(q - soft_value[:, None], -1, 0)
    return q


@pytest.fixture(scope="module")
def random_play(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fork") / "data"
    assert main(["collect", "--game", GAME, "--steps", "5000", "--out", str(folder)]) == 0
    return folder


def learning_cases():
    """All agents, modes and precisions share one update, so each has to be right only once in the quick tests."""
    special = {
        "rainbow": ("online", "float32"),
        "der": ("online", "float32"),
        "miqn": ("offline", "bfloat16"),
        "spr": None,  # it has a quicker test in test_methods.py
    }
    from_replays = [name for name in LEARNERS if name != "pqn"]  # it is in test_rollouts.py
    for name, *how in itertools.product(
        from_replays, ("online", "offline"), ("float32", "bfloat16")
    ):
        is_quick = tuple(how) == special.get(name, ("offline", "float32"))
        yield pytest.param(name, *how, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("name", "mode", "precision"), list(learning_cases()))
def test_learns_the_true_values(coherl, random_play, tmp_path, name, mode, precision):
    flags = ("--data", random_play) if mode == "offline" else ()
    bindings = SETTINGS, "Munchausen.bonus_scale = 0.5"  # converges within 20 target copies
    bindings += (f"Agent.precision = {precision!r}",)
    coherl(
        "train",
        "--base_dir",
        tmp_path,
        *LEARNERS[name],
        "--game",
        GAME,
        *flags,
        "--gin_bindings",
        *bindings,
    )
    assert metrics(tmp_path)[0]["eval_return"] >= 0.5
    trained = saved.open_run(tmp_path)
    head = trained.settings.agent.head
    values = core.apply(
        trained.settings.agent, trained.spec, trained.params, np.eye(2)[:, :, None], None
    ).values
    np.testing.assert_allclose(
        head.q_values(values), munchausen_values() if name == "miqn" else TRUE_VALUES, atol=0.06
    )
    if name in (
        "rainbow",
        "full_rainbow",
        "der",
        "spr",
    ):  # the coin toss, and the same a step earlier
        tosses = np.array(
            [np.isin(head.support, outcomes) / 2 for outcomes in ([0.25, 0.5], [0.5, 1.0])]
        )
        spread = 0.1 if name == "rainbow" else 0.2  # with noisy layers, seeds differ by about 0.08
        np.testing.assert_allclose(jax.nn.softmax(values[:, 1]), tosses, atol=spread)
    if name == "qr_dqn":  # at the levels 1/8 and 7/8
        np.testing.assert_allclose(values[:, 1, [0, 3]], [[0.25, 0.5], [0.5, 1.0]], atol=0.06)
    if name in ("iqn", "miqn"):  # at the levels near 1/5 and 4/5
        np.testing.assert_allclose(values[:, 1, [6, 25]], [[0.25, 0.5], [0.5, 1.0]], atol=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", LEARNERS)
def test_solves_cartpole(coherl, tmp_path, name, seed):
    """An iteration at a time, which trains exactly as one command does, so as to stop once it is solved."""
    flags = "--base_dir", tmp_path, *LEARNERS[name], "--gin_files", "cartpole.gin", "--seed", seed
    for iterations in range(1, 1 + config.load(None, ["cartpole.gin"]).settings.run.iterations):
        coherl("train", *flags, "--iterations", iterations)
        if metrics(tmp_path)[-1]["eval_return"] >= 195:
            return
    pytest.fail(f"Its returns were {[line['eval_return'] for line in metrics(tmp_path)]}.")
