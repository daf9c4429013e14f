"""What a `coherl theory` command asks for, and the chains, rewards and representations that it names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coherl.errors import require, suggest
from coherl.theory import bases, bounds, checks, reading, worlds
from coherl.theory.bases import Basis
from coherl.theory.chains import REWARDS, Chain
from coherl.theory.experiments import REPRESENTATIONS

_DEFAULT_FEATURES = ("successor", "krylov", "random")


@dataclass(frozen=True)
class Request:
    """The flags of docs/theory.md. A default stands for one that the action lacks, or that was left out."""

    action: str
    gamma: float
    runs: int
    labels: str
    seed: int
    chain: str = ""
    states: int | None = None
    policy: str | None = None
    bump: bool = False
    rewards: str | None = None
    features: Sequence[str] = ()
    k: int | None = None
    ks: Sequence[int] = ()  # --k of `bound`
    samples: int = 0
    sampling: str | None = None
    sigma: float | None = None
    delta: float = bounds.DELTA
    error: float | None = None

    @property
    def stem(self) -> str:
        """Of the files that it writes."""
        return "analysis" if self.action == "analyze" else self.action.replace("-", "_")


def all_graphs(request: Request) -> dict[str, Chain]:
    return {
        name: worlds.graph(name, request.states or worlds.STATES, gamma=request.gamma)
        for name in worlds.GRAPHS
    }


def chain_of(request: Request) -> Chain:
    """The chain that `request.chain` names. The names of the built-in ones come before files."""
    name, states, policy = request.chain, request.states, request.policy
    names = (*worlds.GRAPHS, "four-rooms")
    is_file = name not in names and Path(name).expanduser().exists()
    is_env = not is_file and re.fullmatch(r"[\w/-]+-v\d+", name)
    require(
        name in names or is_file or is_env,
        f"{name} is not a file, a toy-text id such as FrozenLake-v1, or one of {', '.join(names)}."
        + suggest(name, names),
    )
    require(
        not states or name in worlds.GRAPHS, f"--states goes with a named graph, not with {name}."
    )
    require(not policy or is_env, f"--policy goes with a toy-text environment, not with {name}.")
    require(
        not request.bump or not (is_env or name in worlds.GRAPHS),
        f"--bump goes with a grid, not with {name}.",
    )
    if is_file:
        return worlds.load(name, gamma=request.gamma, bump=request.bump)
    if name == "four-rooms":
        return worlds.four_rooms(gamma=request.gamma, bump=request.bump)
    if not is_env:
        return worlds.graph(name, states or worlds.STATES, gamma=request.gamma)
    env = worlds.make_env(name)
    if policy:
        policy = reading.read_array(Path(policy).expanduser(), len(worlds.transition_table(env)))
    return worlds.toy_text(env, policy, gamma=request.gamma)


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


def representations(request: Request, chain: Chain) -> dict[str, Basis | None]:
    chosen: dict[str, Basis | None] = {}
    for name in dict.fromkeys(request.features or _DEFAULT_FEATURES):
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
        chosen[label] = basis.top(request.k or len(basis.k))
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
