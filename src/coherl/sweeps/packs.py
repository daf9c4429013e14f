"""Choosing which runs share a process."""

import collections
import itertools
from collections.abc import Sequence

from coherl.sweeps.cells import Cell
from coherl.sweeps.status import Status
from coherl.training.packs import pack_key


def due(cells: Sequence[Cell], statuses: Sequence[Status], max_runs: int) -> list[list[Status]]:
    """The runs that are due, in as few packs as `max_runs` allows and of even sizes: 7 at 5 a pack give 3 and 4."""
    alike = collections.defaultdict(list)
    for place, (cell, status) in enumerate(zip(cells, statuses, strict=True)):
        if status.is_due:
            alike[pack_key(cell.config.settings) if max_runs > 1 else place].append(status)
    packs = []
    for runs in alike.values():
        count = -(-len(runs) // max_runs)
        edges = [len(runs) * part // count for part in range(count + 1)]
        packs += [runs[start:stop] for start, stop in itertools.pairwise(edges)]
    return packs
