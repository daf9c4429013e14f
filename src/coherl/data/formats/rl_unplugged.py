"""Folders of RL Unplugged's records: raw, or as tensorflow-datasets prepares them."""

import itertools
import json
import re
from pathlib import Path

from coherl import games
from coherl.data.formats import episodes
from coherl.data.formats.episodes import Episodes
from coherl.data.formats.source import listed
from coherl.data.formats.streams import FIX
from coherl.errors import UserError, require

INFO = "dataset_info.json"
RUN_NAME = re.compile(r"run_([0-9]+)")
_FILE_NAME = re.compile(
    r"(?P<series>[^.].*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})(?:\.tfrecords?)?(?:\.gz)?"
)
_UNFINISHED = (".gstmp", ".part", ".partial", ".crdownload", ".download", ".tmp")
_MAX_UNNAMED_FILES = 1000
_BAD_JSON = (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)

# The start of the files' names -> each file, whether or not it is there.
_Series = dict[str, list[Path]]


def holds(folder: Path) -> bool:
    return (folder / INFO).is_file() or bool(_series(folder))


def runs_in(folder: Path) -> list[str]:
    """The names of the raw runs that share a folder, such as "run_2"."""
    return list(filter(RUN_NAME.fullmatch, _series(folder)))


def recognize(folder: Path, run: str | None = None) -> Episodes | None:
    """`run` must be given if the folder holds several."""
    series, runs = _series(folder), runs_in(folder)
    if runs:
        require(run in (None, *runs), f"{folder} has no {run}, only {listed(runs)}.")
        chosen = run or runs[0]
        path = folder / chosen if len(runs) > 1 else folder
        return episodes.open_episodes(path, dict.fromkeys(series[chosen]))
    if run:
        return None
    if (folder / INFO).is_file():
        return _prepared(folder, series)
    if series:
        return episodes.open_episodes(folder, dict.fromkeys(itertools.chain(*series.values())))
    return _renamed(folder)


def _series(folder: Path) -> _Series:
    series: dict[str, dict[int, Path]] = {}
    # A gzipped copy comes last, and wins: only it can show a cut.
    for file in sorted(folder.iterdir()):
        if match := _FILE_NAME.fullmatch(file.name):
            name, count = match["series"], match["count"]
            if name not in series:
                series[name] = {n: folder / f"{name}-{n:05}-of-{count}" for n in range(int(count))}
            series[name][int(match["number"])] = file
    return {name: list(files.values()) for name, files in series.items()}


def _renamed(folder: Path) -> Episodes | None:
    """Files that only their content tells apart. Temporary files and skipped checkpoints show what is missing."""
    files = [file for file in sorted(folder.iterdir())[:_MAX_UNNAMED_FILES] if file.is_file()]
    files = [file for file in files if not file.name.startswith(".")]
    finished = [file for file in files if not file.name.endswith(_UNFINISHED)]
    firsts = {file: first for file in finished if (first := episodes.first_episode(file))}
    if not firsts:
        return None
    suffixes = {path.suffix for path in firsts}
    others = [file.name for file in finished if file.suffix in suffixes and file not in firsts]
    require(
        not others,
        f"In {folder}, {listed(others)} is named like the data, but holds no episodes. {FIX}",
    )
    begun = {file.stem.removesuffix("_") for file in files if file not in finished}
    missing = sorted(begun - {file.name for file in finished})
    # Shuffled files start with any episode, and then tell nothing of what is missing.
    if all(first.number == 0 for first in firsts.values()):
        numbers = {first.checkpoint or 0 for first in firsts.values()}
        skipped = (n for n in range(min(numbers), max(numbers)) if n not in numbers)
        missing += [f"checkpoint {n}" for n in itertools.islice(skipped, _MAX_UNNAMED_FILES)]
    return episodes.open_episodes(folder, dict.fromkeys(firsts), missing=missing)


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
        absent = [folder / f"{name}-{n:05}-of-{len(promised):05}" for n in range(len(promised))]
        paths = series.get(name, absent)
        require(
            len(paths) == len(promised),
            f"{folder / INFO} lists {len(promised)} files {name}-*, not {len(paths)}.",
        )
        counts.update(zip(paths, promised, strict=True))
    return episodes.open_episodes(folder, counts, game)
