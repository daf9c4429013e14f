"""Settings for one of Dopamine's checkpoints. It holds none, so its agent is the one whose network fits it."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from coherl import envs, games
from coherl.agents import core
from coherl.batch import Spec
from coherl.config import building
from coherl.data import formats
from coherl.dopamine import table, translation
from coherl.dopamine.checkpoints import DopamineWeights
from coherl.errors import UserError, require
from coherl.gin_text import syntax
from coherl.settings import Settings
from coherl.support.messages import log

_WHERE = "the checkpoint"


def fit(
    checkpoint: DopamineWeights,
    gin: list[syntax.Statement],
    game: str | None,
    likely_game: str | None,
) -> tuple[Settings, Spec]:
    """Tries each of Dopamine's agents at its defaults, with `gin` on top.

    Args:
        checkpoint: the weights to fit.
        gin: the user's word on how the agent was trained.
        game: the user's word on its game.
        likely_game: the game of the data that it is about to be probed on.
    """
    if game:  # as a binding, so that an id such as PongNoFrameskip-v4 sets sticky actions
        gin = [*gin, syntax.Binding.of("Environment.game", game, syntax.FLAGS)]
    gin = [
        *gin,
        syntax.Binding.of("Offline.data", None, _WHERE),
    ]  # an offline file would ask for it
    bound_game = _built("jax_dqn", {}, gin).settings.environment.game
    game = envs.resolve(game or _unstated_game(checkpoint.path, bound_game, likely_game))
    for name, changes in _networks():
        try:
            candidate = _built(name, changes, gin)
        except UserError:  # the user's settings are sound, so they rule this one out
            continue
        environment = dataclasses.replace(candidate.settings.environment, game=game)
        spec = envs.spec(game, full_action_set=environment.full_action_set)
        settings = candidate.with_torso(spec).settings
        params = core.network_shapes(settings.agent, spec).params
        if _shapes(params["params"]) == _shapes(checkpoint.layers):
            log.info(
                f"Taking {checkpoint.path} as a {_kind(settings.agent)} on {game}, "
                f"with sticky actions at {environment.sticky}."
            )
            return dataclasses.replace(settings, environment=environment), spec
    outputs = [layer["bias"].size for layer in checkpoint.layers.values() if "bias" in layer][-1:]
    raise UserError(
        f"{checkpoint.path} has {len(checkpoint.layers)} layers and {sum(outputs)} outputs, which fits no network "
        f"of Dopamine's for {game} and its {envs.spec(game).num_actions} actions.\n"
        "Check --game, or give the --gin_files and --gin_bindings that it was trained with."
    )


def _networks() -> Iterator[tuple[str, dict[str, Any]]]:
    """Each agent's name, with the bindings that give it another network."""
    for name in ("jax_dqn", "jax_rainbow", "jax_implicit_quantile", "jax_quantile"):
        yield name, {}
    for noisy, dueling, atoms in itertools.product((True, False), (True, False), (51, 1)):
        own = {"noisy": noisy, "dueling": dueling, "num_atoms": atoms, "distributional": atoms > 1}
        yield "full_rainbow", {f"{table.FULL}.{name}": value for name, value in own.items()}
    yield "jax_dqn", {f"{table.DQN}.network": syntax.Reference("ImpalaDQNNetwork", called=False)}


def _built(name: str, changes: dict[str, Any], gin: list[syntax.Statement]) -> building.Config:
    values = {table.AGENT_NAME: name} | changes
    first = [syntax.Binding.of(setting, value, _WHERE) for setting, value in values.items()]
    return building.build(translation.translate([], [*first, *gin])[0])


def _kind(agent: core.Agent) -> str:
    if agent.dense_layer or agent.output_layer:
        return table.FULL
    fitting = (
        k for k, head in table.HEADS.items() if isinstance(agent.head, building.BUILT_IN[head])
    )
    return next(fitting, type(agent.head).__name__)


def _shapes(layers: core.Params) -> dict[str, dict[str, tuple[int, ...]]]:
    return {
        name: {part: array.shape for part, array in layer.items()} for name, layer in layers.items()
    }


def _unstated_game(path: Path, bound: str | None, likely: str | None) -> str:
    """Many games share their number of actions, so all the evidence must agree."""
    in_path = games.named_in(path.parent, among_words=True)
    evidence = {
        "gin": bound,
        "the data": likely,
        "its replay": _game_of_replay(path),
        "its path": in_path,
    }
    named = {source: games.find(game) or game for source, game in evidence.items() if game}
    require(named, f"{path} does not tell its game. Add --game.")
    said = ", ".join(f"{source} says {game}" for source, game in named.items())
    require(len(set(named.values())) == 1, f"The game of {path} is unclear: {said}. Add --game.")
    game = next(iter(named.values()))
    require(
        bound or games.find(game),
        f"The data is from {game}, which is no Atari game. Add --game if that is right.",
    )
    return game


def _game_of_replay(path: Path) -> str | None:
    """Until 2024 Dopamine saved its replay beside the checkpoint, in the format of DQN-Replay."""
    with contextlib.suppress(UserError):
        return formats.open_source(path.parent).game
    return None
