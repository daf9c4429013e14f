"""The scale on which the returns of different games are pooled."""

from dataclasses import dataclass

import numpy as np

from coherl import games
from coherl.report.groups import Group
from coherl.report.run import UNKNOWN_GAME


@dataclass(frozen=True)
class Scale:
    anchors: dict[str, tuple[float, float]]  # by game, the returns that score 0 and 1
    reference: Group | None = None  # whose peak scores 1; None where the human tester does

    def scores(self, group: Group) -> np.ndarray:
        """[runs, iterations]; NaN for a game without anchors."""
        zero, one = np.array(
            [self.anchors.get(run.game, (np.nan, np.nan)) for run in group.runs]
        ).T[:, :, None]
        return (group.curves("return") - zero) / (one - zero)


def choose(groups: list[Group]) -> Scale:
    """Human scores if any game has them, since one aggregate must not mix scales. Or else a reference group's."""
    played = sorted({run.game for group in groups for run in group.runs} - {UNKNOWN_GAME})
    human = {game: anchors for game in played if (anchors := games.random_and_human(game))}
    if human or len(played) < 2:
        return Scale(human)
    # By its settings and games alone: how well a group did must not decide whether it is the reference.
    reference = max(groups, key=lambda group: (group.alpha == 0, len(set(group.games))))
    return Scale({game: (0.0, peak) for game, peak in _peaks(reference).items()}, reference)


def _peaks(group: Group) -> dict[str, float]:
    """The top of each game's mean curve, where that is above 0. Its end may have collapsed, and be no unit."""
    returns, played = np.ma.masked_invalid(group.curves("return")), group.games
    means = {
        game: returns[played == game].mean(axis=0).compressed()
        for game in np.unique(played).tolist()
    }
    return {
        game: float(mean.max())
        for game, mean in means.items()
        if game != UNKNOWN_GAME and (mean > 0).any()
    }
