"""Finding each game's dataset under a sweep's --data."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from coherl import games
from coherl.data import alignment, formats
from coherl.data.dataset import from_source
from coherl.data.formats import native
from coherl.data.formats.source import stamp
from coherl.errors import UserError, require
from coherl.runs import identity
from coherl.support.messages import log
from coherl.sweeps import jobs


class Datasets:
    """Looks for each dataset once and reads it once, however many runs use it."""

    def __init__(self, swept_games: Iterable[str], prefer_first_run: bool) -> None:
        self._games = list(dict.fromkeys(swept_games))
        self._prefer_first_run = prefer_first_run
        self.open = functools.cache(
            functools.partial(formats.open_source, prefer_first_run=prefer_first_run)
        )
        self.stamp = functools.cache(lambda path: stamp(self.open(path)))
        self.fingerprint = functools.cache(self._fingerprint)
        self.find = functools.cache(self._find)
        self._logs = functools.cache(_logs_in)

    def _fingerprint(self, path: str, percent: float, rule: Any, seed: int, rewards: Any) -> str:
        source = alignment.as_recorded(self.open(path), rewards)
        return from_source(source, percent, rule, seed).fingerprint

    def _find(self, root: str, game: str | None) -> str:
        """The folder in `root` that is named after `game` or has logged it, or else `root` for a lone game."""
        folder = Path(root).expanduser()
        if game and (found := self._of_game(folder, game)):
            return str(found)
        if len(self._games) < 2:
            return root  # for the readers to take or refuse
        missing = ", ".join(name for name in self._games if not self._of_game(folder, name))
        raise UserError(f"{folder} has no dataset for {missing}. Add it, or narrow with --game.")

    def _of_game(self, root: Path, game: str) -> Path | None:
        if "/" in game and (root / game).is_dir():  # as for MinAtar/Breakout-v1
            return root / game
        found = sorted(path for path in root.glob("*/") if _spelling(path.name) == _spelling(game))
        # tensorflow-datasets keeps RL Unplugged in <Game>_run_<1 to 5>.
        if runs := [path.name for path in found if re.search(r"_run_[1-5]$", path.name)]:
            preferred = formats.preferred_run(root, runs, self._prefer_first_run)
            found = [path for path in found if path.name == preferred or path.name not in runs]
        require(len(found) < 2, f"{' and '.join(map(str, found))} are both named after {game}.")
        if found:
            return found[0]
        logs = self._logs(root).get(game)
        return _of_lowest_seed(logs, game) if logs else None


def _logs_in(root: Path) -> dict[str, dict[Path, identity.Bindings]]:
    """By game, the experience that the runs of a sweep have logged, with each one's settings."""
    logs: dict[str, dict[Path, identity.Bindings]] = {}
    for run in jobs.under(root):
        if run.is_run() and native.holds(run.experience):
            record = run.whole_record()
            logs.setdefault(record["game"], {})[run.experience] = identity.fixed(record["settings"])
    return logs


def _of_lowest_seed(logs: dict[Path, identity.Bindings], game: str) -> Path:
    first, *others = sorted(logs, key=lambda path: int(logs[path]["Run.seed"]))
    for other in others:
        require(
            identity.differences(logs[first], logs[other]).keys() == {"Run.seed"},
            f"{first} and {other} both hold play of {game}, and are not just two seeds. Link one as ROOT/{game}.",
        )
    if others:
        log.info(f"Of {len(logs)} logs of {game}, using the lowest seed's: {first}.")
    return first


def _spelling(name: str) -> str:
    """
    >>> [_spelling(name) for name in ("ms_pacman", "Asterix_run_1", "my_envs:Cart_Pole-v1")]
    ['MsPacman', 'Asterix', 'cartpolev1']
    """
    game = games.find(re.sub(r"_run_[1-5]$", "", name))
    return game or re.sub(r"\W|_", "", name.rpartition(":")[2].lower())
