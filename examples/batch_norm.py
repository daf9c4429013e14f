"""A torso of ordinary Flax layers, with BatchNorm."""

from dataclasses import dataclass

import flax.linen as nn

import coherl


@dataclass(frozen=True)
class BatchNormTorso:
    width: int = 128  # of the feature layer, which follows the torso
    hidden: int = 128

    def __call__(self, states, layers):
        x = nn.Dense(self.hidden)(states.reshape(len(states), -1))
        x = nn.BatchNorm(use_running_average=not layers.training)(x)
        return layers.activate("hidden", x)


if __name__ == "__main__":
    coherl.train("runs/norm", agent="dqn_adam", gin_files="cartpole.gin", torso=BatchNormTorso())
