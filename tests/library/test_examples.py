"""Each file in examples/ runs as it is written, but shorter."""

import json
import re
import runpy

import jax
import matplotlib
import numpy as np
import pytest

import coherl as library
from coherl import agents, replay

from support import ROOT, TINY, arrays

EXAMPLES = ROOT / "examples"
SHORT = {"iterations": 2, "probe_states": 0}


@pytest.fixture
def example(train, tmp_path, monkeypatch):
    """Runs a script, and gives the runs that it trained."""

    def run_script(name, **more):
        runs, whole = [], library.train

        def shorter(folder, gin_bindings=None, **keywords):
            bindings = [gin_bindings] if gin_bindings else []
            with monkeypatch.context() as patch:
                patch.setattr(library, "train", whole)
                runs.append(train(folder, *bindings, **keywords | SHORT | more))
            return runs[-1]

        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(library, "train", shorter, raising=False)
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return runs

    return run_script


def test_each_is_short_and_in_the_manual():
    page = (ROOT / "docs" / "extending.md").read_text()
    for path in EXAMPLES.glob("*.py"):
        assert len(path.read_text().splitlines()) <= 30, path
    linked = set(re.findall(r"\(\.\./examples/(.*?)\)", page))
    assert linked == {path.name for path in EXAMPLES.glob("*.*")}


def test_the_scripts_parts_train_together(train, tmp_path, monkeypatch):
    """One run, since each would be compiled on its own."""
    keywords = {}
    with monkeypatch.context() as patch:
        patch.setattr(library, "train", lambda _, **given: keywords.update(given), raising=False)
        for name in ("adamw_cosine", "batch_norm", "rem", "reward_prediction"):
            runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    run = train(tmp_path, **keywords | SHORT)
    (first, second), saved = run.metrics, arrays(run.path)

    rates = 1e-3 * (1 + np.cos(np.pi * np.arange(first["updates"], second["updates"]) / 25_000)) / 2
    assert 1e-3 - second["learning_rate"] == pytest.approx(1e-3 - rates.mean(), rel=0.05)

    assert run.layers == ("hidden", "features")
    assert saved["params/batch_stats/BatchNorm_0/mean"].any()

    assert saved["params/params/Dense_2/bias"].shape == (2 * 200,)
    assert second["ensemble_spread"] > 0

    assert second["reward_error"] < first["reward_error"]
    assert saved["params/loss_params/RewardPrediction/Dense_0/bias"].min() > 0


def test_periodic_reset(train, trained, tmp_path):
    hook = runpy.run_path(str(EXAMPLES / "periodic_reset.py"))["ResetOutputs"](period_updates=10)
    run = train(tmp_path, data=trained.path / "experience", steps=10, hooks=[hook])
    # The state that training goes on from. The run's own weights are from before the reset.
    saved = {n.partition("/")[2]: a for n, a in arrays(run.path).items() if "after_hooks/" in n}
    assert [saved[f"params/params/Dense_{n}/bias"].any() for n in range(3)] == [True, True, False]
    assert not any(array.any() for name, array in saved.items() if "optimizer_state" in name)


def test_policy_churn(example):
    wider = agents.MlpTorso(32, (32,))
    (run,) = example("policy_churn", probe_states=64, steps=200, iterations=4, torso=wider)
    states = run.probe_states()
    best = [run.at(n).q_values(states).argmax(axis=1) for n in (2, 3)]
    assert run.metrics[3]["policy_churn"] == np.mean(best[0] != best[1])
    assert any(line["policy_churn"] for line in run.metrics)


def test_sharpness_is_the_hessians_top_eigenvalue(example):
    (run,) = example("sharpness", iterations=1, steps=80)
    batch = next(replay.load(run.path / "experience").transitions(1, 0.98, batch_size=64))
    flat, as_tree = jax.flatten_util.ravel_pytree(run.params)
    hessian = jax.jit(jax.hessian(lambda flat: run.td_loss(batch, as_tree(flat)).mean()))(flat)
    largest = max(np.linalg.eigvalsh(hessian), key=abs)
    assert run.metrics[0]["sharpness"] == pytest.approx(largest, rel=1e-2)


def test_feature_drift(example, capsys):
    example("feature_drift", probe_states=32)
    assert 0.5 < float(capsys.readouterr().out.removeprefix("iteration 1: ")) < 1


def test_successor_features(example):
    (run,) = example("successor_features", steps=300)
    first, second = (line["loss/SuccessorFeatures"] for line in run.metrics)
    assert second < first


def test_fine_tune(example):
    _, offline, tuned = example("fine_tune")
    record = json.loads((tuned.path / "run.json").read_text())
    assert (record["mode"], record["parent"]["mode"]) == ("online", "offline")
    assert record["parent"]["path"] == str(offline.path.absolute())


def test_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for cell in json.loads((EXAMPLES / "tutorial.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
            names |= {"SEEDS": 1, "ITERATIONS": 1}
    assert names["runs"].state.tolist() == ["finished"] * 3
    assert names["last"][names["shown"]].notna().all(axis=None)
    assert names["last"].td_loss.nunique() == 3
    files = tmp_path / "out" / "tutorial" / "report_files"
    assert "{None} & {Ours} & {LogSumExp}" in (files / "final.tex").read_text()
    assert re.search(rb"MediaBox \[ 0 0 396 ", (files / "overview.pdf").read_bytes())


@pytest.mark.filterwarnings("ignore::coherl.probe.ProbeWarning")
def test_the_notebook(coherl, breakout, tmp_path):
    matplotlib.use("agg")
    coherl("train", "--base_dir", tmp_path, "--agent", "dqn", "--data", breakout, *TINY)
    cells = json.loads((EXAMPLES / "leverage.ipynb").read_text())["cells"]
    names = {}
    for cell in cells:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
            names |= {"RUN": tmp_path, "DATA": breakout}
    names["plt"].close()
    leverage = np.diag(names["features"] @ np.linalg.pinv(np.float64(names["features"]), 1e-5))
    assert names["panels"][0].get_title() == f"leverage {leverage.max():.3f}"
    assert names["panels"][0].images[0].get_array().shape == (84, 84)
