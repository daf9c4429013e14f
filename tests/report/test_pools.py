"""Only seeds of one experiment are pooled, each once, and the report tells no paths."""

import itertools
import json

import pytest

from coherl import games
from coherl.report import finding, groups

from support import FIXTURES


@pytest.fixture
def pooled(runs):
    def names():
        formed = groups.form(finding.find([runs]).runs)
        return {group.label: " ".join(run.name for run in group.runs) for group in formed}

    return names


def on(path, content=None):
    """The record of a run on the data at `path`."""
    data = {"path": path, "fingerprint": content or path}
    return {"dataset": data, "probe_dataset": data}


def test_an_axis_of_datasets_makes_groups_across_games(make_run, report):
    for data, game, seed in itertools.product(("expert", "random"), ("Pong", "Boxing"), (0, 1)):
        share = 1 if data == "expert" else 0
        score = games.random_and_human(game)[share]
        record = on(f"/data/{data}/{game}")
        make_run(f"{data}{game}{seed}", game, seed=seed, record=record, eval_return=score)
    finals = report().table("final", metric="score")
    assert {row["group"]: (row["games"], row["iqm"]) for row in finals} == {
        "data = expert": ("2", "1"),
        "data = random": ("2", "0"),
    }


@pytest.mark.parametrize(
    ("seeds_and_data", "expected"),
    [
        ([(0, "/d/Pong/1"), (1, "/d/Pong/2"), (2, "/d/Pong/3")], {"IQN": "0 1 2"}),
        ([(0, "/old", "same"), (1, "/old", "same"), (2, "/new", "same")], {"IQN": "0 1 2"}),
        ([(0, "/d/a"), (0, "/d/b")], {"data = a": "0", "data = b": "1"}),
        ([(0, "/a"), (1, "/a"), (2, "/b"), (3, "/b")], {"data = a": "0 1", "data = b": "2 3"}),
        (
            [(0, "/a", "x"), (1, "/moved", "x"), (0, "/b"), (1, "/b")],
            {"data = a": "0 1", "data = b": "2 3"},
        ),
        (
            [(0, "/good/1"), (1, "/good/2"), (0, "/bad/1"), (1, "/bad/2")],
            {"data = good/*": "0 1", "data = bad/*": "2 3"},
        ),
        ([(0, "/d", "first"), (0, "/d", "later")], {"data = d first": "0", "data = d later": "1"}),
    ],
    ids=["one for each seed", "moved", "one seed", "other seeds", "moved axis", "both", "remade"],
)
def test_which_datasets_pool(make_run, pooled, seeds_and_data, expected):
    for name, (seed, *data) in enumerate(seeds_and_data):
        make_run(str(name), seed=seed, record=on(*data))
    assert pooled() == expected


def test_a_group_on_other_data_is_no_baseline(make_run, pooled):
    make_run("0", record=on("/d/expert"))
    make_run("1", alpha=0.1, record=on("/d/random"))
    assert list(pooled()) == ["alpha = 0, data = expert", "alpha = 0.1, data = random"]


def test_ranks_under_different_cutoffs_are_not_averaged(make_run, report):
    for seed, (cutoff, rank) in enumerate([("1e-05", 85), ("None", 85), ("0.1", 3)]):
        make_run(str(seed), seed=seed, settings={"Probe.cutoff": cutoff}, rank=rank)
    assert {row["group"]: row["iqm"] for row in report().table("final", metric="rank")} == {
        "Probe.cutoff = 1e-05": "85",
        "Probe.cutoff = 0.1": "3",
    }


@pytest.mark.parametrize(
    "other",
    [
        {"settings": {"Probe.states": "600"}},
        {"record": {"probe_dataset": {"path": "/other", "fingerprint": "other"}}},
        {"record": {"probe_dataset": None}},
        {"record": {"spec": {"stack": 1}}},
        {"record": {"rom_md5": "other"}},
    ],
)
def test_unlike_runs_are_not_seeds(make_run, pooled, other):
    make_run("a")
    make_run("b", seed=1, **other)
    assert sorted(pooled().values()) == ["a", "b"]


def test_roms_pool_by_checksum_within_a_game(make_run, pooled):
    for seed, (game, md5) in enumerate([("Pong", "p"), ("Pong", "p"), ("Boxing", "b")]):
        settings = {"Environment.rom": f"'/roms/{seed}.bin'"}
        make_run(str(seed), game, seed=seed, settings=settings, record={"rom_md5": md5})
    assert pooled() == {"IQN": "0 1 2"}


def test_a_seed_counts_once(make_run, report):
    make_run("begun", eval_return=[3], planned=2)
    make_run("whole", eval_return=[3, 5])
    make_run("with_more_evaluation", eval_return=[3, 6], settings={"Evaluation.steps": "99"})
    made = report()
    (final,) = made.table("final", metric="return")
    assert (final["iqm"], final["low"], final["high"]) == ("5", "", "")
    assert "Left out: begun, with_more_evaluation" in made.text


def test_children_with_one_seed_are_told_apart_by_their_parents(make_run, pooled, tmp_path):
    for data, seed in itertools.product("ab", (0, 1)):
        folder = make_run("parent", seed=seed, settings={"Offline.data": repr(f"/{data}")})
        parent = json.loads((folder / "run.json").read_text()) | {"iteration": 1}
        folder.rename(tmp_path / f"{data}{seed}")
        make_run(f"{data}{seed}", record={"parent": parent})
    assert pooled() == {"parent's data = a": "a0 a1", "parent's data = b": "b0 b1"}


def test_nothing_tells_of_the_users_home(make_run, runs, report, tmp_path, monkeypatch):
    home = runs / "alice"
    monkeypatch.setenv("HOME", str(home))
    for name in ("a", "b"):
        settings = {
            "Run.init_from": repr(f"{home}/secret/{name}/ckpt"),
            "mine.Part.tables": repr((f"{home}/secret/table.npy", "~/secret/more.npy")),
        }
        for data in ("secret/x", "."):
            record = on(str(home / data), str(len(data)))
            make_run(f"alice/secret/out/{name}{len(data)}", settings=settings, record=record)
    (make_run("alice/secret/out/torn") / "metrics.jsonl").write_text("{")
    make_run("shared/c", seed=1)
    made = report(paths=[home / "secret/out", runs / "shared"], only=["final"])
    assert len(made.labels) == 5
    assert "init from = .../a/ckpt" in made.text
    assert "Not read: .../out/torn" in made.text
    shown = [label.get_text() for label in made.figures["final"].axes[0].get_yticklabels()]
    for text in (made.page, *shown, *(file.read_text() for file in made.folder.glob("*.csv"))):
        assert not [word for word in ("alice", "secret", tmp_path.name) if word in text]


def test_a_stored_run_without_a_preset_is_given_one():
    (run,) = finding.find([FIXTURES / "released" / "cccc799" / "online"]).runs
    assert (run.preset, run.cutoff) == ("rainbow", "1e-05")
