"""The TD loss on held-out episodes, beside that on the episodes that training sees."""

from typing import NamedTuple

import numpy as np

from coherl.agents import Agent, Params, core
from coherl.batch import Spec
from coherl.data import holdout, rows
from coherl.data.rows import Window
from coherl.replay import Dataset
from coherl.runs.folder import Metrics
from coherl.training import probing

_TRANSITIONS = 8192  # on each side, at most
_BATCH_TRANSITIONS = 64


class Samples(NamedTuple):
    """Rows of a dataset that start a transition. They are the same at every iteration, and for every seed."""

    dataset: Dataset
    window: Window
    seen: np.ndarray
    heldout: np.ndarray

    def measure(self, agent: Agent, spec: Spec, params: Params, target_params: Params) -> Metrics:
        def mean_loss(numbers: np.ndarray) -> float:
            total, data = 0.0, self.dataset
            for start in range(0, len(numbers), _BATCH_TRANSITIONS):
                part = numbers[start : start + _BATCH_TRANSITIONS]
                padded = np.resize(part, _BATCH_TRANSITIONS)  # so that it compiles once
                batch = rows.transitions(data.frames.get, data.columns, padded, self.window)
                losses = core.td_losses(agent, spec, params, target_params, batch, np.uint32(start))
                total += float(np.asarray(losses)[: len(part)].sum(dtype=np.float64))
            return total / len(numbers)

        seen, held_out = mean_loss(self.seen), mean_loss(self.heldout)
        line = {"heldout_td_loss": held_out, "seen_td_loss": seen, "heldout_gap": held_out - seen}
        return {name: value if np.isfinite(value) else None for name, value in line.items()}


def choose(dataset: Dataset, window: Window, share: float) -> Samples:
    sides = holdout.split(dataset, window, share)
    return Samples(dataset, window, *(probing.draw(side, _TRANSITIONS) for side in sides))
