"""The figures of the probe's page, two panels to each."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from coherl.drawing import canvas
from coherl.probe import Result, measuring, sensitivity
from coherl.probe.sensitivity import Subset

_BLUE, _RED, _GREEN = canvas.COLOURS[:3]
_GREY = "#666666"
_BINS = 60


def draw(
    result: Result, by_rank: np.ndarray, subsets: list[Subset]
) -> dict[str, tuple[Figure, str]]:
    """Figures and their captions by name, for features that are not all zero."""
    first, (histogram, spectrum) = _pair("Leverage histogram", "Spectrum")
    _histogram(histogram, result)
    _spectrum(spectrum, result)
    second, (cutoffs, sizes) = _pair("d_eff against the rank cut-off", "d_eff against N")
    _against_cutoff(cutoffs, result, by_rank)
    _against_states(sizes, subsets)
    for panel in (histogram, spectrum, cutoffs, sizes):
        panel.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=4, columnspacing=1.2)
    hidden = np.count_nonzero(result.leverage < _lowest_leverage(result))
    first_bar = f" The first bar includes {hidden:,} smaller leverages." if hidden else ""
    return {
        "leverage": (
            first,
            "Left: d_eff is N times the rightmost leverage, so a few states far from the rest decide it."
            f"{first_bar} Right: the directions above the cut-off make up the rank. Those next to 0 are not drawn.",
        ),
        "sensitivity": (
            second,
            "Left: where the curve is flat around the cut-off in use, its choice does not matter. Right: each dot is "
            "a random subset of the states, probed on its own. A d_eff that levels off belongs to the representation. "
            "One that follows N comes from states that stay alone in their direction.",
        ),
    }


def _pair(*titles: str) -> tuple[Figure, list[Axes]]:
    figure = Figure((canvas.WIDTH_INCHES, 3.7))
    panels = [
        figure.add_axes((0.065 + 0.5 * i, 0.23, 0.42, 0.69), title=title)
        for i, title in enumerate(titles)
    ]
    return figure, panels


def _lowest_leverage(result: Result) -> float:
    return max(float(result.leverage.min()), 1e-4 * result.rank / result.states)


def _histogram(panel: Axes, result: Result) -> None:
    low, high = _lowest_leverage(result), result.leverage.max()
    edges = np.geomspace(low / 1.1, high, _BINS + 1)
    counts, _ = np.histogram(np.maximum(result.leverage, low), edges)
    panel.bar(edges[:-1], counts, np.diff(edges), align="edge", color=_BLUE, linewidth=0)
    panel.axvline(result.rank / result.states, color=_GREY, linestyle=":", label="mean, rank / N")
    panel.axvline(
        np.quantile(result.leverage, 0.99), color=_GREEN, linestyle="--", label="99th percentile"
    )
    panel.axvline(high, color=_RED, linewidth=1, label="largest, d_eff / N")
    panel.set(xlabel="Leverage", ylabel="States", ylim=(0.5, max(2 * counts.max(), 10)))
    canvas.logarithmic(panel, "xy")


def _spectrum(panel: Axes, result: Result) -> None:
    shares = result.singular_values / result.singular_values[0]
    floor = min(sensitivity.LOWEST_CUTOFF, result.cutoff)
    shown = shares[shares > floor]
    panel.plot(
        np.arange(1, len(shown) + 1), shown, color=_BLUE, marker="." if len(shown) < 100 else ""
    )
    panel.axhline(result.cutoff, color=_RED, linewidth=1, label=f"cut-off: rank {result.rank}")
    absolute = measuring.ABSOLUTE_CUTOFF / result.singular_values[0]
    if floor <= absolute <= 1:
        panel.axhline(
            absolute,
            color=_GREY,
            linestyle=":",
            label=f"authors' cut-off: rank {result.rank_absolute}",
        )
    panel.axvline(result.srank, color=_GREEN, linestyle="--", label=f"srank {result.srank}")
    panel.set(xlabel="Direction", ylabel="Singular value / largest", xlim=(0, len(shares) + 1))
    panel.locator_params("x", integer=True)
    canvas.logarithmic(panel, "y")


def _against_cutoff(panel: Axes, result: Result, by_rank: np.ndarray) -> None:
    # The rank is r for cut-offs from the (r + 1)-th singular value up to the r-th.
    shares = result.singular_values[: len(by_rank)] / result.singular_values[0]
    edges = np.append(shares, min(sensitivity.LOWEST_CUTOFF, result.cutoff))
    for values, colour, label in (
        (by_rank, _BLUE, "d_eff"),
        (np.arange(len(by_rank)) + 1, _GREEN, "rank"),
    ):
        panel.step(edges, np.append(values, values[-1]), where="post", color=colour, label=label)
    panel.axhline(result.states, color=_GREY, linestyle=":", label="N")
    panel.axvline(result.cutoff, color=_RED, linewidth=1, label="cut-off in use")
    panel.set(xlabel="Cut-off / largest singular value")
    canvas.logarithmic(panel, "xy")


def _against_states(panel: Axes, subsets: list[Subset]) -> None:
    states, *curves = np.array([subset for subset in subsets if subset.rank]).T
    sizes = np.unique(states)
    for values, colour, label in zip(
        curves, (_BLUE, _RED, _GREEN), Subset._fields[1:], strict=True
    ):
        panel.plot(states, values, ".", color=colour)
        panel.plot(
            sizes, [np.median(values[states == size]) for size in sizes], color=colour, label=label
        )
    panel.plot(sizes, sizes, color=_GREY, linestyle=":", label="N")
    panel.set(xlabel="States, N")
    canvas.logarithmic(panel, "xy")
    panel.set_xticks(sizes[::-1][:: 1 + len(sizes) // 8])
