"""Uniform minibatches from a dataset for a compiled loop: resident on the device, or streamed to it.

A run's batch number `tick` depends only on its key and the tick, so every placement gives the same batches.
"""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax import Array

from coherl.batch import AnyArray, Batch, Sequences
from coherl.data import holdout, rows
from coherl.data.dataset import Dataset
from coherl.data.rows import Columns, Window
from coherl.data.tiles import Frames
from coherl.errors import require
from coherl.replay import decoding
from coherl.support import memory

Placement = Literal["auto", "device", "stream"]
Drawn = tuple[Batch, Sequences | None]
Batches = Callable[[AnyArray], Drawn]  # from a place in the dispatch

_DEVICE_SHARE = 0.6  # of free memory; the rest is for the networks and the probe
_STREAM_BYTES = 64 << 20  # of one run's batches in one transfer


def _draw(key: Array, ticks: Array, count: int, batch_size: int) -> Array:
    """[ticks, B] numbers below `count`."""

    def draw(tick: Array) -> Array:
        return jax.random.randint(jax.random.fold_in(key, tick), (batch_size,), 0, count)

    return jax.vmap(draw)(ticks)


class Resident(NamedTuple):
    """The dataset on the device, for all lanes to share. Batches are drawn and decoded there."""

    frames: Frames
    columns: Columns
    valid_rows: AnyArray

    def batches(
        self, lane: AnyArray, key: Array, ticks: Array, window: Window, batch_size: int
    ) -> Batches:
        drawn = self.valid_rows[_draw(key, ticks, len(self.valid_rows), batch_size)]
        get, settle = decoding.reader(self.frames)
        return lambda offset: rows.minibatch(get, self.columns, drawn[offset], window, settle)


class Streamed(NamedTuple):
    """One dispatch's batches, built on the host."""

    built: Drawn  # each array [lanes, updates, B, ...]

    def batches(
        self, lane: AnyArray, key: Array, ticks: Array, window: Window, batch_size: int
    ) -> Batches:
        return lambda offset: jax.tree.map(lambda array: array[lane, offset], self.built)


class Feed:
    """Splits updates into dispatches, and supplies each with its data on one device."""

    def __init__(
        self,
        dataset: Dataset,
        window: Window,
        batch_size: int,
        device: Any,
        dispatch_updates: int,
        placement: Placement = "auto",
        device_bytes: int | None = None,
        heldout_share: float = 0.0,
    ) -> None:
        self._dataset, self._window, self._batch_size = dataset, window, batch_size
        self.device = device
        self._valid_rows, _ = holdout.split(dataset, window, heldout_share)
        require(
            len(self._valid_rows),
            f"The {len(dataset):,} frames selected from {dataset.path} hold no whole {window.n_step}-step "
            "transition. Raise --percent, or collect more steps.",
        )
        needed = dataset.nbytes + self._valid_rows.nbytes
        budget = device_bytes
        if budget is None:
            budget = int(_DEVICE_SHARE * memory.available_on(device))
        require(
            placement != "device" or needed <= budget,
            f"The data needs {memory.describe(needed)} on the device, and its budget (Offline.device_bytes) is "
            f"{memory.describe(budget)}.\nSet Offline.placement = 'stream', or lower --percent.",
        )
        self.resident: Resident | None = None
        if placement == "stream" or needed > budget:
            states = 2 + (window.sequence_steps and window.sequence_steps + 1)  # of one transition
            batch_bytes = states * batch_size * window.stack * dataset.spec.frame_bytes
            dispatch_updates = min(dispatch_updates, max(_STREAM_BYTES // batch_bytes, 1))
        else:
            on_host = Resident(dataset.frames, dataset.columns, self._valid_rows)
            self.resident = jax.device_put(on_host, device)
        self.dispatch_updates = dispatch_updates

    def dispatches(self, ticks: range, keys: Array) -> Iterator[tuple[range, Resident | Streamed]]:
        """For the lanes that have these `keys`."""
        size = self.dispatch_updates
        parts = (ticks[start : start + size] for start in range(0, len(ticks), size))
        if self.resident is not None:
            yield from ((part, self.resident) for part in parts)
            return
        # Builds the next dispatch while the caller runs this one.
        with ThreadPoolExecutor(1) as pool:
            upcoming = pool.submit(self._stream, ticks.start, keys)
            for part in parts:
                ready = upcoming.result()
                if part.stop < ticks.stop:
                    upcoming = pool.submit(self._stream, part.stop, keys)
                yield part, ready

    def _stream(self, first_tick: int, keys: Array) -> Streamed:
        ticks = np.arange(first_tick, first_tick + self.dispatch_updates, dtype=np.int32)
        places = _draw_for_lanes(keys, ticks, len(self._valid_rows), self._batch_size)
        drawn, data = self._valid_rows[np.asarray(places)], self._dataset
        flat = rows.minibatch(data.frames.get, data.columns, drawn.ravel(), self._window)
        built = jax.tree.map(lambda array: array.reshape(*drawn.shape, *array.shape[1:]), flat)
        return jax.device_put(Streamed(built), self.device)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _draw_for_lanes(keys: Array, ticks: Array, count: int, batch_size: int) -> Array:
    return jax.vmap(lambda key: _draw(key, ticks, count, batch_size))(keys)
