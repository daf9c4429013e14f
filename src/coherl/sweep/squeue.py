"""Asking Slurm which jobs it holds. Not with `sacct`, which needs a database that some clusters lack."""

import os
import shutil
import subprocess
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from coherl.errors import UserError

_ENDED = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT",
}  # fmt: skip
_TIMEOUT_SECONDS = 120


class Entry(NamedTuple):
    job_id: str
    state: str
    reason: str  # for waiting

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED


def is_installed() -> bool:
    return shutil.which("squeue") is not None


def entries(names: Collection[str]) -> dict[tuple[str, int], Entry]:
    """The jobs of these names, by name and index in the array. Slurm forgets a job minutes after its end."""
    if not names or not is_installed():
        return {}
    options = ["--all", "--array", "--noheader", "--states=all", "--format=%j|%K|%i|%T|%r"]
    found = {}
    for line in ask("squeue", *options, f"--name={','.join(sorted(names))}").splitlines():
        if line.count("|") >= 4:
            name, index, *entry = line.split("|", 4)
            found[name, int(index) if index.isdecimal() else 0] = Entry(*entry)
    return found


def ask(*command: str) -> str:
    # A user's defaults for squeue, such as SQUEUE_PARTITION, would hide jobs.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        return subprocess.run(
            command, capture_output=True, text=True, env=environment, timeout=_TIMEOUT_SECONDS, check=True
        ).stdout
    except subprocess.SubprocessError as error:
        said = error.stderr.strip() if isinstance(error, subprocess.CalledProcessError) else "no answer"
        raise UserError(f"{command[0]} failed ({said}). Try again when Slurm answers.") from error


def folder(base_dir: Path) -> Path:
    """Where submitit keeps its files, and Slurm its own logs."""
    return base_dir / ".slurm"


def log_path(base_dir: Path, name: str, index: int | str) -> Path:
    return folder(base_dir) / f"{name}_{index}.log"
