"""The experiments' tables as PNG figures and CSV text. A figure shows nothing that its table lacks."""

import csv
import io
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from coherl.drawing import canvas
from coherl.theory.chains import REWARDS
from coherl.theory.experiments import Table
from coherl.theory.summaries import groups

_FLOOR = 1e-8  # of a log axis: below it lies only the rounding of an exact fit
_TIES = (
    "Dots mark the k whose features are unique. Between them, k cuts through tied singular values."
)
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

Columns = dict[str, np.ndarray]


def as_csv(table: Table) -> str:
    """Truth values are written as 0 and 1."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(table[0])
    writer.writerows([_cell(value) for value in row.values()] for row in table)
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, bool):
        return int(value)
    return f"{value:.12g}" if isinstance(value, float) else value


@canvas.style()
def figure2(spectra: Table, risks: Table, caption: str) -> bytes:
    figure = Figure((canvas.WIDTH_INCHES, 7.5), layout="constrained")
    axes = figure.subplots(2, 2)
    gaussian = groups(risks, "rewards")["gaussian"]
    for name, colour, columns in _groups(spectra, "graph"):
        _curve(axes[0, 0], columns, "k", "singular_value", colour, label=name)
        _curve(axes[0, 1], columns, "k", "d_eff", colour)
    for name, colour, columns in _groups(gaussian, "graph"):
        if name in ("openroom", "torus2d", "fullyconnected"):
            _curve(axes[1, 0], columns, "k", "excess_risk", colour)
            _curve(axes[1, 1], columns, "k", "heuristic", colour)
    axes[0, 1].set_yscale("linear")
    return _png(figure, f"{caption}; Gaussian rewards below\n{_TIES}")


@canvas.style()
def figure7(risks: Table, caption: str) -> bytes:
    figure = Figure((canvas.WIDTH_INCHES, 8.5), layout="constrained")
    for panels, rewards in zip(figure.subplots(len(REWARDS), 3), REWARDS, strict=True):
        for axes, column in zip(panels, ("approximation", "excess_risk", "heuristic"), strict=True):
            for name, colour, columns in _groups(groups(risks, "rewards")[rewards], "graph"):
                _curve(axes, columns, "k", column, colour, label=name)
            axes.set_title(f"{rewards} rewards")
    return _png(figure, f"{caption}\n{_TIES} Errors under {_FLOOR:g} are drawn at {_FLOOR:g}.")


@canvas.style()
def comparison(table: Table, layout: np.ndarray | None, caption: str) -> bytes:
    """Figure 3 in the top row, and the same results against k below it."""
    figure = Figure((canvas.WIDTH_INCHES, 6.6), layout="constrained")
    axes = figure.subplots(2, 3)
    for name, colour, columns in _groups(table, "representation"):
        if layout is None:
            _curve(axes[0, 0], columns, "k", "d_eff", colour)
        _curve(axes[0, 1], columns, "approximation", "excess_risk", colour, label=name)
        _curve(axes[0, 2], columns, "approximation", "d_eff", colour)
        _curve(axes[1, 0], columns, "k", "approximation", colour)
        _curve(axes[1, 1], columns, "k", "excess_risk", colour)
        _curve(axes[1, 2], columns, "k", "bound", colour)
    axes[1, 2].set_title("Dots: the sample condition holds")
    for panel in axes[0, 1:]:
        panel.set_xscale("log")
    axes[0, 2].set_yscale("linear")
    if layout is not None:
        axes[0, 0].imshow(layout, cmap=ListedColormap(["#555555", "#EEEEEE"]), vmin=0, vmax=1)
        axes[0, 0].set_axis_off()
    return _png(figure, f"{caption}\n{_TIES} Errors under {_FLOOR:g} are drawn at {_FLOOR:g}.")


@canvas.style()
def bound_check(cases: Table, caption: str) -> bytes:
    figure = Figure((canvas.WIDTH_INCHES, 5.5), layout="constrained")
    panels = (("bound", "excess_risk"), ("bound_estimation", "estimation"))
    for axes, (x, y) in zip(figure.subplots(1, 2), panels, strict=True):
        shown = [max(case[column], _FLOOR) for case in cases for column in (x, y)]
        ends = (min(shown) / 3, max(shown) * 3)
        axes.set(
            xlabel=_LABELS[x], ylabel=_LABELS[y], xlim=ends, ylim=ends, xscale="log", yscale="log"
        )
        axes.fill_between(ends, ends, ends[1], color="#EEEEEE")
        axes.plot(ends, ends, color="black", linewidth=1)
        axes.text(0.04, 0.93, "The bound fails here", transform=axes.transAxes)
        for name, colour, columns in _groups(cases, "chain"):
            bound, median = np.maximum(columns[x], _FLOOR), np.maximum(columns[y], _FLOOR)
            axes.plot(bound, median, "o", color=colour, markersize=4, label=name)
            axes.vlines(
                bound,
                median,
                median + columns["estimation_max"] - columns["estimation"],
                color=colour,
            )
    return _png(
        figure,
        f"{caption}\nA dot is the median of one chain, k and n. Its line reaches the worst trial.",
    )


def _groups(table: Table, key: str) -> Iterator[tuple[str, str, Columns]]:
    """The name, a colour and the columns of each group of rows."""
    for (name, rows), colour in zip(groups(table, key).items(), itertools.cycle(canvas.COLOURS)):
        yield name, colour, {column: np.array([row[column] for row in rows]) for column in rows[0]}


def _curve(
    axes: Axes, columns: Columns, x: str, y: str, colour: str, label: str | None = None
) -> None:
    xs, ys = np.maximum(columns[x], _FLOOR), np.maximum(columns[y], _FLOOR)
    dotted = columns["condition_holds"] if y == "bound" else ~columns["tied"]
    axes.plot(xs, ys, color=colour, linewidth=1, label=label)
    axes.plot(xs[dotted], ys[dotted], "o", color=colour, markersize=2.5)
    if y == "excess_risk":
        low, high = (np.maximum(columns[f"{y}_{end}"], _FLOOR) for end in ("low", "high"))
        axes.fill_between(xs, low, high, color=colour, alpha=0.2, linewidth=0)
    axes.set(xlabel=_LABELS[x], ylabel=_LABELS[y], yscale="log")


def _png(figure: Figure, caption: str) -> bytes:
    colours: dict[str, Any] = {}
    for axes in figure.axes:
        canvas.logarithmic(
            axes, "".join(name for name in "xy" if getattr(axes, f"get_{name}scale")() == "log")
        )
        colours |= {
            str(line.get_label()): line.get_color()
            for line in axes.lines
            if str(line.get_label())[0] != "_"
        }
    handles = [
        Line2D([], [], color=colour, linewidth=3, label=name) for name, colour in colours.items()
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))
    figure.suptitle(caption)
    return canvas.png(figure)
