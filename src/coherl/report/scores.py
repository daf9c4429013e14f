"""The baseline, and the scale on which the returns of different games are pooled."""

from dataclasses import dataclass

import numpy as np

from coherl import games as atari
from coherl.report.groups import Group, labelled
from coherl.report.run import UNKNOWN_GAME


@dataclass(frozen=True)
class Scale:
    anchors: dict[str, tuple[float, float]]  # by game, the returns that score 0 and 1
    baselines: list[Group]  # several, if none was named and none stands out
    is_relative: bool  # whether a score of 1 is the baselines' peak, and not the human tester's


def scale(groups: list[Group], baseline: str | None = None) -> Scale:
    """Human scores if any game has them, since one aggregate must not mix scales. Or else the baseline's."""
    baselines = [labelled(groups, baseline)] if baseline else _plainest(groups)
    games = sorted({run.game for group in groups for run in group.runs} - {UNKNOWN_GAME})
    varied = {run.game for group in groups for run in group.runs if run.plays_a_variant}
    humans = {game: atari.random_and_human(game) for game in games if game not in varied}
    anchors = {game: human for game, human in humans.items() if human}
    if anchors or len(games) < 2:
        return Scale(anchors, baselines, is_relative=False)
    for game in games:
        # Their peak, since their end may have collapsed, and be no unit.
        peaks = [max(curve) for group in baselines if (curve := _mean_curve(group, game))]
        if sum(peaks) > 0:
            anchors[game] = 0.0, float(np.mean(peaks))
    return Scale(anchors, baselines, is_relative=True)


def _plainest(groups: list[Group]) -> list[Group]:
    """By settings and games alone: neither its name nor how well it did may make a group the baseline."""

    def rank(group: Group) -> tuple[int, ...]:
        games = len(set(group.games))
        return group.alpha != 0, -games, group.age, group.added_parts, len(group.departures)

    best = min(map(rank, groups))
    return [group for group in groups if rank(group) == best]


def _mean_curve(group: Group, game: str) -> list[float]:
    """Of the returns, at the iterations that have any."""
    curves = [run.curves.get(group.returns, ()) for run in group.runs if run.game == game]
    table = np.full((len(curves), group.iterations), np.nan)
    for row, curve in zip(table, curves, strict=True):
        row[: len(curve)] = curve
    return np.nanmean(table[:, np.isfinite(table).any(axis=0)], axis=0).tolist()
