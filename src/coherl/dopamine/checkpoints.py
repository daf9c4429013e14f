"""The checkpoints of Dopamine's JAX agents: `checkpoints/ckpt.N`, each a pickle of a dict."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from coherl.dopamine import pickles
from coherl.errors import require
from coherl.support.messages import log

Layers = dict[str, dict[str, np.ndarray]]  # {"Conv_0": {"kernel": ..., "bias": ...}, ...}

_NUMBERED = re.compile(r"(ckpt|sentinel_\w+_complete)\.(\d+)")
_LAYER = re.compile(r"([A-Za-z]+)_(\d+)")
_FIRST_LAYER = "Conv_0"
# Atari's pixels in [0, 1] have a typical size of 0.03 to 0.9, so those up to 255 have at least 7.
_MIN_SIZE_OF_RAW_PIXELS = 2.5


@dataclass(frozen=True)
class DopamineWeights:
    path: Path
    # None if the agent was saved without Dopamine's runner, under an unnumbered name.
    iteration: int | None
    layers: Layers  # of the online network, for pixels that are divided by 255
    steps: int | None  # of training, in the environment or offline
    # The last two are known only from Adam's state.
    updates: int | None
    took_raw_pixels: bool | None  # whether it was trained on pixels from 0 to 255


def recognize(path: Path) -> bool:
    """Whether `path` is a pickle, or a Dopamine run's folder, or the `checkpoints` in one."""
    if path.is_file():
        with path.open("rb") as file:
            is_pickle = file.read(1) == b"\x80" and path.suffix != ".npy"
        return is_pickle or bool(_NUMBERED.fullmatch(path.name))
    return path.is_dir() and bool(_finished(path))


def read(path: Path, iteration: int | None = None) -> DopamineWeights:
    """The checkpoint of `iteration`, by default the newest, at a recognized path."""
    if path.is_dir():
        kept = _finished(path)
        iteration = max(kept) if iteration is None else iteration
        require(iteration in kept, f"{path} has no iteration {iteration}, only {sorted(kept)}.")
        path = kept[iteration]
    else:
        require(iteration is None, f"--iteration goes with a run's folder, and {path} is a file.")
    bundle = pickles.load(path)
    require(
        isinstance(bundle, dict) and isinstance(bundle.get("online_params"), dict),
        f"{path} has no online_params, so no JAX agent of Dopamine's wrote it. TensorFlow agents cannot be opened.",
    )
    numbered = path.suffix[1:].isdecimal() and int(path.suffix[1:])
    found = (bundle.get("current_iteration"), numbered)
    iteration = next((number for number in found if type(number) is int), None)
    layers = _layers(bundle["online_params"], path)
    updates, took_raw_pixels = _from_adam(bundle.get("optimizer_state"))
    if took_raw_pixels:
        layers = for_scaled_pixels(layers, path)
    steps = bundle.get("training_steps")
    steps = steps if type(steps) is int else None
    return DopamineWeights(path, iteration, layers, steps, updates, took_raw_pixels)


def for_scaled_pixels(layers: Layers, path: Path) -> Layers:
    """The same function as that of a network that takes pixels from 0 to 255, for ours, which divides them."""
    require(_FIRST_LAYER in layers, f"{path} has no convolutions, unlike the IQN of Le Lan et al.")
    log.info(f"{path} was trained on pixels from 0 to 255. Scaling its first layer to match.")
    first = layers[_FIRST_LAYER]
    return layers | {_FIRST_LAYER: first | {"kernel": 255 * first["kernel"]}}


def _from_adam(state: Any) -> tuple[int | None, bool | None]:
    """The number of updates, and whether the pixels were raw.

    A kernel's gradient is its bias's times the input. So their mean squares, which Adam keeps, tell the input's size.
    """
    updates = took_raw_pixels = None
    with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):
        count, _, squares = state[0]
        updates = int(count)
        first = squares["params"][_FIRST_LAYER]
        if of_bias := float(first["bias"].mean()):
            took_raw_pixels = float(first["kernel"].mean()) / of_bias > _MIN_SIZE_OF_RAW_PIXELS**2
    return updates, took_raw_pixels


def _finished(run: Path) -> dict[int, Path]:
    """Dopamine writes a sentinel once a checkpoint is whole. Where a copy has none, every checkpoint counts."""
    folder = run / "checkpoints" if (run / "checkpoints").is_dir() else run
    matches = [match for file in folder.iterdir() if (match := _NUMBERED.fullmatch(file.name))]
    written = {int(match[2]): folder / match[0] for match in matches if match[1] == "ckpt"}
    whole = {int(match[2]) for match in matches if match[1] != "ckpt"}
    return {number: written[number] for number in written.keys() & whole} or written


def _layers(params: dict[Any, Any], path: Path) -> Layers:
    layers = _unnested(params.get("params", params))
    require(
        isinstance(layers, dict) and all(_is_layer(name, layer) for name, layer in layers.items()),
        f"{path} holds a network other than those of Dopamine's value-based Atari agents.",
    )
    require(
        all(np.isfinite(array).all() for layer in layers.values() for array in layer.values()),
        f"{path} holds weights that are NaN or infinite. Try an earlier checkpoint.",
    )
    # Until early 2021 Flax gave all layers one count: Conv_2 was followed by Dense_3, where now it is Dense_0.
    renamed: Layers = {}
    for name in sorted(layers, key=lambda name: int(name.partition("_")[2])):
        kind = name.partition("_")[0].replace("NoisyNetwork", "NoisyDense")
        number = sum(other.startswith(f"{kind}_") for other in renamed)
        renamed[f"{kind}_{number}"] = {
            str(part).removesuffix("_mu"): array.astype(np.float32)
            for part, array in layers[name].items()
        }
    return renamed


def _unnested(layers: Any) -> Any:
    """Impala's convolutions lie within numbered stacks. Ours are numbered straight through."""
    try:
        stacks = [layers["encoder"][f"_stacks_{n}"] for n in range(len(layers["encoder"]))]
        convolutions = [stack[f"Conv_{n}"] for stack in stacks for n in range(len(stack))]
    except (LookupError, TypeError):
        return layers
    rest = {name: layer for name, layer in layers.items() if name != "encoder"}
    return {f"Conv_{n}": layer for n, layer in enumerate(convolutions)} | rest


def _is_layer(name: Any, layer: Any) -> bool:
    if not isinstance(name, str) or not _LAYER.fullmatch(name):
        return False
    return isinstance(layer, dict) and all(isinstance(a, np.ndarray) for a in layer.values())
