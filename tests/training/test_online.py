import json

import numpy as np
import pytest

from coherl import replay
from coherl.data import rows
from coherl.learners import online, replays
from coherl.learners.online import Actor
from coherl.play import collect
from coherl.settings import Environment

from support import SMALL_BATCH, TINY, crc, metrics, same_arrays, watched_run

SHORT_EPISODES = (
    "--gin_bindings",
    "Environment.max_episode_steps = 50",
    "Online.warmup_steps = 60",
    "Online.replay_frames = 150",
)


def test_updates_fall_on_dopamines_steps_and_the_network_sees_the_emulators_stacks(
    coherl, tmp_path, monkeypatch
):
    look, observe, ticks, shown, built = online.look, Actor.observe, [], [], []

    def noting_update(agent, spec, window, carry, rings, keys, clocks):
        ticks.append(clocks[0, 0])
        return carry

    def noting_look(*arguments):
        stacks, best = look(*arguments)  # the device builds them from single frames
        built.append(crc(np.array(stacks[0, 0])))
        return stacks, best

    def noting_observe(actor):
        turn = observe(actor)
        shown.append(crc(actor.player.observation))
        return turn

    monkeypatch.setattr(replays.update, "on_one_core", noting_update)
    monkeypatch.setattr(online, "look", noting_look)
    monkeypatch.setattr(Actor, "observe", noting_observe)
    dqn = "--agent", "dqn", "--game", "Breakout"
    coherl("train", "--base_dir", tmp_path, *dqn, *TINY, *SHORT_EPISODES, "--steps", 60)
    # Each iteration overshoots to two whole episodes. With 3 blank rows ahead of each, 61 rows take 55 steps.
    lines = [(line["steps"], line["train_episodes"]) for line in metrics(tmp_path)]
    assert lines == [(100, 2), (200, 2)]
    assert ticks == [step // 4 for step in range(56, 201, 4)]
    assert built == shown
    assert len(set(shown)) > 100
    # As in Dopamine, the step that the cap ends has no transition.
    flags = replay.load(tmp_path / "checkpoints" / "000001" / "replay").columns.flags
    assert not (flags & rows.FINAL).any()


def test_watching_a_run_does_not_change_it(coherl, breakout, tmp_path):
    plain = (
        "--eval_steps",
        0,
        "--probe_states",
        0,
        "--gin_bindings",
        "Online.log_experience = False",
    )
    for name, flags in (("plain", plain), ("watched", ()), ("given", ("--probe_data", breakout))):
        coherl(*watched_run("online", None), "--base_dir", tmp_path / name, *flags)
    for name, source in (("watched", "random play"), ("given", "dataset")):
        assert same_arrays(tmp_path / "plain", tmp_path / name)
        assert json.loads((tmp_path / name / "run.json").read_text())["probe_source"] == source
        probed = json.loads(coherl("probe", tmp_path / name, "--json").out)
        assert (probed["states"], probed["d_eff"]) == (32, metrics(tmp_path / name)[-1]["d_eff"])
    experience = replay.load(tmp_path / "watched" / "experience")
    assert (experience.game, len(experience)) == ("Breakout", 80)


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


def test_minatars_preset_runs_online_then_offline(coherl, tmp_path):
    flags = (
        "--agent",
        "dqn_adam",
        "--gin_files",
        "minatar.gin",
        "--iterations",
        1,
        "--eval_steps",
        0,
    )
    flags += "--probe_states", 128, "--gin_bindings", SMALL_BATCH
    played = "Online.warmup_steps = 150", "Online.log_experience = True", "--steps", 170
    on, off = tmp_path / "on", tmp_path / "off"
    coherl("train", "--base_dir", on, "--game", "MinAtar/Breakout-v1", *flags, *played)
    coherl("train", "--base_dir", off, "--data", on / "experience", *flags, "--steps", 5)
    for line in (*metrics(on), *metrics(off)):
        assert line["td_loss"] > 0
        assert line["rank"] > 1
