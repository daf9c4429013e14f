"""Asking Slurm about its jobs and nodes. Not with `sacct`, which needs a database that some clusters lack."""

import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple, TypeVar

from coherl.errors import UserError
from coherl.support.messages import log

Result = TypeVar("Result")

FOLDER = ".slurm"  # in a sweep's, for submitit's files and Slurm's own logs
ENDED = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT",
}  # fmt: skip
_HELD = {"REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
_TIMEOUT_SECONDS = 120
_EVERY_JOB = ("squeue", "--all", "--array", "--noheader", "--states=all")

# Slurm's reasons for a job to wait, as its job_state_reason.c spells them.
_IS_HELD = re.compile(r"held|JobHold", re.IGNORECASE)
_CAN_NEVER_START = re.compile(
    r"NeverSatisfied|BadConstraints|^Invalid|NotAllowed|^Partition(Config|NodeLimit|TimeLimit)|^Reservation."
    r"|PerJob|Max.*Per(Node$|Limit)|^QOSMin"
)
_LACKS_NODES = re.compile(r"^Partition(Down|Inactive)|^ReqNodeNotAvail|^Nodes required")


class NoAnswerError(UserError):
    """Slurm did not answer. A busy controller often does the next time."""


class Entry(NamedTuple):
    job_id: str
    state: str
    reason: str  # for waiting

    @property
    def is_queued(self) -> bool:
        return self.state == "PENDING" or self.state in _HELD

    @property
    def obstacle(self) -> str | None:
        """What keeps the job from starting, unless it only awaits its turn."""
        if not self.is_queued:
            return None
        if self.state in _HELD or _IS_HELD.search(self.reason):
            return f"is held ({self.reason}), and will not start until `scontrol release` frees it"
        if _CAN_NEVER_START.search(self.reason):
            return f"cannot start as it was submitted ({self.reason}). Cancel it, and sweep with other Slurm settings"
        if _LACKS_NODES.search(self.reason):
            return f"will not start until its nodes are back in service ({self.reason})"
        return None


def patiently(begin: Callable[[], Result]) -> Result:
    """Tries three times. A Slurm that has never answered may be set up wrongly, so this does not wait for ever."""
    for pause_seconds in (1, 10):
        try:
            return begin()
        except NoAnswerError as error:
            log.info(f"{error} Trying again.")
            time.sleep(pause_seconds)
    return begin()


def entries(names: Collection[str]) -> dict[tuple[str, int], Entry]:
    """The jobs of these names, by name and index in the array. Slurm forgets a job minutes after its end."""
    if not names or not shutil.which("squeue"):
        return {}
    found = {}
    listing = ask(*_EVERY_JOB, "--format=%j|%K|%i|%T|%r", f"--name={','.join(sorted(names))}")
    for line in listing.splitlines():
        if line.count("|") >= 4:
            name, index, *entry = line.split("|", 4)
            found[name, int(index) if index.isdecimal() else 0] = Entry(*entry)
    return found


def count_all() -> int:
    """Everybody's jobs, ended ones included, as far as this user may see them."""
    return len(ask(*_EVERY_JOB, "--format=%i").splitlines())


def largest_node(partitions: str | None) -> tuple[int, int]:
    """The cores and megabytes of the node with most cores in these partitions, or else in the default one."""
    try:
        if not partitions:
            listing = ask("scontrol", "--oneliner", "show", "partition")
            partitions = ",".join(re.findall(r"PartitionName=(\S+).* Default=YES", listing))
        listing = ask("scontrol", "--oneliner", "show", "node")
    except NoAnswerError:  # a cluster may keep its nodes private
        listing = ""
    nodes = re.findall(r"CPUTot=(\d+).* RealMemory=(\d+).* Partitions=(\S+)", listing)
    wanted = set(str(partitions).split(","))
    sizes = [(int(cores), int(mb)) for cores, mb, names in nodes if wanted & set(names.split(","))]
    return max(sizes, default=(sys.maxsize, sys.maxsize))


def ask(*command: str) -> str:
    # A user's defaults for squeue, such as SQUEUE_PARTITION, would hide jobs.
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    if clusters := env.get("SBATCH_CLUSTERS"):  # where the jobs went
        env["SLURM_CLUSTERS"] = clusters
    try:
        return subprocess.run(
            command, capture_output=True, text=True, env=env, timeout=_TIMEOUT_SECONDS, check=True
        ).stdout
    except subprocess.CalledProcessError as error:
        raise NoAnswerError(f"{command[0]} failed ({error.stderr.strip()}).") from error
    except subprocess.TimeoutExpired as error:
        raise NoAnswerError(f"{command[0]} failed (no answer).") from error


def log_path(base_dir: Path, name: str, index: int | str) -> Path:
    return base_dir / FOLDER / f"{name}_{index}.log"
