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
from coherl.batch import Spec
from coherl.data import steps, store
from coherl.data.formats.source import (
    CHUNK_ROWS,
    Files,
    Rewards,
    Span,
    leading_blocks,
    leading_spans,
)
from coherl.data.rows import Columns, Rows, one_row_later
from coherl.errors import UserError


@dataclass(frozen=True)
class Native:
    path: Path
    stored: store.Stored
    format: str = "coherl"

    @property
    def files(self) -> list[Path]:
        return [self.path / store.MANIFEST]  # it holds the checksums of the others

    @property
    def game(self) -> str | None:
        return self.stored.manifest["game"]

    @property
    def spec(self) -> Spec:
        return self.stored.spec

    @property
    def rom_md5(self) -> str | None:
        return self.stored.manifest["origin"].get("rom_md5")

    @property
    def protocol(self) -> dict[str, Any]:
        origin = self.stored.manifest["origin"]
        is_atari = games.find(self.game or "")
        names = ["sticky", "noop_frames", "full_action_set", "max_pool"] if is_atari else ["layout"]
        if origin.get("env_spec"):
            names.append("env_spec")
        if "converted_from" in origin:  # the cap of a recording is no rule of its environment
            names.append("max_episode_steps")
        return {name: origin[name] for name in names if name in origin}

    @property
    def spaces(self) -> dict[str, Any] | None:
        return self.stored.manifest["origin"].get("spaces")

    @property
    def rewards(self) -> Rewards | None:
        recorded = self.stored.manifest["origin"].get("rewards")
        return recorded if recorded in get_args(Rewards) else None

    @property
    def shortfall(self) -> str | None:
        """A log of experience lies in the folder of the run that writes it."""
        path, run_id = self.path.resolve(), self.stored.manifest["origin"].get("run_id")
        # The log can do without its run.
        with contextlib.suppress(UserError, OSError, LookupError, ValueError):
            record = upgrade.RUN.read(path.parent / "run.json")
            done = (path.parent / "metrics.jsonl").read_bytes().count(b'{"iteration"')
            planned = int(record["settings"]["Run.iterations"])
            if path.name == "experience" and record["id"] == run_id and done < planned:
                return f"is still growing: its run has done {done} of {planned} iterations. Let it finish."
        return None

    @property
    def camera(self) -> tuple[str, ...]:
        traits = self.stored.manifest["origin"].get("camera")
        return tuple(map(str, traits)) if isinstance(traits, list) else Files.camera

    def identity(self) -> object:
        return self.stored.manifest

    def with_rewards(self, rewards: Rewards) -> "Native":
        """The files stay as they are: moved rewards are held in memory."""
        if self.rewards == "moved":
            return self
        manifest, columns = self.stored.manifest, self.stored.columns
        if rewards == "moved":
            columns = columns._replace(reward=one_row_later(columns.reward, columns.flags))
        manifest = manifest | {"origin": manifest["origin"] | {"rewards": rewards}}
        return replace(self, stored=replace(self.stored, manifest=manifest, columns=columns))

    def of_game(self, game: str) -> "Native":
        if self.game or not games.find(game):
            return self
        spec = replace(self.spec, num_actions=games.spec(game).num_actions)
        manifest = self.stored.manifest | {"game": game}
        return replace(self, stored=replace(self.stored, manifest=manifest, spec=spec))

    def select(self, percent: float | Fraction) -> list[Span]:
        flags, shard_rows = self.stored.columns.flags, self.stored.manifest["shard_rows"]
        if not shard_rows:
            return leading_blocks(flags, percent)
        shards = enumerate(np.split(flags, np.cumsum(shard_rows)[:-1]))
        return leading_spans(
            {f"shard {n}": steps.count(each) for n, each in shards}, percent, flags
        )

    def outline(self, span: Span) -> tuple[np.ndarray, Columns]:
        numbers = span.numbers()
        return numbers, self.stored.columns.at(numbers)

    def read(self, span: Span) -> Iterator[Rows]:
        for first, stop in span.pieces:
            for start in range(first, stop, CHUNK_ROWS):
                yield self.stored.rows(start, min(start + CHUNK_ROWS, stop))

    def verify(self) -> None:
        store.read(self.path, verify_up_to_bytes=math.inf)


def holds(folder: Path) -> bool:
    return (folder / store.MANIFEST).is_file()


def recognize(folder: Path) -> Native | None:
    return Native(folder, store.read(folder)) if holds(folder) else None
