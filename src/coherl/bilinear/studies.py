"""What BiLin-UCB promises, measured over seeds. A study is a list of settings, each with one trial for each seed."""

import bisect
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from coherl.bilinear import experiment
from coherl.bilinear.algorithm import groups
from coherl.bilinear.finite import DiscreteClass
from coherl.bilinear.models import MODELS, make
from coherl.bilinear.problem import Problem
from coherl.bilinear.trajectory_tree import trajectory_tree
from coherl.support import progress

Row = dict[str, Any]

TARGET = 0.9  # of the gap from a random policy to the optimal one
BUDGETS = sorted({round(2 ** (k / 2)) for k in range(37)})  # batch sizes or episodes, 1 to 262,144
SCALING_ITERATIONS = 40  # the same at every size, so that no growth is built in
ROUNDING = 1e-9
CONTINUOUS = "linear-bandit, continuous"

SCALING = {
    ("linear-mdp", "states"): (20, 200, 2000),
    ("block-mdp", "states"): (20, 200, 2000),
    ("linear-mdp", "dimension"): (2, 4, 8, 16, 32),
    (CONTINUOUS, "dimension"): (2, 4, 8, 16, 32),
}
LOCK_HORIZONS = (2, 4, 6, 8, 10, 12, 14)


class Study(NamedTuple):
    settings: list[Row]
    trial: Callable[..., Any]  # from a seed, and a setting as keywords
    summarize: Callable[[list[Any]], Row]  # the trials of one setting


def run(study: str, seeds: range) -> list[Row]:
    """A row for each setting: its name, its summary, and under `trials` what each seed gave."""
    settings, trial, summarize = STUDIES[study]
    rows = []
    with progress.track(study, len(settings) * len(seeds), "trials") as advance:
        for setting in settings:
            trials = []
            for seed in seeds:
                trials.append(trial(seed, **setting))
                advance(1)
            rows.append({**setting, **summarize(trials), "trials": trials})
    return rows


def least_budget(succeeds: Callable[[int], bool], *, at_least: int = 1) -> int | None:
    """Where `succeeds` turns true among BUDGETS, by bisection; None if it fails at the largest."""
    index = bisect.bisect_left(
        BUDGETS, True, key=lambda budget: budget >= at_least and succeeds(budget)
    )
    return BUDGETS[index] if index < len(BUDGETS) else None


def _make(model: str, seed: int, **sizes: int) -> Problem:
    if model == CONTINUOUS:
        return make("linear-bandit", seed, continuous=True, **sizes)
    return make(model, seed, **sizes)


def _with_defaults(seed: int, model: str) -> Row:
    start = time.process_time()
    problem = _make(model, seed)
    result = experiment.run(problem, seed=seed)
    history = result.history
    return {
        "cpu_seconds": time.process_time() - start,
        "first_was_truth": history[0].hypothesis == problem.truth,
        "truth_feasible": all(record.truth_feasible for record in history),
        "trajectories": [record.trajectories for record in history],
        "gap_closed": [result.share_of_gap(record.best_value) for record in history],
        "optimism": [result.share_of_gap(record.claimed_value) - 1 for record in history],
    }


def _tally(trials: list[Row]) -> Row:
    return {
        "seeds": len(trials),
        "solved": sum(trial["gap_closed"][-1] >= TARGET for trial in trials),
        "worst_gap_closed": min(trial["gap_closed"][-1] for trial in trials),
        "truth_feasible": sum(trial["truth_feasible"] for trial in trials),
        "optimistic": sum(min(trial["optimism"]) >= -ROUNDING for trial in trials),
        "first_was_truth": sum(trial["first_was_truth"] for trial in trials),
        "first_solved": sum(trial["gap_closed"][0] >= TARGET for trial in trials),
        "most_cpu_seconds": max(trial["cpu_seconds"] for trial in trials),
    }


def _needed_by_bilin_ucb(problem: Problem, seed: int, iterations: int) -> int | None:
    # Skips the potential.
    unscored = Problem(problem.hypotheses, problem.world, problem.truth, problem.dimension)

    def succeeds(batch_size: int) -> bool:
        result = experiment.run(unscored, seed=seed, iterations=iterations, batch_size=batch_size)
        return result.gap_closed >= TARGET

    batch_size = least_budget(succeeds, at_least=groups(problem.hypotheses))
    return batch_size and batch_size * iterations


def _needed_at_size(seed: int, model: str, varies: str, size: int) -> int | None:
    return _needed_by_bilin_ucb(_make(model, seed, **{varies: size}), seed, SCALING_ITERATIONS)


def _needed_on_lock(seed: int, method: str, horizon: int) -> int | None:
    lock = make("combination-lock", seed, horizon=horizon)
    if method == "BiLin-UCB":
        return _needed_by_bilin_ucb(lock, seed, lock.iterations)
    choose = partial(
        trajectory_tree, cast(DiscreteClass, lock.hypotheses), lock.world.environment()
    )
    # Only the true combination is worth anything.
    return least_budget(
        lambda n: choose(n, np.random.default_rng([seed, experiment.LEARNER_STREAM])) == lock.truth
    )


def _quartiles(trials: list[int | None]) -> Row:
    """A seed that no budget solved counts as infinite."""
    needed = np.array([trial or np.inf for trial in trials])
    levels = {"lower_quartile": 0.25, "median": 0.5, "upper_quartile": 0.75}
    values = np.quantile(needed, list(levels.values()), method="inverted_cdf")
    quartiles = {
        name: int(value) if np.isfinite(value) else None
        for name, value in zip(levels, values, strict=True)
    }
    return {**quartiles, "unsolved": trials.count(None)}


STUDIES = {
    "defaults": Study(
        settings=[{"model": model} for model in (*MODELS, CONTINUOUS)],
        trial=_with_defaults,
        summarize=_tally,
    ),
    "scaling": Study(
        settings=[
            {"model": model, "varies": varies, "size": n}
            for (model, varies), sizes in SCALING.items()
            for n in sizes
        ],
        trial=_needed_at_size,
        summarize=_quartiles,
    ),
    "lock": Study(
        settings=[
            {"method": method, "horizon": h}
            for method in ("BiLin-UCB", "trajectory tree")
            for h in LOCK_HORIZONS
        ],
        trial=_needed_on_lock,
        summarize=_quartiles,
    ),
}
