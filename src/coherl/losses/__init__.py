"""TD losses and feature penalties: arrays in, arrays out."""

from coherl.losses.leverage import Leverage
from coherl.losses.penalties import CQL, DR3, FeatureNorm, LogSumExp, PenaltyInputs, feature_penalty

__all__ = ["CQL", "DR3", "FeatureNorm", "Leverage", "LogSumExp", "PenaltyInputs", "feature_penalty"]
