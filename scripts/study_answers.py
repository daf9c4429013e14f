"""The tables of docs/study.md, from the study's runs: python scripts/study_answers.py DIR/runs"""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from coherl.errors import UserError, require
from coherl.gin_text.syntax import from_text
from coherl.report import analysis, finding, groups, stats
from coherl.report.analysis import Analysis
from coherl.report.groups import Group
from coherl.report.stats import Estimate

LAST = 3  # iterations, whose mean is a run's final value
PAPERS = "LogSumExp"
MEASURES = {
    "d_eff_fraction": "d_eff / N",
    "d_eff_ridge_fraction": "ridge d_eff / N",
    "srank": "srank",
    "feature_norm": "feature norm",
    "dormant_fraction": "dormant share",
}

Runs = list[tuple[Group, int]]  # each is an arm, and a row among that arm's runs


def read(folder: Path) -> Analysis:
    found = finding.find([folder])
    require(not found.unreadable, " ".join(found.unreadable))
    arms = groups.form(found.runs)
    cells = {tuple(sorted((run.game, run.seed) for run in arm.runs)) for arm in arms}
    require(
        len(cells) == 1 and not any(run.is_unfinished for run in found.runs),
        f"The arms in {folder} have not all finished the same games and seeds. Resume the study.",
    )
    return analysis.analyse(arms, last=LAST, to_plot=["srank", "feature_norm", "dormant_fraction"])


def method_of(arm: Group) -> str:
    """Its regularizer or, at alpha 0, its activation."""
    part = from_text(
        arm.settings.get("Agent.regularizer" if arm.alpha else "Agent.activation", "None")
    )
    return part.name if part else "none"


def all_runs(arm: Group) -> Runs:
    return [(arm, row) for row in range(len(arm.runs))]


def tuned(study: Analysis, arms: list[Group]) -> Runs:
    """For each game and seed, the run at the alpha that has the best mean return on that game's other seeds.

    The best alpha over all seeds would flatter a penalty beside an arm that has no alpha to choose.
    """

    def of_other_seeds(arm: Group, game: str, seed: str | None) -> float:
        others = [run.game == game and run.seed != seed for run in arm.runs]
        return study.finals["return"][arm][others].mean()

    chosen = []
    for game, seed in sorted((run.game, run.seed) for run in arms[0].runs):
        best = max(arms, key=lambda arm: of_other_seeds(arm, game, seed))
        chosen.append((best, [(run.game, run.seed) for run in best.runs].index((game, seed))))
    return chosen


def finals(study: Analysis, metric: str, runs: Runs) -> tuple[np.ndarray, np.ndarray]:
    """Each run's final value, and its game."""
    values = [study.finals[metric][arm][row] for arm, row in runs]
    return np.array(values), np.array([arm.runs[row].game for arm, row in runs])


def iqm(study: Analysis, metric: str, runs: Runs) -> Estimate:
    values, games = finals(study, metric, runs)
    return Estimate(*(part[0] for part in stats.iqm(values[:, None], games)))


def beats(study: Analysis, ours: Runs, theirs: Runs) -> Estimate:
    return stats.improvement(*finals(study, "return", ours), *finals(study, "return", theirs))


def in_game(runs: Runs, game: str) -> Runs:
    return [(arm, row) for arm, row in runs if arm.runs[row].game == game]


def shown(estimate: Estimate, digits: int = 2) -> str:
    return "{0:.{3}f} ({1:.{3}f} to {2:.{3}f})".format(*map(float, estimate), digits)


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in (header, *rows)]
    return "\n".join([f"## {title}\n", lines[0], "|---" * len(header) + "|", *lines[1:]])


def methods(study: Analysis) -> dict[str, list[Group]]:
    found: dict[str, list[Group]] = {}
    for arm in study.groups:
        found.setdefault(method_of(arm), []).append(arm)
    return found


def of_methods(study: Analysis) -> str:
    runs = {name: tuned(study, arms) for name, arms in methods(study).items()}
    rows = [
        [
            name,
            shown(iqm(study, "score", own)),
            *(shown(iqm(study, "return", in_game(own, game)), 1) for game in study.games),
            shown(beats(study, own, runs["none"])) if name != "none" else "",
            shown(beats(study, runs[PAPERS], own)) if name != PAPERS else "",
        ]
        for name, own in runs.items()
    ]
    header = ["method", "score", *study.games, "beats none", "the paper's beats it"]
    return table("Each method, with alpha chosen on the other seeds", header, rows)


def at_equal_alpha(study: Analysis) -> str:
    by_method = methods(study)
    norms = {arm.alpha: arm for arm in by_method["FeatureNorm"]}
    rows = [
        [
            f"{arm.alpha:g}",
            *(
                shown(beats(study, all_runs(arm), all_runs(other)))
                for other in (norms[arm.alpha], *by_method["LayerNorm"], *by_method["none"])
            ),
        ]
        for arm in by_method[PAPERS]
    ]
    header = ["alpha", "beats FeatureNorm at that alpha", "beats LayerNorm", "beats none"]
    return table("The paper's penalty at each alpha", header, rows)


def correlations(study: Analysis) -> str:
    runs = [run for arm in study.groups for run in all_runs(arm)]
    returns, games = finals(study, "return", runs)
    arms = np.array([study.groups.index(arm) for arm, _ in runs])
    rows = []
    for metric, name in MEASURES.items():
        values = finals(study, metric, runs)[0]
        mean, by_game = stats.correlation_within_games(values, returns, games, arms)
        rows.append([name, str(np.isfinite(values).sum()), *map(shown, (mean, *by_game.values()))])
    header = ["measure", "runs", "mean", *study.games]
    return table("Spearman's correlation with the return", header, rows)


def of_arms(study: Analysis) -> str:
    rows = [
        [
            name,
            f"{arm.alpha:g}",
            *(shown(iqm(study, "return", in_game(all_runs(arm), game)), 1) for game in study.games),
            *(f"{float(iqm(study, metric, all_runs(arm)).value):.3g}" for metric in MEASURES),
        ]
        for name, arms in methods(study).items()
        for arm in arms
    ]
    return table("Every arm", ["method", "alpha", *study.games, *MEASURES.values()], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    try:
        study = read(parser.parse_args().runs)
    except UserError as error:
        parser.error(str(error))
    tables = of_methods, at_equal_alpha, correlations, of_arms
    print("\n\n".join(make(study) for make in tables))


if __name__ == "__main__":
    main()
