"""Settings for one of Dopamine's checkpoints. It holds none, so its agent is the one whose network fits it."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from coherl import envs, games
from coherl.agents import Agent, Categorical, FixedQuantile, core
from coherl.batch import Spec
from coherl.config import building, parts
from coherl.data import formats
from coherl.dopamine import defaults, table, translation
from coherl.dopamine.checkpoints import DopamineWeights, Layers, for_scaled_pixels
from coherl.errors import UserError, require
from coherl.gin_text import syntax
from coherl.gin_text.syntax import Binding, Statement
from coherl.settings import Settings
from coherl.support.messages import log

_WHERE = "the checkpoint"
# 100,000, and the ends of the episodes that overran. An iteration of the usual protocol has 250,000.
_MAX_STEPS_OF_ATARI_100K = 200_000
_DER_WARMUP = range(1300, 1602)  # steps; it is of 1,600 rows, which include each episode's padding


def fit(
    checkpoint: DopamineWeights, gin: list[Statement], game: str | None, likely_game: str | None
) -> tuple[Settings, Spec, Layers, str | None]:
    """Tries each of Dopamine's agents at its defaults, with the user's `gin` and `game` on top.

    `likely_game` is that of the probe's data. The last result says why it cannot be played, if that is so.
    """
    if game:  # as a binding, so that an id such as PongNoFrameskip-v4 sets sticky actions
        gin = [*gin, Binding.of("Environment.game", game, syntax.FLAGS)]
    gin = [*gin, Binding.of("Offline.data", None, _WHERE)]  # an offline file asks for it
    bound_game = _built("jax_dqn", {}, gin).settings.environment.game
    game = envs.resolve(game or _unstated_game(checkpoint.path, bound_game, likely_game))
    settings, spec = _by_shapes(checkpoint, gin, game)
    environment, agent, doubt = settings.environment, settings.agent, None
    if not (_tells_protocol(gin, bound_game) or _is_of_usual_protocol(checkpoint, agent)):
        # DER has noisy layers and its warm-up. DrQ.gin and DrQ_eps.gin differ in epsilon, which leaves no trace.
        steps, updates = checkpoint.steps or 0, checkpoint.updates or 0
        if agent.dense_layer and updates and steps - updates in _DER_WARMUP:
            environment = dataclasses.replace(environment, sticky=0.0, noop_frames=30)
        else:
            doubt = (
                f"{checkpoint.path} may be of Atari-100k, which has no sticky actions, and does not tell.\n"
                "Give the --gin_files that it was trained with, such as DrQ_eps.gin, or bind Environment.sticky."
            )
    sticky = "" if doubt else f", with sticky actions at {environment.sticky}"
    log.info(f"Taking {checkpoint.path} as a {_kind(agent)} on {game}{sticky}.")
    settings = dataclasses.replace(settings, environment=environment)
    return settings, spec, _layers(checkpoint, gin, agent), doubt


def require_fit_as_parent(checkpoint: DopamineWeights, config: building.Config) -> None:
    """For a checkpoint whose shapes fit the run that starts from it. Unless told, it has Dopamine's usual head."""
    head, binding = config.settings.agent.head, config.binding("Agent.head")
    if binding and binding.dopamine_name:
        return  # the run has the checkpoint's own gin file
    usual: Any = {1: head, 51: Categorical()}.get(head.outputs_per_action, FixedQuantile())
    edges = [(getattr(each, "v_min", None), getattr(each, "v_max", None)) for each in (head, usual)]
    require(
        type(head).q_values is type(usual).q_values and edges[0] == edges[1],
        f"--init_from {checkpoint.path} is taken to have Dopamine's head, {usual}, and this run has {head}.\n"
        "Give this run that head, or the --gin_files that the checkpoint was trained with.",
    )
    settings = config.settings
    # An offline run has its data's protocol.
    is_settled = settings.is_offline or config.is_chosen("Environment.sticky")
    is_usual = _is_of_usual_protocol(checkpoint, settings.agent)
    require(
        is_settled or is_usual or not settings.environment.sticky,
        f"--init_from {checkpoint.path} may be of Atari-100k, which has no sticky actions. "
        "Add --gin_files atari_100k_protocol.gin, or bind Environment.sticky.",
    )


def _by_shapes(
    checkpoint: DopamineWeights, gin: list[Statement], game: str
) -> tuple[Settings, Spec]:
    for name, changes in _networks():
        try:
            candidate = _built(name, changes, gin)
        except UserError:  # the user's settings are valid, so they rule this one out
            continue
        environment = dataclasses.replace(candidate.settings.environment, game=game)
        spec = envs.spec(environment)
        settings = dataclasses.replace(candidate.with_torso(spec).settings, environment=environment)
        params = core.network_shapes(settings.agent, spec).params["params"]
        if jax.tree.map(np.shape, params) == jax.tree.map(np.shape, checkpoint.layers):
            return settings, spec
    raise UserError(
        f"{checkpoint.path} fits no network of Dopamine's for {game}. "
        "Check --game, or give the --gin_files and --gin_bindings that it was trained with."
    )


def _tells_protocol(gin: list[Statement], game: str | None) -> bool:
    """Whether the user has given a whole file of Dopamine's, or has set sticky actions."""
    telling = ("agent_name", "sticky_actions", "sticky")
    return games.sticky_of_id(game or "") is not None or any(
        s.parameter in telling if isinstance(s, Binding) else defaults.imports(s) for s in gin
    )


def _is_of_usual_protocol(checkpoint: DopamineWeights, agent: Agent) -> bool:
    """Atari-100k's runs are short, and update at every step after a warm-up. An offline run has no warm-up."""
    steps, updates = checkpoint.steps or 0, checkpoint.updates or 0
    if steps > _MAX_STEPS_OF_ATARI_100K:
        return True
    return _kind(agent) != table.FULL and (updates <= steps / 2 or updates == steps)


def _layers(checkpoint: DopamineWeights, gin: list[Statement], agent: Agent) -> Layers:
    """The IQN of Le Lan et al. does not divide pixels by 255. Adam's state shows that, and so does their file."""
    is_theirs = any(defaults.imports(s, defaults.AUTHORS_PACKAGE) for s in gin)
    if checkpoint.took_raw_pixels or not (is_theirs and _kind(agent) == table.IQN):
        return checkpoint.layers
    require(
        checkpoint.took_raw_pixels is None,
        f"{checkpoint.path} was trained on pixels divided by 255, unlike the IQN of Le Lan et al. "
        "Give the --gin_files that it was trained with, or none.",
    )
    return for_scaled_pixels(checkpoint.layers, checkpoint.path)


def _networks() -> Iterator[tuple[str, dict[str, Any]]]:
    """Each agent's name, with the bindings that give it another network."""
    for name in ("jax_dqn", "jax_rainbow", "jax_implicit_quantile", "jax_quantile"):
        yield name, {}
    for noisy, dueling, atoms in itertools.product((True, False), (True, False), (51, 1)):
        own = {"noisy": noisy, "dueling": dueling, "num_atoms": atoms, "distributional": atoms > 1}
        yield "full_rainbow", {f"{table.FULL}.{name}": value for name, value in own.items()}
    yield "jax_dqn", {f"{table.DQN}.network": syntax.Reference("ImpalaDQNNetwork", called=False)}


def _built(name: str, changes: dict[str, Any], gin: list[Statement]) -> building.Config:
    values = {table.AGENT_NAME: name} | changes
    first = [Binding.of(setting, value, _WHERE) for setting, value in values.items()]
    return building.build(translation.translate([], [*first, *gin])[0])


def _kind(agent: Agent) -> str:
    if agent.dense_layer or agent.output_layer:
        return table.FULL
    fitting = (k for k, head in table.HEADS.items() if isinstance(agent.head, parts.BUILT_IN[head]))
    return next(fitting, type(agent.head).__name__)


def _unstated_game(path: Path, bound: str | None, likely: str | None) -> str:
    """Many games share their number of actions, so all the evidence must agree."""
    evidence = {"gin": bound, "the data": likely}
    evidence["its path"] = games.named_in(path.parent, among_words=True)
    # Until 2024 Dopamine saved its replay beside the checkpoint, in the format of DQN-Replay.
    with contextlib.suppress(UserError):
        evidence["its replay"] = formats.open_source(path.parent).game
    named = {source: games.find(game) or game for source, game in evidence.items() if game}
    require(named, f"{path} does not tell its game. Add --game.")
    said = ", ".join(f"{source} says {game}" for source, game in named.items())
    require(len(set(named.values())) == 1, f"The game of {path} is unclear: {said}. Add --game.")
    game = next(iter(named.values()))
    require(bound or games.find(game), f"The data's {game} is no Atari game. Add --game.")
    return game
