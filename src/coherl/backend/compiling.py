"""`jax.jit` for a backend. Code that is written one way for a CPU and another for an accelerator asks `for_cpu`."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax

from coherl.support.messages import log

OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {
        # The CPU compiler would otherwise drop optimization barriers before it fuses, which is when they count.
        "xla_disable_hlo_passes": "cse_barrier_expander",
        # This leaves convolutions to Eigen, whose gradients take half of YNNPACK's time.
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE",
    },
    # This leaves products to cuBLAS. XLA's own kernels split IQN's large ones, and write out the parts.
    "gpu": {"xla_gpu_enable_triton_gemm": False},
}

# Without this pass, a CPU runs each elementwise kernel on one thread.
_UNSPLIT = {"xla_disable_hlo_passes": "cse_barrier_expander,cpu-parallel-task-assigner"}

MAX_AGENTS = 8  # whose programs a process keeps. Each holds hundreds of its 65,530 memory maps.

Arrays = TypeVar("Arrays")  # a tree of them
Function = TypeVar("Function", bound=Callable[..., Any])

_target: contextvars.ContextVar[str | None] = contextvars.ContextVar("target", default=None)
_agents: set[Hashable] = set()  # that have been compiled since the last `forget`
_caches: list[Any] = []


@contextlib.contextmanager
def targeting(platform: str) -> Iterator[None]:
    """Within the block, code is traced as for `platform`, which this machine need not have."""
    token = _target.set(platform)
    try:
        yield
    finally:
        _target.reset(token)


def for_cpu() -> bool:
    """Whether the code being traced will run on a CPU."""
    return (_target.get() or jax.default_backend()) == "cpu"


def cpu_barrier(arrays: Arrays) -> Arrays:
    """Has a CPU compute `arrays` whole before it goes on. On an accelerator that would cost a launch and a copy."""
    return jax.lax.optimization_barrier(arrays) if for_cpu() else arrays


@functools.cache
def cpu_has_bfloat16() -> bool:
    """Whether it has instructions for products in that type."""
    cpuinfo = Path("/proc/cpuinfo")
    return cpuinfo.exists() and "bf16" in cpuinfo.read_text()


class Compiled:
    """A function to compile. The backend is looked up at the first call, so importing starts none."""

    def __init__(self, function: Callable[..., Any], **arguments: Any) -> None:
        self.function, self._arguments = function, arguments
        self.__doc__ = function.__doc__

    def __call__(self, *arguments: Any) -> Any:
        return self.jitted(*arguments)

    @functools.cached_property
    def jitted(self) -> Any:
        return self.for_platform(jax.default_backend())

    @functools.cached_property
    def on_one_core(self) -> Any:
        """For a CPU whose other cores have work of their own."""
        return self.for_platform("cpu", _UNSPLIT)

    def for_platform(self, platform: str, more_options: dict[str, Any] | None = None) -> Any:
        # A new function, since JAX remembers how it traced one, whatever the platform.
        @functools.wraps(self.function)
        def targeted(*arguments: Any) -> Any:
            with targeting(platform):
                return self.function(*arguments)

        options = _options(platform)
        if options and more_options:
            options = options | more_options
        return jax.jit(targeted, compiler_options=options, **self._arguments)


@functools.cache
def _options(platform: str) -> dict[str, Any] | None:
    """They only tune, so a release of XLA that refuses them does without."""
    try:
        trial = jax.jit(jax.lax.optimization_barrier, compiler_options=OPTIONS.get(platform))
        trial.lower(0.0).compile()
    except jax.errors.JaxRuntimeError:
        log.info(f"JAX {jax.__version__} refuses our compiler options, so training will be slower.")
        return None
    return OPTIONS.get(platform)


def jit(static: int, donate: int | tuple[()] = ()) -> Callable[[Callable[..., Any]], Compiled]:
    """The first `static` arguments are fixed at compile time, and argument number `donate` is donated."""
    return functools.partial(Compiled, static_argnums=tuple(range(static)), donate_argnums=donate)


def cache(function: Function) -> Function:
    """`functools.cache` for what is learned by tracing an agent. It lasts as long as the agent's programs."""
    _caches.append(functools.cache(function))
    return _caches[-1]


def forget() -> None:
    """Drops every trace and program. The persistent cache, which goes by the traced program, still saves compiling."""
    jax.clear_caches()
    for each in _caches:
        each.cache_clear()
    _agents.clear()


def make_room(agent: Hashable) -> None:
    """Call it before compiling for an agent, in a process that may meet any number of them."""
    if len(_agents | {agent}) > MAX_AGENTS:
        forget()
    _agents.add(agent)
