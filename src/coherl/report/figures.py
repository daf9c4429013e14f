"""The report's figures. Each function returns None if the runs give it nothing to show."""

import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from coherl.drawing import canvas, layout
from coherl.drawing.canvas import Pen
from coherl.report import stats
from coherl.report.analysis import Aggregate, Analysis, with_values
from coherl.report.groups import Group
from coherl.report.run import MEASURES, PROBED, RETURNS
from coherl.report.stats import Estimate

TITLES = {
    "score": "Human-normalized score", "d_eff_fraction": "d_eff / N", "rank": "Rank",
    "d_eff_ridge_fraction": "Ridge d_eff / N", "rare_units": "Rare units", "leverage_p50": "Leverage, median",
    "leverage_p90": "Leverage, 90th percentile", "leverage_p99": "Leverage, 99th percentile",
    "heldout_td_loss": "Held-out TD loss", "seen_td_loss": "Seen TD loss", "heldout_gap": "Held-out less seen TD loss",
    "fit_approximation": "Approximation error", "fit_estimation": "Estimation error",
    "eval_overestimation": "Overestimation",
}  # fmt: skip
HEADLINE = MEASURES[:2]  # beside the return or the score
_MARKS = 5  # along a long curve
# With more games than this, single runs get this many points. All of them would double the time to draw.
_THINNED_ABOVE, _THINNED_TO = 20, 40


def all_of(analysis: Analysis) -> dict[str, Callable[[], Figure | None]]:
    """By the name of their file."""
    plan: dict[str, tuple[Any, ...]] = {
        "overview": (over_training, (analysis.performance, *HEADLINE)),
        "final": (final,),
        "diagnostics": (over_training, [name for name in PROBED if name not in HEADLINE]),
        "logged": (over_training, analysis.plotted),
        "alpha": (alpha,),
        "games_alpha": (alpha_by_game,),
        "profiles": (profiles,),
        "improvement": (improvement,),
    }
    for x, y in analysis.correlations:
        words = x if y == analysis.outcome else f"{x}_{y}"
        name = "correlation_" + re.sub(r"[^a-z0-9]", "_", words.lower())[:100]
        plan[f"{name}_{len(plan)}" if name in plan else name] = correlation, x, y
    for metric in (analysis.outcome, *HEADLINE, "d_eff_fraction", "rank"):
        plan[f"games_{metric}"] = by_game, metric
    return {name: functools.partial(draw, analysis, *rest) for name, (draw, *rest) in plan.items()}


def title(analysis: Analysis, metric: str) -> str:
    if metric == "score" and analysis.scale.is_relative:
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
    with layout.panels(
        [title(analysis, metric) for metric in shown], legend, "Iteration"
    ) as figure:
        for metric, panel in zip(shown, figure.axes, strict=True):
            for group, iqm in analysis.curves[metric].items():
                if len(analysis.games) == 1:
                    _single_runs(panel, analysis, {group: analysis.run_curves[metric][group]})
                _curve(panel, analysis, group, np.arange(group.iterations), iqm)
            _from_zero(panel, metric)
    return figure


def final(analysis: Analysis) -> Figure | None:
    shown = [metric for metric in (analysis.performance, *HEADLINE) if analysis.final_iqms[metric]]
    if len(analysis.groups) == 1 or not shown:
        return None
    names = [group.label for group in analysis.groups]
    with layout.rows(names, [title(analysis, metric) for metric in shown]) as figure:
        for metric, panel in zip(shown, figure.axes, strict=True):
            for group, iqm in analysis.final_iqms[metric].items():
                _interval(panel, analysis.groups.index(group), iqm.estimate, _pen(analysis, group))
            if metric != analysis.performance:  # or else rounding would pass for a difference
                panel.set_xlim(0, 1.1 * panel.dataLim.x1 or 1)
    return figure


def by_game(analysis: Analysis, metric: str) -> Figure | None:
    tables = with_values(analysis.run_curves[metric])
    if len(analysis.games) == 1 or not tables:
        return None
    legend, y_label = _legend(analysis, tables), title(analysis, metric)
    with layout.panels(analysis.games, legend, "Iteration", y_label) as figure:
        for game, panel in zip(analysis.games, figure.axes, strict=True):
            own = {g: table[g.games == game] for g, table in tables.items() if game in g.games}
            _single_runs(panel, analysis, own)
            for group, table in own.items():
                mean = np.ma.masked_invalid(table).mean(axis=0).filled(np.nan)
                panel.plot(mean, **_marked(analysis, group, mean, marks=2))
            _from_zero(panel, metric)
    return figure


def alpha(analysis: Analysis) -> Figure | None:
    # The penalty acts on leverages, so the rank gets no panel.
    metrics = (analysis.performance, *(name for name in MEASURES if name != "rank"))
    shown = [metric for metric in metrics[:3] if _sweeps(analysis.final_iqms[metric])]
    if not shown:
        return None
    iqms = [{g: iqm.estimate for g, iqm in analysis.final_iqms[m].items()} for m in shown]
    return _against_alpha(analysis, shown, iqms)


def alpha_by_game(analysis: Analysis) -> Figure | None:
    finals = with_values(analysis.finals[analysis.outcome])
    if len(analysis.games) == 1 or not _sweeps(finals):
        return None
    spans = []
    for game in analysis.games:
        runs = {g: x[(g.games == game) & np.isfinite(x)] for g, x in finals.items()}
        spans.append({g: Estimate(x.mean(), x.min(), x.max()) for g, x in runs.items() if len(x)})
    return _against_alpha(analysis, [analysis.outcome] * len(spans), spans, are_games=True)


def profiles(analysis: Analysis) -> Figure | None:
    if not analysis.has_seeds or not analysis.profiles:  # one run's profile is a bare step
        return None
    legend, score = _legend(analysis, analysis.profiles), f"{title(analysis, 'score')} τ"
    with layout.panels(["Share of runs above τ"], legend, score) as figure:
        for group, profile in analysis.profiles.items():
            _curve(figure.axes[0], analysis, group, analysis.thresholds, profile)
        figure.axes[0].set_ylim(-0.03, 1.03)
    return figure


def improvement(analysis: Analysis) -> Figure | None:
    pairs = analysis.improvements
    if not analysis.has_seeds or not pairs:
        return None
    names, x_label = [f"{x.label}\nover {y.label}" for x, y in pairs], "Probability of improvement"
    if len(others := {y.label for _, y in pairs}) == 1:
        names, x_label = [x.label for x, _ in pairs], f"{x_label} over {others.pop()}"
    with layout.rows(names, [x_label]) as figure:
        (panel,) = figure.axes
        for row, ((x, _), chance) in enumerate(pairs.items()):
            _interval(panel, row, chance.estimate, _pen(analysis, x))
        panel.axvline(0.5, **canvas.GUIDE)
        panel.set_xlim(-0.03, 1.03)
    return figure


def correlation(analysis: Analysis, x_name: str, y_name: str) -> Figure | None:
    found = analysis.correlations[x_name, y_name]
    if len(found.games) < stats.MIN_CORRELATED_RUNS:
        return None
    x_title, y_title = title(analysis, x_name), title(analysis, y_name)
    within = _rho(found.within_games.value)
    # For each panel, its x label, its y label and its dots [2, runs].
    views = [(f"{x_title}\n{within}", y_title, np.array([found.x, found.y]))]
    if len(found.by_game) > 1:
        ranks, rng = views[0][2], np.random.default_rng(0)
        for rows in (found.games == game for game in found.by_game):
            # Within a rank's own width, or games would hide each other.
            spread = rng.uniform(0.1, 0.9, (2, rows.sum()))
            ranks[:, rows] = 100 * (stats.ranks(ranks[:, rows].T).T - spread) / rows.sum()
        views = [(f"{x_title}, percentile\n{within} in games", f"{y_title}, percentile", ranks)]
        if np.isfinite(found.pooled_y).any():
            y_title = title(analysis, "score") if y_name == "return" else y_title
            dots = np.array([found.x, found.pooled_y])
            views.append((f"{x_title}\n{_rho(found.pooled)} pooled", y_title, dots))
    x_labels, y_labels, points = zip(*views, strict=True)
    groups = {index: analysis.groups[index] for index in np.unique(found.groups)}
    legend: dict[str, Pen] = {
        g.label: _pen(analysis, g) | {"linestyle": ""} for g in groups.values()
    }
    scale = float(np.clip(np.sqrt(150 / len(found.games)), 0.6, 1.1))
    with layout.panels(y_labels, legend, x_labels) as figure:
        for panel, dots in zip(figure.axes, points, strict=True):
            for index, group in groups.items():
                (line,) = panel.plot(*dots[:, found.groups == index], **legend[group.label])
                line.set_markersize(scale * line.get_markersize())
            if np.ptp(dots[0]) < 1e-6 * np.abs(dots[0]).max():  # as where d_eff / N is saturated
                panel.set_xlim(*sorted([0, 1.1 * dots[0, 0]]))
        if len(views) > 1 and y_name == "return" and np.nanmax(np.abs(found.pooled_y)) > 10:
            figure.axes[1].set_yscale("symlog", linthresh=1)
    return figure


def _rho(value: float | np.ndarray) -> str:
    return f"rho = {value:.2f}" if np.isfinite(value) else "no rho"


def _pen(analysis: Analysis, group: Group) -> Pen:
    """The same in every figure."""
    return canvas.pen(analysis.groups.index(group))


def _legend(analysis: Analysis, shown: Collection[Group]) -> dict[str, Pen]:
    return {group.label: _pen(analysis, group) for group in analysis.groups if group in shown}


def _marked(analysis: Analysis, group: Group, values: np.ndarray, marks: int = _MARKS) -> Pen:
    """Short curves show every point, since one makes no line. On long ones, the groups' marks take turns."""
    known = np.flatnonzero(np.isfinite(values))
    if len(known) > 2 * marks:
        turn = (analysis.groups.index(group) + 0.5) / len(analysis.groups)
        known = known[((np.arange(marks) + turn) / marks * len(known)).astype(int)]
    return _pen(analysis, group) | {"markevery": known.tolist()}


def _curve(panel: Axes, analysis: Analysis, group: Group, x: np.ndarray, curve: Aggregate) -> None:
    value, low, high = curve.estimate
    pen = _marked(analysis, group, value)
    panel.fill_between(x, low, high, color=pen["color"], alpha=0.16, linewidth=0)
    panel.plot(x, value, **pen)


def _interval(panel: Axes, row: int, estimate: Estimate, pen: Pen) -> None:
    value, low, high = estimate
    panel.plot([low, high], [row, row], color=pen["color"], alpha=0.35, lw=6, solid_capstyle="butt")
    panel.plot(value, row, **pen)


def _from_zero(panel: Axes, metric: str) -> None:
    """Or else the rounding in a flat curve would fill the panel."""
    if metric not in ("return", "score"):
        low, high = min(panel.dataLim.y0, 0), max(panel.dataLim.y1, 0)
        panel.set_ylim(1.06 * low, 1.06 * high if high > low else 1)


def _single_runs(panel: Axes, analysis: Analysis, tables: dict[Group, np.ndarray]) -> None:
    """A faint line for each row of each group's [runs, iterations]."""
    points, colours = [], []
    for group, table in tables.items():
        # Published curves have no run labels, so a line through them might join different runs.
        if len(table) > 1 and not group.runs[0].published_as:
            for y in table:
                x = np.flatnonzero(np.isfinite(y))
                if len(analysis.games) > _THINNED_ABOVE and len(x) > _THINNED_TO:
                    x = x[np.linspace(0, len(x) - 1, _THINNED_TO, dtype=int)]
                points.append(np.column_stack([x, y[x]]))
            colours += [_pen(analysis, group)["color"]] * len(table)
    if points:
        panel.add_collection(LineCollection(points, colors=colours, alpha=0.2, linewidths=0.5))


def _sweeps(groups: Collection[Group]) -> dict[str, list[Group]]:
    """The sets of groups that differ in alpha alone. Several forms of penalty may share one baseline."""
    series: dict[str, list[Group]] = {}
    for group in sorted(groups, key=lambda group: group.alpha or 0):
        if group.alpha:
            baselines = [other for other in groups if other.is_baseline_of(group)]
            series.setdefault(group.series, baselines).append(group)
    return {name: members for name, members in series.items() if len(members) > 1}


def _against_alpha(
    analysis: Analysis,
    metrics: list[str],
    values: list[dict[Group, Estimate]],
    *,
    are_games: bool = False,
) -> Figure:
    """A panel for each of `values`. Alphas are evenly spaced: they usually run over decades, and include 0."""
    sweeps, legend = {}, {}
    for name, members in _sweeps(analysis.groups).items():
        # A line has the pen of its first penalty and, if it has no other, the user's name for that.
        first, *others = [group for group in members if group.alpha]
        name = first.label if not others and first.own_label not in ("", first.label) else name
        sweeps[name], legend[name] = members, _pen(analysis, first)
    legend = dict(
        sorted(legend.items(), key=lambda item: analysis.groups.index(sweeps[item[0]][-1]))
    )
    alphas = sorted({group.alpha or 0.0 for members in sweeps.values() for group in members})
    titles = [title(analysis, metric) for metric in metrics]
    names, y_label = (analysis.games, titles[0]) if are_games else (titles, None)
    with layout.panels(names, legend, "alpha", y_label, [f"{x:g}" for x in alphas]) as figure:
        for panel, metric, estimates in zip(figure.axes, metrics, values, strict=True):
            for name, pen in legend.items():
                if known := [group for group in sweeps[name] if group in estimates]:
                    x = [alphas.index(group.alpha or 0.0) for group in known]
                    value, low, high = np.array([estimates[group] for group in known]).T
                    panel.vlines(x, low, high, color=pen["color"], alpha=0.3, linewidth=3)
                    panel.plot(x, value, **pen)
            panel.set_xlim(-0.5, len(alphas) - 0.5)
            _from_zero(panel, metric)
    return figure
