"""The block MDP: each of many observations comes from one of d hidden states, and the decoder is unknown.

A V-type class. Phi_h(f) is the distribution of the hidden state, and w_h(g) is g's mean Bellman error in each hidden
state when g itself acts. To estimate that for every g at once, the action at step h is uniform.
"""

from functools import partial

import numpy as np

from coherl.bilinear import limits
from coherl.bilinear.finite import DiscreteClass, greedy_values
from coherl.bilinear.interface import Batch
from coherl.bilinear.models import common
from coherl.bilinear.worlds import Form, Problem
from coherl.errors import require

DECODERS = 10


class BlockClass(DiscreteClass):
    """Hypothesis g pairs decoder g % DECODERS with hidden Q table g // DECODERS."""

    def __init__(self, decoders: np.ndarray, tables: np.ndarray, count: int) -> None:
        self.decoders, self.tables = decoders, tables  # [DECODERS, S] and [M, H, d, A]
        _, horizon, _, actions = tables.shape
        initial = common.uniform(decoders.shape[1])
        super().__init__(count, horizon, actions, initial, common.REWARD_NOISE)
        self.estimation_policy = self._at_random
        self.noise *= np.sqrt(actions)  # the importance weight is A, with probability 1/A

    def _at_random(self, h: int, states: np.ndarray) -> np.ndarray:
        return np.full((len(states), self.actions), 1 / self.actions)

    def action_values(self, hypotheses: np.ndarray, h: int, states: np.ndarray) -> np.ndarray:
        table, decoder = np.divmod(hypotheses[:, None], DECODERS)
        return self.tables[table, h, self.decoders[decoder, states]]

    def discrepancy(self, f: int, hypotheses: np.ndarray, batch: Batch) -> np.ndarray:
        """The mean of A 1[a = pi_g(s)] (V_g(s) - r - V_g(s')), from the batch as each decoder would tally it."""
        table, decoder = np.divmod(hypotheses, DECODERS)
        in_use, which = np.unique(decoder, return_inverse=True)
        tallies = [self._tally(self.decoders[i], batch) for i in in_use]
        reward, flow = (np.stack(parts) for parts in zip(*tallies, strict=True))

        q = self.tables[table, batch.h]  # [G, d, A]
        greedy = which[:, None], np.arange(q.shape[1]), q.argmax(axis=2)
        errors = greedy_values(q) * flow[greedy].sum(axis=2) - reward[greedy]  # [G, d]
        if batch.h + 1 < self.horizon:
            later = greedy_values(self.tables[table, batch.h + 1])  # [G, d]
            errors -= np.einsum("gzy,gy->gz", flow[greedy], later)
        return self.actions * errors.sum(axis=1)

    def _tally(self, hidden: np.ndarray, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """The batch's reward [d, A] and weight [d, A, d], by hidden state, action and next hidden state."""
        d, actions = self.tables.shape[2:]
        pair = hidden[batch.state] * actions + batch.action
        reward = np.bincount(pair, batch.weight * batch.reward, d * actions)
        flow = np.bincount(pair * d + hidden[batch.next_state], batch.weight, d * actions * d)
        return reward.reshape(d, actions), flow.reshape(d, actions, d)

    def entries_per_hypothesis(self, batch: Batch) -> int:
        d, actions = self.tables.shape[2:]
        return d * (d + actions)


def block_mdp(
    rng: np.random.Generator,
    pick: common.Pick,
    *,
    states: int = 60,
    actions: int = 3,
    dimension: int = 4,
    horizon: int = 4,
    hypotheses: int = 1000,
) -> Problem:
    """Each decoder is a random partition of the observations, and each hidden Q table is Q* of a random MDP."""
    require(states >= dimension, f"block-mdp needs at least {dimension} states, as many as d.")
    common.require_low_rank(hypotheses, horizon, states, actions, dimension)
    count = -(-hypotheses // DECODERS)
    limits.require_fits((count, dimension, actions, dimension))
    transitions = common.peaked(rng, count, dimension, actions, dimension)
    rewards = common.delayed_rewards(rng, count, dimension, actions)

    def backup(values: np.ndarray) -> np.ndarray:
        return rewards + np.einsum("mzay,my->mza", transitions, values)

    tables = common.plan(backup, count, dimension, horizon)
    decoders = rng.permuted(np.tile(np.arange(states) % dimension, (DECODERS, 1)), axis=1)
    learner = BlockClass(decoders, tables, hypotheses)

    truth = pick(hypotheses)
    model, hidden = truth // DECODERS, decoders[truth % DECODERS]
    emission = common.members(hidden, dimension)
    world = common.mdp(transitions[model, hidden], emission, rewards[model, hidden], horizon)

    def w(g: int) -> np.ndarray:
        q = tables[g // DECODERS][:, decoders[g % DECODERS]]  # [H, S, A]
        errors = q - world.backup(common.next_values(q))
        return np.take_along_axis(errors, q.argmax(axis=2, keepdims=True), 2)[..., 0] @ emission.T

    def phi(f: int) -> np.ndarray:
        return world.occupancy(partial(learner.policy, f)).sum(axis=2) @ (emission > 0).T

    iterations, batch_size = max(20, 3 * dimension), 10_000 * (horizon + 1)
    return Problem(learner, world, truth, dimension, Form(w, phi), iterations, batch_size)
