"""One table, with a row for each run and iteration. `coherl.results` returns it, and the report reads it."""

from typing import Any

import numpy as np
import pandas as pd

from coherl.gin_text.syntax import Reference, from_text, is_literal
from coherl.report.groups import Group
from coherl.report.run import UNKNOWN_GAME, LoggedRun
from coherl.report.scores import Scale

_KEYS = ("run", "group", "game", "seed", "iteration")


def table(groups: list[Group], scale: Scale) -> pd.DataFrame:
    """Group by group and run by run. Runs that only repeat a seed come last, and have no group."""
    members = [(run, group, group.label) for group in groups for run in group.runs]
    repeats = [(run, group, None) for group in groups for run in group.repeats]
    runs, owners, labels = zip(*members, *repeats, strict=True)
    lengths = [run.iterations for run in runs]
    logged = dict.fromkeys(name for run in runs for name in (*run.logged_names, *run.curves))
    metrics = ["return", "score", *(n for n in logged if n not in (*_KEYS, "return", "score"))]

    values = np.full((len(metrics), sum(lengths)), np.nan)
    blocks = np.split(values, np.cumsum(lengths)[:-1], axis=1)
    for run, group, block in zip(runs, owners, blocks, strict=True):
        zero, one = scale.anchors.get(run.game, (np.nan, np.nan))
        returns = run.curves.get(group.returns, np.empty(0))
        curves = run.curves | {"return": returns, "score": (returns - zero) / (one - zero)}
        for row, metric in zip(block, metrics, strict=True):
            if (curve := curves.get(metric)) is not None:
                row[: len(curve)] = curve

    keys = {
        "run": [run.name for run in runs],
        "group": list(labels),
        "game": [None if run.game == UNKNOWN_GAME else run.game for run in runs],
        "seed": [_value(run.seed) for run in runs],
    }
    settings = {name: [_value(run.recorded.get(name)) for run in runs] for name in _varied(runs)}
    by_run = pd.DataFrame({name: _typed(column) for name, column in (keys | settings).items()})
    by_row = by_run.take(np.repeat(by_run.index, lengths)).reset_index(drop=True)
    by_row["iteration"] = np.concatenate([np.arange(length) for length in lengths])
    numbers = pd.DataFrame(values.T, columns=metrics, copy=False)
    return pd.concat([by_row[list(_KEYS)], numbers, by_row[list(settings)]], axis=1)


def curves(rows: pd.DataFrame, groups: list[Group], metric: str) -> dict[Group, np.ndarray]:
    """One column of the groups' `table`, as [runs, iterations] for each group. NaN where a run has no value."""
    column = rows[metric].to_numpy(float) if metric in rows else np.full(len(rows), np.nan)
    found = {}
    for group in groups:
        is_done = np.arange(group.iterations) < [[run.iterations] for run in group.runs]
        found[group] = np.full(is_done.shape, np.nan)
        found[group][is_done], column = np.split(column, [is_done.sum()])
    return found


def _varied(runs: tuple[LoggedRun, ...]) -> list[str]:
    """The settings that differ, or that only some runs have. Dopamine's logs record none."""
    bindings = [set(run.recorded.items()) for run in runs if run.recorded] or [set()]
    return sorted({name for name, _ in set.union(*bindings) - set.intersection(*bindings)})


def _value(text: str | None) -> Any:
    """
    >>> [_value(text) for text in ("1e-05", "(64, 64)", "'huber'", "@Adam()", "(@ReDo(),)", None)]
    [1e-05, (64, 64), 'huber', 'Adam', '(@ReDo(),)', None]
    """
    value = from_text(text or "None")
    if isinstance(value, Reference):
        return value.name
    return value if is_literal(value) else text


def _typed(values: list[Any]) -> pd.Series:
    """Whole numbers and booleans stay so beside missing values."""
    kinds = set(map(type, values))
    if kinds - {int, bool} == {type(None)} and len(kinds) == 2:
        return pd.Series(values, dtype=object).convert_dtypes()
    # A folder's name need not be UTF-8, and pandas' strings must be.
    return pd.Series(
        [x.encode(errors="backslashreplace").decode() if type(x) is str else x for x in values]
    )
