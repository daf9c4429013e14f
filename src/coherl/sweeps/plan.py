"""Giving each cell its folder, in view of the runs that the sweep's folder already holds."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

from coherl.data import alignment
from coherl.data.dataset import from_source
from coherl.errors import UserError, require
from coherl.gin_text.syntax import from_text
from coherl.runs import checkpoints, identity
from coherl.runs.folder import RunFolder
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


@dataclasses.dataclass(frozen=True)
class _Earlier:
    """A folder that is spoken for."""

    settings: Bindings
    defaults: Bindings
    has_work: bool  # at least one saved iteration
    record: dict[str, Any]  # run.json, if it has started
    description: Description | None
    code: Any  # as in run.json, or None


def locked(base_dir: Path) -> locks.Lock:
    """Two commands take turns to plan and submit, or both would find the same runs due."""
    base_dir.mkdir(parents=True, exist_ok=True)
    refusal = f"Another sweep is starting in {base_dir}. Wait for it."
    return locks.require(base_dir / ".sweep.lock", refusal, wait_seconds=_LOCK_SECONDS)


def defaults(base_dir: Path) -> Bindings:
    """The defaults that a sweep's stored runs keep, where they agree. Runs that are added take them too."""
    stored = [before.defaults for before in _stored(base_dir).values()]
    last = {name: text for each in stored for name, text in each.items()}
    agreed = {n: text for n, text in last.items() if all(s.get(n, text) == text for s in stored)}
    if shown := [f"{name} = {text}" for name, text in agreed.items() if text != "None"]:
        log.info(f"Unless you bind them, all runs keep the sweep's {', '.join(shown)}.")
    return agreed


def use_copies(base_dir: Path) -> None:
    """From here on, the user's modules are those that the sweep's stored runs trained with."""
    for name, before in _stored(base_dir).items():
        if before.has_work and before.record:
            code.use_copy(RunFolder(base_dir / name), before.record)


def place(cells: Cells, base_dir: Path) -> list[Status]:
    """The status of each cell's run, in the cells' order. Writes nothing.

    A run is recognized by its settings, so it keeps its name however the grid grows. A cell whose name belongs
    to a run with other settings is refused if that run has saved work or is under way.
    """
    earlier = _stored(base_dir)
    grid = dict(zip(_names(cells, earlier), cells.cells, strict=True))
    for path in (base_dir / name for name in grid):
        require(not path.is_file(), f"{path} is a file, and a run needs that name. Move it away.")
    statuses = status.look(
        {Job(base_dir / name): cell.config.settings.run.iterations for name, cell in grid.items()}
    )
    under_way = {found.job.path.name for found in statuses if found.is_active}
    begun = {name: each for name, each in earlier.items() if each.has_work or name in under_way}
    _require_same_runs(cells, grid, begun, base_dir)
    pairs = zip(cells.cells, statuses, strict=True)
    _require_parents([cell for cell, found in pairs if not found.iterations_done])
    return statuses


def _require_same_runs(
    cells: Cells, grid: dict[str, Cell], begun: dict[str, _Earlier], base_dir: Path
) -> None:
    """Data and code count for runs outside the grid too, since a report pools those with the rest."""
    same_data = _SameData(cells)
    conflicts, rescored, elsewhere = {}, 0, []
    for name, before in begun.items():
        cell, changes = grid.get(name), {}
        if cell:
            changes = _changes(cells, before.settings, cell.bindings)
            rescored += any(before.settings.get(n) != cell.bindings[n] for n in identity.EVALUATION)
        elif same_data.is_from_elsewhere(before):
            elsewhere.append(name)
        if changes := changes or same_data.changes(before, cell):
            conflicts[name] = changes
    if conflicts:
        (name, changes), *others = conflicts.items()
        more = (
            f" The same goes for {status.counted(len(others), 'other folder')}." if others else ""
        )
        raise UserError(
            f"{base_dir / name} holds a run with other settings: {identity.in_words(changes)}.{more}\n"
            "Choose a new --base_dir, or make the setting an axis with both values to keep both."
        )
    versions = {repr(cell.code.record()): cell.code for cell in cells.cells}.values()
    for name, before in begun.items():
        for now in versions if before.code else ():
            code.require_as_recorded(now, before.code, RunFolder(base_dir / name))
    if elsewhere:
        log.warning(
            f"{base_dir} also holds {status.counted(len(elsewhere), 'run')} on data at another path, "
            f"such as {elsewhere[0]}. A report will pool them with these. A new --base_dir keeps them apart."
        )
    if rescored:
        log.warning(
            f"{status.counted(rescored, 'run')} began with other evaluation settings. "
            "The new ones apply only to further iterations."
        )


def write_jobs(cells: Cells, statuses: list[Status]) -> None:
    imports = [[statement.module, str(statement.folder)] for statement in cells.imports]
    for cell, found in zip(cells.cells, statuses, strict=True):
        stamps = {path: cells.datasets.stamp(path) for path in _data_paths(cell).values() if path}
        config = cell.config
        description = Description(
            config.text(),
            imports,
            cell.bindings,
            stamps,
            config.preset(),
            config.defaults,
            cell.code.record(),
            cell.code.folders(),
        )
        if found.is_due:
            user_code.write_copy(cell.code.sources, RunFolder(found.job.path).saved_code)
        if description != found.job.description():
            found.job.write_description(description)


def _require_parents(cells: list[Cell]) -> None:
    """Refuses an --init_from that a run could not start from."""
    starts = {(c.config.settings.run.init_from, c.config.settings.agent, c.spec): c for c in cells}
    for (path, _, spec), cell in starts.items():
        if path:
            parents.read(cell.config, spec)


def _stored(base_dir: Path) -> dict[str, _Earlier]:
    return {job.path.name: found for job in jobs.under(base_dir) if (found := _earlier(job))}


def _earlier(job: Job) -> _Earlier | None:
    folder, description = RunFolder(job.path), job.description()
    # Checkpoints are large, so a finished run may have been stripped of them.
    has_work = bool(checkpoints.kept(folder.checkpoints) or job.progress().iterations)
    try:
        record = folder.whole_record() if folder.is_run() else {}
    except files.NewerFormatError:
        raise
    except UserError:  # damaged, which the run will report without stopping the others
        record = {}
    stored = record if record and has_work else description and vars(description)
    if not stored:
        return None
    return _Earlier(
        stored["settings"], stored["defaults"], has_work, record, description, stored["code"]
    )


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
    names = []
    for cell, name in zip(cells.cells, recognized, strict=True):
        if name is None:
            name = cell.name
            changes = {}
            if name in earlier:
                changes = _changes(cells, earlier[name].settings, cell.bindings)
            if name.casefold() in taken or changes.keys() & set(cells.grid.further_axes):
                name = cell.full_name
            require(
                name.casefold() not in taken,
                f"Two different runs would both be named {name}. Sweep them into different folders.",
            )
            taken.add(name.casefold())
        names.append(name)
    return names


def _changes(cells: Cells, before: Bindings, now: Bindings) -> dict[str, str]:
    return identity.differences(dict(cells.identity(before)), dict(cells.identity(now)))


def _data_paths(cell: Cell) -> dict[str, str | None]:
    """Of the datasets that a run reads, by their settings' names."""
    settings = cell.config.settings
    return {
        "Offline.data": settings.offline.data,
        "Probe.data": settings.probe.data if settings.probe.states else None,
    }


class _SameData:
    """Compares the data at a path with what a run was trained on.

    Files that have moved or been touched are read for that, but only once: job.json then has their stamp.
    """

    def __init__(self, cells: Cells) -> None:
        self._cells = cells
        paths = {path for cell in cells.cells for path in _data_paths(cell).values() if path}
        # By real path, since links and ".." give one folder many spellings.
        self._paths_in_use = {os.path.realpath(path): path for path in paths}
        self._offline_games = {
            cell.bindings["Environment.game"] for cell in cells.cells if _data_paths(cell)[DATA]
        }
        self._fingerprint = functools.cache(self._read_fingerprint)

    def changes(self, before: _Earlier, cell: Cell | None) -> dict[str, str]:
        """Without a cell, the run is outside the grid, and only data that the grid reads too is compared."""
        changes = {}
        for name in () if self._cells.lacks_data else _RECORDED:
            was, in_use = from_text(before.settings[name]), self._path_in_use(before, name)
            path = _data_paths(cell)[name] if cell else was and in_use
            is_read = cell and (name == DATA or cell.config.settings.probe.states)
            if not (path or is_read):
                continue
            # A run that has not started has nothing but its path to compare.
            if self._holds(path, before, name) if before.record and path else path == was:
                continue
            changes[name] = f"was {was!r}, and is now {path!r}, which is other data"
            if path and path == in_use:
                changes[name] = f"is {path!r}, which now holds other data than the run read"
        return changes

    def is_from_elsewhere(self, before: _Earlier) -> bool:
        """Whether a run outside the grid trained on one of its games, but at a path that it does not read.

        That may be meant, as with a dataset for each seed. So the data is not read to compare it.
        """
        return (
            DATA not in self._cells.grid.swept
            and before.settings["Environment.game"] in self._offline_games
            and bool(before.record.get(_RECORDED[DATA]))
            and not self._path_in_use(before, DATA)
        )

    def _path_in_use(self, before: _Earlier, name: str) -> str | None:
        """The grid's spelling of the path that a run read, if the grid reads it too."""
        path = (before.record.get(_RECORDED[name]) or {}).get("path")
        return self._paths_in_use.get(os.path.realpath(path)) if path else None

    def _holds(self, path: str, before: _Earlier, name: str) -> bool:
        saved = before.record.get(_RECORDED[name])
        if not saved:
            return False
        accepted = (
            saved.get("stamp"),
            before.description and before.description.data_stamps.get(path),
        )
        if self._cells.datasets.stamp(path) in accepted:
            return True
        rule = from_text(before.settings["Offline.selection"])
        seed = from_text(before.settings["Offline.selection_seed"])
        if name == "Probe.data":
            rule, seed = "rows", 0
        found = self._fingerprint(path, saved["percent"], rule, seed, saved.get("rewards"))
        return found == saved["fingerprint"]

    def _read_fingerprint(
        self, path: str, percent: float, rule: Any, seed: int, rewards: str | None
    ) -> str:
        source = alignment.as_recorded(self._cells.datasets.open(path), rewards)
        return from_source(source, percent, selection=rule, selection_seed=seed).fingerprint
