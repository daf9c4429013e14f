"""What gin's names refer to: our sections and parts, a user's classes, and the settings of each."""

import dataclasses
import difflib
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

from coherl import agents, losses, remedies
from coherl.dopamine import table
from coherl.errors import UserError, suggest
from coherl.gin_text.syntax import Import
from coherl.settings import Rollouts, Settings
from coherl.support import user_code

SECTIONS: dict[str, type] = typing.get_type_hints(Settings)
_PUBLIC = [
    getattr(module, name) for module in (agents, losses, remedies) for name in module.__all__
]
_PARTS = [each for each in _PUBLIC if isinstance(each, type) and each not in agents.INPUTS]
BUILT_IN: dict[str, type] = {
    part.__name__: part for part in (*SECTIONS.values(), Rollouts, *_PARTS)
}
_BUILT_IN_CLASSES = frozenset(BUILT_IN.values())

Maker = Callable[..., Any]  # a class, or a user's function that returns a part
Modules = dict[str, types.ModuleType]  # the user's, by the prefix that reaches each


@dataclasses.dataclass(frozen=True)
class Defined(Import):
    """In place of importing a module: the makers of parts that the caller already holds."""

    makers: tuple[Maker, ...]


def is_built_in(maker: Maker) -> bool:
    return maker in _BUILT_IN_CLASSES


def is_users(statement: Import) -> bool:
    return statement.module.partition(".")[0] not in ("coherl", "gin", "__gin__")


def import_module(statement: Import) -> types.ModuleType:
    if isinstance(statement, Defined):
        module = types.ModuleType(statement.module)
        vars(module).update(getattr(sys.modules.get(statement.module), "__dict__", {}))
        vars(module).update({maker.__name__: maker for maker in statement.makers})
        return module
    try:
        return user_code.load(statement.module, statement.folder)
    except (ImportError, SyntaxError) as error:
        raise UserError(
            f"In {statement.where}: cannot import {statement.module} ({error}). It must lie beside the gin file "
            "or on PYTHONPATH."
        ) from error


def lookup(selector: str, modules: Modules, where: str) -> Maker:
    prefix, _, name = selector.rpartition(".")
    reached = [module for bound_to, module in modules.items() if prefix in ("", bound_to)]
    if prefix not in modules and name in BUILT_IN:
        return BUILT_IN[name]
    for module in reached:
        if callable(maker := getattr(module, name, None)):
            return maker
    known = [
        *BUILT_IN,
        *table.SELECTORS,
        *(attribute for module in reached for attribute in vars(module)),
    ]
    hint = (
        suggest(name, known)
        or " Import your own module in the gin file; docs/settings.md lists the rest."
    )
    raise UserError(f"In {where}: there is nothing named {selector}.{hint}")


def gin_name(maker: Maker) -> str:
    return maker.__name__ if is_built_in(maker) else f"{maker.__module__}.{maker.__name__}"


@functools.cache
def parameters(maker: Maker) -> dict[str, inspect.Parameter]:
    found = inspect.signature(maker).parameters
    return {name: p for name, p in found.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def bases(maker: Maker) -> tuple[type, ...]:
    """The classes that `maker` inherits from, the nearest first."""
    return maker.__mro__[1:-1] if isinstance(maker, type) else ()


@functools.cache
def lineage(maker: Maker, parameter: str) -> tuple[Maker, ...]:
    """Whose bindings of `parameter` reach `maker`: its own, then those of its bases, the nearest first.

    As with Python's attributes, a class that gives the parameter a default of its own hides the bases behind it.
    """
    found = [maker]
    for base in bases(maker):
        # A class from C may have none.
        has_signature = inspect.isfunction(inspect.getattr_static(base, "__init__"))
        if has_signature and parameter in parameters(base):
            default = parameters(found[-1])[parameter].default
            is_redeclared = parameter in inspect.get_annotations(found[-1])
            if is_redeclared or repr(default) != repr(parameters(base)[parameter].default):
                break
            found.append(base)
    return tuple(found)


def nearest_setting(parameter: str, preferred: list[str]) -> str:
    """Suggests a setting by its last part: the same name elsewhere, a near one here, a near one elsewhere."""
    everything = [
        f"{name}.{setting}" for name, part in BUILT_IN.items() for setting in parameters(part)
    ]
    for names in (
        [name for name in everything if name.endswith(f".{parameter}")],
        preferred,
        everything,
    ):
        by_last_part = {name.rpartition(".")[2]: name for name in reversed(names)}
        if nearest := difflib.get_close_matches(parameter, by_last_part, n=1):
            return f" Did you mean {by_last_part[nearest[0]]}?"
    return " docs/settings.md lists them all."
