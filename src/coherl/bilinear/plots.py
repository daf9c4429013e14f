"""Figures of a run and of the studies. The only part of the package that needs Matplotlib."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from coherl.bilinear.experiment import Result
from coherl.bilinear.studies import TARGET, Row
from coherl.drawing import canvas


@canvas.style()
def plot_run(result: Result, title: str, folder: Path) -> None:
    figure = Figure((canvas.WIDTH_INCHES, 3.3), layout="constrained")
    figure.suptitle(title)
    loss, potential, gain = figure.subplots(1, 3)
    history, optimum = result.history, result.optimal_value
    trajectories = [record.trajectories for record in history]

    loss.plot(
        trajectories,
        [optimum - record.value for record in history],
        "o",
        markersize=4,
        label="policy played",
    )
    loss.step(
        trajectories,
        [optimum - record.best_value for record in history],
        where="post",
        label="best so far",
    )
    loss.axhline(optimum - result.random_policy_value, label="random policy", **canvas.GUIDE)
    loss.set_ylabel("suboptimality")
    loss.legend()
    potential.plot(trajectories, np.array([record.potential for record in history], float), ".-")
    potential.set_ylabel("elliptical potential")
    canvas.logarithmic(potential, "y")
    gain.plot(trajectories, np.array([record.information_gain for record in history], float), ".-")
    gain.set_ylabel("information gain")
    for axes in figure.axes:
        axes.set_xlabel("trajectories")
        axes.xaxis.set_major_formatter(canvas.tick)
    (folder / "suboptimality.png").write_bytes(canvas.png(figure))


@canvas.style()
def plot_study(study: str, rows: list[Row], folder: Path) -> None:
    for name, figure in {"defaults": _defaults, "scaling": _scaling, "lock": _lock}[study](
        rows
    ).items():
        (folder / f"{name}.png").write_bytes(canvas.png(figure))


def _defaults(rows: list[Row]) -> dict[str, Figure]:
    return {
        "suboptimality": _by_model(
            rows,
            lambda trial: 1 - np.array(trial["gap_closed"]),
            "suboptimality of the best policy so far, as a share of a random policy's",
            guide=1 - TARGET,
        ),
        "optimism": _by_model(
            rows,
            lambda trial: trial["optimism"],
            "claimed value less the optimum, as a share of a random policy's suboptimality",
            guide=0,
        ),
    }


def _by_model(
    rows: list[Row], curve: Callable[[Row], np.ndarray], label: str, guide: float
) -> Figure:
    """A panel for each model, and a line for each seed."""
    figure = Figure((canvas.WIDTH_INCHES, 6.5), layout="constrained")
    figure.supxlabel("trajectories")
    figure.supylabel(label)
    for index, row in enumerate(rows):
        axes = figure.add_subplot(-(-len(rows) // 3), 3, index + 1)
        for trial in row["trials"]:
            axes.plot(trial["trajectories"], curve(trial), color="C0", alpha=0.35, linewidth=0.8)
        axes.axhline(guide, **canvas.GUIDE)
        axes.set_title(row["model"])
        axes.xaxis.set_major_formatter(canvas.tick)
    return figure


def _scaling(rows: list[Row]) -> dict[str, Figure]:
    figure = Figure((canvas.WIDTH_INCHES, 3.6), layout="constrained")
    for axes, varies in zip(
        figure.subplots(1, 2, sharey=True), ("states", "dimension"), strict=True
    ):
        _needed(axes, [row for row in rows if row["varies"] == varies], "model", "size", "log")
        axes.set_xlabel(varies)
    canvas.logarithmic(figure.axes[0], "y")  # which the panels share
    return {"scaling": figure}


def _lock(rows: list[Row]) -> dict[str, Figure]:
    figure = Figure((5.5, 3.6), layout="constrained")
    axes = figure.subplots()
    _needed(axes, rows, "method", "horizon", "linear")
    axes.set_xlabel("horizon H")
    canvas.logarithmic(axes, "y")
    return {"lock": figure}


def _needed(axes: Axes, rows: list[Row], series: str, x: str, scale: str) -> None:
    """Medians as lines, and quartiles as bands."""
    for name in dict.fromkeys(row[series] for row in rows):
        columns = (x, "lower_quartile", "median", "upper_quartile")
        at, low, median, high = np.array(
            [[row[c] for c in columns] for row in rows if row[series] == name], float
        ).T
        (line,) = axes.plot(at, median, "o-", label=name)
        axes.fill_between(at, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set(xscale=scale, ylabel="trajectories needed")
    ticks = sorted({row[x] for row in rows})
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.legend()
