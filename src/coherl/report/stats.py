"""The statistics of Agarwal et al. 2021, for games with unequal numbers of runs, and a rank correlation.

Every game weighs the same, however many runs it has. With equal numbers these are rliable's statistics.
Intervals are 95% percentile intervals of a bootstrap that redraws the runs of each game.
"""

import functools
import itertools
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

Column: TypeAlias = np.ndarray | pd.Series
RESAMPLES = 2000
MIN_CORRELATED_RUNS = 3  # two points always correlate perfectly


class Estimate(NamedTuple):
    """Arrays of one shape. The bounds are NaN where some game has a single run, which hides its spread."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def iqm(values: np.ndarray, games: np.ndarray) -> Estimate:
    """Interquartile mean of each column of `values` [R, T], whose rows are runs of `games` [R].

    NaN marks a run that lacks a column. A column that a whole game lacks has no mean: it would be of other games.

    >>> float(iqm(np.array([[0.0], [1.0], [3.0], [100.0]]), np.array(["Pong"] * 4)).value[0])
    2.0
    """
    result = np.full((3, values.shape[1]), np.nan)
    strata = np.unique(games, return_inverse=True)[1]
    known = np.isfinite(values)
    for pattern in {column.tobytes(): column for column in known.T}.values():
        if len(set(strata[pattern])) <= strata.max():
            continue
        weights, redrawn = _weights(strata[pattern])
        # Twice as fast, and far finer than the bootstrap's own noise.
        redrawn = redrawn.astype(np.float32)
        columns = (pattern == known.T).all(axis=1)
        samples = values[pattern][:, columns].T
        result[:, columns] = _estimate(
            *(np.array([_middle_mean(x, w) for x in samples]) for w in (weights, redrawn))
        )
    return Estimate(*result)


def mean(values: np.ndarray) -> Estimate:
    """Of one game's runs [R]."""
    return _estimate(*(values @ weights for weights in _weights(np.zeros(len(values)))))


def profile(scores: np.ndarray, games: np.ndarray, thresholds: np.ndarray) -> Estimate:
    """The share of runs [R] that score above each of `thresholds` [K]."""
    above = (scores > thresholds[:, None]).astype(float)
    return _estimate(*(above @ weights for weights in _weights(games)))


def improvement(x: np.ndarray, x_games: np.ndarray, y: np.ndarray, y_games: np.ndarray) -> Estimate:
    """The chance that a run of `x` beats a run of `y` on a random game, a tie counting half. Both have every game.

    >>> pong = np.array(["Pong", "Pong"])
    >>> float(improvement(np.array([1.0, 3.0]), pong, np.array([1.0, 2.0]), pong).value)
    0.625
    """
    wins = (np.sign(x[:, None] - y) + 1) / 2 * (x_games[:, None] == y_games) * len(set(x_games))
    (x_weights, x_redrawn), (y_weights, y_redrawn) = _weights(x_games), _weights(y_games, stream=1)
    if not y_redrawn.size or not x_redrawn.size:
        x_redrawn, y_redrawn = x_redrawn[:, :0], y_redrawn[:, :0]
    return _estimate(
        (x_weights * (wins @ y_weights)).sum(axis=0), (x_redrawn * (wins @ y_redrawn)).sum(axis=0)
    )


def ranks(values: np.ndarray) -> np.ndarray:
    """From 1, along the first axis. Values that agree to eight digits tie, as a saturated d_eff / N must.

    >>> ranks(np.array([1.0, 1 - 1e-13, 2e-12, 1e-12])).tolist()
    [3.5, 3.5, 2.0, 1.0]
    """
    mantissa, exponent = np.frexp(values)
    rounded = np.ldexp(mantissa.round(8), exponent)
    return pd.DataFrame(rounded).rank().to_numpy().reshape(values.shape)


def spearman(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Rank correlation along the first axis; NaN if there are too few values or one side is constant.

    >>> float(spearman(np.array([1, 2, 30]), np.array([9, 5, 4])))
    -1.0
    """
    if len(x) < MIN_CORRELATED_RUNS:
        return np.full(x.shape[1:], np.nan)
    a, b = (ranks(side) - (len(side) + 1) / 2 for side in (x, y))
    with np.errstate(invalid="ignore"):
        return (a * b).sum(axis=0) / np.sqrt((a * a).sum(axis=0) * (b * b).sum(axis=0))


def correlation_within_games(
    x: Column, y: Column, games: Column, groups: Column
) -> tuple[Estimate, dict[str, Estimate]]:
    """The mean over games of the rank correlation among each game's runs [R], and each game's own.

    The bootstrap redraws runs within each game and group, since the groups were chosen, not drawn.
    Runs that lack x, y or a group are left out. The arguments may be columns of `coherl.results`, with one row a run.
    """
    x, y, groups = np.asarray(x, float), np.asarray(y, float), pd.factorize(np.asarray(groups))[0]
    games = np.where(pd.isna(games), "", np.asarray(games, str))
    known = np.isfinite(x) & np.isfinite(y) & (groups >= 0)
    x, y, games, groups = x[known], y[known], games[known], groups[known]
    rng = np.random.default_rng(0)
    by_game, redrawn = {}, []
    for game in np.unique(games).tolist():
        rho, replicates = spearman(x[games == game], y[games == game])[None], np.empty(0)
        cells = [
            np.flatnonzero((games == game) & (groups == group))
            for group in np.unique(groups[games == game])
        ]
        if np.isfinite(rho[0]):
            if min(map(len, cells)) > 1:
                rows = np.concatenate([rng.choice(cell, (len(cell), RESAMPLES)) for cell in cells])
                replicates = _redrawn_spearman(x, y, rows)
            redrawn.append(replicates)
        by_game[game] = _estimate(rho, replicates[np.isfinite(replicates)])
    if not redrawn:
        return _estimate(np.full(1, np.nan), np.empty(0)), by_game
    overall = np.nanmean([rho.value for rho in by_game.values()], keepdims=True)
    if not all(map(len, redrawn)):
        return _estimate(overall, np.empty(0)), by_game
    return _estimate(overall, np.ma.masked_invalid(redrawn).mean(axis=0).compressed()), by_game


def _redrawn_spearman(x: np.ndarray, y: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`spearman(x[rows], y[rows])` for `rows` [n, B], without sorting each column.

    Twice a run's distance from the middle rank is the number of draws below it, less the number above.
    """
    runs, drawn = np.unique(rows, return_inverse=True)
    cells = drawn.reshape(rows.shape) * RESAMPLES + np.arange(RESAMPLES)
    counts = np.bincount(cells.ravel(), minlength=len(runs) * RESAMPLES).reshape(len(runs), -1)
    a, b = (np.sign(r[:, None] - r) @ counts for r in (ranks(x[runs]), ranks(y[runs])))
    ab, aa, bb = ((counts * u * v).sum(axis=0) for u, v in ((a, b), (a, a), (b, b)))
    with np.errstate(invalid="ignore"):
        return ab / np.sqrt(aa * bb)


def _estimate(value: np.ndarray, redrawn: np.ndarray) -> Estimate:
    """From a statistic [..., 1] and its bootstrap replicates [..., B], of which there may be none."""
    if not redrawn.size:
        return Estimate(value[..., 0], *np.full((2, *value.shape[:-1]), np.nan))
    return Estimate(value[..., 0], *np.percentile(redrawn, [2.5, 97.5], axis=-1))


def _weights(games: np.ndarray, stream: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Each run's weight in the sample [R, 1] and in the resamples [R, B]; B is 0 if a game has one run."""
    _, strata, sizes = np.unique(games, return_inverse=True, return_counts=True)
    weights = 1 / (len(sizes) * sizes[strata, None])
    if sizes.min() < 2:
        return weights, weights[:, :0]
    counts = np.empty((len(games), RESAMPLES), np.int32)
    for stratum, size in enumerate(sizes.tolist()):
        counts[strata == stratum] = _times_drawn(size, stratum, stream)
    return weights, weights * counts


@functools.lru_cache(1024)
def _times_drawn(runs: int, stratum: int, stream: int) -> np.ndarray:
    """How often each resample draws each of a game's runs, [runs, B]. Seeded: the same runs give the same report."""
    rng = np.random.default_rng([stratum, stream])
    return rng.multinomial(runs, np.full(runs, 1 / runs), RESAMPLES).T.copy()


def _middle_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The mean of `values` [R] without the lowest and highest quarter of each column of `weights` [R, B].

    One sort serves all resamples: the mean is the least value plus each gap times the kept weight above it.
    """
    order = np.argsort(values)
    cut = len(values) // 4 / len(values)  # whole runs, as in scipy's trim_mean
    above = weights[order[:0:-1]]
    above[:1] -= cut
    if weights.shape[1] <= 1:
        above = above.cumsum(axis=0)
    else:  # the same, and several times faster on wide rows
        for previous, row in itertools.pairwise(above):
            row += previous
    np.clip(above, 0, 1 - 2 * cut, out=above)
    gaps = np.diff(values[order])[::-1].astype(weights.dtype)
    # Not with @, whose threads would compete with the report's other workers.
    return values[order[0]] + np.einsum("r,rb->b", gaps, above) / (1 - 2 * cut)
