"""Parts that are given as Python objects, turned into the gin statements that would make them.

A dataclass becomes its name and its fields. Anything else, such as a function or an optax optimizer,
shows no settings. It is named by a digest of its code and of the values that it holds, so that a run
cannot resume with another.
"""

import collections
import dataclasses
import functools
import hashlib
import inspect
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import optax

from coherl.agents.definition import ACTING_PARTS, TRAINING_PARTS
from coherl.config import parts, values
from coherl.errors import require, suggest
from coherl.gin_text import short_flags
from coherl.gin_text.syntax import FLAGS, Binding, Reference, Statement
from coherl.support import contracts

UNNAMED = "python_object"  # stands as the module of whatever is not a dataclass


def statements(given: Mapping[str, Any]) -> list[Statement]:
    """For parts by the names of `Agent`'s settings."""
    known, found = (*ACTING_PARTS, *TRAINING_PARTS), _Found()
    for name, part in given.items():
        require(
            name in known,
            f"There is no flag or part named {name}.{suggest(name, [*known, *short_flags.SHORT_FLAGS])} "
            "Other settings go in gin_bindings.",
        )
        found.bind(f"Agent.{name}", part)
    defined = [
        parts.Defined(module, module, Path.cwd(), FLAGS, tuple(makers))
        for module, makers in found.makers.items()
    ]
    return [*defined, *found.bindings.values()]


def plain(value: Any) -> Any:
    """A path as text, and NumPy's numbers as Python's."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value


class _Found:
    def __init__(self) -> None:
        self.bindings: dict[str, Binding] = {}
        self.makers: dict[str, list[parts.Maker]] = collections.defaultdict(list)  # by module

    def bind(self, name: str, value: Any) -> None:
        binding = Binding.of(name, self._in_gin(value), FLAGS)
        require(
            self.bindings.setdefault(name, binding) == binding,
            f"Two parts of one class differ in {name}, and a run records one value. Make one a subclass.",
        )

    def _in_gin(self, value: Any) -> Any:
        value = plain(value)
        if type(value) in (list, tuple):
            return tuple(map(self._in_gin, value))
        if values.is_literal(value):
            return value
        require(
            not (isinstance(value, type) and dataclasses.is_dataclass(value)),
            f"{contracts.name_of(value)} is a class. Pass an instance: {contracts.name_of(value)}().",
        )
        maker: Any = type(value)
        has_gin_name = all(word.isidentifier() for word in parts.gin_name(maker).split("."))
        if dataclasses.is_dataclass(value) and has_gin_name:
            for parameter in parts.parameters(maker):
                self.bind(f"{parts.gin_name(maker)}.{parameter}", getattr(value, parameter))
        else:
            maker = _giving(value)
        if not parts.is_built_in(maker):
            self.makers[maker.__module__].append(maker)
        return Reference(parts.gin_name(maker))


def _giving(value: Any) -> parts.Maker:
    def maker() -> Any:
        return value

    name = "optax" if isinstance(value, optax.GradientTransformation) else contracts.name_of(value)
    digest = hashlib.sha256("\n".join(_contents(value, {})).encode()).hexdigest()[:8]
    maker.__module__, maker.__name__ = UNNAMED, re.sub(r"\W", "_", f"{name}_{digest}")
    return maker


def _contents(value: Any, seen: dict[int, Any]) -> Iterator[str]:
    """Text for all that `value` holds. `seen` keeps each object alive, so that no id comes twice."""
    if values.is_literal(value) or isinstance(value, float | bytes):
        yield repr(value)
    elif isinstance(value, frozenset | set):
        yield from sorted(map(repr, value))
    elif isinstance(value, type) or inspect.ismodule(value):
        yield value.__name__
    elif hasattr(value, "__array__"):
        yield np.asarray(value).tobytes().hex()
    elif id(value) not in seen:
        seen[id(value)] = value
        yield contracts.name_of(value)
        for held in _held_by(value):
            yield from _contents(held, seen)


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__self__, value.__func__]
    if inspect.iscode(value):
        return [value.co_code, value.co_consts, value.co_names]
    if hasattr(value, "__wrapped__"):  # such as a jitted function
        return [value.__wrapped__]
    if not inspect.isfunction(value):
        return [getattr(value, "__dict__", None)]
    closed_over = [cell.cell_contents for cell in value.__closure__ or ()]
    held = [value.__defaults__, value.__kwdefaults__, closed_over]
    # A library's code may change with its version, which a run records apart.
    if value.__module__.partition(".")[0] in ("optax", "jax", "flax"):
        return held
    return [*held, value.__code__, [value.__globals__.get(name) for name in _names(value.__code__)]]


def _names(code: Any) -> list[str]:
    """Those that a function may look up among its module's globals."""
    inner = [name for each in code.co_consts if inspect.iscode(each) for name in _names(each)]
    return [*code.co_names, *inner]
