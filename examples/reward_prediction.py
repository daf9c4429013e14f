"""A further loss with a layer of its own, which predicts the reward from the features."""

from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp

import coherl


@dataclass(frozen=True)
class RewardPrediction:
    def __call__(self, inputs):
        rows, actions = inputs.q_values.shape
        predicted = nn.Dense(actions)(inputs.features)[jnp.arange(rows), inputs.actions]
        errors = predicted - inputs.batch.reward
        return jnp.mean(errors**2), {"reward_error": jnp.abs(errors).mean()}


if __name__ == "__main__":
    losses = [(RewardPrediction(), 0.5)]  # each with its weight
    coherl.train("runs/reward", agent="dqn_adam", gin_files="cartpole.gin", losses=losses)
