"""The baseline that needs no structure: act at random, and judge every policy by importance sampling."""

import numpy as np

from coherl.bilinear import limits
from coherl.bilinear.algorithm import play
from coherl.bilinear.finite import DiscreteClass
from coherl.bilinear.interface import Environment


def trajectory_tree(
    hypotheses: DiscreteClass, environment: Environment, episodes: int, rng: np.random.Generator
) -> int:
    """The hypothesis whose greedy policy has the highest estimated value (Kearns, Mansour and Ng 2000)."""
    actions = hypotheses.actions
    batches = play(
        environment,
        lambda h, states: rng.integers(actions, size=len(states)),
        hypotheses.horizon,
        episodes,
        rng,
    )
    # The others add nothing.
    rewarded = np.flatnonzero(np.any([batch.reward for batch in batches], axis=0))

    def estimates(part: np.ndarray) -> np.ndarray:
        total, weight = np.zeros(len(part)), np.ones((len(part), len(rewarded))) / episodes
        for batch in batches:
            greedy = hypotheses.action_values(part, batch.h, batch.state[rewarded]).argmax(axis=2)
            weight *= actions * (greedy == batch.action[rewarded])
            total += weight @ batch.reward[rewarded]
        return total

    parts = limits.chunks(np.arange(len(hypotheses)), max(len(rewarded), 1) * actions)
    return int(np.concatenate([estimates(part) for part in parts]).argmax())
