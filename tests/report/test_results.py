"""`coherl.results`, against the files that it reads."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import coherl
from coherl.report import stats

from support import FIXTURES


def test_a_row_for_each_run_and_iteration_with_typed_settings(make_run, runs):
    plain = {"Agent.n_step": "1", "Agent.activation": "None", "Agent.sizes": "(8, 8)"}
    other = {"Agent.n_step": "3", "Agent.activation": "@LayerNorm()", "Agent.sizes": "(4,)"}
    other |= {"mine.Loss.depth": "2", "mine.Loss.is_on": "True", "Offline.data": "'/far/away/Pong'"}
    make_run("a", settings=plain, eval_return=[1, 14.6], mine=[None, 5], note="text", steps=None)
    make_run("b", seed=4, alpha=0.1, settings=other, eval_return=[3, float("nan"), 5], planned=9)
    make_run("c", seed=5, settings=plain, eval_return=[], planned=2)
    table = coherl.results(runs)

    assert table[["run", "game", "seed", "iteration"]].to_numpy().tolist() == [
        ["a", "Pong", 0, 0], ["a", "Pong", 0, 1], ["b", "Pong", 4, 0], ["b", "Pong", 4, 1], ["b", "Pong", 4, 2],
    ]  # fmt: skip
    np.testing.assert_array_equal(table["return"], [1, 14.6, 3, np.nan, 5])
    np.testing.assert_array_equal(table["mine"], [np.nan, 5, np.nan, np.nan, np.nan])
    assert table["score"][1] == pytest.approx(1)
    assert table["steps"].isna().all()
    assert not {"note", "Agent.gamma"} & set(table)
    kinds = {
        "Run.alpha": "float64",
        "Agent.n_step": "int64",
        "mine.Loss.depth": "Int64",
        "mine.Loss.is_on": "boolean",
    }
    assert {name: str(table[name].dtype) for name in kinds} == kinds
    last = table.iloc[-1][["Agent.activation", "Agent.sizes", "Offline.data", "mine.Loss.depth"]]
    assert last.tolist() == ["LayerNorm", (4,), "/far/away/Pong", 2]
    assert table.iloc[0][["Agent.activation", "mine.Loss.depth"]].isna().all()


def test_old_releases_and_dopamine_are_read_without_jax_or_their_code(tmp_path):
    shutil.copytree(FIXTURES / "dopamine" / "logs", tmp_path / "dqn" / "Pong" / "logs")
    script = (
        "import sys, coherl; coherl.results(sys.argv[1:]).to_json(sys.stdout, double_precision=15); "
        "assert not {'jax', 'ale_py', 'matplotlib', 'leaky', 'slopes'} & sys.modules.keys()"
    )
    command = [sys.executable, "-c", script, FIXTURES / "released", tmp_path]
    own_code = FIXTURES / "released" / "own_code"  # where its modules could be imported
    table = pd.DataFrame(json.loads(subprocess.check_output(command, cwd=own_code)))
    logs = list((FIXTURES / "released").rglob("metrics.jsonl"))
    assert table["run"].nunique() == len(logs) + 1
    for log in logs:
        rows = table[table["run"].str.endswith(str(log.parent.relative_to(FIXTURES)))]
        lines = [json.loads(line) for line in log.read_text().splitlines()]
        logged = pd.DataFrame(lines, dtype=float)
        np.testing.assert_allclose(rows[logged.columns].astype(float), logged, atol=1e-14)
    theirs = table[table["group"].str.startswith("Dopamine", na=False)]
    assert theirs["iteration"].tolist() == [0, 1]
    assert theirs["train_return"].notna().all()


def test_a_sweep_that_has_only_begun_gives_an_empty_table_and_a_warning(make_run, runs, capsys):
    (make_run("started") / "metrics.jsonl").unlink()
    (runs / "queued").mkdir()
    (runs / "queued" / "job.json").write_text("{}")
    table = coherl.results(str(runs))
    assert (len(table), list(table)[:5]) == (0, ["run", "group", "game", "seed", "iteration"])
    assert "queued has no run.json" in capsys.readouterr().err


def test_a_repeated_seed_has_rows_but_counts_in_no_group(make_run, runs):
    make_run("first", eval_return=[1, 2, 3])
    make_run("again", eval_return=[1, 2])
    table = coherl.results(runs)
    assert len(table) == 5
    assert table.groupby("group")["run"].unique().explode().tolist() == ["first"]


def test_groups_and_games_are_chosen_and_named(make_run, runs):
    for game in ("Pong", "Boxing"):
        for alpha in (0, 0.1, 0.5):
            make_run(f"{game}{alpha}", game, alpha=alpha, eval_return=[alpha])
    table = coherl.results(runs, games="pong", groups={"alpha=0.5": "Ours", "alpha = 0": "Plain"})
    assert table[["group", "return"]].to_numpy().tolist() == [["Ours", 0.5], ["Plain", 0]]
    with pytest.raises(coherl.UserError, match="The groups are 'alpha = 0', "):
        coherl.results(runs, groups="ours")


def test_the_tables_columns_give_the_reports_correlation(make_run, runs, report):
    rng = np.random.default_rng(0)
    for index in range(13):
        values = {"mine": rng.random() if index else None, "eval_return": rng.random()}
        make_run(f"{index:02}", ["Pong", "Boxing"][index % 2], seed=index, **values)
    last = coherl.results(runs).query("iteration == 1")
    rho, _ = stats.correlation_within_games(
        last["mine"], last["return"], last["game"], last["group"]
    )
    (row,) = report("--correlate", "mine", "return").table(
        "correlation", metric="mine", scope="within_games"
    )
    assert [float(row[name]) for name in ("rho", "low", "high")] == pytest.approx(np.array(rho))
    by_pandas = last.groupby("game")[["mine", "return"]].corr("spearman")["mine"][:, "return"]
    assert rho.value == pytest.approx(by_pandas.mean())


@pytest.mark.parametrize("library", ["seaborn", "rliable"])
def test_the_manuals_lines(make_run, runs, monkeypatch, library):
    pytest.importorskip(library)
    for index in range(8):
        game, alpha = ["Pong", "Boxing"][index % 2], index // 2 % 2 / 10
        make_run(f"{index}", game, alpha=alpha, seed=index // 4, eval_return=[0, index])
    monkeypatch.chdir(runs.parent)
    monkeypatch.setenv("MPLBACKEND", "agg")
    manual = (Path(__file__).parents[2] / "docs" / "report.md").read_text()
    first, *blocks = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    (block,), names = [block for block in blocks if library in block], {}
    exec(first + block.replace("reps=2000", "reps=20"), names)
    if library == "seaborn":
        assert (runs.parent / "returns.pdf").exists()
    else:  # the middle two of four scores
        expected = (20.7 / 35.3 + 4.9 / 12) / 2
        assert names["iqms"]["alpha = 0"] == pytest.approx(expected)


def test_another_mode_has_no_human_score(make_run, runs):
    make_run("a", settings={"Environment.mode": "1"}, eval_return=[14.6])
    assert coherl.results(runs)["score"].isna().all()
