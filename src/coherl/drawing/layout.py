"""Panels in a figure of exactly the style's width. All lengths are in inches.

Margins come from measuring the text: matplotlib's automatic layout would take most of a large report's time.
"""

import contextlib
import functools
import math
import re
from collections.abc import Iterator, Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path

from coherl.drawing.canvas import Pen, tick

_PAD = 0.04
_TICK = 0.075  # a tick's mark, and the gap before its label
_GAP = 0.1  # to the right of each panel
_STEPS = [1, 2, 5, 10]
_DENSE_ABOVE = 6  # titled panels
# Where a line may break, from best to worst.
_BREAKS = (r"(?<=, )", r"(?<= )", r"(?<=[/_.-])|(?<=[a-z])(?=[A-Z])", r"")


@contextlib.contextmanager
def panels(
    names: Sequence[str],
    legend: dict[str, Pen],
    x_label: str | Sequence[str],
    y_label: str | None = None,
    x_ticks: Sequence[str] = (),
) -> Iterator[Figure]:
    """A grid under one legend, to draw in. Its margins are settled afterwards, when the ticks are known.

    Args:
        names: each panel's y label or, if they share a `y_label`, its title. Titled panels share their x axis.
        legend: a pen for each label.
        x_label: for all panels, or for each.
        y_label: for all panels.
        x_ticks: labels for the positions 0, 1 and so on, in place of numbers.
    """
    width, line, count = _width(), _line_height(), len(names)
    is_dense = bool(y_label) and count > _DENSE_ABOVE
    columns = min(5, int(1 + width / 1.6)) if is_dense else min(3, count, int(width / 1.6))
    if not is_dense and count == columns + 1:  # or one panel would stand alone in its row
        columns = 2 if count == 4 else 1
    rows = math.ceil(count / columns)
    height = float(np.clip((0.62 if is_dense else 0.68) * width / columns, 0.62, 1.9))
    if rows > 1 and not is_dense:
        height = min(height, max(1.1, width / 5.5))

    shared = wrapped(y_label or "", rows * height + line)
    left = _PAD + line * _lines([shared])
    cell = (width - left) / columns
    texts = [wrapped(name, cell if y_label else height + line) for name in names]
    above, beside = (line * _lines(texts) + _PAD, 0) if y_label else (line, line * _lines(texts))
    inner = cell - beside - 3 * line - _GAP  # about the width that a panel will have
    x_labels = [x_label] * count if isinstance(x_label, str) else x_label
    x_labels = [wrapped(label, inner + 2 * _GAP) for label in x_labels]
    widest = max(map(text_width, x_ticks), default=0)
    is_turned = (widest + _PAD) * len(x_ticks) > inner
    ticks = _TICK + (widest + _PAD if is_turned else line)
    below = ticks + line * _lines(x_labels) + _PAD
    # Only the lowest of the titled panels have x ticks, but the last row may have gaps.
    pitch = above + height + (2 * _PAD if y_label else below)
    grid = (rows - 1) * pitch + above + height + below

    figure = _under_legend(legend, grid)
    for _ in names:
        figure.add_axes((0, 0, 1, 1))
    yield figure

    inches, axes = figure.dpi_scale_trans, figure.axes
    for panel in axes:
        if panel.get_yscale() == "linear":
            panel.locator_params("y", nbins=round(1.6 + 2.4 * height), steps=_STEPS)
        panel.yaxis.set_major_formatter(tick)
    widths = [max(text_width(tick(y)) for y in [0, *_visible(panel, "y")]) for panel in axes]
    x_limits = np.array([panel.get_xlim() for panel in axes if panel.has_data()] or [(0, 1)])
    for index, panel in enumerate(axes):
        row, column = divmod(index, columns)
        x, y = left + column * cell, grid - row * pitch - above - height
        numbers = _TICK + _PAD + max(widths if y_label else widths[column::columns])
        start, inner = x + beside + numbers, cell - beside - numbers - _GAP
        _place(panel, start, y, inner, height)
        if y_label:
            # A long title starts over the numbers.
            overhang = max(0, text_width(texts[index]) - inner - _GAP + _PAD / 2)
            panel.set_title(texts[index], x=-overhang / inner, pad=4)
            panel.set_xlim(x_limits.min(), x_limits.max())
            panel.grid(False, axis="x")
        else:
            panel.set_ylabel(texts[index])
        panel.yaxis.set_label_coords(x + beside, y + height / 2, inches)
        if y_label and index < count - columns:
            panel.xaxis.set_visible(False)
            continue
        if x_ticks:
            step = math.ceil(0.85 * line * len(x_ticks) / inner)  # 1, unless they would touch
            labels = ["" if at % step else label for at, label in enumerate(x_ticks)]
            panel.set_xticks(range(len(labels)), labels, rotation=90 if is_turned else 0)
        else:
            _number_x(panel, inner, is_whole=x_label == "Iteration")
        panel.set_xlabel(x_labels[index])
        panel.xaxis.set_label_coords(start + inner / 2, y - ticks, inches)
    if y_label:
        middle = (grid - above + below) / 2
        turned = {"rotation": 90, "rotation_mode": "anchor", "ha": "center", "va": "top"}
        figure.text(_PAD, middle, shared, turned, transform=inches)


@contextlib.contextmanager
def rows(names: Sequence[str], x_labels: Sequence[str]) -> Iterator[Figure]:
    """A panel for each of `x_labels`, to draw in, with row i of each at y = i."""
    width, line = _width(), _line_height()
    names = [wrapped(name, width * (0.3 if len(x_labels) > 1 else 0.5)) for name in names]
    left = max(map(text_width, names)) + _TICK + _PAD
    columns = min(len(x_labels), int((width - left) / 0.68))
    cell = (width - left) / columns
    x_labels = [wrapped(label, cell - _PAD if columns > 1 else cell - _GAP) for label in x_labels]
    height = len(names) * (line * _lines(names) + 0.07)
    pitch = height + _TICK + line * (1 + _lines(x_labels)) + 2 * _PAD
    figure = Figure((width, math.ceil(len(x_labels) / columns) * pitch))
    for index, label in enumerate(x_labels):
        row, column = divmod(index, columns)
        panel = figure.add_axes((0, 0, 1, 1), ylim=(len(names) - 0.5, -0.5))
        top = figure.get_figheight() - row * pitch - _PAD
        _place(panel, left + column * cell, top - height, cell - _GAP, height)
        panel.set_yticks(range(len(names)), [""] * len(names) if column else names)
        panel.set_xlabel(label, labelpad=2)
    yield figure
    for panel in figure.axes:
        _number_x(panel, cell - _GAP)


def wrapped(text: str, inches: float) -> str:
    r"""With line breaks, so that it is no wider than this.

    >>> wrapped("MontezumaRevenge, alpha = 0.1", 0.9)
    'Montezuma\nRevenge,\nalpha = 0.1'
    """

    def pieces(text: str, level: int) -> list[str]:
        if level == len(_BREAKS) or text_width(text.rstrip()) <= inches:
            return [text]
        return [x for part in re.split(_BREAKS[level], text) for x in pieces(part, level + 1)]

    lines = []
    for paragraph in text.splitlines():
        lines.append("")
        for piece in pieces(paragraph, 0):
            if lines[-1] and text_width((lines[-1] + piece).rstrip()) > inches:
                lines.append("")
            lines[-1] += piece
    return "\n".join(line.rstrip() for line in lines)


def text_width(text: str) -> float:
    """Of its longest line."""
    ems = max((sum(map(_ems, line)) for line in text.splitlines()), default=0)
    return ems * matplotlib.rcParams["font.size"] / 72


@functools.cache
def _ems(character: str) -> float:
    """How far it moves the pen, as a share of the font's size."""
    font = FontProperties(size=100)
    with_it, without = (
        text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]
        for text in (f"|{character}|", "||")
    )
    return (with_it - without) / 100


def _width() -> float:
    return matplotlib.rcParams["figure.figsize"][0]


def _line_height() -> float:
    return 1.25 * matplotlib.rcParams["font.size"] / 72


def _lines(texts: Sequence[str]) -> int:
    return max(len(text.splitlines()) for text in texts)


def _place(panel: Axes, *box: float) -> None:
    figure = panel.get_figure()
    assert isinstance(figure, Figure)
    panel.set_position(tuple(np.divide(box, np.tile(figure.get_size_inches(), 2))))


def _visible(panel: Axes, name: str) -> list[float]:
    """The ticks within an axis' limits."""
    axis = panel.xaxis if name == "x" else panel.yaxis
    low, high = sorted(axis.get_view_interval())
    slack = 1e-9 * (high - low)
    return [at for at in axis.get_majorticklocs() if low - slack <= at <= high + slack]


def _number_x(panel: Axes, inches: float, *, is_whole: bool = False) -> None:
    """Without the ticks whose labels would touch each other, the next panel or the figure's edge."""
    low, high = panel.get_xlim()
    bins = min(8, round(2.6 + 1.8 * inches))
    panel.locator_params("x", nbins=bins, steps=_STEPS, integer=is_whole, min_n_ticks=1)
    per_unit, ticks, taken = inches / (high - low), [], -math.inf
    for at in _visible(panel, "x"):
        middle, half = per_unit * (at - low), text_width(tick(at)) / 2
        if taken + 1.5 * _PAD <= middle - half and middle + half <= inches + _GAP - _PAD / 2:
            ticks.append(at)
            taken = middle + half
    panel.set_xticks(ticks, [tick(at) for at in ticks])
    panel.set_xlim(low, high)


def _under_legend(legend: dict[str, Pen], inches: float) -> Figure:
    """An empty figure with a legend on top, and this much room below it."""
    width = _width()
    handle = 4.8 * matplotlib.rcParams["font.size"] / 72  # with the gaps on both its sides
    labels = [wrapped(label, width - handle - 2 * _PAD) for label in legend]
    widths = np.array([text_width(label) + handle for label in labels])
    columns = max(
        count
        for count in range(1, len(labels) + 1)
        if count == 1 or sum(map(max, np.array_split(widths, count))) <= width
    )
    columns = math.ceil(len(labels) / math.ceil(len(labels) / columns))  # evenly filled
    figure = Figure((width, 1))
    handles = [Line2D([], [], **pen) for pen in legend.values()]
    box = figure.legend(handles, labels, loc="upper center", ncols=columns)
    taken = box.get_window_extent(FigureCanvasAgg(figure).get_renderer()).height / figure.dpi
    figure.set_figheight(inches + 1.04 * taken + 2 * _PAD)
    return figure
