"""Every number in the report. The figures, the page and the CSV files only show them."""

import functools
import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from coherl.errors import require, suggest
from coherl.report import parallel, scores, stats, tidy
from coherl.report.groups import Group
from coherl.report.run import MEASURES, PROBED, LoggedRun
from coherl.report.scores import Scale
from coherl.report.stats import Estimate
from coherl.runs import logged

METRICS = ("return", "score", *PROBED)
HELD_OUT = "heldout_td_loss"  # stands in for the return where no run has one
# Unless others are asked for. The values of users' parts and measures follow them.
PLOTTED = (
    "td_loss", "mean_q", "srank", "dormant_fraction", HELD_OUT, "seen_td_loss", "heldout_gap", "fit_approximation",
    "fit_estimation", "eval_overestimation",
)  # fmt: skip
ALL_PAIRS_UP_TO = 5  # groups; more are each compared with their baseline
MAX_PLOTTED = 30  # panels in the figure of logged values


@dataclass(frozen=True)
class Aggregate:
    games: set[str]
    estimate: Estimate


@dataclass(frozen=True)
class Correlation:
    """Of two final values. The arrays hold a value for each run that has both."""

    x: np.ndarray
    y: np.ndarray
    pooled_y: (
        np.ndarray
    )  # the score if y is the return, since games have their own units; or else y
    games: np.ndarray
    groups: np.ndarray  # indices into Analysis.groups
    within_games: Estimate
    by_game: dict[str, Estimate]
    pooled: float  # of x and pooled_y, over all games at once


@dataclass(frozen=True)
class Analysis:
    groups: list[Group]
    games: list[str]
    window: range  # the iterations whose mean is a run's final value
    scale: Scale
    outcome: str  # what runs are judged by: "return" or HELD_OUT
    run_curves: dict[str, dict[Group, np.ndarray]]  # by metric, [runs, iterations]
    # By metric, a value per run; NaN if the run lacks it.
    finals: dict[str, dict[Group, np.ndarray]]
    curves: dict[str, dict[Group, Aggregate]]  # by metric, the IQM at each iteration
    final_iqms: dict[str, dict[Group, Aggregate]]
    game_means: dict[str, dict[Group, Estimate]]  # by game, of the final outcome
    thresholds: np.ndarray
    profiles: dict[Group, Aggregate]
    improvements: dict[tuple[Group, Group], Aggregate]  # of the first group over the second
    correlations: dict[tuple[str, str], Correlation]  # by the names of x and y
    plotted: list[str]  # the logged values that have a panel each
    unplotted: list[str]  # those for which there was no room

    @property
    def runs(self) -> list[LoggedRun]:
        return [run for group in self.groups for run in group.runs]

    @property
    def has_seeds(self) -> bool:
        return len(self.runs) > len(self.groups)

    @property
    def performance(self) -> str:
        """The metric that stands for performance: returns of different games cannot be pooled as they are."""
        return "score" if self.outcome == "return" and len(self.games) > 1 else self.outcome


def with_values(tables: dict[Group, np.ndarray]) -> dict[Group, np.ndarray]:
    return {group: table for group, table in tables.items() if np.isfinite(table).any()}


def analyse(
    groups: list[Group],
    iteration: int | None = None,
    last: int = 1,
    *,
    baseline: str | None = None,
    to_plot: Sequence[str] | None = None,
    to_correlate: Sequence[tuple[str, str]] = (),
) -> Analysis:
    """The arguments are the flags of `coherl report`."""
    games = sorted({run.game for group in groups for run in group.runs})
    window = _window(groups, iteration, last)
    scale = scores.scale(groups, baseline)
    rows = tidy.table(groups, scale)
    has_curve = {"iteration", *(name for g in groups for run in g.runs for name in run.curves)}
    has_curve |= {name for name in ("return", "score") if rows[name].notna().any()}
    named = [name for pair in to_correlate for name in pair]
    for name in (*(to_plot or ()), *named):
        hint = suggest(name, has_curve) or " The names are those in a run's metrics.jsonl."
        require(name in has_curve, f"No run has logged a number named {name}.{hint}")
    outcome = HELD_OUT if HELD_OUT in has_curve and "return" not in has_curve else "return"
    shown = _to_plot(to_plot, has_curve)
    metrics = dict.fromkeys([*METRICS, outcome, *shown[:MAX_PLOTTED], *named])
    tables = {metric: tidy.curves(rows, groups, metric) for metric in metrics}
    finals = {metric: {g: _final(tables[metric][g], window) for g in groups} for metric in metrics}
    pooled = [m for m in metrics if m != "return" or len(games) == 1 or m in shown]

    scored = _comparable(finals["score"])
    everyone = np.concatenate([values for values, _ in scored.values()] or [np.zeros(1)])
    # A few games score dozens of times the human's, and would squeeze the rest into a corner.
    top = min(everyone.max(), max(np.quantile(everyone, 0.95), 2.0))
    margin = 0.05 * (top - min(everyone.min(), 0)) or 0.05
    thresholds = np.linspace(max(min(everyone.min() - margin, 0), -1), max(top + margin, 0), 101)
    pairs = dict.fromkeys([*((measure, outcome) for measure in MEASURES), *to_correlate])
    correlations = {pair: _correlation(groups, finals, *pair) for pair in pairs}
    for x, y in to_correlate:
        lack = f"No run has both {x} and {y} at iteration {window[-1]}."
        require(len(correlations[x, y].games), f"{lack} Change --correlate or --iteration.")
    num_runs = sum(len(group.runs) for group in groups)
    # Higher is better.
    merits = {g: x if outcome == "return" else -x for g, x in finals[outcome].items()}
    return Analysis(
        groups,
        games,
        window,
        scale,
        outcome,
        tables,
        finals,
        curves=_iqms({metric: tables[metric] for metric in pooled}, num_runs),
        final_iqms=_iqms({metric: finals[metric] for metric in pooled}),
        game_means={game: _means(finals[outcome], game) for game in games},
        thresholds=thresholds,
        profiles={
            g: Aggregate(set(on), stats.profile(x, on, thresholds)) for g, (x, on) in scored.items()
        },
        improvements=_improvements(merits, scale.baselines, is_named=bool(baseline)),
        correlations={name: each for name, each in correlations.items() if len(each.games)},
        plotted=shown[:MAX_PLOTTED],
        unplotted=shown[MAX_PLOTTED:],
    )


def _to_plot(wanted: Sequence[str] | None, names: set[str]) -> list[str]:
    if wanted is None:
        wanted = (*PLOTTED, *sorted(filter(logged.is_of_a_part, names)))
    return [name for name in dict.fromkeys(wanted) if name in names and name != "iteration"]


def _window(groups: list[Group], iteration: int | None, last: int) -> range:
    """All groups are compared after equally many iterations: the most that half the runs of each have done."""
    started = ([run.iterations for run in group.runs if run.iterations] for group in groups)
    lengths = list(filter(None, started))
    require(lengths, "No run has finished an iteration yet. Run the report again once one has.")
    longest = max(map(max, lengths))
    stop = min(map(statistics.median_high, lengths)) if iteration is None else iteration + 1
    require(stop <= longest, f"No run reached --iteration {iteration}. The last is {longest - 1}.")
    require(last <= stop, f"--last {last} is more than the {stop} iterations that are compared.")
    return range(stop - last, stop)


def _final(table: np.ndarray, window: range) -> np.ndarray:
    if table.shape[1] < window.stop:
        return np.full(len(table), np.nan)
    return table[:, window].mean(axis=1)


def _comparable(tables: dict[Group, np.ndarray]) -> dict[Group, tuple[np.ndarray, np.ndarray]]:
    """Each group's rows and their games, on the games that all groups have; if there are none, on its own."""
    games = {group: group.games for group in with_values(tables)}
    present = {g: np.isfinite(tables[g]).reshape(len(g.runs), -1).any(axis=1) for g in games}
    shared = set.intersection(*[set(games[g][present[g]]) for g in games] or [set()])
    if shared:
        present = {g: rows & np.isin(games[g], list(shared)) for g, rows in present.items()}
    return {group: (tables[group][rows], games[group][rows]) for group, rows in present.items()}


def _iqms(
    tables: dict[str, dict[Group, np.ndarray]], num_runs: int = 0
) -> dict[str, dict[Group, Aggregate]]:
    """By metric. Of [runs, iterations], an estimate per iteration; of [runs], a single one."""
    cells = [(m, g, *rows) for m in tables for g, rows in _comparable(tables[m]).items()]
    jobs = [functools.partial(stats.iqm, x.reshape(len(x), -1), games) for *_, x, games in cells]
    found: dict[str, dict[Group, Aggregate]] = {metric: {} for metric in tables}
    for parts, (metric, group, x, games) in zip(
        parallel.results_of(jobs, num_runs), cells, strict=True
    ):
        estimate = Estimate(*(part.reshape(x.shape[1:]) for part in parts))
        found[metric][group] = Aggregate(set(games), estimate)
    return found


def _means(finals: dict[Group, np.ndarray], game: str) -> dict[Group, Estimate]:
    runs = {group: x[(group.games == game) & np.isfinite(x)] for group, x in finals.items()}
    return {group: stats.mean(x) for group, x in runs.items() if len(x)}


def _improvements(
    returns: dict[Group, np.ndarray], baselines: list[Group], *, is_named: bool
) -> dict[tuple[Group, Group], Aggregate]:
    """Only the order of returns within a game counts, so games without human scores take part."""
    groups = list(with_values(returns))
    # The baseline of all, if there is one.
    common = [group for group in baselines if len(baselines) == 1 and group in groups]
    if is_named:
        pairs = [(x, y) for y in common for x in groups]
    elif len(groups) > ALL_PAIRS_UP_TO:
        own = {x: [y for y in groups if y.is_baseline_of(x)] for x in groups}
        pairs = [(x, y) for x in groups for y in own[x][:1] or common]
    else:
        in_order = sorted(groups, key=lambda group: group not in common)
        pairs = [(x, y) for y, x in itertools.combinations(in_order, 2)]
    found = {}
    for x, y in [(x, y) for x, y in pairs if x is not y]:
        ours, theirs = _comparable({x: returns[x], y: returns[y]}).values()
        if (games := set(ours[1])) == set(theirs[1]):
            found[x, y] = Aggregate(games, stats.improvement(*ours, *theirs))
    return found


def _correlation(
    groups: list[Group], finals: dict[str, dict[Group, np.ndarray]], x_name: str, y_name: str
) -> Correlation:
    names = x_name, y_name, "score" if y_name == "return" else y_name
    values = np.array([np.concatenate(list(finals[name].values())) for name in names])
    both = np.isfinite(values[:2]).all(axis=0)
    x, y, pooled_y = values[:, both]
    games = np.concatenate([group.games for group in groups])[both]
    indices = np.repeat(np.arange(len(groups)), [len(group.runs) for group in groups])[both]
    within, by_game = stats.correlation_within_games(x, y, games, indices)
    pooled = float(stats.spearman(x[np.isfinite(pooled_y)], pooled_y[np.isfinite(pooled_y)]))
    return Correlation(x, y, pooled_y, games, indices, within, by_game, pooled)
