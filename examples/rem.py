"""Random Ensemble Mixture (Agarwal et al. 2020): Q-learning on a random mix of several outputs."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax

import coherl


@dataclass(frozen=True)
class REM:
    outputs_per_action: int = 200

    def q_values(self, values):  # [B, A] from [B, A, outputs_per_action]
        return values.mean(axis=2)

    def td_loss(self, online, target, batch, key):
        draws = jax.random.uniform(key, (self.outputs_per_action,))
        mix = draws / draws.sum()
        outputs = online(batch.state)
        predicted = (outputs.values @ mix)[jnp.arange(len(batch.action)), batch.action]
        best_next = (target(batch.next_state).values @ mix).max(axis=1)
        losses = optax.huber_loss(predicted, batch.reward + batch.discount * best_next)
        return losses, outputs, {"ensemble_spread": outputs.values.std(axis=2).mean()}


if __name__ == "__main__":
    coherl.train("runs/rem", agent="dqn_adam", gin_files="cartpole.gin", head=REM())
