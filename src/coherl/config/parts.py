"""What gin's names refer to: our sections and parts, a user's classes, and the settings of each, with their types."""

import dataclasses
import difflib
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from coherl import agents, losses, remedies
from coherl.dopamine import table
from coherl.errors import UserError, suggest
from coherl.gin_text.syntax import FLAGS, Import
from coherl.settings import Rollouts, Settings
from coherl.support import user_code

SECTIONS: dict[str, type] = typing.get_type_hints(Settings)
_PUBLIC = [vars(module)[name] for module in (agents, losses, remedies) for name in module.__all__]
_PARTS = [each for each in _PUBLIC if isinstance(each, type) and each not in agents.INPUTS]
BUILT_IN: dict[str, type] = {p.__name__: p for p in (*SECTIONS.values(), Rollouts, *_PARTS)}

# What to write for a type, and for the settings whose type would not tell.
_FORMS: dict[Any, str] = {
    int: "a whole number",
    float: "a finite number",
    str: "a quoted string",
    bool: "True or False",
    types.NoneType: "None",
    tuple: "a list",
    "Agent.head": "@Scalar(), @Quantile() or another part with outputs_per_action, q_values and td_loss",
    "Agent.torso": "None, or a part such as @NatureTorso() that has a width and is called with (states, layers)",
    "Agent.losses": "a list of losses with their weights, such as [(@CQL(), 1.0)]",
    "Probe.measures": "a list of parts or functions, each of which is called with a coherl.Run",
    "Agent.hooks": "a list of parts, each of which has a period_updates and is called with (state, inputs)",
} | {part: f"@{name}()" for name, part in BUILT_IN.items()}

Maker = Callable[..., Any]  # a class, or a user's function that returns a part
Modules = dict[str, types.ModuleType]  # the user's, by the prefix that reaches each


@dataclasses.dataclass(frozen=True)
class Defined(Import):
    """In place of importing a module: the makers of parts that the caller already holds."""

    makers: tuple[Maker, ...]


def defined(makers: Sequence[Maker]) -> list[Defined]:
    """The statements by which gin's names reach these makers."""
    return [
        Defined(m, m, Path.cwd(), FLAGS, tuple(each for each in makers if each.__module__ == m))
        for m in dict.fromkeys(maker.__module__ for maker in makers)
    ]


def is_built_in(maker: Maker) -> bool:
    return BUILT_IN.get(getattr(maker, "__name__", "")) is maker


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
        cause = f"In {statement.where}: cannot import {statement.module} ({error})."
        raise UserError(f"{cause} It must lie beside the gin file or on PYTHONPATH.") from error


def lookup(selector: str, modules: Modules, where: str) -> Maker:
    prefix, _, name = selector.rpartition(".")
    reached = [module for bound_to, module in modules.items() if prefix in ("", bound_to)]
    if prefix not in modules and name in BUILT_IN:
        return BUILT_IN[name]
    for module in reached:
        if callable(maker := getattr(module, name, None)):
            return maker
    known = [*BUILT_IN, *table.SELECTORS, *(each for module in reached for each in vars(module))]
    hint = suggest(name, known) or " A module of your own needs an import in the gin file."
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


def nearest_setting(parameter: str, maker: Maker | None = None) -> str:
    """Suggests a setting by its last part. Of several with that name, it prefers that of `maker`."""
    owners: list[Any] = [*reversed(BUILT_IN.values()), *filter(None, [maker])]
    known = {name: gin_name(owner) for owner in owners for name in parameters(owner)}
    if nearest := difflib.get_close_matches(parameter, known, n=1):
        return f" Did you mean {known[nearest[0]]}.{nearest[0]}?"
    return " docs/settings.md lists them all."


def typed(value: Any, hint: Any, setting: str, where: str) -> Any:
    """`value` as the type that the setting declares: 1e6 may be an int, and 1 a float."""
    forms: list[str] = []
    is_union = typing.get_origin(hint) in (types.UnionType, typing.Union)
    is_number = type(value) in (int, float) and abs(value) <= sys.float_info.max
    for option in typing.get_args(hint) if is_union else [hint]:
        kind, held = typing.get_origin(option) or option, typing.get_args(option)
        if kind in (int, float):
            if is_number and (kind is float or value == int(value)):
                return kind(value)
        elif kind is tuple and type(value) is tuple:
            held = held[:1] * len(value) if held[-1] is ... else held
            if len(held) == len(value):
                pairs = zip(value, held, strict=True)
                return tuple(typed(item, each, setting, where) for item, each in pairs)
        elif value in held if kind is Literal else isinstance(value, kind):
            return value
        forms += map(repr, held) if kind is Literal else [_FORMS.get(kind, "a part, as @Name()")]
    wanted = _FORMS.get(setting) or " or ".join(dict.fromkeys(forms))
    raise UserError(f"In {where}: {setting} must be {wanted}, not {value!r}.")
