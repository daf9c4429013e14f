"""Files of features, known by their content. None is read into memory whole, and none can run code."""

import json
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors

from coherl.errors import UserError, require, suggest
from coherl.probe import matrix
from coherl.probe.matrix import Matrix
from coherl.support import tables
from coherl.support.messages import log

_SAFETENSORS_TYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2, "BOOL": "?",
    "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1", "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "u1",
}  # fmt: skip
# What the libraries raise for a damaged file.
_DAMAGE = (
    ValueError, LookupError, SyntaxError, TypeError, ArithmeticError, RuntimeError, MemoryError, EOFError,
    tokenize.TokenError, zipfile.BadZipFile, zlib.error, safetensors.SafetensorError,
)  # fmt: skip
_FORMATS = "Save the features as .npy, .npz, .safetensors or CSV."


def read(
    path: Path,
    key: str | None = None,
    header_lines: int | None = None,
    skip_columns: Sequence[str] = (),
) -> Matrix:
    """`key` names an array of a .npz or .safetensors file. The other options are for text: see `tables.batches`."""
    require(path.is_file(), f"{path} is missing, or is not a plain file. {_FORMATS}")
    with path.open("rb") as file:
        start = file.read(8)
    is_npy, is_zip = start.startswith(b"\x93NUMPY"), start.startswith(b"PK\x03\x04")
    has_names = is_zip or looks_like_safetensors(path)
    require(key is None or has_names, f"{path} holds one array without a name: leave out the key.")
    if not (is_npy or has_names):
        return matrix.of(tables.batches(path, header_lines, skip_columns))
    if header_lines is not None or skip_columns:
        raise UserError(f"--header_lines and --skip_columns are for CSV, not {path}.")
    try:
        with np.errstate(over="raise"):
            array = _npy(path) if is_npy else (_npz if is_zip else _safetensors)(path, key)
    except UserError:
        raise
    except _DAMAGE as error:
        raise UserError(f"{path} is damaged, or holds no numbers ({error}). {_FORMATS}") from error
    return matrix.of(array)


def looks_like_safetensors(path: Path) -> bool:
    """Such a file starts with the length of its header, so its first byte can be a pickle's."""
    with path.open("rb") as file:
        return file.read(9).endswith(b"\0\0\0\0{") or path.suffix.lower() == ".safetensors"


def _npy(path: Path) -> np.ndarray:
    array = np.lib.format.open_memmap(path, mode="r")
    require(array.dtype.kind != "V", "NumPy cannot save types such as bfloat16. Use float32.")
    return array


def _npz(path: Path, key: str | None) -> np.ndarray:
    """`numpy.load` would inflate every array into memory."""
    npy, shapes = np.lib.format, {}
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if name.endswith(".npy"):
                with archive.open(name) as member:
                    is_short = npy.read_magic(member) == (1, 0)
                    header = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
                    shapes[name.removesuffix(".npy")] = list(header(member)[0])
        chosen = archive.getinfo(f"{_choose(path, shapes, key)}.npy")
        require(chosen.file_size < shutil.disk_usage(tempfile.gettempdir()).free, matrix.NO_ROOM)
        # Unpacking it once checks its checksum, and makes it as quick to read as a .npy file.
        with archive.open(chosen) as member, matrix.scratch_file() as file:
            shutil.copyfileobj(member, file)
            file.seek(0)
            return _npy(Path(f"/dev/fd/{file.fileno()}"))  # it has no other name


def _safetensors(path: Path, key: str | None) -> np.ndarray:
    """The library checks the file. It is mapped here, since the library cannot give NumPy the float8 types."""
    with safetensors.safe_open(path, "numpy") as tensors, path.open("rb") as file:
        names = tensors.keys()
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        entry = header[_choose(path, {name: header[name]["shape"] for name in names}, key)]
        offset = file.tell() + entry["data_offsets"][0]
    return np.memmap(path, _SAFETENSORS_TYPES[entry["dtype"]], "r", offset, tuple(entry["shape"]))


def _choose(path: Path, shapes: dict[str, list[int]], key: str | None) -> str:
    """The named array; or else the one called `features`, or the only matrix."""
    require(shapes, f"{path} holds no arrays that can be read. {_FORMATS}")
    listed = ", ".join(f"{name!r} {shapes[name]}" for name in list(shapes)[:12])
    if key is not None:
        require(key in shapes, f"{path} has no array {key!r}, only {listed}.{suggest(key, shapes)}")
        return key
    likely = ["features"] if "features" in shapes else [n for n in shapes if len(shapes[n]) == 2]
    require(len(likely) == 1, f"{path} holds {listed}. Name a [states, units] array with --key.")
    if len(shapes) > 1:
        log.info(f"{path} holds {len(shapes)} arrays: using {likely[0]!r}. --key names another.")
    return likely[0]
