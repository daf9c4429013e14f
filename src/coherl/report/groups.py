"""Runs that are seeds of one experiment form a group, which is named by what sets it apart.

An interval over any other runs would be a wrong number.
"""

import functools
import itertools
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import numpy as np

from coherl import games
from coherl.errors import UserError, listed, require
from coherl.gin_text import presets
from coherl.gin_text.presets import Preset
from coherl.gin_text.syntax import Reference, from_text, references_in
from coherl.report import paths
from coherl.report.run import RETURNS, LoggedRun
from coherl.runs import identity
from coherl.runs.identity import Bindings

ALPHA = "Run.alpha"
_REGULARIZER = "Agent.regularizer"
_SCALE = "Agent.penalty_scale"
MODE = "mode"  # "online" or "offline", which is kept among a pool's settings

_Key = TypeVar("_Key", bound=Hashable)
Pool = list[LoggedRun]


@dataclass(frozen=True, eq=False)
class Group:
    runs: list[LoggedRun]
    repeats: list[LoggedRun]  # left out, since each has the seed of one of `runs`
    settings: Bindings  # those that bear on results; none for Dopamine's runs
    preset: Preset | None = None  # the nearest
    label: str = ""
    series: str = ""  # the label without alpha, shared by the groups of one sweep over alpha
    own_label: str = ""  # the report's own, if the user has named the group
    kind: str = "eval"  # of its returns, or "train"

    @property
    def agent(self) -> str:
        return self.preset.title if self.preset else "custom agent"

    @functools.cached_property
    def alpha(self) -> float | None:
        return float(from_text(self.settings[ALPHA])) if self.settings else None

    @property
    def departures(self) -> Bindings:
        return self.preset.departures(self.settings) if self.preset else {}

    @property
    def age(self) -> int:
        """Its agent's place among the presets, which begin with DQN."""
        return presets.NAMES.index(self.preset.name) if self.preset else len(presets.NAMES)

    @property
    def added_parts(self) -> int:
        """How many of its parts are not its preset's, as LayerNorm is not DQN's."""
        own = self.settings.keys() - (self.preset.agreements(self.settings) if self.preset else ())
        return len(references_in([from_text(self.settings[name]) for name in own]))

    @property
    def returns(self) -> str:
        """The logged metric that is its return: a key of RETURNS."""
        return f"{self.kind}_return"

    @functools.cached_property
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


def form(
    runs: list[LoggedRun],
    returns: Literal["eval", "train"] | None = None,
    chosen: Sequence[tuple[str, str]] = (),
) -> list[Group]:
    """Our groups in the order of their settings, then Dopamine's. Or those `chosen`, as (label, name)."""
    ours = []
    for settings, pool in _pools([run for run in runs if not run.family]):
        # The presets that the runs recorded come first, so that a new preset never takes their label.
        recorded = presets.nearest(settings, among={str(run.preset) for run in pool})
        preset = recorded or presets.nearest(settings)
        ours.append(Group(*without_repeats(pool), settings, preset))
    theirs = by((run for run in runs if run.family), lambda run: str(run.family))
    groups = _named(sorted(ours, key=_order), beside_dopamine=bool(theirs)) if ours else []
    for name in sorted(theirs):
        groups.append(Group(*without_repeats(theirs[name]), {}, label=name))
    if chosen:
        groups = _chosen(groups, chosen)
        runs = [run for group in groups for run in group.runs]

    if returns and not any(f"{returns}_return" in run.curves for run in runs):
        raise UserError(f"No run has logged any {RETURNS[f'{returns}_return']}. Drop --returns.")
    # One kind of return for all groups if there is one that all have, and else each group's own.
    common = returns or _shared_kind(runs)
    groups = [replace(g, kind=common or _shared_kind(g.runs) or "eval") for g in groups]
    if len({group.kind for group in groups}) == 1:
        return groups
    return [
        replace(g, label=f"{g.label} [{g.kind}]", series=f"{g.series} [{g.kind}]") for g in groups
    ]


def labelled(groups: list[Group], label: str) -> Group:
    """By the user's name for it, or else by the report's. Spaces and a closing [eval] or [train] do not count."""
    for own in ([g.label for g in groups], [g.own_label for g in groups]):
        for same in (str, _bare):
            if same(label) and (same(label) in (texts := list(map(same, own)))):
                return groups[texts.index(same(label))]
    labels = listed((repr(group.label) for group in groups), most=40)
    raise UserError(f"No group is labelled {label!r}. The groups are {labels}.")


def _bare(label: str) -> str:
    return re.sub(r"\s|\[(eval|train)\]$", "", label)


def _chosen(groups: list[Group], chosen: Sequence[tuple[str, str]]) -> list[Group]:
    found = [labelled(groups, label) for label, _ in chosen]
    named: list[Group] = []
    for group, (label, name) in zip(found, chosen, strict=True):
        require(found.count(group) == 1, f"The group {group.label!r} is chosen twice.")
        name = group.label if name == label else name
        # `--group A B` may have been meant to choose both.
        is_free = all(_bare(other.label) != _bare(name) for other in groups if other is not group)
        require(
            is_free or name == group.label,
            f"{name!r} is another group's label. Choose each by itself.",
        )
        require(name.strip() and name.isprintable(), f"{name!r} cannot name a group.")
        require(name not in [g.label for g in named], f"Two groups are named {name!r}.")
        named.append(replace(group, label=name, own_label=group.label))
    return named


def _shared_kind(runs: list[LoggedRun]) -> str | None:
    scored = [run.curves for run in runs if RETURNS.keys() & run.curves.keys()]
    return next((k for k in ("eval", "train") if all(f"{k}_return" in c for c in scored)), None)


def _order(group: Group) -> tuple[object, ...]:
    """By agent, mode, penalty and the number of parts beyond its preset's, and then by the other settings."""
    settings = group.settings
    regularizer = settings.get(_REGULARIZER, "")
    # No penalty comes first, and then the paper's.
    is_other = regularizer != "" and from_text(regularizer) != Reference("LogSumExp")
    penalty = (is_other, regularizer, _numbers_first(settings[ALPHA]))
    rest = [(name, _numbers_first(text)) for name, text in settings.items()]
    return group.age, settings[MODE], penalty, group.added_parts, rest


def _numbers_first(text: str) -> tuple[float, str]:
    value = from_text(text)
    return (value, "") if type(value) in (int, float) else (math.inf, text)


def _named(groups: list[Group], *, beside_dopamine: bool) -> list[Group]:
    # For each preset, the settings that its name tells: those that none of its groups departs from.
    told = {group.preset: set(group.preset.values if group.preset else ()) for group in groups}
    for group in groups:
        told[group.preset] -= group.departures.keys()
    # Those count as varied only if some group departs from them, or every group beside a preset that binds
    # many settings would spell them out.
    departed = {name for group in groups for name in group.departures}
    bindings = {
        (name, group.settings[name])
        for group in groups
        for name in group.settings.keys() - (told[group.preset] - departed)
    }
    varied = {name for name, texts in Counter(name for name, _ in bindings).items() if texts > 1}
    if beside_dopamine and any(group.settings[MODE] == "offline" for group in groups):
        varied.add(MODE)
    last_parts = Counter(
        name.rpartition(".")[2] for name in varied - set.intersection(*told.values())
    )
    # The scale goes without saying for a regularizer that has the default in every group.
    scaled = {
        group.settings.get(_REGULARIZER)
        for group in groups
        if from_text(group.settings.get(_SCALE, "1.0")) != 1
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
        return f"{shown} unset" if _is_unset(text) else f"{shown} = {_in_words(text)}"

    named = []
    for group in groups:
        to_spell = (varied & group.settings.keys()) - told[group.preset]
        if group.settings.get(_REGULARIZER) not in scaled:
            to_spell.discard(_SCALE)
        # A part that a group lacks goes without saying, unless its preset has it.
        to_spell -= {n for n in to_spell if _is_unset(group.settings[n])} - group.departures.keys()
        first = [name for name in (MODE, _REGULARIZER, ALPHA) if name in to_spell]
        in_order = first + sorted(to_spell.difference(first))
        spelled = {name: words(name, group.settings[name]) for name in in_order}
        agent = group.agent
        if group.departures.keys() - to_spell:
            agent += " (modified)"
        label = list(spelled.values())
        if beside_dopamine or len(told) > 1 or not spelled:
            label.insert(0, agent)
        series = [agent, *(text for name, text in spelled.items() if name != ALPHA)]
        named.append(replace(group, label=", ".join(label), series=", ".join(series)))
    # A setting that a user's own part gained between runs can leave two groups with one name.
    counts = Counter(group.label for group in named)
    return [
        replace(group, label=f"{group.label} #{number}") if counts[group.label] > 1 else group
        for number, group in enumerate(named, 1)
    ]


def _is_unset(text: str) -> bool:
    return from_text(text) in (None, ())


def _in_words(text: str) -> str:
    """
    >>> [_in_words(text) for text in ("0.0", "1e-05", "'huber'", "@Adam()", "(1.0, 2.0)")]
    ['0', '1e-05', 'huber', 'Adam', '(1.0, 2.0)']
    >>> _in_words("((@mine.Predict(), 0.5), (@CQL(), 1.0))")
    'mine.Predict * 0.5 + CQL * 1'
    """
    value = from_text(text)
    if references_in(value):
        return _parts_in_words(value, " + ")
    if isinstance(value, float):
        return text.removesuffix(".0")
    if isinstance(value, str) and value:
        # From the text, whose escapes keep a label on one line.
        return text.removeprefix("'").removesuffix("'")
    return text


def _parts_in_words(value: Any, joint: str) -> str:
    if isinstance(value, tuple | list):
        return joint.join(_parts_in_words(item, " * ") for item in value)
    return value.name if isinstance(value, Reference) else _in_words(repr(value))


def _pools(runs: list[LoggedRun]) -> list[tuple[Bindings, Pool]]:
    """Each pool, with the settings that bear on its results. Data and ROMs are among them if they part a pool."""
    code = identity.versions_of_code([run.code for run in runs])
    settings = {run: _effective(run) | own for run, own in zip(runs, code, strict=True)}

    def pools() -> list[Pool]:
        return list(by(runs, lambda run: frozenset(settings[run].items())).values())

    # Probing changes nothing that is learned, so runs without a probe join their like, if there is just one.
    for alike in by(runs, lambda run: frozenset(identity.unprobed(settings[run]).items())).values():
        probed = [settings[run] for run in alike if run.settings.get("Probe.states") != "0"]
        if probed and all(each == probed[0] for each in probed):
            settings.update(dict.fromkeys(alike, probed[0]))
    partings = {name: _variants for run in runs for name in run.facts}
    partings |= {name: _dataset_names for run in runs for name in run.datasets}
    for name in partings:  # facts first, since another ROM also gives other probe states
        for run, text in partings[name](pools(), name).items():
            settings[run] = settings[run] | {name: repr(text)}
    return [(dict(sorted(settings[pool[0]].items())), pool) for pool in pools()]


def without_repeats(pool: Pool) -> tuple[Pool, Pool]:
    """The runs that count, and those that only repeat a seed. Of those with one seed, the fullest counts."""
    twins = by(pool, lambda run: (run.game, run.seeds or run.name)).values()
    kept = {max(runs, key=lambda run: (run.iterations, len(run.curves))) for runs in twins}
    return [run for run in pool if run in kept], [run for run in pool if run not in kept]


def by(runs: Iterable[LoggedRun], key: Callable[[LoggedRun], _Key]) -> dict[_Key, Pool]:
    found = defaultdict(list)
    for run in runs:
        found[key(run)].append(run)
    return found


def _effective(run: LoggedRun) -> Bindings:
    settings = {MODE: run.mode} | identity.of_group(run.settings, is_offline=run.mode == "offline")
    if identity.ALIGN_REWARDS in settings:  # it parts runs only where it had an effect
        settings[identity.ALIGN_REWARDS] = str(run.rewards != "unchecked")
    return settings | {"Probe.cutoff": run.cutoff, "Probe.data": repr(run.probed_on)}


def _variants(pools: list[Pool], name: str, /) -> dict[LoggedRun, str]:
    """Numbers each game's values of one of `LoggedRun.facts`, if some pool has two for a game."""
    cells = [runs for pool in pools for runs in by(pool, lambda run: run.game).values()]
    if all(len({run.facts.get(name) for run in runs}) == 1 for runs in cells):
        return {}
    # Number 1 pools with the games that have only one value.
    in_order = sorted(itertools.chain(*pools), key=lambda run: not run.has_datas_rom)
    found: dict[LoggedRun, str] = {}
    for of_game in by(in_order, lambda run: run.game).values():
        for number, runs in enumerate(by(of_game, lambda run: run.facts.get(name)).values(), 1):
            found |= dict.fromkeys(runs, f"#{number}")
    return found


def _dataset_names(pools: list[Pool], setting: str, /) -> dict[LoggedRun, str]:
    """Words for the data of each run, if the datasets are an axis of the experiment."""
    pools = [[run for run in pool if setting in run.datasets] for pool in pools]
    data = {run: run.datasets[setting] for pool in pools for run in pool}
    # Data that has moved keeps one name, and `expert/Pong` has the same as `expert/Boxing`.
    places: dict[str, str] = {}
    for run in sorted(data, key=lambda run: data[run].path):
        places.setdefault(data[run].fingerprint, _without_game(data[run].path, run.game))
    short = paths.tails(places.values())
    names = {run: short[places[data[run].fingerprint]] for run in data}
    by_pool = [{names[run] for run in pool} for pool in pools if pool]
    is_one_each = max(map(len, by_pool)) == 1 and len(set(names.values())) > 1
    # Groups that each trained on their own dataset must not pass for each other's baselines.
    if all(_are_seeds(pool, setting) for pool in pools) and not (
        is_one_each and setting != "Probe.data"
    ):
        return {}

    def family(run: LoggedRun) -> str:  # `expert/*` for `expert/1`, `expert/2` and so on
        return re.sub(r"\d+", "*", names[run])

    def together(runs: Pool) -> dict[LoggedRun, str]:
        for words in ({names[run] for run in runs}, set(map(family, runs))):
            if len(words) == 1:
                return dict.fromkeys(runs, words.pop())
        return dict.fromkeys(runs, "several")

    def apart(runs: Pool) -> dict[LoggedRun, str]:
        for narrower in (family, names.__getitem__):
            if not _are_seeds(runs, setting) and len(parts := by(runs, narrower)) > 1:
                return {run: text for part in parts.values() for run, text in apart(part).items()}
        if _are_seeds(runs, setting):
            return together(runs)
        # One folder has held different data.
        return {run: f"{names[run]} {data[run].fingerprint[:6]}" for run in runs}

    return {run: text for pool in pools for run, text in apart(pool).items()}


def _are_seeds(runs: Pool, setting: str) -> bool:
    """Whether each game has one dataset, or one for each seed, as with DQN-Replay's five runs."""
    for of_game in by(runs, lambda run: run.game).values():
        pairs = {(run.seeds, run.datasets[setting].fingerprint) for run in of_game}
        seeds, fingerprints = map(set, zip(*pairs, strict=True))
        if len(fingerprints) > 1 and not len(pairs) == len(seeds) == len(fingerprints):
            return False
    return True


def _without_game(path: str, game: str) -> str:
    """
    >>> _without_game("/data/pong_expert/Pong/1", "Pong"), _without_game("a/MinAtar/Asterix-v1", "MinAtar/Asterix-v1")
    ('data/expert/1', 'a')
    """
    parts = paths.without_home(path).replace(game, games.ANY).split(os.sep)
    kept = (games.split_off(part)[1].replace(games.ANY, "").strip("_-") for part in parts)
    return os.sep.join(filter(None, kept))
