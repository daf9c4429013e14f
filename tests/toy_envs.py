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


for env in (Fork, Endless, ShortOrLong):
    gymnasium.register(f"{env.__name__}-v0", env)
