"""All that the learner sees: an environment to sample from, and a class of hypotheses.

Steps are h = 0 .. H-1. States and actions are arrays with one trajectory to a row, of any type and shape.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

Hypothesis = Any  # hashable: an index into a finite class, or a tuple of weights
# (h, states [n, ...]) -> actions [n, ...]; for an estimation policy, probabilities [n, A]
Policy = Callable[[int, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Environment:
    """Sampling access to an MDP, and nothing more."""

    reset: Callable[[int, np.random.Generator], np.ndarray]  # (n, rng) -> first states
    # (h, states, actions, rng) -> (rewards, next states)
    step: Callable[..., tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Batch:
    """Transitions at one step. `x @ batch.weight` is the mean of x over them."""

    h: int
    state: np.ndarray  # [n, ...]
    action: np.ndarray  # [n, ...]
    reward: np.ndarray  # [n]
    next_state: np.ndarray  # [n, ...]
    weight: np.ndarray  # [n] 1/n for samples; the checker passes exact probabilities


class ConfidenceSet(Protocol):
    """The hypotheses whose cumulative discrepancy is at most R^2 at every step. A value: it never changes."""

    @property
    def size(self) -> float:
        """How many hypotheses are feasible; infinite for a continuum."""

    def __contains__(self, f: Hypothesis) -> bool: ...

    def optimistic(self) -> tuple[Hypothesis, float]:
        """The feasible hypothesis that claims the highest value, and that value."""

    def updated(self, f: Hypothesis, batches: list[Batch]) -> "ConfidenceSet":
        """The set after one more batch for each step, collected while playing f."""


class HypothesisClass(ABC):
    """The pair (F, l) of the definition. Methods that take `hypotheses` [G, ...] answer for all of them at once."""

    horizon: int
    # A bound on the standard deviation of one transition's discrepancy, whichever hypothesis is the true one.
    # It sets the default radius.
    noise: float
    # Chooses the action at the step being measured, after the greedy policy has led there. None: greedy too.
    estimation_policy: Policy | None = None

    @abstractmethod
    def q(
        self, hypotheses: np.ndarray, h: int, states: np.ndarray, actions: np.ndarray
    ) -> np.ndarray:
        """[G, n] action values."""

    @abstractmethod
    def v(self, hypotheses: np.ndarray, h: int, states: np.ndarray) -> np.ndarray:
        """[G, n] greedy values, for h < H."""

    @abstractmethod
    def policy(self, f: Hypothesis, h: int, states: np.ndarray) -> np.ndarray:
        """[n, ...] greedy actions."""

    @abstractmethod
    def confidence_set(self, radius: float) -> ConfidenceSet:
        """The set before any data."""

    def bellman_errors(self, hypotheses: np.ndarray, batch: Batch) -> np.ndarray:
        """[G, n] Q_g(s, a) - r - V_g(s')."""
        errors = self.q(hypotheses, batch.h, batch.state, batch.action) - batch.reward
        is_last = batch.h + 1 == self.horizon
        return errors if is_last else errors - self.v(hypotheses, batch.h + 1, batch.next_state)

    def discrepancy(self, f: Hypothesis, hypotheses: np.ndarray, batch: Batch) -> np.ndarray:
        """[G] means of l_f(transition, g) over a batch collected while playing f. By default, the Bellman error."""
        return self.bellman_errors(hypotheses, batch) @ batch.weight
