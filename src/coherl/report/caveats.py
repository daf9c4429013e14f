"""What a reader must know before trusting the numbers, in sentences."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from coherl.errors import listed
from coherl.report.analysis import ALL_PAIRS_UP_TO, HELD_OUT, Analysis
from coherl.report.finding import Found
from coherl.report.run import RETURNS, UNKNOWN_GAME, LoggedRun

PAPER_LENGTH = {"offline": 200 * 62_500, "online": 200 * 250_000}
UNITS = {"offline": "updates", "online": "agent steps"}
_DEMONSTRATION_SHARE = 0.01  # of the paper's length
_SATURATED = 0.99


def demonstration(analysis: Analysis) -> str | None:
    """The banner over a report of runs that are far shorter than the paper's."""

    def share(run: LoggedRun) -> float:
        iterations = min(run.iterations, analysis.window.stop)
        return iterations * (run.iteration_length or 0) / PAPER_LENGTH[run.mode]

    short = [g for g in analysis.groups if 0 < max(map(share, g.runs)) < _DEMONSTRATION_SHARE]
    if not short:
        return None
    who = "These runs"
    if len(short) < len(analysis.groups):
        who = f"The runs of {listed((f'“{group.label}”' for group in short), most=2)}"
    run = max((run for group in short for run in group.runs), key=share)
    whole = PAPER_LENGTH[run.mode]
    return (
        f"{who} are compared after at most {round(share(run) * whole):,} {UNITS[run.mode]}, of the paper's "
        f"{whole:,}. A run this short is a demonstration, not a result."
    )


def all_of(analysis: Analysis, found: Found) -> list[str]:
    notes = [f"Not read: {problem}" for problem in found.unreadable]
    for check in (_returns, _baseline, _lengths, _seeds, _games, _training, _probes):
        notes += check(analysis)
    if analysis.unplotted:
        notes.append(f"Logged but not shown: {listed(analysis.unplotted)}. --plot chooses them.")
    if found.left_out_games:
        notes.append(f"Found but not shown: {listed(found.left_out_games)}. --games chooses them.")
    return notes


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def baseline(analysis: Analysis) -> str:
    return listed((f"“{group.label}”" for group in analysis.scale.baselines), " and ", most=3)


def _with_several(keys: Iterable[tuple[str, ...]]) -> list[str]:
    """Of keys (game, ..., value), the games where keys that are otherwise equal have several values."""
    counts = Counter(key[:-1] for key in set(keys))
    return sorted({key[0] for key, count in counts.items() if count > 1})


def _returns(analysis: Analysis) -> Iterator[str]:
    if analysis.outcome == HELD_OUT:
        yield (
            "No run has a return, so runs are compared by their held-out TD loss. Each has its own targets, so a "
            "lower loss need not mean a better policy, and losses of different kinds are not comparable."
        )
        return
    kinds = {group.returns for group in analysis.groups}
    if len(kinds) > 1:
        yield "Training and evaluation returns stand side by side, and only the first include exploration."
    elif kinds == {"train_return"} and any("eval_return" in run.curves for run in analysis.runs):
        yield "All returns here are training returns, also for the runs that were evaluated. --returns chooses."
    for kind in sorted(kinds):
        runs = [run for group in analysis.groups if group.returns == kind for run in group.runs]
        if lacking := [run.name for run in runs if run.iterations and kind not in run.curves]:
            yield f"No {RETURNS[kind]} was logged by {counted(len(lacking), 'run')}: {listed(lacking)}."


def _baseline(analysis: Analysis) -> Iterator[str]:
    is_used = analysis.scale.is_relative or len(analysis.groups) > ALL_PAIRS_UP_TO
    if is_used and len(analysis.scale.baselines) > 1:
        yield f"{baseline(analysis)} could each be the baseline, so none is singled out. --baseline names one."


def _lengths(analysis: Analysis) -> Iterator[str]:
    runs, stop = analysis.runs, analysis.window.stop
    done = [f"{r.name} ({r.iterations} of {r.planned_iterations})" for r in runs if r.is_unfinished]
    if done:
        yield f"{counted(len(done), 'unfinished run')}, with iterations done: {listed(done)}."
    if behind := [run.name for run in runs if run.iterations < stop]:
        yield f"Final values leave out {counted(len(behind), 'run')} short of iteration {stop - 1}: {listed(behind)}."
    if any(run.iterations > stop for run in runs):
        yield f"Final values are taken at iteration {stop - 1}, though some runs go on. --iteration chooses."
    if len({run.mode for run in runs}) > 1:
        yield "Online and offline runs share the axis of iterations, which counts agent steps or updates."
    for mode, unit in UNITS.items():
        sizes = sorted(filter(None, (run.iteration_length for run in runs if run.mode == mode)))
        if sizes and sizes[-1] > 1.15 * sizes[0]:  # Dopamine's logs overshoot by up to an episode
            yield f"An iteration is {sizes[0]:,} to {sizes[-1]:,} {unit}, so equal iterations are not equal training."


def _seeds(analysis: Analysis) -> Iterator[str]:
    stop = analysis.window.stop
    cells = Counter((g, r.game) for g in analysis.groups for r in g.runs if r.iterations >= stop)
    least, most = min(cells.values(), default=0), max(cells.values(), default=0)
    if most == 1:
        yield "There is a single seed, so there are no intervals for the final values."
    elif single := [f"“{g.label}” on {game}" for (g, game), count in cells.items() if count == 1]:
        yield f"There is a single seed for {listed(single, most=4)}, so some aggregates have no interval."
    if least != most:
        yield f"Unequal numbers of seeds: from {least} to {most} for a group and game. Every game weighs the same."
    if 1 < most < 5:
        yield "With fewer than five seeds a bootstrap interval tends to be too narrow."
    if repeats := [run.name for group in analysis.groups for run in group.repeats]:
        yield f"Runs with the same settings, data and --seed count once. Left out: {listed(repeats)}."


def _games(analysis: Analysis) -> Iterator[str]:
    if any(run.family and run.game == UNKNOWN_GAME for run in analysis.runs):
        yield "Dopamine's logs do not record their game. Put it in their folder's name, or give it in --games."
    scored = set(analysis.scale.anchors)
    unscored = sorted(set(analysis.games) - scored - {UNKNOWN_GAME})
    if unscored and analysis.outcome == "return":
        cause = "No human score is known for"
        if analysis.scale.is_relative:
            cause = f"{baseline(analysis)} has no mean return above 0 in"
        yield f"{cause} {listed(unscored, most=10)}. Such games have no score, and count everywhere else."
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
        yield f"An aggregate uses only the games that all groups have, so some leave out {listed(sorted(lost))}."


def _training(analysis: Analysis) -> Iterator[str]:
    runs = analysis.runs
    # A fingerprint also changes with the percentage and the rewards' alignment, which do separate groups.
    datasets = (
        (run.game, f"{run.settings.get('Offline.percent')} {run.rewards == 'unchecked'}", run.data)
        for run in runs
        if run.data
    )
    if games := _with_several(datasets):
        yield f"Runs on {listed(games)} were trained on different data. runs.csv has each run's fingerprint."
    if undecided := sorted({run.game for run in runs if run.rewards == "undecided"}):
        yield f"RL Unplugged's rewards for {listed(undecided)} were trained on as stored, and may be one row early."
    if changed := [f"{run.name} ({'; '.join(run.changes)})" for run in runs if run.changes]:
        yield f"Code or evaluation changed in mid-run, so a curve may jump there: {listed(changed, '; ')}."
    for name in ("ROM", "spec", "environment"):
        if games := _with_several((run.game, str(run.facts[name])) for run in runs if run.facts):
            yield f"Runs on {listed(games)} differ in their {name}, so they are not comparable. See each run.json."


def _probes(analysis: Analysis) -> Iterator[str]:
    ours = [run for run in analysis.runs if run.iterations and not run.family]
    probed = [run for run in ours if run.probe_states]
    if lacking := [run.name for run in ours if not run.probe_states]:
        yield f"No probe was logged by {counted(len(lacking), 'run')}: {listed(lacking)}."
    if len(sizes := sorted({run.probe_states or 0 for run in probed})) > 1:
        yield f"The probes had from N = {sizes[0]:,} to {sizes[-1]:,} states, so rank and d_eff are not comparable."
    if games := _with_several((run.game, run.probe_data or run.name) for run in probed):
        yield f"Runs on {listed(games)} were probed on different states, which alone may change d_eff."
    if len(cutoffs := sorted({run.cutoff for run in probed})) > 1:
        yield f"The probes used different rank cut-offs ({listed(cutoffs)}), so rank and d_eff are not comparable."
    finals = np.concatenate(list(analysis.finals["d_eff_fraction"].values()))
    saturated, measured = int((finals >= _SATURATED).sum()), int(np.isfinite(finals).sum())
    if saturated and saturated >= measured / 4:
        yield (
            f"d_eff / N ends at its ceiling of 1 in {saturated:,} of {counted(measured, 'run')}. The ridge value and "
            "the leverage quantiles say more."
        )
