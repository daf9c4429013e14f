"""`coherl theory`, on small settings."""

import csv
import dataclasses
import json

import numpy as np
import pytest
from PIL import Image

from coherl import theory
from coherl.theory import bounds, figures, worlds


def table(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def column(rows, name, **where):
    return np.array([float(row[name]) for row in rows if where.items() <= row.items()])


def assert_drawn(path):
    assert len(Image.open(path).convert("RGB").getcolors(1 << 24)) > 100


@pytest.fixture
def without_figures(monkeypatch):
    """Laying out a figure takes longer than these experiments."""
    monkeypatch.setattr(figures, "_png", lambda *_: b"")


def test_graphs(coherl, tmp_path):
    output = coherl(
        "theory",
        "graphs",
        "--out",
        tmp_path,
        "--states",
        16,
        "--samples",
        20,
        "--runs",
        2,
        "--gamma",
        0.5,
        "--json",
    )
    assert list(json.loads(output.out)) == list(theory.GRAPHS)
    spectra, risks = table(tmp_path / "spectra.csv"), table(tmp_path / "risks.csv")
    assert list(spectra[0]) == ["graph", "k", "singular_value", "d_eff", "tied"]
    assert (len(spectra), len(risks)) == (7 * 16, 7 * 3 * 10)
    assert column(spectra, "singular_value", graph="disconnected") == pytest.approx(2)
    assert column(spectra, "tied", graph="torus1d").tolist() == [0, 1] * 7 + [0, 0]
    assert column(risks, "excess_risk", graph="torus2d", rewards="all_ones", k="1") < 1e-20
    assert np.all(column(risks, "excess_risk_low") <= column(risks, "excess_risk"))
    assert_drawn(tmp_path / "figure2.png")
    assert_drawn(tmp_path / "figure7.png")


def test_four_rooms(coherl, tmp_path, monkeypatch):
    monkeypatch.setattr(worlds, "FOUR_ROOMS", "..#...\n......\n..#...")  # for a quicker metric
    output = coherl(
        "theory",
        "four-rooms",
        "--out",
        tmp_path / "new" / "out",
        "--runs",
        1,
        "--k",
        8,
        "--gamma",
        0.1,
    )
    rows = table(tmp_path / "new" / "out" / "four_rooms.csv")
    for name in ("successor", "krylov", "bisimulation", "random"):
        assert column(rows, "k", representation=name).tolist() == list(range(1, 9))
        assert f"[{name}]" in output.out
    assert column(rows, "approximation", representation="krylov")[-1] < 1e-12
    assert_drawn(tmp_path / "new" / "out" / "figure3.png")


def test_the_bound_holds_where_its_condition_does(coherl, tmp_path):
    summary = json.loads(
        coherl("theory", "bound", "--out", tmp_path, "--states", 25, "--trials", 10, "--json").out
    )
    cases = table(tmp_path / "bound.csv")
    assert np.all(
        column(cases, "n") >= 8 * column(cases, "d_eff") * np.log(6 * column(cases, "k") / 0.05)
    )
    assert summary["trials"] == len(table(tmp_path / "bound_trials.csv")) == 630
    assert summary["worst_failure_rate"] <= 0.05
    assert summary["bound_over_risk_min"] == pytest.approx(
        min(column(cases, "bound") / column(cases, "excess_risk"))
    )
    assert_drawn(tmp_path / "bound.png")


@pytest.mark.usefixtures("without_figures")
def test_a_false_bound_is_caught_and_an_exact_one_is_not(coherl, tmp_path, monkeypatch):
    arguments = (
        "theory",
        "bound",
        "--out",
        tmp_path,
        "--chain",
        "torus1d",
        "--states",
        9,
        "--rewards",
        "all_ones",
    )
    arguments += "--trials", 5, "--k", 3, "--gamma", 0.5, "--json"
    assert json.loads(coherl(*arguments, "--labels", "rollouts").out)["failures"] == 0
    real = bounds.theorem1
    monkeypatch.setattr(
        bounds, "theorem1", lambda *a, **k: dataclasses.replace(real(*a, **k), noise=np.zeros(3))
    )
    assert json.loads(coherl(*arguments).out)["failures"] == 15


@pytest.mark.usefixtures("without_figures")
def test_own_files_give_what_the_library_gives(coherl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    transitions, nu = rng.dirichlet(np.ones(6), 6), rng.dirichlet(np.full(6, 9))
    rewards, features = rng.standard_normal(6), rng.standard_normal((6, 3))
    np.savetxt("p.csv", transitions, delimiter=";")
    np.savetxt("r.csv", rewards)
    np.save("nu.npy", nu)
    np.save("=phi.npy", features)
    arguments = (
        "theory", "analyze", "p.csv", "--out", "out", "--rewards", "r.csv", "--sampling", "nu.npy", "--gamma", 0.5,
        "--features", "=phi.npy", "tabular", "--labels", "gaussian", "--samples", 2000, "--error", 0.01, "--json",
    )  # fmt: skip
    summary = json.loads(coherl(*arguments).out)
    values = theory.from_matrix(transitions, rewards=rewards, gamma=0.5).values
    bound = theory.theorem2(features, values, 2000, sampling=nu, sigma=0.1)
    rows = table(tmp_path / "out" / "analysis.csv")
    assert column(rows, "bound", representation="phi.npy") == pytest.approx(bound.total)
    assert summary["phi.npy"]["bound_k"] == bound.best_k
    assert summary["phi.npy"]["samples_needed"] is None
    needed = theory.samples_needed(np.eye(6), values, 0.01, sigma=0.1, sampling=nu)
    assert summary["tabular"]["samples_needed"] == needed.min()

    coherl(*arguments)
    assert table(tmp_path / "out" / "analysis.csv") == rows
    coherl(*arguments, "--seed", 1)
    assert table(tmp_path / "out" / "analysis.csv") != rows


@pytest.mark.usefixtures("without_figures")
def test_grids_and_environments_bring_their_own_rewards(coherl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "maze.txt").write_text("..#\n..G\n")
    (tmp_path / "policy.csv").write_text("action\n" + "2\n" * 16)
    for arguments, chain in (
        (["maze.txt", "--bump"], theory.grid("..#\n..G", gamma=0.5, bump=True)),
        (
            ["FrozenLake-v1", "--policy", "policy.csv"],
            theory.toy_text("FrozenLake-v1", [2] * 16, gamma=0.5),
        ),
    ):
        coherl("theory", "analyze", *arguments, "--out", "out", "--gamma", 0.5, "--runs", 1)
        expected = theory.theorem1(theory.successor(chain), chain.values, 300, sigma=1).total
        actual = column(
            table(tmp_path / "out" / "analysis.csv"), "bound", representation="successor"
        )
        assert actual == pytest.approx(expected)


@pytest.mark.filterwarnings("error")
def test_extreme_numbers_give_the_right_bound():
    tabular, values = np.eye(2), np.zeros(2)
    bound = theory.theorem1(tabular, values, 1, sigma=1, delta=3 * 2.0**-1070)
    assert bound.noise[-1] == pytest.approx(48 * (4 + 3 * 1070 * np.log(2)))
    needed = theory.samples_needed(tabular, values, 1, sigma=1e150)
    assert needed[-1] == pytest.approx(48e300 * (4 + 3 * np.log(60)))
    assert theory.samples_needed(tabular, [0, 1], 1e308, sigma=1)[-1] == np.ceil(16 * np.log(240))


@pytest.mark.usefixtures("without_figures")
def test_results_name_their_inputs_without_the_folders(coherl, tmp_path):
    home, out = tmp_path / "alice", tmp_path / "out"
    home.mkdir()
    for name, array in {"p": np.eye(2), "r": [0, 1], "phi": [[1], [2]], "nu": [0.5, 0.5]}.items():
        np.save(home / name, array)
    coherl(
        "theory", "analyze", home / "p.npy", "--rewards", home / "r.npy", "--sampling", home / "nu.npy",
        "--features", home / "phi.npy", "tabular", "--gamma", 0, "--runs", 1, "--out", out,
    )  # fmt: skip
    assert not any(b"alice" in path.read_bytes() for path in out.iterdir())
    settings = json.loads((out / "analysis.json").read_text())["settings"]
    assert (settings["chain"], settings["features"]) == ("p.npy", ["phi.npy", "tabular"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("graphs --gamma 1", "gamma must lie between"),
        ("bound --gamma 0.9999999999999", "0 and 1 - 1e-12"),
        ("graphs --states 10000", "limit is 4,096"),
        ("graphs --sigma 1", "--sigma goes with"),
        ("analyze star --states 4 --labels gaussian --sigma 1e300", "from 0 to 1e+150"),
        ("bound --states 4 --sigma nan", "from 0 to 1e+150"),
        ("analyze star --states 2 --rewards huge", "Scale the rewards"),
        ("graphs --out file/inside", "Cannot write into"),
        ("four-rooms --gamma 0 --k 105", "k is 105, and the limit is 104"),
        ("four-rooms --rewards gausian", "Did you mean gaussian?"),
        ("four-rooms --gamma 0 --error 0", "target error"),
        ("bound --states 4 --delta 0", "delta must lie"),
        ("bound --bump", "go with --chain"),
        ("analyze open-room", "Did you mean openroom?"),
        ("analyze file", "Row 1 of the transition matrix"),
        ("analyze star --policy file", "--policy goes with"),
        ("analyze four-rooms --states 9", "--states goes with"),
        ("analyze star --features file", "a row for each of the 400 states"),
        (
            "analyze fullyconnected --states 99 --labels gaussian --features bisimulation",
            "too large for bisimulation",
        ),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(coherl, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("1,0\n1,1\n")
    (tmp_path / "huge").write_text("1e300\n0\n")
    action, *rest = arguments.split()
    assert message in coherl("theory", action, "--out", "out", *rest, status=2).err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("analyze", "analysis.csv"),
        ("analyze chain --states 2 --features", "analysis.csv"),
        ("bound --chain", "bound_trials.csv"),
    ],
)
def test_a_result_never_replaces_an_input(coherl, tmp_path, monkeypatch, arguments, name):
    monkeypatch.chdir(tmp_path)
    matrix = "0.5,0.5\n0.25,0.75\n"
    (tmp_path / name).write_text(matrix)
    assert (
        "is an input" in coherl("theory", *arguments.split(), name, "--out", tmp_path, status=2).err
    )
    assert (tmp_path / name).read_text() == matrix
