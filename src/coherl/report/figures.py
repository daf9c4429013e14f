"""The report's figures. Each function returns None if the runs give it nothing to show."""

import functools
import textwrap
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from scipy.stats import rankdata

from coherl.drawing import canvas
from coherl.drawing.canvas import Pen
from coherl.report import stats
from coherl.report.analysis import CORRELATED, Analysis, Correlation, with_values
from coherl.report.groups import Group
from coherl.report.run import RETURNS
from coherl.report.stats import Estimate

TITLES = {
    "score": "Human-normalized score", "d_eff_fraction": "Effective dimension, d_eff / N", "rank": "Rank",
    "d_eff_ridge_fraction": "Ridge d_eff / N", "rare_units": "Rare units", "leverage_p50": "Leverage, median",
    "leverage_p90": "Leverage, 90th percentile", "leverage_p99": "Leverage, 99th percentile",
}  # fmt: skip
# As written in mid-sentence.
NAMES = {"d_eff_fraction": "d_eff / N", "d_eff_ridge_fraction": "ridge d_eff / N", "rank": "rank"}
_QUANTILES = ("leverage_p50", "leverage_p90", "leverage_p99")
_MARKED_POINTS = 12  # shorter curves show their points, since one point makes no line


def title(analysis: Analysis, metric: str) -> str:
    if metric == "score" and analysis.scale.reference:
        return "Baseline-normalized score"
    if metric != "return":
        return TITLES.get(metric, metric)
    kinds = {RETURNS[group.returns] for group in analysis.groups}
    return kinds.pop().capitalize() if len(kinds) == 1 else "Return"


def overview(analysis: Analysis) -> Figure | None:
    return _over_training(analysis, analysis.headline)


def final(analysis: Analysis) -> Figure | None:
    shown = [metric for metric in analysis.headline if analysis.final_iqms[metric]]
    if len(analysis.groups) == 1 or not shown:
        return None
    names = [textwrap.fill(group.label, 50) for group in analysis.groups]
    figure, axes = _rows(names, [title(analysis, metric) for metric in shown])
    for metric, panel in zip(shown, axes, strict=True):
        for group, iqm in analysis.final_iqms[metric].items():
            _interval(panel, analysis.groups.index(group), iqm.estimate, _pen(analysis, group))
        panel.locator_params(axis="x", nbins=4)
        panel.xaxis.set_major_formatter(canvas.tick)
        # From zero, or else rounding would pass for a difference.
        if metric != analysis.performance:
            panel.set_xlim(0, 1.06 * panel.dataLim.x1 or 1)
    return figure


def diagnostics(analysis: Analysis) -> Figure | None:
    return _over_training(analysis, (*_QUANTILES, "d_eff_ridge_fraction", "rare_units"))


def logged(analysis: Analysis) -> Figure | None:
    return _over_training(analysis, analysis.plotted)


def by_game(analysis: Analysis, metric: str) -> Figure | None:
    tables = with_values(analysis.run_curves[metric])
    if len(analysis.games) == 1 or not tables:
        return None
    figure, axes = _game_panels(analysis.games, _legend(analysis, tables), "Iteration")
    for group, table in tables.items():
        games, pen = group.games, _pen(analysis, group)
        for game, panel in zip(analysis.games, axes, strict=True):
            if game in games:
                runs = table[games == game]
                _single_runs(panel, group, runs, pen)
                _line(panel, np.ma.masked_invalid(runs).mean(axis=0).filled(np.nan), pen, 1.2)
    for panel in axes:
        _from_zero(panel, metric)
    return figure


def alpha(analysis: Analysis) -> Figure | None:
    metrics = (analysis.performance, "d_eff_fraction", "d_eff_ridge_fraction")
    shown = [metric for metric in metrics if _sweeps(analysis.final_iqms[metric])]
    if not shown:
        return None
    sweeps = _sweeps(analysis.groups)
    figure, axes = canvas.panels(
        [title(analysis, metric) for metric in shown], _sweep_legend(sweeps), "alpha"
    )
    for metric, panel in zip(shown, axes, strict=True):
        _against_alpha(
            panel,
            sweeps,
            {group: iqm.estimate for group, iqm in analysis.final_iqms[metric].items()},
        )
        _from_zero(panel, metric)
    return figure


def alpha_by_game(analysis: Analysis) -> Figure | None:
    finals = with_values(analysis.finals["return"])
    if len(analysis.games) == 1 or not _sweeps(finals):
        return None
    sweeps = _sweeps(analysis.groups)
    figure, axes = _game_panels(analysis.games, _sweep_legend(sweeps), "alpha")
    for game, panel in zip(analysis.games, axes, strict=True):
        runs = {
            group: values[(group.games == game) & np.isfinite(values)]
            for group, values in finals.items()
        }
        spans = {
            g: Estimate(values.mean(), values.min(), values.max())
            for g, values in runs.items()
            if len(values)
        }
        _against_alpha(panel, sweeps, spans)
    return figure


def profiles(analysis: Analysis) -> Figure | None:
    # One run's profile is a bare step.
    if len(analysis.runs) == len(analysis.groups) or not analysis.profiles:
        return None
    legend = _legend(analysis, analysis.profiles)
    figure, (panel,) = canvas.panels(
        ["Share of runs that score above τ"],
        legend,
        f"{title(analysis, 'score')} τ",
        columns=1,
        row_inches=3.2,
    )
    for group, profile in analysis.profiles.items():
        _band(panel, analysis.thresholds, profile.estimate, _pen(analysis, group))
        panel.plot(analysis.thresholds, profile.estimate.value, **_pen(analysis, group))
    panel.set_ylim(-0.02, 1.02)
    return figure


def improvement(analysis: Analysis) -> Figure | None:
    if len(analysis.runs) == len(analysis.groups) or not analysis.improvements:
        return None
    pairs = analysis.improvements
    between = "\n" if max(len(x.label + y.label) for x, y in pairs) > 50 else "  "
    names = [
        f"{textwrap.fill(x.label, 70)}{between}over  {textwrap.fill(y.label, 70)}" for x, y in pairs
    ]
    figure, (panel,) = _rows(names, ["Probability of improvement"])
    for row, ((x, _), chance) in enumerate(pairs.items()):
        _interval(panel, row, chance.estimate, _pen(analysis, x))
    panel.axvline(0.5, **canvas.GUIDE)
    panel.set_xlim(-0.02, 1.02)
    return figure


def correlation(analysis: Analysis, metric: str) -> Figure | None:
    found = analysis.correlations.get(metric)
    if found is None or len(found.games) < stats.MIN_CORRELATED_RUNS:
        return None
    legend = _legend(analysis, [analysis.groups[index] for index in np.unique(found.groups)])
    legend = {label: pen | {"linestyle": "", "marker": "o"} for label, pen in legend.items()}
    colours = np.array([canvas.pen(index)["color"] for index in found.groups])
    size = float(np.clip(2500 / len(colours), 6, 30))
    dots = functools.partial(Axes.scatter, c=colours, s=size, alpha=0.7, linewidths=0)
    if len(found.by_game) == 1:
        heading = f"{title(analysis, 'return')}: {_rho(found.within_games.value)}"
        figure, (panel,) = canvas.panels(
            [heading], legend, TITLES[metric], columns=1, row_inches=3.2
        )
        dots(panel, found.dimensions, found.returns)
        panel.ticklabel_format(axis="x", useOffset=False)
        return figure

    headings = [
        f"Return's percentile in its game: {_rho(found.within_games.value)}",
        "Number of games",
    ]
    if np.isfinite(found.scores).any():
        headings.append(f"Score, all games pooled: {_rho(found.pooled)}")
    figure, (within, spread, *pooled) = canvas.panels(
        headings, legend, TITLES[metric], row_inches=3.2
    )
    _ranks_within_games(within, found, dots)
    within.set_xlabel(f"Percentile of {NAMES[metric]} in its game")
    rhos = [rho.value for rho in found.by_game.values() if np.isfinite(rho.value)]
    spread.hist(rhos, bins=20, range=(-1, 1), color="#8a97a5", rwidth=0.9)
    spread.axvline(0, **canvas.GUIDE)
    spread.set_xlabel("One game's rank correlation")
    spread.locator_params(axis="y", integer=True)
    for panel in pooled:
        dots(panel, found.dimensions, found.scores)
        if np.nanmax(np.abs(found.scores)) > 10:
            panel.set_yscale("symlog", linthresh=1)
            panel.yaxis.set_major_formatter(canvas.tick)
    return figure


# By the name of their file.
ALL: dict[str, Callable[[Analysis], Figure | None]] = {
    "overview": overview,
    "final": final,
    "diagnostics": diagnostics,
    "logged": logged,
    "alpha": alpha,
    "games_alpha": alpha_by_game,
    "profiles": profiles,
    "improvement": improvement,
    **{f"correlation_{name}": functools.partial(correlation, metric=name) for name in CORRELATED},
    **{
        f"games_{name}": functools.partial(by_game, metric=name)
        for name in ("return", "d_eff_fraction", "rank")
    },
}


def _rho(value: float | np.ndarray) -> str:
    return f"rho = {value:.2f}" if np.isfinite(value) else "rho is undefined"


def _ranks_within_games(panel: Axes, found: Correlation, dots: Callable[..., object]) -> None:
    ranks, rng = np.empty((2, len(found.games))), np.random.default_rng(0)
    for game in found.by_game:
        rows = found.games == game
        # Within a rank's own width, or games would hide each other.
        spread = rng.uniform(0.1, 0.9, (2, rows.sum()))
        whole = rankdata([found.dimensions[rows], found.returns[rows]], axis=1)
        ranks[:, rows] = (whole - spread) / rows.sum()
    dots(panel, *100 * ranks)
    panel.set(xlim=(0, 100), ylim=(0, 100))


def _over_training(analysis: Analysis, metrics: Sequence[str]) -> Figure | None:
    shown = [metric for metric in metrics if analysis.curves[metric]]
    if not shown:
        return None
    legend = _legend(analysis, {group for metric in shown for group in analysis.curves[metric]})
    figure, axes = canvas.panels([title(analysis, metric) for metric in shown], legend, "Iteration")
    for metric, panel in zip(shown, axes, strict=True):
        for group, iqm in analysis.curves[metric].items():
            if len(analysis.games) == 1:
                _single_runs(
                    panel, group, analysis.run_curves[metric][group], _pen(analysis, group)
                )
            _band(panel, np.arange(group.iterations), iqm.estimate, _pen(analysis, group))
            _line(panel, iqm.estimate.value, _pen(analysis, group))
        _from_zero(panel, metric)
    return figure


def _rows(names: list[str], titles: list[str]) -> tuple[Figure, list[Axes]]:
    """Panels side by side, with a row for each name."""
    height = 0.7 + len(names) * (0.12 + 0.15 * max(name.count("\n") + 1 for name in names))
    left = 0.03 + 0.0064 * max(len(line) for name in names for line in name.splitlines())
    figure, width = Figure((canvas.WIDTH_INCHES, height)), (1 - left) / len(titles)
    for column, heading in enumerate(titles):
        box = (left + column * width, 0.3 / height, width - 0.03, 1 - 0.6 / height)
        panel = figure.add_axes(box, title=heading, ylim=(len(names) - 0.4, -0.6))
        panel.set_yticks(range(len(names)), [""] * len(names) if column else names)
    return figure, figure.axes


def _game_panels(
    games: list[str], legend: dict[str, Pen], x_label: str
) -> tuple[Figure, list[Axes]]:
    if len(games) <= 6:
        return canvas.panels(games, legend, x_label)
    return canvas.panels(games, legend, x_label, columns=5, row_inches=1.7)


def _pen(analysis: Analysis, group: Group) -> Pen:
    return canvas.pen(analysis.groups.index(group))


def _legend(analysis: Analysis, groups: Iterable[Group]) -> dict[str, Pen]:
    return {
        group.label: _pen(analysis, group) for group in sorted(groups, key=analysis.groups.index)
    }


def _line(panel: Axes, values: np.ndarray, pen: Pen, width: float = 1.6) -> None:
    marker = canvas.marker(pen) if np.isfinite(values).sum() <= _MARKED_POINTS else {}
    panel.plot(values, linewidth=width, **marker, **pen)


def _interval(panel: Axes, row: int, estimate: Estimate, pen: Pen) -> None:
    value, low, high = estimate
    panel.plot(
        [low, high], [row, row], color=pen["color"], alpha=0.45, linewidth=6, solid_capstyle="butt"
    )
    panel.plot(value, row, "o", color=pen["color"], markersize=5)


def _from_zero(panel: Axes, metric: str) -> None:
    """Or else the rounding in a flat curve would fill the panel."""
    if metric not in ("return", "score"):
        low, high = min(panel.dataLim.y0, 0), max(panel.dataLim.y1, 0)
        panel.set_ylim(1.06 * low, 1.06 * high if high > low else 1)


def _band(panel: Axes, x: np.ndarray, estimate: Estimate, pen: Pen) -> None:
    panel.fill_between(x, estimate.low, estimate.high, color=pen["color"], alpha=0.2, linewidth=0)


def _single_runs(panel: Axes, group: Group, table: np.ndarray, pen: Pen) -> None:
    # Published curves have no run labels, so a line through them might join different runs.
    if len(table) > 1 and not group.runs[0].published_as:
        points = [np.column_stack([np.arange(len(row)), row])[np.isfinite(row)] for row in table]
        panel.add_collection(
            LineCollection(points, colors=pen["color"], alpha=0.25, linewidths=0.6)
        )


def _sweeps(groups: Collection[Group]) -> dict[str, list[Group]]:
    """The sets of groups that differ in alpha alone. Several forms of penalty may share one baseline."""
    series: dict[str, list[Group]] = {}
    for group in groups:
        if group.alpha:
            series.setdefault(
                group.series, [other for other in groups if other.is_baseline_of(group)]
            ).append(group)
    return {name: members for name, members in series.items() if len(members) > 1}


def _sweep_legend(sweeps: dict[str, list[Group]]) -> dict[str, Pen]:
    return {name: canvas.pen(index) for index, name in enumerate(sweeps)}


def _against_alpha(
    panel: Axes, sweeps: dict[str, list[Group]], estimates: dict[Group, Estimate]
) -> None:
    """Alphas are evenly spaced: they usually run over decades, and include 0."""
    alphas = sorted({group.alpha or 0.0 for members in sweeps.values() for group in members})
    for members, pen in zip(sweeps.values(), _sweep_legend(sweeps).values(), strict=True):
        if known := [group for group in members if group in estimates]:
            x = [alphas.index(group.alpha or 0.0) for group in known]
            value, low, high = np.array([estimates[group] for group in known]).T
            panel.vlines(x, low, high, color=pen["color"], alpha=0.35, linewidth=4)
            panel.plot(x, value, marker="o", markersize=4, **pen)
    panel.set_xticks(range(len(alphas)), [f"{value:g}" for value in alphas])
    panel.set_xlim(-0.4, len(alphas) - 0.6)
