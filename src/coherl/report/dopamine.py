"""Dopamine's log pickles and its published curves, as runs."""

import collections
import json
import math
import os
import re
from pathlib import Path
from typing import Any

from coherl import games
from coherl.dopamine import pickles
from coherl.errors import UserError, require
from coherl.report.run import RETURNS, UNKNOWN_GAME, LoggedRun, as_curves

MAX_JSON_BYTES = 256 * 2**20
_LOG = re.compile(r"log_(\d+)")
_SEED = re.compile(r"(?<![^_/-])(seed|run)[_=-]?\d+(?![^_/-])|(?<![^/])\d+(?![^/])", re.IGNORECASE)
_GAME_LEVELS = 5  # a game's name further up the path than this is more likely a coincidence


def logs_among(paths: list[Path]) -> list[Path]:
    """The log pickles, newest first. Each holds all iterations up to its own."""
    numbered = {int(match[1]): path for path in paths if (match := _LOG.fullmatch(path.name))}
    return [numbered[number] for number in sorted(numbered, reverse=True)]


def read_log(path: Path, name: str, top: Path) -> LoggedRun:
    """A log names neither game nor agent, so both come from its folders. `top` holds all the logs compared."""
    entries = pickles.load(path)
    try:
        lines = {
            int(key.removeprefix("iteration_")): _returns(entry) for key, entry in entries.items()
        }
        steps = [
            int(sum(map(float, entry.get("train_episode_lengths", ()))))
            for entry in entries.values()
        ]
        curves = as_curves(lines, tuple(RETURNS))
        require(curves, "it holds no returns")
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
        raise UserError(f"{path} is not a Dopamine log ({error}).") from error
    folder = run_folder(path)
    game = games.named_in(folder, _GAME_LEVELS, among_words=True) or UNKNOWN_GAME
    rest = _SEED.sub(
        "", "/".join(games.split_off(part)[1] for part in folder.relative_to(top).parts)
    )
    family = "/".join(filter(None, (part.strip("_-") for part in rest.split("/"))))
    # matplotlib cannot draw a name that is not UTF-8.
    family = family.encode(errors="replace").decode()
    # A phase overshoots its budget to end an episode, so the shortest is nearest to the budget.
    return LoggedRun(
        name, game, curves, iteration_length=min(steps) or None, family=f"Dopamine {family}".strip()
    )


def lines_beside(path: Path) -> list[dict[str, Any]]:
    """The returns by iteration, from the newest log of the run that `path` is, or is a checkpoint of."""
    folder = path if path.is_dir() else path.parent
    folder = folder.parent if folder.name == "checkpoints" else folder
    logs = logs_among(list((folder / "logs").glob("log_*")))
    if not logs:
        return []
    run = read_log(logs[0], folder.name, run_folder(logs[0]))
    return [
        {"iteration": iteration}
        | {
            name: None if math.isnan(curve[iteration]) else float(curve[iteration])
            for name, curve in run.curves.items()
        }
        for iteration in range(run.iterations)
    ]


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


def read_published(path: Path, game: str) -> list[LoggedRun]:
    """The records carry no run label: an agent's k-th value at an iteration is taken as its k-th run's."""
    require(
        path.stat().st_size <= MAX_JSON_BYTES,
        f"{path} is over the limit of {MAX_JSON_BYTES >> 20} MiB.",
    )
    network = path.stem.partition("_")[2]
    lines: dict[tuple[str, int], dict[int, dict[str, Any]]] = collections.defaultdict(dict)
    seen: collections.Counter[tuple[str, int]] = collections.Counter()
    try:
        for record in json.loads(path.read_bytes()):
            agent, iteration = f"{record['Agent']} {network}".strip(), record["Iteration"]
            seen[agent, iteration] += 1
            lines[agent, seen[agent, iteration]][iteration] = {"train_return": record["Value"]}
        return [
            LoggedRun(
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
        raise UserError(
            f"{path} is not a whole list of Iteration, Value and Agent records."
        ) from error


def _returns(entry: dict[str, list[Any]]) -> dict[str, float]:
    """Dopamine logs an average of 0 for a phase that played no episode, which is no score."""
    returns = {}
    for phase in ("train", "eval"):
        average = entry.get(f"{phase}_average_return")
        if average and (average[-1] != 0 or entry.get(f"{phase}_episode_returns")):
            returns[f"{phase}_return"] = float(average[-1])
    return returns
