"""Files of features, known by their content. None is read into memory whole, and none can run code."""

import json
import math
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import ml_dtypes
import numpy as np
import safetensors

from coherl.errors import UserError, require, suggest
from coherl.probe import matrix
from coherl.probe.matrix import Matrix
from coherl.support import tables
from coherl.support.messages import log

_USUAL_NAME = "features"
_SAFETENSORS_TYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2, "BOOL": "?",
    "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1", "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "u1",
}  # fmt: skip
_BAD_NPY = (
    ValueError, LookupError, SyntaxError, TypeError, ArithmeticError, RuntimeError, MemoryError, tokenize.TokenError,
)  # fmt: skip
_FORMATS = "Save the features as .npy, .npz, .safetensors or CSV."

Shape = tuple[int, ...]


def read(
    path: Path,
    key: str | None = None,
    *,
    header_lines: int | None = None,
    skip_columns: Sequence[str] = (),
) -> Matrix:
    """`key` names an array of a .npz or .safetensors file. The other options are for text: see `tables.batches`."""
    require(path.exists(), f"{path} does not exist.")
    require(
        path.is_file(),
        f"{path} is not a plain file, and the probe reads its input twice. {_FORMATS}",
    )
    with path.open("rb") as file:
        start = file.read(8)
    require(start, f"{path} is empty.")
    is_npy = start.startswith(b"\x93NUMPY") or (
        path.suffix.lower() == ".npy" and not start.startswith(b"PK")
    )
    is_zip = start.startswith((b"PK\x03\x04", b"PK\x05\x06"))
    is_safetensors = not is_npy and not is_zip and looks_like_safetensors(path)
    require(
        key is None or is_zip or is_safetensors,
        f"{path} holds one array, which has no name: leave out the key.",
    )
    if not (is_npy or is_zip or is_safetensors):
        require(
            not start.startswith(b"\x80"), f"{path} is a pickle, which could run code. {_FORMATS}"
        )
        return matrix.of(tables.batches(path, header_lines, skip_columns))
    require(
        header_lines is None and not skip_columns,
        f"--header_lines and --skip_columns are for CSV, not {path}.",
    )
    if is_zip:
        return matrix.of(_npz(path, key))
    if is_npy:
        return matrix.of(_npy(path, str(path)))
    return matrix.of(_safetensors(path, key))


def looks_like_safetensors(path: Path) -> bool:
    """Such a file starts with the length of its header, so its first byte can be a pickle's."""
    with path.open("rb") as file:
        return file.read(9).endswith(b"\0\0\0\0{") or path.suffix.lower() == ".safetensors"


def _npy(path: Path, name: str) -> np.ndarray:
    try:
        with np.errstate(over="raise"):
            array = np.lib.format.open_memmap(path, mode="r")
    except _BAD_NPY as error:
        raise UserError(
            f"{name} is not a whole .npy array of numbers ({error}). Save it with numpy.save."
        ) from error
    require(
        array.dtype.kind != "V" or array.dtype.names,
        f"{name} holds numbers of a type that .npy cannot name, such as bfloat16. Convert them to float32 before "
        "saving, or use .safetensors.",
    )
    require(array.nbytes, f"{name} is empty: its shape is {array.shape}.")
    return array


def _shape(member: IO[bytes]) -> Shape:
    """From the header alone, since `numpy.load` would inflate the whole array into memory."""
    npy = np.lib.format
    if npy.read_magic(member) == (1, 0):
        return npy.read_array_header_1_0(member)[0]
    return npy.read_array_header_2_0(member)[0]


def _npz(path: Path, key: str | None) -> np.ndarray:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {
                info.filename[:-4]: info
                for info in archive.infolist()
                if info.filename.endswith(".npy")
            }
            require(
                members,
                f"{path} holds no NumPy arrays: it may be a spreadsheet or from torch.save. {_FORMATS}",
            )
            require(
                not {"format", "data", "shape"} <= members.keys(),
                f"{path} holds a sparse matrix. Save it dense, or give it to coherl.probe in Python.",
            )
            shapes = {}
            for name, info in members.items():
                with archive.open(info) as member:
                    shapes[name] = _shape(member)
            name = _choose(path, shapes, key)
            require(
                members[name].file_size < shutil.disk_usage(tempfile.gettempdir()).free,
                matrix.no_room(),
            )
            # Unpacking it once checks its checksum, and makes it as quick to read as a .npy file.
            with archive.open(members[name]) as member, matrix.scratch_file() as file:
                shutil.copyfileobj(member, file)
                file.seek(0)
                # It has no other name.
                return _npy(Path(f"/dev/fd/{file.fileno()}"), f"{name!r} in {path}")
    except UserError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, *_BAD_NPY) as error:
        raise UserError(
            f"{path} is not a whole .npz file ({error}). Save or copy it again."
        ) from error


def _safetensors(path: Path, key: str | None) -> np.ndarray:
    """The library checks the file. It is mapped here, since the library cannot give NumPy the float8 types."""
    try:
        with safetensors.safe_open(path, "numpy") as tensors:
            names = tensors.keys()
    except safetensors.SafetensorError as error:
        raise UserError(
            f"{path} is not a whole .safetensors file ({error}). Save or copy it again."
        ) from error
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        offset = file.tell()
    name = _choose(path, {name: tuple(header[name]["shape"]) for name in names}, key)
    kind, shape = header[name]["dtype"], tuple(header[name]["shape"])
    require(
        kind in _SAFETENSORS_TYPES,
        f"{name!r} in {path} has the type {kind}. Convert it to float32.",
    )
    require(math.prod(shape), f"{name!r} in {path} is empty: its shape is {shape}.")
    return np.memmap(
        path, _SAFETENSORS_TYPES[kind], "r", offset + header[name]["data_offsets"][0], shape
    )


def _choose(path: Path, shapes: dict[str, Shape], key: str | None) -> str:
    """The named array; or else the only one, the one called `features`, or the only matrix."""
    require(shapes, f"{path} holds no arrays.")
    listed = ", ".join(f"{name!r} {list(shapes[name])}" for name in list(shapes)[:12])
    if len(shapes) > 12:
        listed += ", ..."
    if key is not None:
        require(key in shapes, f"{path} has no array {key!r}, only {listed}.{suggest(key, shapes)}")
        return key
    if len(shapes) == 1:
        return next(iter(shapes))
    likely = [name for name, shape in shapes.items() if len(shape) == 2]
    if _USUAL_NAME in shapes:
        likely = [_USUAL_NAME]
    require(len(likely) == 1, f"{path} holds {listed}. Name the features with --key.")
    log.info(f"{path} holds {len(shapes)} arrays: using {likely[0]!r}. --key names another.")
    return likely[0]
