"""The report's figures. Each function returns None if the runs give it nothing to show."""

import functools
import textwrap
from collections.abc import Callable, Collection, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from scipy.stats import rankdata

from coherl.drawing import canvas
from coherl.drawing.canvas import Pen
from coherl.report import stats
from coherl.report.analysis import CORRELATED, Aggregate, Analysis, with_values
from coherl.report.groups import Group
from coherl.report.run import RETURNS
from coherl.report.stats import Estimate

TITLES = {
    "score": "Human-normalized score", "d_eff_fraction": "Effective dimension, d_eff / N", "rank": "Rank",
    "d_eff_ridge_fraction": "Ridge d_eff / N", "rare_units": "Rare units", "leverage_p50": "Leverage, median",
    "leverage_p90": "Leverage, 90th percentile", "leverage_p99": "Leverage, 99th percentile",
}  # fmt: skip
_HEADLINE = ("d_eff_fraction", "rank")  # beside the return or the score
_DIAGNOSTICS = (
    "leverage_p50",
    "leverage_p90",
    "leverage_p99",
    "d_eff_ridge_fraction",
    "rare_units",
)


def title(analysis: Analysis, metric: str) -> str:
    if metric == "score" and analysis.reference:
        return "Baseline-normalized score"
    if metric != "return":
        return TITLES.get(metric, metric)
    kinds = {RETURNS[group.returns] for group in analysis.groups}
    return kinds.pop().capitalize() if len(kinds) == 1 else "Return"


def over_training(analysis: Analysis, metrics: Sequence[str]) -> Figure | None:
    shown = [metric for metric in metrics if analysis.curves[metric]]
    if not shown:
        return None
    legend = _legend(analysis, {group for metric in shown for group in analysis.curves[metric]})
    figure, axes = canvas.panels([title(analysis, metric) for metric in shown], legend, "Iteration")
    for metric, panel in zip(shown, axes, strict=True):
        for group, iqm in analysis.curves[metric].items():
            pen = legend[group.label]
            if len(analysis.games) == 1:
                _single_runs(panel, group, analysis.run_curves[metric][group], pen)
            _curve(panel, np.arange(group.iterations), iqm, pen)
        _from_zero(panel, metric)
    return figure


def final(analysis: Analysis) -> Figure | None:
    shown = [metric for metric in (analysis.performance, *_HEADLINE) if analysis.final_iqms[metric]]
    if len(analysis.groups) == 1 or not shown:
        return None
    names = [textwrap.fill(group.label, 50) for group in analysis.groups]
    figure, axes = _rows(names, [title(analysis, metric) for metric in shown])
    for metric, panel in zip(shown, axes, strict=True):
        for group, iqm in analysis.final_iqms[metric].items():
            row = analysis.groups.index(group)
            _interval(panel, row, iqm.estimate, canvas.pen(row))
        if metric != analysis.performance:  # or else rounding would pass for a difference
            panel.set_xlim(0, 1.06 * panel.dataLim.x1 or 1)
    return figure


def by_game(analysis: Analysis, metric: str) -> Figure | None:
    tables = with_values(analysis.run_curves[metric])
    if len(analysis.games) == 1 or not tables:
        return None
    legend = _legend(analysis, tables)
    figure, axes = canvas.panels(
        analysis.games, legend, "Iteration", is_dense=len(analysis.games) > 6
    )
    for group, table in tables.items():
        games, pen = group.games, legend[group.label]
        for game, panel in zip(analysis.games, axes, strict=True):
            if game in games:
                _single_runs(panel, group, table[games == game], pen)
                mean = np.ma.masked_invalid(table[games == game]).mean(axis=0).filled(np.nan)
                panel.plot(mean, linewidth=1.2, **_marked(pen, mean))
    for panel in axes:
        _from_zero(panel, metric)
    return figure


def alpha(analysis: Analysis) -> Figure | None:
    metrics = (analysis.performance, "d_eff_fraction", "d_eff_ridge_fraction")
    shown = [metric for metric in metrics if _sweeps(analysis.final_iqms[metric])]
    if not shown:
        return None
    iqms = [{g: iqm.estimate for g, iqm in analysis.final_iqms[m].items()} for m in shown]
    figure = _against_alpha(analysis, [title(analysis, metric) for metric in shown], iqms)
    for metric, panel in zip(shown, figure.axes, strict=True):
        _from_zero(panel, metric)
    return figure


def alpha_by_game(analysis: Analysis) -> Figure | None:
    finals = with_values(analysis.finals["return"])
    if len(analysis.games) == 1 or not _sweeps(finals):
        return None
    spans = []
    for game in analysis.games:
        runs = {g: x[(g.games == game) & np.isfinite(x)] for g, x in finals.items()}
        spans.append({g: Estimate(x.mean(), x.min(), x.max()) for g, x in runs.items() if len(x)})
    return _against_alpha(analysis, analysis.games, spans)


def profiles(analysis: Analysis) -> Figure | None:
    if not analysis.has_seeds or not analysis.profiles:  # one run's profile is a bare step
        return None
    legend, score = _legend(analysis, analysis.profiles), f"{title(analysis, 'score')} τ"
    figure, (panel,) = canvas.panels(["Share of runs that score above τ"], legend, score)
    for group, profile in analysis.profiles.items():
        _curve(panel, analysis.thresholds, profile, legend[group.label])
    panel.set_ylim(-0.02, 1.02)
    return figure


def improvement(analysis: Analysis) -> Figure | None:
    pairs = analysis.improvements
    if not analysis.has_seeds or not pairs:
        return None
    names = [f"{textwrap.fill(x.label, 70)}\nover {textwrap.fill(y.label, 70)}" for x, y in pairs]
    figure, (panel,) = _rows(names, ["Probability of improvement"])
    for row, ((x, _), chance) in enumerate(pairs.items()):
        _interval(panel, row, chance.estimate, canvas.pen(analysis.groups.index(x)))
    panel.axvline(0.5, **canvas.GUIDE)
    panel.set_xlim(-0.02, 1.02)
    return figure


def correlation(analysis: Analysis, metric: str) -> Figure | None:
    found = analysis.correlations.get(metric)
    if found is None or len(found.games) < stats.MIN_CORRELATED_RUNS:
        return None
    within = _rho(found.within_games.value)
    dots = {f"{title(analysis, 'return')}: {within}": np.array([found.dimensions, found.returns])}
    if len(found.by_game) > 1:
        (ranks,), rng = dots.values(), np.random.default_rng(0)
        for rows in (found.games == game for game in found.by_game):
            # Within a rank's own width, or games would hide each other.
            spread = rng.uniform(0.1, 0.9, (2, rows.sum()))
            ranks[:, rows] = 100 * (rankdata(ranks[:, rows], axis=1) - spread) / rows.sum()
        dots = {f"Return's percentile in its game: {within}": ranks}
        if np.isfinite(found.scores).any():
            pooled = f"Score, all games pooled: {_rho(found.pooled)}"
            dots[pooled] = np.array([found.dimensions, found.scores])
    legend = _legend(analysis, [analysis.groups[index] for index in np.unique(found.groups)])
    legend = {label: pen | {"linestyle": "", "marker": "o"} for label, pen in legend.items()}
    figure, axes = canvas.panels(list(dots), legend, TITLES[metric])
    colours = [canvas.pen(index)["color"] for index in found.groups]
    size = float(np.clip(2500 / len(colours), 6, 30))
    for panel, (x, y) in zip(axes, dots.values(), strict=True):
        panel.scatter(x, y, c=colours, s=size, alpha=0.7, linewidths=0)
        panel.ticklabel_format(axis="x", useOffset=False)
    if len(found.by_game) > 1:
        axes[0].set_xlabel(f"{TITLES[metric]}: percentile in its game")
    if len(axes) > 1 and np.nanmax(np.abs(found.scores)) > 10:
        axes[1].set_yscale("symlog", linthresh=1)
        axes[1].yaxis.set_major_formatter(canvas.tick)
    return figure


# By the name of their file.
ALL: dict[str, Callable[[Analysis], Figure | None]] = {
    "overview": lambda analysis: over_training(analysis, (analysis.performance, *_HEADLINE)),
    "final": final,
    "diagnostics": lambda analysis: over_training(analysis, _DIAGNOSTICS),
    "logged": lambda analysis: over_training(analysis, analysis.plotted),
    "alpha": alpha,
    "games_alpha": alpha_by_game,
    "profiles": profiles,
    "improvement": improvement,
    **{f"correlation_{name}": functools.partial(correlation, metric=name) for name in CORRELATED},
    **{f"games_{name}": functools.partial(by_game, metric=name) for name in ("return", *_HEADLINE)},
}


def _rho(value: float | np.ndarray) -> str:
    return f"rho = {value:.2f}" if np.isfinite(value) else "rho is undefined"


def _rows(names: list[str], titles: list[str]) -> tuple[Figure, list[Axes]]:
    """Panels side by side, with a row for each name."""
    height = 0.7 + len(names) * (0.12 + 0.15 * max(name.count("\n") + 1 for name in names))
    left = 0.03 + 0.0064 * max(len(line) for name in names for line in name.splitlines())
    figure, width = Figure((canvas.WIDTH_INCHES, height)), (1 - left) / len(titles)
    for column, heading in enumerate(titles):
        box = (left + column * width, 0.3 / height, width - 0.03, 1 - 0.6 / height)
        panel = figure.add_axes(box, title=heading, ylim=(len(names) - 0.4, -0.6))
        panel.set_yticks(range(len(names)), [""] * len(names) if column else names)
        panel.locator_params(axis="x", nbins=4)
        panel.xaxis.set_major_formatter(canvas.tick)
    return figure, figure.axes


def _legend(analysis: Analysis, shown: Collection[Group]) -> dict[str, Pen]:
    return {g.label: canvas.pen(index) for index, g in enumerate(analysis.groups) if g in shown}


def _marked(pen: Pen, values: np.ndarray) -> Pen:
    """Short curves show their points, since one point makes no line. Equal ones must not hide each other."""
    if np.isfinite(values).sum() > 12:
        return pen
    shape = "osD^v"[canvas.COLOURS.index(pen["color"]) % 5]
    return pen | {"marker": shape, "markersize": 6.5 if shape == "o" else 3.5, "fillstyle": "none"}


def _curve(panel: Axes, x: np.ndarray, curve: Aggregate, pen: Pen) -> None:
    value, low, high = curve.estimate
    panel.fill_between(x, low, high, color=pen["color"], alpha=0.2, linewidth=0)
    panel.plot(x, value, **_marked(pen, value))


def _interval(panel: Axes, row: int, estimate: Estimate, pen: Pen) -> None:
    value, low, high = estimate
    panel.plot([low, high], [row, row], color=pen["color"], alpha=0.45, lw=6, solid_capstyle="butt")
    panel.plot(value, row, "o", color=pen["color"], markersize=5)


def _from_zero(panel: Axes, metric: str) -> None:
    """Or else the rounding in a flat curve would fill the panel."""
    if metric not in ("return", "score"):
        low, high = min(panel.dataLim.y0, 0), max(panel.dataLim.y1, 0)
        panel.set_ylim(1.06 * low, 1.06 * high if high > low else 1)


def _single_runs(panel: Axes, group: Group, table: np.ndarray, pen: Pen) -> None:
    # Published curves have no run labels, so a line through them might join different runs.
    if len(table) > 1 and not group.runs[0].published_as:
        points = [np.column_stack([np.arange(len(row)), row])[np.isfinite(row)] for row in table]
        lines = LineCollection(points, colors=pen["color"], alpha=0.25, linewidths=0.6)
        panel.add_collection(lines)


def _sweeps(groups: Collection[Group]) -> dict[str, list[Group]]:
    """The sets of groups that differ in alpha alone. Several forms of penalty may share one baseline."""
    series: dict[str, list[Group]] = {}
    for group in groups:
        if group.alpha:
            baselines = [other for other in groups if other.is_baseline_of(group)]
            series.setdefault(group.series, baselines).append(group)
    return {name: members for name, members in series.items() if len(members) > 1}


def _against_alpha(
    analysis: Analysis, titles: list[str], values: list[dict[Group, Estimate]]
) -> Figure:
    """A panel for each title. Alphas are evenly spaced: they usually run over decades, and include 0."""
    sweeps = _sweeps(analysis.groups)
    legend = {name: canvas.pen(index) for index, name in enumerate(sweeps)}
    alphas = sorted({group.alpha or 0.0 for members in sweeps.values() for group in members})
    figure, axes = canvas.panels(titles, legend, "alpha", is_dense=len(titles) > 6)
    for panel, estimates in zip(axes, values, strict=True):
        for name, pen in legend.items():
            if known := [group for group in sweeps[name] if group in estimates]:
                x = [alphas.index(group.alpha or 0.0) for group in known]
                value, low, high = np.array([estimates[group] for group in known]).T
                panel.vlines(x, low, high, color=pen["color"], alpha=0.35, linewidth=4)
                panel.plot(x, value, marker="o", markersize=4, **pen)
        panel.set_xticks(range(len(alphas)), [f"{value:g}" for value in alphas])
        panel.set_xlim(-0.4, len(alphas) - 0.6)
    return figure
