import pytest

# The smallest online run that evaluates, probes its own play and logs its experience.
SMALL = (
    "--agent", "dqn_adam", "--game", "CartPole-v1", "--iterations", 2, "--steps", 40, "--probe_states", 8,
    "--eval_steps", 10, "--gin_bindings", "MlpTorso.hidden = ()", "MlpTorso.width = 4", "Online.warmup_steps = 10",
    "Online.replay_frames = 200", "Online.log_experience = True", "Environment.max_episode_steps = 20",
)  # fmt: skip


@pytest.fixture
def small():
    return SMALL


@pytest.fixture
def train(coherl, tmp_path):
    """Trains in `tmp_path / name`, and gives what it printed."""

    def run(*flags, name="run", status=0):
        return coherl("train", "--base_dir", tmp_path / name, *SMALL, *flags, status=status).err

    return run
