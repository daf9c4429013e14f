"""What the benchmark's figures rest on. Nothing here is timed."""

import importlib
import itertools

import jax
import numpy as np

from coherl import bench, config
from coherl.backend import compiling
from coherl.batch import Spec
from coherl.bench import arithmetic, commands, harness, steps
from coherl.report import finding, groups
from coherl.runs.claim import claim
from coherl.runs.folder import RunFolder

import hlo

# Products.
CONVOLUTIONS = [
    21 * 21 * 32 * (8 * 8 * 4),
    11 * 11 * 64 * (4 * 4 * 32),
    11 * 11 * 64 * (3 * 3 * 64),
]
HEAD = 7744 * 512 + 512 * 4


def test_the_products_are_counted_as_by_hand():
    dqn, iqn = (config.load(name).settings.agent for name in ("dqn", "iqn"))
    forward = 2 * (sum(CONVOLUTIONS) + HEAD)
    assert arithmetic.action_flops(dqn, Spec(4), 8) == forward
    assert arithmetic.action_flops(iqn, Spec(4)) == 2 * (
        sum(CONVOLUTIONS) + 32 * (HEAD + 64 * 7744)
    )
    # Two networks forward, and two gradients for each layer but the first. The second's is over its 21 x 21 inputs.
    by_hand = 32 * (
        4 * forward - 2 * CONVOLUTIONS[0] - 2 * CONVOLUTIONS[1] + 2 * 21 * 21 * 32 * (2 * 2 * 64)
    )
    assert arithmetic.update_flops(dqn, Spec(4)) == by_hand


def test_a_window_leaves_out_the_start_and_waits_for_queued_work(monkeypatch):
    clock, queued = [1.0], []
    monkeypatch.setattr(harness.time, "perf_counter", lambda: clock[0])

    def loop(advance):
        for call in itertools.count():
            clock[0] += 100 if call == 0 else 1  # compiling, then dispatching
            queued.append(3)  # seconds that the device still needs
            advance(8)

    def wait():
        clock[0] += sum(queued)
        queued.clear()

    assert harness.window_rate(loop, 10, wait=wait) == 2


def test_each_suite_is_in_its_module():
    for suite, module in bench.SUITES.items():
        assert callable(getattr(importlib.import_module(f"coherl.bench.{module}"), suite))


def test_made_up_runs_pass_for_finished_ones_in_a_sweep_and_a_report(coherl, tmp_path):
    study = tmp_path / "study.gin"
    study.write_text(
        "sweep.agents = ['dqn', 'iqn']\nsweep.games = ['Pong']\nsweep.seeds = [0, 1]\n"
    )
    runs = commands.made_up_runs(tmp_path, str(study))
    listed = coherl("sweep", "--base_dir", runs, "--gin_files", study, "--dry_run")
    assert "4 runs: 4 finished" in str(listed)
    found = finding.find([runs])
    assert (len(found.runs), len(groups.form(found.runs))) == (4, 2)


def test_a_timed_run_trains_after_its_claim_has_ended_and_so_writes_nothing(tmp_path):
    with claim(RunFolder(tmp_path / "unwritten")) as claimed:
        assert claimed.has_lock()
    assert not claimed.has_lock()


def test_the_audit_counts_launches_and_finds_waits_and_copies():
    """On what the CPU's compiler prints, which has the same form as a GPU's."""

    def audit(function, donate=()):
        program = compiling.Compiled(function, donate_argnums=donate)
        step = steps.CompiledStep(
            program, (), (np.zeros((1000, 8), np.float32), np.int32(3)), replay_rows=1000
        )
        kernels = hlo.kernels(program.jitted.lower(*step.arrays).compile().as_text())
        return (
            kernels,
            any(kernel.is_wait for kernel in kernels),
            bool(hlo.copies_of_the_replay(step, kernels)),
        )

    def turn(_, replay):
        return jax.numpy.sin(replay)

    kernels, waits, copies = audit(
        lambda replay, count: jax.lax.fori_loop(0, 7, turn, replay), donate=0
    )
    assert [
        (kernel.launches, kernel.written_bytes) for kernel in kernels if kernel.written_bytes > 8
    ] == [(7, 32_000)]
    assert (waits, copies) == (False, True)
    assert audit(lambda replay, count: jax.lax.fori_loop(0, count, turn, replay))[1]
    assert audit(
        lambda replay, count: jax.lax.cond(count > 0, jax.numpy.sin, jax.numpy.cos, replay)
    )[1]

    def store(replay, row):
        return jax.lax.dynamic_update_slice(replay, jax.numpy.ones((1, 8)), (row, 0))

    assert audit(store, donate=0)[1:] == (False, False)
    assert audit(store)[1:] == (False, True)
