"""Making sure that a run gets the device that it was given, and explaining when that is too small."""

import importlib.util
import os
import shutil
from typing import Any

import jax

from coherl.backend import gpus
from coherl.errors import UserError, require
from coherl.settings import Settings
from coherl.support import memory

Device = Any  # jax.Device, which mypy cannot read as a type

POOL_VARIABLE = "COHERL_GIVEN_GPU"  # set by the local pool
_SLURM_VARIABLES = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")


def require_given_gpu(require_gpu: bool | None) -> None:
    """JAX falls back to the CPU when it cannot use a GPU, and an iteration then takes hours instead of minutes."""
    try:
        platform = jax.default_backend()
    except RuntimeError as error:
        raise UserError(
            f"JAX cannot start its device: {_first_line(error)}\n{gpus.install_advice()}"
        ) from error
    reason = _why_a_gpu(require_gpu)
    if reason and platform != "gpu":
        raise UserError(
            f"{reason}, but JAX has only the {platform.upper()}: {_why_no_gpu()}.\n"
            f"{gpus.install_advice()} To train without a GPU, bind Run.require_gpu = False."
        )
    # JAX may start on a card for which it cannot compile.
    for card in jax.local_devices() if platform == "gpu" and gpus.has_cuda13() else ():
        if float(card.compute_capability) < gpus.CUDA13_CAPABILITY:
            raise UserError(f"CUDA 13 does not support {in_words(card)}. {gpus.install_advice()}")


def idle_gpu_warning() -> str | None:
    """For a run on the CPU."""
    if not shutil.which("nvidia-smi") or gpus.ruled_out_by():
        return None
    return f"this machine has NVIDIA's driver, but JAX will not use a GPU. {gpus.install_advice()}"


def in_words(device: Device) -> str:
    name = f"{device.platform.upper()} {device.id} ({device.device_kind})"
    return "the CPU" if device.platform == "cpu" else name


def as_record(device: Device) -> dict[str, Any]:
    return {"platform": device.platform, "kind": device.device_kind, "id": device.id}


def require_room_for_replays(
    settings: Settings, bytes_each: int, num_runs: int, device: Device
) -> None:
    frames = settings.online.replay_frames
    needed, free = num_runs * bytes_each, memory.available_on(device)
    what = f"A replay of {frames:,} frames needs"
    if num_runs > 1:
        what = f"{num_runs} replays of {frames:,} frames need"
    require(
        needed <= free,
        f"{what} {memory.describe(needed)}, and this process has {memory.describe(free)} free on the "
        f"{device.platform.upper()}.\n{_how_to_save_memory(settings, num_runs)}",
    )


def explained(error: Exception, settings: Settings, num_runs: int) -> Exception:
    """`error`, or if memory ran out, a message with the settings to change."""
    if not memory.has_run_out(error):
        return error
    return UserError(
        f"Training ran out of memory ({_first_line(error)}).\n{_how_to_save_memory(settings, num_runs)}"
    )


def _how_to_save_memory(settings: Settings, num_runs: int) -> str:
    ways = ["pack fewer runs (--pack)"] if num_runs > 1 else []
    stream, shrink = "set Offline.placement = 'stream'", "lower Online.replay_frames"
    ways += [stream if settings.is_offline else shrink]
    ways += ["lower Agent.batch_size", "run fewer processes on the device (--workers)"]
    return f"Ask for more memory, or {', '.join(ways[:-1])}, or {ways[-1]}."


def _why_a_gpu(require_gpu: bool | None) -> str | None:
    if require_gpu is not None:
        return "Run.require_gpu is True" if require_gpu else None
    if os.environ.get(POOL_VARIABLE):
        return "The sweep gave this run a GPU"
    if any(os.environ.get(name) for name in _SLURM_VARIABLES):
        return "Slurm gave this job a GPU"
    return None


def _why_no_gpu() -> str:
    if hidden := gpus.ruled_out_by():
        return hidden
    if importlib.util.find_spec("jax_plugins") is None:
        return "its CUDA plugin is not installed"
    try:
        jax.devices("cuda")
    except RuntimeError as error:
        return f"its CUDA plugin did not start, so check nvidia-smi ({_first_line(error)})"
    return "it prefers another platform"


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".")[:300] or type(error).__name__
