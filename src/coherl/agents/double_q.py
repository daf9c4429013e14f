"""Double Q-learning (van Hasselt et al. 2016), for `Agent.bootstrap`."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array

from coherl.agents import heads
from coherl.agents.heads import Apply, Head
from coherl.agents.networks import Outputs
from coherl.errors import require


@dataclass(frozen=True)
class DoubleQ:
    """The online network chooses the next action, and the target network gives its value."""

    def __call__(self, head: Head, online: Apply, target: Apply, key: Array) -> Apply:
        require(
            getattr(head, "munchausen", None) is None,
            "Munchausen targets choose no next action, so DoubleQ does not go with them. "
            "Bind Agent.bootstrap or Quantile.munchausen to None.",
        )

        def bootstrap(states: Array, taus: Array | None) -> Outputs:
            q_values = head.q_values(online(states, heads.taus(head, key)).values)
            best = jax.lax.stop_gradient(q_values).argmax(axis=1)
            outputs = target(states, taus)
            # Every action gets the outputs of that one, so the head's own choice does not matter.
            chosen = heads.of_actions(outputs.values, best)[:, None]
            return replace(outputs, values=jnp.broadcast_to(chosen, outputs.values.shape))

        return bootstrap
