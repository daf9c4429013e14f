"""Figures of a run and of the studies. The only part of the package that needs Matplotlib."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from coherl.bilinear.experiment import Result
from coherl.bilinear.studies import TARGET, Row
from coherl.drawing import canvas

_CURVES = {
    "suboptimality": "suboptimality of the best policy so far, as a share of a random policy's",
    "optimism": "claimed value less the optimum, as a share of a random policy's suboptimality",
}


@canvas.style()
def plot_run(result: Result, title: str, folder: Path) -> None:
    figure = Figure((canvas.WIDTH_INCHES, 3.3), layout="constrained")
    figure.suptitle(title)
    loss, potential, gain = figure.subplots(1, 3)
    history, optimum = pd.DataFrame(result.summary()["history"]), result.optimal_value
    x = history.trajectories
    loss.plot(x, optimum - history.value, "o", markersize=4, label="policy played")
    loss.step(x, optimum - history.best_value, where="post", label="best so far")
    loss.axhline(optimum - result.random_policy_value, label="random policy", **canvas.GUIDE)
    loss.set_ylabel("suboptimality")
    loss.legend()
    potential.plot(x, history.potential, ".-")
    potential.set_ylabel("elliptical potential")
    canvas.logarithmic(potential, "y")
    gain.plot(x, history.information_gain, ".-")
    gain.set_ylabel("information gain")
    for axes in figure.axes:
        axes.set_xlabel("trajectories")
        axes.xaxis.set_major_formatter(canvas.tick)
    (folder / "suboptimality.png").write_bytes(canvas.png(figure))


@canvas.style()
def plot_study(study: str, rows: list[Row], folder: Path) -> None:
    if study == "defaults":
        figures = {name: _by_model(rows, name) for name in _CURVES}
    else:
        figures = {study: {"scaling": _scaling, "lock": _lock}[study](pd.DataFrame(rows))}
    for name, figure in figures.items():
        (folder / f"{name}.png").write_bytes(canvas.png(figure))


def _by_model(rows: list[Row], name: str) -> Figure:
    """A panel for each model, and a line for each seed."""
    figure = Figure((canvas.WIDTH_INCHES, 6.5), layout="constrained")
    figure.supxlabel("trajectories")
    figure.supylabel(_CURVES[name])
    is_optimism = name == "optimism"
    for index, row in enumerate(rows):
        axes = figure.add_subplot(-(-len(rows) // 3), 3, index + 1, title=row["model"])
        for trial in row["trials"]:
            curve = trial["optimism"] if is_optimism else 1 - np.array(trial["gap_closed"])
            axes.plot(trial["trajectories"], curve, color="C0", alpha=0.35, linewidth=0.8)
        axes.axhline(0 if is_optimism else 1 - TARGET, **canvas.GUIDE)
        axes.xaxis.set_major_formatter(canvas.tick)
    return figure


def _scaling(table: pd.DataFrame) -> Figure:
    figure = Figure((canvas.WIDTH_INCHES, 3.6), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, varies in zip(panels, ("states", "dimension"), strict=True):
        axes.set(xlabel=varies, xscale="log")
        _needed(axes, table[table.varies == varies], "model", "size")
    canvas.logarithmic(panels[0], "y")  # which the panels share
    return figure


def _lock(table: pd.DataFrame) -> Figure:
    figure = Figure((5.5, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="horizon H")
    _needed(axes, table, "method", "horizon")
    canvas.logarithmic(axes, "y")
    return figure


def _needed(axes: Axes, table: pd.DataFrame, series: str, x: str) -> None:
    """Medians as lines, and quartiles as bands."""
    for name, rows in table.groupby(series, sort=False):
        low, median, high = rows[["lower_quartile", "median", "upper_quartile"]].to_numpy(float).T
        (line,) = axes.plot(rows[x], median, "o-", label=name)
        axes.fill_between(rows[x], low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set_ylabel("trajectories needed")
    axes.set_xticks(table[x].unique(), [f"{tick:,}" for tick in table[x].unique()])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.legend()
