"""The first study's tables and figure, for docs/study.md: python scripts/generalization_answers.py DIR/runs OUT.png"""

import sys

import matplotlib.pyplot as plt
import numpy as np

import coherl
from coherl.drawing import canvas
from coherl.report import stats

LAST = 2  # iterations, whose mean is a run's final value
PREDICTORS = {
    "d_eff_fraction": "d_eff / N",
    "d_eff_ridge_fraction": "ridge d_eff / N",
    "leverage_p99": "leverage, 99th percentile",
    "leverage_p90": "leverage, 90th percentile",
    "leverage_p50": "leverage, median",
    "srank": "srank",
}
ERRORS = {
    "fit_estimation": "estimation error",
    "heldout_gap": "held-out gap",
    "share": "gap / seen loss",
}
NOT_BY_TD_ALONE = ("BC", "BCQ")


def arm_of(run):
    if run["Agent.head"] != "Scalar":
        return {"Cloning": "BC"}.get(run["Agent.head"], run["Agent.head"])
    if run["Run.alpha"]:
        return f"{run['Agent.regularizer']} {run['Run.alpha']:g}"
    return "LayerNorm" if run["Agent.activation"] == "LayerNorm" else "none"


def cell(estimate, form=".2f"):
    value, low, high = (format(float(np.squeeze(part)), form) for part in estimate)
    return f"{value} ({low} to {high})"


def show(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |")
    print()


def main(folder, figure_path):
    table = coherl.results(folder)
    table = table[table.iteration > table.iteration.max() - LAST]
    table = table.assign(
        arm=table.apply(arm_of, axis=1), share=table.heldout_gap / table.seen_td_loss
    )
    names = ["return", "fit_approximation", *PREDICTORS, *ERRORS]
    runs = table.groupby(["arm", "game", "seed"], sort=False)[names].mean().reset_index()
    assert runs.groupby(["arm", "game"]).size().nunique() == 1, "Resume the study."
    by_td, games = runs[~runs.arm.isin(NOT_BY_TD_ALONE)], sorted(set(runs.game))

    def correlation(x, y):
        mean, each = stats.correlation_within_games(by_td[x], by_td[y], by_td.game, by_td.arm)
        return f"{cell(mean)}; " + ", ".join(f"{float(rho.value):.2f}" for rho in each.values())

    rows = [[title, *(correlation(x, y) for y in ERRORS)] for x, title in PREDICTORS.items()]
    show(["measure", *ERRORS.values()], rows)

    def iqms(own, name):
        return [stats.iqm(x[[name]].to_numpy(), x.game.to_numpy()) for _, x in own.groupby("game")]

    for name in ("return", "d_eff_fraction", "fit_approximation", *ERRORS):
        arms = runs.groupby("arm", sort=False)
        show(
            [name, *games], [[arm, *(cell(x, ".3g") for x in iqms(own, name))] for arm, own in arms]
        )

    none = runs[runs.arm == "none"]

    def is_lower(arm, name):
        sides = [(-x[name].to_numpy(), x.game.to_numpy()) for x in (arm, none)]
        return cell(stats.improvement(*sides[0], *sides[1]))

    others = by_td[by_td.arm != "none"].groupby("arm", sort=False)
    rows = [[arm, *(is_lower(x, name) for name in ERRORS)] for arm, x in others]
    show(["chance that it is lower than with none", *ERRORS.values()], rows)

    shown = "d_eff_fraction", "leverage_p99", "srank"
    figure, panels = plt.subplots(1, 3, figsize=(9, 2.9), layout="constrained", sharey=True)
    for panel, name in zip(panels, shown, strict=True):
        for index, (_, own) in enumerate(by_td.groupby("arm", sort=False)):
            for game, marker in zip(games, "o^", strict=True):
                dots = own[own.game == game]
                colour, label = (
                    canvas.pen(index)["color"],
                    dots.arm.iloc[0] if marker == "o" else None,
                )
                panel.plot(dots[name], dots.fit_estimation, marker, color=colour, ms=4, label=label)
        panel.set(xlabel=PREDICTORS[name], yscale="log")
    panels[0].set(ylabel="estimation error")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(figure_path, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
