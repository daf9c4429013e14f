"""Every so often, the output layer and the optimizer start afresh (after Nikishin et al. 2022)."""

from dataclasses import dataclass

import coherl


@dataclass(frozen=True)
class ResetOutputs:
    period_updates: int = 8000

    def __call__(self, state, inputs):
        weights = dict(state.params["params"])
        for name, *_ in inputs.wiring["features"].outgoing:
            weights[name] = inputs.fresh.params["params"][name]
        return state._replace(
            params=state.params | {"params": weights},
            optimizer_state=inputs.fresh.optimizer_state,
        )


if __name__ == "__main__":
    coherl.train("runs/reset", agent="dqn_adam", gin_files="cartpole.gin", hooks=[ResetOutputs()])
