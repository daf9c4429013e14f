"""The probe on 32,768 x 512 features against NumPy's thin SVD, and on a million rows from a memory map."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from coherl.bench.harness import Context, Figure, in_fresh_process, seconds_of
from coherl.probe import effective_dimension, fitting, matrix

_UNITS = 512
_MANY_STATES = 1_000_000


def probe(context: Context) -> Iterator[Figure]:
    features = _features()
    trained = features * (np.arange(_UNITS) % 3 > 0)  # as after some training
    probed = matrix.of(features), effective_dimension(features), np.float64(features[:, 0] ** 2)
    fits, ours, with_dead_units, svd = context.medians(
        lambda: seconds_of(fitting.summary, *probed),
        lambda: seconds_of(effective_dimension, features),
        lambda: seconds_of(effective_dimension, trained),
        # NumPy works in float64 too.
        lambda: seconds_of(lambda: np.linalg.svd(features, full_matrices=False)),
    )
    name = "probe of 32,768 x 512"
    yield Figure(name, ours, "s", svd, "NumPy's thin SVD")
    yield Figure("fit_approximation and fit_estimation on those", fits, "s", ours, "the probe")
    yield Figure(f"{name}, a third of the units dead", with_dead_units, "s")
    yield Figure(f"{name}: peak memory of the process", in_fresh_process(_probe_once)[1], "MB")

    name, path = "probe of 1,000,000 x 512", context.scratch / "features.npy"
    file = np.lib.format.open_memmap(path, "w+", np.float32, (_MANY_STATES, _UNITS))
    for seed, part in enumerate(np.split(file, 100)):
        part[:] = _features(len(part), seed)
    file.flush()
    tenth, _ = in_fresh_process(_probe_file, path, _MANY_STATES // 10)
    whole, peak = in_fresh_process(_probe_file, path, _MANY_STATES)
    yield Figure(f"{name} from a memory map", whole, "s", 10 * tenth, "ten times a tenth of it")
    file_megabytes = path.stat().st_size / 1e6
    yield Figure(f"{name}: peak memory of the process", peak, "MB", file_megabytes, "file")
    path.unlink()


def _features(states: int = 2**15, seed: int = 0) -> np.ndarray:
    return np.maximum(np.random.default_rng(seed).standard_normal((states, _UNITS), np.float32), 0)


def _probe_once() -> None:
    effective_dimension(_features())


def _probe_file(path: Path, states: int) -> None:
    effective_dimension(np.load(path, mmap_mode="r")[:states])
