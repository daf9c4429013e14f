"""Runs that train together, against the same runs made alone."""

import json
import os
import subprocess
import sys

import pytest

from coherl import config
from coherl.errors import UserError
from coherl.learners import tuning
from coherl.support import memory
from coherl.training import launch, probing

from support import ROOT, assert_alike, metrics

RUNS = ((0, 0.0), (1, 0.0), (1, 0.3))  # seed and alpha
SHORT = {"Run.iterations": 3, "Evaluation.steps": 0, "Probe.states": 0}
# Episodes of uneven lengths put the runs' updates out of phase at each iteration's start.
ONLINE = SHORT | {
    "Online.iteration_steps": 50, "Online.warmup_steps": 30, "Online.update_period_steps": 4,
    "Online.replay_frames": 120, "Online.epsilon_decay_steps": 20, "Online.epsilon": 0.3,
    "Environment.max_episode_steps": 18,  # which ends some episodes, in one lane at a time
    "Online.log_experience": True, "Agent.target_period_updates": 7,
    # Few ReLUs for a rounding error to flip.
    "MlpTorso.hidden": (), "MlpTorso.width": 16, "Agent.batch_size": 8,
}  # fmt: skip
OFFLINE = SHORT | {"Offline.iteration_updates": 9, "Agent.batch_size": 8}


def configs(mode, data=None, runs=RUNS, **values):
    agent, files, shared = "rainbow", ["cartpole.gin"], ONLINE
    if mode == "offline":
        agent, files = "iqn", ["tiny_network.gin"]
        shared = OFFLINE | {"Offline.data": str(data)}
    values = {name.replace("_", ".", 1): value for name, value in values.items()}
    return [
        config.load(agent, files, values=shared | {"Run.seed": s, "Run.alpha": a} | values)
        for s, a in runs
    ]


def together(loaded, folder):
    return launch.train_together([(each, folder / str(place)) for place, each in enumerate(loaded)])


@pytest.fixture(scope="module")
def alone(breakout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    for mode in ("online", "offline"):
        for place, each in enumerate(configs(mode, breakout)):
            launch.train(each, folder / mode / str(place))
    return folder


@pytest.mark.parametrize("mode", ["online", "offline"])
def test_packed_runs_match_lone_ones_and_resume_alone_or_together(alone, breakout, tmp_path, mode):
    together(configs(mode, breakout, Run_iterations=1), tmp_path)
    if mode == "online":
        assert len({metrics(tmp_path / str(place))[0]["steps"] % 4 for place in range(3)}) > 1
    # Which gets ahead of the others.
    launch.train(configs(mode, breakout, Run_iterations=2)[1], tmp_path / "1")
    together(configs(mode, breakout), tmp_path)
    for place in "012":
        assert_alike(tmp_path / place, alone / mode / place)
    assert len({metrics(tmp_path / place)[-1]["td_loss"] for place in "012"}) == 3
    if mode == "online":
        logs = [
            json.loads((run / "2" / "experience" / "dataset.json").read_text())
            for run in (tmp_path, alone / mode)
        ]
        assert logs[0]["crc32"] == logs[1]["crc32"]


def test_packed_runs_stream_their_own_batches(alone, breakout, tmp_path):
    together(
        configs("offline", breakout, Offline_placement="stream", Offline_dispatch_updates=4),
        tmp_path,
    )
    for place in "012":
        assert_alike(tmp_path / place, alone / "offline" / place)


def test_runs_may_take_turns_in_place_of_sharing_a_call(alone, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "shares_a_call", lambda *_: False)
    together(configs("online"), tmp_path)
    for place in "012":
        assert_alike(tmp_path / place, alone / "online" / place)


def test_runs_spread_over_the_devices(alone, breakout, tmp_path):
    code = """
import pathlib, sys, test_packs
for mode in ("online", "offline"):
    for iterations in (2, 3):
        loaded = test_packs.configs(mode, sys.argv[1], Run_iterations=iterations)
        test_packs.together(loaded, pathlib.Path(sys.argv[2], mode))
"""
    path = os.pathsep.join(str(ROOT / part) for part in ("tests", "tests/training"))
    two_devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": path}
    subprocess.run(
        [sys.executable, "-c", code, breakout, tmp_path], env=os.environ | two_devices, check=True
    )
    for mode in ("online", "offline"):
        records = [
            json.loads((tmp_path / mode / place / "run.json").read_text()) for place in "012"
        ]
        assert [record["device"]["id"] for record in records] == [0, 1, 0]
        for place in "012":
            assert_alike(tmp_path / mode / place, alone / mode / place)


@pytest.mark.parametrize("mode", ["online", "offline"])
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_run_that_fails_stops_no_other(alone, breakout, tmp_path, mode):
    loaded = configs(mode, breakout, [RUNS[0], (5, 0.5), (6, 0.0)], Agent_penalty_scale=1e39)
    (tmp_path / "2").mkdir()
    (tmp_path / "2" / "config.gin").touch()
    sound, diverged, refused = together(loaded, tmp_path)
    assert len(sound) == 3
    assert_alike(tmp_path / "0", alone / mode / "0")
    assert "NaN or infinite in iteration 0" in str(diverged)
    assert "another program's run" in str(refused)


def test_what_cannot_be_packed_is_refused(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="only in the settings of Run"):
        together([configs("online")[0], configs("online", Agent_gamma=0.5)[1]], tmp_path)
    monkeypatch.setattr(memory, "available_bytes", lambda: 2 * 120 * 29)
    monkeypatch.setattr(probing, "of_random_play", None)  # which may take minutes
    with pytest.raises(UserError, match="3 replays of 120 frames need 10,620 bytes"):
        together(configs("online", Probe_states=16), tmp_path)
    assert not list(tmp_path.iterdir())
