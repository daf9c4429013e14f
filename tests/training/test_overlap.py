"""An iteration is evaluated, probed and saved while the next one trains. Events order the threads; nothing is timed."""

import signal
import threading

import pytest

from coherl.play import evaluate
from coherl.support import progress, signals
from coherl.training import packs

from support import metrics, same_arrays, watched_run

_NEVER_SECONDS = 120


@pytest.fixture
def train(coherl, breakout, tmp_path):
    def run(mode, name, status=0):
        flags = "--base_dir", tmp_path / name, "--iterations", 3, "--eval_steps", 20
        return coherl(*watched_run(mode, breakout), *flags, status=status).err

    return run


def after_training(monkeypatch, action):
    iterate = packs.Pack.iterate

    def followed(pack, iteration, advance):
        outcomes = iterate(pack, iteration, advance)
        action(iteration)
        return outcomes

    monkeypatch.setattr(packs.Pack, "iterate", followed)


@pytest.mark.parametrize("mode", ["offline", "online"])
def test_overlapping_changes_no_number(train, tmp_path, monkeypatch, mode):
    with monkeypatch.context() as patch:
        patch.setattr(packs, "may_overlap", lambda *_: False)
        train(mode, "in turn")

    trained = [threading.Event() for _ in range(3)]
    play, evaluations = evaluate.evaluate, iter([1, 2, 2])

    def only_once_the_next_has_trained(*arguments):
        assert trained[next(evaluations)].wait(_NEVER_SECONDS)
        return play(*arguments)

    after_training(monkeypatch, lambda iteration: trained[iteration].set())
    monkeypatch.setattr(evaluate, "evaluate", only_once_the_next_has_trained)
    train(mode, "overlapped")
    assert metrics(tmp_path / "overlapped") == metrics(tmp_path / "in turn")
    assert same_arrays(tmp_path / "overlapped", tmp_path / "in turn")


def test_a_signal_cuts_an_evaluation_short(train, tmp_path, monkeypatch):
    def endless(*_):
        with progress.track("Evaluating", 1, "steps") as advance:
            for _ in range(100 * _NEVER_SECONDS):
                advance(0)
                threading.Event().wait(0.01)
        ran_out.set()

    def stop(iteration):
        if iteration:
            raise signals.Stopped(signal.SIGTERM)

    ran_out = threading.Event()
    monkeypatch.setattr(evaluate, "evaluate", endless)
    after_training(monkeypatch, stop)
    train("offline", "run", status=143)
    assert not ran_out.is_set()
    assert not list((tmp_path / "run" / "checkpoints").iterdir())


def test_an_error_in_training_still_saves_the_iteration_before(train, tmp_path, monkeypatch):
    failed, play = threading.Event(), evaluate.evaluate

    def fail(iteration):
        if iteration:
            failed.set()
            raise OSError("the data's disk is gone")

    monkeypatch.setattr(
        evaluate, "evaluate", lambda *arguments: failed.wait(_NEVER_SECONDS) and play(*arguments)
    )
    after_training(monkeypatch, fail)
    assert "disk is gone" in train("offline", "run", status=2)
    assert [line["eval_episodes"] for line in metrics(tmp_path / "run")] == [2]
