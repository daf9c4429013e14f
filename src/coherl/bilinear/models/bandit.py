"""The linear bandit: one state, one step, and E r(a) = <w*, phi(a)>. Here w(g) = g and Phi(f) = phi(pi_f)."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg

from coherl.bilinear import limits
from coherl.bilinear.interface import Batch, Hypothesis, HypothesisClass
from coherl.bilinear.models import common
from coherl.bilinear.models.linear import LinearClass
from coherl.bilinear.worlds import Form, Problem

Weights = tuple[float, ...]


class UnitBall(HypothesisClass):
    """The continuous class: every w of norm at most 1."""

    def __init__(self, features: np.ndarray) -> None:
        self.features = features  # [A, d]
        self.horizon, self.noise = 1, common.REWARD_NOISE

    def q(
        self, hypotheses: np.ndarray, h: int, states: np.ndarray, actions: np.ndarray
    ) -> np.ndarray:
        return hypotheses @ self.features[actions].T

    def v(self, hypotheses: np.ndarray, h: int, states: np.ndarray) -> np.ndarray:
        return (hypotheses @ self.features.T).max(axis=1, keepdims=True).repeat(len(states), axis=1)

    def policy(self, f: Weights, h: int, states: np.ndarray) -> np.ndarray:
        return np.full(len(states), (self.features @ f).argmax())

    def confidence_set(self, radius: float) -> "Ellipsoid":
        return Ellipsoid(self.features, radius, np.empty((0, self.features.shape[1])), np.empty(0))


@dataclass(frozen=True)
class Ellipsoid:
    """The w with sum_t (<w, x_t> - y_t)^2 / R^2 + |w|^2 <= 2.

    That is the constraint and the class's bound added together, so it holds every w that meets both.
    """

    features: np.ndarray  # [A, d]
    radius: float
    x: np.ndarray  # [t, d] each batch's mean feature
    y: np.ndarray  # [t] and its mean reward

    @property
    def size(self) -> float:
        return np.inf if self._slack(self._centre) >= 0 else 0

    def __contains__(self, f: Weights) -> bool:
        return self._slack(np.array(f)) >= 0

    def optimistic(self) -> tuple[Weights, float]:
        """The largest <w, phi> over an ellipsoid is <centre, phi> + its radius times |phi| in the inverse metric."""
        # [d, A]
        whitened = linalg.solve_triangular(self._factor[:-1, :-1], self.features.T, trans="T")
        widths, reach = np.linalg.norm(whitened, axis=0), np.sqrt(self._slack(self._centre))
        bounds = self.features @ self._centre + reach * widths
        arm = bounds.argmax()
        direction = linalg.solve_triangular(self._factor[:-1, :-1], whitened[:, arm] / widths[arm])
        return tuple((self._centre + reach * direction).tolist()), float(bounds[arm])

    def updated(self, f: Weights, batches: list[Batch]) -> "Ellipsoid":
        (batch,) = batches
        x = np.bincount(batch.action, batch.weight, len(self.features)) @ self.features
        y = batch.reward @ batch.weight
        return replace(self, x=np.vstack([self.x, x]), y=np.append(self.y, y))

    @cached_property
    def _factor(self) -> np.ndarray:
        """[d+1, d+1] triangle of the ridge regression's QR. The Gram matrix would be singular for a tiny R."""
        prior = np.diag(np.append(np.ones(self.x.shape[1]), 0.0))
        rows = np.column_stack([self.x, self.y]) / self.radius
        return np.linalg.qr(np.vstack([rows, prior])).R

    @cached_property
    def _centre(self) -> np.ndarray:
        return linalg.solve_triangular(self._factor[:-1, :-1], self._factor[:-1, -1])

    def _slack(self, w: np.ndarray) -> float:
        return float(2 - np.square((self.x @ w - self.y) / self.radius).sum() - w @ w)


def linear_bandit(
    rng: np.random.Generator,
    pick: common.Pick,
    *,
    actions: int = 200,
    dimension: int = 6,
    hypotheses: int = 4000,
    continuous: bool = False,
) -> Problem:
    """Arms are random unit vectors. Hypotheses point anywhere, with norms from 0.5 to 1."""
    limits.require_searchable(hypotheses, 1 if continuous else actions)
    limits.require_fits((max(hypotheses, actions, dimension if continuous else 1), dimension))
    features = _directions(rng, actions, dimension)
    weights = _directions(rng, hypotheses, dimension) * rng.uniform(0.5, 1, (hypotheses, 1))
    learner: UnitBall | LinearClass
    learner = UnitBall(features) if continuous else LinearClass(features[None], weights[:, None])

    index = pick(hypotheses)
    rewards = (features @ weights[index])[None]
    world = common.mdp(np.ones((1, actions, 1)), np.ones((1, 1)), rewards, 1)

    def w(g: Hypothesis) -> np.ndarray:
        return np.array([g if continuous else weights[g]])

    form = Form(w, phi=lambda f: features[learner.policy(f, 0, np.zeros(1, int))])
    truth = tuple(weights[index].tolist()) if continuous else index
    return Problem(learner, world, truth, dimension, form, 6 * dimension, batch_size=2000)


def _directions(rng: np.random.Generator, count: int, dimension: int) -> np.ndarray:
    vectors = rng.normal(size=(count, dimension))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
