"""Minari's datasets with discrete actions, read through the minari library.

Rows are numbered straight through the episodes. An episode's last observation has no action, and is left out.
"""

import contextlib
import dataclasses
import functools
import importlib
import json
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from coherl import games
from coherl.batch import Spec
from coherl.errors import UserError, require
from coherl.replay.formats.source import (
    CHUNK_ROWS,
    Files,
    Span,
    equal_blocks,
    leading_spans,
)
from coherl.replay.formats.streams import FIX
from coherl.replay.rows import CUT, FIRST, TERMINAL, Columns, Rows
from coherl.support import progress

PREFIX = "minari:"
METADATA = "metadata.json"
ID = re.compile(r"([-\w]+/)*[-\w]+-v[0-9]+")
_INSTALL = "Install the extra: pip install '.[minari]'."
_SCREEN_WIDTH = 160

# An episode's observations, as minari gives them, and how many to keep -> [T, *frame]
_ToFrames = Callable[[Any, int], np.ndarray]


class _Episodes:
    """minari decodes whole episodes, of up to gigabytes. So one thread reads at a time, and the last is kept."""

    def __init__(self, storage: Any, to_frames: _ToFrames) -> None:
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
        return edges, Columns(*map(np.concatenate, zip(*parts, strict=True)))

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
        return numbers, Columns(*(column[numbers] for column in self.episodes.listing[1]))

    def read(self, span: Span) -> Iterator[Rows]:
        (edges, columns), numbers = self.episodes.listing, span.numbers()
        owners = np.searchsorted(edges, numbers, "right") - 1
        for owner in np.unique(owners).tolist():
            frames, rows = self.episodes.frames(owner), numbers[owners == owner]
            for chunk in np.split(rows, range(CHUNK_ROWS, len(rows), CHUNK_ROWS)):
                yield Rows(frames[chunk - edges[owner]], Columns(*(c[chunk] for c in columns)))

    def verify(self) -> None:
        """Minari keeps no checksums. Listing the episodes decodes them all."""
        self.select(100)


def local(name: str) -> Path | None:
    """The folder of the dataset with this id, if minari has it on this machine."""
    root = os.environ.get("MINARI_DATASETS_PATH") or os.path.expanduser("~/.minari/datasets")
    folder = Path(root, name)
    return folder if ID.fullmatch(name) and holds(folder) else None


def prepare(name: str) -> Path:
    """The folder of `minari:ID`. minari downloads it unless it is there."""
    dataset_id = name.removeprefix(PREFIX)
    require(
        ID.fullmatch(dataset_id),
        f"{name} is not the id of a Minari dataset. Name one such as {PREFIX}atari/pong/expert-v0.",
    )
    if not local(dataset_id):
        minari = _library(name)
        progress.say(f"Fetching {name}.")
        try:
            with contextlib.redirect_stdout(sys.stderr):
                minari.download_dataset(dataset_id)
        except Exception as error:  # its servers' clients have no narrower common class
            reason = str(error).strip().partition("\n")[0][:300]
            raise UserError(f"minari could not fetch {dataset_id}: {reason}") from error
    if not (folder := local(dataset_id)):
        raise UserError(f"minari did not fetch {dataset_id}. Try `minari download {dataset_id}`.")
    return folder


def holds(folder: Path) -> bool:
    return any(_is_data(data) for data in (folder / "data", folder) if data.name == "data")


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
    minari, data = _library(folder), folder / "data"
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
        name = env.get("id")
        if game := games.find(name) if name else _atari_named_in(folder, storage):
            return _atari(folder, game, env, storage)
        return _other(folder, name, env, storage)


def _atari_named_in(folder: Path, storage: Any) -> str | None:
    return games.named_in(folder) if len(storage.observation_space.shape or ()) > 1 else None


def _other(folder: Path, name: str | None, env: dict[str, Any], storage: Any) -> Minari:
    from coherl.envs import observations

    layout = observations.layout(name or folder.name, storage.observation_space)

    def to_frames(shown: Any, count: int) -> np.ndarray:
        return np.concatenate([layout.stack_of_one(_at(shown, step)) for step in range(count)])

    changes = [*_wrappers(env), *sorted(set(env.get("kwargs") or {}) - {"render_mode"})]
    if changes:
        progress.say(
            f"Warning: {folder} was recorded in {name} with {', '.join(changes)}. Runs are evaluated in {name} as it "
            "is registered."
        )
    spec = Spec(int(storage.action_space.n), layout.shape, str(layout.dtype), stack=1)
    return Minari(folder, name, spec, _Episodes(storage, to_frames))


def _at(shown: Any, step: int) -> Any:
    """One observation of an episode's, which minari nests as their space is nested."""
    if isinstance(shown, dict):
        return {key: _at(inner, step) for key, inner in shown.items()}
    return tuple(_at(inner, step) for inner in shown) if isinstance(shown, tuple) else shown[step]


def _atari(folder: Path, game: str, env: dict[str, Any], storage: Any) -> Minari:
    from coherl.envs import pictures

    space, spec = storage.observation_space, games.spec(game)
    require(
        storage.action_space.n == spec.num_actions,
        f"{folder} has {storage.action_space.n} actions, and coherl plays {game} with its minimal set of "
        f"{spec.num_actions}. Record it without full_action_space.",
    )
    shape = tuple(space.shape or ())
    is_screen = shape[1:] in ((_SCREEN_WIDTH,), (_SCREEN_WIDTH, 3))
    is_stack = len(shape) == 3 and shape[1:] == spec.frame_shape
    require(
        space.dtype == np.uint8
        and (is_screen or is_stack or shape in (spec.frame_shape, (*spec.frame_shape, 1))),
        f"{folder} shows {game} as {space.dtype} {shape}. coherl needs uint8 screens, or 84 x 84 grey frames.",
    )

    def to_frames(shown: np.ndarray, count: int) -> np.ndarray:
        if is_screen:
            return np.array([pictures.shrunk(screen) for screen in shown[:count]])
        return (shown[:count, -1] if is_stack else shown[:count]).reshape(-1, *spec.frame_shape)

    is_image_space = importlib.import_module("minari.dataset.minari_storage").is_image_space
    is_jpeg, wrappers = storage.jpeg_encoding and is_image_space(space), _wrappers(env)
    traits = {
        "pooled": wrappers.get("AtariPreprocessing", {}).get("frame_skip", 1) > 1,
        "colour": shape[1:] == (_SCREEN_WIDTH, 3),
        "jpeg_before": is_jpeg and is_screen,
        "jpeg_after": is_jpeg and not is_screen,
    }
    camera = tuple(trait for trait, is_so in traits.items() if is_so)
    if differences := list(_departures(env, camera, shape if is_screen else None)):
        progress.say(
            f"Warning: {folder} differs from coherl's Atari protocol, under which runs are evaluated: "
            f"{'; '.join(differences)}."
        )
    return Minari(folder, game, spec, _Episodes(storage, to_frames), camera)


def _departures(
    env: dict[str, Any], camera: tuple[str, ...], screen: tuple[int, ...] | None
) -> Iterator[str]:
    if screen:
        yield f"its screens of {screen[0]} x {screen[1]} are brought to 84 x 84 grey here"
    if "jpeg_before" in camera or "jpeg_after" in camera:
        yield "they were stored as JPEG, which changes pixels"
    if not env:
        yield "it does not record its frame skip, max-pooling or sticky actions"
        return
    if "pooled" not in camera:
        yield "its frames are not max-pooled"
    options, wrappers = env.get("kwargs") or {}, _wrappers(env)
    preprocessing = wrappers.pop("AtariPreprocessing", {})
    if (sticky := options.get("repeat_action_probability", games.STICKY)) != games.STICKY:
        yield f"its sticky actions are {sticky:g}, not {games.STICKY} (Environment.sticky sets ours)"
    skip = options.get("frameskip", 4)
    if not isinstance(skip, int):
        yield "its frame skip is random, not 4"
    elif (frames := skip * preprocessing.get("frame_skip", 1)) != 4:
        yield f"its frame skip is {frames}, not 4"
    if preprocessing.get("noop_max"):
        yield "its episodes start with no-ops"
    if preprocessing.get("terminal_on_life_loss"):
        yield "its episodes end with each life"
    for option in ("mode", "difficulty"):
        if options.get(option):
            yield f"its {option} is {options[option]}"
    if others := sorted(wrappers.keys() - {"FrameStackObservation", "RecordEpisodeStatistics"}):
        yield f"it was played through {', '.join(others)}"


def _wrappers(env: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The arguments of each wrapper, by its name."""
    return {each["name"]: each["kwargs"] or {} for each in env.get("additional_wrappers") or ()}


def _library(what: object) -> Any:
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
