"""The settings of Atari-100k's protocol, several updates a step, and the full action set."""

import json

import ale_py
import numpy as np
import pytest

from coherl import config, envs, games, replay
from coherl.data import rows, store
from coherl.learners import online, replays
from coherl.play import acting
from coherl.replay import ring
from coherl.settings import Environment
from coherl.sweeps import grid

from support import TINY, metrics, same_arrays, sample

LOGGED = "Online.log_experience = True"


def train(coherl, folder, agent, *flags, status=0):
    small = "Online.replay_frames = 500", "Agent.batch_size = 4"
    given = "--agent", agent, *TINY, "--gin_bindings", *small, *flags
    return coherl("train", "--base_dir", folder, *given, status=status)


def last_replay(run):
    stored = store.read(max((run / "checkpoints").glob("[0-9]*[0-9]")) / "replay")
    return stored.rows(0, stored.manifest["rows"])


@pytest.fixture
def emulated(monkeypatch):
    """Each state that the device builds, in a list."""
    act, states = online.look, []

    def noting(*arguments):
        stacks, greedy = act(*arguments)
        states.append(np.array(stacks[0, 0]))
        return stacks, greedy

    monkeypatch.setattr(online, "look", noting)
    return states


def test_exact_iterations_play_on_in_one_episode_whose_lives_end_the_replays(
    coherl, tmp_path, emulated
):
    """Against one emulator that is never stopped."""
    flags = LOGGED, "--game", "Breakout", "--steps", 110, "--iterations", 3
    train(coherl, tmp_path, "drq_eps", *flags)
    lines, logged = metrics(tmp_path), replay.load(tmp_path / "experience").columns
    assert [line["steps"] for line in lines] == [110, 220, 330]
    assert lines[0]["train_return"] is None

    notes = json.loads((tmp_path / "checkpoints" / "000002" / "notes.json").read_text())
    env = ale_py.AtariVectorEnv(
        "breakout", 1, use_fire_reset=False, reward_clipping=False,
        autoreset_mode="SameStep",
    )  # fmt: skip
    shown = envs.reset(env, np.random.default_rng(notes["emulator_seed"]))[0]
    acted_on = [state for round_, state in enumerate(emulated) if round_ % 111 < 110]
    age, lives, score, scores, ends = 0, 5, 0, [], []
    for action, state in zip(logged.action, acted_on, strict=True):
        shown[: max(3 - age, 0)] = 0
        assert np.array_equal(state, shown)
        (shown,), (reward,), (is_over,), _, info = env.step(np.array([action]))
        ends.append(is_over or info["lives"][0] < lives)
        age, lives, score = 0 if ends[-1] else age + 1, info["lives"][0], score + reward
        if is_over:
            scores, score = [*scores, score], 0

    assert scores == [line["train_return"] for line in lines if line["train_episodes"]]
    assert sum(ends) // 5 == len(scores) == np.count_nonzero(logged.flags & rows.TERMINAL) > 0
    frames, columns = last_replay(tmp_path)
    flags = columns.flags[frames.any(axis=(1, 2))]  # without the blank rows
    assert (flags & rows.TERMINAL > 0).tolist() == ends
    assert (flags & rows.FIRST > 0).tolist() == [True, *ends[:-1]]


def test_der_resumes_exactly_in_the_middle_of_an_episode(coherl, tmp_path, monkeypatch):
    monkeypatch.setattr(online, "_RESEED_STEPS", 50)
    flags = "Online.warmup_steps = 100", "Environment.max_episode_steps = 40", "--steps", 70
    flags += "--game", "Breakout", "--alpha", 0.1, "--probe_states", 32
    train(coherl, tmp_path / "whole", "der", *flags, "--iterations", 3)
    for iterations in (2, 3):
        train(coherl, tmp_path / "stopped", "der", *flags, "--iterations", iterations)
    lines = metrics(tmp_path / "whole")
    assert lines == metrics(tmp_path / "stopped")
    assert same_arrays(tmp_path / "whole", tmp_path / "stopped")
    assert [line["train_episodes"] for line in lines] == [1, 2, 2]
    assert lines[-1]["penalty"] > 0
    assert lines[-1]["d_eff"] > 0
    notes = json.loads((tmp_path / "whole" / "checkpoints" / "000002" / "notes.json").read_text())
    assert len(notes["actions_since_seed"]) == 210 - 160


def test_the_target_is_copied_after_the_last_of_a_periods_updates(coherl, tmp_path, monkeypatch):
    clocks = []
    monkeypatch.setattr(
        replays, "update", lambda *given: clocks.append(given[-1][0].tolist()) or given[3]
    )
    bindings = (
        "Online.updates_per_period = 3",
        "Online.warmup_steps = 13",
        "Online.exact_steps = True",
    )
    game = "--game", "toy_envs:Endless-v0", "--steps", 10
    train(coherl, tmp_path, "dqn", *bindings, "Agent.torso = @MlpTorso()", *game)
    # Steps 16 and 20 are the fourth and fifth periods.
    assert clocks == [[10, 0], [11, 1], [12, 2], [13, 3], [14, 4], [15, 5]]
    assert [(line["steps"], line["updates"]) for line in metrics(tmp_path)] == [(10, 0), (20, 6)]


@pytest.mark.parametrize(("agent", "is_weighted"), [("rainbow", True), ("qr_dqn", False)])
def test_qr_dqn_draws_by_priority_without_weights(agent, is_weighted):
    spec = envs.spec(Environment("CartPole-v1"))
    full = ring.empty(ring.Size(8), spec, prioritized=True)
    ranking = ring.prioritize(full.priorities, np.arange(8), np.arange(8.0) ** 2)
    columns = full.columns._replace(flags=np.zeros(8, np.uint8))
    full = full._replace(columns=columns, priorities=ranking, held_rows=8)
    drawn = sample(full, spec, config.load(agent).settings.window(spec), np.uint32([0, 0]), 28)
    assert np.bincount(drawn.rows).tolist() == list(range(8))
    assert (drawn.weights < 1).any() == is_weighted


def test_idle_frames_vary_the_start():
    def starts(noop_frames):
        environment = Environment("Pong", 0.0, max_episode_steps=1, noop_frames=noop_frames)
        with acting.players(environment, [np.random.default_rng(0)]) as (player,):
            return {(player.send(0), player.receive())[1].frame.tobytes() for _ in range(6)}

    assert len(starts(0)) == 1 < len(starts(100))


@pytest.mark.parametrize("game", ["Pong", "Skiing", "LostLuggage"])
def test_the_full_action_set_is_the_emulators(game):
    env = envs.make(game, full_action_set=True)
    assert env.single_action_space.n == games.spec(game, full_action_set=True).num_actions


def test_data_keeps_its_action_set_and_the_probe_takes_either(coherl, breakout, tmp_path):
    full, played = "Environment.full_action_set = True", tmp_path / "on" / "experience"
    flags = "Environment.max_episode_steps = 60", "--game", "Breakout", "--iterations", 1
    probed = "--probe_data", breakout, "--probe_states", 32
    train(coherl, tmp_path / "on", "dqn", full, LOGGED, *flags, *probed)
    assert 4 <= replay.load(played).columns.action.max() < 18
    coherl("eval", tmp_path / "on", "--episodes", 1, "--video", tmp_path / "game.gif")
    assert (
        full in train(coherl, tmp_path / "follows", "dqn", "--data", played, "--iterations", 1).err
    )
    refusal = train(coherl, tmp_path / "off", "dqn", full, "--data", breakout, status=2).err
    assert "Environment.full_action_set = False" in refusal


@pytest.mark.parametrize(("file", "size"), [("atari_100k.gin", 26), ("atari_5.gin", 5)])
def test_the_benchmarks_games_all_have_human_scores(file, size):
    named = {binding.value for binding in grid.read(files=[file]).axes[grid.GAME]}
    assert len(named) == size
    assert all(games.human_normalized(game, 0) is not None for game in named)
