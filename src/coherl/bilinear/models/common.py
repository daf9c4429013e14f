"""Parts that several models use."""

from collections.abc import Callable

import numpy as np

from coherl.bilinear import limits
from coherl.bilinear.finite import greedy_values
from coherl.bilinear.worlds import TabularMDP

Pick = Callable[[int], int]  # the size of the class -> the index of the truth

REWARD_NOISE = 0.3
ACTION_REWARD = 0.2  # beside 1 for the state


def require_low_rank(hypotheses: int, horizon: int, states: int, actions: int, rank: int) -> None:
    limits.require_searchable(hypotheses, horizon * states * actions)
    limits.require_fits((states, actions, rank), (horizon, states, actions))


def mdp(mixing: np.ndarray, emission: np.ndarray, rewards: np.ndarray, horizon: int) -> TabularMDP:
    """With noisy rewards, and any state as likely a start as another."""
    return TabularMDP(mixing, emission, rewards, uniform(len(rewards)), horizon, REWARD_NOISE)


def uniform(count: int) -> np.ndarray:
    return np.full(count, 1 / count)


def peaked(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Random distributions over the last axis, each with most of its mass on one or two outcomes."""
    return rng.dirichlet(uniform(shape[-1]), size=shape[:-1])


def delayed_rewards(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Random rewards [..., A] that depend mostly on the state, so that a good policy has to plan."""
    return rng.uniform(-1, 1, (*shape[:-1], 1)) + ACTION_REWARD * rng.uniform(-1, 1, shape)


def members(labels: np.ndarray, groups: int) -> np.ndarray:
    """[K, S] the uniform distribution over the states of each group, from each state's label [S]."""
    is_member = labels == np.arange(groups)[:, None]
    return is_member / is_member.sum(axis=1, keepdims=True)


def plan(
    backup: Callable[[np.ndarray], np.ndarray], count: int, states: int, horizon: int
) -> np.ndarray:
    """[F, H, S, A] optimal Q tables of F models, whose `backup` takes values [F, S] to r + E V, [F, S, A]."""
    tables = [backup(np.zeros((count, states)))]
    while len(tables) < horizon:
        tables.append(backup(greedy_values(tables[-1])))
    return np.stack(tables[::-1], axis=1)


def next_values(tables: np.ndarray) -> np.ndarray:
    """[H, S] V_{h+1} of one hypothesis, from its Q tables [H, S, A]."""
    return np.concatenate([tables[1:].max(axis=2), np.zeros((1, tables.shape[1]))])
