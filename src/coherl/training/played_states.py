"""Probe states for a run that has no data. They come from play, and the run keeps them in its folder.

With that copy, a run can be probed without its environment, and resumes even if that does not repeat its play.
"""

import contextlib
import dataclasses
import zlib
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import gymnasium
import numpy as np

from coherl import envs, probe, replay
from coherl.backend import seeds
from coherl.data import cache, dataset, rows, store
from coherl.data.formats import native
from coherl.errors import require
from coherl.play import collect
from coherl.replay import Dataset
from coherl.runs.folder import RunFolder
from coherl.settings import Environment
from coherl.support import files
from coherl.support.messages import log
from coherl.training import probing
from coherl.training.probing import ProbeStates

# Play is longer than the states asked for, since many repeat, and long enough for more than an episode's start.
_STEPS_PER_STATE, _MIN_STEPS = 2, 1000
_CHUNK_ROWS = 1024


def of_random_play(environment: Environment, count: int, units: int) -> ProbeStates:
    """`count` states that depend on the game alone, so that all its runs and agents are compared alike."""
    probe.require_enough_states(count, units)
    standard = dataclasses.replace(
        environment, sticky=0.25, max_episode_steps=27_000, noop_frames=0, full_action_set=False
    )
    game, spec = str(standard.game), envs.spec(standard)
    steps = max(_STEPS_PER_STATE * count, _MIN_STEPS)

    def write(writer: store.Writer) -> None:
        rng = seeds.generator(0, seeds.Purpose.PROBE, 1)  # no run plays from this stream
        collect.record(writer, standard, steps, rng)
        writer.commit({"policy": "random"} | collect.protocol(standard))

    if ":" in game or envs.users_modules(standard):  # its code may have changed since
        stored = store.temporary(spec, game, write)
    else:
        packages = ["ale-py", "gymnasium", "numpy"] + (["minatar"] if "MinAtar/" in game else [])
        maker = [repr(gymnasium.registry.get(game)), *map(metadata.version, packages)]
        made_of = [collect.protocol(standard), steps, maker]
        stored = cache.rows(f"{game}: {steps:,} random steps to probe", made_of, spec, game, write)
    log.info(f"The probe covers {steps:,} steps of random play, the same for every run of {game}.")
    play = dataset.from_source(native.of_stored(Path("random play"), stored), 100)
    return _fewest_repeats(play, count)


def keep_random_play(states: ProbeStates, folder: RunFolder, run_id: str | None) -> None:
    play = states.dataset
    with _keeping(play, folder, run_id) as writer:
        writer.merge(store.Stored({}, play.spec, play.frames, play.columns))


def keep_own_play(play: Dataset, count: int, folder: RunFolder, run_id: str | None) -> None:
    """Keeps some of a replay's states, as a dataset in which each is a fragment of its own."""
    drawn, spec = probing.draw(play.state_rows(), count), play.spec
    with _keeping(play, folder, run_id) as writer:
        for start in range(0, len(drawn), _CHUNK_ROWS):
            stacks = np.moveaxis(play.states(drawn[start : start + _CHUNK_ROWS]), -1, 1)
            flags = np.zeros(stacks.shape[:2], np.uint8)
            flags[:, -1] = rows.CUT  # so only a fragment's last row has a whole stack
            columns = rows.Columns(np.zeros(flags.size), np.zeros(flags.size), flags.ravel())
            writer.append(rows.Rows(stacks.reshape(-1, *spec.frame_shape), columns))


@contextlib.contextmanager
def _keeping(play: Dataset, folder: RunFolder, run_id: str | None) -> Iterator[store.Writer]:
    path = folder.probe_states
    files.remove_folder(path)  # from an iteration that was not saved
    with files.staged_folder(path) as draft, store.Writer(draft, play.spec, play.game) as writer:
        yield writer
        writer.commit({"run_id": run_id})


def kept(
    folder: RunFolder, run_id: str | None, play: str, count: int, units: int, percent: float = 100
) -> ProbeStates:
    """The states in a run's folder. `play` is its `Probe.play`."""
    path = folder.probe_states
    require(path.is_dir(), f"{path} is missing, and held the run's probe states. Put it back.")
    owner = store.read(path).manifest["origin"].get("run_id")
    require(owner == run_id, f"{path} holds the states of another run. Put this run's own back.")
    if play == "own":
        return probing.choose(replay.load(path, percent), count, units)
    probe.require_enough_states(count, units)
    return _fewest_repeats(replay.load(path), count)


def _fewest_repeats(play: Dataset, count: int) -> ProbeStates:
    """Random play keeps returning to the same states, and a state that is there twice has half its leverage."""
    flags, candidates = play.columns.flags, play.state_rows()
    chunks = np.split(np.arange(len(flags)), range(_CHUNK_ROWS, len(flags), _CHUNK_ROWS))
    checksums = np.array(
        [zlib.crc32(frame.tobytes()) for chunk in chunks for frame in play.frames.get(chunk)]
    )
    stacks = rows.states(checksums.__getitem__, flags, candidates, play.spec.stack)  # [N, stack]
    distinct = np.sort(candidates[np.unique(stacks, axis=0, return_index=True)[1]])
    drawn = probing.draw(distinct, count)
    if len(drawn) < count:
        log.info(f"Only {len(drawn):,} of the probe's {count:,} states are distinct.")
        repeats = probing.draw(np.setdiff1d(candidates, distinct), count - len(drawn))
        drawn = np.union1d(drawn, repeats)
    return ProbeStates(play, drawn, drawn)
