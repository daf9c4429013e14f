"""Facts about the Atari games that need no emulator: names, action counts, opening frames, scores."""

import functools
import json
import os
import re
import zlib
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from coherl.batch import Spec

STICKY = 0.25  # the chance, at each frame, of repeating the last action (Machado et al. 2018)
_STICKY_BY_VERSION = {"0": STICKY, "4": 0.0, "5": STICKY}  # as ale-py registers its ids
_ID = re.compile(
    r"(ale_py:)?(ALE/)?(?P<game>.*?)((?P<skip>NoFrameskip|Deterministic)?-v(?P<version>\d+))?",
    re.IGNORECASE | re.DOTALL,
)
_parts_of_id: Any = functools.cache(_ID.fullmatch)  # never None, since every part is optional
ANY = "*"  # stands for a game in a path
_MAX_WORDS_IN_A_NAME = 3
_WITHOUT_FIRE = ("LostLuggage", "Skiing")  # even in the full action set


def _read(name: str) -> dict[str, Any]:
    return json.loads((resources.files(__name__) / name).read_text())


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


_GAMES, _SCORES = _read("games.json"), _read("scores.json")["scores"]
_BY_LETTERS = {_letters(game): game for game in _GAMES}
_BY_OPENING = {crc: game for game, facts in _GAMES.items() for crc in facts["openings"]}


def names() -> list[str]:
    return list(_GAMES)


def find(name: str) -> str | None:
    """The name that DQN-Replay and the paper use for an Atari game, or None if `name` is not one.

    >>> [find(name) for name in ("ms_pacman", "JamesBond", "ALE/Pong-v5", "Blackjack-v1")]
    ['MsPacman', 'Jamesbond', 'Pong', None]
    """
    parts = _parts_of_id(name)
    is_ales = parts["version"] in (None, *_STICKY_BY_VERSION)
    return _BY_LETTERS.get(_letters(parts["game"])) if is_ales else None


def sticky_of_id(name: str) -> float | None:
    """The sticky actions that a Gymnasium id of an Atari game stands for. None for any other name.

    >>> [sticky_of_id(name) for name in ("PongNoFrameskip-v4", "ALE/Pong-v5", "Pong", "Taxi-v4")]
    [0.0, 0.25, None, None]
    """
    return _STICKY_BY_VERSION.get(_parts_of_id(name)["version"]) if find(name) else None


def id_skips_at_random(name: str) -> bool:
    """Whether Gymnasium would repeat each action of this id for 2 to 4 frames, as for Pong-v4."""
    parts = _parts_of_id(name)
    return bool(find(name)) and parts["version"] in ("0", "4") and not parts["skip"]


def rom(game: str) -> str:
    return _GAMES[game]["rom"]


def public_rom_md5(game: str) -> str | None:
    """The ROM that made DQN-Replay and RL Unplugged, which is atari-py 0.2.5's, if that had the game."""
    return _GAMES[game].get("public_md5")


def public_rom_looks_different(game: str) -> bool:
    """Whether that ROM and ale-py's differ in over 3% of the pixels of random play."""
    return _GAMES[game].get("public_looks_different", False)


def spec(game: str, *, full_action_set: bool = False) -> Spec:
    if full_action_set:
        return Spec(num_actions=9 if game in _WITHOUT_FIRE else 18)
    return Spec(num_actions=_GAMES[game]["actions"])


def named_in(path: Path, levels: int = 4, *, among_words: bool = False) -> str | None:
    """The game that the last few parts of a path name, the nearest first.

    A part must be the game's name alone, unless `among_words` allows one such as `dqn_pong_3`.

    >>> named_in(Path("/Pong_run_1/hero_lab")), named_in(Path("/Pong/dqn_qbert_3/smith_et_al"), among_words=True)
    ('Pong', 'Qbert')
    """
    for part in reversed(Path(os.path.abspath(path)).parts[-levels:]):
        game = split_off(part)[0] if among_words else find(re.sub(r"_run_\d+$", "", part))
        if game:
            return game
    return None


def split_off(folder_name: str) -> tuple[str | None, str]:
    """The game that a folder's name mentions, and the name with `ANY` in its place.

    >>> split_off("dqn_ms_pacman_3"), split_off("lr_0.1"), split_off("smith_et_al")
    (('MsPacman', 'dqn_*_3'), (None, 'lr_0.1'), (None, 'smith_et_al'))
    """
    name = re.sub(r"(NoFrameskip|Deterministic)-v\d", "", folder_name)
    words = list(re.finditer(r"[A-Za-z0-9]+", name))
    for length in range(_MAX_WORDS_IN_A_NAME, 0, -1):
        for first, last in zip(words, words[length - 1 :], strict=False):
            game = _BY_LETTERS.get(_letters(name[first.start() : last.end()]))
            before, after = name[: first.start()], name[last.end() :]
            # "Et" may be part of "et al".
            is_only_a_word = game == "Et" and not re.fullmatch(r"([\W_]|\d|seed|run)*", after)
            if game and not is_only_a_word:
                return game, re.sub(r"[_=,\s-]+", "_", f"{before}_{ANY}_{after}").strip("_")
    return None, folder_name


def opened_by(frames: Iterable[np.ndarray]) -> str | None:
    """The game whose episodes open with one of these [84, 84] frames, pixel for pixel."""
    return next(filter(None, (_BY_OPENING.get(zlib.crc32(f.tobytes())) for f in frames)), None)


def random_and_human(game: str) -> tuple[float, float] | None:
    """The scores of a random policy and of the human tester. scores.json names their source."""
    scores = _SCORES.get(game)
    return scores and (scores["random"], scores["human"])


def human_normalized(game: str, score: float) -> float | None:
    """0 at a random policy's score and 1 at the human tester's; None for a game without those scores.

    >>> round(human_normalized("Pong", 14.6), 6), human_normalized("Pooyan", 1000.0)
    (1.0, None)
    """
    anchors = random_and_human(game)
    return None if anchors is None else (score - anchors[0]) / (anchors[1] - anchors[0])
