import pytest

from coherl import config
from coherl.report import groups
from coherl.report.run import LoggedRun

OFFLINE = "Offline.data = 'here'"


def labels(*configurations):
    """Each configuration is an agent and bindings, and goes through the real gin files."""
    runs = []
    for agent, *bindings in configurations:
        loaded = config.load(agent, (), bindings)
        mode = "offline" if loaded.settings.is_offline else "online"
        runs.append(
            LoggedRun("run", "Pong", {}, mode, settings=loaded.bindings(), preset=loaded.preset())
        )
    return [group.label for group in groups.form(runs)]


@pytest.mark.parametrize(
    ("configurations", "expected"),
    [
        (
            [["miqn"], ["iqn"], ["rainbow"], ["dqn_adam"], ["dqn"]],
            ["DQN", "DQN (Adam)", "Rainbow", "IQN", "M-IQN"],
        ),
        (
            [["iqn", f"Run.alpha = {a}"] for a in (0.1, 0, 1e-5)],
            ["alpha = 0", "alpha = 1e-05", "alpha = 0.1"],
        ),
        ([["iqn", "Run.alpha = 0.1"], ["dqn"]], ["DQN, alpha = 0", "IQN, alpha = 0.1"]),
        ([["iqn", OFFLINE], ["iqn"]], ["offline", "online"]),
        (
            [["iqn", "Adam.learning_rate = 1e-4"], ["iqn"]],
            ["learning rate = 5e-05", "learning rate = 0.0001"],
        ),
        (
            [["iqn", "Agent.n_step = 5"], ["iqn"], ["dqn"]],
            ["DQN", "IQN, n step = 3", "IQN, n step = 5"],
        ),
        ([["rainbow", "Categorical.atoms = 11"], ["dqn"]], ["DQN", "Rainbow (modified)"]),
        (
            [["iqn", "Evaluation.epsilon = 0.05"], ["iqn"]],
            ["Evaluation.epsilon = 0.001", "Evaluation.epsilon = 0.05"],
        ),
    ],
)
def test_groups_are_named_by_what_differs(configurations, expected):
    assert labels(*configurations) == expected


def test_settings_without_effect_on_results_do_not_split_a_group():
    idle = (
        "Run.seed = 3", "Run.iterations = 7", "Run.keep_checkpoints = 5", "Environment.game = 'Qbert'",
        "Offline.data = 'elsewhere'", "Offline.placement = 'stream'", "Online.warmup_steps = 1", "Probe.states = 0",
        "Evaluation.steps = 10", "Agent.penalty_scale = 0.5", "Agent.regularizer = None",
    )  # fmt: skip
    assert labels(["iqn", OFFLINE, "Environment.game = 'Pong'"], ["iqn", *idle]) == ["IQN"]


def test_the_penaltys_scale_matters_once_alpha_is_positive():
    scaled = [
        ["iqn", f"Run.alpha = {alpha}", f"Agent.penalty_scale = {s}"]
        for alpha in (0, 0.1)
        for s in (1, 0.5)
    ]
    assert labels(*scaled) == [
        "alpha = 0",
        "alpha = 0.1, penalty scale = 0.5",
        "alpha = 0.1, penalty scale = 1",
    ]


def test_arms_are_named_by_their_regularizer():
    def arm(regularizer, alpha, *bindings):
        return ["iqn", f"Agent.regularizer = @{regularizer}()", f"Run.alpha = {alpha}", *bindings]

    arms = [
        arm("Leverage", 0.3, "Leverage.power = 8"), arm("Leverage", 0.01), arm("Leverage", 0), arm("LogSumExp", 0),
        arm("DR3", 0.001, "Agent.penalty_scale = 2"), arm("CQL", 0.5), arm("LogSumExp", 0.1),
        arm("LogSumExp", 0.1, "Agent.penalty_scale = 0.0625"),
    ]  # fmt: skip
    assert labels(*arms) == [
        "no penalty", "LogSumExp, alpha = 0.1, penalty scale = 0.0625", "LogSumExp, alpha = 0.1, penalty scale = 1",
        "CQL, alpha = 0.5", "DR3, alpha = 0.001, penalty scale = 2", "Leverage, alpha = 0.01, power = 4",
        "Leverage, alpha = 0.3, power = 8",
    ]  # fmt: skip


def test_groups_never_share_a_name():
    settings = config.load("iqn").bindings()
    runs = [
        LoggedRun("run", "Pong", {}, settings=own)
        for own in (settings, settings | {"Agent.newer": "1"})
    ]
    assert len({group.label for group in groups.form(runs)}) == 2
