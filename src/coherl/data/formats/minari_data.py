"""Minari's datasets with discrete actions, read through the minari library.

Rows are numbered straight through the episodes. The observation after a time limit is a FINAL row.
"""

import contextlib
import dataclasses
import functools
import json
import threading
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from coherl import games
from coherl.data import steps
from coherl.data.formats import source
from coherl.data.formats.minari_folders import INSTALL, METADATA
from coherl.data.formats.source import Source, Span
from coherl.data.formats.streams import FIX, first_line
from coherl.data.rows import CUT, FINAL, FIRST, TERMINAL, Columns
from coherl.envs import env_specs, observations, shrinking
from coherl.envs.observations import OwnSpaces
from coherl.errors import UserError, require
from coherl.support import progress
from coherl.support.messages import log

_SCREEN_WIDTH = 160
# minari checks its files with assertions, and lets the errors of h5py, pyarrow and Pillow through.
_LIBRARY_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError, AssertionError)
_ONE_READER = threading.Lock()  # minari decodes whole episodes, of up to gigabytes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Minari(Source):
    storage: Any  # minari's own
    layout: observations.LayoutName
    frame_of: Callable[[Any], np.ndarray]  # from an observation
    newest: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)  # one episode's frames

    def of_game(self, game: str) -> "Minari":
        return self if self.game else _open(self.path, self.storage, game, self.layout)

    def in_layout(self, layout: observations.LayoutName) -> "Minari":
        return _open(self.path, self.storage, self.game, layout)

    def select(self, percent: float | Fraction) -> list[Span]:
        flags = self._listing[1].flags
        return source.leading_spans(source.equal_blocks(steps.count(flags)), percent, flags)

    def outline(self, span: Span) -> tuple[np.ndarray, Columns]:
        numbers = span.numbers()
        return numbers, self._listing[1].at(numbers)

    def frames(self, shard: str, numbers: np.ndarray) -> Iterator[np.ndarray]:
        edges = self._listing[0]
        for number, rows in source.by_episode(numbers, edges):
            with _ONE_READER, _reading(self.path):
                if number not in self.newest:
                    self.newest.clear()
                    self.newest[number] = self._decoded(number, edges[number + 1] - edges[number])
                frames = self.newest[number]
            yield from (frames[chunk] for chunk in source.in_chunks(rows))

    def _decoded(self, number: int, rows: int) -> np.ndarray:
        (episode,) = self.storage.get_episodes([number])
        frames = np.array([self.frame_of(_at(episode["observations"], n)) for n in range(rows)])
        if not np.isfinite(frames).all():
            raise ValueError(f"an observation of episode {number} is NaN or infinite")
        return frames

    @functools.cached_property
    def _listing(self) -> tuple[np.ndarray, Columns]:
        """The row at which each episode starts, with the number of rows last; and the columns of all."""
        parts, total = [], self.storage.total_episodes
        with progress.track(f"Listing {self.path.name}", total, "episodes") as advance:
            for number in range(total):
                with _ONE_READER, _reading(self.path):
                    parts.append(self._columns(*self.storage.get_episodes([number])))
                advance(1)
        edges = np.cumsum([0, *(len(part.flags) for part in parts)])
        require(edges[-1], f"{self.path} holds no episodes.")
        return edges, Columns.joined(parts)

    def _columns(self, episode: dict[str, Any]) -> Columns:
        reward = np.asarray(episode["rewards"], np.float32).ravel()
        action = np.reshape(episode["actions"], len(reward)) - self.storage.action_space.start
        end = TERMINAL if np.any(episode["terminations"][-1:]) else CUT
        # On Atari, Dopamine drops the observation after a time limit. Elsewhere it may be missing or unusable.
        if end == CUT and np.any(episode["truncations"][-1:]) and not games.find(self.game or ""):
            with contextlib.suppress(IndexError):
                if np.isfinite(self.frame_of(_at(episode["observations"], len(reward)))).all():
                    action, reward, end = np.append(action, 0), np.pad(reward, (0, 1)), CUT | FINAL
        flags = np.zeros(len(reward), np.uint8)
        flags[:1] = FIRST
        flags[-1:] |= end
        return Columns(action.astype(np.int32), reward, flags)


def open_data(folder: Path) -> Minari:
    with _reading(folder):
        import minari

        metadata = json.loads((folder / "data" / METADATA).read_bytes())
        # To find them, minari would import and run whatever environment the file names.
        require(
            "observation_space" in metadata and "action_space" in metadata,
            f"{folder} does not give its observation and action spaces. Write it with a newer minari.",
        )
        storage = minari.MinariDataset(folder / "data").storage
        # minari takes images for JPEG unless the metadata says otherwise. Its older versions stored them raw.
        if "jpeg_encoding" not in metadata:
            space = storage.observation_space
            raw = type(storage)(storage.data_path, space, storage.action_space, jpeg_encoding=False)
            with contextlib.suppress(*_LIBRARY_ERRORS):
                (first,) = raw.get_episodes([0])
                if observations.is_observation(_at(first["observations"], 0), space):
                    storage = raw
    return _open(folder, storage, None, "auto")


def _open(folder: Path, storage: Any, name: str | None, layout: observations.LayoutName) -> Minari:
    """`name` counts only if the data names no environment."""
    data = folder / "data"
    files = sorted([data / METADATA, *data.glob("*.hdf5"), *data.glob("[0-9]*/[!.]*")])
    with _reading(folder):
        metadata, own = storage.metadata, OwnSpaces.of(str(folder), storage)
        played = json.loads(metadata.get("env_spec") or "{}")
        scored = json.loads(metadata.get("eval_env_spec") or "{}") or played
        if env := played or scored:
            name = str(env["id"])
            if games.find(name) and not env_specs.is_atari(env):  # a user's own Tennis-v0, say
                name = f"{env['entry_point'].partition(':')[0]}:{name}"
        elif not name and len(own.observation.shape or ()) > 1:
            name = games.named_in(folder)
        if game := games.find(name or ""):
            fields = _atari(folder, game, played, scored, storage)
        else:
            shown = observations.layout(name or folder.name, own.observation, layout)
            fields = {
                "game": name,
                "spec": own.spec(name or folder.name, layout),
                "frame_of": lambda observation: shown.stack_of_one(observation)[0],
                "protocol": env_specs.protocol(scored) if scored else {},
                "spaces": own.record(),
                "camera": (),
            }
    return Minari(
        format="minari", path=folder, files=files, storage=storage, layout=layout, **fields
    )


def _atari(folder: Path, game: str, played: dict, scored: dict, storage: Any) -> dict[str, Any]:
    from minari.dataset.minari_storage import is_image_space

    space, num_actions = storage.observation_space, storage.action_space.n
    is_full_set = bool(num_actions != games.spec(game).num_actions)
    spec = games.spec(game, full_action_set=is_full_set)
    require(num_actions == spec.num_actions, f"{folder} has {num_actions} actions, unlike {game}.")
    require(
        games.find(scored.get("id", game)) == game,
        f"{folder} holds play of {game}, but its eval_env is {scored.get('id')}. Record it without one.",
    )
    shape = tuple(space.shape or ())
    is_screen = shape[1:] in ((_SCREEN_WIDTH,), (_SCREEN_WIDTH, 3))
    is_stack = shape[1:] == spec.frame_shape
    is_frame = shape in (spec.frame_shape, (*spec.frame_shape, 1))
    require(
        space.dtype == np.uint8 and (is_screen or is_stack or is_frame),
        f"{folder} shows {game} as {space.dtype} {shape}. coherl needs uint8 screens, or 84 x 84 grey frames.",
    )
    if is_jpeg := storage.jpeg_encoding and is_image_space(space):
        log.warning(f"{folder} holds JPEG pictures, which differ a little from the game's.")
    traits = {
        "pooled": played and env_specs.protocol(played)["max_pool"],
        "colour": shape[1:] == (_SCREEN_WIDTH, 3),
        "jpeg_before": is_jpeg and is_screen,
        "jpeg_after": is_jpeg and not is_screen,
    }
    rules = env_specs.protocol(scored) if scored else {"sticky": None}  # unknown
    return {
        "game": game,
        "spec": spec,
        "frame_of": shrinking.shrunk if is_screen else lambda seen: seen.reshape(-1, 84, 84)[-1],
        "protocol": {**rules, "full_action_set": is_full_set},
        "camera": tuple(trait for trait, is_so in traits.items() if is_so),
    }


def _at(shown: Any, step: int) -> Any:
    """One observation of an episode's, which minari nests as their space is nested."""
    if isinstance(shown, dict):
        return {key: _at(inner, step) for key, inner in shown.items()}
    if isinstance(shown, tuple):
        return tuple(_at(inner, step) for inner in shown)
    return shown[step]


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except ImportError as error:
        raise UserError(f"{folder} is a Minari dataset ({error}). {INSTALL}") from error
    except _LIBRARY_ERRORS as error:
        raise UserError(f"{folder / 'data'} is damaged: {first_line(error)}. {FIX}") from error
