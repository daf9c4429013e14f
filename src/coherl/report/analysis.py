"""Every number in the report. The figures, the page and the CSV files only show them."""

import itertools
import statistics
from dataclasses import dataclass

import numpy as np

from coherl import games as atari
from coherl.errors import require
from coherl.report import stats
from coherl.report.groups import Group
from coherl.report.run import PROBED, UNKNOWN_GAME, LoggedRun
from coherl.report.stats import Estimate

METRICS = ("return", "score", *PROBED)
CORRELATED = ("d_eff_fraction", "d_eff_ridge_fraction", "rank")
_ALL_PAIRS_UP_TO = 5  # groups; more are each compared with one reference
MAX_PLOTTED = 30  # panels in the figure of logged values


@dataclass(frozen=True)
class Aggregate:
    games: set[str]
    estimate: Estimate


@dataclass(frozen=True)
class Correlation:
    """Of final return with one measure of dimension. The arrays hold a value for each run that has both."""

    dimensions: np.ndarray
    returns: np.ndarray
    scores: np.ndarray
    games: np.ndarray
    groups: np.ndarray  # indices into Analysis.groups
    within_games: Estimate
    by_game: dict[str, Estimate]
    pooled: float  # of the score, over all games at once


@dataclass(frozen=True)
class Analysis:
    groups: list[Group]
    games: list[str]
    window: range  # the iterations whose mean is a run's final value
    anchors: dict[str, tuple[float, float]]  # by game, the returns that score 0 and 1
    reference: Group | None  # whose peak scores 1; None where the human tester does
    run_curves: dict[str, dict[Group, np.ndarray]]  # by metric, [runs, iterations]
    # By metric, a value per run; NaN if the run lacks it.
    finals: dict[str, dict[Group, np.ndarray]]
    curves: dict[str, dict[Group, Aggregate]]  # by metric, the IQM at each iteration
    final_iqms: dict[str, dict[Group, Aggregate]]
    thresholds: np.ndarray
    profiles: dict[Group, Aggregate]
    improvements: dict[tuple[Group, Group], Aggregate]  # of the first group over the second
    correlations: dict[str, Correlation]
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
        return "return" if len(self.games) == 1 else "score"


def with_values(tables: dict[Group, np.ndarray]) -> dict[Group, np.ndarray]:
    return {group: table for group, table in tables.items() if np.isfinite(table).any()}


def analyse(groups: list[Group], iteration: int | None = None, last: int = 1) -> Analysis:
    games = sorted({run.game for group in groups for run in group.runs})
    window = _window(groups, iteration, last)
    anchors, reference = _scale(groups, [game for game in games if game != UNKNOWN_GAME])
    logged = list(dict.fromkeys(name for g in groups for run in g.runs for name in run.plotted))
    metrics = dict.fromkeys([*METRICS, *logged[:MAX_PLOTTED]])
    tables = {metric: {g: g.curves(metric) for g in groups} for metric in metrics}
    for group in groups:
        zero, one = np.array([anchors.get(game, (np.nan, np.nan)) for game in group.games]).T
        tables["score"][group] = ((tables["return"][group].T - zero) / (one - zero)).T
    finals = {metric: {g: _final(tables[metric][g], window) for g in groups} for metric in metrics}
    pooled = [metric for metric in metrics if metric != "return" or len(games) == 1]

    scored = _comparable(finals["score"])
    everyone = np.concatenate([values for values, _ in scored.values()] or [np.zeros(1)])
    # A few games score dozens of times the human's, and would squeeze the rest into a corner.
    top = min(everyone.max(), max(np.quantile(everyone, 0.95), 2.0))
    margin = 0.05 * (top - min(everyone.min(), 0)) or 0.05
    thresholds = np.linspace(max(min(everyone.min() - margin, 0), -1), max(top + margin, 0), 101)
    correlations = {metric: _correlation(groups, finals, metric) for metric in CORRELATED}
    return Analysis(
        groups,
        games,
        window,
        anchors,
        reference,
        tables,
        finals,
        curves={metric: _iqms(tables[metric]) for metric in pooled},
        final_iqms={metric: _iqms(finals[metric]) for metric in pooled},
        thresholds=thresholds,
        profiles={
            g: Aggregate(set(on), stats.profile(x, on, thresholds)) for g, (x, on) in scored.items()
        },
        improvements=_improvements(finals["return"]),
        correlations={name: each for name, each in correlations.items() if len(each.games)},
        plotted=logged[:MAX_PLOTTED],
        unplotted=logged[MAX_PLOTTED:],
    )


def _scale(
    groups: list[Group], games: list[str]
) -> tuple[dict[str, tuple[float, float]], Group | None]:
    """Human scores if any game has them, since one aggregate must not mix scales. Or else a reference group's."""
    anchors = {game: human for game in games if (human := atari.random_and_human(game))}
    if anchors or len(games) < 2:
        return anchors, None
    # By its settings and games alone: how well a group did must not decide whether it is the reference.
    reference = max(groups, key=lambda group: (group.alpha == 0, len(set(group.games))))
    returns = np.ma.masked_invalid(reference.curves("return"))
    for game in [game for game in games if game in reference.games]:
        mean = returns[reference.games == game].mean(axis=0).compressed()
        if (mean > 0).any():  # its peak, since its end may have collapsed, and be no unit
            anchors[game] = 0.0, float(mean.max())
    return anchors, reference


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


def _iqms(tables: dict[Group, np.ndarray]) -> dict[Group, Aggregate]:
    """Of [runs, iterations], an estimate per iteration; of [runs], a single one."""
    found = {}
    for group, (values, games) in _comparable(tables).items():
        parts = stats.iqm(values.reshape(len(values), -1), games)
        estimate = Estimate(*(part.reshape(values.shape[1:]) for part in parts))
        found[group] = Aggregate(set(games), estimate)
    return found


def _improvements(returns: dict[Group, np.ndarray]) -> dict[tuple[Group, Group], Aggregate]:
    """Only the order of returns within a game counts, so games without human scores take part."""
    groups = list(with_values(returns))
    pairs = [(x, y) for y, x in itertools.combinations(groups, 2)]
    if len(groups) > _ALL_PAIRS_UP_TO:
        pairs = [
            (x, next((y for y in groups if y.is_baseline_of(x)), groups[0])) for x in groups[1:]
        ]
    found = {}
    for x, y in pairs:
        ours, theirs = _comparable({x: returns[x], y: returns[y]}).values()
        if (games := set(ours[1])) == set(theirs[1]):
            found[x, y] = Aggregate(games, stats.improvement(*ours, *theirs))
    return found


def _correlation(
    groups: list[Group], finals: dict[str, dict[Group, np.ndarray]], metric: str
) -> Correlation:
    values = np.array(
        [np.concatenate(list(finals[m].values())) for m in (metric, "return", "score")]
    )
    both = np.isfinite(values[:2]).all(axis=0)
    dimensions, returns, scores = values[:, both]
    games = np.concatenate([group.games for group in groups])[both]
    indices = np.repeat(np.arange(len(groups)), [len(group.runs) for group in groups])[both]
    # A saturated d_eff / N is 1 give or take rounding, which must tie and not be ranked.
    dimensions = dimensions.round(8)
    within, by_game = stats.correlation_within_games(dimensions, returns, games, indices)
    pooled = float(stats.spearman(dimensions[np.isfinite(scores)], scores[np.isfinite(scores)]))
    return Correlation(dimensions, returns, scores, games, indices, within, by_game, pooled)
