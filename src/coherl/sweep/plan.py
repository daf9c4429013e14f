"""Giving each cell its folder, in view of the runs that the sweep's folder already holds."""

import ast
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from coherl import files
from coherl.errors import UserError, require
from coherl.replay.dataset import from_source
from coherl.runs import checkpoints, sameness
from coherl.runs.folder import RunFolder
from coherl.sweep import jobs, status
from coherl.sweep.cells import Bindings, Cell, Cells
from coherl.sweep.jobs import Job, Order
from coherl.sweep.status import Status

_LOCK_SECONDS = 600


@dataclasses.dataclass(frozen=True)
class _Earlier:
    """A folder that is spoken for."""

    settings: Bindings
    has_work: bool  # at least one saved iteration
    record: dict[str, Any]  # run.json, if it has work
    order: Order | None


@contextlib.contextmanager
def locked(base_dir: Path) -> Iterator[None]:
    """Two commands take turns to plan and submit, or both would find the same runs due."""
    base_dir.mkdir(parents=True, exist_ok=True)
    with (base_dir / ".sweep.lock").open("ab") as lock:
        require(jobs.lock_within(lock, _LOCK_SECONDS), f"Another sweep is starting in {base_dir}. Wait for it.")
        yield


def place(cells: Cells, base_dir: Path) -> list[Status]:
    """The status of each cell's run, in the cells' order. Writes nothing.

    A run is recognized by its settings, so it keeps its name however the grid grows. A cell whose name belongs
    to a run with other settings is refused if that run has saved work or is under way.
    """
    earlier = {job.path.name: held for job in jobs.under(base_dir) if (held := _earlier(job))}
    names = _names(cells, earlier)
    statuses = status.look(
        {
            Job(base_dir / name): cell.config.settings.run.iterations
            for name, cell in zip(names, cells.cells, strict=True)
        }
    )
    fingerprint = functools.cache(lambda path, **part: from_source(cells.datasets.open(path), **part).fingerprint)
    conflicts = {}
    for cell, found in zip(cells.cells, statuses, strict=True):
        path = found.job.path
        require(not path.is_file(), f"{path} is a file, and a run needs that name. Move it away.")
        if (before := earlier.get(path.name)) and (before.has_work or found.is_active):
            changes = _changes(cells, before.settings, cell.bindings)
            if not changes and not cells.lacks_data:
                changes = dict(_other_data(before, cell.bindings, fingerprint))
            if changes:
                conflicts[path] = changes
    if conflicts:
        path, changes = next(iter(conflicts.items()))
        others = f" So do {len(conflicts) - 1:,} more of the sweep's folders." * (len(conflicts) > 1)
        raise UserError(
            f"{path} holds a run with other settings: {sameness.in_words(changes)}.{others}\n"
            "Choose a new --base_dir, or make the setting an axis with both values to keep both."
        )
    return statuses


def write_orders(cells: Cells, statuses: list[Status]) -> None:
    imports = [[statement.module, str(statement.folder)] for statement in cells.imports]
    for cell, found in zip(cells.cells, statuses, strict=True):
        order = Order(cell.config.text(), imports, cell.bindings)
        if order != found.job.order():
            found.job.write_order(order)


def _earlier(job: Job) -> _Earlier | None:
    folder, order = RunFolder(job.path), job.order()
    # Checkpoints are large, so a finished run may have been stripped of them.
    has_work = bool(checkpoints.kept(folder.checkpoints) or job.progress().iterations)
    try:
        record = folder.record() if has_work else {}
    except files.NewerFormatError:
        raise
    except UserError:  # damaged, which the run will report without stopping the others
        record = {}
    settings = record.get("settings") or (order and order.settings)
    return _Earlier(settings, has_work, record, order) if settings else None


def _names(cells: Cells, earlier: dict[str, _Earlier]) -> list[str]:
    by_identity: dict[Any, list[str]] = {}
    for folder, before in earlier.items():
        by_identity.setdefault(cells.identity(before.settings), []).append(folder)

    def recognize(cell: Cell) -> str | None:
        def likeness(name: str) -> tuple[int, bool, bool]:
            before = earlier[name]
            return len(before.settings.items() & cell.bindings.items()), before.has_work, name == cell.name

        return max(by_identity.get(cells.identity(cell.bindings), ()), key=likeness, default=None)

    recognized = [recognize(cell) for cell in cells.cells]
    taken = {name.casefold() for name in recognized if name}  # some file systems ignore case
    names = []
    for cell, name in zip(cells.cells, recognized, strict=True):
        if name is None:
            name = cell.name
            changes = _changes(cells, earlier[name].settings, cell.bindings) if name in earlier else {}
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
    return sameness.differences(dict(cells.identity(before)), dict(cells.identity(now)))


def _other_data(before: _Earlier, now: Bindings, fingerprint: Callable[..., str]) -> Iterator[tuple[str, str]]:
    """Data may move. It is then read and compared once: the order that is written next has its new path."""
    accepted = before.order.settings if before.order else before.settings
    for section, key in (("Offline", "dataset"), ("Probe", "probe_dataset")):
        name = f"{section}.data"
        if now[name] in (accepted[name], before.settings[name]) or (section, now["Probe.states"]) == ("Probe", "0"):
            continue
        path, saved = ast.literal_eval(now[name]), before.record.get(key)
        names = [f"{section}.{field}" for field in ("percent", "selection", "selection_seed")]
        part = {setting.partition(".")[2]: ast.literal_eval(now[setting]) for setting in names if setting in now}
        if not (path and saved and fingerprint(path, **part) == saved["fingerprint"]):
            yield name, f"was {before.settings[name]}, and is now {now[name]}, which is other data"
