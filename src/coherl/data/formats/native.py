"""coherl's own format as a source."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, get_args

import numpy as np

from coherl import games, upgrade
from coherl.data import steps, store
from coherl.data.formats import source
from coherl.data.formats.source import Rewards, Source, Span
from coherl.data.rows import Columns, one_row_later
from coherl.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Native(Source):
    stored: store.Stored

    def identity(self) -> object:
        return self.stored.manifest

    def with_rewards(self, rewards: Rewards) -> "Native":
        """The files stay as they are: moved rewards are held in memory."""
        if self.rewards == "moved":
            return self
        columns = self.stored.columns
        if rewards == "moved":
            columns = columns._replace(reward=one_row_later(columns.reward, columns.flags))
        return replace(self, rewards=rewards, stored=replace(self.stored, columns=columns))

    def of_game(self, game: str) -> "Native":
        if self.game or not games.find(game):
            return self
        spec = replace(self.spec, num_actions=games.spec(game).num_actions)
        protocol = _protocol(game, self.stored.manifest["origin"])
        return replace(self, game=game, spec=spec, protocol=protocol)

    def select(self, percent: float | Fraction) -> list[Span]:
        flags = self.stored.columns.flags
        if shard_rows := self.stored.manifest["shard_rows"]:
            shards = np.split(flags, np.cumsum(shard_rows)[:-1])
            counts = {f"shard {n}": steps.count(each) for n, each in enumerate(shards)}
        else:
            counts = source.equal_blocks(steps.count(flags))
        return source.leading_spans(counts, percent, flags)

    def outline(self, span: Span) -> tuple[np.ndarray, Columns]:
        numbers = span.numbers()
        return numbers, self.stored.columns.at(numbers)

    def frames(self, shard: str, numbers: np.ndarray) -> Iterator[np.ndarray]:
        return map(self.stored.frames.get, source.in_chunks(numbers))

    def verify(self) -> None:
        store.read(self.path, verify_up_to_bytes=math.inf)


def holds(folder: Path) -> bool:
    return (folder / store.MANIFEST).is_file()


def recognize(folder: Path) -> Native | None:
    return of_stored(folder, store.read(folder)) if holds(folder) else None


def of_stored(path: Path, stored: store.Stored) -> Native:
    game, origin = stored.manifest["game"], stored.manifest["origin"]
    camera = origin.get("camera")
    return Native(
        format="coherl",
        path=path,
        files=[path / store.MANIFEST],  # it holds the checksums of the others
        game=game,
        spec=stored.spec,
        rom_md5=origin.get("rom_md5"),
        protocol=_protocol(game, origin),
        spaces=origin.get("spaces"),
        rewards=origin["rewards"] if origin.get("rewards") in get_args(Rewards) else None,
        camera=tuple(map(str, camera)) if isinstance(camera, list) else Source.camera,
        shortfall=_of_growing_log(path.resolve(), origin.get("run_id")),
        stored=stored,
    )


def _protocol(game: str | None, origin: dict[str, Any]) -> dict[str, Any]:
    of_atari = ["sticky", "noop_frames", "full_action_set", "max_pool", "mode", "difficulty"]
    names = of_atari if games.find(game or "") else ["layout"]
    if origin.get("env_spec"):
        names.append("env_spec")
    if "converted_from" in origin:  # the cap of a recording is no rule of its environment
        names.append("max_episode_steps")
    return {name: origin[name] for name in names if name in origin}


def _of_growing_log(path: Path, run_id: str | None) -> str | None:
    """A log of experience lies in the folder of the run that writes it, though it can do without."""
    if path.name != "experience":
        return None
    with contextlib.suppress(UserError, OSError, LookupError, ValueError):
        record = upgrade.RUN.read(path.parent / "run.json")
        planned = int(record["settings"]["Run.iterations"])
        done = (path.parent / "metrics.jsonl").read_bytes().count(b'{"iteration"')
        if record["id"] == run_id and done < planned:
            return f"is still growing: its run has done {done} of {planned} iterations."
    return None
