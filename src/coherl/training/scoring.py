"""Scoring a trained run in a changed game: under other rules, in another variant, or in another game."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from coherl import envs
from coherl.config import building, notices
from coherl.errors import UserError, require
from coherl.gin_text.syntax import FLAGS, Binding, Statement
from coherl.settings import Environment
from coherl.training import inputs
from coherl.training.saved import SavedRun

_OF_ONE_GAME: dict[str, Any] = dict.fromkeys(("rom", "env_spec", "mode", "difficulty"))
_OF_EVALUATION = ("Evaluation.epsilon", "Evaluation.max_envs")


def under(
    trained: SavedRun, game: str | None, gin: Sequence[Statement]
) -> tuple[SavedRun, Environment, dict[str, Any]]:
    """The run with any changed `Evaluation`, the environment to play, and each setting that differs from the run's."""
    if not (game or gin):
        return trained, trained.environment(), {}
    given = [*gin, *([Binding.of("Environment.game", game, FLAGS)] if game else [])]
    bindings = [s for s in given if isinstance(s, Binding) and s.parameter]
    typed = [binding for binding in bindings if not binding.is_shipped]
    for binding in typed:
        require(
            _is_read(binding),
            f"{binding.typed_name} has no bearing on a trained run's score. Bind settings of Environment, or "
            f"{' or '.join(_OF_EVALUATION)}.",
        )
    require(
        any(map(_is_read, bindings)), "Nothing in those gin files bears on a trained run's score."
    )
    given = [s for s in given if s not in bindings or _is_read(s)]

    own = trained.settings.environment
    named = building.build(given).settings.environment.game
    standard = own.game if named in (None, own.game) else envs.resolve(str(named))
    is_own_game = standard == own.game
    kept = _values(trained.settings.evaluation) | _values(
        trained.environment() if is_own_game else dataclasses.replace(own, **_OF_ONE_GAME)
    )
    # As defaults, so that an id such as PongNoFrameskip-v4 outranks the run's sticky actions.
    defaults = [Binding.of(name, value, "the run", is_shipped=True) for name, value in kept.items()]
    built = building.build([*defaults, *given])
    environment = dataclasses.replace(built.settings.environment, game=standard)
    environment = inputs.with_rom(environment, None, may_differ=True)

    before, after = _values(own), _values(environment)
    evaluation = built.settings.evaluation
    before, after = before | _values(trained.settings.evaluation), after | _values(evaluation)
    changed = {name: value for name, value in after.items() if value != before[name]}
    for name in changed:
        is_idle = notices.is_atari_only(name) and not environment.is_atari
        require(not is_idle, f"{name} is for Atari, and would change nothing in {standard}.")
    _require_fit(trained, environment)
    settings = dataclasses.replace(trained.settings, evaluation=evaluation)
    return dataclasses.replace(trained, settings=settings), environment, changed


def _is_read(binding: Any) -> bool:
    return binding.name.startswith("Environment.") or binding.name in _OF_EVALUATION


def _values(section: Any) -> dict[str, Any]:
    return {f"{type(section).__name__}.{name}": value for name, value in vars(section).items()}


def _require_fit(trained: SavedRun, environment: Environment) -> None:
    own, game = trained.settings.environment, environment.game
    if (spec := envs.spec(environment)) != trained.spec:
        raise UserError(f"The run was trained on {trained.spec}, and this {game} has {spec}.")
    if own.game != game and own.is_atari and environment.is_atari:
        require(
            _joystick(own) == _joystick(environment),
            f"The actions of {game} mean other moves than those of {own.game}. "
            "A run that trains with Environment.full_action_set = True can play any game.",
        )


def _joystick(environment: Environment) -> list[Any]:
    plain = Environment(environment.game, full_action_set=environment.full_action_set)
    env: Any = envs.start(plain)
    with contextlib.closing(env):
        return env.ale.get_action_set()
