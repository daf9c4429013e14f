"""Calling a part that may be the user's. It happens while compiling, so the checks cost no time in training."""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from coherl.errors import UserError, require

Scalars = dict[str, Any]  # a part's own values to log, by name


@dataclass(frozen=True)
class Contract:
    """A place for a part. Its errors name the part, and say what was expected of it."""

    setting: str
    expected: str  # completes "It must ..."

    def call(self, function: Any, *arguments: Any, part: Any = None) -> tuple[Any, Scalars]:
        """What a part returns, and the named scalars that it may have returned beside that.

        The part is `function`, unless that only wraps `part`.
        """
        part = function if part is None else part
        with self.blaming(part):
            result = function(*arguments)
        if type(result) is not tuple or not result or not isinstance(result[-1], Mapping):
            return result, {}
        *results, scalars = result
        return (results[0] if len(results) == 1 else tuple(results)), self.scalars(part, scalars)

    def scalars(self, part: Any, scalars: Mapping[str, Any]) -> Scalars:
        for name, value in scalars.items():
            if not isinstance(name, str) or _shape(value) != ():
                self.refuse(part, f"logs {name!r} as {_in_words(value)}, where a number is needed")
        return dict(scalars)

    def require_shape(self, part: Any, found: Any, shape: tuple[int | None, ...]) -> None:
        """None in `shape` stands for any length."""
        actual = _shape(found)
        fits = actual is not None and len(actual) == len(shape)
        if not (
            fits and all(want in (None, n) for want, n in zip(shape, actual or (), strict=True))
        ):
            wanted = ", ".join("any" if length is None else str(length) for length in shape)
            self.refuse(part, f"returned {_in_words(found)}, not [{wanted}]")

    def refuse(self, part: Any, fault: str) -> NoReturn:
        raise UserError(f"{self.setting}: {name_of(part)} {fault}.\nIt must {self.expected}.")

    @contextlib.contextmanager
    def blaming(self, part: Any) -> Iterator[None]:
        try:
            yield
        except (UserError, MemoryError):
            raise
        except Exception as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            self.refuse(part, f"failed{_place(part, error)} ({type(error).__name__}: {cause})")


def merged(*several: Scalars) -> Scalars:
    """Refuses a name that comes twice, since one value would hide the other."""
    found: Scalars = {}
    for scalars in several:
        for name, value in scalars.items():
            require(name not in found, f"Two parts log a value named {name!r}. Rename one.")
            found[name] = value
    return found


def name_of(part: Any) -> str:
    owner = _owner(part)
    return str(getattr(owner, "__name__", type(owner).__name__)).strip("<>")


def _owner(part: Callable[..., Any]) -> Any:
    return part.__self__ if inspect.ismethod(part) else part


def _place(part: Any, error: Exception) -> str:
    """The last line of the part's own module that the error passed through."""
    module, place = getattr(_owner(part), "__module__", None), ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__") == module:
            place = f" at {frame.f_code.co_filename}, line {line}"
    return place


def _shape(value: Any) -> tuple[int, ...] | None:
    is_array = hasattr(value, "shape") or isinstance(value, int | float)
    return np.shape(value) if is_array else None


def _in_words(value: Any) -> str:
    shape = _shape(value)
    return f"a {type(value).__name__}" if shape is None else f"shape {list(shape)}"
