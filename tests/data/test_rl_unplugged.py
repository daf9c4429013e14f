import functools
import gzip
import json
import os
import sys

import numpy as np
import pytest

from coherl import replay
from coherl.data.formats import records
from coherl.data.rows import CUT, FIRST, LAST, TERMINAL
from coherl.errors import UserError

import writers
from support import crc
from writers import ARRAY_RECORD, ORDERED, RAW, RL_UNPLUGGED, SHUFFLED

EPISODES = json.loads((RL_UNPLUGGED / "expected.json").read_text())["episodes"]
SECOND = "run_1-00001-of-00002"
# The check of the rewards has its own tests, and cannot place those of made-up play.
load = functools.partial(replay.load, align_rewards=False)


@pytest.fixture(scope="module")
def clean():
    return load(RAW)


@pytest.fixture
def raw(tmp_path):
    return writers.copy(RAW, tmp_path / "mes données")


@pytest.mark.parametrize(
    "folder", [RAW, RAW.parents[1], ORDERED, SHUFFLED.parent, ARRAY_RECORD.parents[2]]
)
def test_every_form_holds_what_the_emulator_played(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)  # importing it would fail
    dataset = load(folder)
    action, reward, flags = dataset.columns
    episodes = np.split(np.arange(len(dataset)), np.flatnonzero(flags & LAST)[:-1] + 1)
    assert dataset.game == "Asterix"
    assert dataset.format == ("rl-unplugged" if "raw" in folder.parts else "tfds")
    for rows, expected in zip(episodes, EPISODES, strict=True):
        assert crc(dataset.frames.get(rows)) == expected["frames_crc32"]
        assert (action[rows].tolist(), reward[rows].tolist()) == (
            expected["actions"],
            expected["rewards"],
        )
        assert flags[rows].tolist() == [
            FIRST,
            *[0] * (len(rows) - 2),
            TERMINAL if expected["terminal"] else CUT,
        ]


@pytest.mark.parametrize("folder", [RAW, ORDERED, SHUFFLED, ARRAY_RECORD])
def test_a_percentage_keeps_the_start_of_each_checkpoint(folder):
    actions = load(folder, 10).columns.action.tolist()
    # Of 347 and 251 steps.
    assert actions == EPISODES[0]["actions"][:35] + EPISODES[2]["actions"][:26]


def test_dqn_replay_gives_the_same_transitions_but_stores_a_cut_as_a_game_over(clean, tmp_path):
    edges = np.cumsum([episode["length"] for episode in EPISODES])[:-1]
    arrays = (clean.frames.get(np.arange(len(clean))), *clean.columns[:2])
    episodes = [
        writers.Episode(*parts) for parts in zip(*(np.split(a, edges) for a in arrays), strict=True)
    ]
    logged = writers.transitions(load(writers.dqn_replay(tmp_path / "logs", episodes, 700)))
    assert logged[:-3] == writers.transitions(clean)
    assert [discount for *_, discount, _ in logged[-3:]] == [0, 0, 0]


def test_a_messy_copy_gives_the_same_data(raw, clean):
    writers.unzip(raw / SECOND)
    (raw / "run_1-00000-of-00002").rename(raw / "run_1-00000-of-00002.gz")
    for stray in (f"{SECOND}_.gstmp", f"._{SECOND}", "run_2-00000-of-00002.part", "README"):
        (raw / stray).write_bytes((RAW / SECOND).read_bytes()[:5000])
    assert load(f"{raw}/").fingerprint == clean.fingerprint


def test_renamed_files_are_known_by_their_content(raw, clean):
    for path, name in zip(sorted(raw.iterdir()), ("b.data", "a.data"), strict=True):
        path.rename(raw / name)
    (raw / "events.out.tfevents.1").write_bytes(writers.tfrecord([b"\x1a\x0dbrain.Event:2"]))
    assert load(raw).fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["run_1-00000-of-00003", "run_1-00001-of-00003", None], "lacks run_1-00002-of-00003"),
        (["a", "b", "c.crdownload"], r"lacks c\."),
        (["a", None, "c"], "lacks checkpoint 1"),
    ],
)
def test_an_unfinished_download_stops_unless_it_is_allowed(tmp_path, names, message):
    writers.rl_unplugged(tmp_path, [[episode] for episode in writers.play([5, 5, 5])])
    for path, name in zip(sorted(tmp_path.iterdir()), names, strict=True):
        path.rename(tmp_path / (name or ".gone"))
    with pytest.raises(UserError, match=f"{message}(.|\n)*allow_missing_shards"):
        load(tmp_path)
    assert len(load(tmp_path, allow_missing_shards=True)) == 10


def test_the_lowest_run_is_used_and_another_can_be_named(raw, clean, capsys):
    writers.rl_unplugged(raw, [writers.play([5])], run=2)
    assert load(raw).fingerprint == clean.fingerprint
    assert f"Using {raw / 'run_1'}" in capsys.readouterr().err
    assert writers.steps_of(load(raw / "run_2")) == [1, 2, 3, 4, 5]
    with pytest.raises(UserError, match="no run_3, only run_1, run_2"):
        load(raw / "run_3")


def test_prepared_data_ignores_unfinished_and_older_versions(tmp_path, clean):
    info = writers.copy(ORDERED, tmp_path / "1.10.0") / "dataset_info.json"
    info.write_text(info.read_text(), "utf-8-sig", newline="\r\n")
    for name in ("1.9.0", "incomplete.X1_1.11.0"):
        (writers.copy(ORDERED, tmp_path / name) / "dataset_info.json").write_text("{")
    assert load(tmp_path).fingerprint == clean.fingerprint


def test_episodes_without_checkpoints_fall_into_equal_blocks(tmp_path):
    features = writers.raw_features(writers.play([200])[0])
    del features["checkpoint_idx"]
    (tmp_path / "old").write_bytes(writers.tfrecord([writers.example(features)]))
    assert writers.steps_of(load(tmp_path, 25)) == list(range(1, 201, 4))
    assert len(writers.transitions(load(tmp_path))) == 200


def test_the_older_layout_keeps_the_order_of_its_files(tmp_path):
    records = []
    for episode, number in zip(writers.play([60, 40]), (2**62, -5), strict=True):
        features = writers.raw_features(episode) | {"episode_id": np.array([number])}
        del features["checkpoint_idx"], features["episode_idx"]
        records.append(writers.example(features))
    (folder := tmp_path / "atari_episodes/Pong").mkdir(parents=True)
    (folder / "run_3-00000-of-00001").write_bytes(gzip.compress(writers.tfrecord(records)))
    dataset = load(tmp_path)
    assert (dataset.format, dataset.game) == ("rl-unplugged", "Pong")
    assert writers.steps_of(dataset) == list(range(1, 101))
    assert np.flatnonzero(dataset.columns.flags & TERMINAL).tolist() == [59, 99]


def test_millions_of_empty_entries_are_refused_before_they_are_parsed(monkeypatch):
    monkeypatch.setattr(records, "_MESSAGES", {})  # so that parsing would raise a KeyError
    with pytest.raises(ValueError, match="a list has more than 131,072 values"):
        records.Example(writers.field(1, writers.field(1, b"") * 2_000_000))


def test_single_steps_are_recognized_and_refused(tmp_path):
    frames = [writers.png(np.zeros((84, 84), np.uint8))] * 4
    step = writers.example(
        {"o_t": frames, "o_tp1": frames, "a_t": np.array([1]), "r_t": np.zeros(1)}
    )
    (tmp_path / "run_1-00000-of-00100").write_bytes(gzip.compress(writers.tfrecord([step])))
    with pytest.raises(UserError, match=r"unordered single steps.* n-step"):
        load(tmp_path)


def _flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 3] ^= 1
    path.write_bytes(content)


def _drop_last_record(path):
    os.truncate(path, list(records.scan(path))[-1][0])


def _claim_too_much(path):
    path.write_bytes(writers.checked((records.MAX_RECORD_BYTES + 1).to_bytes(8, "little")))


@pytest.mark.parametrize(
    ("folder", "damage", "message"),
    [
        (RAW, os.remove, "lacks"),
        (RAW, lambda path: os.truncate(path, 100_000), "cut off"),
        (RAW, lambda path: os.truncate(path, 0), "cut off"),
        (RAW, _flip, "damaged"),
        (RAW, _claim_too_much, "claims a record of 268,435,457 bytes"),
        (ORDERED, os.remove, "lacks"),
        (ORDERED, _flip, "checksum is wrong"),
        (SHUFFLED, _drop_last_record, "cut off: it holds 3 episodes"),
        (ARRAY_RECORD, lambda path: os.truncate(path, 200_000), "cut off"),
        (ARRAY_RECORD, _flip, "damaged"),
    ],
)
def test_damage_is_named(tmp_path, folder, damage, message):
    path = max(writers.copy(folder, tmp_path / "data").glob("*-of-*"))
    damage(path)
    with pytest.raises(UserError, match=message) as error:
        load(path.parent, 5)
    assert path.name.partition(".")[0] in str(error.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": np.zeros(4, int)}, "lists have 4, 5, 5 steps"),
        ({"actions": np.full(5, -1)}, "actions run from -1"),
        ({"observations": [writers.png(np.zeros((84, 84), np.uint8))]}, "5 actions but 1 frames"),
        (
            {"observations": [writers.png(np.zeros((8, 8), np.uint8))] * 5},
            "not an 84 x 84 grey PNG",
        ),
        ({"discounts": np.ones(records.MAX_VALUES + 1)}, "more than 131,072 values"),
    ],
)
def test_a_malformed_episode_is_named(tmp_path, change, message):
    record = writers.example(writers.raw_features(writers.play([5])[0]) | change)
    (tmp_path / "run_1-00000-of-00001").write_bytes(writers.tfrecord([record]))
    with pytest.raises(UserError, match=f"run_1-00000-of-00001 .*{message}"):
        load(tmp_path)


def test_an_episode_that_comes_twice_is_refused(raw):
    (raw / SECOND).write_bytes((raw / "run_1-00000-of-00002").read_bytes())
    with pytest.raises(UserError, match="both hold episode 0 of checkpoint 0"):
        load(raw)


def test_numbers_may_be_unpacked():
    unpacked = b"".join(b"\x08" + writers.varint(number) for number in (3, 300, -1))
    record = writers.field(
        1, writers.field(1, writers.field(1, b"a") + writers.field(2, writers.field(3, unpacked)))
    )
    assert records.Example(record).integers("a").tolist() == [3, 300, -1]
