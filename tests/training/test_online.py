import json

import numpy as np
import pytest

from coherl import replay
from coherl.learners import online
from coherl.learners.actor import Actor
from coherl.play import collect
from coherl.settings import Environment

from support import TINY, crc, metrics, same_arrays

SHORT_EPISODES = (
    "--gin_bindings",
    "Environment.max_episode_steps = 50",
    "Online.warmup_steps = 60",
    "Online.replay_frames = 150",
)


def test_updates_and_target_copies_fall_on_dopamines_steps(coherl, tmp_path, monkeypatch):
    ticks = []

    def noting(agent, spec, window, carry, rings, keys, clocks):
        ticks.append(clocks[0, 0])
        return carry

    monkeypatch.setattr(online.update, "on_one_core", noting)
    dqn = "--agent", "dqn", "--game", "Breakout"
    coherl("train", "--base_dir", tmp_path, *dqn, *TINY, *SHORT_EPISODES, "--steps", 60)
    # Each iteration overshoots to two whole episodes. With 3 blank rows ahead of each, 61 rows take 55 steps.
    assert [(line["steps"], line["train_episodes"]) for line in metrics(tmp_path)] == [
        (100, 2),
        (200, 2),
    ]
    assert ticks == [step // 4 for step in range(56, 201, 4)]


def test_watching_a_run_does_not_change_it(coherl, breakout, tmp_path):
    def train(name, *flags):
        flags = (
            "--agent",
            "rainbow",
            "--game",
            "Breakout",
            *TINY,
            *SHORT_EPISODES,
            "--steps",
            100,
            *flags,
        )
        return coherl("train", "--base_dir", tmp_path / name, *flags).err

    train("plain")
    notice = train(
        "own",
        "--eval_steps",
        10,
        "--probe_states",
        64,
        "--gin_bindings",
        "Online.log_experience = True",
    )
    assert "own play" in notice
    assert "own play" not in train("given", "--probe_states", 64, "--probe_data", breakout)
    assert same_arrays(tmp_path / "plain", tmp_path / "own")
    assert same_arrays(tmp_path / "plain", tmp_path / "given")
    for name, source in (("own", "own play"), ("given", "dataset")):
        assert json.loads((tmp_path / name / "run.json").read_text())["probe_source"] == source
        probed = json.loads(coherl("probe", tmp_path / name, "--json").out)
        assert (probed["states"], probed["d_eff"]) == (64, metrics(tmp_path / name)[-1]["d_eff"])

    experience, chosen = (
        replay.load(tmp_path / "own" / name) for name in ("experience", "probe_states")
    )
    assert (experience.game, len(experience)) == ("Breakout", 200)
    played_first = {state.tobytes() for state in experience.states(np.arange(100))}
    assert {state.tobytes() for state in chosen.states(chosen.state_rows())} <= played_first


# Of `toy_envs.Endless` under a limit of 10 steps, with n = 3 and gamma = 1/2: state, reward, discount, next state.
# Its windows shorten at the limit, and never end the episode.
ENDLESS = [(t, 8.75, 0.125, t + 3) for t in range(8)] + [(8, 7.5, 0.25, 10), (9, 5, 0.5, 10)]


def endless_transitions(folder):
    (batch,) = replay.load(folder).transitions(n_step=3, gamma=0.5, clip_rewards=False)
    fields = batch.state, batch.reward, batch.discount, batch.next_state
    return list(zip(*(field.ravel().tolist() for field in fields), strict=True))


@pytest.mark.parametrize("exact_steps", [False, True])
def test_the_step_that_a_time_limit_ends_is_in_the_replay_and_the_log(
    coherl, tmp_path, exact_steps
):
    bindings = "Environment.max_episode_steps = 10", "Online.log_experience = True"
    bindings += (f"Online.exact_steps = {exact_steps}",)
    flags = "--agent", "dqn", "--game", "toy_envs:Endless-v0", *TINY[2:]
    coherl("train", "--base_dir", tmp_path, *flags, "--gin_bindings", *bindings)
    lines = [(line["steps"], line["train_return"]) for line in metrics(tmp_path)]
    assert lines == [(20, 50), (40, 50)]
    for part in ("experience", "checkpoints/000001/replay"):
        assert endless_transitions(tmp_path / part) == ENDLESS * 4
    assert "untrained" in coherl("eval", tmp_path, "--allow_imports", "--episodes", 1).err


def test_collect_counts_steps_and_keeps_the_frame_after_a_time_limit(tmp_path):
    environment = Environment("toy_envs:Endless-v0", max_episode_steps=10)
    collect.collect(tmp_path / "data", environment, steps=25, seed=0)
    assert len(replay.load(tmp_path / "data")) == 25
    # The recording stops in the third episode, which is no time limit.
    assert endless_transitions(tmp_path / "data") == ENDLESS * 2 + ENDLESS[:2]


@pytest.mark.parametrize(
    ("preset", "game"), [("minatar.gin", "MinAtar/Breakout-v1"), ("cartpole.gin", "CartPole-v1")]
)
def test_the_small_presets_run_online_then_offline(coherl, tmp_path, preset, game):
    flags = (
        "--agent",
        "iqn",
        "--gin_files",
        preset,
        "--iterations",
        1,
        "--probe_states",
        128,
        "--eval_steps",
        0,
    )
    bindings = "--gin_bindings", "Online.warmup_steps = 150", "Online.log_experience = True"
    coherl(
        "train", "--base_dir", tmp_path / "on", "--game", game, *flags, "--steps", 170, *bindings
    )
    coherl(
        "train",
        "--base_dir",
        tmp_path / "off",
        "--data",
        tmp_path / "on" / "experience",
        *flags,
        "--steps",
        5,
    )
    for line in (*metrics(tmp_path / "on"), *metrics(tmp_path / "off")):
        assert line["td_loss"] > 0
        assert line["rank"] > 1


def test_the_network_acts_on_the_emulators_own_stacks(coherl, tmp_path, monkeypatch):
    """The device builds them from single frames."""
    act, observe, shown, built = online.look, Actor.observe, [], []

    def noting_act(*arguments):
        stacks, greedy = act(*arguments)
        built.append(crc(np.array(stacks[0])))
        return stacks, greedy

    monkeypatch.setattr(online, "look", noting_act)
    monkeypatch.setattr(
        Actor,
        "observe",
        lambda self: (observe(self), shown.append(crc(self.player.observation)))[0],
    )
    coherl(
        "train",
        "--base_dir",
        tmp_path,
        "--agent",
        "dqn",
        "--game",
        "Breakout",
        *TINY,
        *SHORT_EPISODES,
        "--steps",
        60,
    )
    assert built == shown
    assert len(set(shown)) > 100
