"""What a sweep will cost: the disk that its runs will fill, and the time that they still need."""

import functools
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from tqdm import tqdm

from coherl.batch import Spec
from coherl.data import tiles
from coherl.sweeps.status import Status, duration

if TYPE_CHECKING:  # they load JAX, which --status does without
    from coherl.agents import Agent
    from coherl.sweeps.cells import Cell

_ATARI_FRAME_BYTES = 600  # compressed: 230 to 1,150 in random play, by game
_ROW_BYTES = 9  # an action, a reward and flags
_PRIORITY_BYTES = 4
_METRICS_LINE_BYTES = 1400
_MAX_ACTIONS = 18


class Disk(NamedTuple):
    total_bytes: int
    replay_bytes: int  # the part that `Run.keep_final_replay = False` would free

    def __str__(self) -> str:
        total, replays = (tqdm.format_sizeof(size, "B") for size in self)
        line = f"The finished sweep will take about {total} of disk."
        if self.replay_bytes > self.total_bytes / 4:
            line += (
                f" Replays are {replays} of that. Run.keep_final_replay = False drops each when "
                "its run ends, and the run can then not be given more iterations."
            )
        return line


def disk(cells: Sequence["Cell"]) -> Disk:
    """Once every run has finished. A run under way holds one checkpoint more."""
    each = [_disk_of(cell) for cell in cells]
    return Disk(sum(one.total_bytes for one in each), sum(one.replay_bytes for one in each))


def seconds_left(statuses: Sequence[Status]) -> float | None:
    """For all runs, one after the other. One that has no rate yet is taken to be as fast as the median run."""
    measured = [seconds for each in statuses if (seconds := each.progress.iteration_seconds)]
    if not measured:
        return None
    usual = statistics.median(measured)
    return sum(status.seconds_left or status.iterations_left * usual for status in statuses)


def time_left(statuses: Sequence[Status]) -> str | None:
    seconds = seconds_left(statuses)
    if not seconds:
        return None
    line = f"At the measured rates, {duration(seconds)} of training remain"
    running = [status for status in statuses if status.state == "running"]
    if len(running) < 2:
        return f"{line}."
    longest = max(status.seconds_left or 0 for status in running)
    return f"{line}: {duration(max(seconds / len(running), longest))} with {len(running):,} runs at a time."


def _disk_of(cell: "Cell") -> Disk:
    settings, spec = cell.config.settings, cell.spec
    run, online = settings.run, settings.online
    is_atari = tiles.suits(spec)
    # Tracing a network for each number of actions would take seconds, for under 1% of its size.
    weights_bytes = _weights_bytes(settings.agent, Spec(_MAX_ACTIONS) if is_atari else spec)
    kept = min(run.keep_checkpoints, run.iterations)
    total = kept * 4 * weights_bytes  # with the target and the optimizer's two moments
    total += (kept + 2) * run.iterations * _METRICS_LINE_BYTES
    if run.keep_weights_every:
        total += run.iterations // run.keep_weights_every * weights_bytes
    if cell.is_offline:
        return Disk(total, 0)

    row_bytes = _ROW_BYTES + (_ATARI_FRAME_BYTES if is_atari else spec.frame_bytes)
    steps = run.iterations * online.iteration_steps
    if online.log_experience:
        total += steps * row_bytes
    if settings.probes_play:
        total += 2 * settings.probe.states * row_bytes  # the play that the states are drawn from
    replay_bytes = 0 if online.rollouts else kept * min(online.replay_frames, steps) * row_bytes
    if online.prioritized:
        replay_bytes += kept * online.replay_frames * _PRIORITY_BYTES
    return Disk(total + replay_bytes, replay_bytes) if run.keep_final_replay else Disk(total, 0)


@functools.cache
def _weights_bytes(agent: "Agent", spec: Spec) -> int:
    from coherl.agents.core import num_weights

    return 4 * num_weights(agent, spec)
