"""Any value in metrics.jsonl can be plotted."""

import itertools

import pytest

from coherl import results


def titles(made):
    return [panel.get_ylabel().replace("\n", " ") for panel in made.figures["logged"].axes]


@pytest.fixture
def four_seeds(make_run):
    for seed in range(4):
        make_run(
            f"run{seed}", seed=seed, td_loss=[9.0, 10.0**seed], srank=3, dormant_fraction=0.25,
            gradient_norm=2.0, mine=[None, -5.0 - seed], note="text", **{"loss/CQL": 1.5},
        )  # fmt: skip


def test_the_usual_values_and_the_users_own_are_shown_unasked(four_seeds, report):
    made = report(only=["logged"])
    assert titles(made) == ["td_loss", "srank", "dormant_fraction", "loss/CQL", "mine"]
    (final,) = made.table("final", metric="td_loss")
    assert float(final["iqm"]) == 55  # the mean of the middle two
    assert [row["mine"] for row in made.table("curves", run="run1")] == ["", "-6"]
    low, high = made.figures["logged"].axes[-1].get_ylim()
    assert low < -8
    assert high == 0


def test_plot_chooses_the_values(four_seeds, report):
    made = report("--plot", "gradient_norm", "d_eff", "iteration", only=["logged"])
    assert titles(made) == ["gradient_norm", "d_eff"]
    assert {row["d_eff"] for row in made.table("curves")} == {"500"}
    assert {row["d_eff_fraction"] for row in made.table("curves")} == {"0.5"}


@pytest.mark.parametrize(("name", "hint"), [("td_los", "td_loss"), ("note", "metrics.jsonl")])
def test_a_name_without_numbers_is_refused(four_seeds, coherl, runs, name, hint):
    error = coherl("report", runs, "--out", runs / "r.html", "--plot", name, status=2).err
    assert f"No run has logged a number named {name}." in error
    assert hint in error


def test_values_beyond_the_figures_room_are_named(make_run, report):
    make_run("run", **{f"unit{number:02}": 1.0 for number in range(32)})
    made = report()
    assert "Logged but not shown: unit30, unit31." in made.text
    assert "unit29" in made.table("curves")[0]


def test_any_two_values_are_correlated_within_games(make_run, report):
    # Within a game they go against each other, and across games with each other.
    for (level, game), seed in itertools.product(enumerate(["Pong", "Boxing"]), range(4)):
        values = {"loss/A": (10 * level + seed) * 1e-12, "heldout_gap": 10 * level - seed}
        make_run(f"{game}{seed}", game, seed=seed, **values)
    name = "correlation_loss_a_heldout_gap"
    made = report(
        "--correlate", "loss/A", "heldout_gap", "--correlate", "rank", "score", only=[name]
    )
    within, pooled, *_ = made.table("correlation", metric="loss/A", against="heldout_gap")
    assert (within["rho"], within["low"], within["high"]) == ("-1", "-1", "-1")
    assert float(pooled["rho"]) > 0.5
    assert "Held-out less seen TD loss against loss/A" in made.text
    assert "rho = -1.00" in made.figures[name].axes[0].get_xlabel()
    assert made.table("correlation", metric="rank", against="score")
    assert (made.folder / f"{name}.pdf").exists()
    assert not (report().folder / f"{name}.pdf").exists()


def test_runs_without_an_environment_are_compared_on_their_held_out_loss(make_run, runs, report):
    for alpha, seed in itertools.product((0, 0.5), (0, 1)):
        loss = 4 - 4 * alpha + seed
        values = {"eval_return": None, "heldout_td_loss": loss, "d_eff": loss, "fit_estimation": 1}
        make_run(f"{alpha}{seed}", None, alpha=alpha, seed=seed, **values)
    made = report(only=["overview", "logged", "improvement", "final"])
    assert made.figures["overview"].axes[0].get_ylabel() == "Held-out TD loss"
    assert titles(made) == ["Held-out TD loss", "Estimation error"]
    assert [(r["group"], r["probability"]) for r in made.table("improvement")] == [
        ("alpha = 0.5", "1")
    ]
    assert made.table("correlation", against="heldout_td_loss")[0]["rho"] == "1"
    assert "IQM & 4.50" in (made.folder / "final.tex").read_text()
    assert "No evaluation return" not in made.text
    assert results(runs)["game"].isna().all()
