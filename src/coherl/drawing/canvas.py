"""The look that all figures share: colours, lines, axes, and saving as PNG or PDF."""

import contextlib
import io
import math
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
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
# For print in grey. Their numbers have no common factor, so a pair of them comes back only after 72 pens.
_DASHES = (
    "-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1, 1, 1)), (0, (2, 2)), (0, (8, 1.5)), (0, (3, 1, 1, 1, 1, 1)),
    (0, (1, 2.5)),
)  # fmt: skip
_MARKERS = "os^Dvx+*p"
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
_OF_THE_REPORT: Any = {
    "xtick.major.size": 2.5, "ytick.major.size": 2.5, "xtick.major.pad": 2.5, "ytick.major.pad": 2.5,
    "axes.titlesize": "medium", "legend.handlelength": 3.2, "legend.handletextpad": 0.5, "legend.columnspacing": 1.1,
    "legend.borderpad": 0, "legend.borderaxespad": 0.3, "legend.labelspacing": 0.3,
    "lines.markersize": 4.5, "lines.markeredgewidth": 0.9, "markers.fillstyle": "none",
    "text.hinting": "no_hinting",  # so that text is as wide in a PNG as in a PDF
    "pdf.compression": 1,
}  # fmt: skip
_OF_A_PAPER: Any = {
    "font.size": 7, "lines.linewidth": 1.1, "lines.markersize": 3.5, "lines.markeredgewidth": 0.7,
    "axes.linewidth": 0.6, "grid.linewidth": 0.6,
}  # fmt: skip
_PAPER_BELOW_INCHES = 8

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


@contextlib.contextmanager
def report_style(width_inches: float) -> Iterator[None]:
    """The look for the figures of `layout`, which are printed at their own size."""
    with style():
        small = _OF_A_PAPER if width_inches < _PAPER_BELOW_INCHES else {}
        matplotlib.rcParams.update(_OF_THE_REPORT | small | {"figure.figsize": (width_inches, 1)})
        yield


def pen(index: int) -> Pen:
    options = {"color": COLOURS, "linestyle": _DASHES, "marker": _MARKERS}
    return {name: choices[index % len(choices)] for name, choices in options.items()}


def tick(value: float, _: object = None) -> str:
    """
    >>> tick(25_000.0), tick(0.30000000000000004), tick(-1e-17)
    ('25k', '0.3', '0')
    """
    if abs(value) >= 1e6:
        return f"{value / 1e6:.6g}M"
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
    image.save(content := io.BytesIO(), "png", compress_level=3)
    return content.getvalue()


def saved(figure: Figure) -> tuple[bytes, bytes]:
    """The figure as PNG and as PDF. Neither holds a date, so the same runs give the same files."""
    image = png(figure)
    figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
    return image, pdf.getvalue()
