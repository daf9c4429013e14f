"""The flags of `coherl train` that stand for gin bindings. `coherl.train` takes the same names."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class ShortFlag(NamedTuple):
    kind: type
    placeholder: str
    binds: tuple[str, ...]  # gin names
    help: str


SHORT_FLAGS = {
    "game": ShortFlag(str, "G", ("Environment.game",), "an Atari game or a Gymnasium id"),
    "data": ShortFlag(str, "DIR", ("Offline.data",), "train offline on this dataset"),
    "percent": ShortFlag(float, "P", ("Offline.percent",), "keep the leading P%% of each shard"),
    "selection": ShortFlag(
        str, "RULE", ("Offline.selection",), "what --percent counts; default rows"
    ),
    "rom": ShortFlag(
        str, "PATH", ("Environment.rom",), "play this ROM, or the game's in this folder"
    ),
    "alpha": ShortFlag(float, "A", ("Run.alpha",), "the penalty's share of the loss, in [0, 1]"),
    "seed": ShortFlag(int, "S", ("Run.seed",), "the random seed"),
    "iterations": ShortFlag(int, "N", ("Run.iterations",), "iterations in the run"),
    "steps": ShortFlag(
        int,
        "N",
        ("Online.iteration_steps", "Offline.iteration_updates"),
        "agent steps or, offline, updates in an iteration",
    ),
    "num_envs": ShortFlag(
        int, "N", ("Online.num_envs",), "environments that an online run plays at once"
    ),
    "eval_steps": ShortFlag(
        int, "N", ("Evaluation.steps",), "agent steps in an evaluation; 0 turns it off"
    ),
    "probe_states": ShortFlag(int, "N", ("Probe.states",), "states to probe; 0 turns it off"),
    "probe_data": ShortFlag(
        str, "DIR", ("Probe.data",), "draw the probe's states from this dataset"
    ),
    "init_from": ShortFlag(str, "RUN", ("Run.init_from",), "start from this run's weights"),
    "wandb": ShortFlag(
        str, "PROJECT", ("Run.wandb",), "send settings and metrics to Weights & Biases"
    ),
}


def values(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are not None, by gin name."""
    given = {flag: flags[flag] for flag in SHORT_FLAGS if flags[flag] is not None}
    bound = {name: value for flag, value in given.items() for name in SHORT_FLAGS[flag].binds}
    if "eval_steps" in given:  # a gin file's count of episodes would silently outrank the flag
        bound["Evaluation.episodes"] = None
    return bound
