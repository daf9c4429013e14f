"""The three theory commands, and the top 50 successor features of sparse chains with 10,000 states."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from coherl.bench.harness import Context, Figure, in_fresh_process, output_of
from coherl.theory import Chain, from_matrix, graph, successor

STATES, FEATURES = 10_000, 50
# Many repeated singular values, values that are nearly equal, and an LU that would fill in.
CHAINS = ("torus2d", "chain", "random")


def theory(context: Context) -> Iterator[Figure]:
    for action in ("graphs", "four-rooms", "bound"):
        command = "theory", action, "--out", context.scratch / "theory"
        yield Figure(f"coherl theory {action}", context.median_seconds(output_of, *command), "s")
    for name in CHAINS:
        label = f"top {FEATURES} features of {STATES:,} states, {name}"
        yield Figure(label, context.median_seconds(_top_features, name), "s")
        peak = in_fresh_process(_top_features, name)[1]
        yield Figure(f"{label}: peak memory of the process", peak, "MB")


def _top_features(name: str) -> None:
    successor(_random_chain() if name == "random" else graph(name, STATES), FEATURES)


def _random_chain(successors: int = 5) -> Chain:
    rng = np.random.default_rng(0)
    rows = np.repeat(np.arange(STATES), successors)
    columns = rng.integers(STATES, size=STATES * successors)
    probabilities = rng.dirichlet(np.ones(successors), STATES).ravel()
    matrix = sparse.coo_array((probabilities, (rows, columns)), shape=(STATES, STATES))
    return from_matrix(matrix)
