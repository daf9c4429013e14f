"""Any value in metrics.jsonl can be plotted."""

import pytest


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
