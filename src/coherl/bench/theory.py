"""The three theory commands, and the top 50 successor features of sparse chains with 10,000 states."""

import functools
import subprocess
import sys
from collections.abc import Iterator

import numpy as np
from scipy import sparse

from coherl import theory
from coherl.bench.harness import Context, Figure, peak_megabytes, seconds_of

STATES, FEATURES = 10_000, 50
# Many repeated singular values, values that are nearly equal, and an LU that would fill in.
CHAINS = ("torus2d", "chain", "random")


def measure(context: Context) -> Iterator[Figure]:
    for action in ("graphs", "four-rooms", "bound"):
        command = [
            sys.executable,
            "-m",
            "coherl",
            "theory",
            action,
            "--out",
            str(context.scratch / "theory"),
        ]
        run = functools.partial(subprocess.run, command, check=True, capture_output=True)
        yield Figure(
            f"coherl theory {action}", context.medians(functools.partial(seconds_of, run))[0], "s"
        )
    for name in CHAINS:
        label = f"top {FEATURES} features of {STATES:,} states, {name}"
        yield Figure(
            label, context.medians(functools.partial(seconds_of, _top_features, name))[0], "s"
        )
        yield Figure(
            f"{label}: peak memory of the process", peak_megabytes(_top_features, name), "MB"
        )


def _top_features(name: str) -> None:
    theory.successor(_random_chain() if name == "random" else theory.graph(name, STATES), FEATURES)


def _random_chain(successors: int = 5) -> theory.Chain:
    rng = np.random.default_rng(0)
    rows = np.repeat(np.arange(STATES), successors)
    columns = rng.integers(STATES, size=STATES * successors)
    probabilities = rng.dirichlet(np.ones(successors), STATES).ravel()
    return theory.from_matrix(
        sparse.coo_array((probabilities, (rows, columns)), shape=(STATES, STATES))
    )
