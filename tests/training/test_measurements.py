"""What an iteration's evaluation and probe measure: which weights, and which states."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest

import coherl as library
from coherl import config, replay
from coherl.play import collect
from coherl.report import finding, groups
from coherl.settings import Environment
from coherl.training import launch, probing, saved

from support import FIXTURES, arrays, assert_alike, metrics, same_arrays

SMALL = {
    "Run.iterations": 2, "Run.keep_weights_every": 1, "Run.keep_checkpoints": 1, "Evaluation.episodes": 2,
    "Probe.states": 32, "MlpTorso.hidden": (), "MlpTorso.width": 8, "Agent.batch_size": 8,
    "Online.iteration_steps": 30, "Online.warmup_steps": 10, "Online.update_period_steps": 1,
    "Online.replay_frames": 200, "Offline.iteration_updates": 6, "Offline.dispatch_updates": 6,
}  # fmt: skip


def resets(period_updates):
    return "Agent.hooks = [@ShrinkAndPerturb()]", f"ShrinkAndPerturb.{period_updates=}"


def configured(*bindings, agent="dqn_adam"):
    small = [f"{name} = {value!r}" for name, value in SMALL.items()]
    return config.load(agent, ["cartpole.gin"], [*small, *bindings])


def train(folder, *bindings, **keywords):
    launch.train(configured(*bindings, **keywords), folder)
    return folder


def weights(run, iteration=None):
    leaves = jax.tree.leaves(saved.open_run(run, iteration).params)
    return np.concatenate([np.ravel(leaf) for leaf in leaves])


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    data = tmp_path_factory.mktemp("cartpole") / "data"
    collect.collect(data, Environment("CartPole-v1"), steps=100, seed=0)
    return f"Offline.data = {str(data)!r}"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """An online run without hooks. Tests must not change it."""
    return train(tmp_path_factory.mktemp("plain") / "run")


@pytest.mark.parametrize("mode", ["offline", "online"])
def test_a_reset_at_an_iterations_last_update_comes_after_measuring(plain, offline, tmp_path, mode):
    given = (offline,) if mode == "offline" else ()
    without = train(tmp_path / "without", *given) if given else plain
    given += resets(metrics(without)[0]["updates"])
    whole = train(tmp_path / "whole", *given)
    for name in ("eval_return", "d_eff", "weight_norm"):
        assert metrics(whole)[0][name] == pytest.approx(metrics(without)[0][name], rel=1e-4)
    assert weights(whole, 0) == pytest.approx(weights(without, 0), abs=1e-6)
    assert np.abs(weights(whole, 1) - weights(without, 1)).max() > 0.1  # so it did come

    stopped = train(tmp_path / "stopped", *given, "Run.iterations = 1")
    assert np.array_equal(weights(stopped), weights(whole, 0))
    train(stopped, *given)
    assert metrics(stopped) == metrics(whole)
    assert same_arrays(stopped, whole)


def test_each_run_of_a_pack_is_measured_before_its_own_reset(plain, tmp_path):
    """The second plays for longer, so its updates go on after the first one's last."""
    given = "Run.iterations = 1", *resets(metrics(plain)[0]["updates"])
    runs = [(configured(*given, f"Run.seed = {seed}"), tmp_path / str(seed)) for seed in (0, 1)]
    launch.train_together(runs)
    assert metrics(tmp_path / "1")[0]["updates"] > metrics(tmp_path / "0")[0]["updates"]
    assert weights(tmp_path / "0") == pytest.approx(weights(plain, 0), abs=1e-5)
    assert_alike(tmp_path / "1", train(tmp_path / "alone", *given, "Run.seed = 1"))


@dataclasses.dataclass(frozen=True)
class Counting:
    """Adds to the output layer's bias."""

    period_updates: int
    amount: float

    def __call__(self, state, inputs):
        layers = dict(state.params["params"])
        layers["Dense_1"] = layers["Dense_1"] | {"bias": layers["Dense_1"]["bias"] + self.amount}
        return state._replace(params={"params": layers})


class AlsoCounting(Counting):
    """A run records one set of values for each class."""


def test_each_hook_runs_once_and_one_of_every_update_is_measured(offline, tmp_path):
    small = [f"{name} = {value!r}" for name, value in SMALL.items()]
    for iterations, rare_ones in ((1, 1), (2, 3)):  # of the two in each, the last is not yet seen
        library.train(
            tmp_path,
            agent="dqn_adam",
            gin_files="cartpole.gin",
            gin_bindings=[*small, offline, "Adam.learning_rate = 0.0"],
            hooks=[Counting(3, 100.0), AlsoCounting(1, 1.0)],
            iterations=iterations,
        )
        bias = arrays(tmp_path)["params/params/Dense_1/bias"]
        assert bias.tolist() == [100 * rare_ones + 6 * iterations] * 2


def probed_states(run):
    states = saved.probe_states(saved.open_run(run), None, None, None, "features")
    return states.dataset.states(states.rows)


def record(run):
    return json.loads((run / "run.json").read_text())


def test_every_run_of_a_game_is_probed_on_the_same_states(coherl, plain, tmp_path, monkeypatch):
    monkeypatch.setattr(collect, "record", None)  # the first run has left them in the cache
    others = "Run.seed = 3", "Environment.max_episode_steps = 7", "Online.warmup_steps = 1000"
    other = train(tmp_path / "other", *others, agent="dqn")
    assert record(other)["probe_dataset"] == record(plain)["probe_dataset"]
    assert np.array_equal(probed_states(other), probed_states(plain))
    logged = metrics(other)[-1]["d_eff"]
    assert json.loads(coherl("probe", other, "--json").out)["d_eff"] == logged
    shutil.rmtree(other / "probe_states")
    assert json.loads(coherl("probe", other, "--json").out)["d_eff"] == logged
    assert len(metrics(train(other, *others, "Run.iterations = 3", agent="dqn"))) == 3


def test_ataris_states_are_distinct_whatever_the_protocol():
    protocols = [
        Environment("Breakout"),
        Environment("Breakout", 0.0, 50, noop_frames=30, full_action_set=True),
    ]
    one, other = (probing.of_random_play(each, 500, units=1) for each in protocols)
    states = one.dataset.states(one.rows)
    assert np.array_equal(states, other.dataset.states(other.rows))
    assert len({state.tobytes() for state in states}) == 500
    played = one.dataset.states(one.dataset.state_rows())
    assert len({state.tobytes() for state in played}) < len(played) - 20


def test_states_repeat_only_if_the_environment_has_too_few():
    chosen = probing.of_random_play(Environment("toy_envs:Fork-v0"), 600, units=8)
    visits = chosen.dataset.states(chosen.rows)[..., 0].sum(axis=0)
    assert visits == pytest.approx([400, 200], abs=30)  # half of the episodes reach the second


def test_a_run_may_be_probed_on_its_own_play(coherl, plain, tmp_path):
    own = "Probe.play = 'own'", "Online.log_experience = True"
    run = train(tmp_path / "own", *own, "Run.iterations = 1")
    states = probed_states(run)
    played = replay.load(run / "experience")
    assert {s.tobytes() for s in states} <= {
        s.tobytes() for s in played.states(played.state_rows())
    }
    assert np.array_equal(probed_states(train(run, *own)), states)
    assert json.loads(coherl("probe", run, "--json").out)["d_eff"] == metrics(run)[-1]["d_eff"]
    assert (record(run)["probe_source"], record(run)["probe_dataset"]) == ("own play", None)
    assert same_arrays(run, plain)


@pytest.mark.parametrize("release", ["cccc799", "d1cebcb"])
def test_a_stored_run_keeps_its_own_play(coherl, tmp_path, release):
    run = shutil.copytree(FIXTURES / "released" / release / "online", tmp_path / "stored")
    probed = json.loads(coherl("probe", run, "--json").out)
    assert probed["d_eff"] == pytest.approx(metrics(run)[-1]["d_eff"], rel=1e-4)
    if release == "d1cebcb":
        flags = "--agent", "rainbow", "--gin_files", FIXTURES / "released" / "small.gin"
        flags += "--game", "Breakout", "--seed", 1
        coherl("train", "--base_dir", tmp_path / "fresh", *flags)
        formed = groups.form(finding.find([tmp_path]).runs)
        assert sorted(group.runs[0].settings["Probe.play"] for group in formed) == [
            "'own'",
            "'random'",
        ]
