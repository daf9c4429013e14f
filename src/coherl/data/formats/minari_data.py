"""Minari's datasets with discrete actions, read through the minari library.

Rows are numbered straight through the episodes. An episode's last observation has no action, and is left out.
"""

import contextlib
import dataclasses
import functools
import importlib
import json
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from coherl.batch import Spec
from coherl.data.formats import minari_views
from coherl.data.formats.source import CHUNK_ROWS, Files, Span, equal_blocks, leading_spans
from coherl.data.formats.streams import FIX
from coherl.data.rows import CUT, FIRST, TERMINAL, Columns, Rows
from coherl.errors import UserError, require
from coherl.support import progress

METADATA = "metadata.json"
_INSTALL = "Install the extra: pip install '.[minari]'."


class _Episodes:
    """minari decodes whole episodes, of up to gigabytes. So one thread reads at a time, and the last is kept."""

    def __init__(self, storage: Any, to_frames: minari_views.ToFrames) -> None:
        self._storage, self._to_frames, self._lock = storage, to_frames, threading.Lock()
        self._last_frames = functools.lru_cache(1)(self._read_frames)

    def frames(self, number: int) -> np.ndarray:
        with self._lock:
            return self._last_frames(number)

    @functools.cached_property
    def listing(self) -> tuple[np.ndarray, Columns]:
        """The row at which each episode starts, with the number of rows last; and the columns of all."""
        path, parts = self._storage.data_path, []
        total = self._storage.total_episodes
        with progress.track(f"Listing {path.parent.name}", total, "episodes") as advance:
            for number in range(total):
                with self._lock, _reading(path):
                    parts.append(self._columns(self._read(number)))
                advance(1)
        edges = np.cumsum([0, *(len(part.flags) for part in parts)])
        require(edges[-1], f"{path.parent} holds no episodes.")
        return edges, Columns.joined(parts)

    def _read(self, number: int) -> dict[str, Any]:
        (episode,) = self._storage.get_episodes([number])
        return episode

    def _read_frames(self, number: int) -> np.ndarray:
        with _reading(self._storage.data_path):
            episode = self._read(number)
            frames = self._to_frames(episode["observations"], len(episode["rewards"]))
            if len(frames) < len(episode["rewards"]):
                raise ValueError(f"episode {number} has fewer observations than rewards")
            if not np.isfinite(frames).all():
                raise ValueError(f"an observation of episode {number} is NaN or infinite")
            return frames

    def _columns(self, episode: dict[str, Any]) -> Columns:
        reward = np.asarray(episode["rewards"], np.float32).ravel()
        action = np.asarray(episode["actions"]).reshape(len(reward))
        flags = np.zeros(len(reward), np.uint8)
        flags[:1] = FIRST
        flags[-1:] |= TERMINAL if np.any(episode["terminations"][-1:]) else CUT
        return Columns((action - self._storage.action_space.start).astype(np.int32), reward, flags)


@dataclasses.dataclass(frozen=True)
class Minari(Files):
    path: Path
    game: str | None
    spec: Spec
    episodes: _Episodes
    camera: tuple[str, ...] = ()
    format: str = "minari"
    rom_md5: str | None = None

    @property
    def files(self) -> list[Path]:
        data = self.path / "data"
        return sorted([data / METADATA, *data.glob("*.hdf5"), *data.glob("[0-9]*/[!.]*")])

    def of_game(self, game: str) -> "Minari":
        return dataclasses.replace(self, game=self.game or game)

    def select(self, percent: float) -> list[Span]:
        return leading_spans(equal_blocks(int(self.episodes.listing[0][-1])), percent)

    def outline(self, span: Span) -> tuple[np.ndarray, Columns]:
        numbers = span.numbers()
        return numbers, self.episodes.listing[1].at(numbers)

    def read(self, span: Span) -> Iterator[Rows]:
        (edges, columns), numbers = self.episodes.listing, span.numbers()
        owners = np.searchsorted(edges, numbers, "right") - 1
        for owner in np.unique(owners).tolist():
            frames, rows = self.episodes.frames(owner), numbers[owners == owner]
            for chunk in np.split(rows, range(CHUNK_ROWS, len(rows), CHUNK_ROWS)):
                yield Rows(frames[chunk - edges[owner]], columns.at(chunk))

    def verify(self) -> None:
        """Minari keeps no checksums. Listing the episodes decodes them all."""
        self.select(100)


def holds(folder: Path) -> bool:
    return _is_data(folder / "data") or (folder.name == "data" and _is_data(folder))


def _is_data(data: Path) -> bool:
    """Other programs have a metadata.json too."""
    with contextlib.suppress(OSError):
        is_beside = (data / "main_data.hdf5").is_file() or (data / "0" / METADATA).is_file()
        return b'"minari_version"' in (data / METADATA).read_bytes() or is_beside
    return False


def recognize(folder: Path) -> Minari | None:
    if not holds(folder):
        return None
    from gymnasium import spaces

    folder = folder if _is_data(folder / "data") else folder.absolute().parent
    minari, data = library(folder), folder / "data"
    with _reading(data):
        metadata = json.loads((data / METADATA).read_bytes())
        # To find them, minari would import and run whatever environment the file names.
        require(
            "observation_space" in metadata and "action_space" in metadata,
            f"{data / METADATA} does not give its observation and action spaces. Write it with a newer minari.",
        )
        storage = minari.MinariDataset(data).storage
        env = json.loads(metadata.get("env_spec") or "{}")
        require(
            isinstance(storage.action_space, spaces.Discrete),
            f"{folder} has actions {storage.action_space}, and value-based agents need Discrete ones.",
        )
        game, spec, to_frames, camera = minari_views.view(folder, env, storage)
    return Minari(folder, game, spec, _Episodes(storage, to_frames), camera)


def library(what: object) -> Any:
    try:
        return importlib.import_module("minari")
    except ImportError as error:
        raise UserError(f"{what} is a Minari dataset. {_INSTALL}") from error


@contextlib.contextmanager
def _reading(data: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except ImportError as error:
        raise UserError(f"{data} cannot be read ({error}). {_INSTALL}") from error
    # minari checks its files with assertions, and lets the errors of h5py, pyarrow and Pillow through.
    except (OSError, ValueError, LookupError, TypeError, AttributeError, AssertionError) as error:
        reason = str(error).strip().partition("\n")[0][:300] or type(error).__name__
        raise UserError(f"{data} is damaged, or minari cannot read it: {reason}. {FIX}") from error
