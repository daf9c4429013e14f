"""One reader per format of logged play.

Each has `holds(folder)`, a glance at the files' names, and `recognize(folder)`, which gives a `Source` or None.
"""

import os
import re
from pathlib import Path

from coherl import games
from coherl.data.formats import (
    dqn_replay,
    minari_data,
    minari_ids,
    native,
    rl_unplugged,
    streams,
    tfds,
)
from coherl.data.formats.source import Published, Source, listed
from coherl.errors import UserError, require
from coherl.support.messages import log

__all__ = ["absolute", "exists", "open_source", "require_all_shards"]

_READERS = (native, dqn_replay, minari_data, rl_unplugged)
_SEARCH_DEPTH = 4  # as in DOWNLOAD/dqn/Pong/1/replay_logs
_RUN_FOLDER = re.compile(r"(|(?:.*_)?run_?)([0-9]+)")
_EXPECTED = (
    "Expected DQN-Replay files (<Game>/<run>/replay_logs/$store$_observation_ckpt.0.gz, ...), RL Unplugged's episodes, "
    "a Minari dataset, or a folder with dataset.json, which `coherl collect --game GAME --out DIR --steps N` records."
)


def open_source(path: str | os.PathLike[str]) -> Source:
    """Finds the dataset in or below a folder and recognizes its format. `tfds:NAME` or `minari:ID` names one."""
    source = _recognize(path)
    if _is_first_run_of_asterix(source):
        log.warning(
            f"{source.path} seems to be run 1 of Asterix. Users report that agents learn next to nothing "
            "from that run of DQN-Replay, from which RL Unplugged's was made "
            "(github.com/google-research/batch_rl/issues/28). If this is the public data, prefer run 2."
        )
    return source


def require_all_shards(source: Source, how_to_allow: str) -> None:
    require(
        not source.missing_shards,
        f"{source.path} lacks shard {listed(source.missing_shards)}. {streams.FIX}\n"
        f"If the data is meant to have that gap, {how_to_allow}.",
    )


def _is_first_run_of_asterix(source: Source) -> bool:
    if source.game != "Asterix" or not isinstance(source, Published):
        return False
    file = source.files[0].absolute()
    return file.name.startswith("run_1-") or any(
        folder.name == "Asterix_run_1" or (folder.name == "1" and games.find(folder.parent.name))
        for folder in file.parents[:3]
    )


def _folder(path: str) -> Path:
    if path.startswith(tfds.PREFIX):
        return tfds.prepare(path)
    if path.startswith(minari_ids.PREFIX):
        return minari_ids.prepare(path)
    folder = Path(path).expanduser()
    if not folder.exists() and (by_id := minari_ids.local(path)):
        return by_id
    return folder


def _recognize(path: str | os.PathLike[str]) -> Source:
    folder = _folder(os.fspath(path))
    if _names_a_run(folder) and (run := rl_unplugged.recognize(folder.parent, folder.name)):
        return run
    if not folder.is_dir():
        hint = _EXPECTED
        if str(path).startswith("rlu_atari"):
            hint = f"To fetch a dataset by name, write {tfds.PREFIX}{path}."
        elif minari_ids.ID.fullmatch(str(path)):
            hint += f"\nTo fetch a Minari dataset by its id, write {minari_ids.PREFIX}{path}."
        problem = "is a file" if folder.exists() else "does not exist"
        raise UserError(f"The data folder {folder} {problem}.\n{hint}")
    folder = _descend(folder)
    for reader in _READERS:
        if source := reader.recognize(folder):
            return source
    raise UserError(f"The folder {folder} holds no dataset.\n{_EXPECTED}")


def absolute(path: str) -> str:
    """What `open_source` takes for the same data from any working folder."""
    is_name = path.startswith((tfds.PREFIX, minari_ids.PREFIX))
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


def _descend(folder: Path, depth: int = _SEARCH_DEPTH) -> Path:
    """The one folder of data at or below this one. Of a game's runs the lowest counts, and of versions the newest."""
    if depth == 0 or _holds(folder):
        return folder
    found = {child.name: child for child in streams.subfolders(folder) if _holds(child, depth - 1)}
    if not found:
        return folder
    runs = {name: match for name in found if (match := _RUN_FOLDER.fullmatch(name))}
    versions = [name for name in found if re.fullmatch(r"[0-9]+\.[0-9]+\.[0-9]+", name)]
    if "experience" in found and (folder / "run.json").is_file():  # beside the run's replay
        return found["experience"]
    if "replay_logs" in found:
        chosen = "replay_logs"
    elif len({match[1] for match in runs.values()}) == 1:
        chosen = min(runs, key=lambda name: int(runs[name][2]))
    elif versions:
        chosen = max(versions, key=lambda name: [int(part) for part in name.split(".")])
    else:
        chosen = next(iter(found))
        require(
            len(found) == 1,
            f"{folder} holds several datasets: {listed(list(found))}. Name one of them.",
        )
    if len(found) > 1:
        log.info(
            f"{folder} holds {listed(list(found))}. Using {found[chosen]}; for another, name its folder."
        )
    return _descend(found[chosen], depth - 1)
