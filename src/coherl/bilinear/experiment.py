"""One run of BiLin-UCB on a problem, scored against the true model from outside the learner."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import Any

import numpy as np

from coherl import dimension
from coherl.bilinear.algorithm import bilin_ucb, default_radius
from coherl.bilinear.interface import Hypothesis
from coherl.bilinear.worlds import Problem

LEARNER_STREAM = 3  # models draw from streams 1 and 2 of the same seed
RIDGE = 0.01  # lambda, as a share of the first embedding's largest squared norm


@dataclass(frozen=True)
class Record:
    """An iteration. The learner knows the first six fields, and not the rest."""

    iteration: int
    trajectories: int
    hypothesis: Hypothesis
    claimed_value: float
    sampled_value: float
    feasible: int | None  # hypotheses left afterwards; None for a continuum
    value: float  # exact, of the policy played
    best_value: float  # exact, of the policy that would be returned now
    truth_feasible: bool
    potential: float | None  # the largest over steps; None without a form
    information_gain: float | None


@dataclass(frozen=True)
class Result:
    best: Hypothesis
    optimal_value: float
    policy_value: float
    random_policy_value: float
    trajectories: int
    radius: float
    infeasible: bool  # whether the data ruled out every hypothesis
    history: tuple[Record, ...] = field(repr=False)

    @property
    def gap_closed(self) -> float:
        return self.share_of_gap(self.policy_value)

    def share_of_gap(self, value: float) -> float:
        """0 at a random policy's value, and 1 at the optimum, also where the two are the same."""
        gap = self.optimal_value - self.random_policy_value
        is_open = gap > 1e-12 * abs(self.optimal_value)
        return 1 - (self.optimal_value - value) / gap if is_open else 1.0

    def summary(self) -> dict[str, Any]:
        values = ("optimal_value", "policy_value", "random_policy_value", "gap_closed")
        names = (*values, "trajectories", "radius", "infeasible")
        history = [asdict(record) for record in self.history]
        return {name: getattr(self, name) for name in names} | {"history": history}


def run(
    problem: Problem,
    *,
    seed: int = 0,
    iterations: int | None = None,
    batch_size: int | None = None,
    radius: float | None = None,
    on_iteration: Callable[[Record], object] = lambda record: None,
) -> Result:
    """Runs BiLin-UCB, by default with the problem's own T and m and the default R."""
    hypotheses, world = problem.hypotheses, problem.world
    iterations = problem.iterations if iterations is None else iterations
    batch_size = problem.batch_size if batch_size is None else batch_size
    radius = default_radius(hypotheses, iterations, batch_size) if radius is None else radius
    budget: Any = {"iterations": iterations, "batch_size": batch_size, "radius": radius}
    rng = np.random.default_rng([seed, LEARNER_STREAM])
    steps = bilin_ucb(hypotheses, world.environment(), **budget, rng=rng)

    coverages: Iterator[Any] = itertools.repeat((None, None))
    if problem.form:
        (steps, played), embed = itertools.tee(steps), cache(problem.form.phi)
        coverages = coverage(embed(step.hypothesis) for step in played)
    value = cache(lambda f: world.value(problem.policy(f)))
    history: list[Record] = []
    for step, (potential, gain) in zip(steps, coverages, strict=False):
        record = Record(
            iteration=len(history),
            trajectories=step.trajectories,
            hypothesis=step.hypothesis,
            claimed_value=step.claimed_value,
            sampled_value=step.sampled_value,
            feasible=int(step.feasible.size) if np.isfinite(step.feasible.size) else None,
            value=value(step.hypothesis),
            best_value=value(step.best),
            truth_feasible=problem.truth is not None and problem.truth in step.feasible,
            potential=potential,
            information_gain=gain,
        )
        history.append(record)
        on_iteration(record)
    values = world.optimal_value(), record.best_value, world.random_policy_value()
    infeasible = not step.feasible.size
    return Result(step.best, *values, step.trajectories, radius, infeasible, tuple(history))


def coverage(embeddings: Iterator[np.ndarray]) -> Iterator[tuple[float, float]]:
    """For each embedding Phi [H, d] in turn, its elliptical potential and the information gain so far.

    With Sigma_h = lambda I + the sum of the earlier Phi_h Phi_h', the potential is the largest Phi_h' Sigma_h^-1 Phi_h.
    Each step's potential p adds log(1 + p) to the gain, which is the sum over steps of log det(Sigma_h / lambda).
    """
    first = next(embeddings)
    ridge = RIDGE * float(np.square(first).sum(axis=1).max()) or RIDGE
    earlier, gain = np.zeros_like(first[:, None], float), 0.0  # [H, rows, d]
    for phi in itertools.chain([first], embeddings):
        steps = zip(earlier, phi[:, None], strict=True)
        potentials = [dimension.spectrum([rows]).ridge_leverages(new, ridge) for rows, new in steps]
        gain += float(np.log1p(potentials).sum())
        yield float(np.max(potentials)), gain
        # At most d rows, with the Gram matrix of all so far.
        earlier = np.linalg.qr(np.concatenate([earlier, phi[:, None]], axis=1)).R
