"""Settings for one of Dopamine's checkpoints. It holds none, so its agent is the one whose network fits it."""

import contextlib
import dataclasses
from pathlib import Path

from coherl import envs, games
from coherl.agents import agent as agents
from coherl.batch import Spec
from coherl.config import building
from coherl.dopamine import table, translation
from coherl.dopamine.checkpoints import DopamineWeights
from coherl.errors import UserError, require
from coherl.gin_text import syntax
from coherl.loops.settings import Settings
from coherl.replay import formats
from coherl.support import progress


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
    candidates = {}
    for name in table.AGENT_NAMES:
        named = syntax.Binding.of(translation.AGENT_NAME, name, "the checkpoint")
        candidates[name] = building.build(translation.translate([], [named, *gin])[0])
    bound_game = next(iter(candidates.values())).settings.environment.game
    game = envs.resolve(game or _unstated_game(checkpoint.path, bound_game, likely_game))
    spec = envs.spec(game)
    for candidate in candidates.values():
        settings = candidate.with_torso(spec).settings
        params = agents.network_shapes(settings.agent, spec).params
        if _shapes(params["params"]) == _shapes(checkpoint.layers):
            environment = dataclasses.replace(settings.environment, game=game)
            head = settings.agent.head
            kind = next(
                agent
                for agent, name in table.HEADS.items()
                if isinstance(head, building.BUILT_IN[name])
            )
            progress.say(
                f"Taking {checkpoint.path} as a {kind} on {game}, with sticky actions at {environment.sticky}."
            )
            return dataclasses.replace(settings, environment=environment), spec
    outputs = [layer["bias"].size for layer in checkpoint.layers.values() if "bias" in layer][-1:]
    raise UserError(
        f"{checkpoint.path} has {len(checkpoint.layers)} layers and {sum(outputs)} outputs, which fits no DQN, C51, "
        f"Rainbow or IQN network for {game} and its {spec.num_actions} actions.\n"
        "Check --game, or give the --gin_files and --gin_bindings that it was trained with."
    )


def _shapes(layers: agents.Params) -> dict[str, dict[str, tuple[int, ...]]]:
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
