"""An environment's own observations and actions. Runs and datasets record them, so that using them needs no import."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from coherl.batch import Spec
from coherl.envs import observations
from coherl.errors import require


@dataclass(frozen=True)
class OwnSpaces:
    observation: spaces.Space
    num_actions: int
    first_action: int  # the action that the network's first output stands for

    @staticmethod
    def of(name: str, env: Any) -> "OwnSpaces":
        """`env` is anything that has an `observation_space` and an `action_space`."""
        actions = env.action_space
        require(
            isinstance(actions, spaces.Discrete),
            f"{name} has actions {actions}, and value-based agents need Discrete ones.",
        )
        return OwnSpaces(env.observation_space, int(actions.n), int(actions.start))

    @staticmethod
    def from_record(record: dict[str, Any]) -> "OwnSpaces":
        shown = _space(*record["observation"])
        return OwnSpaces(shown, record["num_actions"], record["first_action"])

    def record(self) -> dict[str, Any] | None:
        """For JSON. None if the observations are of a rare kind, such as text."""
        try:
            return vars(self) | {"observation": _described(self.observation)}
        except NotImplementedError:
            return None

    def spec(self, name: str, layout: observations.LayoutName) -> Spec:
        found = observations.layout(name, self.observation, layout)
        return Spec(self.num_actions, found.shape, str(found.dtype), stack=1)


def _described(space: spaces.Space) -> list[Any]:
    """All that a layout depends on. Of a Box's bounds, that is whether they are those of pixels."""
    match space:
        case spaces.Dict():
            return ["Dict", *([key, _described(inner)] for key, inner in space.spaces.items())]
        case spaces.Tuple():
            return ["Tuple", *map(_described, space.spaces)]
        case spaces.Box():
            return ["Box", list(space.shape), space.dtype.name, observations.is_pixels(space)]
        case spaces.MultiBinary():
            return ["MultiBinary", list(space.shape)]
        case spaces.Discrete():
            return ["Discrete", int(space.n), int(space.start)]
        case spaces.MultiDiscrete():
            return ["MultiDiscrete", space.nvec.tolist(), space.start.tolist()]
    raise NotImplementedError


def _space(kind: str, *parts: Any) -> spaces.Space:
    match kind, parts:
        case "Dict", _:
            return spaces.Dict([(key, _space(*inner)) for key, inner in parts])
        case "Tuple", _:
            return spaces.Tuple(_space(*inner) for inner in parts)
        case "Box", (shape, dtype, is_pixels):
            return spaces.Box(0, 255 if is_pixels else 1, shape, np.dtype(dtype).type)
        case "MultiBinary", (shape,):
            return spaces.MultiBinary(shape)
        case "Discrete", (count, start):
            return spaces.Discrete(count, start=start)
    counts, starts = parts
    return spaces.MultiDiscrete(counts, start=starts)
