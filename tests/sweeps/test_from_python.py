"""`coherl.sweep`. Each call costs seconds, so one test checks several things."""

import argparse
import inspect
import io
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import coherl
from coherl.commands import sweep as command
from coherl.sweeps import caller

from support import FIXTURES

LAB = FIXTURES / "sweep" / "lab.gin"


@pytest.fixture
def parser():
    command.add_arguments(parser := argparse.ArgumentParser(add_help=False))
    return parser


def test_it_takes_every_flag_with_the_commands_default(parser):
    flags = vars(parser.parse_args(["--base_dir", "runs"]))
    keywords = inspect.signature(coherl.sweep).parameters
    assert keywords.keys() == flags.keys()
    for name in flags.keys() - {"base_dir", "gin_files", "gin_bindings"}:
        assert keywords[name].default == flags[name]


def test_values_reach_the_command_as_they_are(parser, monkeypatch):
    monkeypatch.setattr(caller, "run", lambda words: {"runs": [], "args": parser.parse_args(words)})
    given = {"seed": np.int64(0), "steps": 1e4, "alpha": 1e-7, "wandb": "-x 1.0", "wait": True}
    given |= {"gin_bindings": ["a = '--b'\nc = 1", "--d"], "executor": "slurm", "memory_gb": 1.5}
    args = coherl.sweep(Path("-my runs"), gin_files=LAB, json=True, **given)["args"]
    assert {name: getattr(args, name) for name in given} == given
    assert (args.base_dir, args.gin_files, args.status) == ("-my runs", [str(LAB)], False)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"workers": 0}, "^argument --workers: .* not '0'$"),
        ({"seed": range(3)}, "takes one value"),
        ({"status": True}, "holds no sweep"),
    ],
)
def test_a_mistake_raises(tmp_path, keywords, words):
    with pytest.raises(coherl.UserError, match=words):
        coherl.sweep(tmp_path / "runs", **keywords)
    assert not any(tmp_path.iterdir())


def test_a_sweep_starts_no_other(tmp_path, monkeypatch):
    monkeypatch.setenv(caller._VARIABLE, "1")  # as when it imports the script that called it
    with pytest.raises(coherl.UserError, match="__main__"):
        coherl.sweep(tmp_path, status=True)


def test_an_edited_module_on_the_callers_path_is_read_anew(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    part = (
        "import dataclasses\nprint(end='open')\n@dataclasses.dataclass(frozen=True)\nclass Mine:\n"
    )
    part += "    {}: float = 1.0\n    def __call__(self, inputs): return inputs.features.sum()"
    bindings = [
        "import edited",
        "Agent.regularizer = @edited.Mine()",
        "sweep.edited.Mine.size = [1, 2]",
    ]
    options = {"gin_files": LAB, "gin_bindings": bindings, "alpha": 0.1, "dry_run": True}
    (tmp_path / "edited.py").write_text(part.format("sise"))
    with pytest.raises(coherl.UserError, match="sise"):
        coherl.sweep(tmp_path / "runs", **options)
    (tmp_path / "edited.py").write_text(part.format("size"))
    assert list(coherl.sweep(tmp_path / "runs", **options).state) == ["waiting"] * 2


def test_no_run_outlives_its_caller_and_a_notebook_resumes_it(sweep, hold, tmp_path, monkeypatch):
    script = tmp_path / "script.py"
    script.write_text(
        # A shell's background job starts with SIGINT ignored.
        "import signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"import coherl\ncoherl.sweep({str(sweep.base_dir)!r}, gin_files={str(LAB)!r})"
    )
    for how in (signal.SIGINT, signal.SIGKILL):
        with subprocess.Popen(
            [sys.executable, script], stderr=subprocess.PIPE, text=True
        ) as python:
            try:
                assert any("Started" in line or "Resumed" in line for line in python.stderr)
                sweep.until([("running", 1)])
                family = psutil.Process(python.pid).children(recursive=True)
                os.kill(python.pid, how)  # as a notebook does, to the kernel alone
                assert python.wait(60) == -how
            finally:
                python.kill()
        assert family
        if how == signal.SIGINT:
            assert not any(member.is_running() for member in family)
        sweep.until([("stopped", 1)], seconds=60)

    hold.unlink()
    cell = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    monkeypatch.setattr(sys, "stderr", cell)
    runs = coherl.sweep(sweep.base_dir, gin_files=LAB)
    assert runs[["state", "iterations_done"]].to_numpy().tolist() == [["finished", 2]]
    assert f"Resumed  {runs.name[0]}" in cell.getvalue()
    assert "\rSweep: 100%" in cell.getvalue()
