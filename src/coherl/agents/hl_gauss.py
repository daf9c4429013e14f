"""HL-Gauss (Imani and White 2018; Farebrother et al. 2024), for `Agent.head`."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from coherl.agents.heads import Apply, of_actions
from coherl.agents.networks import Outputs
from coherl.batch import Batch
from coherl.errors import require
from coherl.losses import td
from coherl.support import ranges


@dataclass(frozen=True)
class HLGauss:
    """DQN's target, blurred by a Gaussian into a histogram and learned by cross-entropy."""

    bins: int = 51
    v_min: float = -10.0  # the first bin's lower edge
    v_max: float = 10.0
    sigma_bins: float = 0.75  # the Gaussian's standard deviation, in widths of a bin

    def __post_init__(self) -> None:
        ranges.sizes(self, bins=2)
        ranges.above(self, sigma_bins=0)
        require(self.v_min < self.v_max, "HLGauss.v_min must be below HLGauss.v_max.")

    @property
    def outputs_per_action(self) -> int:
        return self.bins

    def q_values(self, values: Array) -> Array:
        edges = jnp.linspace(self.v_min, self.v_max, self.bins + 1)
        return (jax.nn.softmax(values) * (edges[:-1] + edges[1:]) / 2).sum(axis=2)

    def histogram(self, targets: Array) -> Array:
        """[B, bins] probabilities for `targets` [B]. One beyond the support counts as its nearer end."""
        place = self.bins * jnp.clip((targets - self.v_min) / (self.v_max - self.v_min), 0, 1)
        scores = (jnp.arange(self.bins + 1) - place[:, None]) / self.sigma_bins
        masses = jnp.maximum(jnp.diff(jax.scipy.special.ndtr(scores)), 0)  # against rounding
        return masses / masses.sum(axis=1, keepdims=True)

    def td_loss(
        self, online: Apply, target: Apply, batch: Batch, key: Array
    ) -> tuple[Array, Outputs]:
        outputs = online(batch.state, None)
        next_value = self.q_values(target(batch.next_state, None).values).max(axis=1)
        targets = self.histogram(batch.reward + batch.discount * next_value)
        return td.categorical(of_actions(outputs.values, batch.action), targets), outputs
