"""The MinAtar study: its design, and its script, shrunk."""

import csv
import re

import pytest

from support import SMALL_BATCH

SHRUNK = [
    "--seed", "0", "--iterations", "3", "--probe_states", "256", "--eval_steps", "20", "--gin_bindings",
    "Online.iteration_steps = 1400", "Online.warmup_steps = 4180", "Offline.iteration_updates = 5",
    "Environment.max_episode_steps = 20", "sweep.arms = [{'Run.alpha': 0.1}]", "Evaluation.max_envs = 1",
    SMALL_BATCH,
]  # fmt: skip
HELD_OUT = {"MinAtar/Freeway-v1", "MinAtar/SpaceInvaders-v1"}


def design(sweep, file):
    """The games and the arms of a stage, in which every pair must have five seeds."""
    cells = [
        re.fullmatch(r"iqn_(.+?)_(alpha=.+?)_seed=\d(.*)", name).groups()
        for name in sweep.names(files=[file])
    ]
    games, arms = {game for game, *_ in cells}, {tuple(arm) for _, *arm in cells}
    assert len(cells) == 5 * len(games) * len(arms)
    return games, arms


def test_results_come_from_other_games_than_the_choice_of_alpha(sweep):
    tuned_on, tried = design(sweep, "study_alpha.gin")
    reported_on, chosen = design(sweep, "study.gin")
    assert len(tuned_on) == 1
    assert len(reported_on - tuned_on) == len(reported_on) == 2
    assert ("alpha=0", "") in chosen
    assert chosen < tried
    assert len(chosen) == 4


@pytest.mark.usefixtures("started")
def test_the_script_goes_from_logs_to_both_reports(script, tmp_path):
    out = tmp_path / "my study"
    script("study.sh", out, *SHRUNK, overrides={"collect": ("--steps", 300)})
    for stage, games in (("study_alpha", {"MinAtar/Breakout-v1"}), ("study", HELD_OUT)):
        with (out / f"{stage}_files/runs.csv").open(encoding="utf-8-sig") as file:
            runs = list(csv.DictReader(file))
        assert {run["game"] for run in runs} == games
        assert all(0 < float(run["d_eff_fraction"]) <= 1 + 1e-9 for run in runs)
