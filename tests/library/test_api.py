"""`coherl.train` and `coherl.load`."""

import argparse
import contextlib
import dataclasses
import gzip
import inspect
import json
import shutil
import subprocess
import sys
import threading
import weakref

import numpy as np
import optax
import pytest
from fixtures.make_dopamine_checkpoints import STATES

import coherl as library
from coherl import envs, probe
from coherl.commands import train as command
from coherl.training.saved import open_run, probe_states

from support import DOPAMINE, arrays, metrics, same_arrays

STATES_OF_CARTPOLE = np.float32(np.random.default_rng(0).normal(size=(300, 4)))


def test_importing_loads_neither_jax_nor_the_emulator():
    code = (
        "import sys, coherl; coherl.train, coherl.load; print({'jax', 'ale_py'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_every_flag_is_a_keyword():
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    flags = vars(parser.parse_args(["--base_dir", "x"])).keys()
    assert flags <= inspect.signature(library.train).parameters.keys()


def test_python_and_the_command_resume_each_others_runs(coherl, train, trained, tmp_path):
    lines = []
    coherl(
        "train",
        "--base_dir",
        tmp_path,
        "--gin_files",
        trained.path / "config.gin",
        "--iterations",
        1,
    )
    run = train(
        tmp_path, on_iteration=lambda line: lines.append((line, threading.current_thread()))
    )
    assert metrics(tmp_path) == metrics(trained.path)
    assert same_arrays(tmp_path, trained.path)
    assert run.metrics == metrics(tmp_path, timing=True)
    assert lines == [(run.metrics[1], threading.current_thread())]
    assert library.train(tmp_path, iterations=np.int64(3)).iteration == 2
    assert library.load(tmp_path, iteration=1).iteration == 1


def test_values_and_layers_are_those_of_the_saved_weights(trained):
    saved, x, by_layer = arrays(trained.path), STATES_OF_CARTPOLE, []
    for number in range(3):
        layer = f"params/params/Dense_{number}"
        by_layer.append(x @ saved[f"{layer}/kernel"] + saved[f"{layer}/bias"])
        x = np.maximum(by_layer[-1], 0)
    run, states = library.load(trained.path), STATES_OF_CARTPOLE
    assert run.layers == ("hidden1", "features")
    assert run.features(states, "hidden1") == pytest.approx(by_layer[0].clip(0), abs=1e-5)
    assert run.features(states) == pytest.approx(by_layer[1].clip(0), abs=1e-5)
    assert run.q_values(states) == pytest.approx(by_layer[2], abs=1e-5)
    assert run.actions(states).tolist() == by_layer[2].argmax(axis=1).tolist()
    assert run.q_values(states[:0]).shape == (0, 2)
    with pytest.raises(library.UserError, match="It has hidden1, features"):
        run.features(states, "conv1")


def test_a_stream_of_states_is_not_kept(trained):
    alive = weakref.WeakValueDictionary()

    def stream():
        for number in range(6):
            assert len(alive) <= 2
            alive[number] = part = STATES_OF_CARTPOLE.copy()
            yield part

    assert trained.q_values(stream()).shape == (1800, 2)


def test_evaluation_is_the_commands(coherl, trained):
    greedy, random = (trained.evaluate(3, epsilon=epsilon, seed=4) for epsilon in (0, 1))
    flags = "--episodes", 3, "--seed", 4, "--epsilon", 1, "--json"
    assert json.loads(coherl("eval", trained.path, *flags).out)["returns"] == random != greedy
    assert "[0, 1]" in coherl("eval", trained.path, "--epsilon", 2, status=2).err


@pytest.mark.filterwarnings("ignore::coherl.probe.ProbeWarning")
def test_the_probe_saves_the_features_that_it_measured(coherl, trained, tmp_path):
    flags = "--layer", "hidden1", "--save_features", tmp_path / "features.npy", "--json"
    printed = json.loads(coherl("probe", trained.path, *flags).out)
    saved, probed = (
        np.load(tmp_path / "features.npy"),
        probe_states(open_run(trained.path), None, None, None, "hidden1"),
    )
    assert saved == pytest.approx(trained.features(probed.dataset.states(probed.rows), "hidden1"))
    assert printed["d_eff"] == pytest.approx(probe.effective_dimension(saved).d_eff)


@pytest.fixture(scope="module")
def dopamines(tmp_path_factory):
    path = tmp_path_factory.mktemp("dopamine") / "ckpt.1"
    path.write_bytes(gzip.decompress((DOPAMINE / "checkpoints" / "dqn_adam.gz").read_bytes()))
    return library.load(path, game="Breakout", gin_files="tiny_network.gin")


def test_dopamines_checkpoint_gives_its_own_values_in_either_layout(dopamines):
    wanted = np.load(DOPAMINE / "checkpoints" / "dqn_adam.npy")
    as_environment = np.moveaxis(STATES, -1, 1)
    with contextlib.closing(envs.make("Breakout")) as env:
        assert env.reset(seed=0)[0].shape[1:] == as_environment.shape[1:]
    for states in (STATES, as_environment, STATES.astype(int)):
        assert dopamines.q_values(states) == pytest.approx(wanted, abs=2e-6)


@pytest.mark.parametrize(
    ("states", "fault"),
    [
        (STATES / 255, "could run to 1 or to 255"),
        (STATES.astype(int) * 2, "do not fit uint8"),
        (STATES[0], r"pass state\[None\]"),
        (STATES[:, :80], r"must have the shape \[B, 84, 84, 4\] or \[B, 4, 84, 84\]"),
    ],
)
def test_states_that_cannot_be_read_are_refused(dopamines, states, fault):
    with pytest.raises(library.UserError, match=fault):
        dopamines.features(states)


def test_objects_resume_as_themselves_and_a_run_says_which_it_needs(coherl, train, tmp_path):
    def parts(rate=1e-3, slope=0.1):
        """New objects each time, as in a restarted notebook."""
        return {"optimizer": optax.adamw(rate), "activation": lambda x, _: x.clip(slope * x)}

    train(tmp_path, iterations=1, **parts())
    for other in (parts(rate=2e-3), parts(slope=0.2)):
        with pytest.raises(library.UserError, match="holds a run with other settings"):
            train(tmp_path, **other)
    run = train(tmp_path, **parts())
    assert run.features(STATES_OF_CARTPOLE).min() < 0

    assert "was given as a Python object" in coherl("eval", tmp_path, status=2).err
    with pytest.raises(library.UserError, match=r"was trained with Agent\.activation"):
        library.load(tmp_path, activation=parts(slope=0.2)["activation"])
    again = library.load(tmp_path, activation=parts()["activation"])
    assert (again.q_values(STATES_OF_CARTPOLE) == run.q_values(STATES_OF_CARTPOLE)).all()


@dataclasses.dataclass
class Unfrozen:
    def __call__(self, inputs):
        return 0.0


@pytest.mark.parametrize(
    ("keywords", "fault"),
    [
        ({"optimiser": optax.sgd(1.0)}, "Did you mean optimizer"),
        ({"regularizer": Unfrozen}, r"Pass an instance: Unfrozen\(\)"),
        ({"regularizer": Unfrozen()}, "frozen=True"),
        ({"regularizer": lambda inputs: inputs.features}, r"Agent\.regularizer: lambda returned"),
        ({"losses": [lambda inputs: 0.0]}, "losses with their weights"),
        ({"alpha": 2}, "alpha"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(train, tmp_path, keywords, fault):
    with pytest.raises(library.UserError, match=fault):
        train(tmp_path / "run", **keywords)
    assert not (tmp_path / "run").exists()


def test_a_run_starts_from_its_parents_weights_and_resumes_without_it(train, trained, tmp_path):
    parent = shutil.copytree(trained.path, tmp_path / "parent")
    idle = "Online.warmup_steps = 400"  # so nothing is learned
    child = train(tmp_path / "child", idle, init_from=parent, iterations=1, seed=5)
    theirs = arrays(parent)
    for name, array in arrays(child.path).items():
        if "optimizer_state" in name:
            assert not array.any()
        elif "params/" in name:
            assert (array == theirs[name.removeprefix("target_")]).all()
    parent_id = json.loads((parent / "run.json").read_text())["id"]
    shutil.rmtree(parent)
    library.train(child.path, iterations=2)
    recorded = json.loads((child.path / "run.json").read_text())["parent"]
    assert (recorded["path"], recorded["id"], recorded["iteration"]) == (str(parent), parent_id, 1)


def test_a_parent_that_does_not_fit_is_refused(coherl, train, trained, tmp_path):
    with pytest.raises(library.UserError, match=r"Dense_1/bias is \[8\] there, and \[9\] here"):
        train(tmp_path / "wider", "MlpTorso.width = 9", init_from=trained.path)
    sweep = "sweep", "--base_dir", tmp_path / "sweep", "--gin_files", trained.path / "config.gin"
    assert "is not a run" in coherl(*sweep, "--init_from", tmp_path, "--dry_run", status=2).err
