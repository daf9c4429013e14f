"""Minari's datasets with discrete actions, read through the minari library.

Rows are numbered straight through the episodes. The observation after a time limit is a FINAL row.
"""

import contextlib
import dataclasses
import functools
import importlib
import json
import threading
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from coherl import games
from coherl.data.formats.source import Source, Span, by_episode, in_chunks, leading_blocks
from coherl.data.formats.streams import FIX
from coherl.data.rows import CUT, FINAL, FIRST, TERMINAL, Columns, Rows
from coherl.errors import UserError, require
from coherl.support import progress

if TYPE_CHECKING:
    from coherl.data.formats.minari_views import View
    from coherl.envs.observations import LayoutName

METADATA = "metadata.json"
_INSTALL = "Install the extra: pip install '.[minari]'."
# minari checks its files with assertions, and lets the errors of h5py, pyarrow and Pillow through.
_LIBRARY_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError, AssertionError)


class _Episodes:
    """minari decodes whole episodes, of up to gigabytes. So one thread reads at a time, and the last is kept."""

    def __init__(self, storage: Any, view: "View") -> None:
        self.storage, self.view, self._lock = storage, view, threading.Lock()
        self._last_frames = functools.lru_cache(1)(self._read_frames)

    def frames(self, number: int) -> np.ndarray:
        with self._lock:
            return self._last_frames(number)

    @functools.cached_property
    def listing(self) -> tuple[np.ndarray, Columns]:
        """The row at which each episode starts, with the number of rows last; and the columns of all."""
        path, parts = self.storage.data_path, []
        total = self.storage.total_episodes
        with progress.track(f"Listing {path.parent.name}", total, "episodes") as advance:
            for number in range(total):
                with self._lock, _reading(path):
                    parts.append(self._columns(self._read(number)))
                advance(1)
        edges = np.cumsum([0, *(len(part.flags) for part in parts)])
        require(edges[-1], f"{path.parent} holds no episodes.")
        return edges, Columns.joined(parts)

    def _read(self, number: int) -> dict[str, Any]:
        (episode,) = self.storage.get_episodes([number])
        return episode

    def _read_frames(self, number: int) -> np.ndarray:
        with _reading(self.storage.data_path):
            episode = self._read(number)
            rows = len(episode["rewards"]) + self._has_final_row(episode)
            shown = episode["observations"]
            frames = np.array([self.view.frame_at(shown, step) for step in range(rows)])
            if not np.isfinite(frames).all():
                raise ValueError(f"an observation of episode {number} is NaN or infinite")
            return frames

    def _columns(self, episode: dict[str, Any]) -> Columns:
        reward = np.asarray(episode["rewards"], np.float32).ravel()
        action = np.reshape(episode["actions"], len(reward)) - self.storage.action_space.start
        end = TERMINAL if np.any(episode["terminations"][-1:]) else CUT
        if self._has_final_row(episode):
            action, reward, end = np.append(action, 0), np.pad(reward, (0, 1)), CUT | FINAL
        flags = np.zeros(len(reward), np.uint8)
        flags[:1] = FIRST
        flags[-1:] |= end
        return Columns(action.astype(np.int32), reward, flags)

    def _has_final_row(self, episode: dict[str, Any]) -> bool:
        """Whether a time limit ended it, and the observation after that is usable. On Atari, Dopamine drops it."""
        is_cut = np.any(episode["truncations"][-1:]) and not np.any(episode["terminations"][-1:])
        if not is_cut or games.find(self.view.game or ""):
            return False
        try:
            last = self.view.frame_at(episode["observations"], len(episode["rewards"]))
        except IndexError:
            return False
        return bool(np.isfinite(last).all())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Minari(Source):
    episodes: _Episodes
    layout: "LayoutName"

    def of_game(self, game: str) -> "Minari":
        return self if self.game else _open(self.path, self.episodes.storage, game, self.layout)

    def in_layout(self, layout: "LayoutName") -> "Minari":
        return _open(self.path, self.episodes.storage, self.game, layout)

    def select(self, percent: float | Fraction) -> list[Span]:
        return leading_blocks(self.episodes.listing[1].flags, percent)

    def outline(self, span: Span) -> tuple[np.ndarray, Columns]:
        numbers = span.numbers()
        return numbers, self.episodes.listing[1].at(numbers)

    def read(self, span: Span) -> Iterator[Rows]:
        starts, columns = self.episodes.listing
        for number, rows in by_episode(span, starts):
            frames = self.episodes.frames(number)
            for chunk in in_chunks(rows):
                yield Rows(frames[chunk], columns.at(starts[number] + chunk))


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
        if "jpeg_encoding" not in metadata:
            storage = _as_raw_images(storage) or storage
    return _open(folder, storage, None, "auto")


def _open(folder: Path, storage: Any, told_game: str | None, layout: "LayoutName") -> Minari:
    from coherl.data.formats import minari_views  # it loads Gymnasium, which other formats spare

    with _reading(folder / "data"):
        view = minari_views.view(folder, storage, told_game, layout)
    data = folder / "data"
    return Minari(
        format="minari",
        path=folder,
        files=sorted([data / METADATA, *data.glob("*.hdf5"), *data.glob("[0-9]*/[!.]*")]),
        game=view.game,
        spec=view.spec,
        protocol=view.protocol,
        spaces=view.spaces,
        camera=view.camera,
        episodes=_Episodes(storage, view),
        layout=layout,
    )


def _as_raw_images(storage: Any) -> Any:
    """minari takes images for JPEG unless the metadata says otherwise. Its older versions stored them raw."""
    from coherl.data.formats import minari_views
    from coherl.envs import observations

    space = storage.observation_space
    raw = type(storage)(storage.data_path, space, storage.action_space, jpeg_encoding=False)
    with contextlib.suppress(*_LIBRARY_ERRORS):
        (first,) = raw.get_episodes([0])
        if observations.is_observation(minari_views.at(first["observations"], 0), space):
            return raw
    return None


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
    except _LIBRARY_ERRORS as error:
        reason = str(error).strip().partition("\n")[0][:300] or type(error).__name__
        raise UserError(f"{data} is damaged, or minari cannot read it: {reason}. {FIX}") from error
