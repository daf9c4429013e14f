"""Choosing which runs share a process, and what such a process needs."""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from coherl.data import selection
from coherl.data.formats.native import Native
from coherl.data.formats.source import Source
from coherl.learners import replays
from coherl.replay import ring
from coherl.sweeps.cells import Cell, Cells
from coherl.sweeps.status import Status
from coherl.training import probing
from coherl.training.packs import pack_key

# Allowances of host memory.
_PROCESS_BYTES = 1_200_000_000  # Python, JAX, the compiler, and compressing frames
_CUDA_BYTES = 2_000_000_000  # its libraries
_RUN_BYTES = 400_000_000  # weights, emulators, and the batches of evaluation and the probe
_ENV_BYTES = 6_000_000  # an emulator, and its part of a rollout
_ENVS_PER_CORE = 8


class Needs(NamedTuple):
    cores: int
    fixed_bytes: int
    replay_bytes: int  # which lie on the device

    def host_bytes(self, *, has_gpu: bool) -> int:
        return self.fixed_bytes + (_CUDA_BYTES if has_gpu else self.replay_bytes)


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


def needs(cells: Cells, runs: int) -> Needs:
    """Of the most demanding pack of so many runs. One core drives the updates, and the others the emulators."""
    probe_bytes = max(map(_probe_bytes, cells.cells))
    data_bytes, replay_bytes, most_envs = 0, 0, 1
    for offline, online, spec in {
        (cell.config.settings.offline, cell.config.settings.online, cell.spec)
        for cell in cells.cells
    }:
        most_envs = max(most_envs, 1 if offline.data else online.num_envs)
        if offline.data:
            source = cells.datasets.open(offline.data)
            data_bytes = max(data_bytes, _data_bytes(source, offline.percent))
        elif not online.rollouts:
            replay_bytes = max(
                replay_bytes, ring.bytes_needed(replays.size_of_ring(online, spec), spec)
            )
    fixed_bytes = (
        _PROCESS_BYTES + data_bytes + runs * (_RUN_BYTES + most_envs * _ENV_BYTES + probe_bytes)
    )
    return Needs(1 + runs * -(-most_envs // _ENVS_PER_CORE), fixed_bytes, runs * replay_bytes)


def _data_bytes(source: Source, percent: float) -> int:
    """By its size on disk, since counting frames may read all of it. Data that does not fit is streamed."""
    converted = selection.already_applied(source)
    share = min(percent / (converted.percent if converted else 100), 1)
    if isinstance(source, Native):
        return round(share * source.stored.frames.nbytes)
    return round(share * sum(file.stat().st_size for file in source.files))


def _probe_bytes(cell: Cell) -> int:
    """The features in float32, and a few square matrices in float64."""
    settings = cell.config.settings
    states = settings.probe.states
    units = probing.most_units(settings.agent, cell.spec, settings.probe) if states else 0
    return 4 * states * units + 4 * 8 * units**2
