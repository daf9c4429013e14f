"""The report's numbers as CSV. docs/report.md lists the columns."""

import csv
import io
import math
from collections.abc import Iterable, Iterator

import numpy as np

from coherl.report.analysis import Analysis

Row = tuple[object, ...]
_BOUNDS = ("low", "high")


def all_of(analysis: Analysis) -> dict[str, str]:
    """Each file's name and text. A table without rows still has its header."""
    tables = (_runs, _iqm, _final, _games, _profiles, _improvement, _correlation, _normalization)
    texts = {f"{table.__name__.lstrip('_')}.csv": _text(table(analysis)) for table in tables}
    return texts | {"curves.csv": "".join(_curves(analysis))}


def _text(rows: Iterable[Row]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first.

    >>> [_cell(value) for value in ("=1+1", " -x", "alpha = 0", -21.0, float("nan"))]
    ["'=1+1", "' -x", 'alpha = 0', '-21', '']
    """
    if isinstance(value, (float, np.ndarray)):
        return "" if math.isnan(value) else f"{value:.10g}"
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value


def _runs(analysis: Analysis) -> Iterator[Row]:
    finals = [metric for metric in analysis.finals if metric != "iteration"]
    yield (
        "run", "group", "game", "seed", "alpha", "status", "iterations", "planned_iterations", "data_fingerprint",
        "probe_fingerprint", "probe_states", "returns", "final_iteration", *finals,
    )  # fmt: skip
    for group in analysis.groups:
        for row, run in enumerate(group.runs):
            yield (
                run.name, group.label, run.game, run.seed, group.alpha, run.status, run.iterations,
                run.planned_iterations, run.data, run.probe_data, run.probe_states, group.kind, analysis.window[-1],
                *(analysis.finals[metric][group][row] for metric in finals),
            )  # fmt: skip


def _curves(analysis: Analysis) -> Iterator[str]:
    """As text, with one call to format each run: a large sweep has millions of these numbers."""
    metrics = [metric for metric in analysis.run_curves if metric != "iteration"]
    yield _text([("run", "group", "game", "returns", "iteration", *metrics)])
    numbers = ",%.10g" * (1 + len(metrics)) + "\n"
    for group in analysis.groups:
        columns = [analysis.run_curves[metric][group] for metric in metrics]
        table = np.stack(np.broadcast_arrays(np.arange(group.iterations), *columns), axis=-1)
        for run, lines in zip(group.runs, table, strict=True):
            about = _text([(run.name, group.label, run.game, group.kind)]).removesuffix("\r\n")
            text = (numbers * run.iterations) % tuple(lines[: run.iterations].ravel().tolist())
            yield "".join(f"{about}{line}\r\n" for line in text.replace("nan", "").splitlines())


def _iqm(analysis: Analysis) -> Iterator[Row]:
    yield "group", "returns", "metric", "games", "iteration", "iqm", *_BOUNDS
    for metric, curves in analysis.curves.items():
        for group, curve in curves.items():
            for iteration, values in enumerate(zip(*curve.estimate, strict=True)):
                yield group.label, group.kind, metric, len(curve.games), iteration, *values


def _final(analysis: Analysis) -> Iterator[Row]:
    window = ("first_iteration", "last_iteration")
    yield "group", "alpha", "returns", "metric", "games", *window, "iqm", *_BOUNDS
    first, last = analysis.window[0], analysis.window[-1]
    for metric, finals in analysis.final_iqms.items():
        for group, final in finals.items():
            about_group = (group.label, group.alpha, group.kind)
            yield *about_group, metric, len(final.games), first, last, *final.estimate


def _games(analysis: Analysis) -> Iterator[Row]:
    yield "group", "game", "metric", "mean", *_BOUNDS
    for game, means in analysis.game_means.items():
        for group, mean in means.items():
            yield group.label, game, analysis.outcome, *mean


def _profiles(analysis: Analysis) -> Iterator[Row]:
    yield "group", "games", "threshold", "share_above", *_BOUNDS
    for group, profile in analysis.profiles.items():
        for values in zip(analysis.thresholds, *profile.estimate, strict=True):
            yield group.label, len(profile.games), *values


def _improvement(analysis: Analysis) -> Iterator[Row]:
    yield "group", "over", "games", "probability", *_BOUNDS
    for (x, y), chance in analysis.improvements.items():
        yield x.label, y.label, len(chance.games), *chance.estimate


def _correlation(analysis: Analysis) -> Iterator[Row]:
    yield "metric", "scope", "game", "runs", "rho", *_BOUNDS, "against"
    for (x, y), found in analysis.correlations.items():
        yield x, "within_games", None, len(found.games), *found.within_games, y
        yield x, "pooled", None, int(np.isfinite(found.pooled_y).sum()), found.pooled, None, None, y
        for game, rho in found.by_game.items():
            yield x, "game", game, int((found.games == game).sum()), *rho, y


def _normalization(analysis: Analysis) -> Iterator[Row]:
    yield "game", "reference", "return_at_0", "return_at_1"
    scale = analysis.scale
    reference = "; ".join(g.label for g in scale.baselines) if scale.is_relative else "human"
    for game, anchors in scale.anchors.items():
        yield game, reference, *anchors
