"""RL Unplugged's early rewards: on loading, in converted data, in runs, sweeps and reports."""

import itertools
import json
import os

import numpy as np
import pytest

from coherl import agents, replay
from coherl.data import formats
from coherl.data.checking import rewards
from coherl.data.checking.retracing import Console
from coherl.errors import UserError
from coherl.report import finding, groups
from coherl.sweeps import local, worker
from coherl.training import probing

import writers
from support import SMALL_BATCH, TINY, metrics

SMALL = "--agent", "dqn_adam", *TINY, "--iterations", 1, "--steps", 2, "--gin_bindings", SMALL_BATCH


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def as_released(run, *, lacking=()):
    """Turns a run into one of format version 1."""

    def strip(content):
        for name in (*lacking, "Offline.undecided_rewards", "Run.prefer_first_run"):
            content["settings"].pop(name, None)
        content.update(format_version=1, defaults={})

    for path in (run / "run.json", *run.glob("job.json")):
        edit(path, strip)


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(local, "run", lambda due, _: [worker.train([s.job]) for (s,) in due])


@pytest.fixture(scope="module")
def hidden(asterix, tmp_path_factory):
    """Early rewards, behind so many episodes that do not replay that only the long look finds them."""
    decoys = [episode._replace(rewards=np.ones(3)) for episode in writers.play([3] * 12)]
    episodes = [*decoys, writers.with_rewards_early(asterix)]
    return writers.rl_unplugged(tmp_path_factory.mktemp("hidden") / "Asterix", [episodes], run=2)


def test_early_rewards_are_moved_to_the_steps_that_earn_them(early, asterix, capsys):
    dataset = replay.load(early)
    assert np.array_equal(dataset.columns.reward, asterix.rewards)
    assert dataset.record()["rewards"] == "moved"
    assert "stored one row early. Moving" in capsys.readouterr().err
    half = replay.load(early, 50).columns.reward
    assert np.array_equal(half, asterix.rewards[: len(half)])
    stored = replay.load(early, align_rewards=False)
    assert np.array_equal(stored.columns.reward[:-1], asterix.rewards[1:])


def test_data_that_is_only_probed_gives_the_returns_that_were_earned(tmp_path, early, asterix):
    agent = agents.Agent(gamma=0.5, clip_rewards=False)
    states = probing.choose_in(formats.open_source(early), 100, 200, 1)
    earned = [np.polyval(asterix.rewards[row:][::-1], 0.5) for row in states.rows_in_whole]
    assert max(earned) >= 1
    assert np.allclose(states.returns(agent), earned)
    assert states.dataset.fingerprint == replay.load(early, align_rewards=False).fingerprint

    mixed = [asterix, writers.with_rewards_early(asterix)]
    undecided = formats.open_source(writers.rl_unplugged(tmp_path / "Asterix", [mixed], run=2))
    assert np.isnan(probing.choose_in(undecided, 100, 200, 1).returns(agent)).all()


def test_aligned_files_stay_as_they_are():
    checked, stored = (replay.load(writers.RAW, align_rewards=flag) for flag in (True, False))
    assert (checked.rewards, checked.fingerprint) == ("aligned", stored.fingerprint)


def test_where_the_check_cannot_decide_it_asks_and_the_answer_spares_other_data(
    tmp_path, asterix, early
):
    mixed = [asterix, writers.with_rewards_early(asterix)]
    folder = writers.rl_unplugged(tmp_path / "Asterix", [mixed], run=2)
    with pytest.raises(UserError, match=r"Cannot tell(.|\n)*undecided_rewards"):
        replay.load(folder)
    kept, moved = (replay.load(folder, undecided_rewards=answer) for answer in ("keep", "move"))
    assert (kept.rewards, moved.rewards) == ("undecided", "moved")
    assert kept.columns.reward.tolist() == [r for e in mixed for r in e.rewards]
    assert moved.columns.reward.tolist() == [r for e in mixed for r in (0, *e.rewards[:-1])]
    assert replay.load(early, undecided_rewards="keep").rewards == "moved"


def test_the_long_look_reaches_episodes_that_the_short_one_passes_over(hidden):
    assert replay.load(hidden, undecided_rewards="skip").rewards == "undecided"
    assert replay.load(hidden).rewards == "moved"


def test_the_screen_places_the_rewards_of_episodes_that_do_not_replay(asterix):
    episodes = [*(writers.emulated("asterix", 1000, seed=seed) for seed in range(2)), asterix]
    emulated = list(itertools.islice(Console("Asterix", None, ("pooled",)).random_play(2000), 4))

    def shift_found(rows_early):
        logged = [(each.frames, np.roll(each.rewards, -rows_early)) for each in episodes]
        return (found := rewards.by_flashes(logged, emulated)) and found.shift

    assert [shift_found(rows) for rows in (0, 1, -1, 40)] == [0, 1, -1, None]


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
        lambda manifest: manifest.update(
            format_version=1, origin={"converted_from": converted_from}
        ),
    )
    assert np.array_equal(replay.load(old).columns.reward, asterix.rewards)
    stored = replay.load(old, align_rewards=False)
    assert stored.fingerprint == replay.load(early, align_rewards=False).fingerprint


def test_a_run_on_stored_rewards_of_converted_data_is_not_pooled_with_a_new_seed(
    coherl, early, tmp_path
):
    data, runs = tmp_path / "data", tmp_path / "runs"
    coherl("data", "convert", early, data, "--stored_rewards")
    # As if cccc799 had converted it twice, so that nothing tells of RL Unplugged.
    origin = {"converted_from": "coherl"}
    edit(data / "dataset.json", lambda manifest: manifest.update(format_version=1, origin=origin))
    train = "train", *SMALL, "--data", data
    coherl(*train, "--base_dir", runs / "old", "--gin_bindings", "Offline.align_rewards = False")
    coherl(*train, "--base_dir", runs / "new", "--seed", 1)
    formed = groups.form(finding.find([runs]).runs)
    assert sorted([run.name for run in group.runs] for group in formed) == [["new"], ["old"]]


def test_a_released_sweep_keeps_its_rewards_and_is_not_pooled_with_aligned_runs(
    coherl, early, tmp_path, in_process
):
    data = writers.copy(early, tmp_path / "data")
    sweep = "sweep", "--base_dir", tmp_path / "runs/old", *SMALL, "--data", data
    coherl(*sweep, "--gin_bindings", "Offline.align_rewards = False")
    as_released(next((tmp_path / "runs/old").glob("dqn*")), lacking=["Offline.align_rewards"])
    coherl(*sweep, "--gin_bindings", "sweep.seeds = [0, 1]")
    refused = coherl(*sweep, "--gin_bindings", "Offline.align_rewards = True", status=2)
    assert "Offline.align_rewards was False, is now True" in refused.err

    new = "sweep", "--base_dir", tmp_path / "runs/new", *SMALL, "--data", data
    coherl(*new)
    os.utime(next(data.iterdir()))  # so that the sweep compares fingerprints
    coherl(*new)
    formed = groups.form(finding.find([tmp_path / "runs"]).runs)
    assert {group.label: [run.rewards for run in group.runs] for group in formed} == {
        "align rewards = False": ["unchecked", "unchecked"],
        "align rewards = True": ["moved"],
    }


def test_a_sweep_asks_before_it_starts_and_the_answer_is_for_undecided_games_alone(
    coherl, early, tmp_path
):
    writers.copy(early, tmp_path / "data/Asterix")
    writers.rl_unplugged(tmp_path / "data/Pong", [writers.play([9])])
    sweep = "sweep", "--base_dir", tmp_path / "runs", *SMALL, "--data", tmp_path / "data"
    sweep += "--gin_bindings", "sweep.games = ['Asterix', 'Pong']"
    assert "data/Pong are one row early" in coherl(*sweep, status=2).err
    assert not list(tmp_path.glob("runs/*/job.json"))
    coherl(*sweep, "Offline.undecided_rewards = 'keep'", "--dry_run")


@pytest.mark.parametrize("data", ["undecided rewards", "run 1 of Asterix", "unfinished"])
def test_a_released_sweep_goes_on_with_the_data_that_it_began_on(
    coherl, hidden, tmp_path, in_process, data
):
    root, as_it_was = hidden, "Offline.undecided_rewards = 'skip'"
    if data == "run 1 of Asterix":
        root, as_it_was = tmp_path / "data", "Run.prefer_first_run = True"
        for run in (1, 2):
            writers.dqn_replay(root / f"Asterix_run_{run}", writers.play([20], seed=run), 30)
    if data == "unfinished":
        root, as_it_was = tmp_path / "Asterix", "Run.allow_missing_shards = True"
        writers.dqn_replay(root, writers.play([40]), 30, closing=False)
    sweep = "sweep", "--base_dir", tmp_path / "runs", *SMALL, "--data", root, "--game", "Asterix"
    coherl(*sweep, "--gin_bindings", as_it_was)
    (old,) = tmp_path.glob("runs/dqn*")
    as_released(old)
    coherl(*sweep, "--iterations", 2, "--gin_bindings", "sweep.seeds = [0, 1]")
    runs = list(tmp_path.glob("runs/dqn*"))
    used = [json.loads((run / "run.json").read_text())["dataset"]["fingerprint"] for run in runs]
    assert ([len(metrics(run)) for run in runs], used[0]) == ([2, 2], used[1])
    assert len(groups.form(finding.find([tmp_path / "runs"]).runs)) == 1
