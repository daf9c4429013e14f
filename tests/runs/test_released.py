"""What each release wrote still resumes, scores, extends and pools. fixtures/released/make.sh writes it."""

import json
import shutil

import pytest

from coherl import config, upgrade
from coherl.config import building
from coherl.report import finding, groups
from coherl.runs import identity
from coherl.sweeps import local, worker

from support import FIXTURES, metrics

RELEASED = FIXTURES / "released"
SMALL = ("--gin_files", RELEASED / "small.gin")
FLAGS = {
    "offline": ("--data", "data", "--alpha", 0.1),
    "online": ("--agent", "rainbow", "--game", "Breakout"),
}


@pytest.fixture(params=["cccc799"])
def old(request, tmp_path, monkeypatch):
    """A copy of a release's folder, as the working folder."""
    monkeypatch.chdir(shutil.copytree(RELEASED / request.param, tmp_path / "old"))
    return tmp_path / "old"


def test_every_setting_was_released_or_has_its_old_value():
    now = {
        f"{name}.{field}"
        for name, part in building.BUILT_IN.items()
        for field in part.__dataclass_fields__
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
