"""The experiments' tables as PNG figures. A figure shows nothing that its table lacks."""

import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from coherl.drawing import canvas
from coherl.theory.chains import REWARDS

_FLOOR = 1e-8  # of a log axis: below it lies only the rounding of an exact fit
_TIES = "Dots mark the k whose features are unique. Other k cut through tied singular values."
_FLOORED = f"Errors under {_FLOOR:g} are drawn at {_FLOOR:g}."
_LABELS = {
    "k": "Number of features k",
    "singular_value": "Singular value",
    "d_eff": "Effective dimension",
    "approximation": "Approximation error",
    "excess_risk": "Empirical excess risk",
    "heuristic": "Heuristic bound",
    "bound": "Bound",
    "estimation": "Estimation error",
    "bound_estimation": "Bound on the estimation error",
}


@canvas.style()
def figure2(spectra: pd.DataFrame, risks: pd.DataFrame, caption: str) -> bytes:
    figure = Figure((canvas.WIDTH_INCHES, 7.5), layout="constrained")
    axes = figure.subplots(2, 2)
    for name, colour, rows in _groups(spectra, "graph"):
        _curve(axes[0, 0], rows, "k", "singular_value", colour)
        _curve(axes[0, 1], rows, "k", "d_eff", colour)
        if name in ("openroom", "torus2d", "fullyconnected"):
            gaussian = risks[(risks.graph == name) & (risks.rewards == "gaussian")]
            _curve(axes[1, 0], gaussian, "k", "excess_risk", colour)
            _curve(axes[1, 1], gaussian, "k", "heuristic", colour)
    axes[0, 1].set_yscale("linear")
    return _png(figure, spectra.graph, f"{caption}; Gaussian rewards below\n{_TIES}")


@canvas.style()
def figure7(risks: pd.DataFrame, caption: str) -> bytes:
    figure = Figure((canvas.WIDTH_INCHES, 8.5), layout="constrained")
    for panels, rewards in zip(figure.subplots(len(REWARDS), 3), REWARDS, strict=True):
        for axes, column in zip(panels, ("approximation", "excess_risk", "heuristic"), strict=True):
            for _, colour, rows in _groups(risks[risks.rewards == rewards], "graph"):
                _curve(axes, rows, "k", column, colour)
            axes.set_title(f"{rewards} rewards")
    return _png(figure, risks.graph, f"{caption}\n{_TIES} {_FLOORED}")


@canvas.style()
def comparison(table: pd.DataFrame, layout: np.ndarray | None, caption: str) -> bytes:
    """Figure 3 in the top row, and the same results against k below it."""
    figure = Figure((canvas.WIDTH_INCHES, 6.6), layout="constrained")
    axes = figure.subplots(2, 3)
    for _, colour, rows in _groups(table, "representation"):
        if layout is None:
            _curve(axes[0, 0], rows, "k", "d_eff", colour)
        _curve(axes[0, 1], rows, "approximation", "excess_risk", colour)
        _curve(axes[0, 2], rows, "approximation", "d_eff", colour)
        _curve(axes[1, 0], rows, "k", "approximation", colour)
        _curve(axes[1, 1], rows, "k", "excess_risk", colour)
        _curve(axes[1, 2], rows, "k", "bound", colour)
    axes[1, 2].set_title("Dots: the sample condition holds")
    axes[0, 1].set(xscale="log")
    axes[0, 2].set(xscale="log", yscale="linear")
    if layout is not None:
        axes[0, 0].imshow(layout, cmap=ListedColormap(["#555555", "#EEEEEE"]), vmin=0, vmax=1)
        axes[0, 0].set_axis_off()
    return _png(figure, table.representation, f"{caption}\n{_TIES} {_FLOORED}")


@canvas.style()
def bound_check(cases: pd.DataFrame, caption: str) -> bytes:
    figure = Figure((canvas.WIDTH_INCHES, 5.5), layout="constrained")
    panels = (("bound", "excess_risk"), ("bound_estimation", "estimation"))
    for axes, (x, y) in zip(figure.subplots(1, 2), panels, strict=True):
        shown = np.maximum(cases[[x, y]].to_numpy(), _FLOOR)
        ends = (shown.min() / 3, shown.max() * 3)
        axes.set(xlabel=_LABELS[x], ylabel=_LABELS[y], xlim=ends, ylim=ends)
        axes.loglog(ends, ends, color="black", linewidth=1)
        axes.fill_between(ends, ends, ends[1], color="#EEEEEE")
        axes.text(0.04, 0.93, "The bound fails here", transform=axes.transAxes)
        for _, colour, rows in _groups(cases, "chain"):
            bound, median = rows[x].clip(_FLOOR), rows[y].clip(_FLOOR)
            axes.plot(bound, median, "o", color=colour, markersize=4)
            axes.vlines(bound, median, median + rows.estimation_max - rows.estimation, color=colour)
    key = "A dot is the median of one chain, k and n. Its line reaches the worst trial."
    return _png(figure, cases.chain, f"{caption}\n{key}")


def _groups(table: pd.DataFrame, key: str) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """The name, a colour and the rows of each group."""
    for name, colour in zip(table[key].unique(), itertools.cycle(canvas.COLOURS)):
        yield name, colour, table[table[key] == name]


def _curve(axes: Axes, rows: pd.DataFrame, x: str, y: str, colour: str) -> None:
    xs, ys = rows[x].clip(_FLOOR), rows[y].clip(_FLOOR)
    dotted = rows.condition_holds if y == "bound" else ~rows.tied
    axes.set(xlabel=_LABELS[x], ylabel=_LABELS[y], yscale="log")
    axes.plot(xs, ys, color=colour, linewidth=1)
    axes.plot(xs[dotted], ys[dotted], "o", color=colour, markersize=2.5)
    if y == "excess_risk":
        low, high = rows.excess_risk_low.clip(_FLOOR), rows.excess_risk_high.clip(_FLOOR)
        axes.fill_between(xs, low, high, color=colour, alpha=0.2, linewidth=0)


def _png(figure: Figure, names: pd.Series, caption: str) -> bytes:
    for axes in figure.axes:
        scales = {"x": axes.get_xscale(), "y": axes.get_yscale()}
        canvas.logarithmic(axes, "".join(name for name in scales if scales[name] == "log"))
    colours = zip(names.unique(), itertools.cycle(canvas.COLOURS))
    handles = [Line2D([], [], color=colour, linewidth=3, label=name) for name, colour in colours]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))
    figure.suptitle(caption)
    return canvas.png(figure)
