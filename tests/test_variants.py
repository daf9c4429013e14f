"""Atari's modes and difficulties, against ale-py's two environments."""

import dataclasses
import json

import ale_py
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from PIL import Image

from coherl import UserError, config, envs
from coherl.envs import roms
from coherl.play import team, video
from coherl.settings import Environment
from coherl.training import inputs

NEXT, SAME = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP


@pytest.mark.parametrize(
    ("game", "autoreset", "rules"),
    [
        ("Breakout", SAME, {"max_episode_steps": 180}),
        ("Breakout", NEXT, {"max_pool": False, "full_action_set": True, "sticky": 0.0}),
        ("Seaquest", SAME, {"noop_frames": 30, "max_episode_steps": 40}),
        ("Carnival", NEXT, {"noop_frames": 7, "max_episode_steps": 100}),  # a taller screen
    ],
)
def test_the_default_variant_plays_as_ale_pys_vector_environment(game, autoreset, rules):
    theirs = envs.make(game, 2, autoreset_mode=autoreset, **rules)
    ours = envs.make(game, 2, autoreset_mode=autoreset, difficulty=0, **rules)
    assert type(ours) is not type(theirs)
    assert (ours.observation_space, ours.action_space) == (
        theirs.observation_space,
        theirs.action_space,
    )
    second = {"reset_mask": np.array([False, True])}
    resets = {0: {"seed": 5}, 9: {"seed": np.array([2**31 - 1]), "options": second}, 20: {}}
    rng, ends = np.random.default_rng(0), 0
    for step in range(300):
        if step in resets:
            np.testing.assert_equal(ours.reset(**resets[step]), theirs.reset(**resets[step]))
        actions = rng.integers(ours.single_action_space.n, size=2)
        found, wanted = ours.step(actions), theirs.step(actions)
        ended = wanted[2] | wanted[3]
        for info in (found[4], wanted[4]):
            if "final_obs" in info:
                info["final_obs"] = info["final_obs"][ended]
        np.testing.assert_equal(found, wanted, f"step {step}")
        ends += ended.sum()
    assert ends


@pytest.mark.parametrize("variant", [{"mode": 12}, {"difficulty": 1}])
def test_a_variant_shows_what_ale_pys_single_environment_does(variant):
    actions = [1] * 3 + [2, 2, 3] * 12
    plain = Environment("Breakout", sticky=0.0, max_pool=False)
    changed = dataclasses.replace(plain, **variant)
    usual, found = (
        list(envs.screens(each, np.random.default_rng(0), actions)) for each in (plain, changed)
    )
    single = ale_py.AtariEnv("breakout", repeat_action_probability=0.0, **variant)
    wanted = [single.reset(seed=0)[0], *(single.step(action)[0] for action in actions[:-1])]
    np.testing.assert_array_equal(found, wanted)
    assert not np.array_equal(found, usual)


def test_a_value_that_the_game_lacks_is_refused(coherl, tmp_path):
    with pytest.raises(UserError, match=r"Pong has no mode 4\. Environment\.mode can be 0, 1\."):
        envs.make("Pong", mode=4)
    for game, words in {"Pong": "can be 0, 1, 2, 3", "CartPole-v1": "not an Atari game"}.items():
        flags = "--game", game, "--gin_bindings", "Environment.difficulty = 7"
        assert words in coherl("train", "--base_dir", tmp_path / "run", *flags, status=2).err
    assert not any(tmp_path.iterdir())


def test_a_team_retraces_a_variant_on_a_users_rom(tmp_path, monkeypatch):
    monkeypatch.setattr(team, "RESEED_STEPS", 15)
    (rom := tmp_path / "mine.bin").write_bytes(roms.playable("Pong").read_bytes())
    environment = Environment("Pong", max_episode_steps=20, noop_frames=9, mode=1, rom=str(rom))
    rng = np.random.default_rng(0)
    first, second = team.Team(environment, 2, rng), team.Team(environment, 2, rng)
    for _ in range(35):
        first.send(rng.integers(6, size=2))
        first.receive()
    assert len(list(second.retrace(first.history()))) == 15
    np.testing.assert_array_equal(second.observations, first.observations)

    video.record(tmp_path / "play.gif", None, environment, 1.0, rng)
    with Image.open(tmp_path / "play.gif") as film:
        assert film.size == (160, 210)


def test_recorded_data_replays_and_is_scored_in_its_variant(coherl, tmp_path):
    data = tmp_path / "data"
    coherl("collect", "--game", "Breakout", "--difficulty", 1, "--steps", 60, "--out", data)
    assert json.loads(coherl("data", "check", data, "--json").out)["frames"] == "agree"
    coherl("data", "convert", data, copy := tmp_path / "copy")
    loaded = config.load("dqn", values={"Offline.data": str(copy)})
    assert inputs.check(loaded).settings.environment.variant == {"difficulty": 1}
