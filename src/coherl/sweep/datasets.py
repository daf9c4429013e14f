"""Finding each game's dataset under a sweep's --data."""

import functools
import re
from pathlib import Path

from coherl import games
from coherl.errors import UserError, require
from coherl.replay import formats
from coherl.replay.formats.source import stamp


class Datasets:
    """Looks for each dataset once and opens it once, however many runs use it."""

    def __init__(self, swept_games: list[str]) -> None:
        self._games = list(dict.fromkeys(swept_games))
        self.open = functools.cache(formats.open_source)
        self.stamp = functools.cache(lambda path: stamp(self.open(path)))
        self.find = functools.cache(self._find)

    def _find(self, root: str, game: str | None) -> str:
        """The folder in `root` that is named after `game`, or else `root` itself if it is a dataset."""
        folder = Path(root).expanduser()
        if not folder.is_dir():
            require(
                len(self._games) < 2,
                f"The data folder {folder} does not exist. It needs a dataset for each game.",
            )
            return root  # for the readers to take or refuse
        if game and (found := _named_after(game, folder)):
            require(
                len(found) == 1,
                f"{' and '.join(map(str, found))} are both named after {game}. Keep one there.",
            )
            return str(found[0])
        try:
            self.open(root)
        except UserError as error:
            if (
                not any(path.is_dir() and games.find(path.name) for path in folder.iterdir())
                and len(self._games) < 2
            ):
                raise UserError(
                    f"{folder} has no folder named after {game or 'a game'}. {error}"
                ) from error
            require(game, f"Say which of the games in {folder} to run, with sweep.games or --game.")
        else:
            if len(self._games) < 2:
                return root
        missing = [name for name in self._games or [str(game)] if not _named_after(name, folder)]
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


def _spelling(name: str) -> str:
    """
    >>> [_spelling(name) for name in ("ms_pacman", "Asterix_run_1", "my_envs:Cart_Pole-v1")]
    ['MsPacman', 'Asterix', 'cartpolev1']
    """
    # tensorflow-datasets keeps RL Unplugged in <Game>_run_<1 to 5>.
    return games.find(name.removesuffix("_run_1")) or re.sub(
        r"\W|_", "", name.rpartition(":")[2].lower()
    )
