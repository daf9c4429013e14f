"""Run a grid that is written in gin, on this machine or on Slurm.

The axes are sweep.agents, sweep.games, sweep.alphas, sweep.seeds, and any setting, such as
sweep.Adam.learning_rate. A flag that names an axis narrows it to that value. --data and --probe_data name a folder
with a dataset for each game. The same command again skips what is finished and resumes the rest.
"""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING

from coherl.commands import flags
from coherl.errors import require
from coherl.support.messages import log

if TYPE_CHECKING:
    from coherl.sweeps.grid import Grid
    from coherl.sweeps.launch import Backlog
    from coherl.sweeps.status import Status

# flag: (type, placeholder, help)
_SLURM_FLAGS: dict[str, tuple[type, str, str]] = {
    "partition": (str, "NAME", "the partition"),
    "gpus": (int, "N", "GPUs for each job; default 0"),
    "cpus": (int, "N", "CPUs for each job; default one for each of its runs, and one more"),
    "memory_gb": (float, "GB", "memory for each job; default what its runs need"),
    "time_minutes": (int, "M", "a job's time limit, at which it is requeued; default 1440"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--base_dir", required=True, metavar="DIR", help="gets a folder for each run"
    )
    flags.add_settings(parser)
    parser.add_argument(
        "--allow_imports",
        action="store_true",
        help="import the modules that the data names, and the stored runs' copy of yours",
    )
    parser.add_argument(
        "--executor", choices=("local", "slurm"), default="local", help="default local"
    )
    parser.add_argument(
        "--workers",
        type=flags.positive,
        metavar="N",
        help="jobs at a time; locally, one per GPU or core by default",
    )
    parser.add_argument(
        "--pack",
        type=flags.positive,
        metavar="N",
        help="train up to N runs that differ only in seed and alpha in one process (sweep.pack); default 1",
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--dry_run", action="store_true", help="check and list the runs, and write nothing"
    )
    mode.add_argument(
        "--status", action="store_true", help="show the runs in --base_dir, and start none"
    )
    parser.add_argument(
        "--wait",
        action="store_true",
        help="stay until no run is queued or running, and submit more as room appears",
    )
    flags.add_json(parser)
    slurm = parser.add_argument_group("with --executor slurm")
    for flag, (kind, placeholder, text) in _SLURM_FLAGS.items():
        slurm.add_argument(
            f"--{flag}", type=kind, metavar=placeholder, help=f"{text} (Slurm.{flag})"
        )


def run(args: argparse.Namespace) -> int:
    from coherl.sweeps import costs, status, waiting

    base_dir = Path(args.base_dir).expanduser().absolute()
    if args.dry_run:
        return _dry_run(args, base_dir)
    if args.status:
        narrowing = ("agent", "game", "alpha", "seed", "iterations")
        flags.warn_of_idle(args, narrowing, "--status shows every run, as it was last started")
    if args.wait:
        statuses, backlog = waiting.patiently(lambda: _begin(args, base_dir))
        statuses = waiting.wait(statuses, backlog)
    else:
        statuses, _ = _begin(args, base_dir)

    if args.json:
        runs = [each.as_json() for each in statuses]
        print(json.dumps({"runs": runs, "seconds_left": costs.seconds_left(statuses)}))
    else:
        table = status.table(statuses) if args.status else ()
        print(*table, *status.failures(statuses), status.count(statuses), sep="\n", flush=True)
        if args.status and (time_left := costs.time_left(statuses)):
            log.info(time_left)
    only_looked = args.status and not args.wait
    return 0 if only_looked or not any(each.is_due for each in statuses) else 1


def _dry_run(args: argparse.Namespace, base_dir: Path) -> int:
    from coherl.sweeps import launch, status

    statuses, disk = launch.dry_run(_grid(args), base_dir)
    if args.json:
        runs = [each.as_json() for each in statuses]
        print(json.dumps({"runs": runs, "disk_bytes": disk.total_bytes}))
    else:
        lines = [f"{run.job.path.name}  {run.state}".removesuffix("  waiting") for run in statuses]
        print(*lines, status.count(statuses), sep="\n", flush=True)
        log.info(str(disk))
    return 0


def _begin(args: argparse.Namespace, base_dir: Path) -> tuple[list["Status"], "Backlog | None"]:
    """Where the runs stand once they are started, and those for which Slurm had no room."""
    from coherl.sweeps import status

    if args.status:
        return status.of_folder(base_dir), None

    from coherl.sweeps import launch

    if args.executor == "slurm":
        return launch.on_slurm(_grid(args), base_dir, args.workers)
    return launch.on_this_machine(_grid(args), base_dir, args.workers), None


def _grid(args: argparse.Namespace) -> "Grid":
    import jax

    # Checking the runs may start JAX's backend, which would then hold the TPU or GPU that they need. The workers
    # would inherit a variable, and do not inherit this.
    jax.config.update("jax_platforms", "cpu")
    from coherl.sweeps import grid

    given = {flag: getattr(args, flag) for flag in _SLURM_FLAGS if getattr(args, flag) is not None}
    require(
        args.executor == "slurm" or not given, f"--{next(iter(given), '')} needs --executor slurm."
    )
    values = flags.values(args) | {f"Slurm.{flag}": value for flag, value in given.items()}
    if args.pack:
        values["sweep.pack"] = args.pack
    read = grid.read(args.agent, args.gin_files, args.gin_bindings, values)
    return dataclasses.replace(read, allow_imports=args.allow_imports)
