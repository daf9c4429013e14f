"""Feature drift: how far each state's features turn between one kept iteration and the next."""

import itertools

import numpy as np

import coherl


def feature_drift(before, after, states):
    """The mean cosine between a state's old and new features. 1 is no drift."""
    old, new = before.features(states), after.features(states)
    lengths = np.linalg.norm(old, axis=1) * np.linalg.norm(new, axis=1)
    return np.mean((old * new).sum(axis=1) / np.maximum(lengths, 1e-12))


if __name__ == "__main__":
    keywords = {"gin_files": "cartpole.gin", "gin_bindings": "Run.keep_weights_every = 1"}
    run = coherl.train("runs/drift", agent="dqn_adam", **keywords)
    states = run.probe_states()
    for before, after in itertools.pairwise(map(run.at, range(run.iteration + 1))):
        print(f"iteration {after.iteration}: {feature_drift(before, after, states):.4f}")
