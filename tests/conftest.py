import gc
import importlib.metadata
import os
import tempfile

import pytest
import submitit  # noqa: F401  It closes every log handler on import; after absl's, that would close pytest's capture.
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Tests compile the same few programs again and again, often in child processes. Workers inherit this folder.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="coherl-tests-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _cache.name
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.03"
# The command would set this only after the tests have imported JAX. It is in each entry's key, so children would miss.
os.environ["JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES"] = "none"
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")  # only profilers read them
_imports = tempfile.TemporaryDirectory(prefix="coherl-tests-")
os.environ["COHERL_DATA_CACHE"] = _imports.name
os.environ["MINARI_DATASETS_PATH"] = os.path.join(_imports.name, "minari")
os.environ["HF_HUB_OFFLINE"] = "1"  # minari would fetch from there
os.environ.pop("COHERL_DATA_CACHE_GB", None)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the workers already fill the cores
# Compiling is most of the tests' time, and these halve it. `make test-slow`, parity and the wheel's check do without.
# They slow the compiled code down, so a test that makes many updates on Atari's frames should use a small batch.
_QUICK_COMPILING = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1"
)
if importlib.metadata.version("jaxlib").startswith("0.10."):  # later releases abort on this one
    _QUICK_COMPILING += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", _QUICK_COMPILING)
# The tests pass on a CPU, also within a job that has a GPU.
for name in ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS"):
    os.environ.pop(name, None)
# JAX keeps millions of objects, and by default Python searches them for cycles again and again.
gc.set_threshold(100_000)


@pytest.fixture(autouse=True, scope="session")
def quickly():
    """Tests share their compiled agents, and do not wait for the disk, of which only a power cut could tell."""
    from coherl.backend import compiling

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiling, "MAX_AGENTS", 100)
        patch.setattr(os, "fsync", lambda _: None)
        yield


@pytest.fixture
def coherl(capsys):
    """Runs the command line in this process. Any status but the expected one fails the test."""
    from coherl.cli import main

    def run(*arguments, status=0):
        capsys.readouterr()
        try:
            actual = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            actual = stop.code
        output = capsys.readouterr()
        assert actual == status, output.err
        return output

    return run


@pytest.fixture(scope="session")
def breakout(tmp_path_factory):
    """A dataset of 1,500 steps of random Breakout. Tests must not change it."""
    from coherl.cli import main

    folder = tmp_path_factory.mktemp("play") / "data"
    assert main(["collect", "--game", "Breakout", "--steps", "1500", "--out", str(folder)]) == 0
    return folder
