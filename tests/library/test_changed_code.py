"""A run trains with, and is known by, the code that it was given."""

import dataclasses
import importlib
import itertools
import json
import os
import shutil
import sys
import warnings

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import coherl as library
from coherl.agents import core
from coherl.backend import compiling
from coherl.backend.compiling import MAX_AGENTS
from coherl.batch import Spec
from coherl.config import digests, objects
from coherl.report import finding, groups
from coherl.runs.folder import RunFolder
from coherl.sweeps import local, worker
from coherl.training import launch

from support import FIXTURES

STATES = np.float32(np.random.default_rng(0).normal(size=(5, 4)))
# With no update there is little to compile. The parts are still tried, and the network still acts.
IDLE = "Online.warmup_steps = 400", "Online.log_experience = False"
BRIEF = {"iterations": 1, "steps": 20, "probe_states": 0}

MINE = """
import dataclasses, gymnasium
from gymnasium.envs.classic_control import CartPoleEnv
OFFSET = 0

@dataclasses.dataclass(frozen=True)
class Flat:
    def __call__(self, x, layers):
        from lab import values
        return 0 * x + values.LEVEL + OFFSET

class Paid(CartPoleEnv):
    def step(self, action):
        from lab.values import LEVEL
        return super().step(action)[0], LEVEL, True, False, {}

gymnasium.register("Paid-v0", Paid)
"""
GIN = "import mine\ninclude 'cartpole.gin'\nAgent.activation = @mine.Flat()\nEnvironment.game = 'Paid-v0'"


def write(folder, level):
    """Code by which every feature, and every episode's return, is `level`. Returns its gin file."""
    (folder / "lab").mkdir(parents=True, exist_ok=True)
    (folder / "lab" / "values.py").write_text(f"LEVEL = {level}\n")
    for name, text in {"mine.py": MINE, "own.gin": GIN, "private.py": "KEY = 1"}.items():
        (folder / name).write_text(text)
    return folder / "own.gin"


@pytest.fixture(autouse=True)
def own_process(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    gymnasium.registry.pop("Paid-v0", None)
    for name in ("mine", "lab", "lab.values"):
        sys.modules.pop(name, None)


@pytest.fixture
def brief(train, tmp_path):
    return lambda name, **keywords: train(tmp_path / name, *IDLE, **BRIEF | keywords)


def level_of(run):
    """As the network and the environment have it."""
    (feature,), (paid,) = np.unique(run.features(STATES)), run.evaluate(1)
    return feature, paid


def pooled(*folders):
    found = groups.form(finding.find(list(folders)).runs)
    return sorted(sorted(run.name.rpartition("/")[2] for run in group.runs) for group in found)


SCALE, FLOOR = 1.0, np.zeros(1, np.float32)


@jax.jit
def scaled(x):
    return SCALE * x


@dataclasses.dataclass(frozen=True)
class Constant:
    def __call__(self, inputs):
        return scaled(1.0)


def floored(x, layers):
    return 0 * x + SCALE + FLOOR


def test_a_loop_trains_with_each_value_and_earlier_runs_keep_theirs(train, tmp_path, monkeypatch):
    runs, parts = [], {"regularizer": Constant(), "activation": floored}
    for seed, scale in enumerate((1.0, 100.0)):
        monkeypatch.setitem(globals(), "SCALE", scale)
        runs.append(train(tmp_path / str(seed), **BRIEF, **parts, seed=seed))
    FLOOR[:] = 7
    try:
        assert [run.metrics[0]["penalty"] for run in runs] == [1, 100]
        assert [np.unique(run.features(STATES)).tolist() for run in runs] == [[1], [100]]
    finally:
        FLOOR[:] = 0
    first, second = (RunFolder(run.path).record() for run in runs)
    assert first["code"] != second["code"]
    with pytest.raises(library.UserError, match=r"was trained with Agent\.activation"):
        library.load(runs[0].path, activation=floored)
    assert library.load(runs[1].path, activation=floored).features(STATES).min() == 100


def test_each_run_keeps_its_own_version_of_a_module(coherl, brief, tmp_path):
    gin = write(tmp_path / "a", 1)
    first = brief("one", gin_files=gin)
    write(tmp_path / "a", 2)  # of the same size, and maybe within the same second
    edited = brief("two", gin_files=gin, seed=1)
    brief("same", gin_files=write(tmp_path / "b", 1), seed=2)
    assert (level_of(first), level_of(edited)) == ((1, 1), (2, 2))
    assert pooled(*(tmp_path / name for name in ("one", "two", "same"))) == [
        ["one", "same"],
        ["two"],
    ]
    copied = [path for path in (first.path / "saved_code").rglob("*") if path.is_file()]
    assert sorted(path.name for path in copied) == ["__init__.py", "mine.py", "values.py"]

    with pytest.raises(library.UserError, match=r"other code in lab\.values"):
        brief("one", gin_files=gin, iterations=2)
    brief("one", gin_files=gin, iterations=2, allow_imports=True)
    resumed = library.train(first.path, iterations=3, allow_imports=True)
    assert [line["train_return"] for line in resumed.metrics] == [1, 1, 1]

    for name in "ab":
        shutil.rmtree(tmp_path / name)
    own = sys.modules["mine"]
    del gymnasium.registry["Paid-v0"]
    assert "--allow_imports" in coherl("eval", edited.path, status=2).err
    loaded = [library.load(run.path, allow_imports=True) for run in (edited, first)]
    assert [level_of(run) for run in loaded] == [(2, 2), (1, 1)]
    assert sys.modules["mine"] is own
    scored = coherl("eval", edited.path, "--allow_imports", "--episodes", 1, "--json")
    assert json.loads(scored.out)["returns"] == [2]


def test_a_global_that_was_set_after_the_import_is_used_and_recorded(brief, tmp_path):
    gin = write(tmp_path / "a", 1)
    sys.path.append(str(gin.parent))
    mine = importlib.import_module("mine")
    plain = brief("plain", gin_files=gin)
    mine.OFFSET = 10
    changed = brief("changed", gin_files=gin, seed=1)
    assert [run.features(STATES).max() for run in (plain, changed)] == [1, 11]
    assert pooled(plain.path, changed.path) == [["changed"], ["plain"]]
    assert library.load(plain.path, allow_imports=True).features(STATES).max() == 1
    # Its copy of the file says 0.
    with pytest.raises(library.UserError, match=r"another mine\.Flat"):
        library.load(changed.path, allow_imports=True)
    assert library.load(changed.path, activation=mine.Flat()).features(STATES).max() == 11


def test_an_edit_does_not_reach_the_waiting_runs_of_a_sweep(coherl, tmp_path, monkeypatch):
    gin, base = write(tmp_path / "a", 1), tmp_path / "sweep"
    bindings = *IDLE, "Online.replay_frames = 500", "MlpTorso.width = 8", "Evaluation.steps = 0"
    flags = "--agent", "dqn_adam", "--gin_files", gin, "--pack", 2, "--gin_bindings", *bindings
    sweep = (
        "sweep",
        "--base_dir",
        base,
        "--iterations",
        1,
        "--steps",
        20,
        "--probe_states",
        0,
        *flags,
    )

    def edit_and_run(packs, _):
        write(tmp_path / "a", 2)
        for pack in packs:
            worker.train([status.job for status in pack])

    monkeypatch.setattr(local, "run", edit_and_run)
    coherl(*sweep, "sweep.seeds = [0, 1]")
    assert "other code in lab.values" in coherl(*sweep, "--seed", 2, status=2).err
    coherl(*sweep, "--seed", 2, "--allow_imports")
    runs = sorted(base.glob("dqn*"))
    assert [RunFolder(run).metrics()[0]["train_return"] for run in runs] == [1, 1, 1]
    assert len(pooled(base)) == 1


def test_an_installed_module_that_registers_the_game_is_imported_to_score(coherl, brief, tmp_path):
    sys.path.append(str(write(tmp_path / "site-packages", 3).parent))
    (tmp_path / "game.gin").write_text("import mine\ninclude 'cartpole.gin'")
    run = brief("run", game="Paid-v0", gin_files=tmp_path / "game.gin")
    assert not (run.path / "saved_code").exists()
    del gymnasium.registry["Paid-v0"], sys.modules["mine"]
    assert "--allow_imports" in coherl("eval", run.path, status=2).err
    assert library.load(run.path, allow_imports=True).evaluate(1) == [3]


def test_objects_that_differ_have_different_digests():
    aliases = "adam adamw nadam nadamw adabelief adamax adamaxw amsgrad radam yogi lamb lion sgd rmsprop adagrad"
    different = [getattr(optax, name)(1e-3) for name in aliases.split()]
    different += [
        optax.adam(2e-3), optax.adam(optax.linear_schedule(1e-3, 0, 9)), optax.adam(optax.linear_schedule(1e-3, 0, 8)),
        optax.clip(1.0), optax.clip_by_global_norm(1.0), optax.clip_by_block_rms(1.0),
        np.zeros((2, 3)), np.zeros((3, 2)), np.zeros((2, 3), int), [[1], 2], [[1, 2]],
        jax.random.key(0), jax.random.key(1), lambda x: x + 1, lambda x: x - 1, jnp.sin, jnp.cos,
    ]  # fmt: skip
    assert len(set(map(digests.of, different))) == len(different)


def test_a_digest_goes_by_content_alone():
    def make():
        names = {"features": object(), "exec": exec}
        exec("def part(inputs, axes=frozenset('abc')): return inputs.features", names)
        return optax.adamw(optax.cosine_decay_schedule(1e-3, 9)), names["part"], Constant()

    before = digests.of(make())
    scaled(1.0), repr(Constant())
    assert digests.of(make()) == before


def test_an_attribute_that_is_no_field_is_not_lost():
    part = Constant()
    object.__setattr__(part, "scale", 5)
    defined, _ = objects.statements({"regularizer": part})
    assert defined.makers[0]() is part


def test_a_search_keeps_the_programs_of_eight_agents(train, tmp_path, monkeypatch):
    traced, kept, spec = [], [], Spec(2, (4,), "float32", 1)
    program = compiling.jit(static=1)(lambda agent: traced.append(agent.gamma))

    def train_cheaply(loaded, *_, **__):
        program(loaded.settings.agent)
        core.network_shapes(loaded.settings.agent, spec)
        kept.append((program.jitted._cache_size(), core.network_shapes.cache_info().currsize))
        raise KeyboardInterrupt

    monkeypatch.setattr(launch, "train", train_cheaply)
    monkeypatch.setattr(compiling, "MAX_AGENTS", MAX_AGENTS)  # the other tests keep more
    compiling.forget()
    gammas = [number / 10 for number in range(10)]
    for gamma, seed in itertools.product(gammas, (0, 1)):
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path, f"Agent.gamma = {gamma}", seed=seed)
    assert np.max(kept, axis=0).tolist() == [8, 8]
    assert traced == gammas  # a second seed reuses the program


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Runs of d1cebcb, as the working folder. make_own_code.sh writes them."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "released" / "own_code", tmp_path / "old"))
    yield tmp_path / "old"
    for name in ("leaky", "slopes"):
        sys.modules.pop(name, None)


def test_a_released_run_with_a_module_loads_resumes_and_pools(coherl, released):
    as_then = "--gin_bindings", "Agent.clip_rewards = True"
    command = "train", "--gin_files", "own.gin", *as_then, "--base_dir"
    coherl(*command, "same", "--seed", 1)
    assert library.load("module", allow_imports=True).features(STATES).min() < 0
    (released / "slopes.py").write_text("SLOPE = 0.2\n")
    coherl(*command, "edited", "--seed", 2)
    assert pooled(released) == [["edited"], ["module", "same"], ["object"]]
    assert "has changed (in slopes)" in coherl("eval", "module", "--allow_imports").err
    # Without a copy, it can only go on with what there is, and say so.
    assert "has changed (in slopes)" in coherl(*command, "module", "--iterations", 2).err
    assert finding.find([released / "module"]).runs[0].changes == (
        "slopes edited before iteration 1",
    )
    assert (released / "module" / "saved_code" / "slopes.py").exists()


def test_a_released_run_with_an_object_resumes_by_the_same_call(released):
    call = {"gin_files": "small.gin", "iterations": 2}
    with pytest.raises(library.UserError, match="other settings"):
        library.train("object", **call, optimizer=optax.adam(2e-3))
    assert library.train("object", **call, optimizer=optax.adam(1e-3)).iteration == 1


def test_an_environment_that_was_edited_since_its_import_is_imported_again(
    brief, tmp_path, monkeypatch
):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    sys.path.append(str(write(tmp_path / "a", 1).parent))
    own = importlib.import_module("lab.values"), importlib.import_module("mine")
    os.utime(own[0].__cached__, (0, 0))  # the import was a while ago
    write(tmp_path / "a", 2)
    with warnings.catch_warnings(action="error"):
        run = brief("run", game="Paid-v0")
        assert (run.metrics[0]["train_return"], run.evaluate(1)) == (2, [2])
    assert gymnasium.registry["Paid-v0"].entry_point is own[1].Paid
