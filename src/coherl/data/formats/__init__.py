"""One reader per format of logged play.

Each has `holds(folder)`, a glance at the files' names, and `recognize(folder)`, which gives a `Source` or None.
"""

import os
import re
from collections.abc import Collection
from pathlib import Path

from coherl import games
from coherl.data.formats import dqn_replay, minari_folders, native, rl_unplugged, streams, tfds
from coherl.data.formats.source import Source
from coherl.errors import UserError, listed, require
from coherl.support.messages import log

_READERS = (native, dqn_replay, minari_folders, rl_unplugged)
_SEARCH_DEPTH = 4  # as in DOWNLOAD/dqn/Pong/1/replay_logs
_RUN_FOLDER = re.compile(r"(|(?:.*_)?run_?)([0-9]+)")
_EXPECTED = (
    "Name a folder of DQN-Replay (<Game>/<run>/replay_logs), RL Unplugged, Minari or `coherl collect`. "
    "To fetch a dataset, write tfds:NAME or minari:ID."
)


def open_source(path: str | os.PathLike[str], *, prefer_first_run: bool = False) -> Source:
    """Finds the dataset in or below a folder and recognizes its format. `tfds:NAME` or `minari:ID` names one."""
    source = _recognize(_folder(os.fspath(path)), prefer_first_run)
    if _is_first_run_of_asterix(source):
        log.warning(
            f"{source.path} seems to be run 1 of Asterix, from which agents reportedly learn next to nothing "
            "(github.com/google-research/batch_rl/issues/28). If this is the public data, prefer run 2."
        )
    return source


def require_all_shards(source: Source, how_to_allow: str, *, is_allowed: bool = False) -> None:
    """Refuses a download or a log that is unfinished, which would pass for less or worse play."""
    if shortfall := source.shortfall:
        require(is_allowed, f"{source.path} {shortfall}\nTo use it as it is, {how_to_allow}.")
        log.warning(f"{source.path} {shortfall} Using what is there.")


def preferred_run(folder: Path, runs: Collection[str], prefer_first_run: bool = False) -> str:
    """Of the names of a game's runs in `folder`, the lowest. Asterix's bad run 1 comes last."""

    def rank(name: str) -> tuple[bool, int]:
        prefix = name.rstrip("0123456789")
        number = int(name.removeprefix(prefix) or 0)
        game = games.named_in(folder / prefix.removesuffix("_run_"))
        return game == "Asterix" and number == 1 and not prefer_first_run, number

    return min(runs, key=rank)


def _is_first_run_of_asterix(source: Source) -> bool:
    if source.game != "Asterix" or source.format in ("coherl", "minari"):
        return False
    file = source.files[0].absolute()
    return file.name.startswith("run_1-") or any(
        folder.name == "Asterix_run_1" or (folder.name == "1" and games.find(folder.parent.name))
        for folder in file.parents[:3]
    )


def _folder(path: str) -> Path:
    for library in (tfds, minari_folders):
        if path.startswith(library.PREFIX):
            return library.prepare(path.removeprefix(library.PREFIX))
    folder = Path(path).expanduser()
    return folder if folder.exists() else minari_folders.local(path) or folder


def _recognize(folder: Path, prefer_first_run: bool) -> Source:
    if folder.is_dir():
        folder = _descend(folder, prefer_first_run)
    if _names_a_run(folder) and (run := rl_unplugged.recognize(folder.parent, folder.name)):
        return run
    problem = "is a file" if folder.exists() else "does not exist"
    require(folder.is_dir(), f"The data folder {folder} {problem}.\n{_EXPECTED}")
    for reader in _READERS:
        if source := reader.recognize(folder):
            return source
    raise UserError(f"The folder {folder} holds no dataset.\n{_EXPECTED}")


def absolute(path: str) -> str:
    """What `open_source` takes for the same data from any working folder."""
    is_name = path.startswith((tfds.PREFIX, minari_folders.PREFIX))
    return path if is_name else str(_folder(path).absolute())


def exists(path: str | os.PathLike[str]) -> bool:
    return Path(path).is_dir() or _names_a_run(Path(path))


def _names_a_run(path: Path) -> bool:
    """RL Unplugged's raw runs share a folder, so Pong/run_2 stands for the files Pong/run_2-*."""
    has_its_name = bool(rl_unplugged.RUN_NAME.fullmatch(path.name))
    return has_its_name and not path.exists() and path.parent.is_dir()


def _holds(folder: Path, depth: int = 0) -> bool:
    if any(reader.holds(folder) for reader in _READERS):
        return True
    return depth > 0 and any(_holds(child, depth - 1) for child in streams.subfolders(folder))


def _descend(folder: Path, prefer_first_run: bool, depth: int = _SEARCH_DEPTH) -> Path:
    """The one dataset at or below this folder: of a game's runs the preferred one, and of versions the newest."""
    if _holds(folder):
        found = rl_unplugged.runs_in(folder)
        if len(found) < 2:
            return folder
    else:
        children = streams.subfolders(folder) if depth else []
        found = [child.name for child in children if _holds(child, depth - 1)]
    if not found:
        return folder
    runs = {name: match[1] for name in found if (match := _RUN_FOLDER.fullmatch(name))}
    versions = [name for name in found if re.fullmatch(r"[0-9]+\.[0-9]+\.[0-9]+", name)]
    if "experience" in found and (folder / "run.json").is_file():  # beside the run's replay
        return folder / "experience"
    if "replay_logs" in found:
        chosen = "replay_logs"
    elif len(set(runs.values())) == 1:
        chosen = preferred_run(folder, runs, prefer_first_run)
    elif versions:
        chosen = max(versions, key=lambda name: [int(part) for part in name.split(".")])
    else:
        chosen, *others = found
        require(not others, f"{folder} holds several datasets: {listed(found)}. Name one of them.")
    below = folder / chosen
    if len(found) > 1:
        log.info(f"{folder} holds {listed(found)}. Using {below}; for another, name it so.")
    return _descend(below, prefer_first_run, depth - 1) if below.is_dir() else below
