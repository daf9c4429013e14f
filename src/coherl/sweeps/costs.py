"""Estimates of the cores and memory that a sweep's processes need, and of the disk that its runs fill."""

from collections.abc import Sequence

import jax
from tqdm import tqdm

from coherl.agents.core import network_shapes
from coherl.batch import Spec
from coherl.data import selection, tiles
from coherl.data.formats.native import Native
from coherl.data.formats.source import Source
from coherl.learners import replays
from coherl.replay import ring
from coherl.sweeps.cells import Cell, Cells
from coherl.sweeps.resources import Needs
from coherl.training import probing

# Allowances of host memory.
_PROCESS_BYTES = 1_200_000_000  # Python, JAX, the compiler, and compressing frames
_CUDA_BYTES = 2_000_000_000  # its libraries
_RUN_BYTES = 400_000_000  # weights, emulators, and the batches of evaluation and the probe
_ENV_BYTES = 6_000_000  # an emulator, and its part of a rollout
_ENVS_PER_CORE = 8

# Allowances of disk.
_ATARI_FRAME_BYTES = 600  # compressed: 230 to 1,150 in random play, by game
_ROW_BYTES = 9  # an action, a reward and flags
_PRIORITY_BYTES = 4
_METRICS_LINE_BYTES = 1600
_MAX_ACTIONS = 18


def needs(cells: Cells, runs: int) -> Needs:
    """Of the most demanding pack of so many runs. One core drives the updates, and the others the emulators."""
    probe_bytes = max(map(_probe_bytes, cells.cells))
    data_bytes, replay_bytes, most_envs = 0, 0, 1
    kinds = {(c.config.settings.offline, c.config.settings.online, c.spec) for c in cells.cells}
    for offline, online, spec in kinds:
        most_envs = max(most_envs, 1 if offline.data else online.num_envs)
        if offline.data:
            source = cells.datasets.open(offline.data)
            data_bytes = max(data_bytes, _data_bytes(source, offline.percent))
        elif not online.rollouts:
            ring_bytes = ring.bytes_needed(replays.size_of_ring(online, spec), spec)
            replay_bytes = max(replay_bytes, ring_bytes)
    run_bytes = _RUN_BYTES + most_envs * _ENV_BYTES + probe_bytes
    fixed_bytes = _PROCESS_BYTES + data_bytes + runs * run_bytes
    cores = 1 + runs * -(-most_envs // _ENVS_PER_CORE)
    return Needs(cores, fixed_bytes + _CUDA_BYTES, fixed_bytes + runs * replay_bytes)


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


def disk(cells: Sequence[Cell]) -> tuple[int, str]:
    """In bytes and in words, once every run has finished. A run under way holds one checkpoint more."""
    rest, replay = map(sum, zip(*map(_disk_bytes, cells), strict=True))
    line = f"The finished sweep will take about {tqdm.format_sizeof(rest + replay, 'B')} of disk."
    if replay > rest / 3:
        line += f" Run.keep_final_replay = False drops {tqdm.format_sizeof(replay, 'B')} of that."
    return rest + replay, line


def _disk_bytes(cell: Cell) -> tuple[int, int]:
    """Of all but the replays, and of those."""
    settings, spec = cell.config.settings, cell.spec
    run, online = settings.run, settings.online
    is_atari = tiles.suits(spec)
    # Tracing a network for each number of actions would take seconds, for under 1% of its size.
    shapes = network_shapes(settings.agent, Spec(_MAX_ACTIONS) if is_atari else spec)
    weights_bytes = 4 * sum(leaf.size for leaf in jax.tree.leaves(shapes.params))
    kept = min(run.keep_checkpoints, run.iterations)
    total = kept * 4 * weights_bytes  # with the target and the optimizer's two moments
    total += (kept + 2) * run.iterations * _METRICS_LINE_BYTES
    if run.keep_weights_every:
        total += run.iterations // run.keep_weights_every * weights_bytes
    if cell.is_offline:
        return total, 0

    row_bytes = _ROW_BYTES + (_ATARI_FRAME_BYTES if is_atari else spec.frame_bytes)
    steps = run.iterations * online.iteration_steps
    if online.log_experience:
        total += steps * row_bytes
    if settings.probes_play:
        total += 2 * settings.probe.states * row_bytes  # the play that the states are drawn from
    replay_bytes = 0 if online.rollouts else kept * min(online.replay_frames, steps) * row_bytes
    if online.prioritized:
        replay_bytes += kept * online.replay_frames * _PRIORITY_BYTES
    return total, replay_bytes if run.keep_final_replay else 0
