"""The MinAtar study: its design, and its script, shrunk."""

import collections
import csv
import re

import pytest

from support import SMALL_BATCH

SHRUNK = [
    "--seed", "0", "--iterations", "3", "--probe_states", "16", "--eval_steps", "10", "--gin_bindings",
    "Online.iteration_steps = 700", "Online.warmup_steps = 5000", "Offline.iteration_updates = 2", "Agent.n_step = 1",
    "Environment.max_episode_steps = 10", "sweep.arms = [{'Run.alpha': 0.1}]", "Evaluation.max_envs = 1",
    "Agent.torso = @MlpTorso()", "MlpTorso.hidden = ()", "MlpTorso.width = 4", SMALL_BATCH,
]  # fmt: skip
GAMES = {"MinAtar/Breakout-v1", "MinAtar/Freeway-v1"}


def design(sweep, file):
    """The games and the arms of a sweep, in which every pair must have five seeds."""
    cells = [
        re.fullmatch(r"iqn_(.+?)_(alpha=.+?)_seed=\d(.*)", name).groups()
        for name in sweep.names(files=[file])
    ]
    games, arms = {game for game, *_ in cells}, {tuple(arm) for _, *arm in cells}
    assert len(cells) == 5 * len(games) * len(arms)
    return games, arms


def test_every_penalty_gets_the_same_alphas(sweep):
    games, arms = design(sweep, "study_controls.gin")
    alphas = collections.defaultdict(set)
    for alpha, rest in arms:
        alphas[rest.rpartition("=")[2]].add(float(alpha.removeprefix("alpha=")))
    tried = {0.003, 0.03, 0.3}
    controls = dict.fromkeys(("FeatureNorm", "DR3", "Leverage", "CQL"), tried)
    assert games == {game.replace("/", "-") for game in GAMES}
    assert alphas == {"": {0, *tried}, "LayerNorm": {0}, **controls}


@pytest.mark.usefixtures("started")
def test_the_script_goes_from_logs_to_the_report(script, tmp_path):
    out = tmp_path / "my study"
    script("study.sh", out, *SHRUNK, collect=("--steps", 50), **{"--data": ("--game", min(GAMES))})
    with (out / "report_files/runs.csv").open(encoding="utf-8-sig") as file:
        runs = list(csv.DictReader(file))
    assert [run["game"] for run in runs] == [min(GAMES)]
    assert all((out / kind / game).is_dir() for kind in ("data", "probe") for game in GAMES)
    assert all(0 < float(run["d_eff_fraction"]) <= 1 + 1e-9 for run in runs)
