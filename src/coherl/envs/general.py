"""Any Gymnasium environment but Atari, wrapped to show frames and to take actions that count from 0."""

import contextlib
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers
from gymnasium.envs.registration import EnvSpec

from coherl.envs import env_specs, observations
from coherl.envs.environment import Environment
from coherl.envs.observations import OwnSpaces
from coherl.errors import UserError


def make(environment: Environment, **options: Any) -> gymnasium.Env:
    env, name = _unwrapped(environment, **options), str(environment.game)
    own = OwnSpaces.of(name, env)
    layout = observations.layout(name, own.observation, environment.layout)
    env = wrappers.TransformAction(
        env, lambda action: int(action + own.first_action), spaces.Discrete(own.num_actions)
    )
    low, high = {"u": (0, 255), "b": (0, 1), "f": (-np.inf, np.inf)}[layout.dtype.kind]
    frames = spaces.Box(low, high, (1, *layout.shape), layout.dtype.type)
    env = wrappers.TransformObservation(env, layout.stack_of_one, frames)
    return _Finite(wrappers.TimeLimit(env, environment.max_episode_steps))


def own_spaces(environment: Environment) -> OwnSpaces:
    with contextlib.closing(_unwrapped(environment)) as env:
        return OwnSpaces.of(str(environment.game), env)


def _unwrapped(environment: Environment, **options: Any) -> gymnasium.Env:
    """As Gymnasium makes it, without any wrapper of ours."""
    name, recorded = str(environment.game), environment.env_spec
    try:
        wanted = EnvSpec.from_json(recorded) if recorded else name
        return gymnasium.make(wanted, disable_env_checker=True, **options)
    except (gymnasium.error.Error, ImportError) as error:
        raise UserError(f"Gymnasium cannot make {name}: {error}") from error
    except (TypeError, ValueError, LookupError, AttributeError, AssertionError) as error:
        if not recorded:  # a bug in the user's environment
            raise
        raise UserError(f"Cannot make {name} as recorded: {error}\n{env_specs.WAYS_OUT}") from error


class _Finite(gymnasium.Wrapper):
    """Stops at a NaN or an infinity, which would otherwise show much later as a loss that diverged."""

    def reset(self, **options: Any) -> tuple[np.ndarray, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        _require_finite("an observation", observation)
        return observation, info

    def step(self, action: Any) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        _require_finite("a reward", np.asarray(reward, float))
        if not terminated:  # no agent sees the observation after a terminal step
            _require_finite("an observation", observation)
        return observation, reward, terminated, truncated, info


def _require_finite(what: str, values: np.ndarray) -> None:
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise UserError(f"The environment gave {what} that is NaN or infinite. Fix it, or wrap it.")
