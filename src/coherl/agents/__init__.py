"""An agent is a frozen choice of parts: a torso, a head, an optimizer and a regularizer."""

from coherl.agents.definition import Agent
from coherl.agents.heads import Categorical, Munchausen, Quantile, Scalar
from coherl.agents.optimizers import Adam, RMSProp
from coherl.agents.torsos import GridTorso, MlpTorso, NatureTorso, TinyTorso

__all__ = [
    "Adam",
    "Agent",
    "Categorical",
    "GridTorso",
    "MlpTorso",
    "Munchausen",
    "NatureTorso",
    "Quantile",
    "RMSProp",
    "Scalar",
    "TinyTorso",
]
