"""RL Unplugged's Atari episodes (Gulcehre et al. 2020), one to a record: raw, or as tensorflow-datasets prepares them.

Rows are numbered straight through the episodes, in the order played, whatever order the files hold them in.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from coherl import games
from coherl.data.formats import records, source, streams
from coherl.data.formats.source import Source, Span
from coherl.data.formats.streams import FIX
from coherl.data.rows import CUT, FIRST, TERMINAL, Columns, one_row_later
from coherl.errors import UserError, listed, require
from coherl.support import progress

RUN_NAME = re.compile(r"run_([0-9]+)")
_INFO = "dataset_info.json"
_FILE_NAME = re.compile(r"([^.].*)-([0-9]{5})-of-([0-9]{5})(?:\.tfrecords?)?(?:\.gz)?")
_UNFINISHED = (".gstmp", ".part", ".partial", ".crdownload", ".download", ".tmp")
_MAX_UNNAMED_FILES = 1000
_BAD_JSON = (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)
# The feature that holds the frames, in each form of the data.
_RAW, _PREPARED, _SINGLE_STEPS = "observations", "steps/observation", "o_tp1"


class Episode(NamedTuple):
    """All but the frames."""

    checkpoint: int | None  # atari_episodes/ and rlu_atari before version 1.2.0 do not say
    number: int
    path: Path
    position: int
    action: np.ndarray  # [T] uint8
    reward: np.ndarray  # [T] float32
    terminal: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Episodes(Source):
    counts: dict[Path, int | None]  # how many episodes each file should hold, where that is known
    max_file_rows: float = math.inf  # a sample lists only the start of each file
    # Filled by the one pass over the files, and shared with the copies that `dataclasses.replace` makes.
    listing: list[Episode] = dataclasses.field(default_factory=list, repr=False, compare=False)

    def sample(self, num_shards: int, shard_rows: int) -> "Episodes":
        """The first episodes of evenly spaced files, which takes no pass over all."""
        paths = [path for path, count in self.counts.items() if count != 0]
        chosen = np.linspace(0, len(paths) - 1, min(num_shards, len(paths))).astype(int)
        counts = {paths[n]: self.counts[paths[n]] for n in chosen}
        return dataclasses.replace(self, counts=counts, max_file_rows=shard_rows, listing=[])

    def select(self, percent: float | Fraction) -> list[Span]:
        rows: dict[str, int] = collections.defaultdict(int)
        for episode in self._index():
            if episode.checkpoint is None:
                return source.leading_spans(source.equal_blocks(int(self._edges[-1])), percent)
            rows[f"checkpoint {episode.checkpoint}"] += len(episode.action)
        return source.leading_spans(rows, percent)

    def outline(self, span: Span) -> tuple[np.ndarray, Columns]:
        numbers, parts = span.numbers(), []
        for episode, steps in self._steps(numbers):
            flags, reward = np.zeros(len(episode.action), np.uint8), episode.reward
            flags[0] = FIRST
            flags[-1] |= TERMINAL if episode.terminal else CUT
            if self.rewards == "moved":
                reward = one_row_later(reward, flags)
            parts.append(Columns(episode.action.astype(np.int32), reward, flags).at(steps))
        return numbers, Columns.joined(parts)

    def frames(self, shard: str, numbers: np.ndarray) -> Iterator[np.ndarray]:
        for path, group in itertools.groupby(self._steps(numbers), lambda part: part[0].path):
            parts = list(group)
            fetched = records.scan(path, [episode.position for episode, _ in parts])
            with _parsing(path):
                for (episode, steps), (_, record) in zip(parts, fetched, strict=True):
                    pngs = _pngs(records.Example(record), path)
                    if len(pngs) != len(episode.action):
                        raise ValueError(f"{len(episode.action)} actions but {len(pngs)} frames")
                    for chunk in source.in_chunks(steps):
                        yield records.frames([pngs[step] for step in chunk])

    def _steps(self, numbers: np.ndarray) -> list[tuple[Episode, np.ndarray]]:
        return [(self._index()[n], steps) for n, steps in source.by_episode(numbers, self._edges)]

    @functools.cached_property
    def _edges(self) -> np.ndarray:
        return np.cumsum([0, *(len(episode.action) for episode in self._index())])

    def _index(self) -> list[Episode]:
        """Every episode in the order played. No header gives a checkpoint's length, so this takes a whole pass."""
        if self.listing:
            return self.listing
        bar = progress.track(f"Listing {self.path.name}", len(self.counts), "files")
        with streams.in_threads(self._list_file, self.counts, bar) as lists:
            index = list(itertools.chain.from_iterable(lists))
        if all(episode.checkpoint is not None for episode in index):
            index.sort(key=lambda episode: episode[:2])
            for one, other in itertools.pairwise(index):
                require(
                    one[:2] != other[:2],
                    f"{one.path} and {other.path.name} both hold episode {one.number} of checkpoint {one.checkpoint}. "
                    "Keep one copy of one run in a folder.",
                )
        self.listing[:] = index
        return index

    def _list_file(self, path: Path, advance: progress.Advance) -> list[Episode]:
        episodes, rows, promised = [], 0, self.counts[path]
        for position, record in records.scan(path):
            episodes.append(_parse(record, path, position))
            advance(0)  # the chance to be stopped
            if (rows := rows + len(episodes[-1].action)) >= self.max_file_rows:
                break
        else:
            is_whole = bool(episodes) if promised is None else len(episodes) == promised
            require(is_whole, f"{path} is cut off: it holds {len(episodes):,} episodes. {FIX}")
        advance(1)
        return episodes


def holds(folder: Path) -> bool:
    return (folder / _INFO).is_file() or bool(_series(folder))


def runs_in(folder: Path) -> list[str]:
    """The names of the raw runs that share a folder, such as "run_2"."""
    return list(filter(RUN_NAME.fullmatch, _series(folder)))


def recognize(folder: Path, run: str | None = None) -> Episodes | None:
    """`run` must be given if the folder holds several."""
    series, runs = _series(folder), runs_in(folder)
    if runs:
        require(run in (None, *runs), f"{folder} has no {run}, only {listed(runs)}.")
        chosen = run or runs[0]
        return _open(folder / chosen if len(runs) > 1 else folder, dict.fromkeys(series[chosen]))
    if run:
        return None
    if (folder / _INFO).is_file():
        return _prepared(folder, series)
    if series:
        return _open(folder, dict.fromkeys(itertools.chain(*series.values())))
    return _renamed(folder)


def _series(folder: Path) -> dict[str, list[Path]]:
    """The start of the files' names -> each file, whether or not it is there."""
    series: dict[str, dict[int, Path]] = {}
    # A gzipped copy comes last, and wins: only it can show a cut.
    for file in sorted(folder.iterdir()):
        if match := _FILE_NAME.fullmatch(file.name):
            name, number, count = match.groups()
            if name not in series:
                series[name] = {n: folder / f"{name}-{n:05}-of-{count}" for n in range(int(count))}
            series[name][int(number)] = file
    return {name: list(files.values()) for name, files in series.items()}


def _prepared(folder: Path, series: dict[str, list[Path]]) -> Episodes:
    counts: dict[Path, int | None] = {}
    try:
        info = json.loads((folder / _INFO).read_bytes())
        game = games.find(info.get("configName", "").partition("_run_")[0])
        for split in info["splits"]:
            name = f"{info['name']}-{split['name']}.{info.get('fileFormat', 'tfrecord')}"
            lengths = list(map(int, split["shardLengths"]))
            absent = [folder / f"{name}-{n:05}-of-{len(lengths):05}" for n in range(len(lengths))]
            counts.update(zip(series.get(name, absent), lengths, strict=True))
    except _BAD_JSON as error:
        raise UserError(f"{folder / _INFO} does not fit the files ({error!r}). {FIX}") from error
    return _open(folder, counts, game)


def _renamed(folder: Path) -> Episodes | None:
    """Files that only their content tells apart. Temporary files and skipped checkpoints show what is missing."""
    files = [file for file in sorted(folder.glob("[!.]*"))[:_MAX_UNNAMED_FILES] if file.is_file()]
    finished = [file for file in files if not file.name.endswith(_UNFINISHED)]
    firsts = {}
    for file in filter(records.looks_like, finished):
        for _, record in itertools.islice(records.scan(file), 1):
            # A TensorBoard log, say, is a TFRecord file too.
            if any(name.encode() in record for name in (_RAW, _PREPARED, _SINGLE_STEPS)):
                firsts[file] = _parse(record, file, 0)
    if not firsts:
        return None
    suffixes = {path.suffix for path in firsts}
    others = [file.name for file in finished if file.suffix in suffixes and file not in firsts]
    require(not others, f"{listed(others)} in {folder} holds no episodes, unlike the rest. {FIX}")
    begun = {file.stem.removesuffix("_") for file in files if file not in finished}
    missing = sorted(begun - {file.name for file in finished})
    # Shuffled files start with any episode, and then tell nothing of what is missing.
    if all(first.number == 0 for first in firsts.values()):
        numbers = sorted({first.checkpoint or 0 for first in firsts.values()})
        missing += [f"checkpoint {n + 1}" for n in numbers[:-1] if n + 1 not in numbers]
    return _open(folder, dict.fromkeys(firsts), missing=missing)


def _open(
    folder: Path, counts: dict[Path, Any], game: str | None = None, missing: Iterable[str] = ()
) -> Episodes:
    """Looks at the first record, which tells the format and often the game. Files that are absent count as missing."""
    missing = (*missing, *(path.name for path in counts if not path.exists()))
    counts = {path: count for path, count in counts.items() if path.exists()}
    filled = [path for path, count in counts.items() if count != 0]
    require(filled, f"{folder} holds no episodes. {FIX}")
    first = list(itertools.islice(records.scan(filled[0]), 1))
    require(first, f"{filled[0]} is cut off: it holds no episodes. {FIX}")
    with _parsing(filled[0]):
        features = records.Example(first[0][1])
        opening = records.frames(_pngs(features, filled[0])[:1])
    return Episodes(
        format="rl-unplugged" if _RAW in features else "tfds",
        path=folder,
        files=list(counts),
        rewards="unchecked",
        shortfall=f"lacks {listed(missing, most=3)}. {FIX}" if missing else None,
        counts=counts,
        **source.published(games.opened_by(opening) or game or games.named_in(folder)),
    )


def _parse(record: bytes, path: Path, position: int) -> Episode:
    with _parsing(path):
        features = records.Example(record)
        if _is_raw(features, path):
            action, reward = features.integers("actions"), features.floats("unclipped_rewards")
            ended, named = features.floats("discounts") == 0, "checkpoint_idx"
        else:  # TFDS shifts the discounts of an ended episode
            action, reward = features.integers("steps/action"), features.floats("steps/reward")
            ended, named = features.integers("steps/is_terminal") != 0, "checkpoint_id"
        if not len(action) == len(reward) == len(ended) > 0:
            raise ValueError(f"its lists have {len(action)}, {len(reward)}, {len(ended)} steps")
        if action.min() < 0 or action.max() >= source.FULL_ACTION_SET:
            raise ValueError(f"its actions run from {action.min()} to {action.max()}")
        checkpoint = features.integers(named).item() if named in features else None
        key = "episode_id" if "episode_id" in features else "episode_idx"
        number = features.integers(key).item()
    return Episode(checkpoint, number, path, position, action.astype("u1"), reward, bool(ended[-1]))


def _pngs(features: records.Example, path: Path) -> Sequence[bytes]:
    return features.values(_RAW if _is_raw(features, path) else _PREPARED, "strings")


def _is_raw(features: records.Example, path: Path) -> bool:
    if _SINGLE_STEPS in features:
        fix = "For n-step returns, get atari_episodes_ordered instead."
        raise UserError(f"{path} holds unordered single steps. {fix}")
    return _RAW in features


@contextlib.contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except ValueError as error:
        raise UserError(f"{path} is damaged, or is not Atari play: {error}. {FIX}") from error
