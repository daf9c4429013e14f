import json

import numpy as np
import pytest
from PIL import Image

from coherl import bilinear
from coherl.bilinear import plots, studies, worlds

VALUES = ("optimal_value", "policy_value", "random_policy_value")
QUICK = ("--model", "linear-mdp", "--hypotheses", 50, "--iterations", 4, "--batch-size", 500)


def regulator_values(m, gains):
    """By a backward recursion on costs, where the product runs forward on moments."""
    a, b, q, r = (m[name] for name in "ABQR")

    def value(choose, action_covariance):
        p, cost = 0 * q, 0
        for h in reversed(range(m["horizon"])):
            k = choose(h, p)
            cost += np.trace(p @ m["noise_covariance"]) + np.trace(
                (r + b.T @ p @ b) @ action_covariance
            )
            p = q + k.T @ r @ k + (a + b @ k).T @ p @ (a + b @ k)
        return -cost - np.trace(p @ m["initial_covariance"])

    return (
        value(lambda h, p: -np.linalg.solve(r + b.T @ p @ b, b.T @ p @ a), 0 * r),
        value(lambda h, p: gains[h], 0 * r),
        value(lambda h, p: 0 * b.T, m["random_action_covariance"]),
    )


def test_the_saved_arrays_give_the_printed_values(
    coherl, model, sizes, tmp_path, monkeypatch, manual_example
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plots, "plot_run", lambda *_: None)
    flags = [word for name, size in sizes.items() for word in (f"--{name}", size)]
    printed = json.loads(
        coherl("bilin", "--model", model, *flags, "--iterations", 1, "--out", "run", "--json").out
    )
    if model == "lqr":
        values = regulator_values(np.load("run/model.npz"), np.load("run/policy.npy"))
    else:
        values = [manual_example("model.npz")[name] for name in VALUES]
    assert values == pytest.approx([printed[name] for name in VALUES])
    assert printed.items() <= json.loads((tmp_path / "run" / "result.json").read_text()).items()


def test_a_large_model_is_saved_as_factors(monkeypatch):
    problem = bilinear.make("linear-mdp", hypotheses=1)
    whole = problem.world.arrays(problem.policy(0))
    monkeypatch.setattr(worlds, "MAX_SAVED_TRANSITIONS", 10)
    factors = problem.world.arrays(problem.policy(0))
    assert "transitions" not in factors
    assert np.allclose(factors["mixing"] @ factors["emission"], whole["transitions"])


def test_a_run_shows_each_iteration_and_plots(coherl, tmp_path):
    lines = coherl("bilin", *QUICK, "--out", tmp_path / "new" / "run").out.splitlines()
    assert [line.split()[:2] for line in lines[1:5]] == [
        ["0", "500"],
        ["1", "1,000"],
        ["2", "1,500"],
        ["3", "2,000"],
    ]
    assert any(line.startswith("policy_value") for line in lines)
    assert Image.open(tmp_path / "new" / "run" / "suboptimality.png").width > 500


def test_a_seed_repeats_and_another_differs(coherl):
    first, again, other = (
        json.loads(coherl("bilin", *QUICK, "--seed", seed, "--json").out) for seed in (3, 3, 4)
    )
    assert first == again
    assert first["optimal_value"] != other["optimal_value"]
    assert first["trajectories"] == 2000


def test_an_infeasible_run_says_so_and_still_answers(coherl):
    output = coherl("bilin", *QUICK, "--radius", 1e-9, "--json")
    result = json.loads(output.out)
    assert "No hypothesis is feasible" in output.err
    assert (result["infeasible"], result["trajectories"]) == (True, 500)
    assert result["policy_value"] == result["history"][0]["value"]


def test_check_passes_or_exits_with_1(coherl, monkeypatch):
    arguments = ("bilin", "--model", "linear-bandit", "--check", "--json")
    assert json.loads(coherl(*arguments).out)["bellman_rank"] == 6
    monkeypatch.setattr(
        bilinear.DiscreteClass, "discrepancy", lambda self, f, g, batch: np.zeros(len(g))
    )
    assert json.loads(coherl(*arguments, status=1).out)["passed"] is False


@pytest.mark.parametrize(
    ("study", "kept", "figures"),
    [
        ("defaults", [0], ["optimism", "suboptimality"]),
        ("scaling", [0, -5], ["scaling"]),
        ("lock", [0, -7], ["lock"]),
    ],
)
def test_a_study_writes_its_table_and_figures(coherl, tmp_path, monkeypatch, study, kept, figures):
    settings, *functions = studies.STUDIES[study]
    monkeypatch.setitem(studies.STUDIES, study, ([settings[i] for i in kept], *functions))
    monkeypatch.setattr(studies, "BUDGETS", [20, 40])
    monkeypatch.setattr("coherl.drawing.canvas._DOTS_PER_INCH", 30)
    table = coherl(
        "bilin", "--study", study, "--seed", 7, "--seeds", 1, "--out", tmp_path / "out"
    ).out
    assert len(table.splitlines()) == 1 + len(kept)
    assert sorted(path.stem for path in (tmp_path / "out").glob("*.png")) == figures
    assert json.loads((tmp_path / "out" / "result.json").read_text())["seeds"] == [7]


def test_help_names_every_model_and_study(coherl, monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")
    text = coherl("bilin", "--help").out
    assert all(name in text for name in (*bilinear.MODELS, *studies.STUDIES))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model linear_mdp", "Did you mean linear-mdp?"),
        ("--model combination-lock --horizon 40", "at most 1,000,000"),
        ("--model linear-bandit --hypotheses 999999999999", "at most 1,000,000"),
        ("--model linear-mdp --states 1000000", "at most 250,000,000"),
        ("--model linear-mixture --states 100000", "the limit is 40,000,000"),
        ("--model factored-mdp --states 1024", "the limit is 40,000,000"),
        ("--model factored-mdp --states 100", "power of 2"),
        ("--model linear-bellman-complete --states 101", "multiple of 4"),
        ("--model block-mdp --batch_size 4", "from 5 to"),
        ("--model lqr --dimension 3", "has no `dimension`"),
        ("--model lqr --horizon 50", "at most 12"),
        ("--model linear-mdp --horizon 1000", "from 1 to 100"),
        ("--model linear-mdp --continuous", "has no `continuous`"),
        ("--model linear-bandit --continuous --hypotheses 5", "no number of hypotheses"),
        ("--model linear-bandit --radius nan", "radius must be"),
        ("--model linear-bandit --radius 0", "radius must be"),
        ("--model linear-bandit --seeds 3", "--seeds does not go with --model"),
        ("--model linear-bandit --check", "--out does not go with --check"),
        ("--study lock --horizon 3", "--horizon does not go with --study"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(coherl, tmp_path, arguments, message):
    output = coherl("bilin", *arguments.split(), "--out", tmp_path / "out", status=2)
    assert message in output.err
    assert not output.out
    assert not list(tmp_path.iterdir())


def test_a_folder_in_use_is_left_alone(coherl, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "already exists" in coherl("bilin", *QUICK, "--out", tmp_path, status=2).err
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
