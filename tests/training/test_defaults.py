"""What coherl chooses from the game and the data, and where it stops because it cannot choose."""

import dataclasses

import numpy as np
import pytest

from coherl import agents, config
from coherl.config import objects
from coherl.errors import UserError
from coherl.runs import checkpoints
from coherl.training import launch, parents

from support import FIXTURES, arrays

RELEASED = FIXTURES / "released"
CAR = "Environment.game = 'MountainCar-v0'"


@pytest.fixture
def checked(tmp_path):
    def check(agent=None, files=(), *bindings, **parts):
        loaded = config.load(agent, files, bindings, objects=objects.statements(parts))
        return launch.request(loaded, tmp_path / "run").inputs

    return check


@pytest.mark.parametrize(
    ("bindings", "clips"),
    [
        (["Environment.game = 'ALE/Pong-v5'"], True),
        ([f"Offline.data = '{RELEASED}/d1cebcb/data'", "Probe.states = 0"], True),
        ([CAR], False),
        ([CAR, "Agent.clip_rewards = True"], True),
        (["Environment.game = 'Pong'", "Agent.clip_rewards = False"], False),
    ],
)
def test_rewards_are_clipped_on_atari_alone(checked, bindings, clips):
    found = checked("iqn", (), *bindings)
    assert found.settings.window(found.spec).clip_rewards is clips


@pytest.mark.parametrize(
    ("agent", "files", "bindings", "parts"),
    [
        ("rainbow", (), [], {}),
        ("dqn_adam", (), ["Agent.head = @HLGauss()"], {}),
        ("rainbow", ["cartpole.gin"], [], {}),
        ("rainbow", (), [], {"head": agents.Categorical(atoms=11)}),
        ("rainbow", (), ["HLGauss.v_min = -100"], {}),
    ],
)
def test_outside_atari_a_support_must_be_chosen(checked, agent, files, bindings, parts):
    with pytest.raises(UserError, match="v_min"):
        checked(agent, files, CAR, *bindings, **parts)


def test_a_support_that_was_chosen_for_the_environment_is_taken(checked):
    assert checked("rainbow", ["cartpole.gin"]).settings.agent.head.v_max == 50
    assert checked("rainbow", (), CAR, "Categorical.v_min = -10").settings.agent.head.v_min == -10
    head = agents.Categorical(v_min=-100.0, v_max=0.0)
    assert checked("rainbow", (), CAR, head=head).settings.agent.head == head


@pytest.mark.parametrize(
    ("agent", "file"),
    [
        ("dqn_adam", "dqn_offline.gin"),
        ("dqn", "iqn_offline.gin"),
        ("miqn", "iqn_offline.gin"),
        ("iqn", "miqn_offline.gin"),
        ("rainbow", "full_rainbow.gin"),
        ("full_rainbow", "rainbow_offline.gin"),
    ],
)
def test_gin_files_must_be_of_the_agent_that_is_named(coherl, breakout, tmp_path, agent, file):
    for command in ("train", "sweep"):
        flags = "--base_dir", tmp_path / "run", "--data", breakout, "--agent", agent
        assert " offline.gin" in coherl(command, *flags, "--gin_files", file, status=2).err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("data", "agent", "binding", "sticky"),
    [
        ("steady", "iqn", "", 0),
        ("data", "iqn", "", 0.25),
        ("data", "der", "", 0.25),
        ("steady", "iqn", "Environment.sticky = 0.5", 0.5),
        ("steady", "iqn", "Environment.game = 'ALE/Breakout-v5'", 0.25),
    ],
)
def test_a_run_is_scored_as_its_data_was_played(checked, data, agent, binding, sticky):
    path = f"Offline.data = '{RELEASED}/d1cebcb/{data}'"
    environment = checked(agent, ["offline.gin"], path, binding).settings.environment
    assert (environment.sticky, environment.noop_frames) == (sticky, 0)


@dataclasses.dataclass(frozen=True)
class OtherLoss(agents.Categorical):
    """Reads its outputs as its base does."""


@pytest.mark.parametrize(
    ("binding", "parts", "fault"),
    [
        ("Categorical.v_max = 50", {}, "v_max was 10.0, is now 50.0"),
        ("", {"head": agents.HLGauss(bins=5)}, "Agent.head"),
        ("", {"head": agents.FixedQuantile(atoms=5)}, "Agent.head"),
        ("", {"head": OtherLoss(atoms=5, v_min=0.0)}, "v_min"),
        ("", {"head": OtherLoss(atoms=5)}, None),
        ("Agent.gamma = 0.5", {}, None),
    ],
)
def test_a_warm_start_has_its_parents_q_values_or_is_refused(checked, binding, parts, fault):
    parent = RELEASED / "d1cebcb" / "online"
    given = f"Run.init_from = '{parent}'", "Environment.game = 'Breakout'", binding
    child = checked("rainbow", [RELEASED / "small.gin"], *given, **parts)
    if fault:
        with pytest.raises(UserError, match=fault):
            parents.read(child.config, child.spec)
    else:
        taken = checkpoints.by_name({"params": parents.read(child.config, child.spec).params})
        assert all(np.array_equal(array, arrays(parent)[name]) for name, array in taken.items())
