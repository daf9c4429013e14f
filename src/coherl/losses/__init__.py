"""TD losses and feature penalties: arrays in, arrays out."""

from coherl.losses.penalties import LogSumExp, PenaltyInputs, feature_penalty

__all__ = ["LogSumExp", "PenaltyInputs", "feature_penalty"]
