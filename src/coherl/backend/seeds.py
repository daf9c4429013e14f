"""Every random stream derives from (seed, purpose, iteration) alone.

So evaluating or probing cannot shift training, and a checkpoint's iteration is its whole random state.
"""

import enum

import jax
import numpy as np


class Purpose(enum.IntEnum):
    INIT = 0
    BATCHES = 1
    UPDATES = 2
    PLAY = 3
    EVALUATION = 4
    PROBE = 5
    ENVIRONMENTS = 6


def generator(seed: int, purpose: Purpose, iteration: int = 0) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, iteration)))


def key(seed: int, purpose: Purpose) -> jax.Array:
    words = generator(seed, purpose).integers(2**32, size=2, dtype=np.uint32)
    return jax.random.wrap_key_data(jax.numpy.asarray(words), impl="threefry2x32")
