import json
import os
import subprocess
import time

import pytest
import submitit  # noqa: F401 (imported in mid-test, it makes absl close the stream that pytest captures with)

from support import FIXTURES, ROOT


class Sweep:
    """`coherl sweep` into one folder, with bindings as arguments. Its gin file is lab.gin unless one is given."""

    def __init__(self, coherl, base_dir):
        self.coherl, self.base_dir = coherl, base_dir

    def arguments(self, *bindings, flags=(), files=(FIXTURES / "sweep" / "lab.gin",)):
        words = ["sweep", "--base_dir", self.base_dir, *flags]
        words += [word for file in files for word in ("--gin_files", file)]
        return [
            *map(str, words),
            *(word for binding in bindings for word in ("--gin_bindings", binding)),
        ]

    def __call__(self, *bindings, status=0, **options):
        return self.coherl(*self.arguments(*bindings, **options), status=status)

    def names(self, *bindings, flags=(), **options):
        *lines, count = self(*bindings, flags=["--dry_run", *flags], **options).out.splitlines()
        assert int(count.split()[0]) == len(lines)
        return [line.split()[0] for line in lines]

    def status(self):
        return json.loads(self(flags=["--status", "--json"]).out)["runs"]

    def states(self):
        return [(run["state"], run["iterations_done"]) for run in self.status()]

    def until(self, states, seconds=180):
        deadline = time.monotonic() + seconds
        while (found := self.states()) != states:
            assert time.monotonic() < deadline, f"Waited for {states}, and got {self.status()}"
            assert "failed" not in {state for state, _ in set(found) - set(states)}, self.status()
            time.sleep(0.5)

    def settings(self, name):
        return json.loads((self.base_dir / name / "run.json").read_text())["settings"]


@pytest.fixture
def sweep(coherl, tmp_path):
    return Sweep(coherl, tmp_path / "runs")


@pytest.fixture
def hold(tmp_path, monkeypatch):
    """The file that keeps runs of lab.gin in mid-run."""
    path = tmp_path / "hold"
    path.touch()
    monkeypatch.setenv("LAB_HOLD", str(path))
    yield path
    path.unlink(missing_ok=True)


@pytest.fixture
def started(monkeypatch):
    """Trains in this process instead of a pool, which saves seconds a run. Gives the names of the runs started."""
    from coherl.sweeps import local, worker

    names = []

    def run(due, _):
        for pack in due:
            names.extend(status.job.path.name for status in pack)
            worker.train([status.job for status in pack])

    monkeypatch.setattr(local, "run", run)
    return names


@pytest.fixture
def script(coherl, tmp_path):
    """Runs one of scripts/. Its `coherl` hands each command to this process, which has its imports behind it."""
    relay = tmp_path / "bin" / "coherl"
    relay.parent.mkdir()
    relay.write_text("#!/bin/sh\nprintf '%s\\t' \"$@\"\necho\nread -r answer\n")
    relay.chmod(0o755)

    def run(name, *arguments, **overrides):
        """`overrides` gives flags to add to the commands that hold a certain word."""
        with subprocess.Popen(
            [ROOT / "scripts" / name, *arguments],
            env=os.environ | {"PATH": f"{relay.parent}:{os.environ['PATH']}"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as shell:
            for line in shell.stdout:
                words = line.split("\t")[:-1]
                coherl(*words, *(flag for word in words for flag in overrides.get(word, ())))
                print("done", file=shell.stdin, flush=True)
        assert shell.returncode == 0

    return run
