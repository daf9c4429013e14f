"""The chains, rewards and representations that the flags of `coherl theory` name."""

import re
from pathlib import Path
from typing import Any

from coherl.errors import require, suggest
from coherl.theory import bases, checks, reading, worlds
from coherl.theory.bases import Basis
from coherl.theory.chains import REWARDS, Chain
from coherl.theory.experiments import REPRESENTATIONS

Flags = dict[str, Any]  # by name, as docs/theory.md lists them; each action has only its own

_DEFAULT_FEATURES = ("successor", "krylov", "random")


def all_graphs(flags: Flags) -> dict[str, Chain]:
    return {name: chain_of(flags | {"chain": name}) for name in worlds.GRAPHS}


def chain_of(flags: Flags) -> Chain:
    """The chain that the flags name. The names of the built-in ones come before files."""
    name, gamma, bump = flags["chain"], flags["gamma"], flags.get("bump", False)
    states, policy, is_graph = flags.get("states"), flags.get("policy"), name in worlds.GRAPHS
    names = (*worlds.GRAPHS, "four-rooms")
    is_file = name not in names and Path(name).expanduser().exists()
    is_env = not is_file and re.fullmatch(r"[\w/-]+-v\d+", name)
    require(
        name in names or is_file or is_env,
        f"{name} is not a file, a toy-text id such as FrozenLake-v1, or one of {', '.join(names)}."
        + suggest(name, names),
    )
    require(not states or is_graph, f"--states goes with a named graph, not with {name}.")
    require(not policy or is_env, f"--policy goes with a toy-text environment, not with {name}.")
    require(not bump or not (is_env or is_graph), f"--bump goes with a grid, not with {name}.")
    if is_file:
        return worlds.load(name, gamma=gamma, bump=bump)
    if is_graph:
        return worlds.graph(name, states or worlds.STATES, gamma=gamma)
    if not is_env:
        return worlds.four_rooms(gamma=gamma, bump=bump)
    env = worlds.make_env(name)
    if policy:
        policy = reading.read_array(Path(policy).expanduser(), len(worlds.transition_table(env)))
    return worlds.toy_text(env, policy, gamma=gamma)


def rewarded(chain: Chain, rewards: str | None) -> tuple[Chain, str | None]:
    """The chain, and the kind of reward to draw for it; None if it now has its own."""
    if rewards is None:
        return chain, "gaussian" if chain.rewards is None else None
    if rewards in REWARDS:
        return chain, rewards
    _require_file(rewards, REWARDS)
    chain = chain.with_rewards(read_for(rewards, chain, vector=True))
    require(
        abs(chain.required_rewards()).max() <= checks.MAX_SIZE * (1 - chain.gamma),
        f"The rewards in {rewards} could add up to over {checks.MAX_SIZE:g}, too much to square. Scale them down.",
    )
    return chain, None


def representations(flags: Flags, chain: Chain) -> dict[str, Basis | None]:
    chosen: dict[str, Basis | None] = {}
    for name in dict.fromkeys(flags["features"] or _DEFAULT_FEATURES):
        if name in REPRESENTATIONS:
            chosen[name] = None
            continue
        _require_file(name, tuple(REPRESENTATIONS))
        matrix = read_for(name, chain)
        require(
            matrix.shape[:1] == (chain.states,),
            f"{name} has shape {matrix.shape}, but features need a row for each of the {chain.states:,} states.",
        )
        label = label_of(name)
        require(
            label not in (*chosen, *REPRESENTATIONS),
            f"Two representations would be called {label}. Rename a file.",
        )
        basis = bases.features(matrix.reshape(chain.states, 1) if matrix.ndim == 1 else matrix)
        chosen[label] = basis.top(flags["k"] or len(basis.k))
    return chosen


def label_of(path: str) -> str:
    """A file's name, without the characters that a spreadsheet or a figure would read as markup.

    >>> label_of("data/=2+$x$ ü.npy")
    '2__x__ü.npy'
    """
    return re.sub(r"[^\w.-]", "_", Path(path).name).lstrip("_-") or "file"


def _require_file(name: str, names: tuple[str, ...]) -> None:
    require(
        Path(name).expanduser().is_file(),
        f"{name} is not a file, or one of {', '.join(names)}.{suggest(name, names)}",
    )


def read_for(name: str, chain: Chain, *, vector: bool = False) -> Any:
    return reading.read_array(Path(name).expanduser(), chain.states, vector=vector)
