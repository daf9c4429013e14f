import dataclasses
import re
import textwrap

import pytest

from coherl import agents, config
from coherl.config import building
from coherl.errors import UserError
from coherl.training import launch

from support import ROOT, TINY, metrics, same_arrays


def settings(*bindings, agent=None, files=()):
    return config.load(agent, files, bindings, {"Offline.data": "somewhere"}).settings


def test_the_offline_file_has_the_papers_values():
    paper = settings(files=["iqn_offline.gin"])
    assert (paper.run.iterations, paper.offline.iteration_updates, paper.offline.percent) == (
        200,
        62_500,
        5,
    )
    assert (paper.run.alpha, paper.probe.states, paper.evaluation.steps) == (0.1, 2**15, 125_000)
    assert paper.agent == agents.Agent(
        head=agents.Quantile(64, 64, 32, 64, 1.0),
        optimizer=agents.Adam(5e-5, 3.125e-4),
        penalty_scale=1 / 16,
        gamma=0.99,
        n_step=3,
        batch_size=32,
        target_period_updates=2000,
    )


@pytest.mark.parametrize(
    ("agent", "head", "n_step", "prioritized"),
    [
        ("dqn", agents.Scalar("huber"), 1, False),
        ("dqn_adam", agents.Scalar("mse"), 1, False),
        ("rainbow", agents.Categorical(51, -10, 10), 3, True),
        ("iqn", agents.Quantile(64, 64, 32), 3, False),
        (
            "miqn",
            agents.Quantile(64, 64, 32, munchausen=agents.Munchausen(0.03, 0.9, -1)),
            1,
            False,
        ),
    ],
)
def test_presets(agent, head, n_step, prioritized):
    preset, offline = settings(agent=agent), settings(files=[f"{agent}_offline.gin"])
    assert (preset.agent.head, preset.agent.n_step, preset.online.prioritized) == (
        head,
        n_step,
        prioritized,
    )
    assert (preset.online.iteration_steps, preset.online.replay_frames) == (250_000, 1_000_000)
    assert (preset.online.warmup_steps, preset.online.update_period_steps) == (20_000, 4)
    assert (preset.offline.percent, offline.offline.percent) == (100, 5)
    assert offline.agent == dataclasses.replace(preset.agent, penalty_scale=1 / 16)


def test_later_sources_win(tmp_path):
    (tmp_path / "mine.gin").write_text("Agent.n_step = 5\nRun.seed = 1\nRun.alpha = 0.1")
    loaded = config.load(
        "dqn", [tmp_path / "mine.gin"], ["Run.seed = 2", "Run.alpha = 0.2"], {"Run.alpha": 0.3}
    )
    assert (loaded.settings.agent.n_step, loaded.settings.run.seed, loaded.settings.run.alpha) == (
        5,
        2,
        0.3,
    )


@pytest.mark.parametrize("agent", config.AGENTS)
def test_the_written_text_gives_the_same_settings(agent, tmp_path):
    loaded = config.load(agent, ["cartpole.gin"], values={"Probe.data": 'it\'s "é" $(here) #\n'})
    (tmp_path / "config.gin").write_text(loaded.text(), encoding="utf-8")
    assert config.load(files=[tmp_path / "config.gin"]).settings == loaded.settings


def test_macros_blocks_and_number_spellings():
    loaded = settings(
        "size = 1e3\nOnline:\n  replay_frames = %size\n  warmup_steps = 1_0",
        "coherl.agents.Agent.gamma = 1",
    )
    assert (
        repr((loaded.online.replay_frames, loaded.online.warmup_steps, loaded.agent.gamma))
        == "(1000, 10, 1.0)"
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_files_as_editors_save_them(tmp_path, encoding):
    (tmp_path / "base.gin").write_text("Run.seed = 7")
    text = "include 'base.gin'  # café\r\ninclude 'dqn.gin'\r\nRun.alpha = 0.5"
    (tmp_path / "mine.gin").write_bytes(text.encode(encoding))
    assert settings(files=[tmp_path / "mine.gin"]) == settings(
        "Run.seed = 7", "Run.alpha = 0.5", agent="dqn"
    )


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("Agent.gama = 0.9", "Did you mean Agent.gamma?"),
        ("Agnet.gamma = 0.9", "Did you mean Agent?"),
        ("Agent.alpha = 0.1", "Did you mean Run.alpha?"),
        ("alpha = 0.1", "Did you mean Run.alpha?"),
        ("Environment.game = Pong", "Environment.game = 'Pong'"),
        ("Probe.data = /data/Pong", "needs quotes"),
        ("Agent.clip_rewards = true", "write True"),
        ("Run.alpha = 1.5", "[0, 1]"),
        ("Run.alpha = '0.1'", "must be a finite number"),
        ("Run.iterations = 2.5", "must be a whole number"),
        ("Run.iterations = True", "must be a whole number"),
        ("Scalar.loss = 'l2'\nAgent.head = @Scalar()", "'huber' or 'mse'"),
        ("Agent.head = @Adam()", "@Scalar()"),
        ("Agent.regularizer = @LogSumExp", "parentheses"),
        ("Agent.regularizer = None\nRun.alpha = 0.1", "bind a regularizer"),
        ("Agent.gamma = %missing", "not defined"),
        ("Agent.gamma = [1", "left open"),
        ("train/Agent.gamma = 1", "scopes"),
        ("import no_such_module", "cannot import no_such_module"),
        ("A = [%B]\nB = %A\nAgent.gamma = %A", "%A is defined by itself"),
        (f"Agent.gamma = {10**400}", "must be a finite number"),
        ("include 'iqn_ofline.gin'", "Did you mean iqn_offline.gin?"),
    ],
)
def test_mistakes(binding, message):
    with pytest.raises(UserError, match=re.escape(message)):
        settings(binding)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["é", "C:/Müller/±1 € “x”", "¤¤¤¤¤¤ ÿÿÿÿÿÿ §§§§§§"])
def test_a_string_keeps_its_letters_in_any_encoding(tmp_path, encoding, text):
    (tmp_path / "mine.gin").write_bytes(
        f"# coding: latin-1\nProbe.data = '{text}'".encode(encoding)
    )
    assert settings(files=[tmp_path / "mine.gin"]).probe.data == text


@pytest.mark.parametrize(
    ("game", "binding", "torso"),
    [
        ("Breakout", "NatureTorso.width = 64", agents.NatureTorso(64)),
        ("CartPole-v1", "MlpTorso.hidden = [3, 2]", agents.MlpTorso(512, (3, 2))),
    ],
)
def test_a_binding_reaches_the_default_torso(tmp_path, game, binding, torso):
    loaded = config.load(bindings=[binding], values={"Environment.game": game, "Probe.states": 512})
    job = launch.request(loaded, tmp_path)
    assert job.inputs.settings.agent.torso == torso
    assert config.load(bindings=[job.inputs.config.text()]).settings.agent.torso == torso


@pytest.mark.parametrize(
    "binding",
    [
        "Agent.batch_size = 3e9", "Agent.target_period_updates = 3e9", "Agent.n_step = 3e9", "NatureTorso.width = 3e9",
        "Quantile.online_samples = 3e9", "Quantile.cosines = 3e9", "Online.replay_frames = 3e9",
        "Categorical.atoms = 3e9\nAgent.head = @Categorical()", "Evaluation.max_envs = 3e9\nEvaluation.episodes = 3e9",
        "MlpTorso.hidden = [3e9]\nAgent.torso = @MlpTorso()", "Offline.dispatch_updates = 3e9",
    ],
)  # fmt: skip
def test_a_huge_number_is_refused_with_its_limit(binding):
    with pytest.raises(
        UserError, match=rf"{binding.split()[0]} must (be at most|have 1 to) [\d,]+"
    ):
        config.load(bindings=["Agent.torso = @NatureTorso()", binding])


def test_a_run_too_long_to_count_is_refused_but_unused_environments_are_not(tmp_path):
    values = {"Environment.game": "Breakout", "Run.iterations": 8590, "Evaluation.max_envs": 10**4}
    with pytest.raises(UserError, match=r"limited to 2\^31 steps"):
        launch.request(config.load(values=values), tmp_path)
    launch.request(config.load(values=values | {"Run.iterations": 8589}), tmp_path)


SUBCLASSES = """
from dataclasses import dataclass
from coherl import agents

class Head(agents.Quantile): pass
class Same(agents.Adam): pass

class Closed(agents.Adam):
    def __init__(self, eps=3.125e-4): super().__init__(eps=eps)

@dataclass(frozen=True)
class Fast(Same):
    learning_rate: float = 0.5
"""


class TestSubclasses:
    @pytest.fixture
    def load(self, tmp_path, monkeypatch):
        (tmp_path / "subparts.py").write_text(SUBCLASSES)
        monkeypatch.syspath_prepend(tmp_path)
        return lambda agent, *bindings: config.load(
            agent, [], ["import subparts", *bindings], {"Environment.game": "Pong"}
        )

    def test_inherit_the_preset_and_what_is_typed(self, load):
        bindings = [
            "Agent.head = @subparts.Head()",
            "Agent.optimizer = @subparts.Same()",
            "Adam.beta1 = 0.5",
        ]
        loaded = load("miqn", *bindings, "Quantile.online_samples = 1e1")
        for agent in (loaded.settings.agent, load(None, loaded.text()).settings.agent):
            assert repr(agent.head) == repr(
                agents.Quantile(10, munchausen=agents.Munchausen())
            ).replace("Quantile", "Head")
            assert agent.optimizer.beta1 == 0.5
        assert load("rainbow", bindings[1]).settings.agent.optimizer.learning_rate == 6.25e-5

    def test_keep_their_own_bindings_and_defaults(self, load, tmp_path, capsys):
        loaded = load(
            "rainbow", "Agent.optimizer = @subparts.Fast()", "subparts.Same.eps = 2", "Adam.eps = 3"
        )
        assert dataclasses.astuple(loaded.settings.agent.optimizer) == (0.5, 2, 0.9, 0.999)
        launch.request(loaded, tmp_path / "run")
        assert capsys.readouterr().err == (
            "Warning: Adam.eps has no effect: Agent.optimizer is @subparts.Fast().\n"
        )

    def test_say_what_their_own_init_cannot_take(self, load, capsys):
        assert (
            load("rainbow", "Agent.optimizer = @subparts.Closed()").settings.agent.optimizer.eps
            == 1.5e-4
        )
        assert "Closed does not inherit Adam.learning_rate:" in capsys.readouterr().err

    def test_keep_what_the_first_release_recorded(self, load):
        recorded = {
            "subparts.Head.munchausen": "None",
            "subparts.Head.kappa": "2",
            "Agent.head": "@subparts.Head()",
        }
        loaded = load("miqn", *(f"{name} = {value}" for name, value in recorded.items()))
        assert recorded.items() <= loaded.bindings().items()


def test_every_setting_is_documented():
    page = "".join((ROOT / "docs" / name).read_text() for name in ("settings.md", "remedies.md"))
    names = [
        f"{name}.{field.name}"
        for name, part in building.BUILT_IN.items()
        for field in dataclasses.fields(part)
    ]
    assert [name for name in names if f"`{name}`" not in page] == []


def test_the_regularizer_in_the_docs(coherl, breakout, tmp_path):
    page = (ROOT / "docs" / "penalty.md").read_text()
    for content, name in re.findall(r"```\w+\n(# (my_penalty\.\w+)\n.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(textwrap.dedent(content))
    run, again = tmp_path / "run", tmp_path / "again"
    coherl(
        "train",
        "--base_dir",
        run,
        "--data",
        breakout,
        *TINY,
        "--gin_files",
        tmp_path / "my_penalty.gin",
        "--alpha",
        0.1,
    )
    assert "my_penalty.NormTarget.target = 4.0" in (run / "config.gin").read_text()
    assert 9 < metrics(run)[0]["penalty"] < 16  # (|phi|^2 - 4)^2 for small features
    coherl("train", "--base_dir", again, "--gin_files", run / "config.gin")
    assert same_arrays(run, again)
