"""The field's remedies for a representation that degrades. Each is a part such as a user could write."""

from coherl.remedies.clipping import Clipped
from coherl.remedies.l2_init import L2Init
from coherl.remedies.layer_norm import LayerNorm
from coherl.remedies.redo import ReDo
from coherl.remedies.shrink_and_perturb import ShrinkAndPerturb
from coherl.remedies.weight_decay import WeightDecay

__all__ = ["Clipped", "L2Init", "LayerNorm", "ReDo", "ShrinkAndPerturb", "WeightDecay"]
