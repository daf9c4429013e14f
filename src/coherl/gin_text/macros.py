"""Gin's macros: `NAME = value` defines one, and `%NAME` uses it."""

from collections.abc import Iterable
from typing import Any

from coherl.errors import UserError
from coherl.gin_text.syntax import Binding, Macro, Statement

REQUIRED = Macro("gin.REQUIRED")

Definitions = dict[str, Any]  # each macro's value, by its name


def definitions(statements: Iterable[Statement]) -> Definitions:
    """The last definition holds everywhere, also in the statements before it."""
    return {s.selector: s.value for s in statements if isinstance(s, Binding) and not s.parameter}


def expand(value: Any, defined: Definitions, where: str) -> Any:
    """`value` with its macros filled in, and tuples for lists. Refuses a macro that has no value."""
    expanded = expand_known(value, defined)
    for name in written_in(expanded):
        problem = "is defined by itself" if name in defined else "is not defined"
        raise UserError(f"In {where}: %{name} {problem}.")
    return expanded


def expand_known(value: Any, defined: Definitions) -> Any:
    """As `expand`, but a macro that has no value stays a macro.

    >>> expand_known([Macro("A"), Macro("C")], {"A": [Macro("B")], "B": 1})
    ((1,), Macro(name='C'))
    """
    if isinstance(value, Macro) and value.name in defined:
        others = dict(defined)
        return expand_known(others.pop(value.name), others)
    if isinstance(value, list | tuple):
        return tuple(expand_known(item, defined) for item in value)
    if isinstance(value, dict):
        return {key: expand_known(item, defined) for key, item in value.items()}
    return value


def written_in(value: Any) -> list[str]:
    """The names of the macros that appear in `value` itself."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [name for item in value for name in written_in(item)]
    return [value.name] if isinstance(value, Macro) else []


def used_by(value: Any, defined: Definitions) -> set[str]:
    """The names of the macros that `value` needs, directly or through other macros."""
    used: set[str] = set()
    while unseen := set(written_in([value, *map(defined.get, used)])) - used:
        used |= unseen
    return used
