"""Recording play as a dataset."""

from pathlib import Path
from typing import Any

import numpy as np

from coherl import envs
from coherl.backend import seeds
from coherl.data import store
from coherl.data.rows import CUT, FINAL, Columns, Rows
from coherl.envs import roms
from coherl.play import acting
from coherl.settings import Environment
from coherl.support import files, progress

_MAX_ENVS = 8
_STEPS_PER_ENV = 10_000  # each environment adds one cut episode, so short recordings use few


def collect(
    folder: Path,
    environment: Environment,
    steps: int,
    seed: int,
    greedy: acting.Greedy | None = None,
    epsilon: float = 1.0,
    origin: dict[str, Any] | None = None,
) -> None:
    """Records exactly `steps` steps, episode after episode. Without `greedy` the policy is uniform."""
    assert environment.game is not None
    spec, rng = envs.spec(environment), seeds.generator(seed, seeds.Purpose.PLAY)
    with files.new_folder(folder) as draft, store.Writer(draft, spec, environment.game) as writer:
        record(writer, environment, steps, rng, greedy, epsilon)
        how = {"policy": "random", "epsilon": epsilon, "seed": seed}
        writer.commit(how | protocol(environment) | (origin or {}))


def record(
    writer: store.Writer,
    environment: Environment,
    steps: int,
    rng: np.random.Generator,
    greedy: acting.Greedy | None = None,
    epsilon: float = 1.0,
) -> None:
    """Appends the rows of so many steps, and does not commit them."""
    num_envs = min(max(steps // _STEPS_PER_ENV, 1), _MAX_ENVS)
    episodes: list[list[acting.Step]] = [[] for _ in range(num_envs)]
    with (
        acting.players(environment, [rng] * num_envs) as players,
        progress.track(f"Recording {environment.game}", steps, "steps") as advance,
    ):
        for done in range(0, steps, num_envs):
            team = players[: steps - done]
            acting.act(team, greedy, epsilon, rng)
            for player, episode in zip(team, episodes, strict=False):
                episode.append(player.receive())
                if episode[-1].ended:
                    write_episode(writer, episode)
            advance(len(team))
        for unfinished in filter(None, episodes):
            write_episode(writer, unfinished)


def protocol(environment: Environment) -> dict[str, Any]:
    """How the play was set up, for a dataset's origin. A checksum stands for the ROM, whose path is private."""
    shared = {name: value for name, value in vars(environment).items() if name != "rom"}
    return shared | {"rom_md5": roms.md5(environment.game, environment.rom)}


def write_episode(writer: store.Writer, episode: list[acting.Step]) -> None:
    """Appends an episode's rows and empties the list. An unfinished episode is marked as cut."""
    last = episode.pop()
    if last.final_frame is None:
        episode.append(last if last.ended else last._replace(flags=last.flags | CUT))
    else:
        final = acting.Step(last.final_frame, action=0, reward=0.0, flags=CUT | FINAL)
        episode += [last._replace(flags=last.flags & ~CUT), final]
    frames, action, reward, flags, _ = zip(*episode, strict=True)
    writer.append(Rows(np.array(frames), Columns(*map(np.array, (action, reward, flags)))))
    episode.clear()
