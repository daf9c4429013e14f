"""A whole sweep: check every cell, find what is due, and hand that to an executor."""

import collections
import itertools
from collections.abc import Callable
from pathlib import Path

from coherl.errors import UserError, require
from coherl.runs import checkpoints
from coherl.runs.claim import claim
from coherl.runs.folder import RunFolder
from coherl.support.messages import log
from coherl.sweeps import costs, local, plan, resources, status
from coherl.sweeps.cells import Cells
from coherl.sweeps.grid import Grid
from coherl.sweeps.status import Status
from coherl.training.packs import pack_key


def on_this_machine(grid: Grid, base_dir: Path, workers: int | None) -> list[Status]:
    cells = check(grid, base_dir)
    with plan.locked(base_dir):
        statuses, due = _prepare(cells, base_dir)
    if due:
        pool = local.slots(workers, len(due), costs.needs(cells, max(map(len, due))))
        log.info(f"Running {len(pool)} at a time. Each run writes train.log in its folder.")
        local.run(due, pool)
    return status.again(statuses)


def on_slurm(
    grid: Grid, base_dir: Path, workers: int | None
) -> tuple[list[Status], Callable[[], bool] | None]:
    """Submits what the queue has room for. Gives the runs, and for any others a `top_up` for `status.wait`."""
    from coherl.sweeps import slurm  # only here: importing submitit resets Python's logging

    slurm.require_usable(base_dir)
    cells = check(grid, base_dir)
    with plan.locked(base_dir):
        statuses, due = _prepare(cells, base_dir)
        if not due:
            return statuses, None
        request = resources.request(grid.slurm, costs.needs(cells, max(map(len, due))), workers)
        submitted, limit = slurm.submit(due, request)
    if left := due[submitted:]:
        log.info(
            f"Slurm's queue has no room for {status.counted(sum(map(len, left)), 'more run')} ({limit}). "
            "With --wait, runs are submitted as room appears. Otherwise, run the same command again later."
        )

    def top_up() -> bool:
        if not left:
            return False
        with plan.locked(base_dir):
            current = status.again(statuses)
            # Another command may have started a run meanwhile, or the user may have deleted it.
            free = {(s.job, s.attempt) for s in current if s.is_due and s.job.description()}
            kept = ([s for s in pack if (s.job, s.attempt) in free] for pack in left)
            left[:] = filter(None, kept)
            # Slurm counts workers in each array. These have one job each, which makes a full queue cheap to ask.
            under_way = {s.entry.job_id for s in current if s.entry and s.is_active}
            room = max(0, workers - len(under_way)) if workers else len(left)
            submitted, _ = slurm.submit(left[:room], request, max_array=1)
            del left[:submitted]
        return bool(left)

    return status.again(statuses), top_up


def check(grid: Grid, base_dir: Path, *, allow_no_data: bool = False) -> Cells:
    require(not base_dir.is_file(), f"--base_dir {base_dir} is a file. Name a folder.")
    require(not RunFolder(base_dir).is_run(), f"{base_dir} holds a single run. Name a new folder.")
    defaults = plan.take_up(base_dir, allow_imports=grid.allow_imports)
    return Cells(grid, defaults, allow_no_data=allow_no_data)


def _prepare(cells: Cells, base_dir: Path) -> tuple[list[Status], list[list[Status]]]:
    """All runs, and the packs of those that are due."""
    statuses = plan.place(cells, base_dir)
    plan.write_jobs(cells, statuses)
    for cell, found in zip(cells.cells, statuses, strict=True):
        if found.state == "finished" and not cell.config.settings.run.keep_final_replay:
            _drop_replays(found.job)
    log.info(f"Found {status.count(statuses)}.")
    return statuses, _packs(cells, statuses)


def _packs(cells: Cells, statuses: list[Status]) -> list[list[Status]]:
    """The runs that are due, in as few packs as the grid allows and of even sizes: 7 at 5 a pack give 3 and 4."""
    max_runs = cells.grid.pack_runs
    alike = collections.defaultdict(list)
    for place, (cell, run) in enumerate(zip(cells.cells, statuses, strict=True)):
        if run.is_due:
            alike[pack_key(cell.config.settings) if max_runs > 1 else place].append(run)
    packs = []
    for runs in alike.values():
        count = -(-len(runs) // max_runs)
        edges = [len(runs) * part // count for part in range(count + 1)]
        packs += [runs[start:stop] for start, stop in itertools.pairwise(edges)]
    return packs


def _drop_replays(folder: RunFolder) -> None:
    """For a run that finished before the setting asked for it."""
    if any(folder.checkpoints.glob(f"*/{checkpoints.REPLAY}")):
        try:
            with claim(folder):
                checkpoints.drop_replays(folder.checkpoints)
        except UserError as error:
            log.warning(f"{folder.path.name} keeps its replays. {error}")
