"""The probe's linear algebra on 32,768 x 512 features, against NumPy's thin SVD."""

from collections.abc import Iterator

import numpy as np

from coherl import probe
from coherl.bench.harness import Context, Figure, peak_megabytes, seconds_of


def measure(context: Context) -> Iterator[Figure]:
    features = _features()
    ours, svd = context.medians(
        lambda: seconds_of(probe.effective_dimension, features),
        lambda: seconds_of(lambda: np.linalg.svd(features, full_matrices=False)),  # NumPy works in float64 too
    )
    yield Figure("probe of 32,768 x 512", ours, "s", svd, "NumPy's thin SVD")
    yield Figure("probe of 32,768 x 512: peak memory of the process", peak_megabytes(_probe_once), "MB")


def _features() -> np.ndarray:
    return np.maximum(np.random.default_rng(0).standard_normal((2**15, 512), np.float32), 0)


def _probe_once() -> None:
    probe.effective_dimension(_features())
