"""What each Slurm job asks for: the `Slurm.*` settings, or else the user's SBATCH_ variables, or else what it needs."""

import dataclasses
import math
import os
import re
import typing
from typing import Any, NamedTuple

from coherl.config import parts
from coherl.errors import UserError, require, suggest
from coherl.gin_text.syntax import Binding
from coherl.support.messages import log
from coherl.sweeps import squeue

# The options of sbatch that tracking and requeueing depend on.
_OURS = (
    "array", "error", "job-name", "no-requeue", "nodes", "ntasks", "ntasks-per-node", "output", "signal", "time",
    "wait",
)  # fmt: skip
# A variable is named after its option, but for these.
_OPTION_OF = {"SBATCH_ARRAY_INX": "array", "SBATCH_MEM_PER_NODE": "mem", "SBATCH_TIMELIMIT": "time"}
# Options that ask for the same thing in different ways.
_ALIKE = {
    "cores": r"cpus-per-(task|gpu)",
    "memory": r"mem(-per-(cpu|gpu))?",
    "gpus": r"gres|gpus(-per-.+)?",
}
_DAY_MINUTES = 24 * 60
_MEMORY_MARGIN = 1.25  # Slurm kills a job that takes more than it asked for


@dataclasses.dataclass(frozen=True)
class Slurm:
    """They are checked with either executor, so a dry run finds their mistakes."""

    partition: str | None = None
    gpus: int | None = None
    cpus: int | None = None  # 0 leaves it to the cluster
    memory_gb: float | None = None  # likewise
    time_minutes: int | None = None
    options: tuple[str, ...] = ()  # of sbatch, such as '--account=lab'

    def __post_init__(self) -> None:
        for name, least in {"gpus": 0, "cpus": 0, "memory_gb": 0, "time_minutes": 1}.items():
            value = getattr(self, name)
            require(value is None or value >= least, f"Slurm.{name} must be at least {least}.")
        require(str(self.partition).isprintable(), "Slurm.partition must be one line.")
        for option in self.options:
            match = re.fullmatch(r"--([a-z][a-z-]*)(=.+)?", option)
            require(
                match and option.isprintable() and match[1] not in _OURS,
                f"Slurm.options must be like '--account=lab', and none of --{', --'.join(_OURS)}. It has {option!r}.",
            )

    def with_binding(self, binding: Binding) -> "Slurm":
        name, where, hints = binding.parameter, binding.where, typing.get_type_hints(Slurm)
        require(name in hints, f"In {where}: there is no Slurm.{name}.{suggest(name, hints)}")
        value = parts.typed(binding.value, hints[name], binding.name, where)
        return dataclasses.replace(self, **{name: value})


class Needs(NamedTuple):
    cores: int
    gpu_host_bytes: int  # the host's memory, if there is a GPU
    cpu_host_bytes: int  # if not, so that the replays lie there too


class Request(NamedTuple):
    options: dict[str, Any]  # for the script of sbatch
    variables: dict[str, str]  # for its environment
    minutes: int
    workers: int | None  # the most jobs of one array that may run at once


def request(settings: Slurm, needs: Needs, workers: int | None) -> Request:
    options = _options(settings)
    # sbatch lets a variable outrank the script, so those that should not are left out.
    settled = {*_OURS, "open-mode", *map(_resource, options)}
    variables = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("SBATCH_") and value and _resource(_option_of(name)) not in settled
    }
    asked = {_option_of(name): value for name, value in variables.items()} | options
    has_gpu = any(
        _resource(name) == "gpus" and "gpu" in f"{name}{value}" for name, value in asked.items()
    )

    node_cores, node_mb = squeue.largest_node(asked.get("partition"))
    chosen = set(map(_resource, asked))
    if not chosen & {"cores", "exclusive"}:
        options["cpus-per-task"] = min(needs.cores, node_cores)
    if "memory" not in chosen:
        needed_bytes = needs.gpu_host_bytes if has_gpu else needs.cpu_host_bytes
        gb = math.ceil(_MEMORY_MARGIN * needed_bytes / 2**30)
        # To Slurm, 0 is all that a node has.
        options["mem"] = f"{gb}G" if 1024 * gb < node_mb else "0"
    minutes = settings.time_minutes or _minutes(os.environ.get("SBATCH_TIMELIMIT"))
    options = {name: value for name, value in options.items() if value}
    shown = " ".join(f"--{name}={value}" for name, value in options.items())
    log.info(f"Each job asks for --time={minutes} {shown}{'' if has_gpu else ', and no GPU'}.")
    return Request(options, variables, minutes, workers)


def _options(settings: Slurm) -> dict[str, Any]:
    """Those that the settings give. A value of 0 asks for nothing, and keeps any default out."""
    options: dict[str, Any] = {
        "partition": settings.partition,
        "gres": settings.gpus and f"gpu:{settings.gpus}",
        "cpus-per-task": settings.cpus,
        "mem": settings.memory_gb and f"{math.ceil(settings.memory_gb * 1024)}M",
    }
    for option in settings.options:
        name, _, value = option.removeprefix("--").partition("=")
        if name == "gres" and settings.gpus and "gpu" not in value:
            value += f",gpu:{settings.gpus}"
        options[name] = value or True
    return {name: value for name, value in options.items() if value is not None}


def _option_of(variable: str) -> str:
    return _OPTION_OF.get(variable) or variable.removeprefix("SBATCH_").lower().replace("_", "-")


def _resource(option: str) -> str:
    return next((name for name, alike in _ALIKE.items() if re.fullmatch(alike, option)), option)


def _minutes(limit: str | None) -> int:
    """A time limit in any of Slurm's forms.

    >>> [_minutes(limit) for limit in (None, "90", "90:30", "2:00:00", "1-2", "1-2:30")]
    [1440, 90, 91, 120, 1560, 1590]
    """
    if not limit:
        return _DAY_MINUTES
    form = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit)
    if not form or not limit.strip("0:-"):
        raise UserError(f"SBATCH_TIMELIMIT={limit} is no limit on time. Give --time_minutes.")
    days, numbers = form[1], form[2].split(":")
    units = (60, 1, 1 / 60) if days or len(numbers) == 3 else (1, 1 / 60)
    minutes = sum(int(number) * unit for number, unit in zip(numbers, units, strict=False))
    return int(days or 0) * _DAY_MINUTES + math.ceil(minutes)
