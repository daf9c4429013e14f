import pytest

import writers


@pytest.fixture(scope="session")
def asterix():
    """A whole episode of random Asterix."""
    episode = writers.emulated("asterix", 1000, seed=2)
    assert episode.terminal
    return episode


@pytest.fixture(scope="session")
def early(asterix, tmp_path_factory):
    """That episode as RL Unplugged is published, with each reward a row early. Tests must not change it."""
    folder = tmp_path_factory.mktemp("early")
    return writers.rl_unplugged(folder, [[writers.with_rewards_early(asterix)]], run=2)
