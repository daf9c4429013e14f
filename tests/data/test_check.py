"""`coherl data check`, on play that comes straight from ale-py and is then spoilt in known ways."""

import json

import numpy as np
import pytest

from coherl.batch import Spec
from coherl.data import checking, store
from coherl.data.rows import CUT, FIRST, TERMINAL, Columns, Rows

import writers


@pytest.fixture
def check(coherl, tmp_path, monkeypatch):
    monkeypatch.setattr(checking.full, "_PATIENCE", 100)
    monkeypatch.setattr(checking.full, "_TRIAL_PATIENCE", 100)

    def run(episode, game="Asterix", status=1, rom_md5=None):
        flags = np.zeros(len(episode.frames), np.uint8)
        flags[[0, -1]] = FIRST, TERMINAL if episode.terminal else CUT
        with store.Writer(tmp_path / "data", Spec(18), game) as writer:
            writer.append(Rows(episode.frames, Columns(episode.actions, episode.rewards, flags)))
            writer.commit({"rom_md5": rom_md5})
        return json.loads(coherl("data", "check", tmp_path / "data", "--json", status=status).out)

    return run


def start(episode, steps=30):
    return writers.Episode(*(column[:steps] for column in episode[:3]), terminal=False)


def test_sound_play_agrees_and_shows_its_sticky_rate(check, asterix):
    found = check(asterix, status=0)
    assert {found[name] for name in ("frames", "actions", "rewards", "game_overs")} == {"agree"}
    assert found["steps_replayed"] == len(asterix.frames)
    assert found["rewards_compared"] == np.count_nonzero(asterix.rewards)
    low, high = found["sticky_interval"]
    assert 0.1 < low <= 0.25 <= high < 0.4


@pytest.mark.parametrize("sticky", [0, 0.6])
def test_other_sticky_rates_are_found(check, sticky):
    low, high = check(writers.emulated("asterix", 60, sticky), status=0)["sticky_interval"]
    assert low <= sticky <= high
    assert not low <= 0.25 <= high


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda rewards: np.roll(rewards, -1), "stored one row early"),
        (lambda rewards: np.roll(rewards, 2), "stored 2 rows late"),
        (lambda rewards: 0 * rewards, "differ"),
    ],
)
def test_wrong_rewards_are_named(check, asterix, spoil, words):
    episode = start(asterix, np.flatnonzero(asterix.rewards)[1] + 5)
    found = check(episode._replace(rewards=spoil(episode.rewards)))
    assert (found["frames"], found["rewards"]) == ("agree", words)


def test_episodes_with_rewards_are_replayed_first(coherl, asterix, tmp_path):
    rewarded = np.flatnonzero(asterix.rewards)
    log = [start(asterix, rewarded[0]), start(asterix, rewarded[1] + 5)]
    folder = writers.rl_unplugged(tmp_path / "Asterix", [log], run=2)
    found = json.loads(coherl("data", "check", folder, "--episodes", 1, "--json").out)
    assert (found["rewards"], found["rewards_compared"]) == ("agree", 2)


def test_a_game_that_opens_on_half_drawn_screens_replays_twice(check):
    # The check first tries an episode's start, and then replays it.
    assert check(writers.emulated("qbert", 50), "Qbert", status=0)["frames"] == "agree"


def test_shifted_actions_are_named(check, asterix):
    episode = start(asterix)
    found = check(episode._replace(actions=np.roll(episode.actions, 1)))
    assert found["actions"] == "stored one row late"


def test_the_full_action_set_is_named(check):
    episode = writers.emulated("breakout", 30, full_action_space=True)
    assert "full set of 18" in check(episode, "Breakout")["actions"]


def test_a_game_over_on_the_wrong_row_is_named(check, asterix):
    found = check(start(asterix, -1)._replace(terminal=True))
    assert found["game_overs"] == "stored one row early"


def test_what_cannot_be_replayed_is_said_with_its_likely_cause(check, asterix):
    episode = start(asterix)
    assert "opens as Asterix does, not as Pong" in check(episode, "Pong")["findings"][0]
    frames = episode.frames.copy()
    frames[20, 40, 40] ^= 8
    found = check(episode._replace(frames=frames), rom_md5="0" * 32)
    assert (found["frames"], found["steps_replayed"]) == ("differ", 19)
    assert "wrong ROM" in found["findings"][1]


def test_only_atari_can_be_checked(coherl, tmp_path):
    coherl("collect", "--game", "CartPole-v1", "--steps", 20, "--out", tmp_path / "play")
    assert "only Atari" in coherl("data", "check", tmp_path / "play", status=2).err
