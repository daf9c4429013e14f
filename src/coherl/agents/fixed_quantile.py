"""QR-DQN's head (Dabney et al. 2018), for `Agent.head`."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from coherl.agents.heads import Apply, of_actions
from coherl.agents.networks import Outputs
from coherl.batch import Batch
from coherl.losses import td
from coherl.support import ranges


@dataclass(frozen=True)
class FixedQuantile:
    """Return quantiles at the midpoints of equal bins."""

    atoms: int = 200
    kappa: float = 1.0

    def __post_init__(self) -> None:
        ranges.sizes(self, atoms=1)
        ranges.above(self, kappa=0)

    @property
    def outputs_per_action(self) -> int:
        return self.atoms

    def q_values(self, values: Array) -> Array:
        return values.mean(axis=2)

    def td_loss(
        self, online: Apply, target: Apply, batch: Batch, key: Array
    ) -> tuple[Array, Outputs]:
        outputs = online(batch.state, None)
        next_quantiles = target(batch.next_state, None).values
        best = of_actions(next_quantiles, self.q_values(next_quantiles).argmax(axis=1))
        targets = batch.reward[:, None] + batch.discount[:, None] * best
        levels = (jnp.arange(self.atoms) + 0.5) / self.atoms
        predicted = of_actions(outputs.values, batch.action)
        # IQN divides its loss by kappa, and QR-DQN does not.
        return self.kappa * td.quantile_huber(predicted, levels, targets, kappa=self.kappa), outputs
