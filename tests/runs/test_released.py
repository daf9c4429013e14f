"""What each release wrote still resumes, scores, extends and pools. fixtures/released/make.sh writes it."""

import dataclasses
import json
import shutil

import pytest

from coherl import config, upgrade
from coherl.config import building
from coherl.report import finding, groups
from coherl.runs import identity
from coherl.runs.folder import RunFolder
from coherl.sweeps import local, worker

from support import FIXTURES, metrics

RELEASED = FIXTURES / "released"
SMALL = ("--gin_files", RELEASED / "small.gin")
FLAGS = {
    "offline": ("--data", "data", "--alpha", 0.1),
    "online": ("--agent", "rainbow", "--game", "Breakout"),
}


@pytest.fixture(params=["cccc799", "d1cebcb"])
def old(request, tmp_path, monkeypatch):
    """A copy of a release's folder, as the working folder."""
    monkeypatch.chdir(shutil.copytree(RELEASED / request.param, tmp_path / "old"))
    return tmp_path / "old"


def test_every_setting_was_released_or_has_its_old_value():
    now = {
        f"{name}.{field.name}"
        for name, part in building.BUILT_IN.items()
        for field in dataclasses.fields(part)
    }
    first = set((RELEASED / "first_settings.txt").read_text().split())
    released_parts = {name.partition(".")[0] for name in first}
    added = {name for name in now - first if name.partition(".")[0] in released_parts}
    assert added == upgrade.ADDED_IN_2.keys()
    assert first <= now
    assert now >= identity.FREE
    config.load(bindings=[f"{name} = {text}" for name, text in upgrade.ADDED_IN_2.items()])


@pytest.mark.parametrize("mode", FLAGS)
def test_a_run_scores_and_resumes_as_it_did_under_its_release(coherl, old, mode):
    scored = json.loads(coherl("eval", mode, "--episodes", 2, "--json").out)
    assert json.loads((old / f"{mode}-eval.json").read_text()).items() <= scored.items()
    assert (
        "Resuming"
        in coherl("train", "--base_dir", mode, *SMALL, *FLAGS[mode], "--iterations", 2).err
    )
    expected = map(json.loads, (old / f"{mode}-resumed.jsonl").read_text().splitlines())
    for ours, theirs in zip(metrics(old / mode), expected, strict=True):
        for name in theirs.keys() - {"steps_per_second", "unix_time"}:
            assert ours[name] == theirs[name] or ours[name] == pytest.approx(
                theirs[name], rel=1e-4
            ), name


def test_a_sweep_extends_and_its_old_and_new_seeds_share_a_group(coherl, old, monkeypatch):
    started = []
    monkeypatch.setattr(
        local, "run", lambda due, _: [started.append(worker.train([s.job])) for (s,) in due]
    )
    axes = "--gin_bindings", "sweep.alphas = [0, 0.1]", "sweep.seeds = [0, 1]"
    output = coherl(
        "sweep", "--base_dir", "sweep", *SMALL, "--agent", "dqn_adam", "--data", "data", *axes
    )
    assert (output.out, started) == ("4 runs: 4 finished\n", [0, 0])
    formed = groups.form(finding.find([old / "sweep"]).runs)
    assert [(group.alpha, [run.seed for run in group.runs]) for group in formed] == [
        (0, ["0", "1"]),
        (0.1, ["0", "1"]),
    ]


@pytest.mark.parametrize("old", ["d1cebcb"], indirect=True)
def test_a_sweep_keeps_corrected_defaults_and_a_fresh_run_is_another_group(
    coherl, old, monkeypatch
):
    """Today, Rainbow on MountainCar would need a support, and would not clip its rewards."""
    monkeypatch.setattr(local, "run", lambda due, _: [worker.train([s.job]) for (s,) in due])
    car = "--agent", "rainbow", "--gin_files", RELEASED / "vector.gin", "--game", "MountainCar-v0"
    more = "--iterations", 2, "--gin_bindings", "sweep.seeds = [0, 1]"
    assert coherl("sweep", "--base_dir", "car", *car, *more).out == "2 runs: 2 finished\n"
    added = old / "car" / "rainbow_MountainCar-v0_alpha=0_seed=1"
    assert RunFolder(added).record()["settings"]["Agent.clip_rewards"] == "True"
    assert "already has" in coherl("train", "--base_dir", added, *car, "--seed", 1).err

    assert "v_min" in coherl("train", "--base_dir", "fresh", *car, status=2).err
    support = "--gin_bindings", "Categorical.v_min = -10.0"
    coherl("train", "--base_dir", "fresh", *car, *support, "--seed", 2)
    formed = groups.form(finding.find([old / "car", old / "fresh"]).runs)
    assert sorted([run.seed for run in group.runs] for group in formed) == [["0", "1"], ["2"]]


@pytest.mark.parametrize("old", ["d1cebcb"], indirect=True)
def test_a_run_resumes_by_a_command_that_would_now_be_refused(coherl, old):
    """It names one agent and trains another, and is scored with sticky actions that its data lacks."""
    files = "--gin_files", "dqn_offline.gin", RELEASED / "small.gin"
    command = "--agent", "dqn_adam", *files, "--data", "steady", "--percent", 100, "--iterations", 2
    assert "offline.gin" in coherl("train", "--base_dir", "fresh", *command, status=2).err
    coherl("train", "--base_dir", "misnamed", *command)
    settings = RunFolder(old / "misnamed").record()["settings"]
    assert (settings["Agent.optimizer"], settings["Environment.sticky"]) == ("@RMSProp()", "0.25")
    assert len(metrics(old / "misnamed")) == 2


def test_a_stored_sweep_keeps_the_200_iterations_that_its_file_had(old):
    record = json.loads((old / "offline" / "run.json").read_text())
    record["settings"]["Run.iterations"] = "200"
    defaults = upgrade.RUN.migrated(record, 1, old)["defaults"]
    shipped = config.load(files=["demo.gin"], values={"Offline.data": "data"})
    assert shipped.settings.run.iterations == 5
    assert shipped.keeping(defaults).settings.run.iterations == 200
    typed = config.load(values={"Run.iterations": 7})
    assert typed.keeping(defaults).settings.run.iterations == 7


@pytest.mark.parametrize(
    "file", ["offline/run.json", "offline/checkpoints/000000/checkpoint.json", "data/dataset.json"]
)
def test_a_file_from_a_later_release_is_refused_and_left_alone(coherl, old, file):
    later = json.dumps(json.loads((old / file).read_text()) | {"format_version": 99})
    (old / file).write_text(later)
    command = "train", "--base_dir", "offline", *SMALL, *FLAGS["offline"], "--iterations", 2
    assert "Upgrade coherl" in coherl(*command, status=2).err
    assert (old / file).read_text() == later
