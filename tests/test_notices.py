"""A setting that the user types takes effect, or draws a notice that says why not."""

import pytest

from coherl import config
from coherl.training import packs

OFFLINE = ("--data", "{data}")


@pytest.fixture
def said(coherl, breakout, tmp_path, monkeypatch):
    """The lines that `train` prints before it trains. Words with an equals sign are bindings."""
    monkeypatch.setattr(packs, "train", lambda jobs: [[] for _ in jobs])

    def train(*words):
        words = [
            f"--gin_bindings={w}" if "=" in str(w) else str(w).format(data=breakout) for w in words
        ]
        return coherl(
            "train", "--base_dir", tmp_path / "run", "--game", "Breakout", *words
        ).err.splitlines()

    return train


@pytest.mark.parametrize(
    ("words", "notice"),
    [
        (
            ["--agent", "dqn", "Quantile.kappa=2"],
            "Quantile.kappa has no effect: Agent.head is @Scalar()",
        ),
        (["--agent", "dqn", "Adam.eps=1"], "Agent.optimizer is @RMSProp()"),
        (["GridTorso.width=8"], "Agent.torso is @NatureTorso()"),
        (["Munchausen.temperature=1"], "no part that is in use takes it"),
        (["Leverage.power=8"], "Agent.regularizer is @LogSumExp()"),
        (["Agent.penalty_scale=2"], "Run.alpha is 0"),
        ([*OFFLINE, "Online.epsilon=0.5"], "Online.epsilon has no effect: Offline.data is '/"),
        ([*OFFLINE, "JaxDQNAgent.epsilon_train=0.5"], "JaxDQNAgent.epsilon_train has no effect"),
        ([*OFFLINE, "--selection", "episodes"], "Offline.percent is 100"),
        ([*OFFLINE, "--percent", 50, "Offline.selection_seed=1"], "Offline.selection is 'rows'"),
        (
            [*OFFLINE, "Offline.placement='stream'", "Offline.device_bytes=1"],
            "Offline.device_bytes has no effect",
        ),
        (["Offline.iteration_updates=5"], "Offline.data is None"),
        (
            ["--probe_states", 0, "--probe_data", "{data}"],
            "Probe.data has no effect: Probe.states is 0",
        ),
        (["Probe.percent=5"], "Probe.data is None"),
        (["Evaluation.steps=0", "Evaluation.episodes=3"], "Evaluation.steps is 0"),
        (["--gin_files", "cartpole.gin", "Evaluation.steps=9"], "Evaluation.episodes is 10"),
        (["--game", "CartPole-v1", "Environment.sticky=0.1"], "Environment.game is 'CartPole-v1'"),
        (["--seed", 1, "Run.seed=2"], "a flag sets Run.seed to 1"),
        (["--agent", "der", "--game", "ALE/Pong-v5"], "differ on sticky actions. Using 0.25"),
        (
            ["--game", "PongNoFrameskip-v4", "Environment.sticky=0.5"],
            "differ on sticky actions. Using 0.5",
        ),
        (["--game", "Pong-v0"], "always skips 4"),
    ],
)
def test_what_has_no_effect_says_why(said, words, notice):
    (line,) = said(*words)
    assert notice in line


@pytest.mark.parametrize(
    "words",
    [
        ["--steps", 5, "--eval_steps", 0, "--probe_states", 0],
        [
            *OFFLINE,
            "--steps",
            5,
            "--percent",
            50,
            "--selection",
            "random_episodes",
            "Offline.selection_seed=1",
        ],
        ["NatureTorso.width=8", "Quantile.munchausen=@Munchausen()", "Munchausen.temperature=1"],
        ["--agent", "dqn", "create_optimizer.learning_rate=0.1", "Runner.training_steps=8"],
        [
            "--game",
            "ALE/Pong-v5",
            "Online.warmup_steps=3e9",
            "Run.seed=3e9",
            "--seed",
            3_000_000_000,
        ],
        *(
            [*OFFLINE, "--agent", agent, "--gin_files", "minatar.gin", "offline.gin"]
            for agent in config.AGENTS
            if agent != "pqn"
        ),
    ],
)
def test_what_takes_effect_and_shipped_files_are_quiet(said, words):
    assert [line for line in said(*words) if "from the data" not in line] == []


def test_a_users_file_is_quiet_once_it_serves_several_agents_or_modes(said, tmp_path):
    file = tmp_path / "mine.gin"
    file.write_text("Adam.eps = 1")
    assert len(said("--agent", "dqn", "--gin_files", file)) == 1
    file.write_text("Adam.eps = 1\nRMSProp.eps = 1")
    assert said("--agent", "dqn", "--gin_files", file) == []
    file.write_text(config.load("dqn").text())  # a run's config.gin
    assert said(*OFFLINE, "--gin_files", file) == []
