"""RL Unplugged's early rewards: on loading, in converted data, in runs, sweeps and reports."""

import json
import os
import re

import numpy as np
import pytest

from coherl import replay
from coherl.report import finding, groups
from coherl.sweeps import local, worker

import writers
from support import TINY, metrics


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def as_released(folder):
    """Strips a run of all that the first release did not write."""
    added = r'Offline\.align_rewards = \w+|"Offline\.align_rewards": "\w+",|"rewards": "?\w+"?,'
    for path in folder.glob("*.*"):
        if path.suffix in (".json", ".gin"):
            path.write_text(re.sub(added, "", path.read_text()))


def test_early_rewards_are_moved_to_the_steps_that_earn_them(early, asterix, capsys):
    dataset = replay.load(early)
    assert np.array_equal(dataset.columns.reward, asterix.rewards)
    assert dataset.record()["rewards"] == "moved"
    assert "stored one row early. Moving" in capsys.readouterr().err
    half = replay.load(early, 50).columns.reward
    assert np.array_equal(half, asterix.rewards[: len(half)])
    stored = replay.load(early, align_rewards=False)
    assert np.array_equal(stored.columns.reward[:-1], asterix.rewards[1:])


def test_aligned_files_stay_as_they_are():
    checked, stored = (replay.load(writers.RAW, align_rewards=flag) for flag in (True, False))
    assert (checked.rewards, checked.fingerprint) == ("aligned", stored.fingerprint)


def test_where_the_check_cannot_decide_nothing_changes(tmp_path, asterix, capsys):
    mixed = [asterix, writers.with_rewards_early(asterix)]
    unreplayable = [mixed[1]._replace(frames=255 - asterix.frames)]
    for name, episodes in {"mixed": mixed, "other": unreplayable}.items():
        dataset = replay.load(writers.rl_unplugged(tmp_path / name / "Asterix", [episodes], run=2))
        assert dataset.rewards == "undecided"
        assert dataset.columns.reward.tolist() == [r for e in episodes for r in e.rewards]
        assert "Warning: could not align" in capsys.readouterr().err


def test_converted_data_is_moved_once(coherl, early, asterix, tmp_path):
    coherl("data", "convert", early, tmp_path / "once")
    coherl("data", "convert", tmp_path / "once", tmp_path / "twice")
    assert np.array_equal(np.fromfile(tmp_path / "once/reward.bin", "<f4"), asterix.rewards)
    assert replay.load(tmp_path / "twice").fingerprint == replay.load(early).fingerprint
    refused = coherl(
        "data", "convert", tmp_path / "twice", tmp_path / "x", "--stored_rewards", status=2
    )
    assert "converted with its rewards aligned" in refused.err


@pytest.mark.parametrize("converted_from", ["rl-unplugged", "coherl"])
def test_what_the_release_converted_gets_the_check(
    coherl, early, asterix, tmp_path, converted_from
):
    old = tmp_path / "old"
    coherl("data", "convert", early, old, "--stored_rewards")
    edit(
        old / "dataset.json",
        lambda manifest: manifest.update(origin={"converted_from": converted_from}),
    )
    assert np.array_equal(replay.load(old).columns.reward, asterix.rewards)
    stored = replay.load(old, align_rewards=False)
    assert stored.fingerprint == replay.load(early, align_rewards=False).fingerprint


@pytest.mark.parametrize("is_released", [True, False])
def test_a_run_on_stored_rewards_of_converted_data_is_not_pooled_with_a_new_seed(
    coherl, early, tmp_path, is_released
):
    data, runs = tmp_path / "data", tmp_path / "runs"
    coherl("data", "convert", early, data, "--stored_rewards")
    # As if the release had converted it twice, so that nothing tells of RL Unplugged.
    origin = {"converted_from": "coherl"}
    edit(data / "dataset.json", lambda manifest: manifest.update(origin=origin))
    train = "train", "--agent", "dqn_adam", *TINY, "--data", data, "--iterations", 1
    coherl(*train, "--base_dir", runs / "old", "--gin_bindings", "Offline.align_rewards = False")
    if is_released:
        as_released(runs / "old")
    coherl(*train, "--base_dir", runs / "new", "--seed", 1)
    formed = groups.form(finding.find([runs]).runs)
    assert sorted([run.name for run in group.runs] for group in formed) == [["new"], ["old"]]


def test_a_released_sweep_keeps_its_rewards_and_is_not_pooled_with_aligned_runs(
    coherl, early, tmp_path, monkeypatch
):
    monkeypatch.setattr(local, "run", lambda due, _: [worker.train([s.job]) for (s,) in due])
    data = writers.copy(early, tmp_path / "data")
    common = "--agent", "dqn_adam", *TINY, "--data", data, "--iterations", 1
    sweep = "sweep", "--base_dir", tmp_path / "runs/old", *common
    coherl(*sweep, "--gin_bindings", "Offline.align_rewards = False")
    (old,) = (tmp_path / "runs/old").glob("dqn*")
    as_released(old)

    assert "as stored" in coherl("train", "--base_dir", old, *common, "--iterations", 2).err
    assert len(metrics(old)) == 2
    as_released(old)
    coherl(*sweep, "--gin_bindings", "sweep.seeds = [0, 1]")
    refused = coherl(*sweep, "--gin_bindings", "Offline.align_rewards = True", status=2)
    assert "Offline.align_rewards was False, is now True" in refused.err

    new = "sweep", "--base_dir", tmp_path / "runs/new", *common
    coherl(*new)
    os.utime(next(data.iterdir()))  # so that the sweep compares fingerprints
    coherl(*new)
    formed = groups.form(finding.find([tmp_path / "runs"]).runs)
    assert {group.label: [run.rewards for run in group.runs] for group in formed} == {
        "align rewards = False": ["unchecked", "unchecked"],
        "align rewards = True": ["moved"],
    }
