"""Files in the style of those for QR-DQN, full Rainbow, Atari-100k and offline training."""

import dataclasses

import pytest

from coherl import agents, config, losses
from coherl.dopamine import table
from coherl.errors import UserError

FULL = "create_agent.agent_name = 'full_rainbow'"
QR = """
create_agent.agent_name = 'jax_quantile'
JaxQuantileAgent:
    update_horizon = 3
    min_replay_history = 20_000
    target_update_period = 8000
    epsilon_train = 0.01
    epsilon_eval = 0.001
    epsilon_decay_period = 250_000
create_optimizer.learning_rate = 5e-5
create_optimizer.eps = 3.125e-4
"""
ATARI_100K = """
import dopamine.labs.atari_100k.atari_100k_rainbow_agent
JaxDQNAgent:
    update_horizon = 10
    min_replay_history = 1600
    update_period = 1
create_optimizer.learning_rate = 1e-4
create_atari_environment.sticky_actions = False
AtariPreprocessing.terminal_on_life_loss = True
Runner.num_iterations = 10
Runner.training_steps = 10_000
"""
DER = (
    f"{ATARI_100K}JaxDQNAgent.target_update_period = 2000\nJaxDQNAgent.epsilon_decay_period = 2000"
)
DRQ = f"""{ATARI_100K}
JaxDQNAgent.target_update_period = 1
JaxDQNAgent.epsilon_decay_period = 5000
JaxFullRainbowAgent:
    noisy = False
    distributional = False
    num_atoms = 1
    replay_scheme = 'uniform'
Atari100kRainbowAgent.data_augmentation = True
"""
OFFLINE = """
import dopamine.labs.offline_rl.fixed_replay
create_agent.agent_name = 'jax_dqn'
JaxDQNAgent.target_update_period = 2000
Runner.training_steps = 62_500
JaxFixedReplayBuffer.replay_capacity = 1_000_000
"""
DR3 = f"{OFFLINE}create_agent.agent_name = 'jax_dr3'\nOfflineJaxDR3Agent.dr3_coefficient = 0.1"
AUTHORS = """
import generalization_representations_rl_aistats22.offline_rl.fixed_replay
create_agent.agent_name = 'jax_implicit_quantile'
JaxDQNAgent.update_period = 1
JaxImplicitQuantileAgent.target_update_period = 2000
Runner.training_steps = 62_500
fixed_replay.FixedReplayBuffer.replay_capacity = 1_000_000
"""
DATA = "Offline.data = 'play'"


def settings(*bindings, agent=None):
    return config.load(agent, (), bindings).settings


@pytest.mark.parametrize(
    ("preset", "text"),
    [
        ("qr_dqn", QR),
        ("full_rainbow", f"JaxDQNAgent.update_horizon = 3\n{FULL}"),
        ("der", DER),
        ("drq_eps", DRQ),
    ],
    ids=lambda value: value[:12].strip(),
)
def test_published_settings_give_our_presets(preset, text):
    game = "Environment.game = 'Pong'"
    loaded, wanted = config.load(bindings=[text, game]), settings(game, agent=preset)
    assert dataclasses.replace(loaded.settings, offline=wanted.offline) == wanted
    assert loaded.preset() == preset


@pytest.mark.parametrize("preset", ["qr_dqn", "der", "drq_eps"])
def test_naming_an_agent_leaves_nothing_of_a_preset(preset):
    named = "create_agent.agent_name = 'jax_rainbow'"
    assert settings(named, agent=preset) == settings(named)


def test_the_order_within_a_file_does_not_choose_the_head_or_the_exploration():
    assert settings(DRQ, FULL) == settings(DRQ)
    assert settings(FULL, "JaxDQNAgent.epsilon_decay_period = 5").online.epsilon_decay_steps is None
    quiet = settings("JaxFullRainbowAgent.noisy = False", DER)
    assert (quiet.agent.dense_layer, quiet.online.epsilon_decay_steps) == (None, 2000)


def test_steps_become_updates_by_the_clocks_in_force():
    eightfold = settings(DER, "JaxFullRainbowAgent.num_updates_per_train_step = 8")
    assert eightfold.agent.target_period_updates == 16_000
    assert eightfold.online.updates_per_period == 8
    renamed = settings("JaxDQNAgent.target_update_period = 100", agent="der")
    assert renamed.agent.target_period_updates == 100


def test_double_iqn_and_impala():
    iqn = settings("JaxImplicitQuantileAgent.double_dqn = True", agent="iqn")
    assert iqn.agent.bootstrap == agents.DoubleQ()
    impala = "JaxDQNAgent.network = @networks.ImpalaDQNNetwork", "ImpalaDQNNetwork.nn_scale = 4"
    assert settings(*impala, agent="dqn").agent.torso == agents.ImpalaTorso(scale=4)


@pytest.mark.parametrize("text", [OFFLINE, DR3, AUTHORS], ids=["dqn", "dr3", "authors"])
def test_an_offline_file_asks_for_data(text):
    with pytest.raises(UserError, match="Give --data"):
        settings(text)


def test_offline_dqn_and_dr3(capsys):
    dqn = settings(OFFLINE, DATA)
    assert (dqn.offline.iteration_updates, dqn.offline.percent) == (62_500, 100)
    assert (dqn.agent.target_period_updates, dqn.agent.head.loss) == (2000, "mse")
    assert "each shard" not in capsys.readouterr().err
    more = "OfflineJaxDR3Agent.cql_coefficient = 2", "JaxFixedReplayBuffer.replay_capacity = 50_000"
    dr3 = settings(DR3, DATA, *more)
    assert dr3.agent.losses == ((losses.DR3(), 0.1), (losses.CQL(), 2))
    assert (dr3.agent.head.loss, dr3.run.alpha, dr3.offline.percent) == ("huber", 0, 5)
    assert "the first 5% of each shard" in capsys.readouterr().err


def test_the_authors_file_runs_as_published_and_tells_how_that_differs(capsys):
    found, said = settings(AUTHORS, DATA), capsys.readouterr().err
    assert (found.offline.iteration_updates, found.agent.penalty_scale) == (15_625, 1 / 16)
    for words in (
        "is 15625, not 62500",
        "is 500, not 2000",
        "alpha is 0, not 0.1",
        "orthogonality",
    ):
        assert words in said
    settings(AUTHORS, DATA, "Run.alpha = 0.1")
    assert "alpha" not in capsys.readouterr().err


@pytest.mark.parametrize("selector", table.FOREIGN)
def test_a_misspelt_name_is_never_led_to_one_that_is_refused(selector):
    with pytest.raises(UserError) as refusal:
        settings(f"{selector}s.batch_size = 1")
    guess = str(refusal.value).partition("Did you mean ")[2].rstrip("?")
    assert guess not in table.FOREIGN
