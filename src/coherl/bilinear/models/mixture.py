"""The linear mixture MDP: P and r are the same unknown mixture w* of d known MDPs.

Hypotheses are models. w(g) = g, and Phi_h(f) is the mean of what each known MDP expects of r + V_f(s').
"""

from functools import partial

import numpy as np

from coherl.bilinear import limits
from coherl.bilinear.finite import TabularClass, totals
from coherl.bilinear.interface import Batch
from coherl.bilinear.models import common
from coherl.bilinear.worlds import Form, Problem


class MixtureClass(TabularClass):
    def __init__(
        self, transitions: np.ndarray, rewards: np.ndarray, weights: np.ndarray, horizon: int
    ) -> None:
        # [d, S, A, S], [d, S, A], [F, d]
        self.transitions, self.rewards, self.weights = transitions, rewards, weights
        states = rewards.shape[1]

        def backup(values: np.ndarray) -> np.ndarray:
            mixed = np.tensordot(weights, rewards, axes=1)
            for weight, transition in zip(weights.T, transitions, strict=True):
                mixed += np.tensordot(weight[:, None] * values, transition, axes=(1, 2))
            return mixed

        tables = common.plan(backup, len(weights), states, horizon)
        super().__init__(tables, common.uniform(states), common.REWARD_NOISE)

    def forecasts(self, values: np.ndarray) -> np.ndarray:
        """[d, S * A] values of psi(s, a) + sum_s' phi(s, a, s') V(s')."""
        return (self.rewards + self.transitions @ values).reshape(len(self.rewards), -1)

    def discrepancy(self, f: int, hypotheses: np.ndarray, batch: Batch) -> np.ndarray:
        """What g's model expects of r + V_f(s'), less what happened. The values are f's, which keeps it linear in g."""
        values = common.next_values(self.tables[f])[batch.h]
        pairs, weight = totals(batch.state * self.actions + batch.action, batch.weight)
        expected = self.weights[hypotheses] @ (self.forecasts(values)[:, pairs] @ weight)
        return expected - (batch.reward + values[batch.next_state]) @ batch.weight


def linear_mixture(
    rng: np.random.Generator,
    pick: common.Pick,
    *,
    states: int = 30,
    actions: int = 4,
    dimension: int = 6,
    horizon: int = 4,
    hypotheses: int = 2000,
) -> Problem:
    """The known MDPs are random, and so are the hypotheses, on the simplex."""
    limits.require_searchable(hypotheses)
    limits.require_fits((hypotheses, horizon, states, actions), (hypotheses, dimension))
    limits.require_fits((dimension, states, actions, states))
    weights = rng.dirichlet(np.full(dimension, 0.5), hypotheses)
    transitions = common.peaked(rng, dimension, states, actions, states)
    rewards = common.delayed_rewards(rng, dimension, states, actions)
    learner = MixtureClass(transitions, rewards, weights, horizon)

    truth = pick(hypotheses)
    mixed = partial(np.tensordot, weights[truth], axes=1)
    world = common.mdp(mixed(transitions), np.eye(states), mixed(rewards), horizon)

    def phi(f: int) -> np.ndarray:
        occupancy = world.occupancy(partial(learner.policy, f))
        steps = zip(common.next_values(learner.tables[f]), occupancy, strict=True)
        return np.stack([learner.forecasts(values) @ chance.ravel() for values, chance in steps])

    form = Form(lambda g: np.tile(weights[g], (horizon, 1)), phi)
    iterations = max(20, 3 * dimension)
    return Problem(learner, world, truth, dimension, form, iterations, batch_size=50_000)
