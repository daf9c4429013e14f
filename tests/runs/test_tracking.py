"""What Weights & Biases gets, read from the log that its real client writes offline."""

import json
import os
import socket
import subprocess
import sys

import pytest

from coherl.runs import tracking
from coherl.runs.folder import RunFolder

from support import metrics

wandb = pytest.importorskip("wandb")


@pytest.fixture(scope="module", autouse=True)
def _offline(tmp_path_factory):
    folders = dict.fromkeys(["CACHE_DIR", "CONFIG_DIR", "DATA_DIR"], tmp_path_factory.mktemp("wb"))
    quiet = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (quiet | folders).items():
            patch.setenv(f"WANDB_{name}", str(value))
        yield
        wandb.teardown()


def logs(run):
    """Of each start, in order."""
    return sorted(run.glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime)


def records(file):
    """LevelDB's layout: blocks of 32 KiB, in which a checksum, a size and a kind lead each piece of a record."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, found = file.read_bytes(), []
    for start in range(0, len(content), 2**15):
        block = content[start or 7 : start + 2**15]
        while len(block) >= 7:
            end = 7 + int.from_bytes(block[4:6], "little")
            found.append(block[7:end] if block[6] in (1, 2) else found.pop() + block[7:end])
            block = block[end:]
    return list(map(Record.FromString, found))


def values(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def history(file):
    return [values(each.history.item) for each in records(file) if each.HasField("history")]


def test_each_iteration_is_sent_once_and_nothing_about_the_user(train, tmp_path, monkeypatch):
    home = tmp_path / "home of ann"
    home.mkdir()
    monkeypatch.chdir(home)
    for command in ("init -q", "remote add origin git@localhost:secret.git"):
        subprocess.run(["git", *command.split()], check=True)
    monkeypatch.setattr(sys, "argv", ["train.py", "--token=secret"])
    monkeypatch.setattr(socket, "gethostname", lambda: "secret-host")
    run = home / "run"

    train("--iterations", 1, name=run)
    probed = "--probe_data", run / "experience"
    for iterations in (2, 3, 3):
        train("--wandb", "lab/study", "--iterations", iterations, name=run)
    assert [[line["_step"] for line in history(file)] for file in logs(run)] == [[0, 1], [2], []]
    sent = [line["td_loss"] for file in logs(run) for line in history(file)]
    assert sent == [line["td_loss"] for line in metrics(run)]
    starts = [each.run for file in logs(run) for each in records(file) if each.HasField("run")]
    run_id = json.loads((run / "run.json").read_text())["id"]
    assert {(each.entity, each.project, each.run_id, each.display_name) for each in starts} == {
        ("lab", "study", run_id, "run")
    }

    train("--wandb", "study", "--init_from", run, *probed, name=home / "child")
    (file,) = logs(home / "child")
    config = values(item for each in records(file) for item in each.config.update)
    assert (config["Run.iterations"], config["Agent.head"]) == (2, "@Scalar()")
    assert config["Probe.data"].startswith("experience#")
    # Packages, code and output would be files, and the rest records of other kinds.
    kinds = {each.WhichOneof("record_type") for each in records(file)}
    assert kinds <= {"header", "run", "config", "history", "summary", "telemetry", "exit"}
    assert not list(home.glob("*/wandb/*/files/*"))
    for file in home.glob("*/wandb/*/*.wandb"):
        for private in ("secret", "home of ann", str(tmp_path), sys.prefix):
            assert private.encode() not in file.read_bytes()


def test_what_a_kill_kept_out_of_the_log_is_sent_again(tmp_path):
    def start(project, iterations):
        """Its lines fill several blocks."""
        lines = [
            {"iteration": number, "note": f"<{number}>" * 3000} for number in range(iterations)
        ]
        with tracking.connected(project, RunFolder(tmp_path), "abc", {}) as send:
            send(lines)
        return [line["_step"] for line in history(logs(tmp_path)[-1])]

    assert start("study", 10) == list(range(10))
    (first,) = logs(tmp_path)
    os.truncate(first, first.read_bytes().index(b"<8>") + 100)
    assert start("study", 11) == [8, 9, 10]
    assert start("another", 2) == [0, 1]
