import os

import pytest

import writers


@pytest.fixture(autouse=True)
def without_waiting_for_the_disk(monkeypatch):
    """Only a power cut could tell, and converting syncs hundreds of small files."""
    monkeypatch.setattr(os, "fsync", lambda _: None)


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
