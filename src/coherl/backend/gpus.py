"""This machine's NVIDIA cards, and the packages that they need. Asking JAX instead would take memory on each card."""

import importlib.util
import itertools
import os
import re
import shutil
import subprocess

# The oldest that CUDA 13 supports. A P100 has compute capability 6.0, and a V100 7.0.
CUDA13_CAPABILITY, _CUDA13_DRIVER = 7.5, 580
_CARD_ID = re.compile(r"\d+|(GPU|MIG)-.+")


def usable() -> list[str]:
    """The ids of the cards that JAX would use."""
    if ruled_out_by() or not importlib.util.find_spec("jax_plugins"):
        return []
    return _listed() or _query("uuid")


def ruled_out_by() -> str | None:
    """The variable that hides every card, if there is one."""
    platforms, visible = os.environ.get("JAX_PLATFORMS"), os.environ.get("CUDA_VISIBLE_DEVICES")
    if platforms and not platforms.startswith(("cuda", "gpu", "rocm")):
        return f"JAX_PLATFORMS is {platforms!r}"
    if visible is not None and not _listed():
        return f"CUDA_VISIBLE_DEVICES is {visible!r}"
    return None


def install_advice() -> str:
    """Names the extra that suits both the cards and the driver."""
    capabilities, drivers = _query("compute_cap"), _query("driver_version")
    try:
        is_new = min(map(float, capabilities)) >= CUDA13_CAPABILITY
        is_new &= min(int(driver.partition(".")[0]) for driver in drivers) >= _CUDA13_DRIVER
    except ValueError:  # no card answered
        return (
            "In coherl's folder, run pip install -e '.[cuda13]', or '.[cuda12]' for a V100, a P100 or an older card, "
            f"or a driver before {_CUDA13_DRIVER}."
        )
    if is_new:
        return "In coherl's folder, run pip install -e '.[cuda13]'."
    remove = "pip uninstall jax-cuda13-plugin jax-cuda13-pjrt, then " if has_cuda13() else ""
    return f"In coherl's folder, run {remove}pip install -e '.[cuda12]'."


def has_cuda13() -> bool:
    return importlib.util.find_spec("jax_cuda13_plugin") is not None


def _listed() -> list[str]:
    """As CUDA does, this reads up to the first entry that names no card, such as -1 or Slurm's NoDevFiles."""
    entries = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return list(itertools.takewhile(_CARD_ID.fullmatch, map(str.strip, entries)))


def _query(field: str) -> list[str]:
    """A value for each card."""
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.stdout.split() if done.returncode == 0 else []
