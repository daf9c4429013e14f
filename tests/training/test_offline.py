import json
import shutil
import struct

import jax
import numpy as np
import pytest
from PIL import Image
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter

from coherl import envs, replay
from coherl.agents.objective import Losses
from coherl.backend import seeds
from coherl.cli import main
from coherl.data import rows
from coherl.learners.sums import LossSums
from coherl.runs.folder import RunFolder
from coherl.settings import Environment

from support import DOPAMINE, SMALL_BATCH, TINY, arrays, metrics, same_arrays

OFFLINE = "train", *TINY, "--alpha", "0.1", "--gin_bindings", SMALL_BATCH
WATCHED = "--eval_steps", "40", "--probe_states", "300"


@pytest.fixture(scope="module")
def run(breakout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("offline") / "a run's folder, é"
    kept = "Run.keep_weights_every = 1", "Run.keep_checkpoints = 1"
    bindings = "--gin_bindings", "Environment.max_episode_steps = 40", *kept
    paths = "--base_dir", str(folder), "--data", str(breakout)
    assert main([*OFFLINE, *paths, *WATCHED, *bindings]) == 0
    return folder


@pytest.fixture
def train(coherl, breakout, tmp_path):
    def run(*flags, status=0):
        paths = "--base_dir", tmp_path / "run", "--data", breakout
        output = coherl(*OFFLINE, *paths, *flags, status=status)
        return tmp_path / "run", output.err

    return run


def test_the_run_folder(run, breakout):
    lines = metrics(run, timing=True)
    progress = [(line["iteration"], line["updates"], line["train_return"]) for line in lines]
    assert progress == [(0, 20, None), (1, 40, None)]
    for line in lines:
        assert line["rank"] <= line["d_eff"] <= line["states"] == 300
        assert line["penalty"] >= np.log(4)  # the batch size
        assert min(line["td_loss"], line["steps_per_second"]) > 0
        assert line["eval_return"] >= 0
    record = json.loads((run / "run.json").read_text())
    assert (record["format_version"], record["game"]) == (2, "Breakout")
    assert record["device"]["platform"] == "cpu"
    assert record["rom_md5"] == "f34f08e5eb96e500e851a80be3277a56"
    assert record["dataset"]["fingerprint"] == replay.load(breakout).fingerprint
    assert sum(part["stop"] - part["start"] for part in record["dataset"]["rows"]) == 1500
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["000001"]


def test_the_curves_are_framed_as_tensorboardx_frames_them(run, tmp_path):
    (path,) = run.glob("events.out.tfevents.*")
    content, events, writer = path.read_bytes(), [], RecordWriter(str(tmp_path / "again"))
    while content:
        (size,) = struct.unpack("<Q", content[:8])
        writer.write(content[12 : 12 + size])
        events.append(Event.FromString(content[12 : 12 + size]))
        content = content[16 + size :]
    writer.close()
    assert (tmp_path / "again").read_bytes() == path.read_bytes()
    curve = {
        event.step: value.simple_value
        for event in events
        for value in event.summary.value
        if value.tag == "d_eff"
    }
    assert curve == pytest.approx({line["iteration"]: line["d_eff"] for line in metrics(run)})


@pytest.mark.parametrize(
    "flags",
    [
        (),  # no evaluation and no probe
        ("--iterations", 1, "--steps", 40),
        ("--gin_bindings", "Offline.placement = 'stream'", "Offline.dispatch_updates = 7"),
    ],
)
def test_what_must_not_change_training(run, train, flags):
    assert same_arrays(run, train(*flags)[0])


def test_one_update_to_a_dispatch_gives_the_same_weights(run, train):
    single = arrays(train("--gin_bindings", "Offline.dispatch_updates = 1")[0])
    for name, array in arrays(run).items():
        np.testing.assert_allclose(single[name], array, atol=1e-6)


@pytest.mark.parametrize("flags", [("--seed", 1), ("--alpha", 0), ("--percent", 50)])
def test_what_must_change_training(run, train, flags):
    assert not same_arrays(run, train(*flags)[0])


def test_alpha_zero_trains_as_no_regularizer_does(train, tmp_path):
    plain = train("--alpha", 0)[0].rename(tmp_path / "plain")
    without = train("--alpha", 0, "--gin_bindings", "Agent.regularizer = None")[0]
    assert same_arrays(plain, without)
    assert metrics(without)[0]["penalty"] is None


def test_the_probe_command_repeats_the_logged_values(coherl, run):
    for line in metrics(run):
        probed = json.loads(coherl("probe", run, "--json", "--iteration", line["iteration"]).out)
        assert probed == {name: line[name] for name in probed}


def test_every_run_on_the_data_is_probed_on_the_same_states(train, monkeypatch):
    seen, decode = [], replay.Dataset.states
    monkeypatch.setattr(
        replay.Dataset,
        "states",
        lambda self, rows: seen.append(rows.tolist()) or decode(self, rows),
    )
    shutil.rmtree(train("--probe_states", 128)[0])
    train("--probe_states", 128, "--seed", 5, "--agent", "dqn")
    assert seen == [seen[0]] * 4
    assert len(set(seen[0])) == 128
    assert max(seen[0]) - min(seen[0]) > 1300


def test_the_probe_uses_all_states_if_there_are_too_few(coherl, run):
    output = coherl("probe", run, "--data", DOPAMINE / "replay_logs", "--states", 10**6, "--json")
    assert json.loads(output.out)["states"] == 2391
    assert "using them all" in output.err


def test_eval(coherl, run, tmp_path):
    result = json.loads(
        coherl("eval", run, "--episodes", 3, "--json", "--video", tmp_path / "play.gif").out
    )
    assert (len(result["returns"]), result["lengths"], result["iteration"]) == (3, [40] * 3, 1)
    assert result["capped_episodes"] == 3
    episodes = [(line["eval_episodes"], line["eval_capped_episodes"]) for line in metrics(run)]
    assert episodes == [(4, 4)] * 2
    assert result["human_normalized"] == pytest.approx(
        (np.mean(result["returns"]) - 1.7) / (30.5 - 1.7)
    )
    with Image.open(tmp_path / "play.gif") as video:
        assert video.size == (160, 210)
    assert "only [0, 1]" in coherl("eval", run, "--iteration", 5, status=2).err
    assert "not a run" in coherl("eval", tmp_path, status=2).err


def test_a_video_shows_the_episode_that_was_played():
    actions = np.random.default_rng(0).integers(4, size=100).tolist()
    env = envs.make("Breakout")
    frames = [envs.reset(env, np.random.default_rng(1))[0, -1]] + [
        env.step(np.array([a]))[0][0, -1] for a in actions
    ]
    screens = envs.screens(Environment("Breakout"), np.random.default_rng(1), actions)
    shrunk = np.array(
        [Image.fromarray(screen).convert("L").resize((84, 84), Image.BOX) for screen in screens],
        int,
    )
    paddle = np.s_[:100, 76]  # the line that it moves along
    assert np.abs(shrunk[paddle] - np.array(frames)[paddle]).mean() < 2
    assert np.abs(shrunk[paddle] - np.roll(frames, 1, axis=0)[paddle]).mean() > 4


def test_a_diverging_run_stops_and_names_the_iteration(coherl, train):
    folder, message = train("--gin_bindings", "Adam.learning_rate = 1e30", status=2)
    assert "NaN or infinite in iteration 0" in message
    assert "no checkpoint" in coherl("eval", folder, status=2).err
    assert len(metrics(train()[0])) == 2  # the mended command may use the same folder


def test_opening_a_run_imports_nothing_that_it_names(coherl, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / "stranger.py").write_text(
        f"open({str(tmp_path / 'imported')!r}, 'w')\nclass Penalty:\n    __call__ = len"
    )
    text = (copy / "config.gin").read_text()
    (copy / "config.gin").write_text(
        f"import stranger\n{text}\nAgent.regularizer = @stranger.Penalty()"
    )
    coherl("eval", copy, "--episodes", 1)
    coherl("probe", copy)
    record = json.loads((copy / "run.json").read_text())
    for setting in (
        {"Agent.torso": "@stranger.Penalty()"},
        {"Environment.game": "'stranger:Game-v0'"},
    ):
        (copy / "run.json").write_text(
            json.dumps(record | {"settings": record["settings"] | setting})
        )
        assert "--allow_imports" in coherl("eval", copy, status=2).err
        assert (
            "--allow_imports"
            in coherl("train", "--base_dir", copy, "--iterations", 3, status=2).err
        )
    (copy / "run.json").write_text(json.dumps(record | {"game": "stranger:Game-v0"}))
    coherl("eval", copy, "--episodes", 1)
    (copy / "run.json").write_text(json.dumps(record))
    coherl("train", "--base_dir", copy)
    assert not (tmp_path / "imported").exists()
    (copy / "config.gin").write_text(f"import stranger\n{text}")
    coherl("probe", copy, "--allow_imports")
    assert not (tmp_path / "imported").exists()  # no part of the network needs it
    own_torso = record["settings"] | {"Agent.torso": "@stranger.Penalty()"}
    (copy / "run.json").write_text(json.dumps(record | {"settings": own_torso}))
    coherl("probe", copy, "--allow_imports", status=2)
    assert (tmp_path / "imported").exists()


def test_collect_records_what_the_emulator_showed(coherl, tmp_path):
    coherl("collect", "--game", "asterix", "--steps", 500, "--seed", 3, "--out", tmp_path / "data")
    dataset, env = replay.load(tmp_path / "data"), envs.make("Asterix")
    observation = envs.reset(env, seeds.generator(3, seeds.Purpose.PLAY))
    assert dataset.columns.reward.max() == 50
    assert (dataset.columns.flags & rows.TERMINAL).any()
    assert dataset.columns.flags[-1] == rows.CUT
    for state, action, reward, flags in zip(
        dataset.states(np.arange(500)), *dataset.columns, strict=True
    ):
        assert np.array_equal(state, observation[0].transpose(1, 2, 0))
        observation, rewards, terminated, _, _ = env.step(action[None])
        assert (rewards[0], terminated[0]) == (reward, bool(flags & rows.TERMINAL))
        if terminated[0]:
            observation = env.step(action[None])[0]


def test_collect_with_a_policy(coherl, run, tmp_path):
    coherl("collect", "--policy", run, "--epsilon", 0, "--steps", 101, "--out", tmp_path / "data")
    dataset = replay.load(tmp_path / "data")
    assert (dataset.game, len(dataset)) == ("Breakout", 101)
    assert np.flatnonzero(dataset.columns.flags & rows.CUT).tolist() == [39, 79, 100]
    assert np.bincount(dataset.columns.action).max() > 60  # uniform play would give about 25
    flags = "--policy", run, "--game", "Pong", "--steps", 9, "--out", tmp_path / "other"
    assert "trained on Breakout" in coherl("collect", *flags, status=2).err


def test_a_reader_that_keeps_the_curves_open_sees_them_grow(run, tmp_path):
    history, folder = metrics(run, timing=True), RunFolder(tmp_path)
    folder.write_metrics(history[::-1])  # another history, which must not survive
    folder.write_metrics(history[:1])
    with next(tmp_path.glob("events.*")).open("rb") as reader:
        seen = reader.read()
        folder.write_metrics(history)
        assert seen + reader.read() == next(run.glob("events.*")).read_bytes()


def test_the_mean_loss_of_a_long_iteration_is_not_rounded_away():
    loss = np.float32(3.4657)
    losses = Losses(None, loss, loss, loss, {}, {})
    zero = LossSums(np.zeros((1, 3, 2), np.float32), ("td_loss", "penalty"))
    add_up = jax.jit(
        jax.vmap(lambda sums: jax.lax.fori_loop(0, 62_500, lambda _, sums: sums.add(losses), sums))
    )
    (sums,) = add_up(zero).fetch()
    assert sums.means() == pytest.approx({"td_loss": 3.4657, "penalty": 3.4657}, rel=2e-7)
