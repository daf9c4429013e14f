"""Holding a bound value to the type that its setting declares."""

import math
import sys
import types
import typing
from typing import Any, Literal

from coherl.config.parts import BUILT_IN
from coherl.errors import UserError

_HEADS = [f"@{name}()" for name, part in BUILT_IN.items() if hasattr(part, "td_loss")]
# For the settings whose type would not tell a user what to write.
_FORMS = {
    "Agent.head": f"{', '.join(_HEADS)}, or a part of your own with outputs_per_action, q_values and td_loss",
    "Agent.torso": "None, or a part such as @NatureTorso() that has a width and is called with (states, layers)",
    "Agent.losses": "a list of losses with their weights, such as [(@CQL(), 1.0)]",
    "Agent.hooks": "a list of parts, each of which has a period_updates and is called with (state, inputs)",
}


def is_literal(value: Any) -> bool:
    """Whether `value` comes back unchanged from its gin text."""
    if isinstance(value, tuple):
        return all(map(is_literal, value))
    return isinstance(value, bool | int | str | None) or (
        isinstance(value, float) and math.isfinite(value)
    )


def typed(value: Any, hint: Any, setting: str, where: str) -> Any:
    """`value` as the type that the setting declares: 1e6 may be an int, and 1 a float."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    options = arguments if origin in (types.UnionType, typing.Union) else (hint,)
    is_number = type(value) in (int, float) and abs(value) <= sys.float_info.max
    for option in options:
        origin = typing.get_origin(option)
        if option in (int, float):
            if is_number and (option is float or value == int(value)):
                return option(value)
        elif origin is Literal:
            if value in typing.get_args(option):
                return value
        elif origin is tuple:
            kinds = typing.get_args(option)
            if type(value) is tuple and kinds[-1] is ...:
                return tuple(typed(item, kinds[0], setting, where) for item in value)
            if type(value) is tuple and len(value) == len(kinds):
                return tuple(
                    typed(*pair, setting, where) for pair in zip(value, kinds, strict=True)
                )
        elif isinstance(value, origin or option):
            return value
    if setting in _FORMS:
        raise UserError(f"In {where}: {setting} must be {_FORMS[setting]}, not {value!r}.")
    wanted = " or ".join(dict.fromkeys(map(_in_words, options)))
    raise UserError(f"In {where}: {setting} must be {wanted}, not {value!r}.")


def _in_words(option: Any) -> str:
    if typing.get_origin(option) is Literal:
        return " or ".join(map(repr, typing.get_args(option)))
    words: dict[Any, str] = {
        int: "a whole number",
        float: "a finite number",
        str: "a quoted string",
        bool: "True or False",
    }
    words |= {types.NoneType: "None", tuple: "a list"} | {
        part: f"@{name}()" for name, part in BUILT_IN.items()
    }
    return words.get(typing.get_origin(option) or option, "a reference such as @module.Name()")
