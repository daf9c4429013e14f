"""An agent is a frozen choice of parts: a torso, a head, an optimizer and a regularizer.

Gin knows each part in `__all__` by its name. docs/extending.md shows how to write your own.
"""

from coherl.agents.cloning import BCQ, Cloning
from coherl.agents.definition import Agent, Params, TrainState
from coherl.agents.heads import (
    Categorical,
    DoubleQ,
    FixedQuantile,
    HLGauss,
    Munchausen,
    Quantile,
    Scalar,
)
from coherl.agents.hooks import HookInputs, RandomShift
from coherl.agents.layers import Layers, Noisy
from coherl.agents.networks import Duelling, Outputs
from coherl.agents.optimizers import Adam, RAdam, RMSProp
from coherl.agents.spr import SPR, SPRFeatures
from coherl.agents.torsos import GridTorso, ImpalaTorso, MlpTorso, NatureTorso, TinyTorso
from coherl.agents.wiring import Wiring
from coherl.batch import Batch, Sequences
from coherl.losses import PenaltyInputs

# What a part is given. These are public, but are not parts.
INPUTS = (Batch, HookInputs, Layers, Outputs, Params, PenaltyInputs, Sequences, TrainState, Wiring)

__all__ = [
    "BCQ",
    "SPR",
    "Adam",
    "Agent",
    "Batch",
    "Categorical",
    "Cloning",
    "DoubleQ",
    "Duelling",
    "FixedQuantile",
    "GridTorso",
    "HLGauss",
    "HookInputs",
    "ImpalaTorso",
    "Layers",
    "MlpTorso",
    "Munchausen",
    "NatureTorso",
    "Noisy",
    "Outputs",
    "Params",
    "PenaltyInputs",
    "Quantile",
    "RAdam",
    "RMSProp",
    "RandomShift",
    "SPRFeatures",
    "Scalar",
    "Sequences",
    "TinyTorso",
    "TrainState",
    "Wiring",
]
