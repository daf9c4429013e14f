"""Recording play as a dataset."""

from pathlib import Path
from typing import Any

import numpy as np

from coherl import envs, files, progress
from coherl.loops import play, seeds
from coherl.loops.settings import Environment
from coherl.replay import store
from coherl.replay.rows import CUT, LAST, Columns, Rows

_MAX_ENVS = 8
_STEPS_PER_ENV = 10_000  # each environment adds one cut episode, so short recordings use few


def collect(
    folder: Path,
    environment: Environment,
    steps: int,
    seed: int,
    greedy: play.Greedy | None = None,
    epsilon: float = 1.0,
    origin: dict[str, Any] | None = None,
) -> None:
    """Writes exactly `steps` rows, episode after episode. Without `greedy` the policy is uniform."""
    assert environment.game is not None
    files.require_vacant(folder)
    num_envs = min(max(steps // _STEPS_PER_ENV, 1), _MAX_ENVS)
    episodes: list[list[tuple[np.ndarray, ...]]] = [[] for _ in range(num_envs)]
    with (
        play.players(environment, num_envs, seeds.generator(seed, seeds.Purpose.PLAY)) as players,
        files.staged_folder(folder) as scratch,
        store.Writer(scratch, envs.spec(environment.game), environment.game) as writer,
        progress.track(f"Recording {environment.game}", steps, "steps") as advance,
    ):
        for done in range(0, steps, num_envs):
            step = players.step(greedy, epsilon)
            recorded = min(num_envs, steps - done)
            for env in range(recorded):
                episodes[env].append(step.row(env))
                if step.ended[env]:
                    write_episode(writer, episodes[env])
            advance(recorded)
        for unfinished in filter(None, episodes):
            write_episode(writer, unfinished)
        rom_md5 = envs.rom_md5(environment.game, environment.rom)
        played = {"policy": "random", "epsilon": epsilon, "seed": seed, "rom_md5": rom_md5}
        writer.commit(played | vars(environment) | (origin or {}))


def write_episode(writer: store.Writer, episode: list[tuple[np.ndarray, ...]]) -> None:
    """Appends an episode's rows and empties the list. An unfinished episode is marked as cut."""
    frames, action, reward, flags = map(np.stack, zip(*episode, strict=True))
    if not flags[-1] & LAST:
        flags[-1] |= CUT
    writer.append(Rows(frames, Columns(action, reward, flags)))
    episode.clear()
