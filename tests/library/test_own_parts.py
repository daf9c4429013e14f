"""Whole runs in which every part is the user's: online, offline, packed and swept."""

import shutil

import numpy as np
import pytest

from coherl import config
from coherl.cli import main
from coherl.learners import tuning
from coherl.sweeps import local, worker
from coherl.training import launch

from support import FIXTURES, assert_alike, metrics, points, same_arrays

GIN = FIXTURES / "library" / "everything.gin"
both_modes = pytest.mark.parametrize("mode", ["online", "offline"])


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    for mode in ("online", "offline"):
        assert main(["train", "--base_dir", str(folder / mode), *flags(folder, mode)]) == 0
    return folder


def flags(folder, mode):
    data = ["--data", str(folder / "online" / "experience")] if mode == "offline" else []
    return ["--gin_files", str(GIN), *data]


@both_modes
def test_a_resumed_run_equals_an_unbroken_one(coherl, unbroken, tmp_path, mode):
    command = "train", "--base_dir", tmp_path, *flags(unbroken, mode)
    coherl(*command, "--iterations", 1)
    assert "Warning: " not in coherl(*command).err
    assert metrics(tmp_path) == metrics(unbroken / mode)
    assert same_arrays(tmp_path, unbroken / mode)


@both_modes
def test_named_values_are_means_over_the_updates_that_had_them(unbroken, mode):
    first, second = metrics(unbroken / mode)
    before = np.arange(first["updates"], second["updates"])  # the count ahead of each update
    assert second["count"] == pytest.approx(before.mean())
    assert second["scheduled_alpha"] == pytest.approx(0.2 * before.mean() / 100)
    assert second["perturbed_at"] == pytest.approx(np.mean([n for n in before + 1 if n % 7 == 0]))
    assert (second["torso_value"], second["head_value"]) == (1, 2)
    assert min(second["loss/Prediction"], second["loss/CQL"], second["normed/d_eff"]) > 0
    assert (second["units"], second["normed/units"]) == (8, 6)


def test_a_parts_own_value_reaches_tensorboard(unbroken):
    run = unbroken / "offline"
    lines, (events,) = metrics(run), run.glob("events.*")
    assert points(events, "count") == [(line["iteration"], line["count"]) for line in lines]
    live = points(max((run / "live").iterdir()), "live/count")
    assert live == [(lines[-1]["updates"], lines[-1]["count"])]


def test_lanes_of_one_program_match_lone_runs(unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "shares_a_call", lambda *_: True)
    runs = [
        (config.load(None, [str(GIN)], values={"Run.seed": seed}), tmp_path / str(seed))
        for seed in (1, 0)
    ]
    launch.train_together(runs)
    assert_alike(tmp_path / "0", unbroken / "online")
    assert metrics(tmp_path / "0") != metrics(tmp_path / "1")


def test_a_sweep_varies_a_parts_setting_and_the_report_shows_its_values(
    coherl, unbroken, tmp_path, monkeypatch
):
    monkeypatch.setattr(local, "run", lambda due, _: [worker.train([s.job]) for (s,) in due])
    sweep = "sweep", "--base_dir", tmp_path / "runs", *flags(unbroken, "offline"), "--gin_bindings"
    planned = coherl(*sweep, "sweep.own_training.AdamW.decay = [0.1, 0.5]", "--dry_run").out
    assert planned.endswith("AdamW.decay=0.5\n2 runs\n")
    coherl(*sweep, "sweep.own_training.AdamW.decay = [0.1]")
    (run,) = (tmp_path / "runs").glob("Head_*")
    assert metrics(run) == metrics(unbroken / "offline")
    coherl("report", run, "--out", tmp_path / "report.html")
    header = (tmp_path / "report_files" / "curves.csv").read_text().splitlines()[0]
    assert header.endswith("loss/Prediction,perturbed_at,scheduled_alpha,torso_value")


def test_evaluation_needs_the_networks_module_and_no_other(coherl, unbroken, tmp_path):
    run = shutil.copytree(unbroken / "online", tmp_path / "moved")
    (run / "saved_code" / "own_training.py").write_text("raise RuntimeError")
    error = coherl("eval", run, status=2).err
    assert "needs own_network.Features, which is not part of coherl" in error
    coherl("eval", run, "--allow_imports", "--episodes", 1)
    with (run / "saved_code" / "own_network.py").open("a") as copy:
        copy.write("EDITED = True")
    assert "other code in own_network" in coherl("eval", run, "--allow_imports", status=2).err
