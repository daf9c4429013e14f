import pytest

import coherl as library

# A whole run of CartPole in a second or two.
SMALL = {
    "agent": "dqn_adam", "gin_files": "cartpole.gin", "iterations": 2, "steps": 60, "eval_steps": 0,
    "probe_states": 32,
}  # fmt: skip
BINDINGS = (
    "MlpTorso.hidden = (6,)", "MlpTorso.width = 8", "Agent.batch_size = 8", "Online.warmup_steps = 10",
    "Online.replay_frames = 500", "Online.log_experience = True",
)  # fmt: skip


@pytest.fixture(scope="session")
def train():
    """`coherl.train` for a small run. Keywords and bindings go on top."""

    def small(folder, *bindings, **keywords):
        return library.train(folder, gin_bindings=[*BINDINGS, *bindings], **SMALL | keywords)

    return small


@pytest.fixture(scope="session")
def trained(train, tmp_path_factory):
    """Tests must not change it."""
    return train(tmp_path_factory.mktemp("library") / "run")
