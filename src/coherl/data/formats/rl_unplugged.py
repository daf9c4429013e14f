"""Folders of RL Unplugged's records: raw, or as tensorflow-datasets prepares them."""

import json
import re
from pathlib import Path

from coherl import games
from coherl.data.formats import episodes
from coherl.data.formats.episodes import Episodes
from coherl.data.formats.source import listed
from coherl.data.formats.streams import FIX
from coherl.errors import UserError, require
from coherl.support.messages import log

INFO = "dataset_info.json"
RUN_NAME = re.compile(r"run_([0-9]+)")
_FILE_NAME = re.compile(
    r"(?P<series>[^.].*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})(?:\.tfrecords?)?(?:\.gz)?"
)
_UNFINISHED = (".gstmp", ".part", ".partial", ".crdownload", ".download", ".tmp")
_MAX_UNNAMED_FILES = 1000
_BAD_JSON = (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)

# The start of the files' names -> number -> the file, if it is there.
_Series = dict[str, dict[int, Path | None]]


def holds(folder: Path) -> bool:
    return (folder / INFO).is_file() or bool(_series(folder))


def recognize(folder: Path, run: str | None = None) -> Episodes | None:
    """`run`, such as "run_2", chooses among the raw runs that share a folder."""
    series = _series(folder)
    if runs := sorted(filter(RUN_NAME.fullmatch, series), key=lambda name: int(name[4:])):
        require(run in (None, *runs), f"{folder} has no {run}, only {listed(runs)}.")
        if run is None and len(runs) > 1:
            log.info(
                f"{folder} holds {listed(runs)}. Using {runs[0]}; for another, name {folder / runs[1]}."
            )
        chosen = run or runs[0]
        counts = dict.fromkeys(_files(folder, series, chosen))
        return episodes.open_episodes(folder / chosen if len(runs) > 1 else folder, counts)
    if run:
        return None
    if (folder / INFO).is_file():
        return _prepared(folder, series)
    paths = [path for name in series for path in _files(folder, series, name)] or _renamed(folder)
    return episodes.open_episodes(folder, dict.fromkeys(paths)) if paths else None


def _series(folder: Path) -> _Series:
    series: _Series = {}
    # A gzipped copy comes last, and wins: only it can show a cut.
    for file in sorted(folder.iterdir()):
        if match := _FILE_NAME.fullmatch(file.name):
            if match["series"] not in series:
                series[match["series"]] = dict.fromkeys(range(int(match["count"])))
            series[match["series"]][int(match["number"])] = file
    return series


def _files(folder: Path, series: _Series, name: str) -> list[Path]:
    missing = [
        f"{name}-{number:05}-of-{len(series[name]):05}"
        for number, path in series[name].items()
        if not path
    ]
    paths = [path for path in series[name].values() if path]
    if missing:
        # No use in fetching the rest of what cannot be read.
        episodes.open_episodes(folder, {paths[0]: None})
        raise UserError(f"{folder} lacks {listed(missing, 3)}. {FIX}")
    return paths


def _renamed(folder: Path) -> list[Path]:
    files = [file for file in sorted(folder.iterdir())[:_MAX_UNNAMED_FILES] if file.is_file()]
    finished = [
        file
        for file in files
        if not file.name.startswith(".") and not file.name.endswith(_UNFINISHED)
    ]
    paths = list(filter(episodes.starts_with_play, finished))
    for suffix in {path.suffix for path in paths}:
        others = [file.name for file in finished if file.suffix == suffix and file not in paths]
        require(
            not others,
            f"In {folder}, {listed(others)} is named like the data, but holds no episodes. {FIX}",
        )
    return paths


def _prepared(folder: Path, series: _Series) -> Episodes:
    try:
        info = json.loads((folder / INFO).read_bytes())
        game = games.find(info.get("configName", "").partition("_run_")[0])
        suffix = info.get("fileFormat", "tfrecord")
        lengths = {
            f"{info['name']}-{split['name']}.{suffix}": list(map(int, split["shardLengths"]))
            for split in info["splits"]
        }
    except _BAD_JSON as error:
        raise UserError(f"{folder / INFO} is damaged ({error!r}). {FIX}") from error
    counts: dict[Path, int | None] = {}
    for name, promised in lengths.items():
        require(name in series, f"{folder} lacks the files {name}-*. {FIX}")
        paths = _files(folder, series, name)
        require(
            len(paths) == len(promised),
            f"{folder / INFO} lists {len(promised)} files {name}-*, not {len(paths)}.",
        )
        counts.update(zip(paths, promised, strict=True))
    return episodes.open_episodes(folder, counts, game)
