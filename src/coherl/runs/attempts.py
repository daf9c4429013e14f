"""What each start of a run ran on and with. run.json keeps them all, and a resumed run says what has changed."""

import hashlib
import importlib.metadata
import itertools
import platform
import sys
import sysconfig
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from coherl import __version__
from coherl.runs import identity

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy", "scipy", "ale-py", "gymnasium")

Start = dict[str, Any]  # one entry of "attempts" in run.json


def begin(
    first_iteration: int, device: dict[str, Any], modules: list[str], changes: dict[str, str]
) -> Start:
    """`modules` are the user's that the settings name, and `changes` the settings that differ from the last start's."""
    versions = {package: importlib.metadata.version(package) for package in _PACKAGES}
    files = dict(_sources(modules))
    return {
        "unix_time": time.time(),
        "first_iteration": first_iteration,
        "versions": {"coherl": __version__, "python": platform.python_version(), **versions},
        "device": device,
        "module_sha256": {
            name: hashlib.sha256(file.read_bytes()).hexdigest() for name, file in files.items()
        },
        "module_folders": {
            name: str(_home(name, files[name])) for name in modules if name in files
        },
        "changed_settings": changes,
    }


def notices(before: Start, now: Start) -> Iterator[str]:
    """What makes the iterations from `now` on unlike those before."""
    if versions := identity.differences(before["versions"], now["versions"]):
        yield f"package versions have changed ({identity.in_words(versions)})"
    if before["device"].get("kind") not in (None, now["device"]["kind"]):
        yield f"the device has changed (it was {before['device']['kind']}, and is now {now['device']['kind']})"
    if edited := _edited_modules(before, now):
        yield f"your code has changed (in {', '.join(edited)})"
    if scoring := _changed_evaluation(now):
        yield f"evaluation has changed ({identity.in_words(scoring)})"


def changes_in_mid_run(record: dict[str, Any]) -> Iterator[str]:
    """Those that a reader of the run's curves must know of."""
    for before, now in itertools.pairwise(record["attempts"]):
        if edited := _edited_modules(before, now):
            yield f"{', '.join(edited)} edited before iteration {now['first_iteration']}"
        if scoring := _changed_evaluation(now):
            yield f"{', '.join(scoring)} changed at iteration {now['first_iteration']}"


def _edited_modules(before: Start, now: Start) -> list[str]:
    old, new = before.get("module_sha256", {}), now.get("module_sha256", {})
    return sorted(name for name in old.keys() & new.keys() if old[name] != new[name])


def _changed_evaluation(start: Start) -> dict[str, str]:
    return {
        name: how
        for name, how in start.get("changed_settings", {}).items()
        if name in identity.EVALUATION
    }


def _sources(modules: list[str]) -> Iterator[tuple[str, Path]]:
    """The files of these modules' packages, and of whatever was imported from beside them."""
    loaded = {
        name: Path(path) for name, module in list(sys.modules.items()) if (path := _file_of(module))
    }
    packages = {name.partition(".")[0] for name in modules} & loaded.keys()
    homes = {name: _home(name, file) for name, file in loaded.items() if "." not in name}
    installed = {Path(sysconfig.get_path(kind)) for kind in ("purelib", "platlib", "stdlib")}
    own_homes = {homes[package] for package in packages} - installed
    packages |= {name for name, home in homes.items() if home in own_homes} - {
        "__main__",
        "__mp_main__",
        "coherl",
    }
    for name, file in sorted(loaded.items()):
        if (name.partition(".")[0] in packages or name in modules) and file.is_file():
            yield name, file


def _file_of(module: object) -> str | None:
    # Not by attribute, which would wake a lazy module.
    return getattr(module, "__dict__", {}).get("__file__")


def _home(module: str, file: Path) -> Path:
    """The folder on `sys.path` that a module was found in."""
    depth = module.count(".") + (file.stem == "__init__")
    return file.absolute().parents[depth]
