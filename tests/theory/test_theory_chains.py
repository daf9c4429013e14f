"""Chains from matrices, drawings, Gymnasium and files."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from scipy import sparse

from coherl import theory
from coherl.errors import UserError
from coherl.theory import checks

MATRIX = np.array([[0, 1, 0], [0.25, 0.25, 0.5], [0, 0.125, 0.875]])
CLEAN = "0,1,0\n0.25,0.25,0.5\n0,0.125,0.875\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def labelled(text, labels, delimiter=","):
    return "".join(
        f"{label}{delimiter}{line}\n" for label, line in zip(labels, text.splitlines(), strict=True)
    )


SPELLINGS = {
    "clean": CLEAN,
    "header": "a,b,c\n" + CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "excel": "\ufeffsep=;\r\nÜbergänge;;\r\n;;\r\nA;B;C\r\n"
    + GERMAN.replace("\n", ";\r\n")
    + ";;\r\n",
    "quoted decimal commas": '0,1,0\n"0,25","0,25","0,5"\n0,"0,125","0,875"',
    "spaces": "# from savetxt\n" + CLEAN.replace(",", "  "),
    "spaces and decimal commas": GERMAN.replace(";", " "),
    "tabs": CLEAN.replace(",", "\t"),
    "column numbers": "0,1,2\n" + CLEAN,
    "pandas": ",0,1,2\n" + labelled(CLEAN, "012"),
    "r": '"","V1","V2","V3"\n' + labelled(CLEAN, ['"1"', '"2"', '"3"']),
    "named states": "from;a;b;c\n" + labelled(GERMAN, "abc", ";"),
    "totals": ",a,b,c,Total\n"
    + labelled(CLEAN.replace("\n", ",1\n"), "abc")
    + "Total,0.25,1.375,1.375,3\n",
    "pandas with sums": ",0,1,2,sum\n" + labelled(CLEAN.replace("\n", ",1\n"), "012"),
    "a mean": labelled(CLEAN, "abc") + "Mean,0.08,0.46,0.46\n",
    "a state called max": labelled(CLEAN, ["min", "mid", "max"]),
    "cells as labels": labelled(GERMAN, ["(0, 0)", "(0, 1)", "(1, 0)"], ";"),
    "fractions": "0, 100%, 0\n1/4, 1/4, 1/2\n0, 1/8, 7/8\n",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_of_a_csv_reads_the_same(spelling, encoding, tmp_path):
    text = SPELLINGS[spelling]
    (tmp_path / "p.csv").write_bytes(
        (text if encoding == "utf-8" else text.lstrip("\ufeff")).encode(encoding)
    )
    np.testing.assert_array_equal(theory.load(tmp_path / "p.csv").transitions.toarray(), MATRIX)


@pytest.mark.parametrize(
    "text",
    [
        "0\n1.5\n-2",
        "0,1.5,-2",
        "0;1,5;-2",
        "reward\n0\n1,5\n-2",
        "0\n0\n1.5\n-2",
        ",0\n0,0\n1,1.5\n2,-2",
        "0,0\n1,5\n-2,0",
        "Run 7 of the model, 2024\n0_a 0,0\n1_a 1,5\n2_a -2,0",
        "state,reward\n0,0\n1,1.5\n2,-2\nTotal,-0.5",
    ],
)
def test_every_spelling_of_a_vector_reads_the_same(text, tmp_path):
    (tmp_path / "r.csv").write_text(text)
    assert checks.read_array(tmp_path / "r.csv", 3, vector=True).ravel().tolist() == [0, 1.5, -2]


def test_a_first_row_that_counts_up_stays_data(tmp_path):
    (tmp_path / "p.csv").write_text("0,1\n1,0\n")
    assert theory.load(tmp_path / "p.csv").transitions.toarray().tolist() == [[0, 1], [1, 0]]


def test_binary_files(tmp_path):
    np.save(tmp_path / "p.npy", np.asfortranarray(MATRIX, np.float32))
    sparse.save_npz(tmp_path / "p.npz", sparse.csc_matrix(MATRIX))
    for name in ("p.npy", "p.npz"):
        np.testing.assert_array_equal(theory.load(tmp_path / name).transitions.toarray(), MATRIX)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", "1,0\n0.5,0.4\n", r"Row 1 .* sums to 0.9,"),
        ("p.csv", "1,0.5\n0,0.5\n", "Row 0 .* sums to 1.5,"),
        ("p.csv", "0,1\n0,0\n", "a 1 on the diagonal"),
        ("p.csv", "1,0,0\n1,0,0\n", "must be square"),
        ("p.csv", "1,0\nnan,1\n", "Line 2 .* 'nan' in column 1"),
        ("p.csv", "1.5,-0.5\n0,1\n", "least entry is -0.5"),
        ("p.csv", "1,O\n0,1\n", "Line 1 .* 'O' in column 2"),
        ("p.csv", "1,0\n#DIV/0!,1\n", "Line 2 .* '#DIV/0!' in column 1"),
        ("p.csv", "1,0\n0,1\n\n0,1,0\n", "Line 4 .* line up: 3 columns, not 2"),
        ("p.csv", "0,5;0.5\n0;1\n", "one decimal mark"),
        ("p.csv", ",b,a\na,1,0\nb,0,1\n", "another order"),
        ("p.csv", "b,a,from\n1,0,a\n0,1,b\n", "another order"),
        ("p.csv", "a,b\n", "no rows of numbers"),
        ("p.npy", "1,0\n0,1\n", "numpy.save"),
        ("p.npz", "", "save_npz"),
        ("p.txt", "#.#\n#?#\n", "Line 2 of the grid must be 3 cells"),
        ("p.txt", "#.#\n#.\n", "Line 2 of the grid must be 3 cells"),
        ("p.txt", "", "no floor"),
    ],
)
def test_a_bad_file_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        theory.load(tmp_path / name)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        *[
            (lambda gamma=gamma: theory.graph("star", gamma=gamma), "gamma must lie")
            for gamma in (1, -0.1, np.nan)
        ],
        (lambda: theory.graph("torus"), "Choose from .* torus1d"),
        (lambda: theory.graph("openroom", 10), "square number"),
        (lambda: theory.graph("chain", 10**9), "limit is 100,000"),
        (lambda: theory.from_matrix(np.broadcast_to(0.0, (10**6, 10**6))), "limit is 100,000"),
        (
            lambda: theory.from_matrix([[1, 0], [np.nan, 1]]),
            "Row 1 .* sums to nan",
        ),
        (lambda: theory.from_matrix([[1], [0, 1]]), "differ in length"),
        (lambda: theory.from_matrix(np.eye(2) * 1j), "real numbers"),
        (lambda: theory.from_matrix(MATRIX, rewards=[0, np.inf, 0]), "at state 1"),
        (lambda: theory.toy_text("CartPole-v1"), "no transition table"),
        (lambda: theory.toy_text(SimpleNamespace(P={0: {-1: [], 0: []}})), "count from 0"),
        (lambda: theory.toy_text("FrozenLake-v99"), "cannot make"),
        (lambda: theory.toy_text("FrozenLake-v1", np.full(16, 4)), "16 actions from 0 to 3"),
        (lambda: theory.toy_text("FrozenLake-v1", np.ones((16, 4))), "Row 0 of the policy"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(UserError, match=message):
        build()


def test_an_empty_drawn_room_is_the_open_room():
    walk = theory.graph("openroom", 9).transitions.toarray()
    for drawing in (
        "...\n...\n...",
        ". . .\r\n. . .\r\n. . . \r\n\r\n",
        "  #####\n" + "  #   #\n" * 3 + "  #####",
    ):
        np.testing.assert_allclose(theory.grid(drawing).transitions.toarray(), walk)


def test_a_grid_counts_its_states_row_by_row():
    chain = theory.grid(".G#.\n#.##")
    assert chain.transitions.toarray().tolist() == [
        [0, 1, 0, 0],
        [0.5, 0, 0, 0.5],
        [0, 0, 1, 0],
        [0, 1, 0, 0],
    ]
    assert chain.rewards.tolist() == [0, 1, 0, 0]


def test_four_rooms_are_joined_by_four_doors():
    chain = theory.four_rooms()
    floor = chain.layout
    doors = floor & (
        (~np.roll(floor, 1, 0) & ~np.roll(floor, -1, 0))
        | (~np.roll(floor, 1, 1) & ~np.roll(floor, -1, 1))
    )
    inside = ~doors[floor]
    rooms = sparse.csgraph.connected_components(chain.transitions[inside][:, inside])[1]
    assert (chain.states, doors.sum(), sorted(np.bincount(rooms))) == (104, 4, [20, 25, 25, 30])


@pytest.mark.parametrize("gamma", [0, 0.9, 0.9999])
def test_the_values_of_a_large_chain_solve_the_bellman_equation(gamma):
    chain = theory.graph("chain", 2000, gamma=gamma).with_rewards("gaussian")
    np.testing.assert_allclose(
        chain.values, chain.rewards + gamma * chain.transitions @ chain.values, atol=1e-11
    )


@pytest.mark.parametrize(("name", "states"), [("FrozenLake-v1", 16), ("CliffWalking-v1", 49)])
def test_toy_text_values_match_play_in_the_environment(name, states):
    env = gymnasium.make(name).unwrapped
    if name == "FrozenLake-v1":
        policy = np.array([0, 3, 3, 3, 0, 0, 0, 0, 3, 1, 0, 0, 0, 2, 1, 0])
    else:  # up, along the edge, and down
        policy = np.array(
            [2 if state % 12 == 11 else 0 if state >= 36 else 1 for state in range(48)]
        )
    chain, returns = theory.toy_text(name, policy), []
    for seed in range(300):
        start = state = env.reset(seed=seed)[0]
        rewards, ended = [], False
        while not ended:
            state, reward, ended, *_ = env.step(int(policy[state]))
            rewards.append(reward)
        returns.append(0.99 ** np.arange(len(rewards)) @ rewards)
    assert chain.states == states
    assert chain.values[start] == pytest.approx(
        np.mean(returns), abs=4 * np.std(returns) / np.sqrt(300) + 1e-9
    )
