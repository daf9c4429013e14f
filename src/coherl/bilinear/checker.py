"""Both sides of the definition of a bilinear class, computed exactly."""

from dataclasses import dataclass

import numpy as np

from coherl.bilinear import limits
from coherl.bilinear.finite import FiniteClass
from coherl.bilinear.interface import Batch
from coherl.bilinear.worlds import Problem
from coherl.errors import UserError, require

TOLERANCE = 1e-9  # of the largest value or discrepancy


@dataclass(frozen=True)
class Check:
    """Each number is the largest over steps."""

    passed: bool
    regret_violation: float  # by which a hypothesis's own Bellman error exceeds its bilinear form
    reuse_violation: float  # by which an expected discrepancy differs in size from that form
    dimension: int
    discrepancy_rank: int
    bellman_rank: int
    hypotheses_checked: int


def check(problem: Problem, *, count: int = 40) -> Check:
    """Tests bilinear regret and data reuse on every pair among the truth and others, `count` in all.

    Without a `problem.form`, the form is the best of dimension d for the expected discrepancies, by SVD.
    """
    hypotheses, world, d = problem.hypotheses, problem.world, problem.dimension
    if not isinstance(hypotheses, FiniteClass):
        raise UserError("The checker needs a finite class. Check a finite part of this one.")
    require(problem.truth is not None, "The check needs the true hypothesis: put it in the class.")
    # Fewer would fit a form of dimension d whatever the class.
    least = min(len(hypotheses), 2 if problem.form else d + 2)
    require(count >= least, f"The check needs a `count` of at least {least} hypotheses.")
    others = np.delete(np.arange(len(hypotheses)), problem.truth)
    chosen = np.append(problem.truth, np.random.default_rng(0).permutation(others)[: count - 1])

    # [H, f, g]: at step h, play f and judge g. The true hypothesis comes first.
    errors, discrepancies = np.empty((2, world.horizon, len(chosen), len(chosen)))
    for i, f in enumerate(chosen.tolist()):
        for h in range(world.horizon):
            batch = world.exact_batch(problem.policy(f), h, hypotheses.estimation_policy)
            limits.require_fits((len(chosen), len(batch.weight)))
            discrepancies[h, i] = hypotheses.discrepancy(f, chosen, batch)
            errors[h, i] = _mean_bellman_errors(hypotheses, chosen, batch)

    if problem.form:
        w = np.stack([problem.form.w(f) for f in chosen.tolist()], axis=1)
        phi = np.stack([problem.form.phi(f) for f in chosen.tolist()], axis=1)
        shape = (world.horizon, len(chosen), d)
        require(w.shape == phi.shape == shape, f"w and phi must each give [H, d] = {shape[::2]}.")
    else:
        left, values, right = np.linalg.svd(discrepancies)
        w, phi = right[:, :d].mT, left[:, :, :d] * values[:, None, :d]
    products = np.abs(phi @ (w - w[:, :1]).mT)
    regret = float(np.diagonal(np.abs(errors) - products, axis1=1, axis2=2).max(initial=0.0))
    reuse = float(np.abs(np.abs(discrepancies) - products).max())
    scale = max(np.abs(hypotheses.claimed_values[chosen]).max(), np.abs(discrepancies).max())
    tolerance = TOLERANCE * float(scale)
    # The cut-off is absolute, since a whole step can be zero but for rounding.
    rank, bellman_rank = np.linalg.matrix_rank([discrepancies, errors], tol=tolerance).max(axis=1)
    passed = regret <= tolerance and reuse <= tolerance
    return Check(passed, regret, reuse, d, int(rank), int(bellman_rank), len(chosen))


def _mean_bellman_errors(hypotheses: FiniteClass, chosen: np.ndarray, batch: Batch) -> np.ndarray:
    """[G] means, with the batch's own actions (Q-type) or, after an estimation policy, with each g's (V-type)."""
    errors = hypotheses.bellman_errors(chosen, batch)
    if hypotheses.estimation_policy is None:
        return errors @ batch.weight
    chances = hypotheses.estimation_policy(batch.h, batch.state)  # [n, A]
    chance = chances[np.arange(len(chances)), batch.action]
    agrees = [hypotheses.policy(g, batch.h, batch.state) == batch.action for g in chosen.tolist()]
    return (errors * agrees) @ (batch.weight / chance)
