import json
import os
import pickle
import shutil

import numpy as np
import pytest

from coherl.errors import UserError
from coherl.report import dopamine, finding, groups

from support import DOPAMINE


def logs(folder):
    return shutil.copytree(DOPAMINE / "logs", folder / "logs")


def read(folder, content):
    (folder / "log_0").write_bytes(content)
    return dopamine.read_log(folder / "log_0", "run")


def write_logs(root, *folders):
    for folder in folders:
        log = root / folder / "logs" / "log_0"
        log.parent.mkdir(parents=True)
        log.write_bytes(pickle.dumps({"iteration_0": {"train_average_return": [1.0]}}))


def publish(path, curves, by_iteration=False):
    """Dopamine's older files list one run after another, and its newer ones one iteration after another."""
    records = [
        {"Iteration": iteration, "Value": value, "Agent": agent}
        for agent, agent_runs in curves.items()
        for run in agent_runs
        for iteration, value in enumerate(run)
    ]
    path.parent.mkdir(exist_ok=True)
    path.write_text(
        json.dumps(sorted(records, key=lambda record: record["Iteration"] * by_iteration))
    )


def test_reads_the_logs_that_dopamine_wrote(runs):
    folder = logs(runs / "breakout")
    for paths in ([runs], [folder], sorted(folder.iterdir())):
        (run,) = finding.find(paths).runs
        assert (run.game, run.family, run.iteration_length) == (
            "Breakout",
            "Dopamine",
            138 + 165 + 246,
        )
        assert {name: curve.tolist() for name, curve in run.curves.items()} == {
            "eval_return": [2, 2],
            "train_return": [4 / 3, 4 / 3],
        }


def test_folders_give_game_and_group(runs):
    for name in (
        "dqn/MsPacman/1",
        "dqn/MsPacman/2",
        "dqn_ms_pacman_seed3",
        "iqn_n_3/PongNoFrameskip-v4/run_1",
    ):
        logs(runs / name)
    assert [(run.family, run.game) for run in finding.find([runs]).runs] == [
        *[("Dopamine dqn", "MsPacman")] * 3,
        ("Dopamine iqn_n_3", "Pong"),
    ]


def test_a_log_without_a_game_says_so_and_takes_one(runs, report):
    logs(runs / "mine")
    assert "do not record their game" in report().text
    assert report("--games", "qbert").table("runs")[0]["game"] == "Qbert"


def test_a_cut_off_log_is_named_and_the_one_before_is_used(runs):
    newest = logs(runs / "Pong") / "log_1"
    newest.write_bytes(newest.read_bytes()[:300])
    found = finding.find([runs])
    assert found.runs[0].iterations == 1
    assert "log_1 is cut off" in found.unreadable[0]


@pytest.mark.parametrize(
    ("folder", "game", "family"),
    [
        ("Pong/smith_et_al", "Pong", "Dopamine smith_et_al"),
        ("Pong/Smith-Et-Al-2020", "Pong", "Dopamine Smith-Et-Al-2020"),
        ("dqn_et_3", "Et", "Dopamine dqn"),
        ("lr=0.1,up_n_down_0.5", "UpNDown", "Dopamine lr_0.1_0.5"),
        ("c51/QbertDeterministic-v4", "Qbert", "Dopamine c51"),
    ],
)
def test_a_logs_game_and_agent_come_from_its_folders(tmp_path, folder, game, family):
    write_logs(tmp_path, folder, "other/Alien")
    assert (game, family) in {(run.game, run.family) for run in finding.find([tmp_path]).runs}


@pytest.mark.parametrize(
    ("folders", "sizes"),
    [
        ("nstep/1 nstep/3", [1, 1]),
        ("Pong/nstep/1 Pong/nstep/3", [1, 1]),
        ("nstep/1/Pong/1 nstep/1/Pong/2 nstep/3/Pong/1 nstep/3/Boxing/1", [2, 2]),
        ("Pong/1/seed0 Pong/1/seed1 Pong/3/seed0", [2, 1]),
        ("pong_1/run_0 pong_3/run_0", [1, 1]),
        ("PongNoFrameskip-v0/1 PongNoFrameskip-v0/2 PongNoFrameskip-v4/1", [2, 1]),
        ("Pong/1 Pong/2", [2]),
        ("Pong/dqn/1 Pong/dqn/2 Pong/c51/1 Pong/c51/2", [2, 2]),
        ("mine/seed/1 mine/seed/2", [2]),
    ],
)
def test_only_seeds_are_pooled(tmp_path, folders, sizes):
    write_logs(tmp_path, *folders.split())
    assert [len(group.runs) for group in groups.form(finding.find([tmp_path]).runs)] == sizes


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_numpy_numbers_are_read_and_a_phase_without_episodes_has_no_return(tmp_path, protocol):
    entry = {
        "train_episode_lengths": [np.int32(9)], "train_episode_returns": [np.float32(-2.5)],
        "train_average_return": [np.float64(-2.5)], "eval_average_return": [0.0],
    }  # fmt: skip
    run = read(tmp_path, pickle.dumps({"iteration_0": entry}, protocol))
    assert (list(run.curves), run.curves["train_return"].tolist(), run.iteration_length) == (
        ["train_return"],
        [-2.5],
        9,
    )


def test_a_pickle_cannot_call_anything(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(UserError, match=r"holds '\w+\.mkdir'"):
        read(tmp_path, pickle.dumps({"iteration_0": Call()}))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "content",
    [
        b"",
        pickle.dumps([1]),
        pickle.dumps({"iteration_99999999999": {"train_average_return": [1.0]}}),
        pickle.dumps({"iteration_0": {"train_average_return": [np.str_("1")]}}),
        b"\x80\x05\x96" + (2**33).to_bytes(8, "little"),  # a bytearray of 8 GiB
        b"\x80\x05}r\xff\xff\xff\x7f.",  # a memo of 2^31 entries
    ],
)
def test_other_pickles_are_refused(tmp_path, content):
    with pytest.raises(UserError, match=r"log_0 (is not a Dopamine log|is cut off|holds)"):
        read(tmp_path, content)


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with (tmp_path / "pong.json").open("wb") as file:
        file.truncate(dopamine.MAX_JSON_BYTES + 1)
    with pytest.raises(UserError, match="256 MiB"):
        finding.find([tmp_path])


@pytest.mark.parametrize("by_iteration", [False, True])
def test_published_curves_come_apart_into_runs(tmp_path, by_iteration):
    publish(
        tmp_path / "mspacman_CNN.json",
        {"DQN": [[1, 2], [3, 4], [5]], "IQN": [[6, 7]]},
        by_iteration,
    )
    (tmp_path / "mspacman_CNN.vg.json").write_text('{"height": 400}')
    found = finding.find([tmp_path], baselines=["dqn cnn"])
    assert [run.curves["train_return"].tolist() for run in found.runs] == [[1, 2], [3, 4], [5]]
    assert {(run.game, run.family) for run in found.runs} == {
        ("MsPacman", "Dopamine DQN CNN, published")
    }
    assert not found.unreadable
    with pytest.raises(UserError, match="DQN CNN, IQN CNN"):
        finding.find([tmp_path], baselines=["C51"])


def test_published_curves_stand_beside_our_games_on_training_returns(runs, make_run, report):
    make_run("ours", train_return=5.0, eval_return=9.0, record={"mode": "online"})
    publish(runs / "data" / "pong.json", {"DQN": [[1, 2, 9], [3, 4, 9]]})
    publish(runs / "data" / "alien.json", {"DQN": [[1, 2, 9]]})
    made = report()
    finals = {
        row["group"]: (row["returns"], row["iqm"]) for row in made.table("final", metric="return")
    }
    assert finals == {"IQN": ("train", "5"), "Dopamine DQN, published": ("train", "3")}
    assert "All returns here are training returns" in made.text
    assert "Found but not shown: Alien" in made.text
