"""Short names for paths. A report is made to be shared, so it must not tell where its author keeps things."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

IN_GIN_TEXT = re.compile(r"(?<=['\"])~?/[^'\"]+")


def tails(paths: Iterable[str]) -> dict[str, str]:
    """The end of each path, just long enough to tell it from the others.

    >>> list(tails(["/data/a/1", "/data/b/1", "/data/b/2"]).values())
    ['a/1', 'b/1', '2']
    """
    parts = {path: Path(without_home(path)).parts for path in paths}
    found: dict[str, str] = {}
    for length in range(1, max(map(len, parts.values()), default=0) + 1):
        ends = Counter(each[-length:] for each in parts.values())
        for path, each in parts.items():
            if ends[each[-length:]] == 1:
                found.setdefault(path, str(Path(*each[-length:])))
    return {path: found.get(path, without_home(path)) for path in parts}


def below_common(folders: Collection[Path]) -> dict[Path, str]:
    """Each absolute path below the folder that holds them all. If that is above the home, those in it say less."""
    home = Path.home()
    top = Path(os.path.commonpath([folder.parent for folder in folders] or [home]))
    names = {folder: str(folder.relative_to(top)) for folder in folders}
    if top in home.parents:
        inside = below_common([folder for folder in folders if home in folder.parents])
        names |= {folder: f"~/.../{name}" for folder, name in inside.items()}
    return names


def shortened(text: str, roots: Iterable[Path]) -> str:
    """A message about files under `roots`, without the folders above those."""
    forms = {form for root in roots for form in (root, root.absolute(), root.resolve())}
    text = without_home(text)
    for root in sorted((without_home(str(form)) for form in forms), key=len):
        if "/" in root.strip("/"):
            text = re.sub(_as_path(root), f".../{Path(root).name}".replace("\\", "/"), text)
    return text


def without_home(text: str) -> str:
    return re.sub(_as_path(str(Path.home())), "~", text)


def _as_path(folder: str) -> str:
    """A pattern for this folder at the start of a path in a sentence."""
    return rf"(?<![^\s'\"]){re.escape(folder)}(?![^/\s'\"])"
