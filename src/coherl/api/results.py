"""`coherl.results`. It loads no JAX, and runs none of a run's code."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

import pandas as pd

from coherl.errors import listed, require
from coherl.report import finding, scores, tidy
from coherl.report.groups import form
from coherl.support.messages import log


def results(
    path: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    games: str | Iterable[str] = (),
    groups: str | Iterable[str] | Mapping[str, str] = (),
    baseline: str | None = None,
    returns: Literal["eval", "train"] | None = None,
) -> pd.DataFrame:
    """The runs under `path` as one table, with a row for each run and finished iteration.

    It is the table that `coherl report` is built on, and can be read while a sweep trains.

    Args:
        path: a folder, or several, to search for runs and for Dopamine's logs.
        games: keep only these games.
        groups: keep only the groups with these labels, in this order. A dict gives them new names.
        baseline: the group whose peak scores 1, in games that have no human score.
        returns: the kind in the column `return`; by default "eval", if all runs have it.

    Returns:
        The columns `run`, `group`, `game`, `seed` and `iteration`; `return` and `score` as the report takes them;
        every logged number; and each setting that differs between the runs, under its gin name.
        A run that only repeats another's settings and seed has no group.
    """
    require(returns in (None, "eval", "train"), f"returns is 'eval' or 'train', not {returns!r}.")
    paths = [path] if isinstance(path, str | os.PathLike) else path
    games = [games] if isinstance(games, str) else list(games)
    groups = [groups] if isinstance(groups, str) else groups
    chosen = groups.items() if isinstance(groups, Mapping) else [(label, label) for label in groups]

    found = finding.find([Path(each).expanduser() for each in paths], games)
    formed = form(found.runs, returns, list(chosen))
    if found.unreadable:
        log.warning(f"Not read: {listed(found.unreadable, ' ', most=3)}")
    if repeats := [run.name for group in formed for run in group.repeats]:
        log.warning(f"These repeat another run's seed, so they have no group: {listed(repeats)}.")
    return tidy.table(formed, scores.scale(formed, baseline))
