"""What coherl does to the process that calls it."""

import os
import warnings
from pathlib import Path

import coherl as library
from coherl.backend import jax_defaults


def test_the_warnings_module_stays_as_it_was(trained):
    before = warnings.showwarning, list(warnings.filters)
    library.load(trained.path)
    library.train(trained.path)
    assert (warnings.showwarning, warnings.filters) == before


def test_a_cut_off_cache_entry_is_removed_and_xlas_own_caches_are_off(
    trained, tmp_path, monkeypatch
):
    whole = next(
        Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).glob("*-cache")
    ).read_bytes()  # JAX's own
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES")
    for _ in range(2):  # also after an earlier check
        for name, size in {"whole": None, "half": len(whole) // 2, "empty": 0}.items():
            (tmp_path / f"{name}-cache").write_bytes(whole[:size])
        jax_defaults.apply()
        assert [entry.name for entry in tmp_path.glob("*-cache")] == ["whole-cache"]
    assert os.environ["JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES"] == "none"
