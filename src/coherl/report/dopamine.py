"""Dopamine's log pickles and its published curves, as runs."""

import collections
import io
import json
import os
import pickle
import re
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from coherl import games
from coherl.errors import UserError, require
from coherl.report.run import RETURNS, UNKNOWN_GAME, Run, as_curves

MAX_FILE_BYTES = 256 * 2**20
_LOG = re.compile(r"log_(\d+)")
_SEED = re.compile(r"(?<![^_/-])(seed|run)[_=-]?\d+(?![^_/-])|(?<![^/])\d+(?![^/])", re.IGNORECASE)
_GAME_LEVELS = 5  # a game's name further up the path than this is more likely a coincidence


def logs_among(paths: list[Path]) -> list[Path]:
    """The log pickles, newest first. Each holds all iterations up to its own."""
    numbered = {int(match[1]): path for path in paths if (match := _LOG.fullmatch(path.name))}
    return [numbered[number] for number in sorted(numbered, reverse=True)]


def read_log(path: Path, name: str, top: Path) -> Run:
    """A log names neither game nor agent, so both come from its folders. `top` holds all the logs compared."""
    content = _content(path)
    try:
        entries = _PlainUnpickler(io.BytesIO(content), encoding="latin1").load()
        lines = {int(key.removeprefix("iteration_")): _returns(entry) for key, entry in entries.items()}
        steps = [int(sum(map(float, entry.get("train_episode_lengths", ())))) for entry in entries.values()]
        curves = as_curves(lines, tuple(RETURNS))
        require(curves, "it holds no returns")
    except Exception as error:  # a damaged pickle can raise almost anything
        reason = str(error) or "it is cut off"
        raise UserError(f"{path} is not a whole Dopamine log ({reason}).") from error
    folder = run_folder(path)
    game = next(filter(None, (_split_game(part)[0] for part in reversed(folder.parts[-_GAME_LEVELS:]))), UNKNOWN_GAME)
    rest = _SEED.sub("", "/".join(_split_game(part)[1] for part in folder.relative_to(top).parts))
    family = "/".join(filter(None, (part.strip("_-") for part in rest.split("/"))))
    family = family.encode(errors="replace").decode()  # matplotlib cannot draw a name that is not UTF-8
    # A phase overshoots its budget to end an episode, so the shortest is nearest to the budget.
    return Run(name, game, curves, iteration_length=min(steps) or None, family=f"Dopamine {family}".strip())


def run_folder(log: Path) -> Path:
    """The --base_dir that a log was written under."""
    folder = Path(os.path.abspath(log)).parent
    return folder.parent if folder.name == "logs" else folder


def published_game(path: Path) -> str | None:
    """The game of a file named as the published curves are.

    >>> [published_game(Path(name)) for name in ("mspacman.json", "pong_CNN.json", "pong_CNN.vg.json", "run.json")]
    ['MsPacman', 'Pong', None, None]
    """
    return games.find(path.stem.partition("_")[0]) if path.suffixes == [".json"] else None


def read_published(path: Path, game: str) -> list[Run]:
    """The records carry no run label: an agent's k-th value at an iteration is taken as its k-th run's."""
    content = _content(path)
    network = path.stem.partition("_")[2]
    lines: dict[tuple[str, int], dict[int, dict[str, Any]]] = collections.defaultdict(dict)
    seen: collections.Counter[tuple[str, int]] = collections.Counter()
    try:
        for record in json.loads(content):
            agent, iteration = f"{record['Agent']} {network}".strip(), record["Iteration"]
            seen[agent, iteration] += 1
            lines[agent, seen[agent, iteration]][iteration] = {"train_return": record["Value"]}
        return [
            Run(
                f"{path.name}: {agent} #{number}",
                game,
                as_curves(run, ("train_return",)),
                iteration_length=250_000,
                family=f"Dopamine {agent}, published",
                published_as=agent,
            )
            for (agent, number), run in lines.items()
        ]
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise UserError(f"{path} is not a whole list of Iteration, Value and Agent records.") from error


def _content(path: Path) -> bytes:
    require(path.stat().st_size <= MAX_FILE_BYTES, f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB.")
    return path.read_bytes()


def _returns(entry: dict[str, list[Any]]) -> dict[str, float]:
    """Dopamine logs an average of 0 for a phase that played no episode, which is no score."""
    returns = {}
    for phase in ("train", "eval"):
        average = entry.get(f"{phase}_average_return")
        if average and (average[-1] != 0 or entry.get(f"{phase}_episode_returns")):
            returns[f"{phase}_return"] = float(average[-1])
    return returns


def _split_game(folder_name: str) -> tuple[str | None, str]:
    """The game that a folder's name mentions, and the name without it or a seed that follows it.

    >>> _split_game("dqn_ms_pacman_3"), _split_game("lr_0.1")
    (('MsPacman', 'dqn'), (None, 'lr_0.1'))
    """
    words = re.split(r"[_=,\s-]", re.sub(r"NoFrameskip-v\d", "", folder_name))
    for length in (3, 2, 1):
        for start in range(len(words) - length + 1):
            if game := games.find("".join(words[start : start + length])):
                after = words[start + length :]
                return game, "_".join(words[:start] + (after[1:] if after and after[0].isdecimal() else after))
    return None, folder_name


class _NumberType:
    """Stands in for a NumPy dtype, so that NumPy never sees a stranger's state."""

    def __init__(self, code: str, *_: object) -> None:
        require(re.fullmatch(r"[biuf][1248]", code), f"it holds NumPy values of type {code!r}")
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = (">" if state[1] == ">" else "<") + self.code


def _number(kind: _NumberType, raw: bytes | str) -> float:
    return float(np.frombuffer(raw.encode("latin1") if isinstance(raw, str) else raw, kind.code).item())


class _PlainUnpickler(pickle._Unpickler):
    """Builds containers, text and numbers, and imports nothing.

    It extends the unpickler written in Python: the one in C allocates whatever size a file claims for its memo.
    """

    dispatch: ClassVar = {
        code: step for code, step in pickle._Unpickler.dispatch.items() if code != pickle.BYTEARRAY8[0]
    }

    def find_class(self, module: str, name: str) -> Any:
        # Fresh functions, since a pickle can set attributes on what it is given.
        match module, name:
            case "numpy", "dtype":
                return lambda *arguments: _NumberType(*arguments)
            case "numpy.core.multiarray" | "numpy._core.multiarray", "scalar":
                return lambda kind, raw: _number(kind, raw)
            case "_codecs", "encode":  # how protocol 2 writes bytes
                return lambda text, _: text
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain numbers are read")
