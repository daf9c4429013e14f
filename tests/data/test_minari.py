"""Minari's datasets, each written here by minari itself."""

import json
import os
import sys
import warnings

import ale_py
import gymnasium
import minari
import numpy as np
import pytest
from gymnasium import spaces

from coherl import replay
from coherl.data.rows import CUT, FIRST, LAST, TERMINAL
from coherl.errors import UserError

import writers
from support import TINY, metrics

gymnasium.register_envs(ale_py)


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """minari's own folder, in place of the user's. Nothing is ever fetched."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.setattr(minari, "download_dataset", pytest.fail)
    return tmp_path / "minari"


def record(dataset_id, env, episodes, **options):
    """Plays each list of actions as an episode, and gives (observation, action, reward, ended) for each step."""
    collector, steps = minari.DataCollector(env, **options), []
    for seed, actions in enumerate(episodes):
        shown, _ = collector.reset(seed=seed)
        for action in actions:
            following, reward, ended, _, _ = collector.step(action)
            steps.append((shown, action, reward, ended))
            shown = following
            if ended:
                break
    with warnings.catch_warnings(action="ignore"):  # about the missing author
        collector.create_dataset(dataset_id)
    return steps


def cartpole(**options):
    return record("lab/pole-v0", gymnasium.make("CartPole-v1"), [[1] * 50, [0, 1] * 3], **options)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_classic_control_is_read_by_folder_or_id(root, data_format):
    shown, actions, rewards, ended = map(
        np.array, zip(*cartpole(data_format=data_format), strict=True)
    )
    for name in (root, root / "lab/pole-v0/data", "minari:lab/pole-v0", "lab/pole-v0"):
        dataset = replay.load(name)
        assert (dataset.format, dataset.game) == ("minari", "CartPole-v1")
        assert np.array_equal(dataset.frames.get(np.arange(len(dataset))), shown)
    action, reward, flags = dataset.columns
    assert (action.tolist(), reward.tolist()) == (actions.tolist(), rewards.tolist())
    assert flags[flags > 0].tolist() == [FIRST, TERMINAL, FIRST, CUT]
    assert np.flatnonzero(flags & LAST).tolist() == [ended.argmax(), len(ended) - 1]


def test_a_run_trains_on_an_id(coherl, tmp_path):
    cartpole()
    data = "--data", "minari:lab/pole-v0"
    coherl("train", "--base_dir", tmp_path / "run", "--agent", "dqn_adam", *TINY[2:], *data)
    assert len(metrics(tmp_path / "run")) == 2


def test_nested_observations_are_flattened_as_the_environment_shows_them():
    steps = record("cards-v0", gymnasium.make("Blackjack-v1"), [[1] * 9])
    space = gymnasium.make("Blackjack-v1").observation_space
    frames = replay.load("minari:cards-v0").frames.get(np.arange(len(steps)))
    assert np.array_equal(frames, [spaces.flatten(space, shown) for shown, *_ in steps])


@pytest.mark.parametrize("is_jpeg", [False, True])
def test_atari_is_brought_to_84_by_84_with_a_notice(coherl, tmp_path, is_jpeg):
    theirs = writers.emulated("asterix", 25, sticky=0, maxpool=False)
    env = gymnasium.make("ALE/Asterix-v5", repeat_action_probability=0)
    record("atari/asterix/random-v0", env, [theirs.actions], jpeg_encoding=is_jpeg)
    notice = coherl("data", "convert", "minari:atari/asterix/random-v0", tmp_path / "out").err
    assert "not max-pooled; its sticky actions are 0, not 0.25" in notice
    assert ("JPEG" in notice) == is_jpeg
    errors = np.abs(
        replay.load(tmp_path / "out").frames.get(np.arange(25)) - theirs.frames.astype(int)
    )
    assert errors.mean() < 2 if is_jpeg else errors.max() <= 1
    found = json.loads(coherl("data", "check", tmp_path / "out", "--json").out)
    assert (found["frames"], found["sticky_rate"]) == ("agree", 0)


def test_what_cannot_be_read_is_named(root, monkeypatch):
    record("swing-v0", gymnasium.make("Pendulum-v1"), [[np.zeros(1, np.float32)]])
    with pytest.raises(UserError, match="need Discrete"):
        replay.load(root / "swing-v0")
    cartpole()
    data = root / "lab/pole-v0/data"
    os.truncate(data / "main_data.hdf5", 2000)
    with pytest.raises(UserError, match=r"pole-v0/data is damaged"):
        replay.load(data)
    metadata = json.loads((data / "metadata.json").read_text())
    del metadata["action_space"]  # minari would then make the environment that the file names
    (data / "metadata.json").write_text(json.dumps(metadata))
    with pytest.raises(UserError, match="does not give its observation and action spaces"):
        replay.load(data)
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(UserError, match=r"pip install '\.\[minari\]'"):
        replay.load(data)


def test_an_id_that_is_not_here_is_fetched(monkeypatch):
    def offline(_):
        raise ConnectionError("no route")

    monkeypatch.setattr(minari, "download_dataset", offline)
    with pytest.raises(UserError, match="could not fetch lab/pole-v0: no route"):
        replay.load("minari:lab/pole-v0")
    monkeypatch.setattr(minari, "download_dataset", lambda _: cartpole())
    assert replay.load("minari:lab/pole-v0").game == "CartPole-v1"
