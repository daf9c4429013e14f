import codecs
import re
import runpy
import sys

import pytest

from coherl import config
from coherl.config.building import BUILT_IN
from coherl.dopamine import table
from coherl.errors import UserError

from support import ROOT, SMALL_BATCH, metrics

OLD_BUFFER = "OutOfGraphReplayBuffer.replay_capacity = 1000000"
NEW_BUFFER = "ReplayBuffer.max_capacity = 1_000_000"
DQN, RAINBOW, IQN = (
    f"create_agent.agent_name = 'jax_{name}'" for name in ("dqn", "rainbow", "implicit_quantile")
)
FULL = "create_agent.agent_name = 'full_rainbow'"

# In the style of Dopamine's files, with no value at its default or at ours.
RAINBOW_FILE = """
import dopamine.jax.agents.rainbow.rainbow_agent
from dopamine.discrete_domains import atari_lib
JaxRainbowAgent.num_atoms = 11
JaxRainbowAgent.vmax = 5.
JaxRainbowAgent.gamma = 0.9
JaxRainbowAgent.update_horizon = 5
JaxRainbowAgent.min_replay_history = 1_600  # agent steps
JaxRainbowAgent.update_period = 2
JaxRainbowAgent.target_update_period = 1000
JaxRainbowAgent.epsilon_train = 0.1
JaxRainbowAgent.epsilon_eval = 0.05
JaxRainbowAgent.epsilon_decay_period = 7000
JaxRainbowAgent.seed = 3
create_optimizer.learning_rate = 0.0001
create_optimizer.eps = 0.002
atari_lib.create_atari_environment.game_name = 'Breakout'
atari_lib.create_atari_environment.sticky_actions = False
create_runner.schedule = 'continuous_train'
create_agent.agent_name = 'jax_rainbow'
create_agent.debug_mode = True
Runner.num_iterations = 9
Runner.training_steps = 5000
Runner.evaluation_steps = 300
Runner.max_steps_per_episode = 400
Runner.clip_rewards = False
OutOfGraphPrioritizedReplayBuffer.replay_capacity = 3000
OutOfGraphPrioritizedReplayBuffer.batch_size = 16
"""
RAINBOW_IN_OUR_NAMES = """
Categorical.atoms = 11
Categorical.v_min = -5
Categorical.v_max = 5
Agent.gamma = 0.9
Agent.n_step = 5
Agent.target_period_updates = 500
Agent.clip_rewards = False
Agent.batch_size = 16
Adam.learning_rate = 0.0001
Adam.eps = 0.002
Online.warmup_steps = 1600
Online.update_period_steps = 2
Online.epsilon = 0.1
Online.epsilon_decay_steps = 7000
Online.iteration_steps = 5000
Online.replay_frames = 3000
Offline.iteration_updates = 2500
Evaluation.epsilon = 0.05
Evaluation.steps = 0
Environment.game = 'Breakout'
Environment.sticky = 0
Environment.max_episode_steps = 400
Run.seed = 3
Run.iterations = 9
"""


def settings(*bindings, agent=None, files=(), values=None):
    return config.load(agent, files, bindings, values).settings


def test_a_whole_file_equals_its_translation_by_hand():
    assert settings(RAINBOW_FILE) == settings(RAINBOW_IN_OUR_NAMES, agent="rainbow")


@pytest.mark.parametrize(
    ("preset", "bindings"),
    [
        ("dqn_adam", [DQN, NEW_BUFFER]),
        ("rainbow", [RAINBOW, "JaxRainbowAgent.update_horizon = 3"]),
        (
            "dqn",
            [
                DQN, OLD_BUFFER, "JaxDQNAgent.optimizer = 'rmsprop'", "create_optimizer.learning_rate = 2.5e-4",
                "create_optimizer.eps = 1e-5", "create_optimizer.beta2 = 0.95", "create_optimizer.centered = True",
            ],
        ),
        (
            "iqn",
            [
                IQN, "JaxImplicitQuantileAgent.update_horizon = 3", "JaxImplicitQuantileAgent.num_tau_samples = 64",
                "JaxImplicitQuantileAgent.num_tau_prime_samples = 64", "create_optimizer.learning_rate = 5e-5",
                "create_optimizer.eps = 3.125e-4",
            ],
        ),
    ],
)  # fmt: skip
def test_published_settings_give_our_presets(preset, bindings):
    game = "Environment.game = 'Pong'"
    assert settings(*bindings, game) == settings(game, agent=preset)


def test_what_is_unbound_takes_dopamines_default_even_over_a_preset():
    agent = settings(IQN, agent="iqn").agent
    assert (agent.n_step, agent.head.online_samples, agent.head.target_samples) == (1, 32, 32)
    assert (agent.optimizer.learning_rate, agent.optimizer.eps) == (6.25e-5, 1.5e-4)
    rmsprop = settings(DQN, "JaxDQNAgent.optimizer = 'rmsprop'", agent="dqn").agent.optimizer
    assert (rmsprop.decay, rmsprop.centered) == (0.999, False)
    assert not settings(DQN, agent="rainbow").online.prioritized


def test_the_default_loss_follows_the_files_year(capsys):
    assert settings(DQN, NEW_BUFFER).agent.head.loss == "mse"
    assert settings(DQN, OLD_BUFFER, "JaxDQNAgent.loss_type = 'mse'").agent.head.loss == "mse"
    assert "loss_type" not in capsys.readouterr().err
    assert settings(DQN, OLD_BUFFER, "ReplayBuffer.max_capacity = 99").agent.head.loss == "huber"
    assert "JaxDQNAgent.loss_type is unbound" in capsys.readouterr().err


def test_later_overrides_earlier_by_either_name():
    ours, theirs = "Agent.gamma = 0.5", "JaxDQNAgent.gamma = 0.6"
    assert settings(DQN, ours, theirs).agent.gamma == 0.6
    assert settings(theirs, ours, DQN).agent.gamma == 0.5
    assert settings(ours, DQN).agent.gamma == 0.5  # a default is not a binding
    flagged = settings(RAINBOW_FILE, values={"Environment.game": "Pong", "Evaluation.steps": 7})
    assert (flagged.environment.game, flagged.evaluation.steps) == ("Pong", 7)
    assert settings(
        IQN,
        "JaxImplicitQuantileAgent.double_dqn = True",
        "JaxImplicitQuantileAgent.double_dqn = False",
    )


def test_without_an_agents_name_dopamines_names_only_rename_ours():
    for preset in config.AGENTS:
        theirs = settings(
            "JaxDQNAgent.min_replay_history = 5", "Runner.num_iterations = 2", agent=preset
        )
        assert theirs == settings("Online.warmup_steps = 5", "Run.iterations = 2", agent=preset)
    assert settings("JaxRainbowAgent.vmax = 3", agent="rainbow").agent.head.v_min == -3


@pytest.mark.parametrize(
    "period", ["JaxDQNAgent.update_period = 8", "Online.update_period_steps = 8"]
)
def test_steps_become_updates_by_the_period_in_force(period):
    found = settings(
        DQN, "JaxDQNAgent.target_update_period = 800", "JaxDQNAgent.update_period = 2", period
    )
    assert (found.agent.target_period_updates, found.offline.iteration_updates) == (100, 31_250)


def test_the_schedule_decides_on_evaluation(capsys):
    assert settings(RAINBOW_FILE, "Runner.evaluation_steps = 5").evaluation.steps == 0
    assert "--eval_steps" in capsys.readouterr().err
    assert (
        settings(
            RAINBOW_FILE, "create_runner.schedule = 'continuous_train_and_eval'"
        ).evaluation.steps
        == 300
    )
    assert settings(RAINBOW_FILE, values={"Evaluation.steps": 0}).evaluation.steps == 0
    assert capsys.readouterr().err == ""


def test_identity_epsilon_holds_from_the_first_step():
    online = settings(
        DQN,
        "JaxDQNAgent.epsilon_fn = @dqn_agent.identity_epsilon",
        "JaxDQNAgent.epsilon_train = 0.2",
    ).online
    assert [online.epsilon_at(step) for step in (0, 20_001, 10**7)] == [0.2] * 3


def test_vmin_zero_means_unset_as_in_dopamine(capsys):
    assert (
        settings(RAINBOW, "JaxRainbowAgent.vmin = -1", "JaxRainbowAgent.vmax = 4").agent.head.v_min
        == -1
    )
    assert (
        settings(RAINBOW, "JaxRainbowAgent.vmax = 4", "JaxRainbowAgent.vmin = 0").agent.head.v_min
        == -4
    )
    assert "vmin = 0 means -vmax" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("agent", "binding"),
    [
        (RAINBOW, "JaxDQNAgent.gamma = 0.5"),
        (RAINBOW, "OutOfGraphReplayBuffer.batch_size = 5"),
        (IQN, "JaxDQNAgent.update_period = 1"),
        (IQN, "JaxDQNAgent.loss_type = 'mse'"),
        (IQN, "JaxImplicitQuantileAgent.replay_scheme = 'prioritized'"),
        (DQN, "JaxRainbowAgent.update_horizon = 3"),
        (DQN, "create_optimizer.name = 'rmsprop'"),
    ],
)
def test_what_dopamine_does_not_read_changes_nothing_and_is_named(agent, binding, capsys):
    assert settings(agent, binding) == settings(agent)
    assert f"{binding.split()[0]} has no effect" in capsys.readouterr().err


def test_seeds(capsys):
    assert settings(IQN, "JaxDQNAgent.seed = 4").run.seed == 4  # the only way to seed IQN in 2021
    assert settings(IQN, "JaxImplicitQuantileAgent.seed = 5", "JaxDQNAgent.seed = 4").run.seed == 5
    assert "clock" not in capsys.readouterr().err
    assert settings(IQN, "JaxImplicitQuantileAgent.seed = None").run.seed == 0
    assert "clock" in capsys.readouterr().err


@pytest.mark.parametrize(
    "bindings",
    [
        [IQN, "JaxImplicitQuantileAgent.double_dqn = 'yes'"],
        [FULL, "JaxFullRainbowAgent.distributional = False"],  # with 51 atoms
        [FULL, "JaxFullRainbowAgent.gamma = 0.9"],
        [FULL, "JaxFullRainbowAgent.num_updates_per_train_step = 0"],
        [DQN, "AtariPreprocessing.frame_skip = 3"],
        [DQN, "JaxDQNAgent.network = @networks.BasicDiscreteDomainNetwork"],
        [DQN, "JaxDQNAgent.optimizer = 'sgd'"],
        [DQN, "JaxDQNAgent.stack_size = %gym_lib.CARTPOLE_STACK_SIZE"],
        [DQN, "JaxDQNAgent.target_update_period = 10"],
        [DQN, "JaxDQNAgent.min_replay_history = 'many'"],
        [DQN, "JaxDQNAgent.update_period = 0"],
        [DQN, "JaxDQNAgent.gama = 0.9"],
        [DQN, "JaxDQNAgent.optimizer = {'name': 'adam'}"],
        [DQN, "Runner.max_steps_per_episode = None"],
        [DQN, "create_optimizer.anneal_learning_rate = True"],
        [RAINBOW, "JaxDQNAgent.preprocess_fn = @networks.identity_preprocess_fn"],
        [RAINBOW, "JaxRainbowAgent.vmax = 'ten'"],
        [RAINBOW, "PrioritizedSamplingDistribution.priority_exponent = 0.5"],
        ["create_agent.agent_name = 'ppo'"],
        ["DQNAgent.gamma = 0.9"],
        ["JaxRainbowAgent.num_atoms = 3"],  # the default agent is IQN
        ["sweep.Runner.num_iterations = [1, 2]"],
    ],
    ids=lambda bindings: bindings[-1],
)
def test_a_setting_that_cannot_be_honoured_is_named(bindings):
    name = bindings[-1].split()[0].removeprefix("sweep.")
    with pytest.raises(UserError, match=rf"(honour|for|:) {name}|\({name}\)"):
        settings(*bindings)


def test_a_file_of_dopamines_must_name_its_agent():
    with pytest.raises(UserError, match="agent_name"):
        settings("import dopamine.jax.agents.dqn.dqn_agent", "JaxDQNAgent.gamma = 0.9")


def test_macros():
    found = settings(
        "PERIOD = %OTHER", "OTHER = 40", DQN, "JaxDQNAgent.target_update_period = %PERIOD"
    )
    assert found.agent.target_period_updates == 10
    assert settings("N = 3", "Runner.num_iterations = %N", "Run.seed = %N").run.seed == 3
    with pytest.raises(UserError, match="--game"):
        settings("create_atari_environment.game_name = %gin.REQUIRED")
    swept = config.read(bindings=["N = 3", "sweep.N = [1, 2]", "Runner.num_iterations = %N"])
    assert [statement.value for statement in swept] == [3, [1, 2], config.syntax.Macro("N")]


def test_a_users_class_may_share_a_name_with_dopamines(tmp_path):
    (tmp_path / "own_runner.py").write_text("def Runner(scale=1):\n    return abs\n")
    (tmp_path / "a.gin").write_text("import own_runner\nown_runner.Runner.scale = 2")
    assert settings(files=[tmp_path / "a.gin"]) == settings()


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace(" = ", "\xa0=\xa0").encode(),
        lambda text: text.encode("cp1252"),
    ],
)
def test_files_as_editors_save_them_with_relative_includes(tmp_path, encode):
    (tmp_path / "más").mkdir()
    (tmp_path / "más" / "agent.gin").write_bytes(encode(f"# réglages “officiels”\n{RAINBOW_FILE}"))
    (tmp_path / "top.gin").write_bytes(
        encode("include 'más/agent.gin'\ninclude 'tiny_network.gin'")
    )
    assert settings(files=[tmp_path / "top.gin"]) == settings(
        RAINBOW_FILE, "include 'tiny_network.gin'"
    )


def test_an_odd_space_within_a_string_stays():
    assert settings("Offline.data\xa0= 'my\xa0data'  # it's here").offline.data == "my\xa0data"


def test_an_empty_file_is_pointed_out(tmp_path, capsys):
    (tmp_path / "a.gin").write_text("")
    assert settings(files=[tmp_path / "a.gin"]) == settings()
    assert "a.gin is empty" in capsys.readouterr().err


def test_the_docs_list_every_name():
    page = (ROOT / "docs" / "dopamine.md").read_text()
    assert [
        name
        for name in table.RULES
        if not all(re.search(rf"\b{part}\b", page) for part in name.split("."))
    ] == []
    assert not table.SELECTORS & BUILT_IN.keys()


def test_dopamines_command_line_trains_and_imports_no_dopamine(tmp_path, monkeypatch):
    (tmp_path / "dopamine.py").write_text("raise SystemExit('imported')")
    (tmp_path / "rainbow.gin").write_text(RAINBOW_FILE)
    bindings = [
        "Runner.num_iterations=1",
        "Runner.training_steps=40",
        "Runner.max_steps_per_episode=40",
    ]
    bindings += ["JaxRainbowAgent.min_replay_history=20", "Probe.states=0", SMALL_BATCH]
    command = ["train.py", "--base_dir=run", "--gin_files=rainbow.gin"]
    command += [
        "--gin_files=tiny_network.gin",
        *(f"--gin_bindings={binding}" for binding in bindings),
    ]
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "argv", command)
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(str(ROOT / "train.py"), run_name="__main__")
    [line] = metrics(tmp_path / "run")
    assert (line["steps"], line["eval_return"]) == (40, None)
    assert line["td_loss"] > 0
    assert settings(files=[tmp_path / "run" / "config.gin"]).agent.head.atoms == 11
