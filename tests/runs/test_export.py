"""An export is small, tells nothing of its machine, and opens without the run or its data."""

import json
import shutil

import numpy as np
import pytest

import coherl as library
from coherl import envs

from support import FIXTURES, ROOT

RELEASED = FIXTURES / "released"
SMALL = "--gin_files", RELEASED / "small.gin"


@pytest.mark.parametrize(("release", "mode"), [("cccc799", "offline"), ("d1cebcb", "online")])
def test_an_export_serves_every_command_but_resuming(coherl, tmp_path, release, mode):
    run = shutil.copytree(RELEASED / release / mode, tmp_path / "run")
    out, states = tmp_path / "out", np.full((1, 84, 84, 4), 99, np.uint8)
    coherl("export", run, out)
    original = library.load(run)
    q_values, lines = original.q_values(states), original.metrics
    shutil.rmtree(run)

    assert np.array_equal(library.load(out).q_values(states), q_values)
    assert library.load(out).metrics == lines
    for file in filter(lambda path: path.is_file(), out.rglob("*")):
        assert b"coherl-released" not in file.read_bytes(), file
        assert b"optimizer_state" not in file.read_bytes(), file
    coherl("report", out, "--out", tmp_path / "report.html")
    assert "Taking" not in coherl("train", "--base_dir", out, status=2).err
    scored = json.loads(coherl("eval", out, "--episodes", 2, "--json").out)
    assert (
        scored["returns"]
        == json.loads((RELEASED / release / f"{mode}-eval.json").read_text())["returns"]
    )
    assert json.loads(coherl("probe", out, "--json").out)["states"] == 16
    coherl("collect", "--policy", out, "--steps", 20, "--out", tmp_path / "play")
    child = "--base_dir", tmp_path / "child", "--init_from", out, "--game", "Breakout"
    coherl("train", *child, *SMALL, "--agent", {"offline": "iqn", "online": "rainbow"}[mode])
    assert "--init_from" in coherl("train", "--base_dir", out, "--iterations", 2, status=2).err
    assert "already exists" in coherl("export", tmp_path / "child", out, status=2).err


def test_the_shipped_agent_wins_its_first_rallies():
    folder = ROOT / "examples" / "trained" / "pong"
    assert sum(file.stat().st_size for file in folder.rglob("*")) < 10e6
    agent = library.load(folder)
    env = envs.make("Pong")
    shown, points = env.reset(seed=0)[0], []
    while len(points) < 9:
        shown, reward, *_ = env.step(agent.actions(shown))
        points += reward[reward != 0].tolist()
    assert sum(points) > 0
