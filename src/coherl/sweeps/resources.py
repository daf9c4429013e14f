"""The `Slurm.*` settings. They are checked with either executor, so a dry run finds their mistakes."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from coherl.errors import require, suggest
from coherl.gin_text.syntax import Binding

# The options of sbatch that tracking and requeueing depend on.
_OURS = (
    "array",
    "error",
    "job-name",
    "no-requeue",
    "nodes",
    "ntasks",
    "ntasks-per-node",
    "output",
    "signal",
    "time",
)


@dataclasses.dataclass(frozen=True)
class Slurm:
    """What each job asks for. None leaves it to the cluster."""

    partition: str | None = None
    gpus: int = 0
    cpus: int | None = None
    memory_gb: float | None = None
    time_minutes: int = 24 * 60
    options: tuple[str, ...] = ()  # of sbatch, such as '--account=lab'

    @classmethod
    def of(cls, bindings: Sequence[Binding]) -> "Slurm":
        values, defaults = {}, vars(cls())
        for binding in bindings:
            name, value, where = binding.parameter, binding.value, binding.where
            require(
                name in defaults,
                f"In {where}: there is no setting Slurm.{name}.{suggest(name, defaults)}",
            )
            is_sound, expected = _check(name, value)
            require(
                is_sound or value is defaults[name],
                f"In {where}: Slurm.{name} must be {expected}, not {value!r}.",
            )
            values[name] = value
        return cls(**values)


def _check(name: str, value: Any) -> tuple[bool, str]:
    if name == "partition":
        return isinstance(value, str) and value.isprintable() and value != "", "a quoted name"
    if name == "memory_gb":
        return type(value) in (int, float) and 0.001 <= value < 1e6, "a positive number"
    if name == "options":
        is_sound = isinstance(value, tuple) and all(map(_is_option, value))
        ours = ", ".join(f"--{option}" for option in _OURS)
        return is_sound, f"a list such as ['--account=lab', '--exclusive'], with none of {ours}"
    minimum = 0 if name == "gpus" else 1
    return type(value) is int and value >= minimum, f"a whole number of at least {minimum}"


def _is_option(option: Any) -> bool:
    if not isinstance(option, str) or not option.isprintable():
        return False
    match = re.fullmatch(r"--([a-z][a-z-]*)(=.+)?", option)
    return bool(match and match[1] not in _OURS)
