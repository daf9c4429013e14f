"""`replay.from_arrays`, against transitions that are read straight off the arrays."""

import re
import shlex

import numpy as np
import psutil
import pytest

from coherl import UserError, config, envs, replay
from coherl.batch import Batch
from coherl.data import arrays, store
from coherl.training import inputs

from support import ROOT, metrics

N = 12
RNG = np.random.default_rng(0)
STEPS = {
    "actions": np.arange(N) % 2,
    "rewards": np.arange(N) / 16,
    "terminals": np.isin(np.arange(N), [2, 7]),
    "timeouts": np.isin(np.arange(N), [4, 7]),  # 7 is both, and the last episode is unfinished
}
SOURCES = [0, 1, 2, 3, 5, 6, 7, 8, 9, 10]  # the rows that start a transition
VECTORS = RNG.normal(size=(N, 4))
PICTURES = RNG.integers(256, size=(N, 40, 50, 3), dtype=np.uint8)
BOARDS = RNG.random((N, 10, 10, 4)) < 0.2
SCREENS = RNG.integers(256, size=(N, 84, 84), dtype=np.uint8)


def stacks(frames):
    """[N, 4, 84, 84], with zeros before each episode."""
    found, stack = [], [0 * frames[0]] * 4
    for frame, has_ended in zip(frames, STEPS["terminals"] | STEPS["timeouts"], strict=True):
        found.append(stack := [*stack[1:], frame])
        stack = [0 * frame] * 4 if has_ended else stack
    return np.array(found)


STACKS = stacks(SCREENS)


@pytest.fixture
def write(tmp_path, monkeypatch):
    # An episode ends with a chunk, and others span two.
    monkeypatch.setattr(arrays, "_CHUNK_ROWS", 3)

    def write(observations=VECTORS, **changes):
        return replay.from_arrays(tmp_path / "data", observations, **STEPS | changes)

    return write


def environment_of(folder):
    loaded = config.load("dqn", values={"Offline.data": str(folder), "Probe.states": 0})
    return inputs.check(loaded).settings.environment


@pytest.mark.parametrize(
    ("observations", "game", "states"),
    [
        (VECTORS, None, np.float32(VECTORS)[..., None]),
        (VECTORS.tolist(), "CartPole-v1", np.float32(VECTORS)[..., None]),
        (VECTORS[:, 0], None, np.float32(VECTORS)[:, :1, None]),
        (np.arange(N)[:, None] * 1.0, "FrozenLake-v1", np.eye(16, dtype="f4")[:N, :, None]),
        (PICTURES, None, PICTURES[..., None]),
        (PICTURES.transpose(0, 3, 1, 2), None, PICTURES[..., None]),
        (np.float32(BOARDS).transpose(0, 3, 1, 2), "MinAtar/Breakout-v1", BOARDS[..., None]),
        (SCREENS[:, None], "pong", STACKS.transpose(0, 2, 3, 1)),
        (STACKS, "Pong", STACKS.transpose(0, 2, 3, 1)),
        (STACKS.transpose(0, 2, 3, 1), "Pong", STACKS.transpose(0, 2, 3, 1)),
    ],
)
def test_transitions_are_those_of_the_arrays(write, observations, game, states):
    if "MinAtar" in str(game):
        pytest.importorskip("minatar")
    as_d3rlpy = {name: np.float32(column)[:, None] for name, column in STEPS.items()}
    folder = write(observations, game=game, **as_d3rlpy)
    dataset = replay.load(folder)
    found = Batch(*map(np.concatenate, zip(*dataset.transitions(gamma=0.5), strict=True)))
    np.testing.assert_array_equal(found.state, states[SOURCES], strict=True)
    np.testing.assert_array_equal(found.action, STEPS["actions"][SOURCES])
    np.testing.assert_array_equal(found.reward, STEPS["rewards"][SOURCES])
    goes_on = ~STEPS["terminals"][SOURCES]
    np.testing.assert_array_equal(found.discount, 0.5 * goes_on)
    np.testing.assert_array_equal(found.next_state[goes_on], states[np.add(SOURCES, 1)[goes_on]])
    if game:
        assert dataset.spec == envs.spec(environment_of(folder))
    else:
        assert dataset.spec.num_actions == 2


def test_an_atari_id_and_the_count_of_actions_give_the_protocol(write):
    played = environment_of(write(SCREENS, game="PongNoFrameskip-v4", num_actions=18))
    assert (played.game, played.sticky, played.full_action_set) == ("Pong", 0, True)


def with_last(array, value):
    changed = np.array(array, float)
    changed[-1] = value
    return changed


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"timeouts": np.zeros(N - 1)}, "observations has 12 rows, and timeouts 11"),
        ({"observations": with_last(VECTORS, np.nan)}, "observations must .* row 11 has nan"),
        ({"rewards": with_last(STEPS["rewards"], 1e39)}, "rewards must be finite .* row 11"),
        ({"actions": with_last(STEPS["actions"], 0.5)}, "whole numbers, but row 11 has 0.5"),
        ({"actions": with_last(STEPS["actions"], -1)}, "from 0 to 1, but span -1 to 1"),
        ({"actions": np.eye(N)}, "not one-hot"),
        ({"terminals": with_last(STEPS["terminals"], 0.99)}, "terminals must be 0 or 1"),
        ({"observations": "observations.npy"}, "observations must be one array"),
        ({"observations": np.zeros((0, 4))}, "observations is empty"),
        ({"num_actions": 1}, "from 0 to 0"),
        ({"num_actions": 3, "game": "CartPole-v1"}, "has 2 actions"),
        ({"game": "Acrobot-v1"}, r"\(4,\), but Acrobot-v1's frames are float32 \(6,\)"),
        ({"game": "FrozenLake-v1", "observations": np.arange(N) * 2}, "row 8 has 16"),
        ({"game": "Pong", "observations": SCREENS / 255}, "Pong's frames are uint8"),
        ({"game": "Pong", "observations": SCREENS, "actions": np.arange(N)}, "num_actions=18"),
        ({"game": "Pong", "observations": STACKS[:, ::-1]}, "row 2 does not continue"),
        ({"game": "Pong", "observations": STACKS, "terminals": np.zeros(N)}, "row 3 does not"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(write, tmp_path, changes, words):
    with pytest.raises(UserError, match=words):
        write(**changes)
    assert not any(tmp_path.iterdir())


def test_nothing_is_overwritten(write):
    folder = write()
    with pytest.raises(UserError, match="already exists"):
        write(PICTURES)
    assert replay.load(folder).spec.frame_shape == (4,)


def test_a_memory_map_is_not_kept_in_memory(tmp_path, monkeypatch):
    shape, resident = (8192, 4096), []
    np.lib.format.open_memmap(tmp_path / "big.npy", "w+", np.float32, shape)
    big, zeros = np.load(tmp_path / "big.npy", mmap_mode="r"), np.zeros(shape[0])
    monkeypatch.setattr(
        store.Writer, "append", lambda *_: resident.append(psutil.Process().memory_info().rss)
    )
    replay.from_arrays(tmp_path / "data", big, zeros, zeros, zeros)
    assert resident[-1] - resident[2] < big.nbytes / 4


def test_the_walk_through_runs(coherl, tmp_path, monkeypatch):
    section = (ROOT / "docs" / "data.md").read_text().partition("## Your own arrays")[2]
    python, command = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)[:2]
    monkeypatch.chdir(tmp_path)
    exec(python, {})
    last = metrics(tmp_path / "runs" / "mine")[-1]
    assert last["heldout_td_loss"] > 0
    assert last["d_eff"] > 0
    coherl(*shlex.split(command)[1:])
    assert "heldout_td_loss" in (tmp_path / "report_files" / "curves.csv").read_text()
