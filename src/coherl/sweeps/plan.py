"""Giving each cell its folder, in view of the runs that the sweep's folder already holds."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from coherl import upgrade
from coherl.config import parts
from coherl.errors import UserError
from coherl.gin_text.syntax import Import, from_text
from coherl.runs import checkpoints, identity
from coherl.runs.identity import Bindings
from coherl.support import files, locks, user_code
from coherl.support.messages import log
from coherl.sweeps import jobs, status
from coherl.sweeps.cells import DATA, Cell, Cells
from coherl.sweeps.jobs import Description, Job
from coherl.sweeps.status import Status
from coherl.training import code, parents

_LOCK_SECONDS = 600
# Where run.json describes each.
_RECORDED = {"Offline.data": "dataset", "Probe.data": "probe_dataset"}


class _Earlier(NamedTuple):
    """A folder that is spoken for."""

    settings: Bindings
    defaults: Bindings
    code: Any  # as in run.json, or None
    has_work: bool  # at least one saved iteration
    record: dict[str, Any]  # run.json, if it has started
    data_stamps: dict[str, str]  # from job.json


def locked(base_dir: Path) -> locks.Lock:
    """Two commands take turns to plan and submit, or both would find the same runs due."""
    base_dir.mkdir(parents=True, exist_ok=True)
    refusal = f"Another sweep is starting in {base_dir}. Wait for it."
    return locks.require(base_dir / ".sweep.lock", refusal, wait_seconds=_LOCK_SECONDS)


def take_up(base_dir: Path, *, allow_imports: bool) -> Bindings:
    """Gives the defaults that a sweep's stored runs keep, where they agree. Runs that are added take them too.

    With `allow_imports`, the user's modules are from here on those that the stored runs trained with.
    """
    stored = []
    for name, before in _stored(base_dir).items():
        stored.append(before.defaults)
        if allow_imports and before.has_work and before.record:
            code.use_copy(Job(base_dir / name), before.record)
    last = {name: text for each in stored for name, text in each.items()}
    agreed = {n: text for n, text in last.items() if all(s.get(n, text) == text for s in stored)}
    if shown := [f"{name} = {text}" for name, text in agreed.items() if text != "None"]:
        log.info(f"Unless you bind them, all runs keep the sweep's {', '.join(shown)}.")
    return agreed


def place(cells: Cells, base_dir: Path) -> list[Status]:
    """The status of each cell's run, in the cells' order. Writes nothing.

    A run is recognized by its settings, so it keeps its name however the grid grows. A cell whose name belongs
    to a run with other settings is refused if that run has saved work or is under way.
    """
    earlier = _stored(base_dir)
    grid = dict(zip(_names(cells, earlier), cells.cells, strict=True))
    wanted = {Job(base_dir / name): c.config.settings.run.iterations for name, c in grid.items()}
    statuses = status.look(wanted)
    under_way = {found.job.path.name for found in statuses if found.is_active}
    begun = {name: each for name, each in earlier.items() if each.has_work or name in under_way}
    _require_same_runs(cells, grid, begun, base_dir)
    starts = {
        (cell.config.settings.run.init_from, cell.config.settings.agent, cell.spec): cell
        for cell, found in zip(cells.cells, statuses, strict=True)
        if cell.config.settings.run.init_from and not found.progress.iterations
    }
    for cell in starts.values():
        parents.read(cell.config, cell.spec)  # refuses one that the run could not start from
    return statuses


def _require_same_runs(
    cells: Cells, grid: dict[str, Cell], begun: dict[str, _Earlier], base_dir: Path
) -> None:
    """Data and code count for runs outside the grid too, since a report pools those with the rest."""
    grids_paths = {path for cell in cells.cells for path in _data_paths(cell).values() if path}
    # By real path, since links and ".." give one folder many spellings.
    in_use = {os.path.realpath(path): path for path in grids_paths}
    games = {cell.bindings["Environment.game"] for cell in cells.cells if _data_paths(cell)[DATA]}
    versions = {repr(cell.code.record()): cell.code for cell in cells.cells}.values()
    rescored, elsewhere = 0, 0
    for name, before in begun.items():
        if cell := grid.get(name):
            changes, paths = _changes(cells, before.settings, cell.bindings), _data_paths(cell)
            rescored += any(before.settings.get(n) != cell.bindings[n] for n in identity.EVALUATION)
        else:  # only data that the grid reads too is compared
            read = _paths_read(before)
            changes, paths = {}, {n: in_use[path] for n, path in read.items() if path in in_use}
            # That may be meant, as with a dataset for each seed.
            if DATA in read and DATA not in paths and DATA not in cells.grid.swept:
                elsewhere += before.settings["Environment.game"] in games
        if not (changes or cells.lacks_data):
            changes = _data_changes(cells, before, paths)
        if changes:
            raise UserError(
                f"{base_dir / name} holds a run with other settings: {identity.in_words(changes)}.\n"
                "Choose a new --base_dir, or make the setting an axis with both values to keep both."
            )
        for now in versions if before.code else ():
            code.require_as_recorded(now, before.code, Job(base_dir / name))
    if elsewhere:
        runs = status.counted(elsewhere, "run")
        log.warning(f"{base_dir} also holds {runs} on data at another path, which a report pools.")
    if rescored:
        runs = status.counted(rescored, "run")
        log.warning(f"{runs} began with other evaluation settings, which past iterations keep.")


def write_jobs(cells: Cells, statuses: list[Status]) -> None:
    imports = [s for s in cells.grid.shared if isinstance(s, Import) and parts.is_users(s)]
    for cell, found in zip(cells.cells, statuses, strict=True):
        description = Description(
            cell.config.text(),
            [[each.module, str(each.folder)] for each in imports],
            cell.bindings,
            {path: cells.datasets.stamp(path) for path in _data_paths(cell).values() if path},
            cell.config.preset(),
            cell.config.defaults,
            cell.code.record(),
            cell.code.folders(),
        )
        found.job.path.mkdir(exist_ok=True)
        if found.is_due:
            user_code.write_copy(cell.code.sources, found.job.saved_code)
        if description != found.job.description():
            upgrade.JOB.write(found.job.job_path, vars(description))


def _stored(base_dir: Path) -> dict[str, _Earlier]:
    return {job.path.name: found for job in jobs.under(base_dir) if (found := _earlier(job))}


def _earlier(job: Job) -> _Earlier | None:
    description = job.description()
    # Checkpoints are large, so a finished run may have been stripped of them.
    has_work = bool(checkpoints.kept(job.checkpoints) or job.progress().iterations)
    try:
        record = job.whole_record()
    except files.NewerFormatError:
        raise
    except UserError:  # missing; or damaged, which the run will report without stopping the others
        record = {}
    kept = record if record and has_work else description and vars(description)
    if not kept:
        return None
    stamps = description.data_stamps if description else {}
    return _Earlier(kept["settings"], kept["defaults"], kept["code"], has_work, record, stamps)


def _names(cells: Cells, earlier: dict[str, _Earlier]) -> list[str]:
    by_identity: dict[Any, list[str]] = {}
    for folder, before in earlier.items():
        by_identity.setdefault(cells.identity(before.settings), []).append(folder)

    def recognize(cell: Cell) -> str | None:
        def likeness(name: str) -> tuple[int, bool, bool]:
            before = earlier[name]
            shared_settings = len(before.settings.items() & cell.bindings.items())
            return shared_settings, before.has_work, name == cell.name

        return max(by_identity.get(cells.identity(cell.bindings), ()), key=likeness, default=None)

    recognized = [recognize(cell) for cell in cells.cells]
    taken = {name.casefold() for name in recognized if name}  # some file systems ignore case
    names, further_axes = [], cells.grid.further_axes
    for cell, name in zip(cells.cells, recognized, strict=True):
        if name is None:
            name = cell.name
            held = earlier[name].settings if name in earlier else cell.bindings
            changes = _changes(cells, held, cell.bindings)
            if name.casefold() in taken or changes.keys() & further_axes:
                name = cell.full_name
            if name.casefold() in taken:
                raise UserError(f"Two runs would be named {name}. Sweep them into two folders.")
            taken.add(name.casefold())
        names.append(name)
    return names


def _changes(cells: Cells, before: Bindings, now: Bindings) -> dict[str, str]:
    return identity.differences(dict(cells.identity(before)), dict(cells.identity(now)))


def _data_paths(cell: Cell) -> dict[str, str | None]:
    """By their settings' names. The probe's counts only if the probe is on."""
    offline, probe = cell.config.settings.offline, cell.config.settings.probe
    return {DATA: offline.data} | ({"Probe.data": probe.data} if probe.states else {})


def _paths_read(before: _Earlier) -> dict[str, str]:
    """The real paths of the data that a run has read, by their settings' names."""
    return {
        name: os.path.realpath(path)
        for name, key in _RECORDED.items()
        if before.settings[name] != "None" and (path := (before.record.get(key) or {}).get("path"))
    }


def _data_changes(cells: Cells, before: _Earlier, paths: dict[str, str | None]) -> dict[str, str]:
    changes = {}
    for name, path in paths.items():
        was = from_text(before.settings[name])
        if before.record and path:
            if not _holds(cells, path, before, name):
                changes[name] = f"was {was!r}, and {path!r} now holds other data"
        elif path != was:  # a run that has not started has nothing else to compare
            changes[name] = f"was {was!r}, is now {path!r}"
    return changes


def _holds(cells: Cells, path: str, before: _Earlier, name: str) -> bool:
    """Whether `path` has what the run read. Moved or touched files are read once: job.json then has their stamp."""
    if not (saved := before.record.get(_RECORDED[name])):
        return False
    if cells.datasets.stamp(path) in (saved.get("stamp"), before.data_stamps.get(path)):
        return True
    rule = from_text(before.settings["Offline.selection"]) if name == DATA else "rows"
    seed = from_text(before.settings["Offline.selection_seed"]) if name == DATA else 0
    found = cells.datasets.fingerprint(path, saved["percent"], rule, seed, saved.get("rewards"))
    return found == saved["fingerprint"]
