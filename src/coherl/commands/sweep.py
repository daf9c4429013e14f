"""Run a grid that is written in gin, on this machine or on Slurm.

The axes are sweep.agents, sweep.games, sweep.alphas, sweep.seeds, and any setting, such as
sweep.Adam.learning_rate. A flag that names an axis narrows it to that value. --data and --probe_data name a folder
with a dataset for each game. The same command again skips what is finished and resumes the rest.
"""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coherl.commands import flags
from coherl.errors import UserError
from coherl.support.messages import log

if TYPE_CHECKING:
    from coherl.sweeps.grid import Grid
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
    add = parser.add_argument
    add("--base_dir", required=True, metavar="DIR", help="gets a folder for each run")
    flags.add_settings(parser)
    add("--allow_imports", action="store_true", help="import the data's and stored runs' modules")
    add("--executor", choices=("local", "slurm"), default="local", help="default local")
    add("--workers", type=flags.positive, metavar="N", help="jobs at once; locally one per device")
    add("--pack", type=flags.positive, metavar="N", help="most runs in one process (sweep.pack)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--dry_run", action="store_true", help="only check and list the runs")
    mode.add_argument("--status", action="store_true", help="only show the runs in --base_dir")
    add("--wait", action="store_true", help="stay until no run is queued, running or yet to submit")
    flags.add_json(parser)
    add_slurm = parser.add_argument_group("with --executor slurm").add_argument
    for flag, (kind, placeholder, text) in _SLURM_FLAGS.items():
        add_slurm(f"--{flag}", type=kind, metavar=placeholder, help=f"{text} (Slurm.{flag})")


def run(args: argparse.Namespace) -> int:
    from coherl.sweeps import caller, squeue, status

    caller.end_with_caller()
    base_dir = Path(args.base_dir).expanduser().absolute()
    if args.dry_run:
        return _dry_run(args, base_dir)
    if args.wait:
        statuses = status.wait(*squeue.patiently(lambda: _begin(args, base_dir)))
    else:
        statuses, _ = _begin(args, base_dir)

    if args.json:
        runs = [each.as_json() for each in statuses]
        print(json.dumps({"runs": runs, "seconds_left": status.seconds_left(statuses)}))
    else:
        table = status.table(statuses) if args.status else ()
        print(*table, *status.failures(statuses), status.count(statuses), sep="\n", flush=True)
        if args.status and (time_left := status.time_left(statuses)):
            log.info(time_left)
    only_looked = args.status and not args.wait
    return 0 if only_looked or not any(each.is_due for each in statuses) else 1


def _dry_run(args: argparse.Namespace, base_dir: Path) -> int:
    from coherl.sweeps import costs, launch, plan, status

    cells = launch.check(_grid(args), base_dir, allow_no_data=True)
    if cells.lacks_data:
        log.info("No data was checked. To run this sweep, add --data with a dataset for each game.")
    statuses = plan.place(cells, base_dir)
    disk_bytes, disk_in_words = costs.disk(cells.cells)
    if args.json:
        print(json.dumps({"runs": [run.as_json() for run in statuses], "disk_bytes": disk_bytes}))
    else:
        lines = [f"{run.job.path.name}  {run.state}".removesuffix("  waiting") for run in statuses]
        print(*lines, status.count(statuses), sep="\n", flush=True)
    log.info(disk_in_words)
    return 0


def _begin(args: argparse.Namespace, base_dir: Path) -> tuple[list["Status"], Any]:
    """Where the runs stand once they are started, and how to submit those for which Slurm had no room."""
    from coherl.sweeps import status

    if args.status:
        narrowing = ("agent", "game", "alpha", "seed", "iterations")
        flags.warn_of_idle(args, narrowing, "--status shows every run, as it was last started")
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
    if given and args.executor != "slurm":
        raise UserError(f"--{next(iter(given))} needs --executor slurm.")
    values = flags.values(args) | {f"Slurm.{flag}": value for flag, value in given.items()}
    if args.pack:
        values["sweep.pack"] = args.pack
    read = grid.read(args.agent, args.gin_files, args.gin_bindings, values)
    return dataclasses.replace(read, allow_imports=args.allow_imports)
