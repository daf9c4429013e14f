"""The theory of Le Lan et al. (2022) on finite chains, in float64 NumPy and SciPy. See docs/theory.md.

>>> chain = graph("torus1d", 100).with_rewards("gaussian")
>>> basis = successor(chain, 5)
>>> basis.d_eff.round(6).tolist(), basis.tied.tolist()
([1.0, 3.0, 3.0, 5.0, 5.0], [False, True, False, True, False])
>>> risk = excess_risk(basis, chain.values, sample(chain, 300, labels="gaussian", sigma=0.1))
>>> bound = theorem1(basis, chain.values, 300, sigma=0.1)
>>> bool(bound.condition_holds.all() and (risk.excess <= bound.total).all())
True
"""

from coherl.theory.bases import Basis, features, krylov, random_features, tabular
from coherl.theory.bounds import Bound, Heuristic, heuristic, samples_needed, theorem1, theorem2
from coherl.theory.chains import Chain, from_matrix
from coherl.theory.metric import bisimulation, bisimulation_metric
from coherl.theory.montecarlo import Risk, Sample, excess_risk, sample
from coherl.theory.spectral import successor
from coherl.theory.worlds import GRAPHS, four_rooms, graph, grid, load, toy_text

__all__ = [
    "GRAPHS",
    "Basis",
    "Bound",
    "Chain",
    "Heuristic",
    "Risk",
    "Sample",
    "bisimulation",
    "bisimulation_metric",
    "excess_risk",
    "features",
    "four_rooms",
    "from_matrix",
    "graph",
    "grid",
    "heuristic",
    "krylov",
    "load",
    "random_features",
    "sample",
    "samples_needed",
    "successor",
    "tabular",
    "theorem1",
    "theorem2",
    "toy_text",
]
