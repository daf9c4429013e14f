"""Runs with the same settings form a group, which is named by what sets it apart."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np

from coherl.errors import require
from coherl.report.run import RETURNS, LoggedRun
from coherl.runs import sameness
from coherl.runs.sameness import Bindings

_ADAM = {"Agent.optimizer": "@Adam()", "Adam.learning_rate": "6.25e-05", "Adam.eps": "0.00015"}
_DQN = {
    "Agent.head": "@Scalar()",
    "Agent.initializer": "'glorot'",
    "Agent.n_step": "1",
    "Online.prioritized": "False",
}
_IQN = _ADAM | {
    "Agent.head": "@Quantile()", "Agent.initializer": "'fan_in'", "Agent.n_step": "3", "Online.prioritized": "False",
    "Adam.learning_rate": "5e-05", "Adam.eps": "0.0003125", "Quantile.munchausen": "None",
    "Quantile.online_samples": "64", "Quantile.target_samples": "64", "Quantile.policy_samples": "32",
    "Quantile.cosines": "64", "Quantile.kappa": "1.0",
}  # fmt: skip
# What the preset gin files bind. Loading those would import JAX, so a test holds this table to them.
PRESETS: dict[str, Bindings] = {
    "DQN": _DQN | {
        "Scalar.loss": "'huber'", "Agent.optimizer": "@RMSProp()", "RMSProp.learning_rate": "0.00025",
        "RMSProp.eps": "1e-05", "RMSProp.decay": "0.95", "RMSProp.centered": "True",
    },
    "DQN (Adam)": _DQN | _ADAM | {"Scalar.loss": "'mse'"},
    "Rainbow": _ADAM | {
        "Agent.head": "@Categorical()", "Agent.initializer": "'fan_in'", "Agent.n_step": "3",
        "Categorical.atoms": "51", "Categorical.v_min": "-10.0", "Categorical.v_max": "10.0",
        "Online.prioritized": "True",
    },
    "IQN": _IQN,
    "M-IQN": _IQN | {
        "Quantile.munchausen": "@Munchausen()", "Agent.n_step": "1", "Munchausen.temperature": "0.03",
        "Munchausen.bonus_scale": "0.9", "Munchausen.min_log_policy": "-1.0",
    },
}  # fmt: skip

ALPHA, _MODE, _REGULARIZER, _SCALE = "Run.alpha", "mode", "Agent.regularizer", "Agent.penalty_scale"


@dataclass(frozen=True, eq=False)
class Group:
    label: str
    runs: list[LoggedRun]
    returns: str  # the logged metric that is its return: a key of RETURNS
    settings: Bindings  # those that bear on results; none for Dopamine's runs
    alpha: float | None = None
    series: str = ""  # the label without alpha, shared by the groups of one sweep over alpha

    @property
    def games(self) -> np.ndarray:
        return np.array([run.game for run in self.runs])

    @property
    def iterations(self) -> int:
        return max(run.iterations for run in self.runs)

    def is_baseline_of(self, other: "Group") -> bool:
        """Whether this is `other` without its penalty."""
        is_alike = (
            self.settings | {ALPHA: other.settings.get(ALPHA)}
        ).items() <= other.settings.items()
        return self.alpha == 0 and bool(other.alpha) and self.returns == other.returns and is_alike

    def curves(self, metric: str) -> np.ndarray:
        """[runs, iterations] of a logged metric, or of "return"."""
        table = np.full((len(self.runs), self.iterations), np.nan)
        for row, run in zip(table, self.runs, strict=True):
            curve = run.curves.get(self.returns if metric == "return" else metric, ())
            row[: len(curve)] = curve
        return table


def form(runs: list[LoggedRun], returns: Literal["eval", "train"] | None = None) -> list[Group]:
    """Our groups in the order of their settings, then Dopamine's."""
    members: dict[tuple[tuple[str, str], ...] | str, list[LoggedRun]] = {}
    for run in runs:
        members.setdefault(run.family or tuple(sorted(_effective(run).items())), []).append(run)
    ours = sorted(
        (key for key in members if isinstance(key, tuple)), key=lambda key: _order(dict(key))
    )
    theirs = sorted(key for key in members if isinstance(key, str))
    settings = [dict(key) for key in ours]
    names = _names(settings, beside_dopamine=bool(theirs))
    kinds = _kinds([members[key] for key in ours] + [members[family] for family in theirs], returns)
    marks = [f" [{kind.removesuffix('_return')}]" * (len(set(kinds)) > 1) for kind in kinds]

    groups = [
        Group(label + mark, members[key], kind, own, float(own[ALPHA]), series + mark)
        for key, own, (label, series), kind, mark in zip(
            ours, settings, names, kinds, marks, strict=False
        )
    ]
    others = zip(theirs, kinds[len(ours) :], marks[len(ours) :], strict=True)
    return groups + [
        Group(family + mark, members[family], kind, {}) for family, kind, mark in others
    ]


def preset(settings: Bindings) -> tuple[str | None, Bindings]:
    """The nearest preset with the same head, and the settings that depart from it."""
    structure = ("Agent.head", "Quantile.munchausen")
    departures = {
        agent: {
            name: settings[name]
            for name, value in bound.items()
            if settings.get(name, value) != value
        }
        for agent, bound in PRESETS.items()
        if all(settings.get(name) == bound.get(name) for name in structure)
    }
    if not departures:
        return None, {}
    agent = min(
        departures,
        key=lambda agent: ("Agent.optimizer" in departures[agent], len(departures[agent])),
    )
    return agent, departures[agent]


def _effective(run: LoggedRun) -> Bindings:
    return {_MODE: run.mode} | sameness.of_group(run.settings, is_offline=run.mode == "offline")


def _order(settings: Bindings) -> tuple[object, ...]:
    def natural(text: str) -> tuple[float, str]:
        return (
            (float(text), "")
            if re.fullmatch(r"-?\d+(\.\d+)?(e[-+]?\d+)?", text)
            else (np.inf, text)
        )

    agent = [*PRESETS, None].index(preset(settings)[0])
    regularizer = settings.get(_REGULARIZER, "")
    # None, the paper's, ...
    penalty = (regularizer not in ("", "@LogSumExp()"), regularizer, natural(settings[ALPHA]))
    return (
        agent,
        settings[_MODE],
        penalty,
        [(name, natural(text)) for name, text in settings.items()],
    )


def _names(groups: list[Bindings], *, beside_dopamine: bool) -> list[tuple[str, str]]:
    """Each group's label, and the same without alpha."""
    presets = [preset(settings) for settings in groups]
    agents = [agent for agent, _ in presets]
    varied = {
        name
        for own in groups
        for name in own
        if len({other.get(name, own[name]) for other in groups}) > 1
    }
    if beside_dopamine and any(settings[_MODE] == "offline" for settings in groups):
        varied.add(_MODE)
    # What the agent's name already tells need not be spelled out.
    told = {agent: set(PRESETS.get(agent or "", ())) for agent in agents}
    for agent, departures in presets:
        told[agent] -= departures.keys()
    last_parts = Counter(
        name.rpartition(".")[2] for name in varied - set.intersection(*told.values() or [set()])
    )

    def words(name: str, text: str) -> str:
        if name == _REGULARIZER:
            return _in_words(text)
        if name == ALPHA and _REGULARIZER in varied and float(text) == 0:
            return "no penalty"
        short = name.rpartition(".")[2]
        is_clear = last_parts[short] == 1 and (short != "epsilon" or name.startswith("Online."))
        return (
            text
            if name == _MODE
            else f"{short.replace('_', ' ') if is_clear else name} = {_in_words(text)}"
        )

    # The scale goes without saying for a regularizer that has the default in every group.
    scaled = {
        settings.get(_REGULARIZER) for settings in groups if settings.get(_SCALE, "1.0") != "1.0"
    }
    names = []
    for settings, (agent, departures) in zip(groups, presets, strict=True):
        unsaid = told[agent] | (set() if settings.get(_REGULARIZER) in scaled else {_SCALE})
        spelled = sorted(
            (varied & settings.keys()) - unsaid,
            key=lambda name: (name != _MODE, name != _REGULARIZER, name != ALPHA, name),
        )
        head = (agent or "custom agent") + " (modified)" * bool(departures.keys() - spelled)
        is_named = beside_dopamine or len(set(agents)) > 1 or not spelled
        label = [head] * is_named + [words(name, settings[name]) for name in spelled]
        series = [head] + [words(name, settings[name]) for name in spelled if name != ALPHA]
        names.append((", ".join(label), ", ".join(series)))
    # A setting that a user's own part gained between runs can leave two groups with one name.
    repeats = Counter(label for label, _ in names)
    return [
        (f"{label} #{n}" if repeats[label] > 1 else label, series)
        for n, (label, series) in enumerate(names, 1)
    ]


def _in_words(text: str) -> str:
    """
    >>> [_in_words(text) for text in ("0.0", "1e-05", "'huber'", "@Adam()", "(1.0, 2.0)")]
    ['0', '1e-05', 'huber', 'Adam', '(1.0, 2.0)']
    """
    match = re.fullmatch(r"(-?\d+)\.0|'(.+)'|@(.+)\(\)", text)
    return match[match.lastindex or 0] if match else text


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
