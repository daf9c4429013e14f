"""scripts/study_answers.py, on made-up runs whose answers can be worked out by hand."""

import itertools
import runpy
import shutil
import sys

import pytest

from support import ROOT

NORM = {"Agent.regularizer": "@FeatureNorm()"}
# Each arm's alpha, its other settings, and the returns of its three seeds in both games.
ARMS = {
    "none": (0, {}, [2, 2, 2]),
    "normed": (0, {"Agent.activation": "@LayerNorm()"}, [3, 3, 3]),
    "lucky": (0.03, {}, [100, 1, 1]),
    "steady": (0.3, {}, [5, 5, 5]),
    "weak": (0.03, NORM, [0.5, 0.5, 0.5]),
    "strong": (0.3, NORM, [6, 6, 6]),
}


@pytest.fixture
def answers(make_run, runs, monkeypatch, capsys):
    """Runs the script. Gives each table's rows, by their first cell, without the intervals."""
    for name, game, seed in itertools.product(ARMS, ("A-v0", "B-v0"), range(3)):
        alpha, settings, returns = ARMS[name]
        final = returns[seed]
        make_run(
            f"{name}-{game}-{seed}", game, alpha=alpha, seed=seed, settings=settings,
            eval_return=[0, final - 0.25, final, final + 0.25],
            d_eff=final, d_eff_ridge=1 / final, srank=final**2, feature_norm=-final,
            dormant_fraction=final / 100 if game == "A-v0" else 1 - final / 100,
        )  # fmt: skip

    def run():
        monkeypatch.setattr(sys, "argv", ["study_answers.py", str(runs)])
        runpy.run_path(str(ROOT / "scripts" / "study_answers.py"), run_name="__main__")
        tables = [
            text.splitlines()[4:] for text in capsys.readouterr().out.strip().split("\n\n## ")
        ]
        cells = [[line[1:-1].split("|") for line in lines] for lines in tables]
        return [
            {row[0].strip(): [cell.split("(")[0].strip() for cell in row[1:]] for row in rows}
            for rows in cells
        ]

    return run


def test_a_lucky_seed_does_not_choose_its_own_alpha(answers):
    methods = answers()[0]
    # The lucky seed gets the steady alpha's 5, and misleads the other two, which get 1.
    assert methods["LogSumExp"][1:] == ["2.3", "2.3", "0.33", ""]
    assert methods["LayerNorm"][1:] == ["3.0", "3.0", "1.00", "0.33"]
    assert methods["FeatureNorm"][1:] == ["6.0", "6.0", "1.00", "0.00"]


def test_the_papers_penalty_meets_the_norm_at_its_own_alpha(answers):
    assert answers()[1] == {"0.03": ["1.00", "0.33", "0.33"], "0.3": ["0.00", "1.00", "1.00"]}


def test_correlations_are_taken_within_each_game(answers):
    assert answers()[2] == {
        "d_eff / N": ["36", "1.00", "1.00", "1.00"],
        "ridge d_eff / N": ["36", "-1.00", "-1.00", "-1.00"],
        "srank": ["36", "1.00", "1.00", "1.00"],
        "feature norm": ["36", "-1.00", "-1.00", "-1.00"],
        "dormant share": ["36", "0.00", "1.00", "-1.00"],
    }


def test_a_missing_run_is_refused(answers, runs, capsys):
    shutil.rmtree(runs / "weak-B-v0-1")
    with pytest.raises(SystemExit):
        answers()
    assert "have not all finished" in capsys.readouterr().err
