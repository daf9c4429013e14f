"""Keeping whole episodes of a dataset out of training."""

import numpy as np

from coherl.data.dataset import Dataset
from coherl.data.rows import FINAL, FIRST, TERMINAL, Window
from coherl.errors import require


def split(dataset: Dataset, window: Window, share: float) -> tuple[np.ndarray, np.ndarray]:
    """The rows that start a transition: those to train on, and those of the held-out `share` of the episodes.

    Which episodes those are depends on the data and the share alone. A larger share includes a smaller one's.
    """
    valid = dataset.transition_rows(window)
    if not share:
        return valid, valid[:0]
    flags = dataset.columns.flags
    # A shard's edge cuts an episode but does not end it, so its two parts stay together.
    is_start = (flags[1:] & FIRST > 0) | (flags[:-1] & (TERMINAL | FINAL) > 0)
    starts = np.append(0, np.flatnonzero(is_start) + 1)
    count = max(round(share * len(starts)), 1)
    is_held_out = np.random.default_rng(0).permutation(len(starts)) < count
    of_valid = is_held_out[np.searchsorted(starts, valid, "right") - 1]
    require(
        of_valid.any() and not of_valid.all(),
        f"--holdout {share:g} takes {count:,} of the {len(starts):,} episodes selected from {dataset.path}, which "
        f"leaves no transition to {'train' if of_valid.any() else 'measure'} on. Change it, or give more data.",
    )
    return valid[~of_valid], valid[of_valid]
