"""`coherl.sweep`: the command `coherl sweep`, called from Python."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd

from coherl.api import AnyPath
from coherl.errors import require
from coherl.support.messages import log
from coherl.sweeps import caller

_SWITCHES = ("allow_imports", "dry_run", "status", "wait")


def sweep(
    base_dir: AnyPath,
    *,
    gin_files: AnyPath | Iterable[AnyPath] = (),
    gin_bindings: str | Iterable[str] = (),
    agent: str | None = None,
    game: str | None = None,
    data: AnyPath | None = None,
    percent: float | None = None,
    selection: str | None = None,
    holdout: float | None = None,
    rom: AnyPath | None = None,
    alpha: float | None = None,
    seed: int | None = None,
    iterations: int | None = None,
    steps: int | None = None,
    num_envs: int | None = None,
    eval_steps: int | None = None,
    probe_states: int | None = None,
    probe_data: AnyPath | None = None,
    init_from: AnyPath | None = None,
    wandb: str | None = None,
    allow_imports: bool = False,
    executor: str = "local",
    workers: int | None = None,
    pack: int | None = None,
    dry_run: bool = False,
    status: bool = False,
    wait: bool = False,
    json: bool = False,
    partition: str | None = None,
    gpus: int | None = None,
    cpus: int | None = None,
    memory_gb: float | None = None,
    time_minutes: int | None = None,
) -> Any:
    """Trains a grid of runs as `coherl sweep` does. The same call again skips what is finished and resumes the rest.

    The runs have processes of their own, so your parts and environments must be in a module that gin imports.
    An interrupt stops the runs on this machine, and leaves those on Slurm.

    Args:
        base_dir: gets a folder for each run.
        gin_files: one or more files with the grid, such as `sweep.seeds = [0, 1, 2]`; see docs/sweeps.md.
        gin_bindings: one or more lines of gin, which override the files.
        agent, game, alpha, seed: each narrows its axis to this one value.
        data, probe_data: a folder with a dataset for each game.
        percent, selection, holdout, rom, iterations, steps, num_envs, eval_steps, probe_states, init_from, wandb:
            as for `coherl.train`, in every run.
        allow_imports: lets it import the data's environments, and the stored runs' copy of your modules.
        executor: "local", which returns when the runs have ended, or "slurm", which returns once they are queued.
        workers: the most jobs at once. Locally, the default is one for each device.
        pack: the most runs in one process.
        dry_run: only check and list the runs.
        status: only look at the runs in `base_dir`.
        wait: stay until no run is queued, running or yet to submit.
        json: return the dict that `--json` prints, in place of the table.
        partition, gpus, cpus, memory_gb, time_minutes: what each Slurm job asks for.

    Returns:
        A pandas table with a row for each run: its `name`, `state`, `iterations_done`, `iterations`,
        `latest_return`, `return_kind`, `seconds_left`, `note` and `log`. A run that fails raises nothing:
        its state is "failed", and its note tells why.

    Raises:
        UserError: for a mistake in the inputs, before any run starts.
    """
    flags = {name: value for name, value in locals().items() if name != "json"}
    result = caller.run([word for flag in flags.items() for word in _words(*flag)])
    for run in result["runs"]:
        if run["state"] == "failed":
            log.warning(f"{run['name']} failed: {run['note']}\n  Log: {run['log']}")
    numbers = {"latest_return": float, "seconds_left": float}  # also if no run has one
    return result if json else pd.DataFrame(result["runs"]).astype(numbers)


def _words(name: str, given: Any) -> Iterator[str]:
    """A keyword as the command's flags. After `=`, text stays text even if it starts with a dash."""
    if name in _SWITCHES:
        yield from [f"--{name}"] if given else []
    elif given is not None:
        is_several = isinstance(given, Iterable) and not isinstance(given, str | os.PathLike)
        require(
            name.startswith("gin_") or not is_several,
            f"{name} takes one value. Give an axis in gin, as in gin_bindings='sweep.seeds = [0, 1]'.",
        )
        for value in given if is_several else [given]:
            text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
            yield f"--{name}={text.removesuffix('.0') if isinstance(value, float) else text}"
