import json
import shutil

import gymnasium
import numpy as np
import pytest
import toy_envs
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from coherl import api, config, envs, games
from coherl.agents import torsos
from coherl.batch import Spec
from coherl.data import store
from coherl.data.rows import FIRST, TERMINAL, Columns, Rows
from coherl.envs import observations
from coherl.envs.observations import OwnSpaces
from coherl.errors import UserError
from coherl.training import launch
from coherl.training.states import batches

from support import DOPAMINE, FIXTURES, crc


@pytest.mark.parametrize(
    "name", ["breakout_sticky_off", "breakout_sticky_on", "pong_sticky_off", "pong_sticky_on"]
)
def test_pixels_rewards_and_terminals_are_dopamines(name):
    trace = json.loads((DOPAMINE / "preprocessing" / f"{name}.json").read_text())
    assert any(trace["terminal"])
    env = envs.make(trace["game"], num_envs=1, sticky=trace["repeat_action_probability"])
    # Without sticky actions it has no effect.
    observation, _ = env.reset(seed=trace["ale_random_seed"] % 2**31)
    resets = iter(trace["reset_crc32"])
    assert observation.shape == (1, 4, 84, 84)
    assert crc(observation[0, -1]) == next(resets)
    for action, frame, reward, terminal in zip(
        trace["actions"], trace["frame_crc32"], trace["reward"], trace["terminal"], strict=True
    ):
        before = observation
        observation, rewards, terminated, truncated, _ = env.step(np.array([action]))
        assert (rewards[0], terminated[0], truncated[0]) == (reward, terminal, False)
        assert np.array_equal(observation[0, :3], before[0, 1:])
        if terminal:
            observation = env.step(np.array([0]))[0]
            assert not observation[0, :3].any()
        assert crc(observation[0, -1]) == (next(resets) if terminal else frame)


def test_the_step_cap_is_a_cut():
    env = envs.make("Breakout", max_episode_steps=30)
    env.reset(seed=0)
    ends = [tuple(flag[0] for flag in env.step(np.array([0]))[2:4]) for _ in range(30)]
    assert ends == [(False, False)] * 29 + [(False, True)]


def test_rewards_are_not_clipped():
    env, rng = envs.make("Asterix"), np.random.default_rng(0)
    envs.reset(env, rng)
    assert max(env.step(rng.integers(9, size=1))[1][0] for _ in range(300)) == 50


@pytest.mark.parametrize(
    ("spelling", "game"),
    [
        ("qbert", "Qbert"),
        ("Qbert", "Qbert"),
        ("ms_pacman", "MsPacman"),
        ("MsPacman", "MsPacman"),
        ("JamesBond", "Jamesbond"),
        ("ALE/Pong-v5", "Pong"),
        ("PongNoFrameskip-v4", "Pong"),
        ("PongDeterministic-v4", "Pong"),
        ("ale_py:ALE/Pong-v5", "Pong"),
        ("up-n-down", "UpNDown"),
        ("CartPole-v1", "CartPole-v1"),
        ("Blackjack-v1", "Blackjack-v1"),
    ],
)
def test_spellings(spelling, game):
    assert envs.resolve(spelling) == game


@pytest.mark.parametrize(("typo", "nearest"), [("Brekout", "Breakout"), ("cartpole", "CartPole-v")])
def test_a_typo_gets_a_suggestion(typo, nearest):
    with pytest.raises(UserError, match=f"Did you mean {nearest}"):
        envs.make(typo)


@pytest.mark.parametrize("game", ["Pong", "Seaquest", "Qbert"])
def test_the_game_table_agrees_with_the_emulator(game):
    env = envs.make(game)
    assert games.spec(game).num_actions == env.single_action_space.n
    assert games.opened_by(env.reset(seed=5)[0][:, -1]) == game


def test_each_environment_has_its_own_random_stream():
    def frames(seed):
        env, actions = (
            envs.make("Breakout", num_envs=2),
            np.random.default_rng(0).integers(4, size=60),
        )
        envs.reset(env, np.random.default_rng(seed))
        played = np.stack([env.step(np.full(2, action))[0][:, -1] for action in actions], axis=1)
        return [crc(one) for one in played]

    assert len({*frames(0), *frames(1)}) == 4


def test_discrete_observations_become_one_hot():
    env = envs.make("FrozenLake-v1")
    assert env.reset(seed=0)[0].tolist() == [[np.eye(16)[0].tolist()]]
    assert isinstance(env, gymnasium.vector.VectorEnv)


def test_continuous_actions_are_refused():
    with pytest.raises(UserError, match="Discrete"):
        envs.make("Pendulum-v1")


@pytest.mark.parametrize(
    "name", ["Pong-v0", "Pong-v4", "PongNoFrameskip-v0", "PongNoFrameskip-v4", "ALE/Pong-v5"]
)
def test_an_id_means_what_ale_py_registers(name):
    registered = gymnasium.spec(name).kwargs
    loaded = config.load(
        None, ["iqn_offline.gin"], values={"Environment.game": name, "Offline.data": "somewhere"}
    )
    assert loaded.settings.environment.sticky == registered["repeat_action_probability"]
    assert games.id_skips_at_random(name) == isinstance(registered["frameskip"], tuple)


def test_make_plays_an_id_with_its_own_sticky_actions():
    def frames(*arguments, **options):
        env = envs.make(*arguments, **options)
        env.reset(seed=0)
        return [crc(env.step(np.array([2 + step % 2]))[0]) for step in range(40)]

    assert frames("BreakoutNoFrameskip-v4") == frames("Breakout", sticky=0) != frames("Breakout")


@pytest.mark.parametrize(
    ("shape", "axes", "read_as"),
    [
        ((4, 84, 84), (1, 2, 0), (84, 84, 4)),
        ((1, 84, 84), (1, 2, 0), (84, 84, 1)),
        ((3, 210, 160), (1, 2, 0), (210, 160, 3)),
        ((4, 10, 10), (1, 2, 0), (10, 10, 4)),
        ((4, 40, 40, 3), (1, 2, 0, 3), (40, 40, 12)),
        ((84, 84, 4), (0, 1, 2), (84, 84, 4)),
        ((10, 10, 10), (0, 1, 2), (10, 10, 10)),
        ((6, 7, 12), (0, 1, 2), (6, 7, 12)),
    ],
)
def test_images_get_their_channels_last_also_alone_in_a_dict(shape, axes, read_as):
    image, space = toy_envs.picture(*shape), toy_envs.pixels(*shape)
    for shown, of in ((image, space), ({"rgb": image}, spaces.Dict(rgb=space))):
        found = observations.layout("It", of).stack_of_one(shown)
        assert found.dtype == np.uint8
        assert np.array_equal(found[0], image.transpose(axes).reshape(read_as))


def test_what_may_be_misread_draws_a_notice():
    def told(space):
        return " ".join(observations.notices("It", space, "auto"))

    assert "read as uint8 (2, 6, 7)" in told(toy_envs.pixels(2, 6, 7))
    assert "read as uint8 (84, 84, 4)" in told(toy_envs.pixels(4, 84, 84))
    assert "only uint8" in told(spaces.Box(0, 255, (84, 84)))
    assert told(toy_envs.pixels(84, 84, 3)) == told(spaces.Discrete(3)) == ""


def test_pixels_beside_other_entries_are_scaled():
    shown = envs.make("toy_envs:Camera-v0").reset(seed=0)[0]
    assert shown.ravel().tolist() == pytest.approx([300, -1, 0, 0.2, 0.4, 1])
    board = spaces.Tuple([spaces.Box(0, 2, (1, 2), np.uint8), spaces.Discrete(2)])
    assert observations.layout("It", board).stack_of_one((np.array([[2, 1]]), 1)).tolist() == [
        [2, 1, 0, 1]
    ]


def test_a_board_of_small_counts_is_not_scaled_as_pixels():
    board = observations.layout("It", spaces.Box(0, 2, (1, 2), np.uint8))
    assert torsos.as_floats(board.stack_of_one(np.uint8([[2, 1]]))).tolist() == [[[2, 1]]]


@pytest.mark.parametrize(
    ("game", "stored", "shown"),
    [
        ("toy_envs:Planes-v0", Spec(2, (4, 40, 36), "uint8", 1), toy_envs.picture(4, 40, 36)),
        ("toy_envs:Camera-v0", Spec(2, (6,), "float32", 1), [300, -1, 0, 51, 102, 255]),
        ("toy_envs:Board-v0", Spec(2, (1, 2), "uint8", 1), [[2, 1]]),
    ],
)
def test_old_runs_and_datasets_keep_their_layout(tmp_path, capsys, game, stored, shown):
    """The files are those of release cccc799, with these shapes written into them."""
    released = FIXTURES / "released" / "cccc799"
    shutil.copytree(released / "online", tmp_path / "run")
    record = json.loads((tmp_path / "run" / "run.json").read_text())
    record["settings"]["Environment.game"] = repr(game)
    record |= {"game": game, "spec": vars(stored)}
    (tmp_path / "run" / "run.json").write_text(json.dumps(record))
    (tmp_path / "data").mkdir()
    with store.Writer(tmp_path / "data", stored, game) as writer:
        columns = Columns(np.int32([0]), np.float32([0]), np.uint8([FIRST | TERMINAL]))
        writer.append(Rows(np.array([shown], stored.dtype), columns))
        writer.commit({})
    manifest = json.loads((tmp_path / "data" / "dataset.json").read_text())
    (tmp_path / "data" / "dataset.json").write_text(json.dumps(manifest | {"format_version": 1}))

    online = config.load(values={"Environment.game": game})
    offline = config.load(values={"Environment.game": game, "Offline.data": f"{tmp_path}/data"})
    assert launch.request(online, tmp_path / "new").inputs.spec != stored
    for loaded, folder in ((online, "run"), (offline, "new")):
        inputs = launch.request(loaded, tmp_path / folder).inputs
        assert inputs.spec == stored
        assert np.array_equal(envs.start(inputs.settings.environment).reset()[0][0, 0], shown)
        assert "do not compare" in capsys.readouterr().err


SQUARES = spaces.Discrete(3, start=-1)
OWN_SPACES = {
    "square": (SQUARES, 1, [0, 0, 1]),
    "planes": (toy_envs.pixels(1, 2, 2), np.uint8([[[1, 2], [3, 4]]]), [1, 2, 3, 4]),
    "tuple": (spaces.Tuple([SQUARES, spaces.Box(0, 9, (2,))]), (0, np.ones(2)), [0, 1, 0, 1, 1]),
    "dict": (
        spaces.Dict([("z", toy_envs.pixels(1, 1)), ("a", spaces.MultiDiscrete([2], start=[4]))]),
        {"z": np.uint8([[51]]), "a": np.array([5])},
        [0.2, 0, 1],
    ),
}


@pytest.mark.parametrize("name", OWN_SPACES)
def test_a_run_takes_its_environments_own_observations(name):
    space, one, frame = OWN_SPACES[name]
    own = OwnSpaces.from_record(json.loads(json.dumps(OwnSpaces(space, 2, 0).record())))
    spec, layout = own.spec("It", "auto"), observations.layout("It", own.observation)

    def read(given):
        parts = batches(given, spec, lambda: (own.observation, layout), 128)
        return np.concatenate(list(parts)).reshape(-1, len(frame))

    in_array = np.array([one] * 3, object if name == "tuple" else None)
    batched = concatenate(space, [one] * 3, create_empty_array(space, 3))
    for given in ([one] * 3, batched, [batched], in_array):
        np.testing.assert_allclose(read(given), [frame] * 3)
    with pytest.raises(UserError, match="For one state"):
        read(one)
    with pytest.raises(UserError, match="must have the shape"):
        read([7])


def test_a_loaded_run_gives_its_environments_own_actions_without_importing_it(tmp_path):
    small = "MlpTorso.hidden = ()", "MlpTorso.width = 4", "Environment.max_episode_steps = 5"
    flags = {"iterations": 1, "steps": 5, "eval_steps": 0, "probe_states": 0}
    api.train(tmp_path, agent="dqn_adam", game="toy_envs:Endless-v0", gin_bindings=small, **flags)
    run, shown = api.load(tmp_path), np.float32([[0], [3]])
    assert np.array_equal(run.actions(shown), 7 + run.q_values(shown).argmax(axis=1))


@pytest.mark.parametrize(
    ("game", "message"),
    [
        ("Mission", "MissionSpace"),
        ("Abyss", "a reward that is NaN or infinite"),
        ("NanReward", "a reward that is NaN or infinite"),
        ("NanState", "an observation that is NaN or infinite"),
        ("Misfit", "does not fit its observation_space"),
    ],
)
def test_an_environment_that_cannot_be_learned_from_is_told_why(coherl, tmp_path, game, message):
    output = coherl(
        "collect",
        "--game",
        f"toy_envs:{game}-v0",
        "--steps",
        20,
        "--out",
        tmp_path / "data",
        status=2,
    )
    assert message in output.err
    assert list(tmp_path.iterdir()) == []


def test_an_episodes_last_observation_may_be_anything(coherl, tmp_path):
    output = coherl(
        "collect", "--game", "toy_envs:NanAtTheEnd-v0", "--steps", 20, "--out", tmp_path / "data"
    )
    assert "Recorded 20 steps" in output.err
