"""What makes two runs the same. Resuming, sweeps and the report all ask here, so they cannot disagree.

Name a new setting in `FREE` if it does not change what is learned.
"""

import importlib.metadata
import itertools
import platform
import time
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from coherl import __version__
from coherl.gin_text.syntax import from_text, references_in

Bindings = dict[str, str]  # every setting in force: its gin name, and its value as gin text
Checksums = dict[str, str]  # of the user's code, by the name of a module or a part

ALIGN_REWARDS, MEASURES = "Offline.align_rewards", "Probe.measures"
DATA_PATHS = ("Offline.data", "Probe.data")
EVALUATION = (
    "Evaluation.steps",
    "Evaluation.episodes",
    "Evaluation.epsilon",
    "Evaluation.max_envs",
)

# These do not change what is learned. Of the data, the ROM and the layout, checksums and shapes are compared.
FREE = frozenset({
    "Run.iterations", "Run.keep_checkpoints", "Run.keep_weights_every", "Run.keep_final_replay", "Run.require_gpu",
    "Run.wandb", "Probe.layers", "Online.compress_replay", MEASURES,
    "Offline.placement", "Offline.device_bytes", "Offline.dispatch_updates",
    "Run.allow_missing_shards", "Run.prefer_first_run", "Offline.undecided_rewards",
    "Environment.rom", "Environment.layout", *DATA_PATHS, *EVALUATION,
})  # fmt: skip

# The runs of one group in a report may also differ in these. It compares their data, ROMs and specs by content.
_POOLED = frozenset({
    "Run.seed", "Environment.game", "Environment.env_spec", "Online.log_experience",
})  # fmt: skip
_NOT_POOLED = frozenset({"Evaluation.epsilon"})  # it is free, but changes what a return means
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy", "scipy", "ale-py", "gymnasium")

Start = dict[str, Any]  # one entry of "attempts" in run.json


def is_sound(recorded: object) -> bool:
    """Whether what a file holds has the form of `Bindings`."""
    return isinstance(recorded, dict) and all(isinstance(text, str) for text in recorded.values())


def rewritten(config_text: str, bindings: Bindings) -> str:
    """The text of a run's config.gin, with these values."""
    lines = config_text.splitlines()
    names = [line.partition(" = ")[0] for line in lines]
    return "".join(
        f"{name} = {bindings[name]}\n" if name in bindings else f"{line}\n"
        for name, line in zip(names, lines, strict=True)
    )


def user_modules(bindings: Bindings) -> list[str]:
    """The modules that the settings name, for the user's own parts or environment.

    >>> user_modules({"Agent.torso": "@lab.nets.Wide()", "Agent.head": "@Scalar()", "Environment.game": "'toy:A-v0'"})
    ['lab.nets', 'toy']
    """
    modules = {part.rpartition(".")[0] for part in _parts_in(bindings.values())}
    game = from_text(bindings["Environment.game"])
    if isinstance(game, str):
        modules.add(game.rpartition(":")[0])
    return sorted(modules - {""})


def fixed(bindings: Bindings, swept: Collection[str] = ()) -> Bindings:
    """The settings that a run keeps for life. In a sweep, whatever is `swept` tells runs apart too."""
    measures = parts_of_measures(bindings)
    is_free = {name: name in FREE or _part(name) in measures for name in bindings}
    return {name: text for name, text in bindings.items() if not is_free[name] or name in swept}


def parts_of_measures(bindings: Bindings) -> set[str]:
    """The gin names of the parts that only the user's measures use. Training never reads them."""
    found: set[str] = set()
    unseen = _parts_in([bindings.get(MEASURES, "()")])
    while unseen:
        found |= unseen
        unseen = _parts_in(text for name, text in bindings.items() if _part(name) in found) - found
    others = (text for n, text in bindings.items() if n != MEASURES and _part(n) not in found)
    return found and found - _parts_in(others)


def differences(before: Bindings, now: Bindings) -> dict[str, str]:
    """Each setting that differs, with words for how.

    >>> differences({"Run.seed": "0", "Run.alpha": "0.0"}, {"Run.seed": "0", "Run.alpha": "0.1"})
    {'Run.alpha': 'was 0.0, is now 0.1'}
    """
    return {
        name: f"was {before.get(name, 'unset')}, is now {now.get(name, 'unset')}"
        for name in sorted(before | now)
        if before.get(name) != now.get(name)
    }


def in_words(changes: dict[str, str]) -> str:
    return "; ".join(f"{name} {how}" for name, how in changes.items())


def of_group(bindings: Bindings, *, is_offline: bool) -> Bindings:
    """The settings that runs must share for a report to pool them."""
    ignored = (FREE | _POOLED) - _NOT_POOLED
    unused_parts = {"Online" if is_offline else "Offline"}
    if from_text(bindings["Run.alpha"]) == 0:  # the penalty is off, whatever its form
        idle = {"Agent.regularizer", "Agent.penalty_scale", "Agent.alpha_schedule"}
        ignored |= idle
        others = {name: text for name, text in bindings.items() if name not in idle}
        unused_parts |= _parts_in(bindings.get(name, "None") for name in idle)
        unused_parts -= _parts_in(others.values())
    unused_parts |= parts_of_measures(bindings)
    return {
        name: text
        for name, text in bindings.items()
        if name not in ignored and _part(name) not in unused_parts
    }


def unprobed(bindings: Bindings) -> Bindings:
    """Without the probe's settings, which change what d_eff means but nothing that is learned."""
    return {name: text for name, text in bindings.items() if _part(name) != "Probe"}


def ancestors(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The records of a run's parent, of that run's parent and so on, as far as they are runs of ours."""
    while (record := record.get("parent") or {}).get("settings"):
        yield record


def for_pooling(record: dict[str, Any]) -> Bindings:
    """A run's settings, with words for the kind of its parent in place of the parent's path.

    So runs that start from the seeds of one group form one group themselves.
    """
    settings, parent = record["settings"], record.get("parent")
    if not (parent and parent.get("settings")):
        return settings
    shared = unprobed(of_group(for_pooling(parent), is_offline=parent["mode"] == "offline"))
    digest = zlib.crc32(repr(sorted(shared.items())).encode())
    kind = f"{parent['mode']} run {digest:08x} at iteration {parent['iteration']}"
    if parent["game"] != record["game"]:
        kind += f" on {parent['game']}"
    return settings | {"Run.init_from": repr(kind)}


def changed_code(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The modules and parts that differ between the "code" of two records."""
    old, new = _checksums(before), _checksums(now)
    return sorted(name for name in old.keys() & new.keys() if old[name] != new[name])


def code_for_pooling(record: dict[str, Any]) -> Checksums:
    """Of the code that bears on the run's results, or on its parent's."""
    shared = of_group(record["settings"], is_offline=record["mode"] == "offline")
    code, in_use = record["code"], _parts_in(shared.values())
    parts = {name: each for name, each in code["parts"].items() if name in in_use}
    parent = record.get("parent") or {}
    inherited = code_for_pooling(parent) if parent.get("code") else {}
    return _checksums(code | {"parts": parts}) | {f"parent.{n}": c for n, c in inherited.items()}


def versions_of_code(runs: list[Checksums]) -> list[Bindings]:
    """For each run, a setting for each module or part of which the runs have more than one version.

    >>> versions_of_code([{"mine": "a1", "helper": "c3"}, {"mine": "b2", "helper": "c3"}, {}])
    [{'mine.code': "'a1'"}, {'mine.code': "'b2'"}, {}]
    """
    versions = Counter(name for name, _ in {item for run in runs for item in run.items()})
    return [{f"{n}.code": repr(c[:10]) for n, c in run.items() if versions[n] > 1} for run in runs]


def _checksums(code: dict[str, Any]) -> Checksums:
    owners = [*code["parts"].values(), *code["environment"].values()]
    return {name: checksum for each in owners for name, checksum in each.items()}


def _parts_in(texts: Iterable[str]) -> set[str]:
    """The gin names of the parts that these values refer to."""
    return {reference.name for text in texts for reference in references_in(from_text(text))}


def _part(name: str) -> str:
    return name.rpartition(".")[0]


def new_start(
    first_iteration: int,
    device: dict[str, Any],
    checksums: Checksums,
    folders: dict[str, str],
    changes: dict[str, str],
) -> Start:
    """`checksums` and `folders` are of the user's modules, and `changes` the settings changed since the last start."""
    versions = {package: importlib.metadata.version(package) for package in _PACKAGES}
    return {
        "unix_time": time.time(),
        "first_iteration": first_iteration,
        "versions": {"coherl": __version__, "python": platform.python_version(), **versions},
        "device": device,
        "module_sha256": checksums,
        "module_folders": folders,
        "changed_settings": changes,
    }


def changes_between(before: Start, now: Start) -> Iterator[str]:
    """What makes the iterations from `now` on unlike those before."""
    if versions := differences(before["versions"], now["versions"]):
        yield f"package versions have changed ({in_words(versions)})"
    if before["device"].get("kind") not in (None, now["device"]["kind"]):
        yield f"the device has changed (it was {before['device']['kind']}, and is now {now['device']['kind']})"
    if scoring := _changed_evaluation(now):
        yield f"evaluation has changed ({in_words(scoring)})"


def changes_in_mid_run(record: dict[str, Any]) -> Iterator[str]:
    """Those that a reader of the run's curves must know of."""
    for before, now in itertools.pairwise(record["attempts"]):
        old, new = before["module_sha256"], now["module_sha256"]
        if edited := sorted(name for name in old.keys() & new.keys() if old[name] != new[name]):
            yield f"{', '.join(edited)} edited before iteration {now['first_iteration']}"
        if scoring := _changed_evaluation(now):
            yield f"{', '.join(scoring)} changed at iteration {now['first_iteration']}"


def _changed_evaluation(start: Start) -> dict[str, str]:
    changes = start["changed_settings"]
    # One that is not free by its name is a measure's own.
    return {n: how for n, how in changes.items() if n in EVALUATION or n not in FREE}
