import json

import gymnasium
import numpy as np
import pytest

from coherl import envs, games
from coherl.errors import UserError

from support import DOPAMINE, crc


@pytest.mark.parametrize("name", ["breakout_sticky_off", "breakout_sticky_on", "pong_sticky_off", "pong_sticky_on"])
def test_pixels_rewards_and_game_overs_are_dopamines(name):
    trace = json.loads((DOPAMINE / "preprocessing" / f"{name}.json").read_text())
    assert any(trace["terminal"])
    env = envs.make(trace["game"], num_envs=1, sticky=trace["repeat_action_probability"])
    observation, _ = env.reset(seed=trace["ale_random_seed"] % 2**31)  # without sticky actions it has no effect
    resets = iter(trace["reset_crc32"])
    assert observation.shape == (1, 4, 84, 84)
    assert crc(observation[0, -1]) == next(resets)
    for action, frame, reward, terminal in zip(
        trace["actions"], trace["frame_crc32"], trace["reward"], trace["terminal"], strict=True
    ):
        before = observation
        observation, rewards, terminated, truncated, _ = env.step(np.array([action]))
        assert (rewards[0], terminated[0], truncated[0]) == (reward, terminal, False)
        assert np.array_equal(observation[0, :3], before[0, 1:])
        if terminal:
            observation = env.step(np.array([0]))[0]
            assert not observation[0, :3].any()
        assert crc(observation[0, -1]) == (next(resets) if terminal else frame)


def test_the_step_cap_is_a_cut():
    env = envs.make("Breakout", max_episode_steps=30)
    env.reset(seed=0)
    ends = [tuple(flag[0] for flag in env.step(np.array([0]))[2:4]) for _ in range(30)]
    assert ends == [(False, False)] * 29 + [(False, True)]


def test_rewards_are_not_clipped():
    env, rng = envs.make("Asterix"), np.random.default_rng(0)
    envs.reset(env, rng)
    assert max(env.step(rng.integers(9, size=1))[1][0] for _ in range(300)) == 50


@pytest.mark.parametrize(
    ("spelling", "game"),
    [
        ("qbert", "Qbert"),
        ("Qbert", "Qbert"),
        ("ms_pacman", "MsPacman"),
        ("MsPacman", "MsPacman"),
        ("JamesBond", "Jamesbond"),
        ("ALE/Pong-v5", "Pong"),
        ("PongNoFrameskip-v4", "Pong"),
        ("up-n-down", "UpNDown"),
        ("CartPole-v1", "CartPole-v1"),
    ],
)
def test_spellings(spelling, game):
    assert envs.resolve(spelling) == game


@pytest.mark.parametrize(("typo", "nearest"), [("Brekout", "Breakout"), ("cartpole", "CartPole-v")])
def test_a_typo_gets_a_suggestion(typo, nearest):
    with pytest.raises(UserError, match=f"Did you mean {nearest}"):
        envs.make(typo)


@pytest.mark.parametrize("game", ["Pong", "Seaquest", "Qbert"])
def test_the_game_table_agrees_with_the_emulator(game):
    env = envs.make(game)
    assert envs.spec(game).num_actions == env.single_action_space.n
    assert games.opened_by(env.reset(seed=5)[0][:, -1]) == game


def test_each_environment_has_its_own_random_stream():
    def frames(seed):
        env, actions = envs.make("Breakout", num_envs=2), np.random.default_rng(0).integers(4, size=100)
        envs.reset(env, np.random.default_rng(seed))
        played = np.stack([env.step(np.full(2, action))[0][:, -1] for action in actions], axis=1)
        return [crc(one) for one in played]

    assert len({*frames(0), *frames(1)}) == 4


def test_discrete_observations_become_one_hot():
    env = envs.make("FrozenLake-v1")
    assert env.reset(seed=0)[0].tolist() == [[np.eye(16)[0].tolist()]]
    assert isinstance(env, gymnasium.vector.VectorEnv)


def test_continuous_actions_are_refused():
    with pytest.raises(UserError, match="Discrete"):
        envs.make("Pendulum-v1")
