"""Finite classes, whose hypotheses are 0 .. F-1, and the exact search over them."""

from abc import abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from coherl.bilinear import limits
from coherl.bilinear.interface import Batch, HypothesisClass
from coherl.errors import require


class FiniteClass(HypothesisClass):
    """Subclass this for any kind of states and actions, and write `q`, `v` and `policy`."""

    def __init__(self, claimed_values: np.ndarray, horizon: int, noise: float) -> None:
        """`claimed_values` [F] is V_f at the start, in the mean over first states."""
        limits.require_searchable(len(claimed_values))
        require(np.isfinite(claimed_values).all(), "A hypothesis claims a NaN or infinite value.")
        self.claimed_values, self.horizon, self.noise = claimed_values, horizon, noise

    def __len__(self) -> int:
        return len(self.claimed_values)

    def confidence_set(self, radius: float) -> "Survivors":
        return Survivors(self, radius, np.arange(len(self)), np.zeros((len(self), self.horizon)))

    def entries_per_hypothesis(self, batch: Batch) -> int:
        """About how many numbers `discrepancy` holds for each hypothesis. It sets the size of a chunk."""
        return len(batch.weight)


@dataclass(frozen=True)
class Survivors:
    """The feasible part of a finite class. Discrepancy only adds up, so a hypothesis that leaves is not met again."""

    source: FiniteClass
    radius: float
    members: np.ndarray  # [G]
    cumulative: np.ndarray  # [G, H] sums of squared batch means

    @property
    def size(self) -> int:
        return len(self.members)

    def __contains__(self, f: int) -> bool:
        return f in self.members

    def optimistic(self) -> tuple[int, float]:
        f = int(self.members[self.source.claimed_values[self.members].argmax()])
        return f, float(self.source.claimed_values[f])

    def updated(self, f: int, batches: list[Batch]) -> "Survivors":
        means = np.stack([self._means(f, batch) for batch in batches], axis=1)
        cumulative = self.cumulative + means**2
        keep = (np.sqrt(cumulative) <= self.radius).all(axis=1)
        return replace(self, members=self.members[keep], cumulative=cumulative[keep])

    def _means(self, f: int, batch: Batch) -> np.ndarray:
        parts = limits.chunks(self.members, self.source.entries_per_hypothesis(batch))
        means = np.hstack([self.source.discrepancy(f, part, batch) for part in parts])
        is_valid = means.shape == self.members.shape and np.isfinite(means).all()
        require(is_valid, "The discrepancy must give one finite number for each hypothesis.")
        return means


class DiscreteClass(FiniteClass):
    """Subclass this where states and actions are 0 .. S-1 and 0 .. A-1, and write only `action_values`."""

    def __init__(
        self, count: int, horizon: int, actions: int, initial: np.ndarray, reward_noise: float
    ) -> None:
        """`initial` [S] is the distribution of first states, and `reward_noise` the rewards' standard deviation."""
        limits.require_searchable(count, horizon * len(initial) * actions)
        self.states, self.actions = len(initial), actions
        everywhere = np.arange(self.states)
        claimed, span = [], 0.0
        for part in limits.chunks(np.arange(count), self.states * actions):
            claimed.append(self.v(part, 0, everywhere) @ initial)
            for h in range(1, horizon):
                span = max(span, np.ptp(self.v(part, h, everywhere), axis=1).max())
        # Under the truth only r and V(s') are random, and V(s') deviates by at most half its span (Hoeffding).
        super().__init__(np.concatenate(claimed), horizon, float(np.hypot(reward_noise, span / 2)))

    @abstractmethod
    def action_values(self, hypotheses: np.ndarray, h: int, states: np.ndarray) -> np.ndarray:
        """[G, n, A]"""

    def q(
        self, hypotheses: np.ndarray, h: int, states: np.ndarray, actions: np.ndarray
    ) -> np.ndarray:
        seen, position = self._distinct(states)
        return self.action_values(hypotheses, h, seen)[:, position, actions]

    def v(self, hypotheses: np.ndarray, h: int, states: np.ndarray) -> np.ndarray:
        seen, position = self._distinct(states)
        return greedy_values(self.action_values(hypotheses, h, seen))[:, position]

    def policy(self, f: int, h: int, states: np.ndarray) -> np.ndarray:
        seen, position = self._distinct(states)
        return self.action_values(np.array([f]), h, seen)[0].argmax(axis=1)[position]

    def discrepancy(self, f: int, hypotheses: np.ndarray, batch: Batch) -> np.ndarray:
        """The mean Bellman error, summed over distinct states so that a larger batch costs no more."""
        pairs, weight = totals(batch.state * self.actions + batch.action, batch.weight)
        q_values = self.q(hypotheses, batch.h, *np.divmod(pairs, self.actions))
        means = q_values @ weight - batch.reward @ batch.weight
        if batch.h + 1 == self.horizon:
            return means
        next_states, weight = totals(batch.next_state, batch.weight)
        return means - self.v(hypotheses, batch.h + 1, next_states) @ weight

    def entries_per_hypothesis(self, batch: Batch) -> int:
        return min(len(batch.weight), self.states) * self.actions

    def _distinct(self, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`np.unique` with its inverse, by counting, which is quicker than sorting."""
        is_seen = np.bincount(states) > 0
        return np.flatnonzero(is_seen), (np.cumsum(is_seen) - 1)[states]


class TabularClass(DiscreteClass):
    """Hypotheses written out as Q tables [F, H, S, A]."""

    def __init__(self, tables: np.ndarray, initial: np.ndarray, reward_noise: float = 0.0) -> None:
        self.tables, initial = np.asarray(tables, dtype=np.float64), np.asarray(initial)
        require(
            self.tables.ndim == 4 and initial.shape == self.tables.shape[2:3],
            f"Expected Q tables [F, H, S, A] and first states [S], not {self.tables.shape} and {initial.shape}.",
        )
        count, horizon, _, actions = self.tables.shape
        super().__init__(count, horizon, actions, initial, reward_noise)

    def action_values(self, hypotheses: np.ndarray, h: int, states: np.ndarray) -> np.ndarray:
        return self.tables[hypotheses[:, None], h, states]


def greedy_values(action_values: np.ndarray) -> np.ndarray:
    """The maximum over the last axis. NumPy reduces a short last axis slowly, so it is moved to the front."""
    return np.ascontiguousarray(np.moveaxis(action_values, -1, 0)).max(axis=0)


def totals(keys: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct keys, and the total weight of each.

    >>> totals(np.array([3, 0, 3]), np.array([0.25, 0.25, 0.5]))
    (array([0, 3]), array([0.25, 0.75]))
    """
    total = np.bincount(keys, weight)
    return np.flatnonzero(total), total[total != 0]
