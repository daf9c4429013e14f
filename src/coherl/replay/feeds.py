"""Uniform minibatches from a dataset for a compiled loop: resident on the device, or streamed to it.

Batch number `tick` depends only on the key and the tick, so both feeds give the same batches.
"""

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple

import jax
import numpy as np
from jax import Array

from coherl import memory
from coherl.batch import AnyArray, Batch
from coherl.errors import require
from coherl.replay import rows
from coherl.replay.dataset import Dataset
from coherl.replay.rows import Columns, Window
from coherl.replay.tiles import Frames

Placement = Literal["auto", "device", "stream"]

_DEVICE_SHARE = 0.6  # of free memory; the rest is for the networks and the probe
_STREAM_BYTES = 64 << 20  # of batches in one transfer


def _draw(key: Array, tick: Array, count: int, batch_size: int) -> Array:
    return jax.random.randint(jax.random.fold_in(key, tick), (batch_size,), 0, count)


class Resident(NamedTuple):
    """The compressed dataset on the device. Batches are drawn and decoded inside the compiled loop."""

    frames: Frames
    columns: Columns
    valid_rows: AnyArray
    key: Array

    def batch(self, tick: Array, offset: Array, window: Window, batch_size: int) -> Batch:
        drawn = self.valid_rows[_draw(self.key, tick, len(self.valid_rows), batch_size)]
        return rows.transitions(self.frames.get, self.columns, drawn, window)


class Streamed(NamedTuple):
    """One dispatch's batches, built on the host."""

    batches: Batch  # each field [updates, B, ...]

    def batch(self, tick: Array, offset: Array, window: Window, batch_size: int) -> Batch:
        return Batch(*(field[offset] for field in self.batches))


class Feed:
    """Splits updates into dispatches, and supplies each with its data."""

    def __init__(
        self,
        dataset: Dataset,
        window: Window,
        batch_size: int,
        key: Array,
        dispatch_updates: int,
        placement: Placement = "auto",
        device_bytes: int | None = None,
    ) -> None:
        self._dataset, self._window, self._batch_size, self._key = dataset, window, batch_size, key
        self._valid_rows = dataset.transition_rows(window)
        require(
            len(self._valid_rows),
            f"The {len(dataset):,} frames selected from {dataset.path} hold no whole {window.n_step}-step "
            "transition. Raise --percent, or collect more steps.",
        )
        needed = dataset.nbytes + self._valid_rows.nbytes
        budget = _free_device_bytes() if device_bytes is None else device_bytes
        require(
            placement != "device" or needed <= budget,
            f"The data needs {memory.describe(needed)} on the device, and its budget (Offline.device_bytes) is "
            f"{memory.describe(budget)}.\nSet Offline.placement = 'stream', or lower --percent.",
        )
        self.resident: Resident | None = None
        if placement == "stream" or needed > budget:
            batch_bytes = 2 * batch_size * window.stack * dataset.spec.frame_bytes
            dispatch_updates = min(dispatch_updates, max(_STREAM_BYTES // batch_bytes, 1))
        else:
            self.resident = jax.device_put(Resident(dataset.frames, dataset.columns, self._valid_rows, key))
        self.dispatch_updates = dispatch_updates

    def dispatches(self, ticks: range) -> Iterator[tuple[range, Resident | Streamed]]:
        parts = (ticks[start : start + self.dispatch_updates] for start in range(0, len(ticks), self.dispatch_updates))
        if self.resident is not None:
            yield from ((part, self.resident) for part in parts)
            return
        with ThreadPoolExecutor(1) as pool:  # builds the next dispatch while the caller runs this one
            upcoming = pool.submit(self._stream, ticks.start)
            for part in parts:
                ready = upcoming.result()
                if part.stop < ticks.stop:
                    upcoming = pool.submit(self._stream, part.stop)
                yield part, ready

    def _stream(self, first_tick: int) -> Streamed:
        ticks = np.arange(first_tick, first_tick + self.dispatch_updates, dtype=np.int32)
        drawn = self._valid_rows[np.asarray(_draw_many(self._key, ticks, len(self._valid_rows), self._batch_size))]
        batch = rows.transitions(self._dataset.frames.get, self._dataset.columns, drawn.ravel(), self._window)
        return jax.device_put(Streamed(Batch(*(field.reshape(*drawn.shape, *field.shape[1:]) for field in batch))))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _draw_many(key: Array, ticks: Array, count: int, batch_size: int) -> Array:
    return jax.vmap(lambda tick: _draw(key, tick, count, batch_size))(ticks)


def _free_device_bytes() -> int:
    stats = jax.local_devices()[0].memory_stats() or {}  # a CPU reports none
    free = stats["bytes_limit"] - stats["bytes_in_use"] if "bytes_limit" in stats else memory.available_bytes()
    return int(_DEVICE_SHARE * free)
