"""A measure: the share of states whose greedy action has changed since the last iteration."""

import coherl


def policy_churn(run):
    if run.iteration == 0:
        return {"policy_churn": None}
    # The earlier weights come from the run's folder, so a resumed run gives the same numbers.
    states, before = run.probe_states(), run.at(run.iteration - 1)
    return {"policy_churn": (run.actions(states) != before.actions(states)).mean()}


if __name__ == "__main__":
    coherl.train("runs/churn", agent="dqn_adam", gin_files="cartpole.gin", measures=[policy_churn])
