"""Linear Q-functions that the Bellman backup T keeps linear: w_h(g) = g_h - T(g_{h+1}), and Phi_h(f) = E_f phi."""

from functools import partial

import numpy as np

from coherl.bilinear import limits
from coherl.bilinear.finite import DiscreteClass, greedy_values
from coherl.bilinear.models import common
from coherl.bilinear.worlds import Form, Problem
from coherl.errors import require

OWN_SHARE = 0.2  # of a state's features; the rest comes from its region
STAKES = np.linspace(0.5, 1.5, 4)


class LinearClass(DiscreteClass):
    """Q_g(h, s, a) = <weights[g, h], features[s, a]>."""

    def __init__(self, features: np.ndarray, weights: np.ndarray) -> None:
        self.features, self.weights = features, weights  # [S, A, d] and [F, H, d]
        (count, horizon, _), (states, actions, _) = weights.shape, features.shape
        super().__init__(count, horizon, actions, common.uniform(states), common.REWARD_NOISE)

    def action_values(self, hypotheses: np.ndarray, h: int, states: np.ndarray) -> np.ndarray:
        return _action_values(self.weights[hypotheses, h], self.features[states])


class _Candidates:
    """F linear MDPs on the same features. Each feature has a reward, and leads to a distribution over regions.

    A region is home to two features with similar rewards. An action there is mostly one of the two, and partly a
    random blend of all d, so that no two states are alike.
    """

    def __init__(self, rng: np.random.Generator, count: int, states: int, actions: int, d: int):
        regions = max(d // 2, 1)
        limits.require_fits((count, d, regions))
        # What does not depend on the number of states is drawn first, so a seed is the same task at every size.
        rank, home = np.divmod(np.arange(d), regions)
        rewards = common.delayed_rewards(rng, count, regions, rank[-1] + 1)
        self.rewards = rewards[:, home, rank]  # [F, d]
        self.destinations = common.peaked(rng, count, d, regions)  # [F, d, K]

        region = np.arange(states) % regions
        order = rng.permuted(np.tile(np.arange(actions), (states, 1)), axis=1)
        main = region[:, None] + regions * (order % np.bincount(home)[region, None])  # [S, A]
        one_hot, blend = main[..., None] == np.arange(d), common.peaked(rng, states, actions, d)
        self.features = (1 - OWN_SHARE) * one_hot + OWN_SHARE * blend  # [S, A, d] on the simplex
        self.regions = common.members(region, regions)  # [K, S]

    def backup(self, models: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """T(w) for weights [G, d], each in its own one of `models` [G]."""
        by_region = greedy_values(_action_values(weights, self.features)) @ self.regions.T
        return self.rewards[models] + np.einsum("gkr,gr->gk", self.destinations[models], by_region)

    def optimal_weights(self, horizon: int) -> np.ndarray:
        """[F, H, d]"""
        count, d = self.rewards.shape
        limits.require_fits((count, horizon, d))
        weights = np.zeros((count, horizon + 1, d))
        for part in limits.chunks(np.arange(count), self.features[..., 0].size):
            for h in reversed(range(horizon)):
                weights[part, h] = self.backup(part, weights[part, h + 1])
        return weights[:, :-1]


def staked_mdp(
    stakes: np.ndarray,
    rng: np.random.Generator,
    pick: common.Pick,
    *,
    states: int = 100,
    actions: int = 4,
    dimension: int = 8,
    horizon: int = 4,
    hypotheses: int = 1000,
) -> Problem:
    """With one stake, a linear MDP: P(s' | s, a) = <phi(s, a), mu(s')> and r = <phi, theta>, for random mu and theta.

    With more it is Bellman complete, yet not a linear MDP. A state is then a place in a linear MDP and a stake that
    multiplies its features. The stake takes a fair random walk, at a rate that is arbitrary in (s, a), so P is not
    linear in the features. But every V_w is proportional to the stake, and only its mean reaches the backup.
    """
    levels = len(stakes)
    least = levels * dimension
    require(states >= least, f"This model needs at least {least} states at this dimension.")
    require(states % levels == 0, f"This model needs a multiple of {levels} states.")
    common.require_low_rank(hypotheses, horizon, states, actions, least)
    models = _Candidates(rng, hypotheses, states // levels, actions, dimension)
    place, level = np.divmod(np.arange(states), levels)
    features = stakes[level, None, None] * models.features[place]
    learner = LinearClass(features, models.optimal_weights(horizon))

    stay = np.eye(levels)
    move = (np.eye(levels, k=1) + np.eye(levels, k=-1)) / 2
    move[[0, -1]] = stay[[0, -1]]  # a fair walk has to stop at its ends
    rate = rng.random((states, actions, 1))
    walk = rate * move[level, None] + (1 - rate) * stay[level, None]  # [S, A, levels]
    mixing = (models.features[place][..., None] * walk[:, :, None]).reshape(states, actions, -1)

    truth = pick(hypotheses)
    emission = np.kron(models.destinations[truth] @ models.regions, stay)
    world = common.mdp(mixing, emission, features @ models.rewards[truth], horizon)

    def w(g: int) -> np.ndarray:
        following = np.vstack([learner.weights[g, 1:], np.zeros(dimension)])
        return learner.weights[g] - models.backup(np.full(horizon, truth), following)

    form = Form(w, lambda f: np.tensordot(world.occupancy(partial(learner.policy, f)), features))
    return Problem(learner, world, truth, dimension, form, iterations=max(20, 3 * dimension))


def _action_values(weights: np.ndarray, features: np.ndarray) -> np.ndarray:
    """[G, n, A] from weights [G, d] and features [n, A, d]."""
    states, actions, d = features.shape
    # Actions lead in memory, where the maximum over them is quick.
    values = features.swapaxes(0, 1).reshape(-1, d) @ weights.T  # [A * n, G]
    return values.reshape(actions, states, len(weights)).T
