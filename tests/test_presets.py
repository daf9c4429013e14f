"""Which preset a run is of, and the text in which its settings are recorded."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coherl import config
from coherl.gin_text import presets, syntax
from coherl.report import groups
from coherl.report.run import LoggedRun
from coherl.sweeps import worker
from coherl.sweeps.jobs import Job

AS_DQN_ADAM = ["Agent.optimizer = @Adam()", "Adam.learning_rate = 6.25e-5", "Adam.eps = 1.5e-4"]
AS_EAGER = ["Agent.n_step = 10", "Agent.batch_size = 16", "Agent.gamma = 0.9"]


@pytest.fixture
def eager(tmp_path, monkeypatch):
    """A further preset, added as a real one would be. It has Rainbow's head and optimizer."""
    shipped = shutil.copytree(syntax.SHIPPED, tmp_path / "shipped")
    lines = ["# Eager: a test.", "include 'rainbow.gin'", *AS_EAGER]
    (shipped / "eager.gin").write_text("\n".join(lines))
    monkeypatch.setattr(syntax, "SHIPPED", shipped)
    monkeypatch.setattr(presets, "NAMES", (*presets.NAMES, "eager"))
    presets.get.cache_clear()
    yield
    presets.get.cache_clear()


def logged(agent, *bindings, recorded=None):
    loaded = config.load(agent, (), bindings)
    preset = recorded or loaded.preset()
    return LoggedRun("run", "Pong", {}, settings=loaded.bindings(), preset=preset)


def labels(*runs):
    return [group.label for group in groups.form(list(runs))]


def test_each_preset_is_recognized_from_its_settings_alone_and_has_a_title_of_its_own():
    for name in presets.NAMES:
        assert presets.nearest(config.load(name).bindings()).name == name
    titles = {presets.get(name).title for name in presets.NAMES}
    assert len(titles) == len(presets.NAMES)
    assert max(map(len, titles)) <= 20, "A preset's file must start with `# Title: ...`."


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize(
    ("agent", "files", "bindings", "expected"),
    [
        (None, ["iqn_offline.gin"], ["Offline.data = 'x'"], "iqn"),
        ("dqn", ["iqn_offline.gin"], ["Offline.data = 'x'"], "iqn"),
        ("dqn", [], AS_DQN_ADAM, "dqn_adam"),
        ("iqn", [], ["Quantile.munchausen = @Munchausen()"], "miqn"),
        ("miqn", [], ["Quantile.munchausen = None"], "iqn"),
        ("rainbow", [], AS_EAGER, "eager"),
        (
            "eager",
            [],
            ["Agent.n_step = 3", "Agent.batch_size = 32", "Agent.gamma = 0.99"],
            "rainbow",
        ),
        ("rainbow", [], AS_EAGER[:2], "rainbow"),
        ("eager", [], ["Agent.n_step = 3"], "eager"),
        (None, ["eager.gin"], ["Agent.n_step = 3"], "eager"),
    ],
)
def test_bindings_can_modify_a_preset_or_turn_it_into_another(agent, files, bindings, expected):
    assert config.load(agent, files, bindings).preset() == expected


@pytest.mark.usefixtures("eager")
def test_a_new_preset_labels_its_own_runs_and_no_released_one():
    assert labels(logged("eager"), logged("rainbow")) == ["Rainbow", "Eager"]
    beside_two = labels(logged("eager"), logged("rainbow"), logged("rainbow", "Agent.gamma = 0.5"))
    assert beside_two == ["Rainbow, gamma = 0.5", "Rainbow, gamma = 0.99", "Eager"]
    assert labels(logged("eager", "Agent.n_step = 3")) == ["Eager (modified)"]
    released = logged("rainbow", *AS_EAGER, recorded="rainbow")
    assert labels(released) == ["Rainbow (modified)"]


@pytest.mark.parametrize("recorded", ["dqn", "of_a_later_release"])
def test_a_record_that_does_not_fit_the_settings_is_passed_over(recorded):
    settings = config.load("iqn").bindings()
    assert labels(LoggedRun("run", "Pong", {}, settings=settings, preset=recorded)) == ["IQN"]


@pytest.mark.usefixtures("eager")
def test_a_sweep_hands_the_preset_to_its_run(coherl, tmp_path, monkeypatch):
    monkeypatch.setattr("coherl.sweeps.local.run", lambda *_: None)
    flags = ["--game", "Breakout", "--iterations", 1, "--steps", 4, "--eval_steps", 0]
    bindings = ["Agent.n_step = 3", "Probe.states = 0", "Online.replay_frames = 100"]
    given = ["--gin_files", "eager.gin", "tiny_network.gin", *flags, "--gin_bindings", *bindings]
    coherl("sweep", "--base_dir", tmp_path / "runs", *given, status=1)
    run = tmp_path / "runs" / "eager_Breakout_alpha=0_seed=0"
    assert worker.train([Job(run)]) == 0
    assert json.loads((run / "run.json").read_text())["preset"] == "eager"
    coherl("train", "--base_dir", run, "--iterations", 2)
    assert json.loads((run / "run.json").read_text())["preset"] == "eager"


_NUMBERS = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
_PARTS = st.sampled_from([syntax.Reference("Adam"), syntax.Reference("lab.nets.Wide")])
_LEAVES = st.none() | st.booleans() | _NUMBERS | st.text() | _PARTS


@given(st.recursive(_LEAVES, lambda items: st.lists(items, max_size=3).map(tuple), max_leaves=5))
def test_a_value_comes_back_from_its_text_with_its_type(value):
    assert repr(syntax.from_text(syntax.to_text(value))) == repr(value)


@pytest.mark.parametrize("text", ["", "inf", "1, 2", "'open", "(1", "1\nimport os", "1 # ]"])
def test_text_that_is_not_one_value_is_unreadable(text):
    assert syntax.from_text(text) == syntax.Unreadable(text)
