"""Rows on disk in coherl's own format: flat files that memory-map, and a manifest. See docs/data.md."""

import contextlib
import dataclasses
import math
import os
import tempfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from coherl import upgrade
from coherl.batch import Spec
from coherl.data import tiles
from coherl.data.rows import Columns, Rows
from coherl.errors import UserError, require
from coherl.support import files

MANIFEST = "dataset.json"
MAX_ROWS = 2**31 - 1  # row numbers are int32
_FIX = "Copy or record the data again."
_MERGE_ROWS = 1 << 16
_COLUMN_TYPES = {"action": "<i4", "reward": "<f4", "flags": "u1"}

Manifest = dict[str, Any]
Write = Callable[["Writer"], object]  # appends rows, and commits them


class Writer:
    """Appends rows to a dataset folder. Readers see only what `commit` has recorded."""

    def __init__(
        self,
        folder: Path | None,
        spec: Spec,
        game: str | None,
        resume: Manifest | None = None,
        slot_bits: int = tiles.SLOT_BITS,
    ) -> None:
        """`resume`, the result of an earlier `commit`, drops whatever was appended after it.

        Without a folder, the files lie in TMPDIR and have no name. So a killed process leaves nothing behind, and
        nothing has to be removed while mapped, which NFS refuses.
        """
        self._folder, self._spec, self._game = folder, spec, game
        self.rows: int = resume["rows"] if resume else 0
        self._tiles: int = resume["tiles"] if resume else 0
        self._encoder = tiles.Encoder(self._tiles, slot_bits) if tiles.suits(spec) else None
        layout = _layout(spec, self.rows, self._tiles)
        self._checksums = dict(resume["crc32"]) if resume else dict.fromkeys(layout, 0)
        self._files: dict[str, IO[bytes]]
        if folder is None:
            self._files = {name: tempfile.TemporaryFile(prefix="coherl-") for name in layout}  # noqa: SIM115
            return
        folder.mkdir(parents=True, exist_ok=True)
        if resume:
            require_resumable(folder, spec, resume)
            files.write_json(folder / MANIFEST, resume)
        else:
            (folder / MANIFEST).unlink(missing_ok=True)
        self._files = {name: (folder / f"{name}.bin").open("ab") for name in layout}
        for name, (dtype, shape) in layout.items():
            self._files[name].truncate(dtype.itemsize * math.prod(shape))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in self._files.values():
            with contextlib.suppress(OSError):  # only uncommitted rows can fail to flush
                file.close()

    def append(self, rows: Rows) -> None:
        assert rows.frames.shape[1:] == self._spec.frame_shape
        assert {len(column) for column in rows.columns} == {len(rows.frames)}
        if self._encoder is None:
            self._write("frames", rows.frames.astype(self._spec.dtype, copy=False))
        else:
            step = self._encoder.max_frames
            for start in range(0, len(rows.frames), step):
                new_tiles, index = self._encoder.encode(rows.frames[start : start + step])
                self._write("tiles", new_tiles)
                self._write("index", index)
                self._tiles += len(new_tiles)
        self._write_columns(rows.columns)

    def merge(self, other: "Stored") -> int:
        """Appends a whole dataset without decoding its frames, and returns its number of rows."""
        table, index = other.frames
        if self._encoder is None:
            self._write("frames", table)
        else:
            numbers = np.empty(len(table), "<i4")
            step = self._encoder.max_frames * tiles.TILES_PER_FRAME
            for start in range(0, len(table), step):
                part = slice(start, start + step)
                new_tiles, numbers[part] = self._encoder.number(table[part])
                self._write("tiles", new_tiles)
                self._tiles += len(new_tiles)
            for start in range(0, len(index), _MERGE_ROWS):
                self._write("index", numbers[index[start : start + _MERGE_ROWS]])
        self._write_columns(other.columns)
        return len(other.columns.flags)

    def commit(self, origin: dict[str, Any], shard_rows: list[int] | None = None) -> Manifest:
        """Makes the rows so far durable. `origin` tells how they came about, and `--percent` respects `shard_rows`."""
        for file in self._files.values():
            file.flush()
        self._manifest = {
            "format": "coherl",
            "format_version": upgrade.DATASET.version,
            "game": self._game,
            "spec": dataclasses.asdict(self._spec),
            "rows": self.rows,
            "tiles": self._tiles,
            "shard_rows": shard_rows,
            "crc32": dict(self._checksums),
            "origin": origin,
        }
        if self._folder:
            for file in self._files.values():
                os.fsync(file.fileno())
            files.write_json(self._folder / MANIFEST, self._manifest)
        return self._manifest

    def stored(self) -> "Stored":
        """Maps what was committed to nameless files. The maps outlive this writer."""
        return _mapped(self._manifest, self._spec, self._files)

    def _write_columns(self, columns: Columns) -> None:
        for name, column in columns._asdict().items():
            self._write(name, np.asarray(column, _COLUMN_TYPES[name]))
        self.rows += len(columns.flags)

    def _write(self, name: str, array: np.ndarray) -> None:
        content = array.tobytes()
        self._files[name].write(content)
        self._checksums[name] = zlib.crc32(content, self._checksums[name])


@dataclasses.dataclass(frozen=True)
class Stored:
    """A dataset folder, memory-mapped."""

    manifest: Manifest
    spec: Spec
    frames: tiles.Frames
    columns: Columns

    def rows(self, start: int, stop: int) -> Rows:
        columns = Columns(*(np.array(column[start:stop]) for column in self.columns))
        return Rows(self.frames.get(np.arange(start, stop)), columns)


def temporary(spec: Spec, game: str | None, write: Write) -> Stored:
    """The rows that `write` commits, in TMPDIR. They are mapped, so the system can page them out."""
    try:
        with Writer(None, spec, game) as writer:
            write(writer)
            return writer.stored()
    except OSError as error:
        if error.errno in files.DISK_FULL:
            # Otherwise the message would not say which disk is full.
            error.filename = f"TMPDIR={tempfile.gettempdir()}"
        raise


def read(folder: Path, verify_up_to_bytes: float = 4e9) -> Stored:
    """Maps a dataset. Checks every file's size, and the checksum of each up to the given size."""
    manifest = upgrade.DATASET.read(folder / MANIFEST)
    try:
        spec = Spec(**manifest["spec"])
        layout = _layout(spec, manifest["rows"], manifest["tiles"])
        checksums = {name: manifest["crc32"][name] for name in layout}
        require(_makes_sense(manifest, spec, layout), "its sizes make no sense")
    except (KeyError, TypeError, ValueError, SyntaxError) as error:
        raise UserError(f"{folder / MANIFEST} is damaged ({error}). {_FIX}") from error
    require(manifest["rows"], f"{folder} holds no rows.")
    require_resumable(folder, spec, manifest)
    paths = {name: folder / f"{name}.bin" for name in layout}
    for name, (dtype, shape) in layout.items():
        if (size := dtype.itemsize * math.prod(shape)) <= verify_up_to_bytes:
            is_intact = files.crc32(paths[name], size) == checksums[name]
            require(is_intact, f"{paths[name]} is damaged: its checksum is wrong. {_FIX}")
    stored = _mapped(manifest, spec, paths)
    if (index := stored.frames.index) is not None and index.nbytes <= verify_up_to_bytes:
        is_in_range = index.view("<u4").max() < manifest["tiles"]  # a device would clamp silently
        require(is_in_range, f"{paths['index']} is damaged: it names absent tiles. {_FIX}")
    return stored


def require_resumable(folder: Path, spec: Spec, manifest: Manifest) -> None:
    """Refuses a folder that lacks rows which `manifest`, from an earlier `commit`, counts."""
    for name, (dtype, shape) in _layout(spec, manifest["rows"], manifest["tiles"]).items():
        path, needed = folder / f"{name}.bin", dtype.itemsize * math.prod(shape)
        require(path.is_file(), f"{path} is missing. {_FIX}")
        require(path.stat().st_size >= needed, f"{path} is cut off before byte {needed:,}. {_FIX}")


def _mapped(manifest: Manifest, spec: Spec, sources: Mapping[str, Path | IO[bytes]]) -> Stored:
    arrays = {
        name: np.asarray(np.memmap(sources[name], dtype, "r", shape=shape))
        for name, (dtype, shape) in _layout(spec, manifest["rows"], manifest["tiles"]).items()
    }
    frames = tiles.Frames(arrays["tiles" if "index" in arrays else "frames"], arrays.get("index"))
    return Stored(manifest, spec, frames, Columns(*(arrays[name] for name in Columns._fields)))


_Layout = dict[str, tuple[np.dtype, tuple[int, ...]]]


def _layout(spec: Spec, rows: int, stored_tiles: int) -> _Layout:
    """The type and shape of each file."""
    layout: _Layout = {name: (np.dtype(dtype), (rows,)) for name, dtype in _COLUMN_TYPES.items()}
    if not tiles.suits(spec):
        return layout | {"frames": (np.dtype(spec.dtype), (rows, *spec.frame_shape))}
    return layout | {
        "tiles": (np.dtype("u1"), (stored_tiles, tiles.SIDE, tiles.SIDE)),
        "index": (np.dtype("<i4"), (rows, tiles.TILES_PER_FRAME)),
    }


def _makes_sense(manifest: Manifest, spec: Spec, layout: _Layout) -> bool:
    shard_rows = manifest["shard_rows"] or [manifest["rows"]]
    counts = (manifest["rows"], manifest["tiles"], *shard_rows)
    sizes = (spec.num_actions, spec.stack, *spec.frame_shape)
    return (
        all(type(count) is int and 0 <= count <= MAX_ROWS for count in counts)
        and all(type(size) is int and 0 < size <= MAX_ROWS for size in sizes)
        and all(dtype.kind in "buif" and len(shape) < 32 for dtype, shape in layout.values())
        and sum(shard_rows) == manifest["rows"]
        and (manifest["tiles"] > 0 or "tiles" not in layout or not manifest["rows"])
        and isinstance(manifest["game"], str | None)
        and isinstance(manifest["origin"], dict)
    )
