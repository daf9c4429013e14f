"""Each pool of runs becomes a group, which is named by what sets it apart."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from coherl.errors import require
from coherl.gin_text import presets
from coherl.gin_text.presets import Preset
from coherl.gin_text.syntax import Reference, from_text, references_in
from coherl.report import pools as pooling
from coherl.report.pools import MODE
from coherl.report.run import RETURNS, LoggedRun
from coherl.runs.identity import Bindings

ALPHA = "Run.alpha"
_REGULARIZER = "Agent.regularizer"
_SCALE = "Agent.penalty_scale"
_CUSTOM = "custom agent"


@dataclass(frozen=True, eq=False)
class Group:
    label: str
    runs: list[LoggedRun]
    returns: str  # the logged metric that is its return: a key of RETURNS
    repeats: list[LoggedRun]  # left out, since each has the seed of one of `runs`
    settings: Bindings  # those that bear on results; none for Dopamine's runs
    alpha: float | None = None
    series: str = ""  # the label without alpha, shared by the groups of one sweep over alpha
    preset: Preset | None = None  # the nearest

    @property
    def agent(self) -> str:
        return _title(self.preset)

    @property
    def games(self) -> np.ndarray:
        return np.array([run.game for run in self.runs])

    @property
    def iterations(self) -> int:
        return max(run.iterations for run in self.runs)

    def is_baseline_of(self, other: "Group") -> bool:
        """Whether this is `other` without its penalty."""
        at_its_alpha = self.settings | {ALPHA: other.settings.get(ALPHA)}
        is_alike = at_its_alpha.items() <= other.settings.items()
        return self.alpha == 0 and bool(other.alpha) and self.returns == other.returns and is_alike

    def curves(self, metric: str) -> np.ndarray:
        """[runs, iterations] of a logged metric, or of "return"."""
        table = np.full((len(self.runs), self.iterations), np.nan)
        for row, run in zip(table, self.runs, strict=True):
            curve = run.curves.get(self.returns if metric == "return" else metric, ())
            row[: len(curve)] = curve
        return table


class _Pool(NamedTuple):
    """A group, before it has a name."""

    runs: list[LoggedRun]
    settings: Bindings
    preset: Preset | None

    @property
    def departures(self) -> Bindings:
        return self.preset.departures(self.settings) if self.preset else {}


class _Name(NamedTuple):
    label: str
    series: str  # the same without alpha


def form(runs: list[LoggedRun], returns: Literal["eval", "train"] | None = None) -> list[Group]:
    """Our groups in the order of their settings, then Dopamine's."""
    found = pooling.of([run for run in runs if not run.family])
    ours = sorted((_pool(settings, members) for settings, members in found), key=_order)
    theirs = pooling.by(filter(lambda run: run.family, runs), lambda run: str(run.family))
    names = _names(ours, beside_dopamine=bool(theirs)) + [
        _Name(name, "") for name in sorted(theirs)
    ]
    pools = ours + [_Pool(theirs[name], {}, None) for name in sorted(theirs)]
    kinds = _kinds([pool.runs for pool in pools], returns)

    def marked(label: str, kind: str) -> str:
        return f"{label} [{kind.removesuffix('_return')}]" if len(set(kinds)) > 1 else label

    groups = []
    for pool, name, kind in zip(pools, names, kinds, strict=True):
        counted, repeats = pooling.without_repeats(pool.runs)
        alpha = float(from_text(pool.settings[ALPHA])) if pool.settings else None
        label, series = (marked(text, kind) for text in name)
        groups.append(
            Group(label, counted, kind, repeats, pool.settings, alpha, series, pool.preset)
        )
    return groups


def _pool(settings: Bindings, runs: list[LoggedRun]) -> _Pool:
    """The presets that the runs recorded come first, so that a new preset never takes their label."""
    recorded = presets.nearest(settings, among={str(run.preset) for run in runs})
    return _Pool(runs, settings, recorded or presets.nearest(settings))


def _title(preset: Preset | None) -> str:
    return preset.title if preset else _CUSTOM


def _order(pool: _Pool) -> tuple[object, ...]:
    """By agent, mode, penalty and the number of parts beyond its preset's, and then by the other settings."""
    settings = pool.settings
    agent = presets.NAMES.index(pool.preset.name) if pool.preset else len(presets.NAMES)
    regularizer = settings.get(_REGULARIZER, "")
    # No penalty comes first, and then the paper's.
    is_other = regularizer != "" and from_text(regularizer) != Reference("LogSumExp")
    penalty = (is_other, regularizer, _numbers_first(settings[ALPHA]))
    # The plain agent comes before one with LayerNorm, say, since the first group may be the baseline.
    own = settings.keys() - (pool.preset.agreements(settings) if pool.preset else set())
    other_parts = len(references_in([from_text(settings[name]) for name in own]))
    rest = [(name, _numbers_first(text)) for name, text in settings.items()]
    return agent, settings[MODE], penalty, other_parts, rest


def _numbers_first(text: str) -> tuple[float, str]:
    value = from_text(text)
    return (value, "") if type(value) in (int, float) else (math.inf, text)


def _varied(pools: list[_Pool], told: dict[Preset | None, set[str]]) -> set[str]:
    """The settings that differ between the groups that have them.

    What a preset's name tells counts only if some group departs from it, or every group beside a preset
    that binds many settings would spell those out.
    """
    departed = {name for pool in pools for name in pool.departures}
    texts: dict[str, set[str]] = {}
    for pool in pools:
        for name in pool.settings.keys() - (told[pool.preset] - departed):
            texts.setdefault(name, set()).add(pool.settings[name])
    return {name for name, seen in texts.items() if len(seen) > 1}


def _told_by_agent(pools: list[_Pool]) -> dict[Preset | None, set[str]]:
    """For each preset, the settings that its name tells: those that none of its groups departs from."""
    told = {pool.preset: set(pool.preset.values if pool.preset else ()) for pool in pools}
    for pool in pools:
        told[pool.preset] -= pool.departures.keys()
    return told


def _names(pools: list[_Pool], *, beside_dopamine: bool) -> list[_Name]:
    if not pools:
        return []
    told = _told_by_agent(pools)
    varied = _varied(pools, told)
    if beside_dopamine and any(pool.settings[MODE] == "offline" for pool in pools):
        varied.add(MODE)
    last_parts = Counter(
        name.rpartition(".")[2] for name in varied - set.intersection(*told.values())
    )
    # The scale goes without saying for a regularizer that has the default in every group.
    scaled = {
        pool.settings.get(_REGULARIZER)
        for pool in pools
        if from_text(pool.settings.get(_SCALE, "1.0")) != 1
    }

    def words(name: str, text: str) -> str:
        if name == MODE:
            return text
        if name == _REGULARIZER:
            return _in_words(text)
        if name == ALPHA and _REGULARIZER in varied and from_text(text) == 0:
            return "no penalty"
        short = name.rpartition(".")[2]
        is_clear = last_parts[short] == 1 and not name.startswith(("Probe.", "Evaluation.epsilon"))
        shown = short.replace("_", " ") if is_clear else name
        return f"{shown} = {_in_words(text)}"

    names = []
    for pool in pools:
        to_spell = (varied & pool.settings.keys()) - told[pool.preset]
        if pool.settings.get(_REGULARIZER) not in scaled:
            to_spell.discard(_SCALE)
        first = [name for name in (MODE, _REGULARIZER, ALPHA) if name in to_spell]
        in_order = first + sorted(to_spell.difference(first))
        spelled = {name: words(name, pool.settings[name]) for name in in_order}
        agent = _title(pool.preset)
        if pool.departures.keys() - to_spell:
            agent += " (modified)"
        label = list(spelled.values())
        if beside_dopamine or len(told) > 1 or not spelled:
            label.insert(0, agent)
        series = [agent, *(text for name, text in spelled.items() if name != ALPHA)]
        names.append(_Name(", ".join(label), ", ".join(series)))
    # A setting that a user's own part gained between runs can leave two groups with one name.
    repeats = Counter(name.label for name in names)
    return [
        name._replace(label=f"{name.label} #{number}") if repeats[name.label] > 1 else name
        for number, name in enumerate(names, 1)
    ]


def _in_words(text: str) -> str:
    """
    >>> [_in_words(text) for text in ("0.0", "1e-05", "'huber'", "@Adam()", "(1.0, 2.0)")]
    ['0', '1e-05', 'huber', 'Adam', '(1.0, 2.0)']
    """
    value = from_text(text)
    if isinstance(value, Reference):
        return value.name
    if isinstance(value, float):
        return text.removesuffix(".0")
    if isinstance(value, str) and value:
        # From the text, whose escapes keep a label on one line.
        return text.removeprefix("'").removesuffix("'")
    return text


def _kinds(groups: list[list[LoggedRun]], returns: str | None) -> list[str]:
    """One kind of return for all groups if there is one that all have, and else each group's own."""

    def shared(runs: list[LoggedRun]) -> str | None:
        scored = [run for run in runs if RETURNS.keys() & run.curves.keys()]
        return next((kind for kind in RETURNS if all(kind in run.curves for run in scored)), None)

    everyone = [run for runs in groups for run in runs]
    if returns:
        kind = f"{returns}_return"
        require(
            any(kind in run.curves for run in everyone),
            f"No run has logged any {RETURNS[kind]}. Drop --returns.",
        )
        return [kind] * len(groups)
    return [shared(everyone) or shared(runs) or "eval_return" for runs in groups]
