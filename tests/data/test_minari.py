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
import toy_envs
from gymnasium import spaces, wrappers
from minari.data_collector import EpisodeBuffer

from coherl import api, config, envs, replay
from coherl.data import formats
from coherl.data.rows import CUT, FINAL, FIRST, LAST, TERMINAL
from coherl.errors import UserError
from coherl.settings import Environment
from coherl.training import inputs

import writers

gymnasium.register_envs(ale_py)


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """minari's own folder, in place of the user's. Nothing is ever fetched."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.setattr(minari, "download_dataset", pytest.fail)
    return tmp_path / "minari"


def record(dataset_id, env, episodes, eval_env=None, **options):
    """Plays each list of actions as an episode, and gives (observation, action, reward, ended) for each step."""
    collector, steps = minari.DataCollector(env, **options), []
    for seed, actions in enumerate(episodes):
        shown, _ = collector.reset(seed=seed)
        for action in actions:
            following, reward, ended, cut, _ = collector.step(action)
            steps.append((shown, action, reward, ended))
            shown = following
            if ended or cut:
                break
    with warnings.catch_warnings(action="ignore"):  # about the missing author
        collector.create_dataset(dataset_id, eval_env=eval_env)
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
    assert (action[:-1].tolist(), reward[:-1].tolist()) == (actions.tolist(), rewards.tolist())
    assert flags[flags > 0].tolist() == [FIRST, TERMINAL, FIRST, CUT | FINAL]
    assert np.flatnonzero(flags & LAST).tolist() == [ended.argmax(), len(ended)]


def train(folder, data, *bindings, **flags):
    """Five updates of a small network, and three episodes of evaluation."""
    small = "Agent.torso = @MlpTorso()", "MlpTorso.hidden = ()", "MlpTorso.width = 4"
    bindings = *small, "Evaluation.episodes = 3", *bindings
    flags = {"iterations": 1, "steps": 5, "probe_states": 0} | flags
    return api.train(folder, agent="dqn_adam", data=data, gin_bindings=bindings, **flags)


def from_buffers(dataset_id, shown, space, actions, **options):
    """Eight episodes that name no environment. Each pays 1 for its last step, which a time limit ends."""
    last = [False] * (len(shown) - 2) + [True]
    played = {"actions": np.full(len(last), actions.start), "rewards": np.float32(last)}
    episodes = [
        EpisodeBuffer(
            id=n, observations=shown, terminations=[False] * len(last), truncations=last, **played
        )
        for n in range(8)
    ]
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers(
            dataset_id, episodes, observation_space=space, action_space=actions, **options
        )
    return f"minari:{dataset_id}"


def edit_metadata(folder, change):
    file = folder / "data" / "metadata.json"
    metadata = json.loads(file.read_text())
    change(metadata)
    file.write_text(json.dumps(metadata))


def test_the_step_that_a_time_limit_ends_is_learned_from():
    shown = np.arange(4, dtype=np.float32)[:, None]
    data = replay.load(from_buffers("goal-v0", shown, spaces.Box(0, 9, (1,)), spaces.Discrete(2)))
    (batch,) = data.transitions(n_step=2, gamma=0.5)
    assert len(data) == 24
    assert batch.reward.tolist() == [0, 0.5, 1] * 8
    assert batch.discount.tolist() == [0.25, 0.25, 0.5] * 8
    assert batch.next_state.ravel().tolist() == [2, 3, 3] * 8


def test_a_run_is_scored_in_the_recorded_environment_also_once_converted(coherl, tmp_path):
    def pole(limit):
        """It pays 0 until it falls, which takes 8 steps at least, and the wrapper makes that 0.25."""
        env = gymnasium.make("CartPole-v1", sutton_barto_reward=True, max_episode_steps=limit)
        return wrappers.RecordEpisodeStatistics(wrappers.ClipReward(env, 0.25, 9.0))

    record("pole-v0", pole(7), [[0, 1] * 9] * 2)
    record("judged-v0", pole(7), [[0, 1] * 9] * 2, eval_env=pole(5))
    coherl("data", "convert", "minari:judged-v0", tmp_path / "converted")
    cases = {"minari:pole-v0": 1.75, "minari:judged-v0": 1.25, tmp_path / "converted": 1.25}
    for number, (data, wanted) in enumerate(cases.items()):
        assert train(tmp_path / f"run{number}", data).metrics[0]["eval_return"] == wanted
    assert api.load(tmp_path / "run2").evaluate(2) == [1.25, 1.25]
    assert api.train(tmp_path / "run2", iterations=2).metrics[1]["eval_return"] == 1.25


def test_an_environment_as_gymnasium_registers_it_needs_no_setting():
    cartpole()
    assert formats.open_source("minari:lab/pole-v0").protocol == {}


def stranger(tmp_path, monkeypatch):
    """A module that leaves a file when it is imported."""
    (tmp_path / "stranger.py").write_text(
        "import gymnasium, pathlib\n"
        "from gymnasium.envs.classic_control import CartPoleEnv as Pole\n"
        "pathlib.Path(__file__).with_name('imported').touch()\n"
        "class Same(gymnasium.Wrapper): pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "stranger", None)
    del sys.modules["stranger"]
    return tmp_path / "imported"


def rewrite_environment(root, **changes):
    def change(metadata):
        metadata["env_spec"] = json.dumps(json.loads(metadata["env_spec"]) | changes)

    edit_metadata(root / "lab/pole-v0", change)


def wrapped(entry_point, **options):
    return {"additional_wrappers": [{"name": "It", "entry_point": entry_point, "kwargs": options}]}


@pytest.mark.parametrize(
    "changes",
    [
        {"id": "stranger:CartPole-v1"},
        {"entry_point": "stranger:Pole"},
        {"entry_point": "gymnasium:make", "kwargs": {"id": "stranger:CartPole-v1"}},
        wrapped("stranger:Same"),
        wrapped("gymnasium.wrappers:importlib"),
    ],
)
def test_a_dataset_imports_nothing_unasked(coherl, root, tmp_path, monkeypatch, changes):
    imported = stranger(tmp_path, monkeypatch)
    cartpole()
    rewrite_environment(root, **changes)
    flags = "--base_dir", tmp_path / "run", "--data", root / "lab/pole-v0"
    for command in ("train", "sweep"):
        assert "--allow_imports" in coherl(command, *flags, status=2).err
    run = train(tmp_path / "run", root / "lab/pole-v0", eval_steps=0)
    assert run.actions(np.zeros((1, 4))).shape == (1,)
    assert "--allow_imports" in coherl("eval", tmp_path / "run", status=2).err
    with pytest.raises(UserError, match="--allow_imports"):
        run.evaluate()
    with pytest.raises(UserError, match="--allow_imports"):
        api.train(tmp_path / "run", iterations=2, eval_steps=5)
    assert not imported.exists()


def test_a_dataset_that_is_trusted_is_scored_in_its_own_code(coherl, root, tmp_path, monkeypatch):
    imported = stranger(tmp_path, monkeypatch)
    cartpole()
    own = {"id": "Own-v0", "entry_point": "stranger:Pole", "max_episode_steps": 3}
    rewrite_environment(root, **own, **wrapped("stranger:Same"))
    run = train(tmp_path / "run", root / "lab/pole-v0", allow_imports=True)
    assert (run.metrics[0]["eval_return"], imported.exists()) == (3, True)
    coherl("eval", tmp_path / "run", status=2)
    scored = coherl("eval", tmp_path / "run", "--allow_imports", "--json")
    assert json.loads(scored.out)["mean_return"] == 3


def test_data_that_names_no_environment_trains_without_evaluation(coherl, tmp_path):
    squares, actions = spaces.Discrete(4, start=1), spaces.Discrete(2, start=5)
    name = from_buffers("squares-v0", np.arange(1, 5), squares, actions)
    coherl("data", "convert", name, tmp_path / "converted")
    for number, data in enumerate([name, tmp_path / "converted"]):
        folder = tmp_path / "runs" / str(number)
        train(folder, data, probe_states=16, seed=number)
        lines = api.train(folder, iterations=2).metrics
        assert [(line["eval_return"], line["states"]) for line in lines] == [(None, 16)] * 2
        run = api.load(folder)
        assert np.array_equal(run.actions([1, 4]), 5 + run.q_values(np.eye(4)[[0, 3]]).argmax(1))
    assert "names no environment" in coherl("eval", folder, status=2).err
    assert json.loads(coherl("probe", folder, "--json").out)["d_eff"] == lines[1]["d_eff"]
    flags = "--data", name, "--probe_states", 0, "--dry_run"
    assert "None" not in coherl("sweep", "--base_dir", tmp_path / "sweep", *flags).out


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize("is_jpeg", [False, True])
def test_images_are_read_whether_or_not_the_metadata_tells_of_jpeg(root, data_format, is_jpeg):
    shown, space = toy_envs.picture(3, 32, 32), toy_envs.pixels(32, 32)
    options = {"data_format": data_format, "jpeg_encoding": is_jpeg}
    name = from_buffers("images-v0", shown, space, spaces.Discrete(2), **options)
    told = replay.load(name).frames.get(np.arange(3))
    edit_metadata(root / "images-v0", lambda metadata: metadata.pop("jpeg_encoding"))
    assert np.array_equal(replay.load(name).frames.get(np.arange(3)), told)
    assert np.array_equal(told, shown) != is_jpeg


def test_nested_observations_are_flattened_as_the_environment_shows_them():
    steps = record("cards-v0", gymnasium.make("Blackjack-v1"), [[1] * 9])
    space = gymnasium.make("Blackjack-v1").observation_space
    frames = replay.load("minari:cards-v0").frames.get(np.arange(len(steps)))
    assert np.array_equal(frames, [spaces.flatten(space, shown) for shown, *_ in steps])
    assert settled("minari:cards-v0").game == "Blackjack-v1"  # and not Atari's Blackjack


@pytest.mark.parametrize("is_jpeg", [False, True])
def test_atari_is_scored_as_it_was_played(coherl, tmp_path, is_jpeg):
    theirs = writers.emulated("asterix", 15, sticky=0, maxpool=False)
    env = gymnasium.make("ALE/Asterix-v5", repeat_action_probability=0)
    record("atari/asterix/random-v0", env, [theirs.actions], jpeg_encoding=is_jpeg)
    name, converted = "minari:atari/asterix/random-v0", tmp_path / "out"
    assert ("JPEG" in coherl("data", "convert", name, converted).err) == is_jpeg
    data = replay.load(converted)
    assert data.columns.flags[-1] == CUT  # Dopamine has no transition for that step
    assert settled(name) == settled(converted)
    played = envs.start(settled(name))
    frames = [played.reset(seed=0)[0][0, -1]]
    frames += [played.step(np.array([action]))[0][0, -1] for action in theirs.actions[:-1]]
    errors = np.abs(data.frames.get(np.arange(15)) - np.array(frames, int))
    assert errors.mean() < 2 if is_jpeg else errors.max() <= 1
    found = json.loads(coherl("data", "check", converted, "--json").out)
    assert (found["frames"], found["sticky_rate"]) == ("agree", 0)


def settled(data, *bindings):
    """The environment of a run on the data."""
    loaded = config.load(bindings=bindings, values={"Offline.data": str(data)})
    return inputs.check(loaded).settings.environment


def test_a_board_is_read_in_the_layout_of_the_run():
    board = spaces.Box(0, 2, (1, 2), np.uint8)
    name = from_buffers("board-v0", np.ones((3, 1, 2), np.uint8), board, spaces.Discrete(2))
    for layout, dtype in (("auto", "float32"), ("pixels", "uint8")):
        values = {"Offline.data": name, "Environment.layout": layout}
        assert inputs.check(config.load(values=values)).data.spec.dtype == dtype


def test_atari_under_other_rules(root):
    rules = {"full_action_space": True, "max_episode_steps": 9}
    record("full-v0", gymnasium.make("ALE/Pong-v5", **rules), [[17]])
    assert settled(root / "full-v0") == Environment(
        "Pong", 0.25, 9, full_action_set=True, max_pool=False
    )
    edit_metadata(root / "full-v0", lambda metadata: metadata.pop("env_spec"))
    with pytest.raises(UserError, match=r"Bind Environment\.sticky"):
        settled(root / "full-v0", "Environment.game = 'Pong'")
    record("fast-v0", gymnasium.make("ALE/Pong-v5", frameskip=2, difficulty=1), [[0]])
    with pytest.raises(UserError, match="a frame skip of 2, which"):
        settled(root / "fast-v0")
    record("hard-v0", gymnasium.make("ALE/Pong-v5", mode=1, difficulty=2), [[0]])
    assert settled(root / "hard-v0") == Environment("Pong", max_pool=False, mode=1, difficulty=2)
    for way_out in ("Evaluation.steps = 0", "Environment.env_spec = None"):
        assert settled(root / "fast-v0", way_out).game == "Pong"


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
