"""AdamW with a cosine schedule, which also logs its learning rate."""

from dataclasses import dataclass

import optax

import coherl


@dataclass(frozen=True)
class CosineAdamW:
    peak: float = 1e-3
    decay_updates: int = 25_000
    weight_decay: float = 0.01

    def __call__(self):
        schedule = optax.cosine_decay_schedule(self.peak, self.decay_updates)
        return optax.inject_hyperparams(optax.adamw)(schedule, weight_decay=self.weight_decay)

    def scalars(self, state):
        return {"learning_rate": state.hyperparams["learning_rate"]}


if __name__ == "__main__":
    coherl.train("runs/adamw", agent="dqn_adam", gin_files="cartpole.gin", optimizer=CosineAdamW())
