"""The flags of `coherl train` that stand for gin bindings. `coherl.train` takes the same names."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class ShortFlag(NamedTuple):
    kind: type
    placeholder: str
    binds: tuple[str, ...]  # gin names
    help: str


_LENGTHS = ("Online.iteration_steps", "Offline.iteration_updates")
SHORT_FLAGS = {
    "game": ShortFlag(str, "G", ("Environment.game",), "an Atari game or a Gymnasium id"),
    "data": ShortFlag(str, "DIR", ("Offline.data",), "train offline on this dataset"),
    "percent": ShortFlag(float, "P", ("Offline.percent",), "keep the leading P%% of each shard"),
    "selection": ShortFlag(str, "RULE", ("Offline.selection",), "what --percent counts"),
    "holdout": ShortFlag(float, "SHARE", ("Offline.holdout",), "of episodes, kept from training"),
    "rom": ShortFlag(str, "PATH", ("Environment.rom",), "a ROM to play, or a folder that has it"),
    "alpha": ShortFlag(float, "A", ("Run.alpha",), "the penalty's share of the loss, in [0, 1]"),
    "seed": ShortFlag(int, "S", ("Run.seed",), "the random seed"),
    "iterations": ShortFlag(int, "N", ("Run.iterations",), "iterations in the run"),
    "steps": ShortFlag(int, "N", _LENGTHS, "agent steps or, offline, updates in an iteration"),
    "num_envs": ShortFlag(int, "N", ("Online.num_envs",), "environments to play at once"),
    "eval_steps": ShortFlag(int, "N", ("Evaluation.steps",), "steps to evaluate; 0 turns it off"),
    "probe_states": ShortFlag(int, "N", ("Probe.states",), "states to probe; 0 turns it off"),
    "probe_data": ShortFlag(str, "DIR", ("Probe.data",), "a dataset for the probe's states"),
    "init_from": ShortFlag(str, "RUN", ("Run.init_from",), "start from this run's weights"),
    "wandb": ShortFlag(str, "PROJECT", ("Run.wandb",), "send settings and metrics to W&B"),
}


def values(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are not None, by gin name."""
    given = {flag: flags[flag] for flag in SHORT_FLAGS if flags[flag] is not None}
    bound = {name: value for flag, value in given.items() for name in SHORT_FLAGS[flag].binds}
    if "eval_steps" in given:  # a gin file's count of episodes would silently outrank the flag
        bound["Evaluation.episodes"] = None
    return bound
