"""A whole sweep: check every cell, find what is due, and hand that to an executor."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from coherl.errors import UserError, require
from coherl.runs import checkpoints
from coherl.runs.claim import claim
from coherl.runs.folder import RunFolder
from coherl.support.messages import log
from coherl.sweeps import costs, local, packs, plan, resources, status
from coherl.sweeps.cells import Cells
from coherl.sweeps.grid import Grid
from coherl.sweeps.status import Status


def dry_run(grid: Grid, base_dir: Path) -> tuple[list[Status], costs.Disk]:
    """Checks all that a real sweep would, and writes nothing."""
    cells = _check(grid, base_dir, allow_no_data=True)
    if cells.lacks_data:
        log.info("No data was checked. To run this sweep, add --data with a dataset for each game.")
    return plan.place(cells, base_dir), costs.disk(cells.cells)


def on_this_machine(grid: Grid, base_dir: Path, workers: int | None) -> list[Status]:
    cells = _check(grid, base_dir)
    with plan.locked(base_dir):
        statuses, due = _prepare(cells, base_dir)
    if due:
        pool = local.slots(workers, len(due), packs.needs(cells, max(map(len, due))))
        runs = sum(map(len, due))
        packed = f" in {status.counted(len(due), 'pack')}" if runs > len(due) else ""
        log.info(
            f"Running {runs:,}{packed}, {len(pool)} at a time. Each writes train.log in its folder."
        )
        local.run(due, pool)
    return status.again(statuses)


@dataclasses.dataclass
class Backlog:
    """The packs for which Slurm's queue had no room."""

    packs: list[list[Status]]
    base_dir: Path
    request: resources.Request
    workers: int | None

    def __bool__(self) -> bool:
        return bool(self.packs)

    def top_up(self, statuses: Sequence[Status]) -> None:
        """Submits what fits by now. `statuses` are those of the whole sweep."""
        from coherl.sweeps import slurm

        with plan.locked(self.base_dir):
            current = status.again(statuses)
            self._forget_taken(current)
            allowed = len(self.packs)
            # Slurm applies this to each array, and these arrays are many and small.
            if self.workers:
                under_way = {each.entry.job_id for each in current if each.entry and each.is_active}
                allowed = max(0, self.workers - len(under_way))
            if due := self.packs[:allowed]:
                submitted, _ = slurm.submit(due, self.request, self.workers, expect_room=False)
                del self.packs[:submitted]

    def _forget_taken(self, current: Sequence[Status]) -> None:
        """Another command may have started a run meanwhile, or the user may have deleted it."""
        attempts = {
            each.job: each.attempt for each in current if each.is_due and each.job.description()
        }

        def is_untouched(run: Status) -> bool:
            return run.job in attempts and attempts[run.job] == run.attempt

        self.packs = [left for pack in self.packs if (left := list(filter(is_untouched, pack)))]


def on_slurm(
    grid: Grid, base_dir: Path, workers: int | None
) -> tuple[list[Status], Backlog | None]:
    from coherl.sweeps import slurm  # only here: importing submitit resets Python's logging

    slurm.require_usable(base_dir)
    cells = _check(grid, base_dir)
    with plan.locked(base_dir):
        statuses, due = _prepare(cells, base_dir)
        if not due:
            return statuses, None
        needs = packs.needs(cells, max(map(len, due)))
        request = resources.request(resources.Slurm.of(grid.slurm), needs)
        asked = " ".join(f"--{name}={value}" for name, value in request.options.items())
        log.info(f"Each job asks for --time={request.minutes} {asked}")
        if not request.has_gpu:
            log.info("The jobs ask for no GPU. --gpus 1 gives each job one.")
        submitted, limit = slurm.submit(due, request, workers, expect_room=True)
    if left := due[submitted:]:
        log.info(
            f"Slurm's queue has no room for {status.counted(sum(map(len, left)), 'more run')} ({limit}). "
            "With --wait, runs are submitted as room appears. Otherwise, run the same command again later."
        )
    return status.again(statuses), Backlog(left, base_dir, request, workers)


def _check(grid: Grid, base_dir: Path, *, allow_no_data: bool = False) -> Cells:
    require(not base_dir.is_file(), f"--base_dir {base_dir} is a file. Name a folder.")
    require(
        not RunFolder(base_dir).is_run(),
        f"{base_dir} holds a single run. Give the sweep a folder of its own.",
    )
    resources.Slurm.of(grid.slurm)
    if grid.allow_imports:
        plan.use_copies(base_dir)
    return Cells(grid, plan.defaults(base_dir), allow_no_data=allow_no_data)


def _prepare(cells: Cells, base_dir: Path) -> tuple[list[Status], list[list[Status]]]:
    """All runs, and the packs of those that are due."""
    statuses = plan.place(cells, base_dir)
    plan.write_jobs(cells, statuses)
    for cell, found in zip(cells.cells, statuses, strict=True):
        if found.state == "finished" and not cell.config.settings.run.keep_final_replay:
            _drop_replays(RunFolder(found.job.path))
    if any(each.state != "waiting" for each in statuses):
        log.info(f"Found {status.count(statuses)}.")
    return statuses, packs.due(cells.cells, statuses, cells.grid.pack_runs)


def _drop_replays(folder: RunFolder) -> None:
    """For a run that finished before the setting asked for it."""
    if any(folder.checkpoints.glob(f"*/{checkpoints.REPLAY}")):
        try:
            with claim(folder):
                checkpoints.drop_replays(folder.checkpoints)
        except UserError as error:
            log.warning(f"{folder.path.name} keeps its replays. {error}")
