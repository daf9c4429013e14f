"""Writing outputs that users name, beside their own files and beside other writers."""

import fcntl
import os
import subprocess
import sys

import pytest

from coherl.errors import UserError
from coherl.report.page import _remove_outdated
from coherl.support import files, locks


@pytest.fixture
def no_locks(monkeypatch):
    """As on Cray's DVS."""

    def flock(*_):
        raise OSError(524, "Unknown error 524")

    monkeypatch.setattr(fcntl, "flock", flock)


def test_writing_a_file_touches_no_other(tmp_path):
    path, neighbour = tmp_path / "report.html", tmp_path / "report.html.partial"
    neighbour.write_text("mine")
    with files.staged_file(path) as partial:
        partial.write_text("slower")
        files.write_atomic(path, "faster")
    assert {file: file.read_text() for file in tmp_path.iterdir()} == {
        path: "slower",
        neighbour: "mine",
    }
    assert path.stat().st_mode == neighbour.stat().st_mode


def test_what_a_killed_process_staged_is_removed_by_the_next(tmp_path):
    dying = """
import os, pathlib, sys
from coherl.support import files
root = pathlib.Path(sys.argv[1])
with files.staged_file(root / "file") as draft, files.new_folder(root / "folder") as folder:
    draft.touch()
    (folder / "old").touch()
    os._exit(0)
"""
    subprocess.run([sys.executable, "-c", dying, tmp_path], check=True)
    assert len(list(tmp_path.glob("*.partial"))) == 2
    files.write_atomic(tmp_path / "file", "whole")
    with files.new_folder(tmp_path / "folder") as draft:
        (draft / "new").touch()
    assert sorted(os.listdir(tmp_path)) == ["file", "folder"]
    assert os.listdir(tmp_path / "folder") == ["new"]


@pytest.mark.parametrize("has_locks", [True, False])
def test_only_a_real_lock_proves_that_another_machines_draft_is_dead(tmp_path, request, has_locks):
    if not has_locks:
        request.getfixturevalue("no_locks")
    (theirs := tmp_path / "out.coherl-00000000-9999999-00000000.partial").mkdir()
    with files.new_folder(tmp_path / "out"):
        assert theirs.exists() != has_locks


def test_a_lock_keeps_others_out_until_it_is_closed_or_its_file_is_gone(tmp_path):
    path = tmp_path / "lock"
    assert not locks.is_taken(path)
    assert not path.exists()
    with locks.acquire(path, shared=True), locks.acquire(path, shared=True):
        assert locks.acquire(path) is None
    with locks.require(path, "busy") as lock:
        assert locks.is_taken(path)
        with pytest.raises(UserError, match="busy"):
            locks.require(path, "busy")
        path.unlink()
        with locks.acquire(path) as successor:
            assert (lock.is_in_place(), successor.is_in_place()) == (False, True)


def test_without_locks_two_writers_of_one_folder_both_keep_their_work(tmp_path, no_locks):
    out = tmp_path / "out"

    def race():
        with files.new_folder(out) as slower:
            (slower / "slower").touch()
            with files.new_folder(out) as faster:
                (faster / "faster").touch()

    with pytest.raises(UserError, match="The result is whole") as caught:
        race()
    (kept,) = set(tmp_path.iterdir()) - {out}
    assert str(kept) in str(caught.value)
    assert (os.listdir(out), os.listdir(kept)) == (["faster"], ["slower"])


def test_a_report_removes_only_the_figures_that_its_earlier_page_showed(tmp_path):
    page, ours, theirs = tmp_path / "report.html", tmp_path / "iqm.pdf", tmp_path / "overview.pdf"
    page.write_text('<a href="report_files/iqm.pdf">PDF</a>')
    ours.touch()
    theirs.touch()
    _remove_outdated(page, [ours, theirs, tmp_path / "absent.pdf"])
    assert set(tmp_path.iterdir()) == {page, theirs}
