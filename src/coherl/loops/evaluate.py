"""Scoring a policy on many episodes at once."""

from typing import NamedTuple

import numpy as np

from coherl import progress
from coherl.loops import play
from coherl.loops.settings import Environment, Evaluation


class Episodes(NamedTuple):
    returns: list[float]  # unclipped, in the order that the episodes ended
    lengths: list[int]


def evaluate(
    greedy: play.Greedy, environment: Environment, evaluation: Evaluation, rng: np.random.Generator
) -> Episodes:
    """Starts episodes until the budget is met, and plays every started one to its end or to the step cap.

    Whether an episode counts is settled before it starts, so short ones are not favoured.
    """
    if evaluation.episodes is None:
        # Each environment may run a whole cap past the budget; this holds the total to five budgets or so.
        num_envs = min(max(4 * evaluation.steps // environment.max_episode_steps, 1), evaluation.max_envs)
        budget, unit = evaluation.steps, "steps"
    else:
        num_envs = min(evaluation.episodes, evaluation.max_envs)
        budget, unit = evaluation.episodes, "episodes"

    episodes, steps = Episodes([], []), 0
    counted, returns, lengths = np.ones(num_envs, bool), np.zeros(num_envs), np.zeros(num_envs, int)
    with play.players(environment, num_envs, rng) as players, progress.track("Evaluating", budget, unit) as advance:
        while playing := int(counted.sum()):
            step = players.step(greedy, evaluation.epsilon, counted)
            returns += step.reward
            lengths += 1
            steps += playing
            ended = np.flatnonzero(counted & step.ended)
            advance(playing if evaluation.episodes is None else len(ended))
            for env in ended:
                episodes.returns.append(float(returns[env]))
                episodes.lengths.append(int(lengths[env]))
                returns[env], lengths[env], counted[env] = 0, 0, False
                spent = steps if evaluation.episodes is None else len(episodes.returns) + counted.sum()
                counted[env] = spent < budget
    return episodes
