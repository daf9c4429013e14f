"""Rows on disk in coherl's own format: flat files that memory-map, and a manifest. See docs/data.md."""

import contextlib
import dataclasses
import errno
import math
import os
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from coherl import upgrade
from coherl.batch import Spec
from coherl.data import tiles
from coherl.data.rows import Columns, Rows
from coherl.errors import UserError, require
from coherl.support import files

FORMAT_VERSION = upgrade.DATASET.version
MANIFEST = "dataset.json"
MAX_ROWS = 2**31 - 1  # row numbers are int32
_MERGE_ROWS = 1 << 16
_COLUMN_TYPES = {"action": "<i4", "reward": "<f4", "flags": "u1"}

Manifest = dict[str, Any]


class Writer:
    """Appends rows to a dataset folder. Readers see only what `commit` has recorded."""

    def __init__(
        self,
        folder: Path,
        spec: Spec,
        game: str | None,
        resume: Manifest | None = None,
        *,
        slot_bits: int = tiles.SLOT_BITS,
    ) -> None:
        """`resume`, the result of an earlier `commit`, drops whatever was appended after it."""
        self._folder, self._spec, self._game = folder, spec, game
        self.rows: int = resume["rows"] if resume else 0
        self._tiles: int = resume["tiles"] if resume else 0
        self._encoder = tiles.Encoder(self._tiles, slot_bits) if tiles.suits(spec) else None
        layout = _layout(spec, self.rows, self._tiles)
        self._checksums = dict(resume["crc32"]) if resume else dict.fromkeys(layout, 0)
        self._files = self._open(layout, resume)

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
        """Makes the rows so far durable.

        Args:
            origin: how the rows came about, for people to read.
            shard_rows: the length of each shard, if the data has shards that `--percent` should respect.
        """
        for file in self._files.values():
            file.flush()
        manifest = {
            "format": "coherl",
            "format_version": FORMAT_VERSION,
            "game": self._game,
            "spec": dataclasses.asdict(self._spec),
            "rows": self.rows,
            "tiles": self._tiles,
            "shard_rows": shard_rows,
            "crc32": dict(self._checksums),
            "origin": origin,
        }
        self._save(manifest)
        return manifest

    def _open(self, layout: "_Layout", resume: Manifest | None) -> dict[str, IO[bytes]]:
        self._folder.mkdir(parents=True, exist_ok=True)
        if resume:
            _require_sizes(self._folder, layout)
            files.write_json(self._folder / MANIFEST, resume)
        else:
            (self._folder / MANIFEST).unlink(missing_ok=True)
        opened: dict[str, IO[bytes]] = {
            name: (self._folder / f"{name}.bin").open("ab") for name in layout
        }
        for name, (dtype, shape) in layout.items():
            opened[name].truncate(dtype.itemsize * math.prod(shape))
        return opened

    def _save(self, manifest: Manifest) -> None:
        for file in self._files.values():
            os.fsync(file.fileno())
        files.write_json(self._folder / MANIFEST, manifest)

    def _write_columns(self, columns: Columns) -> None:
        for name, column in columns._asdict().items():
            self._write(name, np.asarray(column, _COLUMN_TYPES[name]))
        self.rows += len(columns.flags)

    def _write(self, name: str, array: np.ndarray) -> None:
        content = array.tobytes()
        self._files[name].write(content)
        self._checksums[name] = zlib.crc32(content, self._checksums[name])


class TemporaryWriter(Writer):
    """Writes to files in TMPDIR that have no name, which the system frees with their last map.

    So a killed process leaves nothing behind, and nothing has to be removed while mapped, which NFS refuses.
    """

    def __init__(self, spec: Spec, game: str | None) -> None:
        super().__init__(Path(tempfile.gettempdir()), spec, game)

    def stored(self) -> "Stored":
        """Maps what was committed. The maps outlive this writer."""
        layout = _layout(self._spec, self._manifest["rows"], self._manifest["tiles"])
        arrays = {
            name: _map(self._files[name], dtype, shape) for name, (dtype, shape) in layout.items()
        }
        return _stored(self._manifest, self._spec, arrays)

    def _open(self, layout: "_Layout", resume: Manifest | None) -> dict[str, IO[bytes]]:
        return {name: tempfile.TemporaryFile(prefix="coherl-") for name in layout}

    def _save(self, manifest: Manifest) -> None:
        self._manifest = manifest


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


def temporary(spec: Spec, game: str | None, write: Callable[[Writer], object]) -> Stored:
    """The rows that `write` commits, in TMPDIR. They are mapped, so the system can page them out."""
    try:
        with TemporaryWriter(spec, game) as writer:
            write(writer)
            return writer.stored()
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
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
        sound = _makes_sense(manifest, spec, layout)
    except (KeyError, TypeError, ValueError, SyntaxError) as error:
        raise UserError(
            f"{folder / MANIFEST} is damaged ({error!r}). Restore it from a copy."
        ) from error
    require(
        sound, f"{folder / MANIFEST} is damaged: its sizes make no sense. Restore it from a copy."
    )
    require(manifest["rows"], f"{folder} holds no rows.")
    _require_sizes(folder, layout)
    arrays = {}
    for name, (dtype, shape) in layout.items():
        path = folder / f"{name}.bin"
        arrays[name] = array = _map(path, dtype, shape)
        require(
            array.nbytes > verify_up_to_bytes or files.crc32(path, array.nbytes) == checksums[name],
            f"{path} is damaged: its checksum is wrong. Copy or record the data again.",
        )
    # A device would clamp them silently.
    if "index" in arrays and arrays["index"].nbytes <= verify_up_to_bytes:
        require(
            arrays["index"].view("<u4").max() < manifest["tiles"],
            f"{folder / 'index.bin'} is damaged: it names tiles that are not there. Copy or record the data again.",
        )
    return _stored(manifest, spec, arrays)


def require_resumable(folder: Path, spec: Spec, manifest: Manifest) -> None:
    """Refuses a folder that lacks rows which `manifest`, from an earlier `commit`, counts."""
    _require_sizes(folder, _layout(spec, manifest["rows"], manifest["tiles"]))


def _map(file: Path | IO[bytes], dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(np.memmap(file, dtype, "r", shape=shape))


def _stored(manifest: Manifest, spec: Spec, arrays: dict[str, np.ndarray]) -> Stored:
    table = arrays["tiles" if "index" in arrays else "frames"]
    frames = tiles.Frames(table, arrays.get("index"))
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


def _require_sizes(folder: Path, layout: _Layout) -> None:
    for name, (dtype, shape) in layout.items():
        path, needed = folder / f"{name}.bin", dtype.itemsize * math.prod(shape)
        require(path.is_file(), f"{path} is missing. Copy or record the data again.")
        size = path.stat().st_size
        require(
            size >= needed,
            f"{path} is cut off: {size:,} of {needed:,} bytes. Copy or record it again.",
        )
