import functools
import json

import numpy as np
import pytest

from coherl import replay
from coherl.batch import Spec
from coherl.data import dataset, formats, store
from coherl.data.rows import CUT, FINAL, FIRST, TERMINAL, Columns, Rows
from coherl.errors import UserError

import writers
from support import SMALL_BATCH, TINY

LENGTH, PER_SHARD = 6, 20  # steps in an episode; episodes in each of three shards
RULES = ("episodes", "random_episodes", "random_shards")
# The emulator cannot check the rewards of made-up play.
load = functools.partial(replay.load, align_rewards=False)


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    episodes = writers.play([LENGTH] * 3 * PER_SHARD)
    shards = [episodes[start : start + PER_SHARD] for start in range(0, len(episodes), PER_SHARD)]
    return writers.rl_unplugged(tmp_path_factory.mktemp("selection") / "Breakout", shards)


def kept(dataset):
    """[shard, episode] how many steps were kept, which must be the episode's first."""
    mask = np.isin(np.arange(1, 3 * PER_SHARD * LENGTH + 1), writers.steps_of(dataset)).reshape(
        3, PER_SHARD, LENGTH
    )
    assert mask.sum() == len(dataset)
    assert (mask[..., :-1] >= mask[..., 1:]).all()
    return mask.sum(axis=2)


def test_episodes_are_the_first_whole_ones_rounded_down(raw):
    assert kept(load(raw, 14, selection="episodes")).tolist() == [[6, 6] + [0] * 18] * 3
    with pytest.raises(UserError, match=r"20 episodes in checkpoint 0 .* less than one"):
        load(raw, 4, selection="episodes")


def test_random_episodes_fill_the_share_of_each_shard(raw):
    one, again, other = (
        load(raw, 22.5, selection="random_episodes", selection_seed=s) for s in (1, 1, 2)
    )
    assert [sorted(shard[shard > 0]) for shard in kept(one)] == [[3, 6, 6, 6, 6]] * 3
    assert one.fingerprint == again.fingerprint != other.fingerprint
    # Each transition is one of the whole data's: none runs across a gap, and a trimmed episode ends in a cut.
    assert set(writers.transitions(one)) <= set(writers.transitions(load(raw)))
    assert len(writers.transitions(one)) == 3 * 4 * LENGTH


def test_random_shards_give_ten_leading_episodes_a_draw(raw):
    draws = [
        kept(load(raw, 25, selection="random_shards", selection_seed=seed)) for seed in range(4)
    ]
    for steps in draws:
        assert (steps[:, :-1] >= steps[:, 1:]).all()
        assert sorted(steps.sum(axis=1)) in ([0, 30, 60], [0, 0, 90])
    assert len({steps.tobytes() for steps in draws}) > 1


@pytest.mark.parametrize("rule", RULES)
def test_episodes_are_chosen_alike_in_every_format(rule, tmp_path, coherl):
    episodes = writers.play([5, 9, 7, 12, 6, 8, 11, 5])
    logs = writers.dqn_replay(tmp_path / "logs", episodes, 200)
    coherl("data", "convert", logs, tmp_path / "own")
    folders = (logs, tmp_path / "own", writers.rl_unplugged(tmp_path / "raw", [episodes]))
    assert len({load(folder, 60, selection=rule).fingerprint for folder in folders}) == 1


@pytest.fixture(scope="module")
def time_limits(tmp_path_factory):
    """The same 400 episodes, without and with FINAL rows. A frame is its step's number, and each step pays 1."""
    root, lengths = tmp_path_factory.mktemp("limits"), np.random.default_rng(0).integers(1, 6, 400)
    for name in ("cut", "final"):
        rows = []
        for number, played in enumerate(np.split(np.arange(lengths.sum()), lengths.cumsum()[:-1])):
            rows += [[step, 1, FIRST * (step == played[0])] for step in played]
            if number % 3 == 0:
                rows[-1][2] |= TERMINAL
            elif name == "cut":
                rows[-1][2] |= CUT
            else:
                rows.append([played[-1] + 0.5, 0, CUT | FINAL])
        frames, reward, flags = np.array(rows).T
        with store.Writer(root / name, Spec(2, (1,), "float32", stack=1), None) as writer:
            writer.append(Rows(frames[:, None], Columns(0 * reward, reward, flags)))
            writer.commit({})
    return root, lengths


@pytest.mark.parametrize(
    ("percent", "rule"), [(100, "rows"), (30, "rows"), *((60, r) for r in RULES)]
)
def test_a_final_row_goes_with_its_step_and_changes_no_selection(time_limits, percent, rule):
    root, lengths = time_limits
    cut, final = (load(root / name, percent, selection=rule) for name in ("cut", "final"))
    assert (len(final), final.fingerprint) == (len(cut), cut.fingerprint)
    assert np.array_equal(final.states(final.state_rows()), cut.states(cut.state_rows()))
    limited = np.delete(lengths.cumsum() - 1, np.s_[::3])
    expected = sorted([*cut.frames.table.ravel(), *np.intersect1d(cut.frames.table, limited) + 0.5])
    assert final.frames.table.ravel().tolist() == expected


def test_final_rows_are_not_counted_and_survive_converting(time_limits, coherl, tmp_path):
    root, lengths = time_limits
    coherl("data", "convert", root / "final", tmp_path / "copy")
    info = json.loads(coherl("data", "info", tmp_path / "copy", "--json").out)
    assert (info["frames"], info["episodes"]) == (lengths.sum(), 400)
    assert load(tmp_path / "copy").episode_returns().tolist() == lengths.tolist()
    wanted = load(root / "cut", 30)
    assert load(tmp_path / "copy", 30).fingerprint == wanted.fingerprint
    part = dataset.excerpt(formats.open_source(root / "final"), 30, 9, lambda rows, n: rows[-n:])
    assert part.dataset.fingerprint == wanted.fingerprint
    assert np.array_equal(part.dataset.states(part.rows), wanted.states(wanted.state_rows()[-9:]))


def test_percent_keeps_counting_the_original_after_converting(raw, tmp_path, coherl, capsys):
    coherl("data", "convert", raw, tmp_path / "part", "--percent", 25, "--stored_rewards")
    coherl("data", "convert", tmp_path / "part", tmp_path / "copy", "--stored_rewards")
    for asked, share in ((25, 25), (100, 25), (5, 5)):
        dataset = load(tmp_path / "copy", asked)
        assert f"{share}% of the original" in capsys.readouterr().err
        assert dataset.fingerprint == load(raw, share).fingerprint
        assert dataset.record()["selection"]["percent"] == share
    for percent, rule in ((50, "rows"), (25, "episodes")):
        with pytest.raises(UserError, match="converted at 25% by rows, so it cannot give"):
            load(tmp_path / "copy", percent, selection=rule)


def test_a_run_records_its_selection_and_the_probe_repeats_it(tmp_path, coherl, breakout):
    flags = (
        "--percent",
        60,
        "--selection",
        "random_shards",
        "--gin_bindings",
        "Offline.selection_seed = 3",
        SMALL_BATCH,
    )
    coherl(
        "train",
        "--base_dir",
        tmp_path,
        "--agent",
        "dqn",
        "--data",
        breakout,
        *TINY,
        "--iterations",
        1,
        *flags,
    )
    record = json.loads((tmp_path / "run.json").read_text())["dataset"]
    assert record["selection"] == {"percent": 60, "rule": "random_shards", "seed": 3}
    assert (
        record["fingerprint"]
        == load(breakout, 60, selection="random_shards", selection_seed=3).fingerprint
    )
    # It refuses data with another fingerprint.
    assert "only" in coherl("probe", tmp_path, "--states", 10_000).err


def test_an_unknown_rule_is_refused(raw, coherl):
    assert (
        "Did you mean episodes?"
        in coherl("data", "info", raw, "--selection", "episode", status=2).err
    )
