"""Choosing a fixed set of states, and measuring an agent's features on them.

A run that has no data takes them from play, and keeps them in its folder. With that copy, it can be probed without
its environment, and resumes even if that does not repeat its play.
"""

import collections
import contextlib
import dataclasses
import zlib
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import gymnasium
import jax
import numpy as np

from coherl import envs, probe, replay
from coherl.agents import Agent, Params, core
from coherl.agents.networks import FEATURES
from coherl.backend import seeds
from coherl.batch import Spec
from coherl.data import alignment, cache, dataset, rows, store
from coherl.data.formats import native
from coherl.data.formats.source import Source
from coherl.data.rows import LAST, Window, transitions
from coherl.errors import require
from coherl.play import collect
from coherl.probe import diagnostics, fitting, matrix, measuring
from coherl.replay import Dataset
from coherl.runs.folder import Metrics, RunFolder
from coherl.settings import Environment, Probe
from coherl.support import files, progress
from coherl.support.messages import log

_BATCH_STATES = 128
_PAIRS = 1024  # behind `feature_dot`: each costs one more pass through the network

Decode = Callable[[np.ndarray], np.ndarray]  # from rows to states
Activity = dict[str, np.ndarray]  # by layer, each unit's summed absolute activation
# Play is longer than the states asked for, since many repeat, and long enough for more than an episode's start.
_STEPS_PER_STATE, _MIN_STEPS = 2, 1000
_CHUNK_ROWS = 1024


class Findings(NamedTuple):
    features: np.ndarray  # [states, units] of the layer that was probed
    result: probe.Result
    dormancy: dict[str, float]  # of each layer, and of the network


@dataclasses.dataclass(frozen=True)
class ProbeStates:
    """Rows of a dataset. They are decoded batch by batch, since 2^15 Atari states would take 0.9 GB."""

    dataset: Dataset
    rows: np.ndarray
    rows_in_whole: np.ndarray  # the same, unless the dataset is an excerpt
    reward_rows_early: int | None = 0  # see `alignment.rows_early`
    _warned: list[str] = dataclasses.field(default_factory=list, compare=False)

    def measure(self, agent: Agent, spec: Spec, params: Params, settings: Probe) -> Metrics:
        """For training, which warns once: after that, `rare_unit_sets_max` in the metrics tells."""
        found = self.examine(agent, spec, params, settings.cutoff)
        if found.result.warnings and not self._warned:
            self._warned.extend(found.result.warnings)
            log.warning(f"From the probe, shown once: {' '.join(self._warned)}")
        fit = fitting.summary(matrix.of(found.features), found.result, self.returns(agent))
        line = found.result.summary() | found.dormancy | fit
        for layer in settings.layers:
            summary = self.examine(agent, spec, params, settings.cutoff, layer).result.summary()
            # A layer's dormancy counts channels, where its summary would count positions too.
            line |= {f"{layer}/{name}": value for name, value in summary.items()} | found.dormancy
        return line

    def examine(
        self, agent: Agent, spec: Spec, params: Params, cutoff: float | None, layer: str = FEATURES
    ) -> Findings:
        # Positions in `rows`, evenly spread, of states whose successor was recorded.
        going_on = np.flatnonzero(self.dataset.columns.flags[self.rows] & LAST == 0)
        paired = going_on[np.linspace(0, len(going_on) - 1, min(len(going_on), _PAIRS)).astype(int)]
        units = core.units(agent, spec, layer)
        with progress.track("Probing", len(self.rows) + len(paired), "states") as advance:

            def look_at(decode: Decode, rows: np.ndarray) -> tuple[np.ndarray, Activity]:
                found = np.empty((len(rows), units), np.float32)
                activity: Activity = collections.defaultdict(lambda: np.zeros(1))
                for start in range(0, len(rows), _BATCH_STATES):
                    part = rows[start : start + _BATCH_STATES]
                    # Every batch has one shape, so it compiles once.
                    states = decode(np.resize(part, _BATCH_STATES))
                    view = jax.device_get(core.view(agent, spec, (layer,), params, states))
                    found[start : start + len(part)] = view.layers[layer][: len(part)]
                    for name, channels in view.activity.items():
                        activity[name] = activity[name] + channels[: len(part)].sum(0, np.float64)
                    advance(len(part))
                return found, activity

            features, activity = look_at(self.dataset.states, self.rows)
            successors, _ = look_at(self._next_states, self.rows[paired])
        dot = diagnostics.feature_dot([features[paired]], [successors]) if len(paired) else None
        result = measuring.measure(matrix.of(features), cutoff)
        result = dataclasses.replace(result, feature_dot=dot)
        return Findings(features, result, diagnostics.dormancy(activity))

    def returns(self, agent: Agent) -> np.ndarray:
        """[N] that the data logged after the states, discounted and clipped as for `agent`. NaN where unknown."""
        if self.reward_rows_early is None:
            return np.full(len(self.rows), np.nan)
        clip, are_early = bool(agent.clip_rewards), bool(self.reward_rows_early)
        return self.dataset.discounted_returns(
            self.rows_in_whole, agent.gamma, clip=clip, are_early=are_early
        )

    def decode(self, rows_in_whole: np.ndarray) -> np.ndarray:
        """The states of some of `self.rows_in_whole`."""
        return self.dataset.states(self.rows[np.searchsorted(self.rows_in_whole, rows_in_whole)])

    def _next_states(self, rows: np.ndarray) -> np.ndarray:
        data = self.dataset
        return transitions(data.frames.get, data.columns, rows, Window(data.spec.stack)).next_state


def most_units(agent: Agent, spec: Spec, settings: Probe) -> int:
    """Of any layer that is probed. The probe needs at least as many states."""
    further = [core.units(agent, spec, layer) for layer in settings.layers]
    return max([agent.network(spec).torso.width, *further])


def choose(dataset: Dataset, count: int, units: int) -> ProbeStates:
    """`count` states that depend on the data alone, so that all runs and agents on it are compared alike."""
    rows = draw(dataset.state_rows(), count)
    return _enough(ProbeStates(dataset, rows, rows), count, units)


def choose_in(
    source: Source, percent: float, count: int, units: int, rom: str | None = None
) -> ProbeStates:
    """The same states as `choose` takes, from data that is only probed. Keeps no other frames.

    Its rewards are moved only when returns are summed, so that the same states always have the same fingerprint.
    """
    early = alignment.rows_early(source, rom)
    if early is None:
        log.warning(f"the rewards in {source.path} may be one row early, so no returns are fitted.")
    return _enough(ProbeStates(*dataset.excerpt(source, percent, count, draw), early), count, units)


def _enough(states: ProbeStates, count: int, units: int) -> ProbeStates:
    found = len(states.rows)
    probe.require_enough_states(found, units)
    if found < count:
        log.info(f"The data has only {found:,} of the probe's {count:,} states: using them all.")
    return states


def draw(rows: np.ndarray, count: int) -> np.ndarray:
    """Uniform and without replacement: a repeated state would halve its own leverage."""
    rng = seeds.generator(0, seeds.Purpose.PROBE)
    return np.sort(rng.choice(rows, min(count, len(rows)), replace=False))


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
    drawn, spec = draw(play.state_rows(), count), play.spec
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


def kept_states(
    folder: RunFolder, run_id: str | None, play: str, count: int, units: int, percent: float = 100
) -> ProbeStates:
    """The states in a run's folder. `play` is its `Probe.play`."""
    path = folder.probe_states
    require(path.is_dir(), f"{path} is missing, and held the run's probe states. Put it back.")
    owner = store.read(path).manifest["origin"].get("run_id")
    require(owner == run_id, f"{path} holds the states of another run. Put this run's own back.")
    if play == "own":
        return choose(replay.load(path, percent), count, units)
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
    drawn = draw(distinct, count)
    if len(drawn) < count:
        log.info(f"Only {len(drawn):,} of the probe's {count:,} states are distinct.")
        repeats = draw(np.setdiff1d(candidates, distinct), count - len(drawn))
        drawn = np.union1d(drawn, repeats)
    return ProbeStates(play, drawn, drawn)
