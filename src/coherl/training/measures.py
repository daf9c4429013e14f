"""The user's own measures of a run, which are taken at the end of each iteration."""

import copy
import math
import threading
from collections.abc import Mapping
from concurrent.futures import CancelledError
from typing import Any

import numpy as np

from coherl.errors import require
from coherl.runs import logged
from coherl.runs.folder import Metrics
from coherl.support import contracts
from coherl.support.contracts import Contract
from coherl.training.saved import SavedRun
from coherl.training.trained import Run

_MEASURE = Contract("Probe.measures", "run", "a dict of named numbers")
# The runs of a pack finish their iterations in threads, which a user's function need not expect.
_ONE_AT_A_TIME = threading.Lock()


def take(saved: SavedRun, history: list[Metrics]) -> tuple[Metrics, Exception | None]:
    """The values for the last line of `history`, and the first failure, which leaves the other measures' values."""
    found: Metrics = {}
    failure = None
    for measure in saved.settings.probe.measures:
        try:
            with _ONE_AT_A_TIME:
                result = _MEASURE.run(measure, measure, Run(saved, lambda: copy.deepcopy(history)))
            found |= _checked(measure, result, history[-1] | found)
        except CancelledError:  # a resumed run repeats this iteration, and so has its values
            raise
        except Exception as error:
            failure = failure or error
    return found, failure


def _checked(measure: Any, result: Any, line: Metrics) -> Metrics:
    """A lone number is named after its measure. One that is None or not finite is logged as null."""
    named = result if isinstance(result, Mapping) else {contracts.name_of(measure): result}
    if result is None:
        _MEASURE.refuse(measure, "returned nothing")
    named = {name: math.nan if value is None else value for name, value in named.items()}
    for name, value in _MEASURE.scalars(measure, named).items():
        if not np.can_cast(np.asarray(value).dtype, np.longdouble):
            _MEASURE.refuse(measure, f"logs {name!r} as {value!r}, where a number is needed")
        is_new = logged.is_of_a_part(name) and name not in line
        require(is_new, f"A measure logs {name!r}, a name that is in use. Rename it.")
    return {name: float(value) if math.isfinite(value) else None for name, value in named.items()}
