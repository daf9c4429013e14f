"""Running a sweep again: what is skipped, resumed, added and refused."""

import json
import shutil

import pytest

from coherl.sweeps.jobs import Job

from support import FIXTURES, metrics, same_arrays

RUN = "dqn_adam_Held-v0_alpha=0_seed=0"


def test_only_new_cells_run(sweep, started):
    assert sweep("sweep.seeds = [0, 1]").out == "2 runs: 2 finished\n"
    assert sweep("sweep.seeds = [0, 1]").out == "2 runs: 2 finished\n"
    listed = sweep("sweep.seeds = [0, 10]", flags=["--dry_run"]).out.splitlines()
    assert listed == [f"{RUN}  finished", f"{RUN[:-1]}10", "2 runs: 1 finished, 1 waiting"]
    sweep("sweep.seeds = [10, 2, 1, 0]")
    assert [name.rpartition("=")[2] for name in started] == ["0", "1", "10", "2"]
    assert [run["name"].rpartition("=")[2] for run in sweep.status()] == ["0", "1", "2", "10"]


def test_a_run_is_the_one_that_train_makes_and_goes_on_with_more_iterations(
    sweep, started, coherl, tmp_path
):
    sweep("sweep.alphas = [0.5]")
    sweep("sweep.alphas = [0.5]", flags=["--iterations", 3])
    alone, swept = tmp_path / "alone", sweep.base_dir / started[0]
    flags = "--gin_files", FIXTURES / "sweep/lab.gin", "--alpha", 0.5, "--iterations", 3
    coherl("train", "--base_dir", alone, *flags)
    assert metrics(swept) == metrics(alone)
    assert same_arrays(swept, alone)
    assert (swept / "config.gin").read_text() == (alone / "config.gin").read_text()
    header, row, _ = sweep(flags=["--status"]).out.splitlines()
    assert header.split() == ["run", "state", "iterations", "latest", "return", "time", "left"]
    latest = f"{metrics(alone)[-1]['train_return']:.2f}"
    assert row.split() == [swept.name, "finished", "3/3", latest, "(train)", "-"]


@pytest.mark.parametrize("values", [[0.01, 0.5], [0.01]])
def test_a_setting_that_becomes_an_axis_keeps_its_run(sweep, started, values):
    sweep("Online.epsilon = 0.5")
    sweep(f"sweep.Online.epsilon = {values}")
    assert started == [RUN, f"{RUN}_Online.epsilon=0.01"]  # the default, whose short name is taken
    assert [sweep.settings(name)["Online.epsilon"] for name in started] == ["0.5", "0.01"]
    assert sweep.names() == [started[1]]


def test_a_finished_run_with_other_settings_is_reported(sweep, started):
    sweep()
    shutil.rmtree(sweep.base_dir / RUN / "checkpoints")
    for flags in ([], ["--dry_run"]):
        refusal = sweep("Agent.gamma = 0.5", "sweep.seeds = [1, 0]", flags=flags, status=2).err
        assert f"{RUN} holds a run with other settings: Agent.gamma was 0.99, is now 0.5" in refusal
    sweep()
    assert started == [RUN]


def test_data_may_move_but_not_change(sweep, started, coherl, tmp_path):
    for name, seed in (("data", 0), ("other", 1)):
        flags = "--game", "CartPole-v1", "--steps", 200, "--seed", seed
        coherl("collect", *flags, "--out", tmp_path / name / "cartpole_v1")
    game = ["--game", "CartPole-v1", "--steps", 5]
    sweep(flags=[*game, "--data", tmp_path / "data"])
    assert "holds other data" in sweep(flags=[*game, "--data", tmp_path / "other"], status=2).err
    assert "the mode was offline, is now online" in sweep(flags=game, status=2).err
    (tmp_path / "data").rename(tmp_path / "moved")
    sweep(flags=[*game, "--data", tmp_path / "moved"])
    assert len(started) == 1

    (tmp_path / "moved").rename(tmp_path / "data")
    sweep(f"sweep.Offline.data = {[str(tmp_path / 'other'), str(tmp_path / 'data')]}", flags=game)
    assert [sweep.settings(name)["Offline.data"].split("/")[-2] for name in started] == [
        "data",
        "other",
    ]


def test_a_run_that_saved_nothing_takes_the_mended_settings(sweep, started):
    assert (
        "Online.replay_frames must be at least" in sweep("Online.replay_frames = 1", status=1).out
    )
    assert sweep.states() == [("failed", 0)]
    sweep()
    assert sweep.states() == [("finished", 2)]


def test_damage_in_one_folder_stops_no_other(sweep, started):
    sweep("sweep.seeds = [0, 1]")
    (sweep.base_dir / started[0] / "run.json").write_text("{")
    for name in ("metrics.jsonl", "job.json", "attempt.json"):
        (sweep.base_dir / started[1] / name).write_text("{")
    summary = sweep("sweep.seeds = [0, 1]", flags=["--iterations", 3], status=1).out
    assert "run.json is missing or damaged" in summary
    assert sweep.states() == [("failed", 2), ("finished", 3)]


def test_a_run_under_way_is_left_alone_and_keeps_its_settings(sweep, started):
    sweep("Online.replay_frames = 1", status=1)
    with Job(sweep.base_dir / RUN).claim():
        assert sweep("Online.replay_frames = 1").out == "1 run: 1 running\n"
        assert "Online.replay_frames was 1" in sweep(status=2).err
    assert started == [RUN]


def test_folders_that_are_no_sweep_or_of_a_later_release_are_refused(sweep, started, coherl):
    assert "holds no sweep" in sweep(flags=["--status"], status=2).err
    sweep()
    run = sweep.base_dir / RUN
    assert (
        "holds a single run" in coherl("sweep", "--base_dir", run, "--game", "Pong", status=2).err
    )
    (run / "job.json").write_text(json.dumps({"format_version": 99}))
    assert "Upgrade coherl" in sweep(status=2).err
