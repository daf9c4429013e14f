"""The combination lock: one sequence of H actions in A^H pays, at its very end.

State h is "the first h digits were right", and state H is "jammed". Every hypothesis agrees that a jammed lock is worth
nothing, so Phi_h(f) is just the chance of trying each digit at state h, and w_h(g) is g's Bellman error for each digit.
"""

from functools import partial

import numpy as np

from coherl.bilinear import limits
from coherl.bilinear.finite import DiscreteClass
from coherl.bilinear.models.common import Pick, next_values
from coherl.bilinear.worlds import Form, Problem, TabularMDP

# Even the right combination jams the rest of the time, so one episode proves nothing.
BEST_VALUE = 0.6


class CombinationClass(DiscreteClass):
    """Q* for every combination. Hypothesis g is the combination whose digits, in base A, spell g."""

    def __init__(self, actions: int, horizon: int) -> None:
        self.place_values = actions ** np.arange(horizon)
        # The chance that a right digit moves the lock on.
        self.chance = BEST_VALUE ** (1 / max(horizon - 1, 1))
        self.values = self.chance ** np.arange(horizon)[::-1]
        super().__init__(actions**horizon, horizon, actions, np.eye(horizon + 1)[0], reward_noise=0)

    def action_values(self, hypotheses: np.ndarray, h: int, states: np.ndarray) -> np.ndarray:
        digits = hypotheses // self.place_values[h] % self.actions
        is_right = digits[:, None, None] == np.arange(self.actions)
        return is_right * (self.values[h] * (states == h))[:, None]


def combination_lock(
    rng: np.random.Generator, pick: Pick, *, actions: int = 2, horizon: int = 10
) -> Problem:
    limits.require_searchable(actions**horizon, horizon * (horizon + 1) * actions)
    learner = CombinationClass(actions, horizon)

    truth = pick(actions**horizon)
    digits = truth // learner.place_values % actions
    steps, states = np.arange(horizon), np.arange(horizon + 1)
    transitions = np.zeros((horizon + 1, actions, horizon + 1))
    rewards = np.zeros((horizon + 1, actions))
    transitions[steps[:-1], digits[:-1], steps[1:]] = learner.chance
    transitions[:, :, horizon] = 1 - transitions.sum(axis=2)
    rewards[horizon - 1, digits[-1]] = 1
    world = TabularMDP(transitions, np.eye(horizon + 1), rewards, np.eye(horizon + 1)[0], horizon)

    def w(g: int) -> np.ndarray:
        q = np.vstack([learner.action_values(np.array([g]), h, states) for h in range(horizon)])
        return (q - world.backup(next_values(q)))[steps, steps]

    form = Form(w, lambda f: world.occupancy(partial(learner.policy, f))[steps, steps])
    iterations = horizon * (actions - 1) + 1  # each iteration rules out a digit
    batch_size = 20 * (iterations + 10)
    return Problem(learner, world, truth, actions, form, iterations, batch_size)
