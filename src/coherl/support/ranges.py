"""Range checks for the `__post_init__` of a section or a part. None passes each of them."""

import functools
import operator
from collections.abc import Callable

from coherl.errors import UserError

MAX_COUNTER = 2**31 - 1  # counters and row numbers are int32 on the device
MAX_SIZE = 2**20  # of one axis of an array in the update; beyond it, compiling never ends


def _check(fits: Callable[[float, float], bool], rule: str, part: object, **bounds: float) -> None:
    for name, bound in bounds.items():
        value = getattr(part, name)
        if value is not None and not fits(value, bound):
            raise UserError(f"{type(part).__name__}.{name} must {rule.format(bound)}, not {value}.")


# Each takes the part, and a bound for each setting: `at_least(self, batch_size=1)`.
at_least = functools.partial(_check, operator.ge, "be at least {:,}")
at_most = functools.partial(_check, operator.le, "be at most {:,}")
above = functools.partial(_check, operator.gt, "be above {:,}")
below = functools.partial(_check, operator.lt, "be below {:,}")


def shares(part: object, *names: str) -> None:
    _check(lambda value, top: 0 <= value <= top, "lie in [0, {}]", part, **dict.fromkeys(names, 1))


def sizes(part: object, **minimums: int) -> None:
    """For settings that are the length of an array's axis."""
    at_least(part, **minimums)
    at_most(part, **dict.fromkeys(minimums, MAX_SIZE))
