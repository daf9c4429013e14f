"""The linear quadratic regulator: x' = A x + B u + noise, with reward -(|x|^2 + c |u|^2), and A and B unknown.

Q-functions are quadratic in z = (x, u), and the Bellman backup keeps them so. Phi_h(f) is the second moment of z, and
w_h(g) is the matrix of g's Bellman error.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import linalg

from coherl.bilinear import limits
from coherl.bilinear.finite import FiniteClass
from coherl.bilinear.interface import Batch, Environment, Policy
from coherl.bilinear.models.common import Pick
from coherl.bilinear.worlds import Form, Problem, World
from coherl.errors import require

ACTION_COST = 0.1
PROCESS_NOISE = 0.1  # standard deviation
MAX_HORIZON = 12  # a wrong controller's state grows exponentially, and the default radius with it
MAX_VARIABLES = 20
RIVALS = 8


class _Solution:
    """The Riccati recursion for dynamics [..., n, n + k] = [A B]. Q = -(z'Mz + offset), and V = -(x'Px + offset)."""

    def __init__(self, dynamics: np.ndarray, horizon: int) -> None:
        *models, n, size = dynamics.shape
        self.m = np.zeros((*models, horizon, size, size))
        self.p = p = np.zeros((*models, horizon + 1, n, n))
        self.gains = np.zeros((*models, horizon, size - n, n))  # u = gain x
        self.offsets = np.zeros((*models, horizon + 1))  # the cost of the noise to come
        for h in reversed(range(horizon)):
            future = dynamics.mT @ p[..., h + 1, :, :] @ dynamics
            self.m[..., h, :, :] = now = np.diag(_costs(n, size)) + future
            self.gains[..., h, :, :] = gain = -np.linalg.solve(now[..., n:, n:], now[..., n:, :n])
            p[..., h, :, :] = now[..., :n, :n] + now[..., :n, n:] @ gain
            noise_cost = PROCESS_NOISE**2 * np.linalg.trace(p[..., h + 1, :, :])
            self.offsets[..., h] = self.offsets[..., h + 1] + noise_cost
        self.start_values = -np.linalg.trace(p[..., 0, :, :]) - self.offsets[..., 0]


class QuadraticClass(FiniteClass):
    """The optimal Q-functions of candidate dynamics [F, n, n + k]."""

    def __init__(self, dynamics: np.ndarray, horizon: int) -> None:
        self.solution = _Solution(dynamics, horizon)
        noise = _largest_deviation(dynamics, self.solution)
        super().__init__(self.solution.start_values, horizon, noise)

    def q(
        self, hypotheses: np.ndarray, h: int, states: np.ndarray, actions: np.ndarray
    ) -> np.ndarray:
        z, m = np.hstack([states, actions]), self.solution.m[hypotheses, h]
        return -(z @ m * z).sum(axis=2) - self.solution.offsets[hypotheses, h, None]

    def v(self, hypotheses: np.ndarray, h: int, states: np.ndarray) -> np.ndarray:
        p = self.solution.p[hypotheses, h]
        return -(states @ p * states).sum(axis=2) - self.solution.offsets[hypotheses, h, None]

    def policy(self, f: int, h: int, states: np.ndarray) -> np.ndarray:
        return states @ self.solution.gains[f, h].T

    def discrepancy(self, f: int, hypotheses: np.ndarray, batch: Batch) -> np.ndarray:
        """The mean Bellman error, from the batch's second moments."""

        def cost(matrices: np.ndarray, h: int, x: np.ndarray) -> np.ndarray:
            moment = x.T * batch.weight @ x
            quadratic = np.tensordot(matrices[hypotheses, h], moment)
            return quadratic + self.solution.offsets[hypotheses, h]

        now = cost(self.solution.m, batch.h, np.hstack([batch.state, batch.action]))
        later = cost(self.solution.p, batch.h + 1, batch.next_state)
        return later - now - batch.reward @ batch.weight

    def entries_per_hypothesis(self, batch: Batch) -> int:
        return self.solution.m[0, 0].size


@dataclass(frozen=True)
class Regulator(World):
    """First states are standard normal, and so are the random policy's actions. Policies must be linear."""

    dynamics: np.ndarray  # [n, n + k]
    horizon: int

    def environment(self) -> Environment:
        def step(
            h: int, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator
        ) -> tuple[np.ndarray, np.ndarray]:
            return self._outcome(np.hstack([states, actions]), rng.standard_normal(states.shape))

        n = len(self.dynamics)
        return Environment(lambda count, rng: rng.standard_normal((count, n)), step)

    def moments(self, policy: Policy, action_variance: float = 0.0) -> np.ndarray:
        """[H, n + k, n + k] E zz' at each step, where the policy's actions have added noise of that variance."""
        n, size = self.dynamics.shape
        moments, state = [], np.eye(n)
        for gain in self._gains(policy):
            lift = np.vstack([np.eye(n), gain])
            moments.append(lift @ state @ lift.T + action_variance * np.diag(np.arange(size) >= n))
            state = self.dynamics @ moments[-1] @ self.dynamics.T + PROCESS_NOISE**2 * np.eye(n)
        return np.stack(moments)

    def value(self, policy: Policy) -> float:
        return self._total_reward(self.moments(policy))

    def optimal_value(self) -> float:
        return float(_Solution(self.dynamics, self.horizon).start_values)

    def random_policy_value(self) -> float:
        n, size = self.dynamics.shape
        moments = self.moments(lambda h, states: np.zeros((len(states), size - n)), 1.0)
        return self._total_reward(moments)

    def exact_batch(self, policy: Policy, h: int, estimation_policy: Policy | None = None) -> Batch:
        """4n points with the mean and covariance of (x, noise), over which any quadratic averages exactly."""
        require(not estimation_policy, "The regulator takes no estimation policy.")
        n = len(self.dynamics)
        root = linalg.block_diag(linalg.cholesky(self.moments(policy)[h, :n, :n]), np.eye(n))
        states, noise = np.hsplit(np.sqrt(2 * n) * np.vstack([root, -root]), 2)
        actions = policy(h, states)
        rewards, next_states = self._outcome(np.hstack([states, actions]), noise)
        return Batch(h, states, actions, rewards, next_states, np.full(4 * n, 1 / (4 * n)))

    def arrays(self, policy: Policy) -> dict[str, np.ndarray]:
        n, size = self.dynamics.shape
        return {
            "A": self.dynamics[:, :n],
            "B": self.dynamics[:, n:],
            "Q": np.eye(n),
            "R": ACTION_COST * np.eye(size - n),
            "noise_covariance": PROCESS_NOISE**2 * np.eye(n),
            "initial_covariance": np.eye(n),
            "random_action_covariance": np.eye(size - n),
            "policy": self._gains(policy),
        }

    def _outcome(self, z: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rewards = -np.square(z) @ _costs(*self.dynamics.shape)
        return rewards, z @ self.dynamics.T + PROCESS_NOISE * noise

    def _gains(self, policy: Policy) -> np.ndarray:
        return np.stack([policy(h, np.eye(len(self.dynamics))).T for h in range(self.horizon)])

    def _total_reward(self, moments: np.ndarray) -> float:
        return -float(np.diag(moments.sum(axis=0)) @ _costs(*self.dynamics.shape))


def lqr(
    rng: np.random.Generator,
    pick: Pick,
    *,
    states: int = 3,
    actions: int = 2,
    horizon: int = 4,
    hypotheses: int = 2000,
) -> Problem:
    """`states` and `actions` count coordinates. Each A is orthogonal, times 0.9 to 1.1, and each B is Gaussian."""
    size = states + actions
    require(size <= MAX_VARIABLES, f"lqr takes at most {MAX_VARIABLES} states and actions in all.")
    require(horizon <= MAX_HORIZON, f"lqr takes a horizon of at most {MAX_HORIZON}, not {horizon}.")
    limits.require_searchable(hypotheses)
    limits.require_fits((hypotheses, horizon, size, size))
    left, _, right = np.linalg.svd(rng.normal(size=(hypotheses, states, states)))
    a = left @ right * rng.uniform(0.9, 1.1, (hypotheses, 1, 1))
    b = rng.normal(0, 0.5 / np.sqrt(states), (hypotheses, states, actions))
    dynamics = np.concatenate([a, b], axis=2)
    learner = QuadraticClass(dynamics, horizon)

    truth = pick(hypotheses)
    world = Regulator(dynamics[truth], horizon)
    rows, columns = np.triu_indices(size)

    def w(g: int) -> np.ndarray:
        future = world.dynamics.T @ learner.solution.p[g, 1:] @ world.dynamics
        backup = np.diag(_costs(states, size)) + future
        return (backup - learner.solution.m[g])[:, rows, columns] * np.where(rows == columns, 1, 2)

    form = Form(w, lambda f: world.moments(partial(learner.policy, f))[:, rows, columns])
    return Problem(learner, world, truth, len(rows), form, iterations=20)


def _costs(n: int, size: int) -> np.ndarray:
    return np.where(np.arange(size) < n, 1.0, ACTION_COST)


def _largest_deviation(dynamics: np.ndarray, solution: _Solution) -> float:
    """The largest standard deviation of V(x') given z, over each candidate driven by a few others' controllers.

    V is unbounded, so no bound follows from its range; and all pairs would cost F^2.
    """
    identity, largest = np.eye(dynamics.shape[1]), 0.0
    n = len(identity)
    for shift in range(1, RIVALS + 1):
        state = identity
        for h, gain in enumerate(np.roll(solution.gains, shift, axis=0).swapaxes(0, 1)):
            loop, p = dynamics[..., :n] + dynamics[..., n:] @ gain, solution.p[:, h + 1]
            drift = loop @ state @ loop.mT
            spread = 4 * drift + 2 * PROCESS_NOISE**2 * identity
            variance = PROCESS_NOISE**2 * np.linalg.trace(p @ p @ spread)
            largest, state = max(largest, variance.max()), drift + PROCESS_NOISE**2 * identity
    return float(np.sqrt(largest))
