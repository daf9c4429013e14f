"""DQN-Replay (Agarwal et al. 2020), and other checkpoints of Dopamine's legacy circular buffer.

A shard is a snapshot of a ring. Its `add_count` gives each row an absolute number, which is how rows that
two snapshots share are kept once.
"""

import dataclasses
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from coherl import games
from coherl.batch import Spec
from coherl.errors import require
from coherl.replay.formats import npy
from coherl.replay.formats.source import Span, leading
from coherl.replay.rows import Columns, Rows, flag

PADDING_ROWS = 3  # all-zero rows before each episode
_FULL_ACTION_SET = 18
_ARRAYS = ("observation", "action", "reward", "terminal")
_FILE_NAME = re.compile(r"(?:\$store\$_)?(observation|action|reward|terminal|add_count)_ckpt\.(\d+)(?:\.npy)?(?:\.gz)?")


@dataclasses.dataclass(frozen=True)
class _Shard:
    arrays: dict[str, npy.ArrayFile]
    add_count: int

    @property
    def capacity(self) -> int:
        return self.arrays["observation"].shape[0]

    @property
    def oldest(self) -> int:
        """Absolute number of the oldest row. Like Dopamine's sampler, we leave out the one at the cursor."""
        return max(self.add_count - self.capacity + 1, 0)

    def frames(self, start: int, stop: int, *, verify: bool = False) -> Iterator[np.ndarray]:
        """Frames by absolute number, across the array's end if need be."""
        while start < stop:
            row = start % self.capacity
            count = min(stop - start, self.capacity - row)
            yield from self.arrays["observation"].chunks(row, row + count, verify=verify)
            start, verify = start + count, False

    def columns(self) -> tuple[Columns, np.ndarray]:
        """The rows from `oldest` on, and which of them are padding."""
        order = np.arange(self.oldest, self.add_count) % self.capacity
        action, reward, terminal = (self.arrays[name].whole()[order] for name in _ARRAYS[1:])
        terminal = terminal != 0
        padding = np.zeros(len(order), bool)
        for lag in range(1, PADDING_ROWS + 1):
            padding[lag:] |= terminal[:-lag]
        if self.oldest == 0:  # the very first shard opens with padding; a closing one, in mid-episode
            padding[:PADDING_ROWS] |= not any(chunk.any() for chunk in self.frames(0, PADDING_ROWS))
        first = np.concatenate([[False], padding[:-1]]) & ~padding
        return Columns(action, reward, flag(first, terminal, False)), padding


@dataclasses.dataclass(frozen=True)
class DqnReplay:
    path: Path
    shards: dict[str, _Shard]
    game: str | None = None
    format: str = "dqn-replay"

    @property
    def spec(self) -> Spec:
        return games.spec(self.game) if self.game else Spec(_FULL_ACTION_SET)

    def of_game(self, game: str) -> "DqnReplay":
        return dataclasses.replace(self, game=self.game or games.find(game))

    def select(self, percent: float) -> list[Span]:
        """Spans count rows from the buffer's start: row r is at r mod capacity in the shard's arrays."""
        spans, seen = [], 0
        for name, shard in self.shards.items():
            # DQN-Replay's closing shard stores its cursor as add_count. Rows from there on are stale.
            closing = shard.add_count < seen
            start = shard.oldest if closing else max(shard.oldest, seen)
            joined = percent == 100 and not closing and shard.oldest < seen
            if percent < 100 and (start + 1) % shard.capacity == 0:
                start += 1  # the array's last row is not worth inflating the whole file for
            if start < shard.add_count:
                spans.append(Span(name, start, start + leading(shard.add_count - start, percent), joined))
            seen = shard.add_count
        return spans

    def read(self, span: Span) -> Iterator[Rows]:
        shard = self.shards[span.shard]
        columns, padding = shard.columns()
        row = span.start - shard.oldest
        for frames in shard.frames(span.start, span.stop, verify=span.stop == shard.add_count):
            real = np.flatnonzero(~padding[row : row + len(frames)])
            yield Rows(frames[real], Columns(*(column[row + real] for column in columns)))
            row += len(frames)


def recognize(path: Path) -> DqnReplay | None:
    folder = path / "replay_logs" if (path / "replay_logs").is_dir() else path
    found: dict[int, dict[str, Path]] = {}
    for file in sorted(folder.iterdir()):
        if match := _FILE_NAME.fullmatch(file.name):
            found.setdefault(int(match[2]), {}).setdefault(match[1], file)
    if not found:
        return None
    numbers = sorted(found)
    for number, following in itertools.pairwise(numbers):
        require(following == number + 1, f"{folder} lacks shard {number + 1}. Download or copy it again.")
    source = DqnReplay(folder, {f"shard {n}": _open_shard(folder, n, found[n]) for n in numbers})
    return dataclasses.replace(source, game=games.opened_by(_opening(source)) or games.named_in(folder))


def _open_shard(folder: Path, number: int, paths: dict[str, Path]) -> _Shard:
    where = f"Shard {number} in {folder}"
    for name in (*_ARRAYS, "add_count"):
        require(name in paths, f"{where} lacks its {name} file. Download or copy it again.")
    arrays = {name: npy.open_array(path) for name, path in paths.items()}
    frames, counter = arrays["observation"], arrays.pop("add_count")
    require(
        frames.shape[1:] == (84, 84) and frames.dtype == np.uint8 and frames.shape[0] > PADDING_ROWS,
        f"{where} holds {frames.dtype} observations of shape {frames.shape}, not 84 x 84 uint8 frames.",
    )
    for name in _ARRAYS[1:]:
        require(
            arrays[name].shape == frames.shape[:1],
            f"{where} has {frames.shape[0]:,} frames, but its {name} array has shape {arrays[name].shape}.",
        )
    require(counter.shape == () and counter.dtype.kind in "iu", f"{counter.path} is not one whole number.")
    add_count = int(counter.whole()[0])
    require(0 <= add_count < 2**62, f"{counter.path} is damaged: it counts {add_count} rows.")
    return _Shard(arrays, add_count)


def _opening(source: DqnReplay) -> Iterator[np.ndarray]:
    """The first episode's first frame, if the first shard still holds it."""
    shard = next(iter(source.shards.values()))
    if shard.oldest == 0:
        yield from next(shard.frames(PADDING_ROWS, PADDING_ROWS + 1))
