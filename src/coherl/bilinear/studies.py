"""What BiLin-UCB promises, measured over seeds. A study is a list of settings, each with one trial for each seed."""

import bisect
import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from coherl.bilinear import experiment, limits
from coherl.bilinear.algorithm import groups, play
from coherl.bilinear.models import MODELS, make
from coherl.bilinear.worlds import Problem
from coherl.support import progress

Row = dict[str, Any]

TARGET = 0.9  # of the gap from a random policy to the optimal one
BUDGETS = sorted({round(2 ** (k / 2)) for k in range(37)})  # batch sizes or episodes, 1 to 262,144
SCALING_ITERATIONS = 40  # the same at every size, so that no growth is built in
ROUNDING = 1e-9
CONTINUOUS = "linear-bandit, continuous"

SCALING = [
    {"model": model, "varies": varies, "size": size}
    for varies, models, sizes in (
        ("states", ("linear-mdp", "block-mdp"), (20, 200, 2000)),
        ("dimension", ("linear-mdp", CONTINUOUS), (2, 4, 8, 16, 32)),
    )
    for model in models
    for size in sizes
]
METHODS = ("BiLin-UCB", "trajectory tree")
LOCKS = [{"method": method, "horizon": h} for method in METHODS for h in range(2, 15, 2)]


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
    index = bisect.bisect_left(BUDGETS, True, key=lambda size: size >= at_least and succeeds(size))
    return BUDGETS[index] if index < len(BUDGETS) else None


def trajectory_tree(problem: Problem, episodes: int, rng: np.random.Generator) -> int:
    """The best of a `DiscreteClass` by importance sampling from random play (Kearns, Mansour and Ng 2000)."""
    hypotheses: Any = problem.hypotheses
    actions, environment = hypotheses.actions, problem.world.environment()

    def at_random(h: int, states: np.ndarray) -> np.ndarray:
        return rng.integers(actions, size=len(states))

    batches = play(environment, at_random, hypotheses.horizon, episodes, rng)
    # The others add nothing.
    rewarded = np.flatnonzero(np.any([batch.reward for batch in batches], axis=0))
    estimates = np.zeros(len(hypotheses))
    for part in limits.chunks(np.arange(len(hypotheses)), max(len(rewarded), 1) * actions):
        weight = np.ones((len(part), len(rewarded))) / episodes
        for batch in batches:
            greedy = hypotheses.action_values(part, batch.h, batch.state[rewarded]).argmax(axis=2)
            weight *= actions * (greedy == batch.action[rewarded])
            estimates[part] += weight @ batch.reward[rewarded]
    return int(estimates.argmax())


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
    unscored = dataclasses.replace(problem, form=None)  # which skips the potential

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

    def succeeds(episodes: int) -> bool:  # only the true combination is worth anything
        rng = np.random.default_rng([seed, experiment.LEARNER_STREAM])
        return trajectory_tree(lock, episodes, rng) == lock.truth

    return least_budget(succeeds)


def _quartiles(trials: list[int | None]) -> Row:
    """A seed that no budget solved counts as infinite."""
    ordered = sorted(trials, key=lambda trial: trial or math.inf)
    levels = {"lower_quartile": 0.25, "median": 0.5, "upper_quartile": 0.75}
    ranks = {name: math.ceil(level * len(trials)) - 1 for name, level in levels.items()}
    return {name: ordered[rank] for name, rank in ranks.items()} | {"unsolved": trials.count(None)}


# For each study: its settings; a trial, from a seed and a setting as keywords; and the summary of a setting's trials.
STUDIES: dict[str, tuple[list[Row], Callable[..., Any], Callable[[list[Any]], Row]]] = {
    "defaults": ([{"model": model} for model in (*MODELS, CONTINUOUS)], _with_defaults, _tally),
    "scaling": (SCALING, _needed_at_size, _quartiles),
    "lock": (LOCKS, _needed_on_lock, _quartiles),
}
