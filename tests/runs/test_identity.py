"""A run's numbers belong to its settings, its data and its code."""

import fcntl
import importlib.metadata
import json
import shutil

import pytest

from coherl.learners import replays
from coherl.play import evaluate
from coherl.report import finding
from coherl.runs import checkpoints
from coherl.runs.folder import RunFolder
from coherl.sweeps.jobs import Job
from coherl.training import probing

from support import metrics, same_arrays


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def record(run):
    return json.loads((run / "run.json").read_text())


def once_before(monkeypatch, owner, name, action):
    original = getattr(owner, name)

    def interrupted(*arguments):
        monkeypatch.setattr(owner, name, original)
        action()
        return original(*arguments)

    monkeypatch.setattr(owner, name, interrupted)


MOMENTS = [(replays, "update"), (evaluate, "evaluate"), (probing.ProbeStates, "measure")]


@pytest.mark.parametrize("moment", MOMENTS, ids=lambda moment: moment[1])
def test_a_process_whose_folder_is_made_anew_stops_and_leaves_it_alone(
    train, tmp_path, monkeypatch, moment
):
    run, successor = tmp_path / "run", {}

    def replace():
        shutil.rmtree(run)
        train("--alpha", 0)
        (run / "checkpoints" / "000000.partial").mkdir()  # as if the successor were in mid-save
        (run / "checkpoints" / "000000.partial" / "notes.json").touch()
        successor.update(contents(run))

    once_before(monkeypatch, *moment, replace)
    assert "deleted, moved or taken over" in train("--alpha", 0.9, status=2)
    assert contents(run) == successor


@pytest.mark.parametrize("moment", MOMENTS, ids=lambda moment: moment[1])
def test_a_deleted_run_does_not_come_back(train, tmp_path, monkeypatch, moment):
    once_before(monkeypatch, *moment, lambda: shutil.rmtree(tmp_path / "run"))
    assert "deleted" in train(status=2)
    assert not (tmp_path / "run").exists()


def test_without_locks_the_later_process_takes_over(train, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    train(name="unbroken")
    train("--iterations", 1)
    once_before(monkeypatch, replays, "update", train)
    assert "taken over" in train(status=2)
    assert same_arrays(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize("part", ["probe_states", "experience", "checkpoints"])
def test_another_runs_files_are_refused_and_kept(coherl, train, tmp_path, part):
    train("--iterations", 1)
    train("--iterations", 1, "--seed", 1, name="other")
    shutil.rmtree(tmp_path / "run" / part)
    shutil.copytree(tmp_path / "other" / part, tmp_path / "run" / part)
    before = contents(tmp_path / "run")
    assert "another run" in train(status=2)
    assert contents(tmp_path / "run") == before
    if part != "experience":
        assert "another run" in coherl("probe", tmp_path / "run", status=2).err


@pytest.mark.parametrize("part", ["probe_states", "experience"])
def test_a_new_run_overwrites_no_folder_of_the_users(train, tmp_path, part):
    (tmp_path / "run" / part).mkdir(parents=True)
    (tmp_path / "run" / part / "flags.bin").write_text("mine")
    assert "would overwrite" in train(status=2)
    assert list(contents(tmp_path / "run").values()) == [b"mine"]


def test_eval_goes_by_run_json(coherl, train, tmp_path):
    train()
    config = tmp_path / "run" / "config.gin"
    true = coherl("eval", config.parent, "--json")
    assert "config.gin" not in true.err
    config.write_text(config.read_text().replace("max_episode_steps = 20", "max_episode_steps = 3"))
    edited = coherl("eval", config.parent, "--json")
    assert "contradicts run.json at Environment.max_episode_steps" in edited.err
    assert edited.out == true.out
    config.write_text(
        config.read_text().replace("Evaluation.epsilon = 0.001", "Evaluation.epsilon = 1.0")
    )
    random = coherl("eval", config.parent, "--json")
    assert "Taking Evaluation.epsilon" in random.err
    assert random.out != true.out


def test_the_folder_alone_resumes_a_run(coherl, train, tmp_path):
    train("--alpha", 0.1, name="unbroken")
    train("--alpha", 0.1, "--iterations", 1)
    alone = "train", "--base_dir", tmp_path / "run"
    assert "already has its 1" in coherl(*alone).err
    assert "Run.alpha was 0.1, is now 0.2" in coherl(*alone, "--alpha", 0.2, status=2).err
    assert "Warning" not in coherl(*alone, "--iterations", 2).err.replace(
        "Warning: From the probe", ""
    )
    assert metrics(tmp_path / "run") == metrics(tmp_path / "unbroken")


def test_an_offline_run_without_its_data_says_so(coherl, train, tmp_path):
    train()
    train("--data", tmp_path / "run" / "experience", name="offline")
    assert "holds an offline run" in train(name="offline", status=2)
    assert "holds an online run" in train("--data", tmp_path / "run" / "experience", status=2)
    train("--iterations", 3)  # which adds to the data
    assert (
        "now holds other data" in coherl("train", "--base_dir", tmp_path / "offline", status=2).err
    )


def test_each_start_is_on_record_and_what_changed_is_said(coherl, train, tmp_path, monkeypatch):
    run = tmp_path / "run"
    train("--iterations", 1)
    assert "from iteration" not in train()

    first_jax, version = importlib.metadata.version("jax"), importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: "99" if name == "jax" else version(name)
    )
    further = "train", "--base_dir", run, "--iterations", 3, "--eval_steps", 50
    said = coherl(*further).err
    assert f"jax was {first_jax}, is now 99" in said
    assert "Evaluation.steps was 10, is now 50" in said
    starts = record(run)["attempts"]
    assert [(start["first_iteration"], start["versions"]["jax"]) for start in starts] == [
        (0, first_jax), (1, first_jax), (2, "99"),
    ]  # fmt: skip
    assert record(run)["versions"]["jax"] == first_jax
    assert finding.find([run]).runs[0].changes == ("Evaluation.steps changed at iteration 2",)


def test_evaluation_settings_that_no_iteration_used_stay_off_the_record(train, tmp_path):
    train()
    assert "only to further iterations" in train("--gin_bindings", "Evaluation.epsilon = 0.5")
    assert record(tmp_path / "run")["settings"]["Evaluation.epsilon"] == "0.001"


@pytest.mark.parametrize(
    ("lines", "done", "is_readable"),
    [
        ([0, 1], 2, True),
        ([0, 0], 1, True),
        ([0, "", 1], 2, True),
        ([0, '{"iteration": 0, "eval_return": 1e6}'], 0, False),
        ([0, "null"], 0, False),
        ([0, "null", 2], 0, False),
        ([0, "[1]"], 0, False),
        ([1, 2], 0, True),
    ],
)
def test_only_sound_lines_of_metrics_count(tmp_path, lines, done, is_readable):
    texts = [
        json.dumps({"iteration": line, "eval_return": 1.0}) if isinstance(line, int) else line
        for line in lines
    ]
    (tmp_path / "metrics.jsonl").write_text("\n".join(texts))
    assert Job(tmp_path).progress().iterations == 0  # it is no run without its record
    (tmp_path / "run.json").touch()
    assert Job(tmp_path).progress().iterations == done
    if is_readable:
        assert {line["eval_return"] for line in RunFolder(tmp_path).metrics()} == {1}
    else:
        with pytest.raises(ValueError, match="line 2"):
            RunFolder(tmp_path).metrics()


def test_a_finished_run_may_drop_its_replays(coherl, train, tmp_path):
    run, drop = tmp_path / "run", ("--gin_bindings", "Run.keep_final_replay = False")
    train(name="kept")
    train(*drop)
    assert not list(run.glob("checkpoints/*/replay"))
    assert [
        checkpoints.read(path, record(run)["id"]).iteration
        for path in checkpoints.kept(run / "checkpoints")
    ] == [
        0,
        1,
    ]
    assert coherl("eval", run, "--json").out == coherl("eval", tmp_path / "kept", "--json").out
    assert "dropped its replay" in train("--iterations", 3, status=2)
    assert len(list(tmp_path.glob("kept/checkpoints/*/replay"))) == 2
    train(*drop, name="kept")
    assert not list(tmp_path.glob("kept/checkpoints/*/replay"))


def test_capped_training_episodes_are_counted(train, tmp_path):
    train("--game", "toy_envs:ShortOrLong-v0", "--steps", 200, "--iterations", 1)
    (line,) = metrics(tmp_path / "run")
    capped, short = (
        line["train_capped_episodes"],
        line["train_episodes"] - line["train_capped_episodes"],
    )
    assert 20 * capped + short == line["steps"]
    assert min(capped, short) > 0
