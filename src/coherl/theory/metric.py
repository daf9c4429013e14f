"""The bisimulation metric of a chain (Ferns et al. 2004, under a fixed policy), and the basis that it gives.

The metric is the fixed point of d(s, t) = |r(s) - r(t)| + gamma W_d(P(s), P(t)), with W the Wasserstein distance.
That is the Bellman equation of a control problem whose states are pairs and whose actions are couplings. Policy
iteration solves it in a few rounds, where applying the equation over and over takes thousands at gamma = 0.99.
"""

from dataclasses import dataclass

import numpy as np
from scipy import optimize, sparse

from coherl import dimension
from coherl.errors import require
from coherl.theory import bases, checks
from coherl.theory.chains import Chain, discounted_sum

MAX_ROUTES = 1_500_000  # over all pairs of states, the product of their numbers of successors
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
    require(
        routes <= MAX_ROUTES,
        f"The bisimulation metric of this chain has {routes:,} pairs of transitions, and the limit is "
        f"{MAX_ROUTES:,} (a grid of about 430 states). Choose another representation.",
    )
    rewards, distances = chain.required_rewards(), np.zeros((chain.states, chain.states))
    if np.ptp(rewards) == 0:
        return distances
    left, right = np.triu_indices(chain.states, 1)
    gaps = np.abs(rewards[left] - rewards[right])
    transport = Transport.between(chain.transitions, left, right)
    pair_index = np.full_like(distances, -1, dtype=np.int64)
    pair_index[left, right] = pair_index[right, left] = np.arange(len(left))
    next_pair = pair_index[transport.source, transport.target]

    # A lower bound, and a good first guess.
    current = np.abs(chain.values[left] - chain.values[right])
    for _ in range(_MAX_ROUNDS):
        distances[left, right] = distances[right, left] = current
        costs = distances[transport.source, transport.target]
        mass = transport.solve(costs)
        improved = gaps + chain.gamma * np.bincount(transport.pair, mass * costs)
        if np.abs(improved - current).max() <= _RESIDUAL * current.max():
            return distances
        apart = (next_pair >= 0) & (mass > 0)  # walks that have met stay together, at no cost
        coupled = sparse.csr_array(
            (mass[apart], (transport.pair[apart], next_pair[apart])), shape=(len(left),) * 2
        )
        current = discounted_sum(coupled, gaps, chain.gamma)
    raise RuntimeError(f"The bisimulation metric did not converge in {_MAX_ROUNDS} rounds.")


@dataclass(frozen=True)
class Transport:
    """Many small transport problems, solved together as block-diagonal linear programs by SciPy's HiGHS.

    A route carries mass from a successor of a pair's first state to a successor of its second.
    """

    pair: np.ndarray  # [routes] ascending
    source: np.ndarray  # [routes] states
    target: np.ndarray  # [routes] states
    # Routes, and the equations on their marginals.
    batches: list[tuple[slice, sparse.csc_array, np.ndarray]]

    @classmethod
    def between(cls, rows: sparse.csr_array, left: np.ndarray, right: np.ndarray) -> "Transport":
        """The problems from each distribution `rows[left[i]]` to `rows[right[i]]`."""
        supply, demand = rows[left], rows[right]
        widths = np.diff(demand.indptr)
        sizes = np.diff(supply.indptr) * widths
        starts = np.append(0, np.cumsum(sizes))
        pair = np.repeat(np.arange(len(left)), sizes)
        row, column = np.divmod(np.arange(len(pair)) - starts[pair], widths[pair])
        sent, received = supply.indptr[pair] + row, demand.indptr[pair] + column

        batches = []
        edges = np.unique(np.append(starts[pair[::_BATCH_ROUTES]], len(pair)))
        for routes in map(slice, edges[:-1], edges[1:]):
            equations = np.stack([sent[routes], supply.nnz + received[routes]], axis=1).ravel()
            used, numbers = np.unique(equations, return_inverse=True)
            matrix = sparse.csc_array(
                (np.ones(len(numbers)), numbers, np.arange(0, len(numbers) + 1, 2))
            )
            marginals = np.append(
                supply.data[used[used < supply.nnz]],
                demand.data[used[used >= supply.nnz] - supply.nnz],
            )
            batches.append((routes, matrix, marginals))
        return cls(pair, supply.indices[sent], demand.indices[received], batches)

    def solve(self, costs: np.ndarray) -> np.ndarray:
        """[routes] the masses of the cheapest couplings, for the costs [routes] of a unit of mass."""
        mass = np.empty(len(costs))
        scaled = costs * (100 / (costs.max() or 1.0))  # the solver's tolerance is absolute
        options = {
            "presolve": False,
            "dual_feasibility_tolerance": 1e-10,
            "primal_feasibility_tolerance": 1e-10,
        }
        for routes, matrix, marginals in self.batches:
            result = optimize.linprog(
                scaled[routes], A_eq=matrix, b_eq=marginals, method="highs-ds", options=options
            )
            if not result.success:
                raise RuntimeError(f"A transport problem failed: {result.message}")
            mass[routes] = result.x
        return mass
