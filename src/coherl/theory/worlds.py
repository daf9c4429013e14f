"""Where chains come from: the paper's graphs, grids drawn in text, Gymnasium's toy-text environments, files."""

import dataclasses
import itertools
import math
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from coherl.errors import UserError, require, suggest
from coherl.theory import checks, reading
from coherl.theory.chains import GAMMA, Chain, Outcomes, from_matrix, stochastic_rows

GRAPHS = ("star", "chain", "torus1d", "torus2d", "openroom", "disconnected", "fullyconnected")
STATES = 400
WALLS, FLOORS, GOAL = "#XxWw", ". Ss", "Gg"
FOUR_ROOMS = """
    #############
    #.....#.....#
    #.....#.....#
    #...........#
    #.....#.....#
    #.....#.....#
    ##.####.....#
    #.....###.###
    #.....#.....#
    #.....#.....#
    #...........#
    #.....#.....#
    #############
"""


def graph(name: str, states: int = STATES, *, gamma: float = GAMMA) -> Chain:
    """The uniform random walk on one of appendix C.1's graphs. The star's centre is the last state.

    >>> graph("chain", 3).transitions.toarray().tolist()
    [[0.0, 1.0, 0.0], [0.5, 0.0, 0.5], [0.0, 1.0, 0.0]]
    """
    require(
        name in GRAPHS,
        f"Unknown graph {name!r}. Choose from {', '.join(GRAPHS)}.{suggest(name, GRAPHS)}",
    )
    checks.require_states(states)
    require(states >= 2, "A graph needs at least 2 states.")
    if name == "disconnected":
        edges = sparse.eye_array(states)
    elif name == "fullyconnected":
        checks.require_dense(states, "The fully connected graph")
        edges = sparse.csr_array(1 - np.eye(states))
    elif name == "star":
        spokes = sparse.coo_array(np.ones((states - 1, 1)))
        edges = sparse.block_array([[None, spokes], [spokes.T, None]])
    elif name in ("chain", "torus1d"):
        edges = _line(states, wrap=name == "torus1d")
    else:
        side = math.isqrt(states)
        require(
            side**2 == states,
            f"{name} needs a square number of states, such as {(side + 1) ** 2}, not {states}.",
        )
        line = _line(side, wrap=name == "torus2d")
        edges = sparse.kronsum(line, line)
    return _walk(edges, gamma)


def _line(length: int, *, wrap: bool) -> sparse.sparray:
    forward = sparse.eye_array(length, k=1)
    if wrap:
        forward = forward + sparse.eye_array(length, k=1 - length)
    return forward + forward.T


def _walk(edges: sparse.sparray, gamma: float) -> Chain:
    return from_matrix(sparse.diags_array(1 / edges.sum(axis=1)) @ edges, gamma=gamma)


def grid(drawing: str, *, gamma: float = GAMMA, bump: bool = False) -> Chain:
    """The random walk on a drawn grid, with its states numbered row by row.

    Args:
        drawing: `#` is a wall, `.` a floor, and `G` a floor that pays 1 and does not end the walk. Spaces are floor
            in a drawing without dots, and padding otherwise.
        bump: choose among all four moves, and stay put at a wall. By default the walk moves to a free neighbour,
            as on the paper's graphs.

    >>> grid("G.#", bump=True).transitions.toarray().tolist()
    [[0.75, 0.25], [0.25, 0.75]]
    """
    cells = _cells(drawing)
    floor = ~np.isin(cells, list(WALLS))
    require(floor.any(), "The grid has no floor. Draw it with `.`, and the walls with `#`.")
    checks.require_states(int(floor.sum()))
    lattice = sparse.kronsum(
        _line(floor.shape[1], wrap=False), _line(floor.shape[0], wrap=False), format="csr"
    )
    edges = sparse.csr_array(lattice)[floor.ravel()][:, floor.ravel()]
    neighbours = edges.sum(axis=1)
    stays = 4 - neighbours if bump else (neighbours == 0).astype(np.float64)
    chain = dataclasses.replace(_walk(edges + sparse.diags_array(stays), gamma), layout=floor)
    goals = np.isin(cells, list(GOAL))[floor]
    return chain.with_rewards(goals) if goals.any() else chain


def _cells(drawing: str) -> np.ndarray:
    """[rows, columns] characters."""
    limit = 10 * checks.MAX_STATES
    require(
        len(drawing) <= limit,
        f"The grid has {len(drawing):,} characters, and the limit is {limit:,}.",
    )
    rows: list[str] = []
    for number, line in enumerate(drawing.splitlines(), 1):
        row = "".join(line.split()) if "." in drawing else line.strip()
        if not row:
            continue
        if unknown := re.search(f"[^{WALLS}{FLOORS}{GOAL}]", row):
            raise UserError(
                f"Line {number} of the grid holds {unknown[0]!r}. Use `#` for a wall, `.` for floor and `G` for a goal."
            )
        rows.append(row)
        require(
            len(row) == len(rows[0]),
            f"Line {number} of the grid has {len(row)} cells, and the first row {len(rows[0])}. Fill it out with `#`.",
        )
    return np.array([list(row) for row in rows], dtype="U1")


def four_rooms(*, gamma: float = GAMMA, bump: bool = False) -> Chain:
    """The 104 states of Sutton, Precup and Singh (1999)."""
    return grid(FOUR_ROOMS, gamma=gamma, bump=bump)


def toy_text(env: Any, policy: Any = None, *, gamma: float = GAMMA) -> Chain:
    """A Gymnasium environment with a transition table `P`, under a policy. Its time limit plays no part.

    The end of an episode leads to a state that loops and pays nothing. Where the table's own terminal states are not
    like that (CliffWalking, Taxi), one more state is added at the end.

    Args:
        env: an id such as "FrozenLake-v1", or an environment.
        policy: [S, A] probabilities or [S] actions, over the environment's own states; uniform by default.
    """
    table = transition_table(make_env(env) if isinstance(env, str) else env)
    end = len(table)
    checks.require_states(end)
    require(min(table) == min(table[min(table)]) == 0, "States and actions must count from 0.")
    choices = _policy(policy, end, len(table[0]))

    def is_final(state: int) -> bool:
        moves = itertools.chain(*table[state].values())
        return all(to == state and not reward for _, to, reward, _ in moves)

    steps = [
        (state, choices[state, action] * chance, end if ended and not is_final(to) else to, reward)
        for state in range(end)
        for action, moves in table[state].items()
        for chance, to, reward, ended in moves
    ]
    if any(to == end for _, _, to, _ in steps):
        steps.append((end, 1.0, end, 0.0))
    source, probability, target, reward = map(np.array, zip(*steps, strict=True))
    states = source[-1] + 1
    chain = from_matrix(
        sparse.coo_array((probability, (source, target)), shape=(states, states)),
        rewards=np.bincount(source, probability * reward),
        gamma=gamma,
    )
    possible = probability > 0
    first = np.searchsorted(source[possible], np.arange(states + 1))
    outcomes = Outcomes(first, probability[possible], target[possible], 1.0 * reward[possible])
    return dataclasses.replace(chain, random_rewards=outcomes)


def make_env(name: str) -> Any:
    import gymnasium

    try:
        return gymnasium.make(name)
    except (gymnasium.error.Error, ImportError) as error:
        raise UserError(f"Gymnasium cannot make {name}: {error}") from error


def transition_table(env: Any) -> dict[int, dict[int, list[tuple[float, int, float, bool]]]]:
    """By state and action, each move's probability, next state and reward, and whether it ends the episode."""
    inner = getattr(env, "unwrapped", env)
    require(
        isinstance(getattr(inner, "P", None), dict),
        f"{type(inner).__name__} has no transition table. FrozenLake, CliffWalking and Taxi have one.",
    )
    require(
        not getattr(inner, "fickle_passenger", False),
        "Taxi's transition table leaves out the fickle passenger. Make it with fickle_passenger=False.",
    )
    return inner.P


def _policy(policy: Any, states: int, actions: int) -> np.ndarray:
    """[S, A] probabilities."""
    if policy is None:
        return np.full((states, actions), 1 / actions)
    array = checks.real_array(policy, "policy")
    if array.shape == (states, actions):
        return stochastic_rows(array, "policy").toarray()
    require(
        array.size == states,
        f"The policy must be {states} x {actions} probabilities or {states} actions, not of shape {array.shape}.",
    )
    chosen = checks.per_state(array, states, "policy's actions")
    known = np.isin(chosen, np.arange(actions))
    state = known.argmin()
    require(
        known.all(),
        f"The policy takes action {chosen[state]:g} in state {state}. Actions are 0 to {actions - 1}.",
    )
    return np.eye(actions)[chosen.astype(int)]


def load(path: str | os.PathLike[str], *, gamma: float = GAMMA, bump: bool = False) -> Chain:
    """The chain in a file: a transition matrix (.npy, SciPy's sparse .npz, or CSV), or a grid drawn in text."""
    file = Path(path).expanduser()
    if file.suffix.lower() not in (".npy", ".npz", ".csv", ".tsv"):
        text = reading.read_text(file)
        if not re.search(r"\d", text):
            return grid(text, gamma=gamma, bump=bump)
    require(not bump, f"bump goes with a grid, and {file} is a transition matrix.")
    return from_matrix(reading.read_array(file), gamma=gamma)
