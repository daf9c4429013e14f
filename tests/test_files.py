"""Writing outputs that users name, beside their own files and beside other writers."""

import fcntl
import os
import shutil
import subprocess
import sys

import pytest

from coherl.errors import UserError
from coherl.report import writing
from coherl.support import files, workshops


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


def test_the_file_that_a_killed_process_staged_is_removed_by_the_next(tmp_path):
    dying = """
import os, pathlib, sys
from coherl.support import files
with files.staged_file(pathlib.Path(sys.argv[1])):
    os._exit(0)
"""
    subprocess.run([sys.executable, "-c", dying, tmp_path / "out"], check=True)
    assert len(os.listdir(tmp_path)) == 1
    files.write_atomic(tmp_path / "out", "whole")
    assert os.listdir(tmp_path) == ["out"]


def test_the_draft_of_a_killed_process_is_removed_by_the_next(tmp_path):
    with workshops.new_folder(tmp_path / "first") as draft:
        (draft / "old").touch()
        shutil.copytree(draft.parent, tmp_path / "out.coherl.partial")
    with workshops.new_folder(tmp_path / "out") as draft:
        (draft / "new").touch()
    assert sorted(os.listdir(tmp_path)) == ["first", "out"]
    assert os.listdir(tmp_path / "out") == ["new"]


def test_without_locks_two_writers_of_one_folder_both_keep_their_work(tmp_path, no_locks):
    out = tmp_path / "out"

    def race():
        with workshops.new_folder(out) as slower:
            (slower / "slower").touch()
            with workshops.new_folder(out) as faster:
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
    writing._remove_outdated(page, [ours, theirs, tmp_path / "absent.pdf"])
    assert set(tmp_path.iterdir()) == {page, theirs}


def test_a_link_in_the_place_of_the_workshop_is_not_followed(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "out.coherl.partial").symlink_to(tmp_path / "elsewhere")
    with workshops.new_folder(tmp_path / "out"):
        assert os.listdir(tmp_path / "elsewhere") == []
