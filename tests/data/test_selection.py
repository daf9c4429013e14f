import json

import numpy as np
import pytest

from coherl import replay
from coherl.errors import UserError

import writers
from support import TINY

LENGTH, PER_SHARD = 6, 20  # steps in an episode; episodes in each of three shards
RULES = ("episodes", "random_episodes", "random_shards")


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
    assert kept(replay.load(raw, 14, selection="episodes")).tolist() == [[6, 6] + [0] * 18] * 3
    with pytest.raises(UserError, match=r"20 episodes in checkpoint 0 .* less than one"):
        replay.load(raw, 4, selection="episodes")


def test_random_episodes_fill_the_share_of_each_shard(raw):
    one, again, other = (
        replay.load(raw, 22.5, selection="random_episodes", selection_seed=s) for s in (1, 1, 2)
    )
    assert [sorted(shard[shard > 0]) for shard in kept(one)] == [[3, 6, 6, 6, 6]] * 3
    assert one.fingerprint == again.fingerprint != other.fingerprint
    # Each transition is one of the whole data's: none runs across a gap, and a trimmed episode ends in a cut.
    assert set(writers.transitions(one)) <= set(writers.transitions(replay.load(raw)))
    assert len(writers.transitions(one)) == 3 * 4 * LENGTH


def test_random_shards_give_ten_leading_episodes_a_draw(raw):
    draws = [
        kept(replay.load(raw, 25, selection="random_shards", selection_seed=seed))
        for seed in range(4)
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
    assert len({replay.load(folder, 60, selection=rule).fingerprint for folder in folders}) == 1


def test_percent_keeps_counting_the_original_after_converting(raw, tmp_path, coherl, capsys):
    coherl("data", "convert", raw, tmp_path / "part", "--percent", 25)
    coherl("data", "convert", tmp_path / "part", tmp_path / "copy")
    for asked, share in ((25, 25), (100, 25), (5, 5)):
        dataset = replay.load(tmp_path / "copy", asked)
        assert f"{share}% of the original" in capsys.readouterr().err
        assert dataset.fingerprint == replay.load(raw, share).fingerprint
        assert dataset.record()["selection"]["percent"] == share
    for percent, rule in ((50, "rows"), (25, "episodes")):
        with pytest.raises(UserError, match="converted at 25% by rows, so it cannot give"):
            replay.load(tmp_path / "copy", percent, selection=rule)


def test_a_run_records_its_selection_and_the_probe_repeats_it(tmp_path, coherl, breakout):
    flags = (
        "--percent",
        60,
        "--selection",
        "random_shards",
        "--gin_bindings",
        "Offline.selection_seed = 3",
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
        == replay.load(breakout, 60, selection="random_shards", selection_seed=3).fingerprint
    )
    # It refuses data with another fingerprint.
    assert "only" in coherl("probe", tmp_path, "--states", 10_000).err


def test_an_unknown_rule_is_refused(raw, coherl):
    assert (
        "Did you mean episodes?"
        in coherl("data", "info", raw, "--selection", "episode", status=2).err
    )
