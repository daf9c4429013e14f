"""The one reader of pickles. It runs nothing that a file names, not even NumPy's own constructors.

A pickle is first read into inert records of the calls that it asks for. The few calls that Dopamine's logs and
checkpoints hold are then imitated here, and any other is refused.
"""

import io
import pickle
import pickletools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from coherl.errors import UserError, require

MAX_FILE_BYTES = 1 << 30
Imitation = Callable[[tuple[Any, ...], Any], Any]  # (arguments, state) -> plain value


def load(path: Path) -> Any:
    """The file as dicts, lists, tuples, text, numbers and NumPy arrays of numbers, which may be read-only."""
    require(path.stat().st_size <= MAX_FILE_BYTES, f"{path} is too large: over 1 GiB.")
    content = path.read_bytes()
    try:
        # The unpickler allocates what a file claims before it reads. This pass allocates only what is there.
        for opcode, claimed, _ in pickletools.genops(content):
            if opcode.name in ("FRAME", "PUT", "LONG_BINPUT") and int(claimed or 0) > len(content):
                raise ValueError("it claims more than it holds")
        return _plain(_Recorder(io.BytesIO(content), encoding="latin-1").load(), {})
    except UserError as error:
        raise UserError(f"{path} holds {error}, and only plain data is read.") from None
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(f"{path} is cut off, damaged or not a pickle ({error!s:.100}).") from error


class _Call:
    """A call that a pickle asks for, and the state that it then gives the result."""

    name: str
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> "_Call":
        call = super().__new__(cls)
        call.arguments = arguments
        return call

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Recorder(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        _imitation(f"{module}.{name}")
        # A new class, since a pickle can alter it.
        return type("Call", (_Call,), {"name": f"{module}.{name}"})


def _plain(value: Any, done: dict[int, Any]) -> Any:
    """`done` maps ids to results, so that what the file shares is converted once."""
    if isinstance(value, type) and issubclass(value, _Call):
        return value.name
    if not isinstance(value, dict | list | tuple | set | frozenset | _Call):
        return value
    if id(value) not in done:
        if isinstance(value, _Call):
            imitate = _imitation(value.name)
            result = imitate(_plain(value.arguments, done), _plain(value.state, done))
        elif isinstance(value, dict):
            result = {_plain(key, done): _plain(item, done) for key, item in value.items()}
        else:
            result = type(value)(_plain(item, done) for item in value)
        done[id(value)] = result
    return done[id(value)]


def _dtype(arguments: tuple[Any, ...], state: Any) -> np.dtype:
    code = arguments[0]
    require(re.fullmatch(r"b1|[iu][1248]|f[248]", code), f"an array of the type {code!r:.20}")
    return np.dtype(code).newbyteorder(state[1])


def _array(content: bytes | str, dtype: np.dtype, shape: Any, order: Any = "C") -> np.ndarray:
    if not isinstance(dtype, np.dtype):
        raise TypeError("an array has no type")
    if isinstance(content, str):  # Python 2 did not tell bytes from text
        content = content.encode("latin-1")
    return np.frombuffer(content, dtype).reshape(shape, order=order)


def _array_from_state(state: tuple[Any, ...]) -> np.ndarray:
    _, shape, dtype, is_fortran, content = state
    return _array(content, dtype, shape, "F" if is_fortran else "C")


_IMITATIONS: dict[str, Imitation] = {
    r"numpy\.dtype": _dtype,
    r"numpy\.(ndarray|_?core\.multiarray\._reconstruct)": lambda _, state: _array_from_state(state),
    r"numpy\._?core\.numeric\._frombuffer": lambda arguments, _: _array(*arguments),
    r"numpy\._?core\.multiarray\.scalar": lambda given, _: _array(given[1], given[0], ()).item(),
    # JAX wraps NumPy's pickle since 2022. Before, a DeviceArray was pickled as a NumPy array.
    r"jax\._src\.(array\._reconstruct_array|device_array\.reconstruct_device_array)": (
        lambda arguments, _: _array_from_state(arguments[2])
    ),
    r"flax\.core\.frozen_dict\.FrozenDict": lambda arguments, state: (
        arguments[0] if arguments else state[1]["_dict"]
    ),
    r"optax\.[\w.]+State": lambda arguments, _: arguments,  # named tuples
    r"_codecs\.encode": lambda arguments, _: arguments[0].encode("latin-1"),  # bytes, in protocol 2
}


def _imitation(name: str) -> Imitation:
    for pattern, imitation in _IMITATIONS.items():
        if re.fullmatch(pattern, name):
            return imitation
    raise UserError(f"{name!r:.100}")
