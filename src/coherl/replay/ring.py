"""The online replay: the latest rows of play, each frame once, sampled uniformly or by priority."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from coherl.batch import Batch, Spec
from coherl.errors import UserError
from coherl.replay import priorities, rows, store
from coherl.replay.formats.source import CHUNK_ROWS
from coherl.replay.rows import CUT, FIRST, LAST, Columns, Rows, Window

_MAX_DRAWS = 1000


class Sample(NamedTuple):
    rows: np.ndarray  # [B]
    batch: Batch
    weights: np.ndarray  # [B] importance weights


class Ring:
    """Like Dopamine's buffer, it spends `stack - 1` blank rows ahead of each episode.

    Nothing reads those rows. They keep capacity and warm-up, which count rows, the same as Dopamine's.
    """

    def __init__(self, capacity: int, spec: Spec, window: Window, *, prioritized: bool = False) -> None:
        self._spec, self._window, self._capacity = spec, window, capacity
        self._frames = np.zeros((capacity, *spec.frame_shape), spec.dtype)
        self._columns = Columns(
            np.zeros(capacity, np.int32), np.zeros(capacity, np.float32), np.full(capacity, CUT, np.uint8)
        )
        self._tree = priorities.SumTree(capacity) if prioritized else None
        self._max_priority = 1.0
        self._newest_runs_on = False  # its CUT flag stands for the cursor, and goes when the next row comes
        self.added_rows = 0

    @staticmethod
    def bytes_needed(capacity: int, spec: Spec) -> int:
        return capacity * (spec.frame_bytes + 18)  # the columns and the priorities

    def __len__(self) -> int:
        return min(self.added_rows, self._capacity)

    def add(self, frame: np.ndarray, action: int, reward: float, flags: int) -> None:
        if flags & FIRST:
            for _ in range(self._spec.stack - 1):
                self._put(0, 0, 0.0, CUT, priority=0.0)
        elif self._newest_runs_on:
            self._columns.flags[(self.added_rows - 1) % self._capacity] ^= CUT
        self._newest_runs_on = not flags & LAST
        self._put(frame, action, reward, flags | CUT * self._newest_runs_on, self._max_priority)

    def sample(self, rng: np.random.Generator, batch_size: int) -> Sample:
        """Draws with replacement; by priority, once from each of `batch_size` equal strata."""
        if self._tree is None:
            drawn = rng.integers(len(self), size=batch_size)
        else:
            drawn = self._tree.find((np.arange(batch_size) + rng.random(batch_size)) / batch_size)
        for _ in range(_MAX_DRAWS):
            invalid = ~rows.has_transition(self._columns.flags, drawn, self._window)
            if not (count := int(invalid.sum())):
                break
            drawn[invalid] = self._tree.find(rng.random(count)) if self._tree else rng.integers(len(self), size=count)
        else:
            raise UserError(
                f"The replay's {len(self):,} rows hold next to no whole {self._window.n_step}-step transition. "
                "Raise Online.warmup_steps, Online.replay_frames or Environment.max_episode_steps."
            )
        batch = rows.transitions(self._frames.__getitem__, self._columns, drawn, self._window)
        if self._tree is None:
            return Sample(drawn, batch, np.ones(batch_size, np.float32))
        return Sample(drawn, batch, priorities.importance_weights(self._tree.leaves[drawn]))

    def prioritize(self, drawn: np.ndarray, td_losses: np.ndarray) -> None:
        assert self._tree is not None
        values = priorities.from_losses(td_losses)
        self._tree.set(drawn, values)
        self._max_priority = max(self._max_priority, float(values.max()))

    def state_rows(self) -> np.ndarray:
        held = np.arange(len(self))
        return held[rows.has_state(self._columns.flags, held, self._spec.stack)]

    def states(self, state_rows: np.ndarray) -> np.ndarray:
        return rows.states(self._frames.__getitem__, self._columns.flags, state_rows, self._spec.stack)

    def save(self, folder: Path) -> None:
        """Writes the rows as they lie, compressed a chunk at a time, so that no second copy is ever held."""
        with store.Writer(folder, self._spec, game=None) as writer:
            for part in self._chunks():
                writer.append(Rows(self._frames[part], Columns(*(column[part] for column in self._columns))))
            writer.commit({"ring": [self.added_rows, self._newest_runs_on, self._max_priority]})
        if self._tree is not None:
            (folder / "priorities.safetensors").write_bytes(safetensors.numpy.save({"leaves": self._tree.leaves}))

    def restore(self, folder: Path) -> None:
        stored = store.read(folder, verify_up_to_bytes=0)  # the checkpoint has checksums of its own
        self.added_rows, self._newest_runs_on, self._max_priority = stored.manifest["origin"]["ring"]
        for part in self._chunks():
            self._frames[part], columns = stored.rows(part.start, part.stop)
            for column, values in zip(self._columns, columns, strict=True):
                column[part] = values
        if self._tree is not None:
            self._tree.restore(safetensors.numpy.load_file(folder / "priorities.safetensors")["leaves"])

    def _chunks(self) -> list[slice]:
        return [slice(start, min(start + CHUNK_ROWS, len(self))) for start in range(0, len(self), CHUNK_ROWS)]

    def _put(self, frame: np.ndarray | int, action: int, reward: float, flags: int, priority: float) -> None:
        row = self.added_rows % self._capacity
        self._frames[row] = frame
        self._columns.action[row], self._columns.reward[row], self._columns.flags[row] = action, reward, flags
        if self._tree is not None:
            self._tree.set(row, priority)
        self.added_rows += 1
