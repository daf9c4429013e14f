"""What a reader must know before trusting the numbers, in sentences."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from coherl.report.analysis import Analysis
from coherl.report.finding import Found
from coherl.report.groups import Group
from coherl.report.run import RETURNS, UNKNOWN_GAME, LoggedRun

PAPER_LENGTH = {"offline": 200 * 62_500, "online": 200 * 250_000}
UNITS = {"offline": "updates", "online": "agent steps"}
DEMONSTRATION_SHARE = 0.01  # of the paper's length
_SATURATED = 0.99


def demonstration(analysis: Analysis) -> str | None:
    """The banner over a report of runs that are far shorter than the paper's."""
    short = {
        group: run
        for group in analysis.groups
        if (run := _longest(group, analysis, DEMONSTRATION_SHARE))
    }
    if not short:
        return None
    who = "These runs" if len(short) == len(analysis.groups) else f"The runs of {_labels(short)}"
    lengths = [
        _length(run, analysis)
        for run in sorted(short.values(), key=lambda run: _share(run, analysis))
    ]
    length = f"at most {lengths[-1]}" if len(set(lengths)) > 1 else lengths[-1]
    return f"{who} are compared after {length}. A run this short is a demonstration, not a result."


def all_of(analysis: Analysis, found: Found) -> list[str]:
    checks = (_returns, _lengths, _seeds, _games, _data, _histories, _probes)
    unreadable = [f"Not read: {problem}" for problem in found.unreadable]
    left_out = [f"Found but not shown: {listed(found.left_out_games)}. --games chooses the games."]
    notes = unreadable + [text for check in checks for text in check(analysis)]
    if analysis.unplotted:
        notes.append(f"Logged but not shown: {listed(analysis.unplotted)}. --plot chooses them.")
    return notes + left_out if found.left_out_games else notes


def listed(names: Iterable[str], separator: str = ", ", most: int = 6) -> str:
    """
    >>> listed("abcd", most=2)
    'a, b and 2 more'
    """
    names = list(names)
    shown = separator.join(names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _labels(groups: Iterable[Group]) -> str:
    return listed((f"“{group.label}”" for group in groups), most=2)


def _share(run: LoggedRun, analysis: Analysis) -> float:
    iterations = min(run.iterations, analysis.window.stop)
    return iterations * (run.iteration_length or 0) / PAPER_LENGTH[run.mode]


def _longest(group: Group, analysis: Analysis, below: float) -> LoggedRun | None:
    run = max(group.runs, key=lambda run: _share(run, analysis))
    return run if 0 < _share(run, analysis) < below else None


def _length(run: LoggedRun, analysis: Analysis) -> str:
    share, whole = _share(run, analysis), PAPER_LENGTH[run.mode]
    percent = np.format_float_positional(100 * share, precision=2, fractional=False, trim="-")
    return f"{round(share * whole):,} {UNITS[run.mode]}, {percent}% of the paper's {whole:,}"


def _with_several(keys: Iterable[tuple[str, ...]]) -> list[str]:
    """Of keys (game, ..., value), the games where keys that are otherwise equal have several values."""
    return sorted(
        {key[0] for key, count in Counter(key[:-1] for key in set(keys)).items() if count > 1}
    )


def _returns(analysis: Analysis) -> Iterator[str]:
    kinds = {group.returns for group in analysis.groups}
    if len(kinds) > 1:
        yield (
            "Training and evaluation returns stand side by side, since no one kind was logged by all runs. Each "
            "group is marked [train] or [eval]. Training returns include exploration, so the two are not equivalent."
        )
    elif kinds == {"train_return"} and any("eval_return" in run.curves for run in analysis.runs):
        yield "All returns here are training returns, also for the runs that were evaluated. --returns chooses."
    for kind in sorted(kinds):
        runs = [run for group in analysis.groups if group.returns == kind for run in group.runs]
        if lacking := [run.name for run in runs if run.iterations and kind not in run.curves]:
            yield f"No {RETURNS[kind]} was logged by {counted(len(lacking), 'run')}: {listed(lacking)}."


def _lengths(analysis: Analysis) -> Iterator[str]:
    runs, stop = analysis.runs, analysis.window.stop
    if unfinished := [
        f"{r.name} ({r.iterations} of {r.planned_iterations})" for r in runs if r.is_unfinished
    ]:
        yield (
            f"{counted(len(unfinished), 'unfinished run')}, with iterations done: {listed(unfinished)}. Curves use "
            "each run as far as it goes, and a group's curve ends where one of its games has no run left."
        )
    if behind := [run.name for run in runs if run.iterations < stop]:
        yield f"Final values leave out {counted(len(behind), 'run')} short of iteration {stop - 1}: {listed(behind)}."
    if (longest := max(run.iterations for run in runs)) > stop:
        yield (
            f"Final values are taken at iteration {stop - 1} for all groups, though some runs go on to iteration "
            f"{longest - 1}. --iteration chooses."
        )
    shortened = [run for group in analysis.groups if (run := _longest(group, analysis, 0.95))]
    if shortened and not demonstration(analysis):
        shortest = min(shortened, key=lambda run: _share(run, analysis))
        yield f"Final values are taken sooner than in the paper, after as few as {_length(shortest, analysis)}."
    if len({run.mode for run in runs}) > 1:
        yield "Online and offline runs share the axis of iterations, which counts agent steps or updates."
    for mode, unit in UNITS.items():
        lengths = [
            run.iteration_length for run in runs if run.mode == mode and run.iteration_length
        ]
        # Dopamine's logs overshoot by up to an episode.
        if lengths and max(lengths) > 1.15 * min(lengths):
            yield (
                f"An iteration is {min(lengths):,} {unit} in some runs and {max(lengths):,} in others, so equal "
                "iterations are not equal training."
            )


def _seeds(analysis: Analysis) -> Iterator[str]:
    def cells(least: int) -> Counter[tuple[Group, str]]:
        return Counter(
            (g, run.game) for g in analysis.groups for run in g.runs if run.iterations >= least
        )

    started, final = cells(1), cells(analysis.window.stop)
    why = "An interval comes from redrawing the runs of each game, and one run shows no spread."
    if max(started.values()) == 1:
        yield f"There is a single seed, so there are no intervals. {why}"
    elif single := [
        f"“{group.label}” on {game}" for (group, game), count in final.items() if count == 1
    ]:
        yield f"There is a single seed for {listed(single, most=4)}, so some aggregates have no interval. {why}"
    if min(final.values(), default=0) != max(final.values(), default=0):
        yield (
            f"Unequal numbers of seeds: from {min(final.values())} to {max(final.values())} for a group and game. "
            "Every game still weighs the same."
        )
    if 1 < max(final.values(), default=0) < 5:
        yield "With fewer than five seeds a bootstrap interval tends to be too narrow."
    if repeats := [run.name for group in analysis.groups for run in group.repeats]:
        yield (
            f"The same settings, data and seed were run more than once, and count once. Left out: {listed(repeats)}. "
            "Give each run its own --seed."
        )
    if any(re.search(r"[ /]\d+$", run.family or "") for run in analysis.runs):
        yield "A number in a Dopamine run's path may be a setting, so it parts groups. If it is a seed, call it seedN."


def _games(analysis: Analysis) -> Iterator[str]:
    if any(run.family and run.game == UNKNOWN_GAME for run in analysis.runs):
        yield (
            "Dopamine's logs do not record their game, and some of these paths do not name one. Put the game in "
            "the folder's name, or give it as the one game in --games."
        )
    scored, reference = set(analysis.scale.anchors), analysis.scale.reference
    if reference and scored:
        yield (
            "No human score is known for these games, so a score is the return over the peak of the mean curve of "
            f"“{reference.label}” in that game. Intervals take that peak as fixed. normalization.csv lists the peaks."
        )
    if unscored := sorted(set(analysis.games) - scored - {UNKNOWN_GAME}):
        cause = "No human score is known for"
        if reference:
            cause = f"“{reference.label}” has no mean return above 0 in"
        yield (
            f"{cause} {listed(unscored, most=10)}. Such games are left out of the normalized score and its profiles, "
            "and count everywhere else."
        )
    lost: set[str] = set()
    differ = False
    for aggregates in (analysis.curves, analysis.final_iqms):
        for metric, expected in (("score", scored), ("d_eff_fraction", set(analysis.games))):
            covered = {frozenset(aggregate.games) for aggregate in aggregates[metric].values()}
            differ |= len(covered) > 1
            lost |= expected - min(covered) if len(covered) == 1 else set()
    if differ:
        yield "Aggregates cover different games for each group, since no game has them all. They are not comparable."
    if lost:
        yield (
            "An aggregate uses only the games on which every group has a value, so some leave out "
            f"{listed(sorted(lost))}. iqm.csv and final.csv count the games behind each."
        )


def _data(analysis: Analysis) -> Iterator[str]:
    # A fingerprint also changes with the percentage and the rewards' alignment, which do separate groups.
    datasets = (
        (run.game, f"{run.settings.get('Offline.percent')} {run.rewards == 'unchecked'}", run.data)
        for run in analysis.runs
        if run.data
    )
    if games := _with_several(datasets):
        yield f"Runs on {listed(games)} were trained on different data. runs.csv has each run's fingerprint."
    if undecided := sorted({run.game for run in analysis.runs if run.rewards == "undecided"}):
        yield (
            f"The emulator could not check RL Unplugged's rewards for {listed(undecided)}, so runs there trained on "
            "them as stored, which may be one row early. That does not separate groups."
        )


def _histories(analysis: Analysis) -> Iterator[str]:
    if changed := [
        f"{run.name} ({'; '.join(run.changes)})" for run in analysis.runs if run.changes
    ]:
        yield f"Code or evaluation changed in mid-run, so a curve may jump there: {listed(changed, '; ')}."
    for name in ("ROM", "spec", "environment"):
        if games := _with_several((r.game, str(r.facts[name])) for r in analysis.runs if r.facts):
            yield f"Runs on {listed(games)} differ in their {name}, so they are not comparable. See each run.json."


def _probes(analysis: Analysis) -> Iterator[str]:
    probed = [run for run in analysis.runs if run.probe_states]
    if lacking := [
        run.name
        for run in analysis.runs
        if run.iterations and not run.probe_states and not run.family
    ]:
        yield f"No probe was logged by {counted(len(lacking), 'run')}: {listed(lacking)}."
    if len(sizes := sorted({run.probe_states or 0 for run in probed})) > 1:
        yield (
            f"The runs were probed on different numbers of states, from N = {sizes[0]:,} to {sizes[-1]:,}. "
            "d_eff / N, leverage and rank all change with N, so they are not comparable."
        )
    if games := _with_several((run.game, run.probe_data or run.name) for run in probed):
        yield (
            f"Runs on {listed(games)} were probed on different states: other data, or each its own play. A "
            "difference in effective dimension may come from the states. Give all runs the same --probe_data."
        )
    if len(cutoffs := sorted({run.cutoff for run in probed})) > 1:
        yield f"The probes used different rank cut-offs ({listed(cutoffs)}), so rank and d_eff are not comparable."
    finals = np.concatenate(list(analysis.finals["d_eff_fraction"].values()))
    saturated, measured = int((finals >= _SATURATED).sum()), int(np.isfinite(finals).sum())
    if saturated and saturated >= measured / 4:
        yield (
            f"d_eff / N ends at its ceiling of 1 in {saturated:,} of {counted(measured, 'run')}. It is a maximum, and "
            "one unit that fires on one state puts it there. The ridge value and the leverage quantiles say more."
        )
