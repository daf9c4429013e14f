"""A digest of a Python object, of its code and of every value that the code reads. It is the same in any process."""

import contextlib
import dataclasses
import dis
import hashlib
import inspect
import sys
import types
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from coherl.support import user_code

_SETS = (set, frozenset)


def of(value: Any) -> str:
    # Each object is kept alive with its digest, so that no id comes twice.
    known: dict[int, tuple[Any, str]] = {}

    def digest(value: Any) -> str:
        if type(value) in (type(None), bool, int, float, complex, str, bytes):
            return repr(value)
        if id(value) not in known:
            known[id(value)] = value, "itself"
            held = [digest(each) for each in _contents(value)]
            text = repr([type(value).__name__, sorted(held) if type(value) in _SETS else held])
            known[id(value)] = value, hashlib.sha256(text.encode()).hexdigest()
        return known[id(value)][1]

    return digest([value])[:12]


def _contents(value: Any) -> list[Any]:
    if type(value) in (list, tuple, *_SETS):
        return list(value)
    if type(value) in (dict, types.MappingProxyType):
        return list(value.items())
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return [jax.random.key_data(value)]
    if isinstance(value, np.ndarray | np.generic | jax.Array) and value.dtype != object:
        return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).digest()]
    if inspect.isfunction(value):
        return _of_function(value)
    if inspect.iscode(value):
        return [value.co_code, value.co_consts, value.co_names]
    if inspect.ismodule(value):
        return [value.__name__]
    if isinstance(value, type):
        return _of_class(value)
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, nn.Module):  # its other attributes count the modules made so far
        return [type(value), *(getattr(value, field.name) for field in dataclasses.fields(value))]
    attributes = getattr(value, "__dict__", {})
    if hasattr(value, "__wrapped__") and not is_users(type(value)) and not inspect.ismethod(value):
        # A jitted function, or one with a derivative of the user's.
        own = [each for each in attributes.values() if inspect.isfunction(each) and is_users(each)]
        return [value.__wrapped__, *own]
    try:
        reduced = value.__reduce_ex__(4)  # what pickle would store
    except (TypeError, ValueError, RuntimeError):
        return [type(value), attributes]
    if isinstance(reduced, str):
        return [reduced]
    return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]


def _of_function(function: Any) -> list[Any]:
    code, scope = function.__code__, function.__globals__
    # A name that is assigned only in a branch not taken leaves its cell empty.
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    held = [function.__defaults__, function.__kwdefaults__, *cells]
    if not is_users(function):
        # A library's code may change with its version, which a run records apart.
        is_named = "<locals>" not in code.co_qualname
        name = [scope.get("__name__", "").partition(".")[0], code.co_qualname]
        return name if is_named else [*name, code if code.co_name == "<lambda>" else None, *held]
    steps = _instructions(code)
    held += [scope.get(s.argval) for s in steps if s.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":  # within the function
            with contextlib.suppress(ImportError):
                held.append(__import__(step.argval, scope, None, names.argval, level.argval))
    modules = [each for each in held if inspect.ismodule(each) and is_users(each)]
    for module in modules:  # the list grows, for `lab.nets.WIDTH`
        read = [vars(module).get(step.argval) for step in steps if step.opcode in dis.hasname]
        modules += [m for m in read if inspect.ismodule(m) and is_users(m) and m not in modules]
        held += read
    return [code, vars(function), *held]


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    inner = [_instructions(each) for each in code.co_consts if inspect.iscode(each)]
    own = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    return [*own, *(step for steps in inner for step in steps)]


def _of_class(kind: type) -> list[Any]:
    if not is_users(kind):
        return [kind.__module__.partition(".")[0], kind.__qualname__]
    # Python keeps its own notes under names such as __dict__ and __slotnames__.
    own = {n: v for n, v in vars(kind).items() if not n.startswith("__") or inspect.isfunction(v)}
    return [kind.__name__, kind.__bases__, own]


def is_users(value: Any) -> bool:
    """For a function, a class or a module. What a notebook defines has no file."""
    if inspect.isfunction(value):
        names = value.__globals__
    else:
        module = value if inspect.ismodule(value) else sys.modules.get(value.__module__)
        names = getattr(module, "__dict__", {})
    name, file = names.get("__name__", ""), names.get("__file__")
    if name == "__main__" or not file:
        return name.partition(".")[0] not in sys.stdlib_module_names
    return not user_code.is_installed(file)
