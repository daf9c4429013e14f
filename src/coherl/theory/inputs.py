"""The chains, rewards and representations that the flags of `coherl theory` name."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from coherl.errors import UserError, require, suggest
from coherl.theory import bases, checks, metric, reading, spectral, worlds
from coherl.theory.chains import REWARDS, Chain

Flags = dict[str, Any]  # by name, as docs/theory.md lists them; each action has only its own

REPRESENTATIONS: dict[str, Callable[[Chain, int, Any], bases.Basis]] = {
    "successor": lambda chain, k, seed: spectral.successor(chain, k),
    "krylov": lambda chain, k, seed: bases.krylov(chain, k),
    "bisimulation": lambda chain, k, seed: metric.bisimulation(chain, k),
    "random": lambda chain, k, seed: bases.random_features(chain.states, k, seed=seed),
    "tabular": lambda chain, k, seed: bases.tabular(chain.states),
}


def chain_of(name: str, flags: Flags) -> Chain:
    """The names of the built-in chains come before files."""
    gamma, bump, policy = flags["gamma"], flags.get("bump", False), flags.get("policy")
    states, is_graph = flags.get("states"), name in worlds.GRAPHS
    is_env = re.fullmatch(r"[\w/-]+-v\d+", name) and not Path(name).exists()
    require(not states or is_graph, f"--states goes with a named graph, not with {name}.")
    require(not policy or is_env, f"--policy goes with a toy-text environment, not with {name}.")
    require(not bump or not (is_env or is_graph), f"--bump goes with a grid, not with {name}.")
    if is_graph:
        return worlds.graph(name, states or worlds.STATES, gamma=gamma)
    if name == "four-rooms":
        return worlds.four_rooms(gamma=gamma, bump=bump)
    if is_env:
        policy = reading.read_array(policy, len(worlds.transition_table(name))) if policy else None
        return worlds.toy_text(name, policy, gamma=gamma)
    _require_file(name, (*worlds.GRAPHS, "four-rooms", "FrozenLake-v1"))
    return worlds.load(name, gamma=gamma, bump=bump)


def rewarded(chain: Chain, rewards: str | None) -> tuple[Chain, str | None]:
    """The chain, and the kind of reward to draw for it; None if it now has its own."""
    if rewards is None:
        return chain, "gaussian" if chain.rewards is None else None
    if rewards in REWARDS:
        return chain, rewards
    _require_file(rewards, REWARDS)
    chain = chain.with_rewards(reading.read_array(rewards, chain.states, vector=True))
    largest = checks.MAX_SIZE * (1 - chain.gamma)
    require(abs(chain.required_rewards()).max() <= largest, f"Scale the rewards under {largest:g}.")
    return chain, None


def representations(flags: Flags, chain: Chain) -> dict[str, bases.Basis | None]:
    """By name, a file's basis, or None for one of `REPRESENTATIONS`."""
    chosen: dict[str, bases.Basis | None] = {}
    for name in dict.fromkeys(flags["features"] or ("successor", "krylov", "random")):
        if name in REPRESENTATIONS:
            chosen[name] = None
            continue
        _require_file(name, tuple(REPRESENTATIONS))
        matrix, label, rows = reading.read_array(name, chain.states), label_of(name), chain.states
        require(matrix.shape[:1] == (rows,), f"{name} needs a row for each of the {rows:,} states.")
        require(label not in (*chosen, *REPRESENTATIONS), f"{label} is taken. Rename {name}.")
        basis = bases.features(matrix.reshape(rows, 1) if matrix.ndim == 1 else matrix)
        chosen[label] = basis.top(flags["k"] or len(basis.k))
    return chosen


def label_of(path: str) -> str:
    """A file's name, without the characters that a spreadsheet or a figure would read as markup.

    >>> label_of("data/=2+$x$ ü.npy")
    '2__x__ü.npy'
    """
    return re.sub(r"[^\w.-]", "_", Path(path).name).lstrip("_-") or "file"


def _require_file(name: str, names: tuple[str, ...]) -> None:
    hint = suggest(name, names)
    if not Path(name).expanduser().exists():
        raise UserError(f"{name} is not a file, or one of {', '.join(names)}.{hint}")
