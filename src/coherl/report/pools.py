"""Which runs are seeds of one experiment. An interval over any others would be a wrong number."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from coherl import games
from coherl.report import paths
from coherl.report.run import LoggedRun
from coherl.runs import identity
from coherl.runs.identity import Bindings

MODE = "mode"  # "online" or "offline", which is kept among a pool's settings

_Key = TypeVar("_Key", bound=Hashable)
Pool = list[LoggedRun]


def of(runs: list[LoggedRun]) -> list[tuple[Bindings, Pool]]:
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
