"""Bilinear classes and BiLin-UCB (Du et al. 2021), in NumPy and SciPy. docs/bilinear.md is the manual.

>>> result = run(make("combination-lock", horizon=4))
>>> round(result.gap_closed, 6)
1.0
"""

from coherl.bilinear.algorithm import Iteration, bilin_ucb, default_radius
from coherl.bilinear.checker import Check, check
from coherl.bilinear.experiment import Record, Result, run
from coherl.bilinear.finite import DiscreteClass, FiniteClass, TabularClass
from coherl.bilinear.interface import Batch, ConfidenceSet, Environment, HypothesisClass
from coherl.bilinear.models import MODELS, make
from coherl.bilinear.worlds import Form, Problem, TabularMDP, World

__all__ = [
    "MODELS",
    "Batch",
    "Check",
    "ConfidenceSet",
    "DiscreteClass",
    "Environment",
    "FiniteClass",
    "Form",
    "HypothesisClass",
    "Iteration",
    "Problem",
    "Record",
    "Result",
    "TabularClass",
    "TabularMDP",
    "World",
    "bilin_ucb",
    "check",
    "default_radius",
    "make",
    "run",
]
