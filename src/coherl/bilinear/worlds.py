"""True models. They give the learner its samples, and give everyone else exact answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from coherl.bilinear import limits
from coherl.bilinear.interface import Batch, Environment, Hypothesis, HypothesisClass, Policy
from coherl.errors import require

MAX_SAVED_TRANSITIONS = 4_000_000  # a larger table is saved as its two factors


class World(ABC):
    horizon: int

    @abstractmethod
    def environment(self) -> Environment:
        """The learner's view."""

    @abstractmethod
    def value(self, policy: Policy) -> float: ...

    @abstractmethod
    def optimal_value(self) -> float: ...

    @abstractmethod
    def random_policy_value(self) -> float: ...

    @abstractmethod
    def exact_batch(self, policy: Policy, h: int, estimation_policy: Policy | None = None) -> Batch:
        """Transitions at step h, weighted so that the mean of a discrepancy over them is its expectation."""

    @abstractmethod
    def arrays(self, policy: Policy) -> dict[str, np.ndarray]:
        """The model and a policy, enough to recompute the three values."""


@dataclass(frozen=True)
class Form:
    """The two maps of the definition, each from a hypothesis to [H, d]. They may depend on the true model."""

    w: Callable[[Hypothesis], np.ndarray]
    phi: Callable[[Hypothesis], np.ndarray]


@dataclass(frozen=True)
class Problem:
    """A class together with the truth that it is tested on. The learner never gets one of these."""

    hypotheses: HypothesisClass
    world: World
    truth: Hypothesis  # f*; None if the class does not hold it
    dimension: int  # d
    form: Form | None = None
    iterations: int = 30  # the default T
    batch_size: int = 10_000  # the default m

    def __post_init__(self) -> None:
        ours, theirs = self.hypotheses.horizon, self.world.horizon
        require(ours == theirs, f"The class has a horizon of {ours}, and the world of {theirs}.")

    def policy(self, f: Hypothesis) -> Policy:
        return partial(self.hypotheses.policy, f)


@dataclass(frozen=True)
class TabularMDP(World):
    """P(s' | s, a) = mixing[s, a] @ emission[:, s'], so that a low-rank model never needs its S x A x S table.

    For a plain table, pass it as `mixing`, with the identity as `emission`.
    """

    mixing: np.ndarray  # [S, A, K] rows sum to 1
    emission: np.ndarray  # [K, S] rows sum to 1
    rewards: np.ndarray  # [S, A] means
    initial: np.ndarray  # [S]
    horizon: int
    reward_noise: float = 0.0  # standard deviation of Gaussian noise

    def __post_init__(self) -> None:
        shapes = [array.shape for array in (self.mixing, self.emission, self.rewards, self.initial)]
        s, a, k = shapes[0] if len(shapes[0]) == 3 else (0, 0, 0)
        require(
            shapes == [(s, a, k), (k, s), (s, a), (s,)],
            f"Expected mixing [S, A, K], emission [K, S], rewards [S, A] and initial [S], not {shapes}.",
        )
        for name in ("mixing", "emission", "initial"):
            rows = getattr(self, name)
            is_valid = (rows >= 0).all() and np.allclose(rows.sum(axis=-1), 1)
            require(is_valid, f"`{name}` must hold probabilities that sum to 1 on its last axis.")

    def environment(self) -> Environment:
        first, mixing, emission = map(_Sampler, (self.initial, self.mixing, self.emission))

        def step(
            h: int, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator
        ) -> tuple[np.ndarray, np.ndarray]:
            pairs = states * self.rewards.shape[1] + actions
            rewards = rng.normal(self.rewards.ravel()[pairs], self.reward_noise)
            return rewards, emission.draw(mixing.draw(pairs, rng), rng)

        return Environment(lambda count, rng: first.draw(np.zeros(count, int), rng), step)

    def occupancy(self, policy: Policy) -> np.ndarray:
        """[H, S, A] the probability of each state and action at each step."""
        occupancy, here = np.zeros((self.horizon, *self.rewards.shape)), self.initial
        for h, actions in enumerate(self._table(policy)):
            occupancy[h, self._states, actions] = here
            here = here @ self.mixing[self._states, actions] @ self.emission
        return occupancy

    def backup(self, next_values: np.ndarray) -> np.ndarray:
        """[..., S, A] values of r + E V(s'), for next values [..., S]."""
        return self.rewards + np.inner(next_values @ self.emission.T, self.mixing)

    def value(self, policy: Policy) -> float:
        return float((self.occupancy(policy) * self.rewards).sum())

    def optimal_value(self) -> float:
        return self._value_of_choosing(np.max)

    def random_policy_value(self) -> float:
        return self._value_of_choosing(np.mean)

    def exact_batch(self, policy: Policy, h: int, estimation_policy: Policy | None = None) -> Batch:
        pairs = self.occupancy(policy)[h]
        if estimation_policy is not None:
            pairs = pairs.sum(axis=1, keepdims=True) * estimation_policy(h, self._states)
        states, actions = np.nonzero(pairs)
        limits.require_fits((len(states), len(pairs)))
        joint = pairs[states, actions, None] * self.mixing[states, actions] @ self.emission
        rows, next_states = np.nonzero(joint)
        states, actions = states[rows], actions[rows]
        # Rewards are at their means, which is exact for a discrepancy that is affine in the reward.
        rewards = self.rewards[states, actions]
        return Batch(h, states, actions, rewards, next_states, joint[rows, next_states])

    def arrays(self, policy: Policy) -> dict[str, np.ndarray]:
        arrays = {"rewards": self.rewards, "initial": self.initial, "policy": self._table(policy)}
        if self.rewards.size * len(self.initial) > MAX_SAVED_TRANSITIONS:
            return arrays | {"mixing": self.mixing, "emission": self.emission}
        return arrays | {"transitions": self.mixing @ self.emission}

    @property
    def _states(self) -> np.ndarray:
        return np.arange(len(self.initial))

    def _table(self, policy: Policy) -> np.ndarray:
        return np.stack([policy(h, self._states) for h in range(self.horizon)])

    def _value_of_choosing(self, choose: Callable[..., np.ndarray]) -> float:
        values = np.zeros(len(self.initial))
        for _ in range(self.horizon):
            values = choose(self.backup(values), axis=1)
        return float(self.initial @ values)


class _Sampler:
    """Draws from many rows of probabilities with one search: row i's distribution function is laid over [i, i+1]."""

    def __init__(self, probabilities: np.ndarray) -> None:
        rows = probabilities.reshape(-1, probabilities.shape[-1])
        cumulative = rows.cumsum(axis=1)
        row, self.outcomes = np.nonzero(rows)
        self.edges = row + (cumulative / cumulative[:, -1:])[row, self.outcomes]

    def draw(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        # The sum can round up.
        points = np.minimum(rows + rng.random(len(rows)), np.nextafter(rows + 1.0, 0))
        return self.outcomes[np.searchsorted(self.edges, points, side="right")]
