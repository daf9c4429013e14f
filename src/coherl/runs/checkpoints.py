"""Checkpoints: folders named by iteration, which appear whole or not at all. They hold no pickle."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import safetensors.numpy

from coherl import upgrade
from coherl.errors import UserError, require
from coherl.support import files
from coherl.support.messages import log

REPLAY = "replay"  # an online run's folder in a checkpoint
_MANIFEST, _NOTES, _ARRAYS = "checkpoint.json", "notes.json", "state.safetensors"


class OtherRunError(UserError):
    """The checkpoint is whole, but not this run's: it must not be treated as damaged, and overwritten."""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose checksums hold."""

    path: Path
    notes: dict[str, Any]
    has_replay: bool

    @property
    def iteration(self) -> int:
        return int(self.path.name)

    @property
    def is_whole(self) -> bool:
        """Whether it has all of a training state. Kept weights and exports have only the online network."""
        return "metrics" in self.notes

    def stored(self) -> dict[str, Any]:
        """Every array, by its path in the tree."""
        return safetensors.numpy.load_file(self.path / _ARRAYS)

    def arrays(self, like: dict[str, Any]) -> dict[str, Any]:
        """The stored arrays, on the device, in the tree of `like`, whose leaves give shapes and types."""
        stored, leaves = self.stored(), []
        for name, leaf in by_name(like).items():
            found = jax.numpy.array(stored[name]) if name in stored else None
            if found is not None and _is_key(leaf):
                found = jax.random.wrap_key_data(found)
            require(
                found is not None and (found.shape, found.dtype) == (leaf.shape, leaf.dtype),
                f"{self.path} does not fit the run's network at {name}. Were its settings, or your own code, edited?",
            )
            leaves.append(found)
        return jax.tree.unflatten(jax.tree.structure(like), leaves)


def begin(root: Path, iteration: int) -> Path:
    """A draft of a checkpoint, to which the caller may add files before it calls `finish`."""
    path = root / f"{iteration:06d}"
    files.remove_folder(path)  # a damaged one, whose iteration has just been run again
    files.remove_drafts(path)
    draft = files.new_draft(path)
    draft.mkdir(parents=True)
    return draft


def finish(draft: Path, arrays: dict[str, Any], notes: dict[str, Any]) -> None:
    plain = jax.tree.map(lambda x: jax.random.key_data(x) if _is_key(x) else x, arrays)
    files.write_arrays(draft / _ARRAYS, by_name(plain))
    (draft / _NOTES).write_text(json.dumps(notes))
    written = sorted(file for file in draft.rglob("*") if file.is_file())
    checksums = {file.relative_to(draft).as_posix(): files.crc32(file) for file in written}
    upgrade.CHECKPOINT.write(draft / _MANIFEST, {"crc32": checksums})
    files.publish(draft)


def kept(root: Path) -> list[Path]:
    """The checkpoints under `root`, oldest first."""
    numbered = [path for path in root.glob("*") if path.name.isdecimal()]
    return sorted(numbered, key=lambda path: int(path.name))


def read(path: Path, run_id: str | None, *, arrays_only: bool = False) -> Checkpoint:
    """Opens a checkpoint of the run that has this id, and checks its files; with `arrays_only`, not the replay."""
    manifest = _manifest(path)
    try:
        checksums = manifest["crc32"]
        for name in {_NOTES, _ARRAYS, *(() if arrays_only else checksums)}:
            if files.crc32(path / name) != checksums[name]:
                raise UserError(f"{path / name} is damaged: its checksum is wrong.")
    except (OSError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error!r}).") from error
    notes = json.loads((path / _NOTES).read_bytes())
    notes = upgrade.CHECKPOINT.migrated(notes, manifest["format_version"], path)
    if notes["run_id"] != run_id:
        raise OtherRunError(f"{path} is from another run than its run.json. Move one of them away.")
    return Checkpoint(path, notes, has_replay=any(map(_is_of_replay, checksums)))


def newest(root: Path, run_id: str | None, *, arrays_only: bool = False) -> Checkpoint | None:
    """The newest sound checkpoint, or None if there is none at all. Warns of each damaged one."""
    paths = kept(root)
    for path in reversed(paths):
        try:
            return read(path, run_id, arrays_only=arrays_only)
        except (files.NewerFormatError, OtherRunError):
            raise
        except UserError as error:
            log.warning(f"{error} Falling back to the checkpoint before it.")
    require(not paths, f"Every checkpoint in {root} is damaged. Restore one, or start a new run.")
    return None


def prune(root: Path, iteration: int, keep: int) -> None:
    """Keeps `keep` checkpoints up to `iteration`. Later ones are damaged, or the run would be past them."""
    paths = kept(root)
    wanted = [path for path in paths if int(path.name) <= iteration][-keep:]
    for path in set(paths).difference(wanted):
        files.remove_folder(path)
    remove_drafts(root)


def remove_drafts(root: Path) -> None:
    for draft in root.glob(f"*{files.PARTIAL}"):
        shutil.rmtree(draft, ignore_errors=True)


def drop_replays(root: Path) -> None:
    """Leaves checkpoints that can be scored and probed, but not trained further."""
    for path in kept(root):
        if (path / REPLAY).exists():
            manifest = _manifest(path)
            rest = {name: crc for name, crc in manifest["crc32"].items() if not _is_of_replay(name)}
            # The manifest goes first, so that a crash in between leaves the checkpoint whole.
            files.write_json(path / _MANIFEST, manifest | {"crc32": rest})
            shutil.rmtree(path / REPLAY)


def _is_of_replay(name: str) -> bool:
    return name.startswith(f"{REPLAY}/")


def _manifest(path: Path) -> dict[str, Any]:
    """As it is stored, since its version is also that of the notes."""
    return files.read_versioned(path / _MANIFEST, upgrade.CHECKPOINT.version)


def _is_key(array: Any) -> bool:
    """Some optimizers keep a random key in their state."""
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def by_name(tree: Any) -> dict[str, Any]:
    leaves = jax.tree_util.tree_leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}
