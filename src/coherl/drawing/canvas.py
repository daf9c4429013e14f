"""The look that all figures share: colours, axes, a grid of panels under one legend, and saving as PNG or PDF."""

import contextlib
import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullLocator
from PIL import Image

WIDTH_INCHES = 10.5
_DOTS_PER_INCH = 180
# Larger grids get 256 colours, which keeps a page of 60 games small enough to mail.
_FULL_COLOUR_PANELS = 20
# Okabe and Ito's colours, which stay apart for colour-blind readers, then Paul Tol's muted ones.
COLOURS = (
    "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333", "#882255", "#999933", "#332288",
)  # fmt: skip
_DASHES = ("-", "--", ":", "-.")
_STYLE: Any = {
    "font.size": 8.5, "axes.titlesize": 9.5, "axes.titlelocation": "left", "axes.titley": 1.0,
    "axes.spines.top": False, "axes.spines.right": False, "axes.edgecolor": "#888888",
    "axes.grid": True, "axes.axisbelow": True, "grid.color": "#ececec",
    "xtick.color": "#888888", "ytick.color": "#888888", "xtick.labelcolor": "#333333", "ytick.labelcolor": "#333333",
    "figure.titlesize": 9.5, "figure.labelsize": 8.5, "axes.prop_cycle": f"cycler(color={list(COLOURS)})",
    "lines.linewidth": 1.6, "legend.frameon": False,
    "text.parse_math": False,  # a $ in a run's name is a $
    "pdf.fonttype": 42,  # many venues refuse the default, Type 3
}  # fmt: skip

Pen = dict[str, Any]
GUIDE: Pen = {"color": "#888888", "linewidth": 0.8, "linestyle": "--"}


@contextlib.contextmanager
def style() -> Iterator[None]:
    """Our look, whatever the user's matplotlibrc says. Build and save figures inside it."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        # The page's tables show such names whole.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def pen(index: int) -> Pen:
    dashes, colour = divmod(index, len(COLOURS))
    return {"color": COLOURS[colour], "linestyle": _DASHES[dashes % len(_DASHES)]}


def panels(
    titles: Sequence[str], legend: dict[str, Pen], x_label: str, *, is_dense: bool = False
) -> tuple[Figure, list[Axes]]:
    """Margins are fixed in inches: matplotlib's automatic layout would take most of a large report's time."""
    columns, row_inches, gap = (5, 1.7, 0.6) if is_dense else (min(3, len(titles)), 2.7, 0.82)
    rows = math.ceil(len(titles) / columns)
    labels = [textwrap.fill(label, 150) for label in legend]
    longest = max((len(line) for label in labels for line in label.splitlines()), default=0)
    legend_columns = max(1, min(len(labels), int(WIDTH_INCHES / (0.7 + 0.066 * longest))))
    legend_rows = math.ceil(len(labels) / legend_columns) + "".join(labels).count("\n")
    size = WIDTH_INCHES, rows * row_inches + 0.19 * legend_rows + 0.2
    figure, width, steps = Figure(size), (WIDTH_INCHES - 0.1) / columns, [1, 2, 5, 10]
    for index, title in enumerate(titles):
        row, column = divmod(index, columns)
        left, bottom = column * width + 0.55, (rows - 1 - row) * row_inches + 0.45
        box = np.divide((left, bottom, width - 0.62, row_inches - gap), (*size, *size))
        panel = figure.add_axes(tuple(box), title=title)
        if not is_dense or index >= len(titles) - columns:
            panel.set_xlabel(x_label)
        is_whole = x_label == "Iteration"
        panel.locator_params(
            "x", nbins=round(width * 1.7), steps=steps, integer=is_whole, min_n_ticks=1
        )
        panel.locator_params("y", nbins=round(row_inches * 2.2), steps=steps)
        panel.yaxis.set_major_formatter(tick)
    handles = [Line2D([], [], linewidth=2.2, **options) for options in legend.values()]
    figure.legend(handles, labels, loc="upper center", ncols=legend_columns, borderaxespad=0.2)
    return figure, figure.axes


def tick(value: float, _: object = None) -> str:
    """
    >>> tick(25_000.0), tick(0.30000000000000004), tick(-1e-17)
    ('25k', '0.3', '0')
    """
    return f"{value / 1000:.6g}k" if abs(value) >= 1000 else f"{round(value, 10) + 0:.6g}"


def logarithmic(panel: Axes, axes: str) -> None:
    """Makes "x", "y" or "xy" logarithmic, once all is drawn. Labels are plain, since the style has no mathematics."""
    for name in axes:
        panel.set(**{f"{name}scale": "log"})
        axis = panel.xaxis if name == "x" else panel.yaxis
        low, high = axis.get_view_interval()
        if high / 12 < low:  # or there might be no power of ten to label
            middle = math.sqrt(low) * math.sqrt(high)
            panel.set(**{f"{name}lim": (middle / math.sqrt(12), middle * math.sqrt(12))})
        if high / 100 < low:
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(
            lambda value, _: f"{value:,.0f}" if 1 <= value < 1e7 else f"{value:g}"
        )
        axis.set_minor_locator(NullLocator())


def png(figure: Figure) -> bytes:
    figure.set_dpi(_DOTS_PER_INCH)
    pixels, size = FigureCanvasAgg(figure).print_to_buffer()
    image = Image.frombytes("RGBA", size, pixels).convert("RGB")
    if len(figure.axes) > _FULL_COLOUR_PANELS:
        image = image.quantize(method=Image.Quantize.FASTOCTREE)
    image.save(content := io.BytesIO(), "png")
    return content.getvalue()


def saved(figure: Figure) -> tuple[bytes, bytes]:
    """The figure as PNG and as PDF. Neither holds a date, so the same runs give the same files."""
    image = png(figure)
    figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
    return image, pdf.getvalue()
