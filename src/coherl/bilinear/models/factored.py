"""The factored MDP: the state is n bits on a ring, and each bit's next value depends on itself and one neighbour.

Hypotheses are models, and the reward is known. Swapping f's prediction for what happened, one bit at a time, gives

    E_f V_f(s') - V_f(s') = sum_i (p_{f,i} - s'_i) D_i,

where D_i is what bit i adds to V_f when earlier bits are as observed and later ones as f predicts. Putting p_g for p_f
there is the discrepancy. Bits are independent given (s, a), so its mean is linear in w(g), the 4 n A entries of g's
probability tables, and Phi_h(f) holds the expected D_i at each entry. The 2^n states do not enter d.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from coherl.bilinear import limits
from coherl.bilinear.finite import TabularClass, greedy_values
from coherl.bilinear.interface import Batch
from coherl.bilinear.models import common
from coherl.bilinear.worlds import Form, Problem, TabularMDP
from coherl.errors import require


class FactoredClass(TabularClass):
    def __init__(self, chances: np.ndarray, rewards: np.ndarray, horizon: int) -> None:
        self.chances = chances  # [F, n, 4, A] P(bit i is 1 | its two parents, a)
        count, n = chances.shape[:2]
        self.bits = _bits(n)
        self.parents = 2 * self.bits + np.roll(self.bits, 1, axis=1)  # [S, n]
        parts = list(limits.chunks(np.arange(count), rewards.size * 2**n))

        def backup(values: np.ndarray) -> np.ndarray:
            means = [[*self._averaged(part, values[part])][-1][..., 0] for part in parts]
            return rewards + np.concatenate(means)

        super().__init__(common.plan(backup, count, 2**n, horizon), common.uniform(2**n))
        # Bit i's term has mean 0 given the earlier bits, and deviates by at most half the most that it can add to V.
        values = greedy_values(self.tables[:, 1:]).reshape(count, horizon - 1, *[2] * n)
        influence = [np.abs(np.diff(values, axis=2 + i)).max(initial=0.0) for i in range(n)]
        self.noise = float(np.linalg.norm(influence)) / 2

    def next_bit_chances(self, hypotheses: np.ndarray) -> np.ndarray:
        """[G, S, n, A]"""
        return self.chances[hypotheses][:, np.arange(self.bits.shape[1]), self.parents]

    def influences(self, f: int, batch: Batch) -> tuple[np.ndarray, float]:
        """The mean D_i at each table entry, [n * 4 * A], and the mean of sum_i s'_i D_i."""
        n, values = self.bits.shape[1], common.next_values(self.tables[f])[batch.h]
        by_entry, observed = np.empty((n, 4 * self.actions)), 0.0
        stages = self._averaged(np.array([f]), values[None])
        for i, averaged in zip(reversed(range(n)), stages, strict=False):
            # [S, A, settings of the earlier bits]
            gains = averaged[0, ..., 1::2] - averaged[0, ..., ::2]
            weighted = batch.weight * gains[batch.state, batch.action, batch.next_state >> (n - i)]
            entry = self.parents[batch.state, i] * self.actions + batch.action
            by_entry[i] = np.bincount(entry, weighted, 4 * self.actions)
            observed += weighted @ self.bits[batch.next_state, i]
        return by_entry.ravel(), observed

    def discrepancy(self, f: int, hypotheses: np.ndarray, batch: Batch) -> np.ndarray:
        by_entry, observed = self.influences(f, batch)
        return self.chances[hypotheses].reshape(len(hypotheses), -1) @ by_entry - observed

    def _averaged(self, hypotheses: np.ndarray, values: np.ndarray) -> Iterator[np.ndarray]:
        """Values [G, S] with the last 0, 1, .. n bits averaged out by each model: [G, S, A, settings of the rest]."""
        chances = self.next_bit_chances(hypotheses)
        count, states, n, actions = chances.shape
        averaged = np.broadcast_to(values[:, None, None], (count, states, actions, states))
        yield averaged
        for i in reversed(range(n)):
            off, on = averaged[..., ::2], averaged[..., 1::2]
            averaged = off + chances[:, :, i, :, None] * (on - off)
            yield averaged


def factored_mdp(
    rng: np.random.Generator,
    pick: common.Pick,
    *,
    states: int = 64,
    actions: int = 3,
    horizon: int = 4,
    hypotheses: int = 729,
) -> Problem:
    """Each bit has a few random candidate tables, and a hypothesis takes one for each bit. Bits that are on pay."""
    n = states.bit_length() - 1
    require(states == 2**n >= 4, "factored-mdp needs 4, 8, 16 or another power of 2 of states.")
    limits.require_searchable(hypotheses)
    limits.require_fits((hypotheses, max(horizon, states), states, actions))
    choices = next(k for k in range(1, hypotheses + 1) if k**n >= hypotheses)
    candidates = rng.beta(0.5, 0.5, (n, choices, 4, actions))
    taken = np.unravel_index(rng.choice(choices**n, hypotheses, replace=False), (choices,) * n)
    chances = candidates[np.arange(n), np.stack(taken, axis=1)]
    rewards = np.repeat(_bits(n) @ rng.uniform(0.5, 1.5, (n, 1)) / n, actions, axis=1)
    learner = FactoredClass(chances, rewards, horizon)

    truth = pick(hypotheses)
    on = learner.next_bit_chances(np.array([truth]))[0].swapaxes(1, 2)[:, :, None]  # [S, A, 1, n]
    transitions = np.where(learner.bits, on, 1 - on).prod(axis=3)
    world = TabularMDP(transitions, np.eye(states), rewards, common.uniform(states), horizon)

    def phi(f: int) -> np.ndarray:
        batches = (world.exact_batch(partial(learner.policy, f), h) for h in range(horizon))
        return np.stack([learner.influences(f, batch)[0] for batch in batches])

    form = Form(lambda g: np.tile(chances[g].ravel(), (horizon, 1)), phi)
    return Problem(learner, world, truth, chances[0].size, form, iterations=20)


def _bits(n: int) -> np.ndarray:
    """[2^n, n] each state's bits, the most significant first."""
    return np.arange(2**n)[:, None] >> np.arange(n)[::-1] & 1
