"""The choices that depend on the backend. None of them changes a result beyond rounding."""

import contextlib
import ctypes

import jax

from coherl import games
from coherl.agents import Agent, core
from coherl.backend import compiling
from coherl.batch import Spec
from coherl.settings import Settings

_LONG_CALL_UPDATES, _SHORT_CALL_UPDATES = 250, 2
_SMALL_CONVOLUTION_WEIGHTS = 4096
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _KEPT_BYTES = -1, -3, 512 << 20

# On a CPU, handing a small call to another thread costs more than running it. JAX reads this when it first computes.
jax.config.update("jax_cpu_enable_async_dispatch", False)


def dispatch_updates(settings: Settings, spec: Spec, platform: str) -> int:
    """How many offline updates one compiled call makes."""
    if settings.offline.dispatch_updates:
        return settings.offline.dispatch_updates
    # There XLA runs the gradient of a convolution about ten times slower inside a loop.
    if platform == "cpu":
        is_large = _convolution_weights(settings.agent, spec) > _SMALL_CONVOLUTION_WEIGHTS
        return 1 if is_large else _LONG_CALL_UPDATES
    # An accelerator takes calls in order, so each of evaluation's waits behind the two that training keeps queued.
    # It also computes a hook at every update of a call in which that hook is due once.
    is_short = settings.evaluation.steps or settings.agent.rare_hook_periods
    return _SHORT_CALL_UPDATES if is_short else _LONG_CALL_UPDATES


def max_unrolled_updates() -> int:
    """A call this short is written without a loop, which on a GPU would transpose each convolution's state twice."""
    return 1 if compiling.for_cpu() else _SHORT_CALL_UPDATES


def shares_a_call(agent: Agent, spec: Spec, platform: str) -> bool:
    """Whether runs on one device are lanes of one call. On a CPU, convolutions are faster if the runs take turns."""
    return not (platform == "cpu" and _convolution_weights(agent, spec))


def leaves_cores_to_emulators(settings: Settings, spec: Spec, platform: str) -> bool:
    """Whether an online update keeps to one core. A short one would only wait for the cores that emulators hold."""
    is_atari = games.find(str(settings.environment.game)) is not None
    return platform == "cpu" and is_atari and not _convolution_weights(settings.agent, spec)


def keep_scratch_memory(agent: Agent, spec: Spec, platform: str) -> None:
    """Has glibc keep what an update frees. It maps over 32 MB anew each time, which takes a quarter of the update."""
    if platform == "cpu" and _convolution_weights(agent, spec) > _SMALL_CONVOLUTION_WEIGHTS:
        with contextlib.suppress(AttributeError):  # another C library
            for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
                ctypes.CDLL(None).mallopt(option, _KEPT_BYTES)


def _convolution_weights(agent: Agent, spec: Spec) -> int:
    params = core.network_shapes(agent, spec).params
    return sum(leaf.size for leaf in jax.tree.leaves(params) if leaf.ndim > 2)
