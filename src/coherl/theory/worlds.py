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

from coherl.errors import UserError, require
from coherl.support import tables
from coherl.theory import checks
from coherl.theory.chains import GAMMA, Chain, Outcomes, from_matrix, stochastic_rows

GRAPHS = ("star", "chain", "torus1d", "torus2d", "openroom", "disconnected", "fullyconnected")
STATES = 400
_MAX_DRAWING = 10 * checks.MAX_STATES  # characters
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
    require(name in GRAPHS, f"Unknown graph {name!r}. Choose from {', '.join(GRAPHS)}.")
    checks.require_states(states)
    require(states >= 2, "A graph needs at least 2 states.")
    if name == "disconnected":
        edges = sparse.eye_array(states)
    elif name == "fullyconnected":
        checks.require_count(states, "A fully connected graph's size", checks.MAX_DENSE_STATES)
        edges = sparse.csr_array(1 - np.eye(states))
    elif name == "star":
        spokes = sparse.coo_array(np.ones((states - 1, 1)))
        edges = sparse.block_array([[None, spokes], [spokes.T, None]])
    elif name in ("chain", "torus1d"):
        edges = _line(states, wrap=name == "torus1d")
    else:
        side = math.isqrt(states)
        require(side**2 == states, f"{name} needs a square number of states, not {states}.")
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
    require(len(drawing) <= _MAX_DRAWING, f"A grid may have at most {_MAX_DRAWING:,} characters.")
    rows: list[str] = []
    for number, line in enumerate(drawing.splitlines(), 1):
        if row := "".join(line.split()) if "." in drawing else line.strip():
            rows.append(row)
            require(
                len(row) == len(rows[0]) and set(row) <= set(WALLS + FLOORS + GOAL),
                f"Line {number} of the grid must be {len(rows[0])} cells: `#` for a wall, `.` for floor or `G` "
                "for a goal.",
            )
    cells = np.array([list(row) for row in rows], dtype="U1")
    floor = ~np.isin(cells, list(WALLS))
    require(floor.any(), "The grid has no floor. Draw it with `.`, and the walls with `#`.")
    across, down = _line(floor.shape[1], wrap=False), _line(floor.shape[0], wrap=False)
    edges = sparse.csr_array(sparse.kronsum(across, down))[floor.ravel()][:, floor.ravel()]
    neighbours = edges.sum(axis=1)
    stays = 4 - neighbours if bump else (neighbours == 0).astype(np.float64)
    chain = dataclasses.replace(_walk(edges + sparse.diags_array(stays), gamma), layout=floor)
    goals = np.isin(cells, list(GOAL))[floor]
    return chain.with_rewards(goals) if goals.any() else chain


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
    table = transition_table(env)
    end = len(table)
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
    matrix = sparse.coo_array((probability, (source, target)), shape=(states, states))
    chain = from_matrix(matrix, rewards=np.bincount(source, probability * reward), gamma=gamma)
    possible = probability > 0
    first = np.searchsorted(source[possible], np.arange(states + 1))
    outcomes = Outcomes(first, probability[possible], target[possible], 1.0 * reward[possible])
    return dataclasses.replace(chain, random_rewards=outcomes)


def transition_table(env: Any) -> dict[int, dict[int, list[tuple[float, int, float, bool]]]]:
    """By state and action, each move's probability, next state and reward, and whether it ends the episode."""
    import gymnasium

    try:
        env = gymnasium.make(env) if isinstance(env, str) else env
    except (gymnasium.error.Error, ImportError) as error:
        raise UserError(f"Gymnasium cannot make {env}: {error}") from error
    inner = getattr(env, "unwrapped", env)
    require(isinstance(getattr(inner, "P", None), dict), f"{inner} has no transition table `P`.")
    is_fickle = getattr(inner, "fickle_passenger", False)
    require(not is_fickle, "Taxi's table leaves out the fickle passenger. Turn it off.")
    return inner.P


def _policy(policy: Any, states: int, actions: int) -> np.ndarray:
    """[S, A] probabilities."""
    if policy is None:
        return np.full((states, actions), 1 / actions)
    array = checks.real_array(policy, "policy")
    if array.shape == (states, actions):
        return stochastic_rows(array, "policy").toarray()
    chosen = np.atleast_1d(array.squeeze())
    require(
        chosen.shape == (states,) and np.isin(chosen, range(actions)).all(),
        f"The policy must be {states} x {actions} probabilities, or {states} actions from 0 to {actions - 1}.",
    )
    return np.eye(actions)[chosen.astype(int)]


def load(path: str | os.PathLike[str], *, gamma: float = GAMMA, bump: bool = False) -> Chain:
    """The chain in a file: a transition matrix (.npy, SciPy's sparse .npz, or CSV), or a grid drawn in text."""
    file = Path(path).expanduser()
    if file.is_file() and file.suffix.lower() not in (".npy", ".npz", ".csv", ".tsv"):
        with tables.open_text(file) as stream:
            text = stream.read(checks.MAX_TEXT_BYTES).strip("\ufeff\x1a")
        if not re.search(r"\d", text):
            return grid(text, gamma=gamma, bump=bump)
    require(not bump, f"bump goes with a grid, and {file} is a transition matrix.")
    return from_matrix(checks.read_array(file), gamma=gamma)
