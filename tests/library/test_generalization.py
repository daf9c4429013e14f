"""What a run logs of how well it generalizes, and a user's own measures."""

import json
from dataclasses import dataclass

import jax
import numpy as np
import pytest

import coherl as library
from coherl import UserError, probe, replay
from coherl.data import formats, holdout
from coherl.data.rows import CUT, Window
from coherl.play import evaluate
from coherl.settings import Agent, Online, Settings
from coherl.training import probing

from support import TINY, metrics, points, same_arrays
from support import arrays as saved

GAMMA, EPISODES, LENGTH = 0.98, 20, 6


@pytest.fixture(scope="module")
def arrays():
    """Each observation starts with its episode's number and its step."""
    rng, rows = np.random.default_rng(0), np.arange(EPISODES * LENGTH)
    seen = np.c_[rows // LENGTH / EPISODES, rows % LENGTH, rng.normal(size=(len(rows), 2))]
    actions, rewards = rng.integers(2, size=len(rows)), 3 * rng.normal(size=len(rows))
    return np.float32(seen), actions, np.float32(rewards), rows % LENGTH == LENGTH - 1


@pytest.fixture(scope="module")
def data(arrays, tmp_path_factory):
    folder = tmp_path_factory.mktemp("arrays") / "data"
    replay.from_arrays(folder, *arrays, game="CartPole-v1")
    return folder


@pytest.fixture(scope="module")
def run(train, data, tmp_path_factory):
    return train(tmp_path_factory.mktemp("held") / "run", data=data, holdout=0.25, probe_states=120)


def held_out_rows(data, share=0.25):
    return holdout.split(replay.load(data), Window(1), share)[1]


def test_whole_episodes_are_held_out(data):
    rows = held_out_rows(data)
    assert np.bincount(np.bincount(rows // LENGTH, minlength=EPISODES)).tolist() == [
        15,
        *[0] * 5,
        5,
    ]
    assert set(held_out_rows(data, 0.1)) < set(rows)
    cut = replay.load(data)
    flags = cut.columns.flags.copy()
    flags[2::LENGTH] |= CUT  # as at a shard's edge
    object.__setattr__(cut, "columns", cut.columns._replace(flags=flags))
    assert set(holdout.split(cut, Window(1), 0.25)[1]) == set(rows[rows % LENGTH != 2])


@pytest.mark.parametrize("placement", ["device", "stream"])
def test_nothing_of_a_held_out_episode_reaches_an_update(
    train, arrays, data, run, tmp_path, placement
):
    seen, actions, rewards, terminals = (array.copy() for array in arrays)
    rows = held_out_rows(data)
    seen[rows], actions[rows], rewards[rows] = 2, 1, -50
    replay.from_arrays(tmp_path / "data", seen, actions, rewards, terminals, game="CartPole-v1")
    binding = f"Offline.placement = {placement!r}"
    other = train(tmp_path / "run", binding, data=tmp_path / "data", holdout=0.25, probe_states=0)
    assert same_arrays(run.path, other.path)
    assert other.metrics[-1]["heldout_td_loss"] > 10 * run.metrics[-1]["heldout_td_loss"]


def test_both_losses_are_those_of_the_saved_networks(arrays, data, run):
    seen, actions, rewards, terminals = arrays
    stored = saved(run.path)
    target = jax.tree.map_with_path(
        lambda path, _: stored[
            "target_params/" + jax.tree_util.keystr(path, simple=True, separator="/")
        ],
        run.params,
    )
    ahead = np.asarray(run.apply(target, np.roll(seen, -1, axis=0))).max(axis=1)
    predicted = run.q_values(seen)[np.arange(len(seen)), actions]
    losses = (rewards + GAMMA * ~terminals * ahead - predicted) ** 2
    is_held, line = np.isin(np.arange(len(seen)), held_out_rows(data)), run.metrics[-1]
    assert line["heldout_td_loss"] == pytest.approx(losses[is_held].mean(), rel=1e-5)
    assert line["seen_td_loss"] == pytest.approx(losses[~is_held].mean(), rel=1e-5)
    assert line["heldout_gap"] == line["heldout_td_loss"] - line["seen_td_loss"]
    batch = next(replay.load(data).transitions(gamma=GAMMA))
    np.testing.assert_allclose(library.load(run.path).td_loss(batch), losses, rtol=1e-3, atol=1e-5)


def test_a_holdout_that_cannot_work_is_refused(train, data, tmp_path):
    with pytest.raises(UserError, match="no transition to train on"):
        train(tmp_path / "a", data=data, holdout=0.99)
    with pytest.raises(UserError, match="needs --data"):
        train(tmp_path / "b", holdout=0.1)


def test_the_fit_is_of_the_logged_returns(coherl, arrays, run, tmp_path):
    seen, _, rewards, _ = arrays
    weights = np.triu(GAMMA ** (np.arange(LENGTH) - np.arange(LENGTH)[:, None]))
    returns = (rewards.reshape(EPISODES, LENGTH) @ weights.T).ravel()
    fit, line = probe.value_fit(run.features(seen), returns, 30), run.metrics[-1]
    assert line["fit_approximation"] == pytest.approx(fit.approximation / returns.var(), rel=1e-4)
    assert line["fit_estimation"] == pytest.approx(fit.estimation[0] / returns.var(), rel=1e-3)
    page = tmp_path / "page.html"
    shown = json.loads(coherl("probe", run.path, "--json", "--out", page).out)
    assert (shown["fit_estimation"], shown["fit_states"]) == (line["fit_estimation"], 120)
    assert "Error against samples" in page.read_text()


def test_an_excerpt_has_the_returns_of_the_whole(breakout):
    agent = Agent(gamma=0.5, clip_rewards=True)
    part = probing.choose_in(formats.open_source(breakout), 99, 50, 16)
    whole = probing.choose(replay.load(breakout, 99), 50, 16)
    assert len(part.dataset) < len(whole.dataset)
    assert np.nanmax(whole.returns(agent)) > 0
    np.testing.assert_array_equal(part.returns(agent), whole.returns(agent))


def test_overestimation_is_the_predicted_value_less_the_return(train, tmp_path):
    bindings = "Evaluation.epsilon = 0", "Agent.gamma = 0.5"
    run = train(
        tmp_path, *bindings, game="toy_envs:Board-v0", eval_steps=20, probe_states=0, iterations=1
    )
    returns = 2 * (1 - 0.5 ** np.arange(1, 11))  # of ten steps that pay 1 each
    predicted = run.q_values(np.uint8([[[2, 1]]])).max()
    assert run.metrics[0]["eval_overestimation"] == pytest.approx(
        predicted - returns.mean(), abs=1e-5
    )


def test_overestimation_counts_returns_as_the_agent_does():
    # Reward, flags, predicted value, and whether a life was lost. The second step explores.
    steps = np.array([[5, 1, 3, 0], [1, 0, np.nan, 1], [1, CUT, 9, 0]])
    played = evaluate.Episodes([7], [3], [True], [steps])
    agent = Agent(gamma=0.5, clip_rewards=True)
    assert evaluate.overestimation(played, Settings(agent=agent)) is None
    by_lives = Settings(agent=agent, online=Online(terminal_on_life_loss=True))
    assert evaluate.overestimation(played, by_lives) == 3 - 1.5


STATES = np.random.default_rng(0).normal(size=(5, 4))


@dataclass(frozen=True)
class Total:
    scale: float = 1.0

    def __call__(self, run):
        run.params["params"].clear()
        run.metrics.clear()
        return {
            "total": self.scale * run.q_values(STATES).sum(),
            "at": run.iteration,
            "none": np.nan,
        }


def test_measures_see_their_own_iteration_and_change_nothing(train, data, run, tmp_path):
    def episode(run):
        return run.evaluate(1)[0] * run.settings["Agent.batch_size"]

    keywords = {"data": data, "holdout": 0.25, "probe_states": 120, "measures": [Total(), episode]}
    train(tmp_path, iterations=1, **keywords)
    measured = train(tmp_path, **keywords)
    assert same_arrays(run.path, tmp_path)
    for ours, plain in zip(metrics(tmp_path), metrics(run.path), strict=True):
        then = library.load(tmp_path, iteration=ours["iteration"])
        own = {"total": then.q_values(STATES).sum(), "episode": 8 * then.evaluate(1)[0]}
        assert ours == plain | own | {"at": then.iteration, "none": None}
    assert points(tmp_path / "events.out.tfevents.coherl", "at") == [(0, 0), (1, 1)]
    assert measured.settings["Agent.head"] == "@Scalar()"


@pytest.mark.parametrize(
    ("faulty", "words"),
    [
        (lambda run: 1 / 0, "ZeroDivisionError"),
        (lambda run: {"td_loss": 1}, "in use"),
        (lambda run: {"many": STATES}, "a number is needed"),
        (lambda run: None, "returned nothing"),
    ],
)
def test_a_faulty_measure_costs_no_training(train, data, run, tmp_path, faulty, words):
    with pytest.raises(UserError, match=words):
        train(tmp_path, data=data, holdout=0.25, probe_states=0, measures=[faulty, Total()])
    assert [line["at"] for line in metrics(tmp_path)] == [0]
    mended = library.train(tmp_path, measures=[Total(2.0)])
    assert same_arrays(run.path, tmp_path)
    assert mended.metrics[1]["total"] == 2 * mended.q_values(STATES).sum()


def test_a_measure_works_in_a_packed_sweep_and_reaches_the_report(coherl, data, tmp_path):
    (tmp_path / "spread.py").write_text(
        "class Spread:\n"
        "    def __call__(self, run):\n"
        "        return {'q_spread': run.q_values(run.probe_states()).std()}\n"
    )
    (tmp_path / "sweep.gin").write_text(
        "import spread\ninclude 'cartpole.gin'\nProbe.measures = [@spread.Spread()]\n"
        "MlpTorso.width = 8\nsweep.agents = ['bcq']\nsweep.seeds = [0, 1]\nsweep.pack = 2\n"
    )
    flags = "--data", data, "--holdout", 0.25, "--iterations", 1, "--steps", 10, "--eval_steps", 0
    coherl("sweep", "--base_dir", tmp_path / "runs", "--gin_files", tmp_path / "sweep.gin", *flags)
    runs = [library.load(path.parent) for path in (tmp_path / "runs").glob("*/run.json")]
    assert len(runs) == 2
    for each in runs:
        assert each.metrics[0]["q_spread"] == pytest.approx(
            each.q_values(each.probe_states()).std()
        )
    coherl("report", tmp_path / "runs", "--out", tmp_path / "report.html")
    assert "q_spread" in (tmp_path / "report_files" / "final.csv").read_text()
    assert library.results(tmp_path / "runs")["q_spread"].notna().all()


def test_apply_has_the_derivatives_of_the_q_values(trained):
    params = trained.params
    np.testing.assert_allclose(trained.apply(params, STATES), trained.q_values(STATES), rtol=1e-5)
    step = jax.tree.map(np.ones_like, params)
    _, slope = jax.jvp(lambda params: trained.apply(params, STATES), (params,), (step,))
    up, down = (
        trained.apply(jax.tree.map(lambda w, e=e: w + e, params), STATES) for e in (1e-4, -1e-4)
    )
    np.testing.assert_allclose(slope, (up - down) / 2e-4, rtol=0.02, atol=0.02)
    by_state = jax.grad(lambda states: trained.apply(params, states).sum())(STATES)
    assert by_state.any(axis=1).all()


def test_a_run_is_scored_in_a_changed_game(coherl, trained, tmp_path):
    short = trained.evaluate(2, gin_bindings="Environment.max_episode_steps = 3")
    assert (short, short.changed) == ([3, 3], {"Environment.max_episode_steps": 3})
    assert trained.evaluate(1).changed == {}
    for changes, words in (
        ({"gin_bindings": "Agent.gamma = 0.5"}, "no bearing"),
        ({"gin_bindings": "Environment.sticky = 0"}, "is for Atari"),
        ({"game": "Acrobot-v1"}, "was trained on"),
    ):
        with pytest.raises(UserError, match=words):
            trained.evaluate(1, **changes)

    limit = "--gin_bindings", "Environment.max_episode_steps = 20", "Online.replay_frames = 100"
    coherl("train", "--base_dir", tmp_path, "--agent", "dqn", "--game", "Pong", *TINY, *limit)
    scoring = "eval", tmp_path, "--episodes", 1, "--json"
    varied = json.loads(coherl(*scoring, "--gin_bindings", "Environment.mode = 1").out)
    assert (varied["changed"], varied["human_normalized"]) == ({"Environment.mode": 1}, None)
    other = json.loads(coherl(*scoring, "--game", "SpaceInvadersNoFrameskip-v4").out)
    assert other["changed"] == {"Environment.game": "SpaceInvaders", "Environment.sticky": 0}
    assert "can be 0, 1" in coherl(*scoring, "--gin_bindings", "Environment.mode = 9", status=2).err
    assert "other moves" in coherl(*scoring, "--game", "Qbert", status=2).err
