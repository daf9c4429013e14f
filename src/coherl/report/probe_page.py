"""`coherl probe --out`: one HTML page, with no script and nothing loaded from elsewhere, that explains a result."""

import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from PIL import Image

from coherl import __version__
from coherl.drawing import canvas, markup
from coherl.drawing.markup import Html, image, number, table, tag
from coherl.probe import Result, diagnostics, fitting, measuring
from coherl.probe.matrix import Matrix
from coherl.probe.measuring import Subset
from coherl.support import files, progress

_TOP_STATES = 12
_TYPICAL_STATES = 3
_SHOWN_VALUES = 16
_BLUE, _RED, _GREEN = canvas.COLOURS[:3]
_GREY = "#666666"
_CAPTION = (
    "d_eff is N times the rightmost leverage, so a few states far from the rest decide it. The first bar includes all "
    "smaller leverages. The directions above the cut-off make up the rank, and where d_eff is flat around the cut-off, "
    "its choice does not matter. Against N, each dot is a random subset of the states. A d_eff that levels off belongs "
    "to the representation. One that follows N comes from states that stay alone in their direction."
)
_FIT_CAPTION = (
    "Least squares fits the logged returns on the features of n sampled states. Its error is the approximation error, "
    "which more samples do not lower, plus the estimation error, of which this is the median over draws. Theorem 1 "
    "bounds that by a constant times the d_eff line, once n is many times d_eff. The rank line is what to expect if "
    "the errors do not depend on the leverages."
)


class States(NamedTuple):
    """The states behind the rows of the features."""

    rows: np.ndarray  # [N] of the data
    decode: Callable[[np.ndarray], np.ndarray]  # rows [B] to states [B, *frame, stack]


def write(
    out: Path,
    name: str,
    features: Matrix,
    result: Result,
    states: States | None,
    more: dict[str, float | None] | None = None,
    returns: np.ndarray | None = None,
) -> None:
    """`more` has further values to list, and `returns` [N] what followed each state, or NaN."""
    sections: dict[str, list[Html]] = {}
    if result.rank:
        with canvas.style():
            picture = image(canvas.png(draw(features, result)), "Leverages, spectrum and d_eff")
        sections["Where the number comes from"] = [
            tag("figure", picture, tag("figcaption", _CAPTION))
        ]
        sizes = tuple(sorted({max(4 * len(features) >> halvings, 1) for halvings in range(11)}))
        if returns is not None and (fit := fitting.of_returns(features, result, returns, sizes)):
            with canvas.style():
                picture = image(canvas.png(_against_samples(fit, result)), "Error against samples")
            sections["How well it generalizes"] = [
                tag("figure", picture, tag("figcaption", _FIT_CAPTION))
            ]
        sections["States with the highest leverage"] = list(_states(features, result, states))
    values = result.summary() | (more or {})
    names = [name for name in {**diagnostics.DEFINITIONS, **(more or {})} if name in values]
    rows = ([name, _value(values[name]), diagnostics.DEFINITIONS.get(name, "")] for name in names)
    sections["All values"] = [table(["name", "value", "definition"], rows)]
    footer = [tag("p", f"Made by coherl {__version__}. States and units count from 0.")]
    banners = map(markup.banner, result.warnings)
    page = markup.page(
        f"Effective dimension of {name}", _headline(result), banners, sections, footer
    )
    out.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomic(out, page.encode(errors="replace"))  # a file's name need not be UTF-8


def _headline(result: Result) -> str:
    size = f"N = {result.states:,} states and {len(result.singular_values):,} units"
    if not result.rank:
        return f"Every feature is 0 on {size}, so rank and d_eff are 0."
    return (
        f"d_eff is {number(result.d_eff)} on {size}. It is N times the largest leverage, and lies between the rank, "
        f"{result.rank:,}, where all states count alike, and N, where one state has a direction to itself. "
        f"{result.cutoff_note or ''}"
    )


def _value(value: float | None) -> str:
    if value is None:
        return "not available"
    return f"{value:,}" if isinstance(value, int) else number(value)


def draw(features: Matrix, result: Result) -> Figure:
    """For features that are not all zero."""
    rows = measuring.rows_read(len(features), features.units)
    with progress.track("Explaining", rows, "rows") as advance:
        by_rank = measuring.d_eff_by_rank(features, result, advance)
        subsets = measuring.d_eff_by_states(features, result, advance)
    figure = Figure((canvas.WIDTH_INCHES, 7.4))
    figure.subplots_adjust(left=0.065, right=0.985, bottom=0.115, top=0.96, hspace=0.45)
    histogram, spectrum, cutoffs, sizes = figure.subplots(2, 2).flat
    _histogram(histogram, result)
    _spectrum(spectrum, result)
    _against_cutoff(cutoffs, result, by_rank)
    _against_states(sizes, subsets)
    for panel in figure.axes:
        panel.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=4, columnspacing=1.2)
    return figure


def _histogram(panel: Axes, result: Result) -> None:
    leverage, mean = result.leverage, result.rank / result.states
    low = max(leverage.min(), 1e-4 * mean)
    edges = np.geomspace(low / 1.1, leverage.max(), 61)
    counts, _ = np.histogram(np.maximum(leverage, low), edges)
    panel.bar(edges[:-1], counts, np.diff(edges), align="edge", color=_BLUE, linewidth=0)
    panel.axvline(mean, color=_GREY, linestyle=":", label="mean, rank / N")
    panel.axvline(np.quantile(leverage, 0.99), color=_GREEN, ls="--", label="99th percentile")
    panel.axvline(leverage.max(), color=_RED, linewidth=1, label="largest, d_eff / N")
    panel.set_ylim(0.5, max(2 * counts.max(), 10))
    panel.set(title="Leverage histogram", xlabel="Leverage", ylabel="States")
    canvas.logarithmic(panel, "xy")


def _spectrum(panel: Axes, result: Result) -> None:
    shares = result.singular_values / result.singular_values[0]
    floor = min(measuring.LOWEST_CUTOFF, result.cutoff)
    shown = shares[shares > floor]
    panel.plot(np.arange(len(shown)) + 1, shown, ".-" if len(shown) < 100 else "-", color=_BLUE)
    panel.axhline(result.cutoff, color=_RED, linewidth=1, label=f"cut-off: rank {result.rank}")
    absolute = measuring.ABSOLUTE_CUTOFF / result.singular_values[0]
    if floor <= absolute <= 1:
        label = f"authors' cut-off: rank {result.rank_absolute}"
        panel.axhline(absolute, color=_GREY, linestyle=":", label=label)
    panel.axvline(result.srank, color=_GREEN, linestyle="--", label=f"srank {result.srank}")
    panel.set(title="Spectrum", xlabel="Direction", ylabel="Singular value / largest")
    panel.set_xlim(0, len(shares) + 1)
    panel.locator_params("x", integer=True)
    canvas.logarithmic(panel, "y")


def _against_cutoff(panel: Axes, result: Result, by_rank: np.ndarray) -> None:
    # The rank is r for cut-offs from the (r + 1)-th singular value up to the r-th.
    shares = result.singular_values[: len(by_rank)] / result.singular_values[0]
    edges = np.append(shares, min(measuring.LOWEST_CUTOFF, result.cutoff))
    ranks = np.minimum(np.arange(len(edges)), len(by_rank) - 1)  # the last step is drawn out
    panel.step(edges, by_rank[ranks], where="post", color=_BLUE, label="d_eff")
    panel.step(edges, ranks + 1, where="post", color=_GREEN, label="rank")
    panel.axhline(result.states, color=_GREY, linestyle=":", label="N")
    panel.axvline(result.cutoff, color=_RED, linewidth=1, label="cut-off in use")
    panel.set(title="d_eff against the rank cut-off", xlabel="Cut-off / largest singular value")
    canvas.logarithmic(panel, "xy")


def _against_states(panel: Axes, subsets: list[Subset]) -> None:
    states, *curves = np.array([subset for subset in subsets if subset.rank]).T
    sizes = np.unique(states)
    for values, colour, label in zip(curves, canvas.COLOURS, Subset._fields[1:], strict=False):
        medians = [np.median(values[states == size]) for size in sizes]
        panel.plot(states, values, ".", color=colour)
        panel.plot(sizes, medians, color=colour, label=label)
    panel.plot(sizes, sizes, color=_GREY, linestyle=":", label="N")
    panel.set(title="d_eff against N", xlabel="States, N")
    canvas.logarithmic(panel, "xy")
    panel.set_xticks(sizes[::-1][:: 1 + len(sizes) // 8])


def _against_samples(fit: fitting.ValueFit, result: Result) -> Figure:
    figure, n = Figure((canvas.WIDTH_INCHES, 3.6)), np.array(fit.samples)
    figure.subplots_adjust(left=0.08, right=0.68, bottom=0.14, top=0.95)
    panel, floor = figure.subplots(), 1e-12  # an exact fit has no logarithm
    panel.plot(n, np.maximum(fit.estimation, floor), ".-", color=_BLUE, label="estimation error")
    approximation = max(fit.approximation, floor)
    panel.axhline(approximation, color=_GREY, linestyle=":", label="approximation error")
    for name, colour in (("d_eff", _RED), ("rank", _GREEN)):
        rate = getattr(result, name) * approximation / n
        panel.plot(n, rate, "--", color=colour, label=f"approximation x {name} / n")
    panel.set(xlabel="Samples, n", ylabel="Error / variance of the returns")
    panel.legend(loc="upper left", bbox_to_anchor=(1.02, 1))
    canvas.logarithmic(panel, "xy")
    return figure


def _states(features: Matrix, result: Result, states: States | None) -> Iterator[Html]:
    order = np.argsort(-result.leverage.round(9), kind="stable")  # ties in the order of the rows
    top, typical = order[:_TOP_STATES], order[len(order) // 2 :][:_TYPICAL_STATES]
    if states is None:
        rows = ([str(features.rows[i]), number(result.leverage[i])] for i in top)
        yield table(["row", "leverage"], rows)
        return

    def gallery(chosen: np.ndarray) -> Html:
        shown, cards = states.decode(states.rows[chosen]), []
        for i, state in zip(chosen, shown, strict=True):
            label = f"Leverage {number(result.leverage[i])}: state {i}, row {states.rows[i]} of the data"
            cards.append(tag("figure", _state(state), tag("figcaption", label)))
        width = 300 if shown.shape[-1] > 1 else 160
        return tag("div", cards, class_="states", style=f"--width: {width}px")

    yield tag("p", "Frames run from oldest to newest. Blank ones come before an episode's start.")
    yield gallery(top)
    yield tag("h3", "For comparison, states of median leverage")
    yield gallery(typical)


def _state(state: np.ndarray) -> Html:
    """A state [*frame, stack] as a strip of pictures or, if its frames are no pictures, as numbers."""
    frames = np.moveaxis(state, -1, 0)
    if frames.ndim not in (3, 4):
        values = frames[-1].ravel().astype(float)
        listed = ", ".join(f"{value:.3g}" for value in values[:_SHOWN_VALUES])
        return tag("code", listed, ", ..." if len(values) > _SHOWN_VALUES else "")
    is_picture = frames.dtype == np.uint8 and frames.max() > 1
    low = 0 if is_picture else min(float(frames.min()), 0)
    light = (frames.astype(float) - low) / (255 if is_picture else float(frames.max()) - low or 1)
    if frames.ndim == 3 or frames.shape[-1] == 1:
        light = light.reshape(*frames.shape[:3], 1).repeat(3, axis=-1)
    # A channel for each kind of object, as in MinAtar.
    elif not (is_picture and frames.shape[-1] == 3):
        colours = np.resize([to_rgb(colour) for colour in canvas.COLOURS], (frames.shape[-1], 3))
        light = np.minimum(light @ colours, 1)
    spaced = np.pad(light, [(0, 0), (0, 0), (0, 1), (0, 0)], constant_values=1)
    pixels = np.rint(255 * np.hstack(list(spaced))[:, :-1]).astype(np.uint8)
    Image.fromarray(pixels).save(png := io.BytesIO(), "png")
    return image(png.getvalue(), "The state's frames")
