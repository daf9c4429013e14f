"""An agent is a frozen choice of parts: a torso, a head, an optimizer and a regularizer."""

from coherl.agents.definition import Agent
from coherl.agents.double_q import DoubleQ
from coherl.agents.duelling import Duelling
from coherl.agents.fixed_quantile import FixedQuantile
from coherl.agents.heads import Categorical, Munchausen, Quantile, Scalar
from coherl.agents.hl_gauss import HLGauss
from coherl.agents.impala import ImpalaTorso
from coherl.agents.noisy import Noisy
from coherl.agents.optimizers import Adam, RMSProp
from coherl.agents.random_shift import RandomShift
from coherl.agents.torsos import GridTorso, MlpTorso, NatureTorso, TinyTorso

__all__ = [
    "Adam",
    "Agent",
    "Categorical",
    "DoubleQ",
    "Duelling",
    "FixedQuantile",
    "GridTorso",
    "HLGauss",
    "ImpalaTorso",
    "MlpTorso",
    "Munchausen",
    "NatureTorso",
    "Noisy",
    "Quantile",
    "RMSProp",
    "RandomShift",
    "Scalar",
    "TinyTorso",
]
