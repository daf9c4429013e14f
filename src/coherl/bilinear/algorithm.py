"""BiLin-UCB (Du et al. 2021, Algorithm 1), with one constraint for each step."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import numpy as np

from coherl.bilinear import limits
from coherl.bilinear.interface import (
    Batch,
    ConfidenceSet,
    Environment,
    Hypothesis,
    HypothesisClass,
    Policy,
)
from coherl.errors import require

FAILURE_PROBABILITY = 0.01


@dataclass(frozen=True)
class Iteration:
    hypothesis: Hypothesis  # the optimistic choice
    claimed_value: float  # what it promised
    sampled_value: float  # the mean return of its policy
    feasible: ConfidenceSet  # what is left after this iteration's data
    best: Hypothesis  # of those played so far, the one with the highest mean return
    trajectories: int  # sampled so far


def bilin_ucb(
    hypotheses: HypothesisClass,
    environment: Environment,
    *,
    iterations: int,
    batch_size: int,
    rng: np.random.Generator,
    radius: float | None = None,
) -> Iterator[Iteration]:
    """Yields each of T `iterations`, of m = `batch_size` trajectories. The `best` of the last one is the answer.

    It ends early if no hypothesis is feasible, which the last `feasible.size` of 0 shows.
    """
    default = default_radius(hypotheses, iterations, batch_size)  # which also checks T and m
    radius = default if radius is None else radius
    require(1e-100 <= radius <= 1e100, f"The radius must be from 1e-100 to 1e100, not {radius}.")
    feasible = hypotheses.confidence_set(radius)
    returns = defaultdict(list)
    group_size, spare = divmod(batch_size, groups(hypotheses))
    for t in range(iterations):
        f, claimed_value = feasible.optimistic()
        greedy = partial(hypotheses.policy, f)
        batches = play(environment, greedy, hypotheses.horizon, group_size + spare, rng)
        sampled_value = float(sum(batch.reward.mean() for batch in batches))
        if hypotheses.estimation_policy is not None:
            for h in range(hypotheses.horizon):
                policy = _deviating(greedy, hypotheses.estimation_policy, h, rng)
                batches[h] = play(environment, policy, h + 1, group_size, rng)[h]
        feasible = feasible.updated(f, batches)
        returns[f].append(sampled_value)
        best = max(returns, key=lambda g: fmean(returns[g]))
        yield Iteration(f, claimed_value, sampled_value, feasible, best, (t + 1) * batch_size)
        if not feasible.size:
            return


def default_radius(hypotheses: HypothesisClass, iterations: int, batch_size: int) -> float:
    """An R that keeps the true hypothesis feasible throughout, in 99% of runs.

    The truth's batch means have mean 0 and variance at most noise^2 / n, so the sum of T squares has the tail of a
    chi-square (Laurent and Massart 2000), here with a union over steps. Only the truth has to stay, so the size of
    the class does not enter.
    """
    least = groups(hypotheses)
    most = least * (limits.MAX_TRANSITIONS // hypotheses.horizon)
    require(least <= batch_size <= most, f"This class needs a batch size from {least} to {most:,}.")
    require(iterations >= 1, f"The number of iterations must be at least 1, not {iterations}.")
    log_odds = math.log(hypotheses.horizon / FAILURE_PROBABILITY)
    chi_square = iterations + 2 * math.sqrt(iterations * log_odds) + 2 * log_odds
    radius = hypotheses.noise * math.sqrt(chi_square / (batch_size // least))
    return max(radius, 1e-9)  # without noise there is still rounding


def play(
    environment: Environment, policy: Policy, steps: int, count: int, rng: np.random.Generator
) -> list[Batch]:
    """Samples `count` trajectories side by side, and returns a batch for each step."""
    batches, states = [], environment.reset(count, rng)
    weight = np.full(count, 1 / count)
    for h in range(steps):
        actions = policy(h, states)
        rewards, next_states = environment.step(h, states, actions, rng)
        batches.append(Batch(h, states, actions, rewards, next_states, weight))
        states = next_states
    return batches


def _deviating(greedy: Policy, estimation: Policy, at: int, rng: np.random.Generator) -> Policy:
    def policy(h: int, states: np.ndarray) -> np.ndarray:
        if h < at:
            return greedy(h, states)
        thresholds = estimation(h, states).cumsum(axis=1)[:, :-1]
        return (rng.random((len(states), 1)) >= thresholds).sum(axis=1)

    return policy


def groups(hypotheses: HypothesisClass) -> int:
    """An estimation policy needs trajectories of its own for each step, beside those that measure the return."""
    return 1 if hypotheses.estimation_policy is None else hypotheses.horizon + 1
