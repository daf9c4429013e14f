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
# In a path whose game is `*`: "seed3" or "run_3" anywhere, or else a last number that follows the game, the agent or
# a folder of seeds. Any other number, as in nstep/3, may be a setting.
_NAMED_SEED = re.compile(r"(?i)(?<![^_/-])(seed|run)[_=/-]?\d+(?![^_/-])")
_BARE_SEED = re.compile(
    r"(?i)(\*[_/]|(?<![^_/-])(?:m?_?(?:dqn|iqn)|adam|c51|rainbow|quantile|der|drq|seeds)/)\d+(?=([_/-]\D*)?$)"
)
_VERSION = re.compile(r"(?:Frameskip|Deterministic)(-v\d)")
_GAME_LEVELS = 5  # a game's name further up the path than this is more likely a coincidence


def logs_among(paths: list[Path]) -> list[Path]:
    """The log pickles, newest first. Each holds all iterations up to its own."""
    numbered = {int(match[1]): path for path in paths if (match := _LOG.fullmatch(path.name))}
    return [numbered[number] for number in sorted(numbered, reverse=True)]


def families(folders: dict[Path, str]) -> dict[Path, str]:
    """The group of each run, from its `paths.below_common` name without its game and its seed."""
    versions = {folder: "".join(_VERSION.findall(name)) for folder, name in folders.items()}
    # What the paths of all runs share tells nothing, but may show that a number is a seed.
    shared = len(Path(os.path.commonpath(list(folders.values()) or [""])).parts)
    found = {}
    for folder, name in folders.items():
        parts = (folder.parts[-len(Path(name).parts) - 1 :][0], *Path(name).parts)
        text = "/".join(games.split_off(part)[1] for part in parts)
        if _NAMED_SEED.search(text):
            text = _NAMED_SEED.sub(lambda seed: "/" * seed[0].count("/"), text)
        else:
            text = _BARE_SEED.sub(r"\1", text)
        words = (re.sub(r"_?\*", "", part).strip("_-") for part in text.split("/")[1 + shared :])
        # v0 has sticky actions, and v4 has none.
        version = versions[folder] if len(set(versions.values()) - {""}) > 1 else ""
        family = f"Dopamine {'/'.join(filter(None, words))}{version}".strip()
        found[folder] = family.encode(errors="replace").decode()  # matplotlib draws only UTF-8
    return found


def read_log(path: Path, name: str, family: str = "Dopamine") -> LoggedRun:
    """A log names neither game nor agent, so both come from its folders."""
    entries = pickles.load(path)
    try:
        lines, steps = {}, []
        for key, entry in entries.items():
            lines[int(key.removeprefix("iteration_"))] = _returns(entry)
            steps.append(int(sum(map(float, entry.get("train_episode_lengths", ())))))
        curves = as_curves(lines, tuple(RETURNS))
        require(curves, "it holds no returns")
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
        raise UserError(f"{path} is not a Dopamine log ({error}).") from error
    game = games.named_in(run_folder(path), _GAME_LEVELS, among_words=True) or UNKNOWN_GAME
    # A phase overshoots its budget to end an episode, so the shortest is nearest to the budget.
    return LoggedRun(name, game, curves, iteration_length=min(steps) or None, family=family)


def lines_beside(path: Path) -> list[dict[str, Any]]:
    """The returns by iteration, from the newest log of the run that `path` is, or is a checkpoint of."""
    folder = path if path.is_dir() else path.parent
    folder = folder.parent if folder.name == "checkpoints" else folder
    logs = logs_among(list((folder / "logs").glob("log_*")))
    if not logs:
        return []
    run = read_log(logs[0], folder.name)
    lines: list[dict[str, Any]] = [{"iteration": i} for i in range(run.iterations)]
    for name, curve in run.curves.items():
        for line, value in zip(lines, curve.tolist(), strict=True):
            line[name] = None if math.isnan(value) else value
    return lines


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
    require(path.stat().st_size <= MAX_JSON_BYTES, f"{path} is over {MAX_JSON_BYTES >> 20} MiB.")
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
        raise UserError(f"{path} is no list of Iteration, Value and Agent records.") from error


def _returns(entry: dict[str, list[Any]]) -> dict[str, float]:
    """Dopamine logs an average of 0 for a phase that played no episode, which is no score."""
    returns = {}
    for phase in ("train", "eval"):
        average = entry.get(f"{phase}_average_return")
        if average and (average[-1] != 0 or entry.get(f"{phase}_episode_returns")):
            returns[f"{phase}_return"] = float(average[-1])
    return returns
