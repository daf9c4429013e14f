"""The one exception for mistakes that a user can mend, and the wording that messages share."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input. The message names the cause and the fix; the command line prints it and exits with 2."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def suggest(name: str, options: Iterable[str]) -> str:
    """A sentence to append to an error: the option nearest to `name`, or nothing if none is near.

    >>> suggest("brekout", ["Breakout", "Pong"])
    ' Did you mean Breakout?'
    """
    by_lower_case = {option.lower(): option for option in options}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def listed(items: Iterable[object], separator: str = ", ", most: int = 6) -> str:
    """
    >>> listed("abcd", most=2)
    'a, b and 2 more'
    """
    names = list(map(str, items))
    shown = separator.join(names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown
