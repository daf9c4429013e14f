"""What each start of a run ran on and with. run.json keeps them all, and a resumed run says what has changed."""

import importlib.metadata
import itertools
import platform
import time
from collections.abc import Iterator
from typing import Any

from coherl import __version__
from coherl.runs import identity

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy", "scipy", "ale-py", "gymnasium")

Start = dict[str, Any]  # one entry of "attempts" in run.json


def begin(
    first_iteration: int,
    device: dict[str, Any],
    checksums: identity.Checksums,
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


def notices(before: Start, now: Start) -> Iterator[str]:
    """What makes the iterations from `now` on unlike those before."""
    if versions := identity.differences(before["versions"], now["versions"]):
        yield f"package versions have changed ({identity.in_words(versions)})"
    if before["device"].get("kind") not in (None, now["device"]["kind"]):
        yield f"the device has changed (it was {before['device']['kind']}, and is now {now['device']['kind']})"
    if scoring := _changed_evaluation(now):
        yield f"evaluation has changed ({identity.in_words(scoring)})"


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
    return {name: how for name, how in changes.items() if name in identity.EVALUATION}
