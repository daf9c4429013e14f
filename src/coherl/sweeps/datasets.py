"""Finding each game's dataset under a sweep's --data."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

from coherl import games
from coherl.data import formats
from coherl.data.formats import native, streams
from coherl.data.formats.source import stamp
from coherl.errors import UserError, require
from coherl.runs import identity
from coherl.runs.folder import RunFolder
from coherl.support.messages import log


class _Log(NamedTuple):
    path: Path
    settings: identity.Bindings  # of the run that logged it


class Datasets:
    """Looks for each dataset once and opens it once, however many runs use it."""

    def __init__(self, swept_games: list[str], *, prefer_first_run: bool) -> None:
        self._games = list(dict.fromkeys(swept_games))
        self._prefer_first_run = prefer_first_run
        self.open = functools.cache(
            functools.partial(formats.open_source, prefer_first_run=prefer_first_run)
        )
        self.stamp = functools.cache(lambda path: stamp(self.open(path)))
        self._logs = functools.cache(_logs_in)
        self.find = functools.cache(self._find)

    def _find(self, root: str, game: str | None) -> str:
        """The folder in `root` that is named after `game` or has logged it, or else `root` if it is a dataset."""
        folder = Path(root).expanduser()
        if not folder.is_dir():
            require(
                len(self._games) < 2,
                f"The data folder {folder} does not exist. It needs a dataset for each game.",
            )
            return root  # for the readers to take or refuse
        if game and (found := _named_after(game, folder)):
            # tensorflow-datasets keeps RL Unplugged in <Game>_run_<1 to 5>.
            if runs := [path.name for path in found if re.search(r"_run_[1-5]$", path.name)]:
                preferred = formats.preferred_run(folder, runs, self._prefer_first_run)
                found = [path for path in found if path.name == preferred or path.name not in runs]
            require(
                len(found) == 1,
                f"{' and '.join(map(str, found))} are both named after {game}. Keep one there.",
            )
            return str(found[0])
        if game and (logs := self._logs(folder).get(game)):
            return str(_of_lowest_seed(logs, game))
        try:
            self.open(root)
        except UserError as error:
            has_games = any(games.find(path.name) for path in streams.subfolders(folder))
            if len(self._games) < 2 and not has_games:
                raise UserError(
                    f"{folder} has no folder named after {game or 'a game'}. {error}"
                ) from error
            require(game, f"Say which of the games in {folder} to run, with sweep.games or --game.")
        else:
            if len(self._games) < 2:
                return root
        missing = [
            name
            for name in self._games or [str(game)]
            if not (_named_after(name, folder) or name in self._logs(folder))
        ]
        raise UserError(
            f"{folder} has no dataset for {', '.join(missing)}.\n"
            "Give each game a folder of its name there, or narrow the sweep with --game or sweep.games."
        )


def _named_after(game: str, root: Path) -> list[Path]:
    nested = root / game  # as for MinAtar/Breakout-v1
    if "/" in game and nested.is_dir():
        return [nested]
    return sorted(
        path for path in root.iterdir() if _spelling(path.name) == _spelling(game) and path.is_dir()
    )


def _logs_in(root: Path) -> dict[str, list[_Log]]:
    """The experience that the runs of a sweep have logged, by game."""
    logs: dict[str, list[_Log]] = {}
    for run in map(RunFolder, streams.subfolders(root)):
        if run.is_run() and native.holds(run.experience):
            record = run.whole_record()
            logs.setdefault(record["game"], []).append(_Log(run.experience, record["settings"]))
    return logs


def _of_lowest_seed(logs: list[_Log], game: str) -> Path:
    first, *others = sorted(logs, key=lambda log: int(log.settings["Run.seed"]))
    for other in others:
        changed = identity.differences(
            identity.fixed(first.settings), identity.fixed(other.settings)
        )
        require(
            changed.keys() == {"Run.seed"},
            f"{first.path} and {other.path} both hold play of {game}, and are not just two seeds. Link the one "
            f"that you want as ROOT/{game}, and name that ROOT.",
        )
    if others:
        log.info(f"Of {len(logs)} logs of {game}, using the lowest seed's: {first.path}.")
    return first.path


def _spelling(name: str) -> str:
    """
    >>> [_spelling(name) for name in ("ms_pacman", "Asterix_run_1", "my_envs:Cart_Pole-v1")]
    ['MsPacman', 'Asterix', 'cartpolev1']
    """
    game = games.find(re.sub(r"_run_[1-5]$", "", name))
    return game or re.sub(r"\W|_", "", name.rpartition(":")[2].lower())
