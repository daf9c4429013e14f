import base64
import io
import itertools
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

from support import metrics, watched_run

PONG_RANDOM, PONG_HUMAN = -20.7, 14.6


def test_a_real_run_is_read_as_it_was_logged(coherl, breakout, runs, report):
    coherl(*watched_run("offline", breakout), "--base_dir", runs / "deep" / "a")
    made = report(only=["overview", "diagnostics"])
    for line, row in zip(metrics(runs / "deep" / "a"), made.table("curves"), strict=True):
        line |= {"return": line["eval_return"], "d_eff_ridge_fraction": line["d_eff_ridge"] / 32}
        shown = row.keys() - {"run", "group", "game", "returns", "score"}
        assert {name: float(row[name]) for name in shown} == pytest.approx(
            {name: line[name] for name in shown}
        )
    assert [panel.get_ylabel() for name in ("overview", "diagnostics") for panel in made.figures[name].axes] == [
        "Evaluation return", "d_eff / N", "Rank", "Ridge d_eff / N", "Leverage, median", "Leverage, 90th percentile",
        "Leverage, 99th percentile", "Rare units",
    ]  # fmt: skip
    assert "after at most 40 updates, of the paper's 12,500,000" in made.text
    assert "a demonstration, not a result" in made.text
    assert "There is a single seed, so there are no intervals" in made.text
    assert {row["low"] for row in made.table("iqm")} == {""}


@pytest.fixture
def sweep(make_run):
    """Within each game, a higher return goes with a lower dimension. Across games it goes with a higher one."""
    for (level, game), (step, alpha), seed in itertools.product(
        enumerate(["Pong", "Boxing"]), enumerate([0, 0.1]), (0, 1)
    ):
        skill = 2 * step + seed
        d_eff = 400 * level + 300 - 10 * skill
        final = 50 * level + skill
        make_run(
            f"{game}/{alpha}/{seed}",
            game,
            alpha=alpha,
            seed=seed,
            eval_return=[0, final],
            d_eff=d_eff,
            d_eff_ridge=d_eff / 2,
        )


def test_a_sweeps_numbers(sweep, report):
    made = report(only=["overview", "alpha", "games_return"])
    assert made.labels == ["alpha = 0", "alpha = 0.1"]
    # The middle two of alpha 0's four scores are Pong's better run and Boxing's worse.
    expected = ((1 - PONG_RANDOM) / (PONG_HUMAN - PONG_RANDOM) + (50 - 0.1) / (12.1 - 0.1)) / 2
    (final,) = made.table("final", group="alpha = 0", metric="score")
    assert float(final["low"]) < float(final["iqm"]) == pytest.approx(expected)
    assert made.figures["overview"].axes[0].lines[0].get_ydata()[-1] == pytest.approx(expected)
    assert made.figures["alpha"].axes[0].lines[0].get_ydata()[0] == pytest.approx(expected)
    assert [(r["group"], r["over"], r["probability"]) for r in made.table("improvement")] == [
        ("alpha = 0.1", "alpha = 0", "1")
    ]
    shares = [row["share_above"] for row in made.table("profiles", group="alpha = 0")]
    assert (shares[0], shares[len(shares) // 2], shares[-1]) == ("1", "0.5", "0")
    assert "Read with care" in made.text
    assert not re.search("demonstration|single seed|Unequal|unfinished|different", made.text)

    pong = made.figures["games_return"].axes[1]
    assert (pong.get_title("left"), pong.lines[1].get_ydata().tolist()) == ("Pong", [0, 2.5])
    assert [run[-1, 1] for run in pong.collections[0].get_segments()] == [0, 1, 2, 3]


def test_the_correlation_is_not_confounded_by_game(sweep, report):
    made = report()
    rhos = {
        row["scope"]: float(row["rho"])
        for row in made.table("correlation", metric="d_eff_fraction")
    }
    assert rhos["within_games"] == -1
    assert rhos["pooled"] > 0.5
    assert f"confounded by game{rhos['pooled']:.3f}" in made.text


def test_the_final_figure_and_the_table_of_correlations(sweep, report):
    made = report(only=["final"])
    for panel, metric in zip(
        made.figures["final"].axes, ("score", "d_eff_fraction", "rank"), strict=True
    ):
        drawn = np.concatenate([line.get_xdata() for line in panel.lines])
        rows = made.table("final", metric=metric)
        assert drawn == pytest.approx(
            [float(row[name]) for row in rows for name in ("low", "high", "iqm")]
        )
    assert "Mean over games-1.00 (-1.00 to -1.00)" in made.text
    assert "Boxing-1.00 (-1.00 to -1.00)" in made.text


def test_each_game_has_its_own_correlation_with_rank(make_run, report):
    ranks = {"Pong": [1, 2, 3, 4], "Boxing": [3, 4, 1, 2]}
    for game, seed in itertools.product(ranks, range(4)):
        make_run(f"{game}{seed}", game, seed=seed, eval_return=seed, rank=ranks[game][seed])
    rows = {
        row["game"] or row["scope"]: row for row in report().table("correlation", metric="rank")
    }
    assert [
        float(rows[name]["rho"]) for name in ("Pong", "Boxing", "within_games")
    ] == pytest.approx([1, -0.6, 0.2])
    assert (rows["Pong"]["low"], rows["Boxing"]["low"], rows["Boxing"]["high"]) == ("1", "-1", "1")


def test_games_without_human_scores_are_scaled_by_the_baselines_peak(make_run, report):
    for (game, unit), seed in itertools.product(
        {"MinAtar/A": 1, "MinAtar/B": 50, "Costs": -1}.items(), (0, 1)
    ):
        # The baseline's mean is 1, 4, 1: its runs peak at different times, and collapse.
        make_run(
            f"{game}/{seed}",
            game,
            seed=seed,
            eval_return=[unit * x for x in ([1, 8, 1], [1, 0, 1])[seed]],
        )
        make_run(
            f"{game}/a{seed}", game, seed=seed, alpha=0.1, eval_return=[unit * x for x in (1, 9, 6)]
        )
    made = report(only=["overview"])
    assert [list(row.values()) for row in made.table("normalization")] == [
        ["MinAtar/A", "alpha = 0", "0", "4"], ["MinAtar/B", "alpha = 0", "0", "200"]
    ]  # fmt: skip
    assert [(row["games"], row["iqm"]) for row in made.table("final", metric="score")] == [
        ("2", "0.25"),
        ("2", "1.5"),
    ]
    assert made.figures["overview"].axes[0].get_ylabel() == "Baseline-normalized score"
    assert "has no mean return above 0 in Costs" in made.text
    assert not re.search("Human-normalized|human tester", made.text)

    make_run("atari")  # the two scales are never pooled
    (row,) = report().table("normalization")
    assert (row["reference"], float(row["return_at_0"]), float(row["return_at_1"])) == (
        "human", pytest.approx(PONG_RANDOM), pytest.approx(PONG_HUMAN)
    )  # fmt: skip


def test_a_baseline_that_never_scores_is_not_replaced_by_an_arm_that_does(make_run, report):
    for game, alpha in itertools.product(("MinAtar/A", "MinAtar/B"), (0, 0.1)):
        make_run(f"{game}/{alpha}", game, alpha=alpha, eval_return=alpha)
    made = report()
    assert made.table("normalization") == made.table("final", metric="score") == []
    assert "“alpha = 0” has no mean return above 0 in MinAtar/A, MinAtar/B" in made.text


@pytest.mark.parametrize(
    "remedy",
    [
        {"Agent.activation": "@LayerNorm()"},
        {"Agent.optimizer": "@Clipped()"},
        {"Agent.hooks": "(@ReDo(),)"},
    ],
)
def test_the_plain_agent_is_the_baseline_beside_a_remedy(make_run, report, remedy):
    for game in ("MinAtar/A", "MinAtar/B"):
        make_run(f"{game}/plain", game, agent="dqn", eval_return=2)
        make_run(f"{game}/remedy", game, agent="dqn", settings=remedy, eval_return=3)
    made = report()
    assert [row["return_at_1"] for row in made.table("normalization")] == ["2", "2"]
    assert [row["probability"] for row in made.table("improvement")] == ["1"]


def test_each_penalty_is_set_against_its_own_baseline(make_run, report):
    for agent in ("dqn", "iqn"):
        make_run(agent, agent=agent, eval_return=1)
        for scale in (2, 3):
            make_run(
                f"{agent}{scale}",
                agent=agent,
                alpha=0.1,
                settings={"Agent.penalty_scale": f"{scale}"},
                eval_return=scale,
            )
    made = report(only=["alpha"])
    assert [line.get_ydata().tolist() for line in made.figures["alpha"].axes[0].lines] == [
        [1, 2],
        [1, 3],
    ] * 2
    assert [row["over"] for row in made.table("improvement")] == ["DQN, alpha = 0"] * 3 + [
        "IQN, alpha = 0"
    ] * 2


def test_rounding_in_a_saturated_dimension_is_not_ranked(make_run, report):
    for seed in range(3):
        make_run(f"{seed}", seed=seed, eval_return=seed, d_eff=1000 - seed * 1e-10)
    made = report()
    assert made.table("correlation", scope="within_games")[0]["rho"] == ""
    assert "ceiling of 1 in 3 of 3 runs" in made.text


def test_the_page_stands_alone_in_a_browser_and_names_stay_text(sweep, make_run, report, tmp_path):
    name, note = '=1+1,"<script>alert(1)<é', "'<b id=\"bold\">$x^$ 日本'"
    make_run(name, "@<i>", settings={"Agent.note": note})
    make_run(os.fsdecode(b"plain\xff"), "@<i>", settings={"Agent.note": "'b'"})
    made = report(only="all", draw=True)
    assert made.table("runs", run=f"'{name}")[0]["game"] == "'@<i>"
    assert name in made.text
    assert not re.search(r"<(script|i|b id|link)\b", made.page)
    assert len(made.figures) == 13  # all but "logged", which --plot adds
    for kind, target in re.findall(r'(src|href)="([^"]*)"', made.page):
        if kind == "src":
            image = Image.open(
                io.BytesIO(base64.b64decode(target.removeprefix("data:image/png;base64,")))
            )
            assert np.asarray(image).std() > 5
        else:
            start = (made.folder.parent / target).read_bytes()[:5]
            assert (start == b"%PDF-") == target.endswith(".pdf")

    browser = shutil.which("chromium") or pytest.skip("the rest needs Chromium")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    command = [
        browser,
        *flags.split(),
        "--disable-component-update",
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    command += ["--no-sandbox"] * (os.geteuid() == 0) + [
        "--dump-dom",
        (made.folder.parent / "report.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    assert dom.count("<img ") == len(made.figures)
    assert '<td>=1+1,"&lt;script&gt;alert(1)&lt;é</td>' in dom


def test_unfinished_runs_and_unequal_seeds_are_shown(make_run, report):
    for seed in range(3):
        make_run(f"a{seed}", seed=seed, eval_return=[0, 0, seed])
    make_run("b0", alpha=0.1, eval_return=[2, 2, 8])
    make_run("b1", alpha=0.1, seed=1, eval_return=[4], planned=3)
    make_run("c", alpha=0.5, eval_return=[], planned=3)
    made = report(only="all")
    assert "2 unfinished runs, with iterations done: b1 (1 of 3), c (0 of 3)" in made.text
    assert "Final values leave out 2 runs short of iteration 2: b1, c" in made.text
    assert "Unequal numbers of seeds: from 1 to 3" in made.text
    assert "single seed for “alpha = 0.1” on Pong" in made.text
    assert [row["iqm"] for row in made.table("iqm", group="alpha = 0.1", metric="return")] == [
        "3",
        "2",
        "8",
    ]
    assert [(row["status"], row["return"]) for row in made.table("runs", run="b1")] == [
        ("unfinished", "")
    ]


def test_groups_are_compared_after_equally_many_iterations(make_run, report):
    make_run("long", eval_return=[1, 2, 6, 50])
    make_run("short", alpha=0.1, eval_return=[1, 2, 3])

    def finals(*flags):
        return [row["return"] for row in report(*flags).table("runs")]

    assert finals() == ["6", "3"]
    assert finals("--last", "2") == ["4", "2.5"]
    assert finals("--iteration", "3") == ["50", ""]


def test_aggregates_use_the_games_that_all_groups_have_and_name_the_rest(make_run, report):
    for game, alpha in (("Pong", 0), ("Pong", 0.1), ("Pooyan", 0), ("Pooyan", 0.1), ("Boxing", 0)):
        make_run(
            f"{game}{alpha}", game, alpha=alpha, eval_return=PONG_HUMAN - alpha * (game == "Pooyan")
        )
    made = report(only=["games_return"])
    assert [(row["games"], row["iqm"]) for row in made.table("final", metric="score")] == [
        ("1", "1")
    ] * 2
    assert [row["games"] for row in made.table("final", metric="rank")] == ["2"] * 2
    assert made.table("improvement")[0]["probability"] == "0.25"
    assert "No human score is known for Pooyan" in made.text
    assert "leave out Boxing" in made.text
    assert [panel.get_title("left") for panel in made.figures["games_return"].axes] == [
        "Boxing",
        "Pong",
        "Pooyan",
    ]


def test_kinds_of_return_are_never_mixed_silently(make_run, report):
    make_run("offline", eval_return=3)
    make_run("online", eval_return=None, train_return=5, record={"mode": "online"})
    made = report()
    assert made.labels == ["offline [eval]", "online [train]"]
    assert "Training and evaluation returns stand side by side" in made.text
    made = report("--returns", "eval")
    assert [row["return"] for row in made.table("runs")] == ["3", ""]
    assert "No evaluation return was logged by 1 run: online" in made.text


@pytest.mark.parametrize(
    ("other", "warning"),
    [
        ({"states": 600}, "from N = 600 to 1,000"),
        ({"record": {"probe_dataset": {"fingerprint": "other"}}}, "probed on different states"),
        ({"record": {"probe_dataset": None}}, "probed on different states"),
        ({"record": {"dataset": {"fingerprint": "other"}}}, "trained on different data"),
        ({"settings": {"Probe.cutoff": "0.01"}}, "different rank cut-offs"),
        (
            {"settings": {"Offline.iteration_updates": "500000"}},
            "equal iterations are not equal training",
        ),
        ({"d_eff": None, "rank": None, "states": None}, "No probe was logged by 1 run: b"),
        ({"seed": 0}, "count once. Left out: b"),
        ({"game": "Boxing", "alpha": 0.1}, "cover different games for each group"),
    ],
)
def test_unlike_runs_get_a_warning(make_run, report, other, warning):
    make_run("a")
    make_run("b", **{"seed": 1} | other)
    assert warning in report().text


def test_runs_without_scores_or_probes_still_get_a_page(make_run, report):
    make_run("bare", "CartPole-v1", eval_return=None, d_eff=None, rank=None, states=None)
    made = report(only="all")
    assert not made.figures
    assert made.table("runs")[0]["status"] == "finished"
    assert "No evaluation return was logged" in made.text


def test_damaged_runs_are_named_and_the_rest_is_reported(make_run, runs, report):
    whole = make_run("whole")
    (make_run("torn") / "metrics.jsonl").write_text('{"iteration": 0, "ev')
    (make_run("lost") / "run.json").unlink()
    make_run("odd", eval_return="high")
    make_run("newer", record={"format_version": 99})
    (runs / "loop").symlink_to(runs)
    made = report(paths=[runs, whole, whole / "run.json"])
    assert [row["run"] for row in made.table("runs")] == ["whole"]
    assert sorted(re.findall(r"Not read: \S*/runs/(\w+)", made.text)) == [
        "lost",
        "newer",
        "odd",
        "torn",
    ]


def test_a_new_report_removes_its_stale_figures_and_nothing_else(sweep, report):
    folder = report(only=["games_return"]).folder
    assert (folder / "games_return.pdf").exists()
    (folder / "notes.txt").write_text("mine")
    report("--games", "pong", only=["games_return"])
    assert not (folder / "games_return.pdf").exists()
    assert (folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing", "missing does not exist"),
        ("empty", "There are no runs in empty"),
        ("runs/new", "No run has finished an iteration"),
        ("runs --games Pongg", "Did you mean Pong?"),
        ("runs --iteration 2", "The last is 1"),
        ("runs --last 3", "more than the 2 iterations"),
        ("runs --returns train", "No run has logged any training return"),
        ("runs --correlate rank d_ef", "named d_ef. Did you mean d_eff?"),
        ("runs --correlate rank early", "No run has both rank and early at iteration 1"),
        ("runs --width_inches nan", "from 2.5 to 20"),
        ("runs --baseline DQN", "No group is labelled 'DQN'. The groups are 'alpha = 0', "),
        ("runs --group a b c", "at most one name"),
        ("runs --group alpha=0 alpha=0.1", "is another group's label"),
        ("runs --group alpha=0 A --group alpha=0.1 A", "Two groups are named 'A'"),
        ("runs --group alpha=0 --group alpha=0", "chosen twice"),
        ("runs --out runs/a/run.json", "must name an HTML file"),
        ("runs --out runs/a/run.json/report.html", "run.json is not a folder"),
    ],
)
def test_mistakes_end_with_status_2_and_write_nothing(
    coherl, make_run, tmp_path, monkeypatch, arguments, message
):
    make_run("a", early=[1, None])
    make_run("new", alpha=0.1, eval_return=[], planned=2)
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    assert message in coherl("report", *arguments.split(), status=2).err
    assert sorted(tmp_path.rglob("*")) == before


def test_a_sweeps_run_that_never_started_is_named(make_run, runs, report):
    make_run("started")
    (runs / "stuck").mkdir()
    (runs / "stuck" / "job.json").write_text("{}")
    assert "stuck has no run.json: it has not started" in report().text
