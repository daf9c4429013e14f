"""Range checks for the `__post_init__` of a section or a part. None passes each of them."""

import operator
from collections.abc import Callable, Mapping

from coherl.errors import UserError

MAX_COUNTER = 2**31 - 1  # counters and row numbers are int32 on the device
MAX_SIZE = 2**20  # of one axis of an array in the update; beyond it, compiling never ends


def at_least(part: object, **minimums: float) -> None:
    _check(part, minimums, operator.ge, "be at least {:,}")


def at_most(part: object, **maximums: float) -> None:
    _check(part, maximums, operator.le, "be at most {:,}")


def above(part: object, **bounds: float) -> None:
    _check(part, bounds, operator.gt, "be above {:,}")


def below(part: object, **bounds: float) -> None:
    _check(part, bounds, operator.lt, "be below {:,}")


def shares(part: object, *names: str) -> None:
    _check(part, dict.fromkeys(names, 1), lambda value, top: 0 <= value <= top, "lie in [0, {}]")


def sizes(part: object, **minimums: int) -> None:
    """For settings that are the length of an array's axis."""
    at_least(part, **minimums)
    at_most(part, **dict.fromkeys(minimums, MAX_SIZE))


def _check(
    part: object, bounds: Mapping[str, float], fits: Callable[[float, float], bool], rule: str
) -> None:
    for name, bound in bounds.items():
        value = getattr(part, name)
        if value is not None and not fits(value, bound):
            raise UserError(f"{type(part).__name__}.{name} must {rule.format(bound)}, not {value}.")
