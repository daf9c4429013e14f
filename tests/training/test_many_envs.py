"""Runs that play several environments, against a plain list of the episodes that those played."""

import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import coherl as library
from coherl import config, replay
from coherl.data import rows, store
from coherl.play import team
from coherl.replay import compressed
from coherl.settings import Environment
from coherl.training import launch

from support import assert_alike, metrics, same_arrays

GAMMA, N_STEP, ENVS = 0.5, 3, 3
PLAYED = []  # each episode: its name, its (action, reward) pairs, and how it ended


class Named(gymnasium.Env):
    """Shows its episode's random name and step. It ends after 1 to 9 steps, for good or at a time limit."""

    observation_space, action_space = spaces.Box(0, np.inf, (2,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.length, self.is_limit = self.np_random.integers(1, 10), self.np_random.random() < 0.5
        self.episode = {"name": self.np_random.integers(1, 2**20) / 2**20, "steps": [], "end": None}
        PLAYED.append(self.episode)
        return np.array([self.episode["name"], 0]), {}

    def step(self, action):
        steps = self.episode["steps"]
        steps.append((action, float(action + len(steps))))
        if is_last := len(steps) == self.length:
            self.episode["end"] = "limit" if self.is_limit else "over"
        shown = np.array([self.episode["name"], len(steps)])
        return shown, steps[-1][1], is_last and not self.is_limit, is_last and self.is_limit, {}


class Restless(Named):
    """Ignores its seed."""

    starts = itertools.count()

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=next(self.starts))


gymnasium.register("Named-v0", Named)
gymnasium.register("Restless-v0", Restless)
SMALL = (
    "MlpTorso.hidden = ()", "MlpTorso.width = 4", "Agent.batch_size = 4", f"Agent.gamma = {GAMMA}",
    "Online.warmup_steps = 30", "Online.epsilon_decay_steps = 50", "Online.log_experience = True",
)  # fmt: skip
REPLAY = "Online.update_period_steps = 2", "Online.replay_frames = 600", "Online.prioritized = True"
BINDINGS = {
    "dqn_adam": (*SMALL, *REPLAY, f"Agent.n_step = {N_STEP}"),
    "pqn": (*SMALL, "Rollouts.steps = 5"),
}


def train(folder, agent="dqn_adam", game="Named-v0", iterations=3):
    return library.train(
        folder, agent=agent, game=game, num_envs=ENVS, iterations=iterations, steps=50, alpha=0.1,
        eval_steps=0, probe_states=0, gin_bindings=BINDINGS[agent],
    ).path  # fmt: skip


def naive(episodes):
    found = []
    for episode in episodes:
        name, steps, end = episode.values()
        for t, (action, _) in enumerate(steps):
            n = min(N_STEP, len(steps) - t)
            reward = sum(GAMMA**k * steps[t + k][1] for k in range(n))
            if end == "over" and t + n == len(steps):
                found.append((name, t, action, reward, 0, 0, 0))
            elif n == N_STEP or end == "limit":
                found.append((name, t, action, reward, GAMMA**n, name, t + n))
    return sorted(found)


def as_tuples(batch):
    columns = (
        batch.state[..., 0],
        *(field[:, None] for field in batch[1:4]),
        batch.next_state[..., 0],
    )
    return [tuple(row) for row in np.concatenate(columns, axis=1).tolist()]


@pytest.fixture(scope="module", params=BINDINGS)
def unbroken(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(team, "RESEED_STEPS", 12)
        PLAYED.clear()
        yield request.param, train(tmp_path_factory.mktemp("many"), request.param), list(PLAYED)


def test_episodes_run_on_across_iterations_and_each_is_scored_and_logged_whole(unbroken):
    agent, run, episodes = unbroken
    lines, ended = metrics(run), [episode for episode in episodes if episode["end"]]
    assert [line["steps"] for line in lines] == (
        [60, 105, 150] if agent == "pqn" else [51, 102, 150]
    )
    assert sum(len(episode["steps"]) for episode in episodes) == 150
    assert len([e for e in episodes if e["steps"] and not e["end"]]) <= ENVS
    assert sum(line["train_episodes"] for line in lines) == len(ended)
    assert sum(line["train_return"] * line["train_episodes"] for line in lines) == pytest.approx(
        sum(reward for episode in ended for _, reward in episode["steps"])
    )
    log = replay.load(run / "experience")
    logged = {row for batch in log.transitions(N_STEP, GAMMA) for row in as_tuples(batch)}
    assert set(naive(ended)) <= logged <= set(naive(episodes))
    assert len(log) == 150


@pytest.mark.parametrize("unbroken", ["dqn_adam"], indirect=True)
def test_the_replay_holds_each_transition_that_was_played_and_no_other(unbroken):
    _, run, episodes = unbroken
    held = store.read(run / "checkpoints" / "000002" / "replay")
    window = rows.Window(1, N_STEP, GAMMA, clip_rewards=False, stride=ENVS)
    numbers = np.arange(len(held.columns.flags))
    valid = numbers[rows.has_transition(held.columns.flags, numbers, window)]
    batch = rows.transitions(held.frames.get, held.columns, valid, window)
    assert sorted(as_tuples(batch)) == naive(episodes)
    # One update for every two steps after the warm-up, as with one environment.
    assert metrics(run)[-1]["updates"] == (150 - 30) // 2


def test_a_resumed_run_equals_an_unbroken_one(unbroken, tmp_path):
    agent, run, _ = unbroken
    for iterations in (1, 2, 3):
        train(tmp_path, agent, iterations=iterations)
    assert metrics(tmp_path) == metrics(run)
    assert same_arrays(tmp_path, run)
    ours, theirs = (replay.load(each / "experience").fingerprint for each in (tmp_path, run))
    assert ours == theirs


def test_a_run_in_a_pack_is_the_run_alone(unbroken, tmp_path):
    _, run, _ = unbroken
    packed = [
        (config.load(files=[run / "config.gin"], values={"Run.seed": seed}), tmp_path / str(seed))
        for seed in (1, 0)
    ]
    launch.train_together(packed)
    assert_alike(tmp_path / "0", run)
    assert metrics(tmp_path / "1") != metrics(run)


def test_episodes_that_cannot_be_played_again_are_cut_and_not_spliced(tmp_path, caplog):
    train(tmp_path, game="Restless-v0", iterations=1)
    train(tmp_path, game="Restless-v0", iterations=2)
    assert "are cut here" in caplog.text
    held = store.read(tmp_path / "checkpoints" / "000001" / "replay")
    window, numbers = rows.Window(1, stride=ENVS), np.arange(len(held.columns.flags))
    valid = numbers[rows.has_transition(held.columns.flags, numbers, window)]
    found = as_tuples(rows.transitions(held.frames.get, held.columns, valid, window))
    assert all(
        (name, t + 1) == (after, later) for name, t, _, _, goes_on, after, later in found if goes_on
    )


def test_seeding_one_emulator_anew_leaves_the_others_as_they_were():
    teams = [team.Team(Environment("Breakout"), 3, np.random.default_rng(0)) for _ in range(2)]
    for step in range(20):
        for each in teams:
            each.send(np.full(3, step % 4))
            each.receive()
        if step == 10:
            teams[0]._restart(np.array([False, True, False]))
        assert np.array_equal(teams[0].observations[::2], teams[1].observations[::2])
    assert not np.array_equal(teams[0].observations[1], teams[1].observations[1])


def test_atari_resumes_exactly_and_trains_alike_from_raw_and_compressed_frames(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(compressed, "_NEW_FRAMES", 8)
    monkeypatch.setattr("coherl.replay.ring_io.CHUNK_ROWS", 16)  # more than can be new
    monkeypatch.setattr(team, "RESEED_STEPS", 60)
    bindings = (
        "Agent.batch_size = 4", "Online.warmup_steps = 40", "Online.epsilon_decay_steps = 200",
        "Online.replay_frames = 128", "Online.terminal_on_life_loss = True", "Environment.max_episode_steps = 70",
    )  # fmt: skip
    for name, iterations, compresses in (("raw", 2, False), ("small", 1, True), ("small", 2, True)):
        library.train(
            tmp_path / name, agent="dqn_adam", game="Breakout", num_envs=2, gin_files="tiny_network.gin",
            iterations=iterations, steps=200, eval_steps=0, probe_states=0,
            gin_bindings=[*bindings, f"Online.compress_replay = {compresses}"],
        )  # fmt: skip
    assert metrics(tmp_path / "small") == metrics(tmp_path / "raw")
    assert same_arrays(tmp_path / "small", tmp_path / "raw")


def test_the_network_acts_on_the_states_that_the_replay_holds_also_after_a_lost_life(tmp_path):
    bindings = (
        "Adam.learning_rate = 0", "Online.epsilon = 0", "Online.epsilon_decay_steps = None", "Online.warmup_steps = 0",
        "Online.update_period_steps = 500", "Online.replay_frames = 1000", "Online.terminal_on_life_loss = True",
    )  # fmt: skip
    run = library.train(
        tmp_path, agent="dqn_adam", game="Asterix", num_envs=2, gin_files="tiny_network.gin",
        iterations=2, steps=300, eval_steps=0, probe_states=0, gin_bindings=bindings,
    )  # fmt: skip
    held = store.read(tmp_path / "checkpoints" / "000001" / "replay")
    acted = np.arange(600)
    assert np.count_nonzero(held.columns.flags[acted] & rows.FIRST) > 2
    states = rows.states(held.frames.get, held.columns.flags, acted, 4, stride=2)
    assert held.columns.action[acted].tolist() == run.q_values(states).argmax(axis=1).tolist()
