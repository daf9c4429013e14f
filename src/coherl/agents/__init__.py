"""An agent is a frozen choice of parts: a torso, a head, an optimizer and a regularizer."""

from coherl.agents.agent import Agent
from coherl.agents.heads import Categorical, Munchausen, Quantile, Scalar
from coherl.agents.networks import GridTorso, MlpTorso, NatureTorso, TinyTorso
from coherl.agents.optimizers import Adam, RMSProp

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
