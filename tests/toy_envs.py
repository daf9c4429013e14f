"""Small environments with known answers. `--game toy_envs:Name-v0` loads them as it would a user's own."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Fork(gymnasium.Env):
    """Two decisions. From state 0, action 0 ends the episode with 0.25, and action 1 leads to state 1.

    There, action 0 ends it with 0, and action 1 with a coin toss between 0.5 and 1.
    """

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        if self.state == 0:
            self.state = action
            return self.state, 0.25 * (action == 0), action == 0, False, {}
        return 1, action * self.np_random.choice([0.5, 1.0]), True, False, {}


class Endless(gymnasium.Env):
    """Pays 5 at every step and never ends. It shows how many steps the episode has had."""

    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(2, start=7)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.length = 0, self.draw_length()
        return np.zeros(1), {}

    def draw_length(self):
        return None

    def step(self, action):
        assert action in (7, 8)
        self.steps += 1
        return np.full(1, self.steps), 5.0, self.steps == self.length, False, {}


class ShortOrLong(Endless):
    """Lasts 1 step or 39, at even odds, so its mean return is 100."""

    def draw_length(self):
        return self.np_random.choice([1, 39])


class Shows(gymnasium.Env):
    """Shows `shown` for ten steps, and pays 1 for each. From step 3 on it gives `later` and `reward`, if set."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, shown, later=None, reward=1.0, length=10):
        self.observation_space, self.shown, self.reward, self.length = space, shown, reward, length
        self.later = shown if later is None else later

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.shown, {}

    def step(self, action):
        self.steps += 1
        shown, reward = (self.later, self.reward) if self.steps >= 3 else (self.shown, 1.0)
        return shown, reward, self.steps == self.length, False, {}


class MissionSpace(spaces.Space):
    """As in MiniGrid: text, in a space that Gymnasium knows nothing of."""


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def picture(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


_VECTOR = spaces.Box(-np.inf, np.inf, (2,))
_SHOWN = {
    "Planes": {"space": pixels(4, 40, 36), "shown": picture(4, 40, 36)},
    "Camera": {
        "space": spaces.Dict(speed=_VECTOR, view=pixels(2, 2)),
        "shown": {
            "speed": np.array([300.0, -1.0]),
            "view": np.array([[0, 51], [102, 255]], np.uint8),
        },
    },
    "Board": {"space": spaces.Box(0, 2, (1, 2), np.uint8), "shown": np.uint8([[2, 1]])},
    "Mission": {"space": spaces.Dict(image=pixels(7, 7, 3), mission=MissionSpace()), "shown": None},
    "Abyss": {"space": _VECTOR, "shown": np.zeros(2), "reward": -np.inf},
    "NanReward": {"space": _VECTOR, "shown": np.zeros(2), "reward": np.nan},
    "NanState": {"space": _VECTOR, "shown": np.zeros(2), "later": np.array([0, np.nan])},
    "NanAtTheEnd": {
        "space": _VECTOR,
        "shown": np.zeros(2),
        "later": np.array([0, np.nan]),
        "length": 3,
    },
    "Misfit": {"space": _VECTOR, "shown": np.zeros(3)},
}

for env in (Fork, Endless, ShortOrLong):
    gymnasium.register(f"{env.__name__}-v0", env)
for name, arguments in _SHOWN.items():
    gymnasium.register(f"{name}-v0", Shows, kwargs=arguments)
