"""Both sides of the definition of a bilinear class, computed exactly."""

from dataclasses import dataclass, field

import numpy as np

from coherl.bilinear import limits
from coherl.bilinear.finite import FiniteClass
from coherl.bilinear.interface import Batch, HypothesisClass
from coherl.bilinear.problem import Problem
from coherl.errors import UserError, require

TOLERANCE = 1e-9  # of the largest value or discrepancy


@dataclass(frozen=True)
class Check:
    """Arrays are [H, f, g]: at step h, play f and judge g. The true hypothesis comes first."""

    bellman_errors: np.ndarray = field(repr=False)  # E_f[Q_g - r - V_g]
    discrepancies: np.ndarray = field(repr=False)  # E_f[l_f(., g)]
    products: np.ndarray = field(repr=False)  # <w(g) - w(f*), Phi(f)>
    dimension: int
    tolerance: float

    @property
    def regret_violation(self) -> float:
        """The most by which a hypothesis's own Bellman error exceeds its bilinear form."""
        excess = np.abs(self.bellman_errors) - np.abs(self.products)
        return float(np.diagonal(excess, axis1=1, axis2=2).max(initial=0.0))

    @property
    def reuse_violation(self) -> float:
        """The most by which an expected discrepancy differs in size from its bilinear form."""
        return float(np.abs(np.abs(self.discrepancies) - np.abs(self.products)).max())

    @property
    def bellman_rank(self) -> int:
        return self._rank(self.bellman_errors)

    @property
    def discrepancy_rank(self) -> int:
        return self._rank(self.discrepancies)

    @property
    def passed(self) -> bool:
        return self.regret_violation <= self.tolerance and self.reuse_violation <= self.tolerance

    def summary(self) -> dict[str, float]:
        verdict = ("passed", "regret_violation", "reuse_violation")
        ranks = ("dimension", "discrepancy_rank", "bellman_rank")
        found = {name: getattr(self, name) for name in (*verdict, *ranks)}
        return found | {"hypotheses_checked": self.products.shape[1]}

    def _rank(self, matrices: np.ndarray) -> int:
        """The largest over steps. The cut-off is absolute, since a whole step can be zero but for rounding."""
        return int(np.linalg.matrix_rank(matrices, tol=self.tolerance).max())


def check(problem: Problem, *, count: int = 40) -> Check:
    """Tests bilinear regret and data reuse on every pair among the truth and others, `count` in all.

    Without a `problem.form`, the form is the best of dimension d for the expected discrepancies, by SVD.
    """
    hypotheses, world, d = problem.hypotheses, problem.world, problem.dimension
    if not isinstance(hypotheses, FiniteClass):
        raise UserError("The checker needs a finite class. Check a finite part of this one.")
    require(
        problem.truth is not None,
        "The definition refers to the true hypothesis: put it in the class.",
    )
    require(
        count >= min(len(hypotheses), 2 if problem.form else d + 2),
        f"{count} hypotheses fit a form of dimension {d} whatever the class. Raise `count` to at least {d + 2}.",
    )
    others = np.delete(np.arange(len(hypotheses)), problem.truth)
    chosen = np.append(problem.truth, np.random.default_rng(0).permutation(others)[: count - 1])

    errors, discrepancies = np.empty((2, world.horizon, len(chosen), len(chosen)))
    for i, f in enumerate(chosen.tolist()):
        for h in range(world.horizon):
            batch = world.exact_batch(problem.policy(f), h, hypotheses.estimation_policy)
            limits.require_fits(
                "The check", hypotheses_checked=len(chosen), possible_transitions=len(batch.weight)
            )
            discrepancies[h, i] = hypotheses.discrepancy(f, chosen, batch)
            errors[h, i] = _mean_bellman_errors(hypotheses, chosen, batch)

    if problem.form:
        w = np.stack([problem.form.w(f) for f in chosen.tolist()], axis=1)
        phi = np.stack([problem.form.phi(f) for f in chosen.tolist()], axis=1)
        shape = (world.horizon, len(chosen), d)
        require(
            w.shape == phi.shape == shape,
            f"The form's w and phi must each give [H, d] = {[world.horizon, d]}.",
        )
    else:
        left, values, right = np.linalg.svd(discrepancies)
        w, phi = right[:, :d].mT, left[:, :, :d] * values[:, None, :d]
    scale = max(np.abs(hypotheses.claimed_values[chosen]).max(), np.abs(discrepancies).max())
    return Check(errors, discrepancies, phi @ (w - w[:, :1]).mT, d, TOLERANCE * float(scale))


def _mean_bellman_errors(
    hypotheses: HypothesisClass, chosen: np.ndarray, batch: Batch
) -> np.ndarray:
    """[G] means, with the batch's own actions (Q-type) or, after an estimation policy, with each g's (V-type)."""
    errors = hypotheses.bellman_errors(chosen, batch)
    if hypotheses.estimation_policy is None:
        return errors @ batch.weight
    chances = hypotheses.estimation_policy(batch.h, batch.state)  # [n, A]
    chance = chances[np.arange(len(chances)), batch.action]
    agrees = [hypotheses.policy(g, batch.h, batch.state) == batch.action for g in chosen.tolist()]
    return (errors * agrees) @ (batch.weight / chance)
