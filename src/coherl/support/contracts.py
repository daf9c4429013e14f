"""Calling a part that may be the user's. It happens while compiling, so the checks cost no time in training."""

import inspect
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from coherl.errors import UserError, require

Scalars = dict[str, Any]  # a part's own values to log, by name
Shape = tuple[int | None, ...]  # None stands for any length


@dataclass(frozen=True)
class Contract:
    """A place for a part. Its errors name the part, and say what was expected of it."""

    setting: str
    takes: str  # the arguments, by the names that the built-in parts give them
    returns: str

    def call(self, function: Any, *arguments: Any, part: Any = None) -> tuple[Any, Scalars]:
        """What a part returns, and the named scalars that it may have returned beside that.

        The part is `function`, unless `part` made that.
        """
        part = function if part is None else part
        if _is_ours(_module(function)):
            require(
                ", ".join(inspect.signature(function).parameters) == self.takes,
                f"{self.setting} cannot be {name_of(part)}, which is a part for another setting.",
            )
        result = self.run(part, function, *arguments)
        if type(result) is not tuple or not result or not isinstance(result[-1], Mapping):
            return result, {}
        *results, scalars = result
        return (results[0] if len(results) == 1 else tuple(results)), self.scalars(part, scalars)

    def array(
        self, function: Any, *arguments: Any, shape: Shape, part: Any = None
    ) -> tuple[Any, Scalars]:
        """As `call`, for a part that must return an array of this shape."""
        result, scalars = self.call(function, *arguments, part=part)
        return self.checked(function if part is None else part, result, shape), scalars

    def run(self, part: Any, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Calls a function of `part`. An error that passed through our own code keeps its traceback."""
        try:
            return function(*arguments, **keywords)
        except (UserError, MemoryError):
            raise
        except Exception as error:
            _, *beneath = traceback.walk_tb(error.__traceback__)
            places = {
                frame.f_globals.get("__name__", ""): f" at {frame.f_code.co_filename}, line {line}"
                for frame, line in beneath
            }  # the last one in each module
            if any(map(_is_ours, [_module(part), *places])):
                raise
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            place = places.get(_module(part), "")
            self.refuse(part, f"failed{place} ({type(error).__name__}: {cause})")

    def scalars(self, part: Any, scalars: Mapping[str, Any]) -> Scalars:
        for name, value in scalars.items():
            if not isinstance(name, str) or _shape(value) != ():
                self.refuse(part, f"logs {name!r} as {_in_words(value)}, where a number is needed")
        return dict(scalars)

    def checked(self, part: Any, found: Any, shape: Shape) -> Any:
        """`found`, which must have this shape."""
        actual = _shape(found)
        has_rank = actual is not None and len(actual) == len(shape)
        if not has_rank or any(size not in (None, found.shape[n]) for n, size in enumerate(shape)):
            lengths = ", ".join("any" if length is None else str(length) for length in shape)
            self.refuse(part, f"returned {_in_words(found)}, not [{lengths}]")
        return found

    def refuse(self, part: Any, fault: str) -> NoReturn:
        kind = RuntimeError if _is_ours(_module(part)) else UserError
        raise kind(
            f"{self.setting}: {name_of(part)} {fault}.\n"
            f"It must take ({self.takes}), and return {self.returns}."
        )


def merged(*several: Scalars) -> Scalars:
    """Refuses a name that comes twice, since one value would hide the other."""
    found: Scalars = {}
    for scalars in several:
        for name, value in scalars.items():
            require(name not in found, f"Two parts log a value named {name!r}. Rename one.")
            found[name] = value
    return found


def name_of(part: Any) -> str:
    owner = part.__self__ if inspect.ismethod(part) else part
    return str(getattr(owner, "__name__", type(owner).__name__)).strip("<>")


def _module(part: Any) -> str:
    owner = part.__self__ if inspect.ismethod(part) else part
    return getattr(owner, "__module__", None) or ""


def _is_ours(module: str) -> bool:
    return module.startswith("coherl.")


def _shape(value: Any) -> tuple[int, ...] | None:
    is_array = hasattr(value, "shape") or isinstance(value, int | float)
    return np.shape(value) if is_array else None


def _in_words(value: Any) -> str:
    shape = _shape(value)
    return f"a {type(value).__name__}" if shape is None else f"shape {list(shape)}"
