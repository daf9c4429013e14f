"""Checkpoints: folders named by iteration, which appear whole or not at all. They hold no pickle."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from coherl import files, progress
from coherl.errors import UserError, require

FORMAT_VERSION = 1
_MANIFEST, _NOTES, _ARRAYS = "checkpoint.json", "notes.json", "state.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose checksums hold."""

    path: Path
    notes: dict[str, Any]

    @property
    def iteration(self) -> int:
        return int(self.path.name)

    def arrays(self, like: dict[str, Any]) -> dict[str, Any]:
        """The stored arrays, on the device, in the tree of `like`, whose leaves give shapes and types."""
        stored = safetensors.numpy.load_file(self.path / _ARRAYS)
        for name, leaf in _by_name(like).items():
            require(
                name in stored and (stored[name].shape, stored[name].dtype) == (leaf.shape, leaf.dtype),
                f"{self.path} does not fit the run's network at {name}. Was config.gin edited?",
            )
        return jax.tree.unflatten(jax.tree.structure(like), [jax.numpy.array(stored[n]) for n in _by_name(like)])


@contextlib.contextmanager
def saving(root: Path, iteration: int, arrays: dict[str, Any], notes: dict[str, Any]) -> Iterator[Path]:
    """Writes a checkpoint. The block may add files to the folder that it is given, and entries to `notes`."""
    path = root / f"{iteration:06d}"
    _remove(path)  # a damaged one, whose iteration has just been run again
    with files.staged_folder(path) as folder:
        yield folder
        tensors = {name: np.asarray(leaf) for name, leaf in _by_name(arrays).items()}
        (folder / _ARRAYS).write_bytes(safetensors.numpy.save(tensors))
        (folder / _NOTES).write_text(json.dumps(notes))
        written = sorted(file for file in folder.rglob("*") if file.is_file())
        checksums = {file.relative_to(folder).as_posix(): files.crc32(file) for file in written}
        files.write_json(folder / _MANIFEST, {"format_version": FORMAT_VERSION, "crc32": checksums})


def kept(root: Path) -> list[Path]:
    """The checkpoints under `root`, oldest first."""
    return sorted((path for path in root.glob("*") if path.name.isdecimal()), key=lambda path: int(path.name))


def read(path: Path, *, arrays_only: bool = False) -> Checkpoint:
    """Opens a checkpoint and checks its files; with `arrays_only`, not the replay."""
    manifest = files.read_versioned(path / _MANIFEST, FORMAT_VERSION)
    try:
        checksums = manifest["crc32"]
        for name in {_NOTES, _ARRAYS, *(() if arrays_only else checksums)}:
            require(files.crc32(path / name) == checksums[name], f"{path / name} is damaged: its checksum is wrong.")
    except (OSError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error!r}).") from error
    return Checkpoint(path, json.loads((path / _NOTES).read_bytes()))


def newest(root: Path, *, arrays_only: bool = False) -> Checkpoint | None:
    """The newest sound checkpoint, or None if there is none at all. Warns of each damaged one."""
    paths = kept(root)
    for path in reversed(paths):
        try:
            return read(path, arrays_only=arrays_only)
        except files.NewerFormatError:
            raise
        except UserError as error:
            progress.say(f"Warning: {error} Falling back to the checkpoint before it.")
    require(not paths, f"Every checkpoint in {root} is damaged. Restore one from a copy, or start a new run.")
    return None


def prune(root: Path, iteration: int, keep: int) -> None:
    """Keeps `keep` checkpoints up to `iteration`. Later ones are damaged, or the run would be past them."""
    paths = kept(root)
    wanted = [path for path in paths if int(path.name) <= iteration][-keep:]
    for path in {*paths, *root.glob(f"*{files.PARTIAL}")}.difference(wanted):
        _remove(path)


def _remove(path: Path) -> None:
    # Renamed first, so that a crash in mid-removal leaves no half checkpoint under a real name.
    if path.exists():
        doomed = path.with_suffix(files.PARTIAL)
        if doomed != path:
            shutil.rmtree(doomed, ignore_errors=True)
            path.rename(doomed)
        shutil.rmtree(doomed)


def _by_name(tree: Any) -> dict[str, Any]:
    leaves = jax.tree_util.tree_leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}
