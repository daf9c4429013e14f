"""Effective dimension of any model's features, and their error. Importing this loads neither JAX nor the emulator."""

from coherl.probe.fitting import ValueFit, value_fit
from coherl.probe.measuring import ProbeWarning, Result, effective_dimension
from coherl.probe.measuring import require_enough_states as require_enough_states

__all__ = ["ProbeWarning", "Result", "ValueFit", "effective_dimension", "value_fit"]
