"""A loss on sequences: a layer predicts the discounted sum of the features to come, by K-step TD."""

from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp

import coherl


@dataclass(frozen=True)
class SuccessorFeatures:
    gamma: float = 0.9

    def __call__(self, inputs):
        future, successors = inputs.sequence, nn.Dense(inputs.features.shape[1])
        predicted, steps = successors(inputs.features), future.valid.shape[1]
        later = [inputs.target(future.states[:, k + 1]).features for k in range(steps)]
        wanted = inputs.target_of(successors)(later[-1])  # stands for all that comes after
        for k in reversed(range(steps)):
            wanted = future.valid[:, k, None] * ((1 - self.gamma) * later[k] + self.gamma * wanted)
        return jnp.mean((predicted - wanted) ** 2)


if __name__ == "__main__":
    keywords = {"gin_files": "cartpole.gin", "gin_bindings": "Agent.sequence_steps = 3"}
    losses = [(SuccessorFeatures(), 1.0)]
    coherl.train("runs/successors", agent="dqn_adam", losses=losses, **keywords)
