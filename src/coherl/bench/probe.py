"""The probe on 32,768 x 512 features against NumPy's thin SVD, and on a million rows from a memory map."""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from coherl import probe
from coherl.bench.harness import Context, Figure, peak_megabytes, seconds_of

_UNITS = 512
_MANY_STATES = 1_000_000


def measure(context: Context) -> Iterator[Figure]:
    features = _features()
    trained = features * (np.arange(_UNITS) % 3 > 0)  # as after some training
    ours, with_dead_units, svd = context.medians(
        lambda: seconds_of(probe.effective_dimension, features),
        lambda: seconds_of(probe.effective_dimension, trained),
        # NumPy works in float64 too.
        lambda: seconds_of(lambda: np.linalg.svd(features, full_matrices=False)),
    )
    yield Figure("probe of 32,768 x 512", ours, "s", svd, "NumPy's thin SVD")
    yield Figure("probe of 32,768 x 512, a third of the units dead", with_dead_units, "s")
    yield Figure(
        "probe of 32,768 x 512: peak memory of the process", peak_megabytes(_probe_once), "MB"
    )

    path, seconds = context.scratch / "features.npy", context.scratch / "seconds.npy"
    _write(path)
    peak = peak_megabytes(functools.partial(_probe_file, path, seconds))
    tenth, whole = np.load(seconds).tolist()
    yield Figure(
        "probe of 1,000,000 x 512 from a memory map",
        whole,
        "s",
        10 * tenth,
        "ten times a tenth of it",
    )
    yield Figure(
        "probe of 1,000,000 x 512: peak memory of the process",
        peak,
        "MB",
        path.stat().st_size / 1e6,
        "file",
    )
    path.unlink()


def _features(states: int = 2**15, seed: int = 0) -> np.ndarray:
    return np.maximum(np.random.default_rng(seed).standard_normal((states, _UNITS), np.float32), 0)


def _probe_once() -> None:
    probe.effective_dimension(_features())


def _write(path: Path, parts: int = 100) -> None:
    with path.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (_MANY_STATES, _UNITS)}
        np.lib.format.write_array_header_1_0(file, header)
        for part in range(parts):
            file.write(_features(_MANY_STATES // parts, seed=part).data)


def _probe_file(path: Path, seconds: Path) -> None:
    """Leaves its timings in a file, so that one long run gives both time and memory."""
    features = np.load(path, mmap_mode="r")
    np.save(
        seconds,
        [
            seconds_of(probe.effective_dimension, rows)
            for rows in (features[: len(features) // 10], features)
        ],
    )
