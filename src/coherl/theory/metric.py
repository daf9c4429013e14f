"""The bisimulation metric of a chain (Ferns et al. 2004, under a fixed policy), and the basis that it gives.

The metric is the fixed point of d(s, t) = |r(s) - r(t)| + gamma W_d(P(s), P(t)), with W the Wasserstein distance.
That is the Bellman equation of a control problem whose states are pairs and whose actions are couplings. Policy
iteration solves it in a few rounds, where applying the equation over and over takes thousands at gamma = 0.99.
"""

import numpy as np
from scipy import optimize, sparse

from coherl import dimension
from coherl.errors import require
from coherl.theory import bases, checks
from coherl.theory.chains import Chain, discounted_sum

MAX_ROUTES = 1_500_000  # pairs of transitions: a grid of about 430 states
_RESIDUAL = 1e-10  # of the largest distance
_RESOLUTION = 1e-8  # of the largest singular value: the metric's own error blurs anything finer
_BATCH_ROUTES = 4000  # in one linear program: the simplex method slows down on large ones
_MAX_ROUNDS = 100


def bisimulation(chain: Chain, k: int | None = None) -> bases.Basis:
    """The top k left singular vectors of the metric's matrix; fewer if bisimilar states lower its rank."""
    k = checks.feature_count(k, chain.states)
    # Symmetric, so right vectors are left ones too.
    spectrum = dimension.spectrum([bisimulation_metric(chain)])
    rank = spectrum.rank(_RESOLUTION)
    require(rank, "The bisimulation basis is empty, since every state has the same reward.")
    values = spectrum.values[:rank]
    tied = np.append(-np.diff(values) <= _RESOLUTION * values[0], False)
    return bases.from_svd(spectrum.vectors[:, :rank], values, tied, k)


def bisimulation_metric(chain: Chain) -> np.ndarray:
    """[S, S] distances, which satisfy the fixed-point equation to 1e-10 of the largest."""
    successors = np.diff(chain.transitions.indptr).astype(np.int64)
    routes = int(successors.sum() ** 2 - successors @ successors) // 2
    require(routes <= MAX_ROUTES, "This chain is too large for bisimulation features.")
    rewards, distances = chain.required_rewards(), np.zeros((chain.states, chain.states))
    if np.ptp(rewards) == 0:
        return distances
    left, right = np.triu_indices(chain.states, 1)
    gaps = np.abs(rewards[left] - rewards[right])
    # A route carries mass from a successor of a pair's first state to a successor of its second.
    supply, demand = chain.transitions[left], chain.transitions[right]
    sizes = successors[left] * successors[right]
    starts, pair = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(left)), sizes)
    row, column = np.divmod(np.arange(routes) - starts[pair], successors[right][pair])
    sent, received = supply.indptr[pair] + row, demand.indptr[pair] + column
    source, target = supply.indices[sent], demand.indices[received]
    equations = np.stack([sent, supply.nnz + received], axis=1)
    marginals = np.append(supply.data, demand.data)
    batches = np.split(np.arange(routes), np.unique(starts[pair[::_BATCH_ROUTES]])[1:])
    pair_index = np.full_like(distances, -1, dtype=np.int64)
    pair_index[left, right] = pair_index[right, left] = np.arange(len(left))
    next_pair = pair_index[source, target]

    # A lower bound, and a good first guess.
    current = np.abs(chain.values[left] - chain.values[right])
    for _ in range(_MAX_ROUNDS):
        distances[left, right] = distances[right, left] = current
        costs = distances[source, target]
        scaled = costs * (100 / (costs.max() or 1.0))  # the solver's tolerance is absolute
        mass = np.hstack([_transport(scaled[part], equations[part], marginals) for part in batches])
        improved = gaps + chain.gamma * np.bincount(pair, mass * costs)
        if np.abs(improved - current).max() <= _RESIDUAL * current.max():
            return distances
        apart = (next_pair >= 0) & (mass > 0)  # walks that have met stay together, at no cost
        coupled = sparse.csr_array(
            (mass[apart], (pair[apart], next_pair[apart])), shape=(len(left),) * 2
        )
        current = discounted_sum(coupled, gaps, chain.gamma)
    raise RuntimeError(f"The bisimulation metric did not converge in {_MAX_ROUNDS} rounds.")


def _transport(costs: np.ndarray, equations: np.ndarray, marginals: np.ndarray) -> np.ndarray:
    """[routes] the masses of many small cheapest couplings, solved as one linear program by SciPy's HiGHS.

    `equations` [routes, 2] are the two `marginals` to which each route's mass adds.
    """
    used, numbers = np.unique(equations.ravel(), return_inverse=True)
    matrix = sparse.csc_array((np.ones(len(numbers)), numbers, np.arange(0, len(numbers) + 1, 2)))
    options = {f"{side}_feasibility_tolerance": 1e-10 for side in ("primal", "dual")}
    options["presolve"] = False
    result = optimize.linprog(
        costs, A_eq=matrix, b_eq=marginals[used], method="highs-ds", options=options
    )
    if not result.success:
        raise RuntimeError(f"A transport problem failed: {result.message}")
    return result.x
