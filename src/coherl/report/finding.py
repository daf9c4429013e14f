"""From the paths on the command line to runs."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

from coherl import games
from coherl.errors import UserError, require, suggest
from coherl.report import dopamine, run
from coherl.report.paths import IN_GIN_TEXT, below_common, shortened, tails
from coherl.report.run import UNKNOWN_GAME, LoggedRun
from coherl.runs.folder import RunFolder
from coherl.support import progress


@dataclasses.dataclass(frozen=True)
class Found:
    runs: list[LoggedRun]
    unreadable: list[str]  # a sentence for each file that could not be used
    left_out_games: list[str]


def find(
    paths: list[Path],
    only_games: list[str] | None = None,
    baselines: list[str] | None = None,
) -> Found:
    """Reads every run at or under `paths`. One that is damaged is named, and does not stop the rest."""
    for path in paths:
        require(path.exists(), f"{path} does not exist. Name folders that hold runs.")
    unreadable: list[str] = []

    @contextlib.contextmanager
    def noting_faults() -> Iterator[None]:
        try:
            yield
        except (UserError, OSError) as error:
            unreadable.append(str(error))

    folders, logs, published = _search(paths, unreadable)
    bases = [dopamine.run_folder(newest) for newest, *_ in logs]
    names = below_common([Path(os.path.abspath(folder.path)) for folder in folders] + bases)
    families = dopamine.families(below_common(bases))
    runs: list[LoggedRun] = []
    with progress.track("Reading", len(folders) + len(logs), "runs") as advance:
        for folder in folders:
            with noting_faults():
                runs.append(run.read(folder, names[Path(os.path.abspath(folder.path))]))
            advance(1)
        runs = _with_short_paths(runs)
        for files, base in zip(logs, bases, strict=True):
            # A job that was killed while writing leaves its newest log cut off, and the one before it whole.
            for file in files:
                with noting_faults():
                    runs.append(dopamine.read_log(file, names[base], families[base]))
                    break
            advance(1)

    wanted = {games.find(name) or name for name in only_games or ()}
    if len(wanted) == 1:
        runs = [
            dataclasses.replace(r, game=min(wanted)) if r.game == UNKNOWN_GAME else r for r in runs
        ]
    played = {r.game for r in runs}
    known = played | set(published.values())
    for game in sorted(wanted):
        require(game in known or not known, f"No run is of {game}.{suggest(game, known)}")
    shown = wanted or played - {UNKNOWN_GAME} or known
    runs = [r for r in runs if not wanted or r.game in wanted]
    curves: list[LoggedRun] = []
    for file, game in published.items():
        with noting_faults():
            curves += dopamine.read_published(file, game) if game in shown else []
    available = ", ".join(sorted({r.published_as for r in curves})) or "none"
    agents = [agent.lower() for agent in baselines or ()]
    absent = ", ".join(sorted(set(agents) - {r.published_as.lower() for r in curves}))
    require(not absent, f"--baselines {absent} is not among the published curves: {available}.")
    runs += [r for r in curves if not agents or r.published_as.lower() in agents]
    if not runs:
        empty = f"There are no runs in {', '.join(map(str, paths))}. Name a run's or a sweep's --base_dir."
        raise UserError(unreadable[0] if unreadable else empty)
    unreadable = [shortened(problem, paths) for problem in unreadable]
    return Found(runs, unreadable, sorted(known - shown - {r.game for r in runs}))


def _with_short_paths(runs: list[LoggedRun]) -> list[LoggedRun]:
    """Settings that differed still do."""
    found = {text: IN_GIN_TEXT.findall(text) for r in runs for text in r.settings.values()}
    short = tails(path for each in found.values() for path in each)
    texts = {text: IN_GIN_TEXT.sub(lambda path: f".../{short[path[0]]}", text) for text in found}
    return [
        dataclasses.replace(r, settings={name: texts[text] for name, text in r.settings.items()})
        for r in runs
    ]


def _search(
    paths: list[Path], unreadable: list[str]
) -> tuple[list[RunFolder], list[list[Path]], dict[Path, str]]:
    """Our run folders, the logs of each Dopamine run, and the files of published curves with their games."""
    folders = []
    # By folder: logs named one by one, as by `logs/*`, are still one run.
    logs: dict[Path, list[Path]] = {}
    published: dict[Path, str] = {}
    seen: set[Path] = set()
    for folder, files in (each for path in paths for each in _walk(path, seen, unreadable)):
        if folder.is_run():
            folders.append(folder)
            continue
        if folder.metrics_path in files or folder.job_path in files:
            unreadable.append(f"{folder.path} has no run.json: it has not started, or is damaged.")
        if found := dopamine.logs_among(files):
            logs.setdefault(folder.path.resolve(), []).extend(found)
        published |= {f.resolve(): game for f in files if (game := dopamine.published_game(f))}
    return folders, [dopamine.logs_among(files) for files in logs.values()], published


def _walk(
    path: Path, seen: set[Path], unreadable: list[str]
) -> Iterator[tuple[RunFolder, list[Path]]]:
    """Each folder once, with its files. Follows links, and does not look inside a run."""
    if path.is_file():
        folder = RunFolder(path.parent)
        yield from _walk(path.parent, seen, unreadable) if folder.is_run() else [(folder, [path])]
        return
    for name, children, files in os.walk(
        path, onerror=lambda error: unreadable.append(f"{error}."), followlinks=True
    ):
        folder, real = RunFolder(Path(name)), Path(name).resolve()
        if real in seen or folder.is_run():
            children.clear()
        else:
            children[:] = sorted(child for child in children if not child.startswith("."))
        if real not in seen:
            seen.add(real)
            yield folder, [folder.path / file for file in sorted(files)]
